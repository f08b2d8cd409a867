//! A segment's offset, time and transaction indexes, in Kafka's format. Each is a mapped file, with
//! the newest entries in memory.
//!
//! Entries reach the file by system call and the mapping is read-only. So the file is never larger
//! than its entries, and a full disk is an error and not a SIGBUS.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, BufMut};
use zurau_wire::ids::{Offset, ProducerId};

use super::disk;
use super::error::{During, Result, if_present, if_space};
use super::handle::Handle;
use super::names::{FileKind, FileName, Stage};

/// How many entries gather in memory before an append writes them.
const MAX_PENDING: usize = 256;

/// A clone is a consistent view that can be searched without the log's lock.
#[derive(Clone)]
pub struct Index<E> {
    base: Offset,
    file: Arc<Handle>,
    /// The bytes in the file. After a crash, they can end in padding or in half an entry.
    stored: usize,
    /// `None` also if the file ends in padding.
    last_stored: Option<E>,
    pending: Vec<E>,
    unsynced: bool,
    /// The file could not be created on a full disk.
    missing: bool,
}

impl<E: Entry> Index<E> {
    /// An index without entries. Its file is not touched.
    pub fn empty(directory: &Path, base: Offset, stage: Stage) -> Self {
        let file = Handle::new(FileName { offset: base, kind: E::KIND, stage }.path(directory));
        Self {
            base,
            file,
            stored: 0,
            last_stored: None,
            pending: Vec::new(),
            unsynced: false,
            missing: false,
        }
    }

    /// Makes the file. A full disk may refuse even an empty one, which then waits for
    /// [`Self::store`].
    pub fn create_file(&mut self) -> Result<()> {
        self.missing = if_space(disk::create(self.file.path()))?.is_none();
        Ok(())
    }

    /// Empties the file of an index that has no entries yet.
    pub fn clear_file(&mut self) -> Result<()> {
        if !self.missing {
            disk::cut(self.file.path(), 0)?;
            self.unsynced = true;
        }
        Ok(())
    }

    /// Reads the size and the last entry of the file. `None` if there is no file.
    pub fn open(directory: &Path, base: Offset) -> Result<Option<Self>> {
        let mut index = Self::empty(directory, base, Stage::Live);
        let path = index.file.path();
        let Some(size) = if_present(disk::size(path))? else { return Ok(None) };
        index.stored = size as usize;
        if let Some(last) = (index.stored / E::SIZE).checked_sub(1) {
            let mut bytes = vec![0; E::SIZE];
            let file = disk::open(path)?;
            file.read_exact_at(&mut bytes, (last * E::SIZE) as u64).during("read", path)?;
            index.last_stored = written(&bytes, base);
        }
        Ok(Some(index))
    }

    pub fn file(&self) -> &Handle {
        &self.file
    }

    pub fn size(&self) -> u64 {
        (self.stored + self.pending.len() * E::SIZE) as u64
    }

    /// Whether `more` entries would take the index past `limit` bytes.
    pub fn lacks_room(&self, more: usize, limit: u64) -> bool {
        self.size() + (more * E::SIZE) as u64 > limit
    }

    pub fn last(&self) -> Option<E> {
        self.pending.last().copied().or(self.last_stored)
    }

    /// Whether the file holds whole entries only, and the last lies in the segment below `end`.
    pub fn ends_below(&self, end: Offset) -> bool {
        let fits = |last: E| (self.base..end).contains(&last.offset());
        self.stored.is_multiple_of(E::SIZE) && self.last_stored.map_or(self.stored == 0, fits)
    }

    /// Drops the entries from `end` on, and any padding. Clones stop working.
    pub fn cut(&mut self, end: Offset) -> Result<()> {
        self.pending.retain(|entry| entry.offset() < end);
        if self.ends_below(end) {
            return Ok(());
        }
        let (kept, last) = self.search_file(|entry| entry.offset() < end)?;
        self.file.retire();
        self.file = Handle::new(self.file.path().to_owned());
        (self.stored, self.last_stored, self.unsynced) = (kept * E::SIZE, last, true);
        disk::cut(self.file.path(), self.stored as u64)
    }

