//! Answers ListOffsets: the first offset, the last, the first at a point in time, or the newest.

use tokio::task::block_in_place;
use zurau_storage::{Log, UpTo};
use zurau_wire::config::MessageFormat;
use zurau_wire::ids::{LeaderEpoch, Offset};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::NO_TIMESTAMP;

use super::driver::partition::Partition;
use super::platform::Platform;
use super::rules::fetch::Reader;

pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;
pub const MAX_TIMESTAMP: i64 = -3;

#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub offset: Offset,
    pub timestamp: i64,
    pub epoch: Option<LeaderEpoch>,
}

impl<P: Platform<Log = Log>> Partition<P> {
    /// The first offset at or after a time, or the one that a constant above stands for.
    pub fn offset_at(
        &self,
        timestamp: i64,
        reader: &Reader,
        epoch: Option<LeaderEpoch>,
    ) -> Result<Option<Found>, ErrorCode> {
        let log = self.log();
        let (offsets, epoch_start, own_epoch) = self.inspect(|replica| {
            replica.check_reader(reader, epoch)?;
            let epoch_start = replica.leader().ok().map(|leader| leader.epoch_start());
            Ok::<_, ErrorCode>((log.offsets(), epoch_start, LeaderEpoch::known(replica.epoch().0)))
        })?;
        let end = reader.sees().of(&offsets);
        // A new leader's watermark may be behind one that a consumer has been told already.
        let end_is_unsure = reader.sees() != UpTo::LogEnd
            && epoch_start.is_some_and(|start| offsets.high_watermark < start);

        let untimed = |offset, epoch| Found { offset, timestamp: NO_TIMESTAMP, epoch };
        let search = || {
            let timestamp = match timestamp {
                MAX_TIMESTAMP => log.max_timestamp(end)?,
                _ => Some(timestamp),
            };
            timestamp.map_or(Ok(None), |timestamp| log.offset_for_timestamp(timestamp))
        };
        let found = match timestamp {
            EARLIEST => Some(untimed(offsets.log_start, log.epoch_at(offsets.log_start))),
            LATEST => (!end_is_unsure).then(|| untimed(end, own_epoch)),
            _ if log.config().message_format == MessageFormat::V0 => {
                return Err(ErrorCode::UnsupportedForMessageFormat);
            }
            _ => block_in_place(search)
                .map_err(|error| error.code())?
                .filter(|found| found.offset < end)
                .map(|it| Found {
                    offset: it.offset,
                    timestamp: it.timestamp,
                    epoch: it.leader_epoch,
                }),
        };
        if end_is_unsure && (found.is_none() || timestamp == MAX_TIMESTAMP) {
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
        let log = self.log();
        self.inspect(|replica| replica.check_reader(reader, None))?;
        let mut found =
            block_in_place(|| log.segment_offsets_before(timestamp, zurau_wire::clock::now_ms()))
                .map_err(|error| error.code())?;
        if reader.sees() != UpTo::LogEnd {
            let high_watermark = log.offsets().high_watermark;
            found.iter_mut().for_each(|offset| *offset = high_watermark.min(*offset));
            found.dedup();
        }
        found.truncate(most);
        Ok(found)
    }
}
