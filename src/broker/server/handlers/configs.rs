//! DescribeConfigs, AlterConfigs and IncrementalAlterConfigs, for topics, brokers and loggers.
//!
//! A change is written to ZooKeeper. Every broker, this one too, applies it from there.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use itertools::Itertools;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, alter_configs_response,
    incremental_alter_configs_response,
};
use tokio::time::timeout;
use tracing::level_filters::LevelFilter;
use zurau_client::admin::{ConfigChange, ConfigResource};
use zurau_wire::config::{
    self, ConfigError, Described, Layer, Properties, Settings, Source, TopicConfig, documentation,
    items,
};
use zurau_wire::ids::{BrokerId, TopicName};
use zurau_wire::protocol::{ErrorCode, text};
use zurau_wire::security::acl::{Operation, Resource};
use zurau_wire::security::passwords;
use zurau_zk::ConfigEntity;

use super::refusal::Refusal;
use crate::server::logging::{Loggers, ROOT};
use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] = &[
    route!(DescribeConfigsRequest => describe_configs),
    route!(AlterConfigsRequest => alter_configs),
    route!(IncrementalAlterConfigsRequest => incremental_alter_configs),
];

impl Refusal {
    fn unknown_topic(topic: &TopicName) -> Self {
        let message = format!("Topic '{topic}' does not exist");
        Self { code: ErrorCode::UnknownTopicOrPartition, message }
    }
}

impl From<ConfigError> for Refusal {
    fn from(error: ConfigError) -> Self {
        let code = match error {
            ConfigError::UnknownTopicSetting(_) | ConfigError::CompactionLags { .. } => {
                ErrorCode::InvalidConfig
            }
            _ => ErrorCode::InvalidRequest,
        };
        Self { code, message: error.to_string() }
    }
}

fn authorize(
    broker: &Broker,
    call: &Call,
    operation: Operation,
    kind: i8,
    name: &str,
) -> Result<(), Refusal> {
    let resource =
        if kind == ConfigResource::TOPIC { Resource::Topic(name) } else { Resource::Cluster };
    broker.authorize(call, operation, resource).map_err(Refusal::denied)
}

/// What a request's type and name stand for, if this broker can answer for it.
fn resource(broker: &Broker, kind: i8, name: &str) -> Result<ConfigResource, Refusal> {
    let me = broker.id;
    // Spellings such as `01` are refused, or one request could name this broker without limit.
    let this_broker = || {
        let other = || format!("Unexpected broker id, expected {me}, but received {name:?}");
        (name == me.to_string()).then_some(me).ok_or_else(|| Refusal::invalid(other()))
    };
    match kind {
        ConfigResource::TOPIC => TopicName::new(name).map(ConfigResource::Topic).map_err(|error| {
            Refusal { code: ErrorCode::InvalidTopicException, message: error.to_string() }
        }),
        ConfigResource::BROKER if name.is_empty() => Ok(ConfigResource::Broker(None)),
        ConfigResource::BROKER => Ok(ConfigResource::Broker(Some(this_broker()?))),
        ConfigResource::BROKER_LOGGER => Ok(ConfigResource::Loggers(this_broker()?)),
        _ => Err(Refusal::invalid(format!("Unsupported resource type: {kind}"))),
    }
}

