//! Appending, reading and truncating.

use std::os::unix::fs::MetadataExt;

use zurau_wire::record::Magic;

use super::*;
use crate::segment::reserved_end;
use crate::{Read, ReadError, disk};

/// The base offsets of the batches in one read.
fn batches(log: &Log, offset: i64, max_bytes: usize, up_to: UpTo, at_least_one: bool) -> Vec<i64> {
    let read = log.read(Offset(offset), max_bytes, up_to, at_least_one, true).unwrap();
    let bytes = read.slice.map(|slice| slice.read_bytes().unwrap()).unwrap_or_default();
    Batches::new(&bytes).map(|batch| batch.unwrap().base_offset.0).collect()
}

fn bytes_from(store: &Store, offset: i64) -> Bytes {
    let read = store.log.read(Offset(offset), usize::MAX, UpTo::LogEnd, true, true).unwrap();
    read.slice.unwrap().read_bytes().unwrap()
}

#[test]
fn memory_and_disk_give_the_same_whole_batches() {
    let warm = Store::new(&[("index.interval.bytes", "150")]);
    let cold = Store::new(&[("index.interval.bytes", "150")]);
    for store in [&warm, &cold] {
        (0..10).for_each(|_| _ = store.append(data(plain(), NOW, "a=1 b=2")).unwrap());
        store.log.set_high_watermark(Offset(16));
    }
    let (size, cold) = (warm.log.size() as usize / 10, cold.stop().start());
    assert!(warm.log.read(Offset(3), 1, UpTo::LogEnd, true, false).is_ok());
    assert!(matches!(
        cold.log.read(Offset(3), 1, UpTo::LogEnd, true, false),
        Err(ReadError::WouldBlock)
    ));

    for log in [&warm.log, &cold.log] {
        assert_eq!(batches(log, 3, 3 * size - 1, UpTo::LogEnd, false), [2, 4]);
        assert_eq!(batches(log, 3, 3 * size, UpTo::LogEnd, false), [2, 4, 6]);
        assert_eq!(batches(log, 9, 1, UpTo::LogEnd, true), [8]);
        assert_eq!(batches(log, 9, 1, UpTo::LogEnd, false), [0; 0]);
        assert_eq!(batches(log, 12, usize::MAX, UpTo::HighWatermark, true), [12, 14]);
        assert_eq!(batches(log, 17, usize::MAX, UpTo::HighWatermark, true), [0; 0]);
        assert_eq!(batches(log, 17, usize::MAX, UpTo::LogEnd, true), [16, 18]);
        let beyond = log.read(Offset(21), 1, UpTo::LogEnd, true, false);
        assert!(matches!(beyond, Err(ReadError::OutOfRange(_))));
    }
}

#[test]
fn only_new_or_checked_batches_in_the_page_cache_are_read_without_waiting() {
    // On a disk, because tmpfs cannot tell what is in the page cache.
    let store = Setup { root: TempDir::new().unwrap(), ..Setup::new(&[]) }.start();
    store.fill(700);
    let file = fs::File::open(store.setup.file(FileKind::Log, 0)).unwrap();
    let can_tell = disk::is_cached(&file, 0..1);
    let range_of = |read: Read| read.slice.map(|slice| (slice.position, slice.len));
    let at_once = |log: &Log| log.read_from_page_cache(Offset(3), 500, UpTo::LogEnd, true);
    let expected = range_of(store.log.read(Offset(3), 500, UpTo::LogEnd, true, true).unwrap());
    assert_eq!(at_once(&store.log).map(range_of), can_tell.then_some(expected));

    let store = store.stop().start();
    assert_eq!(batches(&store.log, 699, 1, UpTo::LogEnd, true), [699]);
    assert!(at_once(&store.log).is_none(), "flushed batches were served without a check");
    assert_eq!(batches(&store.log, 0, 1, UpTo::LogEnd, true), [0]);
    let past_the_checked = store.log.read_from_page_cache(Offset(1), 1, UpTo::LogEnd, true);
    assert!(past_the_checked.is_none(), "a batch was checked by a read that must not wait");
    assert_eq!(batches(&store.log, 0, usize::MAX, UpTo::LogEnd, true).len(), 700);
    assert_eq!(at_once(&store.log).map(range_of), can_tell.then_some(expected));
}

#[test]
fn every_offset_is_found_through_a_long_index() {
    let store = Store::new(&[("index.interval.bytes", "0")]);
    store.fill(700);
    assert_eq!(fs::metadata(store.setup.file(FileKind::OffsetIndex, 0)).unwrap().len(), 512 * 8);
    for offset in 0..700 {
        assert_eq!(batches(&store.log, offset, 1, UpTo::LogEnd, true), [offset]);
    }
    let steps = inspect::look_up(&store.setup.path("a/orders-0"), Offset(515)).unwrap();
    assert_eq!((steps[0].entry.unwrap().offset, steps[0].scanned.len()), (Offset(512), 4));
}

