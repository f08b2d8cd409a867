//! TCP proxies between the brokers and to ZooKeeper, which simulate network partitions and
//! slow links without root.
//!
//! A cut acts like a pulled cable: no bytes pass and no connection is closed. The affected
//! connections are closed when the cut heals. A slow link acts like a long cable: every byte
//! arrives later by the same time, however many are on their way.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use itertools::Itertools;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Runtime};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use zurau_wire::ids::{Address, BrokerId};

use super::LaunchError;
use super::child::Reservation;
use super::cluster::Listener;
use super::zookeeper::ZOOKEEPER_PORT;

const BUFFER: usize = 64 << 10;
/// How many reads may be on their way in one direction of a connection.
const IN_FLIGHT: usize = 64;
/// A request's size, API key, version and correlation id come before its client id.
const BEFORE_CLIENT_ID: usize = 12;

/// What has been done to a broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Condition {
    pub process: Process,
    pub cut_from_zookeeper: bool,
    pub cut_from_peers: bool,
    /// What a slow link adds to each message, or 0.
    pub zookeeper_delay_ms: u32,
    pub peers_delay_ms: u32,
    /// Whether logs have been deleted since the broker last ran.
    pub disk_emptied: bool,
}

impl Condition {
    /// The same without cuts and delays.
    pub fn healed(self) -> Self {
        Self { process: self.process, disk_emptied: self.disk_emptied, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Process {
    #[default]
    Running,
    Frozen,
    Stopping,
    Down,
}

pub type Conditions = BTreeMap<BrokerId, Condition>;

/// Which message of a client to drop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The request is dropped, and the connection stays open.
    Request,
    /// The response is dropped, and the connection is closed.
    Answer,
}

/// The state that all relays of a cluster share: cuts, delays, and the next message to drop.
#[derive(Default)]
pub struct Network {
    pub conditions: watch::Sender<Conditions>,
    pending_loss: Mutex<Option<PendingLoss>>,
}

struct PendingLoss {
    client_id: String,
    loss: Loss,
    lost: oneshot::Sender<()>,
}

#[derive(Clone, Copy)]
pub(super) enum Route {
    /// From this broker.
    ToZookeeper(BrokerId),
    ToBroker(BrokerId),
}

/// One connection through a relay.
struct Link {
    route: Route,
    client_id: String,
}

impl Link {
    /// The conditions of the brokers at both ends, if this connects two different brokers.
    fn peers(&self, to: BrokerId, conditions: &Conditions) -> impl Iterator<Item = Condition> {
        let from = broker_behind(&self.client_id).filter(|&from| from != to);
        from.into_iter()
            .flat_map(move |from| [from, to])
            .filter_map(|id| conditions.get(&id))
            .copied()
    }

    fn is_cut(&self, conditions: &Conditions) -> bool {
        match self.route {
            Route::ToZookeeper(from) => {
                conditions.get(&from).is_some_and(|it| it.cut_from_zookeeper)
            }
            Route::ToBroker(to) => self.peers(to, conditions).any(|it| it.cut_from_peers),
        }
    }

    fn delay(&self, conditions: &Conditions) -> Duration {
        let delay_ms: u32 = match self.route {
            Route::ToZookeeper(from) => conditions.get(&from).map_or(0, |it| it.zookeeper_delay_ms),
            Route::ToBroker(to) => self.peers(to, conditions).map(|it| it.peers_delay_ms).sum(),
        };
        Duration::from_millis(delay_ms.into())
    }
}

/// Dropping it closes its port and its connections.
pub(super) struct Relay {
    pub address: Address,
    _accepting: JoinSet<()>,
}

/// The relays carry the brokers' heartbeats, so they must not queue behind the console's work. On a
/// busy machine a class makes enough of that for the brokers to lose their sessions.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = runtime::Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("relays").enable_all();
    builder.build().expect("a thread can be started")
});

impl Relay {
    pub fn open(network: &Arc<Network>, route: Route, to: Address) -> Result<Self, LaunchError> {
        let _on_relays_thread = RUNTIME.enter();
        let listen = || {
            let socket = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            socket.set_nonblocking(true)?;
            Ok((socket.local_addr()?, TcpListener::from_std(socket)?))
        };
        let (bound, socket) = listen().map_err(|cause| LaunchError::Port(0, cause))?;
        let (network, mut accepting) = (network.clone(), JoinSet::new());
        accepting.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let Ok((caller, _)) = socket.accept().await else {
                    // Out of descriptors, most likely: wait for one to come free.
                    connections.join_next().await;
                    continue;
                };
                let (network, to) = (network.clone(), to.clone());
                connections.spawn(async move { network.carry(caller, route, &to).await });
                while connections.try_join_next().is_some() {}
            }
        });
        let address = Address { host: bound.ip().to_string(), port: bound.port() };
        Ok(Self { address, _accepting: accepting })
    }
}

impl Network {
    /// Drops the next request or response of a client that connects through the relays. The
    /// receiver completes once that has happened.
    pub fn lose_next(&self, loss: Loss, client_id: &str) -> oneshot::Receiver<()> {
        let (lost, heard) = oneshot::channel();
        *self.pending_loss.lock() =
            Some(PendingLoss { client_id: client_id.to_owned(), loss, lost });
        heard
    }

