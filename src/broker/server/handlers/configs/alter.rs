//! AlterConfigs and IncrementalAlterConfigs. Both write to ZooKeeper, and every broker, this one
//! too, takes the change from there.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use itertools::Itertools;
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use zurau_client::admin::{ConfigChange, ConfigResource};
use zurau_wire::config::{self, Described, Layer, Properties, Settings, TopicConfig};
use zurau_wire::ids::BrokerId;
use zurau_wire::security::acl::Operation;
use zurau_zk::ConfigEntity;

use super::{Refusal, authorize, loggers, resource};
use crate::server::{Broker, Call};

/// How long an answer waits for this broker to have taken up a change to its own settings.
const TAKING_UP: Duration = Duration::from_secs(2);

pub type Changes = BTreeMap<String, ConfigChange>;

/// What a request does to one resource.
struct Edit {
    changes: Changes,
    /// Whether what the changes do not mention returns to its default.
    replaces: bool,
    validate_only: bool,
}

pub async fn alter_configs(
    broker: &Broker,
    call: &Call,
    request: AlterConfigsRequest,
) -> AlterConfigsResponse {
    let mut responses = Vec::new();
    for asked in request.resources {
        let result = async {
            authorize(
                broker,
                call,
                Operation::AlterConfigs,
                asked.resource_type,
                &asked.resource_name,
            )?;
            let set = |value: &str| ConfigChange::Set(value.to_owned());
            // Of a setting that is named twice, the last value counts.
            let latest = asked.configs.iter().rev().unique_by(|it| &it.name);
            let entries = latest.map(|it| (&*it.name, it.value.as_deref().map(set)));
            let changes = changes(entries)?;
            let edit = Edit { changes, replaces: true, validate_only: request.validate_only };
            edit.apply(broker, asked.resource_type, &asked.resource_name).await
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

pub async fn incremental_alter_configs(
    broker: &Broker,
    call: &Call,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let mut responses = Vec::new();
    for asked in request.resources {
        let result = async {
            authorize(
                broker,
                call,
                Operation::AlterConfigs,
                asked.resource_type,
                &asked.resource_name,
            )?;
            let changes = changes(asked.configs.iter().map(|it| {
                (&*it.name, ConfigChange::from_wire(it.config_operation, it.value.as_deref()))
            }))?;
            let edit = Edit { changes, replaces: false, validate_only: request.validate_only };
            edit.apply(broker, asked.resource_type, &asked.resource_name).await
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
                let check = |overrides: &Properties| Ok(TopicConfig::validate(overrides)?);
                self.store(broker, ConfigEntity::Topic(topic), &inherited, check).await.map(drop)
            }
            ConfigResource::Broker(id) => self.apply_to_brokers(broker, id, &settings).await,
            ConfigResource::Loggers(_) if self.replaces => {
                Err(Refusal::invalid("Loggers are changed only by IncrementalAlterConfigs"))
            }
            ConfigResource::Loggers(_) => {
                loggers::alter(&broker.loggers, &self.changes, self.validate_only)
            }
        }
    }

    async fn apply_to_brokers(
        &self,
        broker: &Broker,
        id: Option<BrokerId>,
        settings: &Settings,
    ) -> Result<(), Refusal> {
        let layer = Layer::of(id);
        let check =
            |layered: &Properties| Ok(settings.with_layer(layer, layered.clone()).map(drop)?);
        let inherited = settings.describe_broker();
        let stored = self.store(broker, ConfigEntity::Broker(id), &inherited, check).await?;
        if !self.validate_only {
            // So that a DescribeConfigs right after this one shows the change.
            let mut watch = broker.settings.watch();
            let taken_up = watch.wait_for(|settings| *settings.layer(layer) == stored);
            tokio::time::timeout(TAKING_UP, taken_up).await.ok();
        }
        Ok(())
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

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}
