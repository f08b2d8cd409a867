//! The rules of compaction: what becomes of each batch and each record.

use std::collections::HashMap;

use bytes::Bytes;
use itertools::Itertools;
use zurau_wire::ids::{Offset, ProducerId};
use zurau_wire::record::{Batch, BatchHeader, Corrupt, Magic, Record, Retained};

use super::key_map::KeyMap;
use crate::entries::AbortedTransaction;
use crate::producers::LastWord;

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

pub enum Fate {
    Kept,
    Rebuilt(Bytes),
    Dropped,
}

pub struct Verdict {
    pub fate: Fate,
    /// It leaves a tombstone or a marker that goes once `delete.retention.ms` has passed.
    pub expires: bool,
}

/// Sees every batch from the log's start, in order.
pub struct Sieve {
    keys: KeyMap,
    /// `keys` knows the records below this offset. Later ones all stay.
    mapped_end: Offset,
    /// Where the last segment that will be sifted ends.
    end: Offset,
    pub aborts: Aborts,
    last_words: HashMap<ProducerId, LastWord>,
    /// The producers met inside a transaction, and whether any of its batches stays.
    in_transaction: HashMap<ProducerId, bool>,
}

impl Sieve {
    pub fn new(
        keys: KeyMap,
        mapped_end: Offset,
        end: Offset,
        aborts: Aborts,
        last_words: HashMap<ProducerId, LastWord>,
    ) -> Self {
        Self { keys, mapped_end, end, aborts, last_words, in_transaction: HashMap::new() }
    }

    /// `expired` says that the batch has lain in the clean part for `delete.retention.ms`.
    pub fn sift(&mut self, batch: &Batch, expired: bool) -> Result<Verdict, Corrupt> {
        if batch.is_control {
            return Ok(self.sift_marker(batch, expired));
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
        let fate = match retained {
            Retained::All => Fate::Kept,
            Retained::Some(bytes) => Fate::Rebuilt(bytes),
            Retained::Nothing if self.is_needed(batch) => Fate::Rebuilt(batch.emptied()),
            Retained::Nothing => Fate::Dropped,
        };
        if batch.is_transactional {
            *self.in_transaction.entry(batch.producer_id).or_default() |=
                !matches!(fate, Fate::Dropped);
        }
        Ok(Verdict { fate, expires })
    }

    fn stays(&self, record: &Record, expired: bool) -> bool {
        let is_latest = |key| self.keys.latest(key).is_none_or(|latest| latest <= record.offset);
        record.offset >= self.mapped_end
            || (record.key.is_some_and(is_latest) && (record.value.is_some() || !expired))
    }

    /// A marker outlives its transaction's batches by a pass. Its key means nothing here.
    fn sift_marker(&mut self, marker: &Batch, expired: bool) -> Verdict {
        let data_stays = self.in_transaction.remove(&marker.producer_id);
        let expires = data_stays != Some(true) && !self.is_needed(marker);
        if expires && expired && data_stays.is_none() {
            return Verdict { fate: Fate::Dropped, expires: false };
        }
        Verdict { fate: Fate::Kept, expires }
    }

    /// Whether a batch must stay even if empty: it tells where its producer stands, or it is the
    /// last, without which a reader could not step from the clean part to the log's end.
    fn is_needed(&self, batch: &BatchHeader) -> bool {
        let last_word = self.last_words.get(&batch.producer_id).is_some_and(|word| word.is(batch));
        batch.magic == Magic::V2 && (last_word || batch.next_offset() == self.end)
    }
}
