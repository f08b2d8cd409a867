//! How the console consumer prints a record. The choices go by the names of Kafka's classes.

use std::io::Write;
use std::str::FromStr;

use anyhow::{Context, bail};
use zurau_broker::coordinator::InternalRecord;
use zurau_broker::group::OffsetsRecord;
use zurau_broker::transaction::StateRecord;
use zurau_client::consumer::Fetched;
use zurau_client::settings::simple_name;
use zurau_wire::config::Properties;
use zurau_wire::record::{Magic, Record};

use super::tool_properties::ToolProperties;

pub enum Formatter {
    Columns(Columns),
    Nothing,
    Offsets,
    GroupMetadata,
    TransactionLog,
}

pub struct Columns {
    timestamp: bool,
    partition: bool,
    offset: bool,
    headers: Option<Deserializer>,
    key: Option<Deserializer>,
    value: Option<Deserializer>,
    separator: String,
    terminator: String,
    headers_separator: String,
    null_literal: String,
}

impl Formatter {
    pub fn new(class: &str, properties: Properties) -> anyhow::Result<Self> {
        let mut properties = ToolProperties::new(properties);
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
        properties.refuse_others("--consumer-property")?;
        Ok(formatter)
    }

    /// Appends the record's text. After an error, `out` may hold a part of it.
    pub fn write(&self, batch: &Fetched, record: &Record, out: &mut Vec<u8>) -> anyhow::Result<()> {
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
    fn take_from(properties: &mut ToolProperties) -> anyhow::Result<Self> {
        let mut column = |switch, default, deserializer| {
            let deserializer = properties.take(deserializer)?.unwrap_or_default();
            anyhow::Ok(properties.flag(switch, default)?.then_some(deserializer))
        };
        Ok(Self {
            headers: column("print.headers", false, "headers.deserializer")?,
            key: column("print.key", false, "key.deserializer")?,
            value: column("print.value", true, "value.deserializer")?,
            timestamp: properties.flag("print.timestamp", false)?,
            partition: properties.flag("print.partition", false)?,
            offset: properties.flag("print.offset", false)?,
            separator: properties.text("key.separator", "\t")?,
            terminator: properties.text("line.separator", "\n")?,
            headers_separator: properties.text("headers.separator", ",")?,
            null_literal: properties.text("null.literal", "null")?,
        })
    }

    fn write(&self, batch: &Fetched, record: &Record, out: &mut Vec<u8>) -> anyhow::Result<()> {
        let mut has_columns = false;
        let mut begin_column = |out: &mut Vec<u8>| {
            if std::mem::replace(&mut has_columns, true) {
                out.extend_from_slice(self.separator.as_bytes());
            }
        };
        if self.timestamp {
            begin_column(out);
            match batch.header().magic {
                Magic::V0 => write!(out, "NO_TIMESTAMP")?,
                _ => write!(out, "{:?}:{}", batch.header().timestamp_type, record.timestamp)?,
            }
        }
        if self.partition {
            begin_column(out);
            write!(out, "Partition:{}", batch.partition.partition)?;
        }
        if self.offset {
            begin_column(out);
            write!(out, "Offset:{}", record.offset)?;
        }
        if let Some(deserializer) = self.headers {
            begin_column(out);
            self.write_headers(deserializer, record, out)?;
        }
        if let Some(deserializer) = self.key {
            begin_column(out);
            self.write_field("key", deserializer, record.key, out)?;
        }
        if let Some(deserializer) = self.value {
            begin_column(out);
            self.write_field("value", deserializer, record.value, out)?;
        }
        if has_columns {
            out.extend_from_slice(self.terminator.as_bytes());
        }
        Ok(())
    }

    fn write_headers(
        &self,
        deserializer: Deserializer,
        record: &Record,
        out: &mut Vec<u8>,
    ) -> anyhow::Result<()> {
        if record.headers.iter().next().is_none() {
            write!(out, "NO_HEADERS")?;
        }
        for (index, header) in record.headers.iter().enumerate() {
            let separator = if index == 0 { "" } else { &self.headers_separator };
            write!(out, "{separator}{}:", String::from_utf8_lossy(header.key))?;
            self.write_field("header", deserializer, header.value, out)?;
        }
        Ok(())
    }

    fn write_field(
        &self,
        what: &str,
        deserializer: Deserializer,
        bytes: Option<&[u8]>,
        out: &mut Vec<u8>,
    ) -> anyhow::Result<()> {
        let Some(bytes) = bytes else { return Ok(out.write_all(self.null_literal.as_bytes())?) };
        let written = deserializer.write(bytes, out);
        written.with_context(|| format!("its {what} does not fit the deserializer"))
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
    fn write(self, bytes: &[u8], out: &mut Vec<u8>) -> anyhow::Result<()> {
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
