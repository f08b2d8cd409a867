//! How many connections may be open: in all, on each listener and from each address.
//!
//! Clients must not lock the cluster's own brokers out, and a connection does not tell who opened
//! it until it sends a request. So a listener that brokers use admits connections past the limits
//! into a reserve. There each is unconfirmed until its requests show a broker, and the oldest
//! unconfirmed one is closed whenever a new one needs its place.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use parking_lot::Mutex;
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use zurau_storage::resources::open_files::{self, Holder};
use zurau_wire::config::{LiveSettings, Settings, keys};

use crate::quota::Quotas;

/// How far past `max.connections.per.ip` the reserve lets one address go, for brokers that share
/// it with clients. This keeps one address from filling the reserve.
const RESERVE_PER_ADDRESS: usize = 32;

/// The limit that keeps a connection out.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Limit {
    #[error("max.connections.per.ip is reached")]
    Address,
    #[error("its address's connection_creation_rate is reached")]
    Rate,
    #[error("listener.name.{}.max.connections is reached", .0.to_lowercase())]
    Listener(String),
    #[error("max.connections is reached")]
    Total,
    #[error("the clients' share of the limit on open files is reached")]
    OpenFiles,
}

pub struct ConnectionLimits {
    overrides: Mutex<HashMap<IpAddr, usize>>,
    /// The listeners to which other brokers connect.
    for_brokers: Vec<String>,
    /// As in Kafka, `max.connections` holds for those only if the broker has no other listener.
    has_one_listener: bool,
    reserve: Arc<Semaphore>,
    open: Mutex<Open>,
}

#[derive(Default)]
struct Open {
    /// This count and the next leave out the connections in the reserve.
    total: usize,
    by_listener: HashMap<String, usize>,
    by_address: HashMap<IpAddr, usize>,
    /// By order of arrival. Dropping a sender closes its connection.
    unconfirmed: BTreeMap<u64, (IpAddr, oneshot::Sender<()>)>,
    arrivals: u64,
}

/// Counts one connection against the limits until it is dropped.
pub struct Slot {
    limits: Arc<ConnectionLimits>,
    address: IpAddr,
    kind: SlotKind,
}

enum SlotKind {
    Ordinary { listener: String },
    Reserved { arrival: u64, _permit: OwnedSemaphorePermit },
}

/// A connection in the reserve that has not yet shown a broker.
pub struct Unconfirmed {
    limits: Arc<ConnectionLimits>,
    arrival: u64,
    /// What keeps it out if it is a client.
    pub limit: Limit,
}

/// Tells an unconfirmed connection that it must give its place to a newer one.
pub struct Displacement(oneshot::Receiver<()>, Limit);

pub struct Admitted {
    pub stream: TcpStream,
    pub slot: Slot,
    pub unconfirmed: Option<(Unconfirmed, Displacement)>,
}

impl ConnectionLimits {
    pub async fn new(settings: &Settings) -> anyhow::Result<Arc<Self>> {
        let for_brokers =
            [settings.inter_broker_listener()].into_iter().chain(settings.control_plane_listener());
        Ok(Arc::new(Self {
            overrides: Mutex::new(resolve_overrides(settings).await?),
            for_brokers: for_brokers.collect(),
            has_one_listener: settings.listeners().len() == 1,
            reserve: Arc::new(Semaphore::new(open_files::reserve_for_brokers())),
            open: Mutex::default(),
        }))
    }

    /// Resolves `max.connections.per.ip.overrides` at each change, so that no accept waits for DNS.
    pub async fn follow(self: Arc<Self>, settings: Arc<LiveSettings>) {
        let mut changes = settings.watch();
        changes.mark_changed();
        while changes.changed().await.is_ok() {
            match resolve_overrides(&settings.current()).await {
                Ok(overrides) => *self.overrides.lock() = overrides,
                Err(error) => tracing::warn!("{error:#}; the earlier overrides stay"),
            }
        }
    }

    pub fn open(&self) -> usize {
        self.open.lock().by_address.values().sum()
    }

    /// Finds a place for a new connection, or closes it.
    pub async fn admit(
        self: &Arc<Self>,
        stream: TcpStream,
        address: IpAddr,
        listener: &String,
        settings: &Settings,
        quotas: &Quotas,
    ) -> Result<Admitted, Limit> {
        let stream = on_low_descriptor(stream).ok_or(Limit::OpenFiles)?;
        let limit = {
            let mut open = self.open.lock();
            match self.check(&open, &stream, address, listener, settings) {
                Ok(()) if !quotas.admit_connection(address, Instant::now()) => Limit::Rate,
                Ok(()) => {
                    open.total += 1;
                    *open.by_listener.entry(listener.clone()).or_default() += 1;
                    let kind = SlotKind::Ordinary { listener: listener.clone() };
                    let slot = self.slot(&mut open, address, kind);
                    return Ok(Admitted { stream, slot, unconfirmed: None });
                }
                Err(limit) => limit,
            }
        };
        if !self.for_brokers.contains(listener) || !self.make_room_for(address, settings) {
            return Err(limit);
        }
        self.admit_to_reserve(stream, address, limit).await
    }

