//! The headers around requests and responses.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion};

use super::shape::{self, Misshapen};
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
    Misshapen(&'static str, Misshapen),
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
        (0..=self.api.max_version).contains(&self.version)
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
        let (name, version) = (self.api.name(), self.version);
        if !self.has_known_version() {
            return Err(BadRequest::UnknownVersion { api: (name, self.api.max_version), version });
        }
        self.rest.advance(self.client_id_end().ok_or(BadRequest::Header)?);
        let body = shape::check(self.api, version, &self.rest)
            .map_err(|cause| BadRequest::Misshapen(name, cause))?;
        self.rest.advance(body);
        R::decode(&mut self.rest, version).map_err(|cause| BadRequest::Undecodable(name, cause))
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

/// Decodes the frame that answers the request with this correlation id.
pub fn decode_response<R: Request>(
    mut frame: Bytes,
    version: i16,
    correlation_id: i32,
) -> anyhow::Result<R::Response> {
    let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version))?;
    anyhow::ensure!(header.correlation_id == correlation_id, "it answers another request");
    R::Response::decode(&mut frame, version)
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
