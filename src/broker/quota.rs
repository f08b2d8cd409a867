//! Throttling, of clients by their quotas and of replicas that are being moved.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use zurau_wire::config::{Key, LiveSettings, Properties, Settings, keys, quota};
use zurau_zk::{ConfigEntity, QuotaName};

#[derive(Clone, Copy, Debug, PartialEq)]
struct Rate {
    per_second: f64,
    /// How long an idle user may save up for.
    burst: Duration,
}

impl Rate {
    fn capacity(self) -> f64 {
        self.per_second * self.burst.as_secs_f64()
    }
}

/// A token bucket that may go into debt: use is never refused, but is paid for by waiting.
#[derive(Clone, Copy, Debug)]
struct Bucket {
    /// When all that has been used so far will have been paid for.
    paid_at: Instant,
}

impl Bucket {
    /// No single use costs more, so that a quota of zero holds a client without overflowing.
    const MAX_DEBT: Duration = Duration::from_secs(3600);

    fn full(now: Instant) -> Self {
        Self { paid_at: now }
    }

    fn spend(&mut self, amount: f64, rate: Rate, now: Instant) {
        if amount > 0.0 {
            let cost = Duration::try_from_secs_f64(amount / rate.per_second);
            let cost = cost.unwrap_or(Duration::MAX).min(Self::MAX_DEBT);
            self.paid_at = self.paid_at.max(now) + cost;
        }
    }

    /// How long the user must wait to be within its rate again.
    fn debt(&self, burst: Duration, now: Instant) -> Duration {
        self.paid_at.saturating_duration_since(now).saturating_sub(burst)
    }

    fn is_full(&self, now: Instant) -> bool {
        self.paid_at <= now
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    ProducedBytes,
    FetchedBytes,
    /// Seconds of a thread's time.
    RequestTime,
    /// Partitions that are created or deleted.
    ControllerMutations,
}

/// Kafka's default. Topics come and go in batches, so this burst is longer than the others.
const MUTATION_BURST: Duration = Duration::from_secs(11);

impl Resource {
    const ALL: [Self; 4] =
        [Self::ProducedBytes, Self::FetchedBytes, Self::RequestTime, Self::ControllerMutations];

    /// The quota's name, and how much of the resource one unit of its value allows per second.
    fn setting(self) -> (&'static str, f64) {
        match self {
            Self::ProducedBytes => ("producer_byte_rate", 1.0),
            Self::FetchedBytes => ("consumer_byte_rate", 1.0),
            Self::RequestTime => ("request_percentage", 0.01),
            Self::ControllerMutations => ("controller_mutation_rate", 1.0),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Client<'a> {
    pub user: &'a str,
    pub id: &'a str,
}

/// Identifies the clients that share a bucket. A quota for a user alone is shared by all of its
/// client ids, and one for a client id alone by all users.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct BucketKey {
    resource: Resource,
    user: Option<String>,
    client_id: Option<String>,
}

#[derive(Default)]
struct QuotaState {
    limits: HashMap<(ConfigEntity, Resource), f64>,
    buckets: HashMap<BucketKey, Bucket>,
}

/// The quotas on new connections from each address.
#[derive(Default)]
struct ConnectionRates {
    /// `None` is the default. An IPv6 address may be stored in several spellings: the least counts.
    limits: HashMap<Option<IpAddr>, HashMap<QuotaName, f64>>,
    buckets: HashMap<IpAddr, Bucket>,
}

impl ConnectionRates {
    fn set(&mut self, name: &QuotaName, limit: Option<f64>) {
        let Ok(address) = name.named().map(str::parse::<IpAddr>).transpose() else {
            return tracing::warn!("ignoring the quota of ips/{name}: it is not an IP address");
        };
        let spellings = self.limits.entry(address.map(|it| it.to_canonical())).or_default();
        let earlier = match limit {
            Some(limit) => spellings.insert(name.clone(), limit),
            None => spellings.remove(name),
        };
        if earlier != limit {
            self.buckets.clear();
        }
    }