#[test]
fn a_run_answers_each_batch_on_its_own() {
    let store = Store::new(&[("segment.bytes", "150")]);
    let mut run = [0, 1, 0, 5, 2].map(|sequence| data(idempotent(7, sequence), NOW, "k=v"));
    let answers = store.log.append_as_leader(LeaderEpoch(3), NOW, &mut run);
    let offsets = answers.iter().map(|answer| answer.as_ref().ok().map(|it| it.first_offset.0));
    assert_eq!(offsets.collect::<Vec<_>>(), [Some(0), Some(1), Some(0), None, Some(2)]);
    assert_eq!(
        (store.text(UpTo::LogEnd), store.segments()),
        ("k=v k=v k=v".to_owned(), vec![0, 2])
    );
}

#[test]
fn segments_roll_by_age_and_by_index_size() {
    let store = Store::new(&[("segment.ms", "1000")]);
    for timestamp in [NOW, NOW + 1000, NOW + 1001, NOW + 2000] {
        store.append(data(plain(), timestamp, "k=v")).unwrap();
    }
    let store = store.stop().start();
    store.append(data(plain(), NOW + 2002, "k=v")).unwrap();
    assert_eq!(store.segments(), [0, 2, 4]);

    let store = Store::new(&[("segment.index.bytes", "40"), ("index.interval.bytes", "0")]);
    store.fill(10);
    assert_eq!(store.segments(), [0, 6]);
}

#[test]
fn jitter_rolls_a_segment_early_and_never_late() {
    let store = Store::new(&[("segment.ms", "1000"), ("segment.jitter.ms", "1000")]);
    for tenths_of_a_second in 0..300 {
        store.append(data(plain(), NOW + 100 * tenths_of_a_second, "k=v")).unwrap();
    }
    // Without jitter, each would hold eleven batches.
    let lengths: Vec<_> = store.segments().windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(lengths.iter().all(|&length| length <= 11), "{lengths:?}");
    assert!(lengths.iter().any(|&length| length < 10), "{lengths:?}");
}

#[test]
fn preallocation_reserves_blocks_until_the_segment_is_finished() {
    let store =
        Store::new(&[("preallocate", "true"), ("segment.bytes", "1000000"), ("segment.ms", "5")]);
    let reserved = || fs::metadata(store.setup.file(FileKind::Log, 0)).unwrap().blocks() * 512;
    store.fill(1);
    assert!(reserved() >= 1_000_000);
    store.append(data(plain(), NOW + 10, "k=v")).unwrap();
    assert!(reserved() < 100_000);
}

#[test]
fn a_growing_segment_reserves_little_and_gives_it_back_without_growing_younger() {
    assert_eq!(reserved_end(1_000_000, 1 << 30), 1_000_000);
    assert_eq!(reserved_end((1 << 29) + 1, 1 << 30), (1 << 29) + (4 << 20));
    assert_eq!(reserved_end((1 << 30) - 1000, 1 << 30), (1 << 30) - 1000);

    // The usual scratch directory is in memory, where nothing is reserved.
    let on_disk = TempDir::new().unwrap();
    let store = Setup { root: on_disk, ..Setup::new(&[("segment.ms", "5")]) }.start();
    store.write(&format!("k={} ", "v".repeat(540_000)).repeat(4));
    let path = store.setup.file(FileKind::Log, 0);
    crate::disk::set_modified(&path, NOW).unwrap();
    store.append(data(plain(), NOW + 10, "k=v")).unwrap();
    let file = fs::metadata(&path).unwrap();
    assert!(file.blocks() * 512 < file.len() + 100_000);
    assert_eq!(crate::disk::modified_ms(&path).unwrap(), NOW);
}

#[test]
fn a_segment_gives_its_reserve_back_also_when_its_full_size_was_lowered() {
    let store = Setup { root: TempDir::new().unwrap(), ..Setup::new(&[]) }.start();
    store.write(&format!("k={} ", "v".repeat(540_000)).repeat(4));
    let config = TopicConfig { segment_bytes: 1 << 20, ..(*store.log.config()).clone() };
    store.log.set_config(config.into());
    store.write("k=v");
    let file = fs::metadata(store.setup.file(FileKind::Log, 0)).unwrap();
    assert!(file.blocks() * 512 < file.len() + 100_000);
}

