//! Deleting by age, by size and on request.

use super::*;

const HOUR: i64 = 3_600_000;

#[test]
fn old_segments_go_but_never_above_the_high_watermark() {
    let store = Store::new(&[("segment.bytes", "1000"), ("retention.ms", "1000")]);
    store.fill(25);
    store.log.set_high_watermark(Offset(19));
    store.manager.apply_retention(NOW + 1000);
    assert_eq!(store.segments(), [0, 10, 20]);
    store.manager.apply_retention(NOW + 1001);
    assert_eq!(store.segments(), [10, 20]);

    store.commit();
    store.manager.apply_retention(NOW + 1001);
    assert_eq!((store.segments(), store.log.offsets().log_start), (vec![25], Offset(25)));
    assert_eq!(store.kill().start().log.offsets().log_end, Offset(25));
}

#[test]
fn a_log_is_never_cut_below_retention_bytes() {
    let store = Store::new(&[("segment.bytes", "1000"), ("retention.bytes", "1500")]);
    store.fill(34);
    store.manager.apply_retention(NOW);
    assert_eq!(store.log.size(), 2400);
    store.fill(1);
    store.manager.apply_retention(NOW);
    assert_eq!(store.log.size(), 1500);
}

#[test]
fn records_without_a_timestamp_age_with_their_file() {
    let store = Store::new(&[("retention.ms", &HOUR.to_string())]);
    store.append(data(plain(), -1, "a=1")).unwrap();
    store.commit();
    store.manager.apply_retention(zurau_wire::clock::now_ms());
    assert_eq!(store.text(UpTo::LogEnd), "a=1");
    store.manager.apply_retention(zurau_wire::clock::now_ms() + 2 * HOUR);
    assert_eq!(store.text(UpTo::LogEnd), "");
}

#[test]
fn deleted_records_stay_deleted_and_are_all_that_a_compacted_log_gives_up() {
    let store = Store::new(&[("segment.bytes", "1000"), ("cleanup.policy", "compact")]);
    store.fill(25);
    store.log.raise_log_start(Offset(13));
    store.log.checkpoint().unwrap();
    let store = store.kill().start();
    store.manager.apply_retention(i64::MAX);
    assert_eq!((store.segments(), store.log.offsets().log_start), (vec![10, 20], Offset(13)));
}

#[test]
fn a_producer_outlives_its_records_and_then_expires() {
    let store = Store::new(&[("retention.ms", "1")]);
    store.append(data(idempotent(7, 0), NOW, "a=1")).unwrap();
    store.commit();
    store.manager.apply_retention(NOW + HOUR);
    let store = store.stop().start();
    store.manager.expire_producers(NOW + 167 * HOUR);
    store.append(data(idempotent(7, 1), NOW, "a=2")).unwrap();
    store.manager.expire_producers(NOW + 168 * HOUR);
    let refused = store.append(data(idempotent(7, 2), NOW, "a=3")).unwrap_err();
    assert_eq!(refused.code(), zurau_wire::protocol::ErrorCode::UnknownProducerId);
}

#[test]
fn snapshots_do_not_pile_up() {
    let store = Store::new(&[("segment.bytes", "1000")]);
    for _ in 0..20 {
        store.fill(4);
        store.flush();
    }
    let kept = (0..=80).filter(|&offset| store.setup.file(FileKind::Snapshot, offset).exists());
    assert_eq!(kept.collect::<Vec<_>>(), [70, 76, 80]);
}