    pub fn push(&mut self, entry: E) {
        self.pending.push(entry);
    }

    pub fn store_if_buffer_full(&mut self) -> Result<()> {
        if self.pending.len() < MAX_PENDING { Ok(()) } else { self.store() }
    }

    /// Writes the entries that are only in memory.
    pub fn store(&mut self) -> Result<()> {
        if !self.pending.is_empty() || self.missing {
            let (path, stored) = (self.file.path(), self.stored as u64);
            // The caller may go on without space, so no part of the entries must stay in the file.
            disk::write_into(path, stored, &self.pending_bytes())
                .inspect_err(|_| _ = disk::cut(path, stored))?;
            (self.unsynced, self.missing) = (true, false);
            self.note_stored();
        }
        Ok(())
    }

    /// Replaces the file, atomically, by an index that was built in memory.
    pub fn replace_file(&mut self) -> Result<()> {
        disk::replace(self.file.path(), &self.pending_bytes())?;
        self.note_stored();
        Ok(())
    }

    /// The file's path, if it has changed since the last call. The caller syncs it.
    pub fn take_unsynced(&mut self) -> Option<PathBuf> {
        std::mem::take(&mut self.unsynced).then(|| self.file.path().to_owned())
    }

    /// Points the index at the live file of its name in `directory`.
    pub fn relocate(&mut self, directory: &Path) {
        self.file = Handle::new(E::KIND.path(directory, self.base));
    }

    /// The last entry for which `early` holds. As for `partition_point`, it must hold for a prefix
    /// of the entries and for no others.
    pub fn last_where(&self, early: impl Fn(&E) -> bool) -> Result<Option<E>> {
        match self.pending.partition_point(&early).checked_sub(1) {
            Some(found) => Ok(Some(self.pending[found])),
            None if self.last_stored.as_ref().is_none_or(&early) => Ok(self.last_stored),
            None => Ok(self.search_file(early)?.1),
        }
    }

    /// Whether the entries from `offset` on can be visited without touching the file.
    pub fn is_in_memory_from(&self, offset: Offset) -> bool {
        self.last_stored.is_none_or(|last| last.offset() < offset)
    }

    /// Calls `visit` with each entry from `offset` on. Stops and returns false as soon as `visit`
    /// does.
    pub fn visit_from(&self, offset: Offset, mut visit: impl FnMut(E) -> bool) -> Result<bool> {
        if !self.is_in_memory_from(offset) {
            let (skipped, _) = self.search_file(|entry| entry.offset() < offset)?;
            let go_on = self.file.mapped(self.stored, |bytes| {
                let mut entries = bytes.chunks_exact(E::SIZE).skip(skipped);
                entries.all(|entry| visit(E::decode(entry, self.base)))
            })?;
            if !go_on {
                return Ok(false);
            }
        }
        Ok(self.pending.iter().copied().filter(|entry| entry.offset() >= offset).all(visit))
    }

    pub fn entries(&self) -> Result<Vec<E>> {
        let mut entries = Vec::new();
        self.visit_from(Offset(i64::MIN), |entry| {
            entries.push(entry);
            true
        })?;
        Ok(entries)
    }

    /// How many of the file's entries are `early`, and the last of those.
    fn search_file(&self, early: impl Fn(&E) -> bool) -> Result<(usize, Option<E>)> {
        self.file.mapped(self.stored, |bytes| {
            let (mut low, mut high, mut last) = (0, bytes.len() / E::SIZE, None);
            while low < high {
                let middle = low.midpoint(high);
                match written(&bytes[middle * E::SIZE..][..E::SIZE], self.base).filter(&early) {
                    Some(entry) => (low, last) = (middle + 1, Some(entry)),
                    None => high = middle,
                }
            }
            (low, last)
        })
    }

