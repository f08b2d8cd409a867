//! The control record that ends a transaction in a partition.

use bytes::{Buf, BufMut, Bytes};

use super::{Batch, BatchBuilder, Compression, Corrupt, Record};
use crate::ids::{CoordinatorEpoch, ProducerEpoch, ProducerId};

/// The numbers are the control record's types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Abort = 0,
    Commit = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub outcome: Outcome,
    pub coordinator_epoch: CoordinatorEpoch,
}

const VERSION: i16 = 0;

impl Marker {
    /// The control batch that ends this producer's transaction.
    pub fn batch(self, producer: ProducerId, epoch: ProducerEpoch, now_ms: i64) -> Bytes {
        let (mut key, mut value) = (Vec::new(), Vec::new());
        key.put_i16(VERSION);
        key.put_i16(self.outcome as i16);
        value.put_i16(VERSION);
        value.put_i32(self.coordinator_epoch.0);
        let mut batch =
            BatchBuilder::new(Compression::None).producer(producer, epoch, -1).transactional();
        batch.header.is_control = true;
        batch.push(now_ms, Some(&key), Some(&value));
        batch.finish()
    }

    /// Reads a record of a control batch. `None` is a type of control record that we do not know.
    pub fn parse(record: &Record) -> Result<Option<Self>, Corrupt> {
        let outcome = match after_version(record.key).try_get_i16().map_err(|_| Corrupt::Marker)? {
            0 => Outcome::Abort,
            1 => Outcome::Commit,
            _ => return Ok(None),
        };
        let epoch = after_version(record.value).try_get_i32().map_err(|_| Corrupt::Marker)?;
        Ok(Some(Self { outcome, coordinator_epoch: CoordinatorEpoch(epoch) }))
    }
}

/// Later versions may only add fields, so the version itself is of no interest.
fn after_version(field: Option<&[u8]>) -> &[u8] {
    field.and_then(|bytes| bytes.get(2..)).unwrap_or_default()
}

impl Batch<'_> {
    /// The marker in a control batch. `None` for data, and for a batch that the cleaner emptied.
    pub fn marker(&self) -> Result<Option<Marker>, Corrupt> {
        if !self.is_control {
            return Ok(None);
        }
        self.records()?.iter().next().map_or(Ok(None), |record| Marker::parse(&record?))
    }
}
