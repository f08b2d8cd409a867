//! Finding damage, and repairing it with the batches of a second log that stands for a replica.

use itertools::Itertools;
use zurau_wire::ids::BrokerId;
use zurau_wire::protocol::ErrorCode;

use super::power_cut::Watch;
use super::*;
use crate::{DamagedRange, Repair, RepairError};

const SMALL: [(&str, &str); 2] = [("segment.bytes", "500"), ("index.interval.bytes", "100")];

/// Three segments, with batches of two records, two leader epochs and aborted transactions.
fn filled() -> Store {
    let store = Store::new(&SMALL);
    for round in 0..4 {
        store.log.begin_epoch(LeaderEpoch(round / 2 + 1));
        store.append(in_transaction(1, 2 * round, "t=1 u=2")).unwrap();
        store.append(data(plain(), NOW + i64::from(round), "a=1 b=2")).unwrap();
        store.append(marker(1, if round == 2 { Outcome::Commit } else { Outcome::Abort })).unwrap();
        store.append(data(plain(), NOW + 10 * i64::from(round), "c=1 d=2")).unwrap();
    }
    store.commit();
    store
}

fn restarted_with(store: Store, kind: FileKind, base: i64, change: impl Fn(&mut Vec<u8>)) -> Store {
    let setup = store.stop();
    edit(&setup.file(kind, base), change);
    let store = setup.start();
    store.manager.watch_damage();
    store
}

fn copy(range: &DamagedRange, to: &Store, from: &Store) -> Result<(), RepairError> {
    let mut repair = Repair::begin(&to.log, range)?;
    while let Some(wanted) = repair.wanted() {
        let slice = from.log.read(wanted.start, 200, UpTo::LogEnd, true, true).unwrap().slice;
        repair.add(&slice.map(|it| it.read_bytes().unwrap()).unwrap_or_default())?;
    }
    repair.finish(Some(BrokerId(2)))
}

fn repair(store: &Store, replica: &Store) {
    store.log.check_suspects().unwrap();
    assert!(!store.log.damage().is_empty(), "a read failed, but a check finds nothing");
    while let Some(range) = store.log.damage().first() {
        copy(range, store, replica).unwrap();
        store.log.check_suspects().unwrap();
    }
}

fn fetch(store: &Store, offset: i64, max_bytes: usize) -> Result<Bytes, ErrorCode> {
    let read = store.log.read(Offset(offset), max_bytes, UpTo::HighWatermark, true, true);
    Ok(read.map_err(|it| it.code())?.slice.expect("there are records").read_bytes().unwrap())
}

#[test]
fn no_flipped_bit_reaches_a_reader_and_each_is_repaired_to_the_byte() {
    let (mut store, replica) = (filled(), filled());
    let (base, end) = (store.segments()[1], store.log.offsets().log_end.0);
    let sound = fs::read(store.setup.file(FileKind::Log, base)).unwrap();
    for bit in (0..8 * sound.len()).step_by(3) {
        store =
            restarted_with(store, FileKind::Log, base, |bytes| bytes[bit / 8] ^= 1 << (bit % 8));
        let mut was_refused = false;
        // Readers start anywhere, and not only where the last one stopped.
        for offset in (0..end).map(|it| (it * 5 + bit as i64) % end) {
            let max_bytes = [1, 250, 1000][bit / 3 % 3];
            let got = fetch(&store, offset, max_bytes).unwrap_or_else(|code| {
                assert_eq!(code, ErrorCode::KafkaStorageError);
                was_refused = true;
                repair(&store, &replica);
                fetch(&store, offset, max_bytes).unwrap()
            });
            let expected = fetch(&replica, offset, max_bytes).unwrap();
            assert!(expected.starts_with(&got), "bit {bit}, offset {offset}");
        }
        assert!(was_refused, "bit {bit}");
        assert!(fs::read(store.setup.file(FileKind::Log, base)).unwrap() == sound, "bit {bit}");
    }
}

#[test]
fn the_background_check_leaves_no_index_that_misleads() {
    let mut store = filled();
    let answers = |store: &Store| {
        let found = (0..32).map(|it| store.log.offset_for_timestamp(NOW + it).unwrap());
        let read = (0..28).map(|it| read_all(&store.log, Offset(it), UpTo::LastStable, 1));
        (found.collect_vec(), read.collect_vec())
    };
    let (expected, base) = (answers(&store), store.segments()[1]);
    store.manager.check_closed_segments();
    assert!(!was_decided(&[store.setup.root.path().to_str().unwrap(), "rebuilt"]));
    for kind in FileKind::INDEXES {
        let sound = fs::read(store.setup.file(kind, base)).unwrap();
        assert!(!sound.is_empty());
        for bit in (0..8 * sound.len()).step_by(3) {
            store = restarted_with(store, kind, base, |bytes| {
                bytes.clone_from(&sound);
                bytes[bit / 8] ^= 1 << (bit % 8);
            });
            store.manager.check_closed_segments();
            assert!(answers(&store) == expected, "{kind:?}, bit {bit}");
        }
    }
}

#[test]
fn a_start_that_rebuilds_indexes_goes_on_behind_damage() {
    let (store, replica) = (filled(), filled());
    let setup = store.stop();
    edit(&setup.file(FileKind::Log, 0), |bytes| bytes[100..120].fill(0xff));
    fs::remove_file(setup.file(FileKind::OffsetIndex, 0)).unwrap();
    let store = setup.start();
    repair(&store, &replica);
    assert_eq!(store.text(UpTo::LastStable), replica.text(UpTo::LastStable));
}

