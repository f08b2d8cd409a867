//! The cleaner. Each batch gets a segment of its own, until the cleaner joins them.

use std::time::{Duration, Instant};

use super::*;

const DAY: i64 = 86_400_000;

fn compacted(more: &[(&str, &str)]) -> Store {
    let base = [
        ("cleanup.policy", "compact"),
        ("min.cleanable.dirty.ratio", "0"),
        ("segment.index.bytes", "12"),
    ];
    Store::new(&[&base, more].concat())
}

/// Cleans until nothing is due, and says how many passes that took.
fn clean(store: &Store, now_ms: i64) -> usize {
    store.commit();
    (0..100).find(|_| !store.compact(now_ms)).expect("the cleaner spins")
}

fn markers(store: &Store) -> usize {
    read_all(&store.log, Offset(0), UpTo::LogEnd, 1).iter().filter(|it| it.is_marker).count()
}

#[test]
fn the_latest_value_of_each_key_stays_and_segments_are_joined() {
    let store = compacted(&[("segment.index.bytes", "1000"), ("segment.bytes", "300")]);
    store.write("a=1 b=1 a=2 c=1 a=3 b=2 a=4 a=5 a=6 a=7 a=8 a=9 c=2");
    assert_eq!(clean(&store, NOW), 1);
    assert_eq!(store.text(UpTo::LogEnd), "c=1 b=2 a=9 c=2");
    let store = store.stop().start();
    assert_eq!((clean(&store, NOW), &*store.text(UpTo::LogEnd)), (0, "c=1 b=2 a=9 c=2"));
    store.write("a=0 b=0 c=0 d=0");
    clean(&store, NOW);
    assert_eq!(store.segments(), [0, 16]);
}

#[test]
fn a_pass_keeps_to_its_rate() {
    let store = compacted(&[]);
    store.write(&format!("a={0} b={0} c=1", "x".repeat(50_000)));
    store.commit();
    let rate = properties(&[("log.cleaner.io.max.bytes.per.second", "1000000")]);
    let limits = cleaner::Limits::new(&Settings::new(rate).unwrap());
    let started = Instant::now();

    assert!(cleaner::clean(&store.manager.all(), limits, || NOW));

    // The two large records are read twice and written once.
    assert!(started.elapsed() >= Duration::from_millis(300));
}

#[test]
fn the_dirty_ratio_and_both_lags_say_when() {
    let store = compacted(&[
        ("min.cleanable.dirty.ratio", "0.5"),
        ("min.compaction.lag.ms", "1000"),
        ("max.compaction.lag.ms", "5000"),
    ]);
    store.write("a=1 a=2 b=1 c=1 d=1");
    assert_eq!((clean(&store, NOW + 999), clean(&store, NOW + 1000)), (0, 1));
    store.write("a=3");
    assert_eq!((clean(&store, NOW + 5000), clean(&store, NOW + 5001)), (0, 1));
    assert_eq!(store.text(UpTo::LogEnd), "b=1 c=1 d=1 a=3");
}

#[test]
fn an_uncommitted_record_never_displaces_a_committed_one() {
    let store = compacted(&[]);
    store.write("a=1 b=1 a=2 x=1");
    store.log.set_high_watermark(Offset(2));
    assert!(store.compact(NOW));
    assert_eq!(store.text(UpTo::HighWatermark), "a=1 b=1");

    store.append(in_transaction(1, 0, "b=2")).unwrap();
    store.write("x=2");
    clean(&store, NOW);
    store.append(marker(1, Outcome::Abort)).unwrap();
    store.write("y=1");
    clean(&store, NOW);
    assert_eq!(store.text(UpTo::LogEnd), "b=1 a=2 x=2 y=1");
}

#[test]
fn the_cleaner_waits_while_the_high_watermark_has_fallen_below_a_marker() {
    let store = compacted(&[]);
    store.write("a=1");
    store.append(in_transaction(1, 0, "a=2")).unwrap();
    store.write("x=1");
    store.append(marker(1, Outcome::Commit)).unwrap();
    store.commit();
    store.log.set_high_watermark(Offset(3));
    assert!(!store.compact(NOW));
    clean(&store, NOW);
    assert_eq!(store.text(UpTo::LogEnd), "a=2 x=1");
}

#[test]
fn a_restart_does_not_make_a_transaction_committed_before_its_marker() {
    let store = compacted(&[]);
    store.write("a=1");
    store.append(in_transaction(1, 0, "a=2")).unwrap();
    store.write("x=1");
    store.append(marker(1, Outcome::Commit)).unwrap();
    let store = store.stop().start();
    store.compact(NOW);
    assert_eq!(store.text(UpTo::LogEnd), "a=1 a=2 x=1");
    clean(&store, NOW);
    assert_eq!(store.text(UpTo::LogEnd), "a=2 x=1");
}

#[test]
fn a_tombstone_on_a_quiet_topic_goes_after_its_retention() {
    let store = compacted(&[]);
    store.write("a=1 a b=1 x=1");
    assert_eq!((clean(&store, NOW + DAY), clean(&store, NOW + 2 * DAY - 1)), (1, 0));
    assert_eq!(store.text(UpTo::LogEnd), "a b=1 x=1");
    assert_eq!((clean(&store, NOW + 2 * DAY), clean(&store, NOW + 9 * DAY)), (1, 0));
    assert_eq!(store.text(UpTo::LogEnd), "b=1 x=1");
}

