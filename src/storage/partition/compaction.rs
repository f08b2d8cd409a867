//! The log's side of compaction: what may be cleaned and when, and the swap of segments.

use std::collections::HashMap;
use std::path::PathBuf;
use std::slice;
use std::sync::Arc;

use zurau_wire::clock;
use zurau_wire::config::TopicConfig;
use zurau_wire::ids::{Offset, ProducerId};

use super::{Log, State, flush_all};
use crate::decisions::{CompactionCause, RollCause};
use crate::disk;
use crate::error::Result;
use crate::names::Stage;
use crate::producers::LastWord;
use crate::segment::{Segment, files_of, restage};

/// How far the cleaner has come.
pub struct Compaction {
    pub first_dirty: Offset,
    /// From when `delete.retention.ms` counts for the oldest tombstone or marker that can expire.
    expiring_since_ms: Option<i64>,
    unfinished: bool,
    given_up: bool,
    /// No truncation has reached below this since the last pass began.
    untruncated: Offset,
    /// Where the log ended when the producers were last read from a snapshot. That shows a
    /// transaction as ended whether or not its marker is committed, so the stable offset can be too
    /// high until the watermark is here.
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

    pub fn truncate(&mut self, end: Offset) {
        self.first_dirty = self.first_dirty.min(end);
        self.untruncated = self.untruncated.min(end);
        self.restored_at = end;
    }
}

/// Why a log needs a pass, and how badly.
#[derive(Clone, Copy, Debug)]
pub struct Survey {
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
    pub last_words: HashMap<ProducerId, LastWord>,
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
    pub(crate) fn survey(&self, now_ms: i64) -> Result<Option<Survey>> {
        let config = self.config();
        if !config.cleanup_policy.compact || self.state.lock().compaction.given_up {
            return Ok(None);
        }
        self.home().check_writable()?;
        let max_lag_ms = config.max_compaction_lag_ms;
        self.roll_if(RollCause::CompactionLag, |state| {
            state.rolling.age_ms(now_ms, now_ms) > max_lag_ms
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
        {
            CompactionCause::Expiry
        } else if max_lag_ms < now_ms && oldest_dirty.map_or(Ok(false), lags)? {
            CompactionCause::Lag
        } else {
            return Ok(None);
        };
        Ok(Some(Survey { cause, dirty_ratio }))
    }

    /// Prepares a pass. Recovery must never replay compacted batches onto an older snapshot, nor
    /// lose a marker that the cleaner has acted on. So the recovery point is first brought,
    /// durably, past all that is committed. Blocks.
    pub(crate) fn cleanable(self: &Arc<Self>, now_ms: i64) -> Result<Option<Cleanable>> {
        let state = self.open_state()?;
        let (home, committed) = (state.home.clone(), state.high_watermark);
        let wanted = state.first_uncleanable(now_ms);
        drop(state);
        if home.durable_marks(&self.partition).recovery_point < committed {
            flush_all(&home, slice::from_ref(self))?;
            self.checkpoint()?;
        }
        let _maintenance = self.maintenance.lock();
        home.watch(self.prune_snapshots())?;
        let synced = self.home().durable_marks(&self.partition).recovery_point;
        let mut state = self.open_state()?;
        state.compaction.untruncated = state.log_end;
        let contents = &state.contents;
        let count = contents.floor(state.first_uncleanable(now_ms).min(wanted).min(synced));
        if contents.segments[count].base < state.first_dirty() {
            return Ok(None);
        }
        let with_end = |number| (contents.segments[number].clone(), contents.end_of(number));
        Ok(Some(Cleanable {
            folder: contents.path.clone(),
            config: state.config.clone(),
            segments: (0..count).map(with_end).collect(),
            first_dirty: state.first_dirty(),
            last_words: contents.producers.last_words(),
        }))
    }

    /// Puts a synced `.cleaned` segment in the place of `old`. From the moment its `.log.swap` is
    /// durable, a restart finishes the job. Fails as closed if `old` has been cut or deleted.
    pub(crate) fn swap(&self, old: &[Segment], mut new: Segment) -> Result<()> {
        let _maintenance = self.maintenance.lock();
        old.iter().try_for_each(Segment::check_live)?;
        let (home, folder) = (self.home(), self.open_state()?.contents.path.clone());
        let rename = || {
            restage(&folder, files_of(new.base, Stage::Cleaned).rev(), Stage::Swap)?;
            disk::sync(&folder)?;
            self.discard(old)?;
            disk::sync(&folder)?;
            restage(&folder, files_of(new.base, Stage::Swap), Stage::Live)?;
            disk::sync(&folder)
        };
        home.fence(rename())?;
        new.relocate(&folder);
        let contents = &mut self.state.lock().contents;
        let first = contents.floor(new.base);
        contents.segments.drain(first + 1..first + old.len());
        contents.segments[first] = new;
        Ok(())
    }

    pub(crate) fn finish_pass(&self, result: PassResult) -> Result<()> {
        let mut state = self.open_state()?;
        let compaction = &mut state.compaction;
        compaction.first_dirty = result.first_dirty.min(compaction.untruncated);
        compaction.expiring_since_ms = result.expiring_since_ms;
        compaction.unfinished = result.unfinished;
        state.home.note_change();
        Ok(())
    }

    pub(crate) fn give_up_compaction(&self) {
        self.state.lock().compaction.given_up = true;
    }
}