async fn describe_configs(
    broker: &Broker,
    call: &Call,
    request: DescribeConfigsRequest,
) -> DescribeConfigsResponse {
    let asked = (request.resources.iter())
        .unique_by(|asked| (asked.resource_type, &asked.resource_name))
        .map(|asked| (asked, existing(broker, call, asked.resource_type, &asked.resource_name)))
        .collect_vec();
    // A broker keeps the settings only of topics that it has logs of, or has seen changed.
    let topics = asked.iter().filter_map(|(_, resource)| match resource {
        Ok(ConfigResource::Topic(topic)) => Some(ConfigEntity::Topic(topic.clone())),
        _ => None,
    });
    let topics = topics.collect_vec();
    let stored = broker.zookeeper.configs(&topics).await.map_err(Refusal::from);

    let settings = broker.settings.current();
    let results = asked.into_iter().map(|(asked, resource)| {
        let described = resource.and_then(|resource| match resource {
            ConfigResource::Topic(topic) => {
                let overrides =
                    stored.as_ref().map_err(Clone::clone)?.get(&ConfigEntity::Topic(topic));
                Ok(settings.describe_topic(overrides.unwrap_or(&Properties::new())))
            }
            ConfigResource::Broker(Some(_)) => Ok(settings.describe_broker()),
            ConfigResource::Broker(None) => Ok(settings.describe_cluster_default()),
            ConfigResource::Loggers(_) => Ok(describe_loggers(&broker.loggers)),
        });
        let (error_code, error_message) = Refusal::fields(&described);
        // An empty list asks Kafka 2.4 for nothing, and Kafka 3.9 for everything.
        let wanted = asked.configuration_keys.as_ref();
        let wanted: Option<HashSet<&str>> = wanted
            .filter(|names| call.version < 3 || !names.is_empty())
            .map(|names| names.iter().map(|it| &**it).collect());
        let document = |name: &str| match asked.resource_type {
            _ if !request.include_documentation => None,
            ConfigResource::TOPIC => documentation::of_topic_setting(name),
            _ => documentation::of_broker_setting(name),
        };
        let entries = (described.into_iter().flatten())
            .filter(|entry| wanted.as_ref().is_none_or(|names| names.contains(&*entry.name)))
            .map(|entry| {
                let documentation = document(&entry.name).map(text);
                wire_entry(entry, call.version, request.include_synonyms)
                    .with_documentation(documentation)
            });
        DescribeConfigsResult::default()
            .with_resource_type(asked.resource_type)
            .with_resource_name(asked.resource_name.clone())
            .with_error_code(error_code)
            .with_error_message(error_message)
            .with_configs(entries.collect())
    });
    DescribeConfigsResponse::default().with_results(results.collect())
}

fn existing(broker: &Broker, call: &Call, kind: i8, name: &str) -> Result<ConfigResource, Refusal> {
    authorize(broker, call, Operation::DescribeConfigs, kind, name)?;
    match resource(broker, kind, name)? {
        ConfigResource::Topic(topic) if broker.metadata.view().partition_count(name).is_none() => {
            Err(Refusal::unknown_topic(&topic))
        }
        resource => Ok(resource),
    }
}

fn wire_entry(
    entry: Described,
    version: i16,
    with_synonyms: bool,
) -> DescribeConfigsResourceResult {
    let common = DescribeConfigsResourceResult::default()
        .with_name(text(entry.name))
        .with_value(entry.value.map(text))
        .with_read_only(entry.read_only)
        .with_config_type(entry.config_type)
        .with_is_sensitive(entry.sensitive);
    if version == 0 {
        return common.with_is_default(entry.source == Source::Default);
    }
    let synonyms = entry.synonyms.into_iter().filter(|_| with_synonyms).map(|synonym| {
        DescribeConfigsSynonym::default()
            .with_name(text(synonym.name))
            .with_value(synonym.value.map(text))
            .with_source(synonym.source as i8)
    });
    common.with_config_source(entry.source as i8).with_synonyms(synonyms.collect())
}

/// How long a response waits for this broker to apply a change to its own settings.
const APPLY_TIMEOUT: Duration = Duration::from_secs(20);
/// How often it looks meanwhile whether a later change has replaced its own.
const APPLY_RECHECK: Duration = Duration::from_millis(200);

pub type Changes = BTreeMap<String, ConfigChange>;

/// What a request does to one resource.
struct Edit {
    changes: Changes,
    /// Whether what the changes do not mention returns to its default.
    replaces: bool,
    validate_only: bool,
}

