//! Which entities `--entity-type`, `--entity-name` and `--entity-default` pick out.

use anyhow::{Context, bail, ensure};
use clap::builder::PossibleValuesParser;
use clap::{Arg, ArgAction, ArgMatches, Command};
use itertools::Itertools;
use zurau_client::admin::ConfigResource;
use zurau_wire::ids::BrokerId;
use zurau_zk::{ConfigEntity, QuotaName};

const TYPES: [&str; 5] = ["topics", "brokers", "broker-loggers", "users", "clients"];

/// The n-th name belongs to the n-th type, whether it came from `--entity-name` or
/// `--entity-default`. Clap's derive loses that order, so the flags are read by hand.
pub struct EntityArgs {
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
pub enum Selection {
    Topic(Option<QuotaName>),
    Broker(Option<QuotaName>),
    Client(Option<QuotaName>),
    User(Option<QuotaName>),
    UserClient(Option<QuotaName>, Option<QuotaName>),
}

impl EntityArgs {
    pub fn selection(&self) -> anyhow::Result<Selection> {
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

    pub fn one(&self) -> anyhow::Result<ConfigEntity> {
        let entity = self.selection()?.one()?;
        entity.context("--alter needs --entity-name or --entity-default for each --entity-type")
    }

    pub fn resource(&self) -> anyhow::Result<ConfigResource> {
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
    pub fn one(&self) -> anyhow::Result<Option<ConfigEntity>> {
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
    pub fn lists(&self, entity: &ConfigEntity) -> bool {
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
pub fn title(entity: &ConfigEntity) -> String {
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