    fn pending_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.pending.len() * E::SIZE);
        self.pending.iter().for_each(|entry| entry.encode(self.base, &mut bytes));
        bytes
    }

    fn note_stored(&mut self) {
        (self.stored, self.last_stored) = (self.size() as usize, self.last());
        self.pending = Vec::new();
    }
}

/// A fixed-size entry. Within a file, entries rise by [`Entry::offset`].
pub trait Entry: Copy {
    const KIND: FileKind;
    const SIZE: usize;

    /// Reads [`Entry::SIZE`] bytes from the index of the segment that starts at `base`.
    fn decode(bytes: &[u8], base: Offset) -> Self;
    fn encode(&self, base: Offset, out: &mut Vec<u8>);
    fn offset(&self) -> Offset;
}

/// The batch that ends with `offset` starts at `position`, or soon after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OffsetEntry {
    pub offset: Offset,
    pub position: u32,
}

impl Entry for OffsetEntry {
    const KIND: FileKind = FileKind::OffsetIndex;
    const SIZE: usize = 8;

    fn decode(mut bytes: &[u8], base: Offset) -> Self {
        Self { offset: base + i64::from(bytes.get_u32()), position: bytes.get_u32() }
    }

    fn encode(&self, base: Offset, out: &mut Vec<u8>) {
        out.put_u32((self.offset - base) as u32);
        out.put_u32(self.position);
    }

    fn offset(&self) -> Offset {
        self.offset
    }
}

/// No record of the segment up to `offset` is later than `timestamp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeEntry {
    pub timestamp: i64,
    pub offset: Offset,
}

impl Entry for TimeEntry {
    const KIND: FileKind = FileKind::TimeIndex;
    const SIZE: usize = 12;

    fn decode(mut bytes: &[u8], base: Offset) -> Self {
        Self { timestamp: bytes.get_i64(), offset: base + i64::from(bytes.get_u32()) }
    }

    fn encode(&self, base: Offset, out: &mut Vec<u8>) {
        out.put_i64(self.timestamp);
        out.put_u32((self.offset - base) as u32);
    }

    fn offset(&self) -> Offset {
        self.offset
    }
}

/// Kept in the index of the segment that holds the transaction's marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AbortedTransaction {
    pub producer_id: ProducerId,
    pub first_offset: Offset,
    /// The offset of the marker.
    pub last_offset: Offset,
    /// Every transaction that began before this offset had ended by then.
    pub last_stable_offset: Offset,
}

impl AbortedTransaction {
    pub const VERSION: i16 = 0;
}

impl Entry for AbortedTransaction {
    const KIND: FileKind = FileKind::TransactionIndex;
    const SIZE: usize = 34;

    fn decode(mut bytes: &[u8], _: Offset) -> Self {
        bytes.advance(size_of_val(&Self::VERSION));
        Self {
            producer_id: ProducerId(bytes.get_i64()),
            first_offset: Offset(bytes.get_i64()),
            last_offset: Offset(bytes.get_i64()),
            last_stable_offset: Offset(bytes.get_i64()),
        }
    }

    fn encode(&self, _: Offset, out: &mut Vec<u8>) {
        out.put_i16(Self::VERSION);
        out.put_i64(self.producer_id.0);
        out.put_i64(self.first_offset.0);
        out.put_i64(self.last_offset.0);
        out.put_i64(self.last_stable_offset.0);
    }

    fn offset(&self) -> Offset {
        self.last_offset
    }
}

/// Reads one entry, unless it is all zeros: a Java broker pads its open indexes with those, and
/// so can a crash.
pub(super) fn written<E: Entry>(bytes: &[u8], base: Offset) -> Option<E> {
    bytes.iter().any(|&byte| byte != 0).then(|| E::decode(bytes, base))
}
