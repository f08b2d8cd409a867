//! The floor, a baseline for the broker: a server that does only a load's unavoidable work. It
//! parses nothing, checks nothing and keeps no index.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Buf;
use itertools::Itertools;
use openssl::ssl::{SslAcceptor, SslStream};
use rustix::buffer::spare_capacity;
use rustix::event::epoll;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::net::SendFlags;
use zurau_wire::record::Compression;

use crate::frames::Script;
use crate::lab::CONNECTIONS;
use crate::{tls, usage};

const READ_BYTES: usize = 256 << 10;
const RESERVED_BYTES: u64 = 4 << 20;
const BATCH_HEADER_BYTES: usize = 61;
/// About the size of a response without records. All but its size is zeros, so any error code
/// reads as none.
const ANSWER_BYTES: usize = 64;

/// Its threads end when the client disconnects.
#[derive(Default)]
pub struct Floor {
    /// The scripts that it was made for, addressed to it.
    pub scripts: Vec<Script>,
    threads: Vec<JoinHandle<Result<f64>>>,
}

impl Floor {
    /// Copies each request to a file, decompresses its batch, and answers once all replicas have
    /// it. A few connections get a thread each; many share a thread per core.
    pub fn appending(
        scripts: &[Script],
        (batch, compression): (&[u8], Compression),
        replicas: usize,
        directory: &Path,
    ) -> Result<Self> {
        let (mut floor, frame) = (Self::default(), &scripts[0].frames[0]);
        let start = frame.windows(batch.len()).position(|it| it == batch).context("no batch")?;
        let records = start + BATCH_HEADER_BYTES..start + batch.len();
        let tls = scripts[0].tls.as_ref().map(|_| tls::acceptor(directory)).transpose()?;
        let is_few = scripts.len() <= CONNECTIONS as usize;
        let threads = if is_few { scripts.len() } else { thread::available_parallelism()?.get() };
        for share in scripts.chunks(scripts.len().div_ceil(threads)) {
            let logs = || Logs::new(share[0].frames.len(), frame.len(), directory);
            let mut followers = Vec::new();
            for _ in 1..replicas {
                let mut logs = logs()?;
                let address = floor.listen(1, frame.len(), None, move |frames, leader| {
                    logs.append(frames, &mut [])?;
                    leader.answer(frames.len() / logs.frame_bytes)
                })?;
                followers.push(without_delay(TcpStream::connect(address)?)?);
            }
            let (mut logs, mut decoder) = (logs()?, Decoder::new(compression, records.clone())?);
            let work = move |frames: &[u8], client: &mut Socket| {
                frames.chunks(logs.frame_bytes).try_for_each(|frame| decoder.decompress(frame))?;
                logs.append(frames, &mut followers)?;
                client.answer(frames.len() / logs.frame_bytes)
            };
            let address = floor.listen(share.len(), frame.len(), tls.clone(), work)?;
            floor.redirect(share, address)?;
        }
        Ok(floor)
    }

    /// Answers each request with the next `bytes` of its script's file, by `sendfile`.
    pub fn sending(scripts: &[Script], files: &[PathBuf], bytes: usize) -> Result<Self> {
        let mut floor = Self::default();
        for (script, path) in scripts.iter().zip(files) {
            let (file, head) = (File::open(path)?, answer_before(bytes));
            let mut starts = (0..file.metadata()?.len() - bytes as u64).step_by(bytes).cycle();
            let address = floor.listen(1, script.frames[0].len(), None, move |_, client| {
                rustix::net::send(client.tcp(), &head, SendFlags::MORE)?;
                send_file(client.tcp(), &file, starts.next().context("too little to send")?, bytes)
            })?;
            floor.redirect(std::slice::from_ref(script), address)?;
        }
        Ok(floor)
    }

    /// Waits for the client to disconnect, and returns all the CPU time used, in seconds.
    pub fn finish(self) -> Result<f64> {
        self.threads.into_iter().map(|it| it.join().expect("the floor does not panic")).sum()
    }

