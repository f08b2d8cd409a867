//! A broker's settings at one moment: its file, under the cluster's defaults, under its own.
//!
//! A dozen of them decide where it listens and what it advertises, and some can be given for one
//! listener, or for one SASL mechanism on it.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use itertools::Itertools;

use super::definition::{FromValue, Support, Update, Value, partition_and_offset};
use super::table::{self, AUTHORIZERS, NO_JAVA, RACK_AWARE_SELECTOR};
use super::{
    ConfigError, Key, Properties, Setting, SettingsFile, is_reloaded, items, keys, nearest,
};
use crate::ids::{Address, BrokerId, Endpoint, Offset, SecurityProtocol, TopicPartition};
use crate::protocol::InterBrokerVersion;

/// The dynamic settings of brokers, kept under `/config/brokers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    ClusterDefault,
    Broker,
}

/// Valid as a whole, so reading a value cannot fail.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(super) file: Properties,
    pub(super) cluster_default: Properties,
    pub(super) broker: Properties,
    /// The file's, or else the cluster's. Some defaults follow it.
    level: InterBrokerVersion,
    values: HashMap<&'static str, Value>,
}

impl Settings {
    /// Reads `server.properties` with `name=value` overrides, and logs the names that it ignores.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self, ConfigError> {
        SettingsFile::read(path, overrides)?.load()
    }

    /// Takes the contents of a file, in which unknown names are ignored.
    pub fn new(file: Properties) -> Result<Self, ConfigError> {
        Self::layered(InterBrokerVersion::default(), file, Properties::new(), Properties::new())
    }

    pub fn defaults() -> &'static Self {
        static DEFAULTS: LazyLock<Settings> =
            LazyLock::new(|| Settings::new(Properties::new()).expect("the defaults are valid"));
        &DEFAULTS
    }

    /// `level` counts only if the file sets none.
    fn layered(
        level: InterBrokerVersion,
        file: Properties,
        cluster_default: Properties,
        broker: Properties,
    ) -> Result<Self, ConfigError> {
        let level = level_in(&file)?.unwrap_or(level);
        let defaults = table::broker_settings()
            .map(|row| (row.name, Setting { default: row.default_at(level), ..*row }))
            .map(|(name, row)| (name, row.default_value()));
        let mut values: HashMap<_, _> = defaults.collect();
        for (name, text) in &file {
            match find(name) {
                Ok(setting) if setting.update != Update::DynamicOnly => {
                    let value = setting.parse(text)?;
                    values.extend((setting.name == name).then_some((setting.name, value)));
                }
                Ok(_) | Err(ConfigError::UnknownBrokerSetting { .. }) => {}
                Err(refused) => return Err(refused),
            }
        }
        for (name, text) in cluster_default.iter().chain(&broker) {
            let setting = find(name)?;
            let value = setting.parse(text)?;
            values.extend((setting.name == name).then_some((setting.name, value)));
        }
        // In ZooKeeper mode node.id is another name for broker.id.
        if !file.contains_key(keys::BROKER_ID.name) {
            values.insert(keys::BROKER_ID.name, values[keys::NODE_ID.name].clone());
        } else if !file.contains_key(keys::NODE_ID.name) {
            values.insert(keys::NODE_ID.name, values[keys::BROKER_ID.name].clone());
        }
        let settings = Self { file, cluster_default, broker, level, values };
        settings.check_listeners()?;
        settings.check_relations()?;
        Ok(settings)
    }

    pub fn level(&self) -> InterBrokerVersion {
        self.level
    }

    /// The level that the file sets, if it sets one.
    pub fn configured_level(&self) -> Option<InterBrokerVersion> {
        self.file.contains_key(keys::INTER_BROKER_PROTOCOL_VERSION.name).then_some(self.level)
    }

    /// These settings in a cluster at `level`, which counts only if the file sets none.
    pub fn in_cluster_at(&self, level: InterBrokerVersion) -> Result<Self, ConfigError> {
        Self::layered(level, self.file.clone(), self.cluster_default.clone(), self.broker.clone())
    }

    pub fn layer(&self, layer: Layer) -> &Properties {
        match layer {
            Layer::ClusterDefault => &self.cluster_default,
            Layer::Broker => &self.broker,
        }
    }

    /// These settings with one dynamic layer replaced, or why the new layer cannot be.
    pub fn with_layer(&self, layer: Layer, properties: Properties) -> Result<Self, ConfigError> {
        for (name, text) in &properties {
            layer.check(name, text)?;
        }
        match layer {
            Layer::ClusterDefault => {
                Self::layered(self.level, self.file.clone(), properties, self.broker.clone())
            }
            Layer::Broker => Self::layered(
                self.level,
                self.file.clone(),
                self.cluster_default.clone(),
                properties,
            ),
        }
    }

    /// These settings with the stores and logins of a newer file. `None` if those are the same.
    pub(super) fn with_reloaded(&self, newer: &Self) -> Result<Option<Self>, ConfigError> {
        let kept = self.file.iter().filter(|(name, _)| !is_reloaded(name));
        let taken = newer.file.iter().filter(|(name, _)| is_reloaded(name));
        let file: Properties = kept.chain(taken).map(|(k, v)| (k.clone(), v.clone())).collect();
        (file != self.file)
            .then(|| {
                Self::layered(self.level, file, self.cluster_default.clone(), self.broker.clone())
            })
            .transpose()
    }

    pub fn get<T: FromValue>(&self, key: Key<T>) -> T {
        T::from_value(self.value(key.name))
    }

    /// A setting in milliseconds. A negative one gives zero.
    pub fn millis<T: FromValue + Into<i64>>(&self, key: Key<T>) -> Duration {
        Duration::from_millis(self.get(key).into().try_into().unwrap_or(0))
    }

    pub(super) fn value(&self, name: &str) -> &Value {
        &self.values[name]
    }

    /// What a topic that does not override `setting` gets from this broker.
    pub(super) fn inherited(&self, setting: &Setting) -> Option<Value> {
        setting.inherits.iter().find_map(|&(name, unit)| match self.value(name) {
            Value::Null => None,
            // Every negative number means "no limit", in any unit.
            Value::Integer(number) => Some(Value::Integer(number.saturating_mul(unit).max(-1))),
            other => Some(other.clone()),
        })
    }

    pub fn log_dirs(&self) -> Vec<PathBuf> {
        paths(&self.get(keys::LOG_DIRS).unwrap_or_else(|| self.get(keys::LOG_DIR)))
    }

    /// How long to wait for ZooKeeper at the start.
    pub fn zookeeper_connection_timeout(&self) -> Duration {
        match self.get(keys::ZOOKEEPER_CONNECTION_TIMEOUT_MS) {
            Some(ms) => Duration::from_millis(ms.unsigned_abs().into()),
            None => self.millis(keys::ZOOKEEPER_SESSION_TIMEOUT_MS),
        }
    }

    /// How long a partition remembers a producer that has stopped writing to it.
    pub fn producer_id_expiration(&self) -> Duration {
        match self.get(keys::PRODUCER_ID_EXPIRATION_MS) {
            Some(ms) => Duration::from_millis(ms.unsigned_abs().into()),
            None => self.millis(keys::TRANSACTIONAL_ID_EXPIRATION_MS),
        }
    }

    /// The file's settings from after Kafka 2.4 that have no effect, each with what completes
    /// "because zurau".
    pub fn without_effect(&self) -> Vec<(String, &'static str)> {
        let reason_for = |name: &String| match find(name).ok()? {
            &Setting { support: Support::NoMeaning(reason), is_later: true, .. } => {
                Some((name.clone(), reason))
            }
            _ => None,
        };
        self.file.keys().filter_map(reason_for).collect()
    }

    /// Whether a consumer is sent to a follower in its own rack.
    pub fn fetch_from_same_rack(&self) -> bool {
        self.get(keys::REPLICA_SELECTOR_CLASS).is_some_and(|class| class == RACK_AWARE_SELECTOR)
    }

    /// Whether the operator has given up the damaged records that start at `offset`.
    pub fn discards_damage(&self, partition: &TopicPartition, offset: Offset) -> bool {
        let items = self.get(keys::ZURAU_LOG_DISCARD_DAMAGED);
        items
            .iter()
            .filter_map(|it| partition_and_offset(it))
            .contains(&(partition.clone(), offset))
    }

    fn check_relations(&self) -> Result<(), ConfigError> {
        let authorizer = self.get(keys::AUTHORIZER_CLASS_NAME);
        if !authorizer.is_empty() && !AUTHORIZERS.contains(&&*authorizer) {
            let name = format!("authorizer.class.name other than {}", AUTHORIZERS.join(" or "));
            return Err(ConfigError::Refused { name, lack: NO_JAVA });
        }
        if let Some(dir) = self.file.get(keys::LOG_DIR.name).filter(|dir| !dir.is_empty())
            && let Some(dirs) = self.get(keys::LOG_DIRS)
            && !paths(dir).iter().sorted().eq(paths(&dirs).iter().sorted())
        {
            return Err(ConfigError::Conflict(format!(
                "log.dir is {dir}, but log.dirs is {dirs}; set only log.dirs"
            )));
        }
        let id = self.get(keys::BROKER_ID);
        let fetch_wait = self.millis(keys::REPLICA_FETCH_WAIT_MAX_MS);
        let retention = table::topic_setting("retention.ms").and_then(|row| self.inherited(row));
        let key_map_bytes = self.get(keys::LOG_CLEANER_DEDUPE_BUFFER_SIZE)
            / i64::from(self.get(keys::LOG_CLEANER_THREADS));
        let generates_ids = self.get(keys::BROKER_ID_GENERATION_ENABLE);
        let rules = [
            (id == self.get(keys::NODE_ID), "node.id must equal broker.id; set only one of them"),
            (
                !generates_ids || id <= self.get(keys::RESERVED_BROKER_MAX_ID),
                "broker.id must not be greater than reserved.broker.max.id",
            ),
            (
                generates_ids || id >= 0,
                "broker.id must be set when broker.id.generation.enable is false",
            ),
            (!self.log_dirs().is_empty(), "log.dirs or log.dir must name a directory"),
            (
                retention != Some(Value::Integer(0)),
                "log.retention.ms, .minutes or .hours must be -1 (no limit) or at least 1",
            ),
            (
                key_map_bytes > 1 << 20,
                "log.cleaner.dedupe.buffer.size must be over 1 MiB for each of log.cleaner.threads",
            ),
            (
                fetch_wait <= self.millis(keys::REPLICA_SOCKET_TIMEOUT_MS),
                "replica.fetch.wait.max.ms must not be greater than replica.socket.timeout.ms",
            ),
            (
                fetch_wait <= self.millis(keys::REPLICA_LAG_TIME_MAX_MS),
                "replica.fetch.wait.max.ms must not be greater than replica.lag.time.max.ms",
            ),
            (
                self.get(keys::OFFSETS_COMMIT_REQUIRED_ACKS)
                    <= self.get(keys::OFFSETS_TOPIC_REPLICATION_FACTOR),
                "offsets.commit.required.acks must not exceed offsets.topic.replication.factor",
            ),
        ];
        match rules.into_iter().find(|(holds, _)| !holds) {
            Some((_, rule)) => Err(ConfigError::Conflict(rule.to_owned())),
            None => Ok(()),
        }
    }
}

