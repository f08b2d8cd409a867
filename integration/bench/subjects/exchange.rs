//! Small requests that are made one at a time on each connection, and a floor that answers them.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use zurau_wire::ids::Address;

use crate::usage::thread_cpu_seconds;

/// No request or answer is larger, so on the loopback each arrives in one piece.
pub const MAX_FRAME: usize = 4096;

/// It is all zeros after its size, so any error code reads as none.
const ANSWER: [u8; 64] = {
    let mut answer = [0; 64];
    answer[3] = 60;
    answer
};

/// The 16-bit field that lies `at` bytes after a frame's size.
pub fn field(frame: &[u8], at: usize) -> Result<i16> {
    let (&size, rest) = frame.split_first_chunk().context("the connection was closed")?;
    ensure!(rest.len() == u32::from_be_bytes(size) as usize, "a frame came in pieces");
    let field = rest.get(at..).and_then(<[u8]>::first_chunk).context("a frame is too short")?;
    Ok(i16::from_be_bytes(*field))
}

/// One thread that waits on `epoll`, reads a request, and writes a fixed answer.
pub struct Floor {
    pub address: Address,
    thread: JoinHandle<Result<f64>>,
}

impl Floor {
    /// `work` is given the number of the connection and the request, before the answer is sent.
    pub fn start(
        connections: usize,
        work: impl FnMut(usize, &[u8]) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        rustix::net::listen(&listener, connections as i32)?;
        let address = listener.local_addr()?.to_string().parse()?;
        let thread = thread::spawn(move || {
            let sockets = listener.incoming().take(connections).collect::<Result<Vec<_>, _>>()?;
            serve(&sockets, work)
        });
        Ok(Self { address, thread })
    }

    /// Waits until a connection is closed, and returns the CPU seconds spent on the requests.
    pub fn finish(self) -> Result<f64> {
        self.thread.join().expect("the floor does not panic")
    }
}

fn serve(sockets: &[TcpStream], mut work: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<f64> {
    let poller = epoll::create(CreateFlags::CLOEXEC)?;
    for (socket, number) in sockets.iter().zip(0..) {
        socket.set_nodelay(true)?;
        epoll::add(&poller, socket, EventData::new_u64(number), EventFlags::IN | EventFlags::ET)?;
    }
    let (mut events, mut request) = (Vec::with_capacity(sockets.len()), [0; MAX_FRAME]);
    let cpu_before = thread_cpu_seconds()?;
    loop {
        rustix::io::retry_on_intr(|| epoll::wait(&poller, spare_capacity(&mut events), None))?;
        for number in events.drain(..).map(|event| { event.data }.u64() as usize) {
            let mut socket = &sockets[number];
            match socket.read(&mut request)? {
                0 => return Ok(thread_cpu_seconds()? - cpu_before),
                size => work(number, &request[..size])?,
            }
            socket.write_all(&ANSWER)?;
        }
    }
}
