//! `kafka-configs.sh`: the settings that change while a cluster runs.

mod entity;
mod stored;

use std::collections::BTreeMap;

use anyhow::ensure;
use itertools::Itertools;
use serde_json::json;
use zurau_client::admin::{Admin, ConfigChange, ConfigResource};
use zurau_wire::config::{Described, Properties, Source, properties};
use zurau_zk::ConfigEntity;

use self::entity::EntityArgs;
use super::target::{Target, TargetArgs, ensure_chroot};
use crate::cli::output::{OutputArgs, say};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("action").required(true))]
#[command(group = clap::ArgGroup::new("change").multiple(true).conflicts_with("describe"))]
#[command(
    after_help = "Topics, users and clients are reached with --zookeeper; running brokers and \
their loggers with --bootstrap-server.

Examples:
  zurau configs --zookeeper localhost:2181 --alter --entity-type topics --entity-name orders \\
      --add-config 'retention.ms=3600000,cleanup.policy=[compact,delete]'
  zurau configs --zookeeper localhost:2181 --alter --entity-type clients --entity-default \\
      --add-config producer_byte_rate=1048576
  zurau configs --bootstrap-server localhost:9092 --describe --entity-type brokers --entity-name 1"
)]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,
    /// Show the settings
    #[arg(long, group = "action")]
    describe: bool,
    /// Change the settings
    #[arg(long, group = "action", requires = "change")]
    alter: bool,
    #[command(flatten)]
    entity: EntityArgs,
    /// Settings to set, with commas; a value that holds commas goes in [brackets]
    #[arg(long, group = "change", value_name = "NAME=VALUE")]
    add_config: Vec<String>,
    /// Settings to return to their defaults, with commas
    #[arg(long, group = "change", value_delimiter = ',', value_name = "NAME")]
    delete_config: Vec<String>,
    /// Ignored, since nothing here asks for confirmation
    #[arg(long = "force")]
    _force: bool,
    #[command(flatten)]
    output: OutputArgs,
}

struct Change {
    added: Properties,
    deleted: Vec<String>,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let added = self.add_config.iter().flat_map(|list| split_outside_brackets(list));
        let added = added.map(properties::pair).map_ok(|(name, value)| {
            let bare = value.strip_prefix('[').and_then(|value| value.strip_suffix(']'));
            (name, bare.unwrap_or(&value).trim().to_owned())
        });
        let deleted = self.delete_config.iter().map(|name| name.trim().to_owned()).collect();
        let mut change = Change { added: added.try_collect()?, deleted };
        if let Some(connect) = self.target.zookeeper().filter(|_| self.alter) {
            let entity = self.entity.one()?;
            stored::prepare(&entity, &mut change)?;
            if change.deleted.is_empty() && !matches!(entity, ConfigEntity::Topic(_)) {
                ensure_chroot(connect).await?;
            }
        }

        let run = async |target: &Target| match target {
            Target::Zookeeper(zookeeper) if self.alter => {
                stored::alter(zookeeper, self.entity.one()?, change).await
            }
            Target::Zookeeper(zookeeper) => {
                stored::describe(zookeeper, &self.entity, &self.output).await
            }
            Target::Brokers(admin) if self.alter => {
                alter(admin, &self.entity.resource()?, change).await
            }
            Target::Brokers(admin) => describe(admin, &self.entity.resource()?, &self.output).await,
        };
        self.target.with(run).await
    }
}

impl Change {
    /// Refuses to delete a setting that is not set, because its name is probably mistyped.
    fn check_deleted(&self, is_set: impl Fn(&str) -> bool) -> anyhow::Result<()> {
        let unset = self.deleted.iter().filter(|name| !is_set(name)).join(",");
        ensure!(unset.is_empty(), "Invalid config(s): {unset}; only what is set can be deleted");
        Ok(())
    }
}

fn split_outside_brackets(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    list.split(move |character| {
        inside = character == '[' || (inside && character != ']');
        character == ',' && !inside
    })
    .filter(|entry| !entry.trim().is_empty())
}

/// What is set for the resource itself, rather than inherited.
async fn own_entries(admin: &Admin, resource: &ConfigResource) -> anyhow::Result<Vec<Described>> {
    let source = match resource {
        ConfigResource::Topic(_) => Source::Topic,
        ConfigResource::Broker(Some(_)) => Source::DynamicBroker,
        ConfigResource::Broker(None) => Source::DynamicDefault,
        ConfigResource::Loggers(_) => Source::Logger,
    };
    let mut entries = admin.config(resource).await?;
    entries.retain(|entry| entry.source == source);
    Ok(entries)
}

async fn alter(admin: &Admin, resource: &ConfigResource, change: Change) -> anyhow::Result<()> {
    let entries = own_entries(admin, resource).await?;
    change.check_deleted(|name| entries.iter().any(|entry| entry.name == name))?;
    let set = change.added.into_iter().map(|(name, value)| (name, ConfigChange::Set(value)));
    let deleted = change.deleted.into_iter().map(|name| (name, ConfigChange::Delete));
    admin.change_config(resource, &BTreeMap::from_iter(set.chain(deleted))).await?;
    match resource.broker() {
        Some(id) => say!("Completed updating config for broker: {id}."),
        None => say!("Completed updating default config for brokers in the cluster,"),
    }
    Ok(())
}

async fn describe(
    admin: &Admin,
    resource: &ConfigResource,
    output: &OutputArgs,
) -> anyhow::Result<()> {
    let entries = own_entries(admin, resource).await?;
    output.print(&json!({"broker": resource.broker(), "configs": entries}), |out, _| {
        match resource.broker() {
            Some(id) => writeln!(out, "Configs for broker {id} are:")?,
            None => writeln!(out, "Default config for brokers in the cluster are:")?,
        }
        let pair = |name: &str, value: Option<&str>| format!("{name}={}", value.unwrap_or("null"));
        entries.iter().try_for_each(|entry| {
            let synonyms = (entry.synonyms.iter())
                .map(|it| format!("{}:{}", it.source, pair(&it.name, it.value.as_deref())));
            let setting = pair(&entry.name, entry.value.as_deref());
            let (sensitive, synonyms) = (entry.sensitive, synonyms.format(", "));
            writeln!(out, "  {setting} sensitive={sensitive} synonyms={{{synonyms}}}")
        })
    })
}
