//! The shape guard: walks a request or a response before it is decoded.
//!
//! `kafka-protocol` reserves memory for whatever count a peer claims, and a failed reservation
//! aborts the process. After this walk, every count is known to be backed by bytes. The shapes come
//! from the decoder itself (see `probe.rs`), so a new version or API needs none written for it.

use std::sync::OnceLock;

use super::probe::{self, Decoder, Field};

/// `kafka-protocol` knows no API with more versions.
const VERSIONS: usize = 18;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ShapeError {
    #[error("it ends before its fields do")]
    Truncated,
    #[error("it holds an invalid length")]
    BadLength,
    #[error("it holds more than {0} elements")]
    TooManyElements(usize),
}

/// The shapes of one message by version, each learnt when it is first needed.
pub struct Shapes([OnceLock<Box<[Field]>>; VERSIONS]);

impl Shapes {
    pub const fn new() -> Self {
        Self([const { OnceLock::new() }; VERSIONS])
    }

    pub fn get(&self, version: i16, flexible: bool, decoder: Decoder) -> &[Field] {
        self.0[version as usize].get_or_init(|| probe::shape(decoder, flexible))
    }
}

/// Bounds the elements of arrays and the tagged fields in one message. Each takes far more memory,
/// decoded or answered, than on the wire.
#[derive(Clone, Copy)]
pub struct Limits {
    most_elements: usize,
    /// Whether bare numbers count too, as partitions do that each get an answer of their own.
    counts_numbers: bool,
}

impl Limits {
    /// One response can describe every setting of every topic.
    pub const RESPONSE: Self = Self { most_elements: 10_000_000, counts_numbers: false };

    pub const fn request(counts_numbers: bool) -> Self {
        Self { most_elements: 500_000, counts_numbers }
    }
}

/// Checks the message at the front of `bytes`, and returns its size.
pub fn check(
    shape: &[Field],
    flexible: bool,
    limits: Limits,
    bytes: &[u8],
) -> Result<usize, ShapeError> {
    let mut walk = Walk { rest: bytes, flexible, limits, elements: 0 };
    walk.fields(shape)?;
    Ok(bytes.len() - walk.rest.len())
}

/// The size of the tagged fields that end a flexible header, at the front of `bytes`.
pub fn check_header_tags(bytes: &[u8]) -> Result<usize, ShapeError> {
    check(&[Field::Tagged(Box::default())], true, Limits::request(false), bytes)
}

struct Walk<'a> {
    rest: &'a [u8],
    /// Whether lengths are varints.
    flexible: bool,
    limits: Limits,
    elements: usize,
}

impl Walk<'_> {
    fn fields(&mut self, fields: &[Field]) -> Result<(), ShapeError> {
        fields.iter().try_for_each(|field| match field {
            Field::Fixed(width) => self.skip(*width),
            Field::String => self.string(),
            Field::Bytes => self.length().and_then(|length| self.skip(length)),
            Field::Array(element) => self.array(element),
            Field::Optional(inner) => match self.take()? {
                [1] => self.fields(inner),
                _ => Ok(()),
            },
            Field::Tagged(known) => self.tagged_fields(known),
        })
    }

    fn array(&mut self, element: &[Field]) -> Result<(), ShapeError> {
        let count = self.length()?;
        match element {
            [Field::Fixed(width @ ..=4)] if !self.limits.counts_numbers => self.skip(count * width),
            _ => (0..self.admit(count)?).try_for_each(|_| self.fields(element)),
        }
    }

    fn tagged_fields(&mut self, known: &[Box<[Field]>]) -> Result<(), ShapeError> {
        let count = self.varint()?;
        for _ in 0..self.admit(count)? {
            let (tag, size) = (self.varint()?, self.varint()?);
            match known.get(tag) {
                // The decoder reads a known tag's value whatever size the peer claims for it.
                Some(value) => self.fields(value)?,
                None => self.skip(size)?,
            }
        }
        Ok(())
    }

    fn string(&mut self) -> Result<(), ShapeError> {
        let length = if self.flexible {
            self.length()?
        } else {
            nullable(i16::from_be_bytes(self.take()?).into())?
        };
        // Strings are stored and passed on in formats that have 16 bits for the length.
        if length > i16::MAX as usize { Err(ShapeError::BadLength) } else { self.skip(length) }
    }

    fn admit(&mut self, count: usize) -> Result<usize, ShapeError> {
        self.elements += count;
        if count > self.rest.len() {
            Err(ShapeError::Truncated)
        } else if self.elements > self.limits.most_elements {
            Err(ShapeError::TooManyElements(self.limits.most_elements))
        } else {
            Ok(count)
        }
    }

    fn length(&mut self) -> Result<usize, ShapeError> {
        if self.flexible {
            Ok(self.varint()?.saturating_sub(1))
        } else {
            nullable(i32::from_be_bytes(self.take()?))
        }
    }

    fn varint(&mut self) -> Result<usize, ShapeError> {
        let mut value = 0;
        for shift in (0..35).step_by(7) {
            let [byte] = self.take()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return u32::try_from(value).map(|v| v as usize).map_err(|_| ShapeError::BadLength);
            }
        }
        Err(ShapeError::BadLength)
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N], ShapeError> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(ShapeError::Truncated)?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn skip(&mut self, length: usize) -> Result<(), ShapeError> {
        self.rest = self.rest.get(length..).ok_or(ShapeError::Truncated)?;
        Ok(())
    }
}

