//! Several log directories: identity, placement, failure, deletion and moves.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use zurau_wire::ids::{BrokerId, TopicIncarnation};
use zurau_wire::protocol::ErrorCode;

use super::*;
use crate::manager::MoveError;

fn create(store: &Store, partition: i32, is_new: bool) -> Result<Arc<Log>, ErrorCode> {
    let config = store.setup.config.clone();
    store.manager.get_or_create(&orders(partition), config, is_new).map_err(|error| error.code())
}

/// For each directory, its partitions and whether each is a future replica.
fn layout(store: &Store) -> Vec<Vec<(i32, bool)>> {
    let directories = store.manager.describe_directories().into_iter();
    let replicas = directories.map(|directory| directory.replicas.unwrap_or_default().into_iter());
    replicas.map(|all| all.map(|it| (it.partition.partition, it.is_future)).collect()).collect()
}

#[test]
fn directories_must_agree_on_whose_they_are() {
    let setup = Setup::new(&[]);
    let lock = |names: [&str; 2]| LogDirs::lock(&names.map(|name| setup.path(name)));
    let mut dirs = lock(["a", "b"]).unwrap();
    assert_eq!(dirs.identity(), None);
    dirs.write_identity(BrokerId(3), "cluster").unwrap();
    assert_eq!(lock(["new", "b"]).unwrap().identity().unwrap().broker_id, BrokerId(3));
    assert!(matches!(lock(["a", "b/../a/"]), Err(OpenError::Twice(_))));

    fs::write(setup.path("a/meta.properties"), "\u{feff}version=0\r\nbroker.id = 4 \r\n").unwrap();
    assert!(matches!(lock(["a", "b"]), Err(OpenError::DifferentIdentities(..))));
    fs::write(setup.path("a/meta.properties"), "").unwrap();
    assert!(matches!(lock(["a", "b"]), Err(OpenError::NoIdentity(_))));
}

#[test]
fn stray_folders_are_left_alone_and_a_partition_in_two_places_stops_the_start() {
    let setup = Setup::new(&[]);
    fs::create_dir_all(setup.path("a/lost+found")).unwrap();
    let setup = setup.start().stop();
    assert!(was_decided(&[setup.path("a/lost+found").to_str().unwrap(), "alone"]));
    assert!(setup.path("a/lost+found").exists());

    fs::create_dir(setup.path("b/orders-0")).unwrap();
    assert!(matches!(setup.load(mpsc::channel().0), Err(OpenError::Duplicate { .. })));
    assert!(setup.path("a/.kafka_cleanshutdown").exists());
}

#[test]
fn the_first_failed_write_fences_its_directory_and_no_other() {
    let store = Store::new(&[("segment.bytes", "150")]);
    let elsewhere = create(&store, 1, true).unwrap();
    store.fill(1);
    let obstacle = store.setup.file(FileKind::Log, 1);
    fs::create_dir(&obstacle).unwrap();
    let append = || store.append(data(plain(), NOW, "k=v")).unwrap_err().code();
    assert_eq!(append(), ErrorCode::KafkaStorageError);
    fs::remove_dir(&obstacle).unwrap();
    assert_eq!(append(), ErrorCode::KafkaStorageError);

    let failure = store.failures.recv_timeout(Duration::from_secs(60)).unwrap();
    assert!(failure.cause.to_string().contains("00000000000000000001.log") && !failure.was_last);
    assert!(store.manager.is_offline(&orders(0)) && store.manager.get(&orders(0)).is_none());
    assert!(
        elsewhere.append_as_leader(LeaderEpoch(0), NOW, &mut [data(plain(), NOW, "k=v")])[0]
            .is_ok()
    );
    assert_eq!(create(&store, 2, false).err(), Some(ErrorCode::KafkaStorageError));
    create(&store, 2, true).unwrap();
    assert_eq!(layout(&store), [vec![], vec![(1, false), (2, false)]]);

    let setup = store.stop();
    assert_eq!(
        ["a", "b"].map(|name| setup.path(name).join(".kafka_cleanshutdown").exists()),
        [false, true]
    );
    assert_eq!(setup.start().log.offsets().log_end, Offset(1));
}

