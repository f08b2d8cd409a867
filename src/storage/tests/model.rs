//! What a log should hold: a list of batches from which nothing is ever compacted away.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;

#[derive(Clone, Debug)]
pub enum Kind {
    Plain,
    Produced { producer: i64, sequence: i32, transactional: bool },
    Marker { producer: i64, outcome: Outcome },
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub kind: Kind,
    pub records: Vec<Seen>,
}

impl Entry {
    pub fn offset(&self) -> Offset {
        self.records[0].offset
    }

    fn transaction_of(&self) -> Option<i64> {
        match self.kind {
            Kind::Produced { producer, transactional: true, .. } => Some(producer),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Model {
    pub entries: Vec<Entry>,
    pub start: Offset,
    pub end: Offset,
    /// No restart may go below these.
    pub durable_start: Offset,
    pub durable_end: Offset,
    /// The cleaner may have acted on anything below this.
    pub compacted_end: Offset,
}

impl Model {
    pub fn truncate(&mut self, end: Offset) {
        self.entries.retain(|entry| entry.offset() < end);
        // A log that has lost everything goes on from its start, which can lie inside a batch.
        if let Some(last) = self.entries.last_mut() {
            last.records.retain(|record| record.offset < end);
        }
        self.end = end;
        let Self { start, durable_start, durable_end, compacted_end, .. } = self;
        for mark in [start, durable_start, durable_end, compacted_end] {
            *mark = end.min(*mark);
        }
    }

    /// The producer's last batch of data, its sequence, and the sequence that must follow.
    pub fn last_batch_of(&self, wanted: i64) -> Option<(&Entry, i32, i32)> {
        self.entries.iter().rev().find_map(|entry| match entry.kind {
            Kind::Produced { producer, sequence, .. } if producer == wanted => {
                Some((entry, sequence, sequence + entry.records.len() as i32))
            }
            _ => None,
        })
    }

    /// How the transaction of the entry with this number has ended. What is in none is committed.
    fn outcome(&self, number: usize) -> Option<Outcome> {
        let Some(wanted) = self.entries[number].transaction_of() else {
            return Some(Outcome::Commit);
        };
        self.entries[number..].iter().find_map(|entry| match entry.kind {
            Kind::Marker { producer, outcome } if producer == wanted => Some(outcome),
            _ => None,
        })
    }

    fn records_with(&self, outcome: Option<Outcome>) -> impl Iterator<Item = &Seen> {
        let numbers =
            (0..self.entries.len()).filter(move |&number| self.outcome(number) == outcome);
        numbers.flat_map(|number| &self.entries[number].records)
    }

    /// Checks a log against this model, of which it may have lost an end that was not durable.
    pub fn check(&self, log: &Log, random: &mut Rng) {
        log.set_high_watermark(Offset(i64::MAX));
        let offsets = log.offsets();
        let (start, end) = (offsets.log_start, offsets.log_end);
        assert!((self.durable_end..=self.end).contains(&end), "the log ends at {end}");
        assert!((self.durable_start..=self.start).contains(&start), "the log starts at {start}");
        let mut model = self.clone();
        model.truncate(end);

        let stored = read_all(log, start, UpTo::LogEnd, random.usize(1..2000));
        model.check_records(&stored, start);
        model.check_transactions(log, offsets.last_stable, start, end);
        for record in &stored {
            assert_eq!(log.epoch_at(record.offset), Some(record.epoch), "the epoch of {record:?}");
        }
        if let Some(probe) = random.choice(&stored) {
            let from = stored.iter().position(|record| record == probe).unwrap();
            assert_eq!(read_all(log, probe.offset, UpTo::LogEnd, 4000), stored[from..]);
            let first = stored.iter().find(|record| record.timestamp >= probe.timestamp);
            let found = log.offset_for_timestamp(probe.timestamp).unwrap();
            assert_eq!(found.map(|found| found.offset), first.map(|first| first.offset));
        }
        model.check_retry(log, start);
    }

    /// Nothing is invented, and nothing is missing where the cleaner has not been.
    fn check_records(&self, stored: &[Seen], start: Offset) {
        let mut stored = stored.iter().peekable();
        let written = self.entries.iter().flat_map(|entry| &entry.records);
        for record in written.filter(|record| record.offset >= start) {
            let present = stored.next_if_eq(&record).is_some();
            assert!(present || record.offset < self.compacted_end, "{record:?} is lost");
        }
        assert_eq!(stored.next(), None, "a record that was never written");
    }

    /// A committed reader sees nothing aborted, and ends with the latest value of each live key.
    fn check_transactions(&self, log: &Log, stable: Offset, start: Offset, end: Offset) {
        let open: BTreeSet<Offset> = self.records_with(None).map(|record| record.offset).collect();
        let earliest = open.first().map_or(end, |&first| first.max(start));
        // A crash can lose track of a transaction whose records have all been deleted.
        let latest = open.range(start..).next().copied().unwrap_or(end);
        assert!((earliest..=latest).contains(&stable), "the stable offset is {stable}");

        let seen = read_all(log, start, UpTo::LastStable, 500);
        let committed = self.records_with(Some(Outcome::Commit));
        let committed: Vec<_> =
            committed.filter(|it| (start..stable).contains(&it.offset)).collect();
        let aborted = seen.iter().find(|record| !committed.contains(record));
        assert_eq!(aborted, None, "a record that was not committed");
        assert_eq!(live_keys(&seen), live_keys(committed));
    }

    fn check_retry(&self, log: &Log, start: Offset) {
        let Some((entry, sequence, _)) = self.last_batch_of(IDEMPOTENT_PRODUCER) else { return };
        if entry.offset() >= start {
            let records = "k ".repeat(entry.records.len());
            let retry = data(idempotent(IDEMPOTENT_PRODUCER, sequence), NOW, &records);
            let answer = log.append_as_leader(LeaderEpoch(0), NOW, &mut [retry]).remove(0).unwrap();
            assert_eq!(answer.first_offset, entry.offset());
        }
    }
}

/// The producers below it are transactional.
pub const IDEMPOTENT_PRODUCER: i64 = 2;

fn live_keys<'a>(records: impl IntoIterator<Item = &'a Seen>) -> BTreeMap<&'a str, &'a str> {
    let mut live = BTreeMap::new();
    for record in records.into_iter().filter(|record| !record.is_marker) {
        match &record.value {
            Some(value) => live.insert(&*record.key, &**value),
            None => live.remove(&*record.key),
        };
    }
    live
}
