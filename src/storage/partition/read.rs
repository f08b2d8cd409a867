//! Reading: a range of a file for `sendfile`, never the bytes themselves.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use zurau_wire::ids::Offset;

use super::{Log, Offsets, State};
use crate::disk;
use crate::entries::AbortedTransaction;
use crate::error::{ReadError, Result, StorageError};
use crate::index::Index;
use crate::segment::Segment;

/// How far a reader may see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpTo {
    LogEnd,
    HighWatermark,
    LastStable,
}

impl UpTo {
    pub fn of(self, offsets: &Offsets) -> Offset {
        match self {
            Self::LogEnd => offsets.log_end,
            Self::HighWatermark => offsets.high_watermark,
            Self::LastStable => offsets.last_stable,
        }
    }
}

/// Whole batches in a file. The range stays readable when its segment is deleted or compacted.
/// After a truncation the file can end before it.
#[derive(Clone, Debug)]
pub struct FileSlice {
    pub file: Arc<File>,
    pub position: u64,
    pub len: usize,
}

impl FileSlice {
    fn new(file: Arc<File>, range: &Range<u64>) -> Self {
        Self { file, position: range.start, len: (range.end - range.start) as usize }
    }

    pub fn read_bytes(&self) -> std::io::Result<Bytes> {
        let mut bytes = vec![0; self.len];
        self.file.read_exact_at(&mut bytes, self.position)?;
        Ok(bytes.into())
    }
}

#[derive(Clone, Debug)]
pub struct Read<Slice = FileSlice> {
    /// The one snapshot by which the read was bounded.
    pub offsets: Offsets,
    pub slice: Option<Slice>,
    /// The aborted transactions that overlap the slice, if the read is up to the stable offset.
    pub aborted: Vec<AbortedTransaction>,
    /// The slice runs to the end of a finished segment, so waiting would not make it longer.
    pub ends_segment: bool,
    /// The reader may see further batches, which did not fit.
    pub leaves_more: bool,
}

impl Read {
    fn empty(offsets: Offsets) -> Self {
        Self { offsets, slice: None, aborted: Vec::new(), ends_segment: false, leaves_more: false }
    }
}

#[derive(Clone, Copy)]
struct Wish {
    offset: Offset,
    max_bytes: u64,
    up_to: UpTo,
    at_least_one: bool,
}

impl Log {
    /// Finds the whole batches from the one that holds `offset`, within one segment and within
    /// `max_bytes`; with `at_least_one`, the first batch is returned whatever its size.
    ///
    /// Without `wait`, only the latest batches are found, and with no system call. With it the
    /// read blocks, and leaves the slice in the page cache.
    pub fn read(
        &self,
        offset: Offset,
        max_bytes: usize,
        up_to: UpTo,
        at_least_one: bool,
        wait: bool,
    ) -> Result<Read, ReadError> {
        let wish = Wish { offset, max_bytes: max_bytes as u64, up_to, at_least_one };
        loop {
            let state = self.open_state()?;
            let offsets = state.offsets();
            if !(offsets.log_start..=offsets.log_end).contains(&offset) {
                return Err(ReadError::OutOfRange(offsets));
            }
            if let Some(read) = state.read_from_memory(wish, offsets) {
                return Ok(read);
            }
            if !wait {
                return Err(ReadError::WouldBlock);
            }
            let segment = state.contents.segments[state.contents.floor(offset)].clone();
            drop(state);
            if let Some(read) =
                self.unless_replaced(&segment, self.read_from_disk(&segment, wish, offsets))?
            {
                return Ok(read);
            }
        }
    }

    /// Judges what was read from `segment` without a lock. `None` means that maintenance came
    /// between, has finished by now, and the read is to be repeated.
    pub(super) fn unless_replaced<T>(
        &self,
        segment: &Segment,
        read: Result<T>,
    ) -> Result<Option<T>> {
        if segment.file.is_retired() || matches!(read, Err(StorageError::Closed)) {
            drop(self.maintenance.lock());
            return Ok(None);
        }
        self.watch(read).map(Some)
    }

