//! The task that keeps a consumer in its group, like Java's `ConsumerCoordinator`. It cycles
//! through three states:
//!
//! - Joining: sends JoinGroup and SyncGroup. If it is made the leader, it assigns the partitions.
//! - Stable: heartbeats until the group rebalances, the subscribed topics change, or the consumer
//!   exceeds `max.poll.interval.ms`.
//! - Revoking: keeps heartbeating while the consumer commits its last offsets.
//!
//! An eager member revokes all its partitions before it joins. A cooperative one reads on while it
//! joins, then revokes those that its new assignment lacks, and if there were any, joins again at
//! once. A member that the coordinator has fenced has lost all its partitions.
//!
//! It never rejoins before the consumer has released what is revoked or lost, so the next owner
//! starts from the last commit. A fatal error or a closed consumer ends the task, which leaves the
//! group.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest,
};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};
use zurau_wire::ids::{Generation, TopicName, TopicPartition};
use zurau_wire::protocol::{self, ErrorCode, StrBytes};

use super::assignor::{MemberSubscription, PartitionCounts};
use super::commits::{Reply, Standing};
use super::consumer_protocol::{self, PROTOCOL_TYPE};
use super::group::ConsumerGroupMetadata;
use super::{Assignor, ConsumerConfig, ConsumerError};
use crate::cluster::{Cluster, ClusterError, Topics};
use crate::coordinator::Coordinator;

/// How long a call to the coordinator is retried before the consumer is told of the delay.
const COORDINATOR_RETRY_TIMEOUT: Duration = Duration::from_secs(5);
/// How soon a topic that does not exist is looked for again.
const MISSING_TOPIC_INTERVAL: Duration = Duration::from_millis(500);

pub enum Subscription {
    Topics(Vec<TopicName>),
    /// Every topic that passes the test, now or later.
    Matching(Box<dyn Fn(&str) -> bool + Send + Sync>),
}

/// What the task tells its consumer.
pub(super) enum MemberEvent {
    Assigned(Vec<TopicPartition>),
    /// The task rejoins once the consumer uses or drops the reply, which is after its last commit.
    Revoked(Vec<TopicPartition>, Reply),
    Lost(Vec<TopicPartition>, Reply),
    Delayed(ClusterError),
    Failed(ConsumerError),
}

/// When the consumer last returned from `poll`. `None` while a `poll` is in progress.
pub(super) type LastPoll = Arc<Mutex<Option<Instant>>>;

pub(super) struct Member {
    cluster: Cluster,
    config: Arc<ConsumerConfig>,
    subscription: Subscription,
    coordinator: Coordinator,
    events: mpsc::Sender<MemberEvent>,
    last_poll: LastPoll,
    standing: watch::Sender<Standing>,
    /// Its generation is `NONE` from when the member is fenced until it has joined again.
    group_metadata: ConsumerGroupMetadata,
    /// The partitions that the consumer reads.
    owned: BTreeSet<TopicPartition>,
    /// The subscribed topics, and the last assignment with its generation.
    join_metadata: MemberSubscription,
    /// Set on the leader: all members' topics, and the partition counts that it assigned from.
    assigned_topics: Option<(Vec<TopicName>, PartitionCounts)>,
}

impl Member {
    pub fn new(
        cluster: Cluster,
        config: Arc<ConsumerConfig>,
        group: &str,
        subscription: Subscription,
        events: mpsc::Sender<MemberEvent>,
        last_poll: LastPoll,
        standing: watch::Sender<Standing>,
    ) -> Self {
        let coordinator = Coordinator::of_group(cluster.clone(), group, COORDINATOR_RETRY_TIMEOUT);
        let instance_id = config.group_instance_id.as_ref().map(protocol::text);
        let (group_metadata, join_metadata) = (
            ConsumerGroupMetadata { instance_id, ..ConsumerGroupMetadata::non_member() },
            MemberSubscription::default(),
        );
        Self {
            cluster,
            config,
            subscription,
            coordinator,
            events,
            last_poll,
            standing,
            group_metadata,
            owned: BTreeSet::new(),
            join_metadata,
            assigned_topics: None,
        }
    }

