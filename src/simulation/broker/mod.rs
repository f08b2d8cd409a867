//! One run of a broker's process: its sessions, its candidacy for controller, and its shutdown.

mod controller;
mod coordinators;
mod platform;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use zurau_broker::group::GroupCoordinator;
use zurau_broker::replication::platform::ReplicaLog;
use zurau_broker::replication::{Acks, MetadataCache, driver};
use zurau_broker::transaction::TransactionCoordinator;
use zurau_wire::config::{LiveSettings, Settings, TopicConfigs};
use zurau_wire::ids::{
    BrokerEpoch, BrokerId, ControllerEpoch, LeaderEpoch, Offset, TopicPartition,
};
use zurau_wire::protocol::{ErrorCode, InterBrokerVersion};

use self::controller::Command;
pub use self::coordinators::CoordinatorSlot;
use self::platform::Simulated;
use super::Sabotage;
use super::checks::Anomaly;
use super::disk::Batch;
use super::network::{Node, Straggling};
use super::scheduler::{Process, Signal, chance, random, sleep, timeout};
use super::world::World;
use super::zookeeper::{SessionId, Znodes};

const PRODUCE_TIMEOUT: Duration = Duration::from_millis(250);

pub struct Broker {
    pub id: BrokerId,
    pub level: InterBrokerVersion,
    pub world: Rc<World>,
    pub process: Rc<Process>,
    pub session: Cell<SessionId>,
    /// Makes the ZooKeeper client give its session up, and resume it if the server still has it.
    pub gives_up_session: (Cell<bool>, Signal),
    epoch: Cell<BrokerEpoch>,
    is_registering: Cell<bool>,
    is_stopping: Cell<bool>,
    /// For which registration the last metadata was meant.
    informed_as: Cell<BrokerEpoch>,
    pub metadata: Arc<MetadataCache>,
    pub replicas: Arc<driver::manager::ReplicaManager<Simulated>>,
    /// To the latest controller on this broker, and closed once that has resigned.
    commands: RefCell<Option<tokio::sync::mpsc::UnboundedSender<Command>>>,
    pub groups: CoordinatorSlot<GroupCoordinator>,
    pub transactions: CoordinatorSlot<TransactionCoordinator>,
}

thread_local! {
    /// The brokers' settings for each `min.insync.replicas` and level, which are slow to make.
    static SETTINGS: RefCell<BTreeMap<(usize, InterBrokerVersion), Arc<LiveSettings>>> =
        RefCell::default();
}

fn settings(min_insync_replicas: usize, level: InterBrokerVersion) -> Arc<LiveSettings> {
    let make = || {
        let file = [
            ("inter.broker.protocol.version", &*level.to_string()),
            ("min.insync.replicas", &min_insync_replicas.to_string()),
            ("replica.lag.time.max.ms", "300"),
            ("replica.fetch.wait.max.ms", "200"),
            ("replica.fetch.backoff.ms", "150"),
        ]
        .map(|(name, value)| (name.to_owned(), value.to_owned()));
        LiveSettings::new(Settings::new(file.into()).expect("they are valid"))
    };
    SETTINGS
        .with_borrow_mut(|all| all.entry((min_insync_replicas, level)).or_insert_with(make).clone())
}

/// Why a request to ZooKeeper was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    SessionEnded,
    Deposed,
}

