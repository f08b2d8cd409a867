//! Opening a log at the start, and recovering it after a crash.
//!
//! First, interrupted compactions and deletions are completed. What lies below the recovery point
//! was synced, and is trusted. What lies past it is read and checked, and the log ends before the
//! first batch that is not whole. Missing or damaged indexes, producer snapshots and leader epochs
//! are rebuilt from the batches. A segment in which that meets damage is left for `check.rs`.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use zurau_wire::config::TopicConfig;
use zurau_wire::ids::{Offset, TopicPartition};
use zurau_wire::record::{BatchHeader, Marker};
use zurau_wire::{clock, decision};

use super::doubt::DOUBT_FILE;
use super::set_aside::Removed;
use super::{Contents, Log};
use crate::damage::{SoundBatch, Verifier};
use crate::decisions::Decision;
use crate::directory::{CheckpointOffsets, Directory};
use crate::disk;
use crate::epochs::Epochs;
use crate::error::{Damage, Result, if_space};
use crate::handle::Handle;
use crate::names::{EPOCHS_FILE, FileKind, FileName, Stage};
use crate::producers::Producers;
use crate::producers::snapshot::read_snapshot;
use crate::scanner::{BULK_BYTES, Scanner};
use crate::segment::{Segment, remove_files, split_damage};

impl Log {
    /// Opens an existing log. Also returns the number of bytes that recovery had to check.
    pub(crate) fn load(
        log_dir: &Arc<Directory>,
        partition: TopicPartition,
        config: Arc<TopicConfig>,
        clean_shutdown: bool,
        has_lost_page_cache: bool,
    ) -> Result<(Arc<Self>, u64)> {
        let stored = log_dir.checkpointed(&partition);
        let mut contents = Contents::new(log_dir.path.join(partition.to_string()));
        let listing = Listing::clean_up(&contents.path)?;
        contents.snapshots = listing.offsets(FileKind::Snapshot, Stage::Live);
        contents.unsynced_rolls = listing.offsets(FileKind::Unsynced, Stage::Live);
        contents.names_unsynced = !clean_shutdown;
        let mut loader = Loader {
            contents,
            waiting: listing.offsets(FileKind::Log, Stage::Live).into_iter().collect(),
            index_interval: config.index_interval_bytes,
            checked_bytes: 0,
            has_cut_records: false,
        };
        let trusted_end = if clean_shutdown { Offset(i64::MAX) } else { stored.recovery_point };
        let recovery_point = loader.load(trusted_end, !clean_shutdown)?;
        let Loader { mut contents, checked_bytes, has_cut_records, .. } = loader;

        let (from, to) = (recovery_point, contents.end);
        if checked_bytes > 0 {
            let partition = partition.clone();
            decision::record(&Decision::LogRecovered { partition, from, to, checked_bytes });
        }
        if to < stored.recovery_point && stored.log_start < stored.recovery_point {
            let (partition, from, to) = (partition.clone(), to, stored.recovery_point);
            decision::record(&Decision::SyncedRecordsMissing { partition, from, to });
        }
        let is_in_doubt = has_lost_page_cache
            || has_cut_records
            || contents.segments.is_empty()
            || to < stored.recovery_point.max(stored.high_watermark)
            || contents.path.join(DOUBT_FILE).exists();
        if is_in_doubt {
            // This must precede the new segment below, which hides that the folder had none.
            if_space(disk::create(&contents.path.join(DOUBT_FILE)))?;
        }
        if contents.segments.is_empty() || contents.end < stored.log_start {
            contents.start_over(stored.log_start)?;
        }

        let (first_base, end) = (contents.segments[0].base, contents.end);
        let checkpoint_offsets = CheckpointOffsets {
            log_start: stored.log_start.max(first_base),
            recovery_point: recovery_point.clamp(first_base, end),
            high_watermark: stored.high_watermark,
            first_dirty: if stored.first_dirty <= end { stored.first_dirty } else { Offset(0) },
        };
        contents.epochs.drop_before(checkpoint_offsets.log_start);
        let unflushed = end > first_base
            && (checkpoint_offsets.recovery_point < end || !contents.snapshots.contains(&end));
        let first_timestamp = contents.active().first_timestamp()?;
        contents.segments.iter().flat_map(Segment::handles).for_each(Handle::close);
        let log = Self::new(
            log_dir,
            partition,
            config,
            contents,
            checkpoint_offsets,
            first_timestamp,
            is_in_doubt,
        );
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
    has_cut_records: bool,
}

impl Loader {
    /// Loads every segment, and returns the offset below which the log is known to be synced.
    fn load(&mut self, recovery_point: Offset, crashed: bool) -> Result<Offset> {
        self.open_synced(recovery_point, crashed)?;
        let can_continue = self.rewind(recovery_point, crashed)?;
        let synced_end = match self.waiting.front() {
            Some(&next) if next <= recovery_point || !can_continue => next,
            _ => self.contents.end,
        };

        let contents = &mut self.contents;
        let rolls = std::mem::take(&mut contents.unsynced_rolls);
        contents.remove_offset_files_above(synced_end)?;
        contents.unsynced_rolls = rolls;
        contents.producers = ProducerReplay::default().producers_at(contents, synced_end)?;
        contents.epochs = match Epochs::read(&contents.path.join(EPOCHS_FILE))? {
            Some(epochs) => epochs,
            None => rebuild_epochs(contents, synced_end)?,
        };
        contents.epochs.drop_from(synced_end.next());

        if let Some(damage) = self.check_unsynced(synced_end, can_continue)? {
            let later_segments = self.waiting.len();
            let sound_end = self.end_of_sound_rest()?;
            // The checkpoints lag behind what was acknowledged. The doubt comes first, because the
            // cut removes the reason for it.
            self.has_cut_records = sound_end.is_some() || !self.ends_in_unfinished_write()?;
            if self.has_cut_records {
                if_space(disk::create(&self.contents.path.join(DOUBT_FILE)))?;
            }
            if let Some(end) = sound_end {
                if_space(self.set_aside_rest(end))?;
            }
            self.cut()?;
            decision::record(&Decision::TailCut { damage, later_segments });
        }
        self.contents.remove_offset_files_above(self.contents.end)?;
        Ok(synced_end)
    }