    fn admit(&mut self, address: IpAddr, burst: Duration, now: Instant) -> bool {
        let limit = |key| self.limits.get(&key)?.values().copied().min_by(f64::total_cmp);
        let Some(per_second) = limit(Some(address)).or_else(|| limit(None)) else { return true };
        forget_full(&mut self.buckets, now);
        let bucket = self.buckets.entry(address).or_insert(Bucket::full(now));
        // A refused connection costs nothing, so a client that keeps trying still gets its rate.
        let mut charged = *bucket;
        charged.spend(1.0, Rate { per_second, burst }, now);
        let is_within = charged.debt(burst, now).is_zero();
        if is_within {
            *bucket = charged;
        }
        is_within
    }
}

/// Clients choose their own ids and addresses, so buckets that hold no debt must not pile up.
fn forget_full<K: Eq + Hash>(buckets: &mut HashMap<K, Bucket>, now: Instant) {
    if buckets.len() == buckets.capacity() {
        buckets.retain(|_, bucket| !bucket.is_full(now));
        buckets.reserve(buckets.len());
    }
}

/// Client quotas: which one applies to a client, and how long it must wait.
pub struct Quotas {
    burst: Duration,
    mutes_new_connections: bool,
    /// From `quota.producer.default` and `quota.consumer.default`, for each client id.
    fallbacks: HashMap<Resource, f64>,
    /// Spares requests the lock for each resource on which nobody has a quota.
    limited: [AtomicBool; Resource::ALL.len()],
    state: Mutex<QuotaState>,
    connections: Mutex<ConnectionRates>,
}

impl Quotas {
    pub fn new(settings: &Settings) -> Self {
        let fallbacks: HashMap<Resource, f64> = [
            (Resource::ProducedBytes, settings.get(keys::QUOTA_PRODUCER_DEFAULT)),
            (Resource::FetchedBytes, settings.get(keys::QUOTA_CONSUMER_DEFAULT)),
        ]
        .into_iter()
        .filter_map(|(resource, limit)| (limit < i64::MAX).then_some((resource, limit as f64)))
        .collect();
        Self {
            burst: Duration::from_secs(settings.get(keys::QUOTA_WINDOW_SIZE_SECONDS) as u64),
            mutes_new_connections: settings.get(keys::ZURAU_QUOTA_MUTE_NEW_CONNECTIONS),
            limited: Resource::ALL.map(|resource| fallbacks.contains_key(&resource).into()),
            fallbacks,
            state: Mutex::default(),
            connections: Mutex::default(),
        }
    }

    /// Replaces the quotas of a user, a client id, both, or an address.
    pub fn set(&self, entity: &ConfigEntity, properties: &Properties) {
        if let ConfigEntity::Ip(name) = entity {
            let limit = quota::values(entity, properties).next().map(|(_, limit)| limit);
            return self.connections.lock().set(name, limit);
        }
        let mut state = self.state.lock();
        for resource in Resource::ALL {
            let (name, unit) = resource.setting();
            let limit = properties.get(name).and_then(|text| {
                let limit = text.trim().parse::<f64>().ok().filter(|limit| *limit >= 0.0);
                if limit.is_none() {
                    tracing::warn!("ignoring {name}={text:?} of {entity}: it is not a rate");
                }
                Some(limit? * unit)
            });
            let earlier = match limit {
                Some(limit) => state.limits.insert((entity.clone(), resource), limit),
                None => state.limits.remove(&(entity.clone(), resource)),
            };
            if earlier != limit {
                // The buckets start afresh, because their debts were computed at the old rates.
                // A quota that names a user gives no other user a new burst.
                let is_of_other_user = |key: &BucketKey| match entity {
                    ConfigEntity::User(QuotaName::Named(user))
                    | ConfigEntity::UserClient(QuotaName::Named(user), _) => {
                        key.user.as_ref() != Some(user)
                    }
                    _ => false,
                };
                state.buckets.retain(|key, _| key.resource != resource || is_of_other_user(key));
                let limited = self.fallbacks.contains_key(&resource)
                    || state.limits.keys().any(|(_, limited)| *limited == resource);
                self.limited[resource as usize].store(limited, Ordering::Relaxed);
            }
        }
    }

    /// Counts a new connection, unless it would pass its address's `connection_creation_rate`.
    pub fn admit_connection(&self, address: IpAddr, now: Instant) -> bool {
        self.connections.lock().admit(address, self.burst, now)
    }

