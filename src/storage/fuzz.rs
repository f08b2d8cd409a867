//! The fuzz targets for a log's files. Each gives one file of a stopped log other content, and
//! starts the log. The first byte of an input chooses the file, and whether the stop was a crash.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use itertools::Itertools;
use tempfile::TempDir;
use zurau_wire::config::{LiveSettings, Settings, TopicConfig};
use zurau_wire::ids::{
    CoordinatorEpoch, LeaderEpoch, Offset, ProducerEpoch, ProducerId, TopicName,
};
use zurau_wire::record::fuzz::resealed;
use zurau_wire::record::{
    BatchBuilder, Batches, Compression, Marker, Origin, Outcome, Rules, check,
};

use super::producers::{Producers, snapshot};
use super::{Log, LogDirs, LogManager, UpTo};

const NOW: i64 = 1_700_000_000_000;
const END: Offset = Offset(16);
const CRASHED: u8 = 0x80;

const INDEXES: &str = "index";
const SNAPSHOTS: &str = ".snapshot";
const CHECKPOINTS: &str = "-checkpoint";
const SEGMENTS: &str = ".log";

/// No content of an index costs a record.
pub fn indexes(data: &[u8]) -> Option<()> {
    let started = Started::with(INDEXES, data, <[u8]>::to_vec)?;
    assert_eq!(started.use_log(), (0..END.0).collect_vec());
    Some(())
}

/// Nor does that of a snapshot, and one that is believed is written back as it was read.
pub fn snapshots(data: &[u8]) -> Option<()> {
    let started = Started::with(SNAPSHOTS, data, with_checksum)?;
    assert_eq!(started.use_log(), (0..END.0).collect_vec());

    let rewrite = |entries| {
        let written = snapshot::decode(&Producers::restore(entries).snapshot()).unwrap();
        written.into_iter().sorted_by_key(|entry| entry.producer_id).collect_vec()
    };
    let once = rewrite(snapshot::decode(&with_checksum(&data[1..])).ok()?);
    assert_eq!(rewrite(once.clone()), once);
    Some(())
}

fn with_checksum(snapshot: &[u8]) -> Vec<u8> {
    let Some((head, checked)) = snapshot.split_at_checked(6) else { return snapshot.to_vec() };
    [&head[..2], &crc32c::crc32c(checked).to_be_bytes(), checked].concat()
}

/// A checkpoint costs only the records that it puts before the log's start.
pub fn checkpoints(data: &[u8]) -> Option<()> {
    let started = Started::with(CHECKPOINTS, data, <[u8]>::to_vec)?;
    let start = started.log.offsets().log_start;
    assert_eq!(started.use_log(), (start.0..END.0).collect_vec());
    Some(())
}

/// Whatever a segment holds, the log starts, and takes records again.
pub fn segments(data: &[u8]) -> Option<()> {
    Started::with(SEGMENTS, data, resealed)?.use_log();
    Some(())
}

pub fn index_seeds() -> Vec<Vec<u8>> {
    seeds(INDEXES)
}

pub fn snapshot_seeds() -> Vec<Vec<u8>> {
    seeds(SNAPSHOTS)
}

pub fn checkpoint_seeds() -> Vec<Vec<u8>> {
    seeds(CHECKPOINTS)
}

pub fn segment_seeds() -> Vec<Vec<u8>> {
    seeds(SEGMENTS)
}

fn seeds(suffix: &str) -> Vec<Vec<u8>> {
    let files = files(suffix).into_iter().zip(0..).cartesian_product([0, CRASHED]);
    files.map(|(((_, bytes), number), flag)| [&[number | flag], &bytes[..]].concat()).collect()
}

fn files(suffix: &str) -> Vec<&'static (PathBuf, Vec<u8>)> {
    STOPPED.iter().filter(|(path, _)| path.to_string_lossy().ends_with(suffix)).collect()
}