impl Layer {
    /// The layer of one broker, or without one the cluster's.
    pub fn of(broker: Option<BrokerId>) -> Self {
        if broker.is_some() { Self::Broker } else { Self::ClusterDefault }
    }

    /// Checks one entry of this layer, as far as can be done without knowing a broker's file.
    pub fn check(self, name: &str, text: &str) -> Result<(), ConfigError> {
        let setting = find(name)?;
        match (setting.update, setting.support) {
            (Update::ReadOnly | Update::FileOnly, _) => Err(ConfigError::ReadOnly(name.to_owned())),
            (Update::PerListener, _) if secret_prefix(name).is_none() => {
                let is_login = setting.name == keys::SASL_JAAS_CONFIG.name;
                let form = if is_login { "LISTENER.MECHANISM" } else { "LISTENER" };
                let (name, form) = (name.to_owned(), format!("{form}.{}", setting.name));
                Err(ConfigError::PerListener { name, form })
            }
            (Update::PerBroker | Update::PerListener, _) if self == Self::ClusterDefault => {
                Err(ConfigError::PerBroker(name.to_owned()))
            }
            (_, Support::WorksAtStart) => Err(ConfigError::NeedsRestart(name.to_owned())),
            _ => setting.parse(text).map(drop),
        }
    }
}

