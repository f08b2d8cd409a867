//! Starting on files that a crash, or a person, has left in some state.

use super::power_cut::Watch;
use super::*;
use crate::{ReadError, StorageError};

const SMALL: [(&str, &str); 2] = [("segment.bytes", "1050"), ("index.interval.bytes", "150")];
const BATCH_BYTES: usize = 100;

fn record_count(store: &Store) -> usize {
    store.text(UpTo::LogEnd).split_whitespace().count()
}

fn files(setup: &Setup) -> Vec<(String, Vec<u8>)> {
    let entries = fs::read_dir(setup.path("a/orders-0")).unwrap().map(Result::unwrap);
    let files =
        entries.map(|it| (it.file_name().into_string().unwrap(), fs::read(it.path()).unwrap()));
    itertools::sorted(files.filter(|(name, _)| !name.ends_with(".snapshot"))).collect()
}

fn was_decided_in(store: &Store, words: &str) -> bool {
    was_decided(&[store.setup.root.path().to_str().unwrap(), words])
}

#[test]
fn a_torn_tail_is_cut_and_only_unflushed_bytes_are_checked() {
    let store = Store::new(&SMALL);
    store.fill(25);
    store.flush();
    store.fill(3);
    let setup = store.kill();
    edit(&setup.file(FileKind::Log, 20), |bytes| bytes.truncate(bytes.len() - 1));
    let store = setup.start();
    assert!(was_decided_in(&store, "checked 200 bytes"));
    assert_eq!(store.manager.unflushed_bytes(), 200);
    store.fill(1);
    assert_eq!(record_count(&store), 28);
}

#[test]
fn an_unsynced_segment_that_lost_whole_batches_leaves_no_hole() {
    let store = Store::new(&SMALL);
    store.fill(25);
    let setup = store.kill();
    edit(&setup.file(FileKind::Log, 10), |bytes| bytes.truncate(4 * BATCH_BYTES));
    let store = setup.start();
    assert_eq!((store.segments(), store.log.offsets().log_end), (vec![0, 10], Offset(14)));
}

#[test]
fn the_clean_marker_goes_before_any_log_loads_and_comes_back_last() {
    let store = Store::new(&SMALL);
    store.fill(3);
    let watch = Watch::new(store.setup.root.path(), 0);
    let setup = store.stop();
    for image in watch.take_images() {
        let copy = Setup::new(&SMALL);
        image.restore(copy.root.path());
        if copy.path("a/.kafka_cleanshutdown").exists() {
            assert_eq!(files(&copy), files(&setup));
        }
    }
    assert!(setup.path("a/.kafka_cleanshutdown").exists());

    fs::remove_file(setup.file(FileKind::TimeIndex, 0)).unwrap();
    fs::create_dir(setup.file(FileKind::TimeIndex, 0)).unwrap();
    assert!(setup.load(mpsc::channel().0).unwrap().get(&orders(0)).is_none());
    assert!(!setup.path("a/.kafka_cleanshutdown").exists());
}

#[test]
fn the_recovery_point_never_runs_ahead_of_the_files_their_folder_or_the_snapshot() {
    let store = Store::new(&SMALL);
    let watch = Watch::new(store.setup.root.path(), 0);
    store.fill(15);
    store.flush();
    let mut vouched = 0;
    for image in watch.take_images() {
        let copy = Setup::new(&SMALL);
        image.restore(copy.root.path());
        if copy.path("a/recovery-point-offset-checkpoint").exists() {
            assert!(inspect::read_snapshot(&copy.file(FileKind::Snapshot, 15)).is_ok());
            let synced =
                |setup| files(setup).into_iter().filter(|(name, _)| !name.ends_with("unsynced"));
            assert!(synced(&copy).eq(synced(&store.setup)));
            vouched += 1;
        }
    }
    assert!(vouched > 0);
}

#[test]
fn missing_and_damaged_files_are_rebuilt_to_the_byte() {
    let store = Store::new(&SMALL);
    store.append(in_transaction(1, 0, "a=1")).unwrap();
    store.fill(12);
    store.log.begin_epoch(LeaderEpoch(2));
    store.append(marker(1, Outcome::Abort)).unwrap();
    store.append(data(idempotent(7, 0), NOW, "b=2")).unwrap();
    store.fill(20);
    let setup = store.stop();
    let sound = files(&setup);

    fs::remove_file(setup.file(FileKind::OffsetIndex, 0)).unwrap();
    edit(&setup.file(FileKind::TransactionIndex, 10), |bytes| bytes.truncate(20));
    edit(&setup.file(FileKind::TimeIndex, 21), Vec::clear);
    edit(&setup.file(FileKind::OffsetIndex, 31), |bytes| bytes.fill(0xff));
    edit(&setup.file(FileKind::Snapshot, 35), |bytes| bytes[20] ^= 1);
    edit(&setup.path("a/orders-0/leader-epoch-checkpoint"), Vec::clear);
    let store = setup.start();

    let retry = store.append(data(idempotent(7, 0), NOW, "b=2")).unwrap();
    assert_eq!(retry.first_offset, Offset(14));
    let setup = store.stop();
    assert_eq!(files(&setup), sound);
    assert!(inspect::read_snapshot(&setup.file(FileKind::Snapshot, 35)).is_ok());
}

