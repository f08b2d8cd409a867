//! What is measured: a file per subject, each with a cluster of its own.

mod acls;
mod compaction;
mod failover;
mod fetch;
mod groups;
mod produce;
mod quotas;
mod recovery;
mod replication;
mod startup;
mod tools;

use crate::Scale;

/// How often a measurement is repeated for its median.
const ROUNDS: usize = 5;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Subject {
    Startup,
    Produce,
    Fetch,
    Replication,
    Failover,
    Groups,
    Compaction,
    Quotas,
    Acls,
    Tools,
    // Last, because the disk may stay busy with its gigabytes for a while.
    Recovery,
}

impl Subject {
    pub async fn measure(self, scale: Scale) -> anyhow::Result<()> {
        match self {
            Self::Startup => startup::measure().await,
            Self::Produce => produce::measure(scale).await,
            Self::Fetch => fetch::measure(scale).await,
            Self::Replication => replication::measure(scale).await,
            Self::Failover => failover::measure().await,
            Self::Groups => groups::measure(scale).await,
            Self::Compaction => compaction::measure(scale).await,
            Self::Quotas => quotas::measure(scale).await,
            Self::Acls => acls::measure(scale).await,
            Self::Tools => tools::measure().await,
            Self::Recovery => recovery::measure(scale).await,
        }
    }
}
