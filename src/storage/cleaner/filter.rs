//! The rules of compaction: what becomes of each batch and each record.

use std::collections::HashMap;

use bytes::Bytes;
use itertools::Itertools;
use zurau_wire::ids::{Offset, ProducerId};
use zurau_wire::record::{Batch, BatchHeader, Corrupt, Magic, Record, Retained};

use super::key_map::KeyMap;
use crate::index::AbortedTransaction;
use crate::producers::LastBatch;

/// Each producer's aborted transactions, in order.
pub struct Aborts(HashMap<ProducerId, Vec<AbortedTransaction>>);

impl Aborts {
    pub fn new(aborted: Vec<AbortedTransaction>) -> Self {
        Self(aborted.into_iter().into_group_map_by(|aborted| aborted.producer_id))
    }

    /// The aborted transaction to which a batch, or a marker, belongs.
    pub fn of(&self, batch: &BatchHeader) -> Option<AbortedTransaction> {
        let aborted = self.0.get(&batch.producer_id).filter(|_| batch.is_transactional)?;
        let next =
            aborted.get(aborted.partition_point(|ended| ended.last_offset < batch.last_offset));
        next.copied().filter(|aborted| aborted.first_offset <= batch.last_offset)
    }
}

pub enum Action {
    Keep,
    Replace(Bytes),
    Drop,
}

pub struct Filtered {
    pub action: Action,
    /// It leaves a tombstone or a marker that goes once `delete.retention.ms` has passed.
    pub expires: bool,
}

/// Decides which records a pass keeps. It must be given every batch from the log's start, in order.
pub struct RecordFilter {
    keys: KeyMap,
    /// `keys` knows the records below this offset. Later ones all stay.
    mapped_end: Offset,
    /// The end offset of the last segment that the pass rewrites.
    end: Offset,
    pub aborts: Aborts,
    last_batches: HashMap<ProducerId, LastBatch>,
    /// The producers met inside a transaction, and whether any of its batches stays.
    in_transaction: HashMap<ProducerId, bool>,
}

impl RecordFilter {
    pub fn new(
        keys: KeyMap,
        mapped_end: Offset,
        end: Offset,
        aborts: Aborts,
        last_batches: HashMap<ProducerId, LastBatch>,
    ) -> Self {
        Self { keys, mapped_end, end, aborts, last_batches, in_transaction: HashMap::new() }
    }

    /// `expired` says that the batch has lain in the clean part for `delete.retention.ms`.
    pub fn filter_batch(&mut self, batch: &Batch, expired: bool) -> Result<Filtered, Corrupt> {
        if batch.is_control {
            return Ok(self.filter_marker(batch, expired));
        }
        let mut expires = false;
        let retained = match self.aborts.of(batch) {
            Some(_) => Retained::Nothing,
            None => batch.retain(|record| {
                let stays = self.stays(record, expired);
                expires |= stays && record.value.is_none();
                stays
            })?,
        };
        let action = match retained {
            Retained::All => Action::Keep,
            Retained::Some(bytes) => Action::Replace(bytes),
            Retained::Nothing if self.is_needed(batch) => Action::Replace(batch.emptied()),
            Retained::Nothing => Action::Drop,
        };
        if batch.is_transactional {
            *self.in_transaction.entry(batch.producer_id).or_default() |=
                !matches!(action, Action::Drop);
        }
        Ok(Filtered { action, expires })
    }

    fn stays(&self, record: &Record, expired: bool) -> bool {
        let is_latest = |key| self.keys.latest(key).is_none_or(|latest| latest <= record.offset);
        record.offset >= self.mapped_end
            || (record.key.is_some_and(is_latest) && (record.value.is_some() || !expired))
    }

    /// A transaction marker is dropped only by a pass that finds no batch of its transaction left.
    /// A marker's key plays no part in compaction.
    fn filter_marker(&mut self, marker: &Batch, expired: bool) -> Filtered {
        let data_stays = self.in_transaction.remove(&marker.producer_id);
        let expires = data_stays != Some(true) && !self.is_needed(marker);
        if expires && expired && data_stays.is_none() {
            return Filtered { action: Action::Drop, expires: false };
        }
        Filtered { action: Action::Keep, expires }
    }

    /// Whether a batch must be kept even without records. A producer's last batch holds its epoch
    /// and sequence. The last batch of the pass holds the offset by which a consumer gets past the
    /// removed records.
    fn is_needed(&self, batch: &BatchHeader) -> bool {
        let last_batch =
            self.last_batches.get(&batch.producer_id).is_some_and(|word| word.is(batch));
        batch.magic == Magic::V2 && (last_batch || batch.next_offset() == self.end)
    }
}
