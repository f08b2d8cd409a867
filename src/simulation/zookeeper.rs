//! ZooKeeper: the znodes as a few maps, sessions that expire, and answers that get lost.

use std::cell::{Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use uuid::Uuid;
use zurau_broker::controller::machine::{Assignments, TopicIdentities, TopicIdentity};
use zurau_wire::ids::{
    BrokerEpoch, BrokerId, BrokerInfo, ControllerEpoch, TopicId, TopicName, TopicPartition,
    ZkVersion,
};
use zurau_zk::{
    PartitionState, ReassignmentPlan, Registration, StateOutcome, StateWrite, StoredTopic,
    TopicAssignment, TopicIncarnation, Versioned, Zxid,
};

use super::network::Node;
use super::scheduler::{Millis, Process, Signal, now, sleep};
use super::world::World;

pub const SESSION_TIMEOUT: Millis = 300;
const TICK: Millis = 50;

/// What can be watched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Controller,
    Brokers,
    Topics,
    Deletions,
    Plan,
    IsrChanges,
    LogDirEvents,
}

impl Subject {
    pub const ALL: [Self; 7] = {
        use Subject::*;
        [Controller, Brokers, Topics, Deletions, Plan, IsrChanges, LogDirEvents]
    };
}

/// A session is named after the write that opened it.
pub type SessionId = Zxid;

struct Session {
    broker: BrokerId,
    process: Rc<Process>,
    last_heard: Millis,
}

#[derive(Default)]
pub struct Znodes {
    zxid: Zxid,
    /// When each subject last changed.
    pub changed: [Zxid; Subject::ALL.len()],
    sessions: BTreeMap<SessionId, Session>,
    pub brokers: BTreeMap<BrokerId, (Registration, SessionId)>,
    pub controller: Option<(BrokerId, SessionId)>,
    pub controller_epoch: ControllerEpoch,
    pub assignments: Assignments,
    /// When each topic was last created, which tells it from earlier ones of its name.
    pub births: BTreeMap<TopicName, Zxid>,
    /// A topic has none until a controller whose level has topic ids has read it.
    pub topic_ids: BTreeMap<TopicName, TopicId>,
    pub states: BTreeMap<TopicPartition, (Versioned<PartitionState>, Zxid)>,
    pub deletions: BTreeSet<TopicName>,
    pub plan: Option<Versioned<ReassignmentPlan>>,
    pub isr_changes: BTreeMap<Zxid, TopicPartition>,
    pub log_dir_events: BTreeMap<Zxid, BrokerId>,
    /// Each with whether it is stopped.
    pub orphans: BTreeMap<(BrokerId, TopicPartition), bool>,
    /// The state writes that the checks have yet to look at.
    pub unchecked: Vec<(TopicPartition, PartitionState)>,
}

/// The topics, their assignments and their partitions' states at one time.
pub struct Backup {
    births: BTreeMap<TopicName, Zxid>,
    assignments: Assignments,
    states: BTreeMap<TopicPartition, (Versioned<PartitionState>, Zxid)>,
}

impl Znodes {
    pub fn backup(&self) -> Backup {
        let Self { births, assignments, states, .. } = self;
        Backup { births: births.clone(), assignments: assignments.clone(), states: states.clone() }
    }

    /// Brings back the leaders and ISRs of the topics whose assignment is still the same, under
    /// leader epochs that have not been used, as `zurau metadata --accept-rollback` leaves them.
    pub fn restore(&mut self, backup: &Backup) {
        for (id, (old, _)) in &backup.states {
            let is_same = backup.births.get(&id.topic) == self.births.get(&id.topic)
                && backup.assignments.get(&id.topic) == self.assignments.get(&id.topic);
            let Some(now) = self.state(id).filter(|_| is_same) else { continue };
            let (controller_epoch, leader_epoch) =
                (self.controller_epoch, now.value.leader_epoch.next());
            let state = PartitionState { controller_epoch, leader_epoch, ..old.value.clone() };
            self.write_state(&StateWrite {
                partition: id.clone(),
                state,
                expected: Some(now.version),
            });
        }
    }