fn level_in(file: &Properties) -> Result<Option<InterBrokerVersion>, ConfigError> {
    let name = keys::INTER_BROKER_PROTOCOL_VERSION.name;
    let Some(text) = file.get(name) else { return Ok(None) };
    find(name)?.parse(text)?;
    text.trim().parse().map(Some).map_err(|_| ConfigError::Refused {
        name: format!("{name} below 2.4"),
        lack: "speaks only 2.4 to 3.9 between brokers",
    })
}

fn paths(list: &str) -> Vec<PathBuf> {
    items(list).map_into().collect()
}

pub(super) fn find(name: &str) -> Result<&'static Setting, ConfigError> {
    table::broker_setting(without_listener(name)?.unwrap_or(name)).ok_or_else(|| {
        let nearest = nearest(name, table::broker_settings().map(|setting| setting.name));
        ConfigError::UnknownBrokerSetting { name: name.to_owned(), nearest }
    })
}

const CHECKED: &str = "listeners are checked when settings are made";

impl Settings {
    /// Where to bind. An empty host is every interface, and port 0 is any free port.
    pub fn listeners(&self) -> Vec<Endpoint> {
        self.parse_listeners().expect(CHECKED)
    }

    /// What to tell clients and peers. An empty host stands for this machine's canonical name, and
    /// port 0 for the port that the listener of the same name was given.
    pub fn advertised_listeners(&self) -> Vec<Endpoint> {
        self.parse_advertised_listeners().expect(CHECKED)
    }

