//! One-shot watches. Set the watch, then read: no change can fall between the two.
//! `topics_watch.rs` has the only persistent ones.

use zookeeper_client::OneshotWatcher;

use crate::read::if_present;
use crate::{BrokerId, Result, TopicName, TopicPartition, Zookeeper, paths, trace};

/// Something in ZooKeeper that can change.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Controller,
    /// Which brokers are registered.
    Brokers,
    /// One broker's endpoints.
    Registration(BrokerId),
    /// Which topics exist.
    Topics,
    Assignment(TopicName),
    PartitionState(TopicPartition),
    Deletions,
    Reassignments,
    PreferredElections,
    IsrChanges,
    LogDirEvents,
    ConfigChanges,
}

#[derive(Debug)]
pub struct Watch(OneshotWatcher);

impl Watch {
    /// Completes when the subject has changed, or when the session is lost and so it may have.
    pub async fn fired(self) {
        trace::watch_fired(&self.0.changed().await);
    }
}

impl Zookeeper {
    /// Watches a subject, which need not exist yet.
    pub async fn watch(&self, subject: &Subject) -> Result<Watch> {
        match subject {
            Subject::Controller => self.watch_znode(paths::CONTROLLER).await,
            Subject::Brokers => self.watch_children(paths::BROKERS).await,
            Subject::Registration(id) => self.watch_znode(&paths::broker(*id)).await,
            Subject::Topics => self.watch_children(paths::TOPICS).await,
            Subject::Assignment(topic) => self.watch_znode(&paths::topic(topic)).await,
            Subject::PartitionState(id) => self.watch_znode(&paths::partition_state(id)).await,
            Subject::Deletions => self.watch_children(paths::DELETIONS).await,
            Subject::Reassignments => self.watch_znode(paths::REASSIGNMENTS).await,
            Subject::PreferredElections => self.watch_znode(paths::PREFERRED_ELECTIONS).await,
            Subject::IsrChanges => self.watch_children(paths::ISR_CHANGES).await,
            Subject::LogDirEvents => self.watch_children(paths::LOG_DIR_EVENTS).await,
            Subject::ConfigChanges => self.watch_children(paths::CONFIG_CHANGES).await,
        }
    }

    pub(crate) async fn watch_znode(&self, path: &str) -> Result<Watch> {
        let set = self.request(|client| async move { client.check_and_watch_stat(path).await });
        Ok(Watch(set.await?.1))
    }

    pub(crate) async fn watch_children(&self, path: &str) -> Result<Watch> {
        self.request(|client| async move {
            loop {
                if let Some((_, watcher)) = if_present(client.list_and_watch_children(path).await)?
                {
                    return Ok(Watch(watcher));
                }
                if let (None, watcher) = client.check_and_watch_stat(path).await? {
                    return Ok(Watch(watcher));
                }
            }
        })
        .await
    }
}
