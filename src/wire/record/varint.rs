//! Zigzag variable-length integers, and the byte strings that they prefix, as format 2 uses them.

use bytes::BufMut;

/// The width in bits of every varint in a record but the timestamp's. Kafka's consumer fails at a
/// wider one, so a leader lets none in.
pub const INT: u32 = 32;
/// The width of the timestamp, and the most that is read of records that are already stored.
pub const LONG: u32 = 64;

#[inline(always)]
pub fn read<const BITS: u32>(bytes: &mut &[u8]) -> Option<i64> {
    let zigzag = read_zigzag::<BITS>(bytes)?;
    Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

#[inline(always)]
fn read_zigzag<const BITS: u32>(bytes: &mut &[u8]) -> Option<u64> {
    // Nearly every length and delta fits two bytes.
    let (zigzag, rest) = match **bytes {
        [low @ ..0x80, ref rest @ ..] => (u64::from(low), rest),
        [low, high @ ..0x80, ref rest @ ..] => (u64::from(low & 0x7f) | u64::from(high) << 7, rest),
        _ => read_long(bytes, BITS)?,
    };
    *bytes = rest;
    Some(zigzag)
}

#[cold]
fn read_long(bytes: &[u8], bits: u32) -> Option<(u64, &[u8])> {
    let mut zigzag = 0;
    for (index, &byte) in bytes.iter().take(bits.div_ceil(7) as usize).enumerate() {
        zigzag |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            return (zigzag.unbounded_shr(bits) == 0).then_some((zigzag, &bytes[index + 1..]));
        }
    }
    None
}

/// Reads a length and that many bytes. The inner `None` is a null, which any negative length means.
#[inline(always)]
pub fn read_bytes<'a, const BITS: u32>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    let zigzag = read_zigzag::<BITS>(bytes)?;
    if zigzag & 1 == 1 {
        return Some(None);
    }
    let (string, rest) = bytes.split_at_checked(usize::try_from(zigzag >> 1).ok()?)?;
    *bytes = rest;
    Some(Some(string))
}

fn zigzag(value: i64) -> u64 {
    (value << 1 ^ value >> 63) as u64
}

#[inline]
pub fn write(out: &mut Vec<u8>, value: i64) {
    let mut rest = zigzag(value);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

#[inline]
pub fn write_bytes(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    write(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.put_slice(bytes.unwrap_or_default());
}

#[inline]
pub fn size(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

#[inline]
pub fn size_of_bytes(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |bytes| size(bytes.len() as i64) + bytes.len())
}
