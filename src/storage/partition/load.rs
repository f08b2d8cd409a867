//! Opening a log at the start, and recovering it after a crash.
//!
//! What lies below the recovery point was synced, and is believed. What lies past it is read and
//! checked, and the log ends before the first batch that is not whole.

use std::collections::VecDeque;
use std::sync::Arc;

use zurau_wire::clock;
use zurau_wire::config::TopicConfig;
use zurau_wire::decision;
use zurau_wire::ids::{Offset, TopicPartition};

use super::Log;
use super::contents::Contents;
use super::repair::{Replay, rebuild_epochs, report};
use super::tidy::Listing;
use crate::decisions::Decision;
use crate::directory::{Directory, Marks};
use crate::disk;
use crate::epochs::Epochs;
use crate::error::{Damage, Result, if_space};
use crate::handle::Handle;
use crate::names::{EPOCHS_FILE, FileKind, Stage};
use crate::scanner::{BULK_BYTES, Scanner};
use crate::segment::{Segment, remove_files, split_damage};

impl Log {
    /// Gives the log, and the number of bytes that had to be checked.
    pub(crate) fn load(
        home: &Arc<Directory>,
        partition: TopicPartition,
        config: Arc<TopicConfig>,
        clean_shutdown: bool,
    ) -> Result<(Arc<Self>, u64)> {
        let stored = home.durable_marks(&partition);
        let mut contents = Contents::new(home.path.join(partition.to_string()));
        let listing = Listing::tidy(&contents.path)?;
        contents.snapshots = listing.offsets(FileKind::Snapshot, Stage::Live);
        contents.unsynced_rolls = listing.offsets(FileKind::Unsynced, Stage::Live);
        contents.names_unsynced = !clean_shutdown;
        let mut loader = Loader {
            contents,
            waiting: listing.offsets(FileKind::Log, Stage::Live).into_iter().collect(),
            index_interval: config.index_interval_bytes,
            checked_bytes: 0,
        };
        let believed = if clean_shutdown { Offset(i64::MAX) } else { stored.recovery_point };
        let recovery_point = loader.load(believed, !clean_shutdown)?;
        let Loader { mut contents, checked_bytes, .. } = loader;

        let (from, to) = (recovery_point, contents.end);
        if checked_bytes > 0 {
            let partition = partition.clone();
            decision::record(&Decision::LogRecovered { partition, from, to, checked_bytes });
        }
        if to < stored.recovery_point && stored.log_start < stored.recovery_point {
            let (partition, from, to) = (partition.clone(), to, stored.recovery_point);
            decision::record(&Decision::SyncedRecordsMissing { partition, from, to });
        }
        if contents.segments.is_empty() || contents.end < stored.log_start {
            contents.start_over(stored.log_start)?;
        }

        let (first_base, end) = (contents.segments[0].base, contents.end);
        let marks = Marks {
            log_start: stored.log_start.max(first_base),
            recovery_point: recovery_point.clamp(first_base, end),
            high_watermark: stored.high_watermark,
            first_dirty: if stored.first_dirty <= end { stored.first_dirty } else { Offset(0) },
        };
        contents.epochs.drop_before(marks.log_start);
        let unflushed =
            end > first_base && (marks.recovery_point < end || !contents.snapshots.contains(&end));
        let first_timestamp = contents.active().first_timestamp()?;
        contents.segments.iter().flat_map(Segment::handles).for_each(Handle::close);
        let log = Self::new(home, partition, config, contents, marks, first_timestamp);
        if unflushed {
            // After `kill -9` the bytes are in the page cache, and still not on the disk.
            log.note_unflushed(&mut log.state.lock(), checked_bytes);
        }
        Ok((log, checked_bytes))
    }
}

struct Loader {
    contents: Contents,
    /// The bases of the segments that are not yet in `contents`.
    waiting: VecDeque<Offset>,
    index_interval: u64,
    checked_bytes: u64,
}

impl Loader {
    /// Loads every segment, and says up to where the log is synced.
    fn load(&mut self, recovery_point: Offset, crashed: bool) -> Result<Offset> {
        self.open_synced(recovery_point, crashed)?;
        let goes_on = self.rewind(recovery_point, crashed)?;
        let synced_end = match self.waiting.front() {
            Some(&next) if next <= recovery_point || !goes_on => next,
            _ => self.contents.end,
        };

        let contents = &mut self.contents;
        let rolls = std::mem::take(&mut contents.unsynced_rolls);
        contents.remove_sidecars_above(synced_end)?;
        contents.unsynced_rolls = rolls;
        contents.producers = Replay::default().producers_at(contents, synced_end)?;
        contents.epochs = match Epochs::read(&contents.path.join(EPOCHS_FILE))? {
            Some(epochs) => epochs,
            None => rebuild_epochs(contents, synced_end)?,
        };
        contents.epochs.drop_from(synced_end.next());

        if let Some(damage) = self.check_unsynced(synced_end, goes_on)? {
            let later_segments = self.waiting.len();
            self.cut()?;
            decision::record(&Decision::TailCut { damage, later_segments });
        }
        self.contents.remove_sidecars_above(self.contents.end)?;
        Ok(synced_end)
    }

