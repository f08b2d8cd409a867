//! The platform on which a simulated broker runs the product's replication: simulated time, its
//! host's disk, the simulated ZooKeeper, and connections over the simulated network.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::join;
use kafka_protocol::messages::FetchRequest;
use tokio::sync::oneshot;
use zurau_broker::controller::machine::{INELIGIBLE_REPLICA, IsrProposal, ProposedTopic};
use zurau_broker::replication::platform::{
    FetcherId, IsrChangeRequest, LeaderConnection, Platform, ReadRange, ReplicaLog,
};
use zurau_broker::replication::rules::alter_partition::ControllerAnswer;
use zurau_broker::replication::rules::fetch::EpochEnd;
use zurau_broker::replication::rules::fetcher::{
    Answers, EpochQuery, FetchResponse, FetchedRecords,
};
use zurau_broker::replication::rules::leader::IsrChange;
use zurau_broker::replication::{Decision, Fetch, Reader};
use zurau_storage::{Read, ReadError, StorageError};
use zurau_wire::config::TopicConfig;
use zurau_wire::ids::{
    BrokerId, ControllerEpoch, LeaderEpoch, Offset, TopicId, TopicName, TopicPartition,
};
use zurau_wire::protocol::{ErrorCode, since};
use zurau_zk::{ConfigEntity, EntityConfig, PartitionState, StateOutcome, StoredTopic, Versioned};

use super::Broker;
use crate::Sabotage;
use crate::checks::Anomaly;
use crate::disk::{Batches, Disk, Log};
use crate::network::{Node, Straggling};
use crate::scheduler::{self, instant, random, sleep};
use crate::world::World;
use crate::zookeeper::Znodes;

type Stored<T = ()> = Result<T, StorageError>;
type Answered<T = ()> = zurau_zk::Result<T>;

pub struct Simulated {
    pub me: BrokerId,
    pub world: Rc<World>,
}

impl Simulated {
    fn disk(&self) -> &Disk {
        &self.world.hosts[&self.me].disk
    }

    async fn ask<T>(&self, request: impl Fn(&mut Znodes) -> T) -> Answered<T> {
        Ok(self.world.ask_zookeeper(self.me, request).await)
    }

    fn broker(&self) -> Rc<Broker> {
        self.world.broker(self.me).expect("it runs")
    }

    /// The change as it leaves this broker, by either way.
    fn proposed(
        &self,
        IsrChangeRequest { partition: id, change, .. }: &IsrChangeRequest,
    ) -> IsrChange {
        let (world, mut change) = (&self.world, change.clone());
        world.note("ISR proposed", format_args!("by {} for {id}: {change:?}", self.me));
        if let Some(topic) = world.zookeeper.read().assignments.get(&id.topic)
            && world.is_sabotaged(Sabotage::IsrAdmission)
        {
            change.isr = topic.value.get(&id.partition).cloned().unwrap_or_default().replicas;
        }
        change
    }

    fn remove_logs(&self, ids: &[TopicPartition], how: &'static str) -> Vec<Stored> {
        let is_registering = self.world.broker(self.me).is_some_and(|it| it.is_registering.get());
        let remove = |id: &TopicPartition| {
            if self.disk().remove(id)? {
                self.world.note(how, format_args!("{id} on {}", self.me));
                if is_registering {
                    self.world.ledgers.dropped(self.me, id);
                }
            }
            Ok(())
        };
        ids.iter().map(remove).collect()
    }
}

impl Platform for Simulated {
    type Log = Log;
    type Connection = Connection;

    fn now(&self) -> Instant {
        instant()
    }

    async fn sleep_until(&self, deadline: Instant) {
        scheduler::sleep_until(deadline).await;
    }

