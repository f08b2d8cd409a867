//! Messages of formats 0 and 1: offset, length, CRC-32, magic, attributes, timestamp (from format
//! 1), key and value. A compressed message's value is a whole set of plain messages.

use bytes::{Buf, BufMut};

use super::batch::LOG_OVERHEAD;
use super::{Batch, BatchHeader, Batches, Compression, Corrupt, Headers, Magic, Record};
use crate::ids::Offset;

/// The message's own fields, without looking into a compressed value.
pub fn record<'a>(message: &Batch<'a>) -> Result<Record<'a>, Corrupt> {
    let mut fields = &message.bytes()[if message.magic == Magic::V0 { 18 } else { 26 }..];
    let (Some(key), Some(value), []) = (read_bytes(&mut fields), read_bytes(&mut fields), fields)
    else {
        return Err(Corrupt::Record);
    };
    let (offset, timestamp) = (message.last_offset, message.max_timestamp);
    Ok(Record {
        offset,
        timestamp,
        key,
        value,
        headers: Headers::default(),
        crc: Some(message.crc),
    })
}

fn read_bytes<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match usize::try_from(bytes.try_get_i32().ok()?) {
        Ok(length) => bytes.split_off(..length).map(Some),
        Err(_) => Some(None),
    }
}

/// Takes the next plain message from a set, adding `shift` to its offset.
pub fn read<'a>(set: &mut &'a [u8], shift: i64) -> Result<Option<Record<'a>>, Corrupt> {
    if set.is_empty() {
        return Ok(None);
    }
    let message = Batch::parse(set)?;
    set.advance(message.size);
    let record = record(&message)?;
    Ok(Some(Record { offset: record.offset + shift, ..record }))
}

/// Checks the messages inside a wrapper, and returns what makes their offsets absolute.
pub fn check_wrapped(wrapper: &BatchHeader, set: &[u8]) -> Result<i64, Corrupt> {
    let mut last_inner = None;
    for message in Batches::new(set) {
        let message = message?;
        if message.magic != wrapper.magic || message.compression != Compression::None {
            return Err(Corrupt::Wrapper);
        }
        message.verify()?;
        last_inner = Some(message.last_offset);
    }
    let last_inner = last_inner.ok_or(Corrupt::Wrapper)?;
    // Some producers leave the wrapper's offset at 0.
    let relative = wrapper.magic == Magic::V1 && wrapper.last_offset > last_inner;
    Ok(if relative { wrapper.last_offset - last_inner } else { 0 })
}

/// Appends one message with the format, attributes, last offset and maximum timestamp of `header`.
pub fn write(out: &mut Vec<u8>, header: &BatchHeader, key: Option<&[u8]>, value: Option<&[u8]>) {
    let start = out.len();
    out.put_i64(header.last_offset.0);
    out.put_bytes(0, 8);
    out.put_slice(&[header.magic as u8, header.attributes()]);
    if header.magic == Magic::V1 {
        out.put_i64(header.max_timestamp);
    }
    for field in [key, value] {
        out.put_i32(field.map_or(-1, |bytes| bytes.len() as i32));
        out.put_slice(field.unwrap_or_default());
    }
    let message = &mut out[start..];
    let (length, crc) = (message.len() - LOG_OVERHEAD, header.checksum_of(message));
    let mut length_and_crc = &mut message[8..];
    length_and_crc.put_i32(length as i32);
    length_and_crc.put_u32(crc);
}

/// Gives consecutive offsets to the messages of a set that [`write`] made.
pub fn renumber(mut set: &mut [u8], mut offset: Offset) {
    while !set.is_empty() {
        set.put_i64(offset.0);
        let length = (&*set).get_u32() as usize;
        set = &mut set[4 + length..];
        offset = offset.next();
    }
}
