//! What brokers tell each other through ZooKeeper, so that none changes a secret that another
//! still depends on: whom each trusts, as whom it logs in, and its own SCRAM credential.

use std::convert::Infallible;
use std::sync::Arc;

use tokio::time::sleep;
use zurau_wire::ids::BrokerInfo;
use zurau_wire::security::SecuredListener;
use zurau_wire::security::sasl::{Credential, Credentials, Mechanism};
use zurau_zk::{EntityConfig, Error, Subject, Zookeeper};

use super::Secrets;
use crate::server::addresses::{AFTER_FAILOVER, RETRY_INTERVAL};

// Each fact is named by its listener and one of these.
const TRUSTSTORE: &str = ".truststore";
const USER: &str = ".user";
const MECHANISM: &str = ".mechanism";
/// The tools hide a value whose name ends in this way.
const CREDENTIAL: &str = ".credential.secret";

pub struct Peer {
    pub info: BrokerInfo,
    /// Empty for a Java broker.
    facts: EntityConfig,
}

impl Peer {
    fn fact(&self, listener: &str, kind: &str) -> Option<&str> {
        self.facts.get(&format!("{listener}{kind}")).map(String::as_str)
    }

    pub fn truststore(&self, listener: &str) -> Option<&str> {
        self.fact(listener, TRUSTSTORE)
    }

    pub fn login(&self, listener: &str) -> Option<(Mechanism, String)> {
        let mechanism = Mechanism::named(self.fact(listener, MECHANISM)?)?;
        Some((mechanism, self.fact(listener, USER)?.to_owned()))
    }

    fn credentials(&self) -> impl Iterator<Item = (String, Credential)> {
        self.facts.iter().filter_map(|(name, text)| {
            let (Mechanism::Scram(hash), user) = self.login(name.strip_suffix(CREDENTIAL)?)? else {
                return None;
            };
            Some((user, Credential::parse(hash, text)?))
        })
    }
}

/// What a broker with these listeners publishes. Deriving a credential takes milliseconds.
pub fn facts(listeners: &[SecuredListener], credentials: &Credentials) -> EntityConfig {
    let mut facts = EntityConfig::new();
    for listener in listeners.iter().filter(|it| it.dialer.is_some()) {
        let login = listener.login();
        for (kind, value) in [
            (TRUSTSTORE, listener.published_truststore()),
            (USER, login.map(|it| it.user())),
            (MECHANISM, login.map(|it| it.mechanism.name().to_owned())),
            (CREDENTIAL, login.and_then(|it| it.credential(credentials)).map(|it| it.to_string())),
        ] {
            facts.extend(
                value.map(|value| (format!("{}{kind}", listener.endpoint.listener), value)),
            );
        }
    }
    facts
}

/// Gives every registered broker, and makes `credentials` admit their logins.
pub async fn read(zookeeper: &Zookeeper, credentials: &Credentials) -> Result<Vec<Peer>, Error> {
    let mut published = zookeeper.peer_security().await?;
    let brokers = zookeeper.brokers().await?.into_iter().map(|registration| Peer {
        facts: published.remove(&registration.info.id).unwrap_or_default(),
        info: registration.info,
    });
    let brokers = Vec::from_iter(brokers);
    credentials.set_of_brokers(brokers.iter().flat_map(Peer::credentials).collect());
    Ok(brokers)
}

impl Secrets {
    /// Whether the connections between brokers have TLS or a login.
    pub fn concern_peers(&self) -> bool {
        self.secured().iter().any(|listener| listener.dialer.is_some())
    }

    pub async fn read_peers(&self, zookeeper: &Zookeeper) -> Result<(), Error> {
        let mut peers = read(zookeeper, &self.credentials).await?;
        peers.retain(|peer| peer.info.id != self.me.id);
        *self.peers.write() = Arc::new(peers);
        Ok(())
    }

    /// Runs, through any number of sessions, until ZooKeeper is closed.
    pub async fn follow_peers(self: Arc<Self>, zookeeper: Zookeeper) {
        while let Ok(session) = zookeeper.session().await {
            let Err(error) = self.follow_peers_in(&session).await;
            if !matches!(error, Error::SessionEnded | Error::Closed) {
                tracing::warn!("cannot exchange logins and truststores with the brokers: {error}");
                sleep(RETRY_INTERVAL).await;
            }
        }
    }

    async fn follow_peers_in(&self, session: &Zookeeper) -> Result<Infallible, Error> {
        let mut own = self.published.subscribe();
        loop {
            let brokers = session.watch(&Subject::Brokers).await?;
            let others = session.watch_peer_security().await?;
            self.read_peers(session).await?;
            let facts = own.borrow_and_update().clone();
            match session.set_peer_security(self.me.id, &facts).await {
                // The registration that is still to come fires the watch.
                Ok(()) | Err(Error::NotRegistered | Error::SessionEnded) => {}
                Err(error) => return Err(error),
            }
            tokio::select! {
                () = brokers.fired() => sleep(AFTER_FAILOVER).await,
                () = others.fired() => {}
                _ = own.changed() => {}
            }
        }
    }
}
