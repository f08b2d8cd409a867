//! Random histories of a log, with a power cut after every step that changes the disk.
//!
//! `ZURAU_CRASH_SEEDS=FIRST..END` runs other seeds than the usual ones.

use std::collections::HashSet;

use fastrand::Rng;

use super::model::{Entry, IDEMPOTENT_PRODUCER, Kind, Model};
use super::power_cut::{Image, Watch};
use super::*;
use crate::producers::ProducerError;
use crate::scheduler::Throttle;

const OPERATIONS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Operation {
    Append,
    Commit,
    Elect,
    Sync,
    Flush,
    Truncate,
    StartOver,
    DeleteRecords,
    Retain,
    Compact,
    Move,
    Restart,
    PowerCut,
}

const WEIGHTS: [(Operation, usize); 13] = [
    (Operation::Append, 36),
    (Operation::Commit, 10),
    (Operation::Elect, 3),
    (Operation::Sync, 2),
    (Operation::Flush, 5),
    (Operation::Truncate, 5),
    (Operation::StartOver, 1),
    (Operation::DeleteRecords, 1),
    (Operation::Retain, 3),
    (Operation::Compact, 8),
    (Operation::Move, 1),
    (Operation::Restart, 2),
    (Operation::PowerCut, 4),
];

fn setup(seed: u64) -> Setup {
    let setup = Setup::new(&[
        ("cleanup.policy", if seed % 4 == 3 { "delete" } else { "compact,delete" }),
        ("segment.bytes", "600"),
        ("index.interval.bytes", "120"),
        ("retention.bytes", "1500"),
        ("retention.ms", "5000"),
        ("delete.retention.ms", "200"),
        ("min.cleanable.dirty.ratio", "0.1"),
    ]);
    Setup { key_map_bytes: if seed.is_multiple_of(2) { 96 } else { 4096 }, ..setup }
}

struct Story {
    seed: u64,
    random: Rng,
    store: Option<Store>,
    watch: Watch,
    model: Model,
    epoch: LeaderEpoch,
    now_ms: i64,
    /// Each operation so far, for the report of a failure.
    told: Vec<String>,
}

impl Drop for Story {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {}:\n{}", self.seed, self.told.join("\n"));
        }
    }
}

impl Story {
    fn begin(seed: u64) -> Self {
        let setup = setup(seed);
        ["a", "b"].into_iter().for_each(|name| fs::create_dir(setup.path(name)).unwrap());
        Self {
            seed,
            random: Rng::with_seed(seed),
            watch: Watch::new(setup.root.path(), seed),
            store: Some(setup.start()),
            model: Model::default(),
            epoch: LeaderEpoch(0),
            now_ms: NOW,
            told: Vec::new(),
        }
    }

    fn store(&self) -> &Store {
        self.store.as_ref().unwrap()
    }

    /// Performs an operation, recovers from a cut at each of its steps, and says if there was one.
    fn step(&mut self, operation: Operation) -> bool {
        self.now_ms += self.random.i64(0..100);
        self.told.push(format!("{operation:?} at {:?}", self.store().log.offsets()));
        let before = self.model.clone();
        self.perform(operation);

        // While it is under way, an operation promises only what held both before and after it.
        let shrinks = matches!(operation, Operation::Truncate | Operation::StartOver);
        let mut during = if shrinks { before.clone() } else { self.model.clone() };
        during.durable_start = before.durable_start.min(self.model.durable_start);
        during.durable_end = before.durable_end.min(self.model.durable_end);
        if operation == Operation::StartOver {
            (during.start, during.durable_end) = (during.end, during.durable_start);
        }
        let images = self.watch.take_images();
        for image in &images {
            let log = self.recover(image);
            let restarted = operation == Operation::StartOver
                && log.log.offsets().log_start == self.model.start;
            (if restarted { &self.model } else { &during }).check(&log.log, &mut self.random);
        }
        self.model.check(&self.recover(&self.watch.cut(0.0)).log, &mut self.random);

        let log = &self.store().log;
        log.check_closed_segments(&mut Throttle::new(&log.context().stop, f64::MAX)).unwrap();
        let is_sound = log.damage().is_empty() && self.watch.take_images().is_empty();
        assert!(is_sound, "the background check finds fault with a sound log");
        !images.is_empty()
    }

