//! One life of a broker: its sessions, its standing for controller, and its shutdown.

mod controller;
mod coordinators;
mod fetcher;
mod orders;
mod replica;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;

use self::controller::Command;
pub use self::coordinators::Seat;
use self::replica::MAX_LAG;
pub use self::replica::Replica;
use super::network::{Node, Straggling};
use super::scheduler::{Process, Signal, chance, sleep, timeout};
use super::world::World;
use super::zookeeper::{SessionId, Znodes};
use crate::group::GroupCoordinator;
use crate::ids::{BrokerEpoch, BrokerId, ControllerEpoch, TopicPartition};
use crate::protocol::ErrorCode;
use crate::replica::ClusterView;
use crate::replica::fence::OrderFence;
use crate::transaction::TransactionCoordinator;

pub struct Broker {
    pub id: BrokerId,
    pub world: Rc<World>,
    pub process: Rc<Process>,
    pub session: Cell<SessionId>,
    epoch: Cell<BrokerEpoch>,
    is_stopping: Cell<bool>,
    /// Held while an order is carried out.
    fence: tokio::sync::Mutex<OrderFence>,
    /// For which registration the last metadata was meant.
    informed_as: Cell<BrokerEpoch>,
    pub view: RefCell<ClusterView>,
    pub replicas: RefCell<BTreeMap<TopicPartition, Rc<Replica>>>,
    open_proposals: Cell<usize>,
    proposal_ended: Signal,
    /// Into the latest reign, and closed once that has ended.
    commands: RefCell<Option<tokio::sync::mpsc::UnboundedSender<Command>>>,
    pub groups: Seat<GroupCoordinator>,
    pub transactions: Seat<TransactionCoordinator>,
}

/// Why a request to ZooKeeper was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    SessionEnded,
    Deposed,
}

impl Broker {
    pub fn start(world: Rc<World>, id: BrokerId) -> Rc<Self> {
        let broker = Rc::new(Self {
            id,
            world,
            process: Rc::default(),
            session: Cell::new(SessionId::NONE),
            epoch: Cell::new(BrokerEpoch::NONE),
            is_stopping: Cell::default(),
            fence: Default::default(),
            informed_as: Cell::new(BrokerEpoch::NONE),
            view: RefCell::default(),
            replicas: RefCell::default(),
            open_proposals: Cell::default(),
            proposal_ended: Signal::default(),
            commands: RefCell::default(),
            groups: Seat::default(),
            transactions: Seat::default(),
        });
        broker.process.spawn(broker.clone().stay());
        broker.process.spawn(broker.clone().keep_house());
        broker
    }

    pub fn node(&self) -> Node {
        Node::Broker(self.id)
    }

    pub fn replica(&self, id: &TopicPartition) -> Result<Rc<Replica>, ErrorCode> {
        self.replicas.borrow().get(id).cloned().ok_or(ErrorCode::NotLeaderOrFollower)
    }

    /// Whether the controller has taken note of this broker's present registration.
    pub fn is_in_good_standing(&self, znodes: &Znodes) -> bool {
        let registered = znodes.brokers.get(&self.id).map(|(registration, _)| registration.epoch);
        !self.is_stopping.get() && registered == Some(self.informed_as.get())
    }

    pub fn forget_follower(self: &Rc<Self>, follower: BrokerId) {
        self.replicas.borrow().values().for_each(|replica| replica.forget(self, follower));
    }

    async fn stay(self: Rc<Self>) {
        loop {
            let open = |znodes: &mut Znodes| znodes.open_session(self.id, self.process.clone());
            self.session.set(self.world.ask_zookeeper(self.id, open).await);
            let Err(_) = self.take_part().await;
            self.fence.lock().await.retire(self.epoch.get());
        }
    }

    async fn take_part(self: &Rc<Self>) -> Result<Infallible, Ending> {
        let (me, session, zookeeper) = (self.id, self.session.get(), &self.world.zookeeper);
        let until = async |condition: fn(&Znodes, BrokerId) -> bool| {
            let is_met = || condition(&zookeeper.read(), me) || !zookeeper.read().is_open(session);
            zookeeper.watches.until(is_met).await;
        };
        self.delete_orphans().await;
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
        let Err(ending) = controller::reign(self, epoch).await;
        self.world.note("resigned", format_args!("{}: {ending:?}", self.id));
    }

    async fn in_session<T>(&self, request: impl Fn(&mut Znodes) -> T) -> Result<T, Ending> {
        let session = self.session.get();
        let in_session = |znodes: &mut Znodes| znodes.is_open(session).then(|| request(znodes));
        self.world.ask_zookeeper(self.id, in_session).await.ok_or(Ending::SessionEnded)
    }

    async fn keep_house(self: Rc<Self>) {
        loop {
            sleep(MAX_LAG / 3).await;
            for replica in self.replicas.borrow().values() {
                replica.check_lag(&self);
                if chance(10) {
                    replica.log.borrow_mut().sync();
                }
            }
        }
    }

    /// A controlled shutdown, up to the end of the process.
    pub async fn shut_down(&self) {
        if self.is_stopping.replace(true) {
            return std::future::pending().await;
        }
        self.replicas.borrow().values().for_each(|replica| replica.stop_fetching());
        timeout(1000, self.hand_over()).await;
        self.replicas.borrow().values().for_each(|replica| replica.stop());
        timeout(200, self.in_session(|znodes| znodes.end_session(self.session.get()))).await;
        self.world.hosts[&self.id].logs.borrow().values().for_each(|log| log.borrow_mut().sync());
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
