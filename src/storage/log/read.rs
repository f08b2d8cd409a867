//! Reading a log: by offset for Fetch, and by time for ListOffsets.
//!
//! A fetch gets a range of a file for `sendfile`, never the bytes themselves. Bytes that may have
//! come from the disk are checked first.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use zurau_wire::ids::{LeaderEpoch, Offset};

use super::check::SegmentView;
use super::{Log, Offsets, State};
use crate::disk;
use crate::error::{ReadError, Result, StorageError, if_present};
use crate::index::{AbortedTransaction, Index};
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
    /// The log's offsets at the moment of the read.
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
struct ReadRequest {
    offset: Offset,
    max_bytes: u64,
    up_to: UpTo,
    at_least_one: bool,
    /// The read gives up if its batches need a check or are not in the page cache.
    cached_only: bool,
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
        let max_bytes = max_bytes as u64;
        let request = ReadRequest { offset, max_bytes, up_to, at_least_one, cached_only: false };
        loop {
            let state = self.open_state()?;
            let offsets = state.offsets();
            if !(offsets.log_start..=offsets.log_end).contains(&offset) {
                return Err(ReadError::OutOfRange(offsets));
            }
            if let Some(read) = state.read_from_memory(request, offsets) {
                return Ok(read);
            }
            if !wait {
                return Err(ReadError::WouldBlock);
            }
            let (view, is_new) = state.view_to_read(offset);
            drop(state);
            let segment = view.segment.clone();
            let read = self.read_from_disk(view, is_new, request, offsets);
            if let Some(read) = self.unless_replaced(&segment, read)?.flatten() {
                return Ok(read);
            }
        }
    }

    /// The answer of a [`Self::read`] that waits, if the batches need no check and are still in the
    /// page cache. Otherwise `None`, also for an error, which that read is left to report.
    pub fn read_from_page_cache(
        &self,
        offset: Offset,
        max_bytes: usize,
        up_to: UpTo,
        at_least_one: bool,
    ) -> Option<Read> {
        let max_bytes = max_bytes as u64;
        let request = ReadRequest { offset, max_bytes, up_to, at_least_one, cached_only: true };
        let state = self.open_state().ok()?;
        let offsets = state.offsets();
        let needs_aborts =
            up_to == UpTo::LastStable && !state.contents.bases_with_aborts.is_empty();
        if needs_aborts || !(offsets.log_start..offsets.log_end).contains(&offset) {
            return None;
        }
        let (view, is_new) = state.view_to_read(offset);
        drop(state);
        let file = view.segment.file.clone();
        if !is_worth_trying(&view.segment, is_new, request)? {
            return None;
        }
        self.read_from_disk(view, is_new, request, offsets).ok()?.filter(|_| !file.is_retired())
    }

    /// Checks the result of reading `segment` without a lock. Returns `None` if the segment was
    /// truncated, compacted, moved or deleted meanwhile. That change has finished by the time this
    /// returns, so the caller can repeat the read.
    pub(super) fn unless_replaced<T>(
        &self,
        segment: &Segment,
        read: Result<T>,
    ) -> Result<Option<T>> {
        if segment.file.is_retired() || matches!(read, Err(StorageError::Closed)) {
            drop(self.maintenance.lock());
            return Ok(None);
        }
        self.report_error(read).map(Some)
    }

    /// `None` if the request is `cached_only`, and the read would have to wait.
    fn read_from_disk(
        &self,
        mut view: SegmentView,
        is_new: bool,
        request: ReadRequest,
        offsets: Offsets,
    ) -> Result<Option<Read>> {
        let mut read = Read::empty(offsets);
        let wanted = request.offset..request.up_to.of(&offsets);
        let (range, next_offset) = loop {
            view.segment.sound_part(wanted.start.max(view.segment.base))?;
            let located = locate(&view.segment, wanted.clone(), request)?;
            let Some(Located { mut answer, depends_on }) = located else { return Ok(None) };
            let start = answer.as_ref().map_or(depends_on.end, |(range, _)| range.start);
            if !is_new && !view.was_checked(&depends_on)? {
                if request.cached_only {
                    return Ok(None);
                }
                if let Some((end, next)) = self.check_for_read(&view, depends_on, start)? {
                    answer = Some((start..end, next));
                }
            }
            if let Some(answer) = answer {
                break answer;
            }
            // Compaction has removed the rest of this segment.
            if request.cached_only {
                return Ok(None);
            }
            let state = self.open_state()?;
            view.segment.check_live()?;
            let next = state.contents.floor(view.segment.base) + 1;
            match state.contents.segments.get(next) {
                Some(segment) if segment.base < wanted.end => view = state.view(next),
                _ => return Ok(Some(read)),
            }
        };
        read.leaves_more = next_offset < wanted.end;
        if range.is_empty() {
            return Ok(Some(read));
        }
        let segment = &view.segment;
        read.slice = Some(FileSlice::new(segment.file.lend()?, &range));
        read.ends_segment =
            range.end == segment.size && self.open_state()?.contents.after(segment.base).is_some();
        if request.up_to == UpTo::LastStable {
            read.aborted = self.aborted_between(request.offset..next_offset)?;
        }
        // The cleaner removes an aborted transaction from the index only after it has replaced the
        // segments with its records. So if this segment is still live, `aborted` is complete.
        segment.check_live().map(|()| Some(read))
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
            let segment_at = |offset| &contents.segments[contents.floor(offset)];
            let bases = contents.bases_with_aborts.range(segment_at(from).base..);
            let mut later = bases.map(|&base| &segment_at(base).aborts);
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
    pub(super) fn forget_tail(&mut self) {
        self.tail = Tail::new(self.log_end, self.contents.active().size);
    }

    /// The segment that holds `offset`, and whether its batches from there on are new: not yet
    /// flushed, and checked on their way in.
    fn view_to_read(&self, offset: Offset) -> (SegmentView, bool) {
        let view = self.view(self.contents.floor(offset));
        let is_new = view.is_active && offset >= self.recovery_point;
        (view, is_new)
    }

    /// `None` if the answer is not in memory.
    fn read_from_memory(&self, request: ReadRequest, offsets: Offsets) -> Option<Read> {
        let mut read = Read::empty(offsets);
        let wanted = request.offset..request.up_to.of(&offsets);
        if wanted.is_empty() || (request.max_bytes == 0 && !request.at_least_one) {
            return Some(read);
        }
        let end = wanted.end;
        let (range, next_offset) =
            self.tail.locate(wanted, request.max_bytes, request.at_least_one)?;
        read.leaves_more = next_offset < end;
        if range.is_empty() {
            return Some(read);
        }
        let active = self.contents.active();
        read.slice = Some(FileSlice::new(active.file.lend_if_open()?, &range));
        if request.up_to == UpTo::LastStable {
            let aborts =
                Some(&active.aborts).filter(|index| index.is_in_memory_from(request.offset))?;
            collect_aborted(aborts, request.offset..next_offset, &mut read.aborted).ok()?;
        }
        Some(read)
    }
}

