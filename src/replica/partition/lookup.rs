//! Answers questions about offsets: the first, the last, by time and by leader epoch.

use serde::Serialize;
use tokio::task::block_in_place;

use super::{Partition, Reader, Role};
use crate::config::MessageFormat;
use crate::ids::{BrokerId, LeaderEpoch, Offset};
use crate::log::UpTo;
use crate::protocol::ErrorCode;
use crate::record::NO_TIMESTAMP;
use crate::replica::leader::Extent;

pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;

#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub offset: Offset,
    pub timestamp: i64,
    pub epoch: Option<LeaderEpoch>,
}

/// What a replica believes about itself, for metrics and for operators.
#[derive(Debug, Serialize)]
#[serde(tag = "role", rename_all = "snake_case")]
pub enum Standing {
    Leader { leader_epoch: LeaderEpoch, isr: Vec<BrokerId>, followers: Vec<FollowerStanding> },
    Follower { leader_epoch: LeaderEpoch, leader: BrokerId },
    Idle { leader_epoch: LeaderEpoch },
}

#[derive(Debug, Serialize)]
pub struct FollowerStanding {
    id: BrokerId,
    #[serde(flatten)]
    pub extent: Option<Extent>,
}

impl Partition {
    pub fn standing(&self) -> Standing {
        let state = self.state.lock();
        let leader_epoch = state.epoch;
        match &state.role {
            Role::Leader { rules, .. } => {
                let followers =
                    rules.followers().map(|(id, extent)| FollowerStanding { id, extent });
                let (isr, followers) = (rules.isr().to_vec(), followers.collect());
                Standing::Leader { leader_epoch, isr, followers }
            }
            Role::Follower { leader } => Standing::Follower { leader_epoch, leader: *leader },
            Role::Idle => Standing::Idle { leader_epoch },
        }
    }

    /// The first offset at or after a time; -1 asks for the end and -2 for the start.
    pub fn offset_at(
        &self,
        timestamp: i64,
        reader: &Reader,
        epoch: Option<LeaderEpoch>,
    ) -> Result<Option<Found>, ErrorCode> {
        let state = self.state.lock();
        state.admit(reader, epoch)?;
        let offsets = self.log.offsets();
        let end = reader.sees().of(&offsets);
        // A new leader's watermark may be behind one that a consumer has been told already.
        let end_is_unsure = reader.sees() != UpTo::LogEnd
            && state.leader().is_ok_and(|rules| offsets.high_watermark < rules.epoch_start());
        let own_epoch = LeaderEpoch::known(state.epoch.0);
        drop(state);

        let untimed = |offset, epoch| Found { offset, timestamp: NO_TIMESTAMP, epoch };
        let found = match timestamp {
            EARLIEST => Some(untimed(offsets.log_start, self.log.epoch_at(offsets.log_start))),
            LATEST => (!end_is_unsure).then(|| untimed(end, own_epoch)),
            _ if self.log.config().message_format == MessageFormat::V0 => {
                return Err(ErrorCode::UnsupportedForMessageFormat);
            }
            _ => block_in_place(|| self.log.offset_for_timestamp(timestamp))
                .map_err(|error| error.code())?
                .filter(|found| found.offset < end)
                .map(|it| Found {
                    offset: it.offset,
                    timestamp: it.timestamp,
                    epoch: it.leader_epoch,
                }),
        };
        if found.is_none() && end_is_unsure {
            Err(ErrorCode::OffsetNotAvailable)
        } else {
            Ok(found)
        }
    }

    /// ListOffsets v0: the starts of the segments that were last written before a time, newest
    /// first.
    pub fn offsets_before(
        &self,
        timestamp: i64,
        most: usize,
        reader: &Reader,
    ) -> Result<Vec<Offset>, ErrorCode> {
        self.state.lock().admit(reader, None)?;
        let mut found =
            block_in_place(|| self.log.segment_offsets_before(timestamp, crate::clock::now_ms()))
                .map_err(|error| error.code())?;
        if reader.sees() != UpTo::LogEnd {
            let high_watermark = self.log.offsets().high_watermark;
            found.iter_mut().for_each(|offset| *offset = high_watermark.min(*offset));
            found.dedup();
        }
        found.truncate(most);
        Ok(found)
    }

    /// The newest epoch in the log at or below `asked`, and the offset at which it ends.
    pub fn end_of_epoch(
        &self,
        asked: LeaderEpoch,
        current: Option<LeaderEpoch>,
    ) -> Result<Option<(LeaderEpoch, Offset)>, ErrorCode> {
        let state = self.state.lock();
        state.check_epoch(current)?;
        state.leader()?;
        Ok(self.log.end_offset_for_epoch(asked))
    }
}
