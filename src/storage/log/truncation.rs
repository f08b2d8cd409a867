//! Removing the end of a follower's log, or all of it.
//!
//! A follower that rejoins may truncate thousands of logs, so the logs of a directory take each
//! step together, and share its checkpoint or its syncs:
//!
//! 1. Committed records are set aside, and the offsets in memory are lowered.
//! 2. The checkpoints are lowered. Otherwise a restart could take records that are written after
//!    the truncation for synced, committed or compacted. A crash may also leave no segment at all,
//!    and then only the checkpoint tells where the log starts.
//! 3. Whole segments are removed, durably, so that the next step cannot leave a hole.
//! 4. The last segment is cut, durably.
//! 5. A new segment is started, and appends go on.

use std::sync::Arc;

use itertools::Itertools;
use parking_lot::MutexGuard;
use zurau_wire::ids::Offset;
use zurau_wire::record::Magic;

use super::read::Tail;
use super::recovery::ProducerReplay;
use super::set_aside::Removed;
use super::{Contents, Log, State};
use crate::damage::CheckedBytes;
use crate::directory::{CheckpointOffsets, Directory};
use crate::disk;
use crate::epochs::Epochs;
use crate::error::Result;
use crate::names::{EPOCHS_FILE, Stage};
use crate::producers::Producers;
use crate::segment::{Segment, remove_files};

#[derive(Clone, Copy, Debug)]
pub enum Truncation {
    /// Removes the batches that reach the offset, and the epochs that start there or later. The log
    /// can so end below it. If committed records are among them, all are first set aside.
    To(Offset),
    /// Removes everything, and goes on from the offset.
    StartOver(Offset),
}

/// A log that has taken the first step.
struct Begun<'a> {
    log: &'a Log,
    _maintenance: MutexGuard<'a, ()>,
    log_dir: Arc<Directory>,
    /// With the offset at which the log will really end.
    truncation: Truncation,
    /// A copy to work on, so that the log's `state` is not locked across disk I/O.
    contents: Contents,
    needs_checkpoint: bool,
    _writer: MutexGuard<'a, ()>,
}

impl Log {
    /// Truncates distinct logs, and gives a result for each. Blocks, unless nothing is removed.
    pub fn truncate_all(truncations: &[(&Self, Truncation)]) -> Vec<Result<()>> {
        let mut results = vec![Ok(()); truncations.len()];
        let mut waiting = Vec::new();
        for (index, &(log, truncation)) in truncations.iter().enumerate() {
            match log.has_records_to_remove(truncation) {
                Ok(true) => waiting.push(index),
                outcome => results[index] = outcome.map(drop),
            }
        }
        while !waiting.is_empty() {
            let mut begun = Vec::new();
            for index in std::mem::take(&mut waiting) {
                let (log, truncation) = truncations[index];
                // A flush holds many logs too, so this waits for one only while it holds none.
                let first = begun.is_empty().then(|| log.maintenance.lock());
                let Some(maintenance) = first.or_else(|| log.maintenance.try_lock()) else {
                    waiting.push(index);
                    continue;
                };
                match log.begin_truncation(truncation, maintenance) {
                    Ok(it) => begun.push((index, it)),
                    Err(error) => results[index] = Err(error),
                }
            }
            let by_directory = begun.into_iter().into_group_map_by(|it| Arc::as_ptr(&it.1.log_dir));
            for together in by_directory.into_values() {
                let (indexes, mut logs): (Vec<_>, Vec<_>) = together.into_iter().unzip();
                let log_dir = logs[0].log_dir.clone();
                let changed = log_dir.offline_on_any_error(change_files(&log_dir, &mut logs));
                if changed.is_ok() {
                    logs.into_iter().for_each(Begun::finish);
                }
                indexes.into_iter().for_each(|index| results[index] = changed.clone());
            }
        }
        results
    }

    #[cfg(test)]
    pub fn truncate_to(&self, offset: Offset) -> Result<()> {
        Self::truncate_all(&[(self, Truncation::To(offset))]).remove(0)
    }