async fn alter_configs(
    broker: &Broker,
    call: &Call,
    request: AlterConfigsRequest,
) -> AlterConfigsResponse {
    // Version 2 is newer than Kafka 2.4, and so has the stricter rules of Kafka 3.9.
    let is_strict = call.version >= 2;
    let mentions =
        request.resources.iter().counts_by(|it| (it.resource_type, it.resource_name.clone()));
    let mut responses = Vec::new();
    for asked in request.resources {
        let result = async {
            let (kind, name) = (asked.resource_type, &asked.resource_name);
            authorize(broker, call, Operation::AlterConfigs, kind, name)?;
            let set = |value: &str| ConfigChange::Set(value.to_owned());
            let is_repeated = mentions[&(kind, name.clone())] > 1;
            if is_strict && (is_repeated || !asked.configs.iter().map(|it| &it.name).all_unique()) {
                return Err(Refusal::invalid("The request names a resource or a setting twice"));
            }
            // Of a setting that is named twice, the last value counts.
            let latest = asked.configs.iter().rev().unique_by(|it| &it.name);
            let entries = latest.map(|it| (&*it.name, it.value.as_deref().map(set)));
            let changes = changes(entries)?;
            let edit = Edit { changes, replaces: true, validate_only: request.validate_only };
            edit.apply(broker, kind, name).await.map_err(|it| name_bad_value(it, kind, is_strict))
        };
        let (error_code, error_message) = Refusal::fields(&result.await);
        responses.push(
            alter_configs_response::AlterConfigsResourceResponse::default()
                .with_resource_type(asked.resource_type)
                .with_resource_name(asked.resource_name)
                .with_error_code(error_code)
                .with_error_message(error_message),
        );
    }
    AlterConfigsResponse::default().with_responses(responses)
}

async fn incremental_alter_configs(
    broker: &Broker,
    call: &Call,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let mut responses = Vec::new();
    for asked in request.resources {
        let result = async {
            let (kind, name) = (asked.resource_type, &asked.resource_name);
            authorize(broker, call, Operation::AlterConfigs, kind, name)?;
            let changes = changes(asked.configs.iter().map(|it| {
                (&*it.name, ConfigChange::from_wire(it.config_operation, it.value.as_deref()))
            }))?;
            let edit = Edit { changes, replaces: false, validate_only: request.validate_only };
            let is_newest = call.version >= 1;
            edit.apply(broker, kind, name).await.map_err(|it| name_bad_value(it, kind, is_newest))
        };
        let (error_code, error_message) = Refusal::fields(&result.await);
        responses.push(
            incremental_alter_configs_response::AlterConfigsResourceResponse::default()
                .with_resource_type(asked.resource_type)
                .with_resource_name(asked.resource_name)
                .with_error_code(error_code)
                .with_error_message(error_message),
        );
    }
    IncrementalAlterConfigsResponse::default().with_responses(responses)
}

/// For a topic's bad value, Kafka 2.4 answers INVALID_REQUEST and Kafka 3.9 INVALID_CONFIG.
fn name_bad_value(refusal: Refusal, kind: i8, is_current_client: bool) -> Refusal {
    match (refusal.code, kind) {
        (ErrorCode::InvalidRequest, ConfigResource::TOPIC) if is_current_client => {
            Refusal { code: ErrorCode::InvalidConfig, ..refusal }
        }
        _ => refusal,
    }
}

fn changes<'a>(
    entries: impl Iterator<Item = (&'a str, Option<ConfigChange>)>,
) -> Result<Changes, Refusal> {
    let mut changes = Changes::new();
    for (name, change) in entries {
        let incomplete = || Refusal::invalid(format!("{name} needs a known operation and a value"));
        if changes.insert(name.to_owned(), change.ok_or_else(incomplete)?).is_some() {
            return Err(Refusal::invalid(format!("Error due to duplicate config keys : {name}")));
        }
    }
    Ok(changes)
}

