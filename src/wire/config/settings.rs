//! A broker's settings at one moment: its file, under the cluster's defaults, under its own.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use itertools::Itertools;

use super::definition::{FromValue, Value};
use super::definition::{Support, Update};
use super::security::without_listener;
use super::table::{self, AUTHORIZERS, NO_JAVA, RACK_AWARE_SELECTOR};
use super::{
    ConfigError, Key, Properties, Setting, keys, nearest, placeholders, properties, release,
};
use crate::ids::BrokerId;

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
    values: HashMap<&'static str, Value>,
}

impl Settings {
    /// Reads `server.properties` with `name=value` overrides, and logs the names that it ignores.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self, ConfigError> {
        let mut file = properties::read(path)?;
        let overrides = overrides.iter().map(|text| properties::pair(text)).try_collect()?;
        check_overrides(&file, &overrides)?;
        file.extend(overrides);
        let file = placeholders::resolve(file, |name| find(name).is_ok())?;
        for (name, text) in &file {
            match find(name) {
                Ok(setting) if setting.update == Update::DynamicOnly => {
                    tracing::warn!("Ignoring {name}, which can be set only with `zurau configs`");
                }
                Ok(setting) if setting.name.ends_with(".reporters") && !text.is_empty() => {
                    tracing::warn!("Ignoring {name}; zurau.http.listener serves the metrics");
                }
                Err(unknown @ ConfigError::UnknownBrokerSetting { .. }) => {
                    tracing::warn!("{unknown}; it is ignored");
                }
                _ => {}
            }
        }
        let settings = Self::new(file)?;
        if settings.get(keys::ZOOKEEPER_CONNECT).is_empty() {
            return Err(ConfigError::Missing(keys::ZOOKEEPER_CONNECT.name));
        }
        Ok(settings)
    }

    /// Takes the contents of a file, in which unknown names are ignored.
    pub fn new(file: Properties) -> Result<Self, ConfigError> {
        Self::layered(file, Properties::new(), Properties::new())
    }

    pub fn defaults() -> &'static Self {
        static DEFAULTS: LazyLock<Settings> =
            LazyLock::new(|| Settings::new(Properties::new()).expect("the defaults are valid"));
        &DEFAULTS
    }

    fn layered(
        file: Properties,
        cluster_default: Properties,
        broker: Properties,
    ) -> Result<Self, ConfigError> {
        let defaults = table::broker_settings().map(|row| (row.name, row.default_value()));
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
        let settings = Self { file, cluster_default, broker, values };
        settings.check_listeners()?;
        settings.check_relations()?;
        Ok(settings)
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
                Self::layered(self.file.clone(), properties, self.broker.clone())
            }
            Layer::Broker => {
                Self::layered(self.file.clone(), self.cluster_default.clone(), properties)
            }
        }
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

    /// Whether a consumer is sent to a follower in its own rack.
    pub fn fetch_from_same_rack(&self) -> bool {
        self.get(keys::REPLICA_SELECTOR_CLASS).is_some_and(|class| class == RACK_AWARE_SELECTOR)
    }

    fn check_relations(&self) -> Result<(), ConfigError> {
        if !release::is_current(&self.get(keys::INTER_BROKER_PROTOCOL_VERSION)) {
            let name = format!("{} below 2.4", keys::INTER_BROKER_PROTOCOL_VERSION.name);
            return Err(ConfigError::Refused { name, lack: "speaks only 2.4 between brokers" });
        }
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
            (Update::ReadOnly, _) => Err(ConfigError::ReadOnly(name.to_owned())),
            (Update::PerBroker, _) if self == Self::ClusterDefault => {
                Err(ConfigError::PerBroker(name.to_owned()))
            }
            (_, Support::WorksAtStart) => Err(ConfigError::NeedsRestart(name.to_owned())),
            _ => setting.parse(text).map(drop),
        }
    }
}

fn paths(list: &str) -> Vec<PathBuf> {
    list.split(',').map(str::trim).filter(|path| !path.is_empty()).map_into().collect()
}

/// Refuses an override that would have no effect, because the file sets the same thing under a
/// name that takes precedence.
fn check_overrides(file: &Properties, overrides: &Properties) -> Result<(), ConfigError> {
    let units = table::TOPIC_SETTINGS
        .iter()
        .flat_map(|setting| setting.inherits.iter().map(|&(name, _)| name).array_combinations());
    let addresses = [
        [keys::LISTENERS.name, keys::HOST_NAME.name],
        [keys::LISTENERS.name, keys::PORT.name],
        [keys::ADVERTISED_LISTENERS.name, keys::ADVERTISED_HOST_NAME.name],
        [keys::ADVERTISED_LISTENERS.name, keys::ADVERTISED_PORT.name],
    ];
    let ignored = units.chain(addresses).find(|&[winner, loser]| {
        overrides.get(loser).is_some_and(|text| file.get(loser) != Some(text))
            && !overrides.contains_key(winner)
            && file.get(winner).is_some_and(|text| !text.is_empty())
    });
    match ignored {
        Some([winner, loser]) => Err(ConfigError::Conflict(format!(
            "Overriding {loser} has no effect, because the file sets {winner}; override that instead"
        ))),
        None => Ok(()),
    }
}

fn find(name: &str) -> Result<&'static Setting, ConfigError> {
    table::broker_setting(without_listener(name)?.unwrap_or(name)).ok_or_else(|| {
        let nearest = nearest(name, table::broker_settings().map(|setting| setting.name));
        ConfigError::UnknownBrokerSetting { name: name.to_owned(), nearest }
    })
}