    /// [`Truncation::StartOver`] for one log. Blocks.
    pub fn truncate_fully_and_start_at(&self, offset: Offset) -> Result<()> {
        Self::truncate_all(&[(self, Truncation::StartOver(offset))]).remove(0)
    }

    /// A follower truncates before it fetches. This fails in a full directory, so a follower there
    /// does not fetch, and stays out of the ISR.
    fn has_records_to_remove(&self, truncation: Truncation) -> Result<bool> {
        let mut state = self.writable_state()?;
        let log_end = state.log_end;
        let keeps_all = matches!(truncation, Truncation::To(offset) if offset >= log_end);
        if keeps_all {
            // Elections without writes leave epochs that the leader never had.
            state.contents.epochs.drop_from(log_end);
        }
        Ok(!keeps_all)
    }

    fn begin_truncation<'a>(
        &'a self,
        mut truncation: Truncation,
        maintenance: MutexGuard<'a, ()>,
    ) -> Result<Begun<'a>> {
        let writer = self.writer.lock();
        if let Truncation::To(offset) = truncation {
            let state = self.open_state()?;
            let segment = state.contents.segments[state.contents.floor(offset)].clone();
            let offset = offset.min(state.log_end);
            drop(state);
            let (end, position) = self.report_error(boundary_at_or_below(&segment, offset))?;
            self.report_error(self.set_aside_if_committed(&segment, end, position))?;
            truncation = if offset < segment.base {
                Truncation::StartOver(offset.max(Offset(0)))
            } else {
                Truncation::To(end)
            };
        }
        let mut state = self.writable_state()?;
        let kept_end = match truncation {
            Truncation::To(end) => end,
            Truncation::StartOver(offset) => offset.min(state.log_start),
        };
        state.lower_offsets(kept_end);
        let (log_dir, contents) = (state.log_dir.clone(), state.contents.detach());
        drop(state);
        let CheckpointOffsets { recovery_point, high_watermark, log_start, first_dirty } =
            log_dir.checkpointed(&self.partition);
        Ok(Begun {
            log: self,
            _maintenance: maintenance,
            log_dir,
            truncation,
            contents,
            needs_checkpoint: recovery_point.max(high_watermark).max(first_dirty) > kept_end
                || log_start != self.offsets().log_start,
            _writer: writer,
        })
    }

    /// Sets aside the log from the offset `end` on, which lies at `position` of `segment`. A
    /// follower learns the high watermark late, so the records above it are kept too.
    fn set_aside_if_committed(&self, segment: &Segment, end: Offset, position: u64) -> Result<()> {
        let checkpointed = self.log_dir().checkpointed(&self.partition).high_watermark;
        let state = self.writable_state()?;
        let offsets = end.max(state.log_start)..state.log_end;
        if offsets.start >= state.high_watermark.max(checkpointed).min(offsets.end) {
            return Ok(());
        }
        let (contents, folder) = (&state.contents, &state.contents.path.clone());
        let bases = contents.segments.range(contents.floor(offsets.start)..).map(|it| it.base);
        let (shortened, segments): (Vec<_>, _) = bases.partition(|&base| base < end);
        drop(state);
        let tail = shortened.contains(&segment.base).then_some((segment, position..segment.size));
        Removed { folder, offsets, tail, segments }.set_aside()
    }
}

/// The steps from the second on, but for what [`Begun::finish`] does in memory.
fn change_files(log_dir: &Directory, logs: &mut [Begun]) -> Result<()> {
    if logs.iter().any(|log| log.needs_checkpoint) {
        log_dir.checkpoint()?;
    }
    let (mut folders, mut shortened) = (Vec::new(), Vec::new());
    for Begun { log, truncation, contents, .. } in logs {
        match *truncation {
            Truncation::To(end) => {
                contents.remove_segments_from(end)?;
                contents.remove_offset_files_above(end)?;
                folders.push(contents.path.clone());
                shortened.push((contents, end, log.config().index_interval_bytes));
            }
            Truncation::StartOver(offset) => {
                contents.start_over(offset)?;
                folders.push(log_dir.path.clone());
            }
        }
    }
    disk::sync_all(&log_dir.path, &folders.into_iter().unique().collect_vec())?;

    let mut files = Vec::new();
    for (contents, end, index_interval) in &mut shortened {
        if let Some(last) = contents.segments.back_mut() {
            last.relocate(&contents.path);
            cut(last, *end, *index_interval)?;
            files.extend(last.take_unsynced());
        }
    }
    disk::sync_all(&log_dir.path, &files)?;

    for (contents, end, _) in shortened {
        // `sendfile` may still be lending the pages of the cut file, so it is never written again.
        contents.start_segment(end)?;
        contents.epochs.drop_from(end);
        contents.producers = ProducerReplay::default().producers_at(contents, end)?;
    }
    Ok(())
}

