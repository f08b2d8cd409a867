//! What a new secret must pass before it is used. Each check gives the cause of its refusal.
//!
//! A connection that fails with the secrets in use too is no reason to refuse new ones. Otherwise
//! brokers whose certificates have expired could not be given valid ones.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::lookup_host;
use tokio::task::block_in_place;
use zurau_client::{Connection, ConnectionOptions, Failure};
use zurau_wire::config::Settings;
use zurau_wire::ids::{Address, BrokerInfo};
use zurau_wire::security::acl::{Operation, Requester, Resource};
use zurau_wire::security::sasl::Mechanism;
use zurau_wire::security::zookeeper::SecuredSession;
use zurau_wire::security::{Part, Secret, SecuredListener};
use zurau_zk::{Options, Zookeeper};

use super::Secrets;
use super::peers::Peer;

const TRIAL_TIMEOUT: Duration = Duration::from_secs(5);

/// One listener before and after a change.
struct Change<'a> {
    secrets: &'a Secrets,
    settings: &'a Settings,
    current: &'a SecuredListener,
    next: &'a SecuredListener,
    parts: Vec<Part>,
}

impl Secrets {
    /// The listener with these changes, if they pass.
    pub(super) async fn checked(
        &self,
        current: &SecuredListener,
        settings: &Settings,
        changes: &[&Secret],
    ) -> Result<SecuredListener, String> {
        let next = current.with(settings, changes).map_err(|error| error.to_string())?;
        let parts = changes.iter().map(|change| change.part).collect();
        Change { secrets: self, settings, current, next: &next, parts }.check().await?;
        Ok(next)
    }
}