#[test]
fn a_new_log_inherits_nothing_from_a_deleted_one() {
    let store = Store::new(&[]);
    store.fill(5);
    store.log.raise_log_start(Offset(3));
    store.flush();
    assert!(store.manager.delete(&[orders(0), orders(9)]).iter().all(Result::is_ok));
    assert_eq!(
        store.append(data(plain(), NOW, "k=v")).unwrap_err().code(),
        ErrorCode::NotLeaderOrFollower
    );
    create(&store, 0, true).unwrap();
    assert_eq!(store.kill().start().log.offsets().log_end, Offset(0));
}

#[test]
fn a_deletion_leaves_the_checkpoints_until_the_name_is_used_again() {
    let store = Store::new(&[]);
    store.fill(5);
    store.flush();
    let recovery_points =
        || fs::read_to_string(store.setup.path("a/recovery-point-offset-checkpoint")).unwrap();
    store.manager.delete(&[orders(0)]).remove(0).unwrap();
    assert!(recovery_points().contains("orders 0 5"));
    assert!(create(&store, 0, true).unwrap().log_dir().path.ends_with("a"));
    assert!(!recovery_points().contains("orders 0 5"));
}

#[test]
fn logs_that_share_the_file_of_their_incarnation_change_it_alone() {
    let store = Store::new(&[]);
    let made_at = |time_ms| TopicIncarnation { time_ms, ..Default::default() };
    let logs = [0, 1, 2, 3, 4].map(|partition| create(&store, partition, true).unwrap());
    logs.iter().for_each(|log| log.set_topic_incarnation(made_at(1)).unwrap());
    let names = fs::metadata(store.setup.path("a/orders-4/zurau-topic-incarnation"));
    assert_eq!(names.unwrap().nlink(), 3);
    logs[0].set_topic_incarnation(made_at(2)).unwrap();
    store.manager.set_aside(&[orders(1)]).remove(0).unwrap();
    drop(logs);

    let store = store.kill().start();
    let read = |partition| store.manager.get(&orders(partition)).unwrap().topic_incarnation();
    assert_eq!([0, 2, 3, 4].map(read), [2, 1, 1, 1].map(|it| Some(made_at(it))));
}

#[test]
fn a_log_whose_removal_failed_is_not_reused_and_is_recovered_at_the_next_start() {
    let store = Store::new(&[]);
    store.fill(5);
    // This is what a rename that fails on a full disk leaves behind.
    store.log.close();
    assert_eq!(create(&store, 0, true).err(), Some(ErrorCode::NotLeaderOrFollower));

    let setup = store.stop();
    assert!(!setup.path("a/.kafka_cleanshutdown").exists());
    assert_eq!(setup.start().log.offsets().log_end, Offset(5));
}

#[test]
fn only_logs_in_use_hold_files() {
    let store = Store::new(&[("segment.bytes", "100")]);
    (1..200).for_each(|partition| _ = create(&store, partition, true).unwrap());
    store.fill(50);
    let store = store.stop().start();
    let open_files = || {
        let targets =
            fs::read_dir("/proc/self/fd").unwrap().flat_map(|it| fs::read_link(it?.path()));
        targets
            .filter(|path| path.starts_with(store.setup.root.path()) && !path.ends_with(".lock"))
            .count()
    };
    assert_eq!(open_files(), 0);
    store.log.read(Offset(7), 1, UpTo::LogEnd, true, true).unwrap();
    assert_eq!(open_files(), 1);
}

#[test]
fn a_move_can_be_called_off_and_survives_a_restart() {
    let store = Store::new(&[]);
    store.write("a=1 b=2");
    let move_to = |store: &Store, partition, name| {
        store.manager.move_log(&orders(partition), &store.setup.path(name))
    };
    assert!(matches!(move_to(&store, 0, "c"), Err(MoveError::UnknownDirectory(_))));
    assert!(matches!(move_to(&store, 1, "a"), Err(MoveError::NoReplica(_))));
    create(&store, 1, true).unwrap();

    move_to(&store, 0, "b").unwrap();
    assert_eq!(layout(&store), [vec![(0, false), (1, false)], vec![(0, true)]]);
    move_to(&store, 0, "a").unwrap();
    store.manager.advance_moves();
    assert_eq!(
        fs::read_dir(store.setup.path("b")).unwrap().count(),
        2,
        "more than the lock and the boot id"
    );

    move_to(&store, 0, "b").unwrap();
    let store = store.kill().start();
    store.manager.advance_moves();
    store.write("c=3");
    let store = store.kill().start();
    assert_eq!(layout(&store), [vec![(1, false)], vec![(0, false)]]);
    assert_eq!(store.text(UpTo::LogEnd), "a=1 b=2 c=3");
}
