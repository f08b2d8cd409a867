//! A producer with a fixed rate and consumers that wait at the end of its partition, on a broker
//! or on the floor.

use std::fs::File;
use std::io::{BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::{Bytes, BytesMut};
use itertools::Itertools;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{FetchRequest, FetchResponse, ProduceRequest, ProduceResponse};
use zurau_wire::ids::{Address, TopicPartition};
use zurau_wire::protocol::{Wire, encode_response};
use zurau_wire::record::Compression;

use super::caller::{Caller, read_frame, waiting_fetch};
use super::pace::Pace;
use crate::frames::{self, Acks, Versions};
use crate::lab::Lab;
use crate::trial::Trial;
use crate::usage;

/// The producer's `max.in.flight.requests.per.connection`.
const IN_FLIGHT: u32 = 5;
/// The time that the consumers get to start waiting.
const HEAD_START: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Shape {
    pub consumers: usize,
    pub records_per_batch: u64,
    pub interval: Duration,
}

pub struct Tailing {
    shape: Shape,
    partition: TopicPartition,
    batch: Bytes,
    producer: Caller,
    consumers: Vec<Caller>,
    log_end_offset: u64,
}

pub struct Round {
    /// For each batch and consumer, the milliseconds from the batch's due time until its arrival.
    pub latencies: Vec<f64>,
    /// The server's.
    pub cpu_seconds: f64,
}

impl Tailing {
    /// Connects to a new topic.
    pub async fn start(lab: &mut Lab, shape: Shape) -> Result<Self> {
        let partition = lab.new_topic(1).await?.remove(0);
        let batch = frames::random_batch(shape.records_per_batch, Compression::None);
        Self::connect(lab.address(), lab.versions, shape, partition, batch)
    }

    fn connect(
        address: &Address,
        versions: Versions,
        shape: Shape,
        partition: TopicPartition,
        batch: Bytes,
    ) -> Result<Self> {
        let connect = || Caller::connect(address, versions);
        let (producer, consumers) =
            (connect()?, (0..shape.consumers).map(|_| connect()).try_collect()?);
        Ok(Self { shape, partition, batch, producer, consumers, log_end_offset: 0 })
    }

    /// Runs the load at up to five times its rate, so that Java compiles its code sooner.
    pub async fn warm_up(&mut self, trial: &Trial, most_seconds: u64) -> Result<()> {
        let round = async || {
            let started = Instant::now();
            let delivered = self.play(self.shape.interval / 5, trial.seconds(1))?.len();
            Ok(delivered as f64 / started.elapsed().as_secs_f64())
        };
        trial.warm_until_steady(most_seconds, round).await
    }

    pub async fn delete(self, lab: &Lab) -> Result<()> {
        lab.delete_topic(&self.partition.topic).await
    }

    pub fn round(&mut self, lab: &Lab, time: Duration) -> Result<Round> {
        let cpu_before = lab.cpu_seconds()?;
        let latencies = self.play(self.shape.interval, time)?;
        Ok(Round { latencies, cpu_seconds: lab.cpu_seconds()? - cpu_before })
    }

    /// The same round with a bare relay in place of the broker.
    pub fn floor_round(&self, lab: &Lab, time: Duration) -> Result<Round> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?.to_string().parse()?;
        let (partition, batch) = (self.partition.clone(), self.batch.clone());
        let mut load = Self::connect(&address, lab.versions, self.shape, partition, batch)?;
        let relay = Relay::accept(&listener, lab, &load)?;
        let relaying = thread::spawn(|| relay.run());
        let latencies = load.play(self.shape.interval, time);
        drop(load);
        let cpu_seconds = relaying.join().expect("relaying does not panic")?;
        Ok(Round { latencies: latencies?, cpu_seconds })
    }

    /// Returns once every consumer has every batch.
    fn play(&mut self, interval: Duration, time: Duration) -> Result<Vec<f64>> {
        let Self { shape, partition, batch, producer, consumers, log_end_offset } = self;
        let batches = time.div_duration_f64(interval).ceil() as u32;
        let (start, records) = (*log_end_offset, shape.records_per_batch);
        *log_end_offset += u64::from(batches) * records;
        let (end, pace) = (*log_end_offset, Pace { first: Instant::now() + HEAD_START, interval });
        let request = frames::produce_request(partition, batch.clone(), Acks::Leader);

        let mut consume = || {
            let (mut offsets, mut latencies) = (vec![start; consumers.len()], Vec::new());
            let fetch = |offset| waiting_fetch(partition, offset, 1);
            consumers.iter_mut().try_for_each(|it| it.send_fetch(&fetch(start)))?;
            while offsets.iter().any(|&offset| offset < end) {
                let behind = consumers.iter_mut().zip(&mut offsets).filter(|(_, at)| **at < end);
                for (consumer, offset) in behind {
                    let next = consumer.fetched(*offset)?;
                    ensure!(next > *offset, "a consumer waited in vain for offset {offset}");
                    let arrived = (*offset - start) / records..(next - start) / records;
                    latencies.extend(arrived.map(|nth| pace.millis_since(nth as u32)));
                    *offset = next;
                    if next < end {
                        consumer.send_fetch(&fetch(next))?;
                    }
                }
            }
            Ok(latencies)
        };
        thread::scope(|scope| {
            let consuming = scope.spawn(&mut consume);
            produce(producer, &request, pace, batches)?;
            consuming.join().expect("consuming does not panic")
        })
    }
}