#[test]
fn an_abort_is_found_though_a_power_cut_left_zeros_behind_it() {
    let store = Store::new(&[]);
    store.append(in_transaction(7, 0, "a=1")).unwrap();
    store.append(marker(7, Outcome::Abort)).unwrap();
    store.write("b=1");
    store.flush();
    let setup = store.kill();
    edit(&setup.file(FileKind::TransactionIndex, 0), |bytes| bytes.resize(2 * bytes.len(), 0));
    let store = setup.start();
    store.commit();
    assert!(!store.text(UpTo::LastStable).contains("a=1"));
    assert!(store.text(UpTo::LastStable).contains("b=1"));
}

#[test]
fn an_index_that_misleads_is_not_followed_and_is_mended() {
    let store = Store::new(&SMALL);
    store.fill(15);
    let setup = store.stop();
    let sound = files(&setup);
    edit(&setup.file(FileKind::OffsetIndex, 0), |bytes| bytes[7] += 1);
    let store = setup.start();
    assert_eq!(read_all(&store.log, Offset(2), UpTo::LogEnd, 1).len(), 13);
    store.manager.apply_retention(NOW);
    assert_eq!((files(&store.setup), record_count(&store)), (sound, 15));
}

#[test]
fn an_index_entry_that_points_into_a_batch_hides_no_record() {
    let sound = crate::fuzz::index_seeds().remove(0);
    let (choice, last_entry) = (&sound[..1], &sound[sound.len() - 8..]);
    for position in 0..200_u32 {
        let entry = [1_u32.to_be_bytes(), position.to_be_bytes()].concat();
        assert!(crate::fuzz::indexes(&[choice, &entry, last_entry].concat()).is_some());
    }
}

#[test]
fn damage_below_the_recovery_point_is_reported_and_deletes_nothing() {
    let store = Store::new(&SMALL);
    store.fill(19);
    store.flush();
    store.fill(6);
    let setup = store.kill();
    edit(&setup.file(FileKind::Log, 0), |bytes| bytes[316] = 9);
    edit(&setup.file(FileKind::Log, 10), |bytes| bytes[890] ^= 1);
    let store = setup.start();

    assert!(was_decided_in(&store, "10.log is damaged at position 800"));
    assert_eq!((store.log.size(), store.log.offsets().log_end), (2500, Offset(25)));
    let read = |offset| store.log.read(Offset(offset), 350, UpTo::LogEnd, true, true);
    assert_eq!(read(0).unwrap().slice.unwrap().len, 3 * BATCH_BYTES);
    assert!(matches!(read(3), Err(ReadError::Storage(StorageError::Damaged(_)))));
    assert!(was_decided_in(&store, "00.log is damaged at position 300"));
    assert_eq!(read_all(&store.log, Offset(20), UpTo::LogEnd, 1).len(), 5);
}

#[test]
fn damage_at_the_synced_end_is_set_aside() {
    let store = Store::new(&SMALL);
    store.fill(5);
    let setup = store.stop();
    edit(&setup.file(FileKind::Log, 0), |bytes| bytes.truncate(470));
    let store = setup.start();
    let aside = store.setup.path("a/orders-0/00000000000000000000.log.damaged");
    assert_eq!(fs::read(aside).unwrap().len(), 70);
    store.write("a=1");
    assert_eq!(record_count(&store.kill().start()), 5);
}

#[test]
fn what_a_java_cleaner_left_is_finished_or_removed() {
    let store = Store::new(&SMALL);
    store.fill(35);
    let setup = store.stop();
    let leave = |base, suffix, bytes: &[u8]| {
        fs::write(setup.file(FileKind::Log, base).with_extension(suffix), bytes).unwrap();
    };
    let second = fs::read(setup.file(FileKind::Log, 10)).unwrap();
    leave(0, "log.swap", &second[..2 * BATCH_BYTES]);
    leave(0, "index.cleaned", b"");
    leave(20, "log.cleaned", b"unfinished");
    leave(25, "log.swap", b"the second part of an unfinished split");
    leave(30, "log.deleted", b"old");
    leave(99, "index", b"");
    let store = setup.start();

    assert_eq!((store.segments(), record_count(&store)), (vec![0, 20, 30], 17));
    let names = files(&store.setup).into_iter().map(|(name, _)| name);
    assert_eq!(names.count(), 3 * 3 + 1);
}
