//! A client that costs almost nothing: it sends ready-made frames and checks only error codes.

use std::io::{BufRead, BufReader, IoSlice, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::{Bytes, BytesMut};
use futures_util::future::try_join_all;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use zurau::clock::now_ms;
use zurau::ids::{Address, TopicPartition};
use zurau::protocol::{self, Request, Wire};
use zurau::record::{BatchBuilder, Compression};

use crate::report::MB;

pub const VALUE_BYTES: usize = 100;
/// As many records as fit in 16 KiB.
pub const FULL_BATCH: u64 = 148;

const PRODUCE_VERSION: i16 = 8;
const FETCH_VERSION: i16 = 11;
/// Where the first partition's error code lies in an answer, not counting the topic's name.
const PRODUCE_ERROR_AT: usize = 18;
const FETCH_ERROR_AT: usize = 28;
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub enum Acks {
    Leader = 1,
    All = -1,
}

pub fn random_batch(records: u64) -> Bytes {
    let mut builder = BatchBuilder::new(Compression::None);
    let (mut value, now) = ([0; VALUE_BYTES], now_ms());
    for _ in 0..records {
        fastrand::fill(&mut value);
        builder.push(now, None, Some(&value));
    }
    builder.finish()
}

pub fn produce_request(partition: &TopicPartition, batch: Bytes, acks: Acks) -> ProduceRequest {
    let data = PartitionProduceData::default().with_index(partition.partition);
    let topic = TopicProduceData::default()
        .with_name(partition.topic.wire())
        .with_partition_data(vec![data.with_records(Some(batch))]);
    ProduceRequest::default()
        .with_acks(acks as i16)
        .with_timeout_ms(TIMEOUT.as_millis() as i32)
        .with_topic_data(vec![topic])
}

/// What one connection sends, over and over.
#[derive(Clone)]
pub struct Script {
    pub address: Address,
    pub in_flight: u64,
    frames: Vec<Bytes>,
    error_at: usize,
}

#[derive(Clone, Copy)]
pub enum Until {
    Requests(u64),
    /// This many bytes have been sent.
    Sent(u64),
    Elapsed(Duration),
}

#[derive(Default)]
pub struct Tally {
    pub requests: u64,
    pub sent: u64,
    pub received: u64,
    pub elapsed: Duration,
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

impl Script {
    pub fn produce(
        address: &Address,
        client: &str,
        partition: &TopicPartition,
        batches: impl IntoIterator<Item = Bytes>,
        acks: Acks,
    ) -> Self {
        let requests = batches.into_iter().map(|batch| produce_request(partition, batch, acks));
        Self {
            address: address.clone(),
            in_flight: 5,
            frames: requests.map(|request| frame(PRODUCE_VERSION, client, &request)).collect(),
            error_at: PRODUCE_ERROR_AT + partition.topic.len(),
        }
    }

    pub fn fetch(
        address: &Address,
        client: &str,
        partition: &TopicPartition,
        offsets: impl IntoIterator<Item = u64>,
        max_bytes: i32,
    ) -> Self {
        let requests = offsets.into_iter().map(|offset| {
            let wanted = FetchPartition::default()
                .with_partition(partition.partition)
                .with_fetch_offset(offset.cast_signed())
                .with_partition_max_bytes(max_bytes);
            let topic = FetchTopic::default().with_topic(partition.topic.wire());
            FetchRequest::default().with_topics(vec![topic.with_partitions(vec![wanted])])
        });
        Self {
            address: address.clone(),
            in_flight: 1,
            frames: requests.map(|request| frame(FETCH_VERSION, client, &request)).collect(),
            error_at: FETCH_ERROR_AT + partition.topic.len(),
        }
    }

    pub fn connect(self) -> Result<Player> {
        let stream = TcpStream::connect(self.address.to_string())?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        Ok(Player { script: self, stream: BufReader::with_capacity(256 << 10, stream) })
    }
}

fn frame<R: Request>(version: i16, client: &str, request: &R) -> Bytes {
    let mut frame = BytesMut::new();
    protocol::encode_request(&mut frame, version, 0, &protocol::text(client), request)
        .expect("the request sets only fields that its version has");
    frame.freeze()
}

/// Plays the scripts at once, each on a thread of its own, and adds up what they moved.
pub async fn play(scripts: impl IntoIterator<Item = Script>, until: Until) -> Result<Tally> {
    let players: Vec<_> = scripts.into_iter().map(Script::connect).collect::<Result<_>>()?;
    let started = Instant::now();
    let threads = players.into_iter().map(|mut player| async move {
        tokio::task::spawn_blocking(move || player.play(until)).await?
    });
    let tallies = try_join_all(threads).await?;
    Ok(Tally {
        requests: tallies.iter().map(|each| each.requests).sum(),
        sent: tallies.iter().map(|each| each.sent).sum(),
        received: tallies.iter().map(|each| each.received).sum(),
        elapsed: started.elapsed(),
    })
}

pub struct Player {
    script: Script,
    stream: BufReader<TcpStream>,
}

impl Player {
    /// Returns once every request that it sent has been answered.
    pub fn play(&mut self, until: Until) -> Result<Tally> {
        let Self { script, stream } = self;
        let (started, mut tally, mut answered) = (Instant::now(), Tally::default(), 0);
        let wants_more = |tally: &Tally| match until {
            Until::Requests(requests) => tally.requests < requests,
            Until::Sent(bytes) => tally.sent < bytes,
            Until::Elapsed(time) => started.elapsed() < time,
        };
        let mut frames = script.frames.iter().cycle();
        let mut due = Vec::new();
        loop {
            while tally.requests - answered < script.in_flight && wants_more(&tally) {
                let frame = frames.next().expect("a script has frames");
                due.push(IoSlice::new(frame));
                tally.requests += 1;
                tally.sent += frame.len() as u64;
            }
            write_all(stream.get_mut(), &mut due)?;
            due.clear();
            if answered == tally.requests {
                return Ok(Tally { elapsed: started.elapsed(), ..tally });
            }
            loop {
                tally.received += check_answer(stream, script.error_at)?;
                answered += 1;
                if stream.buffer().is_empty() {
                    break;
                }
            }
        }
    }
}

fn write_all(stream: &mut TcpStream, mut pieces: &mut [IoSlice]) -> Result<()> {
    while !pieces.is_empty() {
        let written = stream.write_vectored(pieces)?;
        IoSlice::advance_slices(&mut pieces, written);
    }
    Ok(())
}

/// Reads one answer, and returns its size. That to a throttled fetch names no partition.
fn check_answer(stream: &mut BufReader<TcpStream>, error_at: usize) -> Result<u64> {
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
