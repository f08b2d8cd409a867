//! Dropping the start of a log: by age, by size, or on request.
//!
//! First the log start offset rises and is checkpointed. Only then do the segments below it go, so
//! no crash can bring back an old record without those that followed it. A full directory
//! cannot wait for a checkpoint, and relies on the segments going oldest first.

use zurau_wire::decision;
use zurau_wire::ids::Offset;

use super::{Log, State};
use crate::decisions::{Decision, RetentionCause, RollCause};
use crate::disk;
use crate::error::{Result, if_space};
use crate::names::{FileKind, Stage};
use crate::segment::{Segment, files_of, remove_files, restage};

impl State {
    fn raise_log_start(&mut self, offset: Offset) {
        let offset = offset.min(self.high_watermark);
        if offset > self.log_start {
            self.log_start = offset;
            self.contents.epochs.drop_before(offset);
            self.home.note_change();
        }
    }

    /// The offset below which `retention.bytes` wants no segment.
    fn size_horizon(&self) -> Offset {
        let (contents, mut horizon) = (&self.contents, Offset(0));
        let Some(mut excess) =
            self.config.retention_bytes.and_then(|limit| contents.size().checked_sub(limit))
        else {
            return horizon;
        };
        for (number, segment) in contents.segments.iter().enumerate() {
            if segment.size > excess || contents.end_of(number) > self.high_watermark {
                break;
            }
            (excess, horizon) = (excess - segment.size, contents.end_of(number));
        }
        horizon
    }
}

impl Log {
    /// Hides the records below `offset`, but none at or above the high watermark. The next
    /// checkpoint makes that durable, and the next retention check frees the space.
    pub fn raise_log_start(&self, offset: Offset) {
        self.state.lock().raise_log_start(offset);
    }

    /// Raises the log start offset past the segments that the topic's retention gives up.
    pub(crate) fn apply_retention(&self, now_ms: i64) -> Result<()> {
        let config = self.config();
        if !config.cleanup_policy.delete {
            return Ok(());
        }
        if let Some(retention_ms) = config.retention_ms {
            self.expire_below(
                self.age_horizon(now_ms.saturating_sub(retention_ms))?,
                RetentionCause::Age,
            );
        }
        let horizon = self.open_state()?.size_horizon();
        self.expire_below(horizon, RetentionCause::Size);
        Ok(())
    }

    fn expire_below(&self, log_start: Offset, cause: RetentionCause) {
        let mut state = self.state.lock();
        if state.log_start < log_start && log_start <= state.high_watermark {
            state.raise_log_start(log_start);
            let partition = self.partition.clone();
            decision::record(&Decision::LogStartRaised { partition, log_start, cause });
        }
    }

    /// The end of the first run of committed segments that were last written before `time_ms`.
    fn age_horizon(&self, time_ms: i64) -> Result<Offset> {
        let mut horizon = Offset(0);
        loop {
            let state = self.open_state()?;
            horizon = horizon.max(state.log_start);
            let number = state.contents.floor(horizon);
            let (segment, end) = (&state.contents.segments[number], state.contents.end_of(number));
            let young = segment.max_timestamp().is_some_and(|latest| latest >= time_ms);
            if young || end == horizon || end > state.high_watermark {
                return Ok(horizon);
            }
            let segment = segment.clone();
            drop(state);
            // A segment that compaction has emptied holds nothing back.
            let written = if segment.size == 0 { Ok(i64::MIN) } else { segment.last_written_ms() };
            match self.unless_replaced(&segment, written)? {
                Some(written) if written < time_ms => horizon = end,
                _ => return Ok(horizon),
            }
        }
    }

    /// Deletes the segments that lie wholly below the checkpointed log start offset. Blocks.
    pub(crate) fn delete_old_segments(&self) -> Result<()> {
        let state = self.open_state()?;
        let first_end = state.contents.end_of(0);
        if state.log_start < first_end || first_end == state.contents.segments[0].base {
            return Ok(());
        }
        drop(state);

        let _maintenance = self.maintenance.lock();
        let home = self.home();
        let mut log_start = self.offsets().log_start;
        if home.is_full() {
            home.fence(self.roll_expired_when_full())?;
        } else {
            log_start = log_start.min(home.durable_marks(&self.partition).log_start);
        }
        self.roll_if(RollCause::Expired, |state| state.log_end <= log_start)?;
        let mut state = self.open_state()?;
        let count = state.contents.floor(log_start);
        let old: Vec<Segment> = state.contents.segments.drain(..count).collect();
        drop(state);
        if !old.is_empty() {
            home.fence(self.discard(&old))?;
            let (partition, bytes) = (self.partition.clone(), old.iter().map(|old| old.size).sum());
            let segments = old.len();
            decision::record(&Decision::SegmentsDeleted { partition, segments, bytes, log_start });
        }
        Ok(())
    }

    /// A log that has wholly expired keeps its end offset as the name of a new, empty segment. XFS
    /// creates no file when it is full, so the old segment's offset index becomes that file.
    fn roll_expired_when_full(&self) -> Result<()> {
        let _writer = self.writer.lock();
        let state = self.open_state()?;
        let (active, end) = (state.contents.active().clone(), state.log_end);
        if active.size == 0 || state.log_start < end {
            return Ok(());
        }
        let next = FileKind::Log.path(&state.contents.path, end);
        drop(state);
        // Once the next segment exists, a crash must not leave this one shorter.
        disk::sync(active.file.path())?;
        if if_space(disk::create(&next))?.is_none() {
            let index = active.offsets.file();
            index.retire();
            disk::cut(index.path(), 0)?;
            disk::sync(index.path())?;
            disk::rename(index.path(), &next)?;
        }
        self.roll(&mut self.state.lock(), end, RollCause::Expired)
    }

    /// Starts a new segment if the active one holds anything and that is `wanted`.
    pub(super) fn roll_if(&self, cause: RollCause, wanted: impl Fn(&State) -> bool) -> Result<()> {
        let _writer = self.writer.lock();
        let mut state = self.open_state()?;
        if state.contents.active().size == 0 || !wanted(&state) {
            return Ok(());
        }
        let base = state.log_end;
        let rolled = self.roll(&mut state, base, cause);
        state.home.fence(rolled)
    }

    /// Renames segments to `.deleted`, oldest first, and has them removed after
    /// `file.delete.delay.ms`. The caller holds `maintenance`.
    pub(super) fn discard(&self, segments: &[Segment]) -> Result<()> {
        let mut state = self.state.lock();
        state.contents.names_unsynced = true;
        let (home, folder) = (state.home.clone(), state.contents.path.clone());
        drop(state);
        segments.iter().for_each(Segment::retire);
        for segment in segments {
            if home.is_full() {
                // Even a longer name can need space.
                remove_files(&folder, segment.base, Stage::Live)?;
                continue;
            }
            restage(&folder, files_of(segment.base, Stage::Live), Stage::Deleted)?;
            self.services.remove_segment_later(self.delete_delay(), &home, &folder, segment.base);
        }
        Ok(())
    }

    /// Forgets the producers that wrote nothing after `horizon_ms`.
    pub(crate) fn expire_producers(&self, horizon_ms: i64) {
        self.state.lock().contents.producers.expire(horizon_ms);
    }

    /// Stops counting on old batches being in the page cache.
    pub(crate) fn cool(&self, now_ms: i64) {
        self.state.lock().tail.cool(now_ms);
    }
}