    /// The name of the listener on which brokers reach each other.
    pub fn inter_broker_listener(&self) -> String {
        let name = self.get(keys::INTER_BROKER_LISTENER_NAME);
        name.unwrap_or_else(|| self.get(keys::SECURITY_INTER_BROKER_PROTOCOL)).to_uppercase()
    }

    /// The name of the listener that is kept for the controller, if one is.
    pub fn control_plane_listener(&self) -> Option<String> {
        self.get(keys::CONTROL_PLANE_LISTENER_NAME).map(|name| name.to_uppercase())
    }

    /// Where to serve metrics and health, if anywhere.
    pub fn http_listener(&self) -> Option<Address> {
        self.parse_http_listener().expect(CHECKED)
    }

    /// Hosts or addresses with a connection limit of their own.
    pub fn max_connections_overrides(&self) -> Vec<(String, usize)> {
        self.parse_max_connections_overrides().expect(CHECKED)
    }

    pub(super) fn check_listeners(&self) -> Result<(), ConfigError> {
        let (bound, advertised) = (self.parse_listeners()?, self.parse_advertised_listeners()?);
        self.parse_http_listener()?;
        let overrides = self.parse_max_connections_overrides()?;
        let has = |list: &[Endpoint], name: &str| list.iter().any(|one| one.listener == name);
        let inter_broker = self.inter_broker_listener();
        let control_plane = self.control_plane_listener();
        let ports = bound.iter().map(|endpoint| endpoint.address.port).filter(|&port| port != 0);
        let wildcard = (advertised.iter())
            .find_map(|endpoint| endpoint.address.host.parse().ok().filter(IpAddr::is_unspecified));

        let conflict = if let Some(port) = ports.duplicates().next() {
            format!("listeners has port {port} twice")
        } else if let Some(stray) = advertised.iter().find(|one| !has(&bound, &one.listener)) {
            format!("advertised.listeners has {}, which is not in listeners", stray.listener)
        } else if let Some(wildcard) = wildcard {
            format!(
                "{wildcard} cannot be advertised; set advertised.listeners to an address that \
                 clients can reach"
            )
        } else if self.get(keys::INTER_BROKER_LISTENER_NAME).is_some()
            && self.file.contains_key(keys::SECURITY_INTER_BROKER_PROTOCOL.name)
        {
            "Set only one of inter.broker.listener.name and security.inter.broker.protocol".into()
        } else if !has(&advertised, &inter_broker) {
            let names = advertised.iter().map(|endpoint| &endpoint.listener).join(", ");
            format!(
                "No listener named {inter_broker} is advertised; set inter.broker.listener.name \
                 to one of: {names}"
            )
        } else if let Some(name) =
            control_plane.filter(|name| *name == inter_broker || !has(&advertised, name))
        {
            format!(
                "control.plane.listener.name is {name}, but must name an advertised listener \
                 other than the inter-broker one"
            )
        } else if self.get(keys::MAX_CONNECTIONS_PER_IP) == 0 && overrides.is_empty() {
            "max.connections.per.ip can be 0 only with max.connections.per.ip.overrides".into()
        } else {
            return Ok(());
        };
        Err(ConfigError::Conflict(conflict))
    }

