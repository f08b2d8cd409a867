//! A client that costs almost nothing: it sends ready-made frames and checks only error codes.

use std::io::{self, BufRead, BufReader, ErrorKind, IoSlice, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::AddAssign;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use itertools::Itertools;
use tokio::task::spawn_blocking;
use zurau_wire::protocol;

use crate::frames::{Script, TIMEOUT};
use crate::report::MB;

/// More connections than this take turns.
const THREADS: usize = 3;
const CONNECT_AGAIN_AFTER: Duration = Duration::from_millis(10);

/// A connection stops sending at the first of these that it reaches.
#[derive(Clone, Copy)]
pub struct Until {
    requests: u64,
    sent: u64,
    elapsed: Option<Duration>,
}

impl Until {
    const NEVER: Self = Self { requests: u64::MAX, sent: u64::MAX, elapsed: None };

    pub fn requests(requests: u64) -> Self {
        Self { requests, ..Self::NEVER }
    }

    pub fn sent(bytes: u64) -> Self {
        Self { sent: bytes, ..Self::NEVER }
    }

    pub fn elapsed(time: Duration) -> Self {
        Self::NEVER.or_elapsed(time)
    }

    pub fn or_elapsed(self, time: Duration) -> Self {
        Self { elapsed: Some(time), ..self }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub requests: u64,
    pub sent: u64,
    pub received: u64,
    pub elapsed: Duration,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, more: Self) {
        self.requests += more.requests;
        self.sent += more.sent;
        self.received += more.received;
        self.elapsed += more.elapsed;
    }
}

impl Tally {
    pub fn per_second(&self, count: u64) -> f64 {
        count as f64 / self.elapsed.as_secs_f64()
    }

    pub fn sent_mb_per_second(&self) -> f64 {
        self.per_second(self.sent) / MB as f64
    }

    pub fn received_mb_per_second(&self) -> f64 {
        self.per_second(self.received) / MB as f64
    }
}

/// Plays the scripts at once, and adds up what they moved.
pub async fn play(scripts: impl IntoIterator<Item = Script>, until: Until) -> Result<Tally> {
    Players::connect(scripts)?.play(until).await
}

/// Connections that stay open from one play to the next, by the thread that serves them.
pub struct Players(Vec<Vec<Player>>);

impl Players {
    pub fn connect(scripts: impl IntoIterator<Item = Script>) -> Result<Self> {
        let players: Vec<_> = scripts.into_iter().map(Player::connect).try_collect()?;
        Ok(Self((0..THREADS).cycle().zip(players).into_group_map().into_values().collect()))
    }

    /// Each play begins with a script's first frame.
    pub async fn play(&mut self, until: Until) -> Result<Tally> {
        let started = Instant::now();
        let threads = self.0.drain(..).map(|mut team| async move {
            spawn_blocking(move || take_turns(&mut team, until).map(|()| team)).await?
        });
        self.0 = try_join_all(threads).await?;
        let mut sum = Tally { elapsed: started.elapsed(), ..Tally::default() };
        for player in self.0.iter_mut().flatten() {
            sum += std::mem::take(&mut player.tally);
        }
        Ok(sum)
    }
}

/// Returns once every request that was sent has been answered.
fn take_turns(team: &mut [Player], until: Until) -> Result<()> {
    let started = Instant::now();
    loop {
        let in_time = until.elapsed.is_none_or(|time| started.elapsed() < time);
        for player in &mut *team {
            player.receive()?;
            if in_time {
                player.send(until)?;
            }
        }
        if team.iter().all(|player| player.awaited == 0) {
            return Ok(());
        }
    }
}

trait Stream: Read + Write + Send {}
impl<S: Read + Write + Send> Stream for S {}

pub struct Player {
    script: Script,
    stream: BufReader<Box<dyn Stream>>,
    tally: Tally,
    awaited: u64,
}

impl Player {
    pub fn connect(script: Script) -> Result<Self> {
        let socket = connect(script.address.to_string().parse()?)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let stream: Box<dyn Stream> = match &script.tls {
            Some(trust) => Box::new(trust.secure(socket)?),
            None => Box::new(socket),
        };
        let stream = BufReader::with_capacity(256 << 10, stream);
        Ok(Self { script, stream, tally: Tally::default(), awaited: 0 })
    }

    /// Sends one request, and returns the time until its answer.
    pub fn ask(&mut self) -> Result<Duration> {
        let started = Instant::now();
        self.send(Until::requests(self.tally.requests + 1))?;
        self.receive()?;
        Ok(started.elapsed())
    }

    fn send(&mut self, until: Until) -> Result<()> {
        let Self { script, stream, tally, awaited } = self;
        let mut due = Vec::with_capacity(script.in_flight as usize);
        while *awaited < script.in_flight
            && tally.requests < until.requests
            && tally.sent < until.sent
        {
            let frame = &script.frames[tally.requests as usize % script.frames.len()];
            due.push(IoSlice::new(frame));
            tally.requests += 1;
            tally.sent += frame.len() as u64;
            *awaited += 1;
        }
        write_all(stream.get_mut(), &mut due)
    }

    /// Waits for one answer if any is due, and takes those that came with it.
    fn receive(&mut self) -> Result<()> {
        while self.awaited > 0 {
            self.tally.received += check_answer(&mut self.stream, self.script.error_at)?;
            self.awaited -= 1;
            if self.stream.buffer().is_empty() {
                break;
            }
        }
        Ok(())
    }
}

/// A listener whose queue is full ignores a connection, and the kernel would try again only after
/// a second. Kafka's queue holds fifty.
fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let started = Instant::now();
    loop {
        match TcpStream::connect_timeout(&address, CONNECT_AGAIN_AFTER) {
            Err(error) if error.kind() == ErrorKind::TimedOut && started.elapsed() < TIMEOUT => {}
            outcome => return outcome,
        }
    }
}

fn write_all(stream: &mut impl Write, mut pieces: &mut [IoSlice]) -> Result<()> {
    while !pieces.is_empty() {
        let written = stream.write_vectored(pieces)?;
        IoSlice::advance_slices(&mut pieces, written);
    }
    Ok(stream.flush()?)
}

/// Reads one response, and returns its size. A throttled fetch's response may have no partition.
fn check_answer(stream: &mut impl BufRead, error_at: usize) -> Result<u64> {
    let mut size = [0; 4];
    stream.read_exact(&mut size)?;
    let size = u32::from_be_bytes(size) as usize;
    let mut left = size;
    if size > error_at {
        let mut code = [0; 2];
        skip(stream, error_at)?;
        stream.read_exact(&mut code)?;
        protocol::outcome(i16::from_be_bytes(code))?;
        left -= error_at + code.len();
    }
    skip(stream, left)?;
    Ok(size as u64)
}

fn skip(stream: &mut impl BufRead, mut bytes: usize) -> Result<()> {
    while bytes > 0 {
        let available = stream.fill_buf()?.len().min(bytes);
        ensure!(available > 0, "the broker closed the connection");
        stream.consume(available);
        bytes -= available;
    }
    Ok(())
}
