//! Everything in one simulated cluster, and the record of what happened to it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::{Arguments, Write};
use std::rc::Rc;

use zurau_broker::replication::{Decision, Event};
use zurau_wire::ids::{BrokerId, ProducerId, TopicName, TopicPartition};
use zurau_wire::protocol::InterBrokerVersion;

use super::broker::Broker;
use super::checks::{Anomaly, History, Ledgers, Violation};
use super::disk::{Disk, DiskState, Loss};
use super::network::Network;
use super::scheduler::{Process, now, pick, random, shuffle};
use super::zookeeper::Zookeeper;
use super::{Sabotage, Scenario, budget};

/// A broker's disk, and the process that runs on it now.
pub struct Host {
    pub disk: Disk,
    /// What its settings file says, and so the level of its next start.
    pub level: Cell<InterBrokerVersion>,
    pub has_power: Cell<bool>,
    /// Whether a fault may have taken whole logs from it.
    pub may_lack_logs: Cell<bool>,
    running: RefCell<Option<Rc<Broker>>>,
}

pub struct Topics {
    /// Lasts for the whole run, and takes the idempotent and the transactional writes.
    pub orders: [TopicPartition; 2],
    /// Is grown, deleted and created again, has a retention, and may allow unclean elections.
    pub scratch: TopicName,
    pub offsets: TopicPartition,
    pub transactions: TopicPartition,
}

pub struct World {
    pub scenario: Scenario,
    pub network: Network,
    pub zookeeper: Zookeeper,
    pub hosts: BTreeMap<BrokerId, Host>,
    pub topics: Topics,
    pub min_insync_replicas: usize,
    scratch_allows_unclean_election: bool,
    /// Runs the clients and the faults. It is never frozen or killed.
    pub outside: Rc<Process>,
    pub is_healed: Cell<bool>,
    /// Whether the operator moves partitions in this run.
    pub has_reassignments: bool,
    pub ledgers: Ledgers,
    pub history: RefCell<History>,
    last_number: Cell<u64>,
    pub violation: RefCell<Option<Violation>>,
    pub tally: RefCell<BTreeMap<&'static str, u64>>,
    pub journal: RefCell<String>,
}

impl World {
    pub fn new(scenario: Scenario) -> Rc<Self> {
        let name = |name| TopicName::new(name).expect("a legal name");
        let topics = Topics {
            orders: [0, 1].map(|index| name("orders").partition(index)),
            scratch: name("scratch"),
            offsets: TopicName::consumer_offsets().partition(0),
            transactions: TopicName::transaction_state().partition(0),
        };
        let ledgers = Ledgers::default();
        let hosts = (1..=random(3..=5) as i32).map(BrokerId).map(|broker| {
            let (has_power, may_lack_logs, running, failed_directory) = Default::default();
            let (sabotage, touched) = (scenario.broken, ledgers.touched.clone());
            let disk = Disk::new(DiskState { broker, sabotage, touched, failed_directory });
            let level = Cell::new(scenario.levels.first);
            (broker, Host { disk, level, has_power, may_lack_logs, running })
        });
        Rc::new(Self {
            scenario,
            hosts: hosts.collect(),
            network: Network::new(),
            zookeeper: Zookeeper::default(),
            topics,
            min_insync_replicas: pick(&[1, 2]),
            scratch_allows_unclean_election: pick(&[false, true]),
            outside: Rc::default(),
            is_healed: Cell::default(),
            has_reassignments: pick(&[false, true, true]),
            ledgers,
            history: RefCell::default(),
            last_number: Cell::default(),
            violation: RefCell::default(),
            tally: RefCell::default(),
            journal: RefCell::default(),
        })
    }

    pub fn is_sabotaged(&self, sabotage: Sabotage) -> bool {
        self.scenario.broken == Some(sabotage)
    }

    pub fn allows_unclean_election(&self, topic: &TopicName) -> bool {
        self.scratch_allows_unclean_election && *topic == self.topics.scratch
    }

    pub fn broker(&self, id: BrokerId) -> Option<Rc<Broker>> {
        self.hosts[&id].running.borrow().clone()
    }

    pub fn brokers(&self) -> impl Iterator<Item = Rc<Broker>> {
        self.hosts.values().filter_map(|host| host.running.borrow().clone())
    }

    pub fn any_host(&self) -> BrokerId {
        BrokerId(random(1..=self.hosts.len() as u64) as i32)
    }

    /// Two or three brokers, in any order.
    pub fn any_replicas(&self) -> Vec<BrokerId> {
        let mut ids = Vec::from_iter(self.hosts.keys().copied());
        shuffle(&mut ids);
        ids.truncate(pick(&[2, 3, 3]));
        ids
    }

    pub fn start(self: &Rc<Self>, id: BrokerId) {
        if self.broker(id).is_none() {
            self.note("started", format_args!("{id}"));
            self.hosts[&id].has_power.set(true);
            self.hosts[&id].running.replace(Some(Broker::start(self.clone(), id)));
        }
    }

    pub fn kill(&self, id: BrokerId, loss: Loss) {
        let host = &self.hosts[&id];
        if let Some(broker) = host.running.take() {
            host.has_power.set(loss == Loss::Nothing);
            broker.process.kill();
        }
        host.may_lack_logs.update(|earlier| earlier || loss == Loss::Everything);
        host.disk.crash(loss, |partition| budget::spares(self, id, partition));
    }

    /// A number that has not been given out before.
    pub fn unique(&self) -> u64 {
        self.last_number.replace(self.last_number.get() + 1)
    }

    pub fn new_producer_id(&self) -> ProducerId {
        ProducerId(self.unique() as i64)
    }

    /// Counts an event by its kind, and tells of it if the run is traced.
    pub fn note(&self, kind: &'static str, detail: Arguments) {
        *self.tally.borrow_mut().entry(kind).or_default() += 1;
        self.trace(format_args!("{kind}: {detail}"));
    }

    pub fn note_decision(&self, broker: BrokerId, decision: &Decision) {
        let kind = match decision.event {
            Event::Truncated { .. } => "log truncated",
            Event::RestartedAtLeaderStart { .. } => "log started over",
            Event::LeadershipRefused { .. } => "leadership refused",
            Event::DoubtEnded { .. } => "doubt ended by catching up",
            Event::Deposed { .. } => "leader deposed by a conflict",
            _ => return self.trace(format_args!("{broker}: {decision}")),
        };
        self.note(kind, format_args!("{broker}: {decision}"));
    }

    pub fn trace(&self, line: Arguments) {
        if self.scenario.is_traced {
            writeln!(self.journal.borrow_mut(), "{:6} {line}", now()).expect("a string has room");
        }
    }

    /// Ends the run after this step.
    pub fn fail(&self, anomaly: Anomaly, detail: String) {
        self.violation.borrow_mut().get_or_insert(Violation { anomaly, detail, time: now() });
    }
}
