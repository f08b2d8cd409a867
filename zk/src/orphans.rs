//! Orphans: replicas that were moved off a broker and are yet to be deleted. Each has a znode under
//! `/zurau/orphans`.
//!
//! Topics have no ids. Without these znodes, a log that outlives its topic would be mistaken for a
//! replica of the next topic of that name.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;

use crate::write::Operation;
use crate::{BrokerId, Result, TopicPartition, Zookeeper, paths};

/// The data in the znode of a stopped replica. Any other orphan's znode is empty.
const STOPPED: &[u8] = b"stopped";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Orphan {
    pub broker: BrokerId,
    pub partition: TopicPartition,
    /// It has left the ISR under a new leader epoch, so no leader can let it in again.
    pub is_stopped: bool,
}

impl Zookeeper {
    pub async fn note_orphans(&self, orphans: &[Orphan]) -> Result<()> {
        let folders: BTreeSet<_> = orphans.iter().map(|it| paths::orphans(it.broker)).collect();
        self.ensure(&Vec::from_iter(folders.iter().map(String::as_str))).await?;
        let path = |it: &Orphan| path(&(it.broker, it.partition.clone()));
        self.create_missing(orphans.iter().map(path).collect()).await?;
        let notes = orphans.iter().map(|orphan| {
            let data = if orphan.is_stopped { STOPPED } else { &[] };
            vec![Operation::set(path(orphan), data.to_vec(), None)]
        });
        self.transact_each(&Vec::from_iter(notes)).await.map(drop)
    }

    /// A broker removes its own orphan znodes before it registers, so that write has no fence.
    pub async fn forget_own_orphans(&self, replicas: &[(BrokerId, TopicPartition)]) -> Result<()> {
        self.unfenced().forget_orphans(replicas).await
    }

    pub async fn forget_orphans(&self, replicas: &[(BrokerId, TopicPartition)]) -> Result<()> {
        self.delete_each(replicas.iter().map(path).collect()).await
    }

    /// The partitions whose logs a broker has yet to delete.
    pub async fn orphans(&self, broker: BrokerId) -> Result<Vec<TopicPartition>> {
        self.list_as(&paths::orphans(broker)).await
    }

    /// The orphans of every broker, registered or not.
    pub async fn all_orphans(&self) -> Result<Vec<Orphan>> {
        let brokers: Vec<BrokerId> = self.list_as(paths::ORPHANS).await?;
        let noted = try_join_all(brokers.iter().map(|&broker| self.orphans(broker))).await?;
        let by_broker = brokers.into_iter().zip(noted);
        let replicas: Vec<_> = by_broker
            .flat_map(|(broker, ids)| ids.into_iter().map(move |id| (broker, id)))
            .collect();
        let notes: Vec<_> =
            self.get_each(&replicas, path, |_, data, _| Ok(data == STOPPED)).await?;
        let orphan = |((broker, partition), is_stopped)| Orphan { broker, partition, is_stopped };
        Ok(notes.into_iter().map(orphan).collect())
    }
}

fn path((broker, partition): &(BrokerId, TopicPartition)) -> String {
    format!("{}/{partition}", paths::orphans(*broker))
}
