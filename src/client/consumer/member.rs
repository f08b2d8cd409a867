//! The task that keeps a consumer in its group: it joins, leads when told to, and heartbeats.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest,
};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};
use zurau_wire::ids::{Generation, TopicName, TopicPartition};
use zurau_wire::protocol::{self, ErrorCode, StrBytes};

use super::assignor::{Sizes, Wish};
use super::embedded::{self, PROTOCOL_TYPE};
use super::group::Seat;
use super::{Assignor, ConsumerConfig, ConsumerError, Receipt};
use crate::cluster::{Cluster, ClusterError, Topics};
use crate::coordinator::Coordinator;

/// How long trouble with the coordinator lasts before the caller hears of it.
const QUIET_PATIENCE: Duration = Duration::from_secs(5);
/// How soon a topic that does not exist is looked for again.
const MISSING_TOPIC_INTERVAL: Duration = Duration::from_millis(500);

pub enum Subscription {
    Topics(Vec<TopicName>),
    /// Every topic that passes the test, now or later.
    Matching(Box<dyn Fn(&str) -> bool + Send + Sync>),
}

/// What the task tells its consumer.
pub(super) enum News {
    Assigned(Seat, Vec<TopicPartition>),
    /// The task rejoins once the receipt is used or dropped, and so after the last commit.
    Revoked(Receipt),
    Delayed(ClusterError),
    Failed(ConsumerError),
}

/// When the consumer last returned from `poll`. `None` while it is in there.
pub(super) type AwaySince = Arc<Mutex<Option<Instant>>>;

pub(super) struct Member {
    cluster: Cluster,
    config: Arc<ConsumerConfig>,
    subscription: Subscription,
    coordinator: Coordinator,
    news: mpsc::Sender<News>,
    away_since: AwaySince,
    seat: Seat,
    wish: Wish,
    /// For the leader: the topics of all members, and the sizes by which it shared them out.
    led: Option<(Vec<TopicName>, Sizes)>,
}

impl Member {
    pub fn new(
        cluster: Cluster,
        config: Arc<ConsumerConfig>,
        group: &str,
        subscription: Subscription,
        news: mpsc::Sender<News>,
        away_since: AwaySince,
    ) -> Self {
        let coordinator = Coordinator::of_group(cluster.clone(), group, QUIET_PATIENCE);
        let instance_id = config.group_instance_id.as_ref().map(protocol::text);
        let (seat, wish) = (Seat { instance_id, ..Seat::outside() }, Wish::default());
        Self { cluster, config, subscription, coordinator, news, away_since, seat, wish, led: None }
    }

    /// Runs until the consumer stops listening, and then leaves the group.
    pub async fn run(mut self) {
        let news = self.news.clone();
        tokio::select! {
            Err(error) = self.take_part() => drop(news.send(News::Failed(error)).await),
            () = news.closed() => {}
        }
        self.leave().await;
    }

    async fn take_part(&mut self) -> Result<Infallible, ConsumerError> {
        loop {
            match self.join().await {
                Ok(()) => {}
                Err(ConsumerError::Cluster(error)) => {
                    self.recover(error).await?;
                    continue;
                }
                Err(error) => return Err(error),
            }
            let _ =
                self.news.send(News::Assigned(self.seat.clone(), self.wish.owned.clone())).await;
            self.stay().await?;

            let (receipt, mut done) = oneshot::channel();
            let _ = self.news.send(News::Revoked(receipt)).await;
            while timeout(self.config.heartbeat_interval, &mut done).await.is_err() {
                // Whatever the answer, the next step is to join; until then the session must last.
                let _ = self.heartbeat().await;
            }
        }
    }

    /// Does what an error calls for before the next attempt, unless it is final.
    async fn recover(&mut self, error: ClusterError) -> Result<(), ClusterError> {
        match error.code() {
            Some(ErrorCode::RebalanceInProgress | ErrorCode::IllegalGeneration) => {}
            Some(ErrorCode::UnknownMemberId) => self.seat.member_id = StrBytes::default(),
            _ if error.is_retriable() => {
                let _ = self.news.try_send(News::Delayed(error));
                sleep(self.config.retry_backoff).await;
            }
            _ => return Err(error),
        }
        Ok(())
    }

    async fn join(&mut self) -> Result<(), ConsumerError> {
        self.wish.topics = self.subscribed().await?;
        self.coordinator.allow_hold(self.config.max_poll_interval);
        let joined = self.request_seat().await?;
        self.seat.generation = Generation(joined.generation_id);
        self.led = None;
        let is_leader = joined.leader == joined.member_id;
        let shares = if is_leader { self.lead(joined).await? } else { Vec::new() };
        let request = SyncGroupRequest::default()
            .with_group_id(self.coordinator.id())
            .with_generation_id(self.seat.generation.0)
            .with_member_id(self.seat.member_id.clone())
            .with_group_instance_id(self.seat.instance_id.clone())
            .with_assignments(shares);
        let synced = self.coordinator.call(&request, |response| response.error_code).await?;
        self.wish.owned = embedded::read_share(&synced.assignment)?;
        self.wish.generation = self.seat.generation;
        Ok(())
    }

