//! Finding offsets by time, for ListOffsets.

use zurau_wire::ids::{LeaderEpoch, Offset};

use super::Log;
use crate::disk;
use crate::error::{Result, if_present};
use crate::segment::Segment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timestamped {
    pub offset: Offset,
    pub timestamp: i64,
    pub leader_epoch: Option<LeaderEpoch>,
}

impl Log {
    /// The first record whose timestamp is `timestamp` or later. The caller hides it if it lies
    /// past what its reader may see. Blocks.
    pub fn offset_for_timestamp(&self, timestamp: i64) -> Result<Option<Timestamped>> {
        let mut from = Offset(0);
        loop {
            let state = self.open_state()?;
            let contents = &state.contents;
            from = from.max(state.log_start);
            let reaches = |&number: &usize| {
                contents.segments[number].max_timestamp().unwrap_or(0) >= timestamp
            };
            let candidate = (contents.floor(from)..contents.segments.len()).find(reaches);
            let Some(number) = candidate.filter(|_| from < state.log_end) else { return Ok(None) };
            let (segment, end) = (contents.segments[number].clone(), contents.end_of(number));
            drop(state);
            match self.unless_replaced(&segment, search(&segment, from, timestamp))? {
                Some(Some(found)) => return Ok(Some(found)),
                Some(None) => from = end,
                None => {}
            }
        }
    }

    /// The answer to version 0 of ListOffsets, falling: the start of each segment that was last
    /// written at or before `timestamp`, and the log's end. -1 means all and -2 the first. Blocks.
    pub fn segment_offsets_before(&self, timestamp: i64, now_ms: i64) -> Result<Vec<Offset>> {
        let state = self.open_state()?;
        let start_of =
            |segment: &Segment| (segment.base.max(state.log_start), segment.file.clone());
        let starts: Vec<_> = state.contents.segments.iter().map(start_of).collect();
        let end = (state.contents.active().size > 0).then_some(state.log_end);
        drop(state);

        let mut offsets: Vec<Offset> = starts.iter().map(|(start, _)| *start).chain(end).collect();
        let count = match timestamp {
            -2 => 1,
            -1 => offsets.len(),
            _ if end.is_some() && now_ms <= timestamp => offsets.len(),
            _ => {
                let mut count = starts.len();
                for (_, file) in starts.iter().rev() {
                    let modified = self.watch(if_present(disk::modified_ms(file.path())))?;
                    if modified.is_some_and(|modified| modified <= timestamp) {
                        break;
                    }
                    count -= 1;
                }
                count
            }
        };
        offsets.truncate(count);
        offsets.reverse();
        Ok(offsets)
    }
}

fn search(segment: &Segment, from: Offset, timestamp: i64) -> Result<Option<Timestamped>> {
    let earlier = segment.times.last_where(|entry| entry.timestamp < timestamp)?;
    let mut scanner = segment.scan_from(earlier.map_or(from, |entry| entry.offset.max(from)))?;
    while let Some(header) = scanner.find(|batch, _| batch.max_timestamp >= timestamp)? {
        let found = scanner.inspect(|batch| {
            for record in &batch.records()? {
                let record = record?;
                if record.timestamp >= timestamp && record.offset >= from {
                    return Ok(Some((record.offset, record.timestamp)));
                }
            }
            Ok(None)
        })?;
        if let Some((offset, timestamp)) = found {
            let leader_epoch = LeaderEpoch::known(header.leader_epoch.0);
            return Ok(Some(Timestamped { offset, timestamp, leader_epoch }));
        }
    }
    Ok(None)
}
