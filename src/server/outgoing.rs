//! The bytes that a connection has yet to send: encoded responses, with file ranges between them.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::BytesMut;
use rustix::net::SendFlags;
use tokio::io::Interest;
use tokio::net::TcpStream;

use crate::log::FileSlice;

/// Copying a shorter range costs less than a system call and a packet of its own.
const LEAST_SENDFILE: usize = 8 * 1024;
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
        if slice.len < LEAST_SENDFILE {
            self.buffer.resize(start + slice.len, 0);
            return slice.file.read_exact_at(&mut self.buffer[start..], slice.position);
        }
        self.file_bytes += slice.len;
        self.files.push((start, slice));
        Ok(())
    }

    /// Sends everything. After an error the connection must be closed.
    pub async fn flush(&mut self, stream: &TcpStream) -> io::Result<()> {
        let mut sent = 0;
        for (position, slice) in self.files.drain(..) {
            send(stream, &self.buffer[sent..position], SendFlags::MORE).await?;
            send_file(stream, &slice).await?;
            sent = position;
        }
        send(stream, &self.buffer[sent..], SendFlags::empty()).await?;
        self.file_bytes = 0;
        self.buffer.clear();
        if self.buffer.capacity() > KEPT_BUFFER {
            self.buffer = BytesMut::new();
        }
        Ok(())
    }
}

async fn send(stream: &TcpStream, mut bytes: &[u8], flags: SendFlags) -> io::Result<()> {
    while !bytes.is_empty() {
        let send = || Ok(rustix::net::send(stream, bytes, flags | SendFlags::NOSIGNAL)?);
        bytes = &bytes[stream.async_io(Interest::WRITABLE, send).await?..];
    }
    Ok(())
}

async fn send_file(stream: &TcpStream, slice: &FileSlice) -> io::Result<()> {
    let (mut position, end) = (slice.position, slice.position + slice.len as u64);
    while position < end {
        let left = (end - position) as usize;
        let send = || Ok(rustix::fs::sendfile(stream, &*slice.file, Some(&mut position), left)?);
        if stream.async_io(Interest::WRITABLE, send).await? == 0 {
            return Err(io::Error::other("a segment was truncated while it was being sent"));
        }
    }
    SENT_FROM_FILES.fetch_add(slice.len as u64, Ordering::Relaxed);
    Ok(())
}