    fn recover(&self, image: &Image) -> Store {
        let setup = setup(self.seed);
        image.restore(setup.root.path());
        setup.start()
    }

    fn perform(&mut self, operation: Operation) {
        let (log, now_ms) = (self.store().log.clone(), self.now_ms);
        let offsets = log.offsets();
        match operation {
            Operation::Append => (0..self.random.usize(1..4)).for_each(|_| self.append()),
            Operation::Commit => {
                let lag = self.random.i64(0..4);
                log.set_high_watermark(
                    offsets.high_watermark.max(self.boundary(offsets.log_end - lag)),
                );
            }
            Operation::Elect => {
                self.epoch = self.epoch.next();
                log.begin_epoch(self.epoch);
            }
            Operation::Sync => {
                log.sync().unwrap();
                self.model.durable_end = offsets.log_end;
            }
            Operation::Flush => {
                self.store().flush();
                (self.model.durable_start, self.model.durable_end) =
                    (offsets.log_start, offsets.log_end);
            }
            Operation::Truncate => self.truncate(),
            Operation::StartOver => {
                let start = offsets.log_end + 7;
                log.truncate_fully_and_start_at(start).unwrap();
                let durable_start = self.model.durable_start;
                self.model = Model { start, end: start, durable_start, ..Model::default() };
                self.model.durable_end = start;
            }
            Operation::DeleteRecords => {
                log.raise_log_start(offsets.log_start + self.random.i64(0..12));
                log.checkpoint().unwrap();
                self.model.start = log.offsets().log_start;
                self.model.durable_start = self.model.start;
            }
            Operation::Retain => {
                self.store().manager.apply_retention(now_ms);
                self.model.start = log.offsets().log_start;
                self.model.durable_start = self.model.start;
                assert!(self.model.start <= offsets.high_watermark);
            }
            Operation::Compact => {
                if self.store().compact(now_ms) {
                    self.model.compacted_end = self.model.compacted_end.max(offsets.high_watermark);
                }
            }
            Operation::Move => {
                let Store { manager, setup, .. } = self.store();
                let to = if log.log_dir().path.ends_with("a") { "b" } else { "a" };
                manager.move_log(&orders(0), &setup.path(to)).unwrap();
                manager.advance_moves();
                assert!(log.log_dir().path.ends_with(to));
            }
            Operation::Restart => {
                self.store = self.store.take().map(|store| store.stop().start());
                assert_eq!(self.store().log.offsets().high_watermark, offsets.high_watermark);
                self.model.durable_end = offsets.log_end;
                self.check_running();
            }
            Operation::PowerCut => self.go_on_after_a_power_cut(),
        }
        let offsets = self.store().log.offsets();
        assert_eq!((offsets.log_start, offsets.log_end), (self.model.start, self.model.end));
    }

    /// The start of the batch that holds `offset`.
    fn boundary(&self, offset: Offset) -> Offset {
        let holds = |entry: &&Entry| entry.records.iter().any(|record| record.offset == offset);
        self.model.entries.iter().find(holds).map_or(offset, Entry::offset)
    }

    /// Goes below the watermark too, as after an unclean election, but not into what is compacted.
    fn truncate(&mut self) {
        let least = self.model.compacted_end.max(self.model.start);
        let target = (self.model.end - self.random.i64(0..14)).max(least);
        self.told.push(format!("  to {target}"));
        self.store().log.truncate_to(target).unwrap();
        self.model.truncate(self.boundary(target));
        self.epoch = self.epoch.next();
        self.check_running();
    }

    /// The recovery is watched too, so the power is also cut at each of its steps.
    fn go_on_after_a_power_cut(&mut self) {
        let (image, setup) = (self.watch.cut(0.8), setup(self.seed));
        image.restore(setup.root.path());
        self.watch = Watch::new(setup.root.path(), self.random.u64(..));
        self.store = Some(setup.start());
        self.check_running();
        let offsets = self.store().log.offsets();
        self.model.truncate(offsets.log_end);
        self.model.start = offsets.log_start;
        self.epoch = self.epoch.next();
    }

