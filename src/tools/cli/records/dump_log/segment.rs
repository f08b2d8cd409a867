//! A `.log` file, read at any position and without trusting anything in it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use zurau_wire::record::{Batch, BatchHeader};

pub struct Segment {
    path: PathBuf,
    file: File,
    pub size: u64,
    buffer: Vec<u8>,
}

impl Segment {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let file = File::open(path).with_context(|| format!("Cannot read {}", path.display()))?;
        Ok(Self { path: path.to_owned(), size: file.metadata()?.len(), file, buffer: Vec::new() })
    }

    /// `None` if no whole batch starts there.
    pub fn header_at(&mut self, position: u64) -> anyhow::Result<Option<BatchHeader>> {
        let left = self.size.saturating_sub(position);
        let header =
            BatchHeader::parse(self.read(position, left.min(BatchHeader::SIZE as u64) as usize)?);
        Ok(header.ok().filter(|header| header.size as u64 <= left))
    }

    pub fn batch_at(&mut self, position: u64) -> anyhow::Result<Option<Batch<'_>>> {
        let Some(header) = self.header_at(position)? else { return Ok(None) };
        Ok(Batch::parse(self.read(position, header.size)?).ok())
    }

    fn read(&mut self, position: u64, size: usize) -> anyhow::Result<&[u8]> {
        self.buffer.resize(size, 0);
        let read = self.file.read_exact_at(&mut self.buffer, position);
        read.with_context(|| {
            format!("Cannot read {} at position {position}", self.path.display())
        })?;
        Ok(&self.buffer)
    }
}
