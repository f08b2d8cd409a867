//! All replicas of this broker, and the controller's three requests that change them.
//!
//! The requests take turns, and each first passes the [`ControllerFence`]. A controller sends each
//! request only once, so one that needs ZooKeeper waits for it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{try_join, try_join3};
use indexmap::IndexMap;
use itertools::Itertools;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{MutexGuard, mpsc};
use zurau_wire::config::{LiveSettings, TopicConfigs, keys};
use zurau_wire::ids::{
    Address, BrokerEpoch, BrokerId, LeaderEpoch, Offset, TopicId, TopicIncarnation, TopicName,
    TopicPartition,
};
use zurau_wire::protocol::{ErrorCode, InterBrokerVersion};
use zurau_zk::{ConfigEntity, StoredTopic, TopicAssignment, Versioned};

use super::fetch::{FetchServer, Fetched};
use super::fetcher::{FetcherManager, FetcherTask};
use super::isr_writer::IsrWriter;
use super::partition::{Context, Counters, Partition, RoleChange};
use crate::quota::ReplicationThrottle;
use crate::replication::decision::Event;
use crate::replication::metadata::{MetadataCache, MetadataUpdate};
use crate::replication::platform::{Platform, ReplicaLog, Slice};
use crate::replication::rules::control::{ControllerFence, Disposal, LogEvidence, RequestOrigin};
use crate::replication::rules::doubt::LogReport;
use crate::replication::rules::fetch::{Fetch, SessionRequest};
use crate::replication::rules::leader::LeaderAndIsr;
use crate::replication::rules::replica::{Acks, Replica};
use crate::replication::rules::topic_id::{TopicIdEvidence, TopicIdVerdict};

/// A log line takes longer than a change of role. So for more partitions than this, the lines are
/// written once all have their roles.
const MANY_ROLES: usize = 1000;

/// One result for each partition of a request, in its order.
type Outcomes<T = ()> = Vec<Result<T, ErrorCode>>;
type PartitionsOfTopic<P> = IndexMap<i32, Arc<Partition<P>>>;
type StoredTopics = BTreeMap<TopicName, StoredTopic>;
/// For the partitions whose topic id the request changes.
type TopicIdVerdicts = HashMap<TopicPartition, TopicIdVerdict>;

/// One partition of a LeaderAndIsr request.
pub struct LeaderAndIsrPartition {
    pub partition: TopicPartition,
    pub topic_id: Option<TopicId>,
    pub state: LeaderAndIsr,
    /// Whether the replica cannot be lying in a log directory that is offline.
    pub is_new: bool,
}

/// One partition of a StopReplica request.
pub struct StopReplicaPartition {
    pub partition: TopicPartition,
    /// `None` if the request is meant for any epoch.
    pub leader_epoch: Option<LeaderEpoch>,
    pub delete: bool,
}

/// One partition of the response to LeaderAndIsr.
pub struct LeaderAndIsrOutcome {
    pub outcome: Result<(), ErrorCode>,
    pub report: Option<LogReport>,
}

pub struct ReplicaManager<P: Platform> {
    context: Arc<Context<P>>,
    topic_configs: Arc<TopicConfigs>,
    /// Those that the controller has named since this broker started.
    partitions: RwLock<IndexMap<TopicName, PartitionsOfTopic<P>>>,
    /// Held throughout each change of roles, so that those happen one at a time.
    fetchers: Mutex<FetcherManager<P>>,
    fetch_server: FetchServer<P>,
    /// Held while a request of the controller is carried out.
    pub fence: tokio::sync::Mutex<ControllerFence>,
}

