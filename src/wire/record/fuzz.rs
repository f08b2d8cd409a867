//! The fuzz targets for batches, old message sets and the framing of the codecs.

use itertools::{Itertools, iproduct};

use super::{
    Batch, BatchBuilder, BatchHeader, Batches, Compression, Header, Magic, Marker, Origin, Outcome,
    Retained, Rules, TimestampType, check, codec, down_convert, legacy,
};
use crate::ids::{CoordinatorEpoch, LeaderEpoch, Offset, ProducerEpoch, ProducerId};

const NOW: i64 = 1_000_000;
const MAGICS: [Magic; 3] = [Magic::V0, Magic::V1, Magic::V2];

fn pick<T: Copy>(choices: &[T], byte: u8) -> T {
    choices[usize::from(byte) % choices.len()]
}

/// What passes the leader's check is stored, down-converted and compacted with its keys and values,
/// and at consecutive offsets. What does not pass can still be read as a follower or a tool would.
///
/// The first bytes choose the topic's rules, and a codec to pack the rest with.
pub fn batches(data: &[u8]) -> Option<()> {
    let (&[packing, magic, compression, flags], plain) = data.split_first_chunk()?;
    let sent = packed(plain, pick(&Compression::ALL, packing))?;
    let sent_records = contents(&sent);
    for batch in Batches::new(&sent).flatten() {
        let _ = (batch.first_offset(), batch.marker(), batch.last_sequence());
        let _ = batch.retain(|record| record.key.is_some());
    }
    let _ = down_convert(&sent, Magic::V0, Offset(1), usize::MAX);

    let produce_version = if Batch::parse(&sent).ok()?.magic == Magic::V2 { 8 } else { 2 };
    let rules = Rules {
        magic: pick(&MAGICS, magic),
        compression: Compression::ALL.get(usize::from(compression)).copied(),
        timestamp_type: pick(&[TimestampType::CreateTime, TimestampType::LogAppendTime], flags),
        needs_keys: flags & 2 != 0,
        ..Rules::lenient(pick(
            &[Origin::Client { produce_version }, Origin::Coordinator],
            flags / 4,
        ))
    };
    let mut checked = check(sent.into(), &rules, NOW).ok()?;
    checked.assign(Offset(5), LeaderEpoch(1));
    let (header, stored) = (checked.header(), checked.slices().concat());
    assert_eq!(header.size, stored.len());
    let renumbered = sent_records.unwrap().into_iter().zip(5..);
    let records = renumbered.map(|(it, offset)| Kept { offset, ..it }).collect_vec();
    assert_eq!(contents(&stored).unwrap(), records);
    assert_eq!(records.last().unwrap().offset, header.last_offset.0);

    if !header.is_control && header.compression != Compression::Zstd {
        let old = down_convert(&stored, pick(&MAGICS[..2], flags / 8), Offset(0), usize::MAX);
        assert_eq!(contents(&old.unwrap()).unwrap(), records);
    }
    let compact = |batch: Batch| match batch.retain(|record| record.offset.0 % 2 == 0).unwrap() {
        Retained::All => batch.bytes().to_vec(),
        Retained::Some(bytes) => bytes.to_vec(),
        Retained::Nothing => Vec::new(),
    };
    let compacted = Batches::new(&stored).flatten().flat_map(compact).collect_vec();
    let even = records.into_iter().filter(|record| record.offset % 2 == 0);
    assert_eq!(contents(&compacted).unwrap(), even.collect_vec());
    Some(())
}

#[derive(Debug, PartialEq)]
struct Kept {
    offset: i64,
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
}

fn contents(bytes: &[u8]) -> Option<Vec<Kept>> {
    let mut found = Vec::new();
    for batch in Batches::new(bytes) {
        let batch = batch.ok().filter(|batch| batch.verify().is_ok())?;
        for record in &batch.records().ok()? {
            let record = record.ok()?;
            let (key, value) = (record.key.map(Vec::from), record.value.map(Vec::from));
            found.push(Kept { offset: record.offset.0, key, value });
        }
    }
    Some(found)
}