    /// Opens the segments that start below the recovery point, and repairs their indexes.
    fn open_synced(&mut self, recovery_point: Offset, crashed: bool) -> Result<()> {
        let mut replay = ProducerReplay::default();
        while let Some(base) = self.waiting.pop_front_if(|base| *base < recovery_point) {
            let next = self.waiting.front().copied().unwrap_or(Offset(i64::MAX));
            // After a crash, the indexes of the segment that holds the recovery point may end in
            // garbage. `rewind` truncates them, so they need no rebuilding.
            let unfinished = crashed && next >= recovery_point;
            let segment = match Segment::open(&self.contents.path, base)? {
                Some(segment) if unfinished || segment.has_sound_indexes(next)? => segment,
                _ => replay.rebuild(&mut self.contents, base, self.index_interval)?,
            };
            self.contents.push(segment);
        }
        Ok(())
    }

    /// Takes the last opened segment back to the recovery point. Returns false if there is no such
    /// segment, or if damage keeps recovery from reading on in it.
    fn rewind(&mut self, recovery_point: Offset, verify: bool) -> Result<bool> {
        let Some(segment) = self.contents.segments.back_mut() else { return Ok(false) };
        let size = segment.size;
        let (end, damage) = segment.rewind(recovery_point, self.index_interval, verify)?;
        self.contents.end = end;
        let Some(damage) = damage else { return Ok(true) };

        let size_of = |&base| disk::size(&FileKind::Log.path(&self.contents.path, base));
        let is_closed = self.waiting.front().is_some_and(|&next| next <= recovery_point);
        if is_closed || self.waiting.iter().map(size_of).sum::<Result<u64>>()? > 0 {
            segment.size = size;
            report_damage(segment, damage);
            return Ok(false);
        }
        // The damage is in the last segment, where appends could not follow it. The damaged bytes
        // therefore move to a `.damaged` file.
        let copy = segment.file.path().with_added_extension("damaged");
        disk::append_range(&*segment.file.file()?, segment.size..size, &copy)?;
        disk::sync(&copy)?;
        segment.rewind(end, self.index_interval, false)?;
        self.cut()?;
        decision::record(&Decision::DamageSetAside { damage, copy });
        Ok(true)
    }

