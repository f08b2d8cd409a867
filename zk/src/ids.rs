//! The identifiers that znodes hold. Each has its own type, because mixing them is the classic bug.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Defines an integer newtype that prints, parses and serialises as the bare number.
#[macro_export]
macro_rules! number_type {
    ($(#[$doc:meta])* $name:ident($int:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $int);

        impl $name {
            /// What Kafka's formats hold where there is no value.
            pub const NONE: Self = Self(-1);

            /// Reads a field in which a negative number means "no value".
            pub fn known(raw: $int) -> Option<Self> {
                (raw >= 0).then_some(Self(raw))
            }

            #[must_use]
            pub fn next(self) -> Self {
                Self(self.0.saturating_add(1))
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }

        impl std::str::FromStr for $name {
            type Err = std::num::ParseIntError;

            fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
                text.parse().map(Self)
            }
        }
    };
}

number_type! {
    /// A broker's `broker.id`.
    BrokerId(i32)
}
number_type! {
    /// The czxid of a broker's ephemeral registration. It rises each time the broker registers.
    BrokerEpoch(i64)
}
number_type! {
    /// The number in `/controller_epoch`. It rises with each controller election.
    ControllerEpoch(i32)
}
number_type! {
    /// Rises with every change that the controller makes to a partition.
    LeaderEpoch(i32)
}
number_type! {
    /// A znode's data version, under which conditional writes are made.
    ZkVersion(i32)
}

number_type! {
    /// A write's place in the order of all writes to ZooKeeper.
    Zxid(i64)
}

impl BrokerEpoch {
    pub fn began_after(self, write: Zxid) -> bool {
        self.0 > write.0
    }
}

/// A valid topic name, and so safe as part of a file or znode path. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TopicName(Arc<str>);

/// The partitions of a topic usually share its name, which saves comparing the letters.
impl Ord for TopicName {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) { Ordering::Equal } else { self.0.cmp(&other.0) }
    }
}

impl PartialOrd for TopicName {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidTopicName {
    #[error("Topic name is illegal, it can't be empty")]
    Empty,
    #[error("Topic name cannot be \".\" or \"..\"")]
    Dots,
    #[error("Topic name is illegal, it has {0} characters and may have 249")]
    TooLong(usize),
    #[error(
        "Topic name {0:?} is illegal, it contains a character other than ASCII alphanumerics, \
         '.', '_' and '-'"
    )]
    Character(String),
}

impl TopicName {
    pub const MAX_LENGTH: usize = 249;
    pub const CONSUMER_OFFSETS: &str = "__consumer_offsets";
    pub const TRANSACTION_STATE: &str = "__transaction_state";

    pub fn new(name: &str) -> Result<Self, InvalidTopicName> {
        let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        match name {
            "" => Err(InvalidTopicName::Empty),
            "." | ".." => Err(InvalidTopicName::Dots),
            _ if name.len() > Self::MAX_LENGTH => Err(InvalidTopicName::TooLong(name.len())),
            _ if !name.bytes().all(legal) => Err(InvalidTopicName::Character(name.to_owned())),
            _ => Ok(Self(name.into())),
        }
    }

    pub fn consumer_offsets() -> Self {
        Self(Self::CONSUMER_OFFSETS.into())
    }

    pub fn transaction_state() -> Self {
        Self(Self::TRANSACTION_STATE.into())
    }

    /// Whether a coordinator, rather than a client, writes this topic.
    pub fn is_internal(&self) -> bool {
        matches!(self.as_str(), Self::CONSUMER_OFFSETS | Self::TRANSACTION_STATE)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn partition(&self, partition: i32) -> TopicPartition {
        TopicPartition { topic: self.clone(), partition }
    }
}

impl Deref for TopicName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for TopicName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl FromStr for TopicName {
    type Err = InvalidTopicName;

    fn from_str(name: &str) -> Result<Self, InvalidTopicName> {
        Self::new(name)
    }
}

impl TryFrom<String> for TopicName {
    type Error = InvalidTopicName;