/// A length of -1 is a null, which takes no more bytes than an empty value.
fn nullable(length: i32) -> Result<usize, ShapeError> {
    match length {
        -1 => Ok(0),
        _ => usize::try_from(length).map_err(|_| ShapeError::BadLength),
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use kafka_protocol::messages::*;

    use super::Field::*;
    use super::*;
    use crate::protocol::{Api, Request, fuzz};

    fn request<R: Request>(version: i16, body: &[u8]) -> Result<usize, ShapeError> {
        let (api, flexible) = (Api::of::<R>(), R::header_version(version) == 2);
        let shape = api.codecs[0].shape(version, flexible);
        check(&shape, flexible, Limits::request(!api.lists_replicas()), body)
    }

    /// A count, and that many elements of zeros.
    fn array(count: usize, width: usize) -> Vec<u8> {
        [&(count as i32).to_be_bytes()[..], &vec![0; width * count]].concat()
    }

    #[test]
    fn the_guard_agrees_with_the_codec_at_every_version_that_the_codec_has() {
        assert!(Api::all().iter().tuple_windows().all(|(a, b)| a.key < b.key));
        for api in Api::all() {
            assert!(api.served_version.max(api.client_version) <= api.codecs[0].newest_version);
            for codec in &api.codecs {
                assert!((codec.newest_version as usize) < VERSIONS);
                for version in 0..=codec.newest_version {
                    let flexible = api.is_flexible(version);
                    let shape = codec.shape(version, flexible);
                    for seed in 0..32 {
                        let body = fuzz::sample(&shape, flexible, seed);
                        let agrees = codec.agrees(&shape, version, flexible, &body);
                        assert!(agrees.is_some(), "{} v{version}: {shape:?}", api.name());
                    }
                }
            }
        }
    }

    #[test]
    fn a_shape_has_the_fields_of_kafkas_schema() {
        let partition = Array([Fixed(4), Bytes].into());
        let produce = [String, Fixed(6), Array([String, partition].into())];
        assert_eq!(*Api::of::<ProduceRequest>().codecs[0].shape(8, false), produce);

        let no_tags = || Tagged([].into());
        let topic = Array([String, no_tags()].into());
        let cursor = Optional([String, Fixed(4), no_tags()].into());
        let [request, _] = fuzz::codecs::<DescribeTopicPartitionsRequest>();
        assert_eq!(*request.shape(0, true), [topic, Fixed(4), cursor, no_tags()]);
    }

    #[test]
    fn a_count_without_bytes_behind_it_is_refused() {
        let outcome = request::<MetadataRequest>(1, &i32::MAX.to_be_bytes());
        assert_eq!(outcome, Err(ShapeError::Truncated));
    }

    #[test]
    fn a_count_inside_a_known_tag_is_checked() {
        let shape = Api::of::<ApiVersionsRequest>().codecs[1].shape(3, true);
        let features = b"\0\0\x01\0\0\0\0\x01\0\x05\xff\xff\xff\xff\x0f";
        assert_eq!(check(&shape, true, Limits::RESPONSE, features), Err(ShapeError::Truncated));
    }

    #[test]
    fn too_many_elements_are_refused_although_they_fit() {
        let too_many = Err(ShapeError::TooManyElements(500_000));
        assert_eq!(request::<MetadataRequest>(1, &array(500_000, 2)), Ok(1_000_004));
        assert_eq!(request::<MetadataRequest>(1, &array(500_001, 2)), too_many);
        let partitions = [&b"\0\0\0\x01\0\0"[..], &array(500_000, 4)].concat();
        assert_eq!(request::<DescribeLogDirsRequest>(1, &partitions), too_many);
    }
}
