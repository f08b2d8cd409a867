//! `configs --bootstrap-server`: settings, quotas and credentials, by way of the brokers.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use itertools::Itertools;
use serde_json::json;
use zurau_client::admin::{Admin, ConfigChange, ConfigResource};
use zurau_client::cluster::Topics;
use zurau_wire::config::quota::{self, Filter, Kind, Match};
use zurau_wire::config::{Described, Source};
use zurau_wire::security::sasl::Hash;
use zurau_zk::{ConfigEntity, QuotaName};

use super::entity::{Selection, quota_title};
use super::{Args, Change, scram_hash, scram_password};
use crate::cli::output::{OutputArgs, say};
use crate::cli::topic_names::no_such_topic;

impl Args {
    pub(super) async fn alter_by_brokers(
        &self,
        admin: &Admin,
        change: Change,
    ) -> anyhow::Result<()> {
        let resource = match self.entity.loggers()? {
            Some(loggers) => loggers,
            None => match self.entity.one()? {
                ConfigEntity::Topic(topic) => ConfigResource::Topic(topic),
                ConfigEntity::Broker(id) => ConfigResource::Broker(id),
                entity => {
                    alter_quotas_or_credentials(admin, &entity, &change).await?;
                    return self.say_completed();
                }
            },
        };
        let entries = own(&resource, described(admin, &resource).await?);
        change.check_deleted(|name| entries.iter().any(|entry| entry.name == name))?;
        let set = change.added.into_iter().map(|(name, value)| (name, ConfigChange::Set(value)));
        let deleted = change.deleted.into_iter().map(|name| (name, ConfigChange::Delete));
        admin.change_config(&resource, &BTreeMap::from_iter(set.chain(deleted))).await?;
        match resource.broker() {
            _ if !self.is_of_kafka_2_4() => self.say_completed()?,
            Some(id) => say!("Completed updating config for broker: {id}."),
            None => say!("Completed updating default config for brokers in the cluster,"),
        }
        Ok(())
    }

    /// Whether Kafka 2.4.1's tool takes this command too, which then keeps that tool's wording.
    fn is_of_kafka_2_4(&self) -> bool {
        let has_newer_flag = self.all || self.add_config_file.is_some() || self.entity.is_shorthand;
        self.entity.is_one_broker() && !has_newer_flag
    }

    /// Like Kafka's, the sentence names only the first part of an entity.
    fn say_completed(&self) -> anyhow::Result<()> {
        let kinds = &self.entity.types[0];
        match self.entity.names[0].named() {
            Some(name) => {
                say!("Completed updating config for {} {name}.", kinds.trim_end_matches('s'));
            }
            None => say!("Completed updating default config for {kinds} in the cluster."),
        }
        Ok(())
    }

    pub(super) async fn describe_by_brokers(&self, admin: &Admin) -> anyhow::Result<()> {
        let Some(mut found) = self.resources(admin).await? else {
            return describe_quotas(admin, &self.entity.filter(), &self.output).await;
        };
        if !self.all {
            found = found.into_iter().map(|(it, all)| (it.clone(), own(&it, all))).collect();
        }
        let as_json = match &found[..] {
            [(resource, entries)] if self.entity.is_one_broker() => {
                json!({"broker": resource.broker(), "configs": entries})
            }
            _ => (found.iter())
                .map(|(resource, entries)| json!({"entity": path(resource), "configs": entries}))
                .collect(),
        };
        self.output.print(&as_json, |out, _| {
            found.iter().try_for_each(|(resource, entries)| {
                writeln!(out, "{} are:", self.heading(resource))?;
                entries.iter().try_for_each(|entry| writeln!(out, "  {}", line(entry)))
            })
        })
    }

