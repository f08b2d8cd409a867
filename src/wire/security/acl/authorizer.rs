//! A broker's copy of the ACLs: it decides by them, and keeps them equal to ZooKeeper's.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use itertools::Itertools;
use parking_lot::RwLock;
use zurau_zk::{AclWatcher, Error, Result, Zookeeper};

use super::{
    Acls, Entries, Entry, Filter, InvalidAcl, Operation, Operations, PatternType, Permission,
    Principal, Requester, Resource, ResourcePattern, ResourceType, store,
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

    pub(super) fn may_write_some_topic(&self, index: &Index, who: Requester) -> bool {
        let may_write =
            |name: &str| self.granted(index, who, Resource::Topic(name)).contains(Operation::Write);
        // No topic's name has a space, so this stands for those that no narrower pattern covers.
        let may_write_after = |prefix: &[u8]| may_write(&format!("{} ", prefix.escape_ascii()));
        let is_named = |rules: &Rules| rules.about(who).next().is_some();
        may_write_after(b"")
            || index.by_type.get(&ResourceType::Topic).is_some_and(|topics| {
                topics.literal.iter().any(|(name, it)| is_named(it) && may_write(name))
                    || topics
                        .prefixed
                        .iter()
                        .any(|(name, it)| is_named(it) && may_write_after(name))
            })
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

    pub fn may_write_some_topic(&self, who: Requester) -> bool {
        self.policy.may_write_some_topic(&self.index.read(), who)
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

/// The ACLs, arranged so that a decision looks only at the entries about its user and resource.
#[derive(Default)]
pub(super) struct Index {
    acls: Acls,
    by_type: BTreeMap<ResourceType, Patterns>,
}

#[derive(Default)]
struct Patterns {
    literal: HashMap<String, Rules>,
    prefixed: BTreeMap<Vec<u8>, Rules>,
}

/// The entries of one pattern.
#[derive(Default)]
struct Rules {
    by_user: HashMap<String, Vec<Rule>>,
    for_everyone: Vec<Rule>,
}

struct Rule {
    /// `None` is every host.
    host: Option<IpAddr>,
    permission: Permission,
    operations: Operations,
}

impl Index {
    pub fn acls(&self) -> &Acls {
        &self.acls
    }

    /// Replaces the entries of a pattern.
    pub fn set(&mut self, pattern: ResourcePattern, entries: Entries) {
        let (patterns, name) =
            (self.by_type.entry(pattern.resource_type).or_default(), pattern.name());
        match (pattern.pattern_type, entries.is_empty()) {
            (PatternType::Literal, true) => patterns.literal.remove(name),
            (PatternType::Literal, false) => {
                patterns.literal.insert(name.into(), Rules::new(&entries))
            }
            (PatternType::Prefixed, true) => patterns.prefixed.remove(name.as_bytes()),
            (PatternType::Prefixed, false) => {
                patterns.prefixed.insert(name.into(), Rules::new(&entries))
            }
        };
        if entries.is_empty() {
            self.acls.remove(&pattern);
        } else {
            self.acls.insert(pattern, entries);
        }
    }

    /// What is allowed and not denied. `None` if no ACL, about anybody, covers the resource.
    pub fn granted(&self, who: Requester, resource: Resource) -> Option<Operations> {
        let (resource_type, name) = resource.type_and_name();
        let mut covering = self.by_type.get(&resource_type)?.covering(name).peekable();
        covering.peek()?;
        let (mut allowed, mut denied) = (0, 0);
        for rule in covering.flat_map(|rules| rules.about(who)) {
            match rule.permission {
                Permission::Allow => allowed |= rule.operations.0,
                Permission::Deny => denied |= rule.operations.0,
            }
        }
        Some(Operations(allowed & !denied))
    }
}

impl Patterns {
    fn covering(&self, name: &str) -> impl Iterator<Item = &Rules> {
        let literal = [name, ResourcePattern::WILDCARD].map(|name| self.literal.get(name));
        literal.into_iter().flatten().chain(self.prefixes_of(name.as_bytes()))
    }

    /// Longest first. Every prefix of a name is also a prefix of the last key that sorts before the
    /// name, so each step can cut the name down to what the two share.
    fn prefixes_of(&self, mut name: &[u8]) -> impl Iterator<Item = &Rules> {
        std::iter::from_fn(move || {
            while !name.is_empty() {
                let up_to_name = (Bound::Unbounded, Bound::Included(name));
                let (key, rules) = self.prefixed.range::<[u8], _>(up_to_name).next_back()?;
                let shared = key.iter().zip(name).take_while(|(a, b)| a == b).count();
                if shared == key.len() {
                    name = &name[..shared - 1];
                    return Some(rules);
                }
                name = &name[..shared];
            }
            None
        })
    }
}

impl Rules {
    fn new(entries: &Entries) -> Self {
        let mut rules = Self::default();
        for entry in entries {
            let list = match entry.principal.user() {
                Some(ResourcePattern::WILDCARD) => &mut rules.for_everyone,
                Some(user) => rules.by_user.entry(user.to_owned()).or_default(),
                None => continue,
            };
            list.extend(Rule::new(entry));
        }
        rules
    }

    fn about(&self, who: Requester) -> impl Iterator<Item = &Rule> + use<'_> {
        let (own, host) = (self.by_user.get(who.user).into_iter().flatten(), who.host);
        own.chain(&self.for_everyone).filter(move |rule| rule.host.is_none_or(|it| it == host))
    }
}

impl Rule {
    /// `None` if no client can have the entry's host.
    fn new(entry: &Entry) -> Option<Self> {
        use Operation::*;
        let host = match &*entry.host {
            ResourcePattern::WILDCARD => None,
            text => Some(text.parse().ok().filter(|&address| host_name(address) == text)?),
        };
        let operations = match (entry.permission, entry.operation) {
            (Permission::Allow, given @ (Read | Write | Delete | Alter)) => &[given, Describe][..],
            (Permission::Allow, AlterConfigs) => &[AlterConfigs, DescribeConfigs],
            (_, given) => &[given],
        };
        Some(Self { host, permission: entry.permission, operations: Operations::of(operations) })
    }
}

/// Brokers compare an entry's host with a client's address as text. A host name, a range or another
/// spelling of the address would match nobody, and so a denial with it would deny nothing.
pub fn with_matchable_host(entry: Entry) -> Result<Entry, InvalidAcl> {
    if entry.host == ResourcePattern::WILDCARD {
        return Ok(entry);
    }
    let address: IpAddr = entry.host.parse().map_err(|_| InvalidAcl::Host(entry.host.clone()))?;
    Ok(Entry { host: host_name(address.to_canonical()), ..entry })
}

/// An address as Java spells it. Kafka compares the text, so no other spelling names that host.
fn host_name(address: IpAddr) -> String {
    match address {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => format!("{:x}", address.segments().iter().format(":")),
    }
}
