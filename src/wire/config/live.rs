//! The settings of a running broker and of its topics, which change through ZooKeeper.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::RwLock;
use tokio::sync::watch;

use super::{ConfigError, Layer, Properties, Settings, TopicConfig};
use crate::ids::TopicName;

pub struct LiveSettings(watch::Sender<Arc<Settings>>);

impl LiveSettings {
    pub fn new(settings: Settings) -> Arc<Self> {
        Arc::new(Self(watch::Sender::new(Arc::new(settings))))
    }

    pub fn current(&self) -> Arc<Settings> {
        self.0.borrow().clone()
    }

    /// Wakes whenever a dynamic setting changes.
    pub fn watch(&self) -> watch::Receiver<Arc<Settings>> {
        self.0.subscribe()
    }

    /// Takes a layer as ZooKeeper holds it, and returns what was wrong with it. A bad entry is left
    /// out; if the rest do not fit together, the layer stays as it was.
    pub fn set_layer(&self, layer: Layer, mut properties: Properties) -> Vec<ConfigError> {
        let mut errors = Vec::new();
        properties.retain(|name, text| layer.check(name, text).map_err(|e| errors.push(e)).is_ok());
        self.0.send_if_modified(|settings| {
            if *settings.layer(layer) == properties {
                return false;
            }
            let changed = settings.with_layer(layer, properties);
            changed.map(|new| *settings = Arc::new(new)).map_err(|e| errors.push(e)).is_ok()
        });
        errors
    }

    /// Takes the stores and logins of a file that has been read again, and nothing else of it.
    pub fn reload(&self, newer: &Settings) -> Result<(), ConfigError> {
        let mut outcome = Ok(());
        self.0.send_if_modified(|settings| {
            let changed = settings.with_reloaded(newer).map_err(|error| outcome = Err(error));
            changed.ok().flatten().map(|new| *settings = Arc::new(new)).is_some()
        });
        outcome
    }
}

/// Every topic's resolved settings. Topics without overrides share one value and take no room.
pub struct TopicConfigs {
    settings: Arc<LiveSettings>,
    resolved: RwLock<Resolved>,
}

struct Resolved {
    default: Arc<TopicConfig>,
    overridden: HashMap<TopicName, (Properties, Arc<TopicConfig>)>,
}

impl TopicConfigs {
    pub fn new(settings: Arc<LiveSettings>) -> Arc<Self> {
        let default = Arc::new(TopicConfig::resolve(&settings.current(), &Properties::new()));
        let resolved = RwLock::new(Resolved { default, overridden: HashMap::new() });
        Arc::new(Self { settings, resolved })
    }

    pub fn get(&self, topic: &TopicName) -> Arc<TopicConfig> {
        let resolved = self.resolved.read();
        resolved.overridden.get(topic).map_or(&resolved.default, |(_, config)| config).clone()
    }

    /// Replaces a topic's overrides, and returns its new settings. No overrides forgets the topic.
    pub fn set_overrides(&self, topic: &TopicName, overrides: Properties) -> Arc<TopicConfig> {
        let mut resolved = self.resolved.write();
        if overrides.is_empty() {
            resolved.overridden.remove(topic);
            return resolved.default.clone();
        }
        let config = Arc::new(TopicConfig::resolve(&self.settings.current(), &overrides));
        resolved.overridden.insert(topic.clone(), (overrides, config.clone()));
        config
    }

    /// Records that the topic's overrides cannot be read from ZooKeeper. The last known ones stay
    /// in force, and no record is deleted meanwhile.
    pub fn set_unreadable(&self, topic: &TopicName) -> Arc<TopicConfig> {
        let known = self.resolved.read().overridden.get(topic).map(|(known, _)| known.clone());
        let mut overrides = known.unwrap_or_default();
        overrides.insert("cleanup.policy".to_owned(), String::new());
        self.set_overrides(topic, overrides)
    }

    /// Resolves every topic again, after the broker's settings changed.
    pub fn refresh(&self) {
        let mut resolved = self.resolved.write();
        let settings = self.settings.current();
        resolved.default = Arc::new(TopicConfig::resolve(&settings, &Properties::new()));
        for (overrides, config) in resolved.overridden.values_mut() {
            *config = Arc::new(TopicConfig::resolve(&settings, overrides));
        }
    }
}