    /// Every setting of the selected topics, brokers or loggers. `None` if quotas are selected.
    async fn resources(
        &self,
        admin: &Admin,
    ) -> anyhow::Result<Option<Vec<(ConfigResource, Vec<Described>)>>> {
        let resources = match self.entity.loggers()? {
            Some(loggers) => vec![loggers],
            None => match (self.entity.selection()?.one()?, self.entity.selection()?) {
                (Some(ConfigEntity::Topic(topic)), _) => vec![ConfigResource::Topic(topic)],
                (Some(ConfigEntity::Broker(id)), _) => vec![ConfigResource::Broker(id)],
                (_, Selection::Topic(_)) => {
                    let topics = admin.metadata(Topics::All).await?.topics.into_keys().collect();
                    let found = admin.topic_configs_with_synonyms(topics).await?.into_iter();
                    return Ok(Some(found.map(|it| (ConfigResource::Topic(it.0), it.1)).collect()));
                }
                (_, Selection::Broker(_)) => {
                    let ids = admin.metadata(Topics::Named(&[])).await?.brokers.into_keys();
                    ids.map(Some).chain([None]).map(ConfigResource::Broker).collect()
                }
                _ => return Ok(None),
            },
        };
        let mut found = Vec::new();
        for resource in resources {
            let entries = described(admin, &resource).await?;
            found.push((resource, entries));
        }
        Ok(Some(found))
    }

    fn heading(&self, resource: &ConfigResource) -> String {
        let which = if self.all { "All" } else { "Dynamic" };
        match (resource, resource.broker()) {
            (ConfigResource::Topic(topic), _) => format!("{which} configs for topic {topic}"),
            (_, Some(id)) if self.is_of_kafka_2_4() => format!("Configs for broker {id}"),
            (_, None) if self.is_of_kafka_2_4() => {
                "Default config for brokers in the cluster".into()
            }
            (ConfigResource::Loggers(id), _) => format!("{which} configs for broker-logger {id}"),
            (_, Some(id)) => format!("{which} configs for broker {id}"),
            (_, None) => "Default configs for brokers in the cluster".into(),
        }
    }
}

async fn described(admin: &Admin, resource: &ConfigResource) -> anyhow::Result<Vec<Described>> {
    let ConfigResource::Topic(topic) = resource else { return Ok(admin.config(resource).await?) };
    match admin.topic_configs_with_synonyms(vec![topic.clone()]).await?.remove(topic) {
        Some(entries) => Ok(entries),
        None => Err(no_such_topic(topic, admin.metadata(Topics::All).await?.topics.keys())),
    }
}

/// Keeps what is set for the resource itself, rather than inherited.
fn own(resource: &ConfigResource, mut entries: Vec<Described>) -> Vec<Described> {
    let source = match resource {
        ConfigResource::Topic(_) => Source::Topic,
        ConfigResource::Broker(Some(_)) => Source::DynamicBroker,
        ConfigResource::Broker(None) => Source::DynamicDefault,
        ConfigResource::Loggers(_) => Source::Logger,
    };
    entries.retain(|entry| entry.source == source);
    entries
}

fn path(resource: &ConfigResource) -> String {
    match resource {
        ConfigResource::Topic(topic) => ConfigEntity::Topic(topic.clone()).to_string(),
        _ => ConfigEntity::Broker(resource.broker()).to_string(),
    }
}

fn line(entry: &Described) -> String {
    let pair = |name: &str, value: Option<&str>| format!("{name}={}", value.unwrap_or("null"));
    let synonyms = (entry.synonyms.iter())
        .map(|it| format!("{}:{}", it.source, pair(&it.name, it.value.as_deref())));
    let setting = pair(&entry.name, entry.value.as_deref());
    format!("{setting} sensitive={} synonyms={{{}}}", entry.sensitive, synonyms.format(", "))
}

