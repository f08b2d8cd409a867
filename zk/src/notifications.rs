//! Sequential znodes through which a broker tells the controller of a change.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use zookeeper_client::CreateMode::PersistentSequential;

use crate::admin::PartitionList;
use crate::read::parse_json;
use crate::write::{Operation, to_json};
use crate::{BrokerId, Result, TopicPartition, Zookeeper, paths};

/// Keeps a notification under ZooKeeper's limit even with the longest topic names.
const PARTITIONS_PER_NOTIFICATION: usize = 3000;
const LOG_DIR_FAILURE: i32 = 1;

#[derive(Deserialize)]
struct LogDirEvent {
    broker: BrokerId,
}

impl Zookeeper {
    /// Tells the controller that a leader has rewritten these partitions' states.
    pub async fn announce_isr_changes(&self, partitions: &[TopicPartition]) -> Result<()> {
        for partitions in partitions.chunks(PARTITIONS_PER_NOTIFICATION) {
            let change = json!({"version": 1, "partitions": partitions});
            self.transact(&[notification(paths::ISR_CHANGES, "isr_change_", &change)]).await??;
        }
        Ok(())
    }

    /// The partitions announced since the last call.
    pub async fn take_isr_changes(&self) -> Result<Vec<TopicPartition>> {
        let changes = self.take::<PartitionList<TopicPartition>>(paths::ISR_CHANGES).await?;
        Ok(changes.into_iter().flat_map(|change| change.partitions).collect())
    }

    /// Tells the controller that one of this broker's log directories has failed.
    pub async fn announce_log_dir_failure(&self, broker: BrokerId) -> Result<()> {
        let event = json!({"version": 1, "broker": broker, "event": LOG_DIR_FAILURE});
        self.transact(&[notification(paths::LOG_DIR_EVENTS, "log_dir_event_", &event)]).await??;
        Ok(())
    }

    /// The brokers that announced a failed log directory since the last call.
    pub async fn take_log_dir_failures(&self) -> Result<Vec<BrokerId>> {
        let events = self.take::<LogDirEvent>(paths::LOG_DIR_EVENTS).await?;
        Ok(events.into_iter().map(|event| event.broker).collect())
    }

    /// Reads and deletes notifications. It is safe to lose them then, because a new controller
    /// finds out for itself what they would have said.
    async fn take<T: DeserializeOwned>(&self, parent: &str) -> Result<Vec<T>> {
        let names = self.list(parent).await?.unwrap_or_default();
        let paths: Vec<_> = names.iter().map(|name| format!("{parent}/{name}")).collect();
        let taken: Vec<(String, T)> =
            self.get_each(&paths, String::clone, |path, data, _| parse_json(path, data)).await?;
        self.delete_each(paths).await?;
        Ok(taken.into_iter().map(|(_, notification)| notification).collect())
    }
}

pub(crate) fn notification(parent: &str, prefix: &str, content: &Value) -> Operation {
    Operation::create_as(PersistentSequential, format!("{parent}/{prefix}"), to_json(content))
}
