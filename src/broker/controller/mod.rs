//! Membership, the election of a controller, and what the controller decides.
//!
//! Every broker registers and stands for election (`membership`). The winner starts a `reign`,
//! which reads ZooKeeper (`store`) into the state `machine`, stores what that decides, and tells
//! each broker through its `channel`.

mod channel;
mod decision;
mod frames;
pub mod machine;
mod membership;
pub mod placement;
mod reign;
mod shutdown;
mod store;
pub mod topics;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use zurau_wire::config::{LiveSettings, keys};
use zurau_wire::ids::{Address, BrokerEpoch, BrokerId, BrokerInfo, TopicPartition};
use zurau_wire::security::Peers;
use zurau_zk::{ReplicaAssignment, Zookeeper};

pub use self::machine::{Election, Refusal};
pub use self::membership::StartError;
use self::reign::Command;
pub use self::reign::Outcomes;
use crate::replication::ReplicaManager;

/// How long an answer waits for a slow broker to hear of the change that it reports.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);

/// A broker's part in the cluster. Requests fail as [`Refusal::NotController`] unless it is active.
#[derive(Clone)]
pub struct Handle {
    shared: Arc<Shared>,
    /// The controller's thread ends when this is set, and then drops the only receiver.
    stopping: watch::Sender<bool>,
}

struct Shared {
    zookeeper: Zookeeper,
    broker: BrokerInfo,
    http: Option<Address>,
    settings: Arc<LiveSettings>,
    peers: Peers,
    replicas: Arc<ReplicaManager>,
    runtime: tokio::runtime::Handle,
    broker_epoch: AtomicI64,
    registered: AtomicBool,
    /// Into the latest reign, and closed once that has ended.
    commands: Mutex<Option<mpsc::Sender<Command>>>,
    offline_partitions: AtomicUsize,
    unclean_elections: AtomicU64,
}

/// Registers the broker, whose listeners must be bound already, and has it stand for controller.
pub async fn start(
    zookeeper: Zookeeper,
    broker: BrokerInfo,
    settings: Arc<LiveSettings>,
    peers: Peers,
    replicas: Arc<ReplicaManager>,
    http: Option<Address>,
) -> Result<Handle, StartError> {
    let asked = settings.current().millis(keys::ZOOKEEPER_SESSION_TIMEOUT_MS).as_millis();
    let granted = zookeeper.session_timeout().await?.as_millis();
    if granted != asked {
        tracing::warn!(
            "ZooKeeper grants a session timeout of {granted} ms, though \
             zookeeper.session.timeout.ms is {asked}: change its minSessionTimeout or \
             maxSessionTimeout"
        );
    }
    let shared = Arc::new(Shared {
        zookeeper,
        broker,
        http,
        settings,
        peers,
        replicas,
        runtime: tokio::runtime::Handle::current(),
        broker_epoch: AtomicI64::new(BrokerEpoch::NONE.0),
        registered: AtomicBool::new(false),
        commands: Mutex::new(None),
        offline_partitions: AtomicUsize::new(0),
        unclean_elections: AtomicU64::new(0),
    });
    membership::join(&shared).await?;
    let (stopping, mut stop) = watch::channel(false);
    let handle = Handle { shared: shared.clone(), stopping };
    // A thread of its own: a large failover must not hold up clients, nor their load a failover.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.expect("the system has descriptors for a runtime");
    let thread = std::thread::Builder::new().name("controller".to_owned()).spawn(move || {
        runtime.block_on(async {
            tokio::select! {
                () = membership::stay(&shared) => {}
                _ = stop.wait_for(|&stop| stop) => {}
            }
        });
        // A name lookup that hangs must not hold up the shutdown.
        runtime.shutdown_background();
    });
    thread.expect("the system can start a thread");
    Ok(handle)
}

impl Handle {
    /// Of the latest registration. The controller may learn of a new one before this does.
    pub fn broker_epoch(&self) -> BrokerEpoch {
        BrokerEpoch(self.shared.broker_epoch.load(Relaxed))
    }

    /// False from the loss of a ZooKeeper session until the broker has registered again.
    pub fn is_registered(&self) -> bool {
        self.shared.registered.load(Relaxed)
    }

    pub fn is_active(&self) -> bool {
        self.shared.commands.lock().as_ref().is_some_and(|commands| !commands.is_closed())
    }

    /// Zero unless this broker is the controller.
    pub fn offline_partitions(&self) -> usize {
        self.shared.offline_partitions.load(Relaxed)
    }

    /// How many this broker has held since it started.
    pub fn unclean_elections(&self) -> u64 {
        self.shared.unclean_elections.load(Relaxed)
    }

    /// Has this broker's partitions led by others, as far as that can be done within a deadline.
    /// The broker must go on serving requests meanwhile.
    pub async fn request_controlled_shutdown(&self) {
        shutdown::hand_over(&self.shared).await;
    }

    /// Stops acting as controller and standing for it. Closing ZooKeeper then lets another win.
    pub async fn shutdown(&self) {
        self.stopping.send_replace(true);
        self.stopping.closed().await;
    }

    /// Moves leaders off a stopping broker, and returns the replicated partitions it still leads.
    pub async fn release_broker(
        &self,
        broker: BrokerId,
        epoch: Option<BrokerEpoch>,
    ) -> Result<Vec<TopicPartition>, Refusal> {
        self.change(|reply| Command::ShutDown(broker, epoch, reply)).await?
    }

    pub async fn elect(
        &self,
        election: Election,
        partitions: Vec<TopicPartition>,
    ) -> Result<Outcomes, Refusal> {
        self.change(|reply| Command::Elect(election, partitions, reply)).await
    }

    /// Starts to move each partition to its replicas, or cancels its move if it is given none.
    pub async fn reassign(
        &self,
        moves: Vec<(TopicPartition, Option<Vec<BrokerId>>)>,
    ) -> Result<Outcomes, Refusal> {
        self.change(|reply| Command::Reassign(moves, reply)).await
    }

    pub async fn reassignments(&self) -> Result<Vec<(TopicPartition, ReplicaAssignment)>, Refusal> {
        self.ask(Command::ListReassignments).await
    }

    /// Waits briefly for the brokers to hear of all that has been decided, and for the controller
    /// to act on their answers. A client then finds its change at whichever broker it asks next.
    pub async fn announced(&self) {
        let round_trip = async {
            self.ask(Command::Drain).await?.await;
            self.ask(Command::Drain).await
        };
        // The change stands whether or not everybody has heard of it.
        let _ = tokio::time::timeout(DRAIN_PATIENCE, round_trip).await;
    }

    async fn change<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Result<T, Refusal> {
        let answer = self.ask(command).await?;
        self.announced().await;
        Ok(answer)
    }

    async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Result<T, Refusal> {
        let commands = self.shared.commands.lock().clone().ok_or(Refusal::NotController)?;
        let (reply, answer) = oneshot::channel();
        commands.send(command(reply)).await.map_err(|_| Refusal::NotController)?;
        answer.await.map_err(|_| Refusal::NotController)
    }
}
