//! The two values of `cleanup.policy`: deleting old segments, and the log's side of compaction.
//!
//! Retention first raises the log start offset and checkpoints it. Only then are the segments below
//! it deleted, so no crash can bring back an old record without those that followed it. A full
//! directory cannot write a checkpoint, and relies on deleting the oldest segment first.
//!
//! For compaction, this file says what may be cleaned and when, and swaps the new segments in.
//! `cleaner/` writes them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::slice;
use std::sync::Arc;

use zurau_wire::config::TopicConfig;
use zurau_wire::ids::{Offset, ProducerId};
use zurau_wire::{clock, decision};

use super::recovery::ProducerReplay;
use super::{Log, State, flush_all};
use crate::decisions::{CompactionCause, Decision, RetentionCause, RollCause};
use crate::disk;
use crate::error::{Result, if_space};
use crate::names::{FileKind, Stage};
use crate::producers::LastBatch;
use crate::segment::{Segment, files_of, remove_files, rename_to_stage};

impl State {
    fn raise_log_start(&mut self, offset: Offset) {
        let offset = offset.min(self.high_watermark);
        if offset > self.log_start {
            self.log_start = offset;
            self.contents.epochs.drop_before(offset);
            self.log_dir.note_change();
        }
    }

    /// The offset below which segments are to be deleted to meet `retention.bytes`.
    fn size_retention_offset(&self) -> Offset {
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
                self.time_retention_offset(now_ms.saturating_sub(retention_ms))?,
                RetentionCause::Age,
            );
        }
        let horizon = self.open_state()?.size_retention_offset();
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
    fn time_retention_offset(&self, time_ms: i64) -> Result<Offset> {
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
        let log_dir = self.log_dir();
        let mut log_start = self.offsets().log_start;
        if log_dir.is_full() {
            log_dir.offline_on_any_error(self.roll_expired_when_full())?;
        } else {
            log_start = log_start.min(log_dir.checkpointed(&self.partition).log_start);
        }
        self.roll_if(RollCause::Expired, |state| state.log_end <= log_start)?;
        let mut state = self.open_state()?;
        let count = state.contents.floor(log_start);
        let old: Vec<Segment> = state.contents.segments.drain(..count).collect();
        old.iter().for_each(|old| _ = state.contents.bases_with_aborts.remove(&old.base));
        // The damage at which the cleaner stopped may go with them.
        state.compaction.given_up &= old.is_empty();
        drop(state);
        if !old.is_empty() {
            log_dir.offline_on_any_error(self.discard(&old))?;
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
        state.log_dir.offline_on_any_error(rolled)
    }

    /// Renames segments to `.deleted`, oldest first, and has them removed after
    /// `file.delete.delay.ms`. The caller holds `maintenance`.
    pub(super) fn discard(&self, segments: &[Segment]) -> Result<()> {
        let mut state = self.state.lock();
        state.contents.names_unsynced = true;
        let (log_dir, folder) = (state.log_dir.clone(), state.contents.path.clone());
        drop(state);
        segments.iter().for_each(Segment::retire);
        for segment in segments {
            if log_dir.is_full() {
                // Even a longer name can need space.
                remove_files(&folder, segment.base, Stage::Live)?;
                continue;
            }
            rename_to_stage(&folder, files_of(segment.base, Stage::Live), Stage::Deleted)?;
            self.context.remove_segment_later(self.delete_delay(), &log_dir, &folder, segment.base);
        }
        Ok(())
    }

    /// Forgets the producers that wrote nothing after `horizon_ms`.
    pub(crate) fn expire_producers(&self, horizon_ms: i64) {
        self.state.lock().contents.producers.expire(horizon_ms);
    }

    /// Forgets the positions of the batches that may have left the page cache.
    pub(crate) fn expire_tail(&self, now_ms: i64) {
        self.state.lock().tail.expire(now_ms);
    }
}

/// How far the cleaner has come.
pub struct Compaction {
    pub first_dirty: Offset,
    /// From when `delete.retention.ms` counts for the oldest tombstone or marker that can expire.
    expiring_since_ms: Option<i64>,
    unfinished: bool,
    /// The cleaner has met damage, which is not yet repaired.
    pub given_up: bool,
    /// The lowest offset to which the log was truncated since the last pass began. The pass must
    /// not mark anything above it as clean.
    untruncated: Offset,
    /// The log end offset when the producer state was last loaded from a snapshot. A snapshot shows
    /// a transaction as ended even if its marker is not committed, so the last stable offset can be
    /// too high until the high watermark gets here. The cleaner waits for that.
    restored_at: Offset,
}

