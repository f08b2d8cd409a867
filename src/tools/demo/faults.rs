//! The faults that can be injected into the demo, how they are asked for, and how they are told.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::ValueEnum;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use zurau_wire::clock::now_ms;
use zurau_wire::decision::Decision;
use zurau_wire::ids::{BrokerId, TopicPartition};

use super::{Exit, LaunchError, MOST_BROKERS};

/// Long enough to see, and short enough for the classroom's timeouts.
const DEFAULT_DELAY_MS: u32 = 300;
const DELAYS_MS: RangeInclusive<u32> = 1..=60_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// End a broker's process at once, with SIGKILL
    Kill,
    /// Shut it down cleanly, with SIGTERM
    Stop,
    /// Start it again
    Start,
    /// Suspend its process, like a very long pause of a garbage collector
    Freeze,
    /// Let a frozen broker run on
    Thaw,
    /// Let nothing pass between it and ZooKeeper
    CutZookeeper,
    /// Let nothing pass between it and the other brokers
    CutPeers,
    /// Delay every message between it and ZooKeeper
    SlowZookeeper,
    /// Delay every message between it and the other brokers
    SlowPeers,
    /// Undo its cuts and delays
    Heal,
    /// Delete all that a broker has stored; it must be down
    EmptyDisk,
    /// Start one more broker
    AddBroker,
    /// Kill the server that leads ZooKeeper
    KillZookeeperLeader,
    /// Kill ZooKeeper servers until no majority is left
    KillZookeeperQuorum,
    /// Start the ZooKeeper servers that are down
    StartZookeeper,
}

impl Fault {
    pub fn needs_broker(self) -> bool {
        use Fault::*;
        !matches!(self, AddBroker | KillZookeeperLeader | KillZookeeperQuorum | StartZookeeper)
    }

    fn slows(self) -> bool {
        matches!(self, Self::SlowPeers | Self::SlowZookeeper)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no fault is hidden").get_name())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FaultRequest {
    pub fault: Fault,
    pub broker: Option<BrokerId>,
    /// What a slow link adds to each message, in each direction.
    pub delay_ms: Option<u32>,
    /// Makes `empty-disk` delete only this partition's log.
    pub partition: Option<TopicPartition>,
}

impl FaultRequest {
    pub fn new(fault: Fault, broker: impl Into<Option<BrokerId>>) -> Self {
        Self { fault, broker: broker.into(), delay_ms: None, partition: None }
    }