    fn block_in_place<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }

    fn record(&self, decision: &Decision) {
        self.world.ledgers.touch(decision.partition);
        self.world.note_decision(self.me, decision);
    }

    fn log(&self, id: &TopicPartition) -> Option<Arc<Log>> {
        self.disk().get(id).filter(|log| log.is_online())
    }

    fn logs(&self) -> Vec<Arc<Log>> {
        self.disk().all().into_iter().filter(|log| log.is_online()).collect()
    }

    fn is_offline(&self, id: &TopicPartition) -> bool {
        self.disk().get(id).is_some_and(|log| !log.is_online())
    }

    fn get_or_create_log(
        &self,
        id: &TopicPartition,
        config: Arc<TopicConfig>,
        is_new: bool,
    ) -> Stored<Arc<Log>> {
        self.disk().get_or_create(id, config, is_new, self.world.zookeeper.read().births[&id.topic])
    }

    fn delete_logs(&self, ids: &[TopicPartition]) -> Vec<Stored> {
        self.remove_logs(ids, "replica deleted")
    }

    fn set_logs_aside(&self, ids: &[TopicPartition]) -> Vec<Stored> {
        self.remove_logs(ids, "log set aside")
    }

    fn store_topic_ids(&self, ids: &[(Arc<Log>, TopicId)]) {
        for (log, id) in ids.iter().filter(|(log, _)| log.is_online()) {
            log.topic_id.set(Some(*id));
        }
    }

    async fn read_from_disk(
        &self,
        log: &Arc<Log>,
        range: ReadRange,
    ) -> Result<Read<Batches>, ReadError> {
        let read = log.read(range);
        sleep(random(1..=10)).await;
        read
    }

    fn sync_in_background(&self, log: &Arc<Log>) -> oneshot::Receiver<Stored> {
        let (sender, synced) = oneshot::channel();
        drop(sender.send(log.sync()));
        synced
    }

    async fn catch_up(&self) -> Answered {
        self.ask(|_| ()).await
    }

    async fn checkpoint(&self) -> Answered {
        self.ask(|_| ()).await
    }

    /// The simulated brokers are told of a rollback, and need not detect it.
    fn request_checkpoint(&self) {}

    async fn stored_topics(
        &self,
        names: &[TopicName],
    ) -> Answered<BTreeMap<TopicName, StoredTopic>> {
        self.ask(|it| {
            names.iter().filter_map(|name| Some((name.clone(), it.topic(name)?))).collect()
        })
        .await
    }

    async fn configs_if_readable(
        &self,
        _: &[ConfigEntity],
    ) -> Answered<BTreeMap<ConfigEntity, Option<EntityConfig>>> {
        self.ask(|_| BTreeMap::new()).await
    }

    async fn partition_states(
        &self,
        ids: &[TopicPartition],
    ) -> Answered<HashMap<TopicPartition, Versioned<PartitionState>>> {
        if ids.is_empty() { Ok(HashMap::new()) } else { self.ask(|it| it.states_of(ids)).await }
    }

    async fn controller_epoch(&self) -> Answered<Option<ControllerEpoch>> {
        self.ask(|it| Some(it.controller_epoch)).await
    }

    async fn deletions_among(&self, names: &[TopicName]) -> Answered<Vec<TopicName>> {
        self.ask(|it| names.iter().filter(|&name| it.deletions.contains(name)).cloned().collect())
            .await
    }

    async fn orphans(&self) -> Answered<Vec<TopicPartition>> {
        self.ask(|it| {
            it.orphans
                .keys()
                .filter(|(broker, _)| *broker == self.me)
                .map(|(_, id)| id.clone())
                .collect()
        })
        .await
    }

    async fn forget_orphans(&self, ids: &[TopicPartition]) -> Answered {
        self.ask(|it| it.orphans.retain(|(broker, id), _| *broker != self.me || !ids.contains(id)))
            .await
    }

    async fn write_isr_changes(&self, changes: &[IsrChangeRequest]) -> Answered<Vec<StateOutcome>> {
        let (broker, mut outcomes) = (self.broker(), Vec::new());
        for request @ IsrChangeRequest { partition: id, incarnation, .. } in changes {
            let is_withdrawal = broker.level.has_alter_partition();
            let kind = if is_withdrawal { "ISR change withdrawn" } else { "ISR written by leader" };
            self.world.note(kind, format_args!("by {} for {id}", self.me));
            let (write, session) = (self.proposed(request).as_write(id), broker.session.get());
            let is_same_topic = |znodes: &Znodes| {
                znodes.topic(&id.topic).is_some_and(|it| it.incarnation == *incarnation)
            };
            let attempt = |znodes: &mut Znodes| {
                let fits = znodes.state(id).is_some_and(|found| write.only_changes_isr_of(found));
                if !(fits && is_same_topic(znodes)) {
                    return Ok(false);
                } else if znodes.brokers.get(&self.me).is_none_or(|(_, owner)| *owner != session) {
                    return Err(zurau_zk::Error::NotRegistered);
                }
                Ok(znodes.write_state(&write))
            };
            let was_written = self.ask(attempt).await??;
            let read_back = |znodes: &mut Znodes| {
                let is_gone = !was_written && !is_same_topic(znodes);
                if is_gone { StateOutcome::Gone } else { znodes.outcome(&write, was_written) }
            };
            outcomes.push(self.ask(read_back).await?);
        }
        Ok(outcomes)
    }

    async fn announce_isr_changes(&self, ids: &[TopicPartition]) -> Answered {
        self.ask(|znodes| ids.iter().for_each(|id| znodes.announce_isr_change(id))).await
    }

    async fn alter_partitions(
        &self,
        changes: &[IsrChangeRequest],
    ) -> Result<Vec<ControllerAnswer>, String> {
        let (world, me, broker) = (&self.world, self.me, self.broker());
        let controller = broker.metadata.view().controller.ok_or("no controller is known")?;
        // Only the versions with topic ids have broker epochs.
        let all_have_ids = changes.iter().all(|it| it.topic_id.is_some());
        let is_by_id = all_have_ids && broker.level.has_topic_ids();
        let proposals = Vec::from_iter(changes.iter().map(|request| {
            let change = self.proposed(request);
            let by_name = ProposedTopic::Name(request.partition.topic.clone());
            IsrProposal {
                topic: request.topic_id.filter(|_| is_by_id).map_or(by_name, ProposedTopic::Id),
                partition: request.partition.partition,
                incarnation: Some(request.incarnation),
                leader_epoch: change.epoch,
                version: change.version,
                isr: change.members().map(|(id, epoch)| (id, epoch.filter(|_| is_by_id))).collect(),
                is_recovering: false,
            }
        }));
        let epoch = broker.epoch.get();
        let alter = async move |to: Rc<Broker>| to.alter_partitions(me, epoch, proposals).await;
        let answers = world.call(broker.node(), controller, Straggling::Possible, alter).await;
        let answers = answers.unwrap_or_else(|error| vec![Err(error); changes.len()]);
        for (IsrChangeRequest { partition: id, .. }, answer) in changes.iter().zip(&answers) {
            let kind = match answer {
                Ok(_) => "ISR written by controller",
                Err(INELIGIBLE_REPLICA) => "ISR change refused",
                Err(_) => "ISR change failed",
            };
            world.note(kind, format_args!("{me} for {id}: {answer:?}"));
        }
        Ok(answers)
    }

    async fn connect(&self, fetcher: &FetcherId) -> Result<Connection, ErrorCode> {
        let (world, me) = (self.world.clone(), self.me);
        Ok(Connection { world, me, leader: fetcher.leader, session_id: 0 })
    }
}