#[test]
fn an_abort_many_segments_later_hides_its_records_also_after_a_restart() {
    let store = Store::new(&[("segment.bytes", "150")]);
    store.append(in_transaction(7, 0, "aborted=1")).unwrap();
    store.write("a=1 b=2 c=3 d=4 e=5");
    store.append(marker(7, Outcome::Abort)).unwrap();
    store.write("f=6 g=7");
    let committed = "a=1 b=2 c=3 d=4 e=5 f=6 g=7";
    assert_eq!(store.text(UpTo::LastStable), committed);
    let store = store.stop().start();
    assert_eq!(store.text(UpTo::LastStable), committed);
    store.write("h=8");
    store.log.truncate_to(store.log.offsets().log_end - 1).unwrap();
    assert_eq!(store.text(UpTo::LastStable), committed);
}

#[test]
fn a_follower_stores_the_leaders_bytes_whatever_their_size() {
    let (leader, follower) = (Store::new(&[]), Store::new(&[("max.message.bytes", "20")]));
    leader.append(data(idempotent(7, 0), NOW, "a=1")).unwrap();
    leader.write("b=2 c=3");
    let bytes = bytes_from(&leader, 0);

    let mut corrupt = bytes.to_vec();
    *corrupt.last_mut().unwrap() ^= 1;
    assert!(matches!(follower.log.append_as_follower(&corrupt, NOW), Err(AppendError::Corrupt(_))));
    follower.log.append_as_follower(&bytes[..bytes.len() - 1], NOW).unwrap();
    assert!(matches!(
        follower.log.append_as_follower(&bytes, NOW),
        Err(AppendError::OutOfOrder { .. })
    ));
    follower.log.append_as_follower(&bytes_from(&leader, 2), NOW).unwrap();

    assert_eq!(bytes_from(&follower, 0), bytes);
    let retry = follower.append(data(idempotent(7, 0), NOW, "a=1")).unwrap();
    assert_eq!(retry.first_offset, Offset(0));
}

#[test]
fn an_empty_follower_takes_the_batch_in_which_the_leaders_log_starts() {
    let (leader, follower) = (Store::new(&[]), Store::new(&[]));
    leader.write("a=1");
    leader.append(data(plain(), NOW, "b=2 c=3 d=4")).unwrap();
    follower.log.truncate_fully_and_start_at(Offset(2)).unwrap();
    let start = follower.log.start_needed_for(&bytes_from(&leader, 2)).unwrap();
    follower.log.truncate_fully_and_start_at(start).unwrap();
    follower.log.append_as_follower(&bytes_from(&leader, 2), NOW).unwrap();
    assert_eq!((follower.segments(), follower.log.offsets().log_end), (vec![1], Offset(4)));
}

#[test]
fn a_follower_rolls_where_offsets_outrun_the_index() {
    let (leader, follower) = (Store::new(&[]), Store::new(&[]));
    leader.log.truncate_fully_and_start_at(Offset(1 << 32)).unwrap();
    leader.write("b=2");
    follower.write("a=1");
    follower.log.append_as_follower(&bytes_from(&leader, 1 << 32), NOW).unwrap();
    let follower = follower.kill().start();
    assert_eq!((follower.segments(), &*follower.text(UpTo::LogEnd)), (vec![0, 1 << 32], "a=1 b=2"));
}

#[test]
fn a_file_that_was_cut_is_never_appended_to_again() {
    let store = Store::new(&[]);
    store.write("a=1 b=2 c=3");
    let lent =
        store.log.read(Offset(1), usize::MAX, UpTo::LogEnd, true, false).unwrap().slice.unwrap();
    store.log.truncate_to(Offset(1)).unwrap();
    store.write("x=7 y=8");
    assert!(lent.read_bytes().is_err(), "the old range shows new records");
    assert_eq!((store.segments(), &*store.text(UpTo::LogEnd)), (vec![0, 1], "a=1 x=7 y=8"));
}

#[test]
fn epochs_are_trimmed_even_when_no_record_is_removed() {
    let store = Store::new(&[]);
    store.write("a=1");
    store.log.begin_epoch(LeaderEpoch(4));
    store.log.truncate_to(Offset(1)).unwrap();
    assert_eq!(store.log.latest_epoch(), Some(LeaderEpoch(0)));
}

#[test]
fn truncation_reopens_a_transaction_and_forgets_later_sequences() {
    let store = Store::new(&[]);
    store.append(in_transaction(1, 0, "a=1")).unwrap();
    store.append(in_transaction(1, 1, "b=2")).unwrap();
    store.append(marker(1, Outcome::Abort)).unwrap();
    store.commit();
    store.flush();
    store.log.truncate_to(Offset(1)).unwrap();
    assert_eq!(store.log.open_transactions(), [(ProducerId(1), Offset(0))]);
    store.append(in_transaction(1, 1, "c=3")).unwrap();
    store.append(marker(1, Outcome::Commit)).unwrap();
    store.commit();
    assert_eq!(store.text(UpTo::LastStable), "a=1 c=3");
}

