//! Notifications are sequential znodes that announce a change. The controller reads and deletes
//! those of ISR changes and failed log directories. Every broker reads those of settings and ACLs,
//! through a [`NotificationListener`].

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::select_all;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use zookeeper_client::CreateMode::PersistentSequential;

use crate::admin::PartitionList;
use crate::error::skip_malformed;
use crate::read::parse_json;
use crate::write::{Operation, to_json};
use crate::{BrokerId, Result, TopicPartition, Watch, Zookeeper, paths};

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

/// How long a notification stays for other brokers to read.
const KEPT_MS: i64 = 15 * 60 * 1000;

/// Follows folders of notifications that every broker reads, such as `/config/changes`. It must be
/// opened again after the session ends, or after a call fails or is cancelled.
pub(crate) struct NotificationListener {
    pub session: Zookeeper,
    folders: &'static [&'static str],
    watches: Vec<Watch>,
    /// The paths and creation times of the notifications that were read and still exist.
    seen: BTreeMap<String, i64>,
}

impl NotificationListener {
    /// Waits for a session, and skips the notifications that exist already.
    pub async fn open(zookeeper: &Zookeeper, folders: &'static [&'static str]) -> Result<Self> {
        let session = zookeeper.session().await?;
        let mut listener = Self { session, folders, watches: Vec::new(), seen: BTreeMap::new() };
        listener.read().await?;
        Ok(listener)
    }

    /// Waits for a change, and returns the decoded new notifications without duplicates.
    pub async fn next<T: Ord>(&mut self, decode: fn(&str, &[u8]) -> Result<T>) -> Result<Vec<T>> {
        let fired: Vec<_> = self.watches.drain(..).map(|watch| Box::pin(watch.fired())).collect();
        select_all(fired).await;
        let unseen = self.read().await?;
        let named = unseen.iter().filter_map(|(path, data)| skip_malformed(decode(path, data)));
        Ok(named.collect::<BTreeSet<T>>().into_iter().collect())
    }

    /// Watches again, and gives the path and data of each notification not seen yet.
    async fn read(&mut self) -> Result<Vec<(String, Vec<u8>)>> {
        let mut present = BTreeSet::new();
        for folder in self.folders {
            self.watches.push(self.session.watch_children(folder).await?);
            let names = self.session.list(folder).await?.unwrap_or_default();
            present.extend(names.iter().map(|name| format!("{folder}/{name}")));
        }
        self.seen.retain(|path, _| present.remove(path));
        let new = Vec::from_iter(present);
        let read: Vec<(String, (Vec<u8>, i64))> = (self.session)
            .get_each(&new, String::clone, |_, data, stat| Ok((data.to_vec(), stat.ctime)))
            .await?;
        self.seen.extend(read.iter().map(|(path, (_, created_ms))| (path.clone(), *created_ms)));
        self.purge().await?;
        Ok(read.into_iter().map(|(path, (data, _))| (path, data)).collect())
    }

    /// Deletes the notifications that are old by ZooKeeper's own clock, as the newest one shows it.
    async fn purge(&self) -> Result<()> {
        let now_ms = self.seen.values().copied().max().unwrap_or_default();
        let old = self.seen.iter().filter(|&(_, created_ms)| now_ms - created_ms > KEPT_MS);
        let old = old.map(|(path, _)| path.clone()).collect();
        self.session.unfenced().delete_each(old).await
    }
}
