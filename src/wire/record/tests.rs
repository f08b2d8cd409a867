use bytes::Bytes;
use kafka_protocol::ResponseError;
use proptest::prelude::*;

use super::*;
use crate::ids::{CoordinatorEpoch, LeaderEpoch, Offset, ProducerEpoch, ProducerId};

const NOW: i64 = 1_000_000;
const MAGICS: [Magic; 3] = [Magic::V0, Magic::V1, Magic::V2];

fn rules() -> Rules {
    Rules::lenient(Origin::Client { produce_version: 8 })
}

/// Three records, of which the middle one is the latest and has no key.
fn three(magic: Magic, compression: Compression) -> BatchBuilder {
    let mut builder = BatchBuilder::like(BatchHeader { compression, ..BatchHeader::blank(magic) });
    builder.push(NOW - 5, Some(b"a"), Some(b"first"));
    builder.push(NOW + 9, None, Some(&[7; 40_000]));
    builder.push(NOW, Some(b"c"), None);
    builder
}

fn plain() -> BatchBuilder {
    three(Magic::V2, Compression::None)
}

/// Every pair of format and codec that exists.
fn encodings() -> impl Iterator<Item = (Magic, Compression)> {
    itertools::iproduct!(MAGICS, Compression::ALL)
        .filter(|&(magic, codec)| magic == Magic::V2 || codec != Compression::Zstd)
}

fn stored_at(offset: i64, records: Bytes, rules: &Rules) -> Vec<u8> {
    let mut checked = check(records, rules, NOW).unwrap();
    checked.assign(Offset(offset), LeaderEpoch(4));
    let bytes = checked.slices().concat();
    assert_eq!(checked.header().size, bytes.len());
    bytes
}

/// The offset, timestamp and value size of each record, all checksums verified.
fn contents(bytes: &[u8]) -> Vec<(i64, i64, Option<usize>)> {
    let mut found = Vec::new();
    for batch in Batches::new(bytes).map(Result::unwrap) {
        batch.verify().unwrap();
        let records = batch.records().unwrap();
        let records = records.iter().map(Result::unwrap);
        found.extend(records.map(|r| (r.offset.0, r.timestamp, r.value.map(<[u8]>::len))));
    }
    found
}

fn expected(base: i64, has_timestamps: bool) -> Vec<(i64, i64, Option<usize>)> {
    let time = |time| if has_timestamps { time } else { NO_TIMESTAMP };
    vec![
        (base, time(NOW - 5), Some(5)),
        (base + 1, time(NOW + 9), Some(40_000)),
        (base + 2, time(NOW), None),
    ]
}

fn refusal(builder: BatchBuilder, rules: Rules) -> (ResponseError, Option<i32>) {
    let error = check(builder.finish(), &rules, NOW).unwrap_err();
    (error.code(), error.record_index())
}

fn edited(edit: impl FnOnce(&mut BatchHeader)) -> BatchBuilder {
    let mut builder = plain();
    edit(&mut builder.header);
    builder
}

#[test]
fn every_encoding_is_stored_in_every_other() {
    for ((from, sent), (to, kept)) in encodings().flat_map(|a| encodings().map(move |b| (a, b))) {
        let origin = Origin::Client { produce_version: if from == Magic::V2 { 8 } else { 2 } };
        let rules = Rules { origin, magic: to, compression: Some(kept), ..rules() };
        let bytes = stored_at(100, three(from, sent).finish(), &rules);

        let first = Batch::parse(&bytes).unwrap();
        assert_eq!((first.magic, first.compression), (to, kept));
        assert_eq!(first.first_offset(), Ok(Offset(100)));
        assert_eq!(contents(&bytes), expected(100, from.min(to) > Magic::V0), "{from:?} {sent:?}");
    }
}

#[test]
fn a_batch_in_the_topics_format_is_not_copied() {
    for compression in Compression::ALL {
        let sent = three(Magic::V2, compression).finish();
        let checked = check(sent.clone(), &rules(), NOW).unwrap();
        assert_eq!(checked.slices()[1].as_ptr(), sent[BatchHeader::SIZE..].as_ptr());
    }
}

#[test]
fn an_unset_max_timestamp_is_recomputed_and_any_leader_epoch_overwritten() {
    let sent = edited(|header| (header.max_timestamp, header.leader_epoch) = (-1, LeaderEpoch(77)));
    let mut checked = check(sent.finish(), &rules(), NOW).unwrap();
    checked.assign(Offset(10), LeaderEpoch(4));

    let bytes = checked.slices().concat();
    let batch = Batch::parse(&bytes).unwrap();
    assert_eq!(batch.verify(), Ok(()));
    assert_eq!(batch.header(), checked.header());
    assert_eq!((batch.max_timestamp, batch.leader_epoch), (NOW + 9, LeaderEpoch(4)));
}

