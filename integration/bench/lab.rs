//! A cluster to measure, in a directory that is removed with it.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use tempfile::TempDir;
use zurau_client::admin::{Admin, IsolationLevel, Layout, OffsetSpec};
use zurau_client::cluster::Cluster;
use zurau_client::{Connection, ConnectionOptions};
use zurau_tools::demo::{Child, LocalBroker, LocalCluster, Plan};
use zurau_wire::ids::{Address, BrokerId, TopicName, TopicPartition};
use zurau_wire::record::Compression;

use crate::contender::{Contender, built};
use crate::frames::{self, Acks, FULL_BATCH, Script, Versions};
use crate::replay::{self, Tally, Until};
use crate::report::MB;
use crate::{serving, usage};

/// The usual load has this many connections, each with a partition of its own.
pub const CONNECTIONS: u64 = 3;
pub const CLIENT: &str = "bench";

pub const WAIT_LIMIT: Duration = Duration::from_secs(120);
/// What differs from Kafka's defaults in every subject.
const SETTINGS: &str = "\
    socket.send.buffer.bytes=-1\n\
    socket.receive.buffer.bytes=-1\n\
    replica.socket.receive.buffer.bytes=-1\n\
    log.segment.delete.delay.ms=200\n";
/// For subjects that wait for a killed broker's session to end.
pub const SHORT_SESSION: &str = "zookeeper.session.timeout.ms=2000\n";

pub struct Lab {
    pub cluster: LocalCluster,
    pub versions: Versions,
    directory: TempDir,
    topics_made: u32,
}

impl Lab {
    pub async fn start(contender: Contender, brokers: u16, settings: &str) -> Result<Self> {
        Self::start_with(contender, brokers, settings, |_| Ok(())).await
    }

    pub async fn start_with(
        contender: Contender,
        brokers: u16,
        settings: &str,
        change: impl FnOnce(&mut Plan) -> Result<()>,
    ) -> Result<Self> {
        let directory = TempDir::with_prefix_in("bench-", built()?)?;
        let mut plan = Plan {
            program: contender.program(directory.path())?,
            brokers,
            relays: false,
            settings: format!("{SETTINGS}{settings}"),
            ..Plan::new(directory.path().to_owned())?
        };
        change(&mut plan)?;
        let cluster = LocalCluster::start(&plan).await?;
        let options = ConnectionOptions::new(CLIENT, WAIT_LIMIT);
        let first = Connection::open(cluster.brokers[0].address(), &options).await?;
        Ok(Self { cluster, versions: Versions::of(&first), directory, topics_made: 0 })
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// The first broker's.
    pub fn address(&self) -> &Address {
        self.cluster.brokers[0].address()
    }

    /// The first broker's.
    pub fn process(&mut self) -> &mut Child {
        &mut self.cluster.brokers[0].process
    }

    /// The first broker's.
    pub fn pid(&self) -> Result<u32> {
        self.cluster.brokers[0].process.pid().context("the broker is not running")
    }

    pub fn broker(&mut self, id: BrokerId) -> Result<&mut LocalBroker> {
        let broker = self.cluster.brokers.iter_mut().find(|broker| broker.id == id);
        broker.with_context(|| format!("broker {id} is not one of ours"))
    }

    /// Of all brokers together.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let pids = self.cluster.brokers.iter().filter_map(|broker| broker.process.pid());
        pids.map(usage::cpu_seconds).sum()
    }

    pub fn client(&self) -> Cluster {
        Cluster::new(self.cluster.bootstrap(), ConnectionOptions::new(CLIENT, WAIT_LIMIT))
    }

    /// Runs `zurau` with arguments that hold no spaces.
    pub fn tool(&self, arguments: &str) -> Result<()> {
        run(Command::new(built()?.join("zurau")).args(arguments.split_whitespace())).map(drop)
    }

    /// A topic with a replica on every broker. Partition 0 is led by broker 1, and so on.
    pub async fn new_topic(&mut self, partitions: u64) -> Result<Vec<TopicPartition>> {
        let partitions = self.create_topic(partitions).await?;
        serving::until_led(self.client(), &partitions).await?;
        // A Kafka that leads a partition refuses writes until its metadata lists it too.
        for address in self.cluster.bootstrap() {
            let alone = Cluster::new(vec![address], ConnectionOptions::new(CLIENT, WAIT_LIMIT));
            serving::until_in_sync(alone, &partitions).await?;
        }
        Ok(partitions)
    }

