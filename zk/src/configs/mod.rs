//! Settings that live in `/config`, and the notifications that make brokers read them again.

mod entity;
mod watcher;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

pub use self::entity::{ConfigEntity, QuotaName};
pub use self::watcher::{ConfigChanges, ConfigWatcher};
use crate::error::skip_malformed;
use crate::json::keep_unknown_fields;
use crate::notifications::notification;
use crate::read::parse_json;
use crate::write::{Operation, to_json};
use crate::{Error, Result, ZkVersion, Zookeeper, paths};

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
        let types = ["brokers", "topics", "clients", "users"];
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
                Err(conflict) => conflict.lost_race()?,
            }
        }
    }
}

impl ConfigEntity {
    /// Escaping leaves an empty name, `.` and `..` as they are, and no znode can be called so.
    fn checked_path(&self) -> Result<String> {
        let name = self.to_string();
        name.parse::<Self>().map(|_| self.path()).map_err(|_| Error::InvalidName(name))
    }
}

pub(crate) fn encode_config(config: &EntityConfig) -> Vec<u8> {
    to_json(&json!({"version": 1, "config": config}))
}

/// A user's znode has no data when it exists only as the parent of its clients.
fn decode(path: &str, data: &[u8]) -> Result<EntityConfig> {
    if data.is_empty() {
        return Ok(EntityConfig::new());
    }
    Ok(parse_json::<ConfigJson>(path, data)?.config)
}