impl Broker {
    pub fn start(world: Rc<World>, id: BrokerId) -> Rc<Self> {
        let is_lax = world.is_sabotaged(Sabotage::MinInSyncReplicas);
        let level = world.hosts[&id].level.get();
        let settings = settings(if is_lax { 1 } else { world.min_insync_replicas }, level);
        let (configs, metadata) =
            (TopicConfigs::new(settings.clone()), Arc::<MetadataCache>::default());
        let platform = Simulated { me: id, world: world.clone() };
        let (replicas, isr_writer, mut fetchers) =
            driver::manager::ReplicaManager::new(platform, id, settings, configs, metadata.clone());
        let broker = Rc::new(Self {
            id,
            level,
            world,
            process: Rc::default(),
            session: Cell::new(SessionId::NONE),
            gives_up_session: Default::default(),
            epoch: Cell::new(BrokerEpoch::NONE),
            is_registering: Cell::default(),
            is_stopping: Cell::default(),
            informed_as: Cell::new(BrokerEpoch::NONE),
            metadata,
            replicas,
            commands: RefCell::default(),
            groups: CoordinatorSlot::default(),
            transactions: CoordinatorSlot::default(),
        });
        let process = broker.process.clone();
        broker.process.spawn(async move {
            while let Some(fetcher) = fetchers.recv().await {
                process.spawn(fetcher.run());
            }
        });
        broker.process.spawn(isr_writer.run());
        broker.process.spawn(broker.clone().keep_session());
        broker.process.spawn(broker.clone().flush_and_apply_retention());
        broker.start_coordinators();
        broker
    }

    pub fn node(&self) -> Node {
        Node::Broker(self.id)
    }

    /// The leader epoch, if this broker leads the partition.
    pub fn leads(&self, id: &TopicPartition) -> Option<LeaderEpoch> {
        self.replicas.get(id).ok()?.inspect(|it| it.leader().ok().map(|_| it.epoch()))
    }

    /// Appends now, with `acks=all`. The future gives the offset once that is committed.
    pub fn produce(
        &self,
        id: &TopicPartition,
        mut batch: Batch,
        epoch: Option<LeaderEpoch>,
    ) -> impl Future<Output = Result<Offset, ErrorCode>> + use<> {
        let (world, id, log) = (self.world.clone(), id.clone(), self.replicas.log(id));
        batch.birth = world.zookeeper.read().births[&id.topic];
        let end = || log.as_ref().map(|log| log.offsets().log_end);
        let (before, content) = (end(), batch.content.clone());
        let committed = self.replicas.append(&id, batch, Acks::All, epoch, PRODUCE_TIMEOUT);
        let is_retry = end() == before;
        world.trace(format_args!("{} takes {content:?} for {id} at {before:?}", self.id));
        async move {
            let offset = committed.await?;
            if is_retry {
                world.note("retry recognised", format_args!("in {id}"));
            }
            let log = log.expect("it was appended to");
            let stored = log.contents.borrow().batches.get(offset.0 as usize).cloned().flatten();
            let copies =
                stored.filter(|it| it.content == content).map(|it| it.copies.get().count_ones());
            if copies.is_some_and(|copies| (copies as usize) < world.min_insync_replicas) {
                world.fail(Anomaly::TooFewCopies, format!("offset {offset} of {id}"));
            }
            Ok(offset)
        }
    }

    /// Whether the controller has taken note of this broker's present registration.
    pub fn is_in_good_standing(&self, znodes: &Znodes) -> bool {
        let registered = znodes.brokers.get(&self.id).map(|(registration, _)| registration.epoch);
        let has_disks = self.world.hosts[&self.id].disk.state.failed_directory.get().is_none();
        has_disks && !self.is_stopping.get() && registered == Some(self.informed_as.get())
    }

    /// Takes one log directory offline, and tells the controller.
    pub async fn lose_log_directory(&self) {
        self.replicas.drop_offline();
        self.world.ask_zookeeper(self.id, |it| it.announce_log_dir_failure(self.id)).await;
    }

    async fn keep_session(self: Rc<Self>) {
        let (is_given_up, signal) = &self.gives_up_session;
        loop {
            let last = self.session.get();
            let open = |znodes: &mut Znodes| {
                if znodes.is_open(last) {
                    last
                } else {
                    znodes.open_session(self.id, self.process.clone())
                }
            };
            if self.session.replace(self.world.ask_zookeeper(self.id, open).await)
                == self.session.get()
            {
                self.world.note("session resumed", format_args!("by {}", self.id));
            }
            is_given_up.set(false);
            tokio::select! {
                biased;
                () = signal.until(|| is_given_up.get()) => self.is_registering.set(false),
                Err(_) = self.take_part() => {}
            }
        }
    }

