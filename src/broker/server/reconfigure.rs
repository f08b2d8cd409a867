//! Applies the dynamic configs under `/config`: all of them at the start, and then each change.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;
use serde::Serialize;
use zurau_wire::config::{
    self, ConfigError, Layer, LiveSettings, Properties, Settings, TopicConfig, TopicConfigs, keys,
};
use zurau_wire::decision::{self, Decision};
use zurau_wire::ids::{BrokerId, TopicName};
use zurau_wire::security::passwords;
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
    Unsupported { entity: ConfigEntity, cause: Box<ConfigError> },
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

/// The file's settings under this broker's stored keystores, truststores and logins. A password
/// that cannot be decrypted stops the start, or the one that it replaced would count again.
pub async fn with_stored_secrets(
    id: BrokerId,
    zookeeper: &Zookeeper,
    settings: &Settings,
) -> Result<Settings, LoadError> {
    let entity = ConfigEntity::Broker(Some(id));
    let mut found = zookeeper.configs_if_readable(std::slice::from_ref(&entity)).await?;
    let mut stored = found.remove(&entity).flatten().unwrap_or_default();
    stored.retain(|name, _| config::secret_prefix(name).is_some());
    let outcome = match passwords::decrypt_all(settings, &mut stored).pop() {
        Some(error) => Err(error),
        None => settings.with_layer(Layer::Broker, stored),
    };
    outcome.map_err(|cause| LoadError::Unsupported { entity, cause: Box::new(cause) })
}

/// Encrypts the passwords that are stored under `password.encoder.old.secret` with the new secret.
pub async fn renew_stored_secrets(id: BrokerId, zookeeper: &Zookeeper, settings: &Settings) {
    if settings.get(keys::PASSWORD_ENCODER_OLD_SECRET).is_none() {
        return;
    }
    let entity = ConfigEntity::Broker(Some(id));
    // An edit that refuses writes nothing. This one refuses with `None` if it has nothing to do.
    let renew = |stored: &mut Properties| match passwords::renew_all(settings, stored) {
        Ok(true) => Ok(()),
        outcome => Err(outcome.err()),
    };
    let cause = match zookeeper.edit_config(&entity, renew).await {
        Ok(Ok(()) | Err(None)) => {
            return tracing::info!("password.encoder.old.secret is no longer needed");
        }
        Ok(Err(Some(cause))) => cause.to_string(),
        Err(cause) => cause.to_string(),
    };
    tracing::warn!("keep password.encoder.old.secret, which /config/{entity} still needs: {cause}");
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
    ConfigTargets { id, settings, topics, quotas, credentials }.load(stored)?;
    Ok(DynamicConfigWatcher(watcher))
}

/// Fails and warns as [`load`] would, but keeps nothing and creates no znode to watch.
pub async fn try_stored(
    id: BrokerId,
    zookeeper: &Zookeeper,
    settings: Settings,
) -> Result<(), LoadError> {
    let stored = zookeeper.configs_if_readable(&zookeeper.config_entities().await?).await?;
    let (quotas, settings) = (&Quotas::new(&settings), &LiveSettings::new(settings));
    let (topics, credentials) = (&TopicConfigs::new(settings.clone()), &Credentials::default());
    ConfigTargets { id, settings, topics, quotas, credentials }.load(stored)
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
    fn load(&self, stored: ConfigChanges) -> Result<(), LoadError> {
        for (entity, properties) in stored.into_iter().filter(|(entity, _)| self.concerns(entity)) {
            for cause in self.apply(&entity, properties) {
                if let ConfigError::Refused { .. } | ConfigError::NeedsRestart(_) = cause {
                    return Err(LoadError::Unsupported { entity, cause: Box::new(cause) });
                }
                report_ignored(&entity, &cause);
            }
        }
        Ok(())
    }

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
            (&ConfigEntity::Broker(id), Some(mut properties)) => {
                let (layer, current) = (Layer::of(id), self.settings.current());
                let mut errors = passwords::decrypt_all(&current, &mut properties);
                for error in &errors {
                    // The password in use stays, or the file's older one would count again.
                    if let ConfigError::Undecrypted { name, .. } = error
                        && let Some(in_use) = current.layer(layer).get(name)
                    {
                        properties.insert(name.clone(), in_use.clone());
                    }
                }
                errors.extend(self.settings.set_layer(layer, properties));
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
