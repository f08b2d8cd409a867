//! Tracks the live brokers, and reacts to startup, failure, controlled shutdown and failed log
//! directories by marking the affected partitions as dirty.

use std::collections::{BTreeMap, BTreeSet};

use zurau_wire::ids::{BrokerEpoch, BrokerId, TopicId, TopicPartition};
use zurau_zk::{Registration, Zxid};

use super::leader_election::Health;
use super::{Controller, Partition, Refusal};
use crate::controller::decision::{Cause, Decision};

/// The registered brokers.
#[derive(Default)]
pub struct Brokers(BTreeMap<BrokerId, Broker>);

/// What is known of a broker in one broker epoch. It is reset when the broker registers again.
struct Broker {
    registration: Registration,
    stopping: bool,
    /// It has answered LeaderAndIsr, and so has reported the replicas that are in doubt.
    has_answered: bool,
    failed_logs: BTreeSet<TopicPartition>,
}

impl Brokers {
    pub fn get(&self, id: BrokerId) -> Option<&Registration> {
        self.0.get(&id).map(|broker| &broker.registration)
    }

    pub fn all(&self) -> impl Iterator<Item = &Registration> {
        self.0.values().map(|broker| &broker.registration)
    }

    pub fn is_live_and_not_stopping(&self, id: BrokerId) -> bool {
        self.0.get(&id).is_some_and(|broker| !broker.stopping)
    }

    pub fn has_answered(&self, id: BrokerId) -> bool {
        self.0.get(&id).is_some_and(|broker| broker.has_answered)
    }

    /// Returns whether this was the broker's first answer.
    pub fn note_answer(&mut self, id: BrokerId) -> bool {
        self.0.get_mut(&id).is_some_and(|it| !std::mem::replace(&mut it.has_answered, true))
    }

    pub fn registered_after(&self, id: BrokerId, write: Zxid) -> bool {
        self.get(id).is_some_and(|registration| registration.epoch.began_after(write))
    }

    pub fn health(&self, replica: BrokerId, id: &TopicPartition, partition: &Partition) -> Health {
        match self.0.get(&replica) {
            None => Health::Gone,
            Some(broker) if broker.failed_logs.contains(id) => Health::LogFailed,
            Some(_) if !partition.assignment.replicas.contains(&replica) => Health::Unassigned,
            Some(_) if partition.reports.is_in_doubt(replica) => Health::InDoubt,
            Some(_) if partition.pending.restarted.contains(&replica) => Health::Restarted,
            Some(broker) if broker.stopping => Health::Stopping,
            Some(_) => Health::Serving,
        }
    }
}

impl Controller {
    pub(super) fn brokers_listed(&mut self, listed: Vec<Registration>) {
        let still_there: BTreeSet<BrokerId> = listed.iter().map(|it| it.info.id).collect();
        let gone = self.brokers.0.extract_if(.., |id, _| !still_there.contains(id));
        for broker in gone.map(|(id, _)| id).collect::<Vec<_>>() {
            self.broker_left(broker);
        }
        for registration in listed {
            let (broker, epoch) = (registration.info.id, registration.epoch);
            match self.brokers.0.get_mut(&broker) {
                None => {
                    self.batch.record(Decision::BrokerJoined { broker, epoch });
                    self.broker_joined(registration);
                }
                // A known id with a new broker epoch means that the broker restarted between two
                // reads.
                Some(known) if known.registration.epoch != epoch => {
                    self.batch.record(Decision::BrokerRestarted { broker, epoch });
                    self.broker_joined(registration);
                    self.broker_restarted(broker);
                }
                Some(known) if known.registration != registration => {
                    known.registration = registration;
                    self.batch.send_full_state(broker);
                }
                Some(_) => {}
            }
        }
    }

    fn broker_left(&mut self, broker: BrokerId) {
        self.batch.record(Decision::BrokerLeft { broker });
        self.batch.disconnect(broker);
        self.orphans.broker_left(broker);
        self.finish_deletions(Vec::from_iter(self.deletions.keys().cloned()));
        for id in self.partitions_on(broker) {
            self.batch.add_update_metadata(&id);
            self.mark_dirty(id, |pending| pending.reread_state = true);
        }
    }

    fn broker_joined(&mut self, registration: Registration) {
        let id = registration.info.id;
        let broker = Broker {
            registration,
            stopping: false,
            has_answered: false,
            failed_logs: BTreeSet::new(),
        };
        self.brokers.0.insert(id, broker);
        self.batch.send_full_state(id);
        for partition in self.partitions_on(id) {
            // A broker deletes its orphans before it registers, so an orphan with this name
            // belonged to an earlier topic.
            self.orphans.remove(id, &partition);
            self.partitions.entry(partition.clone()).and_modify(|it| it.reports.forget(id));
            self.batch.add_update_metadata(&partition);
            self.dirty_partitions.insert(partition);
        }
    }