/// The files of a log directory. Its one log has several segments, epochs and transactions.
static STOPPED: LazyLock<Vec<(PathBuf, Vec<u8>)>> = LazyLock::new(|| {
    let Started { manager, log, root } = Started::in_directory(scratch());
    for offset in 0..END.0 {
        let (producer, epoch) = (ProducerId(offset / 4), ProducerEpoch(0));
        let batch = if offset % 4 == 3 {
            let marker = Marker { outcome: Outcome::Abort, coordinator_epoch: CoordinatorEpoch(0) };
            marker.batch(producer, epoch, NOW + offset)
        } else {
            let builder = BatchBuilder::new(Compression::None).transactional();
            one_record(builder.producer(producer, epoch, offset as i32 % 4), NOW + offset)
        };
        append(&log, LeaderEpoch(offset as i32 / 5), batch);
    }
    manager.shutdown();
    let start_checkpoint = root.path().join("log-start-offset-checkpoint");
    fs::write(start_checkpoint, "0\n1\norders 0 0\n").unwrap();
    let list = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let paths = list(root.path()).chain(list(&root.path().join("orders-0")));
    let read =
        |path: PathBuf| Some((path.strip_prefix(&root).ok()?.to_owned(), fs::read(&path).ok()?));
    paths.sorted().filter_map(read).collect()
});

fn one_record(mut builder: BatchBuilder, timestamp: i64) -> bytes::Bytes {
    builder.push(timestamp, Some(b"k"), Some(b"v"));
    builder.finish()
}

fn append(log: &Log, epoch: LeaderEpoch, batch: bytes::Bytes) {
    let checked = check(batch, &Rules::lenient(Origin::Coordinator), NOW).unwrap();
    log.append_as_leader(epoch, NOW, &mut [checked]).remove(0).unwrap();
    log.set_high_watermark(log.offsets().log_end);
}

/// Memory spares thousands of real syncs.
pub(super) fn scratch() -> TempDir {
    TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap()
}

struct Started {
    manager: LogManager,
    log: Arc<Log>,
    root: TempDir,
}

impl Started {
    fn with(suffix: &str, data: &[u8], mend: fn(&[u8]) -> Vec<u8>) -> Option<Self> {
        let (&choice, content) = data.split_first()?;
        let (chosen, _) = files(suffix).get(usize::from(choice & !CRASHED)).copied()?;
        let root = scratch();
        fs::create_dir(root.path().join("orders-0")).unwrap();
        for (path, bytes) in STOPPED.iter() {
            if choice & CRASHED == 0 || !path.ends_with(".kafka_cleanshutdown") {
                fs::write(root.path().join(path), bytes).unwrap();
            }
        }
        fs::write(root.path().join(chosen), mend(content)).unwrap();
        Some(Self::in_directory(root))
    }

    fn in_directory(root: TempDir) -> Self {
        static CONFIG: LazyLock<Arc<TopicConfig>> = LazyLock::new(|| {
            let usual = TopicConfig::resolve(Settings::defaults(), &Default::default());
            Arc::new(TopicConfig { segment_bytes: 600, index_interval_bytes: 100, ..usual })
        });
        let dirs = LogDirs::lock(&[root.path().to_owned()]).unwrap();
        let settings = LiveSettings::new(Settings::defaults().clone());
        let manager = LogManager::load(dirs, settings, |_| CONFIG.clone(), drop).unwrap();
        let partition = TopicName::new("orders").unwrap().partition(0);
        let log = manager.get_or_create(&partition, CONFIG.clone(), true).unwrap();
        Self { manager, log, root }
    }

    /// Looks things up, appends and reads that back. Gives the offsets whose batches were found.
    fn use_log(&self) -> Vec<i64> {
        let (log, offsets) = (&self.log, self.log.offsets());
        assert!(offsets.log_start <= offsets.high_watermark, "{offsets:?}");
        assert!(offsets.last_stable <= offsets.high_watermark, "{offsets:?}");
        assert!(offsets.high_watermark <= offsets.log_end, "{offsets:?}");
        let is_found = |&offset: &i64| {
            let _ = log.offset_for_timestamp(NOW.saturating_add(offset));
            let _ = log.read(Offset(offset), 200, UpTo::LastStable, true, true);
            let read = log.read(Offset(offset), 1, UpTo::LogEnd, true, true);
            read.ok().and_then(|read| read.slice).is_some_and(|slice| {
                let bytes = slice.read_bytes().unwrap();
                Batches::new(&bytes).flatten().any(|batch| batch.base_offset.0 == offset)
            })
        };
        let found = (0..END.0).filter(is_found).collect();
        append(log, LeaderEpoch(9), one_record(BatchBuilder::new(Compression::None), NOW));
        assert!(is_found(&offsets.log_end.0), "the new record is lost: {offsets:?}");
        found
    }
}
