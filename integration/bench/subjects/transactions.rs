//! Transactions of ten records on one broker. Each is an AddPartitionsToTxn, a Produce and an
//! EndTxn, one after another.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use itertools::Itertools;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest, ProduceRequest,
    TransactionalId,
};
use zurau_client::admin::{Admin, IsolationLevel, OffsetSpec};
use zurau_client::cluster::{Cluster, ClusterError, CoordinatorKey};
use zurau_wire::clock::now_ms;
use zurau_wire::ids::{Address, BrokerId, Offset, ProducerEpoch, ProducerId, TopicPartition};
use zurau_wire::protocol::{ErrorCode, Request, Wire, outcome, text};
use zurau_wire::record::{BatchBuilder, Compression};

use super::exchange::{self, Floor, MAX_FRAME};
use crate::contender::Contender;
use crate::frames::{self, Acks, TIMEOUT, VALUE_BYTES};
use crate::lab::{CLIENT, Lab, eventually};
use crate::report::Samples;
use crate::trial::Trial;

const BROKER: BrokerId = BrokerId(1);
const RECORDS: i32 = 10;
const PRODUCERS: u64 = 16;
const ROUNDS: usize = 9;
const WARM_UP_SECONDS: u64 = 36;
/// What Java's producer waits after CONCURRENT_TRANSACTIONS.
const STOCK_PAUSE: Duration = Duration::from_millis(20);
/// The newest versions that Kafka 2.4.1 has.
const COORDINATOR_VERSION: i16 = 1;
const PRODUCE_VERSION: i16 = 8;
/// About the sizes of a batch in `__transaction_state`, and of a marker.
const STATE: [u8; 130] = [1; 130];
const MARKER: [u8; 78] = [1; 78];

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, "").await?;
    let mut all = Vec::new();
    for partition in lab.new_topic(PRODUCERS).await? {
        all.push(Producer::init(&lab.client(), partition).await?);
    }
    let time = trial.seconds(3) / 5;
    let both_loads = async || {
        run(&mut all[..1], lab.address(), Duration::ZERO, time)?;
        Ok(run(&mut all, lab.address(), Duration::ZERO, time)?.1)
    };
    trial.warm_until_steady(WARM_UP_SECONDS, both_loads).await?;

    for (what, count) in [("one producer", 1), ("16 producers", all.len())] {
        let [mut rates, mut costs, mut floors, mut shares] = <[Samples; 4]>::default();
        for _ in 0..ROUNDS {
            trial.pass_turn().await;
            let cpu_before = lab.cpu_seconds()?;
            let (commits, rate) = run(&mut all[..count], lab.address(), Duration::ZERO, time)?;
            until_stable(&all, lab.client()).await?;
            rates.push(rate);
            costs.push((lab.cpu_seconds()? - cpu_before) * 1e6 / commits);
            if trial.contender == Contender::Zurau {
                let floor = on_floor(all[..count].to_vec(), &lab, time)?;
                floors.push(floor);
                shares.push(100.0 * rate / floor);
            }
        }
        trial.show(what, rates, "txn/s").beats_3_9(5.0);
        trial.show("  broker CPU per transaction", costs, "µs");
        if trial.contender == Contender::Zurau {
            trial.show("  the floor", floors, "txn/s");
            trial.show("  share of the floor", shares, "%");
        }
    }

    let mut rates = Samples::default();
    for _ in 0..ROUNDS {
        trial.pass_turn().await;
        rates.push(run(&mut all[..1], lab.address(), STOCK_PAUSE, time / 2)?.1);
        until_stable(&all, lab.client()).await?;
    }
    trial.show("one producer that pauses 20 ms when refused", rates, "txn/s").beats_3_9(5.0);
    Ok(())
}

#[derive(Clone, Copy)]
enum Step {
    Add,
    Produce,
    End,
}

/// A transactional id, with a partition of its own.
#[derive(Clone)]
struct Producer {
    name: TransactionalId,
    id: ProducerId,
    epoch: ProducerEpoch,
    partition: TopicPartition,
    add: Bytes,
    end: Bytes,
    value: [u8; VALUE_BYTES],
    commits: i32,
}

