//! Relays on the way to ZooKeeper and between the brokers, which can be cut without being root.
//!
//! A cut is silence, as when a cable is pulled: nothing passes and nothing is closed. The
//! connections that it has touched are closed when it heals.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use zurau_wire::ids::{Address, BrokerId};

use super::LaunchError;

const BUFFER: usize = 64 << 10;
/// A request's size, API key, version and correlation id come before its client id.
const BEFORE_CLIENT_ID: usize = 12;

/// What has been done to a broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Condition {
    pub process: Process,
    pub cut_from_zookeeper: bool,
    pub cut_from_peers: bool,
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

/// One message that a client is to lose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// It vanishes without a trace.
    Request,
    /// The connection breaks instead.
    Answer,
}

/// What all relays of a cluster obey.
#[derive(Default)]
pub struct Network {
    pub conditions: watch::Sender<Conditions>,
    trap: Mutex<Option<Trap>>,
}

struct Trap {
    client_id: String,
    loss: Loss,
    sprung: oneshot::Sender<()>,
}

#[derive(Clone, Copy)]
pub(super) enum Route {
    /// From this broker.
    ToZookeeper(BrokerId),
    ToBroker(BrokerId),
}

/// Dropping it closes its port and its connections.
pub(super) struct Relay {
    pub address: Address,
    _accepting: JoinSet<()>,
}

impl Relay {
    pub fn open(network: &Arc<Network>, route: Route, to: Address) -> Result<Self, LaunchError> {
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
    /// Has a client that talks through the relays lose its next request or answer. The receiver
    /// hears when that has happened.
    pub fn lose_next(&self, loss: Loss, client_id: &str) -> oneshot::Receiver<()> {
        let (sprung, heard) = oneshot::channel();
        *self.trap.lock() = Some(Trap { client_id: client_id.to_owned(), loss, sprung });
        heard
    }

    async fn carry(&self, mut caller: TcpStream, route: Route, to: &Address) -> io::Result<()> {
        let (opening, client_id) = match route {
            Route::ToZookeeper(_) => Default::default(),
            Route::ToBroker(_) => read_client_id(&mut caller).await?,
        };
        let peer = broker_behind(&client_id);
        let is_cut = |conditions: &Conditions| {
            let of = |id| conditions.get(&id).copied().unwrap_or_default();
            match route {
                Route::ToZookeeper(from) => of(from).cut_from_zookeeper,
                Route::ToBroker(to) => peer.is_some_and(|from| {
                    from != to && (of(from).cut_from_peers || of(to).cut_from_peers)
                }),
            }
        };
        let mut callee = TcpStream::connect((to.host.as_str(), to.port)).await?;
        caller.set_nodelay(true).and(callee.set_nodelay(true))?;
        let (mut requests, mut to_caller) = caller.split();
        let (answers, mut to_callee) = callee.split();
        let mut conditions = self.conditions.subscribe();
        let all_requests = opening.chain(&mut requests);
        tokio::select! {
            biased;
            _ = conditions.wait_for(is_cut) => {}
            end = self.pass(all_requests, &mut to_callee, Loss::Request, &client_id) => return end,
            end = self.pass(answers, &mut to_caller, Loss::Answer, &client_id) => return end,
        }
        let mut nowhere = tokio::io::sink();
        tokio::select! {
            _ = conditions.wait_for(|conditions| !is_cut(conditions)) => {}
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
        client_id: &str,
    ) -> io::Result<()> {
        let mut buffer = Vec::with_capacity(BUFFER);
        while from.read_buf(&mut buffer).await? > 0 {
            let trap = self.trap.lock().take_if(|it| it.loss == loss && it.client_id == client_id);
            match trap.map(|trap| trap.sprung.send(())) {
                None => to.write_all(&buffer).await?,
                Some(_) if loss == Loss::Answer => break,
                Some(_) => {}
            }
            buffer.clear();
        }
        Ok(())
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

/// A broker calls itself `2` as the controller, and `broker-2-...` otherwise.
fn broker_behind(client_id: &str) -> Option<BrokerId> {
    let named = client_id.strip_prefix("broker-").and_then(|rest| rest.split('-').next());
    named.unwrap_or(client_id).parse().ok()
}