    fn check(
        &self,
        open: &Open,
        stream: &TcpStream,
        address: IpAddr,
        listener: &String,
        settings: &Settings,
    ) -> Result<(), Limit> {
        let per_address = self.most_from(address, settings);
        let on_listener = open.by_listener.get(listener).copied().unwrap_or(0);
        let is_exempt = !self.has_one_listener && self.for_brokers.contains(listener);
        if open.by_address.get(&address).copied().unwrap_or(0) >= per_address {
            Err(Limit::Address)
        } else if settings.max_connections_on(listener).is_some_and(|most| on_listener >= most) {
            Err(Limit::Listener(listener.clone()))
        } else if open.total >= settings.get(keys::MAX_CONNECTIONS) as usize && !is_exempt {
            Err(Limit::Total)
        } else if open.total >= open_files::most_client_connections()
            || !Holder::Client.may_keep(stream)
        {
            Err(Limit::OpenFiles)
        } else {
            Ok(())
        }
    }

    fn most_from(&self, address: IpAddr, settings: &Settings) -> usize {
        let own = self.overrides.lock().get(&address).copied();
        own.unwrap_or(settings.get(keys::MAX_CONNECTIONS_PER_IP) as usize)
    }

    /// Says whether the address may have one more connection in the reserve, and closes its oldest
    /// unconfirmed one if that is needed. An address whose limit is 0 is barred altogether.
    fn make_room_for(&self, address: IpAddr, settings: &Settings) -> bool {
        let (most, mut open) = (self.most_from(address, settings), self.open.lock());
        if open.by_address.get(&address).copied().unwrap_or(0) < most + RESERVE_PER_ADDRESS {
            return most > 0;
        }
        let oldest = open.unconfirmed.iter().find(|(_, (from, _))| *from == address);
        let oldest = oldest.map(|(&arrival, _)| arrival);
        most > 0 && oldest.is_some_and(|arrival| open.unconfirmed.remove(&arrival).is_some())
    }

    async fn admit_to_reserve(
        self: &Arc<Self>,
        stream: TcpStream,
        address: IpAddr,
        limit: Limit,
    ) -> Result<Admitted, Limit> {
        if !Holder::Broker.may_keep(&stream) {
            // A broker tries again, and then finds the descriptor that this frees.
            self.close_oldest_unconfirmed();
            return Err(Limit::OpenFiles);
        }
        let permit = match self.reserve.clone().try_acquire_owned() {
            Ok(permit) => permit,
            Err(_) if self.close_oldest_unconfirmed() => {
                self.reserve.clone().acquire_owned().await.expect("the reserve is never closed")
            }
            Err(_) => return Err(limit),
        };
        let (mut open, (keep, closed)) = (self.open.lock(), oneshot::channel());
        open.arrivals += 1;
        let arrival = open.arrivals;
        open.unconfirmed.insert(arrival, (address, keep));
        let slot = self.slot(&mut open, address, SlotKind::Reserved { arrival, _permit: permit });
        let displacement = Displacement(closed, limit.clone());
        let unconfirmed = Unconfirmed { limits: self.clone(), arrival, limit };
        Ok(Admitted { stream, slot, unconfirmed: Some((unconfirmed, displacement)) })
    }

    /// Returns whether there was a connection to close.
    fn close_oldest_unconfirmed(&self) -> bool {
        self.open.lock().unconfirmed.pop_first().is_some()
    }

    fn slot(self: &Arc<Self>, open: &mut Open, address: IpAddr, kind: SlotKind) -> Slot {
        *open.by_address.entry(address).or_default() += 1;
        Slot { limits: self.clone(), address, kind }
    }
}

impl Unconfirmed {
    /// Lets the connection stay, unless it has lost its place already.
    pub fn confirm(self) -> Result<(), Limit> {
        let keep = self.limits.open.lock().unconfirmed.remove(&self.arrival);
        keep.and_then(|(_, keep)| keep.send(()).ok()).ok_or(self.limit)
    }
}

impl Displacement {
    /// Gives the limit that the connection had passed, or `None` once it is confirmed.
    pub async fn wait(self) -> Option<Limit> {
        self.0.await.err().map(|_| self.1)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut open = self.limits.open.lock();
        match &self.kind {
            SlotKind::Ordinary { listener } => {
                open.total -= 1;
                *open.by_listener.get_mut(listener).expect("the slot was counted") -= 1;
            }
            SlotKind::Reserved { arrival, .. } => drop(open.unconfirmed.remove(arrival)),
        }
        match open.by_address.get_mut(&self.address) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(open.by_address.remove(&self.address)),
        }
    }
}

/// Moves a new connection from one of the last descriptors to a lower one, if the logs can give
/// one back. `None` means that it had to be closed.
pub fn on_low_descriptor(stream: TcpStream) -> Option<TcpStream> {
    if Holder::Client.may_keep(&stream) {
        return Some(stream);
    }
    zurau_storage::close_unused_files();
    let stream = stream.into_std().ok()?;
    let lower = stream.try_clone().ok().filter(|copy| copy.as_raw_fd() < stream.as_raw_fd());
    TcpStream::from_std(lower.unwrap_or(stream)).ok()
}

async fn resolve_overrides(settings: &Settings) -> anyhow::Result<HashMap<IpAddr, usize>> {
    let mut overrides = HashMap::new();
    for (host, limit) in settings.max_connections_overrides() {
        let addresses = lookup_host((host.as_str(), 0)).await.with_context(|| {
            format!("Cannot resolve {host:?} in max.connections.per.ip.overrides")
        })?;
        overrides.extend(addresses.map(|address| (address.ip(), limit)));
    }
    Ok(overrides)
}