impl Begun<'_> {
    fn finish(self) {
        let mut state = self.log.state.lock();
        state.contents = self.contents;
        state.begin_segment();
        state.log_start = state.log_start.max(state.contents.segments[0].base);
        state.recovery_point = state.recovery_point.max(state.contents.segments[0].base);
        state.unflushed.synced_end = state.unflushed.synced_end.max(state.recovery_point);
        let high_watermark = state.high_watermark;
        state.set_high_watermark(high_watermark);
        self.log.note_unflushed(&mut state, 0);
    }
}

impl State {
    /// Hides what lies from `end` on from readers and from checkpoints.
    fn lower_offsets(&mut self, end: Offset) {
        let Self { log_start, high_watermark, log_end, recovery_point, unflushed, .. } = self;
        for offset in
            [log_start, high_watermark, log_end, recovery_point, &mut unflushed.synced_end]
        {
            *offset = end.min(*offset);
        }
        self.compaction.truncate(end);
        self.tail = Tail::new(end, 0);
        self.log_dir.note_change();
    }
}

impl Contents {
    /// A copy to work on without the lock, and without producers. This one stays for readers.
    pub(super) fn detach(&self) -> Self {
        Self {
            segments: self.segments.clone(),
            bases_with_aborts: self.bases_with_aborts.clone(),
            epochs: self.epochs.clone(),
            snapshots: self.snapshots.clone(),
            unsynced_rolls: self.unsynced_rolls.clone(),
            end: self.end,
            ..Self::new(self.path.clone())
        }
    }

    pub(super) fn start_over(&mut self, offset: Offset) -> Result<()> {
        // The oldest segment goes first. If a crash left only the start of a compacted log, it
        // would show values that later records have replaced.
        while let Some(first) = self.segments.pop_front() {
            first.retire();
            remove_files(&self.path, first.base, Stage::Live)?;
        }
        self.remove_offset_files_above(Offset::NONE)?;
        self.producers = Producers::default();
        self.epochs = Epochs::default();
        // Old epochs below the new start would be believed after a crash.
        disk::remove(&self.path.join(EPOCHS_FILE))?;
        disk::sync(&self.path)?;
        self.start_segment(offset)?;
        disk::sync(&self.path)
    }
}

/// The offset at which the log ends once the batches that reach `offset` are gone, and the position
/// of the first of them.
fn boundary_at_or_below(segment: &Segment, offset: Offset) -> Result<(Offset, u64)> {
    if offset <= segment.base {
        return Ok((segment.base, 0));
    }
    let mut scanner = segment.scan_from(offset)?;
    let first_gone = match scanner.next()? {
        Some(batch) if batch.magic == Magic::V2 => batch.base_offset,
        Some(_) => scanner.inspect(|batch| batch.first_offset())?,
        None => offset,
    };
    Ok((first_gone.clamp(segment.base, offset), scanner.position()))
}

/// Shortens a segment's files so that it ends at `end`. Nothing is synced.
fn cut(segment: &mut Segment, end: Offset, index_interval: u64) -> Result<()> {
    if let (_, Some(damage)) = segment.rewind(end, index_interval, false)? {
        return Err(damage.into());
    }
    // After a crash in the middle of a truncation, the file may also be one that was set aside.
    disk::cut_unshared(segment.file.path(), segment.size)?;
    segment.file.close();
    let mut health = segment.health.lock();
    health.damaged.retain(|range| range.bytes.end <= segment.size);
    (health.checked, health.last_met) = (CheckedBytes::default(), None);
    drop(health);
    segment.unsynced = true;
    segment.seal()
}
