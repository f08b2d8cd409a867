//! How the console consumer prints a record. The choices go by the names of Kafka's classes.

use std::io::Write;
use std::str::FromStr;

use anyhow::{Context, bail};

use super::clients::warn_of_unknown;
use crate::client::settings::{Settings, simple_name};
use crate::config::Properties;
use crate::coordinator::InternalRecord;
use crate::group::OffsetsRecord;
use crate::record::{BatchHeader, Magic, Record};
use crate::transaction::StateRecord;

pub enum Formatter {
    Columns(Columns),
    Nothing,
    Offsets,
    GroupMetadata,
    TransactionLog,
}

pub struct Columns {
    timestamp: bool,
    key: Option<Deserializer>,
    value: Option<Deserializer>,
    separator: String,
    terminator: String,
}

impl Formatter {
    pub fn new(class: &str, mut properties: Properties) -> anyhow::Result<Self> {
        let formatter = match simple_name(class) {
            "DefaultMessageFormatter" | "LoggingMessageFormatter" => {
                Self::Columns(Columns::take_from(&mut properties)?)
            }
            "NoOpMessageFormatter" => Self::Nothing,
            "OffsetsMessageFormatter" => Self::Offsets,
            "GroupMetadataMessageFormatter" => Self::GroupMetadata,
            "TransactionLogMessageFormatter" => Self::TransactionLog,
            _ => bail!(
                "The formatter {class} is unknown; use DefaultMessageFormatter, \
                 NoOpMessageFormatter, OffsetsMessageFormatter, GroupMetadataMessageFormatter or \
                 TransactionLogMessageFormatter (a name with $ in it needs single quotes)"
            ),
        };
        warn_of_unknown(&properties);
        Ok(formatter)
    }

    /// Appends the record's text. After an error, `out` may hold a part of it.
    pub fn write(
        &self,
        batch: &BatchHeader,
        record: &Record,
        out: &mut Vec<u8>,
    ) -> anyhow::Result<()> {
        let line = match (self, record.key) {
            (Self::Columns(columns), _) => return columns.write(batch, record, out),
            (Self::Nothing, _) | (_, None) => return Ok(()),
            (Self::TransactionLog, Some(key)) => {
                StateRecord::decode(key, record.value)?.formatted()
            }
            (_, Some(key)) => match (self, OffsetsRecord::decode(key, record.value)?) {
                (Self::Offsets, record @ OffsetsRecord::Offset { .. })
                | (Self::GroupMetadata, record @ OffsetsRecord::Group { .. }) => record.formatted(),
                _ => return Ok(()),
            },
        };
        Ok(writeln!(out, "{line}")?)
    }
}

impl Columns {
    fn take_from(properties: &mut Properties) -> anyhow::Result<Self> {
        let separator = properties.remove("key.separator").unwrap_or("\t".into());
        let terminator = properties.remove("line.separator").unwrap_or("\n".into());
        let mut settings = Settings(properties);
        let key = settings.take_with("key.deserializer", str::parse)?.unwrap_or_default();
        let value = settings.take_with("value.deserializer", str::parse)?.unwrap_or_default();
        Ok(Self {
            timestamp: settings.take("print.timestamp", false)?,
            key: settings.take("print.key", false)?.then_some(key),
            value: settings.take("print.value", true)?.then_some(value),
            separator,
            terminator,
        })
    }

    fn write(&self, batch: &BatchHeader, record: &Record, out: &mut Vec<u8>) -> anyhow::Result<()> {
        let end_column = |out: &mut Vec<u8>, more: bool| {
            out.extend_from_slice(if more { &self.separator } else { &self.terminator }.as_bytes());
        };
        if self.timestamp {
            match batch.magic {
                Magic::V0 => write!(out, "NO_TIMESTAMP")?,
                _ => write!(out, "{:?}:{}", batch.timestamp_type, record.timestamp)?,
            }
            end_column(out, self.key.is_some() || self.value.is_some());
        }
        if let Some(deserializer) = self.key {
            deserializer.write(record.key, out).context("its key does not fit the deserializer")?;
            end_column(out, self.value.is_some());
        }
        if let Some(deserializer) = self.value {
            let written = deserializer.write(record.value, out);
            written.context("its value does not fit the deserializer")?;
            end_column(out, false);
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Default)]
enum Deserializer {
    #[default]
    Raw,
    Text,
    Short,
    Integer,
    Long,
    Float,
    Double,
}

impl FromStr for Deserializer {
    type Err = &'static str;

    fn from_str(class: &str) -> Result<Self, Self::Err> {
        Ok(match simple_name(class).trim_end_matches("Deserializer") {
            "ByteArray" => Self::Raw,
            "String" | "UUID" => Self::Text,
            "Short" => Self::Short,
            "Integer" => Self::Integer,
            "Long" => Self::Long,
            "Float" => Self::Float,
            "Double" => Self::Double,
            _ => {
                return Err("expected the deserializer for ByteArray, String, UUID, Short, \
                            Integer, Long, Float or Double");
            }
        })
    }
}

impl Deserializer {
    fn write(self, bytes: Option<&[u8]>, out: &mut Vec<u8>) -> anyhow::Result<()> {
        let Some(bytes) = bytes else { return Ok(out.write_all(b"null")?) };
        Ok(match self {
            Self::Raw => out.write_all(bytes),
            Self::Text => out.write_all(String::from_utf8_lossy(bytes).as_bytes()),
            Self::Short => write!(out, "{}", i16::from_be_bytes(exactly(bytes)?)),
            Self::Integer => write!(out, "{}", i32::from_be_bytes(exactly(bytes)?)),
            Self::Long => write!(out, "{}", i64::from_be_bytes(exactly(bytes)?)),
            Self::Float => write!(out, "{:?}", f32::from_be_bytes(exactly(bytes)?)),
            Self::Double => write!(out, "{:?}", f64::from_be_bytes(exactly(bytes)?)),
        }?)
    }
}

fn exactly<const SIZE: usize>(bytes: &[u8]) -> anyhow::Result<[u8; SIZE]> {
    bytes.try_into().ok().with_context(|| format!("it has {} bytes, not {SIZE}", bytes.len()))
}