/// Adds the index's transactions that overlap `offsets` to `found`. Returns whether the index of a
/// later segment can hold more.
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

/// Whether the search for a read's first batch is likely to meet only the page cache.
fn is_worth_trying(segment: &Segment, is_new: bool, request: ReadRequest) -> Option<bool> {
    let file = segment.file.lend_if_open()?;
    let health = segment.health.lock();
    // The index of a segment that nobody has used lately is as cold as its batches, and a wrong
    // entry makes the search start at the segment's beginning.
    if health.is_suspect || !(is_new || health.checked.is_recent()) {
        return Some(false);
    }
    drop(health);
    let entry = segment.offsets.last_where(|entry| entry.offset <= request.offset).ok()?;
    let start = entry.map_or(0, |entry| entry.position.into());
    let end = request.max_bytes.saturating_add(start).min(segment.size);
    let is_sound = is_new || segment.health.lock().checked.covers(&(start..end));
    Some(is_sound && disk::is_cached(&file, start..start + 1))
}

struct Located {
    /// The positions of the batches that answer a read, and an offset above all of theirs. `None`
    /// if the segment ends before the first offset.
    answer: Option<(Range<u64>, Offset)>,
    /// The bytes that must be sound for the answer to be right.
    depends_on: Range<u64>,
}

