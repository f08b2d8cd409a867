//! Tries to connect to every other broker as replication and the controller do, and publishes the
//! failures in ZooKeeper. Only a broker has the credentials and the network position to find them.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use zurau_client::{Connection, ConnectionOptions};
use zurau_wire::config::Settings;
use zurau_wire::ids::{BrokerEpoch, BrokerId, BrokerInfo};
use zurau_wire::security::{Dialer, Peers};
use zurau_zk::{Error, Subject, Zookeeper};

/// A connection that worked is tried again after this long, since credentials can change.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct PeerCheck {
    id: BrokerId,
    listeners: Vec<(String, Dialer)>,
}

impl PeerCheck {
    pub fn new(id: BrokerId, settings: &Settings, peers: &Peers) -> Self {
        Self { id, listeners: super::peer_listeners(settings, peers) }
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