impl Compaction {
    pub fn new(first_dirty: Offset, restored_at: Offset) -> Self {
        // What an earlier run has left in the clean part is unknown until the next pass.
        let expiring_since_ms = (first_dirty > Offset(0)).then(clock::now_ms);
        let untruncated = first_dirty;
        Self {
            first_dirty,
            expiring_since_ms,
            unfinished: false,
            given_up: false,
            untruncated,
            restored_at,
        }
    }

    /// A high watermark that falls below a marker leaves its transaction ended, as a snapshot does.
    pub fn wait_for(&mut self, high_watermark: Offset) {
        self.restored_at = self.restored_at.max(high_watermark);
    }

    pub fn truncate(&mut self, end: Offset) {
        self.first_dirty = self.first_dirty.min(end);
        self.untruncated = self.untruncated.min(end);
        self.restored_at = end;
        self.given_up = false;
    }
}

/// Why a log is due for compaction. The log with the highest `dirty_ratio` is cleaned first.
#[derive(Clone, Copy, Debug)]
pub struct CompactionDue {
    pub cause: CompactionCause,
    pub dirty_ratio: f64,
}

/// What a pass works on.
pub struct Cleanable {
    pub folder: PathBuf,
    pub config: Arc<TopicConfig>,
    /// From the log's first on, each with the offset at which it ends.
    pub segments: Vec<(Segment, Offset)>,
    pub first_dirty: Offset,
    pub last_batches: HashMap<ProducerId, LastBatch>,
}

pub struct PassResult {
    pub first_dirty: Offset,
    pub expiring_since_ms: Option<i64>,
    pub unfinished: bool,
}

impl State {
    fn first_dirty(&self) -> Offset {
        self.compaction.first_dirty.max(self.log_start)
    }

    /// The base of the first segment that must be left alone: it is active, or not all stable and
    /// committed, or younger than `min.compaction.lag.ms`.
    fn first_uncleanable(&self, now_ms: i64) -> Offset {
        let (contents, lag_ms) = (&self.contents, self.config.min_compaction_lag_ms);
        if self.high_watermark < self.compaction.restored_at {
            return contents.segments[0].base;
        }
        let unstable = contents.floor(self.offsets().last_stable);
        let young = |number: &usize| {
            let latest = contents.segments[*number].max_timestamp();
            lag_ms > 0 && latest.is_some_and(|latest| latest > now_ms.saturating_sub(lag_ms))
        };
        let first = (contents.floor(self.first_dirty())..unstable).find(young).unwrap_or(unstable);
        contents.segments[first].base
    }
}

impl Log {
    /// `None` if the log needs no pass now.
    pub(crate) fn compaction_due(&self, now_ms: i64) -> Result<Option<CompactionDue>> {
        let config = self.config();
        if !config.cleanup_policy.compact || self.state.lock().compaction.given_up {
            return Ok(None);
        }
        self.log_dir().check_writable()?;
        let max_lag_ms = config.max_compaction_lag_ms;
        self.roll_if(RollCause::CompactionLag, |state| {
            state.segment_age.age_ms(now_ms, now_ms) > max_lag_ms
        })?;

        let state = self.open_state()?;
        let (contents, first_dirty) = (&state.contents, state.first_dirty());
        let end = state.first_uncleanable(now_ms);
        if end < first_dirty {
            return Ok(None);
        }
        let (clean, cleanable) = (contents.floor(first_dirty), contents.floor(end));
        let bytes = |numbers| contents.segments.range(numbers).map(|s| s.size).sum::<u64>() as f64;
        let dirty_ratio = bytes(clean..cleanable) / bytes(0..cleanable).max(1.0);
        let Compaction { expiring_since_ms, unfinished, .. } = state.compaction;
        let oldest_dirty = contents.segments.range(clean..cleanable).find(|s| s.size > 0).cloned();
        drop(state);

        let lags = |segment: Segment| -> Result<bool> {
            let first = self.unless_replaced(&segment, segment.first_timestamp())?.flatten();
            Ok(first.is_some_and(|first| now_ms - first > max_lag_ms))
        };
        let cause = if dirty_ratio > config.min_cleanable_dirty_ratio {
            CompactionCause::DirtyRatio
        } else if unfinished && dirty_ratio > 0.0 {
            CompactionCause::Unfinished
        } else if expiring_since_ms
            .is_some_and(|since| now_ms - since >= config.delete_retention_ms)
            && !self.context.keeps_tombstones(&self.partition)
        {
            CompactionCause::Expiry
        } else if max_lag_ms < now_ms && oldest_dirty.map_or(Ok(false), lags)? {
            CompactionCause::Lag
        } else {
            return Ok(None);
        };
        Ok(Some(CompactionDue { cause, dirty_ratio }))
    }

