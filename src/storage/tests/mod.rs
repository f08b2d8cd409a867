//! Tests of whole logs on real files. No background thread runs: a test does their work itself.

mod compaction;
mod crashes;
mod damage;
mod directories;
mod model;
pub mod power_cut;
mod reading;
mod recovery;
mod retention;
mod set_aside;
mod syncs;
mod topic_ids;
mod truncation;

use std::fs;
use std::path::{Path, PathBuf};
use std::slice;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use tempfile::TempDir;
use zurau_wire::config::{LiveSettings, Properties, Settings, TopicConfig};
use zurau_wire::ids::{
    CoordinatorEpoch, LeaderEpoch, Offset, ProducerEpoch, ProducerId, TopicName, TopicPartition,
};
use zurau_wire::record::{
    BatchBuilder, Batches, Checked, Compression, Marker, Origin, Outcome, Rules, check,
};

use super::cleaner;
use super::fuzz::scratch;
use super::lock::OpenError;
use super::log::flush_all;
use super::names::FileKind;
use super::{AppendError, Appended, DirFailure, Log, LogDirs, LogManager, UpTo, inspect};

/// The time at which the tests' records are written, unless they say otherwise.
const NOW: i64 = 1_700_000_000_000;

fn properties(pairs: &[(&str, &str)]) -> Properties {
    pairs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}

fn orders(partition: i32) -> TopicPartition {
    TopicName::new("orders").unwrap().partition(partition)
}

/// A broker's storage: the log directories `a` and `b`, and the log of `orders-0`.
struct Store {
    manager: LogManager,
    log: Arc<Log>,
    failures: mpsc::Receiver<DirFailure>,
    setup: Setup,
}

struct Setup {
    root: TempDir,
    key_map_bytes: usize,
    config: Arc<TopicConfig>,
}

impl Setup {
    fn new(topic_settings: &[(&str, &str)]) -> Self {
        let topic = properties(topic_settings);
        TopicConfig::validate(&topic).unwrap();
        let config = Arc::new(TopicConfig::resolve(Settings::defaults(), &topic));
        Self { root: scratch(), key_map_bytes: 4096, config }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// The file of `orders-0`, in the directory where it is first created.
    fn file(&self, kind: FileKind, base: i64) -> PathBuf {
        kind.path(&self.path("a/orders-0"), Offset(base))
    }

    fn load(&self, failures: mpsc::Sender<DirFailure>) -> Result<LogManager, OpenError> {
        let dirs = LogDirs::lock(&[self.path("a"), self.path("b")])?;
        let settings = LiveSettings::new(Settings::defaults().clone());
        LogManager::load(dirs, settings, |_| self.config.clone(), move |it| _ = failures.send(it))
    }

    fn start(self) -> Store {
        let (sender, failures) = mpsc::channel();
        let manager = self.load(sender).unwrap();
        let log = manager.get_or_create(&orders(0), self.config.clone(), true).unwrap();
        Store { manager, log, failures, setup: self }
    }
}

impl Store {
    fn new(pairs: &[(&str, &str)]) -> Self {
        Setup::new(pairs).start()
    }

    fn stop(self) -> Setup {
        self.manager.shutdown();
        self.setup
    }

    /// As `kill -9`: what was written stays, and what was in memory is lost.
    fn kill(self) -> Setup {
        self.setup
    }

    fn flush(&self) {
        flush_all(&self.log.log_dir(), slice::from_ref(&self.log)).unwrap();
        self.manager.checkpoint();
    }

    /// One pass of the cleaner, if one is due.
    fn compact(&self, now_ms: i64) -> bool {
        let mut limits = cleaner::Limits::new(Settings::defaults());
        limits.map_bytes = self.setup.key_map_bytes;
        cleaner::clean(&self.manager.all(), limits, || now_ms)
    }

    fn append(&self, batch: Checked) -> Result<Appended, AppendError> {
        let epoch = self.log.latest_epoch().unwrap_or_default();
        self.log.append_as_leader(epoch, NOW, &mut [batch]).remove(0)
    }

    /// Appends and commits one batch for each `key=value`, or for each `key` a tombstone.
    fn write(&self, records: &str) {
        for record in records.split_whitespace() {
            self.append(data(plain(), NOW, record)).unwrap();
        }
        self.commit();
    }

