//! A cluster to measure, in a directory that is removed with it.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use tempfile::TempDir;
use zurau::client::ConnectionOptions;
use zurau::client::admin::{Admin, Isolation, Layout, Position};
use zurau::client::cluster::{Cluster, Topics};
use zurau::demo::{Child, LocalCluster, Plan};
use zurau::ids::{Address, BrokerId, TopicName, TopicPartition};

use crate::replay::{self, Acks, FULL_BATCH, Script, Tally, Until};
use crate::report::MB;
use crate::usage;

/// The usual load has this many connections, each with a partition of its own.
pub const CONNECTIONS: u64 = 3;
pub const CLIENT: &str = "bench";

const PATIENCE: Duration = Duration::from_secs(120);
/// What differs from Kafka's defaults in every subject.
const SETTINGS: &str = "\
    socket.send.buffer.bytes=-1\n\
    socket.receive.buffer.bytes=-1\n\
    replica.socket.receive.buffer.bytes=-1\n\
    log.segment.delete.delay.ms=0\n";
/// For subjects that wait for a killed broker's session to end.
pub const SHORT_SESSION: &str = "zookeeper.session.timeout.ms=2000\n";

pub struct Lab {
    pub cluster: LocalCluster,
    directory: TempDir,
    topics_made: u32,
}

impl Lab {
    pub async fn start(brokers: u16, settings: &str) -> Result<Self> {
        let directory = TempDir::with_prefix_in("bench-", built()?)?;
        let plan = Plan {
            program: built()?.join("zurau"),
            directory: directory.path().to_owned(),
            brokers,
            first_port: 0,
            zookeeper: None,
            relays: false,
            settings: format!("{SETTINGS}{settings}"),
        };
        Ok(Self { cluster: LocalCluster::start(&plan).await?, directory, topics_made: 0 })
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

    /// Of all brokers together.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let pids = self.cluster.brokers.iter().filter_map(|broker| broker.process.pid());
        pids.map(usage::cpu_seconds).sum()
    }

    pub fn client(&self) -> Cluster {
        Cluster::new(self.cluster.bootstrap(), ConnectionOptions::new(CLIENT, PATIENCE))
    }

    /// Runs `zurau` with arguments that hold no spaces.
    pub fn tool(&self, arguments: &str) -> Result<()> {
        let output =
            Command::new(built()?.join("zurau")).args(arguments.split_whitespace()).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }

    /// A topic with a replica on every broker. Partition 0 is led by broker 1, and so on.
    pub async fn new_topic(&mut self, partitions: u64) -> Result<Vec<TopicPartition>> {
        self.topics_made += 1;
        let topic = TopicName::new(&format!("topic-{}", self.topics_made))?;
        let ids = self.cluster.brokers.iter().map(|broker| broker.id).collect_vec();
        let rotated = |by| ids.iter().copied().cycle().skip(by).take(ids.len()).collect();
        let layout = Layout::Assigned((0..partitions as usize).map(rotated).collect());
        Admin::new(self.client()).create_topic(&topic, &layout, &Default::default()).await?;
        let partitions = (0..partitions as i32).map(|index| topic.partition(index)).collect_vec();
        self.until_served(&partitions).await?;
        Ok(partitions)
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

    /// For each partition of a new topic, a script that sends its leader the same batch.
    pub fn producers(
        &self,
        partitions: &[TopicPartition],
        records: u64,
        acks: Acks,
    ) -> Vec<Script> {
        let script = |(partition, leader): (_, Address)| {
            Script::produce(&leader, CLIENT, partition, [replay::random_batch(records)], acks)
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
        let until = Until::Sent(bytes / partitions.len() as u64);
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
        self.until_served(partitions).await?;
        Ok(started.elapsed())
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

    async fn until_served(&self, partitions: &[TopicPartition]) -> Result<()> {
        let admin = Admin::new(self.client());
        let latest: BTreeMap<_, _> =
            partitions.iter().map(|partition| (partition.clone(), Position::Latest)).collect();
        // Metadata is asked first, because a failed ListOffsets backs off for too long.
        eventually("leaders", async || {
            let metadata = admin.cluster().metadata(Topics::All).await;
            Ok(metadata.is_ok_and(|known| partitions.iter().all(|each| known.leader(each).is_ok())))
        })
        .await?;
        let offsets = admin.list_offsets(&latest, Isolation::ReadUncommitted).await?;
        Ok(offsets.into_values().try_for_each(|offset| offset.map(drop))?)
    }
}

/// Asks every millisecond until the answer is yes.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !holds().await? {
        ensure!(started.elapsed() < PATIENCE, "waited in vain for {what}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    Ok(())
}

/// Cargo's folder for this profile, which holds the broker and, under `examples`, this program.
fn built() -> Result<std::path::PathBuf> {
    let mut path = std::env::current_exe()?;
    anyhow::ensure!(path.pop() && path.pop(), "the benchmark runs from Cargo's target folder");
    Ok(path)
}
