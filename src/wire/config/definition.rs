//! The definition of one setting, as in Kafka's `ConfigDef`: its type, its range, and the parsing
//! and checking of a value.

use std::fmt;
use std::marker::PhantomData;

use super::table::BUILT_IN_CLASSES;
use super::{ConfigError, MessageFormat, Secret, ThrottledReplicas};
use crate::ids::{Offset, TopicPartition};
use crate::protocol::InterBrokerVersion;

/// Names a broker setting that works, and carries its type: `settings.get(keys::NUM_PARTITIONS)`.
pub struct Key<T> {
    pub name: &'static str,
    value: PhantomData<fn() -> T>,
}

impl<T> Key<T> {
    pub(super) const fn new(name: &'static str) -> Self {
        Self { name, value: PhantomData }
    }
}

impl<T> Clone for Key<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Key<T> {}

#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub name: &'static str,
    pub kind: Type,
    pub default: Option<&'static str>,
    pub range: Range,
    pub update: Update,
    pub support: Support,
    /// Whether Kafka added it after 2.4, so that a cluster at that level does not list it.
    pub is_later: bool,
    /// For a topic setting, the broker settings that give its default, each with the size of its
    /// unit. The first one that is set is used.
    pub inherits: &'static [(&'static str, i64)],
}

#[derive(Clone, Copy, Debug)]
pub enum Range {
    Any,
    AtLeast(i64),
    Between(i64, i64),
    /// For a list, this holds of each item.
    OneOf(&'static [&'static str]),
    Release,
    Replicas,
    /// A list of items such as `orders-0@42`.
    Offsets,
}

pub(super) fn partition_and_offset(item: &str) -> Option<(TopicPartition, Offset)> {
    let (partition, offset) = item.split_once('@')?;
    Some((partition.parse().ok()?, Offset::known(offset.parse().ok()?)?))
}

/// Where Kafka lets a broker setting be changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    ReadOnly,
    /// As `ReadOnly` in Kafka, but zurau follows a change of the broker's file.
    FileOnly,
    PerBroker,
    /// As `PerBroker`, but only with a listener's prefix. zurau follows the broker's file too.
    PerListener,
    ClusterWide,
    /// As `ClusterWide`, but never in the file.
    DynamicOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    Works,
    /// Works, but zurau reads it only at the start, though Kafka can change it while running.
    WorksAtStart,
    /// Accepted and without effect, for this reason.
    NoMeaning(&'static str),
    /// Any value but the default is an error. The text says what zurau lacks.
    Refused(&'static str),
}

impl Setting {
    pub const fn new(name: &'static str, kind: Type, support: Support) -> Self {
        let (range, update) = (Range::Any, Update::ReadOnly);
        Self { name, kind, default: None, range, update, support, is_later: false, inherits: &[] }
    }

    pub const fn or(self, default: &'static str) -> Self {
        Self { default: Some(default), ..self }
    }

    pub const fn within(self, range: Range) -> Self {
        Self { range, ..self }
    }

    pub const fn min(self, least: i64) -> Self {
        self.within(Range::AtLeast(least))
    }

    pub const fn per_broker(self) -> Self {
        Self { update: Update::PerBroker, ..self }
    }

    pub const fn per_listener(self) -> Self {
        Self { update: Update::PerListener, ..self }
    }

    pub const fn file_only(self) -> Self {
        Self { update: Update::FileOnly, ..self }
    }

    pub const fn cluster_wide(self) -> Self {
        Self { update: Update::ClusterWide, ..self }
    }

    pub const fn dynamic_only(self) -> Self {
        Self { update: Update::DynamicOnly, ..self }
    }

    pub const fn at_start(self) -> Self {
        Self { support: Support::WorksAtStart, ..self }
    }

    pub const fn later(self) -> Self {
        Self { is_later: true, ..self }
    }

    pub const fn with(self, support: Support) -> Self {
        Self { support, ..self }
    }

    pub const fn inherits(self, inherits: &'static [(&'static str, i64)]) -> Self {
        Self { inherits, ..self }
    }

    /// The default of a broker setting in a cluster at `level`.
    pub fn default_at(&self, level: InterBrokerVersion) -> Option<&'static str> {
        level.changed_default(self.name).or(self.default)
    }

    pub fn default_value(&self) -> Value {
        let parse = |text| self.kind.parse(text).expect("a default is of its setting's type");
        self.default.map_or(Value::Null, parse)
    }

    pub fn parse(&self, text: &str) -> Result<Value, ConfigError> {
        let invalid = |reason| self.invalid(text, reason);
        let value = self.kind.parse(text).map_err(invalid)?;
        self.range.check(&value).map_err(invalid)?;
        match self.support {
            Support::Refused(_) if BUILT_IN_CLASSES.contains(&text) => Ok(value),
            Support::Refused(lack) if value != self.default_value() && !text.is_empty() => {
                Err(ConfigError::Refused { name: self.name.to_owned(), lack })
            }
            _ => Ok(value),
        }
    }

    fn invalid(&self, text: &str, reason: String) -> ConfigError {
        ConfigError::Invalid { name: self.name.to_owned(), value: text.to_owned(), reason }
    }
}

