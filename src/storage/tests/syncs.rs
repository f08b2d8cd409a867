//! Syncs that producers wait for.

use super::power_cut::Watch;
use super::*;

#[test]
fn all_who_wait_share_one_sync_that_survives_a_power_cut() {
    let store = Store::new(&[("segment.bytes", "150")]);
    let watch = Watch::new(store.setup.root.path(), 0);
    let waiting = ["a=1", "b=2", "c=3"].map(|record| {
        store.write(record);
        store.log.wait_for_sync()
    });
    assert_eq!(waiting.each_ref().map(|(_, is_first)| *is_first), [true, false, false]);
    assert!(waiting.iter().all(|(synced, _)| synced.is_empty()));

    assert!(!store.log.sync_for_waiters());

    assert!(waiting.into_iter().all(|(mut synced, _)| synced.try_recv().unwrap().is_ok()));
    assert_eq!(store.manager.flush_durations().buckets.iter().sum::<u64>(), 1);
    let after = Setup::new(&[]);
    watch.cut(0.0).restore(after.root.path());
    assert_eq!(after.start().text(UpTo::LogEnd), "a=1 b=2 c=3");
    assert!(store.log.wait_for_sync().1, "nobody syncs any more");
}

#[test]
fn a_failed_sync_fails_all_who_wait_and_the_directory() {
    let store = Store::new(&[("segment.bytes", "150")]);
    store.fill(2);
    let waiting = [store.log.wait_for_sync().0, store.log.wait_for_sync().0];
    fs::remove_file(store.setup.file(FileKind::Log, 0)).unwrap();

    store.log.sync_for_waiters();

    assert!(waiting.into_iter().all(|mut synced| synced.try_recv().unwrap().is_err()));
    assert!(store.manager.is_offline(&orders(0)));
}