impl Change<'_> {
    async fn check(&self) -> Result<(), String> {
        let own = self.address_of(&self.secrets.me);
        if self.has(Part::Keystore) {
            self.next.check_replaces(self.current, own.map(|it| &*it.host))?;
        }
        let Some(own) = own.filter(|_| self.next.dialer.is_some()) else { return Ok(()) };
        let peers = self.secrets.peers.read().clone();
        peers.iter().try_for_each(|peer| self.check_admits(peer))?;
        self.check_own_handshake(&own.host).await?;
        self.check_own_login()?;
        self.check_rights(own).await?;
        for peer in peers.iter().filter(|_| self.has(Part::Keystore)) {
            self.check_is_trusted_by(peer, &own.host).await?;
        }
        // The checks in memory come first, because a failed trial is a warning in the peer's log.
        let trials = peers.iter().filter(|_| self.parts != [Part::Users]);
        let trials = Vec::from_iter(trials.map(|peer| self.check_reaches(peer)));
        join_all(trials).await.into_iter().collect()
    }

    fn has(&self, part: Part) -> bool {
        self.parts.contains(&part)
    }

    fn name(&self) -> &str {
        &self.current.endpoint.listener
    }

    fn address_of<'a>(&self, broker: &'a BrokerInfo) -> Option<&'a Address> {
        broker.endpoints.iter().find(|it| it.listener == self.name()).map(|it| &it.address)
    }

    /// A Java broker does not say as whom it logs in, and is taken to do as this one has done.
    fn check_admits(&self, peer: &Peer) -> Result<(), String> {
        let own = || self.current.login().map(|login| (login.mechanism, login.user()));
        match peer.login(self.name()).or_else(own) {
            Some((Mechanism::Plain, user)) if !self.next.has_same_password(self.current, &user) => {
                Err(format!(
                    "broker {} logs in as {user:?} with the password that it has now; add another \
                     user to every broker, and let them all log in as that one first",
                    peer.info.id
                ))
            }
            _ => Ok(()),
        }
    }

    /// The controller connects to its own broker as it does to any other.
    async fn check_own_handshake(&self, host: &str) -> Result<(), String> {
        if !self.has(Part::Keystore) && !self.has(Part::Truststore) {
            return Ok(());
        }
        let handshake = self.next.rehearse(self.settings, host, None, self.next).await;
        handshake.map_err(|cause| format!("this broker could not connect to itself ({cause})"))
    }

    fn check_own_login(&self) -> Result<(), String> {
        let Some((login, offer)) = self.next.login().zip(self.next.acceptor.sasl.as_ref()) else {
            return Ok(());
        };
        let is_plain = login.mechanism == Mechanism::Plain;
        let is_concerned = self.has(Part::Login) || (is_plain && self.has(Part::Users));
        if !is_concerned
            || block_in_place(|| login.rehearse(offer, &self.secrets.credentials)).is_ok()
        {
            return Ok(());
        }
        let (user, mechanism) = (login.user(), login.mechanism.name());
        Err(if is_plain {
            format!("this broker logs in as {user:?}, and its own users would not admit that")
        } else {
            format!("the new password is not that of a stored {mechanism} credential of {user:?}")
        })
    }

    async fn check_rights(&self, own: &Address) -> Result<(), String> {
        let (before, after) = (self.current.own_user(), self.next.own_user());
        if before == after {
            return Ok(());
        }
        let after = after.ok_or("ssl.principal.mapping.rules gives its subject no user")?;
        let (Some(authorizer), Some(before)) = (&self.secrets.authorizer, before) else {
            return Ok(());
        };
        let found = lookup_host((own.host.as_str(), 0)).await;
        let mut hosts = found.map_err(|cause| format!("cannot resolve {}: {cause}", own.host))?;
        let may_act = |user: &str, host| {
            let granted = authorizer.granted(Requester { user, host }, Resource::Cluster);
            granted.contains(Operation::ClusterAction)
        };
        if hosts.any(|it| may_act(&before, it.ip()) && !may_act(&after, it.ip())) {
            return Err(format!(
                "this broker would be {after:?}, who has no right to ClusterAction"
            ));
        }
        Ok(())
    }

    /// A peer that does not publish its truststore is taken to have the one that this broker has
    /// had, which is Kafka's rule.
    async fn check_is_trusted_by(&self, peer: &Peer, host: &str) -> Result<(), String> {
        let (settings, trusted) = (self.settings, peer.truststore(self.name()));
        match self.next.rehearse(settings, host, trusted, self.current).await {
            Err(cause)
                if self.current.rehearse(settings, host, trusted, self.current).await.is_ok() =>
            {
                Err(format!(
                    "broker {} could not connect to this one ({cause}); add the new authority to \
                     every broker's truststore first",
                    peer.info.id
                ))
            }
            _ => Ok(()),
        }
    }

    async fn check_reaches(&self, peer: &Peer) -> Result<(), String> {
        let (id, Some(address)) = (peer.info.id, self.address_of(&peer.info)) else {
            return Ok(());
        };
        let Err(failure) = self.dial(self.next, address).await else { return Ok(()) };
        if let Failure::Connect(_) | Failure::TimedOut(_) = failure {
            // Nothing but the peer's own answer shows that it does not need what is given up.
            let gives_up = self.has(Part::Login) || !self.next.trusts_all_that(self.current);
            let unknown = || format!("broker {id} cannot be reached to try the change ({failure})");
            return if gives_up { Err(unknown()) } else { Ok(()) };
        }
        match self.dial(self.current, address).await {
            Ok(()) | Err(Failure::TimedOut(_)) => {
                Err(format!("this broker could not connect to broker {id} ({failure})"))
            }
            Err(_) => Ok(()),
        }
    }

    async fn dial(&self, listener: &SecuredListener, address: &Address) -> Result<(), Failure> {
        let client_id = format!("broker-{}-peer-check", self.secrets.me.id);
        let options = ConnectionOptions::new(client_id, TRIAL_TIMEOUT)
            .secured(listener.dialer.clone().unwrap_or_default());
        Connection::open(address, &options).await.map(drop).map_err(|error| error.failure)
    }
}

/// Opens a session with the new secrets, and closes it.
pub async fn check_session(current: &SecuredSession, next: &SecuredSession) -> Result<(), String> {
    next.check_replaces(current)?;
    let (connection_timeout, create_chroot) = (TRIAL_TIMEOUT, false);
    let options = Options { connection_timeout, create_chroot, ..next.options.clone() };
    Zookeeper::connect(options).await.map_err(|error| error.to_string())?.close().await;
    Ok(())
}