/// Leaves the answer in the page cache. `None` if it is not there, and the request is `cached_only`.
fn locate(
    segment: &Segment,
    offsets: Range<Offset>,
    request: ReadRequest,
) -> Result<Option<Located>> {
    let mut scanner = segment.scan_from(offsets.start)?;
    let (first, start) = (scanner.next()?, scanner.position());
    // Offsets are missing after compaction, but also if a damaged batch has been passed over.
    let from = match first {
        Some(first) if first.base_offset <= offsets.start => start,
        _ => segment.scan_near(|entry| entry.offset < offsets.start)?.position().min(start),
    };
    let Some(first) = first else {
        return Ok(Some(Located { answer: None, depends_on: from..start }));
    };
    let least = if request.at_least_one { first.size as u64 } else { 0 };
    let limit = start.saturating_add(request.max_bytes.max(least));
    // This comes before the search for the end. If that jumped ahead in a cold file, the kernel
    // would take the reads for random ones, and no longer read ahead.
    let (file, bytes) = (segment.file.file()?, start..limit.min(segment.size));
    if !request.cached_only {
        disk::warm(&file, segment.file.path(), bytes)?;
    } else if !disk::is_cached(&file, bytes) {
        return Ok(None);
    }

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
    let depends_on = from..end.max(start + first.size as u64);
    Ok(Some(Located { answer: Some((start..end.max(start), next_offset)), depends_on }))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timestamped {
    pub offset: Offset,
    pub timestamp: i64,
    pub leader_epoch: Option<LeaderEpoch>,
}

impl Log {
    /// The first record whose timestamp is `timestamp` or later. The caller hides it if it lies
    /// past what its reader may see. Blocks.
    pub fn offset_for_timestamp(&self, timestamp: i64) -> Result<Option<Timestamped>> {
        let mut from = Offset(0);
        loop {
            let state = self.open_state()?;
            let contents = &state.contents;
            from = from.max(state.log_start);
            let reaches = |&number: &usize| {
                contents.segments[number].max_timestamp().unwrap_or(0) >= timestamp
            };
            let candidate = (contents.floor(from)..contents.segments.len()).find(reaches);
            let Some(number) = candidate.filter(|_| from < state.log_end) else { return Ok(None) };
            let (segment, end) = (contents.segments[number].clone(), contents.end_of(number));
            drop(state);
            match self.unless_replaced(&segment, search(&segment, from, timestamp))? {
                Some(Some(found)) => return Ok(Some(found)),
                Some(None) => from = end,
                None => {}
            }
        }
    }

    /// The greatest timestamp of the records from the log's start up to `below`. Blocks.
    pub fn max_timestamp(&self, below: Offset) -> Result<Option<i64>> {
        let (mut from, mut greatest) = (Offset(0), None);
        loop {
            let state = self.open_state()?;
            from = from.max(state.log_start);
            if from >= below.min(state.log_end) {
                return Ok(greatest.filter(|&timestamp| timestamp >= 0));
            }
            let number = state.contents.floor(from);
            let (segment, end) = (&state.contents.segments[number], state.contents.end_of(number));
            let end = end.min(state.log_end);
            let found = if from <= segment.base && end <= below {
                Some(segment.max_timestamp())
            } else {
                let segment = segment.clone();
                drop(state);
                self.unless_replaced(&segment, max_timestamp_in(&segment, from..below))?
            };
            if let Some(found) = found {
                (from, greatest) = (end, greatest.max(found));
            }
        }
    }

    /// The answer to version 0 of ListOffsets, in descending order: the start of each segment that
    /// was last written at or before `timestamp`, and the log end offset. A `timestamp` of -1 asks
    /// for all of them, and -2 for the earliest. Blocks.
    pub fn segment_offsets_before(&self, timestamp: i64, now_ms: i64) -> Result<Vec<Offset>> {
        let state = self.open_state()?;
        let start_of =
            |segment: &Segment| (segment.base.max(state.log_start), segment.file.clone());
        let starts: Vec<_> = state.contents.segments.iter().map(start_of).collect();
        let end = (state.contents.active().size > 0).then_some(state.log_end);
        drop(state);

        let mut offsets: Vec<Offset> = starts.iter().map(|(start, _)| *start).chain(end).collect();
        let count = match timestamp {
            -2 => 1,
            -1 => offsets.len(),
            _ if end.is_some() && now_ms <= timestamp => offsets.len(),
            _ => {
                let mut count = starts.len();
                for (_, file) in starts.iter().rev() {
                    let modified = self.report_error(if_present(disk::modified_ms(file.path())))?;
                    if modified.is_some_and(|modified| modified <= timestamp) {
                        break;
                    }
                    count -= 1;
                }
                count
            }
        };
        offsets.truncate(count);
        offsets.reverse();
        Ok(offsets)
    }
}

/// For a segment of which only some records count. The range ends between two batches.
fn max_timestamp_in(segment: &Segment, range: std::ops::Range<Offset>) -> Result<Option<i64>> {
    let best_indexed = segment.times.last_where(|entry| entry.offset < range.end)?;
    let from = best_indexed.map_or(range.start, |entry| entry.offset.max(range.start));
    let (mut scanner, mut greatest) = (segment.scan_from(from)?, None);
    while let Some(header) = scanner.next()?.filter(|batch| batch.base_offset < range.end) {
        if header.base_offset >= range.start {
            greatest = greatest.max(Some(header.max_timestamp));
            continue;
        }
        scanner.inspect(|batch| {
            for record in &batch.records()? {
                let record = record?;
                greatest = greatest.max(range.contains(&record.offset).then_some(record.timestamp));
            }
            Ok(())
        })?;
    }
    Ok(greatest)
}

fn search(segment: &Segment, from: Offset, timestamp: i64) -> Result<Option<Timestamped>> {
    let earlier = segment.times.last_where(|entry| entry.timestamp < timestamp)?;
    let mut scanner = segment.scan_from(earlier.map_or(from, |entry| entry.offset.max(from)))?;
    while let Some(header) = scanner.find(|batch, _| batch.max_timestamp >= timestamp)? {
        let found = scanner.inspect(|batch| {
            for record in &batch.records()? {
                let record = record?;
                if record.timestamp >= timestamp && record.offset >= from {
                    return Ok(Some((record.offset, record.timestamp)));
                }
            }
            Ok(None)
        })?;
        if let Some((offset, timestamp)) = found {
            let leader_epoch = LeaderEpoch::known(header.leader_epoch.0);
            return Ok(Some(Timestamped { offset, timestamp, leader_epoch }));
        }
    }
    Ok(None)
}

const MAX_BATCHES: usize = 512;
/// After this long, the kernel may have dropped a batch from the page cache.
const WARM_SECONDS: u32 = 60;

/// The positions of the latest batches of the active segment. With them, a consumer that keeps up
/// is served without a system call.
pub struct Tail {
    /// The offset and the position at which the remembered batches begin.
    start: (Offset, u64),
    batches: VecDeque<Recent>,
}

struct Recent {
    next_offset: Offset,
    end_position: u32,
    appended_second: u32,
}

impl Tail {
    pub fn new(offset: Offset, position: u64) -> Self {
        Self { start: (offset, position), batches: VecDeque::new() }
    }

    pub fn push(&mut self, next_offset: Offset, end_position: u64, now_ms: i64) {
        if self.batches.len() == MAX_BATCHES {
            self.forget_oldest();
        }
        let (end_position, appended_second) = (end_position as u32, (now_ms / 1000) as u32);
        self.batches.push_back(Recent { next_offset, end_position, appended_second });
    }

    /// Forgets the batches that may have gone cold, and gives back their memory.
    pub fn expire(&mut self, now_ms: i64) {
        let horizon = ((now_ms / 1000) as u32).saturating_sub(WARM_SECONDS);
        while self.batches.front().is_some_and(|oldest| oldest.appended_second < horizon) {
            self.forget_oldest();
        }
        self.batches.shrink_to_fit();
    }

    fn forget_oldest(&mut self) {
        if let Some(oldest) = self.batches.pop_front() {
            self.start = (oldest.next_offset, oldest.end_position.into());
        }
    }

    /// The positions of the whole batches that answer a read of `offsets`, and the offset that
    /// follows them. `None` if the read starts before the tail.
    pub fn locate(
        &self,
        offsets: Range<Offset>,
        max_bytes: u64,
        at_least_one: bool,
    ) -> Option<(Range<u64>, Offset)> {
        if offsets.start < self.start.0 {
            return None;
        }
        let boundary = |batches_before: usize| match batches_before.checked_sub(1) {
            Some(last) => (self.batches[last].next_offset, self.batches[last].end_position.into()),
            None => self.start,
        };
        let first = self.batches.partition_point(|batch| batch.next_offset <= offsets.start);
        let (_, position) = boundary(first);
        let limit = position.saturating_add(max_bytes);
        let fitting = self.batches.partition_point(|batch| u64::from(batch.end_position) <= limit);
        let visible = self.batches.partition_point(|batch| batch.next_offset <= offsets.end);
        let (next_offset, end) =
            boundary(fitting.max(first + usize::from(at_least_one)).min(visible));
        Some((position..end, next_offset))
    }
}