#[test]
fn a_copy_from_another_history_is_refused() {
    let store = restarted_with(filled(), FileKind::Log, 0, |bytes| bytes[150] ^= 1);
    store.manager.check_closed_segments();
    let [range] = &store.log.damage()[..] else { panic!("one batch is damaged") };
    assert_eq!(range.offsets, Offset(2)..Offset(4));

    let other = Store::new(&SMALL);
    other.log.begin_epoch(LeaderEpoch(1));
    other.write("a=1 b=2 c=3");
    assert!(matches!(copy(range, &store, &other), Err(RepairError::Incomplete)));
    other.append(data(plain(), NOW, "d=4 e=5")).unwrap();
    assert!(matches!(copy(range, &store, &other), Err(RepairError::Misplaced(_))));
    other.log.truncate_to(Offset(3)).unwrap();
    other.log.begin_epoch(LeaderEpoch(7));
    other.write("d=4");
    assert!(matches!(copy(range, &store, &other), Err(RepairError::OtherEpoch(_))));
    assert_eq!(store.log.damage().len(), 1);
}

#[test]
fn a_wrong_list_of_epochs_holds_readers_up_only_until_the_replicas_were_asked() {
    let setup = filled().stop();
    fs::write(setup.path("a/orders-0/leader-epoch-checkpoint"), "0\n2\n0 0\n2 14\n").unwrap();
    let store = setup.start();
    store.manager.watch_damage();
    assert_eq!(fetch(&store, 0, 1000), Err(ErrorCode::KafkaStorageError));
    store.log.check_suspects().unwrap();
    store.log.note_no_copy(&store.log.damage()[0], false);
    store.manager.check_closed_segments();
    assert_eq!(fetch(&store, 0, 1000), fetch(&filled(), 0, 1000));
}

#[test]
fn a_less_compacted_replica_revives_no_deleted_key_and_no_aborted_record() {
    let compacted = || {
        let store = Store::new(&[
            ("cleanup.policy", "compact"),
            ("segment.bytes", "250"),
            ("delete.retention.ms", "0"),
            ("min.cleanable.dirty.ratio", "0"),
        ]);
        store.append(data(plain(), NOW, "gone=1 stays=1")).unwrap();
        store.append(in_transaction(1, 0, "aborted=1")).unwrap();
        store.write("x=1 gone");
        store.append(in_transaction(1, 1, "stays=aborted")).unwrap();
        store.append(marker(1, Outcome::Abort)).unwrap();
        store.append(in_transaction(1, 2, "y=1")).unwrap();
        store.append(marker(1, Outcome::Commit)).unwrap();
        store.write("z=1 z=2 z=3 z=4");
        store
    };
    let (store, replica) = (compacted(), compacted());
    (1..5).for_each(|day| _ = store.compact(NOW + day * 86_400_000));
    let expected = store.text(UpTo::LogEnd);
    assert!(expected.starts_with("stays=1 x=1 y=1"), "{expected}");

    let store = restarted_with(store, FileKind::Log, 0, |bytes| bytes[65] ^= 1);
    assert!(fetch(&store, 0, 1000).is_err());
    repair(&store, &replica);
    assert_eq!(store.text(UpTo::LogEnd), expected);

    // The other way round, the copy is smaller than the damage.
    let replica = restarted_with(replica, FileKind::Log, 0, |bytes| bytes[65] ^= 1);
    assert!(fetch(&replica, 0, 1000).is_err());
    repair(&replica, &store);
    assert!(replica.text(UpTo::LastStable).starts_with("stays=1 x=1 gone y=1"));
}

#[test]
fn discarding_loses_only_the_damaged_batch_wherever_the_power_is_cut() {
    for base in [0, *filled().segments().last().unwrap()] {
        let all = read_all(&filled().log, Offset(0), UpTo::LastStable, 1000);
        let store = restarted_with(filled(), FileKind::Log, base, |bytes| bytes[65] ^= 1);
        let discard = |store: &Store| {
            let _ = fetch(store, base, 1);
            store.log.check_suspects().unwrap();
            store.log.damage().pop().map(|range| {
                store.log.note_no_copy(&range, true);
                assert_eq!(fetch(store, base, 1), Err(ErrorCode::CorruptMessage));
                assert!(fetch(store, range.offsets.end.0, 1).is_ok());
                Repair::begin(&store.log, &range).unwrap().discard().unwrap();
                range.offsets
            })
        };
        let watch = Watch::new(store.setup.root.path(), 0);
        let lost = discard(&store).unwrap();
        assert!(lost.end - lost.start <= 2);
        let rest = all.into_iter().filter(|it| !lost.contains(&it.offset)).collect_vec();
        assert_eq!(read_all(&store.log, Offset(0), UpTo::LastStable, 1000), rest);
        for image in watch.take_images() {
            let setup = Setup::new(&SMALL);
            image.restore(setup.root.path());
            let restarted = setup.start();
            discard(&restarted);
            assert_eq!(read_all(&restarted.log, Offset(0), UpTo::LastStable, 1000), rest);
        }
    }
}
