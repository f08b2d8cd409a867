//! The entities that have quotas, as the quota APIs name and select them, and the quotas' values.

use std::collections::BTreeMap;
use std::net::IpAddr;

use itertools::Itertools;
pub use zurau_zk::{ConfigEntity, QuotaName};

use super::definition::{Type, Value};
use super::table::{IP_QUOTAS, QUOTAS};
use super::{ConfigError, Properties, Setting};

/// The type of one part of an entity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    User,
    Client,
    Ip,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Client => "client-id",
            Self::Ip => "ip",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::User, Self::Client, Self::Ip].into_iter().find(|kind| kind.name() == name)
    }
}

/// Empty for a topic or a broker.
pub fn parts(entity: &ConfigEntity) -> Vec<(Kind, &QuotaName)> {
    match entity {
        ConfigEntity::User(user) => vec![(Kind::User, user)],
        ConfigEntity::Client(client) => vec![(Kind::Client, client)],
        ConfigEntity::UserClient(user, client) => vec![(Kind::User, user), (Kind::Client, client)],
        ConfigEntity::Ip(address) => vec![(Kind::Ip, address)],
        ConfigEntity::Topic(_) | ConfigEntity::Broker(_) => Vec::new(),
    }
}

/// The entity that has these parts, in any order, if there can be one.
pub fn entity(mut parts: Vec<(Kind, QuotaName)>) -> Option<ConfigEntity> {
    parts.sort();
    Some(match &parts[..] {
        [(Kind::User, user)] => ConfigEntity::User(user.clone()),
        [(Kind::Client, client)] => ConfigEntity::Client(client.clone()),
        [(Kind::User, user), (Kind::Client, client)] => {
            ConfigEntity::UserClient(user.clone(), client.clone())
        }
        [(Kind::Ip, address)] => ConfigEntity::Ip(address.clone()),
        _ => return None,
    })
}

/// Refuses an entity whose quotas could not be stored, or would apply to nobody.
pub fn check_entity(entity: &ConfigEntity) -> Result<(), ConfigError> {
    match entity {
        ConfigEntity::Ip(QuotaName::Named(name)) if name.parse::<IpAddr>().is_err() => {
            Err(ConfigError::NotAnAddress(name.clone()))
        }
        _ if !entity.is_storable() => Err(ConfigError::UnstorableName),
        _ => Ok(()),
    }
}

/// What a filter asks of one part of an entity.
#[derive(Clone, Debug)]
pub enum Match {
    Exact(QuotaName),
    /// Any name, or the default.
    Any,
}

impl Match {
    pub fn from_wire(match_type: i8, name: Option<&str>) -> Option<Self> {
        match (match_type, name) {
            (0, Some(_)) => Some(Self::Exact(QuotaName::new(name))),
            (1, _) => Some(Self::Exact(QuotaName::Default)),
            (2, _) => Some(Self::Any),
            _ => None,
        }
    }

    pub fn wire(&self) -> (i8, Option<&str>) {
        match self {
            Self::Exact(QuotaName::Named(name)) => (0, Some(name)),
            Self::Exact(QuotaName::Default) => (1, None),
            Self::Any => (2, None),
        }
    }
}

pub struct Filter {
    pub parts: BTreeMap<Kind, Match>,
    /// Whether an entity with a further part is left out.
    pub strict: bool,
}

impl Filter {
    pub fn takes(&self, entity: &ConfigEntity) -> bool {
        let parts = parts(entity);
        let is_met = |(kind, wanted): (&Kind, &Match)| {
            parts.iter().any(|&(its_kind, name)| match wanted {
                Match::Exact(wanted) => its_kind == *kind && name == wanted,
                Match::Any => its_kind == *kind,
            })
        };
        !parts.is_empty()
            && self.parts.iter().all(is_met)
            && (!self.strict || parts.len() == self.parts.len())
    }

    /// The entity, if the filter can take no other.
    pub fn only_entity(&self) -> Option<ConfigEntity> {
        let named = self.parts.iter().map(|(&kind, wanted)| match wanted {
            Match::Exact(name) if self.strict => Some((kind, name.clone())),
            _ => None,
        });
        entity(named.collect::<Option<_>>()?)
    }
}

fn settings(entity: &ConfigEntity) -> &'static [Setting] {
    if matches!(entity, ConfigEntity::Ip(_)) { IP_QUOTAS } else { QUOTAS }
}

fn setting(entity: &ConfigEntity, name: &str) -> Result<&'static Setting, ConfigError> {
    settings(entity).iter().find(|setting| setting.name == name).ok_or_else(|| {
        let known = settings(entity).iter().map(|setting| setting.name).join(", ");
        ConfigError::UnknownQuota { name: name.to_owned(), known }
    })
}

/// Checks one of an entity's quotas, and gives its value.
pub fn parse(entity: &ConfigEntity, name: &str, text: &str) -> Result<f64, ConfigError> {
    match setting(entity, name)?.parse(text)? {
        Value::Integer(number) => Ok(number as f64),
        // Java cannot read infinity as Rust spells it.
        Value::Double(number) if number.is_finite() => Ok(number),
        _ => Err(ConfigError::Invalid {
            name: name.to_owned(),
            value: text.to_owned(),
            reason: "Not a finite number".to_owned(),
        }),
    }
}

/// Checks a value that came over the wire, where every quota is a double, and gives it as stored.
pub fn text(entity: &ConfigEntity, name: &str, value: f64) -> Result<String, ConfigError> {
    // The largest long is 2^63 as a double, and the cast turns it back.
    let whole = value.round() as i64;
    let text = match setting(entity, name)?.kind {
        Type::Int | Type::Long if (whole as f64 - value).abs() <= 1e-6 => whole.to_string(),
        _ => format!("{value:?}"),
    };
    parse(entity, name, &text).map(|_| text)
}

/// The valid quotas among an entity's stored settings.
pub fn values<'a>(
    entity: &'a ConfigEntity,
    stored: &'a Properties,
) -> impl Iterator<Item = (&'a str, f64)> {
    stored.iter().filter_map(|(name, text)| Some((&**name, parse(entity, name, text).ok()?)))
}