    /// Runs until the consumer stops listening, and then leaves the group.
    pub async fn run(mut self) {
        let events = self.events.clone();
        tokio::select! {
            Err(error) = self.rebalance_loop() => {
                drop(events.send(MemberEvent::Failed(error)).await);
            }
            () = events.closed() => {}
        }
        self.leave().await;
    }

    async fn rebalance_loop(&mut self) -> Result<Infallible, ConsumerError> {
        loop {
            let is_rejoining = !self.owned.is_empty() && !self.is_fenced();
            self.standing.send_modify(|standing| standing.is_rejoining = is_rejoining);
            if !self.owned.is_empty() && self.is_fenced() {
                self.release(MemberEvent::Lost, self.owned.iter().cloned().collect()).await;
            }
            match self.join().await {
                Err(ConsumerError::Cluster(error)) => {
                    self.recover(error).await?;
                    continue;
                }
                other => other?,
            }
            let group_metadata = self.group_metadata.clone();
            self.standing.send_replace(Standing { group_metadata, is_rejoining: false });

            let assignment: BTreeSet<_> = self.join_metadata.owned.iter().cloned().collect();
            let added: Vec<_> = assignment.difference(&self.owned).cloned().collect();
            let revoked: Vec<_> = self.owned.difference(&assignment).cloned().collect();
            self.owned.extend(assignment);
            self.tell(MemberEvent::Assigned(added)).await;
            if !revoked.is_empty() {
                self.release(MemberEvent::Revoked, revoked).await;
                continue;
            }
            self.heartbeat_until_rebalance().await?;
            if !self.config.is_cooperative() && !self.is_fenced() {
                self.release(MemberEvent::Revoked, self.owned.iter().cloned().collect()).await;
            }
        }
    }

    fn is_fenced(&self) -> bool {
        self.group_metadata.generation == Generation::NONE
    }

    /// Waits until the consumer has stopped reading these partitions, and has committed.
    async fn release(
        &mut self,
        event: fn(Vec<TopicPartition>, Reply) -> MemberEvent,
        partitions: Vec<TopicPartition>,
    ) {
        for id in &partitions {
            self.owned.remove(id);
        }
        let (reply, done) = oneshot::channel();
        self.tell(event(partitions, reply)).await;
        self.heartbeat_during(done).await;
    }

    async fn tell(&mut self, event: MemberEvent) {
        let events = self.events.clone();
        self.heartbeat_during(events.send(event)).await;
    }

    /// Keeps the session alive while waiting for a consumer that is busy.
    async fn heartbeat_during(&mut self, wait: impl Future) {
        let mut wait = pin!(wait);
        while timeout(self.config.heartbeat_interval, &mut wait).await.is_err() {
            if let Err(error) = self.heartbeat().await {
                // The next request meets a fatal error again.
                let _ = self.recover(error).await;
            }
        }
    }

    /// Prepares for the next attempt after an error, or returns the error if it is fatal.
    async fn recover(&mut self, error: ClusterError) -> Result<(), ClusterError> {
        match error.code() {
            Some(ErrorCode::RebalanceInProgress) => {}
            Some(ErrorCode::IllegalGeneration) => self.group_metadata.generation = Generation::NONE,
            Some(ErrorCode::UnknownMemberId) => {
                self.group_metadata.member_id = StrBytes::default();
                self.group_metadata.generation = Generation::NONE;
            }
            _ if error.is_retriable() => {
                let _ = self.events.try_send(MemberEvent::Delayed(error));
                sleep(self.config.retry_backoff).await;
            }
            _ => return Err(error),
        }
        Ok(())
    }

