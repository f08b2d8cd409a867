//! Appending, as a leader and as a follower, and the rolling of segments.

use std::io::IoSlice;

use zurau_wire::clock;
use zurau_wire::decision;
use zurau_wire::ids::{LeaderEpoch, Offset};
use zurau_wire::record::{Batch, BatchHeader, Batches, Checked, Compression, Magic, Marker};

use super::tail::Tail;
use super::{Log, Offsets, State};
use crate::decisions::{Decision, RollCause};
use crate::disk;
use crate::error::{AppendError, Result};

/// Where a batch lies. For a retry nothing is written, and this tells of the original.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    pub first_offset: Offset,
    pub last_offset: Offset,
    /// Present if the topic stamps records itself.
    pub log_append_time: Option<i64>,
}

/// What decides when the active segment is too old.
pub struct Rolling {
    first_timestamp: Option<i64>,
    started_ms: i64,
    /// This segment's share of `segment.jitter.ms`.
    jitter: f64,
}

impl Rolling {
    pub fn new(first_timestamp: Option<i64>) -> Self {
        Self { first_timestamp, started_ms: clock::now_ms(), jitter: fastrand::f64() }
    }

    /// As in Kafka, a segment ages by its records' timestamps, and by the clock only without them.
    pub fn age_ms(&self, timestamp: i64, now_ms: i64) -> i64 {
        match self.first_timestamp {
            Some(first) => timestamp.saturating_sub(first),
            None => now_ms - self.started_ms,
        }
    }
}

impl State {
    fn cause_to_roll(&self, batch: &BatchHeader, now_ms: i64) -> Option<RollCause> {
        let (active, config) = (self.contents.active(), &self.config);
        let age_ms = self.rolling.age_ms(batch.max_timestamp, now_ms);
        let jitter_ms =
            config.segment_jitter_ms.min(config.segment_ms) as f64 * self.rolling.jitter;
        let index_limit = config.segment_index_bytes;
        if !active.reaches(batch.last_offset) {
            Some(RollCause::OffsetRange)
        } else if active.size == 0 {
            None
        } else if active.size + batch.size as u64 > config.segment_bytes {
            Some(RollCause::Size)
        } else if active.size + batch.size as u64 > *disk::LARGEST_FILE {
            Some(RollCause::FileSizeLimit)
        } else if age_ms > config.segment_ms - jitter_ms as i64 {
            Some(RollCause::Age)
        } else if config.cleanup_policy.compact && age_ms > config.max_compaction_lag_ms {
            Some(RollCause::CompactionLag)
        } else if active.offsets.lacks_room(1, index_limit)
            || active.times.lacks_room(2, index_limit)
        {
            // The time index keeps room for the entry that seals it.
            Some(RollCause::IndexSize)
        } else {
            None
        }
    }

    /// Forgets what was known of the active segment, because there is a new one.
    pub(super) fn begin_segment(&mut self) {
        self.log_end = self.contents.end;
        self.rolling = Rolling::new(None);
        self.tail = Tail::new(self.log_end, 0);
    }
}

/// Batches on their way into the log. Each is taken into the state at once, so that the next is
/// checked against it, and all go out in one write. No undoing is needed: a failed write takes the
/// directory offline.
struct Run<'a> {
    log: &'a Log,
    state: &'a mut State,
    now_ms: i64,
    unwritten: Vec<IoSlice<'a>>,
}