    /// How long a connection that has just logged in is not read. In Kafka it is read at once, so a
    /// client that connects anew for each request is never held to its quota.
    pub fn inherited_throttle(&self, client: Client, now: Instant) -> Duration {
        let resources = [Resource::ProducedBytes, Resource::FetchedBytes, Resource::RequestTime];
        let counted = resources.into_iter().filter(|_| self.mutes_new_connections);
        counted.map(|resource| self.spend(resource, client, 0.0, now)).max().unwrap_or_default()
    }

    /// Whether any client has a quota on this resource.
    pub fn limits(&self, resource: Resource) -> bool {
        self.limited[resource as usize].load(Ordering::Relaxed)
    }

    /// The most that a client may use at once without being made to wait.
    pub fn burst(&self, resource: Resource, client: Client) -> Option<f64> {
        let quota = self.limits(resource).then(|| self.quota(&self.state.lock(), resource, client));
        Some(quota??.1.capacity())
    }

    /// Counts a use, and returns how long the client must now wait.
    pub fn spend(&self, resource: Resource, client: Client, amount: f64, now: Instant) -> Duration {
        if !self.limits(resource) {
            return Duration::ZERO;
        }
        let mut state = self.state.lock();
        let Some((key, rate)) = self.quota(&state, resource, client) else {
            return Duration::ZERO;
        };
        forget_full(&mut state.buckets, now);
        let bucket = state.buckets.entry(key).or_insert(Bucket::full(now));
        bucket.spend(amount, rate, now);
        bucket.debt(rate.burst, now)
    }

    /// The most specific quota that is set, in Kafka's order of precedence.
    fn quota(
        &self,
        state: &QuotaState,
        resource: Resource,
        client: Client,
    ) -> Option<(BucketKey, Rate)> {
        let names = |name: &str| [QuotaName::Named(name.to_owned()), QuotaName::Default];
        let of_users = names(client.user).into_iter().flat_map(|user| {
            let with_id = names(client.id).map(|id| ConfigEntity::UserClient(user.clone(), id));
            with_id.into_iter().chain([ConfigEntity::User(user)])
        });
        let (entity, per_second) = of_users
            .chain(names(client.id).map(ConfigEntity::Client))
            .find_map(|entity| state.limits.get_key_value(&(entity, resource)))
            .map(|((entity, _), limit)| (entity, *limit))
            .or_else(|| {
                Some((&ConfigEntity::Client(QuotaName::Default), *self.fallbacks.get(&resource)?))
            })?;
        let key = BucketKey {
            resource,
            user: (!matches!(entity, ConfigEntity::Client(_))).then(|| client.user.to_owned()),
            client_id: (!matches!(entity, ConfigEntity::User(_))).then(|| client.id.to_owned()),
        };
        let burst =
            if resource == Resource::ControllerMutations { MUTATION_BURST } else { self.burst };
        Some((key, Rate { per_second, burst }))
    }
}

/// The limit on the bytes that a broker sends, or fetches, for replicas that are not in sync.
pub struct ReplicationThrottle {
    settings: Arc<LiveSettings>,
    bytes_per_second: Key<i64>,
    /// With the rate at which its debt was run up: a new rate starts afresh.
    bucket: Mutex<Option<(Rate, Bucket)>>,
}

impl ReplicationThrottle {
    pub fn new(settings: Arc<LiveSettings>, bytes_per_second: Key<i64>) -> Self {
        Self { settings, bytes_per_second, bucket: Mutex::default() }
    }

    /// Counts the bytes of throttled replicas, also of those that are in sync and so never wait.
    pub fn spend(&self, bytes: usize, now: Instant) {
        self.with_bucket(now, |bucket, rate| bucket.spend(bytes as f64, rate, now));
    }

    /// How long throttled replicas that are not in sync must wait.
    pub fn debt(&self, now: Instant) -> Duration {
        self.with_bucket(now, |bucket, rate| bucket.debt(rate.burst, now))
    }