/// From a follower to its leader.
pub struct Connection {
    world: Rc<World>,
    me: BrokerId,
    leader: BrokerId,
    session_id: i32,
}

impl Connection {
    async fn call<T: 'static>(
        &self,
        request: impl AsyncFnOnce(Rc<Broker>) -> T + 'static,
    ) -> Result<T, ErrorCode> {
        let request = async move |leader| Ok(request(leader).await);
        self.world.call(Node::Broker(self.me), self.leader, Straggling::Possible, request).await
    }

    fn epoch_to_send(&self, epoch: LeaderEpoch) -> Option<LeaderEpoch> {
        Some(epoch).filter(|_| !self.world.is_sabotaged(Sabotage::LeaderEpochCheck))
    }
}

impl LeaderConnection<Batches> for Connection {
    type Error = ErrorCode;

    async fn epoch_ends(
        &mut self,
        queries: &[EpochQuery],
    ) -> Result<Answers<Option<EpochEnd>>, ErrorCode> {
        let queries = Vec::from_iter(queries.iter().filter_map(|it| {
            Some((it.partition.clone(), it.last_epoch?, self.epoch_to_send(it.current_epoch)))
        }));
        self.call(async move |leader| {
            let answer = |(id, asked, current)| {
                let end = leader.replicas.get(&id).and_then(|it| it.end_of_epoch(asked, current));
                (id, end)
            };
            queries.into_iter().map(answer).collect()
        })
        .await
    }

    async fn log_ranges(
        &mut self,
        partitions: &[(TopicPartition, LeaderEpoch)],
    ) -> Result<Answers<(Offset, Offset)>, ErrorCode> {
        let queries =
            Vec::from_iter(partitions.iter().map(|(id, it)| (id.clone(), self.epoch_to_send(*it))));
        let reader = Reader::Follower(self.me);
        self.call(async move |leader| {
            let answer = |(id, epoch)| {
                let range = leader.replicas.get(&id).and_then(|partition| {
                    partition.inspect(|replica| replica.check_reader(&reader, epoch))?;
                    let offsets = partition.log().offsets();
                    Ok((offsets.log_start, offsets.log_end))
                });
                (id, range)
            };
            queries.into_iter().map(answer).collect()
        })
        .await
    }

