//! The shape guard: walks a request before it is decoded.
//!
//! `kafka-protocol` reserves memory for whatever count a peer claims, and a failed reservation
//! aborts the process. After this walk, every count is known to be backed by bytes.

use super::Api;

/// The most structs, listed strings, listed partitions and tagged fields in one request. Each takes
/// far more memory, decoded or answered, than on the wire.
pub const MAX_ELEMENTS: usize = 500_000;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misshapen {
    #[error("it ends before its fields do")]
    Truncated,
    #[error("it holds an invalid length")]
    BadLength,
    #[error("it holds more than {MAX_ELEMENTS} elements")]
    TooManyElements,
}

#[derive(Clone, Copy)]
enum Kind {
    Fixed(usize),
    String,
    Bytes,
    Int32s,
    /// Int32s that each get an answer of their own.
    Partitions,
    Strings,
    Structs(&'static [Field]),
}

/// A field, and the versions that have it.
#[derive(Clone, Copy)]
pub(super) struct Field {
    kind: Kind,
    since: i16,
    until: i16,
}

pub(super) const BOOL: Field = Field::new(Kind::Fixed(1));
pub(super) const I8: Field = Field::new(Kind::Fixed(1));
pub(super) const I16: Field = Field::new(Kind::Fixed(2));
pub(super) const I32: Field = Field::new(Kind::Fixed(4));
pub(super) const I64: Field = Field::new(Kind::Fixed(8));
pub(super) const STRING: Field = Field::new(Kind::String);
pub(super) const BYTES: Field = Field::new(Kind::Bytes);
pub(super) const I32S: Field = Field::new(Kind::Int32s);
pub(super) const PARTITIONS: Field = Field::new(Kind::Partitions);
pub(super) const STRINGS: Field = Field::new(Kind::Strings);

pub(super) const fn structs(fields: &'static [Field]) -> Field {
    Field::new(Kind::Structs(fields))
}

impl Field {
    const fn new(kind: Kind) -> Self {
        Self { kind, since: 0, until: i16::MAX }
    }

    pub(super) const fn since(self, since: i16) -> Self {
        Self { since, ..self }
    }

    pub(super) const fn until(self, until: i16) -> Self {
        Self { until, ..self }
    }

    fn is_in(&self, version: i16) -> bool {
        (self.since..=self.until).contains(&version)
    }
}

/// Checks what follows a request's client id, and returns where in it the body starts.
pub(super) fn check(api: &Api, version: i16, bytes: &[u8]) -> Result<usize, Misshapen> {
    let flexible = (api.header_version)(version) == 2;
    let mut walk = Walk { rest: bytes, version, flexible, elements: 0 };
    walk.tagged_fields()?;
    let body = bytes.len() - walk.rest.len();
    walk.fields(api.fields)?;
    Ok(body)
}

struct Walk<'a> {
    rest: &'a [u8],
    version: i16,
    /// Whether lengths are varints and structs end in tagged fields.
    flexible: bool,
    elements: usize,
}

impl Walk<'_> {
    fn fields(&mut self, fields: &[Field]) -> Result<(), Misshapen> {
        let version = self.version;
        for field in fields.iter().filter(|field| field.is_in(version)) {
            match field.kind {
                Kind::Fixed(width) => self.skip(width)?,
                Kind::String => self.string()?,
                Kind::Bytes => self.length().and_then(|length| self.skip(length))?,
                Kind::Int32s => self.length().and_then(|count| self.skip(count * 4))?,
                Kind::Partitions => self.count().and_then(|count| self.skip(count * 4))?,
                Kind::Strings => (0..self.count()?).try_for_each(|_| self.string())?,
                Kind::Structs(inner) => (0..self.count()?).try_for_each(|_| self.fields(inner))?,
            }
        }
        self.tagged_fields()
    }

    fn tagged_fields(&mut self) -> Result<(), Misshapen> {
        if self.flexible {
            let count = self.varint()?;
            for _ in 0..self.admit(count)? {
                let (_tag, size) = (self.varint()?, self.varint()?);
                self.skip(size)?;
            }
        }
        Ok(())
    }

    fn string(&mut self) -> Result<(), Misshapen> {
        let length = if self.flexible {
            self.length()?
        } else {
            nullable(i16::from_be_bytes(self.take()?).into())?
        };
        // Strings are stored and passed on in formats that have 16 bits for the length.
        if length > i16::MAX as usize { Err(Misshapen::BadLength) } else { self.skip(length) }
    }

    fn count(&mut self) -> Result<usize, Misshapen> {
        self.length().and_then(|count| self.admit(count))
    }

    fn admit(&mut self, count: usize) -> Result<usize, Misshapen> {
        self.elements += count;
        if count > self.rest.len() {
            Err(Misshapen::Truncated)
        } else if self.elements > MAX_ELEMENTS {
            Err(Misshapen::TooManyElements)
        } else {
            Ok(count)
        }
    }

    fn length(&mut self) -> Result<usize, Misshapen> {
        if self.flexible {
            Ok(self.varint()?.saturating_sub(1))
        } else {
            nullable(i32::from_be_bytes(self.take()?))
        }
    }

    fn varint(&mut self) -> Result<usize, Misshapen> {
        let mut value = 0;
        for shift in (0..35).step_by(7) {
            let [byte] = self.take()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return u32::try_from(value).map(|v| v as usize).map_err(|_| Misshapen::BadLength);
            }
        }
        Err(Misshapen::BadLength)
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N], Misshapen> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(Misshapen::Truncated)?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn skip(&mut self, length: usize) -> Result<(), Misshapen> {
        self.rest = self.rest.get(length..).ok_or(Misshapen::Truncated)?;
        Ok(())
    }
}

