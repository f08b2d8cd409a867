//! `.snapshot` files: the producers' state at an offset, so that a start need not read the log.
//!
//! A Java broker writes one entry for each producer, with its last batch, and so forgets the other
//! four at a restart. We write an entry for each remembered batch, oldest first. A Java broker
//! that reads those lets each replace the one before, and ends with what it would have written.

use std::path::Path;

use bytes::{Buf, BufMut};
use zurau_wire::clock;
use zurau_wire::ids::{CoordinatorEpoch, Offset, ProducerEpoch, ProducerId};

use super::{Producer, Producers, Written};
use crate::disk;
use crate::error::{Damage, Result};

const VERSION: i16 = 1;
/// The version, the checksum of all that follows it, and the number of entries.
const HEADER_SIZE: usize = 10;
const CHECKED_FROM: usize = 6;
const ENTRY_SIZE: usize = 46;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SnapshotEntry {
    pub producer_id: ProducerId,
    pub epoch: ProducerEpoch,
    /// -1, like `last_offset`, if only a marker was written under this epoch.
    pub last_sequence: i32,
    pub last_offset: Offset,
    pub offset_delta: i32,
    pub timestamp: i64,
    pub coordinator_epoch: CoordinatorEpoch,
    /// The first offset of the producer's open transaction.
    pub transaction: Option<Offset>,
}

pub fn read_snapshot(path: &Path) -> Result<Vec<SnapshotEntry>> {
    Ok(decode(&disk::read(path)?).map_err(|reason| Damage::at(path, 0, reason))?)
}

pub fn decode(bytes: &[u8]) -> Result<Vec<SnapshotEntry>, &'static str> {
    let (mut header, entries) = bytes.split_at_checked(HEADER_SIZE).ok_or("it is cut short")?;
    let (version, checksum, count) = (header.get_i16(), header.get_u32(), header.get_u32());
    if version != VERSION {
        return Err("its version is unknown");
    }
    if checksum != crc32c::crc32c(&bytes[CHECKED_FROM..]) {
        return Err("its checksum is wrong");
    }
    if entries.len() != count as usize * ENTRY_SIZE {
        return Err("its size does not fit its number of entries");
    }
    let entries = entries.as_chunks::<ENTRY_SIZE>().0.iter().map(|entry| &entry[..]);
    let decode_entry = |mut entry: &[u8]| SnapshotEntry {
        producer_id: ProducerId(entry.get_i64()),
        epoch: ProducerEpoch(entry.get_i16()),
        last_sequence: entry.get_i32(),
        last_offset: Offset(entry.get_i64()),
        offset_delta: entry.get_i32(),
        timestamp: entry.get_i64(),
        coordinator_epoch: CoordinatorEpoch(entry.get_i32()),
        transaction: Offset::known(entry.get_i64()),
    };
    Ok(entries.map(decode_entry).collect())
}

impl Producers {
    pub fn restore(entries: Vec<SnapshotEntry>) -> Self {
        let mut producers = Self::default();
        for entry in entries {
            let producer = producers.by_id.entry(entry.producer_id).or_insert(Producer::UNKNOWN);
            producer.epoch = entry.epoch;
            producer.coordinator_epoch = entry.coordinator_epoch;
            producer.last_timestamp = entry.timestamp;
            producer.transaction = entry.transaction;
            if entry.last_offset != Offset::NONE {
                producer.remember(Written {
                    first_offset: entry.last_offset - i64::from(entry.offset_delta),
                    last_offset: entry.last_offset,
                    last_sequence: entry.last_sequence,
                    timestamp: entry.timestamp,
                });
            }
            // The entry's timestamp is the producer's choice, and says nothing of the age.
            producers.open.extend(entry.transaction.map(|first| (first, clock::now_ms())));
        }
        producers.unstable = producers.open.keys().copied().collect();
        producers
    }

    /// The content of a snapshot file.
    pub fn snapshot(&self) -> Vec<u8> {
        let mut bytes = vec![0; HEADER_SIZE];
        for (&id, producer) in &self.by_id {
            let mut batches = producer.batches.iter();
            let last = batches.next_back();
            // Java expires entry by entry, so no earlier one may outlive the last.
            for batch in batches {
                let timestamp = batch.timestamp.min(producer.last_timestamp);
                encode_entry(&mut bytes, id, producer, Some(batch), timestamp);
            }
            encode_entry(&mut bytes, id, producer, last, producer.last_timestamp);
        }
        let count = (bytes.len() - HEADER_SIZE) / ENTRY_SIZE;
        (&mut bytes[CHECKED_FROM..]).put_u32(count as u32);
        let checksum = crc32c::crc32c(&bytes[CHECKED_FROM..]);
        let mut header = &mut bytes[..];
        header.put_i16(VERSION);
        header.put_u32(checksum);
        bytes
    }
}

fn encode_entry(
    out: &mut Vec<u8>,
    id: ProducerId,
    producer: &Producer,
    batch: Option<&Written>,
    timestamp: i64,
) {
    out.put_i64(id.0);
    out.put_i16(producer.epoch.0);
    out.put_i32(batch.map_or(-1, |batch| batch.last_sequence));
    out.put_i64(batch.map_or(Offset::NONE, |batch| batch.last_offset).0);
    out.put_i32(batch.map_or(0, |batch| batch.last_offset - batch.first_offset) as i32);
    out.put_i64(timestamp);
    out.put_i32(producer.coordinator_epoch.0);
    out.put_i64(producer.transaction.unwrap_or(Offset::NONE).0);
}