    async fn fetch(
        &mut self,
        mut fetch: Fetch,
        interruption: impl Future<Output = ()>,
    ) -> Result<Result<FetchResponse<Batches>, ErrorCode>, ErrorCode> {
        let epochs = Vec::from_iter(fetch.partitions.iter().map(|(id, it)| (id.clone(), it.epoch)));
        for (_, position) in &mut fetch.partitions {
            position.epoch = position.epoch.and_then(|epoch| self.epoch_to_send(epoch));
        }
        let follower = self.world.broker(self.me).expect("it runs");
        if fetch.uses_topic_ids
            && follower.level.version_of::<FetchRequest>() >= since::FETCH_REPLICA_STATE
        {
            fetch.broker_epoch = Some(follower.epoch.get());
        }
        let (interrupt, interrupted) = oneshot::channel();
        let response = {
            let serve = async move |leader: Rc<Broker>| {
                let is_stale =
                    |(id, epoch): &&(_, _)| leader.leads(id).is_some_and(|it| Some(it) > *epoch);
                let stale = Vec::from_iter(epochs.iter().filter(is_stale).map(|(id, _)| id));
                let response = serve(&leader, fetch, interrupted).await?;
                if let Some((id, _)) =
                    response.partitions.iter().find(|(id, it)| it.is_ok() && stale.contains(&id))
                {
                    leader
                        .world
                        .fail(Anomaly::StaleFollowerServed, format!("{id} by {}", leader.id));
                }
                Ok(response)
            };
            let mut call = pin!(self.call(serve));
            tokio::select! {
                biased;
                response = &mut call => response?,
                () = interruption => {
                    let (from, to) = (Node::Broker(self.me), Node::Broker(self.leader));
                    let follow_up = self.world.network.cross(from, to);
                    join(call, follow_up.map(|_| interrupt.send(()))).await.0?
                }
            }
        };
        self.session_id = response.as_ref().map_or(self.session_id, |it| it.session_id);
        Ok(response)
    }
}

/// The leader's side of a fetch.
async fn serve(
    leader: &Broker,
    mut fetch: Fetch,
    interrupted: oneshot::Receiver<()>,
) -> Result<FetchResponse<Batches>, ErrorCode> {
    let is_unknown = |id| leader.metadata.view().topic_name(id).is_none();
    let unknown = fetch.partitions.extract_if(.., |(_, it)| it.topic_id.is_some_and(is_unknown));
    let unknown = Vec::from_iter(unknown.map(|(id, _)| (id, Err(ErrorCode::UnknownTopicId))));
    if !unknown.is_empty() {
        leader.world.note("topic id unknown", format_args!("to {}", leader.id));
        leader.replicas.do_without_session(&mut fetch);
    }
    let fetched = leader.replicas.fetch(fetch, |_| Ok(()), interrupted.map(drop)).await?;
    let partitions = fetched.partitions.into_iter().map(|it| {
        if it.outcome.as_ref().is_ok_and(|it| it.diverging_epoch.is_some()) {
            leader.world.note("diverging epoch", format_args!("in {}", it.partition));
        }
        let records = it.outcome.map(|it| FetchedRecords {
            diverging_epoch: it.diverging_epoch,
            high_watermark: it.read.offsets.high_watermark,
            log_start: it.read.offsets.log_start,
            records: it.read.slice.unwrap_or_default(),
        });
        (it.partition, records)
    });
    Ok(FetchResponse {
        session_id: fetched.session_id,
        partitions: partitions.chain(unknown).collect(),
    })
}

impl Drop for Connection {
    fn drop(&mut self) {
        let (me, session_id) = (self.me, self.session_id);
        // Without power, nothing tells the leader that the connection is gone.
        if let Some(leader) =
            self.world.broker(self.leader).filter(|_| self.world.hosts[&me].has_power.get())
        {
            leader.process.clone().spawn(async move {
                leader.world.network.cross(Node::Broker(me), leader.node()).await;
                leader.replicas.follower_disconnected(me, session_id);
            });
        }
    }
}