    fn with_bucket<T>(&self, now: Instant, act: impl FnOnce(&mut Bucket, Rate) -> T) -> T {
        let settings = self.settings.current();
        let window = settings.get(keys::REPLICATION_QUOTA_WINDOW_SIZE_SECONDS);
        let rate = Rate {
            per_second: settings.get(self.bytes_per_second) as f64,
            burst: Duration::from_secs(window as u64),
        };
        let mut bucket = self.bucket.lock();
        bucket.take_if(|(earlier, _)| *earlier != rate);
        act(&mut bucket.get_or_insert((rate, Bucket::full(now))).1, rate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RATE: Rate = Rate { per_second: 1000.0, burst: Duration::from_secs(1) };

    #[test]
    fn a_user_who_waits_as_told_gets_the_rate_and_one_burst() {
        let start = Instant::now();
        let (mut bucket, mut now) = (Bucket::full(start), start);
        for _ in 0..124 {
            bucket.spend(250.0, RATE, now);
            now += bucket.debt(RATE.burst, now);
        }
        assert_eq!(now - start, Duration::from_secs(30));
    }

    #[test]
    fn idle_time_buys_one_burst_and_no_more() {
        let start = Instant::now();
        let (mut bucket, later) = (Bucket::full(start), start + Duration::from_secs(600));
        bucket.spend(3000.0, RATE, later);
        assert_eq!(bucket.debt(RATE.burst, later), Duration::from_secs(2));
    }

    #[test]
    fn an_address_gets_its_own_rate_of_connections_or_else_the_default() {
        let (quotas, start) = (Quotas::new(Settings::defaults()), Instant::now());
        for (entity, rate) in [("ips/<default>", "2"), ("ips/0:0:0:0:0:0:0:1", "5")] {
            let settings = [("connection_creation_rate".to_owned(), rate.to_owned())];
            quotas.set(&entity.parse().unwrap(), &settings.into());
        }
        let admitted = |address: &str, ms| {
            let now = start + Duration::from_millis(ms);
            (0..100).filter(|_| quotas.admit_connection(address.parse().unwrap(), now)).count()
        };
        assert_eq!(["::1", "127.0.0.1", "127.0.0.2"].map(|it| admitted(it, 0)), [5, 2, 2]);
        assert_eq!([admitted("::1", 400), admitted("::1", 60_000)], [2, 5]);
    }

    const ALICE: Client = Client { user: "alice", id: "app" };

    fn set(quotas: &Quotas, entity: &str, rate: Option<usize>) {
        let properties = rate.map(|rate| ("producer_byte_rate".to_owned(), rate.to_string()));
        quotas.set(&entity.parse().unwrap(), &properties.into_iter().collect());
    }

    #[test]
    fn the_most_specific_quota_applies() {
        let order = [
            "users/alice/clients/app",
            "users/alice/clients/<default>",
            "users/alice",
            "users/<default>/clients/app",
            "users/<default>/clients/<default>",
            "users/<default>",
            "clients/app",
            "clients/<default>",
        ];
        let quotas = Quotas::new(Settings::defaults());
        for (rank, entity) in order.iter().enumerate() {
            set(&quotas, entity, Some(100 + rank));
        }
        for (rank, entity) in order.iter().enumerate() {
            assert_eq!(quotas.burst(Resource::ProducedBytes, ALICE), Some(100.0 + rank as f64));
            set(&quotas, entity, None);
        }
        assert_eq!(quotas.burst(Resource::ProducedBytes, ALICE), None);
    }

    #[test]
    fn a_debt_outlasts_a_change_to_another_users_quota_but_not_to_its_own() {
        let (quotas, now) = (Quotas::new(Settings::defaults()), Instant::now());
        let debt = |amount| quotas.spend(Resource::ProducedBytes, ALICE, amount, now).as_secs();
        set(&quotas, "users/alice", Some(100));
        assert_eq!(debt(500.0), 4);
        set(&quotas, "users/bob", Some(100));
        assert_eq!(debt(0.0), 4);
        set(&quotas, "users/alice", Some(200));
        assert_eq!(debt(0.0), 0);
    }

    #[test]
    fn a_users_quota_is_shared_by_its_clients_and_a_default_is_not_shared_between_users() {
        let (quotas, now) = (Quotas::new(Settings::defaults()), Instant::now());
        set(&quotas, "users/<default>", Some(100));
        let spend = |user, id| {
            quotas.spend(Resource::ProducedBytes, Client { user, id }, 100.0, now).as_secs()
        };
        assert_eq!([spend("alice", "a"), spend("alice", "b"), spend("bob", "a")], [0, 1, 0]);
    }
}
