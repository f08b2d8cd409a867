//! Carries out the controller's orders, as `server::handlers::orders` and `replica::control` do.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use itertools::Itertools;

use super::{Broker, Replica};
use crate::controller::machine::{Message, Metadata, Role};
use crate::ids::{BrokerId, BrokerInfo, TopicPartition};
use crate::protocol::ErrorCode;
use crate::replica::fence::Provenance;
use crate::replica::{Leadership, MetadataUpdate, PartitionMetadata};
use crate::simulation::disk::Log;
use crate::simulation::zookeeper::Znodes;

impl Broker {
    /// Returns the replicas that it deleted as it was told.
    pub(super) async fn obey(
        self: &Rc<Self>,
        controller: BrokerId,
        order: Provenance,
        message: &Message,
    ) -> Result<Vec<TopicPartition>, ErrorCode> {
        // Until the broker has registered, its listeners accept nothing.
        if self.epoch.get().0 < 0 {
            return Err(ErrorCode::NetworkException);
        }
        let mut fence = self.fence.lock().await;
        fence.admit(order, self.epoch.get())?;
        match message {
            Message::LeaderAndIsr { roles, leaders } => self.appoint(roles, leaders).await,
            Message::UpdateMetadata(metadata) => {
                self.update(update(controller, metadata), fence.may_have_missed_updates(order))
                    .await;
                self.informed_as.set(order.broker_epoch.expect("every order has one"));
            }
            Message::StopReplica { partitions, delete: true, .. } => {
                return Ok(self.delete(partitions).await);
            }
            Message::StopReplica { partitions, delete: false, .. } => {
                for replica in partitions.iter().filter_map(|id| self.replica(id).ok()) {
                    self.world.trace(format_args!("{} stops {}", self.id, replica.id));
                    replica.stop();
                }
            }
        }
        Ok(Vec::new())
    }

    async fn appoint(self: &Rc<Self>, roles: &[Role], leaders: &[BrokerInfo]) {
        let logs = &self.world.hosts[&self.id].logs;
        if roles.iter().any(|role| !logs.borrow().contains_key(&role.partition)) {
            // The time that it takes to read a new topic's settings.
            self.world.ask_zookeeper(self.id, |_| ()).await;
        }
        for Role { partition: id, assignment, state, .. } in roles {
            let leadership = Leadership {
                leader: state.value.leader,
                epoch: state.value.leader_epoch,
                controller_epoch: state.value.controller_epoch,
                replicas: assignment.replicas.clone(),
                isr: state.value.isr.clone(),
                version: state.version,
            };
            let open = || {
                let create = || Rc::new(RefCell::new(Log::new()));
                Replica::new(id.clone(), logs.borrow_mut().entry(id.clone()).or_insert_with(create))
            };
            let replica = self.replicas.borrow_mut().entry(id.clone()).or_insert_with(open).clone();
            let live_leader = leadership.leader.filter(|&id| leaders.iter().any(|it| it.id == id));
            replica.take_role(self, &leadership, live_leader);
        }
    }

    async fn update(&self, mut update: MetadataUpdate, may_have_missed_some: bool) {
        let unnamed = self.view.borrow().unnamed_by(&update);
        if may_have_missed_some && !unnamed.is_empty() {
            let existing = self.world.ask_zookeeper(self.id, |it| it.assignments.clone()).await;
            let exists = |id: &TopicPartition| {
                existing.get(&id.topic).is_some_and(|it| it.value.contains_key(&id.partition))
            };
            update
                .partitions
                .extend(unnamed.into_iter().filter(|id| !exists(id)).map(|id| (id, None)));
        }
        let elsewhere = update.unassigned(self.id);
        let strays = elsewhere.filter(|id| self.replica(id).is_ok()).cloned().collect_vec();
        self.view.borrow_mut().apply(update);
        if !strays.is_empty() {
            self.delete(&strays).await;
        }
    }

    async fn delete(&self, ids: &[TopicPartition]) -> Vec<TopicPartition> {
        let assignments = self.world.ask_zookeeper(self.id, |it| it.lasting_assignments()).await;
        let replicas = |id: &TopicPartition| assignments.get(&id.topic)?.value.get(&id.partition);
        let doomed =
            ids.iter().filter(|id| replicas(id).is_none_or(|it| !it.target().contains(&self.id)));
        let deleted = doomed.inspect(|id| self.delete_log(id)).cloned().collect();
        self.proposal_ended.until(|| self.open_proposals.get() == 0).await;
        deleted
    }

    pub(super) async fn delete_orphans(&self) {
        let read = |znodes: &mut Znodes| {
            let noted = znodes.orphans.keys().filter(|(broker, _)| *broker == self.id);
            let in_sync = |id| znodes.state(id).is_some_and(|it| it.value.isr.contains(&self.id));
            BTreeSet::from_iter(noted.map(|(_, id)| (id.clone(), in_sync(id))))
        };
        for (id, is_in_sync) in self.world.ask_zookeeper(self.id, read).await {
            if !is_in_sync {
                self.delete_log(&id);
                self.world.ledgers.dropped(self.id, &id);
            }
            self.world.ask_zookeeper(self.id, |it| it.orphans.remove(&(self.id, id.clone()))).await;
        }
    }

    fn delete_log(&self, id: &TopicPartition) {
        if let Some(replica) = self.replicas.borrow_mut().remove(id) {
            replica.stop();
        }
        if self.world.hosts[&self.id].logs.borrow_mut().remove(id).is_some() {
            self.world.note("replica deleted", format_args!("{id} on {}", self.id));
            self.world.ledgers.touch(id);
        }
    }
}

fn update(controller: BrokerId, metadata: &Metadata) -> MetadataUpdate {
    let partitions = metadata.partitions.iter().map(|it| {
        let metadata = (!it.deleted).then(|| PartitionMetadata {
            leader: it.state.value.leader,
            leader_epoch: it.state.value.leader_epoch,
            replicas: it.replicas.clone(),
            isr: it.state.value.isr.clone(),
            offline_replicas: it.offline_replicas.clone(),
        });
        (it.partition.clone(), metadata)
    });
    let brokers = metadata.brokers.clone();
    MetadataUpdate { controller: Some(controller), brokers, partitions: partitions.collect() }
}