    /// Opens the segments that start below the recovery point, and repairs their indexes.
    fn open_synced(&mut self, recovery_point: Offset, crashed: bool) -> Result<()> {
        let mut replay = Replay::default();
        while let Some(base) = self.waiting.pop_front_if(|base| *base < recovery_point) {
            let next = self.waiting.front().copied().unwrap_or(Offset(i64::MAX));
            // The indexes of the segment that holds the point may end in anything.
            let unfinished = crashed && next >= recovery_point;
            let segment = match Segment::open(&self.contents.path, base)? {
                Some(segment) if unfinished || segment.has_sound_indexes(next)? => segment,
                _ => replay.rebuild(&mut self.contents, base, self.index_interval)?,
            };
            self.contents.segments.push_back(segment);
        }
        Ok(())
    }

    /// Takes the last opened segment back to the recovery point, and says whether it can be read on
    /// from there.
    fn rewind(&mut self, recovery_point: Offset, verify: bool) -> Result<bool> {
        let Some(segment) = self.contents.segments.back_mut() else { return Ok(false) };
        let size = segment.size;
        let (end, damage) = segment.rewind(recovery_point, self.index_interval, verify)?;
        self.contents.end = end;
        let Some(damage) = damage else { return Ok(true) };

        let size_of = |&base| disk::size(&FileKind::Log.path(&self.contents.path, base));
        if self.waiting.iter().map(size_of).sum::<Result<u64>>()? > 0 {
            segment.size = size;
            report(Some(damage));
            return Ok(false);
        }
        // No append can follow damage, so it is moved out of the way.
        let copy = segment.file.path().with_added_extension("damaged");
        disk::append_range(&*segment.file.file()?, segment.size..size, &copy)?;
        disk::sync(&copy)?;
        segment.rewind(end, self.index_interval, false)?;
        self.cut()?;
        decision::record(&Decision::DamageSetAside { damage, copy });
        Ok(true)
    }

    /// Reads and indexes what was not synced, as far as the first damage.
    fn check_unsynced(&mut self, synced_end: Offset, goes_on: bool) -> Result<Option<Damage>> {
        if goes_on && let Err(damage) = split_damage(self.check_rest_of_active())? {
            return Ok(Some(damage));
        }
        while let Some(&base) = self.waiting.front() {
            let contents = &mut self.contents;
            if let Some(last) = contents.segments.back() {
                let lost = base > synced_end && contents.unsynced_rolls.contains(&base);
                if base < contents.end || (lost && base > contents.end) {
                    let reason = format!("it ends at offset {} and not at {base}", contents.end);
                    return Ok(Some(Damage::at(last.file.path(), last.size, reason)));
                }
                contents.seal(base)?;
            }
            self.waiting.pop_front();
            disk::remove(&FileKind::TransactionIndex.path(&contents.path, base))?;
            contents.start_segment(base)?;
            // These two are emptied and not removed, because a full disk may allow no new file.
            contents.active_mut().offsets.clear_file()?;
            contents.active_mut().times.clear_file()?;
            if let Err(damage) = split_damage(self.check_rest_of_active())? {
                return Ok(Some(damage));
            }
        }
        Ok(None)
    }

    fn check_rest_of_active(&mut self) -> Result<()> {
        let Segment { file, base, size: start, .. } = self.contents.active();
        let rest = *start..disk::size(file.path())?;
        if rest.is_empty() {
            return Ok(());
        }
        let mut scanner =
            Scanner::new(file.file()?, file.path(), *base, rest).reading_ahead(BULK_BYTES);
        self.contents.active_mut().unsynced = true;
        let now_ms = clock::now_ms();
        while let Some(header) = scanner.next()? {
            if header.base_offset < self.contents.end {
                return Err(scanner.damage("a batch repeats an offset").into());
            }
            let marker = scanner.inspect(|batch| batch.marker())?;
            self.contents.note(&header, marker, self.index_interval, now_ms);
            if_space(self.contents.active_mut().store_crowded_indexes())?;
            self.checked_bytes += header.size as u64;
        }
        Ok(())
    }

    /// Ends the log, durably, with what is in `contents`.
    fn cut(&mut self) -> Result<()> {
        while let Some(base) = self.waiting.pop_back() {
            remove_files(&self.contents.path, base, Stage::Live)?;
        }
        disk::sync(&self.contents.path)?;
        let active = self.contents.active();
        disk::cut(active.file.path(), active.size)?;
        disk::sync(active.file.path())
    }
}