    fn parse_listeners(&self) -> Result<Vec<Endpoint>, ConfigError> {
        let (host, port) = (self.get(keys::HOST_NAME), self.get(keys::PORT));
        let list = self.get(keys::LISTENERS).unwrap_or_else(|| plaintext(host, port));
        self.parse_endpoints(keys::LISTENERS, &list)
    }

    fn parse_advertised_listeners(&self) -> Result<Vec<Endpoint>, ConfigError> {
        let (host, port) = (self.get(keys::ADVERTISED_HOST_NAME), self.get(keys::ADVERTISED_PORT));
        let list = match self.get(keys::ADVERTISED_LISTENERS) {
            Some(list) => list,
            None if host.is_none() && port.is_none() => return self.parse_listeners(),
            None => plaintext(
                host.unwrap_or_else(|| self.get(keys::HOST_NAME)),
                port.unwrap_or_else(|| self.get(keys::PORT)),
            ),
        };
        self.parse_endpoints(keys::ADVERTISED_LISTENERS, &list)
    }

    fn parse_endpoints<T>(&self, key: Key<T>, list: &str) -> Result<Vec<Endpoint>, ConfigError> {
        let protocols = self.parse_protocol_map()?;
        let mut endpoints: Vec<Endpoint> = Vec::new();
        for entry in items(list) {
            let invalid = |reason: &str| invalid(key, entry, reason);
            let (listener, address) = (entry.split_once("://"))
                .and_then(|(name, address)| Some((name.to_uppercase(), address.parse().ok()?)))
                .ok_or_else(|| invalid("Expected NAME://HOST:PORT"))?;
            let protocol = *(protocols.get(&listener))
                .ok_or_else(|| invalid("The name is not in listener.security.protocol.map"))?;
            if endpoints.iter().any(|earlier| earlier.listener == listener) {
                return Err(invalid("Each listener must have a name of its own"));
            }
            endpoints.push(Endpoint { listener, protocol, address });
        }
        Ok(endpoints)
    }

    fn parse_protocol_map(&self) -> Result<HashMap<String, SecurityProtocol>, ConfigError> {
        let key = keys::LISTENER_SECURITY_PROTOCOL_MAP;
        self.parse_map(key, "Expected NAME:PROTOCOL", |name, protocol| {
            Some((name.to_uppercase(), SecurityProtocol::named(protocol)?))
        })
    }

    fn parse_max_connections_overrides(&self) -> Result<Vec<(String, usize)>, ConfigError> {
        let key = keys::MAX_CONNECTIONS_PER_IP_OVERRIDES;
        self.parse_map(key, "Expected HOST:COUNT", |host, count| {
            Some((host.trim_matches(['[', ']']).to_owned(), count.parse().ok()?))
        })
    }

    /// Reads `LEFT:RIGHT,LEFT:RIGHT`.
    fn parse_map<T, Map: FromIterator<T>>(
        &self,
        key: Key<String>,
        expected: &str,
        parse: impl Fn(&str, &str) -> Option<T>,
    ) -> Result<Map, ConfigError> {
        let list = self.get(key);
        let pairs = items(&list).map(|entry| {
            let pair = entry.rsplit_once(':');
            pair.and_then(|(left, right)| parse(left.trim(), right.trim()))
                .ok_or_else(|| invalid(key, entry, expected))
        });
        pairs.collect()
    }

    fn parse_http_listener(&self) -> Result<Option<Address>, ConfigError> {
        let key = keys::ZURAU_HTTP_LISTENER;
        let parse = |text: String| {
            let after_scheme = ["http://", "https://"].iter().find_map(|it| text.strip_prefix(it));
            let address = after_scheme.unwrap_or(&text).parse();
            address.map_err(|_| invalid(key, &text, "Expected HOST:PORT"))
        };
        self.get(key).map(parse).transpose()
    }
}

/// The listener that the settings from before `listeners` describe.
fn plaintext(host: String, port: i32) -> String {
    format!("PLAINTEXT://{host}:{port}")
}