    /// Appends and commits batches of one record and about 100 bytes.
    fn fill(&self, batches: usize) {
        self.write(&format!("k={} ", "v".repeat(31)).repeat(batches));
    }

    fn commit(&self) {
        self.log.set_high_watermark(self.log.offsets().log_end);
    }

    fn segments(&self) -> Vec<i64> {
        let folder = self.log.log_dir().path.join("orders-0");
        inspect::segments(&folder).unwrap().into_iter().map(|base| base.0).collect()
    }

    /// What a reader gets from the log's start, in the words of [`Self::write`].
    fn text(&self, up_to: UpTo) -> String {
        let records = read_all(&self.log, self.log.offsets().log_start, up_to, 300);
        let words =
            records.iter().filter(|record| !record.is_marker).map(|record| match &record.value {
                Some(value) => format!("{}={value}", record.key),
                None => record.key.clone(),
            });
        words.collect::<Vec<_>>().join(" ")
    }
}

fn plain() -> BatchBuilder {
    BatchBuilder::new(Compression::None)
}

fn idempotent(producer: i64, sequence: i32) -> BatchBuilder {
    plain().producer(ProducerId(producer), ProducerEpoch(0), sequence)
}

fn encoded(mut builder: BatchBuilder, timestamp: i64, records: &str) -> Bytes {
    for record in records.split_whitespace() {
        let (key, value) = record.split_once('=').map_or((record, None), |(k, v)| (k, Some(v)));
        builder.push(timestamp, Some(key.as_bytes()), value.map(str::as_bytes));
    }
    builder.finish()
}

/// One batch from a client.
fn data(builder: BatchBuilder, timestamp: i64, records: &str) -> Checked {
    let rules = Rules::lenient(Origin::Client { produce_version: 8 });
    check(encoded(builder, timestamp, records), &rules, NOW).unwrap()
}

fn in_transaction(producer: i64, sequence: i32, records: &str) -> Checked {
    data(idempotent(producer, sequence).transactional(), NOW, records)
}

fn marker(producer: i64, outcome: Outcome) -> Checked {
    let marker = Marker { outcome, coordinator_epoch: CoordinatorEpoch(0) };
    let batch = marker.batch(ProducerId(producer), ProducerEpoch(0), NOW);
    check(batch, &Rules::lenient(Origin::Coordinator), NOW).unwrap()
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Seen {
    offset: Offset,
    epoch: LeaderEpoch,
    timestamp: i64,
    key: String,
    value: Option<String>,
    is_marker: bool,
}

/// Reads as a consumer does: up to the stable offset, it leaves out the aborted records.
fn read_all(log: &Log, mut offset: Offset, up_to: UpTo, max_bytes: usize) -> Vec<Seen> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut seen = Vec::new();
    loop {
        let mut read = log.read(offset, max_bytes, up_to, true, true).unwrap();
        let Some(slice) = read.slice else { return seen };
        let bytes = slice.read_bytes().unwrap();
        let mut batches = Batches::new(&bytes);
        for batch in batches.by_ref().map(Result::unwrap) {
            batch.verify().unwrap();
            assert!(batch.last_offset >= offset, "a batch wholly before {offset}");
            let begun = read.aborted.iter().position(|aborted| {
                aborted.producer_id == batch.producer_id
                    && aborted.first_offset <= batch.last_offset
            });
            if let Some(ended) = begun.filter(|_| batch.is_control) {
                read.aborted.remove(ended);
            }
            let hidden = begun.is_some() && batch.is_transactional && !batch.is_control;
            for record in batch.records().unwrap().iter().map(Result::unwrap) {
                seen.extend((!hidden && record.offset >= offset).then(|| Seen {
                    offset: record.offset,
                    epoch: batch.leader_epoch,
                    timestamp: record.timestamp,
                    key: text(record.key.unwrap()),
                    value: record.value.map(text),
                    is_marker: batch.is_control,
                }));
            }
            offset = batch.next_offset();
        }
        assert!(batches.rest().is_empty(), "a slice ends inside a batch");
    }
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// Whether a decision that holds all of `words` was recorded lately.
fn was_decided(words: &[&str]) -> bool {
    let (recent, _) = zurau_wire::decision::watch();
    recent.iter().any(|decision| words.iter().all(|word| decision.contains(word)))
}