    /// As [`Self::new_topic`], but the partitions may not be served yet.
    pub async fn create_topic(&mut self, partitions: u64) -> Result<Vec<TopicPartition>> {
        self.topics_made += 1;
        let topic = TopicName::new(&format!("topic-{}", self.topics_made))?;
        let ids = self.cluster.brokers.iter().map(|broker| broker.id).collect_vec();
        let rotated = |by| ids.iter().copied().cycle().skip(by).take(ids.len()).collect();
        let layout = Layout::Assigned((0..partitions as usize).map(rotated).collect());
        Admin::new(self.client()).create_topic(&topic, &layout, &Default::default()).await?;
        Ok((0..partitions as i32).map(|index| topic.partition(index)).collect())
    }

    /// Returns once the topic's files are gone, and so its pages are free.
    pub async fn delete_topic(&self, topic: &TopicName) -> Result<()> {
        Admin::new(self.client()).delete_topics(std::slice::from_ref(topic)).await?;
        let prefix = format!("{topic}-");
        for broker in &self.cluster.brokers {
            eventually("the topic's files to go", async || {
                let mut entries = fs::read_dir(broker.log_dir())?.flatten();
                Ok(!entries.any(|entry| entry.file_name().to_string_lossy().starts_with(&prefix)))
            })
            .await?;
        }
        Ok(())
    }

    /// How many records and transaction markers the partitions hold.
    pub async fn stored(&self, partitions: &[TopicPartition]) -> Result<u64> {
        let latest = partitions.iter().map(|each| (each.clone(), OffsetSpec::Latest)).collect();
        let admin = Admin::new(self.client());
        let ends = admin.list_offsets(&latest, IsolationLevel::ReadUncommitted).await?;
        Ok(ends.into_values().flatten().flatten().map(|end| end.0.cast_unsigned()).sum())
    }

    /// For each partition of a new topic, a script that sends its leader the same batch.
    pub fn producers(
        &self,
        partitions: &[TopicPartition],
        records: u64,
        acks: Acks,
    ) -> Vec<Script> {
        let batch = frames::random_batch(records, Compression::None);
        let script = |(partition, leader): (_, Address)| {
            Script::produce(&leader, self.versions, CLIENT, partition, [batch.clone()], acks)
        };
        partitions.iter().zip(self.cluster.bootstrap().into_iter().cycle()).map(script).collect()
    }

    /// Appends about this many bytes in all, in full batches.
    pub async fn fill(
        &self,
        partitions: &[TopicPartition],
        bytes: u64,
        acks: Acks,
    ) -> Result<Tally> {
        let until = Until::sent(bytes / partitions.len() as u64);
        replay::play(self.producers(partitions, FULL_BATCH, acks), until).await
    }

    /// Touches and frees pages: under a hypervisor a page costs far more at its first use.
    pub fn warm_page_cache(&self, bytes: u64) -> Result<()> {
        let mut file = tempfile::tempfile_in(self.directory())?;
        let chunk = vec![1; MB as usize];
        Ok((0..bytes / MB).try_for_each(|_| file.write_all(&chunk))?)
    }

    /// Starts the first broker, and returns the time until the partitions are served again.
    pub async fn time_start(&mut self, partitions: &[TopicPartition]) -> Result<Duration> {
        let started = Instant::now();
        self.process().spawn()?;
        serving::until_led(self.client(), partitions).await?;
        Ok(started.elapsed())
    }

    /// Fails unless the broker ended by itself, with everything on disk.
    pub async fn stop_cleanly(&mut self, id: BrokerId) -> Result<()> {
        let broker = self.broker(id)?;
        broker.process.stop().await;
        let marker = broker.log_dir().join(".kafka_cleanshutdown");
        ensure!(marker.exists(), "the broker did not stop cleanly");
        Ok(())
    }

    pub async fn until_unregistered(&self, id: BrokerId) -> Result<()> {
        let zookeeper = self.cluster.zookeeper();
        loop {
            let watch = zookeeper.watch(&zurau_zk::Subject::Brokers).await?;
            if zookeeper.brokers().await?.iter().all(|broker| broker.info.id != id) {
                return Ok(());
            }
            watch.fired().await;
        }
    }
}

/// Runs a program to its end, and returns what it printed.
pub fn run(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// Asks every millisecond until the answer is yes.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !holds().await? {
        ensure!(started.elapsed() < WAIT_LIMIT, "waited in vain for {what}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    Ok(())
}
