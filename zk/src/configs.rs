//! Dynamic settings under `/config`: the entities that have them, reading and editing them, and
//! following `/config/changes`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::Deserialize;
use serde_json::json;

use crate::error::skip_malformed;
use crate::json::keep_unknown_fields;
use crate::notifications::{NotificationListener, notification};
use crate::read::parse_json;
use crate::write::{Operation, to_json};
use crate::{BrokerId, Error, Result, TopicName, ZkVersion, Zookeeper, paths};

const DEFAULT: &str = "<default>";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// Prints as its path below `/config`, such as `users/alice/clients/<default>`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ConfigEntity {
    Topic(TopicName),
    /// One broker, or the default for all of them.
    Broker(Option<BrokerId>),
    Client(QuotaName),
    User(QuotaName),
    UserClient(QuotaName, QuotaName),
    Ip(QuotaName),
}

/// A user, a client id or an IP address as people write it. Prints escaped, as in a znode's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum QuotaName {
    Default,
    Named(String),
}

impl ConfigEntity {
    pub(crate) fn path(&self) -> String {
        format!("{}/{self}", paths::CONFIG)
    }
}

impl fmt::Display for ConfigEntity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(topic) => write!(f, "topics/{topic}"),
            Self::Broker(Some(id)) => write!(f, "brokers/{id}"),
            Self::Broker(None) => write!(f, "brokers/{DEFAULT}"),
            Self::Client(client) => write!(f, "clients/{client}"),
            Self::User(user) => write!(f, "users/{user}"),
            Self::UserClient(user, client) => write!(f, "users/{user}/clients/{client}"),
            Self::Ip(address) => write!(f, "ips/{address}"),
        }
    }
}

impl FromStr for ConfigEntity {
    type Err = String;

    fn from_str(path: &str) -> Result<Self, String> {
        let entity = match path.split('/').collect::<Vec<_>>()[..] {
            ["topics", topic] => topic.parse().ok().map(Self::Topic),
            ["brokers", DEFAULT] => Some(Self::Broker(None)),
            ["brokers", id] => id.parse().ok().map(|id| Self::Broker(Some(id))),
            ["clients", client] => Some(Self::Client(QuotaName::unescape(client))),
            ["users", user] => Some(Self::User(QuotaName::unescape(user))),
            ["users", user, "clients", client] => {
                Some(Self::UserClient(QuotaName::unescape(user), QuotaName::unescape(client)))
            }
            ["ips", address] => Some(Self::Ip(QuotaName::unescape(address))),
            _ => None,
        };
        let has_a_znode = !path.split('/').any(|name| matches!(name, "" | "." | ".."));
        let entity = entity.filter(|_| has_a_znode);
        entity.ok_or_else(|| format!("{path:?} names no topic, broker, user, client or address"))
    }
}

impl QuotaName {
    /// `None` is the default, as on the wire.
    pub fn new(name: Option<&str>) -> Self {
        name.map_or(Self::Default, |name| Self::Named(name.to_owned()))
    }

    pub fn named(&self) -> Option<&str> {
        match self {
            Self::Default => None,
            Self::Named(name) => Some(name),
        }
    }

    fn unescape(name: &str) -> Self {
        match name {
            DEFAULT => Self::Default,
            _ => Self::Named(percent_decode_str(name).decode_utf8_lossy().into_owned()),
        }
    }
}

impl fmt::Display for QuotaName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str(DEFAULT),
            Self::Named(name) => utf8_percent_encode(name, ESCAPED).fmt(f),
        }
    }
}

/// The settings that one entity overrides.
pub type EntityConfig = BTreeMap<String, String>;

#[derive(Deserialize)]
struct ConfigJson {
    #[serde(default)]
    config: EntityConfig,
}

impl Zookeeper {
    /// Empty if the entity has no znode.
    pub async fn config(&self, entity: &ConfigEntity) -> Result<EntityConfig> {
        let path = entity.checked_path()?;
        decode(&path, &self.get(&path).await?.map(|(data, _)| data).unwrap_or_default())
    }

