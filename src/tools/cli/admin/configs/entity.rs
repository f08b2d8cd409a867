//! The flags that say whose settings are meant.

use anyhow::{Context, bail, ensure};
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser};
use clap::{Arg, ArgAction, ArgGroup, ArgMatches, Command};
use itertools::Itertools;
use zurau_client::admin::ConfigResource;
use zurau_wire::config::quota::{self, Filter, Kind, Match};
use zurau_wire::ids::BrokerId;
use zurau_zk::{ConfigEntity, QuotaName};

const TYPES: [&str; 6] = ["topics", "brokers", "broker-loggers", "users", "clients", "ips"];

/// The flags that stand for a type with a name, and for a type with its default, in Kafka's order.
const NAMING: [(&str, &str); 6] = [
    ("topic", "topics"),
    ("client", "clients"),
    ("user", "users"),
    ("broker", "brokers"),
    ("broker-logger", "broker-loggers"),
    ("ip", "ips"),
];
const DEFAULTS: [(&str, &str); 4] = [
    ("client-defaults", "clients"),
    ("user-defaults", "users"),
    ("broker-defaults", "brokers"),
    ("ip-defaults", "ips"),
];

/// The n-th name belongs to the n-th type, whether it came from `--entity-name` or
/// `--entity-default`. Clap's derive loses that order, so the flags are read by hand.
pub struct EntityArgs {
    pub types: Vec<String>,
    pub names: Vec<QuotaName>,
    /// Whether they came from flags such as `--topic`.
    pub is_shorthand: bool,
}

impl clap::Args for EntityArgs {
    fn augment_args(command: Command) -> Command {
        let flag = |name| Arg::new(name).long(name).action(ArgAction::Append);
        let long_form = [
            (flag("entity-type").required_unless_present("shorthand").value_name("TYPE"))
                .value_parser(PossibleValuesParser::new(TYPES))
                .help("What the settings belong to; users and clients may be given together"),
            (flag("entity-name").value_name("NAME"))
                .help("A topic, broker id, user, client id or IP address"),
            (flag("entity-default").num_args(0).default_missing_value(""))
                .help("In place of a name: the default for all brokers, users, clients or ips"),
        ];
        let short = |name| Arg::new(name).long(name).group("shorthand");
        let naming = NAMING.map(|(name, kind)| {
            (short(name).value_name("NAME").value_parser(NonEmptyStringValueParser::new()))
                .help(format!("Short for --entity-type {kind} --entity-name NAME"))
        });
        let defaults = DEFAULTS.map(|(name, kind)| {
            (short(name).action(ArgAction::SetTrue))
                .help(format!("Short for --entity-type {kind} --entity-default"))
        });
        let long_ids = ["entity-type", "entity-name", "entity-default"];
        let group = ArgGroup::new("shorthand").multiple(true).conflicts_with_all(long_ids);
        command.group(group).args(long_form).args(naming).args(defaults)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for EntityArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let named = NAMING.into_iter().filter_map(|(flag, kind)| {
            Some((kind.to_owned(), QuotaName::Named(matches.get_one::<String>(flag)?.clone())))
        });
        let defaults = DEFAULTS.into_iter().filter(|(flag, _)| matches.get_flag(flag));
        let defaults = defaults.map(|(_, kind)| (kind.to_owned(), QuotaName::Default));
        let (types, names): (Vec<_>, _) = named.chain(defaults).unzip();
        if !types.is_empty() {
            return Ok(Self { types, names, is_shorthand: true });
        }
        let values = |flag| matches.get_many::<String>(flag).into_iter().flatten();
        let placed = |flag| matches.indices_of(flag).into_iter().flatten().zip(values(flag));
        let names = placed("entity-name").merge(placed("entity-default")).map(|(_, name)| {
            if name.is_empty() { QuotaName::Default } else { QuotaName::Named(name.clone()) }
        });
        let types = values("entity-type").cloned().collect();
        Ok(Self { types, names: names.collect(), is_shorthand: false })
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
    Ip(Option<QuotaName>),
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
            ["ips"] => Selection::Ip(name(0)),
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

    /// `None` if another type is selected.
    pub fn loggers(&self) -> anyhow::Result<Option<ConfigResource>> {
        if self.types != ["broker-loggers"] {
            return Ok(None);
        }
        let id = self.names.iter().exactly_one().ok().map(broker_id).transpose()?.flatten();
        Ok(Some(ConfigResource::Loggers(id.context("broker-loggers need one --entity-name")?)))
    }

    /// Whether one broker, its loggers, or the brokers' default is selected.
    pub fn is_one_broker(&self) -> bool {
        self.types[0].starts_with("broker") && self.names.len() == 1
    }

    /// The selected users, clients or addresses.
    pub fn filter(&self) -> Filter {
        let parts = self.types.iter().enumerate().map(|(index, kind)| {
            let kind = match kind.as_str() {
                "users" => Kind::User,
                "clients" => Kind::Client,
                _ => Kind::Ip,
            };
            (kind, self.names.get(index).cloned().map_or(Match::Any, Match::Exact))
        });
        Filter { parts: parts.collect(), strict: true }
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
            Self::Ip(Some(address)) => ConfigEntity::Ip(address.clone()),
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
            | (Self::Ip(_), ConfigEntity::Ip(_))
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
    match entity {
        ConfigEntity::Topic(topic) => format!("topic '{topic}'"),
        ConfigEntity::Broker(Some(id)) => format!("brokers '{id}'"),
        ConfigEntity::Broker(None) => "default brokers".to_owned(),
        _ => quota_title(entity, "default"),
    }
}

/// `default` is how a default is introduced, in which Kafka's two ways differ.
pub fn quota_title(entity: &ConfigEntity, default: &str) -> String {
    let mut parts = quota::parts(entity).into_iter().map(|(kind, name)| {
        let kind = if kind == Kind::User { "user-principal" } else { kind.name() };
        name.named().map_or(format!("{default} {kind}"), |name| format!("{kind} '{name}'"))
    });
    parts.join(", ")
}
