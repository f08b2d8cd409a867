//! Turns the addresses in the settings into bound sockets and into the endpoints to advertise,
//! and checks that those lead where they should.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::net::ToSocketAddrs;
use std::time::Duration;

use anyhow::bail;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;
use zurau_client::{Connection, ConnectionOptions};
use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::{BrokerEpoch, BrokerId, BrokerInfo, Endpoint};
use zurau_wire::protocol::FrameReader;
use zurau_wire::security::sasl::{Credentials, EnabledMechanisms, Login, Mechanism, Rejected};
use zurau_wire::security::{Acceptor, Dialer, SecuredListener};
use zurau_zk::{ConfigEntity, Error, QuotaName, Registration, Subject, Zookeeper};

use super::listener::{Listener, resolve};
use super::secrets::peers;

/// The endpoints to register, with what the settings leave open filled in.
pub fn advertised(settings: &Settings, bound: &[Listener]) -> Vec<Endpoint> {
    let mut endpoints = settings.advertised_listeners();
    for Endpoint { listener, address, .. } in &mut endpoints {
        if address.host.is_empty() {
            address.host = canonical_host_name();
        }
        let same = bound.iter().find(|bound| bound.endpoint.listener == *listener);
        if let (0, Some(same)) = (address.port, same) {
            address.port = same.endpoint.address.port;
        }
    }
    endpoints
}

/// As Java finds it: the name that this machine's address resolves back to, provided that it leads
/// to that address again, and otherwise the address.
fn canonical_host_name() -> String {
    let own = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let Ok(Some(address)) = resolve(&own, 0) else { return own };
    let leads_back = |name: &String| {
        (name.as_str(), 0).to_socket_addrs().is_ok_and(|mut all| all.any(|it| it == address))
    };
    let name = dns_lookup::lookup_addr(&address.ip()).ok().filter(leads_back);
    name.unwrap_or_else(|| address.ip().to_string())
}

const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// The probe's request is far smaller than this.
const MAX_REQUEST: usize = 1024;

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(transparent)]
    Zookeeper(#[from] zurau_zk::Error),
    #[error(
        "Broker {1} already advertises the address of {0}; give each broker its own \
         advertised.listeners"
    )]
    AddressTaken(Endpoint, BrokerId),
    #[error("Another broker answers at {0}; correct this broker's advertised.listeners")]
    OtherBroker(Endpoint),
    #[error(
        "This broker cannot connect to itself at {0} ({1}); check its advertised.listeners, and \
         the security settings of that listener"
    )]
    Unreachable(Endpoint, String),
    #[error(
        "This broker cannot log in to its own listener {listener} as {user} with {mechanism} \
         ({cause}); correct the username and password in its JAAS settings"
    )]
    Login { listener: String, user: String, mechanism: &'static str, cause: Rejected },
    #[error(
        "ZooKeeper has no {mechanism} credential for {user}, as whom this broker logs in to its \
         peers; add it with `zurau configs --zookeeper`"
    )]
    NoCredential { user: String, mechanism: &'static str },
}

