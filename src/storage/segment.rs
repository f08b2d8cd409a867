//! One `.log` file with its three indexes.

use std::io::IoSlice;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use zurau_wire::ids::Offset;
use zurau_wire::record::{BatchHeader, Magic};

use super::damage::Health;
use super::disk;
use super::error::{Damage, During, Result, StorageError, if_present};
use super::handle::Handle;
use super::index::Index;
use super::index::{AbortedTransaction, OffsetEntry, TimeEntry};
use super::names::{FileKind, FileName, Stage};
use super::scanner::Scanner;

const RESERVE_FROM_BYTES: u64 = 2 << 20;
const MAX_RESERVED_BYTES: u64 = 4 << 20;
/// What a file may have beyond its size without a reserve: a last block, and its extent tree.
const BLOCK_OVERHEAD_BYTES: u64 = 32 << 10;

/// A clone is a consistent view that can be read without the log's lock, until its file is retired.
#[derive(Clone)]
pub struct Segment {
    pub base: Offset,
    pub file: Arc<Handle>,
    pub size: u64,
    /// The file has changed since it was last synced.
    pub unsynced: bool,
    /// The greatest timestamp, if any is positive.
    latest: Option<TimeEntry>,
    pub offsets: Index<OffsetEntry>,
    pub times: Index<TimeEntry>,
    pub aborts: Index<AbortedTransaction>,
    /// Locked after the log's own locks.
    pub health: Arc<Mutex<Health>>,
    /// Where a search may start. Only in a [`Self::sound_part`] is it not 0.
    first_position: u64,
}

impl Segment {
    /// A segment without batches. No file is touched.
    pub fn blank(directory: &Path, base: Offset, stage: Stage) -> Self {
        Self {
            base,
            file: Handle::new(
                FileName { offset: base, kind: FileKind::Log, stage }.path(directory),
            ),
            size: 0,
            unsynced: false,
            latest: None,
            offsets: Index::empty(directory, base, stage),
            times: Index::empty(directory, base, stage),
            aborts: Index::empty(directory, base, stage),
            health: Arc::default(),
            first_position: 0,
        }
    }

    pub fn create(directory: &Path, base: Offset, stage: Stage) -> Result<Self> {
        let mut segment = Self::blank(directory, base, stage);
        segment.offsets.create_file()?;
        segment.times.create_file()?;
        disk::create(segment.file.path())?;
        Ok(segment)
    }

    /// Opens an existing segment without checking it. `None` if an index is missing.
    pub fn open(directory: &Path, base: Offset) -> Result<Option<Self>> {
        let (Some(offsets), Some(times)) =
            (Index::open(directory, base)?, Index::<TimeEntry>::open(directory, base)?)
        else {
            return Ok(None);
        };
        let blank = Self::blank(directory, base, Stage::Live);
        Ok(Some(Self {
            size: disk::size(blank.file.path())?,
            latest: times.last().filter(|last| last.timestamp > 0),
            offsets,
            times,
            aborts: Index::open(directory, base)?.unwrap_or(blank.aborts),
            ..blank
        }))
    }

    /// Whether the indexes look like those of a finished segment whose successor starts at `end`.
    pub fn has_sound_indexes(&self, end: Offset) -> Result<bool> {
        let sound = self.offsets.ends_below(end)
            && self.times.ends_below(end)
            && self.aborts.ends_below(end)
            && self.offsets.last().is_none_or(|last| u64::from(last.position) < self.size);
        Ok(sound && (self.latest.is_some() || self.first_timestamp()?.is_none()))
    }

    pub fn max_timestamp(&self) -> Option<i64> {
        self.latest.map(|latest| latest.timestamp)
    }

    /// The time by which the segment ages. Records without timestamps age with their file.
    pub fn last_written_ms(&self) -> Result<i64> {
        self.max_timestamp().map_or_else(|| disk::modified_ms(self.file.path()), Ok)
    }

    /// The timestamp of the first batch, if it has one and can be read.
    pub fn first_timestamp(&self) -> Result<Option<i64>> {
        if self.size == 0 {
            return Ok(None);
        }
        let mut scanner = self.scan_at(0)?.reading_ahead(0);
        let first = split_damage(scanner.next())?.ok().flatten();
        Ok(first.map(|first| first.max_timestamp).filter(|&timestamp| timestamp > 0))
    }

    /// Whether the indexes, which count from the base in 31 bits, can hold this offset.
    pub fn reaches(&self, offset: Offset) -> bool {
        offset - self.base <= i32::MAX.into()
    }

    /// Adds the next batch to the size and the indexes. The caller writes its bytes.
    pub fn note(&mut self, batch: &BatchHeader, index_interval: u64) {
        let (offset, timestamp) = (batch.last_offset, batch.max_timestamp);
        if timestamp > self.max_timestamp().unwrap_or(0) {
            self.latest = Some(TimeEntry { timestamp, offset });
        }
        let last = self.offsets.last().unwrap_or(OffsetEntry { offset: Offset::NONE, position: 0 });
        if self.size > u64::from(last.position) + index_interval && offset > last.offset {
            self.offsets.push(OffsetEntry { offset, position: self.size as u32 });
            self.index_latest_timestamp();
        }
        self.size += batch.size as u64;
    }

