//! What a broker verifies before it registers: that its advertised addresses are its own, and
//! that it can connect to itself as its peers will.
//!
//! Only the listeners between brokers are dialled. Behind NAT or a published container port, the
//! address of any other listener may work for outside clients alone.

use std::time::Duration;

use anyhow::bail;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};
use uuid::Uuid;
use zurau_client::{Connection, ConnectionOptions};
use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::{BrokerId, BrokerInfo, Endpoint};
use zurau_wire::protocol::FrameReader;
use zurau_wire::security::sasl::{
    Credentials, EnabledMechanisms, Exchange, Login, Mechanism, Progress, Rejected,
};
use zurau_wire::security::{Dialer, Peers};
use zurau_zk::{ConfigEntity, QuotaName, Registration, Zookeeper};

use super::peer_listeners;
use crate::server::listener::Listener;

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

/// Returns once every check passes. A fault may be passing, such as a name that does not resolve
/// yet or the registration of a broker that this one replaces, so the checks are repeated for
/// `controller.socket.timeout.ms`. A SCRAM credential is awaited without limit, because a new
/// cluster's users are often added only after its brokers have been started.
pub async fn before_registering(
    broker: &BrokerInfo,
    listeners: &[Listener],
    peers: &Peers,
    settings: &Settings,
    zookeeper: &Zookeeper,
) -> anyhow::Result<()> {
    let limit = settings.millis(keys::CONTROLLER_SOCKET_TIMEOUT_MS);
    let check = async || {
        check_addresses(broker, &zookeeper.brokers().await?)?;
        for (name, dialer) in peer_listeners(settings, peers) {
            let listener = listeners.iter().find(|it| it.endpoint.listener == name);
            let endpoint = broker.endpoints.iter().find(|it| it.listener == name);
            let (listener, endpoint) = listener.zip(endpoint).expect("the settings are checked");
            check_connection(broker.id, endpoint, listener, &dialer, limit).await?;
            if let Some((login, offer)) = dialer.login.as_ref().zip(listener.acceptor.sasl.as_ref())
            {
                check_login(&name, login, offer, zookeeper).await?;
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
    dialer: &Dialer,
    timeout: Duration,
) -> Result<(), Fault> {
    let client_id = format!("broker-{id}-self-check-{}", Uuid::new_v4());
    let options = ConnectionOptions::new(&client_id, timeout).secured(dialer.clone());
    let refusal = Mutex::new(None);
    let is_probe = async |socket: TcpStream| {
        let accepted = listener.acceptor.accept(socket).await;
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
    let (user, mechanism) = (login.user.clone(), login.mechanism.name());
    let credentials = Credentials::default();
    if let Mechanism::Scram(_) = login.mechanism {
        let stored = zookeeper.config(&ConfigEntity::User(QuotaName::Named(user.clone()))).await?;
        if !stored.contains_key(mechanism) {
            return Err(Fault::NoCredential { user, mechanism });
        }
        credentials.set(&user, &stored);
    }
    let listener = listener.to_owned();
    log_in(login, offer, &credentials).map_err(|cause| Fault::Login {
        listener,
        user,
        mechanism,
        cause,
    })
}

/// Runs both sides of a login in memory.
fn log_in(
    login: &Login,
    offer: &EnabledMechanisms,
    credentials: &Credentials,
) -> Result<(), Rejected> {
    let (mut exchange, (mut attempt, mut token)) =
        (Exchange::Begun(login.mechanism), login.begin());
    while let (Progress::Continues(next), answer) =
        exchange.step(token.as_bytes(), offer, credentials)?
    {
        exchange = next;
        (attempt, token) = login.step(attempt, answer.as_bytes())?.ok_or(Rejected::Malformed)?;
    }
    Ok(())
}