/// What a broker verifies before it registers: that its advertised addresses are its own, and
/// that it can connect to itself as its peers will.
///
/// Only the listeners between brokers are dialled. Behind NAT or a published container port, the
/// address of any other listener may work for outside clients alone.
///
/// Returns once every check passes. A fault may be passing, such as a name that does not resolve
/// yet or the registration of a broker that this one replaces, so the checks are repeated for
/// `controller.socket.timeout.ms`. A SCRAM credential is awaited without limit, because a new
/// cluster's users are often added only after its brokers have been started.
pub async fn before_registering(
    broker: &BrokerInfo,
    listeners: &[Listener],
    secured: &[SecuredListener],
    settings: &Settings,
    zookeeper: &Zookeeper,
) -> anyhow::Result<()> {
    let limit = settings.millis(keys::CONTROLLER_SOCKET_TIMEOUT_MS);
    let check = async || {
        check_addresses(broker, &zookeeper.brokers().await?)?;
        for SecuredListener { endpoint, acceptor, dialer, .. } in secured {
            let (name, Some(dialer)) = (&endpoint.listener, dialer) else { continue };
            let listener = listeners.iter().find(|it| it.endpoint.listener == *name);
            let endpoint = broker.endpoints.iter().find(|it| it.listener == *name);
            let (listener, endpoint) = listener.zip(endpoint).expect("the settings are checked");
            check_connection(broker.id, endpoint, listener, acceptor, dialer, limit).await?;
            if let Some((login, offer)) = dialer.login.as_ref().zip(acceptor.sasl.as_ref()) {
                check_login(name, login, offer, zookeeper).await?;
            }
        }
        Ok(())
    };
    let (mut deadline, mut reported) = (Instant::now() + limit, String::new());
    while let Err(fault) = check().await {
        match fault {
            Fault::NoCredential { .. } => deadline = Instant::now() + limit,
            Fault::Zookeeper(_) => bail!(fault),
            _ if Instant::now() >= deadline => bail!(fault),
            _ => {}
        }
        if reported != fault.to_string() {
            reported = fault.to_string();
            tracing::warn!("Not registering yet: {fault}");
        }
        sleep(RETRY_PAUSE).await;
    }
    Ok(())
}

/// Two brokers that start together with one address both find it free. The later one to register
/// must then give way.
pub async fn after_registering(broker: &BrokerInfo, zookeeper: &Zookeeper) -> anyhow::Result<()> {
    let mut registered = zookeeper.brokers().await?;
    registered.sort_by_key(|registration| registration.epoch);
    let earlier = registered.split(|it| it.info.id == broker.id).next().unwrap_or_default();
    Ok(check_addresses(broker, earlier)?)
}

fn check_addresses(broker: &BrokerInfo, registered: &[Registration]) -> Result<(), Fault> {
    let mut others = registered.iter().map(|it| &it.info).filter(|other| other.id != broker.id);
    others.try_for_each(|other| match broker.endpoint_shared_with(other) {
        Some(endpoint) => Err(Fault::AddressTaken(endpoint.clone(), other.id)),
        None => Ok(()),
    })
}

/// Sends a request with a unique client id to the advertised address, through TLS if the listener
/// has it, and expects that request to arrive at the listener.
async fn check_connection(
    id: BrokerId,
    endpoint: &Endpoint,
    listener: &Listener,
    acceptor: &Acceptor,
    dialer: &Dialer,
    timeout: Duration,
) -> Result<(), Fault> {
    let client_id = format!("broker-{id}-self-check-{}", Uuid::new_v4());
    let options = ConnectionOptions::new(&client_id, timeout).secured(dialer.clone());
    let refusal = Mutex::new(None);
    let is_probe = async |socket: TcpStream| {
        let accepted = acceptor.accept(socket).await;
        let (mut stream, _) = accepted.map_err(|error| *refusal.lock() = Some(error)).ok()?;
        let request = FrameReader::new(MAX_REQUEST).read(&mut stream).await.ok()?;
        String::from_utf8_lossy(&request).contains(&client_id).then_some(())
    };
    // Any other caller is disconnected, and will try again as it does while a broker is down.
    let arrival = async {
        let mut callers = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.socket.accept() => match accepted {
                    Ok((socket, _)) => callers.push(is_probe(socket)),
                    Err(_) => sleep(RETRY_PAUSE).await,
                },
                Some(outcome) = callers.next() => if outcome.is_some() { return },
            }
        }
    };
    let opened = tokio::select! {
        biased;
        () = arrival => return Ok(()),
        opened = Connection::open(&endpoint.address, &options) => opened,
    };
    let Err(error) = opened else { return Err(Fault::OtherBroker(endpoint.clone())) };
    let refusal = refusal.lock().take().map(|it| format!("; the listener refused a caller: {it}"));
    let cause = format!("{}{}", error.failure, refusal.unwrap_or_default());
    Err(Fault::Unreachable(endpoint.clone(), cause))
}

