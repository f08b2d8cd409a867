//! What a broker decides about its replicas.

use std::fmt;

use itertools::Itertools;
use serde::Serialize;
use zurau_wire::ids::{BrokerId, LeaderEpoch, Offset, TopicPartition};

#[derive(Debug, Serialize)]
pub struct Decision<'a> {
    #[serde(flatten)]
    pub partition: &'a TopicPartition,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Event {
    Leading { epoch: LeaderEpoch, log_end: Offset, isr: Vec<BrokerId> },
    Following { epoch: LeaderEpoch, leader: BrokerId },
    Leaderless { epoch: LeaderEpoch },
    LeadershipRefused { epoch: LeaderEpoch },
    DoubtEnded { leader: BrokerId },
    ReplicaStopped,
    ReplicaDeleted,
    DeletionRefused,
    IsrShrunk { left: Vec<BrokerId>, isr: Vec<BrokerId>, max_lag_ms: u64 },
    IsrExpanded { joined: Vec<BrokerId>, isr: Vec<BrokerId> },
    Deposed { epoch: LeaderEpoch },
    Truncated { from: Offset, to: Offset, high_watermark: Offset, leader: BrokerId },
    RestartedAtLeaderStart { from: Offset, to: Offset, leader: BrokerId },
}

impl zurau_wire::decision::Decision for Decision<'_> {
    fn is_warning(&self) -> bool {
        match self.event {
            Event::Truncated { to, high_watermark, .. } => to < high_watermark,
            Event::IsrShrunk { .. }
            | Event::Deposed { .. }
            | Event::DeletionRefused
            | Event::LeadershipRefused { .. } => true,
            _ => false,
        }
    }
}

impl fmt::Display for Decision<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |ids: &[BrokerId]| ids.iter().join(",");
        write!(f, "{}: ", self.partition)?;
        match &self.event {
            Event::Leading { epoch, log_end, isr } => write!(
                f,
                "leading from offset {log_end} in leader epoch {epoch} with ISR {}, \
                 as the controller decided",
                list(isr)
            ),
            Event::Following { epoch, leader } => write!(
                f,
                "following broker {leader} in leader epoch {epoch}, as the controller decided"
            ),
            Event::Leaderless { epoch } => {
                write!(f, "waiting, because leader epoch {epoch} has no live leader")
            }
            Event::LeadershipRefused { epoch } => write!(
                f,
                "refusing to lead in leader epoch {epoch}, because this replica may have lost records"
            ),
            Event::DoubtEnded { leader } => {
                write!(f, "known to be complete, because it has caught up with leader {leader}")
            }
            Event::ReplicaStopped => write!(f, "stopped, as the controller asked"),
            Event::ReplicaDeleted => write!(f, "deleted, as the controller asked"),
            Event::DeletionRefused => write!(
                f,
                "kept against a request to delete it, because ZooKeeper assigns it to this broker"
            ),
            Event::IsrShrunk { left, isr, max_lag_ms } => write!(
                f,
                "ISR shrank to {}, because broker {} had not caught up for {max_lag_ms} ms \
                 (replica.lag.time.max.ms)",
                list(isr),
                list(left)
            ),
            Event::IsrExpanded { joined, isr } => {
                write!(f, "ISR grew to {}, because broker {} caught up", list(isr), list(joined))
            }
            Event::Deposed { epoch } => write!(
                f,
                "stopped leading, because ZooKeeper has moved on from leader epoch {epoch}"
            ),
            Event::Truncated { from, to, high_watermark, leader } => {
                let last = *from - 1;
                write!(f, "discarded offsets {to} to {last}, which leader {leader} does not hold")?;
                if to < high_watermark {
                    write!(f, "; offsets {to} to {} had been committed", *high_watermark - 1)?;
                }
                Ok(())
            }
            Event::RestartedAtLeaderStart { from, to, leader } => write!(
                f,
                "starting afresh at offset {to}, where the log of leader {leader} begins, \
                 because ours ended at {from}"
            ),
        }
    }
}
