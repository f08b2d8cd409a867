//! Converts stored batches for a fetcher of an old format, one piece at a time as they are sent.
//!
//! An answer states its size before its records, and the converted size is unknown until all are
//! converted. So, as in Kafka, the size is fixed beforehand. Messages that do not fit are cut off,
//! and a gap is filled with the start of a message. Every client drops a partial message at the
//! end of a partition's records, and fetches again from there.

use std::io;
use std::os::unix::fs::FileExt;

use bytes::BufMut;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::spawn_blocking;
use zurau_storage::FileSlice;
use zurau_storage::resources::threads;
use zurau_wire::ids::Offset;
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::{BatchHeader, Batches, CannotConvert, Magic};

/// How much is converted at a time. A compressed batch, or one record, is never split.
pub const PIECE: usize = 128 << 10;

/// The batches that are still to be converted.
#[derive(Clone)]
pub struct Conversion {
    rest: FileSlice,
    magic: Magic,
    /// Earlier records are not wanted, or have been converted.
    pub from: Offset,
}

impl Conversion {
    pub fn new(slice: FileSlice, magic: Magic, from: Offset) -> Self {
        Self { rest: slice, magic, from }
    }

    pub fn stored_bytes(&self) -> usize {
        self.rest.len
    }

    /// Converts until there are `enough` bytes, or stops inside a plain batch that has yielded
    /// `most`. The result is empty only if no record is left. A batch that cannot be converted is
    /// an error only when nothing precedes it, so the consumer gets all it can read. Blocks.
    pub fn next_piece(&mut self, enough: usize, most: usize) -> Result<Vec<u8>, ErrorCode> {
        let mut piece = Vec::new();
        while piece.is_empty() && self.rest.len > 0 {
            let stored = self.read().map_err(|_| ErrorCode::KafkaStorageError)?;
            let mut batches = Batches::new(&stored).peekable();
            batches.peek().ok_or(ErrorCode::CorruptMessage)?;
            for batch in batches {
                let converted = (batch.map_err(CannotConvert::from))
                    .and_then(|it| Ok((it, it.down_convert(self.magic, self.from, most)?)));
                let (batch, (messages, stopped_at)) = match converted {
                    Ok(converted) => converted,
                    Err(error) if piece.is_empty() => return Err(error.code()),
                    Err(_) => return Ok(piece),
                };
                piece.extend(messages);
                self.from = stopped_at.unwrap_or(batch.next_offset());
                if stopped_at.is_none() {
                    self.rest.position += batch.size as u64;
                    self.rest.len -= batch.size;
                }
                if stopped_at.is_some() || piece.len() >= enough {
                    return Ok(piece);
                }
            }
        }
        Ok(piece)
    }

    /// Reads a piece's worth of stored bytes, or the next batch if that is larger.
    fn read(&self) -> io::Result<Vec<u8>> {
        let FileSlice { file, position, len } = &self.rest;
        let mut stored = vec![0; PIECE.min(*len)];
        file.read_exact_at(&mut stored, *position)?;
        let (read, first) = (stored.len(), BatchHeader::parse(&stored).map_or(0, |it| it.size));
        stored.resize(first.clamp(read, *len), 0);
        file.read_exact_at(&mut stored[read..], position + read as u64)?;
        Ok(stored)
    }

    /// Writes exactly `size` bytes.
    pub(super) async fn send(
        mut self,
        size: usize,
        stream: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let mut left = size;
        while left > 0 && self.rest.len > 0 {
            let piece;
            (piece, self) = on_pool(move || (self.next_piece(PIECE, PIECE), self)).await?;
            // The next fetch starts at the batch that failed, and is told of the error.
            let Ok(piece) = piece else { break };
            let fitting = &piece[..piece.len().min(left)];
            stream.write_all(fitting).await?;
            left -= fitting.len();
        }
        fill(left, stream).await
    }
}

/// Runs a conversion on one of the few threads that are allowed for them.
pub async fn on_pool<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let _permit = threads::CONVERSIONS.acquire().await;
    Ok(spawn_blocking(work).await?)
}

/// Writes the first `size` bytes of a message that is longer than that.
async fn fill(size: usize, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    let mut start = Vec::new();
    start.put_i64(Offset::NONE.0);
    start.put_i32((size + 1).max(BatchHeader::SIZE) as i32);
    let mut message = AsyncReadExt::chain(&start[..], tokio::io::repeat(0)).take(size as u64);
    tokio::io::copy(&mut message, stream).await.map(drop)
}