impl Edit {
    async fn apply(&self, broker: &Broker, kind: i8, name: &str) -> Result<(), Refusal> {
        let settings = broker.settings.current();
        match resource(broker, kind, name)? {
            ConfigResource::Topic(topic) => {
                let assignment = broker.zookeeper.assignment(&topic).await?;
                assignment.ok_or_else(|| Refusal::unknown_topic(&topic))?;
                let inherited = settings.describe_topic(&Properties::new());
                let check = |overrides: &Properties| {
                    // A Java broker may have stored what this level would not take.
                    let mut changed = overrides.clone();
                    changed.retain(|name, _| self.changes.contains_key(name));
                    TopicConfig::validate_at(settings.level(), &changed)?;
                    Ok(TopicConfig::validate(overrides)?)
                };
                self.store(broker, ConfigEntity::Topic(topic), &inherited, check).await.map(drop)
            }
            ConfigResource::Broker(id) => self.apply_to_brokers(broker, id, &settings).await,
            ConfigResource::Loggers(_) if self.replaces => {
                Err(Refusal::invalid("Loggers are changed only by IncrementalAlterConfigs"))
            }
            ConfigResource::Loggers(_) => {
                alter_loggers(&broker.loggers, &self.changes, self.validate_only)
            }
        }
    }

    async fn apply_to_brokers(
        &self,
        broker: &Broker,
        id: Option<BrokerId>,
        settings: &Settings,
    ) -> Result<(), Refusal> {
        let (layer, entity) = (Layer::of(id), ConfigEntity::Broker(id));
        let layered = |stored: &Properties| {
            let mut plain = stored.clone();
            match passwords::decrypt_all(settings, &mut plain).pop() {
                Some(error) => Err(Refusal::from(error)),
                None => Ok(settings.with_layer(layer, plain)?),
            }
        };
        let check = |stored: &Properties| layered(stored).map(drop);
        let inherited = settings.describe_broker();
        let edit = Self { changes: self.encrypted(layer, settings)?, ..*self };
        let secrets = self.secrets(broker, settings.layer(layer))?;
        if !secrets.is_empty() {
            let trial = Self { changes: edit.changes.clone(), validate_only: true, ..edit };
            let after = layered(&trial.store(broker, entity.clone(), &inherited, check).await?)?;
            // A broker that has only just started depends on the secrets too.
            broker.secrets.read_peers(&broker.zookeeper).await?;
            broker.secrets.check(&after, &secrets).await.map_err(Refusal::invalid)?;
        }
        edit.store(broker, entity.clone(), &inherited, check).await?;
        if self.validate_only {
            return Ok(());
        }
        // So that a DescribeConfigs or a connection right after this request finds the change.
        let applied = async {
            let mut watch = broker.settings.watch();
            while let Ok(stored) = layered(&broker.zookeeper.config(&entity).await?) {
                let same = watch.wait_for(|settings| settings.layer(layer) == stored.layer(layer));
                if timeout(APPLY_RECHECK, same).await.is_ok() {
                    break;
                }
            }
            Ok::<_, Refusal>(())
        };
        timeout(APPLY_TIMEOUT, applied).await.map_err(|_| Refusal {
            code: ErrorCode::RequestTimedOut,
            message: "The change is stored, but not yet in effect".into(),
        })??;
        if !secrets.is_empty() {
            broker.secrets.reload_listeners().await;
        }
        Ok(())
    }

    /// The changes to a broker's settings, with each password in the form in which it is stored.
    fn encrypted(&self, layer: Layer, settings: &Settings) -> Result<Changes, Refusal> {
        let mut changes = self.changes.clone();
        for (name, change) in changes.iter_mut().filter(|(name, _)| config::is_password(name)) {
            if let ConfigChange::Set(password) = change {
                layer.check(name, password)?;
                *password = passwords::encrypt(settings, name, password)?;
            }
        }
        Ok(changes)
    }