    pub fn tick(&mut self) -> Zxid {
        self.zxid = self.zxid.next();
        self.zxid
    }

    pub fn touch(&mut self, subject: Subject) -> Zxid {
        self.changed[subject as usize] = self.tick();
        self.zxid
    }

    pub fn open_session(&mut self, broker: BrokerId, process: Rc<Process>) -> SessionId {
        self.zxid = self.zxid.next();
        self.sessions.insert(self.zxid, Session { broker, process, last_heard: now() });
        self.zxid
    }

    pub fn is_open(&self, session: SessionId) -> bool {
        self.sessions.contains_key(&session)
    }

    pub fn end_session(&mut self, session: SessionId) {
        self.sessions.remove(&session);
        if self.brokers.extract_if(.., |_, (_, owner)| *owner == session).count() > 0 {
            self.touch(Subject::Brokers);
        }
        if self.controller.take_if(|(_, owner)| *owner == session).is_some() {
            self.touch(Subject::Controller);
        }
    }

    /// `None` while another session holds the id.
    pub fn register(&mut self, id: BrokerId, session: SessionId) -> Option<BrokerEpoch> {
        if !self.brokers.contains_key(&id) {
            let info = BrokerInfo { id, endpoints: Vec::new(), rack: None };
            let epoch = BrokerEpoch(self.touch(Subject::Brokers).0);
            self.brokers.insert(id, (Registration { info, epoch }, session));
        }
        let (registration, owner) = &self.brokers[&id];
        (*owner == session).then_some(registration.epoch)
    }

    pub fn registrations(&self) -> Vec<Registration> {
        self.brokers.values().map(|(registration, _)| registration.clone()).collect()
    }

    /// `None` while another broker is the controller.
    pub fn claim(&mut self, broker: BrokerId, session: SessionId) -> Option<ControllerEpoch> {
        self.controller.is_none_or(|(holder, _)| holder == broker).then(|| {
            self.controller = Some((broker, session));
            self.controller_epoch = self.controller_epoch.next();
            self.touch(Subject::Controller);
            self.controller_epoch
        })
    }

    pub fn create_topic(&mut self, topic: &TopicName, value: TopicAssignment) {
        self.assignments.insert(topic.clone(), Versioned { value, version: ZkVersion(0) });
        let birth = self.touch(Subject::Topics);
        self.births.insert(topic.clone(), birth);
        self.topic_ids.remove(topic);
    }

    pub fn lacks_topic_ids(&self) -> bool {
        self.assignments.keys().any(|topic| !self.topic_ids.contains_key(topic))
    }

    /// Gives an id to each topic that lacks one. It is made of the zxid, so that a seed replays.
    pub fn add_topic_ids(&mut self) {
        for topic in Vec::from_iter(self.assignments.keys().cloned()) {
            if !self.topic_ids.contains_key(&topic) {
                let id = Uuid::from_u64_pair(1, self.touch(Subject::Topics).0.unsigned_abs());
                self.assignments
                    .entry(topic.clone())
                    .and_modify(|it| it.version = it.version.next());
                self.topic_ids.insert(topic, TopicId(id));
            }
        }
    }

    pub fn identities(&self) -> TopicIdentities {
        let identity = |name: &TopicName| {
            let StoredTopic { incarnation, id, .. } = self.topic(name)?;
            Some((name.clone(), TopicIdentity { incarnation, id }))
        };
        self.assignments.keys().filter_map(identity).collect()
    }

    /// Writes under the version, and gives what the znode then holds.
    pub fn set_assignment(
        &mut self,
        topic: &TopicName,
        new: &Versioned<TopicAssignment>,
    ) -> Option<Versioned<TopicAssignment>> {
        let stored = self.assignments.get_mut(topic)?;
        if stored.version == new.version {
            *stored = Versioned { value: new.value.clone(), version: new.version.next() };
            self.touch(Subject::Topics);
        }
        self.assignments.get(topic).cloned()
    }

    /// The assignments of the topics that are not marked for deletion.
    pub fn lasting_assignments(&self) -> Assignments {
        let lasting = self.assignments.iter().filter(|(topic, _)| !self.deletions.contains(*topic));
        lasting.map(|(topic, assignment)| (topic.clone(), assignment.clone())).collect()
    }

