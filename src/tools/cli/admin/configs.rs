//! `kafka-configs.sh`: the settings that change while a cluster runs.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use clap::builder::PossibleValuesParser;
use clap::{Arg, ArgAction, ArgMatches, Command};
use itertools::Itertools;
use serde_json::json;
use zurau_client::admin::{Admin, ConfigChange, ConfigResource};
use zurau_wire::config::{self, Described, Layer, Properties, Source, TopicConfig, properties};
use zurau_wire::ids::{BrokerId, TopicName};
use zurau_wire::security::sasl::{Credential, Hash, Mechanism};
use zurau_zk::{ConfigEntity, QuotaName, Zookeeper};

use super::secrets;
use super::target::{Target, TargetArgs, ensure_chroot};
use crate::cli::output::{OutputArgs, say};
use crate::cli::topic_names::no_such_topic;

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
            prepare(&entity, &mut change)?;
            if change.deleted.is_empty() && !matches!(entity, ConfigEntity::Topic(_)) {
                ensure_chroot(connect).await?;
            }
        }

        let run = async |target: &Target| match target {
            Target::Zookeeper(zookeeper) if self.alter => {
                alter_stored(zookeeper, self.entity.one()?, change).await
            }
            Target::Zookeeper(zookeeper) => {
                describe_stored(zookeeper, &self.entity, &self.output).await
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

const TYPES: [&str; 5] = ["topics", "brokers", "broker-loggers", "users", "clients"];

/// The n-th name belongs to the n-th type, whether it came from `--entity-name` or
/// `--entity-default`. Clap's derive loses that order, so the flags are read by hand.
struct EntityArgs {
    types: Vec<String>,
    names: Vec<QuotaName>,
}

impl clap::Args for EntityArgs {
    fn augment_args(command: Command) -> Command {
        let flag = |name| Arg::new(name).long(name).action(ArgAction::Append);
        command.args([
            (flag("entity-type").required(true).value_name("TYPE"))
                .value_parser(PossibleValuesParser::new(TYPES))
                .help("What the settings belong to; users and clients may be given together"),
            flag("entity-name").value_name("NAME").help("A topic, broker id, user or client id"),
            (flag("entity-default").num_args(0).default_missing_value(""))
                .help("In place of a name: the default for all brokers, users or clients"),
        ])
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for EntityArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let values = |flag| matches.get_many::<String>(flag).into_iter().flatten();
        let placed = |flag| matches.indices_of(flag).into_iter().flatten().zip(values(flag));
        let names = placed("entity-name").merge(placed("entity-default")).map(|(_, name)| {
            if name.is_empty() { QuotaName::Default } else { QuotaName::Named(name.clone()) }
        });
        Ok(Self { types: values("entity-type").cloned().collect(), names: names.collect() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}

/// Entities in ZooKeeper, of which `None` stands for any.
enum Selection {
    Topic(Option<QuotaName>),
    Broker(Option<QuotaName>),
    Client(Option<QuotaName>),
    User(Option<QuotaName>),
    UserClient(Option<QuotaName>, Option<QuotaName>),
}

impl EntityArgs {
    fn selection(&self) -> anyhow::Result<Selection> {
        ensure!(self.names.len() <= self.types.len(), "Each name needs its own --entity-type");
        let name = |index| self.names.get(index).cloned();
        Ok(match self.types.iter().map(String::as_str).collect_vec()[..] {
            ["topics"] => Selection::Topic(name(0)),
            ["brokers"] => Selection::Broker(name(0)),
            ["clients"] => Selection::Client(name(0)),
            ["users"] => Selection::User(name(0)),
            ["clients", "users"] if self.names.len() == 2 => {
                Selection::UserClient(name(1), name(0))
            }
            ["users", "clients"] | ["clients", "users"] => Selection::UserClient(name(0), name(1)),
            ["broker-loggers"] => bail!("broker-loggers are reached with --bootstrap-server"),
            _ => bail!("Only the entity types users and clients may be given together"),
        })
    }

    fn one(&self) -> anyhow::Result<ConfigEntity> {
        let entity = self.selection()?.one()?;
        entity.context("--alter needs --entity-name or --entity-default for each --entity-type")
    }

    fn resource(&self) -> anyhow::Result<ConfigResource> {
        match (&self.types.iter().map(String::as_str).collect_vec()[..], &self.names[..]) {
            (["brokers"], [name]) => Ok(ConfigResource::Broker(broker_id(name)?)),
            (["brokers"], _) => bail!("brokers need one --entity-name, or --entity-default"),
            (["broker-loggers"], names) => {
                let id = names.iter().exactly_one().ok().map(broker_id).transpose()?.flatten();
                id.map(ConfigResource::Loggers).context("broker-loggers need one --entity-name")
            }
            (types, _) => bail!(
                "--bootstrap-server reaches brokers and broker-loggers; use --zookeeper for {}",
                types.join(" with ")
            ),
        }
    }
}

impl Selection {
    /// The entity, if every part of it is named.
    fn one(&self) -> anyhow::Result<Option<ConfigEntity>> {
        Ok(Some(match self {
            Self::Topic(Some(QuotaName::Named(name))) => ConfigEntity::Topic(name.parse()?),
            Self::Topic(Some(QuotaName::Default)) => {
                bail!("Topics inherit from brokers: use --entity-type brokers --entity-default")
            }
            Self::Broker(Some(name)) => ConfigEntity::Broker(broker_id(name)?),
            Self::Client(Some(client)) => ConfigEntity::Client(client.clone()),
            Self::User(Some(user)) => ConfigEntity::User(user.clone()),
            Self::UserClient(Some(user), Some(client)) => {
                ConfigEntity::UserClient(user.clone(), client.clone())
            }
            _ => return Ok(None),
        }))
    }

    /// Whether an entity is among those that a selection with an unnamed part lists.
    fn lists(&self, entity: &ConfigEntity) -> bool {
        match (self, entity) {
            (Self::UserClient(wanted, _), ConfigEntity::UserClient(user, _)) => {
                wanted.as_ref().is_none_or(|wanted| wanted == user)
            }
            (Self::Topic(_), ConfigEntity::Topic(_))
            | (Self::Broker(_), ConfigEntity::Broker(_))
            | (Self::Client(_), ConfigEntity::Client(_))
            | (Self::User(_), ConfigEntity::User(_)) => true,
            _ => false,
        }
    }
}

fn broker_id(name: &QuotaName) -> anyhow::Result<Option<BrokerId>> {
    let QuotaName::Named(name) = name else { return Ok(None) };
    let id = name.parse().ok().and_then(BrokerId::known);
    id.map(Some).with_context(|| format!("The --entity-name of a broker is its id, not {name:?}"))
}

/// As in `user-principal 'alice', default client-id`.
fn title(entity: &ConfigEntity) -> String {
    let part = |kind: &str, name: &QuotaName| match name {
        QuotaName::Default => format!("default {kind}"),
        QuotaName::Named(name) => format!("{kind} '{name}'"),
    };
    match entity {
        ConfigEntity::Topic(topic) => format!("topic '{topic}'"),
        ConfigEntity::Broker(Some(id)) => format!("brokers '{id}'"),
        ConfigEntity::Broker(None) => "default brokers".to_owned(),
        ConfigEntity::Client(client) => part("client-id", client),
        ConfigEntity::User(user) => part("user-principal", user),
        ConfigEntity::UserClient(user, client) => {
            format!("{}, {}", part("user-principal", user), part("client-id", client))
        }
    }
}

/// Shows the settings as they are stored under `/config`.
async fn describe_stored(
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

/// Makes the checks that need no ZooKeeper, and replaces each SCRAM password with its credential.
fn prepare(entity: &ConfigEntity, change: &mut Change) -> anyhow::Result<()> {
    for (name, value) in &mut change.added {
        match (entity, Mechanism::named(name)) {
            // A topic's settings are checked together with those that it has already.
            (ConfigEntity::Topic(_), _) => {}
            (&ConfigEntity::Broker(id), _) => Layer::of(id).check(name, value)?,
            (ConfigEntity::User(_), Some(Mechanism::Scram(hash))) => {
                *value = credential(hash, value)?;
            }
            _ => config::check_quota(name, value)?,
        }
    }
    Ok(())
}

/// Stores a change that [`prepare`] has accepted.
async fn alter_stored(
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

/// From `[iterations=N,]password=TEXT`. No error repeats the text, which holds the password.
fn credential(hash: Hash, text: &str) -> anyhow::Result<String> {
    let malformed = "A SCRAM credential is written [iterations=4096,password=SECRET]";
    let (least, most) = Credential::ITERATIONS.into_inner();
    let (iterations, rest) = match text.strip_prefix("iterations=") {
        Some(rest) => {
            let (number, rest) = rest.split_once(',').context(malformed)?;
            (number.parse().ok().context(malformed)?, rest)
        }
        None => (least, text),
    };
    let password = rest.strip_prefix("password=").context(malformed)?;
    // An unset shell variable, or the two parts in the wrong order, would become the password.
    ensure!(!password.is_empty(), "The SCRAM password is empty");
    ensure!(!password.contains(",iterations="), "{malformed}, in this order");
    ensure!(
        (least..=most).contains(&iterations),
        "SCRAM iterations must be from {least} to {most}"
    );
    Ok(Credential::new(hash, password, iterations).to_string())
}
