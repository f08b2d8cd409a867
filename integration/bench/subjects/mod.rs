//! What is measured: a file per subject, each with a cluster of its own.

mod acls;
mod classroom;
mod clients;
mod compaction;
mod failover;
mod fetch;
mod groups;
mod load;
mod metrics;
mod partitions;
mod produce;
mod quotas;
mod rebalance;
mod recovery;
mod replication;
mod startup;
mod tail;
mod tools;
mod variants;

use crate::trial::Trial;

/// How often a measurement is repeated for its median.
const ROUNDS: usize = 5;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Subject {
    Startup,
    Produce,
    Fetch,
    Replication,
    Variants,
    Clients,
    Tail,
    Partitions,
    Growth,
    Failover,
    Groups,
    Compaction,
    Quotas,
    Acls,
    Metrics,
    Tools,
    Rebalance,
    Lessons,
    Console,
    // Last, because the disk may stay busy with its gigabytes for a while.
    Recovery,
}

impl Subject {
    /// Whether Kafka is measured too.
    pub fn is_compared(self) -> bool {
        use Subject::*;
        matches!(
            self,
            Startup | Produce | Fetch | Replication | Variants | Clients | Tail | Partitions
        )
    }

    pub async fn measure(self, trial: &mut Trial) -> anyhow::Result<()> {
        match self {
            Self::Startup => startup::measure(trial).await,
            Self::Produce => produce::measure(trial).await,
            Self::Fetch => fetch::measure(trial).await,
            Self::Replication => replication::measure(trial).await,
            Self::Variants => variants::measure(trial).await,
            Self::Clients => clients::measure(trial).await,
            Self::Tail => tail::measure(trial).await,
            Self::Partitions => partitions::measure(trial).await,
            Self::Growth => partitions::measure_growth(trial).await,
            Self::Failover => failover::measure(trial).await,
            Self::Groups => groups::measure(trial).await,
            Self::Compaction => compaction::measure(trial).await,
            Self::Quotas => quotas::measure(trial).await,
            Self::Acls => acls::measure(trial).await,
            Self::Metrics => metrics::measure(trial).await,
            Self::Tools => tools::measure(trial).await,
            Self::Rebalance => rebalance::measure(trial).await,
            Self::Lessons => classroom::measure("lessons"),
            Self::Console => classroom::measure("console"),
            Self::Recovery => recovery::measure(trial).await,
        }
    }
}
