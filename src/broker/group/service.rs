//! The group coordinators of this broker, as its handlers see them.

use std::collections::BTreeSet;
use std::sync::Arc;

use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::{TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::{Compression, Marker};

use super::{GroupCoordinator, GroupId, GroupSettings};
use crate::coordinator::{Producer, Roster, Seat, Setup};
use crate::replication::{Acks, MetadataCache, ReplicaManager};

pub struct Groups {
    roster: Arc<Roster<GroupCoordinator>>,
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
        let roster = Roster::start(TopicName::consumer_offsets(), metadata, setup);
        let seated = roster.clone();
        tokio::spawn(async move {
            while let Some(deleted) = deletions.recv().await {
                drop_deleted(seated.seats(), deleted);
            }
        });
        Self { roster, settings: group_settings }
    }

    pub fn settings(&self) -> &GroupSettings {
        &self.settings
    }

    pub fn coordinator(&self, group: &str) -> Result<Seat<GroupCoordinator>, ErrorCode> {
        self.roster.coordinator(group)
    }

    /// Every group here with its protocol type, and an error if a load leaves the list incomplete.
    pub async fn list(&self) -> (Vec<(GroupId, String)>, Result<(), ErrorCode>) {
        let (mut groups, mut completeness) = (Vec::new(), Ok(()));
        for seat in self.roster.seats() {
            if seat.is_loaded() {
                // A coordinator that has just resigned has no groups.
                groups.extend(seat.call(|groups, _| groups.list()).await.unwrap_or_default());
            } else {
                completeness = Err(ErrorCode::CoordinatorLoadInProgress);
            }
        }
        (groups, completeness)
    }

    /// Writes a marker into a partition of `__consumer_offsets`, and fails as a partition would.
    pub async fn end_transaction(
        &self,
        partition: i32,
        producer: Producer,
        marker: Marker,
    ) -> Result<(), ErrorCode> {
        // Waiting out a load would hold up the markers of other transactions. The sender retries.
        let seat = self.roster.seat(partition).filter(|seat| seat.is_loaded());
        let seat = seat.ok_or(ErrorCode::NotLeaderOrFollower)?;
        match seat
            .ask(move |groups, _, reply| groups.end_transaction(producer, marker, reply))
            .await
        {
            Err(ErrorCode::NotCoordinator) => Err(ErrorCode::NotLeaderOrFollower),
            written => written,
        }
    }
}

/// Each in a task of its own, so that one that is still loading holds up no other.
fn drop_deleted(seats: Vec<Seat<GroupCoordinator>>, deleted: Vec<TopicPartition>) {
    let deleted = Arc::new(BTreeSet::from_iter(deleted));
    for seat in seats {
        let deleted = deleted.clone();
        tokio::spawn(
            async move { seat.call(move |groups, _| groups.drop_deleted(&deleted)).await },
        );
    }
}