    /// Reads and indexes what was not synced, as far as the first damage.
    fn check_unsynced(&mut self, synced_end: Offset, can_continue: bool) -> Result<Option<Damage>> {
        if can_continue && let Err(damage) = split_damage(self.check_rest_of_active())? {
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
            if_space(self.contents.active_mut().store_full_index_buffers())?;
            self.checked_bytes += header.size as u64;
        }
        Ok(())
    }

    /// Whether all that has not been loaded is the start of one batch, as `kill -9` can leave it.
    fn ends_in_unfinished_write(&self) -> Result<bool> {
        let Segment { file, base, size: start, .. } = self.contents.active();
        let rest = *start..disk::size(file.path())?;
        if rest.is_empty() || !self.waiting.is_empty() {
            return Ok(false);
        }
        Scanner::new(file.file()?, file.path(), *base, rest).is_unfinished_batch()
    }

    /// Where the sound batches end that have not been loaded, if there are any. A torn write has
    /// none behind it, but a flipped bit has.
    fn end_of_sound_rest(&self) -> Result<Option<Offset>> {
        let (active, folder, first) =
            (self.contents.active(), &self.contents.path, self.contents.end);
        let later = self.waiting.iter().rev().map(|&base| (base, 0));
        for (base, start) in later.chain([(active.base, active.size)]) {
            let path = FileKind::Log.path(folder, base);
            let file = Arc::new(disk::open_to_read(&path)?);
            let scanner = Scanner::new(file, &path, base, start..disk::size(&path)?);
            let (mut verifier, mut end) = (Verifier::new(scanner, base..Offset(i64::MAX)), first);
            while let Some(found) = verifier.next()? {
                end = found.map_or(end, |batch| batch.header.next_offset());
            }
            if end > first {
                return Ok(Some(end));
            }
        }
        Ok(None)
    }

    fn set_aside_rest(&self, end: Offset) -> Result<()> {
        let (active, folder) = (self.contents.active(), &self.contents.path);
        let tail = Some((active, active.size..disk::size(active.file.path())?));
        let segments = self.waiting.iter().copied().collect();
        Removed { folder, offsets: self.contents.end..end, tail, segments }.set_aside()
    }

    /// Durably removes every segment and byte that has not been loaded into `contents`.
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

/// The files in a log's folder. Those with other names than Kafka's are left out and alone.
pub struct Listing(Vec<FileName>);

impl Listing {
    /// Completes an interrupted compaction, removes temporary files and indexes without a segment,
    /// and lists what remains in `folder`.
    pub fn clean_up(folder: &Path) -> Result<Self> {
        let listing = Self::read(folder)?;
        let logs = listing.offsets(FileKind::Log, Stage::Live);
        if !listing.0.iter().any(|file| is_leftover(file, &logs)) {
            return Ok(listing);
        }
        listing.finish_swaps(folder)?;
        let listing = Self::read(folder)?;
        let logs = listing.offsets(FileKind::Log, Stage::Live);
        for leftover in listing.0.iter().filter(|file| is_leftover(file, &logs)) {
            disk::remove(&leftover.path(folder))?;
        }
        disk::sync(folder)?;
        Self::read(folder)
    }

    pub fn offsets(&self, kind: FileKind, stage: Stage) -> BTreeSet<Offset> {
        let files = self.0.iter().filter(|file| (file.kind, file.stage) == (kind, stage));
        files.map(|file| file.offset).collect()
    }

