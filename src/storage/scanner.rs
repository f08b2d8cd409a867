//! Walks the batches of a segment file, reading as little as the caller asks for.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use zurau_wire::ids::Offset;
use zurau_wire::record::{Batch, BatchHeader, Corrupt};

use super::error::{Damage, During, Result};
use super::segment::split_damage;

/// Reaches from one index entry to the next, at the default interval.
const LOOKUP_BYTES: usize = 8 << 10;
/// For a walk that reads every batch.
pub const BULK_BYTES: usize = 512 << 10;

pub struct Scanner {
    file: Arc<File>,
    path: PathBuf,
    /// The bytes of the batch that [`Self::next`] returned last. Empty before the first batch,
    /// after the last, and where no batch is.
    current: Range<u64>,
    end: u64,
    /// What the next batch's offsets must lie in. No checksum covers them.
    offsets: Range<Offset>,
    read_ahead: usize,
    buffer: Vec<u8>,
    buffered: Range<u64>,
}

impl Scanner {
    /// Scans a range of the segment that starts at offset `base`.
    pub fn new(file: Arc<File>, path: &Path, base: Offset, range: Range<u64>) -> Self {
        Self {
            file,
            path: path.to_owned(),
            current: range.start..range.start,
            end: range.end,
            offsets: base..base + i64::from(i32::MAX) + 1,
            read_ahead: LOOKUP_BYTES,
            buffer: Vec::new(),
            buffered: 0..0,
        }
    }

    #[must_use]
    pub fn reading_ahead(self, read_ahead: usize) -> Self {
        Self { read_ahead, ..self }
    }

    /// Takes a batch that reaches the offset `end` for damage.
    #[must_use]
    pub fn below(self, end: Offset) -> Self {
        Self { offsets: self.offsets.start..self.offsets.end.min(end), ..self }
    }

    pub fn is_last(&self) -> bool {
        self.current.end == self.end
    }

    /// Where the current batch starts; after the last one, the end.
    pub fn position(&self) -> u64 {
        self.current.start
    }

    /// Steps to the next batch and reads its header.
    pub fn next(&mut self) -> Result<Option<BatchHeader>> {
        self.current.start = self.current.end;
        let left = self.end.saturating_sub(self.position());
        if left == 0 {
            return Ok(None);
        }
        let prefix = self.fill(self.position(), left.min(BatchHeader::SIZE as u64))?;
        let header = BatchHeader::parse(&self.buffer[prefix]).map_err(|why| self.damage(why))?;
        if header.size as u64 > left {
            return Err(self.damage(Corrupt::Truncated).into());
        }
        let Range { start, end } = self.offsets;
        if header.base_offset < start || !(header.base_offset..end).contains(&header.last_offset) {
            let found = header.base_offset;
            return Err(self
                .damage(format!("a batch at offset {found} cannot follow {start}"))
                .into());
        }
        self.offsets.start = header.next_offset();
        self.current.end += header.size as u64;
        Ok(Some(header))
    }

    /// Whether the whole range is the start of one batch, whose write was cut short.
    pub fn is_unfinished_batch(&mut self) -> Result<bool> {
        let (start, left) = (self.position(), self.end - self.position());
        let prefix = self.fill(start, left.min(BatchHeader::SIZE as u64))?;
        match BatchHeader::parse(&self.buffer[prefix]) {
            Ok(header) if header.size as u64 > left => {
                let bytes = self.fill(start, left)?;
                Ok(header.is_unfinished(&self.buffer[bytes]))
            }
            parsed => Ok(matches!(parsed, Err(Corrupt::Truncated))),
        }
    }

    /// The header behind the current batch, if the bytes there look like one.
    pub fn peek(&mut self) -> Result<Option<BatchHeader>> {
        let left = self.end.saturating_sub(self.current.end);
        let prefix = self.fill(self.current.end, left.min(BatchHeader::SIZE as u64))?;
        Ok(BatchHeader::parse(&self.buffer[prefix]).ok())
    }

    /// Tries each position past `damaged` for a sound batch that starts above the offset `after`.
    /// Stops before that batch and gives its first offset, or else stops at the end.
    pub fn skip_damage(&mut self, damaged: u64, after: Offset) -> Result<Option<Offset>> {
        for position in damaged + 1..self.end {
            (self.current, self.offsets.start) = (position..position, after.next());
            let Ok(header) = split_damage(self.peek())? else { break };
            let Some(header) = header.filter(|it| self.offsets.contains(&it.base_offset)) else {
                continue;
            };
            let mut first_offset = || {
                self.next()?;
                let first = self.inspect(|batch| batch.first_offset())?;
                let overlaps = self.peek()?.is_some_and(|it| it.base_offset <= header.last_offset);
                Ok(Some(first).filter(|&first| first > after && !overlaps))
            };
            if let Ok(Some(first)) = split_damage(first_offset())? {
                self.step_back(&header);
                return Ok(Some(first));
            }
        }
        self.current = self.end..self.end;
        Ok(None)
    }

    /// Steps to the first batch that is `wanted`.
    pub fn find(
        &mut self,
        mut wanted: impl FnMut(&BatchHeader, u64) -> bool,
    ) -> Result<Option<BatchHeader>> {
        while let Some(header) = self.next()? {
            if wanted(&header, self.position()) {
                return Ok(Some(header));
            }
        }
        Ok(None)
    }

    /// Makes [`Self::next`] return the current batch once more.
    pub fn step_back(&mut self, current: &BatchHeader) {
        self.current.end = self.current.start;
        self.offsets.start = current.base_offset;
    }

    /// Reads the whole of the current batch, checks its checksum and shows it to `look`.
    pub fn inspect<T>(&mut self, look: impl FnOnce(&Batch) -> Result<T, Corrupt>) -> Result<T> {
        let bytes = self.fill(self.position(), self.current.end - self.current.start)?;
        let seen = Batch::parse(&self.buffer[bytes]).and_then(|batch| {
            batch.verify()?;
            look(&batch)
        });
        Ok(seen.map_err(|why| self.damage(why))?)
    }

    pub fn damage(&self, reason: impl ToString) -> Damage {
        Damage::at(&self.path, self.position(), reason)
    }

    /// Brings `size` bytes from `position` into the buffer, and says where they are.
    fn fill(&mut self, position: u64, size: u64) -> Result<Range<usize>> {
        if position < self.buffered.start || position + size > self.buffered.end {
            self.buffered = 0..0;
            let wanted = size.max(self.read_ahead as u64).min(self.end - position);
            self.buffer.resize(self.buffer.len().max(wanted as usize), 0);
            match self.file.read_exact_at(&mut self.buffer[..wanted as usize], position) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    return Err(self.damage("the file has become shorter").into());
                }
                read => read.during("read", &self.path)?,
            }
            self.buffered = position..position + wanted;
        }
        let start = (position - self.buffered.start) as usize;
        Ok(start..start + size as usize)
    }
}