impl<P: Platform> ReplicaManager<P> {
    /// The caller runs the ISR writer as a task, and each fetcher that it then receives.
    pub fn new(
        platform: P,
        me: BrokerId,
        settings: Arc<LiveSettings>,
        topic_configs: Arc<TopicConfigs>,
        metadata: Arc<MetadataCache>,
    ) -> (Arc<Self>, IsrWriter<P>, mpsc::UnboundedReceiver<FetcherTask<P>>) {
        let (new_tasks, fetchers) = mpsc::unbounded_channel();
        let (current, (isr_work, work)) = (settings.current(), mpsc::unbounded_channel());
        let throttle = |rate| ReplicationThrottle::new(settings.clone(), rate);
        let context = Arc::new(Context {
            platform,
            me,
            metadata,
            level: InterBrokerVersion::of(&current),
            max_lag: current.millis(keys::REPLICA_LAG_TIME_MAX_MS),
            reads_from_followers: current.fetch_from_same_rack(),
            isr_work,
            isr_writing: Default::default(),
            leader_throttle: throttle(keys::LEADER_REPLICATION_THROTTLED_RATE),
            follower_throttle: throttle(keys::FOLLOWER_REPLICATION_THROTTLED_RATE),
            counters: Counters::default(),
            role_watchers: Mutex::default(),
        });
        let manager = Self {
            fetchers: Mutex::new(FetcherManager::new(context.clone(), settings, new_tasks)),
            fetch_server: FetchServer::new(context.clone(), &current),
            partitions: RwLock::default(),
            fence: Default::default(),
            context: context.clone(),
            topic_configs,
        };
        (Arc::new(manager), IsrWriter { context, work }, fetchers)
    }

    fn platform(&self) -> &P {
        &self.context.platform
    }

    /// A replica on this broker, or the error that tells a client where it stands.
    pub fn partition(&self, topic: &str, index: i32) -> Result<Arc<Partition<P>>, ErrorCode> {
        if let Some(partition) = self.partitions.read().get(topic).and_then(|all| all.get(&index)) {
            return Ok(partition.clone());
        }
        if self.context.metadata.view().partition(topic, index).is_none() {
            return Err(ErrorCode::UnknownTopicOrPartition);
        }
        let id = TopicName::new(topic).map(|topic| topic.partition(index));
        Err(match id {
            Ok(id) if self.platform().is_offline(&id) => ErrorCode::KafkaStorageError,
            _ => ErrorCode::NotLeaderOrFollower,
        })
    }

    pub fn get(&self, id: &TopicPartition) -> Result<Arc<Partition<P>>, ErrorCode> {
        self.partition(&id.topic, id.partition)
    }

    /// The newest leader that this broker has heard of, as a replica or through UpdateMetadata.
    pub fn current_leader(&self, topic: &str, index: i32) -> (Option<BrokerId>, LeaderEpoch) {
        let as_replica = self.partition(topic, index).ok().map(|partition| {
            partition.inspect(|replica| {
                let me = replica.leader().ok().map(|_| self.context.me);
                (me.or(replica.leader_followed_in(replica.epoch())), replica.epoch())
            })
        });
        let view = self.context.metadata.view();
        let in_view = view.partition(topic, index).map(|it| (it.leader, it.leader_epoch));
        let newest = as_replica.into_iter().chain(in_view).max_by_key(|&(_, epoch)| epoch);
        newest.unwrap_or((None, LeaderEpoch::NONE))
    }

    pub fn all(&self) -> Vec<Arc<Partition<P>>> {
        self.partitions.read().values().flat_map(IndexMap::values).cloned().collect()
    }

    pub fn log(&self, id: &TopicPartition) -> Option<Arc<P::Log>> {
        self.platform().log(id)
    }

    pub fn counters(&self) -> &Counters {
        &self.context.counters
    }