    /// The settings of those of the entities that have a znode.
    pub async fn configs(
        &self,
        entities: &[ConfigEntity],
    ) -> Result<BTreeMap<ConfigEntity, EntityConfig>> {
        self.get_each(entities, ConfigEntity::path, |path, data, _| decode(path, data)).await
    }

    /// As [`Self::configs`], but with `None` for an entity whose znode is malformed.
    pub async fn configs_if_readable(
        &self,
        entities: &[ConfigEntity],
    ) -> Result<BTreeMap<ConfigEntity, Option<EntityConfig>>> {
        let decode = |path: &str, data: &[u8], _: &_| Ok(skip_malformed(decode(path, data)));
        self.get_each(entities, ConfigEntity::path, decode).await
    }

    /// Every entity that has a znode, of any type.
    pub async fn config_entities(&self) -> Result<Vec<ConfigEntity>> {
        let types = ["brokers", "topics", "clients", "users", "ips"];
        let mut entities = self.entities_in(types.map(str::to_owned).into()).await?;
        let users = entities.iter().filter(|entity| matches!(entity, ConfigEntity::User(_)));
        let clients_of_users = users.map(|user| format!("{user}/clients")).collect();
        entities.extend(self.entities_in(clients_of_users).await?);
        Ok(entities)
    }

    async fn entities_in(&self, folders: Vec<String>) -> Result<Vec<ConfigEntity>> {
        let paths: Vec<_> = folders.iter().map(|it| format!("{}/{it}", paths::CONFIG)).collect();
        let mut entities = Vec::new();
        for (names, folder) in self.list_each(&paths).await?.into_iter().zip(folders) {
            for name in names.unwrap_or_default() {
                let path = format!("{}/{folder}/{name}", paths::CONFIG);
                let entity = format!("{folder}/{name}").parse();
                entities.extend(skip_malformed(entity.map_err(|it| Error::malformed(&path, it))));
            }
        }
        Ok(entities)
    }

    /// Changes an entity's settings and notifies the brokers, in one write. `edit` runs again if
    /// somebody else changed them meanwhile; if it refuses, nothing is written.
    pub async fn edit_config<Refusal>(
        &self,
        entity: &ConfigEntity,
        mut edit: impl FnMut(&mut EntityConfig) -> Result<(), Refusal>,
    ) -> Result<Result<(), Refusal>> {
        let path = entity.checked_path()?;
        let change = json!({"version": 2, "entity_path": entity.to_string()});
        let fenced = match entity {
            ConfigEntity::Topic(topic) => self.for_topic(topic).await?,
            _ => None,
        };
        let fenced = fenced.as_ref().unwrap_or(self);
        loop {
            let znode = self.get(&path).await?;
            let stored = znode.as_ref().and_then(|(data, _)| skip_malformed(decode(&path, data)));
            let mut config = stored.unwrap_or_default();
            if let Err(refusal) = edit(&mut config) {
                return Ok(Err(refusal));
            }
            let (stored, version) = znode.map(|(data, it)| (data, ZkVersion(it.version))).unzip();
            let data = keep_unknown_fields(&stored.unwrap_or_default(), encode_config(&config));
            if version.is_none() {
                self.ensure(&[paths::parent(&path)]).await?;
            }
            let operations = [
                Operation::replace(&path, data, version),
                notification(paths::CONFIG_CHANGES, "config_change_", &change),
            ];
            match fenced.transact(&operations).await? {
                Ok(_) => return Ok(Ok(())),
                Err(conflict) if conflict.after_retry && self.config(entity).await? == config => {
                    return Ok(Ok(()));
                }
                Err(conflict) => conflict.fail_if_parent_missing()?,
            }
        }
    }
}

impl ConfigEntity {
    /// Escaping leaves an empty name, `.` and `..` as they are, and no znode can be called so.
    pub fn is_storable(&self) -> bool {
        self.to_string().parse::<Self>().is_ok()
    }