    /// Finds the mistakes that are mistakes in any demo.
    pub fn check(&self) -> Result<(), FaultError> {
        let fault = self.fault;
        match (fault.needs_broker(), self.broker, self.delay_ms) {
            (true, None, _) => Err(FaultError::NeedsBroker(fault)),
            (false, Some(_), _) => Err(FaultError::TakesNoBroker(fault)),
            (_, _, Some(_)) if !fault.slows() => Err(FaultError::TakesNoDelay(fault)),
            (_, _, Some(delay)) if !DELAYS_MS.contains(&delay) => Err(FaultError::Delay(delay)),
            _ if self.partition.is_some() && fault != Fault::EmptyDisk => {
                Err(FaultError::TakesNoPartition(fault))
            }
            _ => Ok(()),
        }
    }
}

/// A fault that has been injected.
#[derive(Clone, Debug, Serialize)]
pub struct Injected {
    pub fault: Fault,
    /// The broker that was named, or added.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broker: Option<BrokerId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay_ms: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition: Option<TopicPartition>,
    /// The ZooKeeper servers that were killed or started.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub servers: Vec<u8>,
    /// Taken before the fault is injected, so that none of its effects seems to come first.
    #[serde(skip)]
    pub time_ms: i64,
}

impl From<FaultRequest> for Injected {
    fn from(FaultRequest { fault, broker, delay_ms, partition }: FaultRequest) -> Self {
        let delay_ms = delay_ms.or(fault.slows().then_some(DEFAULT_DELAY_MS));
        Self { fault, broker, delay_ms, partition, servers: Vec::new(), time_ms: now_ms() }
    }
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum DemoEvent {
    Fault(Injected),
    ProcessEnded {
        broker: BrokerId,
        #[serde(skip)]
        exit: Exit,
    },
    ZookeeperEnded {
        server: u8,
        #[serde(skip)]
        exit: Exit,
    },
    /// The ensemble has a leader, after it had none or another.
    ZookeeperElected {
        server: u8,
    },
    /// No majority of the servers runs, and the last of the others has stopped serving.
    ZookeeperQuorumLost {
        running: usize,
        of: usize,
    },
}

impl DemoEvent {
    /// The broker that it happened to, unless it happened to ZooKeeper.
    pub fn broker(&self) -> Option<BrokerId> {
        match *self {
            Self::Fault(Injected { broker, .. }) => broker,
            Self::ProcessEnded { broker, .. } => Some(broker),
            _ => None,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum FaultError {
    #[error("{0} needs a broker's id")]
    NeedsBroker(Fault),
    #[error("{0} takes no broker")]
    TakesNoBroker(Fault),
    #[error("{0} takes no delay; only slow-peers and slow-zookeeper do")]
    TakesNoDelay(Fault),
    #[error("{0} takes no partition; only empty-disk does")]
    TakesNoPartition(Fault),
    #[error("A delay is from 1 to 60000 ms, not {0}")]
    Delay(u32),
    #[error("This demo has no broker {0}")]
    NoBroker(BrokerId),
    #[error("Broker {0} is not running; start it first")]
    Down(BrokerId),
    #[error("Broker {0} is running already")]
    Running(BrokerId),
    #[error("Broker {0} is not frozen")]
    NotFrozen(BrokerId),
    #[error("Broker {0} is using its disk; kill or stop it first")]
    DiskInUse(BrokerId),
    #[error("{} leads out of the demo's directory, so nothing was deleted", .0.display())]
    DiskElsewhere(PathBuf),
    #[error("A demo has at most {MOST_BROKERS} brokers")]
    TooManyBrokers,
    #[error("This demo was given its ZooKeeper with --zookeeper, and leaves it alone")]
    ForeignZookeeper,
    #[error("ZooKeeper has no quorum; run start-zookeeper first")]
    NoQuorum,
    #[error("ZooKeeper has not elected a leader yet; try again")]
    NoLeader,
    #[error("Every ZooKeeper server is running already")]
    ZookeeperRunning,
    #[error("ZooKeeper's servers were started, but do not all serve; see their logs")]
    ZookeeperNotServing,
    #[error("The demo is shutting down")]
    Over,
    #[error(transparent)]
    Launch(#[from] LaunchError),
}

impl Decision for DemoEvent {}

impl fmt::Display for DemoEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fault(injected) => injected.fmt(f),
            Self::ProcessEnded { exit, .. } | Self::ZookeeperEnded { exit, .. } => exit.fmt(f),
            Self::ZookeeperElected { server } => write!(f, "Server {server} leads ZooKeeper"),
            Self::ZookeeperQuorumLost { running, of } => {
                write!(f, "ZooKeeper has no quorum: {running} of {of} servers run")
            }
        }
    }
}

impl fmt::Display for Injected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let broker = self.broker.unwrap_or(BrokerId::NONE);
        let delay = self.delay_ms.unwrap_or_default();
        let servers = match &self.servers[..] {
            [only] => format!("server {only} was"),
            several => format!("servers {} were", several.iter().join(",")),
        };
        match self.fault {
            Fault::Kill => write!(f, "Broker {broker} was killed"),
            Fault::Stop => write!(f, "Broker {broker} was told to shut down"),
            Fault::Start => write!(f, "Broker {broker} was started"),
            Fault::Freeze => write!(f, "Broker {broker} was frozen"),
            Fault::Thaw => write!(f, "Broker {broker} was thawed"),
            Fault::CutZookeeper => write!(f, "Broker {broker} was cut from ZooKeeper"),
            Fault::CutPeers => write!(f, "Broker {broker} was cut from the other brokers"),
            Fault::SlowZookeeper => {
                write!(f, "Broker {broker} was given a delay of {delay} ms to ZooKeeper")
            }
            Fault::SlowPeers => {
                write!(f, "Broker {broker} was given a delay of {delay} ms to the other brokers")
            }
            Fault::Heal => write!(f, "Broker {broker} was connected again"),
            Fault::EmptyDisk => match &self.partition {
                Some(partition) => write!(f, "Broker {broker}'s log of {partition} was deleted"),
                None => write!(f, "Broker {broker}'s disk was emptied"),
            },
            Fault::AddBroker => write!(f, "Broker {broker} was added"),
            Fault::KillZookeeperLeader | Fault::KillZookeeperQuorum => {
                write!(f, "ZooKeeper {servers} killed")
            }
            Fault::StartZookeeper => write!(f, "ZooKeeper {servers} started"),
        }
    }
}