/// Mends the checksum of each batch, so that a mutation reaches the code behind it.
pub fn resealed(mut rest: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let Ok(batch) = Batch::parse(rest) {
        let position = bytes.len() + if batch.magic == Magic::V2 { 17 } else { 12 };
        bytes.extend(batch.bytes());
        bytes[position..][..4].copy_from_slice(&batch.checksum_of(batch.bytes()).to_be_bytes());
        rest = &rest[batch.size..];
    }
    [&bytes, rest].concat()
}

/// Compresses after the mutation, and mends the length and the checksums.
fn packed(plain: &[u8], compression: Compression) -> Option<Vec<u8>> {
    let mut header = BatchHeader::parse(plain).ok()?;
    let mut body = Vec::new();
    if compression != Compression::None {
        header.compression = compression;
    }
    if header.magic == Magic::V2 {
        codec::compress(compression, Magic::V2, &plain[BatchHeader::SIZE..], &mut body);
        return Some([&header.seal(&body)[..], &body].concat());
    }
    if compression == Compression::None {
        return Some(resealed(plain));
    }
    let mut wrapper = Vec::new();
    codec::compress(compression, header.magic, &resealed(plain), &mut body);
    legacy::write(&mut wrapper, &header, None, Some(&body));
    Some(wrapper)
}

fn sample(magic: Magic, compression: Compression) -> BatchBuilder {
    let mut builder = BatchBuilder::like(BatchHeader { compression, ..BatchHeader::blank(magic) });
    builder.push(NOW - 5, Some(b"a"), Some(b"first"));
    builder.push(NOW + 9, None, Some(&[7; 70]));
    builder.push(NOW, Some(b"c"), None);
    builder
}

pub fn batch_seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (magic, codec, stored) in iproduct!(MAGICS, &Compression::ALL[..4], 0..3) {
        let (plain, whole) = (sample(magic, Compression::None), sample(magic, *codec));
        seeds.push([vec![*codec as u8, stored, 9, 0], plain.into_vec()].concat());
        seeds.push([vec![0, stored, stored, 9], whole.into_vec()].concat());
    }
    let (producer, epoch) = (ProducerId(1), ProducerEpoch(0));
    let mut rich = sample(Magic::V2, Compression::None).producer(producer, epoch, 0);
    rich.push_with_headers(NOW, None, None, &[Header { key: b"h", value: Some(b"v") }]);
    seeds.push([vec![4, 2, 9, 0], rich.transactional().into_vec()].concat());
    let marker = Marker { outcome: Outcome::Abort, coordinator_epoch: CoordinatorEpoch(2) };
    seeds.push([&[0, 2, 9, 4][..], &marker.batch(producer, epoch, NOW)].concat());
    seeds
}

/// Any bytes survive being compressed, and what they decompress to is within the bound.
pub fn codecs(data: &[u8]) -> Option<()> {
    let (&[codec, magic], bytes) = data.split_first_chunk()?;
    let (codec, magic) = (pick(&Compression::ALL, codec), pick(&MAGICS, magic));
    let (mut compressed, mut plain) = (Vec::new(), Vec::new());
    codec::compress(codec, magic, bytes, &mut compressed);
    let framing = codec::decompress(codec, magic, &compressed, &mut plain);
    assert_eq!(framing, Ok(codec::Framing::Standard));
    assert_eq!(plain, bytes);

    let outcome = codec::decompress(codec, magic, bytes, &mut plain);
    let bound = match codec {
        Compression::Snappy => 22 * bytes.len(),
        _ => codec::MAX_DECOMPRESSED_BYTES,
    };
    assert!(plain.len() <= bound);
    outcome.ok().map(drop)
}

pub fn codec_seeds() -> Vec<Vec<u8>> {
    let plain = sample(Magic::V2, Compression::None).into_vec();
    let framed = iproduct!(Compression::ALL, MAGICS).map(|(codec, magic)| {
        let mut compressed = Vec::new();
        codec::compress(codec, magic, &plain, &mut compressed);
        [vec![codec as u8, magic as u8], compressed].concat()
    });
    let raw = snap::raw::Encoder::new().compress_vec(&plain).unwrap();
    framed.chain([[vec![Compression::Snappy as u8, 2], raw].concat()]).collect()
}