    fn checked_path(&self) -> Result<String> {
        if self.is_storable() { Ok(self.path()) } else { Err(Error::InvalidName(self.to_string())) }
    }
}

pub(crate) fn encode_config(config: &EntityConfig) -> Vec<u8> {
    to_json(&json!({"version": 1, "config": config}))
}

/// A user's znode has no data when it exists only as the parent of its clients.
pub(crate) fn decode(path: &str, data: &[u8]) -> Result<EntityConfig> {
    if data.is_empty() {
        return Ok(EntityConfig::new());
    }
    Ok(parse_json::<ConfigJson>(path, data)?.config)
}

const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Deserialize)]
#[serde(untagged)]
enum ChangeJson {
    Version2 { entity_path: String },
    Version1 { entity_type: String, entity_name: String },
}

/// Each entity's settings, or `None` if its znode is malformed.
pub type ConfigChanges = BTreeMap<ConfigEntity, Option<EntityConfig>>;

/// Yields the current settings of entities as they change.
pub struct ConfigWatcher {
    zookeeper: Zookeeper,
    /// `None` until everything has been read, and again whenever a change may have been missed.
    listener: Option<NotificationListener>,
    /// The users, clients and addresses that had a znode when they were last read. Kafka 3.9
    /// deletes the znode with its last setting, and the credential or quota must then end here too.
    quota_entities: BTreeSet<ConfigEntity>,
}

impl ConfigWatcher {
    pub fn new(zookeeper: Zookeeper) -> Self {
        Self { zookeeper, listener: None, quota_entities: BTreeSet::new() }
    }

    /// Waits for changes. The first call, and the first after a lost session or a cancelled call,
    /// gives every entity at once. `None` once the connection is closed.
    pub async fn changes(&mut self) -> Option<ConfigChanges> {
        loop {
            match self.read().await {
                Ok(changes) => return Some(changes),
                Err(Error::Closed) => return None,
                Err(Error::SessionEnded) => {}
                Err(error) => {
                    tracing::warn!("Cannot read the changed settings: {error}");
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    async fn read(&mut self) -> Result<ConfigChanges> {
        let (entities, listener) = match self.listener.take() {
            Some(mut listener) => (listener.next(decode_change).await?, listener),
            None => {
                let listener =
                    NotificationListener::open(&self.zookeeper, &[paths::CONFIG_CHANGES]).await?;
                let mut entities = self.quota_entities.clone();
                entities.extend(listener.session.config_entities().await?);
                (Vec::from_iter(entities), listener)
            }
        };
        let mut changes = listener.session.configs_if_readable(&entities).await?;
        // The broker is about to act on these settings, so it must notice if they are ever lost.
        if !entities.is_empty() {
            listener.session.checkpoint().await?;
        }
        for entity in entities {
            if matches!(entity, ConfigEntity::Topic(_) | ConfigEntity::Broker(_)) {
                continue;
            }
            if changes.contains_key(&entity) {
                self.quota_entities.insert(entity);
            } else if self.quota_entities.remove(&entity) {
                changes.entry(entity).or_insert(Some(EntityConfig::new()));
            }
        }
        self.listener = Some(listener);
        Ok(changes)
    }
}

pub(crate) fn decode_change(path: &str, data: &[u8]) -> Result<ConfigEntity> {
    let entity = match parse_json(path, data)? {
        ChangeJson::Version2 { entity_path } => entity_path,
        ChangeJson::Version1 { entity_type, entity_name } => format!("{entity_type}/{entity_name}"),
    };
    entity.parse().map_err(|reason| Error::malformed(path, reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_stays_one_step_of_the_path() {
        let named = |name: &str| QuotaName::Named(name.to_owned());
        let entity = ConfigEntity::UserClient(named("CN=bob,O=x y/*"), named("<default>"));
        let path = "users/CN%3Dbob%2CO%3Dx%20y%2F%2A/clients/%3Cdefault%3E";
        assert_eq!(entity.to_string(), path);
        assert_eq!(path.parse(), Ok(entity));
    }
}