async fn check_login(
    listener: &str,
    login: &Login,
    offer: &EnabledMechanisms,
    zookeeper: &Zookeeper,
) -> Result<(), Fault> {
    let (user, mechanism) = (login.user(), login.mechanism.name());
    let credentials = Credentials::default();
    if let Mechanism::Scram(_) = login.mechanism {
        let stored = zookeeper.config(&ConfigEntity::User(QuotaName::Named(user.clone()))).await?;
        if !stored.contains_key(mechanism) {
            return Err(Fault::NoCredential { user, mechanism });
        }
        credentials.set(&user, &stored);
    }
    let Err(cause) = login.rehearse(offer, &credentials) else { return Ok(()) };
    // While the brokers' password is being changed, one may start with the password that others
    // still have.
    peers::read(zookeeper, &credentials).await?;
    if credentials.is_of_a_broker(login) {
        return Ok(());
    }
    Err(Fault::Login { listener: listener.to_owned(), user, mechanism, cause })
}

/// A connection that worked is tried again after this long, since credentials can change.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);
pub const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// When a broker goes, the controller needs ZooKeeper first.
pub const AFTER_FAILOVER: Duration = Duration::from_millis(100);

/// Tries to connect to every other broker as replication and the controller do, and publishes the
/// failures in ZooKeeper. Only a broker has the credentials and the network position to find them.
pub struct PeerCheck {
    id: BrokerId,
    listeners: Vec<(String, Dialer)>,
}

impl PeerCheck {
    pub fn new(id: BrokerId, secured: &[SecuredListener]) -> Self {
        let dialled =
            |it: &SecuredListener| Some((it.endpoint.listener.clone(), it.dialer.clone()?));
        Self { id, listeners: secured.iter().filter_map(dialled).collect() }
    }

    /// Runs, through any number of sessions, until ZooKeeper is closed.
    pub async fn run(self, zookeeper: Zookeeper) {
        while let Ok(session) = zookeeper.session().await {
            let Err(error) = self.run_in(&session).await;
            tracing::debug!("cannot check the connections to other brokers: {error}");
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn run_in(&self, session: &Zookeeper) -> Result<Infallible, Error> {
        let mut reached: HashMap<BrokerEpoch, Instant> = HashMap::new();
        loop {
            let watch = session.watch(&Subject::Brokers).await?;
            reached.retain(|_, at| at.elapsed() < RECHECK_INTERVAL);
            let mut due = session.brokers().await?;
            due.retain(|peer| peer.info.id != self.id && !reached.contains_key(&peer.epoch));
            let outcomes = join_all(due.iter().map(|peer| self.connect(&peer.info))).await;
            let mut failures = BTreeMap::new();
            for (peer, outcome) in due.into_iter().zip(outcomes) {
                match outcome {
                    Ok(()) => drop(reached.insert(peer.epoch, Instant::now())),
                    Err(cause) => drop(failures.insert(peer.epoch, cause)),
                }
            }
            session.set_peer_failures(self.id, &failures).await?;
            let next_recheck =
                reached.values().map(|at| RECHECK_INTERVAL.saturating_sub(at.elapsed()));
            let next_retry = (!failures.is_empty()).then_some(RETRY_INTERVAL);
            let pause = next_recheck.chain(next_retry).min().unwrap_or(RECHECK_INTERVAL);
            timeout(pause, watch.fired()).await.ok();
            sleep(AFTER_FAILOVER).await;
        }
    }

    async fn connect(&self, peer: &BrokerInfo) -> Result<(), String> {
        for (name, dialer) in &self.listeners {
            let endpoint = peer.endpoints.iter().find(|endpoint| endpoint.listener == *name);
            let endpoint = endpoint.ok_or_else(|| format!("it has no listener named {name}"))?;
            let (theirs, ours) = (endpoint.protocol.name(), dialer.protocol().name());
            if theirs != ours {
                return Err(format!("its listener {name} is {theirs}, not {ours}"));
            }
            let client_id = format!("broker-{}-peer-check", self.id);
            let options =
                ConnectionOptions::new(client_id, CONNECT_TIMEOUT).secured(dialer.clone());
            Connection::open(&endpoint.address, &options).await.map_err(|it| it.to_string())?;
        }
        Ok(())
    }
}
