//! The fuzz target for the records of `__transaction_state`.

use zurau_wire::ids::{ProducerEpoch, ProducerId, TopicName};

use super::{State, StateRecord, TransactionRecord, TransactionalId};
use crate::coordinator::InternalRecord;

/// Checks that a record which decodes is unchanged by encoding and decoding it again. The first
/// byte of `data` is the key's length.
pub fn transaction_records(data: &[u8]) -> Option<()> {
    let (&length, rest) = data.split_first()?;
    let (key, value) = rest.split_at_checked(length.into())?;
    let mut record = StateRecord::decode(key, Some(value).filter(|it| !it.is_empty())).ok()?;
    let again = StateRecord::decode(&record.key(), record.value().as_deref()).unwrap();
    // As in Kafka, an empty transaction is written without partitions.
    if let Some(TransactionRecord { state: State::Empty, partitions, .. }) = &mut record.value {
        partitions.clear();
    }
    assert_eq!((again.dump(), again.formatted()), (record.dump(), record.formatted()));
    assert_eq!(again, record);
    Some(())
}

pub fn transaction_record_seeds() -> Vec<Vec<u8>> {
    let ongoing = TransactionRecord {
        producer_id: ProducerId(4),
        producer_epoch: ProducerEpoch(2),
        timeout_ms: 60_000,
        state: State::Ongoing,
        partitions: ["a", "b"].map(|name| TopicName::new(name).unwrap().partition(1)).into(),
        updated_at: 9,
        started_at: 8,
    };
    let seed = |value| {
        let record = StateRecord { id: TransactionalId::new("x"), value };
        [vec![record.key().len() as u8], record.key(), record.value().unwrap_or_default()].concat()
    };
    vec![seed(Some(ongoing)), seed(None)]
}
