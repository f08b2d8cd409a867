//! What is measured: a file per subject.

mod acls;
mod caller;
mod classroom;
mod clients;
mod compaction;
mod consumers;
mod cost;
mod delay;
mod delay_line;
mod disk;
mod exchange;
mod failover;
mod fetch;
mod groups;
mod large_failover;
mod latency;
mod load;
mod memory_limit;
mod metrics;
mod pace;
mod partitions;
mod produce;
mod quotas;
mod rebalance;
mod recovery;
mod replication;
mod segments;
mod shared;
mod startup;
mod syncs;
mod tail;
mod tailing;
mod tools;
mod topics;
mod transactions;
mod truncation;
mod variants;
mod waiters;

pub use self::shared::SharedBroker;
use crate::trial::Trial;

/// How often a measurement is repeated for its median.
const ROUNDS: usize = 5;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Subject {
    Startup,
    Produce,
    Fetch,
    Latency,
    Consumers,
    Clients,
    Variants,
    Replication,
    Delay,
    Waiters,
    Tail,
    Syncs,
    Partitions,
    Growth,
    Failover,
    LargeFailover,
    Topics,
    Truncation,
    Groups,
    Transactions,
    Compaction,
    Quotas,
    Acls,
    Metrics,
    Tools,
    Rebalance,
    Lessons,
    Console,
    // Last, because the disk may stay busy with their files for a while.
    Disk,
    Segments,
    Recovery,
}

impl Subject {
    /// Whether it uses the [`SharedBroker`]. Every other subject has a cluster of its own.
    pub fn shares_a_broker(self) -> bool {
        matches!(
            self,
            Self::Produce
                | Self::Fetch
                | Self::Latency
                | Self::Consumers
                | Self::Clients
                | Self::Variants
        )
    }

    /// Whether Kafka is measured too.
    pub fn is_compared(self) -> bool {
        use Subject::*;
        matches!(
            self,
            Startup
                | Produce
                | Fetch
                | Replication
                | Variants
                | Clients
                | Tail
                | Latency
                | Consumers
                | Delay
                | Partitions
                | Groups
                | Transactions
                | Syncs
                | Disk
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
            Self::Latency => latency::measure(trial).await,
            Self::Consumers => consumers::measure(trial).await,
            Self::Waiters => waiters::measure(trial).await,
            Self::Delay => delay::measure(trial).await,
            Self::Tail => tail::measure(trial).await,
            Self::Partitions => partitions::measure(trial).await,
            Self::Growth => partitions::measure_growth(trial).await,
            Self::Failover => failover::measure(trial).await,
            Self::LargeFailover => large_failover::measure(trial).await,
            Self::Topics => topics::measure(trial).await,
            Self::Truncation => truncation::measure(trial).await,
            Self::Groups => groups::measure(trial).await,
            Self::Transactions => transactions::measure(trial).await,
            Self::Compaction => compaction::measure(trial).await,
            Self::Quotas => quotas::measure(trial).await,
            Self::Acls => acls::measure(trial).await,
            Self::Metrics => metrics::measure(trial).await,
            Self::Tools => tools::measure(trial).await,
            Self::Rebalance => rebalance::measure(trial).await,
            Self::Lessons => classroom::measure("lessons"),
            Self::Console => classroom::measure("console"),
            Self::Syncs => syncs::measure(trial).await,
            Self::Disk => disk::measure(trial).await,
            Self::Segments => segments::measure(trial).await,
            Self::Recovery => recovery::measure(trial).await,
        }
    }
}
