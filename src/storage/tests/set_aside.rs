//! What a truncation or a recovery keeps of the records that it cuts off.

use std::os::unix::fs::MetadataExt;

use itertools::Itertools;
use zurau_wire::clock;

use super::power_cut::Watch;
use super::*;

const SMALL: [(&str, &str); 2] = [("segment.bytes", "1050"), ("retention.ms", "3600000")];

fn set_aside_files(store: &Store) -> Vec<PathBuf> {
    let folder = store.log.log_dir().path.join("orders-0");
    let folders = store.log.truncated().into_iter().map(|(it, _)| it.path(&folder));
    let files = folders.flat_map(|it| fs::read_dir(it).unwrap());
    files.map(|it| it.unwrap().path()).sorted().collect()
}

fn set_aside_offsets(store: &Store) -> Vec<i64> {
    let bytes = set_aside_files(store).into_iter().flat_map(|it| fs::read(it).unwrap());
    Batches::new(&bytes.collect_vec()).map(|batch| batch.unwrap().base_offset.0).collect()
}

#[test]
fn only_a_truncation_below_the_watermark_sets_records_aside() {
    let store = Store::new(&SMALL);
    store.fill(28);
    store.log.set_high_watermark(Offset(24));
    let store = store.stop().start();
    store.log.truncate_to(Offset(26)).unwrap();
    assert!(set_aside_files(&store).is_empty());

    let whole = store.setup.file(FileKind::Log, 10).metadata().unwrap().ino();
    store.log.truncate_to(Offset(4)).unwrap();
    assert_eq!(set_aside_offsets(&store), (4..26).collect_vec());
    assert_eq!(set_aside_files(&store)[1].metadata().unwrap().ino(), whole, "it is not copied");

    store.log.truncate_fully_and_start_at(Offset(9)).unwrap();
    store.fill(2);
    store.log.truncate_to(Offset(0)).unwrap();
    let kept = set_aside_offsets(&store).into_iter().sorted().collect_vec();
    assert_eq!(kept, (4..26).chain(9..11).sorted().collect_vec());
}

#[test]
fn a_power_cut_during_a_truncation_loses_no_committed_record() {
    for end in [0, 4, 10] {
        let store = Store::new(&SMALL);
        store.fill(25);
        store.flush();
        let watch = Watch::new(store.setup.root.path(), 0);
        store.log.truncate_to(Offset(end)).unwrap();
        for image in watch.take_images() {
            let copy = Setup::new(&SMALL);
            image.restore(copy.root.path());
            let restarted = copy.start();
            restarted.log.truncate_to(Offset(end)).unwrap();
            let kept = set_aside_offsets(&restarted).into_iter().sorted().dedup();
            assert_eq!(kept.collect_vec(), (end..25).collect_vec());
        }
    }
}

#[test]
fn a_truncation_leaves_alone_a_file_that_also_lies_elsewhere() {
    let store = Store::new(&SMALL);
    store.fill(15);
    fs::hard_link(store.setup.file(FileKind::Log, 0), store.setup.path("link")).unwrap();
    store.log.truncate_to(Offset(4)).unwrap();
    assert_eq!(store.setup.path("link").metadata().unwrap().len(), 1000);
    assert_eq!(read_all(&store.log, Offset(0), UpTo::LogEnd, 1000).len(), 4);
}

#[test]
fn set_aside_records_move_with_their_log_and_go_with_retention() {
    let store = Store::new(&SMALL);
    store.fill(15);
    store.log.truncate_to(Offset(0)).unwrap();
    store.manager.move_log(&orders(0), &store.setup.path("b")).unwrap();
    store.manager.advance_moves();
    store.manager.apply_retention(clock::now_ms() + 3_000_000);
    assert!(set_aside_files(&store)[0].starts_with(store.setup.path("b")));
    assert_eq!(set_aside_offsets(&store), (0..15).collect_vec());

    store.manager.apply_retention(clock::now_ms() + 3_600_001);
    assert!(set_aside_files(&store).is_empty());
}

#[test]
fn recovery_sets_aside_the_sound_batches_behind_unsynced_damage() {
    let store = Store::new(&SMALL);
    store.fill(25);
    let setup = store.kill();
    edit(&setup.file(FileKind::Log, 0), |bytes| bytes[390] ^= 1);
    let store = setup.start();
    assert_eq!(store.log.offsets().log_end, Offset(3));
    assert_eq!(set_aside_offsets(&store), (3..25).collect_vec());
}

#[test]
fn a_cut_puts_the_log_in_doubt_unless_it_removes_only_an_unfinished_write() {
    let is_in_doubt_after = |change: fn(&mut Vec<u8>)| {
        let store = Store::new(&[]);
        store.log.end_doubt();
        store.fill(4);
        let setup = store.kill();
        edit(&setup.file(FileKind::Log, 0), change);
        let store = setup.start();
        assert!(store.log.offsets().log_end < Offset(4));
        store.log.is_in_doubt()
    };
    assert!(!is_in_doubt_after(|bytes| bytes.truncate(390)));
    assert!(!is_in_doubt_after(|bytes| bytes.truncate(310)));
    assert!(is_in_doubt_after(|bytes| bytes[390] ^= 1), "a record of the last batch");
    assert!(is_in_doubt_after(|bytes| bytes[310] ^= 1), "the length of the last batch");
    assert!(is_in_doubt_after(|bytes| bytes[210] ^= 8), "the length of the batch before it");
}