    fn try_from(name: String) -> Result<Self, InvalidTopicName> {
        Self::new(&name)
    }
}

impl fmt::Display for TopicName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Prints as `orders-0`, which is also the name of the partition's directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TopicPartition {
    pub topic: TopicName,
    pub partition: i32,
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.partition)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not of the form TOPIC-PARTITION")]
pub struct InvalidPartition(String);

impl FromStr for TopicPartition {
    type Err = InvalidPartition;

    /// Takes only what a partition prints as: `backup-2026-01` is not partition 1.
    fn from_str(name: &str) -> Result<Self, InvalidPartition> {
        let parsed = name.rsplit_once('-').and_then(|(topic, number)| {
            Some(TopicName::new(topic).ok()?.partition(number.parse().ok()?))
        });
        parsed.filter(|id| id.to_string() == name).ok_or_else(|| InvalidPartition(name.to_owned()))
    }
}

/// A host and port. The name is resolved anew at every connect.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Address {
    /// An IPv6 literal is kept without its brackets. Empty in a listener that binds everywhere.
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not of the form HOST:PORT")]
pub struct InvalidAddress(String);

impl FromStr for Address {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        let invalid = || InvalidAddress(text.to_owned());
        let (host, port) = text.trim().rsplit_once(':').ok_or_else(invalid)?;
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        if !host.chars().all(|c| c.is_ascii_alphanumeric() || "-._:%".contains(c)) {
            return Err(invalid());
        }
        Ok(Self { host: host.to_owned(), port: port.parse().map_err(|_| invalid())? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

/// How a listener is secured. The numbers are those of UpdateMetadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum SecurityProtocol {
    Plaintext = 0,
    Ssl = 1,
    SaslPlaintext = 2,
    SaslSsl = 3,
}

impl SecurityProtocol {
    pub const ALL: [Self; 4] = [Self::Plaintext, Self::Ssl, Self::SaslPlaintext, Self::SaslSsl];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plaintext => "PLAINTEXT",
            Self::Ssl => "SSL",
            Self::SaslPlaintext => "SASL_PLAINTEXT",
            Self::SaslSsl => "SASL_SSL",
        }
    }

    pub fn has_tls(self) -> bool {
        matches!(self, Self::Ssl | Self::SaslSsl)
    }

    pub fn has_sasl(self) -> bool {
        matches!(self, Self::SaslPlaintext | Self::SaslSsl)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| protocol.name().eq_ignore_ascii_case(name))
    }
}

/// One named listener of a broker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Endpoint {
    /// In upper case.
    pub listener: String,
    pub protocol: SecurityProtocol,
    pub address: Address,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.listener, self.address)
    }
}

/// What a broker tells the cluster about itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct BrokerInfo {
    pub id: BrokerId,
    pub endpoints: Vec<Endpoint>,
    pub rack: Option<String>,
}

impl BrokerInfo {
    pub fn address(&self, listener: &str) -> Option<&Address> {
        let endpoint = self.endpoints.iter().find(|endpoint| endpoint.listener == listener)?;
        Some(&endpoint.address)
    }

    /// The first endpoint whose host and port the other broker advertises too, on any listener.
    pub fn endpoint_shared_with(&self, other: &Self) -> Option<&Endpoint> {
        self.endpoints.iter().find(|Endpoint { address: ours, .. }| {
            other.endpoints.iter().any(|Endpoint { address: theirs, .. }| {
                ours.port == theirs.port && ours.host.eq_ignore_ascii_case(&theirs.host)
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_name_cannot_leave_its_directory() {
        for name in ["", ".", "..", "../x", "a/b", "a b", "订单", &"x".repeat(250)] {
            assert!(TopicName::new(name).is_err(), "{name:?}");
        }
        assert_eq!(TopicName::new("a.B_c-9").unwrap().partition(3).to_string(), "a.B_c-9-3");
    }

    #[test]
    fn addresses_print_as_they_parse() {
        for text in ["localhost:9092", "[::1]:1", ":9092"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        for text in ["localhost", "a:b", "a:70000", "http://a:1"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
