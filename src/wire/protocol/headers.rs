//! The headers around requests and responses.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::RequestHeader;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion};

use super::probe::Decoder;
use super::shape::{self, Limits, ShapeError};
use super::{Api, Request, StrBytes};

#[derive(Debug, thiserror::Error)]
pub enum BadRequest {
    #[error("its request has no whole header")]
    Header,
    #[error("it asked for API {0}, which this broker does not serve")]
    UnknownApi(i16),
    #[error("it sent {} v{version}, but the newest version is {}", api.0, api.1)]
    UnknownVersion { api: (&'static str, i16), version: i16 },
    #[error("its {0} request is malformed: {1}")]
    ShapeError(&'static str, ShapeError),
    #[error("its {0} request is malformed: {1}")]
    Undecodable(&'static str, anyhow::Error),
}

/// A request of which only the start of the header has been read.
pub struct RequestFrame {
    pub api: &'static Api,
    pub version: i16,
    pub correlation_id: i32,
    rest: Bytes,
}

impl RequestFrame {
    pub fn parse(mut frame: Bytes) -> Result<Self, BadRequest> {
        if frame.len() < 8 {
            return Err(BadRequest::Header);
        }
        let (key, version, correlation_id) = (frame.get_i16(), frame.get_i16(), frame.get_i32());
        let api = Api::by_key(key).ok_or(BadRequest::UnknownApi(key))?;
        Ok(Self { api, version, correlation_id, rest: frame })
    }

    /// The size of the frame on the wire.
    pub fn size(&self) -> usize {
        12 + self.rest.len()
    }

    pub fn has_known_version(&self) -> bool {
        (0..=self.api.served_version).contains(&self.version)
    }

    pub fn has_broker_only_version(&self) -> bool {
        self.api.is_for_brokers(self.version)
    }

    /// The bytes of the client id, which a peer need not have sent as valid text.
    pub fn client_id(&self) -> &[u8] {
        self.client_id_end().and_then(|end| self.rest.get(2..end)).unwrap_or_default()
    }

    fn client_id_end(&self) -> Option<usize> {
        // The header of ControlledShutdown v0 has no client id.
        if (self.api.header_version)(self.version) == 0 {
            return Some(0);
        }
        let length = i16::from_be_bytes(*self.rest.first_chunk()?);
        Some(2 + length.max(0) as usize).filter(|&end| end <= self.rest.len())
    }

    /// Gives the request its own memory, so that keeping it does not pin the read buffer.
    pub fn detach(&mut self) {
        self.rest = Bytes::copy_from_slice(&self.rest);
    }

    /// Decodes the body, once the shape guard has passed it.
    pub fn decode<R: Request>(mut self) -> Result<R, BadRequest> {
        let (api, version) = (self.api, self.version);
        assert_eq!(api.key, R::KEY, "a frame is decoded as the request that it is");
        if !self.has_known_version() {
            return Err(BadRequest::UnknownVersion {
                api: (api.name(), api.served_version),
                version,
            });
        }
        self.rest.advance(self.client_id_end().ok_or(BadRequest::Header)?);
        self.guard(&|bytes| R::decode(bytes, version).is_ok())
            .map_err(|cause| BadRequest::ShapeError(api.name(), cause))?;
        R::decode(&mut self.rest, version)
            .map_err(|cause| BadRequest::Undecodable(api.name(), cause))
    }

    /// Skips the rest of the header, and checks the body.
    fn guard(&mut self, decoder: Decoder) -> Result<(), ShapeError> {
        let flexible = self.api.is_flexible(self.version);
        if flexible {
            self.rest.advance(shape::check_header_tags(&self.rest)?);
        }
        let shape = self.api.requests.get(self.version, flexible, decoder);
        let limits = Limits::request(!self.api.lists_replicas());
        shape::check(shape, flexible, limits, &self.rest).map(drop)
    }
}

/// Appends a request's whole frame.
pub fn encode_request<R: Request>(
    buffer: &mut BytesMut,
    version: i16,
    correlation_id: i32,
    client_id: &StrBytes,
    request: &R,
) -> anyhow::Result<()> {
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(Some(client_id.clone()));
    framed(buffer, |buffer| match R::header_version(version) {
        0 => {
            buffer.put_i16(R::KEY);
            buffer.put_i16(version);
            buffer.put_i32(correlation_id);
            request.encode(buffer, version)
        }
        header_version => {
            header.encode(buffer, header_version)?;
            request.encode(buffer, version)
        }
    })
}

/// Appends the header of a response to `R`, without the frame's size.
pub fn begin_response<R: Request>(buffer: &mut BytesMut, version: i16, correlation_id: i32) {
    buffer.put_i32(correlation_id);
    if R::Response::header_version(version) >= 1 {
        let tagged_fields = 0;
        buffer.put_u8(tagged_fields);
    }
}

/// Appends a response's whole frame.
pub fn encode_response<R: Request>(
    buffer: &mut BytesMut,
    version: i16,
    correlation_id: i32,
    response: &R::Response,
) -> anyhow::Result<()> {
    framed(buffer, |buffer| {
        begin_response::<R>(buffer, version, correlation_id);
        response.encode(buffer, version)
    })
}

/// Decodes the frame that answers the request with this correlation id, once the shape guard has
/// passed it.
pub fn decode_response<R: Request>(
    mut frame: Bytes,
    version: i16,
    correlation_id: i32,
) -> anyhow::Result<R::Response> {
    anyhow::ensure!(frame.try_get_i32()? == correlation_id, "it answers another request");
    if R::Response::header_version(version) >= 1 {
        frame.advance(shape::check_header_tags(&frame)?);
    }
    let (api, decoder) = (Api::of::<R>(), |bytes: &mut Bytes| R::Response::decode(bytes, version));
    let flexible = api.is_flexible(version);
    let shape = api.responses.get(version, flexible, &|bytes| decoder(bytes).is_ok());
    shape::check(shape, flexible, Limits::RESPONSE, &frame)?;
    decoder(&mut frame)
}

/// Learns the shapes of a request and its response now, which the first of each would wait for.
pub fn prepare<R: Request>(version: i16) {
    let api = Api::of::<R>();
    let flexible = api.is_flexible(version);
    api.requests.get(version, flexible, &|bytes| R::decode(bytes, version).is_ok());
    api.responses.get(version, flexible, &|bytes| R::Response::decode(bytes, version).is_ok());
}

/// Puts the size in front of what `write` appends. On an error the buffer is left as it was.
fn framed(
    buffer: &mut BytesMut,
    write: impl FnOnce(&mut BytesMut) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let start = buffer.len();
    buffer.put_i32(0);
    let size = write(buffer).and_then(|()| Ok(i32::try_from(buffer.len() - start - 4)?));
    let size = size.inspect_err(|_| buffer.truncate(start))?;
    buffer[start..start + 4].copy_from_slice(&size.to_be_bytes());
    Ok(())
}
