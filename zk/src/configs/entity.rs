//! The things that can have settings of their own, and their names under `/config`.

use std::fmt;
use std::str::FromStr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::{BrokerId, TopicName, paths};

const DEFAULT: &str = "<default>";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// Prints as its path below `/config`, such as `users/alice/clients/<default>`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ConfigEntity {
    Topic(TopicName),
    /// One broker, or the default for all of them.
    Broker(Option<BrokerId>),
    Client(QuotaName),
    User(QuotaName),
    UserClient(QuotaName, QuotaName),
}

/// A user or a client id as people write it. Prints escaped, as in a znode's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum QuotaName {
    Default,
    Named(String),
}

impl ConfigEntity {
    pub(crate) fn path(&self) -> String {
        format!("{}/{self}", paths::CONFIG)
    }
}

impl fmt::Display for ConfigEntity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(topic) => write!(f, "topics/{topic}"),
            Self::Broker(Some(id)) => write!(f, "brokers/{id}"),
            Self::Broker(None) => write!(f, "brokers/{DEFAULT}"),
            Self::Client(client) => write!(f, "clients/{client}"),
            Self::User(user) => write!(f, "users/{user}"),
            Self::UserClient(user, client) => write!(f, "users/{user}/clients/{client}"),
        }
    }
}

impl FromStr for ConfigEntity {
    type Err = String;

    fn from_str(path: &str) -> Result<Self, String> {
        let entity = match path.split('/').collect::<Vec<_>>()[..] {
            ["topics", topic] => topic.parse().ok().map(Self::Topic),
            ["brokers", DEFAULT] => Some(Self::Broker(None)),
            ["brokers", id] => id.parse().ok().map(|id| Self::Broker(Some(id))),
            ["clients", client] => Some(Self::Client(QuotaName::unescape(client))),
            ["users", user] => Some(Self::User(QuotaName::unescape(user))),
            ["users", user, "clients", client] => {
                Some(Self::UserClient(QuotaName::unescape(user), QuotaName::unescape(client)))
            }
            _ => None,
        };
        let has_a_znode = !path.split('/').any(|name| matches!(name, "" | "." | ".."));
        let entity = entity.filter(|_| has_a_znode);
        entity.ok_or_else(|| format!("{path:?} names no topic, broker, user or client"))
    }
}

impl QuotaName {
    fn unescape(name: &str) -> Self {
        match name {
            DEFAULT => Self::Default,
            _ => Self::Named(percent_decode_str(name).decode_utf8_lossy().into_owned()),
        }
    }
}

impl fmt::Display for QuotaName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str(DEFAULT),
            Self::Named(name) => utf8_percent_encode(name, ESCAPED).fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_stays_one_step_of_the_path() {
        let named = |name: &str| QuotaName::Named(name.to_owned());
        let entity = ConfigEntity::UserClient(named("CN=bob,O=x y/*"), named("<default>"));
        let path = "users/CN%3Dbob%2CO%3Dx%20y%2F%2A/clients/%3Cdefault%3E";
        assert_eq!(entity.to_string(), path);
        assert_eq!(path.parse(), Ok(entity));
    }
}
