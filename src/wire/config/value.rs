//! Kafka's types of setting, and their values in Rust.

use std::fmt;

use super::Secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Boolean,
    Short,
    Int,
    Long,
    Double,
    String,
    List,
    Class,
    Password,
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