    /// Yields every leader epoch in which this broker leads a partition of the topic, and every
    /// end of its leadership, in order, and before any truncation that follows.
    pub fn watch_roles(&self, topic: TopicName) -> mpsc::UnboundedReceiver<RoleChange> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.context.role_watchers.lock().push((topic, sender));
        receiver
    }

    /// Appends one batch now, if this broker leads (since `epoch`, if that is given). The future
    /// gives its last offset if it is committed in time; the append stands even if nobody waits.
    pub fn append(
        &self,
        id: &TopicPartition,
        batch: <P::Log as ReplicaLog>::Batch,
        acks: Acks,
        epoch: Option<LeaderEpoch>,
        timeout: Duration,
    ) -> impl Future<Output = Result<Offset, ErrorCode>> + use<P> {
        let pending = self.get(id).and_then(|partition| {
            partition.append(&mut [batch], acks, epoch).pop().expect("one outcome for each batch")
        });
        let (context, deadline) = (self.context.clone(), self.platform().now() + timeout);
        async move {
            let pending = pending?;
            let offset = pending.appended.last_offset;
            tokio::select! {
                biased;
                committed = pending => committed.map(|()| offset),
                () = context.platform.sleep_until(deadline) => Err(ErrorCode::RequestTimedOut),
            }
        }
    }

    /// Answers once `min_bytes` are there, `max_wait` is over, or `interruption` completes.
    /// `may_read` is asked before each read, because a session can outlast a permission.
    pub async fn fetch(
        &self,
        fetch: Fetch,
        may_read: impl Fn(&str) -> Result<(), ErrorCode>,
        interruption: impl Future<Output = ()>,
    ) -> Result<Fetched<Slice<P>>, ErrorCode> {
        let find = |id: &TopicPartition| may_read(&id.topic).and_then(|()| self.get(id));
        self.fetch_server.serve(fetch, find, interruption).await
    }

    /// Prepares a fetch that had a topic id which this broker does not know.
    ///
    /// A session holds partitions by name, and its reader does not repeat a partition that has not
    /// moved. So such a fetch gets no session, or fails because it has lost the one that it had.
    /// Its reader then names every partition in each fetch, until the id is known.
    pub fn do_without_session(&self, fetch: &mut Fetch) {
        fetch.max_wait = Duration::ZERO;
        if fetch.session.is_incremental() {
            self.fetch_server.close_session(fetch.session.id);
        } else {
            fetch.session.epoch = SessionRequest::CLOSE;
        }
    }

    /// A follower's connection has closed: what it reported over it is no longer evidence.
    pub fn follower_disconnected(&self, follower: BrokerId, session_id: i32) {
        self.fetch_server.close_session(session_id);
        self.all().iter().for_each(|partition| partition.follower_disconnected(follower));
    }

    /// Gives logs their topic's current settings: those of one topic, or of all.
    pub fn reconfigure(&self, topic: Option<&TopicName>) {
        for log in self.platform().logs() {
            let name = &log.partition().topic;
            if topic.is_none_or(|topic| topic == name) {
                log.set_config(self.topic_configs.get(name));
            }
        }
    }

    /// Gives up the replicas in log directories that have failed. Blocks.
    pub fn drop_offline(&self) {
        // A LeaderAndIsr that is under way may yet add a replica whose directory has just failed.
        drop(self.fetchers.lock());
        let offline = self.all().into_iter().filter(|it| self.platform().is_offline(it.id()));
        self.forget(&offline.map(|partition| partition.id().clone()).collect_vec());
    }

    /// Ends the fetchers for good, so that a broker that is stopping cannot rejoin an ISR.
    pub fn stop_following(&self) {
        self.platform().block_in_place(|| self.fetchers.lock().close());
    }

    /// Stops every replica, failing the produces that still wait.
    pub fn shutdown(&self) {
        self.stop_following();
        self.platform().block_in_place(|| self.all().iter().for_each(Partition::stop));
    }

    // The controller's requests.

    async fn admit(
        &self,
        origin: RequestOrigin,
        own_epoch: BrokerEpoch,
    ) -> Result<MutexGuard<'_, ControllerFence>, ErrorCode> {
        let mut fence = self.fence.lock().await;
        fence.admit(origin, own_epoch).inspect_err(|error| {
            let epoch = origin.controller_epoch;
            tracing::warn!("ignored a request from controller epoch {epoch}: {error}");
        })?;
        Ok(fence)
    }

    async fn retry<T, F>(&self, attempt: impl Fn() -> F) -> Result<T, ErrorCode>
    where
        F: Future<Output = zurau_zk::Result<T>>,
    {
        let purpose = "carry out the controller's request";
        self.context.retry(purpose, attempt).await.ok_or(ErrorCode::BrokerNotAvailable)
    }

    /// Makes each replica a leader or a follower. `leaders` has the addresses of the live leaders.
    pub async fn leader_and_isr(
        &self,
        origin: RequestOrigin,
        own_epoch: BrokerEpoch,
        partitions: &[LeaderAndIsrPartition],
        leaders: &HashMap<BrokerId, Address>,
    ) -> Result<Vec<LeaderAndIsrOutcome>, ErrorCode> {
        let fence = self.admit(origin, own_epoch).await?;
        let (topics, verdicts) = self.retry(|| self.read_new_topics(partitions)).await?;
        self.platform().request_checkpoint();
        Ok(self.platform().block_in_place(|| {
            let (mut fetchers, mut new_ids) = (self.fetchers.lock(), Vec::new());
            let mut unrecorded = Vec::new();
            let outcomes = partitions.iter().map(|given| {
                let LeaderAndIsrPartition { partition: id, state, .. } = given;
                let verdict = verdicts.get(id).copied().unwrap_or(TopicIdVerdict::Use);
                let allowed = self.check_verdict(given, verdict);
                let partition = match allowed.and_then(|()| self.open(given, &topics, &fence)) {
                    Ok(partition) => partition,
                    Err(error) => return LeaderAndIsrOutcome { outcome: Err(error), report: None },
                };
                if let (Some(topic_id), TopicIdVerdict::Store | TopicIdVerdict::Replace) =
                    (given.topic_id, verdict)
                {
                    new_ids.push((partition.log().clone(), topic_id));
                }
                // A controller whose level differs from the last one's gives or takes ids without
                // a new leader epoch.
                let has_other_id = partition.set_topic_id(given.topic_id);
                let live_leader = state.leader.filter(|it| leaders.contains_key(it));
                let (outcome, events) = partition.take_role(state, live_leader);
                unrecorded.extend(events.into_iter().map(|event| (id, event)));
                if partitions.len() <= MANY_ROLES {
                    unrecorded.drain(..).for_each(|(id, event)| self.context.record(id, event));
                }
                let report = partition.report(state);
                let followed = partition.inspect(|it| it.leader_followed_in(state.epoch));
                let followed = followed.and_then(|leader| Some((leader, leaders.get(&leader)?)));
                if outcome != Err(ErrorCode::StaleControllerEpoch)
                    || (has_other_id && followed.is_some())
                {
                    fetchers.remove(id);
                    if let Some((leader, address)) = followed {
                        fetchers.add(partition, state.epoch, leader, address);
                    }
                }
                LeaderAndIsrOutcome { outcome, report }
            });
            let outcomes = outcomes.collect();
            fetchers.dispatch();
            drop(fetchers);
            unrecorded.into_iter().for_each(|(id, event)| self.context.record(id, event));
            // This syncs, so the replicas take their roles first.
            self.platform().store_topic_ids(&new_ids);
            outcomes
        }))
    }

    /// The error for a replica whose log is not to be used under the given topic id.
    fn check_verdict(
        &self,
        LeaderAndIsrPartition { partition: id, topic_id, state, .. }: &LeaderAndIsrPartition,
        verdict: TopicIdVerdict,
    ) -> Result<(), ErrorCode> {
        match (verdict, topic_id) {
            (TopicIdVerdict::Outdated, _) => Err(ErrorCode::UnknownTopicId),
            (TopicIdVerdict::Refuse { logs }, Some(given)) => {
                tracing::warn!(
                    "{id}: this replica is offline, because its log has topic id {logs} and the \
                     topic has {given}. If the log is of this topic, remove its \
                     partition.metadata; if not, move its folder away. Then restart the broker"
                );
                // Only this error makes a Java controller elect another replica.
                let is_leader = state.leader == Some(self.context.me);
                Err(if is_leader {
                    ErrorCode::KafkaStorageError
                } else {
                    ErrorCode::InconsistentTopicId
                })
            }
            _ => Ok(()),
        }
    }

    /// Reads the topics of the replicas that are not simply changing roles. The name may have been
    /// used before: a log of an earlier topic is set aside, and the settings are read anew, because
    /// a topic's creation sends no change notification.
    async fn read_new_topics(
        &self,
        partitions: &[LeaderAndIsrPartition],
    ) -> zurau_zk::Result<(StoredTopics, TopicIdVerdicts)> {
        let is_known = |given: &&LeaderAndIsrPartition| {
            let continues = |it: &Replica| !it.is_idle() && given.state.epoch >= it.epoch();
            let keeps_id =
                |it: &Partition<P>| given.topic_id.is_none_or(|id| it.topic_id() == Some(id));
            !given.is_new
                && self.get(&given.partition).is_ok_and(|it| it.inspect(continues) && keeps_id(&it))
        };
        let unknown = partitions.iter().filter(|it| !is_known(it)).collect_vec();
        let new = unknown.iter().map(|it| it.partition.clone()).collect_vec();
        if new.is_empty() {
            return Ok(Default::default());
        }
        let platform = self.platform();
        platform.checkpoint().await?;
        let stored = platform.stored_topics(&topics_of(&new)).await?;
        let verdicts = platform.block_in_place(|| {
            let is_earlier = |id: &&TopicPartition| {
                let both = stored.get(&id.topic).zip(self.incarnation_of(id));
                both.is_some_and(|(topic, ours)| topic.incarnation.differs_from(ours))
            };
            self.remove_logs(&[], &new.iter().filter(is_earlier).cloned().collect_vec());
            self.compare_topic_ids(&unknown, &stored)
        });
        let topics = topics_of(new.iter().filter(|id| platform.log(id).is_none()));
        let entities = topics.iter().cloned().map(ConfigEntity::Topic).collect_vec();
        let mut settings = platform.configs_if_readable(&entities).await?;
        for (topic, entity) in topics.iter().zip(&entities) {
            match settings.remove(entity) {
                Some(None) => self.topic_configs.set_unreadable(topic),
                found => {
                    self.topic_configs.set_overrides(topic, found.flatten().unwrap_or_default())
                }
            };
        }
        Ok((stored, verdicts))
    }

    /// Takes out of service the logs that must not be used under the given topic ids. Blocks.
    fn compare_topic_ids(
        &self,
        partitions: &[&LeaderAndIsrPartition],
        topics: &StoredTopics,
    ) -> TopicIdVerdicts {
        let (mut verdicts, mut refused, mut replaced) = (HashMap::new(), Vec::new(), Vec::new());
        for LeaderAndIsrPartition { partition: id, topic_id, state, is_new } in partitions {
            let Some(given) = *topic_id else { continue };
            let evidence = TopicIdEvidence {
                given,
                log_id: self.log(id).and_then(|log| log.topic_id()),
                log_incarnation: self.incarnation_of(id),
                topic: topics.get(&id.topic),
                is_new: *is_new,
                is_in_isr: state.isr.contains(&self.context.me),
            };
            let verdict = evidence.verdict();
            match verdict {
                TopicIdVerdict::Refuse { .. } => refused.push(id.clone()),
                TopicIdVerdict::Replace => replaced.push(id.clone()),
                _ => {}
            }
            verdicts.insert(id.clone(), verdict);
        }
        self.forget(&refused);
        // A log that cannot be set aside is closed or offline, and so cannot be opened either.
        self.remove_logs(&[], &replaced);
        verdicts
    }

    /// Finds a replica, or makes one, with a new log if there is none. Blocks.
    fn open(
        &self,
        LeaderAndIsrPartition { partition: id, state, is_new, .. }: &LeaderAndIsrPartition,
        topics: &StoredTopics,
        fence: &ControllerFence,
    ) -> Result<Arc<Partition<P>>, ErrorCode> {
        if id.partition < 0 || !state.replicas.contains(&self.context.me) {
            return Err(ErrorCode::UnknownTopicOrPartition);
        }
        if let Ok(partition) = self.get(id) {
            let is_online = !self.platform().is_offline(id);
            return is_online.then_some(partition).ok_or(ErrorCode::KafkaStorageError);
        }
        let topic = topics.get(&id.topic).ok_or(ErrorCode::UnknownTopicOrPartition)?;
        let incarnation = topic.incarnation;
        let was_missing = self.log(id).is_none();
        let log = self.platform().get_or_create_log(id, self.topic_configs.get(&id.topic), *is_new);
        let log = log.and_then(|log| log.set_topic_incarnation(incarnation).map(|()| log));
        let log = log.map_err(|error| {
            tracing::warn!("{id}: this replica is offline: {error}");
            ErrorCode::KafkaStorageError
        })?;
        // A controller that takes over cannot tell which replicas are new, but no disk can have
        // lost the log of a topic that was created while this process ran.
        if was_missing && !fence.is_older_than_process(topic) {
            log.end_doubt();
        }
        // A change of settings may have passed the log by while it was being created.
        log.set_config(self.topic_configs.get(&id.topic));
        let partition = Partition::new(log, incarnation, self.context.clone());
        let mut partitions = self.partitions.write();
        partitions.entry(id.topic.clone()).or_default().insert(id.partition, partition.clone());
        Ok(partition)
    }

    /// Stops replicas from leading or following, and deletes the logs of some.
    pub async fn stop_replica(
        &self,
        origin: RequestOrigin,
        own_epoch: BrokerEpoch,
        partitions: &[StopReplicaPartition],
    ) -> Result<Outcomes, ErrorCode> {
        let _turn = self.admit(origin, own_epoch).await?;
        let check = |it: &StopReplicaPartition| match self.get(&it.partition) {
            Ok(partition) => partition.inspect(|replica| replica.check_stop(it.leader_epoch)),
            Err(_) => Ok(()),
        };
        let mut outcomes = partitions.iter().map(check).collect_vec();
        let (mut stopped, mut deleted, mut deletions) = (Vec::new(), Vec::new(), Vec::new());
        for (it, outcome) in partitions.iter().zip(&mut outcomes).filter(|(_, it)| it.is_ok()) {
            if it.delete {
                deleted.push(it.partition.clone());
                deletions.push(outcome);
            } else {
                stopped.push(it.partition.clone());
            }
        }
        for id in self.platform().block_in_place(|| self.stop(&stopped)) {
            self.context.record(id, Event::ReplicaStopped);
        }
        if !deleted.is_empty() {
            for (outcome, deletion) in deletions.into_iter().zip(self.delete(&deleted).await?) {
                *outcome = deletion;
            }
        }
        Ok(outcomes)
    }

    /// Deletes the logs that the controller has asked for, if ZooKeeper agrees.
    async fn delete(&self, ids: &[TopicPartition]) -> Result<Outcomes, ErrorCode> {
        let disposals = self.retry(|| self.dispose_of(ids, true)).await?;
        // Once this is confirmed the name may be used again. Kafka's controller does nothing to
        // fence an ISR write that is still on its way.
        drop(self.context.isr_writing.lock().await);
        let outcomes = ids.iter().zip(disposals).map(|(id, disposal)| {
            if disposal? == Disposal::Keep {
                self.context.record(id, Event::DeletionRefused);
                return Err(ErrorCode::StaleControllerEpoch);
            }
            Ok(())
        });
        Ok(outcomes.collect())
    }

    /// Updates the metadata cache, and drops what the broker was never told to drop.
    pub async fn update_metadata(
        &self,
        origin: RequestOrigin,
        own_epoch: BrokerEpoch,
        mut update: MetadataUpdate,
    ) -> Result<(), ErrorCode> {
        let mut fence = self.admit(origin, own_epoch).await?;
        if fence.may_have_missed_updates(origin) {
            let deleted = self.retry(|| self.deleted_meanwhile(&update)).await?;
            update.partitions.extend(deleted.into_iter().map(|id| (id, None)));
        }
        let unassigned = update.unassigned(self.context.me).filter(|id| self.log(id).is_some());
        let unassigned = unassigned.cloned().collect_vec();
        self.context.metadata.update(update);
        if !unassigned.is_empty() {
            self.retry(|| self.dispose_of(&unassigned, false)).await?;
        }
        Ok(())
    }

    /// The partitions in the metadata cache that an update does not name, and that no longer exist.
    async fn deleted_meanwhile(
        &self,
        update: &MetadataUpdate,
    ) -> zurau_zk::Result<Vec<TopicPartition>> {
        let mut unnamed = self.context.metadata.view().unnamed_by(update);
        if !unnamed.is_empty() {
            self.platform().checkpoint().await?;
            let topics = self.platform().stored_topics(&topics_of(&unnamed)).await?;
            unnamed.retain(|id| {
                let lacks = |it: &Versioned<TopicAssignment>| !it.value.contains_key(&id.partition);
                topics.get(&id.topic).is_none_or(|it| it.assignment.as_ref().is_some_and(lacks))
            });
        }
        Ok(unnamed)
    }

    /// Compares every log with ZooKeeper, for what the controller decided while this broker was
    /// away. That must come before it registers, or a new topic could elect the log of an old one.
    pub async fn prepare_registration(&self, ended: BrokerEpoch) -> zurau_zk::Result<()> {
        let (platform, mut fence) = (self.platform(), self.fence.lock().await);
        fence.registration_ended(ended);
        let mut noted = platform.orphans().await?;
        let held = platform.logs().into_iter().map(|log| log.partition().clone());
        let ids =
            held.chain(noted.iter().filter(|id| platform.is_offline(id)).cloned()).collect_vec();
        let disposals = ids.iter().zip(self.dispose_of(&ids, false).await?);
        // Only the note tells a later controller that a log which stays is a former replica.
        let staying =
            disposals.filter(|(_, it)| matches!(it, Err(_) | Ok(Disposal::KeepWhileInIsr)));
        let staying: BTreeSet<_> = staying.map(|(id, _)| id).collect();
        noted.retain(|id| !staying.contains(id));
        // If its topic is being deleted, no controller will stop it.
        let staying = staying.into_iter().cloned().collect_vec();
        platform.block_in_place(|| self.stop(&staying));
        let (elected, ()) =
            try_join(platform.controller_epoch(), platform.forget_orphans(&noted)).await?;
        fence.controller_elected(elected.unwrap_or_default());
        Ok(())
    }

    /// Deletes, sets aside or keeps each log, as ZooKeeper's present state justifies.
    async fn dispose_of(
        &self,
        ids: &[TopicPartition],
        is_requested: bool,
    ) -> zurau_zk::Result<Outcomes<Disposal>> {
        let (platform, me, names) = (self.platform(), self.context.me, topics_of(ids));
        platform.checkpoint().await?;
        // A mark matters only to a deletion that the controller has asked for.
        let marked = platform.deletions_among(if is_requested { &names } else { &[] });
        let (marked, topics, noted) =
            try_join3(marked, platform.stored_topics(&names), platform.orphans()).await?;
        let noted = BTreeSet::from_iter(noted);
        let assigns = |topics: &StoredTopics, id: &TopicPartition| {
            let assignment = topics.get(&id.topic).and_then(|it| it.assignment.as_ref());
            let replicas = assignment.and_then(|it| it.value.get(&id.partition));
            replicas.is_some_and(|it| it.replicas.contains(&me))
        };
        let is_assigned = |id: &TopicPartition| assigns(&topics, id) && !noted.contains(id);
        // The ISR matters only for these, and a broker may have thousands of others.
        let doubtful = ids.iter().filter(|id| !is_requested && !is_assigned(id));
        let doubtful = doubtful.cloned().collect_vec();
        let states = platform.partition_states(&doubtful).await?;
        // The controller may have assigned a dropped replica again before it changed that ISR.
        let reread = match topics_of(&doubtful) {
            names if names.is_empty() => StoredTopics::new(),
            names => platform.stored_topics(&names).await?,
        };

        let decide = |id: &TopicPartition| {
            let evidence = LogEvidence {
                incarnation: self.incarnation_of(id),
                topic: if assigns(&reread, id) { &reread } else { &topics }.get(&id.topic),
                is_marked_for_deletion: marked.binary_search(&id.topic).is_ok(),
                is_noted_as_orphan: noted.contains(id),
                is_in_isr: states.get(id).is_some_and(|it| it.value.isr.contains(&me)),
            };
            let disposal = evidence.disposal(me, id.partition, is_requested);
            if let (Disposal::Keep, Some(topic), Some(log)) =
                (disposal, evidence.topic, self.log(id))
                && evidence.incarnation != Some(topic.incarnation)
                // A log with another id may be of an earlier topic, and must not pass for this one's.
                && topic.id.is_none_or(|id| log.topic_id().is_none_or(|logs| logs == id))
            {
                // A failure takes the log directory offline, which is reported by itself.
                let _ = log.set_topic_incarnation(topic.incarnation);
            }
            disposal
        };
        Ok(platform.block_in_place(|| {
            let disposals = ids.iter().map(|id| (id, decide(id))).collect_vec();
            let with = |wanted| {
                disposals
                    .iter()
                    .filter(|(_, it)| *it == wanted)
                    .map(|&(id, _)| id.clone())
                    .collect_vec()
            };
            let failed = self.remove_logs(&with(Disposal::Delete), &with(Disposal::SetAside));
            let outcome = |&(id, disposal): &(&TopicPartition, _)| {
                if failed.contains(id) { Err(ErrorCode::KafkaStorageError) } else { Ok(disposal) }
            };
            disposals.iter().map(outcome).collect()
        }))
    }

    /// Which topic a log belongs to, if it says so. Blocks.
    fn incarnation_of(&self, id: &TopicPartition) -> Option<TopicIncarnation> {
        self.get(id).ok().map(|it| it.incarnation).or_else(|| self.log(id)?.topic_incarnation())
    }

    /// Deletes some logs and sets others aside. Returns those for which that failed. Blocks.
    fn remove_logs(
        &self,
        deleted: &[TopicPartition],
        strays: &[TopicPartition],
    ) -> BTreeSet<TopicPartition> {
        let (platform, ids) = (self.platform(), [deleted, strays].concat());
        let held = deleted.iter().filter(|id| self.log(id).is_some()).collect_vec();
        self.forget(&ids);
        let outcomes =
            platform.delete_logs(deleted).into_iter().chain(platform.set_logs_aside(strays));
        let failed = ids.into_iter().zip(outcomes).filter(|(_, outcome)| outcome.is_err());
        let failed: BTreeSet<_> = failed.map(|(id, _)| id).collect();
        for id in held.into_iter().filter(|id| !failed.contains(id)) {
            self.context.record(id, Event::ReplicaDeleted);
        }
        failed
    }

    /// Returns those of the replicas that exist. Blocks.
    fn stop<'a>(&self, ids: &'a [TopicPartition]) -> Vec<&'a TopicPartition> {
        let mut fetchers = self.fetchers.lock();
        ids.iter().for_each(|id| fetchers.remove(id));
        let stopped = ids.iter().filter(|id| self.get(id).map(|it| it.stop()).is_ok()).collect();
        fetchers.dispatch();
        stopped
    }

    /// Stops replicas, and makes them unknown to clients. Blocks.
    fn forget(&self, ids: &[TopicPartition]) {
        let stopped = self.stop(ids);
        let mut partitions = self.partitions.write();
        for id in stopped {
            if let Some(topic) = partitions.get_mut(&id.topic) {
                topic.swap_remove(&id.partition);
                if topic.is_empty() {
                    partitions.swap_remove(&id.topic);
                }
            }
        }
    }
}

pub(super) fn topics_of<'a>(ids: impl IntoIterator<Item = &'a TopicPartition>) -> Vec<TopicName> {
    ids.into_iter().map(|id| id.topic.clone()).sorted().dedup().collect()
}