    fn read(folder: &Path) -> Result<Self> {
        Ok(Self(disk::list(folder)?.iter().filter_map(|(name, _)| FileName::parse(name)).collect()))
    }

    /// A `.log.swap` is complete, and replaces the segments that it overlaps.
    fn finish_swaps(&self, folder: &Path) -> Result<()> {
        // A Java broker can split a segment into several. It renames the last part first, so a
        // part is valid only if none before it is still being written.
        let unfinished = self.offsets(FileKind::Log, Stage::Cleaned).first().copied();
        let mut swaps = self.offsets(FileKind::Log, Stage::Swap);
        for invalid in swaps.extract_if(.., |&base| unfinished.is_some_and(|first| first <= base)) {
            remove_files(folder, invalid, Stage::Swap)?;
        }
        let logs = self.offsets(FileKind::Log, Stage::Live);
        for base in swaps {
            let swap = FileName { offset: base, kind: FileKind::Log, stage: Stage::Swap };
            for &replaced in logs.range(base..end_of(&swap.path(folder), base)?.max(base.next())) {
                remove_files(folder, replaced, Stage::Live)?;
            }
            remove_indexes(folder, base)?;
            disk::sync(folder)?;
            disk::rename(&swap.path(folder), &swap.at(Stage::Live).path(folder))?;
        }
        // The new `.log` may be in place without all of its indexes. They will be rebuilt.
        let stranded = self.0.iter().filter(|file| file.stage == Stage::Swap);
        stranded.map(|file| file.offset).try_for_each(|base| remove_indexes(folder, base))
    }
}

fn is_leftover(file: &FileName, logs: &BTreeSet<Offset>) -> bool {
    let orphan = FileKind::INDEXES.contains(&file.kind) && !logs.contains(&file.offset);
    file.stage != Stage::Live || orphan
}

fn remove_indexes(folder: &Path, base: Offset) -> Result<()> {
    FileKind::INDEXES.into_iter().try_for_each(|kind| disk::remove(&kind.path(folder, base)))
}

/// The offset after the last readable batch of a segment's file.
fn end_of(path: &Path, base: Offset) -> Result<Offset> {
    let file = Arc::new(disk::open_to_read(path)?);
    let mut scanner = Scanner::new(file, path, base, 0..disk::size(path)?);
    let mut end = base;
    while let Ok(Some(batch)) = split_damage(scanner.next())? {
        end = batch.next_offset();
    }
    Ok(end)
}

/// The producer state at the offset `at`, which is advanced by replaying batches.
#[derive(Default)]
pub struct ProducerReplay {
    producers: Producers,
    at: Offset,
}

impl ProducerReplay {
    pub fn producers_at(mut self, contents: &mut Contents, end: Offset) -> Result<Producers> {
        self.advance(contents, end)?;
        Ok(self.producers)
    }

    /// Jumps to the latest sound snapshot up to `end`, and reads the batches from there.
    fn advance(&mut self, contents: &mut Contents, end: Offset) -> Result<()> {
        // A snapshot from before the first segment could hold open a transaction that has ended.
        let earliest = contents.segments.front().map_or(end, |first| first.base).max(self.at);
        while let Some(&offset) = contents.snapshots.range(..=end).next_back()
            && offset >= earliest
        {
            let path = FileKind::Snapshot.path(&contents.path, offset);
            match split_damage(read_snapshot(&path))? {
                Ok(entries) => {
                    *self = Self { producers: Producers::restore(entries), at: offset };
                    break;
                }
                Err(damage) => decision::record(&Decision::FileIgnored { damage }),
            }
            contents.snapshots.remove(&offset);
            disk::remove(&path)?;
        }
        let now_ms = clock::now_ms();
        walk(contents, self.at..end, |batch, marker| {
            _ = self.producers.apply(batch, marker, now_ms)
        })?;
        self.at = end;
        Ok(())
    }