    async fn join(&mut self) -> Result<(), ConsumerError> {
        self.join_metadata.topics = self.subscribed().await?;
        self.coordinator.set_extra_timeout(self.config.max_poll_interval);
        let joined = self.join_group().await?;
        self.group_metadata.generation = Generation(joined.generation_id);
        self.assigned_topics = None;
        let is_leader = joined.leader == joined.member_id;
        let assignments =
            if is_leader { self.perform_assignment(joined).await? } else { Vec::new() };
        let request = SyncGroupRequest::default()
            .with_group_id(self.coordinator.id())
            .with_generation_id(self.group_metadata.generation.0)
            .with_member_id(self.group_metadata.member_id.clone())
            .with_group_instance_id(self.group_metadata.instance_id.clone())
            .with_assignments(assignments);
        let synced = self.coordinator.call(&request, |response| response.error_code).await?;
        self.join_metadata.owned = consumer_protocol::read_assignment(&synced.assignment)?;
        self.join_metadata.generation = self.group_metadata.generation;
        Ok(())
    }

    async fn join_group(&mut self) -> Result<JoinGroupResponse, ClusterError> {
        let current = MemberSubscription {
            topics: self.join_metadata.topics.clone(),
            owned: self.owned.iter().cloned().collect(),
            generation: self.group_metadata.generation,
        };
        let protocols = self.config.assignors.iter().map(|&assignor| {
            let told = if assignor == Assignor::Sticky { &self.join_metadata } else { &current };
            let rack = self.config.rack.as_deref();
            JoinGroupRequestProtocol::default()
                .with_name(protocol::text(assignor.protocol()))
                .with_metadata(consumer_protocol::write_subscription(told, assignor, rack))
        });
        let mut request = JoinGroupRequest::default()
            .with_group_id(self.coordinator.id())
            .with_session_timeout_ms(self.config.session_timeout.as_millis() as i32)
            .with_rebalance_timeout_ms(self.config.max_poll_interval.as_millis() as i32)
            .with_group_instance_id(self.group_metadata.instance_id.clone())
            .with_protocol_type(protocol::text(PROTOCOL_TYPE))
            .with_protocols(protocols.collect());
        // A new member first gets `MemberIdRequired`, with the id to use in a second request.
        let id_required = ErrorCode::MemberIdRequired.code();
        loop {
            request.member_id = self.group_metadata.member_id.clone();
            let joined = self.coordinator.call(&request, |response| {
                if response.error_code == id_required { 0 } else { response.error_code }
            });
            let joined = joined.await?;
            self.group_metadata.member_id = joined.member_id.clone();
            if joined.error_code != id_required {
                return Ok(joined);
            }
        }
    }