    fn broker_restarted(&mut self, broker: BrokerId) {
        for id in self.partitions_on(broker) {
            let led = self.partitions[&id].leader() == Some(broker);
            self.mark_dirty(id, |pending| {
                pending.reread_state = true;
                pending.restarted.push(broker);
                if led {
                    // The leader may have lost unflushed records. A new leader epoch lets followers
                    // tell the records that reuse those offsets from the lost ones.
                    pending.options.new_epoch = Some(Cause::Restarted(broker));
                }
            });
        }
    }

    /// Succeeds if this is the broker's present registration.
    pub fn check_broker_epoch(&self, id: BrokerId, epoch: BrokerEpoch) -> Result<(), Refusal> {
        let registration = self.brokers.get(id).ok_or(Refusal::UnknownBroker(id))?;
        if registration.epoch == epoch { Ok(()) } else { Err(Refusal::StaleBrokerEpoch) }
    }

    /// Starts to move leadership off a broker. [`Self::still_led_by`] then tells what is left.
    pub fn shut_down(&mut self, id: BrokerId, epoch: Option<BrokerEpoch>) -> Result<(), Refusal> {
        let broker = self.brokers.0.get_mut(&id).ok_or(Refusal::UnknownBroker(id))?;
        if epoch.is_some_and(|epoch| epoch < broker.registration.epoch) {
            return Err(Refusal::StaleBrokerEpoch);
        }
        broker.stopping = true;
        self.batch.record(Decision::BrokerStopping { broker: id });
        for partition in self.partitions_on(id) {
            if self.partitions[&partition].leader() != Some(id) {
                self.batch.add_stop_replica(id, &partition);
            }
            self.mark_dirty(partition, |pending| pending.reread_state = true);
        }
        Ok(())
    }

    /// The replicated partitions that a broker leads.
    pub fn still_led_by(&self, broker: BrokerId) -> Vec<TopicPartition> {
        let led = self.partitions.iter().filter(|(_, partition)| {
            partition.leader() == Some(broker) && partition.assignment.replicas.len() > 1
        });
        led.map(|(id, _)| id.clone()).collect()
    }

    /// Sends these brokers LeaderAndIsr for all of their partitions. A log directory notification
    /// does not say which replicas failed, but the errors in the response do.
    pub(super) fn log_dirs_failed(&mut self, brokers: &[BrokerId]) {
        for &broker in brokers {
            for partition in self.partitions_on(broker) {
                self.batch.add_leader_and_isr(broker, &partition, false);
            }
        }
    }

    pub(super) fn replicas_failed(
        &mut self,
        id: BrokerId,
        epoch: BrokerEpoch,
        mut partitions: Vec<TopicPartition>,
    ) {
        let Some(broker) = self.brokers.0.get_mut(&id) else { return };
        partitions.retain(|partition| {
            broker.registration.epoch == epoch
                && self.partitions.contains_key(partition)
                && broker.failed_logs.insert(partition.clone())
        });
        if !partitions.is_empty() {
            self.batch.record(Decision::ReplicasFailed { broker: id, replicas: partitions.len() });
        }
        for partition in partitions {
            self.batch.add_update_metadata(&partition);
            self.mark_dirty(partition, |pending| pending.reread_state = true);
        }
    }

    /// A Java broker keeps a log of an earlier topic, and serves nothing under that name. Such a
    /// replica is offline, so that another leads.
    pub(super) fn topic_ids_refused(
        &mut self,
        broker: BrokerId,
        epoch: BrokerEpoch,
        mut refused: Vec<(TopicPartition, Option<TopicId>)>,
    ) {
        refused.retain(|(id, sent)| *sent == self.topic_id(&id.topic));
        let partitions = Vec::from_iter(refused.into_iter().map(|(id, _)| id));
        for id in &partitions {
            let cause = "its log there has another topic id; stop that broker and remove the log";
            self.skip(format!("the replica of {id} on broker {broker}"), cause);
        }
        self.replicas_failed(broker, epoch, partitions);
    }

    /// Forgets that a replica's log failed, because a later replica of the same name gets a new
    /// log, possibly in a healthy directory.
    pub(super) fn forget_failure(&mut self, broker: BrokerId, partition: &TopicPartition) {
        if let Some(broker) = self.brokers.0.get_mut(&broker) {
            broker.failed_logs.remove(partition);
        }
    }
}
