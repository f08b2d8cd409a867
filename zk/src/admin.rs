//! The znodes in `/admin` through which a tool asks for a reassignment or an election.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::json::keep_unknown_fields;
use crate::write::{Operation, to_json};
use crate::{BrokerId, Result, TopicName, TopicPartition, Versioned, ZkVersion, Zookeeper, paths};

/// The replicas that each partition should end up with.
pub type ReassignmentPlan = BTreeMap<TopicPartition, Vec<BrokerId>>;

#[derive(Deserialize)]
pub(crate) struct PartitionList<T> {
    pub partitions: Vec<T>,
}

#[derive(Serialize, Deserialize)]
struct Move {
    topic: TopicName,
    partition: i32,
    replicas: Vec<BrokerId>,
}

impl Zookeeper {
    /// What remains to be done of the plan in `/admin/reassign_partitions`.
    pub async fn reassignment_plan(&self) -> Result<Option<Versioned<ReassignmentPlan>>> {
        let znode = self.get_json::<PartitionList<Move>>(paths::REASSIGNMENTS).await?;
        Ok(znode.map(|Versioned { value, version }| {
            let moves = value.partitions.into_iter();
            let plan = moves.map(|it| (it.topic.partition(it.partition), it.replicas)).collect();
            Versioned { value: plan, version }
        }))
    }

    /// Asks the controller to carry out a plan. False if another plan is under way.
    pub async fn request_reassignment(&self, plan: &ReassignmentPlan) -> Result<bool> {
        self.create_request(paths::REASSIGNMENTS, encode_plan(plan)).await
    }

    /// Leaves only `remaining` of the plan that was read at `version`, and no znode if nothing
    /// remains. Does nothing if the plan has changed since, of which a watch will tell.
    pub async fn trim_reassignment_plan(
        &self,
        remaining: &ReassignmentPlan,
        version: Option<ZkVersion>,
    ) -> Result<()> {
        let operation = if remaining.is_empty() {
            Operation::delete(paths::REASSIGNMENTS, version)
        } else {
            let (stored, _) = self.get(paths::REASSIGNMENTS).await?.unzip();
            let data = keep_unknown_fields(&stored.unwrap_or_default(), encode_plan(remaining));
            Operation::set(paths::REASSIGNMENTS, data, version)
        };
        self.transact(&[operation]).await.map(drop)
    }

    /// The partitions in `/admin/preferred_replica_election`.
    pub async fn preferred_elections(&self) -> Result<Option<Vec<TopicPartition>>> {
        let znode = self.get_json::<PartitionList<_>>(paths::PREFERRED_ELECTIONS).await?;
        Ok(znode.map(|znode| znode.value.partitions))
    }

    /// Asks the controller to elect preferred leaders. False if an election is under way.
    pub async fn request_preferred_elections(&self, partitions: &[TopicPartition]) -> Result<bool> {
        let data = to_json(&json!({"version": 1, "partitions": partitions}));
        self.create_request(paths::PREFERRED_ELECTIONS, data).await
    }

    pub async fn clear_preferred_elections(&self) -> Result<()> {
        self.delete_each(vec![paths::PREFERRED_ELECTIONS.to_owned()]).await
    }

    /// Creates a znode that the controller deletes when it has acted. False if it exists.
    pub(crate) async fn create_request(&self, path: &str, data: Vec<u8>) -> Result<bool> {
        let result = self.transact(&[Operation::create(path, data.clone())]).await?;
        let Err(conflict) = result else { return Ok(true) };
        let after_retry = conflict.after_retry;
        conflict.fail_if_parent_missing()?;
        Ok(after_retry && self.get(path).await?.is_some_and(|(found, _)| found == data))
    }
}

fn encode_plan(plan: &ReassignmentPlan) -> Vec<u8> {
    let moves = plan.iter().map(|(id, replicas)| Move {
        topic: id.topic.clone(),
        partition: id.partition,
        replicas: replicas.clone(),
    });
    to_json(&json!({"version": 1, "partitions": moves.collect::<Vec<_>>()}))
}
