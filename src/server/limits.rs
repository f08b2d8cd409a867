//! How many connections may be open, in all and from each address.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use tokio::net::{TcpStream, lookup_host};

use crate::config::{LiveSettings, Settings, keys};
use crate::log;

/// For ZooKeeper, connections to other brokers, checkpoints and the runtime.
const RESERVED_FILES: usize = 32;

pub struct ConnectionLimits {
    overrides: Mutex<HashMap<IpAddr, usize>>,
    /// Listeners on which `max.connections` must not keep the cluster's own brokers out.
    protected: Vec<String>,
    /// The logs need the other file descriptors: running out would take their directory offline.
    most_sockets: usize,
    open: Mutex<Open>,
}

#[derive(Default)]
struct Open {
    total: usize,
    by_address: HashMap<IpAddr, usize>,
}

/// One connection's place within the limits.
pub struct Seat(Arc<ConnectionLimits>, IpAddr);

impl ConnectionLimits {
    pub async fn new(settings: &Settings) -> anyhow::Result<Arc<Self>> {
        let between_brokers =
            (settings.listeners().len() > 1).then(|| settings.inter_broker_listener());
        let protected = between_brokers.into_iter().chain(settings.control_plane_listener());
        let most_sockets = (*log::DESCRIPTORS as usize / 2).saturating_sub(RESERVED_FILES);
        Ok(Arc::new(Self {
            overrides: Mutex::new(resolve_overrides(settings).await?),
            most_sockets,
            protected: protected.collect(),
            open: Mutex::default(),
        }))
    }

    /// Keeps the overrides up with the settings, whose host names no accept should wait for.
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
        self.open.lock().total
    }

    /// A refusal names the setting.
    pub fn admit(
        self: &Arc<Self>,
        address: IpAddr,
        listener: &String,
        settings: &Settings,
    ) -> Result<Seat, &'static str> {
        let per_address = settings.get(keys::MAX_CONNECTIONS_PER_IP) as usize;
        let per_address = self.overrides.lock().get(&address).copied().unwrap_or(per_address);
        let mut open = self.open.lock();
        if open.by_address.get(&address).copied().unwrap_or(0) >= per_address {
            return Err("max.connections.per.ip");
        }
        if open.total >= self.most_sockets {
            return Err("half of the limit on open files");
        }
        let is_full = open.total >= settings.get(keys::MAX_CONNECTIONS) as usize;
        if is_full && !self.protected.contains(listener) {
            return Err("max.connections");
        }
        open.total += 1;
        *open.by_address.entry(address).or_default() += 1;
        Ok(Seat(self.clone(), address))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut open = self.0.open.lock();
        open.total -= 1;
        match open.by_address.get_mut(&self.1) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(open.by_address.remove(&self.1)),
        }
    }
}

/// Gives a new connection a descriptor that the logs can spare, or else closes it.
pub fn on_spare_descriptor(stream: TcpStream) -> Option<TcpStream> {
    if !log::is_needed_for_writes(&stream) {
        return Some(stream);
    }
    log::close_unused_files();
    let lowest = stream.into_std().ok()?.try_clone().ok()?;
    TcpStream::from_std(lowest).ok().filter(|stream| !log::is_needed_for_writes(stream))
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