/// A length of -1 is a null, which takes no more bytes than an empty value.
fn nullable(length: i32) -> Result<usize, Misshapen> {
    match length {
        -1 => Ok(0),
        _ => usize::try_from(length).map_err(|_| Misshapen::BadLength),
    }
}

#[cfg(any(test, fuzzing))]
pub(super) mod author {
    use super::{Api, Field, Kind};

    /// What follows the client id in a random request of the shape that the table claims.
    pub fn write(api: &Api, version: i16, seed: u64) -> Vec<u8> {
        let flexible = (api.header_version)(version) == 2;
        let (bytes, random) = (vec![0; flexible.into()], fastrand::Rng::with_seed(seed));
        let mut author = Author { bytes, version, flexible, random };
        author.fields(api.fields);
        author.bytes
    }

    struct Author {
        bytes: Vec<u8>,
        version: i16,
        flexible: bool,
        random: fastrand::Rng,
    }

    impl Author {
        fn fields(&mut self, fields: &[Field]) {
            let version = self.version;
            for field in fields.iter().filter(|field| field.is_in(version)) {
                match field.kind {
                    Kind::Fixed(1) => self.bytes.push(self.random.u8(0..2)),
                    Kind::Fixed(width) => self.letters(width),
                    Kind::String => self.string(),
                    Kind::Bytes => (0..self.length(4)).for_each(|_| self.letters(1)),
                    Kind::Int32s | Kind::Partitions => {
                        (0..self.length(4)).for_each(|_| self.letters(4))
                    }
                    Kind::Strings => (0..self.length(4)).for_each(|_| self.string()),
                    Kind::Structs(inner) => (0..self.length(4)).for_each(|_| self.fields(inner)),
                }
            }
            self.bytes.extend(self.flexible.then_some(0));
        }

        fn string(&mut self) {
            let length = self.length(2);
            self.letters(length);
        }

        fn length(&mut self, width: usize) -> usize {
            let length = self.random.u8(0..4);
            self.bytes.extend(vec![0; if self.flexible { 0 } else { width - 1 }]);
            self.bytes.push(length + u8::from(self.flexible));
            length.into()
        }

        fn letters(&mut self, count: usize) {
            self.bytes.extend((0..count).map(|_| self.random.u8(b'a'..=b'z')));
        }
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::MetadataRequest;
    use proptest::prelude::*;

    use super::super::apis::APIS;
    use super::super::{RequestFrame, fuzz};
    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]

        #[test]
        fn the_table_agrees_with_the_codec_at_every_version(seed: u64) {
            for (key, api) in APIS.iter().enumerate() {
                prop_assert_eq!(api.key as usize, key);
                for version in 0..=api.max_version {
                    let bytes = author::write(api, version, seed);
                    let frame = fuzz::frame(api, version, &bytes);
                    prop_assert!(fuzz::requests(&frame).is_some());

                    let encoded = (api.recode)(RequestFrame::parse(frame.into()).unwrap());
                    let body = check(api, version, &bytes).unwrap();
                    prop_assert_eq!(&encoded.unwrap()[..], &bytes[body..]);
                }
            }
        }
    }

    #[test]
    fn a_count_without_bytes_behind_it_is_refused() {
        let outcome = check(Api::of::<MetadataRequest>(), 1, &i32::MAX.to_be_bytes());
        assert_eq!(outcome, Err(Misshapen::Truncated));
    }

    #[test]
    fn too_many_elements_are_refused_although_they_fit() {
        let empty_names = |count: usize| {
            let bytes = [&(count as i32).to_be_bytes()[..], &vec![0; 2 * count]].concat();
            check(Api::of::<MetadataRequest>(), 1, &bytes)
        };
        assert_eq!(empty_names(MAX_ELEMENTS), Ok(0));
        assert_eq!(empty_names(MAX_ELEMENTS + 1), Err(Misshapen::TooManyElements));
    }
}
