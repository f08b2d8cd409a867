//! Reads a partition for one fetch.

use std::sync::Arc;
use std::time::Instant;

use tokio::task::spawn_blocking;

use super::{Partition, Role, State};
use crate::ids::{BrokerId, LeaderEpoch, Offset};
use crate::log::{Read, ReadError, UpTo};
use crate::protocol::ErrorCode;
use crate::replica::interest::{Change, Interest};
use crate::replica::leader::{Extent, Leader};
use crate::resources::threads;

/// Who asks, which decides what may be seen and on which replica.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reader {
    Follower(BrokerId),
    Consumer {
        read_committed: bool,
        /// Present if it understands being sent to a follower, and so may read from one.
        rack: Option<String>,
    },
    /// A tool that looks at whichever replica this broker has.
    Inspector,
}

impl Reader {
    pub(super) fn sees(&self) -> UpTo {
        match self {
            Self::Consumer { read_committed: true, .. } => UpTo::LastStable,
            Self::Consumer { .. } => UpTo::HighWatermark,
            Self::Follower(_) | Self::Inspector => UpTo::LogEnd,
        }
    }
}

/// Where a reader stands in one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub epoch: Option<LeaderEpoch>,
    pub offset: Offset,
    /// A follower's own log start.
    pub log_start: Offset,
    pub max_bytes: usize,
}

/// What is left of a fetch for this partition.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub bytes: usize,
    /// Nothing has been found so far, so the first batch is returned whatever its size.
    pub at_least_one: bool,
    /// The request has just arrived. Later reads for it say nothing new about the follower.
    pub on_arrival: bool,
}

pub struct Reading {
    pub read: Read,
    pub preferred_replica: Option<BrokerId>,
    /// Whether the bytes count against the leader's replication throttle.
    pub throttled: bool,
    /// Whether the reader needs no further look until the partition wakes it.
    pub settled: bool,
}

/// What the replica's state allows one read to do.
#[derive(Default)]
struct Terms {
    withheld: bool,
    preferred_replica: Option<BrokerId>,
    throttled: bool,
    needs_admission: bool,
}

impl State {
    /// Whether this replica may answer that reader at all.
    pub(super) fn admit(
        &self,
        reader: &Reader,
        epoch: Option<LeaderEpoch>,
    ) -> Result<(), ErrorCode> {
        self.check_epoch(epoch)?;
        match (&self.role, reader) {
            (Role::Leader { .. }, _) | (_, Reader::Inspector) => Ok(()),
            (Role::Follower { .. }, Reader::Consumer { rack: Some(_), .. }) => Ok(()),
            _ => Err(ErrorCode::NotLeaderOrFollower),
        }
    }
}

impl Partition {
    /// Reads, and subscribes `interest` to the next change that the reader can see.
    pub(in crate::replica) async fn read(
        self: &Arc<Self>,
        reader: &Reader,
        position: Position,
        allowance: Allowance,
        interest: &Arc<Interest>,
    ) -> Result<Reading, ErrorCode> {
        let up_to = reader.sees();
        let read = move |partition: &Self, terms: &Terms, wait: bool| {
            let max_bytes =
                if terms.withheld { 0 } else { position.max_bytes.min(allowance.bytes) };
            let at_least_one = allowance.at_least_one && !terms.withheld;
            partition.log.read(position.offset, max_bytes, up_to, at_least_one, wait)
        };
        let (mut terms, epoch, mut outcome) = {
            let mut state = self.state.lock();
            state.admit(reader, position.epoch)?;
            let terms = match reader {
                Reader::Follower(id) => self.terms_for(&mut state, *id, position, allowance)?,
                _ => self.terms_for_consumer(&state, reader, position.offset),
            };
            if up_to == UpTo::LogEnd {
                state.subscribers.add(Change::Appended, interest);
            }
            if up_to != UpTo::LogEnd || self.context.reads_from_followers {
                state.subscribers.add(Change::Committed, interest);
            }
            let outcome = read(self, &terms, false);
            (terms, state.epoch, outcome)
        };
        if let Err(ReadError::WouldBlock) = outcome {
            let partition = self.clone();
            let _permit = threads::DISK_READS.acquire().await;
            let cold = spawn_blocking(move || (read(&partition, &terms, true), terms));
            (outcome, terms) = cold.await.map_err(|_| ErrorCode::NotLeaderOrFollower)?;
            // Under another role the log may have been cut and written again meanwhile.
            let state = self.state.lock();
            state.admit(reader, Some(epoch)).map_err(|_| ErrorCode::NotLeaderOrFollower)?;
        }
        let read = outcome.map_err(|error| error.code())?;
        // A follower is not woken for the watermark, so it stays due until it has been told.
        let settled = position.offset.min(read.offsets.high_watermark) >= up_to.of(&read.offsets);
        Ok(Reading {
            read,
            settled: settled && !terms.needs_admission && terms.preferred_replica.is_none(),
            preferred_replica: terms.preferred_replica,
            throttled: terms.throttled,
        })
    }

    fn terms_for(
        self: &Arc<Self>,
        state: &mut State,
        follower: BrokerId,
        position: Position,
        allowance: Allowance,
    ) -> Result<Terms, ErrorCode> {
        if state.leader()?.followers().all(|(id, _)| id != follower) {
            return Err(ErrorCode::NotLeaderOrFollower);
        }
        if allowance.on_arrival {
            let extent = Extent { log_start: position.log_start, log_end: position.offset };
            self.follower_fetched(state, follower, extent);
        }
        let rules = state.leader()?;
        let in_sync = rules.isr().contains(&follower);
        let throttled = (self.log.config().leader_throttled_replicas)
            .contains(self.id().partition, self.context.me);
        let over_the_limit = || !self.context.leader_throttle.debt(Instant::now()).is_zero();
        Ok(Terms {
            withheld: throttled && !in_sync && over_the_limit(),
            throttled,
            needs_admission: !in_sync || rules.extent_of(follower).is_none(),
            preferred_replica: None,
        })
    }

    fn terms_for_consumer(&self, state: &State, reader: &Reader, offset: Offset) -> Terms {
        let preferred_replica = match (reader, state.leader()) {
            (Reader::Consumer { rack: Some(rack), .. }, Ok(rules))
                if self.context.reads_from_followers && !rack.is_empty() =>
            {
                self.follower_in_rack(rules, rack, offset)
            }
            _ => None,
        };
        Terms { withheld: preferred_replica.is_some(), preferred_replica, ..Terms::default() }
    }

    /// The furthest in-sync follower in the rack that holds the offset, unless the leader is there.
    fn follower_in_rack(&self, rules: &Leader, rack: &str, offset: Offset) -> Option<BrokerId> {
        let view = self.context.metadata.view();
        let in_rack = |id| view.brokers.get(&id).is_some_and(|it| it.rack.as_deref() == Some(rack));
        if in_rack(self.context.me) {
            return None;
        }
        let candidates = (rules.followers())
            .filter(|&(id, _)| in_rack(id) && rules.isr().contains(&id))
            .filter_map(|(id, extent)| Some((id, extent?)))
            .filter(|(_, extent)| (extent.log_start..=extent.log_end).contains(&offset));
        candidates.max_by_key(|(_, extent)| extent.log_end).map(|(id, _)| id)
    }
}