    /// Prepares a pass of the cleaner. It first flushes the log and checkpoints a recovery point
    /// above all committed records. Otherwise recovery could replay compacted batches onto an older
    /// producer snapshot, or lose a transaction marker that the cleaner has acted on. Blocks.
    pub(crate) fn cleanable(self: &Arc<Self>, now_ms: i64) -> Result<Option<Cleanable>> {
        let state = self.open_state()?;
        let (log_dir, committed) = (state.log_dir.clone(), state.high_watermark);
        let wanted = state.first_uncleanable(now_ms);
        drop(state);
        if log_dir.checkpointed(&self.partition).recovery_point < committed {
            flush_all(&log_dir, slice::from_ref(self))?;
            self.checkpoint()?;
        }
        let _maintenance = self.maintenance.lock();
        log_dir.offline_on_disk_error(self.prune_snapshots())?;
        let synced = self.log_dir().checkpointed(&self.partition).recovery_point;
        let mut state = self.open_state()?;
        state.compaction.untruncated = state.log_end;
        let contents = &state.contents;
        let count = contents.floor(state.first_uncleanable(now_ms).min(wanted).min(synced));
        if contents.segments[count].base < state.first_dirty() {
            return Ok(None);
        }
        let with_end = |number| (contents.segments[number].clone(), contents.end_of(number));
        let (folder, segments) = (contents.path.clone(), (0..count).map(with_end).collect());
        let (config, first_dirty) = (state.config.clone(), state.first_dirty());
        drop(state);
        let last_batches = log_dir.offline_on_disk_error(self.last_committed_batches())?;
        Ok(Some(Cleanable { folder, config, segments, first_dirty, last_batches }))
    }

    /// Each producer's last batch below the high watermark. A later one may yet be truncated, and
    /// then this one must tell the producer's sequence. The caller holds `maintenance`.
    fn last_committed_batches(&self) -> Result<HashMap<ProducerId, LastBatch>> {
        let state = self.open_state()?;
        let (mut last, committed) = (state.contents.producers.last_batches(), state.high_watermark);
        if last.is_empty() || committed == state.log_end {
            return Ok(last);
        }
        let mut copy = state.contents.detach();
        drop(state);
        let snapshots = copy.snapshots.clone();
        let replayed = ProducerReplay::default().producers_at(&mut copy, committed);
        // The replay removes the snapshots that it finds damaged.
        for removed in snapshots.difference(&copy.snapshots) {
            self.state.lock().contents.snapshots.remove(removed);
        }
        for (id, batch) in replayed?.last_batches() {
            last.entry(id).and_modify(|latest| *latest = batch);
        }
        Ok(last)
    }

    /// Replaces the segments `old` by a synced `.cleaned` segment. Once its `.log.swap` file is
    /// durable, a restart completes the replacement. Fails with `Closed` if one of `old` has been
    /// truncated or deleted.
    pub(crate) fn swap(&self, old: &[Segment], mut new: Segment) -> Result<()> {
        let _maintenance = self.maintenance.lock();
        old.iter().try_for_each(Segment::check_live)?;
        let (log_dir, folder) = (self.log_dir(), self.open_state()?.contents.path.clone());
        let rename = || {
            rename_to_stage(&folder, files_of(new.base, Stage::Cleaned).rev(), Stage::Swap)?;
            disk::sync(&folder)?;
            self.discard(old)?;
            disk::sync(&folder)?;
            rename_to_stage(&folder, files_of(new.base, Stage::Swap), Stage::Live)?;
            disk::sync(&folder)
        };
        log_dir.offline_on_any_error(rename())?;
        new.relocate(&folder);
        let contents = &mut self.state.lock().contents;
        let first = contents.floor(new.base);
        contents.replace(first..first + old.len(), new);
        Ok(())
    }

    pub(crate) fn finish_pass(&self, result: PassResult) -> Result<()> {
        let mut state = self.open_state()?;
        let compaction = &mut state.compaction;
        compaction.first_dirty = result.first_dirty.min(compaction.untruncated);
        compaction.expiring_since_ms = result.expiring_since_ms;
        compaction.unfinished = result.unfinished;
        state.log_dir.note_change();
        Ok(())
    }

    pub(crate) fn give_up_compaction(&self) {
        self.state.lock().compaction.given_up = true;
    }
}