impl Range {
    fn check(self, value: &Value) -> Result<(), String> {
        let number = match *value {
            Value::Integer(number) => number as f64,
            Value::Double(number) => number,
            _ => f64::NAN,
        };
        let items = match value {
            Value::Text(text) => std::slice::from_ref(text),
            Value::List(items) => items,
            _ => &[],
        };
        match self {
            Self::AtLeast(least) | Self::Between(least, _) if number < least as f64 => {
                Err(format!("Value must be at least {least}"))
            }
            Self::Between(_, most) if number > most as f64 => {
                Err(format!("Value must be no more than {most}"))
            }
            Self::OneOf(valid) if items.iter().any(|item| !valid.contains(&item.as_str())) => {
                Err(format!("String must be one of: {}", valid.join(", ")))
            }
            Self::Release if items.iter().any(|item| MessageFormat::of(item).is_none()) => {
                Err("Not a version of Kafka from 0.8.0 to 3.9".to_owned())
            }
            Self::Replicas if ThrottledReplicas::parse(items).is_none() => {
                Err("Must be the literal '*' or a list of [partitionId]:[brokerId]".to_owned())
            }
            Self::Offsets if items.iter().any(|item| partition_and_offset(item).is_none()) => {
                Err("Must be a list of TOPIC-PARTITION@OFFSET, such as orders-0@42".to_owned())
            }
            _ => Ok(()),
        }
    }
}

/// The numbers are those of the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Boolean = 1,
    String = 2,
    Int = 3,
    Short = 4,
    Long = 5,
    Double = 6,
    List = 7,
    Class = 8,
    Password = 9,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Boolean(bool),
    /// Within the range of the setting's own type.
    Integer(i64),
    Double(f64),
    Text(String),
    List(Vec<String>),
}

impl Type {
    /// On failure, gives the reason in Kafka's words.
    pub fn parse(self, text: &str) -> Result<Value, String> {
        let text = text.trim();
        let not_a_number = || format!("Not a number of type {self}");
        let integer = |parsed: Option<i64>| parsed.map(Value::Integer).ok_or_else(not_a_number);
        match self {
            Self::Boolean => (text.to_ascii_lowercase().parse().map(Value::Boolean))
                .map_err(|_| "Expected value to be either true or false".to_owned()),
            Self::Short => integer(text.parse::<i16>().ok().map(i64::from)),
            Self::Int => integer(text.parse::<i32>().ok().map(i64::from)),
            Self::Long => integer(text.parse().ok()),
            Self::Double => {
                let number = text.parse().ok().filter(|number: &f64| !number.is_nan());
                number.map(Value::Double).ok_or_else(not_a_number)
            }
            Self::String | Self::Class | Self::Password => Ok(Value::Text(text.to_owned())),
            Self::List if text.is_empty() => Ok(Value::List(Vec::new())),
            Self::List => Ok(Value::List(text.split(',').map(|item| item.trim().into()).collect())),
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

impl Value {
    /// The value as a Java broker prints it.
    pub fn text(&self) -> Option<String> {
        match self {
            Self::Null => None,
            Self::Boolean(flag) => Some(flag.to_string()),
            Self::Integer(number) => Some(number.to_string()),
            Self::Double(number) => Some(format!("{number:?}").replace('e', "E")),
            Self::Text(text) => Some(text.clone()),
            Self::List(items) => Some(items.join(",")),
        }
    }
}

/// The Rust type of a setting.
pub trait FromValue {
    const TYPE: Type;

    /// Panics if the value is of another type, which only a slip in the table can cause.
    fn from_value(value: &Value) -> Self;
}

macro_rules! from_value {
    ($rust:ty, $kafka:ident, $pattern:pat => $result:expr) => {
        impl FromValue for $rust {
            const TYPE: Type = Type::$kafka;

            fn from_value(value: &Value) -> Self {
                match value {
                    $pattern => $result,
                    other => panic!("{other:?} is not of type {}", Self::TYPE),
                }
            }
        }
    };
}

from_value!(bool, Boolean, &Value::Boolean(flag) => flag);
from_value!(i16, Short, &Value::Integer(number) => number as i16);
from_value!(i32, Int, &Value::Integer(number) => number as i32);
from_value!(i64, Long, &Value::Integer(number) => number);
from_value!(f64, Double, &Value::Double(number) => number);
from_value!(String, String, Value::Text(text) => text.clone());
from_value!(Secret, Password, Value::Text(text) => Secret(text.clone()));
from_value!(Vec<String>, List, Value::List(items) => items.clone());

/// A setting without a default. One that is set to nothing counts as not set.
impl<T: FromValue> FromValue for Option<T> {
    const TYPE: Type = T::TYPE;

    fn from_value(value: &Value) -> Self {
        match value {
            Value::Null => None,
            Value::Text(text) if text.is_empty() => None,
            value => Some(T::from_value(value)),
        }
    }
}
