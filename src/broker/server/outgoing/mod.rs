//! The bytes that a connection has yet to send: encoded responses, with file ranges between them.

pub mod conversion;
mod pipe;

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::BytesMut;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::SendFlags;
use rustix::net::sockopt::set_tcp_cork;
use tokio::io::{AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use zurau_storage::FileSlice;
use zurau_wire::security::{MAX_UNSENT_UNDER_TLS, Stream, socket_of};

use self::conversion::Conversion;

/// Copying a shorter range costs less than the four more system calls that it takes to send it.
const MIN_SENDFILE: usize = 24 * 1024;
/// A longer range starts through a [`pipe`].
const MAX_SENDFILE_ALONE: usize = 128 * 1024;
/// Short ranges are copied only until the buffer has this size.
const MAX_COPIED: usize = 256 * 1024;
const COPIED_PIECE: usize = 64 * 1024;
/// A larger buffer is freed once it has been sent.
const KEPT_BUFFER: usize = 16 * 1024;

/// The bytes of records that have left without passing through this process.
pub static SENT_FROM_FILES: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub struct Outgoing {
    pub buffer: BytesMut,
    /// Each range goes out after the buffer's bytes up to its position.
    files: Vec<(usize, Range)>,
    file_bytes: usize,
    /// About how large the pieces of the conversions among them are.
    piece_bytes: usize,
}

enum Range {
    Stored(FileSlice),
    /// With the size that the answer has announced for it.
    Converted(Conversion, usize),
}

impl Outgoing {
    pub fn len(&self) -> usize {
        self.buffer.len() + self.file_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The memory that is held while a slow reader is waited for.
    pub fn memory(&self, stream: &Stream) -> usize {
        let copied = match stream {
            Stream::Left(_plain) => 0,
            Stream::Right(_tls) => self.file_bytes.min(COPIED_PIECE + MAX_UNSENT_UNDER_TLS),
        };
        self.buffer.len() + self.piece_bytes + copied
    }

    /// Queues a range of a segment, which must be in the page cache.
    pub fn put_file(&mut self, slice: FileSlice) -> io::Result<()> {
        let start = self.buffer.len();
        if slice.len < MIN_SENDFILE && start < MAX_COPIED {
            self.buffer.resize(start + slice.len, 0);
            return slice.file.read_exact_at(&mut self.buffer[start..], slice.position);
        }
        self.file_bytes += slice.len;
        self.files.push((start, Range::Stored(slice)));
        Ok(())
    }

    /// Queues `size` bytes that are converted as they are sent.
    pub fn put_conversion(&mut self, conversion: Conversion, size: usize, piece_bytes: usize) {
        self.file_bytes += size;
        self.piece_bytes = self.piece_bytes.max(piece_bytes);
        self.files.push((self.buffer.len(), Range::Converted(conversion, size)));
    }

    /// Sends everything. After an error the connection must be closed.
    pub async fn flush(&mut self, stream: &mut Stream) -> io::Result<()> {
        // The end of each `sendfile` would otherwise leave in a packet of its own, and wake the reader
        // before its answer is whole. Long ranges go faster without.
        let is_corked = match self.files[..] {
            [] => false,
            _ if self.file_bytes > self.files.len() * MAX_SENDFILE_ALONE => false,
            [(position, _)] => position < self.buffer.len(),
            _ => true,
        };
        if is_corked {
            set_tcp_cork(socket_of(stream), true)?;
        }
        let mut sent = 0;
        for (position, range) in self.files.drain(..) {
            let before = &self.buffer[std::mem::replace(&mut sent, position)..position];
            match (range, &mut *stream) {
                (Range::Stored(slice), Stream::Left(socket)) => {
                    send_file(socket, before, &slice).await?;
                }
                (Range::Stored(slice), Stream::Right(tls)) => {
                    tls.write_all(before).await?;
                    copy_file(tls, &slice).await?;
                }
                (Range::Converted(conversion, size), stream) => {
                    stream.write_all(before).await?;
                    // Boxed, so that connections which never convert do not carry its state.
                    Box::pin(conversion.send(size, stream)).await?;
                }
            }
        }
        stream.write_all(&self.buffer[sent..]).await?;
        stream.flush().await?;
        if is_corked {
            set_tcp_cork(socket_of(stream), false)?;
        }
        (self.file_bytes, self.piece_bytes) = (0, 0);
        self.buffer.clear();
        if self.buffer.capacity() > KEPT_BUFFER {
            self.buffer = BytesMut::new();
        }
        Ok(())
    }
}

/// The bytes pass through in pieces, so that a slow reader holds little.
async fn copy_file(stream: &mut (impl AsyncWrite + Unpin), slice: &FileSlice) -> io::Result<()> {
    let mut buffer = vec![0; slice.len.min(COPIED_PIECE)];
    for start in (0..slice.len).step_by(COPIED_PIECE) {
        let piece = &mut buffer[..COPIED_PIECE.min(slice.len - start)];
        slice.file.read_exact_at(piece, slice.position + start as u64)?;
        stream.write_all(piece).await?;
    }
    Ok(())
}

async fn send_file(stream: &mut TcpStream, mut before: &[u8], slice: &FileSlice) -> io::Result<()> {
    while !before.is_empty() {
        let send =
            || Ok(rustix::net::send(&*stream, before, SendFlags::MORE | SendFlags::NOSIGNAL)?);
        before = &before[stream.async_io(Interest::WRITABLE, send).await?..];
    }
    let (mut position, end) = (slice.position, slice.position + slice.len as u64);
    if slice.len > MAX_SENDFILE_ALONE {
        position += pipe::send(&*stream, slice) as u64;
    }
    while position < end {
        let left = (end - position) as usize;
        let mut send = || rustix::fs::sendfile(&*stream, &*slice.file, Some(&mut position), left);
        match stream.async_io(Interest::WRITABLE, || Ok(retry_on_intr(&mut send)?)).await {
            Ok(0) => {
                return Err(io::Error::other("a segment was truncated while it was being sent"));
            }
            Ok(_) => {}
            Err(error) if lacks_sendfile(&error) => {
                return copy_file(stream, &FileSlice { position, len: left, ..slice.clone() })
                    .await;
            }
            Err(error) => return Err(error),
        }
    }
    SENT_FROM_FILES.fetch_add(slice.len as u64, Ordering::Relaxed);
    Ok(())
}

/// Some file systems and sandboxes do not offer `sendfile`, though their files can be read.
fn lacks_sendfile(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP))
}