    fn check_running(&mut self) {
        let log = self.store().log.clone();
        let high_watermark = log.offsets().high_watermark;
        self.model.check(&log, &mut self.random);
        log.set_high_watermark(high_watermark.max(self.model.compacted_end));
    }

    fn append(&mut self) {
        let producer = self.random.i64(0..=IDEMPOTENT_PRODUCER);
        let kind = match self.random.u8(..10) {
            0..3 => Kind::Plain,
            3..7 => {
                let sequence = self.model.last_batch_of(producer).map_or(0, |(_, _, next)| next);
                Kind::Produced { producer, sequence, transactional: producer < IDEMPOTENT_PRODUCER }
            }
            7..9 => Kind::Marker { producer: producer % 2, outcome: Outcome::Commit },
            _ => Kind::Marker { producer: producer % 2, outcome: Outcome::Abort },
        };
        let record = |random: &mut Rng| match (random.char('a'..='h'), random.u32(..4000)) {
            (key, 0..1000) => format!("{key} "),
            (key, value) => format!("{key}={value} "),
        };
        let records: String =
            (0..self.random.usize(1..4)).map(|_| record(&mut self.random)).collect();
        self.send(kind, &records);
    }

    fn send(&mut self, kind: Kind, records: &str) {
        let timestamp = self.now_ms - self.random.i64(0..300);
        let batch = match kind {
            Kind::Plain => data(BatchBuilder::new(Compression::Snappy), timestamp, records),
            Kind::Produced { producer, sequence, transactional: false } => {
                data(idempotent(producer, sequence), timestamp, records)
            }
            Kind::Produced { producer, sequence, .. } => {
                data(idempotent(producer, sequence).transactional(), timestamp, records)
            }
            Kind::Marker { producer, outcome } => marker(producer, outcome),
        };
        let (log, first) = (self.store().log.clone(), self.model.end);
        match (log.append_as_leader(self.epoch, self.now_ms, &mut [batch]).remove(0), kind) {
            (Ok(appended), kind) => {
                assert_eq!(appended.first_offset, first);
                self.told.push(format!("  {first}: {kind:?} {records}"));
                let records = read_all(&log, first, UpTo::LogEnd, 1);
                self.model.end = appended.last_offset.next();
                self.model.entries.push(Entry { kind, records });
            }
            (
                Err(AppendError::Producer(ProducerError::Unknown { .. })),
                Kind::Produced { producer, transactional, .. },
            ) => {
                let (last, ..) = self.model.last_batch_of(producer).unwrap();
                assert!(last.offset() < self.model.start, "a producer was forgotten");
                self.send(Kind::Produced { producer, sequence: 0, transactional }, records);
            }
            (Err(error), _) => panic!("{error}"),
        }
    }
}

fn tell_stories(seeds: std::ops::Range<u64>) {
    let weighted = WEIGHTS.into_iter().flat_map(|(operation, weight)| [operation].repeat(weight));
    let weighted: Vec<_> = weighted.collect();
    let mut interrupted = HashSet::new();
    for seed in seeds {
        let (mut story, mut operations) = (Story::begin(seed), weighted.clone());
        // How many numbers a story draws depends on the times of its files, so its operations are
        // ordered beforehand.
        story.random.shuffle(&mut operations);
        for operation in operations.into_iter().cycle().take(OPERATIONS) {
            if story.step(operation) {
                interrupted.insert(operation);
            }
        }
    }
    let in_memory = [Operation::Commit, Operation::Elect];
    let untried = weighted.iter().find(|it| !interrupted.contains(it) && !in_memory.contains(it));
    assert_eq!(untried, None, "these seeds never cut the power in this operation");
}

#[test]
fn a_power_cut_at_any_step_keeps_what_was_synced_and_revives_no_deleted_key() {
    let seeds = std::env::var("ZURAU_CRASH_SEEDS").unwrap_or("0..4".to_owned());
    let (first, end) = seeds.split_once("..").unwrap();
    tell_stories(first.parse().unwrap()..end.parse().unwrap());
}
