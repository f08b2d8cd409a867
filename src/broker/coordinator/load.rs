//! Replays a partition's log, to its end and not just to the high watermark: what the last leader
//! acknowledged may lie beyond the watermark that this broker heard of.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use zurau_storage::{Log, ReadError, StorageError, UpTo};
use zurau_wire::decision::record;
use zurau_wire::ids::{LeaderEpoch, Offset};
use zurau_wire::protocol::fields::Reader;
use zurau_wire::record::{Batch, Batches, Corrupt, Record};

use super::decision::Decision;
use super::{Coordinator, Entry, InternalRecord, Producer, Unreadable};

/// Limits concurrent reads: a failover starts dozens of loads, and each read fills a buffer.
static READS: Semaphore = Semaphore::const_new(4);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);
const PAUSE_FOR_REPAIR: Duration = Duration::from_millis(100);
/// Past this many, unreadable records are only counted.
const MAX_REPORTED: u64 = 100;

struct Load<C: Coordinator> {
    log: Arc<Log>,
    next: Offset,
    stored: C::Stored,
    records: u64,
    unreadable: u64,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Disk(#[from] std::io::Error),
    #[error(transparent)]
    Corrupt(#[from] Corrupt),
}

/// Retries a failed read for ever, because serving a part of the state would silently lose groups.
pub async fn load<C: Coordinator>(log: Arc<Log>, epoch: LeaderEpoch, buffer: usize) -> C::Stored {
    let (partition, started, offsets) = (log.partition().clone(), Instant::now(), log.offsets());
    let stored = C::Stored::default();
    let mut load = Load::<C> { log, next: offsets.log_start, stored, records: 0, unreadable: 0 };
    while load.next < offsets.log_end {
        let permit = READS.acquire().await;
        let step = spawn_blocking(move || (load.step(buffer), load)).await;
        drop(permit);
        // Blocking work is cancelled only when the broker is stopping.
        let Ok((result, stepped)) = step else { return std::future::pending().await };
        load = stepped;
        if let Err(Failure::Read(ReadError::Storage(
            damage @ (StorageError::Damaged(_) | StorageError::Unrepaired { .. }),
        ))) = &result
        {
            // Storage has reported the damage. It is skipped only if no replica has a sound copy.
            if let StorageError::Unrepaired { offsets, is_lost: true } = damage {
                load.skip(offsets.start, None, damage);
                load.next = offsets.end;
            } else {
                tokio::time::sleep(PAUSE_FOR_REPAIR).await;
            }
        } else if let Err(failure) = result {
            let (partition, reason) = (partition.clone(), failure.to_string());
            record(&Decision::LoadFailed { partition, offset: load.next, reason });
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
        }
    }
    let Load { stored, records, unreadable, .. } = load;
    let milliseconds = started.elapsed().as_millis();
    record(&Decision::CoordinatorLoaded { partition, epoch, records, unreadable, milliseconds });
    stored
}

impl<C: Coordinator> Load<C> {
    fn step(&mut self, buffer: usize) -> Result<(), Failure> {
        let offsets = self.log.offsets();
        self.next = self.next.max(offsets.log_start);
        let Some(slice) = self.log.read(self.next, buffer, UpTo::LogEnd, true, true)?.slice else {
            // Compaction has left nothing between here and the end.
            self.next = offsets.log_end;
            return Ok(());
        };
        let bytes = slice.read_bytes()?;
        // A read that does not start with a whole batch would make no progress, so it must fail.
        Batch::parse(&bytes)?;
        let least_next = self.next.next();
        for batch in Batches::new(&bytes) {
            let batch = batch?;
            let next = match self.decode(&batch) {
                Ok(entry) => {
                    entry.iter().for_each(|entry| C::replay(&mut self.stored, entry));
                    batch.next_offset()
                }
                // The batch's last offset may be corrupt too, and trusting it could skip good
                // batches.
                Err(corrupt) => {
                    self.skip(batch.base_offset, None, &corrupt);
                    batch.base_offset.next()
                }
            };
            self.next = next.max(least_next);
        }
        Ok(())
    }

    fn decode(&mut self, batch: &Batch) -> Result<Option<Entry<C::Record>>, Corrupt> {
        batch.verify()?;
        let producer = Producer { id: batch.producer_id, epoch: batch.producer_epoch };
        if batch.is_control {
            return Ok(batch.marker()?.map(|marker| Entry::Marker(producer, marker)));
        }
        let mut records = Vec::new();
        for record in &batch.records()? {
            let Record { offset, key, value, .. } = record?;
            match key.ok_or(Unreadable::NoKey).and_then(|key| C::Record::decode(key, value)) {
                Ok(record) => records.push(record),
                Err(unreadable) => self.skip(offset, key, &unreadable),
            }
        }
        self.records += records.len() as u64;
        Ok(Some(if batch.is_transactional {
            Entry::Transactional(producer, records)
        } else {
            Entry::Records(records)
        }))
    }

    fn skip(&mut self, offset: Offset, key: Option<&[u8]>, reason: &impl ToString) {
        self.unreadable += 1;
        if self.unreadable <= MAX_REPORTED {
            let (partition, reason) = (self.log.partition().clone(), reason.to_string());
            let owner = key.and_then(owner);
            record(&Decision::RecordUnreadable { partition, offset, owner, reason });
        }
    }
}

/// In both topics a key starts with its version, and then the group or the transactional id.
fn owner(key: &[u8]) -> Option<String> {
    let mut fields = Reader::new(key);
    fields.i16().and_then(|_version| fields.string()).ok().map(str::to_owned)
}