    /// Reserves blocks for the last `unwritten` bytes that were noted and for some that follow.
    pub fn reserve_ahead(&self, unwritten: u64, full_size: u64) -> Result<()> {
        let (position, end) = (self.size - unwritten, reserved_end(self.size, full_size));
        if end > self.size.max(reserved_end(position, full_size)) {
            let file = self.file.file()?;
            if disk::gains_by_reserving(&file) {
                disk::reserve(&file, position..end);
            }
        }
        Ok(())
    }

    /// Whether [`Self::reserve_ahead`] has left blocks past the end. The file is asked, because the
    /// segment's full size may have been changed since.
    pub fn has_reserved(&self) -> Result<bool> {
        if self.size < RESERVE_FROM_BYTES {
            return Ok(false);
        }
        let file = self.file.file()?;
        let allocated = file.metadata().during("read", self.file.path())?.blocks() * 512;
        Ok(allocated > self.size + BLOCK_OVERHEAD_BYTES && disk::gains_by_reserving(&file))
    }

    /// Writes the batches that were noted last.
    pub fn write(&mut self, pieces: &mut [IoSlice]) -> Result<()> {
        let position = self.size - pieces.iter().map(|piece| piece.len() as u64).sum::<u64>();
        self.unsynced = true;
        disk::write_at(&*self.file.file()?, self.file.path(), position, pieces)?;
        self.store_full_index_buffers()
    }

    pub fn store_full_index_buffers(&mut self) -> Result<()> {
        self.offsets.store_if_buffer_full()?;
        self.times.store_if_buffer_full()?;
        self.aborts.store_if_buffer_full()
    }

    pub fn store_indexes(&mut self) -> Result<()> {
        self.offsets.store()?;
        self.times.store()?;
        self.aborts.store()
    }

    /// The time index of a finished segment ends with its greatest timestamp.
    pub fn index_latest_timestamp(&mut self) {
        let indexed = self.times.last().map_or(0, |last| last.timestamp);
        if let Some(latest) = self.latest.filter(|latest| latest.timestamp > indexed) {
            self.times.push(latest);
        }
    }

    pub fn seal(&mut self) -> Result<()> {
        self.index_latest_timestamp();
        self.store_indexes()
    }

    /// The paths of the files that have changed since the last call. The caller syncs them.
    pub fn take_unsynced(&mut self) -> impl Iterator<Item = PathBuf> + use<> {
        let (log, offsets) = (self.take_unsynced_log_path(), self.offsets.take_unsynced());
        [log, offsets, self.times.take_unsynced(), self.aborts.take_unsynced()]
            .into_iter()
            .flatten()
    }

    pub fn take_unsynced_log_path(&mut self) -> Option<PathBuf> {
        std::mem::take(&mut self.unsynced).then(|| self.file.path().to_owned())
    }

    pub fn scan_at(&self, position: u64) -> Result<Scanner> {
        Ok(Scanner::new(self.file.file()?, self.file.path(), self.base, position..self.size))
    }

    /// Scans from the last index entry for which `early` holds. If that entry does not point at a
    /// batch, the index is marked for rebuilding and the scan starts at the beginning.
    pub fn scan_near(&self, early: impl Fn(&OffsetEntry) -> bool) -> Result<Scanner> {
        let entry =
            self.offsets.last_where(|it| early(it) && u64::from(it.position) < self.size)?;
        if let Some(entry) = entry.filter(|it| u64::from(it.position) >= self.first_position) {
            if let Some((scanner, _)) = self.follow(entry)? {
                return Ok(scanner);
            }
            self.health.lock().is_suspect = true;
        }
        self.scan_at(self.first_position)
    }

    /// Narrows a reader's clone to the bytes around `offset` that have no known damage. Fails if
    /// the offset itself is damaged.
    pub fn sound_part(&mut self, offset: Offset) -> Result<()> {
        let health = self.health.lock();
        for range in health.damaged.iter().filter(|it| !(it.only_epoch && health.accepts_epochs)) {
            if range.offsets.end <= offset {
                self.first_position = range.bytes.end.min(self.size);
            } else if offset < range.offsets.start {
                self.size = self.size.min(range.bytes.start);
            } else {
                let (offsets, is_lost) = (range.offsets.clone(), range.is_lost);
                return Err(StorageError::Unrepaired { offsets, is_lost });
            }
        }
        Ok(())
    }

    /// Scans from the first batch that ends at `offset` or later.
    pub fn scan_from(&self, offset: Offset) -> Result<Scanner> {
        // A reader that has come to the start of a segment need not map its index.
        let mut scanner = match offset <= self.base {
            true => self.scan_at(self.first_position)?,
            false => self.scan_near(|entry| entry.offset <= offset)?,
        };
        if let Some(first) = scanner.find(|batch, _| batch.last_offset >= offset)? {
            scanner.step_back(&first);
        }
        Ok(scanner)
    }