    fn read_from_disk(&self, first: &Segment, wish: Wish, offsets: Offsets) -> Result<Read> {
        let mut read = Read::empty(offsets);
        let wanted = wish.offset..wish.up_to.of(&offsets);
        let mut segment = first.clone();
        let (range, next_offset) = loop {
            if let Some(found) = locate(&segment, wanted.clone(), wish)? {
                break found;
            }
            // Compaction has removed the rest of this segment.
            let next = self.open_state()?.contents.after(segment.base).cloned();
            segment.check_live()?;
            match next {
                Some(next) if next.base < wanted.end => segment = next,
                _ => return Ok(read),
            }
        };
        read.leaves_more = next_offset < wanted.end;
        if range.is_empty() {
            return Ok(read);
        }
        let file = segment.file.lend()?;
        disk::warm(&file, segment.file.path(), range.clone())?;
        read.slice = Some(FileSlice::new(file, &range));
        read.ends_segment =
            range.end == segment.size && self.open_state()?.contents.after(segment.base).is_some();
        if wish.up_to == UpTo::LastStable {
            read.aborted = self.aborted_between(wish.offset..next_offset)?;
        }
        // The cleaner drops an abort's entry only after it has replaced the aborted records.
        segment.check_live().map(|()| read)
    }

    /// The aborted transactions that overlap `offsets`, which are stable. Blocks.
    pub(crate) fn aborted_between(
        &self,
        offsets: Range<Offset>,
    ) -> Result<Vec<AbortedTransaction>> {
        let (mut aborted, mut from) = (Vec::new(), offsets.start);
        loop {
            let state = self.open_state()?;
            let contents = &state.contents;
            let mut later =
                contents.segments.range(contents.floor(from)..).map(|later| &later.aborts);
            let next = later.find_map(|index| {
                Some((index, index.last().filter(|last| last.last_offset >= from)?))
            });
            let Some((index, last)) = next.map(|(index, last)| (index.clone(), last)) else {
                return Ok(aborted);
            };
            drop(state);
            if !collect_aborted(&index, from..offsets.end, &mut aborted)? {
                return Ok(aborted);
            }
            from = last.last_offset.next();
        }
    }
}

impl State {
    /// `None` if the answer is not in memory.
    fn read_from_memory(&self, wish: Wish, offsets: Offsets) -> Option<Read> {
        let mut read = Read::empty(offsets);
        let wanted = wish.offset..wish.up_to.of(&offsets);
        if wanted.is_empty() || (wish.max_bytes == 0 && !wish.at_least_one) {
            return Some(read);
        }
        let end = wanted.end;
        let (range, next_offset) = self.tail.locate(wanted, wish.max_bytes, wish.at_least_one)?;
        read.leaves_more = next_offset < end;
        if range.is_empty() {
            return Some(read);
        }
        let active = self.contents.active();
        read.slice = Some(FileSlice::new(active.file.lend_if_open()?, &range));
        if wish.up_to == UpTo::LastStable {
            let aborts =
                Some(&active.aborts).filter(|index| index.is_in_memory_from(wish.offset))?;
            collect_aborted(aborts, wish.offset..next_offset, &mut read.aborted).ok()?;
        }
        Some(read)
    }
}

/// Adds the index's transactions that overlap `offsets`, and says whether later ones still can.
fn collect_aborted(
    index: &Index<AbortedTransaction>,
    offsets: Range<Offset>,
    found: &mut Vec<AbortedTransaction>,
) -> Result<bool> {
    index.visit_from(offsets.start, |aborted| {
        if aborted.first_offset < offsets.end {
            found.push(aborted);
        }
        aborted.last_stable_offset < offsets.end
    })
}

/// The positions of the batches that answer a read, and an offset above all of theirs. `None` if
/// the segment ends before the first offset.
fn locate(
    segment: &Segment,
    offsets: Range<Offset>,
    wish: Wish,
) -> Result<Option<(Range<u64>, Offset)>> {
    let mut scanner = segment.scan_from(offsets.start)?;
    let Some(first) = scanner.next()? else { return Ok(None) };
    let start = scanner.position();
    let least = if wish.at_least_one { first.size as u64 } else { 0 };
    let limit = start.saturating_add(wish.max_bytes.max(least));

    let mut scanner = segment
        .scan_near(|entry| entry.offset < offsets.end && u64::from(entry.position) < limit)?;
    let (mut end, mut next_offset) = (start, offsets.start);
    let walked = scanner.find(|batch, position| {
        let batch_end = position + batch.size as u64;
        let excluded = batch.last_offset >= offsets.end || batch_end > limit;
        (end, next_offset) = match excluded {
            true => (position, batch.base_offset),
            false => (batch_end, batch.next_offset()),
        };
        excluded
    });
    match walked {
        // The batches before the damage are served; the read that starts there reports it.
        Err(StorageError::Damaged(_)) if end > start => {}
        walked => _ = walked?,
    }
    Ok(Some((start..end.max(start), next_offset)))
}