fn old_messages(compression: Compression, records: &str) -> Checked {
    let rules = Rules { magic: Magic::V1, ..Rules::lenient(Origin::Client { produce_version: 8 }) };
    check(encoded(BatchBuilder::new(compression), NOW, records), &rules, NOW).unwrap()
}

#[test]
fn old_messages_end_the_epochs_and_are_read_one_by_one() {
    let store = Store::new(&[]);
    store.write("a=1");
    store.flush();
    store.append(old_messages(Compression::None, "b=2 c=3 d=4")).unwrap();
    assert_eq!(batches(&store.log, 2, usize::MAX, UpTo::LogEnd, true), [2, 3]);
    assert_eq!(store.log.latest_epoch(), None);
    assert_eq!(store.kill().start().log.end_offset_for_epoch(LeaderEpoch(0)), None);
}

#[test]
fn a_read_says_when_it_ends_a_finished_segment() {
    let store = Store::new(&[("segment.bytes", "200")]);
    store.fill(4);
    let ends =
        |offset| store.log.read(Offset(offset), 1, UpTo::LogEnd, true, true).unwrap().ends_segment;
    assert_eq!([0, 1, 2, 3].map(ends), [false, true, false, false]);
}

#[test]
fn a_compressed_old_message_is_cut_whole() {
    let store = Store::new(&[("message.format.version", "0.10.2")]);
    for records in ["a=1 b=2", "c=3 d=4 e=5"] {
        store.append(old_messages(Compression::Gzip, records)).unwrap();
    }
    store.log.truncate_to(Offset(3)).unwrap();
    assert_eq!((store.log.offsets().log_end, &*store.text(UpTo::LogEnd)), (Offset(2), "a=1 b=2"));
    assert_eq!(store.log.latest_epoch(), None);
}

#[test]
fn offsets_are_found_by_time_and_by_segment() {
    let store = Store::new(&[("segment.bytes", "250"), ("index.interval.bytes", "0")]);
    for timestamp in [10, 30, 20, 15, 50, 40, 60] {
        store.append(data(plain(), timestamp, "k=v")).unwrap();
    }
    store.commit();
    let find = |time| store.log.offset_for_timestamp(time).unwrap().map(|found| found.offset.0);
    assert_eq!(
        [0, 11, 30, 31, 60, 61].map(find),
        [Some(0), Some(1), Some(1), Some(4), Some(6), None]
    );
    store.log.raise_log_start(Offset(2));
    assert_eq!([11, 30].map(find), [Some(2), Some(4)]);

    let before = |time| store.log.segment_offsets_before(time, i64::MAX).unwrap();
    assert_eq!(before(-1), [7, 6, 3, 2].map(Offset));
    assert_eq!(before(i64::MAX - 1), [6, 3, 2].map(Offset));
    assert_eq!((before(-2), before(5)), (vec![Offset(2)], vec![]));
}

#[test]
fn readers_never_fail_while_the_log_is_compacted_and_moved() {
    let store = Store::new(&[("cleanup.policy", "compact"), ("segment.bytes", "300")]);
    store.write("kept=1");
    let log = store.log.clone();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            while log.offsets().log_end < Offset(600) {
                let seen = read_all(&log, Offset(0), UpTo::LastStable, 100);
                assert_eq!(seen[0].key, "kept");
                assert!(seen.is_sorted_by(|a, b| a.offset < b.offset));
            }
        });
        for directory in ["b", "a"].repeat(15) {
            store.fill(20);
            store.compact(NOW);
            store.manager.move_log(&orders(0), &store.setup.path(directory)).unwrap();
            store.manager.advance_moves();
        }
        reader.join().unwrap();
    });
}

#[test]
fn a_read_ends_at_the_watermark_that_it_reports_while_that_moves() {
    const END: Offset = Offset(5000);
    let store = Store::new(&[]);
    let log = store.log.clone();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut from = Offset(0);
            while from < END {
                let read = log.read(from, usize::MAX, UpTo::HighWatermark, true, true).unwrap();
                if let Some(slice) = read.slice {
                    let bytes = slice.read_bytes().unwrap();
                    from = Batches::new(&bytes).last().unwrap().unwrap().next_offset();
                }
                assert_eq!(from, read.offsets.high_watermark);
            }
        });
        for committed in 0..=END.0 {
            store.append(data(plain(), NOW, "a=1")).unwrap();
            log.set_high_watermark(Offset(committed));
        }
    });
}
