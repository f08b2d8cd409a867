//! Telling sound batches from damaged bytes, and what is known about one segment's damage.
//!
//! A batch's checksum does not cover its offset or its leader epoch. A wrong offset shows when the
//! batch overlaps a neighbour, and a wrong epoch when it differs from the log's list of epochs.

use std::ops::Range;
use std::time::{Duration, Instant};

use zurau_wire::ids::Offset;
use zurau_wire::record::{BatchHeader, Marker};

use super::error::{Damage, Result};
use super::scanner::Scanner;
use super::segment::split_damage;

/// A flipped bit can make a batch claim most of its segment. One larger than this is read into
/// memory only if another batch, or the end of the file, follows it.
const PLAUSIBLE_BATCH_BYTES: usize = 16 << 20;
/// Each fetch of old batches makes a buffer of this size. The allocator would take a larger one
/// from the kernel, at a fault for each page.
const READ_BYTES: usize = 120 << 10;
/// For this long, bytes that a read has checked are taken to stay in the page cache.
const CHECK_LIFETIME: Duration = Duration::from_secs(60);
const MAX_CHECKED_RANGES: usize = 64;

/// The bytes between two sound batches of a segment, and the offsets that they should hold.
#[derive(Clone, Debug)]
pub struct DamagedRange {
    pub offsets: Range<Offset>,
    pub(crate) bytes: Range<u64>,
    pub(crate) cause: Damage,
    /// The batch is sound except that its leader epoch is not the listed one. The list may be what
    /// is wrong, so only another replica's copy can prove this to be damage.
    pub only_epoch: bool,
    /// Every other replica has been asked, and none has a sound copy.
    pub(crate) is_lost: bool,
}

/// What the clones of a segment share.
#[derive(Default)]
pub struct Health {
    /// Someone has met a wrong index entry or a damaged batch, so the segment is to be checked.
    pub is_suspect: bool,
    /// Where damage was last met. Meeting it there again is no reason for another check.
    pub last_met: Option<u64>,
    /// What the last check found, in the order of the file.
    pub damaged: Vec<DamagedRange>,
    /// A batch had an unlisted leader epoch and no replica had a better copy, so readers are no
    /// longer held up for that.
    pub accepts_epochs: bool,
    pub checked: CheckedBytes,
}

/// The parts of a file that reads have lately found sound, so that later readers need not check.
#[derive(Default)]
pub struct CheckedBytes {
    /// When the first range was checked, and the file's time of change then.
    since: Option<(Instant, i64)>,
    ranges: Vec<Range<u64>>,
}

impl CheckedBytes {
    pub fn contains(&mut self, bytes: &Range<u64>, modified_ms: i64) -> bool {
        let is_unchanged = self.since.is_some_and(|(_, then)| then == modified_ms);
        if !is_unchanged || !self.is_recent() || self.ranges.len() > MAX_CHECKED_RANGES {
            *self = Self { since: Some((Instant::now(), modified_ms)), ranges: Vec::new() };
        }
        self.covers(bytes)
    }

    pub fn is_recent(&self) -> bool {
        self.since.is_some_and(|(at, _)| at.elapsed() < CHECK_LIFETIME)
    }

    /// Whether they were checked, however long ago.
    pub fn covers(&self, bytes: &Range<u64>) -> bool {
        self.ranges.iter().any(|it| it.start <= bytes.start && bytes.end <= it.end)
    }

    pub fn add(&mut self, bytes: Range<u64>) {
        let touching =
            self.ranges.extract_if(.., |it| it.start <= bytes.end && bytes.start <= it.end);
        let joined = touching.fold(bytes.clone(), |a, b| a.start.min(b.start)..a.end.max(b.end));
        self.ranges.push(joined);
    }
}

pub struct SoundBatch {
    pub header: BatchHeader,
    pub marker: Option<Marker>,
    pub bytes: Range<u64>,
}

/// Reads whole batches, checks their checksums and offsets, and can go on behind damage.
pub struct Verifier {
    scanner: Scanner,
    /// From the end of the last sound batch to the end of the segment.
    offsets: Range<Offset>,
    /// After an error, the last position that is known to belong to the damage.
    damaged_until: u64,
}

impl Verifier {
    /// All batches that `scanner` has yet to read must lie within `offsets`.
    pub fn new(scanner: Scanner, offsets: Range<Offset>) -> Self {
        let scanner = scanner.reading_ahead(READ_BYTES).below(offsets.end);
        Self { scanner, offsets, damaged_until: 0 }
    }

    /// The next batch. Fails at damage.
    pub fn next_sound(&mut self) -> Result<Option<SoundBatch>> {
        let scanner = &mut self.scanner;
        let Some(header) = scanner.next()? else { return Ok(None) };
        let bytes = scanner.position()..scanner.position() + header.size as u64;
        if header.size > PLAUSIBLE_BATCH_BYTES && !scanner.is_last() && scanner.peek()?.is_none() {
            return Err(scanner.damage("no batch begins where this one claims to end").into());
        }
        let marker = scanner.inspect(|batch| batch.marker())?;
        // Compaction leaves gaps, and so does an offset that has become too large. In an overlap
        // after a gap either batch can be the wrong one, so both count as damaged.
        if header.base_offset > self.offsets.start
            && scanner.peek()?.is_some_and(|next| next.base_offset <= header.last_offset)
        {
            self.damaged_until = bytes.end;
            return Err(scanner.damage("a batch's offsets overlap those of the next").into());
        }
        self.offsets.start = header.next_offset();
        Ok(Some(SoundBatch { header, marker, bytes }))
    }

    /// The next batch, or all that lies before the next sound one.
    pub fn next(&mut self) -> Result<Option<Result<SoundBatch, DamagedRange>>> {
        let cause = match split_damage(self.next_sound())? {
            Ok(batch) => return Ok(batch.map(Ok)),
            Err(cause) => cause,
        };
        let first = self.offsets.start;
        let resumed = self.scanner.skip_damage(self.damaged_until.max(cause.position), first)?;
        self.offsets.start = resumed.unwrap_or(self.offsets.end);
        let (offsets, bytes) = (first..self.offsets.start, cause.position..self.scanner.position());
        Ok(Some(Err(DamagedRange { offsets, bytes, cause, only_epoch: false, is_lost: false })))
    }
}