    fn redirect(&mut self, scripts: &[Script], to: SocketAddr) -> Result<()> {
        for script in scripts {
            self.scripts.push(Script { address: to.to_string().parse()?, ..script.clone() });
        }
        Ok(())
    }

    /// Starts a thread that gives `work` the whole frames of each read. All have the same size.
    fn listen(
        &mut self,
        connections: usize,
        frame_bytes: usize,
        tls: Option<SslAcceptor>,
        mut work: impl FnMut(&[u8], &mut Socket) -> Result<()> + Send + 'static,
    ) -> Result<SocketAddr> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?;
        self.threads.push(thread::spawn(move || {
            let accept = |_| Socket::accept(&listener, tls.as_ref());
            let mut sockets: Vec<_> = (0..connections).map(accept).try_collect()?;
            let mut buffer = vec![0; READ_BYTES + frame_bytes];
            while_open(&mut sockets, |socket| match socket.receive(&mut buffer, frame_bytes) {
                Ok([]) | Err(_) => Ok(false),
                Ok(frames) => work(frames, socket).map(|()| true),
            })?;
            usage::thread_cpu_seconds()
        }));
        Ok(address)
    }
}

/// Calls `serve` for each socket that has something to read, until it returns false.
fn while_open(
    sockets: &mut [Socket],
    mut serve: impl FnMut(&mut Socket) -> Result<bool>,
) -> Result<()> {
    if let [only] = sockets {
        while serve(only)? {}
        return Ok(());
    }
    let poll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    for (nth, socket) in (0..).zip(&*sockets) {
        epoll::add(&poll, socket.tcp(), epoll::EventData::new_u64(nth), epoll::EventFlags::IN)?;
    }
    let mut ready = Vec::with_capacity(sockets.len());
    loop {
        rustix::io::retry_on_intr(|| epoll::wait(&poll, spare_capacity(&mut ready), None))?;
        for epoll::Event { data, .. } in ready.drain(..) {
            if !serve(&mut sockets[data.u64() as usize])? {
                return Ok(());
            }
        }
    }
}

/// A file for each partition that a script writes to in turn.
struct Logs {
    files: Vec<File>,
    frame_bytes: usize,
    appended: usize,
}

impl Logs {
    fn new(partitions: usize, frame_bytes: usize, directory: &Path) -> Result<Self> {
        let files = (0..partitions).map(|_| tempfile::tempfile_in(directory)).try_collect()?;
        Ok(Self { files, frame_bytes, appended: 0 })
    }

    /// Returns once the followers have appended the frames too.
    fn append(&mut self, frames: &[u8], followers: &mut [TcpStream]) -> Result<()> {
        let at_once = if self.files.len() == 1 { frames.len() } else { self.frame_bytes };
        for piece in frames.chunks(at_once) {
            let earlier = self.appended / self.frame_bytes;
            let mut file = &self.files[earlier % self.files.len()];
            let start = (earlier / self.files.len() * self.frame_bytes) as u64;
            let end = start + piece.len() as u64;
            // A write into reserved blocks is cheaper, and the broker makes use of that too.
            if start / RESERVED_BYTES < end / RESERVED_BYTES {
                _ = fallocate(file, FallocateFlags::KEEP_SIZE, end, RESERVED_BYTES);
            }
            file.write_all(piece)?;
            followers.iter().try_for_each(|to| send_file(to, file, start, piece.len()))?;
            self.appended += piece.len();
        }
        for follower in followers {
            follower.read_exact(&mut vec![0; frames.len() / self.frame_bytes * ANSWER_BYTES])?;
        }
        Ok(())
    }
}

/// Keeps its context and its buffer from batch to batch.
struct Decoder {
    compression: Compression,
    /// Where they lie in a frame.
    records: Range<usize>,
    zstd: zstd::bulk::Decompressor<'static>,
    plain: Vec<u8>,
}