/// Reads each answer as late as it may, so that it does not wake up together with the consumers.
fn produce(producer: &mut Caller, request: &ProduceRequest, pace: Pace, count: u32) -> Result<()> {
    for nth in 0..count {
        if nth >= IN_FLIGHT {
            producer.produced()?;
        }
        pace.wait_for(nth);
        producer.send_produce(request)?;
    }
    (0..count.min(IN_FLIGHT)).try_for_each(|_| producer.produced())
}

/// The floor: one thread that appends each produce to a file, and then sends every consumer a
/// ready-made answer with the next offset. It looks at no request.
struct Relay {
    producer: BufReader<TcpStream>,
    consumers: Vec<BufReader<TcpStream>>,
    file: File,
    produced: BytesMut,
    fetched: BytesMut,
    /// Where the batch starts in `fetched`.
    base_offset_at: usize,
    records_per_batch: u64,
}

impl Relay {
    fn accept(listener: &TcpListener, lab: &Lab, load: &Tailing) -> Result<Self> {
        let (topic, batch) = (load.partition.topic.wire(), &load.batch);
        let (mut produced, mut fetched) = (BytesMut::new(), BytesMut::new());
        let answer = TopicProduceResponse::default()
            .with_name(topic.clone())
            .with_partition_responses(vec![PartitionProduceResponse::default()]);
        let answer = ProduceResponse::default().with_responses(vec![answer]);
        encode_response::<ProduceRequest>(&mut produced, lab.versions.produce, 0, &answer)?;
        let answer = FetchableTopicResponse::default()
            .with_topic(topic)
            .with_partitions(vec![PartitionData::default().with_records(Some(batch.clone()))]);
        let answer = FetchResponse::default().with_responses(vec![answer]);
        encode_response::<FetchRequest>(&mut fetched, lab.versions.fetch, 0, &answer)?;
        let base_offset_at = fetched.windows(batch.len()).position(|it| it == batch);

        let accept = || {
            let (socket, _) = listener.accept()?;
            socket.set_nodelay(true).map(|()| BufReader::with_capacity(64 << 10, socket))
        };
        Ok(Self {
            producer: accept()?,
            consumers: load.consumers.iter().map(|_| accept()).try_collect()?,
            file: tempfile::tempfile_in(lab.directory())?,
            produced,
            base_offset_at: base_offset_at.context("the answer lacks its batch")?,
            fetched,
            records_per_batch: load.shape.records_per_batch,
        })
    }

    /// Returns the CPU that it took, once the load has closed its connections.
    fn run(mut self) -> Result<f64> {
        let (mut frame, mut offset) = (Vec::new(), 0u64);
        loop {
            for consumer in &mut self.consumers {
                read_frame(consumer, &mut frame)?;
            }
            if !read_frame(&mut self.producer, &mut frame)? {
                return usage::thread_cpu_seconds();
            }
            self.file.write_all(&frame)?;
            self.fetched[self.base_offset_at..][..8].copy_from_slice(&offset.to_be_bytes());
            for consumer in &mut self.consumers {
                consumer.get_mut().write_all(&self.fetched)?;
            }
            self.producer.get_mut().write_all(&self.produced)?;
            offset += self.records_per_batch;
        }
    }
}