async fn alter_quotas_or_credentials(
    admin: &Admin,
    entity: &ConfigEntity,
    change: &Change,
) -> anyhow::Result<()> {
    let hashes = change.added.keys().chain(&change.deleted).map(|name| scram_hash(name));
    if hashes.clone().all(|hash| hash.is_none()) {
        return alter_quotas(admin, entity, change).await;
    }
    let ConfigEntity::User(QuotaName::Named(user)) = entity else {
        bail!("Only a user that is named, without a client id, has SCRAM credentials");
    };
    // They take two requests, of which one might fail.
    ensure!(
        hashes.clone().all(|hash| hash.is_some()),
        "Change a user's quotas and its SCRAM credentials with two commands"
    );
    let added = change.added.iter().filter_map(|(name, text)| Some((scram_hash(name)?, text)));
    let added = added.map(|(hash, text)| anyhow::Ok((hash, scram_password(text)?)));
    let added: Vec<_> = added.try_collect()?;
    let deleted: Vec<Hash> =
        change.deleted.iter().filter_map(|it| scram_hash(it)).unique().collect();
    Ok(admin.change_credentials(user, &added, &deleted).await?)
}

async fn alter_quotas(admin: &Admin, entity: &ConfigEntity, change: &Change) -> anyhow::Result<()> {
    let mut changes = BTreeMap::new();
    for (name, text) in &change.added {
        // Kafka's tool reads every quota as a double, and prints it so.
        let Ok(value) = text.parse() else { bail!("The quota {name} must be a number") };
        changes.insert(name.as_str(), Some(value));
    }
    if !change.deleted.is_empty() {
        let parts = quota::parts(entity).into_iter();
        let parts = parts.map(|(kind, name)| (kind, Match::Exact(name.clone()))).collect();
        let stored = admin.quotas(&Filter { parts, strict: true }).await?;
        change.check_deleted(|name| stored.values().any(|quotas| quotas.contains_key(name)))?;
        changes.extend(change.deleted.iter().map(|name| (name.as_str(), None)));
    }
    Ok(admin.change_quotas(entity, &changes).await?)
}

/// For users alone, it shows their credentials too.
async fn describe_quotas(
    admin: &Admin,
    filter: &Filter,
    output: &OutputArgs,
) -> anyhow::Result<()> {
    let quotas = admin.quotas(filter).await?;
    let credentials = match filter.parts.iter().exactly_one().ok() {
        Some((Kind::User, Match::Any)) => admin.credentials(None).await?,
        Some((Kind::User, Match::Exact(QuotaName::Named(user)))) => {
            admin.credentials(Some(user)).await?
        }
        _ => BTreeMap::new(),
    };
    let mut lines = Vec::new();
    let mut by_entity: BTreeMap<ConfigEntity, BTreeMap<&str, serde_json::Value>> = BTreeMap::new();
    for (entity, values) in &quotas {
        let pairs = values.iter().map(|(name, &value)| format!("{name}={}", java_double(value)));
        let title = quota_title(entity, "the default");
        lines.push(format!("Quota configs for {title} are {}", pairs.format(", ")));
        let values = values.iter().map(|(name, &value)| (name.as_str(), value.into()));
        by_entity.insert(entity.clone(), values.collect());
    }
    for (user, all) in &credentials {
        let shown = all.iter().map(|(hash, count)| (hash.name(), format!("iterations={count}")));
        let pairs = shown.clone().map(|(name, text)| format!("{name}={text}")).join(", ");
        lines.push(format!("SCRAM credential configs for user-principal '{user}' are {pairs}"));
        let own = by_entity.entry(ConfigEntity::User(QuotaName::new(Some(user)))).or_default();
        own.extend(shown.map(|(name, text)| (name, text.into())));
    }
    let as_json = (by_entity.iter())
        .map(|(entity, configs)| json!({"entity": entity.to_string(), "configs": configs}));
    output.print(&as_json.collect_vec(), |out, _| {
        lines.iter().try_for_each(|line| writeln!(out, "{line}"))
    })
}

/// As Java prints it: `1024.0`, and from ten million on `1.0E7`.
fn java_double(value: f64) -> String {
    if value == 0.0 || (1e-3..1e7).contains(&value.abs()) {
        return format!("{value:?}");
    }
    let text = format!("{value:E}");
    if text.contains('.') { text } else { text.replace('E', ".0E") }
}