    async fn request_seat(&mut self) -> Result<JoinGroupResponse, ClusterError> {
        let protocols = self.config.assignors.iter().map(|&assignor| {
            JoinGroupRequestProtocol::default()
                .with_name(protocol::text(assignor.protocol()))
                .with_metadata(embedded::write_wish(&self.wish, assignor))
        });
        let mut request = JoinGroupRequest::default()
            .with_group_id(self.coordinator.id())
            .with_session_timeout_ms(self.config.session_timeout.as_millis() as i32)
            .with_rebalance_timeout_ms(self.config.max_poll_interval.as_millis() as i32)
            .with_group_instance_id(self.seat.instance_id.clone())
            .with_protocol_type(protocol::text(PROTOCOL_TYPE))
            .with_protocols(protocols.collect());
        // The first answer only hands out an id to ask again with.
        let id_required = ErrorCode::MemberIdRequired.code();
        loop {
            request.member_id = self.seat.member_id.clone();
            let joined = self.coordinator.call(&request, |response| {
                if response.error_code == id_required { 0 } else { response.error_code }
            });
            let joined = joined.await?;
            self.seat.member_id = joined.member_id.clone();
            if joined.error_code != id_required {
                return Ok(joined);
            }
        }
    }

    async fn lead(
        &mut self,
        JoinGroupResponse { protocol_name, mut members, .. }: JoinGroupResponse,
    ) -> Result<Vec<SyncGroupRequestAssignment>, ConsumerError> {
        let assignor = protocol_name.and_then(|name| name.parse::<Assignor>().ok());
        let assignor = assignor.ok_or(ClusterError::from(ErrorCode::InconsistentGroupProtocol))?;
        // Static members first and by their lasting names, so that a restart moves nothing.
        members.sort_by_key(|member| {
            let instance = member.group_instance_id.clone();
            (instance.is_none(), instance, member.member_id.clone())
        });
        let wishes = members.iter().map(|member| embedded::read_wish(&member.metadata));
        let wishes = wishes.collect::<Result<Vec<_>, _>>()?;
        let topics: BTreeSet<_> = wishes.iter().flat_map(|wish| &wish.topics).cloned().collect();
        let topics = Vec::from_iter(topics);
        let sizes = self.sizes(Topics::Named(&topics)).await?;
        let shares = members.into_iter().zip(assignor.assign(&wishes, &sizes));
        self.led = Some((topics, sizes));
        let entries = shares.map(|(member, share)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(member.member_id)
                .with_assignment(embedded::write_share(&share))
        });
        Ok(entries.collect())
    }

    /// Heartbeats until it is time to join again.
    async fn stay(&mut self) -> Result<(), ClusterError> {
        let (mut beaten, mut looked) = (Instant::now(), Instant::now());
        loop {
            let missing =
                self.led.as_ref().is_some_and(|(topics, sizes)| topics.len() > sizes.len());
            let look_interval =
                if missing { MISSING_TOPIC_INTERVAL } else { self.config.metadata_max_age };
            let next_look = looked + look_interval.max(self.config.retry_backoff);
            let next_beat = beaten + self.config.heartbeat_interval;
            tokio::time::sleep_until(next_beat.min(next_look)).await;
            if next_look < next_beat {
                looked = Instant::now();
                if self.topics_changed().await.unwrap_or(false) {
                    return Ok(());
                }
                continue;
            }
            beaten = Instant::now();
            if let Err(error) = self.heartbeat().await {
                let passing = error.is_retriable();
                self.recover(error).await?;
                if !passing {
                    return Ok(());
                }
            }
        }
    }

    /// A consumer that has stopped polling gives up its seat instead.
    async fn heartbeat(&mut self) -> Result<(), ClusterError> {
        let away = self.away_since.lock().map(|since| since.elapsed());
        if away > Some(self.config.max_poll_interval) {
            self.leave().await;
            return Err(ErrorCode::UnknownMemberId.into());
        }
        let request = HeartbeatRequest::default()
            .with_group_id(self.coordinator.id())
            .with_generation_id(self.seat.generation.0)
            .with_member_id(self.seat.member_id.clone())
            .with_group_instance_id(self.seat.instance_id.clone());
        self.coordinator.allow_hold(Duration::ZERO);
        self.coordinator.call(&request, |response| response.error_code).await.map(drop)
    }

    /// A static member stays until its session ends, as does one whose farewell is lost.
    async fn leave(&mut self) {
        let member_id = std::mem::take(&mut self.seat.member_id);
        if member_id.is_empty() || self.seat.instance_id.is_some() {
            return;
        }
        let request = LeaveGroupRequest::default()
            .with_group_id(self.coordinator.id())
            .with_members(vec![MemberIdentity::default().with_member_id(member_id)]);
        let farewell = self.coordinator.call(&request, |response| response.error_code);
        let _ = timeout(QUIET_PATIENCE, farewell).await;
    }

    async fn topics_changed(&self) -> Result<bool, ClusterError> {
        if self.subscribed().await? != self.wish.topics {
            return Ok(true);
        }
        let Some((topics, sizes)) = &self.led else { return Ok(false) };
        Ok(self.sizes(Topics::Named(topics)).await? != *sizes)
    }

    async fn subscribed(&self) -> Result<BTreeSet<TopicName>, ClusterError> {
        match &self.subscription {
            Subscription::Topics(topics) => {
                if self.config.allow_auto_create_topics {
                    self.sizes(Topics::CreatedIfMissing(topics)).await?;
                }
                Ok(topics.iter().cloned().collect())
            }
            Subscription::Matching(test) => {
                let hidden =
                    |topic: &TopicName| topic.is_internal() && self.config.exclude_internal_topics;
                let all = self.sizes(Topics::All).await?.into_keys();
                Ok(all.filter(|topic| test(topic) && !hidden(topic)).collect())
            }
        }
    }

    async fn sizes(&self, topics: Topics<'_>) -> Result<Sizes, ClusterError> {
        let topics = self.cluster.metadata(topics).await?.topics.into_iter();
        Ok(topics.filter_map(|(name, found)| Some((name, found.ok()?.len() as i32))).collect())
    }
}
