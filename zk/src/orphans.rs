//! Replicas that were moved off a broker and are yet to be deleted, noted under `/zurau/orphans`.
//!
//! A topic has only its name. Without these notes, a log that outlives its topic would pass for a
//! replica of the next topic of that name.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;

use crate::{BrokerId, Result, TopicPartition, Zookeeper, paths};

impl Zookeeper {
    pub async fn note_orphans(&self, replicas: &[(BrokerId, TopicPartition)]) -> Result<()> {
        let folders: BTreeSet<_> = replicas.iter().map(|(id, _)| paths::orphans(*id)).collect();
        self.ensure(&Vec::from_iter(folders.iter().map(String::as_str))).await?;
        self.create_missing(replicas.iter().map(path).collect()).await
    }

    pub async fn forget_orphans(&self, replicas: &[(BrokerId, TopicPartition)]) -> Result<()> {
        self.delete_each(replicas.iter().map(path).collect()).await
    }

    /// The partitions whose logs a broker has yet to delete.
    pub async fn orphans(&self, broker: BrokerId) -> Result<Vec<TopicPartition>> {
        self.list_as(&paths::orphans(broker)).await
    }

    /// The notes of every broker, registered or not.
    pub async fn all_orphans(&self) -> Result<Vec<(BrokerId, TopicPartition)>> {
        let brokers: Vec<BrokerId> = self.list_as(paths::ORPHANS).await?;
        let noted = try_join_all(brokers.iter().map(|&broker| self.orphans(broker))).await?;
        let by_broker = brokers.into_iter().zip(noted);
        Ok(by_broker
            .flat_map(|(broker, ids)| ids.into_iter().map(move |id| (broker, id)))
            .collect())
    }
}

fn path((broker, partition): &(BrokerId, TopicPartition)) -> String {
    format!("{}/{partition}", paths::orphans(*broker))
}