    /// Builds all indexes of the segment at `base`, which is to follow those in `contents`.
    pub fn rebuild(
        &mut self,
        contents: &mut Contents,
        base: Offset,
        interval: u64,
    ) -> Result<Segment> {
        self.advance(contents, base)?;
        let (folder, now_ms) = (&contents.path, clock::now_ms());
        let mut segment = Segment::blank(folder, base, Stage::Live);
        let (file, path) = (segment.file.file()?, segment.file.path().to_owned());
        index_in_memory(&mut segment, file, &path, interval, |segment, batch| {
            let aborted = self.producers.apply(&batch.header, batch.marker, now_ms);
            aborted.into_iter().for_each(|aborted| segment.aborts.push(aborted));
            self.at = batch.header.next_offset();
        })?;
        replace_indexes(folder, &mut segment, || Ok(()))?;
        decision::record(&Decision::IndexesRebuilt { segment: path });
        Ok(segment)
    }
}

/// The epochs that the batches below `end` carry.
pub fn rebuild_epochs(contents: &Contents, end: Offset) -> Result<Epochs> {
    let mut epochs = Epochs::default();
    walk(contents, Offset(0)..end, |batch, _| epochs.note(batch))?;
    Ok(epochs)
}

/// Gives a blank segment the size and, in memory, the indexes of the sound batches in a file.
pub fn index_in_memory(
    segment: &mut Segment,
    file: Arc<File>,
    path: &Path,
    interval: u64,
    mut also: impl FnMut(&mut Segment, &SoundBatch),
) -> Result<()> {
    let scanner = Scanner::new(file, path, segment.base, 0..disk::size(path)?);
    let mut verifier = Verifier::new(scanner, segment.base..Offset(i64::MAX));
    while let Some(found) = verifier.next()? {
        match found {
            Ok(batch) => {
                segment.note(&batch.header, interval);
                also(segment, &batch);
            }
            Err(range) => {
                (segment.size, segment.health.lock().is_suspect) = (range.bytes.end, true)
            }
        }
    }
    segment.index_latest_timestamp();
    Ok(())
}

/// Writes the indexes that `segment` has in memory, after `change_batches`. The offset index is
/// removed first and written last, so a crash in between makes the next start rebuild all three.
pub fn replace_indexes(
    folder: &Path,
    segment: &mut Segment,
    change_batches: impl FnOnce() -> Result<()>,
) -> Result<()> {
    disk::remove(segment.offsets.file().path())?;
    change_batches()?;
    match segment.aborts.last() {
        Some(_) => segment.aborts.replace_file()?,
        None => disk::remove(segment.aborts.file().path())?,
    }
    segment.times.replace_file()?;
    segment.offsets.replace_file()?;
    disk::sync(folder)
}

/// Shows `visit` the sound batches in a range of offsets. Damage is reported and passed over.
fn walk(
    contents: &Contents,
    offsets: Range<Offset>,
    mut visit: impl FnMut(&BatchHeader, Option<Marker>),
) -> Result<()> {
    let segments = contents.segments.iter().skip(contents.floor(offsets.start));
    for segment in segments.take_while(|segment| segment.base.max(offsets.start) < offsets.end) {
        let scanner = segment.scan_near(|entry| entry.offset <= offsets.start)?;
        let mut verifier = Verifier::new(scanner, segment.base..Offset(i64::MAX));
        while let Some(found) = verifier.next()? {
            match found {
                Ok(batch) if batch.header.last_offset >= offsets.end => break,
                Ok(batch) if batch.header.last_offset < offsets.start => {}
                Ok(batch) => visit(&batch.header, batch.marker),
                Err(range) => report_damage(segment, range.cause),
            }
        }
    }
    Ok(())
}

fn report_damage(segment: &Segment, damage: Damage) {
    segment.health.lock().is_suspect = true;
    decision::record(&Decision::DamageFound { damage });
}
