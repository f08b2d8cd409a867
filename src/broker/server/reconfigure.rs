//! Applies the dynamic configs under `/config`: all of them at the start, and then each change.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;
use serde::Serialize;
use zurau_wire::config::{
    self, ConfigError, Layer, LiveSettings, Properties, TopicConfig, TopicConfigs,
};
use zurau_wire::decision::{self, Decision};
use zurau_wire::ids::{BrokerId, TopicName};
use zurau_wire::security::sasl::Credentials;
use zurau_zk::{ConfigChanges, ConfigEntity, ConfigWatcher, QuotaName, Zookeeper};

use super::Broker;
use crate::quota::Quotas;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Zookeeper(#[from] zurau_zk::Error),
    #[error(
        "/config/{entity} in ZooKeeper cannot be honoured: {cause}; remove the setting with \
         `zurau configs --zookeeper ... --alter --delete-config`"
    )]
    Unsupported { entity: ConfigEntity, cause: ConfigError },
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Reconfiguration {
    SettingsChanged { entity: String, settings: Properties },
    SettingIgnored { entity: String, reason: String },
    CleanupSuspended { topic: TopicName },
}

pub struct DynamicConfigWatcher(ConfigWatcher);

/// The parts of a broker that hold settings.
struct ConfigTargets<'a> {
    id: BrokerId,
    settings: &'a LiveSettings,
    topics: &'a TopicConfigs,
    quotas: &'a Quotas,
    credentials: &'a Credentials,
}

/// Applies every stored config. A malformed setting is reported and skipped. One that would leave
/// the broker with less protection or other listeners than a Java broker stops the start.
pub async fn load(
    id: BrokerId,
    zookeeper: &Zookeeper,
    settings: &LiveSettings,
    topics: &TopicConfigs,
    quotas: &Quotas,
    credentials: &Credentials,
) -> Result<DynamicConfigWatcher, LoadError> {
    let mut watcher = ConfigWatcher::new(zookeeper.clone());
    let stored = watcher.changes().await.ok_or(zurau_zk::Error::Closed)?;
    let targets = ConfigTargets { id, settings, topics, quotas, credentials };
    for (entity, properties) in stored.into_iter().filter(|(entity, _)| targets.concerns(entity)) {
        for cause in targets.apply(&entity, properties) {
            if let ConfigError::Refused { .. } | ConfigError::NeedsRestart(_) = cause {
                return Err(LoadError::Unsupported { entity, cause });
            }
            report_ignored(&entity, &cause);
        }
    }
    Ok(DynamicConfigWatcher(watcher))
}

impl DynamicConfigWatcher {
    /// Runs until the connection to ZooKeeper is closed.
    pub async fn follow(mut self, broker: Arc<Broker>) {
        while let Some(changes) = self.0.changes().await {
            // The lock keeps a LeaderAndIsr from opening logs with settings that are being
            // replaced.
            let _turn = broker.replicas.fence.lock().await;
            apply(&broker, changes);
        }
    }
}

fn apply(broker: &Broker, mut changes: ConfigChanges) {
    let Broker { id, settings, topic_configs: topics, quotas, credentials, .. } = broker;
    let targets = ConfigTargets { id: *id, settings, topics, quotas, credentials };
    changes.retain(|entity, _| targets.concerns(entity));
    for (entity, properties) in &changes {
        for error in targets.apply(entity, properties.clone()) {
            report_ignored(entity, &error);
        }
    }
    let of_logs =
        |it: &&ConfigEntity| matches!(it, ConfigEntity::Topic(_) | ConfigEntity::Broker(_));
    match changes.keys().filter(of_logs).at_most_one() {
        Ok(None) => {}
        Ok(Some(ConfigEntity::Topic(topic))) => broker.replicas.reconfigure(Some(topic)),
        _ => broker.replicas.reconfigure(None),
    }
    for (entity, settings) in changes {
        let Some(mut settings) = settings else { continue };
        // Credentials and passwords are not for the log, and a name that is not known may be one.
        settings.retain(|name, _| config::is_public(name));
        decision::record(&Reconfiguration::SettingsChanged {
            entity: entity.to_string(),
            settings,
        });
    }
}

impl ConfigTargets<'_> {
    fn concerns(&self, entity: &ConfigEntity) -> bool {
        !matches!(*entity, ConfigEntity::Broker(Some(other)) if other != self.id)
    }

    /// Returns the errors of the settings that were skipped. `None` stands for a malformed znode.
    fn apply(&self, entity: &ConfigEntity, properties: Option<Properties>) -> Vec<ConfigError> {
        match (entity, properties) {
            (ConfigEntity::Topic(topic), None) => {
                self.topics.set_unreadable(topic);
                decision::record(&Reconfiguration::CleanupSuspended { topic: topic.clone() });
                Vec::new()
            }
            (ConfigEntity::Topic(topic), Some(properties)) => {
                let error = TopicConfig::validate(&properties).err();
                let policy = self.topics.set_overrides(topic, properties).cleanup_policy;
                if error.is_some() && !policy.delete && !policy.compact {
                    decision::record(&Reconfiguration::CleanupSuspended { topic: topic.clone() });
                }
                Vec::from_iter(error)
            }
            (_, None) => Vec::new(),
            (&ConfigEntity::Broker(id), Some(properties)) => {
                let errors = self.settings.set_layer(Layer::of(id), properties);
                self.topics.refresh();
                errors
            }
            (quota_entity, Some(properties)) => {
                if let ConfigEntity::User(QuotaName::Named(user)) = quota_entity {
                    self.credentials.set(user, &properties);
                }
                self.quotas.set(quota_entity, &properties);
                Vec::new()
            }
        }
    }
}

fn report_ignored(entity: &ConfigEntity, error: &ConfigError) {
    let (entity, reason) = (entity.to_string(), error.to_string());
    decision::record(&Reconfiguration::SettingIgnored { entity, reason });
}

impl fmt::Display for Reconfiguration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SettingsChanged { entity, settings } => {
                let pairs = settings.iter().map(|(name, value)| format!("{name}={value:?}"));
                write!(f, "/config/{entity} now sets [{}]", pairs.format(", "))
            }
            Self::SettingIgnored { entity, reason } => {
                write!(f, "ignoring a setting in /config/{entity}: {reason}")
            }
            Self::CleanupSuspended { topic } => write!(
                f,
                "no record of {topic} is deleted or compacted until /config/topics/{topic} is \
                 corrected"
            ),
        }
    }
}

impl Decision for Reconfiguration {
    fn is_warning(&self) -> bool {
        !matches!(self, Self::SettingsChanged { .. })
    }
}