    async fn take_part(self: &Rc<Self>) -> Result<Infallible, Ending> {
        let (me, session, zookeeper) = (self.id, self.session.get(), &self.world.zookeeper);
        let until = async |condition: fn(&Znodes, BrokerId) -> bool| {
            let is_met = || condition(&zookeeper.read(), me) || !zookeeper.read().is_open(session);
            zookeeper.watches.until(is_met).await;
        };
        let last = self.epoch.get();
        if !self.in_session(|it| it.registrations().iter().any(|it| it.epoch == last)).await? {
            self.is_registering.set(true);
            self.replicas.prepare_registration(last).await.expect("ZooKeeper answers in the end");
            self.is_registering.set(false);
        }
        loop {
            match self.in_session(|znodes| znodes.register(me, session)).await? {
                Some(epoch) => break self.epoch.set(epoch),
                None => until(|znodes, me| !znodes.brokers.contains_key(&me)).await,
            }
        }
        loop {
            match self.in_session(|znodes| znodes.claim(me, session)).await? {
                Some(epoch) => self.act_as_controller(epoch).await,
                None => until(|znodes, _| znodes.controller.is_none()).await,
            }
        }
    }

    async fn act_as_controller(self: &Rc<Self>, epoch: ControllerEpoch) {
        self.world.note("became controller", format_args!("{} in epoch {epoch}", self.id));
        let Err(ending) = controller::run_controller(self, epoch).await;
        self.world.note("resigned", format_args!("{}: {ending:?}", self.id));
    }

    async fn in_session<T>(&self, request: impl Fn(&mut Znodes) -> T) -> Result<T, Ending> {
        let session = self.session.get();
        let in_session = |znodes: &mut Znodes| znodes.is_open(session).then(|| request(znodes));
        self.world.ask_zookeeper(self.id, in_session).await.ok_or(Ending::SessionEnded)
    }

    async fn flush_and_apply_retention(self: Rc<Self>) {
        loop {
            sleep(100).await;
            for log in self.world.hosts[&self.id].disk.all().iter().filter(|log| log.is_online()) {
                if log.wants_flush.get() || chance(10) {
                    drop(log.sync());
                }
                if log.partition().topic == self.world.topics.scratch && chance(20) {
                    log.raise_log_start(Offset(random(0..=log.offsets().log_end.0 as u64) as i64));
                }
            }
        }
    }

    /// A controlled shutdown, up to the end of the process.
    pub async fn shut_down(&self) {
        if self.is_stopping.replace(true) {
            return std::future::pending().await;
        }
        self.replicas.stop_following();
        timeout(1000, self.hand_over()).await;
        self.replicas.shutdown();
        timeout(200, self.in_session(|znodes| znodes.end_session(self.session.get()))).await;
        self.world.hosts[&self.id].disk.all().iter().for_each(|log| drop(log.sync()));
    }

    async fn hand_over(&self) {
        let (world, me, epoch) = (&self.world, self.id, self.epoch.get());
        let release = async move |controller: Rc<Broker>| {
            let accepted = controller.command(move |it| it.shut_down(me, Some(epoch))).await?;
            accepted.map_err(|_| ErrorCode::StaleBrokerEpoch)?;
            controller.command(move |it| it.still_led_by(me).is_empty()).await
        };
        for _ in 0..3 {
            if let Some((controller, _)) = world.ask_zookeeper(me, |it| it.controller).await
                && world.call(self.node(), controller, Straggling::Possible, release).await
                    == Ok(true)
            {
                return;
            }
            sleep(100).await;
        }
    }
}
