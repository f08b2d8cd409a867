//! A leader's question to a coordinator: does this write belong to an open transaction (KIP-890)?
//!
//! A write that arrives after its transaction's marker would open one that nobody ends. So the
//! leader takes a guard from its log, then asks, and appends only while the guard holds. If the
//! answer is yes, the marker is yet to be sent: it either follows the write, or voids the guard.

use std::collections::BTreeSet;

use itertools::Itertools;
use kafka_protocol::messages::AddPartitionsToTxnRequest;
use kafka_protocol::messages::add_partitions_to_txn_request::{
    AddPartitionsToTxnTopic, AddPartitionsToTxnTransaction,
};
use zurau_client::{ClientError, Connection};
use zurau_wire::ids::TopicPartition;
use zurau_wire::protocol::{
    ErrorCode, Request, VERIFY_ONLY_VERSION, Wire, by_topic, outcome, text,
};

use super::TransactionalId;
use super::channel::Batched;
use crate::coordinator::Producer;

#[derive(Clone, Debug)]
pub struct Verification {
    pub id: TransactionalId,
    pub producer: Producer,
    pub partitions: BTreeSet<TopicPartition>,
}

impl Batched for Verification {
    type Answer = Result<(), ErrorCode>;

    async fn exchange(
        connection: &mut Connection,
        batch: Vec<Self>,
    ) -> Result<Vec<Option<Self::Answer>>, ClientError> {
        let can_verify = (connection.served().iter()).any(|api| {
            api.api_key == AddPartitionsToTxnRequest::KEY && api.max_version >= VERIFY_ONLY_VERSION
        });
        // Kafka 2.4.1 has no request that only looks. An older version would add the partitions,
        // and so begin a transaction behind the producer's back. The writes go unverified instead.
        if !can_verify {
            return Ok(vec![Some(Ok(())); batch.len()]);
        }
        let request = AddPartitionsToTxnRequest::default()
            .with_transactions(batch.iter().map(Self::encode).collect());
        let response = connection.call_at(VERIFY_ONLY_VERSION, &request).await?;
        if let Err(error) = outcome(response.error_code) {
            return Ok(vec![Some(Err(error)); batch.len()]);
        }
        let results = response.results_by_transaction.iter().map(|result| {
            let mut partitions =
                result.topic_results.iter().flat_map(|it| &it.results_by_partition);
            let verdict = partitions.try_for_each(|it| outcome(it.partition_error_code));
            (result.transactional_id.as_str(), verdict)
        });
        // An id can be in the batch twice. Its results then come in the order of its questions.
        let mut verdicts = results.rev().into_group_map();
        Ok(batch.iter().map(|asked| verdicts.get_mut(&*asked.id)?.pop()).collect())
    }
}

impl Verification {
    fn encode(&self) -> AddPartitionsToTxnTransaction {
        let topics =
            by_topic(self.partitions.iter().map(|id| (id, id.partition))).map(|(name, indexes)| {
                AddPartitionsToTxnTopic::default().with_name(name).with_partitions(indexes)
            });
        AddPartitionsToTxnTransaction::default()
            .with_transactional_id(text(&*self.id).into())
            .with_producer_id(self.producer.id.wire())
            .with_producer_epoch(self.producer.epoch.0)
            .with_verify_only(true)
            .with_topics(topics.collect())
    }
}