#[test]
fn log_append_time_replaces_every_timestamp() {
    for (magic, codec) in encodings().filter(|&(magic, _)| magic > Magic::V0) {
        let origin = Origin::Client { produce_version: if magic == Magic::V2 { 8 } else { 2 } };
        let rules = Rules {
            origin,
            magic,
            timestamp_type: TimestampType::LogAppendTime,
            max_timestamp_before_ms: 0,
            max_timestamp_after_ms: 0,
            ..rules()
        };
        let found = contents(&stored_at(0, three(magic, codec).finish(), &rules));
        assert_eq!(found.iter().map(|record| record.1).collect::<Vec<_>>(), [NOW; 3]);
    }
}

#[test]
fn the_topics_rules_refuse_with_kafkas_codes() {
    use ResponseError::*;
    let refused = |rules| refusal(plain(), rules);
    assert_eq!(refused(Rules { needs_keys: true, ..rules() }), (InvalidRecord, Some(1)));
    assert_eq!(refused(Rules { max_message_bytes: 999, ..rules() }), (MessageTooLarge, None));
    assert_eq!(refused(Rules { segment_bytes: 999, ..rules() }), (RecordListTooLarge, None));
    let punctual = Rules { max_timestamp_before_ms: 8, max_timestamp_after_ms: 8, ..rules() };
    assert_eq!(refused(punctual), (InvalidTimestamp, Some(1)));
    assert_eq!(refused(Rules { max_timestamp_before_ms: 4, ..rules() }).1, Some(0));
    assert_eq!(refused(Rules { max_timestamp_after_ms: 4, ..rules() }).1, Some(1));

    let unpacking =
        Rules { compression: Some(Compression::None), max_message_bytes: 999, ..rules() };
    assert_eq!(refusal(three(Magic::V2, Compression::Gzip), unpacking).0, MessageTooLarge);
    let old_client = Rules::lenient(Origin::Client { produce_version: 6 });
    assert_eq!(
        refusal(three(Magic::V2, Compression::Zstd), old_client).0,
        UnsupportedCompressionType
    );
    assert_eq!(refusal(three(Magic::V1, Compression::None), old_client).0, InvalidRecord);
    let idempotent = plain().producer(ProducerId(1), ProducerEpoch(0), 0);
    let old_topic = Rules { magic: Magic::V1, ..rules() };
    assert_eq!(refusal(idempotent, old_topic).0, UnsupportedForMessageFormat);
}

#[test]
fn a_header_that_lies_is_refused() {
    let lies: [fn(&mut BatchHeader); 6] = [
        |header| header.record_count = 2,
        |header| (header.record_count, header.last_offset) = (2, Offset(1)),
        |header| (header.record_count, header.last_offset) = (4, Offset(3)),
        |header| (header.base_offset, header.last_offset) = (Offset(5), Offset(7)),
        |header| header.producer_id = ProducerId(1),
        |header| header.is_transactional = true,
    ];
    for lie in lies {
        assert_eq!(refusal(edited(lie), rules()).0, ResponseError::InvalidRecord);
    }
    let mut repeating = edited(|header| header.last_offset = Offset(0));
    repeating.push(NOW, None, None);
    repeating.header.last_offset = Offset(3);
    assert_eq!(refusal(repeating, rules()), (ResponseError::InvalidRecord, Some(3)));
}

#[test]
fn a_flipped_bit_is_a_corrupt_message() {
    let mut bytes = plain().into_vec();
    bytes[500] ^= 1;
    let error = check(bytes.into(), &rules(), NOW).unwrap_err();
    assert_eq!(error.code(), ResponseError::CorruptMessage);
}

#[test]
fn only_a_coordinator_writes_markers() {
    let marker = Marker { outcome: Outcome::Commit, coordinator_epoch: CoordinatorEpoch(9) };
    let bytes = marker.batch(ProducerId(3), ProducerEpoch(1), NOW);
    assert!(check(bytes.clone(), &rules(), NOW).is_err());

    let zipping =
        Rules { compression: Some(Compression::Gzip), ..Rules::lenient(Origin::Coordinator) };
    let checked = check(bytes, &zipping, NOW).unwrap();
    assert_eq!((checked.marker(), checked.header().size), (Some(marker), 78));
}

#[test]
fn decompression_stops_at_its_bound() {
    let mut builder = BatchBuilder::new(Compression::Zstd);
    builder.push(NOW, None, Some(&vec![0; codec::MAX_DECOMPRESSED_BYTES]));
    assert_eq!(refusal(builder, rules()).0, ResponseError::MessageTooLarge);
}

