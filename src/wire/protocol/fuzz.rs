//! The fuzz targets for requests and responses.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::MetadataRequest;
use kafka_protocol::protocol::{Decodable, Encodable, Message, Request};

use super::probe::Field;
use super::shape::{self, Limits, ShapeError};
use super::{Api, RequestFrame, probe};

/// `kafka-protocol`'s code for one message.
pub(super) struct Codec {
    pub newest_version: i16,
    /// Decodes a message from the front of the bytes, and encodes it again.
    pub recode: fn(&mut Bytes, i16) -> Option<BytesMut>,
}

/// Those of the request and of the response.
pub(super) const fn codecs<R: Request>() -> [Codec; 2] {
    const fn codec<M: Message + Decodable + Encodable>() -> Codec {
        Codec { newest_version: M::VERSIONS.max, recode: recode::<M> }
    }
    [codec::<R>(), codec::<R::Response>()]
}

fn recode<M: Decodable + Encodable>(bytes: &mut Bytes, version: i16) -> Option<BytesMut> {
    let mut encoded = BytesMut::new();
    M::decode(bytes, version).ok()?.encode(&mut encoded, version).unwrap();
    Some(encoded)
}

impl Codec {
    pub fn shape(&self, version: i16, flexible: bool) -> Box<[Field]> {
        probe::shape(&|bytes| (self.recode)(bytes, version).is_some(), flexible)
    }

    /// The decoder ends exactly where the guard does, so it meets no count that the guard has not
    /// seen backed by bytes.
    pub fn agrees(&self, shape: &[Field], version: i16, flexible: bool, body: &[u8]) -> Option<()> {
        let check = |bytes| shape::check(shape, flexible, Limits::RESPONSE, bytes);
        let end = check(body).ok()?;
        let mut rest = Bytes::copy_from_slice(body);
        let encoded = (self.recode)(&mut rest, version)?;
        assert_eq!(body.len() - rest.len(), end);
        if let Some((_, cut)) = body[..end].split_last() {
            assert_eq!(check(cut), Err(ShapeError::Truncated));
        }
        assert!(encoded.len() <= end);
        Some(())
    }
}

/// The first bytes choose the request or the response, the API and the version.
pub fn messages(data: &[u8]) -> Option<()> {
    let (&[side, key, version], body) = data.split_first_chunk()?;
    // Headers are alike in all APIs, so the bytes are also tried as a Metadata frame with its own.
    let frame = [&MetadataRequest::KEY.to_be_bytes()[..], &[0, version], body].concat();
    let _ = RequestFrame::parse(frame.into()).and_then(RequestFrame::decode::<MetadataRequest>);

    let (api, version, side) = (Api::by_key(key.into())?, version.into(), usize::from(side % 2));
    (version <= api.served_version).then_some(())?;
    let (codec, flexible) = (&api.codecs[side], api.is_flexible(version));
    let decoder = |bytes: &mut Bytes| (codec.recode)(bytes, version).is_some();
    let shape = [&api.requests, &api.responses][side].get(version, flexible, &decoder);
    codec.agrees(shape, version, flexible, body)
}

pub fn message_seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (api, side) in itertools::iproduct!(Api::all(), [0, 1]) {
        for version in 0..=api.served_version {
            let flexible = api.is_flexible(version);
            let body = sample(&api.codecs[side].shape(version, flexible), flexible, 3);
            seeds.push([vec![side as u8, api.key as u8, version as u8], body].concat());
        }
    }
    seeds
}

/// A random message of this shape.
pub(super) fn sample(shape: &[Field], flexible: bool, seed: u64) -> Vec<u8> {
    let mut author = Author { bytes: Vec::new(), flexible, random: fastrand::Rng::with_seed(seed) };
    author.fields(shape);
    author.bytes
}

struct Author {
    bytes: Vec<u8>,
    flexible: bool,
    random: fastrand::Rng,
}

impl Author {
    fn fields(&mut self, fields: &[Field]) {
        for field in fields {
            match field {
                Field::Fixed(width) => (0..*width).for_each(|_| _ = self.bit()),
                Field::String => (0..self.length(2)).for_each(|_| _ = self.bit()),
                Field::Bytes => (0..self.length(4)).for_each(|_| self.bytes.push(0xff)),
                Field::Array(element) => (0..self.length(4)).for_each(|_| self.fields(element)),
                Field::Optional(inner) => (0..self.bit()).for_each(|_| self.fields(inner)),
                Field::Tagged(known) => {
                    let tag = self.random.usize(..=known.len());
                    match known.get(tag).map(|value| &**value) {
                        Some([]) => self.bytes.push(0),
                        value => {
                            let value = value.unwrap_or(&[Field::Fixed(2)]);
                            let value = sample(value, true, self.random.u64(..));
                            // A varint of two bytes, which holds the size of any of these values.
                            let size = [value.len() as u8 | 0x80, (value.len() >> 7) as u8];
                            self.bytes.extend([&[1, tag as u8], &size, &value[..]].concat());
                        }
                    }
                }
            }
        }
    }

    fn length(&mut self, width: usize) -> u8 {
        let length = self.random.u8(0..4);
        self.bytes.put_bytes(0, if self.flexible { 0 } else { width - 1 });
        self.bytes.push(length + u8::from(self.flexible));
        length
    }

    /// A byte that is valid as a boolean, in a number and in text.
    fn bit(&mut self) -> u8 {
        let bit = self.random.u8(0..2);
        self.bytes.push(bit);
        bit
    }
}