    pub fn state(&self, id: &TopicPartition) -> Option<&Versioned<PartitionState>> {
        self.states.get(id).map(|(state, _)| state)
    }

    pub fn states_of(
        &self,
        ids: &[TopicPartition],
    ) -> HashMap<TopicPartition, Versioned<PartitionState>> {
        ids.iter().filter_map(|id| Some((id.clone(), self.state(id)?.clone()))).collect()
    }

    pub fn topic(&self, name: &TopicName) -> Option<StoredTopic> {
        let assignment = Some(self.assignments.get(name)?.clone());
        let incarnation = TopicIncarnation { zxid: self.births[name], ..Default::default() };
        let id = self.topic_ids.get(name).copied();
        Some(StoredTopic { incarnation, created: incarnation.zxid, id, assignment })
    }

    pub fn announce_isr_change(&mut self, id: &TopicPartition) {
        let zxid = self.touch(Subject::IsrChanges);
        self.isr_changes.insert(zxid, id.clone());
    }

    pub fn announce_log_dir_failure(&mut self, broker: BrokerId) {
        let zxid = self.touch(Subject::LogDirEvents);
        self.log_dir_events.insert(zxid, broker);
    }

    /// Whether the znode had the expected version, and so was written.
    pub fn write_state(&mut self, write: &StateWrite) -> bool {
        let id = &write.partition;
        let is_expected = self.assignments.contains_key(&id.topic)
            && self.state(id).map(|state| state.version) == write.expected;
        if is_expected {
            self.zxid = self.zxid.next();
            let state = Versioned { value: write.state.clone(), version: write.version() };
            self.states.insert(id.clone(), (state, self.zxid));
            self.unchecked.push((id.clone(), write.state.clone()));
        }
        is_expected
    }

    /// What a write came to, as read back after it.
    pub fn outcome(&self, write: &StateWrite, was_written: bool) -> StateOutcome {
        if was_written {
            StateOutcome::Written(write.version())
        } else {
            write.after_refusal(self.state(&write.partition).cloned())
        }
    }
}

#[derive(Default)]
pub struct Zookeeper {
    znodes: RefCell<Znodes>,
    pub watches: Signal,
}

impl Zookeeper {
    pub fn read(&self) -> Ref<'_, Znodes> {
        self.znodes.borrow()
    }

    /// Acts at once, as the server itself or an operator beside it does.
    pub fn change<T>(&self, change: impl FnOnce(&mut Znodes) -> T) -> T {
        let znodes = &mut *self.znodes.borrow_mut();
        let (before, result) = (znodes.changed, change(znodes));
        if znodes.changed != before {
            self.watches.notify();
        }
        result
    }
}

impl World {
    /// Repeats a request until it is answered, so one whose answer was lost runs twice.
    pub async fn ask_zookeeper<T>(&self, from: BrokerId, request: impl Fn(&mut Znodes) -> T) -> T {
        loop {
            if self.network.cross(Node::Broker(from), Node::Zookeeper).await {
                let answer = self.zookeeper.change(&request);
                if self.network.cross(Node::Zookeeper, Node::Broker(from)).await {
                    return answer;
                }
                self.note("answer of ZooKeeper lost", format_args!("to {from}"));
            }
        }
    }

    /// Ends the sessions of brokers that have been dead, frozen or cut off for too long.
    pub async fn expire_sessions(self: Rc<Self>) {
        loop {
            sleep(TICK).await;
            self.zookeeper.change(|znodes| {
                let mut silent = Vec::new();
                for (&id, session) in &mut znodes.sessions {
                    let is_cut = self.network.is_cut(Node::Broker(session.broker), Node::Zookeeper);
                    if session.process.is_running() && !is_cut {
                        session.last_heard = now();
                    } else if now() - session.last_heard > SESSION_TIMEOUT {
                        self.note("session expired", format_args!("of {}", session.broker));
                        silent.push(id);
                    }
                }
                silent.into_iter().for_each(|id| znodes.end_session(id));
            });
        }
    }
}
