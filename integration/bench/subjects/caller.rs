//! A blocking connection, for requests that depend on the answers before them.

use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use zurau_wire::ids::{Address, TopicPartition};
use zurau_wire::protocol::{self, Request, Wire};
use zurau_wire::record::Batches;

use crate::frames::{self, TIMEOUT, Versions};
use crate::lab::CLIENT;

pub struct Caller {
    socket: BufReader<TcpStream>,
    versions: Versions,
}

impl Caller {
    pub fn connect(address: &Address, versions: Versions) -> Result<Self> {
        let socket = TcpStream::connect(address.to_string())?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self { socket: BufReader::with_capacity(64 << 10, socket), versions })
    }

    pub fn send_produce(&mut self, request: &ProduceRequest) -> Result<()> {
        self.send(self.versions.produce, request)
    }

    pub fn send_fetch(&mut self, request: &FetchRequest) -> Result<()> {
        self.send(self.versions.fetch, request)
    }

    /// Waits for the answer to a produce of one partition, and fails if that is an error.
    pub fn produced(&mut self) -> Result<()> {
        let response = self.receive::<ProduceRequest>(self.versions.produce)?;
        let partition = response.responses.first().and_then(|it| it.partition_responses.first());
        Ok(protocol::outcome(partition.context("the answer is empty")?.error_code)?)
    }

    /// Waits for the answer to a fetch of one partition, and returns the offset after its last
    /// batch. Fails unless its batches start at `from` and leave no gap.
    pub fn fetched(&mut self, from: u64) -> Result<u64> {
        let response = self.receive::<FetchRequest>(self.versions.fetch)?;
        let partition = response.responses.first().and_then(|it| it.partitions.first());
        let partition = partition.context("the answer is empty")?;
        protocol::outcome(partition.error_code)?;
        let mut batches = Batches::new(partition.records.as_deref().unwrap_or_default());
        batches.try_fold(from, |next, batch| {
            let batch = batch?;
            let base = batch.base_offset.0.cast_unsigned();
            ensure!(base == next, "a consumer got offset {base} instead of {next}");
            Ok(batch.next_offset().0.cast_unsigned())
        })
    }

    fn send<R: Request>(&mut self, version: i16, request: &R) -> Result<()> {
        Ok(self.socket.get_mut().write_all(&frames::frame(version, CLIENT, request))?)
    }

    fn receive<R: Request>(&mut self, version: i16) -> Result<R::Response> {
        let mut frame = Vec::new();
        ensure!(read_frame(&mut self.socket, &mut frame)?, "the broker closed the connection");
        protocol::decode_response::<R>(Bytes::from(frame), version, 0)
    }
}

/// Replaces `frame` with the next one, without its size. Returns false at the end of the stream.
pub fn read_frame(stream: &mut impl Read, frame: &mut Vec<u8>) -> io::Result<bool> {
    let mut size = [0; 4];
    match stream.read_exact(&mut size) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(false),
        read => read?,
    }
    frame.resize(u32::from_be_bytes(size) as usize, 0);
    stream.read_exact(frame).map(|()| true)
}

/// A fetch that waits for `min_bytes`, and has room for a megabyte more.
pub fn waiting_fetch(partition: &TopicPartition, offset: u64, min_bytes: i32) -> FetchRequest {
    let wanted = FetchPartition::default()
        .with_partition(partition.partition)
        .with_fetch_offset(offset.cast_signed())
        .with_partition_max_bytes(min_bytes + (1 << 20));
    let topic = FetchTopic::default().with_topic(partition.topic.wire());
    FetchRequest::default()
        .with_min_bytes(min_bytes)
        .with_max_wait_ms((TIMEOUT / 2).as_millis() as i32)
        .with_topics(vec![topic.with_partitions(vec![wanted])])
}