    /// A scanner before the batch that `entry` points to, and its header. `None` if there is none.
    fn follow(&self, entry: OffsetEntry) -> Result<Option<(Scanner, BatchHeader)>> {
        let mut scanner = self.scan_at(entry.position.into())?;
        let batch = split_damage(scanner.next())?.ok().flatten();
        let Some(batch) = batch.filter(|batch| batch.last_offset <= entry.offset) else {
            return Ok(None);
        };
        // Bytes in the middle of a batch can pass for a header, and zeros for one of an old format.
        let is_evident = batch.magic == Magic::V2 && batch.last_offset == entry.offset;
        if !is_evident && split_damage(scanner.inspect(|_| Ok(())))?.is_err() {
            return Ok(None);
        }
        scanner.step_back(&batch);
        Ok(Some((scanner, batch)))
    }

    /// Forgets the batches that reach `end`, and cuts the indexes but not the `.log` file. Only
    /// what follows the last index entry is read. Gives the offset after the last batch that is
    /// left, and the damage if that came first.
    pub fn rewind(
        &mut self,
        end: Offset,
        index_interval: u64,
        verify: bool,
    ) -> Result<(Offset, Option<Damage>)> {
        let end = if self.size == 0 { self.base } else { end };
        self.offsets.cut(end)?;
        self.times.cut(end)?;
        self.aborts.cut(end)?;
        if self.size == 0 {
            self.latest = None;
            return Ok((self.base, None));
        }
        let (mut scanner, mut reached) = self.scan_from_last_entry()?;
        (self.size, self.latest) = (scanner.position(), self.times.last());
        let mut walk = || {
            while reached < end
                && let Some(batch) = scanner.next()?.filter(|batch| batch.last_offset < end)
            {
                if verify {
                    scanner.inspect(|_| Ok(()))?;
                }
                self.note(&batch, index_interval);
                reached = batch.next_offset();
            }
            Ok(())
        };
        let damage = split_damage(walk())?.err();
        Ok((reached, damage))
    }

    /// Scans from where both indexes end, and gives the offset there. If they cannot be believed,
    /// empties them instead.
    fn scan_from_last_entry(&mut self) -> Result<(Scanner, Offset)> {
        let indexed_time = self.times.last().map_or(0, |last| last.timestamp);
        if let Some(entry) = self.offsets.last()
            && let Some((scanner, batch)) = self.follow(entry)?
            && batch.max_timestamp <= indexed_time
        {
            return Ok((scanner, batch.base_offset));
        }
        if self.offsets.last().is_some() {
            self.offsets.cut(self.base)?;
            self.times.cut(self.base)?;
        }
        Ok((self.scan_at(0)?, self.base))
    }

    /// Fails as closed once the segment has been retired.
    pub fn check_live(&self) -> Result<()> {
        if self.file.is_retired() { Err(StorageError::Closed) } else { Ok(()) }
    }

    /// Ends every use of this segment and of its clones. Precedes any renaming or cutting.
    pub fn retire(&self) {
        self.handles().for_each(Handle::retire);
    }

    pub fn handles(&self) -> impl Iterator<Item = &Handle> {
        [&self.file, self.offsets.file(), self.times.file(), self.aborts.file()].into_iter()
    }

    /// Replaces the file handles by new ones for this segment's live files in `directory`.
    pub fn relocate(&mut self, directory: &Path) {
        self.retire();
        self.file = Handle::new(FileKind::Log.path(directory, self.base));
        self.offsets.relocate(directory);
        self.times.relocate(directory);
        self.aborts.relocate(directory);
    }
}

/// How far the blocks of a growing segment are reserved: by at most an eighth of its size ahead.
/// A small segment has no reserve, nor has one that is nearly full and would have to give it back.
pub fn reserved_end(size: u64, full_size: u64) -> u64 {
    if size < RESERVE_FROM_BYTES {
        return size;
    }
    let step = MAX_RESERVED_BYTES.min(1 << (size / 8).ilog2());
    let end = size.next_multiple_of(step);
    if end + step <= full_size { end } else { size }
}

/// The names of a segment's files, the `.log` first.
pub fn files_of(base: Offset, stage: Stage) -> impl DoubleEndedIterator<Item = FileName> {
    let kinds = [FileKind::Log].into_iter().chain(FileKind::INDEXES);
    kinds.map(move |kind| FileName { offset: base, kind, stage })
}

/// Renames those of the files that exist, in order.
pub fn rename_to_stage(
    directory: &Path,
    files: impl Iterator<Item = FileName>,
    to: Stage,
) -> Result<()> {
    for file in files {
        if_present(disk::rename(&file.path(directory), &file.at(to).path(directory)))?;
    }
    Ok(())
}

pub fn remove_files(directory: &Path, base: Offset, stage: Stage) -> Result<()> {
    files_of(base, stage).try_for_each(|file| disk::remove(&file.path(directory)))
}

/// Moves damage into the inner `Result`, so that the caller can handle it and pass every other
/// error on with `?`.
pub fn split_damage<T>(result: Result<T>) -> Result<Result<T, Damage>> {
    match result {
        Err(StorageError::Damaged(damage)) => Ok(Err(damage)),
        other => other.map(Ok),
    }
}