    /// The settings of listeners' secrets that this edit names or removes. As in Kafka, naming one
    /// has its file read again even if its value stays.
    fn secrets<'a>(
        &'a self,
        broker: &Broker,
        before: &'a Properties,
    ) -> Result<Vec<&'a str>, Refusal> {
        for (name, change) in &self.changes {
            if matches!(change, ConfigChange::Set(_)) && !before.contains_key(name) {
                broker.secrets.check_name(name).map_err(Refusal::invalid)?;
            }
        }
        let named = self.changes.keys().chain(before.keys().filter(|_| self.replaces));
        Ok(named.map(String::as_str).filter(|name| config::secret_prefix(name).is_some()).collect())
    }

    /// Gives the entity's new settings, which have passed `check`.
    async fn store(
        &self,
        broker: &Broker,
        entity: ConfigEntity,
        inherited: &[Described],
        check: impl Fn(&Properties) -> Result<(), Refusal>,
    ) -> Result<Properties, Refusal> {
        let mut edited = Properties::new();
        let mut edit = |stored: &mut Properties| {
            self.change(stored, inherited)?;
            edited.clone_from(stored);
            check(stored)
        };
        if self.validate_only {
            edit(&mut broker.zookeeper.config(&entity).await?)?;
        } else {
            broker.zookeeper.edit_config(&entity, edit).await??;
        }
        Ok(edited)
    }

    fn change(&self, stored: &mut Properties, inherited: &[Described]) -> Result<(), Refusal> {
        if self.replaces {
            stored.clear();
        }
        for (name, change) in &self.changes {
            let earlier = stored.remove(name);
            let list = || {
                if !config::is_list(name) {
                    return Err(Refusal::invalid(format!("{name} is not a setting with a list")));
                }
                let inherited = || inherited.iter().find(|it| it.name == *name)?.value.as_deref();
                Ok(items(earlier.as_deref().or_else(inherited).unwrap_or_default()))
            };
            let value = match change {
                ConfigChange::Delete => continue,
                ConfigChange::Set(value) => value.clone(),
                ConfigChange::Append(more) => list()?.chain(items(more)).unique().join(","),
                ConfigChange::Subtract(fewer) => {
                    let fewer: HashSet<&str> = items(fewer).collect();
                    list()?.filter(|item| !fewer.contains(item)).join(",")
                }
            };
            stored.insert(name.clone(), value);
        }
        Ok(())
    }
}

const LEVELS: [(&str, LevelFilter); 6] = [
    ("FATAL", LevelFilter::OFF),
    ("ERROR", LevelFilter::ERROR),
    ("WARN", LevelFilter::WARN),
    ("INFO", LevelFilter::INFO),
    ("DEBUG", LevelFilter::DEBUG),
    ("TRACE", LevelFilter::TRACE),
];

/// A broker's loggers are settings whose values are log4j's levels. They last until it stops.
fn describe_loggers(loggers: &Loggers) -> Vec<Described> {
    let described = loggers.levels().into_iter().map(|(name, level)| Described {
        name: name.to_owned(),
        value: LEVELS.iter().find(|(_, it)| *it == level).map(|(word, _)| word.to_string()),
        source: Source::Logger,
        read_only: false,
        sensitive: false,
        config_type: 0,
        synonyms: Vec::new(),
    });
    described.collect()
}

/// Makes all of the changes or none.
fn alter_loggers(loggers: &Loggers, changes: &Changes, validate_only: bool) -> Result<(), Refusal> {
    let known = loggers.levels();
    let levels = changes.iter().map(|(name, change)| match change {
        _ if !known.contains_key(name.as_str()) => {
            Err(format!("Logger {name} does not exist; there are {}", known.keys().join(", ")))
        }
        ConfigChange::Set(word) => match LEVELS.iter().find(|(it, _)| it == word) {
            Some(&(_, level)) => Ok((name, Some(level))),
            None => Err(format!("{word} is not one of {}", LEVELS.map(|(it, _)| it).join(", "))),
        },
        ConfigChange::Delete if name == ROOT => Err("The root logger needs a level".to_owned()),
        ConfigChange::Delete => Ok((name, None)),
        _ => Err(format!("The level of {name} can only be set or deleted")),
    });
    let levels: Vec<_> = levels.try_collect().map_err(Refusal::invalid)?;
    if !validate_only {
        levels.into_iter().for_each(|(name, level)| loggers.set(name, level));
    }
    Ok(())
}
