//! Sends a long range of a file through a pipe. `sendfile` does the same with a pipe of 64 KiB, and
//! a larger one saves from a sixth to a half of the CPU.

use std::os::fd::{AsFd, OwnedFd};

use parking_lot::Mutex;
use rustix::net::sockopt::socket_send_buffer_size;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use zurau_storage::FileSlice;

/// The most that Linux allows by default.
const PIPE_BYTES: usize = 1 << 20;

/// Each is empty while it is unlocked, because its next range may be for another client. They are
/// few, because Linux shrinks a user's new pipes once the others add up to 64 MiB.
static PIPES: [Mutex<Option<Pipe>>; 4] = [const { Mutex::new(None) }; 4];

struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl Pipe {
    fn open() -> Option<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).ok()?;
        fcntl_setpipe_size(&writer, PIPE_BYTES).ok()?;
        Some(Self { reader, writer })
    }
}

/// Sends the bytes that a non-blocking socket takes at once, and returns their number. An error
/// only ends the attempt, because sending the rest meets it again.
pub fn send(socket: impl AsFd, slice: &FileSlice) -> usize {
    let Some(mut slot) = PIPES.iter().find_map(Mutex::try_lock) else { return 0 };
    // What the socket cannot hold would be looked up in vain.
    let Ok(room) = socket_send_buffer_size(&socket) else { return 0 };
    let Some(pipe) = slot.take().or_else(Pipe::open) else { return 0 };
    let (mut sent, flags) = (0, SpliceFlags::NONBLOCK);
    while sent < slice.len {
        let (mut position, left) = (slice.position + sent as u64, slice.len - sent);
        let wanted = left.min(room);
        let filled = splice(&*slice.file, Some(&mut position), &pipe.writer, None, wanted, flags);
        let Ok(filled @ 1..) = filled else { break };
        let flags = if filled < left { flags | SpliceFlags::MORE } else { flags };
        let taken = splice(&pipe.reader, None, &socket, None, filled, flags).unwrap_or(0);
        sent += taken;
        if taken < filled {
            return sent;
        }
    }
    *slot = Some(pipe);
    sent
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;
    use std::sync::Arc;

    use rustix::fs::{MemfdFlags, memfd_create};
    use rustix::net::sockopt::set_socket_send_buffer_size;

    use super::*;

    #[test]
    fn what_a_full_socket_did_not_take_reaches_no_other() {
        let stored: Vec<u8> = (0..1u32 << 18).flat_map(u32::to_be_bytes).collect();
        let mut file = File::from(memfd_create("segment", MemfdFlags::CLOEXEC).unwrap());
        file.write_all(&stored).unwrap();
        let file = Arc::new(file);
        let received = |position, len| {
            let (socket, mut client) = UnixStream::pair().unwrap();
            socket.set_nonblocking(true).unwrap();
            set_socket_send_buffer_size(&socket, 32 << 10).unwrap();
            let sent = send(socket, &FileSlice { file: file.clone(), position, len });
            let mut bytes = Vec::new();
            assert_eq!(client.read_to_end(&mut bytes).unwrap(), sent);
            bytes
        };

        let first = received(3, 900_000);
        assert!((1..900_000).contains(&first.len()));
        assert!(stored[3..].starts_with(&first));
        assert!(received(1001, 5000) == stored[1001..6001]);
        // The file ends before the range, as after a truncation.
        assert!(received(stored.len() as u64 - 10, 5000) == stored[stored.len() - 10..]);
    }
}
