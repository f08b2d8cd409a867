//! Cuts a byte stream into size-prefixed frames, many per system call and without copying.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};

/// The size of a read buffer: a few pipelined batches, and small enough to stay in cache.
const BUFFER: usize = 256 * 1024;
/// The largest buffer kept for the next reader: one that held a default-sized fetch.
const LARGEST_SPARE: usize = 16 * BUFFER;

thread_local! {
    /// A reader with nothing to read leaves its buffer here, so idle connections hold none.
    static SPARE: Cell<BytesMut> = Cell::default();
}

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the connection was closed")]
    Closed,
    #[error("it announced a frame of {size} bytes, and the limit is {limit}")]
    Size { size: i32, limit: usize },
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct FrameReader {
    buffer: BytesMut,
    max_size: usize,
    /// The largest that the buffer's allocation is known to have been.
    allocated: usize,
}

impl FrameReader {
    pub fn new(max_size: usize) -> Self {
        Self { buffer: BytesMut::new(), max_size, allocated: 0 }
    }

    /// The next frame, without its size. It shares memory with the read buffer. Cancel-safe.
    pub async fn read(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
    ) -> Result<Bytes, FrameError> {
        loop {
            if let Some(frame) = self.buffered()? {
                return Ok(frame);
            }
            self.fill(stream).await?;
        }
    }

    /// The next frame, if all of it has been read already.
    pub fn buffered(&mut self) -> Result<Option<Bytes>, FrameError> {
        match self.next_size()? {
            Some(size) if self.buffer.len() >= 4 + size => {
                self.buffer.advance(4);
                let frame = self.buffer.split_to(size).freeze();
                if size > LARGEST_SPARE {
                    self.move_out();
                }
                Ok(Some(frame))
            }
            _ => Ok(None),
        }
    }

    pub fn set_max_size(&mut self, max_size: usize) {
        self.max_size = max_size;
    }

    /// What has arrived of the next frame, without its size, and of any that follow it.
    pub fn peek(&self) -> &[u8] {
        self.buffer.get(4..).unwrap_or_default()
    }

    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    /// How many bytes the reader may hold after the next read. The limit grows with the bytes that
    /// have arrived, not with the size that the peer has announced.
    pub fn room(&self) -> Result<usize, FrameError> {
        let (held, frame) = (self.len(), self.next_size()?.map_or(0, |size| 4 + size));
        Ok(frame.min(2 * held).max(BUFFER).max(held + 1))
    }

    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Whether [`Self::buffered`] would return a frame or an error.
    pub fn has_frame(&self) -> bool {
        self.next_size().map_or(true, |size| size.is_some_and(|size| self.buffer.len() >= 4 + size))
    }

    /// Reads from the stream once. Cancel-safe.
    pub async fn fill(&mut self, stream: &mut (impl AsyncRead + Unpin)) -> Result<(), FrameError> {
        poll_fn(|context| self.poll_fill(stream, context)).await
    }

    /// The size that the peer has announced.
    pub fn next_size(&self) -> Result<Option<usize>, FrameError> {
        let Some(&prefix) = self.buffer.first_chunk() else { return Ok(None) };
        let size = i32::from_be_bytes(prefix);
        let allowed = usize::try_from(size).ok().filter(|&size| size <= self.max_size);
        allowed.map(Some).ok_or(FrameError::Size { size, limit: self.max_size })
    }

    fn poll_fill(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
        context: &mut Context<'_>,
    ) -> Poll<Result<(), FrameError>> {
        self.make_room()?;
        let read = pin!(stream.read_buf(&mut self.buffer)).poll(context);
        let is_too_roomy = self.allocated > (16 * self.len()).max(2 * BUFFER);
        if read.is_pending() && (self.is_empty() || is_too_roomy) {
            self.move_out();
        }
        read.map(|read| if read? == 0 { Err(FrameError::Closed) } else { Ok(()) })
    }

    /// Leaves an empty buffer to the thread's next reader, while it is still in the cache.
    pub fn release_buffer(&mut self) {
        if self.is_empty() && self.allocated > 0 {
            self.move_out();
        }
    }

    /// Gives the buffer up, so that a few bytes of a stalled frame cannot pin a large one.
    fn move_out(&mut self) {
        let rest = BytesMut::from(&self.buffer[..]);
        let mut buffer = std::mem::replace(&mut self.buffer, rest);
        if std::mem::replace(&mut self.allocated, self.buffer.len()) <= LARGEST_SPARE {
            buffer.clear();
            SPARE.set(buffer);
        }
    }

    fn make_room(&mut self) -> Result<(), FrameError> {
        if self.allocated == 0 {
            self.buffer = SPARE.take();
        }
        let (held, room) = (self.len(), self.room()?);
        // Moving a short remainder to the front is cheaper than a short read.
        if held <= BUFFER / 8 || self.buffer.capacity() - held < (room - held).min(BUFFER / 4) {
            self.buffer.reserve(room - held);
        }
        self.allocated = self.allocated.max(self.buffer.capacity());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn frames_of_any_size_come_out_whole_and_in_order() {
        let sizes = [0, 1, 70_000, BUFFER - 4, 3, 5 * BUFFER, 16_384];
        let (mut client, mut server) = tokio::io::duplex(50_000);
        tokio::spawn(async move {
            for size in sizes {
                client.write_i32(size as i32).await.unwrap();
                client.write_all(&vec![size as u8; size]).await.unwrap();
            }
        });
        let mut reader = FrameReader::new(5 * BUFFER);
        for size in sizes {
            assert_eq!(reader.read(&mut server).await.unwrap(), vec![size as u8; size]);
        }
        assert!(matches!(reader.read(&mut server).await, Err(FrameError::Closed)));
    }

    #[tokio::test]
    async fn an_announced_size_alone_reserves_nothing() {
        let mut reader = FrameReader::new(100 << 20);
        let mut stalled = &(100i32 << 20).to_be_bytes()[..];
        assert!(matches!(reader.read(&mut stalled).await, Err(FrameError::Closed)));
        assert!(reader.buffer.capacity() <= 2 * BUFFER);
    }

    #[tokio::test]
    async fn a_stalled_frame_does_not_keep_the_room_of_the_one_before() {
        for size in [LARGEST_SPARE / 2, LARGEST_SPARE * 2] {
            let (mut client, mut server) = tokio::io::duplex(2 * size);
            let frame = [&(size as i32).to_be_bytes()[..], &vec![0; size]].concat();
            client.write_all(&[&frame[..], &frame[..9]].concat()).await.unwrap();
            let mut reader = FrameReader::new(size);
            assert_eq!(reader.read(&mut server).await.unwrap().len(), size);

            assert!(futures_util::FutureExt::now_or_never(reader.read(&mut server)).is_none());
            assert!(reader.len() == 9 && reader.buffer.capacity() <= 2 * BUFFER);
            client.write_all(&frame[9..]).await.unwrap();
            assert_eq!(reader.read(&mut server).await.unwrap(), frame[4..]);
        }
    }

    #[tokio::test]
    async fn a_negative_or_oversized_frame_is_refused() {
        for size in [-1i32, 101] {
            let outcome = FrameReader::new(100).read(&mut &size.to_be_bytes()[..]).await;
            assert!(matches!(outcome, Err(FrameError::Size { .. })));
        }
    }
}
