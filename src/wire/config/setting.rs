//! One row of the table of settings, and the check of a value against it.

use std::marker::PhantomData;

use super::table::BUILT_IN_CLASSES;
use super::value::{Type, Value};
use super::{ConfigError, MessageFormat, ThrottledReplicas};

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
    /// Of a topic setting: the broker settings that it falls back on, the first that is set
    /// counting, each with the size of its unit.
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
}

/// Where Kafka lets a broker setting be changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    ReadOnly,
    PerBroker,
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
    /// Any value but the default is an error, because zurau has this lack.
    Refused(&'static str),
}

impl Setting {
    pub const fn new(name: &'static str, kind: Type, support: Support) -> Self {
        let (range, update) = (Range::Any, Update::ReadOnly);
        Self { name, kind, default: None, range, update, support, inherits: &[] }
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

    pub const fn cluster_wide(self) -> Self {
        Self { update: Update::ClusterWide, ..self }
    }

    pub const fn dynamic_only(self) -> Self {
        Self { update: Update::DynamicOnly, ..self }
    }

    pub const fn at_start(self) -> Self {
        Self { support: Support::WorksAtStart, ..self }
    }

    pub const fn inherits(self, inherits: &'static [(&'static str, i64)]) -> Self {
        Self { inherits, ..self }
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
                Err("Not a version of Kafka from 0.8.0 to 2.4".to_owned())
            }
            Self::Replicas if ThrottledReplicas::parse(items).is_none() => {
                Err("Must be the literal '*' or a list of [partitionId]:[brokerId]".to_owned())
            }
            _ => Ok(()),
        }
    }
}