#[test]
fn raw_snappy_is_read_like_framed() {
    let raw = snap::raw::Encoder::new().compress_vec(&[0; 100_000]).unwrap();
    let mut unpacked = Vec::new();
    codec::decompress(Compression::Snappy, Magic::V2, &raw, &mut unpacked).unwrap();
    assert_eq!(unpacked, [0; 100_000]);
}

#[test]
fn old_consumers_get_the_records_from_their_offset_without_markers() {
    let marker = Marker { outcome: Outcome::Abort, coordinator_epoch: CoordinatorEpoch(0) };
    for (magic, codec) in encodings().filter(|&(magic, _)| magic < Magic::V2) {
        let batch = |offset| stored_at(offset, three(Magic::V2, codec).finish(), &rules());
        let marker = marker.batch(ProducerId(1), ProducerEpoch(0), NOW);
        let marker = stored_at(13, marker, &Rules::lenient(Origin::Coordinator));
        let log = [batch(10), marker, batch(14)].concat();
        let all = [expected(10, magic == Magic::V1), expected(14, magic == Magic::V1)].concat();

        assert_eq!(contents(&down_convert(&log, magic, Offset(11), usize::MAX).unwrap()), all[1..]);
        assert_eq!(contents(&down_convert(&log, magic, Offset(10), 1).unwrap()), all[..3]);
    }
}

#[test]
fn zstd_is_refused_only_once_the_old_consumer_reaches_it() {
    let zstd = stored_at(3, three(Magic::V2, Compression::Zstd).finish(), &rules());
    let log = [plain().into_vec(), zstd.clone()].concat();
    let converted = down_convert(&log, Magic::V1, Offset(0), usize::MAX).unwrap();
    assert_eq!(contents(&converted), expected(0, true));
    assert_eq!(down_convert(&zstd, Magic::V1, Offset(3), 1), Err(CannotConvert::Zstd));
}

#[test]
fn a_cleaned_batch_keeps_its_offsets_and_its_producer() {
    let sent =
        three(Magic::V2, Compression::Lz4).producer(ProducerId(8), ProducerEpoch(2), i32::MAX);
    let bytes = stored_at(20, sent.transactional().finish(), &rules());
    let batch = Batch::parse(&bytes).unwrap();
    assert_eq!(batch.retain(|_| true), Ok(Retained::All));
    assert_eq!(batch.retain(|_| false), Ok(Retained::Nothing));
    let Ok(Retained::Some(middle)) = batch.retain(|record| record.key.is_none()) else { panic!() };

    assert_eq!(contents(&middle), expected(20, true)[1..2]);
    assert_eq!(contents(&batch.emptied()), []);
    for left in [middle, batch.emptied()] {
        let left = BatchHeader::parse(&left).unwrap();
        assert_eq!((left.base_offset, left.last_offset), (Offset(20), Offset(22)));
        assert_eq!((left.producer_id, left.last_sequence()), (ProducerId(8), 1));
        assert_eq!((left.leader_epoch, left.is_transactional), (LeaderEpoch(4), true));
    }
}

#[test]
fn a_cleaned_wrapper_keeps_the_offsets_of_its_survivors() {
    for magic in [Magic::V0, Magic::V1] {
        let rules = Rules { magic, ..rules() };
        let bytes = stored_at(20, three(Magic::V2, Compression::Gzip).finish(), &rules);
        let retained = Batch::parse(&bytes).unwrap().retain(|record| record.key.is_some());
        let Ok(Retained::Some(ends)) = retained else { panic!("{retained:?}") };
        assert_eq!(contents(&ends).iter().map(|record| record.0).collect::<Vec<_>>(), [20, 22]);
    }
}

#[test]
fn repeated_headers_keep_their_order() {
    let headers = [Header { key: b"h", value: Some(b"1") }, Header { key: b"h", value: None }];
    let mut builder = BatchBuilder::new(Compression::None);
    builder.push_with_headers(NOW, None, None, &headers);
    let recompressing = Rules { compression: Some(Compression::Snappy), ..rules() };
    let bytes = stored_at(0, builder.finish(), &recompressing);
    let records = Batch::parse(&bytes).unwrap().records().unwrap();
    assert!(records.iter().next().unwrap().unwrap().headers.iter().eq(headers));
}

proptest! {
    #[test]
    fn varints_read_back(value: i64, shift in 0..64) {
        let (value, mut bytes) = (value >> shift, Vec::new());
        varint::write(&mut bytes, value);
        prop_assert_eq!(bytes.len(), varint::size(value));
        prop_assert_eq!(varint::read::<{ varint::LONG }>(&mut &bytes[..]), Some(value));
    }
}