    async fn carry(&self, mut caller: TcpStream, route: Route, to: &Address) -> io::Result<()> {
        let (opening, client_id) = match route {
            Route::ToZookeeper(_) => Default::default(),
            Route::ToBroker(_) => read_client_id(&mut caller).await?,
        };
        let link = Link { route, client_id };
        let mut callee = TcpStream::connect((to.host.as_str(), to.port)).await?;
        caller.set_nodelay(true).and(callee.set_nodelay(true))?;
        let (mut requests, mut to_caller) = caller.split();
        let (answers, mut to_callee) = callee.split();
        let mut conditions = self.conditions.subscribe();
        let all_requests = opening.chain(&mut requests);
        tokio::select! {
            biased;
            _ = conditions.wait_for(|conditions| link.is_cut(conditions)) => {}
            end = self.pass(all_requests, &mut to_callee, Loss::Request, &link) => return end,
            end = self.pass(answers, &mut to_caller, Loss::Answer, &link) => return end,
        }
        let mut nowhere = tokio::io::sink();
        tokio::select! {
            _ = conditions.wait_for(|conditions| !link.is_cut(conditions)) => {}
            _ = tokio::io::copy(&mut requests, &mut nowhere) => {}
        }
        Ok(())
    }

    /// Copies one direction, in which `loss` is what can be lost.
    async fn pass(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        loss: Loss,
        link: &Link,
    ) -> io::Result<()> {
        let (in_flight, mut arriving) = mpsc::channel(IN_FLIGHT);
        let read = async move {
            let mut buffer = Vec::with_capacity(BUFFER);
            // A reset counts as the end, so that what was sent before it still arrives.
            while from.read_buf(&mut buffer).await.unwrap_or(0) > 0 {
                let is_due =
                    |it: &mut PendingLoss| it.loss == loss && it.client_id == link.client_id;
                let pending_loss = self.pending_loss.lock().take_if(is_due);
                match pending_loss.map(|pending_loss| pending_loss.lost.send(())) {
                    None => drop(in_flight.send((Instant::now(), buffer.clone())).await),
                    Some(_) if loss == Loss::Answer => break,
                    Some(_) => {}
                }
                buffer.clear();
            }
            Ok(())
        };
        let write = async {
            while let Some((sent, bytes)) = arriving.recv().await {
                self.delay(link, sent).await;
                to.write_all(&bytes).await?;
            }
            Ok(())
        };
        tokio::try_join!(read, write).map(drop)
    }

    /// Waits until bytes that were sent at this time are due. Healing the link ends the wait.
    async fn delay(&self, link: &Link, sent: Instant) {
        let mut conditions = self.conditions.subscribe();
        loop {
            let due = sent + link.delay(&conditions.borrow_and_update());
            if due <= Instant::now() {
                return;
            }
            tokio::select! {
                () = sleep_until(due) => return,
                _ = conditions.changed() => {}
            }
        }
    }
}

/// Reads a connection's first request as far as its client id, and gives those bytes too.
async fn read_client_id(caller: &mut TcpStream) -> io::Result<(io::Cursor<Vec<u8>>, String)> {
    let mut opening = vec![0; BEFORE_CLIENT_ID];
    caller.read_exact(&mut opening).await?;
    let length = caller.read_i16().await?;
    let mut client_id = vec![0; length.try_into().unwrap_or(0)];
    caller.read_exact(&mut client_id).await?;
    opening.extend(length.to_be_bytes().iter().chain(&client_id));
    Ok((io::Cursor::new(opening), String::from_utf8_lossy(&client_id).into_owned()))
}

/// The broker that a client id belongs to. Broker 2 uses `2` as the controller, and `broker-2-...`
/// otherwise.
fn broker_behind(client_id: &str) -> Option<BrokerId> {
    let named = client_id.strip_prefix("broker-").and_then(|rest| rest.split('-').next());
    named.unwrap_or(client_id).parse().ok()
}

/// One broker's relays. Clients and the console reach the broker directly. Other brokers use its
/// `PEERS` listener, which advertises a relay's address.
pub struct BrokerRelays {
    /// One for each server of the ensemble.
    to_zookeeper: Vec<Relay>,
    chroot: String,
    pub(super) from_peers: Relay,
    peer_port: Reservation,
    http_port: Reservation,
}

impl BrokerRelays {
    pub fn open(
        id: BrokerId,
        zookeeper: &str,
        network: &Arc<Network>,
    ) -> Result<Self, LaunchError> {
        let (servers, chroot) = zookeeper.split_at(zookeeper.find('/').unwrap_or(zookeeper.len()));
        let to_zookeeper = servers.split(',').map(str::trim).map(|server| {
            let without_port = |_| Address { host: server.to_owned(), port: ZOOKEEPER_PORT };
            Relay::open(
                network,
                Route::ToZookeeper(id),
                server.parse().unwrap_or_else(without_port),
            )
        });
        let peer_port = Reservation::new(0)?;
        Ok(Self {
            to_zookeeper: to_zookeeper.try_collect()?,
            chroot: chroot.to_owned(),
            from_peers: Relay::open(network, Route::ToBroker(id), peer_port.address.clone())?,
            peer_port,
            http_port: Reservation::new(0)?,
        })
    }

    pub fn listener(&self) -> Listener {
        let (bound, advertised) = (self.peer_port.address.clone(), self.from_peers.address.clone());
        Listener { name: "PEERS", protocol: "PLAINTEXT", bound, advertised }
    }

    pub fn settings(&self) -> String {
        format!(
            "inter.broker.listener.name=PEERS\n\
             zurau.http.listener={http_port}\n\
             zurau.trace.enable=true\n\
             zookeeper.connect={servers}{chroot}",
            http_port = self.http_port.address,
            servers = self.to_zookeeper.iter().map(|relay| &relay.address).join(","),
            chroot = self.chroot,
        )
    }
}