impl Decoder {
    fn new(compression: Compression, records: Range<usize>) -> Result<Self> {
        let zstd = zstd::bulk::Decompressor::new()?;
        Ok(Self { compression, records, zstd, plain: vec![0; READ_BYTES] })
    }

    fn decompress(&mut self, frame: &[u8]) -> Result<()> {
        const LZ4_HEADER_BYTES: usize = 7;
        let records = &frame[self.records.clone()];
        match self.compression {
            Compression::None => {}
            Compression::Lz4 => {
                let mut block = &records[LZ4_HEADER_BYTES..];
                // The size's sign bit marks a block that is not compressed.
                if let Ok(size) = usize::try_from(block.get_i32_le()) {
                    lz4_flex::block::decompress_into(&block[..size], &mut self.plain)?;
                }
            }
            Compression::Zstd => {
                _ = self.zstd.decompress_to_buffer(records, &mut self.plain[..])?
            }
            other => bail!("the floor cannot read {other:?}"),
        }
        Ok(())
    }
}

enum Socket {
    Plain(TcpStream),
    Tls(SslStream<ReadAhead>),
}

impl Socket {
    fn accept(listener: &TcpListener, tls: Option<&SslAcceptor>) -> Result<Self> {
        let socket = without_delay(listener.accept()?.0)?;
        let Some(tls) = tls else { return Ok(Self::Plain(socket)) };
        let stream = tls.accept(ReadAhead(BufReader::with_capacity(READ_BYTES, socket)));
        stream.map(Self::Tls).map_err(|_| anyhow!("the floor's TLS handshake failed"))
    }

    fn tcp(&self) -> &TcpStream {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(stream) => stream.get_ref().0.get_ref(),
        }
    }

    /// What has arrived, and the rest of its last frame, which the client is sending already.
    fn receive<'a>(&mut self, buffer: &'a mut [u8], frame_bytes: usize) -> io::Result<&'a [u8]> {
        let (stream, held): (&mut dyn Read, _) = match self {
            Self::Plain(socket) => {
                let held = socket.read(&mut buffer[..READ_BYTES])?;
                (socket, held)
            }
            Self::Tls(stream) => {
                let mut held = stream.read(&mut buffer[..READ_BYTES])?;
                while (1..READ_BYTES).contains(&held) && !stream.get_ref().0.buffer().is_empty() {
                    held += stream.read(&mut buffer[held..READ_BYTES])?;
                }
                (stream, held)
            }
        };
        let whole = held.next_multiple_of(frame_bytes);
        stream.read_exact(&mut buffer[held..whole])?;
        Ok(&buffer[..whole])
    }

    fn answer(&mut self, requests: usize) -> Result<()> {
        let answers = answer_before(0).repeat(requests);
        match self {
            Self::Plain(socket) => Ok(socket.write_all(&answers)?),
            Self::Tls(stream) => Ok(stream.write_all(&answers)?),
        }
    }
}

/// Lets one system call bring several TLS records, and tells whether any is left.
struct ReadAhead(BufReader<TcpStream>);

impl Read for ReadAhead {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for ReadAhead {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn answer_before(record_bytes: usize) -> [u8; ANSWER_BYTES] {
    let mut answer = [0; ANSWER_BYTES];
    answer[..4].copy_from_slice(&((ANSWER_BYTES - 4 + record_bytes) as u32).to_be_bytes());
    answer
}

fn without_delay(socket: TcpStream) -> io::Result<TcpStream> {
    socket.set_nodelay(true).map(|()| socket)
}

fn send_file(to: &TcpStream, file: &File, mut position: u64, bytes: usize) -> Result<()> {
    let end = position + bytes as u64;
    while let left @ 1.. = (end - position) as usize {
        ensure!(rustix::fs::sendfile(to, file, Some(&mut position), left)? > 0, "the file ended");
    }
    Ok(())
}
