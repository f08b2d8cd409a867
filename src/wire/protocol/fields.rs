//! The fields of the formats that lie inside messages: the consumer protocol, and the keys and
//! values of the internal topics.

use std::ops::RangeInclusive;

use bytes::BufMut;

use crate::ids::{TopicName, TopicPartition};

/// Why such bytes cannot be understood.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("it has no key")]
    NoKey,
    #[error("it ends before its fields do")]
    Truncated,
    #[error("it has format version {0}, which zurau does not know")]
    Version(i16),
    #[error("it holds an invalid {0}")]
    Invalid(&'static str),
}

/// A value of an internal topic. Its bytes begin with its version, which says what fields follow.
pub trait Versioned: Sized {
    /// The versions that can be read.
    const VERSIONS: RangeInclusive<i16>;
    /// The first version with varint lengths and tagged fields. Only KRaft brokers write such
    /// versions, so they cannot be written here.
    const FIRST_FLEXIBLE: i16;

    /// The version in which a broker in ZooKeeper mode stores this value.
    fn version(&self) -> i16;
    fn read_fields(fields: &mut Reader, version: i16) -> Result<Self, Unreadable>;
    fn write_fields(&self, value: &mut Vec<u8>, version: i16);

    fn decode(value: &[u8]) -> Result<Self, Unreadable> {
        let mut fields = Reader::new(value);
        let version = fields.version(Self::VERSIONS)?;
        fields.is_flexible = version >= Self::FIRST_FLEXIBLE;
        Self::read_fields(&mut fields, version)
    }

    fn encode(&self) -> Vec<u8> {
        self.encode_at(self.version())
    }

    fn encode_at(&self, version: i16) -> Vec<u8> {
        let mut value = version.to_be_bytes().to_vec();
        self.write_fields(&mut value, version);
        value
    }
}

/// Reads fields off the front of a key or value. No count is trusted beyond the bytes present.
#[derive(Clone)]
pub struct Reader<'a> {
    rest: &'a [u8],
    is_flexible: bool,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, is_flexible: false }
    }

    pub fn remaining(&self) -> usize {
        self.rest.len()
    }

    pub fn version(&mut self, known: RangeInclusive<i16>) -> Result<i16, Unreadable> {
        let version = self.i16()?;
        known.contains(&version).then_some(version).ok_or(Unreadable::Version(version))
    }

    pub fn i8(&mut self) -> Result<i8, Unreadable> {
        self.fixed().map(i8::from_be_bytes)
    }

    pub fn i16(&mut self) -> Result<i16, Unreadable> {
        self.fixed().map(i16::from_be_bytes)
    }

    pub fn i32(&mut self) -> Result<i32, Unreadable> {
        self.fixed().map(i32::from_be_bytes)
    }

    pub fn i64(&mut self) -> Result<i64, Unreadable> {
        self.fixed().map(i64::from_be_bytes)
    }

    pub fn nullable_string(&mut self) -> Result<Option<&'a str>, Unreadable> {
        let length = match self.is_flexible {
            true => i16::try_from(self.length()?).map_err(|_| Unreadable::Invalid("string"))?,
            false => self.i16()?,
        };
        let Ok(length) = usize::try_from(length) else { return Ok(None) };
        str::from_utf8(self.take(length)?).map(Some).map_err(|_| Unreadable::Invalid("string"))
    }

    pub fn string(&mut self) -> Result<&'a str, Unreadable> {
        self.nullable_string()?.ok_or(Unreadable::Invalid("string"))
    }

    /// Null reads as empty.
    pub fn bytes(&mut self) -> Result<&'a [u8], Unreadable> {
        let length = self.length()?;
        self.take(length.try_into().unwrap_or(0))
    }

    /// Null reads as empty.
    pub fn array<T>(
        &mut self,
        mut element: impl FnMut(&mut Self) -> Result<T, Unreadable>,
    ) -> Result<Vec<T>, Unreadable> {
        (0..self.length()?).map(|_| element(self)).collect()
    }

    pub fn topic(&mut self) -> Result<TopicName, Unreadable> {
        TopicName::new(self.string()?).map_err(|_| Unreadable::Invalid("topic name"))
    }

    /// An array of topics, each with an array of partitions.
    pub fn partitions(&mut self) -> Result<Vec<TopicPartition>, Unreadable> {
        let topics = self.array(|fields| {
            let topic = fields.topic()?;
            let partitions = fields.array(|fields| Ok(topic.partition(fields.i32()?)))?;
            fields.skip_tagged_fields().map(|()| partitions)
        })?;
        Ok(topics.into_iter().flatten().collect())
    }

    /// Passes over the end of an array's element. Only flexible versions have anything there.
    pub fn skip_tagged_fields(&mut self) -> Result<(), Unreadable> {
        if !self.is_flexible {
            return Ok(());
        }
        for _ in 0..self.varint()? {
            let (_tag, size) = (self.varint()?, self.varint()?);
            self.take(size as usize)?;
        }
        Ok(())
    }

    /// Negative for null.
    fn length(&mut self) -> Result<i32, Unreadable> {
        if self.is_flexible { Ok(self.varint()? - 1) } else { self.i32() }
    }

    /// Never negative.
    fn varint(&mut self) -> Result<i32, Unreadable> {
        let mut value = 0;
        for shift in (0..35).step_by(7) {
            let [byte] = self.fixed()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return value.try_into().map_err(|_| Unreadable::Invalid("length"));
            }
        }
        Err(Unreadable::Invalid("length"))
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N], Unreadable> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(Unreadable::Truncated)?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], Unreadable> {
        self.rest.split_off(..length).ok_or(Unreadable::Truncated)
    }
}

/// Writes the fields that have a length. What is written came in a request, and so fits.
pub trait Writer: BufMut {
    fn put_nullable_string(&mut self, text: Option<&str>) {
        match text {
            Some(text) => self.put_string(text),
            None => self.put_i16(-1),
        }
    }

    fn put_string(&mut self, text: &str) {
        self.put_i16(text.len().try_into().expect("the shape guard bounds strings"));
        self.put_slice(text.as_bytes());
    }

    fn put_sized(&mut self, bytes: &[u8]) {
        self.put_count(bytes.len());
        self.put_slice(bytes);
    }

    fn put_count(&mut self, count: usize) {
        self.put_i32(count.try_into().expect("a frame is smaller than 2 GiB"));
    }
}

impl Writer for Vec<u8> {}
