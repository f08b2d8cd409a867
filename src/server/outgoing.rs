//! The bytes that a connection has yet to send: encoded responses, with file ranges between them.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::BytesMut;
use rustix::io::retry_on_intr;
use rustix::net::SendFlags;
use tokio::io::{AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::TcpStream;

use crate::log::FileSlice;
use crate::security::Stream;

/// Copying a shorter range costs less than a system call and a packet of its own.
const LEAST_SENDFILE: usize = 8 * 1024;
/// Short ranges are copied only until the buffer has this size.
const MOST_COPIED: usize = 256 * 1024;
const TLS_PIECE: usize = 64 * 1024;
/// A larger buffer is freed once it has been sent.
const KEPT_BUFFER: usize = 16 * 1024;

/// The bytes of records that have left by `sendfile`, without passing through this process.
pub static SENT_FROM_FILES: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub struct Outgoing {
    pub buffer: BytesMut,
    /// Each range goes out after the buffer's bytes up to its position.
    files: Vec<(usize, FileSlice)>,
    file_bytes: usize,
}

impl Outgoing {
    pub fn len(&self) -> usize {
        self.buffer.len() + self.file_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Queues a range of a segment, which must be in the page cache.
    pub fn put_file(&mut self, slice: FileSlice) -> io::Result<()> {
        let start = self.buffer.len();
        if slice.len < LEAST_SENDFILE && start < MOST_COPIED {
            self.buffer.resize(start + slice.len, 0);
            return slice.file.read_exact_at(&mut self.buffer[start..], slice.position);
        }
        self.file_bytes += slice.len;
        self.files.push((start, slice));
        Ok(())
    }

    /// Sends everything. After an error the connection must be closed.
    pub async fn flush(&mut self, stream: &mut Stream) -> io::Result<()> {
        let mut sent = 0;
        for (position, slice) in self.files.drain(..) {
            let before = &self.buffer[std::mem::replace(&mut sent, position)..position];
            match stream {
                Stream::Left(socket) => send_file(socket, before, &slice).await?,
                Stream::Right(tls) => copy_file(tls, before, &slice).await?,
            }
        }
        stream.write_all(&self.buffer[sent..]).await?;
        stream.flush().await?;
        self.file_bytes = 0;
        self.buffer.clear();
        if self.buffer.capacity() > KEPT_BUFFER {
            self.buffer = BytesMut::new();
        }
        Ok(())
    }
}

/// TLS has to see the bytes. They pass through in pieces, so that a slow reader holds little.
async fn copy_file(
    tls: &mut (impl AsyncWrite + Unpin),
    before: &[u8],
    slice: &FileSlice,
) -> io::Result<()> {
    tls.write_all(before).await?;
    let mut buffer = vec![0; slice.len.min(TLS_PIECE)];
    for start in (0..slice.len).step_by(TLS_PIECE) {
        let piece = &mut buffer[..TLS_PIECE.min(slice.len - start)];
        slice.file.read_exact_at(piece, slice.position + start as u64)?;
        tls.write_all(piece).await?;
    }
    Ok(())
}

async fn send_file(stream: &TcpStream, mut before: &[u8], slice: &FileSlice) -> io::Result<()> {
    while !before.is_empty() {
        let send = || Ok(rustix::net::send(stream, before, SendFlags::MORE | SendFlags::NOSIGNAL)?);
        before = &before[stream.async_io(Interest::WRITABLE, send).await?..];
    }
    let (mut position, end) = (slice.position, slice.position + slice.len as u64);
    while position < end {
        let left = (end - position) as usize;
        let mut send = || rustix::fs::sendfile(stream, &*slice.file, Some(&mut position), left);
        if stream.async_io(Interest::WRITABLE, || Ok(retry_on_intr(&mut send)?)).await? == 0 {
            return Err(io::Error::other("a segment was truncated while it was being sent"));
        }
    }
    SENT_FROM_FILES.fetch_add(slice.len as u64, Ordering::Relaxed);
    Ok(())
}
