//! The fuzz target for the records of `__consumer_offsets`.

use super::OffsetsRecord;
use crate::coordinator::InternalRecord;

/// Checks that a record which decodes is unchanged by encoding and decoding it again. The first
/// byte of `data` is the key's length.
pub fn offset_records(data: &[u8]) -> Option<()> {
    let (&length, rest) = data.split_first()?;
    let (key, value) = rest.split_at_checked(length.into())?;
    let record = OffsetsRecord::decode(key, Some(value).filter(|it| !it.is_empty())).ok()?;
    let again = OffsetsRecord::decode(&record.key(), record.value().as_deref()).unwrap();
    assert_eq!((again.dump(), again.formatted()), (record.dump(), record.formatted()));
    assert_eq!(again, record);
    Some(())
}

pub fn offset_record_seeds() -> Vec<Vec<u8>> {
    let (offset, group) = (b"\x0c\0\x01\0\x01g\0\x01t\0\0\0\x07", b"\x05\0\x02\0\x01g");
    let number = &25i64.to_be_bytes();
    let seeds: [&[&[u8]]; 4] = [
        &[offset, b"\0\x01", number, b"\0\x01m", number, number],
        &[offset, b"\0\x03", number, b"\0\0\0\x04\0\x01m", number],
        &[group],
        &[
            group,
            b"\0\x03\0\x08consumer\0\0\0\x05\0\x05range\0\x01m",
            number,
            b"\0\0\0\x01\0\x01m\0\x01i\0\x01c\0\x01h\0\0\0\x3c\0\0\0\x0a\0\0\0\x01s",
            b"\0\0\0\x16\0\0\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\0\0\0\0\x01u",
        ],
    ];
    seeds.map(<[_]>::concat).into()
}