impl Producer {
    async fn init(client: &Cluster, partition: TopicPartition) -> Result<Self> {
        let name = TransactionalId(text(partition.to_string()));
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(name.clone()))
            .with_transaction_timeout_ms(TIMEOUT.as_millis() as i32);
        let init = || async {
            let coordinator = client.coordinator(CoordinatorKey::Transaction(&name)).await?;
            let given = client.call(coordinator, &request).await?;
            outcome(given.error_code).map(|()| given).map_err(ClusterError::from)
        };
        let given = client.retry(init).await?;
        let topic = AddPartitionsToTxnTopic::default()
            .with_name(partition.topic.wire())
            .with_partitions(vec![partition.partition]);
        let add = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(name.clone())
            .with_v3_and_below_producer_id(given.producer_id)
            .with_v3_and_below_producer_epoch(given.producer_epoch)
            .with_v3_and_below_topics(vec![topic]);
        let end = EndTxnRequest::default()
            .with_transactional_id(name.clone())
            .with_producer_id(given.producer_id)
            .with_producer_epoch(given.producer_epoch)
            .with_committed(true);
        Ok(Self {
            id: ProducerId(given.producer_id.0),
            epoch: ProducerEpoch(given.producer_epoch),
            add: frames::frame(COORDINATOR_VERSION, CLIENT, &add),
            end: frames::frame(COORDINATOR_VERSION, CLIENT, &end),
            value: frames::random_value(),
            commits: 0,
            name,
            partition,
        })
    }

    fn request(&self, step: Step) -> Bytes {
        match step {
            Step::Add => self.add.clone(),
            Step::End => self.end.clone(),
            Step::Produce => {
                let (batch, now) = (BatchBuilder::new(Compression::None), now_ms());
                let mut batch =
                    batch.producer(self.id, self.epoch, self.commits * RECORDS).transactional();
                (0..RECORDS).for_each(|_| batch.push(now, None, Some(&self.value)));
                let request = frames::produce_request(&self.partition, batch.finish(), Acks::All)
                    .with_transactional_id(Some(self.name.clone()));
                frames::frame(PRODUCE_VERSION, CLIENT, &request)
            }
        }
    }

    /// Takes the answer to a step, and returns the next step.
    fn answered(&mut self, step: Step, answer: &[u8], pause: Duration) -> Result<Step> {
        let (error_at, next) = match step {
            Step::Add => (22 + self.partition.topic.len(), Step::Produce),
            Step::Produce => (18 + self.partition.topic.len(), Step::End),
            Step::End => (8, Step::Add),
        };
        match outcome(exchange::field(answer, error_at)?) {
            Err(ErrorCode::ConcurrentTransactions) => {
                std::thread::sleep(pause);
                return Ok(step);
            }
            result => result?,
        }
        self.commits += i32::from(matches!(step, Step::End));
        Ok(next)
    }
}

/// Lets each producer commit until the time is up. Returns the number of commits, and their rate.
fn run(
    producers: &mut [Producer],
    address: &Address,
    pause: Duration,
    time: Duration,
) -> Result<(f64, f64)> {
    let mut busy = Vec::new();
    for producer in producers {
        let socket = TcpStream::connect(address.to_string())?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        busy.push((producer, socket, Some(Step::Add)));
    }
    let (started, mut commits, mut answer) = (Instant::now(), 0.0, [0; MAX_FRAME]);
    for (producer, socket, _) in &mut busy {
        socket.write_all(&producer.add)?;
    }
    while busy.iter().any(|(.., awaited)| awaited.is_some()) {
        for (producer, socket, awaited) in &mut busy {
            let Some(step) = awaited.take() else { continue };
            let size = socket.read(&mut answer)?;
            let next = producer.answered(step, &answer[..size], pause)?;
            if let (Step::End, Step::Add) = (step, next) {
                commits += 1.0;
                if started.elapsed() >= time {
                    continue;
                }
            }
            socket.write_all(&producer.request(*awaited.insert(next)))?;
        }
    }
    Ok((commits, commits / started.elapsed().as_secs_f64()))
}

/// The rate of a server that makes a transaction's five writes, and checks nothing.
fn on_floor(mut producers: Vec<Producer>, lab: &Lab, time: Duration) -> Result<f64> {
    let file = || tempfile::tempfile_in(lab.directory());
    let files = producers.iter().map(|_| anyhow::Ok((file()?, file()?)));
    let mut files: Vec<_> = files.try_collect()?;
    let floor = Floor::start(producers.len(), move |producer, request| {
        let (states, records) = &mut files[producer];
        match exchange::field(request, 0)? {
            ProduceRequest::KEY => records.write_all(request)?,
            EndTxnRequest::KEY => {
                states.write_all(&STATE)?;
                records.write_all(&MARKER)?;
                states.write_all(&STATE)?;
            }
            _ => states.write_all(&STATE)?,
        }
        Ok(())
    })?;
    let (_, rate) = run(&mut producers, &floor.address, Duration::ZERO, time)?;
    floor.finish()?;
    Ok(rate)
}

/// Waits until a `read_committed` reader would see the records and the marker of every commit.
async fn until_stable(producers: &[Producer], client: Cluster) -> Result<()> {
    let admin = Admin::new(client);
    eventually("the last stable offsets", async || {
        let latest = producers.iter().map(|it| (it.partition.clone(), OffsetSpec::Latest));
        let committed = IsolationLevel::ReadCommitted;
        let ends =
            admin.list_offsets_at(BROKER, latest.collect(), committed, BrokerId::NONE).await?;
        Ok(producers.iter().all(|it| {
            let expected = Offset((it.commits * (RECORDS + 1)).into());
            matches!(ends.get(&it.partition), Some(Ok(Some(end))) if *end == expected)
        }))
    })
    .await
}
