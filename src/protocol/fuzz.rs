//! The fuzz target for requests.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::protocol::Request;

use super::RequestFrame;
use super::apis::APIS;
use super::shape::{self, Misshapen, author};

/// The decoder ends exactly where the guard does, so it meets no count that the guard has not seen
/// backed by bytes.
pub fn requests(data: &[u8]) -> Option<()> {
    let frame = RequestFrame::parse(Bytes::copy_from_slice(data)).ok()?;
    let (api, version) = (frame.api, frame.version);
    let has_client_id = (api.header_version)(version) > 0;
    let rest = data.get(if has_client_id { 10 + frame.client_id().len() } else { 8 }..)?;
    let encoded = (api.recode)(frame)?;

    let body = shape::check(api, version, rest).unwrap();
    let end = body + (api.measure)(&rest[body..], version);
    assert_eq!(shape::check(api, version, &rest[..end]), Ok(body));
    if let Some((_, cut)) = rest[..end].split_last() {
        assert_eq!(shape::check(api, version, cut), Err(Misshapen::Truncated));
    }
    assert!(encoded.len() <= end - body);
    Some(())
}

pub fn request_seeds() -> Vec<Vec<u8>> {
    let versions = APIS.iter().flat_map(|api| (0..=api.max_version).map(move |it| (api, it)));
    versions.map(|(api, version)| frame(api, version, &author::write(api, version, 3))).collect()
}

/// Puts a header in front of what follows the client id.
pub(super) fn frame(api: &super::Api, version: i16, rest: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    frame.put_i16(api.key);
    frame.put_i16(version);
    frame.put_i32(7);
    if (api.header_version)(version) > 0 {
        frame.put_slice(b"\0\x01c");
    }
    frame.put_slice(rest);
    frame
}

pub(super) fn recode<R: Request>(frame: RequestFrame) -> Option<BytesMut> {
    let (version, mut encoded) = (frame.version, BytesMut::new());
    frame.decode::<R>().ok()?.encode(&mut encoded, version).unwrap();
    Some(encoded)
}

pub(super) fn measure<R: Request>(body: &[u8], version: i16) -> usize {
    let mut rest = Bytes::copy_from_slice(body);
    R::decode(&mut rest, version).unwrap();
    body.len() - rest.len()
}
