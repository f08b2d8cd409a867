//! The group coordinators of this broker, as its handlers see them.

use std::collections::BTreeSet;
use std::sync::Arc;

use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::{TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::{Compression, Marker};

use super::{GroupCommits, GroupCoordinator, GroupSettings, Listing};
use crate::coordinator::{CoordinatorHandle, CoordinatorManager, Producer, Setup};
use crate::replication::{Acks, MetadataCache, ReplicaManager};

#[derive(Clone)]
pub struct Groups {
    manager: Arc<CoordinatorManager<GroupCoordinator>>,
    settings: GroupSettings,
}

impl Groups {
    pub fn start(
        settings: &Settings,
        replicas: Arc<ReplicaManager>,
        metadata: Arc<MetadataCache>,
    ) -> Self {
        let group_settings = GroupSettings::new(settings);
        let needs_all = settings.get(keys::OFFSETS_COMMIT_REQUIRED_ACKS) == -1;
        let codec = settings.get(keys::OFFSETS_TOPIC_COMPRESSION_CODEC);
        let setup = Setup {
            replicas,
            settings: group_settings.clone(),
            runner: Box::new(|never, _| match never {}),
            resumes_when_committed: false,
            load_buffer: settings.get(keys::OFFSETS_LOAD_BUFFER_SIZE) as usize,
            compression: Compression::ALL[codec as usize],
            acks: if needs_all { Acks::All } else { Acks::Leader },
            write_timeout: settings.millis(keys::OFFSETS_COMMIT_TIMEOUT_MS),
        };
        let mut deletions = metadata.watch_deletions();
        let manager = CoordinatorManager::start(TopicName::consumer_offsets(), metadata, setup);
        let coordinators = manager.clone();
        tokio::spawn(async move {
            while let Some(deleted) = deletions.recv().await {
                drop_deleted(coordinators.handles(), deleted);
            }
        });
        Self { manager, settings: group_settings }
    }

    pub fn settings(&self) -> &GroupSettings {
        &self.settings
    }

    pub fn coordinator(
        &self,
        group: &str,
    ) -> Result<CoordinatorHandle<GroupCoordinator>, ErrorCode> {
        self.manager.coordinator(group)
    }

    /// Every group here, and an error if a load leaves the list incomplete.
    pub async fn list(&self) -> (Vec<Listing>, Result<(), ErrorCode>) {
        let (mut groups, mut completeness) = (Vec::new(), Ok(()));
        for handle in self.manager.handles() {
            if handle.is_loaded() {
                // A coordinator that has just resigned has no groups.
                groups.extend(handle.call(|groups, _| groups.list()).await.unwrap_or_default());
            } else {
                completeness = Err(ErrorCode::CoordinatorLoadInProgress);
            }
        }
        (groups, completeness)
    }

    /// The commits of every group here whose coordinator has loaded.
    pub async fn commits(&self) -> Vec<GroupCommits> {
        let mut commits = Vec::new();
        for handle in self.manager.handles().into_iter().filter(CoordinatorHandle::is_loaded) {
            commits.extend(handle.call(|groups, _| groups.commits()).await.unwrap_or_default());
        }
        commits
    }

    /// Writes a marker into a partition of `__consumer_offsets`, and fails as a partition would.
    pub async fn end_transaction(
        &self,
        partition: i32,
        producer: Producer,
        marker: Marker,
    ) -> Result<(), ErrorCode> {
        // Waiting out a load would hold up the markers of other transactions. The sender retries.
        let handle = self.manager.handle(partition).filter(|handle| handle.is_loaded());
        let handle = handle.ok_or(ErrorCode::NotLeaderOrFollower)?;
        match handle
            .ask(move |groups, _, reply| groups.end_transaction(producer, marker, reply))
            .await
        {
            Err(ErrorCode::NotCoordinator) => Err(ErrorCode::NotLeaderOrFollower),
            written => written,
        }
    }
}

/// Tells each coordinator in a task of its own, so that one that is loading delays no other.
fn drop_deleted(handles: Vec<CoordinatorHandle<GroupCoordinator>>, deleted: Vec<TopicPartition>) {
    let deleted = Arc::new(BTreeSet::from_iter(deleted));
    for handle in handles {
        let deleted = deleted.clone();
        tokio::spawn(
            async move { handle.call(move |groups, _| groups.drop_deleted(&deleted)).await },
        );
    }
}
