//! `configs --zookeeper`: the settings as they are stored under `/config`.

use anyhow::ensure;
use itertools::Itertools;
use serde_json::json;
use zurau_wire::config::{self, Layer, Properties, Settings, TopicConfig, quota};
use zurau_wire::ids::{BrokerId, TopicName};
use zurau_wire::security::passwords;
use zurau_wire::security::sasl::Credential;
use zurau_zk::{ConfigEntity, Zookeeper};

use super::entity::{EntityArgs, title};
use super::{Change, scram_hash, scram_password};
use crate::cli::admin::secrets;
use crate::cli::output::{OutputArgs, say};
use crate::cli::topic_names::no_such_topic;

const ENCODER: &str = "password.encoder.";

pub async fn describe(
    zookeeper: &Zookeeper,
    wanted: &EntityArgs,
    output: &OutputArgs,
) -> anyhow::Result<()> {
    let selection = wanted.selection()?;
    let mut configs = match selection.one()? {
        Some(entity) => {
            if let ConfigEntity::Topic(topic) = &entity {
                check_exists(zookeeper, topic).await?;
            }
            let config = zookeeper.config(&entity).await?;
            [(entity, config)].into()
        }
        None => {
            let mut entities = zookeeper.config_entities().await?;
            entities.retain(|entity| selection.lists(entity));
            let mut configs = zookeeper.configs(&entities).await?;
            // A user's znode may be there only as the parent of its clients.
            configs.retain(|entity, it| !matches!(entity, ConfigEntity::User(_)) || !it.is_empty());
            configs
        }
    };
    configs.values_mut().flatten().for_each(|(name, value)| secrets::hide(name, value));
    let described = (configs.iter())
        .map(|(entity, config)| json!({"entity": entity.to_string(), "configs": config}));
    output.print(&described.collect_vec(), |out, _| {
        configs.iter().try_for_each(|(entity, config)| {
            let pairs = config.iter().map(|(name, value)| format!("{name}={value}"));
            writeln!(out, "Configs for {} are {}", title(entity), pairs.format(","))
        })
    })
}

/// Makes the checks that need no ZooKeeper, replaces each SCRAM password with its credential, and
/// encrypts a broker's passwords.
pub fn prepare(entity: &ConfigEntity, change: &mut Change) -> anyhow::Result<()> {
    // A quota that another tool stored under a host's name can still be deleted.
    if !change.added.is_empty() {
        quota::check_entity(entity)?;
    }
    // As in Kafka's tool, these say how to encrypt, and are not stored themselves.
    let is_broker = matches!(entity, ConfigEntity::Broker(_));
    let of_encoder = |name: &String, _: &mut String| is_broker && name.starts_with(ENCODER);
    let encoder: Properties = change.added.extract_if(.., of_encoder).collect();
    ensure!(
        encoder.is_empty() || change.added.keys().any(|name| config::is_password(name)),
        "{ENCODER}* only says how to encrypt a password that is added with it; a broker takes its \
         own from its file"
    );
    let encoder = Settings::new(encoder)?;
    for (name, value) in &mut change.added {
        match (entity, scram_hash(name)) {
            // A topic's settings are checked together with those that it has already.
            (ConfigEntity::Topic(_), _) => {}
            (&ConfigEntity::Broker(id), _) => {
                Layer::of(id).check(name, value)?;
                if config::is_password(name) {
                    *value = passwords::encrypt(&encoder, name, value)?;
                }
            }
            (ConfigEntity::User(_), Some(hash)) => {
                let given = scram_password(value)?;
                *value = Credential::new(hash, given.password, given.iterations).to_string();
            }
            _ => quota::parse(entity, name, value).map(drop)?,
        }
    }
    Ok(())
}

/// Stores a change that [`prepare`] has accepted.
pub async fn alter(
    zookeeper: &Zookeeper,
    entity: ConfigEntity,
    change: Change,
) -> anyhow::Result<()> {
    match &entity {
        ConfigEntity::Topic(topic) => check_exists(zookeeper, topic).await?,
        &ConfigEntity::Broker(id) => check_broker_change(zookeeper, id, &change).await?,
        _ => {}
    }
    let edit = zookeeper.edit_config(&entity, |config| {
        change.check_deleted(|name| config.contains_key(name))?;
        config.extend(change.added.clone());
        config.retain(|name, _| !change.deleted.contains(name));
        if matches!(entity, ConfigEntity::Topic(_)) {
            TopicConfig::validate_at(Default::default(), &change.added)?;
            TopicConfig::validate(config)?;
        }
        anyhow::Ok(())
    });
    edit.await??;
    say!("Completed Updating config for entity: {}.", title(&entity));
    Ok(())
}

async fn check_exists(zookeeper: &Zookeeper, topic: &TopicName) -> anyhow::Result<()> {
    match zookeeper.assignment(topic).await? {
        Some(_) => Ok(()),
        None => Err(no_such_topic(topic, &zookeeper.topics().await?)),
    }
}

/// Asks a running broker to check the change, because only it knows its `server.properties`.
/// Replication throttles need no such check.
async fn check_broker_change(
    zookeeper: &Zookeeper,
    broker: Option<BrokerId>,
    change: &Change,
) -> anyhow::Result<()> {
    let names = change.added.keys().filter(|name| !config::is_throttle(name)).join(", ");
    let running = zookeeper.brokers().await?;
    let concerned = running.iter().any(|it| broker.is_none_or(|id| id == it.info.id));
    ensure!(
        names.is_empty() || !concerned,
        "Use --bootstrap-server to change {names} while the broker is running"
    );
    Ok(())
}