impl<'a> Run<'a> {
    fn add(
        &mut self,
        batch: &BatchHeader,
        marker: Option<Marker>,
        bytes: &[&'a [u8]],
    ) -> Result<()> {
        if let Some(cause) = self.state.cause_to_roll(batch, self.now_ms) {
            self.write()?;
            let end = self.state.contents.end;
            let base =
                if batch.last_offset - end > i32::MAX.into() { batch.base_offset } else { end };
            self.log.roll(self.state, base, cause)?;
        }
        let State { contents, config, rolling, tail, .. } = self.state;
        if contents.active().size == 0 {
            rolling.first_timestamp = Some(batch.max_timestamp).filter(|&time| time > 0);
            if config.preallocate {
                disk::reserve(&*contents.active().file.file()?, config.segment_bytes);
            }
        }
        contents.note(batch, marker, config.index_interval_bytes, self.now_ms);
        if batch.magic < Magic::V2
            && batch.compression == Compression::None
            && batch.record_count > 1
        {
            // A read can start at any of these old messages, and only the file tells where each is.
            *tail = Tail::new(contents.end, contents.active().size);
        } else {
            tail.push(contents.end, contents.active().size, self.now_ms);
        }
        self.unwritten.extend(bytes.iter().map(|bytes| IoSlice::new(bytes)));
        Ok(())
    }

    fn write(&mut self) -> Result<()> {
        let bytes = self.unwritten.iter().map(|piece| piece.len() as u64).sum();
        if bytes > 0 {
            self.state.contents.active_mut().write(&mut self.unwritten)?;
            self.unwritten.clear();
            self.state.log_end = self.state.contents.end;
            self.log.note_unflushed(self.state, bytes);
        }
        Ok(())
    }

    fn add_as_leader(
        &mut self,
        epoch: LeaderEpoch,
        batch: &'a mut Checked,
    ) -> Result<Result<Appended, AppendError>> {
        let producers = &self.state.contents.producers;
        let (marker, log_append_time) = (batch.marker(), batch.log_append_time());
        // Only coordinators write markers, and to the internal topics.
        let sequenced = !batch.header().is_control && !self.log.partition.topic.is_internal();
        Ok(match producers.check(batch.header(), marker, sequenced) {
            Err(refusal) => {
                let (partition, producer) = (&self.log.partition, batch.header().producer_id);
                tracing::warn!("{partition}: refused a batch of producer {producer}: {refusal}");
                Err(refusal.into())
            }
            Ok(Some(original)) => Ok(Appended {
                first_offset: original.first_offset,
                last_offset: original.last_offset,
                log_append_time: log_append_time.map(|_| original.timestamp),
            }),
            Ok(None) => {
                batch.assign(self.state.contents.end, epoch);
                let batch: &'a Checked = batch;
                self.add(batch.header(), marker, &batch.slices())?;
                let BatchHeader { base_offset: first_offset, last_offset, .. } = *batch.header();
                Ok(Appended { first_offset, last_offset, log_append_time })
            }
        })
    }
}

impl Log {
    /// Gives the batches their offsets and `epoch`, and writes them with one system call. There is
    /// one result for each; a refused batch does not hinder the next.
    pub fn append_as_leader(
        &self,
        epoch: LeaderEpoch,
        now_ms: i64,
        batches: &mut [Checked],
    ) -> Vec<Result<Appended, AppendError>> {
        let count = batches.len();
        let _writer = self.writer.lock();
        let appended = self.writable_state().and_then(|mut state| {
            let unwritten = Vec::with_capacity(2 * count);
            let mut run = Run { log: self, state: &mut state, now_ms, unwritten };
            let added: Result<Vec<_>> =
                batches.iter_mut().map(|batch| run.add_as_leader(epoch, batch)).collect();
            let written = added.and_then(|results| run.write().map(|()| results));
            state.home.fence(written)
        });
        appended.unwrap_or_else(|error| vec![Err(error.into()); count])
    }

    /// Where an empty replica has to start over before it can take these records of its leader.
    /// That is when the leader's log starts inside their first batch, and so does the replica.
    pub fn start_needed_for(&self, records: &[u8]) -> Option<Offset> {
        let Offsets { log_start, log_end, .. } = self.offsets();
        let first = Batches::new(records).next().filter(|_| log_start == log_end)?.ok()?;
        let start = first.verify().and_then(|()| first.first_offset()).ok()?;
        (start.next()..=first.last_offset).contains(&log_end).then_some(start)
    }

    /// Writes what the leader sent, as it is and whatever its size. A partial batch at the end is
    /// ignored. If any batch is corrupt or out of order, nothing is written.
    pub fn append_as_follower(&self, records: &[u8], now_ms: i64) -> Result<(), AppendError> {
        let batches = verified(records)?;
        let Some((first, _)) = batches.first() else { return Ok(()) };
        let found = first.first_offset()?;
        let _writer = self.writer.lock();
        let mut state = self.writable_state()?;
        if found < state.log_end {
            return Err(AppendError::OutOfOrder { expected: state.log_end, found });
        }
        let unwritten = Vec::with_capacity(batches.len());
        let mut run = Run { log: self, state: &mut state, now_ms, unwritten };
        let written = (batches.iter())
            .try_for_each(|(batch, marker)| run.add(batch, *marker, &[batch.bytes()]))
            .and_then(|()| run.write());
        Ok(state.home.fence(written)?)
    }

    /// Starts a new segment at `base`. The caller holds `writer`, and fences the log on failure.
    pub(super) fn roll(&self, state: &mut State, base: Offset, cause: RollCause) -> Result<()> {
        if state.config.preallocate {
            // Gives back the blocks that were reserved and not used.
            let active = state.contents.active();
            disk::cut(active.file.path(), active.size)?;
        }
        state.contents.roll(base)?;
        state.begin_segment();
        self.note_unflushed(state, 0);
        decision::record(&Decision::SegmentRolled {
            partition: self.partition.clone(),
            base,
            cause,
        });
        Ok(())
    }
}

/// The whole batches in `records`, each with its marker, if their checksums and offsets are right.
fn verified(records: &[u8]) -> Result<Vec<(Batch<'_>, Option<Marker>)>, AppendError> {
    let mut expected = Offset(0);
    let verify = |batch: Result<_, _>| {
        let batch: Batch = batch?;
        batch.verify()?;
        if batch.base_offset < expected || batch.last_offset < batch.base_offset {
            return Err(AppendError::OutOfOrder { expected, found: batch.base_offset });
        }
        expected = batch.next_offset();
        let marker = batch.marker()?;
        Ok((batch, marker))
    };
    Batches::new(records).map(verify).collect()
}
