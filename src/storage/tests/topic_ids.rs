//! `partition.metadata`, and the other things that Kafka 3 leaves in a log directory.

use zurau_wire::ids::TopicId;

use super::*;

const FILE: &str = "a/orders-0/partition.metadata";
const TEXT: &str = "version: 0\ntopic_id: Uwii69y-SQacoU_vUzE1ow";

fn store_with_id() -> (Store, TopicId) {
    let (store, id) = (Store::new(&[]), "Uwii69y-SQacoU_vUzE1ow".parse().unwrap());
    assert_eq!(store.log.topic_id(), None);
    store.manager.store_topic_ids(&[(store.log.clone(), id)]);
    (store, id)
}

#[test]
fn a_topic_id_is_stored_in_kafkas_bytes_and_moves_with_its_log() {
    let (store, id) = store_with_id();
    assert_eq!(fs::read_to_string(store.setup.path(FILE)).unwrap(), TEXT);

    store.manager.move_log(&orders(0), &store.setup.path("b")).unwrap();
    store.manager.advance_moves();
    let store = store.kill().start();
    assert!(store.setup.path("b/orders-0").exists());
    assert_eq!(store.log.topic_id(), Some(id));
}

#[test]
fn a_file_that_cannot_be_understood_names_no_topic_and_is_replaced() {
    let (store, id) = store_with_id();
    let nil = "version: 0\ntopic_id: AAAAAAAAAAAAAAAAAAAAAA";
    for text in ["", "version: 0", &TEXT[..TEXT.len() - 3], nil] {
        fs::write(store.setup.path(FILE), text).unwrap();
        assert_eq!(store.log.topic_id(), None, "{text:?}");
    }
    store.manager.store_topic_ids(&[(store.log.clone(), id)]);
    assert_eq!(store.log.topic_id(), Some(id));
}

#[test]
fn a_log_that_was_set_aside_may_join_any_topic() {
    let (store, _) = store_with_id();
    assert!(store.manager.set_aside(&[orders(0)])[0].is_ok());
    let [stray] = &LogManager::strays_in(&store.setup.path("a"))[..] else { panic!("one stray") };
    let folder = store.setup.path(&format!("a/{}-0", stray.name));
    assert!(folder.exists() && crate::read_topic_id(&folder).is_none());
}

#[test]
fn what_kafka_3_adds_to_a_log_directory_does_not_disturb_a_start() {
    let (store, id) = store_with_id();
    store.write("a=1");
    let setup = store.stop();
    fs::write(setup.path("a/.kafka_cleanshutdown"), r#"{"version":0,"brokerEpoch":25}"#).unwrap();
    let empty = setup.path("a/cleaner-offset-checkpoint");
    fs::write(&empty, "").unwrap();
    let folders = ["a/remote-log-index-cache", "a/orders-0.0123456789abcdef0123456789abcdef-stray"];
    folders.iter().for_each(|name| fs::create_dir(setup.path(name)).unwrap());

    let store = setup.start();
    assert_eq!((store.text(UpTo::LogEnd), store.log.topic_id()), ("a=1".to_owned(), Some(id)));
    assert!(!store.log.is_in_doubt() && !was_decided(&[empty.to_str().unwrap()]));
    assert!(folders.iter().all(|name| store.setup.path(name).exists()));
}
