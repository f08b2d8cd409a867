//! The records of `__transaction_state`, as bytes and as Kafka's tools print them.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use bytes::BufMut;
use itertools::Itertools;
use zurau_wire::ids::{ProducerEpoch, ProducerId, TopicPartition};
use zurau_wire::protocol::by_topic;
use zurau_wire::protocol::fields::{Reader, Versioned, Writer};

use super::TransactionalId;
use crate::coordinator::{InternalRecord, Unreadable};

const KEY_VERSION: i16 = 0;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateRecord {
    pub id: TransactionalId,
    pub value: Option<TransactionRecord>,
}

/// Who holds a transactional id, and how far its latest transaction has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransactionRecord {
    pub producer_id: ProducerId,
    pub producer_epoch: ProducerEpoch,
    pub timeout_ms: i32,
    pub state: State,
    pub partitions: BTreeSet<TopicPartition>,
    pub updated_at: i64,
    /// -1 until the producer's first transaction.
    pub started_at: i64,
}

/// The names and numbers are Kafka's. It has two more, which it never stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Empty = 0,
    Ongoing = 1,
    PrepareCommit = 2,
    PrepareAbort = 3,
    CompleteCommit = 4,
    CompleteAbort = 5,
}

impl State {
    const ALL: [Self; 6] = {
        use State::*;
        [Empty, Ongoing, PrepareCommit, PrepareAbort, CompleteCommit, CompleteAbort]
    };

    fn numbered(number: i8) -> Option<Self> {
        Self::ALL.into_iter().find(|&state| state as i8 == number)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|state| format!("{state:?}") == name)
    }
}

impl InternalRecord for StateRecord {
    fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Self, Unreadable> {
        let mut key = Reader::new(key);
        key.version(0..=KEY_VERSION)?;
        Ok(Self {
            id: TransactionalId::new(key.string()?),
            value: value.map(TransactionRecord::decode).transpose()?,
        })
    }

    fn key(&self) -> Vec<u8> {
        let mut key = Vec::new();
        key.put_i16(KEY_VERSION);
        key.put_string(&self.id);
        key
    }

    fn value(&self) -> Option<Vec<u8>> {
        self.value.as_ref().map(TransactionRecord::encode)
    }
}

impl Versioned for TransactionRecord {
    const VERSIONS: RangeInclusive<i16> = 0..=1;
    const FIRST_FLEXIBLE: i16 = 1;

    fn version(&self) -> i16 {
        0
    }

    fn read_fields(fields: &mut Reader, _version: i16) -> Result<Self, Unreadable> {
        Ok(Self {
            producer_id: ProducerId(fields.i64()?),
            producer_epoch: ProducerEpoch(fields.i16()?),
            timeout_ms: fields.i32()?,
            state: State::numbered(fields.i8()?).ok_or(Unreadable::Invalid("state"))?,
            partitions: fields.partitions()?.into_iter().collect(),
            updated_at: fields.i64()?,
            started_at: fields.i64()?,
        })
    }

    fn write_fields(&self, value: &mut Vec<u8>, _version: i16) {
        value.put_i64(self.producer_id.0);
        value.put_i16(self.producer_epoch.0);
        value.put_i32(self.timeout_ms);
        value.put_i8(self.state as i8);
        if self.state == State::Empty {
            value.put_i32(-1);
        } else {
            let indexes = self.partitions.iter().map(|partition| (partition, partition.partition));
            let topics = by_topic(indexes).collect_vec();
            value.put_count(topics.len());
            for (topic, indexes) in topics {
                value.put_string(&topic);
                value.put_count(indexes.len());
                indexes.into_iter().for_each(|index| value.put_i32(index));
            }
        }
        value.put_i64(self.updated_at);
        value.put_i64(self.started_at);
    }
}

impl StateRecord {
    /// The key and the payload that `dump-log --transaction-log-decoder` prints.
    pub fn dump(&self) -> (String, String) {
        let payload = self.value.as_ref().map_or("<DELETE>".to_owned(), |value| {
            let TransactionRecord { producer_id, producer_epoch, state, .. } = value;
            format!(
                "producerId:{producer_id},producerEpoch:{producer_epoch},state={state:?},\
                 partitions=Set({}),txnLastUpdateTimestamp={},txnTimeoutMs={}",
                value.partitions.iter().format(", "),
                value.updated_at,
                value.timeout_ms,
            )
        });
        (format!("transaction_metadata::transactionalId={}", self.id), payload)
    }

    /// The line that `TransactionLogMessageFormatter` prints.
    pub fn formatted(&self) -> String {
        let id = &self.id;
        let Some(value) = &self.value else { return format!("{id}::NULL") };
        let TransactionRecord { producer_id, producer_epoch, timeout_ms, state, .. } = value;
        format!(
            "{id}::TransactionMetadata(transactionalId={id}, producerId={producer_id}, \
             producerEpoch={producer_epoch}, txnTimeoutMs={timeout_ms}, state={state:?}, \
             pendingState=None, topicPartitions=Set({}), txnStartTimestamp={}, \
             txnLastUpdateTimestamp={})",
            value.partitions.iter().format(", "),
            value.started_at,
            value.updated_at,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &[u8] = b"\0\0\0\x01x";

    fn value(state: u8, partitions: &[u8]) -> Vec<u8> {
        let producer = b"\0\0\0\0\0\0\0\0\0\x04\0\x02\0\0\0\x3c";
        [producer, &[state][..], partitions, &9i64.to_be_bytes(), &8i64.to_be_bytes()].concat()
    }

    #[test]
    fn a_transaction_is_written_as_it_was_read() {
        let two_partitions = b"\0\0\0\x01\0\x01t\0\0\0\x02\0\0\0\0\0\0\0\x01";
        for value in [value(0, &[0xff; 4]), value(2, two_partitions), value(4, &[0; 4])] {
            let record = StateRecord::decode(KEY, Some(&value)).unwrap();
            assert_eq!((record.key(), record.value()), (KEY.to_vec(), Some(value)));
        }
    }

    #[test]
    fn a_flexible_value_is_read_and_written_back_in_version_0() {
        let mut flexible = value(1, b"\x02\x02t\x02\0\0\0\x03\x01\x07\x01?");
        flexible[1] = 1;
        flexible.push(0);
        let record = StateRecord::decode(KEY, Some(&flexible)).unwrap();
        assert_eq!(record.value(), Some(value(1, b"\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x03")));
    }

    #[test]
    fn a_transaction_prints_as_in_kafka() {
        let value = value(1, b"\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\0");
        let record = StateRecord::decode(KEY, Some(&value)).unwrap();
        assert_eq!(
            record.dump().1,
            "producerId:4,producerEpoch:2,state=Ongoing,partitions=Set(t-0),\
             txnLastUpdateTimestamp=9,txnTimeoutMs=60"
        );
        assert_eq!(
            record.formatted(),
            "x::TransactionMetadata(transactionalId=x, producerId=4, producerEpoch=2, \
             txnTimeoutMs=60, state=Ongoing, pendingState=None, topicPartitions=Set(t-0), \
             txnStartTimestamp=8, txnLastUpdateTimestamp=9)"
        );
    }

    #[test]
    fn an_unknown_state_is_unreadable() {
        let unreadable = StateRecord::decode(KEY, Some(&value(9, &[0; 4])));
        assert_eq!(unreadable, Err(Unreadable::Invalid("state")));
    }
}