    async fn perform_assignment(
        &mut self,
        JoinGroupResponse { protocol_name, mut members, .. }: JoinGroupResponse,
    ) -> Result<Vec<SyncGroupRequestAssignment>, ConsumerError> {
        let assignor = protocol_name.and_then(|name| name.parse::<Assignor>().ok());
        let assignor = assignor.ok_or(ClusterError::from(ErrorCode::InconsistentGroupProtocol))?;
        // Static members are sorted by instance id, so that a restart moves no partition.
        members.sort_by_key(|member| {
            let instance = member.group_instance_id.clone();
            (instance.is_none(), instance, member.member_id.clone())
        });
        let subscriptions = members
            .iter()
            .map(|member| consumer_protocol::read_subscription(&member.metadata, assignor));
        let subscriptions = subscriptions.collect::<Result<Vec<_>, _>>()?;
        let topics: BTreeSet<_> =
            subscriptions.iter().flat_map(|join_metadata| &join_metadata.topics).cloned().collect();
        let topics = Vec::from_iter(topics);
        let partition_counts = self.partition_counts(Topics::Named(&topics)).await?;
        let assignments =
            members.into_iter().zip(assignor.assign(&subscriptions, &partition_counts));
        self.assigned_topics = Some((topics, partition_counts));
        let entries = assignments.map(|(member, assignment)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(member.member_id)
                .with_assignment(consumer_protocol::write_assignment(&assignment))
        });
        Ok(entries.collect())
    }

    /// Heartbeats until it is time to join again.
    async fn heartbeat_until_rebalance(&mut self) -> Result<(), ClusterError> {
        let (mut last_heartbeat, mut last_refresh) = (Instant::now(), Instant::now());
        loop {
            let missing = self
                .assigned_topics
                .as_ref()
                .is_some_and(|(topics, partition_counts)| topics.len() > partition_counts.len());
            let refresh_interval =
                if missing { MISSING_TOPIC_INTERVAL } else { self.config.metadata_max_age };
            let next_refresh = last_refresh + refresh_interval.max(self.config.retry_backoff);
            let next_heartbeat = last_heartbeat + self.config.heartbeat_interval;
            tokio::time::sleep_until(next_heartbeat.min(next_refresh)).await;
            if next_refresh < next_heartbeat {
                last_refresh = Instant::now();
                if self.topics_changed().await.unwrap_or(false) {
                    return Ok(());
                }
                continue;
            }
            last_heartbeat = Instant::now();
            if let Err(error) = self.heartbeat().await {
                let retriable = error.is_retriable();
                self.recover(error).await?;
                if !retriable {
                    return Ok(());
                }
            }
        }
    }

    /// Sends a heartbeat, or leaves the group if `max.poll.interval.ms` has been exceeded.
    async fn heartbeat(&mut self) -> Result<(), ClusterError> {
        let since_poll = self.last_poll.lock().map(|since| since.elapsed());
        if since_poll > Some(self.config.max_poll_interval) {
            self.leave().await;
            return Err(ErrorCode::UnknownMemberId.into());
        }
        let request = HeartbeatRequest::default()
            .with_group_id(self.coordinator.id())
            .with_generation_id(self.group_metadata.generation.0)
            .with_member_id(self.group_metadata.member_id.clone())
            .with_group_instance_id(self.group_metadata.instance_id.clone());
        self.coordinator.set_extra_timeout(Duration::ZERO);
        self.coordinator.call(&request, |response| response.error_code).await.map(drop)
    }

    /// Sends LeaveGroup, unless the member is static. If it is lost, the session times out instead.
    async fn leave(&mut self) {
        let member_id = std::mem::take(&mut self.group_metadata.member_id);
        if member_id.is_empty() || self.group_metadata.instance_id.is_some() {
            return;
        }
        let request = LeaveGroupRequest::default()
            .with_group_id(self.coordinator.id())
            .with_members(vec![MemberIdentity::default().with_member_id(member_id)]);
        let leaving = self.coordinator.call(&request, |response| response.error_code);
        let _ = timeout(COORDINATOR_RETRY_TIMEOUT, leaving).await;
    }

    async fn topics_changed(&self) -> Result<bool, ClusterError> {
        if self.subscribed().await? != self.join_metadata.topics {
            return Ok(true);
        }
        let Some((topics, partition_counts)) = &self.assigned_topics else { return Ok(false) };
        Ok(self.partition_counts(Topics::Named(topics)).await? != *partition_counts)
    }

    async fn subscribed(&self) -> Result<BTreeSet<TopicName>, ClusterError> {
        match &self.subscription {
            Subscription::Topics(topics) => {
                if self.config.allow_auto_create_topics {
                    self.partition_counts(Topics::CreatedIfMissing(topics)).await?;
                }
                Ok(topics.iter().cloned().collect())
            }
            Subscription::Matching(test) => {
                let hidden =
                    |topic: &TopicName| topic.is_internal() && self.config.exclude_internal_topics;
                let all = self.partition_counts(Topics::All).await?.into_keys();
                Ok(all.filter(|topic| test(topic) && !hidden(topic)).collect())
            }
        }
    }

    async fn partition_counts(&self, topics: Topics<'_>) -> Result<PartitionCounts, ClusterError> {
        let topics = self.cluster.metadata(topics).await?.topics.into_iter();
        Ok(topics.filter_map(|(name, found)| Some((name, found.ok()?.len() as i32))).collect())
    }
}
