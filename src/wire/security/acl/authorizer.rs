//! A broker's copy of the ACLs: it decides by them, and keeps them equal to ZooKeeper's.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use itertools::Itertools;
use parking_lot::RwLock;
use zurau_zk::{AclWatcher, Error, Result, Zookeeper};

use super::index::Index;
use super::{
    Acls, Entries, Filter, Operation, Operations, Principal, Requester, Resource, ResourcePattern,
    store,
};
use crate::clock;
use crate::config::{Settings, keys};
use crate::security::SetupError;

const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// Denials are logged at a limited rate, so that a denied client cannot fill the disk.
const REPORT_INTERVAL_MS: i64 = 100;
const REPORT_BURST: i64 = 100;

/// What the settings add to the ACLs.
pub struct Policy {
    super_users: HashSet<String>,
    /// What everybody may do to a resource that no ACL covers.
    uncovered: Operations,
}

impl Policy {
    /// `None` if the broker is to have no authorizer.
    pub fn new(settings: &Settings) -> Result<Option<Self>, SetupError> {
        if settings.get(keys::AUTHORIZER_CLASS_NAME).is_empty() {
            return Ok(None);
        }
        let listed = settings.get(keys::SUPER_USERS);
        let listed = listed.split(';').map(str::trim).filter(|entry| !entry.is_empty());
        let principals: Vec<Principal> = (listed.map(str::parse).try_collect())
            .map_err(|reason| SetupError::invalid(keys::SUPER_USERS.name, reason))?;
        let is_open = settings.get(keys::ALLOW_EVERYONE_IF_NO_ACL_FOUND);
        Ok(Some(Self {
            super_users: principals.iter().filter_map(Principal::user).map_into().collect(),
            uncovered: if is_open { Operations::ALL } else { Operations::default() },
        }))
    }

    pub(super) fn granted(&self, index: &Index, who: Requester, resource: Resource) -> Operations {
        if self.super_users.contains(who.user) {
            return Operations::ALL;
        }
        index.granted(who, resource).unwrap_or(self.uncovered)
    }
}

pub struct Authorizer {
    policy: Policy,
    index: RwLock<Index>,
    zookeeper: Zookeeper,
    /// Held from a read of ZooKeeper until its result is applied, so that an older read never
    /// overwrites a newer one.
    refreshing: tokio::sync::Mutex<()>,
    /// The time up to which the allowance for reports of denials has been used.
    reported_until_ms: AtomicI64,
}

impl Authorizer {
    /// Reads every ACL, and fails if one is malformed. [`Self::follow`] takes the watcher.
    pub async fn load(policy: Policy, zookeeper: Zookeeper) -> Result<(Arc<Self>, AclWatcher)> {
        let watcher = zookeeper.watch_acls().await?;
        let mut index = Index::default();
        for (pattern, entries) in store::select(&zookeeper, &Filter::default()).await? {
            index.set(pattern, entries);
        }
        let (index, refreshing, reported_until_ms) = (index.into(), ().into(), 0.into());
        Ok((Arc::new(Self { policy, index, zookeeper, refreshing, reported_until_ms }), watcher))
    }

    pub fn granted(&self, who: Requester, resource: Resource) -> Operations {
        self.policy.granted(&self.index.read(), who, resource)
    }

    pub fn report_denial(&self, who: Requester, operation: Operation, resource: Resource) {
        let now = clock::now_ms();
        let spend = |until: i64| {
            let until = until.max(now - REPORT_BURST * REPORT_INTERVAL_MS) + REPORT_INTERVAL_MS;
            (until <= now).then_some(until)
        };
        if self.reported_until_ms.fetch_update(Relaxed, Relaxed, spend).is_ok() {
            let (user, host) = (who.user.escape_debug(), who.host);
            tracing::info!("denied {operation} on {resource} to User:{user} at {host}");
        }
    }

    pub fn select(&self, filter: &Filter) -> Acls {
        filter.select(self.index.read().acls())
    }

    /// The new ACLs are in force on this broker when this returns, and on the others once they see
    /// the change notification.
    pub async fn add(&self, acls: &Acls) -> Result<()> {
        store::add(&self.zookeeper, acls).await?;
        self.refresh(acls.keys().cloned().collect()).await
    }

    /// Gives what each filter removed.
    pub async fn remove(&self, filters: &[Filter]) -> Result<Vec<Acls>> {
        let removed = store::remove(&self.zookeeper, filters).await?;
        self.refresh(removed.iter().flat_map(Acls::keys).cloned().collect()).await?;
        Ok(removed)
    }

    /// Runs until the connection to ZooKeeper is closed. Meanwhile the last ACLs read stay in
    /// force.
    pub async fn follow(self: Arc<Self>, watcher: AclWatcher) {
        let mut watcher = Some(watcher);
        loop {
            let Err(error) = self.follow_session(watcher.take()).await;
            match error {
                Error::Closed => return,
                Error::SessionEnded => {}
                error => {
                    tracing::warn!("Cannot read the changed ACLs: {error}");
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// Without a watcher changes may have been missed, so everything is read again.
    async fn follow_session(
        &self,
        watcher: Option<AclWatcher>,
    ) -> Result<std::convert::Infallible> {
        let mut watcher = match watcher {
            Some(watcher) => watcher,
            None => {
                let watcher = self.zookeeper.watch_acls().await?;
                let mut patterns = self.zookeeper.acl_patterns().await?;
                patterns.extend(self.index.read().acls().keys().cloned());
                self.refresh(patterns).await?;
                watcher
            }
        };
        loop {
            self.refresh(watcher.changes().await?).await?;
        }
    }

    async fn refresh(&self, mut patterns: Vec<ResourcePattern>) -> Result<()> {
        patterns.sort_unstable();
        patterns.dedup();
        let _turn = self.refreshing.lock().await;
        let mut stored = self.zookeeper.acls(&patterns).await?;
        // Once an ACL is in force, the broker must notice if ZooKeeper loses it.
        self.zookeeper.checkpoint().await?;
        // The changes are applied together, so that no request sees a new permission without the
        // denial that came with it.
        let mut index = self.index.write();
        for pattern in patterns {
            match stored.remove(&pattern) {
                Some(Ok(znode)) => index.set(pattern, znode.value),
                None => index.set(pattern, Entries::new()),
                Some(Err(error)) => tracing::warn!("Keeping the earlier ACLs, because {error}"),
            }
        }
        Ok(())
    }
}