#[test]
fn a_tombstone_on_a_busy_topic_goes_too() {
    let store = compacted(&[("segment.index.bytes", "1000"), ("segment.ms", "1")]);
    store.write("a=1 a");
    for hour in 1..=32 {
        let now_ms = NOW + hour * DAY / 24;
        store.append(data(plain(), now_ms, "b=1")).unwrap();
        clean(&store, now_ms);
        assert!(hour > 24 || store.text(UpTo::LogEnd).starts_with("a "), "gone in hour {hour}");
    }
    assert_eq!(store.text(UpTo::LogEnd), "b=1 b=1");
}

#[test]
fn every_pass_makes_progress_even_when_the_map_holds_one_key() {
    let mut store = compacted(&[("min.cleanable.dirty.ratio", "0.9")]);
    store.setup.key_map_bytes = 1;
    store.append(data(plain(), NOW, "a=1 b=1 c=1 a=2 b=2")).unwrap();
    store.write("c=2 x=1");
    assert_eq!((clean(&store, NOW), &*store.text(UpTo::LogEnd)), (6, "a=2 b=2 c=2 x=1"));
}

#[test]
fn aborts_are_carried_for_the_whole_segment_when_the_map_fills_inside_it() {
    let mut store = compacted(&[("segment.index.bytes", "1000"), ("segment.ms", "1")]);
    store.setup.key_map_bytes = 1;
    store.write("a=1 b=1");
    store.append(in_transaction(1, 0, "a=aborted")).unwrap();
    store.append(marker(1, Outcome::Abort)).unwrap();
    store.append(data(plain(), NOW + 2, "x=1")).unwrap();
    store.commit();
    let index = store.setup.file(FileKind::TransactionIndex, 0);
    while store.compact(NOW) {
        assert_eq!(store.text(UpTo::LastStable), "a=1 b=1 x=1");
        assert_eq!(fs::read(&index).unwrap().len(), 34);
    }
}

#[test]
fn a_marker_is_not_looked_up_by_key_and_goes_only_after_its_records() {
    let store = compacted(&[]);
    store.append(in_transaction(1, 0, "a=1")).unwrap();
    store.append(marker(1, Outcome::Commit)).unwrap();
    store.write("\0\0\0\u{1}=the-key-of-a-commit-marker x=1");
    clean(&store, NOW);
    store.write("a=2 x=2");
    clean(&store, NOW + 2 * DAY);
    assert_eq!(
        (clean(&store, NOW + 4 * DAY), markers(&store)),
        (0, 1),
        "its producer's last batch"
    );

    store.manager.expire_producers(NOW + 8 * DAY);
    store.write("x=3");
    clean(&store, NOW + 8 * DAY);
    assert_eq!(markers(&store), 1);
    clean(&store, NOW + 9 * DAY);
    assert_eq!(markers(&store), 0);
}

#[test]
fn the_last_batch_of_a_producer_stays_even_if_empty() {
    let store = compacted(&[]);
    store.append(data(idempotent(7, 0), NOW, "a=1 b=1")).unwrap();
    store.write("a=2 b=2 x=1");
    clean(&store, NOW);
    let setup = store.stop();
    (0..6).for_each(|offset| _ = fs::remove_file(setup.file(FileKind::Snapshot, offset)));
    let store = setup.start();
    assert_eq!(store.text(UpTo::LogEnd), "a=2 b=2 x=1");
    store.append(data(idempotent(7, 2), NOW, "c=1")).unwrap();
}

#[test]
fn the_last_committed_batch_of_a_producer_stays_while_a_later_one_can_be_truncated() {
    let store = compacted(&[]);
    store.append(data(idempotent(7, 0), NOW, "a=1")).unwrap();
    store.write("a=2 x=1");
    let uncommitted = data(idempotent(7, 1), NOW, "b=1");
    store.log.append_as_leader(LeaderEpoch(0), NOW, &mut [uncommitted]).remove(0).unwrap();
    assert!(store.compact(NOW));
    assert_eq!(store.text(UpTo::HighWatermark), "a=2 x=1");
    store.log.truncate_to(Offset(3)).unwrap();
    let setup = store.stop();
    (0..5).for_each(|offset| _ = fs::remove_file(setup.file(FileKind::Snapshot, offset)));
    let retry = setup.start().append(data(idempotent(7, 0), NOW, "a=1")).unwrap();
    assert_eq!(retry.first_offset, Offset(0));
}

#[test]
fn a_reader_reaches_the_end_though_the_last_record_is_gone() {
    let store = compacted(&[("max.compaction.lag.ms", "1")]);
    store.write("a=1 a");
    clean(&store, NOW + 2);
    clean(&store, NOW + 2 * DAY);
    let read = store.log.read(Offset(0), 1, UpTo::LogEnd, true, true).unwrap();
    let bytes = read.slice.unwrap().read_bytes().unwrap();
    let last = Batches::new(&bytes).next().unwrap().unwrap();
    assert_eq!((last.record_count, last.next_offset()), (0, read.offsets.log_end));
}

#[test]
fn a_damaged_log_is_left_as_it_is() {
    let store = compacted(&[]);
    store.write("a=1 a=2 a=3 x=1");
    edit(&store.setup.file(FileKind::Log, 2), |bytes| bytes[65] ^= 1);
    assert_eq!((clean(&store, NOW), store.segments()), (0, vec![0, 1, 2, 3]));
    assert!(was_decided(&[store.setup.root.path().to_str().unwrap(), "will not be compacted"]));
    assert!(store.manager.get(&orders(0)).is_some());

    store.log.truncate_to(Offset(2)).unwrap();
    store.write("x=2");
    assert_eq!(clean(&store, NOW), 1, "the damage is gone");
}
