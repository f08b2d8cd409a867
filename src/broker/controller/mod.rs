//! The controller, and every broker's membership of the cluster.
//!
//! **A partition's leader is chosen by `choose_leader_and_isr` in `machine/leader_election.rs`.**
//!
//! - `membership.rs` registers the broker in ZooKeeper and enters it in the controller election.
//! - `driver.rs` runs on the winner. It feeds events to `machine/`, which makes every decision, and
//!   does the I/O: ZooKeeper through `store.rs`, and requests to brokers through `channel.rs`.
//! - `controlled_shutdown.rs` asks the controller to move leaders off this broker before it stops.
//! - `client.rs` carries this broker's other requests to the controller.
//! - `topics.rs` and `placement.rs` create topics and assign their replicas, for tools too.

mod channel;
mod client;
mod context;
mod controlled_shutdown;
mod decision;
mod driver;
pub mod machine;
mod membership;
pub mod placement;
mod requests;
mod store;
pub(crate) mod tagged_fields;
pub mod topics;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use zurau_wire::config::{LiveSettings, keys};
use zurau_wire::ids::{Address, BrokerEpoch, BrokerId, BrokerInfo, TopicPartition};
use zurau_wire::security::Peers;
use zurau_zk::{ReplicaAssignment, Zookeeper};

pub use self::client::{ControllerClient, ControllerUnreachable};
pub use self::context::Outcomes;
use self::context::{Command, Shared};
pub use self::machine::{Election, Refusal};
use self::machine::{IsrOutcome, IsrProposal};
pub use self::membership::StartError;
use crate::replication::ReplicaManager;

/// How long a response to a client waits for a slow broker to receive the change.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// How the rest of the broker reaches the controller thread. Requests fail as
/// [`Refusal::NotController`] unless this broker is the active controller.
#[derive(Clone)]
pub struct Handle {
    shared: Arc<Shared>,
    /// The controller's thread ends when this is set, and then drops the only receiver.
    stopping: watch::Sender<bool>,
}

/// Registers the broker, whose listeners must be bound already, and starts the controller thread.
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
    membership::register_at_startup(&shared).await?;
    let (stopping, mut stop) = watch::channel(false);
    let handle = Handle { shared: shared.clone(), stopping };
    // The controller has its own thread, so that a large failover and client load cannot delay each
    // other.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.expect("the system has descriptors for a runtime");
    let thread = std::thread::Builder::new().name("controller".to_owned()).spawn(move || {
        runtime.block_on(async {
            tokio::select! {
                () = zurau_wire::trace::with_causes(membership::run(&shared)) => {}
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
    /// The epoch of the latest registration. The controller may see a new one before this does.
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

    /// How many unclean elections this broker has run as controller since it started.
    pub fn unclean_elections(&self) -> u64 {
        self.shared.unclean_elections.load(Relaxed)
    }

    /// Asks the controller to move leadership off this broker, and waits up to a deadline. The
    /// broker must go on serving requests meanwhile.
    pub async fn request_controlled_shutdown(&self) {
        controlled_shutdown::request_with_deadline(&self.shared).await;
    }

    /// Ends the controller thread. Closing the ZooKeeper session then lets another broker be
    /// elected.
    pub async fn shutdown(&self) {
        self.stopping.send_replace(true);
        self.stopping.closed().await;
    }

    /// Moves leaders off a stopping broker, and returns the replicated partitions it still leads.
    pub async fn controlled_shutdown(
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
        if election == Election::Unclean {
            // The replicas of brokers that have only just returned should be compared too.
            self.announced().await;
        }
        self.change(|reply| Command::Elect(election, partitions, reply)).await
    }

    /// Starts each partition's reassignment, or cancels it if the target is `None`.
    pub async fn reassign(
        &self,
        moves: Vec<(TopicPartition, Option<Vec<BrokerId>>)>,
    ) -> Result<Outcomes, Refusal> {
        self.change(|reply| Command::Reassign(moves, reply)).await
    }

    pub async fn reassignments(&self) -> Result<Vec<(TopicPartition, ReplicaAssignment)>, Refusal> {
        self.ask(Command::ListReassignments).await
    }

    /// Stores a leader's ISR changes, and gives an outcome for each. The answer does not wait for
    /// other brokers to hear of them, because the leader's high watermark may be waiting for it.
    pub async fn alter_partitions(
        &self,
        leader: BrokerId,
        epoch: BrokerEpoch,
        proposals: Vec<IsrProposal>,
    ) -> Result<Vec<IsrOutcome>, Refusal> {
        self.ask(|reply| Command::AlterPartitions(leader, epoch, proposals, reply)).await?
    }

    /// Takes the next block of producer ids for a broker.
    pub async fn allocate_producer_ids(
        &self,
        broker: BrokerId,
        epoch: BrokerEpoch,
    ) -> Result<RangeInclusive<i64>, Refusal> {
        self.ask(|reply| Command::AllocateProducerIds(broker, epoch, reply)).await?
    }

    /// Waits briefly for the brokers to hear of all that has been decided, and for the controller
    /// to act on their answers. A client then finds its change at whichever broker it asks next.
    pub async fn announced(&self) {
        let round_trip = async {
            self.ask(Command::Drain).await?.await;
            self.ask(Command::Drain).await
        };
        // A timeout is no failure, because the change is in ZooKeeper already.
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, round_trip).await;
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