fn invalid<T>(key: Key<T>, value: &str, reason: &str) -> ConfigError {
    ConfigError::Invalid { name: key.name.into(), value: value.into(), reason: reason.into() }
}

const PREFIX: &str = "listener.name.";

/// The value of a password setting. It cannot be printed by accident.
pub struct Secret(pub String);

impl Settings {
    /// The file's names and values as they were given, unknown names included.
    pub fn file(&self) -> &Properties {
        &self.file
    }

    /// These settings, with each `listener.name.LISTENER.NAME` in place of `NAME`.
    pub fn for_listener(&self, listener: &str) -> Result<Self, ConfigError> {
        self.overridden(self.file.clone(), &format!("{PREFIX}{listener}."))
    }

    /// Likewise with each `listener.name.LISTENER.MECHANISM.NAME`. As in Kafka, a broker takes
    /// `sasl.jaas.config` only in that form.
    pub fn for_mechanism(&self, listener: &str, mechanism: &str) -> Result<Self, ConfigError> {
        let mut file = self.for_listener(listener)?.file;
        file.remove(keys::SASL_JAAS_CONFIG.name);
        self.overridden(file, &format!("{PREFIX}{listener}.{mechanism}."))
    }

    /// `listener.name.LISTENER.max.connections`, which holds in addition to `max.connections`.
    pub fn max_connections_on(&self, listener: &str) -> Option<usize> {
        let mut entries = self.layers().into_iter().flat_map(|(_, layer)| layer);
        let is_its =
            |name| limited_listener(name).is_some_and(|it| it.eq_ignore_ascii_case(listener));
        entries.find(|(name, _)| is_its(name))?.1.trim().parse().ok()
    }

    /// Puts the settings with this prefix in place of those without it. A dynamic one counts over
    /// one in the file.
    fn overridden(&self, mut plain: Properties, prefix: &str) -> Result<Self, ConfigError> {
        let prefix = prefix.to_lowercase();
        plain.extend(self.file.iter().chain(&self.broker).filter_map(|(name, text)| {
            Some((name.to_lowercase().strip_prefix(&prefix)?.into(), text.clone()))
        }));
        Self::layered(self.level, plain, Properties::new(), Properties::new())
    }
}

/// The listener in the name of one of its stores, or the listener and the mechanism in the name of
/// its `sasl.jaas.config`. `None` for any other name.
pub fn secret_prefix(name: &str) -> Option<(&str, Option<&str>)> {
    let setting = find(name).ok().filter(|setting| setting.update == Update::PerListener)?;
    let prefix = name.strip_prefix(PREFIX)?.strip_suffix(setting.name)?.strip_suffix('.')?;
    match (prefix.split_once('.'), setting.name == keys::SASL_JAAS_CONFIG.name) {
        (Some((listener, mechanism)), true) => Some((listener, Some(mechanism))),
        (None, false) => Some((prefix, None)),
        _ => None,
    }
}

/// The listener in a name of the form `listener.name.LISTENER.max.connections`.
pub(super) fn limited_listener(name: &str) -> Option<&str> {
    name.strip_prefix(PREFIX)?.strip_suffix(keys::MAX_CONNECTIONS.name)?.strip_suffix('.')
}

/// The name without its listener and mechanism, if it has such a prefix. Only security settings,
/// `max.connections`, `max.connection.creation.rate` and `num.network.threads` may have one.
fn without_listener(name: &str) -> Result<Option<&str>, ConfigError> {
    let Some(prefixed) = name.strip_prefix(PREFIX) else { return Ok(None) };
    if limited_listener(name).is_some() {
        return Ok(Some(keys::MAX_CONNECTIONS.name));
    }
    let families = [
        "ssl.",
        "sasl.",
        "connections.max.reauth.",
        "principal.builder.",
        "num.network.threads",
        "max.connection.creation.rate",
    ];
    let mut rests = prefixed.match_indices('.').take(2).map(|(dot, _)| &prefixed[dot + 1..]);
    let plain = rests.find(|rest| families.iter().any(|family| rest.starts_with(family)));
    plain.map(Some).ok_or_else(|| {
        let lack = "has only TLS, SASL and max.connections settings for a single listener";
        ConfigError::Refused { name: name.to_owned(), lack }
    })
}
