//! Cutting a log back, when a follower has records that its leader lacks.

use zurau_wire::ids::Offset;
use zurau_wire::record::Magic;

use super::contents::Contents;
use super::repair::Replay;
use super::tail::Tail;
use super::{Log, State};
use crate::directory::Marks;
use crate::disk;
use crate::epochs::Epochs;
use crate::error::Result;
use crate::names::{EPOCHS_FILE, Stage};
use crate::producers::Producers;
use crate::segment::{Segment, remove_files};

impl Log {
    /// Removes the batches that reach `offset`, and the epochs that start there or later. The log
    /// can so end below `offset`. Blocks, unless `offset` is the log's end or above.
    pub fn truncate_to(&self, offset: Offset) -> Result<()> {
        {
            // A follower truncates before it fetches. So one in a full directory does not fetch,
            // and stays out of the ISR.
            let mut state = self.writable_state()?;
            if offset >= state.log_end {
                // Elections without writes leave epochs that the leader never had.
                let log_end = state.log_end;
                state.contents.epochs.drop_from(log_end);
                return Ok(());
            }
        }
        let _exclusive = (self.maintenance.lock(), self.writer.lock());
        let state = self.open_state()?;
        let segment = state.contents.segments[state.contents.floor(offset)].clone();
        let (offset, interval) = (offset.min(state.log_end), state.config.index_interval_bytes);
        drop(state);
        if offset < segment.base {
            return self.start_over(offset.max(Offset(0)));
        }
        let end = self.watch(boundary_at_or_below(&segment, offset))?;
        self.rework(end, |contents| cut(contents, end, interval))
    }

    /// Removes everything, and goes on from `offset`. Blocks.
    pub fn truncate_fully_and_start_at(&self, offset: Offset) -> Result<()> {
        let _exclusive = (self.maintenance.lock(), self.writer.lock());
        self.start_over(offset)
    }

    fn start_over(&self, offset: Offset) -> Result<()> {
        let log_start = self.offsets().log_start;
        self.rework(log_start.min(offset), |contents| {
            contents.start_over(offset)?;
            disk::sync(&self.home().path)
        })
    }

    /// Lets `change` remove what lies from `kept_end` on, and start a new segment. The caller
    /// holds `maintenance` and `writer`.
    fn rework(
        &self,
        kept_end: Offset,
        change: impl FnOnce(&mut Contents) -> Result<()>,
    ) -> Result<()> {
        let mut state = self.writable_state()?;
        let home = state.home.clone();
        state.lower_marks(kept_end);
        let mut contents = state.contents.detach();
        drop(state);

        // No checkpoint may vouch for an offset that is about to be written anew. And a crash may
        // leave no segment at all, so that only the checkpoint tells where the log starts.
        let Marks { recovery_point, high_watermark, log_start, first_dirty } =
            home.durable_marks(&self.partition);
        let stale = recovery_point.max(high_watermark).max(first_dirty) > kept_end
            || log_start != self.offsets().log_start;
        let lowered = if stale { home.checkpoint() } else { Ok(()) };
        home.fence(lowered.and_then(|()| change(&mut contents)))?;

        let mut state = self.state.lock();
        state.contents = contents;
        state.begin_segment();
        state.log_start = state.log_start.max(state.contents.segments[0].base);
        state.recovery_point = state.recovery_point.max(state.contents.segments[0].base);
        state.backlog.synced_end = state.backlog.synced_end.max(state.recovery_point);
        let high_watermark = state.high_watermark;
        state.set_high_watermark(high_watermark);
        self.note_unflushed(&mut state, 0);
        Ok(())
    }
}

impl State {
    /// Hides what lies from `end` on from readers and from checkpoints.
    fn lower_marks(&mut self, end: Offset) {
        let Self { log_start, high_watermark, log_end, recovery_point, backlog, .. } = self;
        for mark in [log_start, high_watermark, log_end, recovery_point, &mut backlog.synced_end] {
            *mark = end.min(*mark);
        }
        self.compaction.truncate(end);
        self.tail = Tail::new(end, 0);
        self.home.note_change();
    }
}

impl Contents {
    /// A copy to work on without the lock, and without producers. This one stays for readers.
    fn detach(&self) -> Self {
        Self {
            segments: self.segments.clone(),
            epochs: self.epochs.clone(),
            snapshots: self.snapshots.clone(),
            unsynced_rolls: self.unsynced_rolls.clone(),
            end: self.end,
            ..Self::new(self.path.clone())
        }
    }

    pub(super) fn start_over(&mut self, offset: Offset) -> Result<()> {
        // Oldest first: the end of a compacted log makes sense alone, and its start does not.
        while let Some(first) = self.segments.pop_front() {
            first.retire();
            remove_files(&self.path, first.base, Stage::Live)?;
        }
        self.remove_sidecars_above(Offset::NONE)?;
        self.producers = Producers::default();
        self.epochs = Epochs::new();
        // Old epochs below the new start would be believed after a crash.
        disk::remove(&self.path.join(EPOCHS_FILE))?;
        disk::sync(&self.path)?;
        self.start_segment(offset)?;
        disk::sync(&self.path)
    }
}

/// The offset at which the log ends once the batches that reach `offset` are gone.
fn boundary_at_or_below(segment: &Segment, offset: Offset) -> Result<Offset> {
    let mut scanner = segment.scan_from(offset)?;
    let first_gone = match scanner.next()? {
        Some(batch) if batch.magic == Magic::V2 => batch.base_offset,
        Some(_) => scanner.inspect(|batch| batch.first_offset())?,
        None => offset,
    };
    Ok(first_gone.clamp(segment.base, offset))
}

fn cut(contents: &mut Contents, end: Offset, index_interval: u64) -> Result<()> {
    contents.remove_segments_from(end)?;
    contents.remove_sidecars_above(end)?;
    disk::sync(&contents.path)?;
    if let Some(last) = contents.segments.back_mut() {
        last.relocate(&contents.path);
        if let (_, Some(damage)) = last.rewind(end, index_interval, false)? {
            return Err(damage.into());
        }
        disk::cut(last.file.path(), last.size)?;
        last.unsynced = true;
        last.seal()?;
        last.take_unsynced().try_for_each(|path| disk::sync(&path))?;
    }
    // `sendfile` may still be lending the pages of the cut file, so it is never written again.
    contents.start_segment(end)?;
    contents.epochs.drop_from(end);
    contents.producers = Replay::default().producers_at(contents, end)?;
    Ok(())
}
