//! The frames that this controller sends, against those that Kafka 2.4.1 sent in the same case.

use std::path::Path;

use bytes::BytesMut;
use itertools::Itertools;
use kafka_protocol::messages::ControlledShutdownRequest;
use zurau_wire::config::Properties;
use zurau_wire::ids::{Address, SecurityProtocol, TopicName, TopicPartition, ZkVersion};
use zurau_wire::protocol::encode_request;
use zurau_zk::{PartitionState, ReplicaAssignment, Versioned};

use super::*;

const LISTENER: &str = "PLAINTEXT";

fn assert_recorded<R: Request>(recording: &str, request: R) {
    let folder = std::env::var("ZURAU_KAFKA_FIXTURES").unwrap();
    let file = Path::new(&folder).join(format!("control-rpcs/{recording}.request.hex"));
    let text = std::fs::read_to_string(file).unwrap();
    let recorded: String = text.lines().filter(|line| !line.starts_with('#')).collect();
    let correlation_id = i32::from_str_radix(&recorded[16..24], 16).unwrap();

    let (mut frame, client_id) = (BytesMut::new(), zurau_wire::protocol::text("1"));
    let version = inter_broker_version::<R>(Settings::defaults());
    encode_request(&mut frame, version, correlation_id, &client_id, &request).unwrap();

    assert_eq!(format!("{:02x}", frame.iter().format("")), recorded, "{recording}");
}

fn to(broker_epoch: i64) -> ControlHeader {
    let broker_epoch = BrokerEpoch(broker_epoch);
    ControlHeader { controller: BrokerId(1), controller_epoch: ControllerEpoch(1), broker_epoch }
}

fn ids(brokers: &[i32]) -> Vec<BrokerId> {
    brokers.iter().copied().map(BrokerId).collect()
}

fn brokers(brokers: &[i32]) -> Vec<BrokerInfo> {
    let broker = |&id: &i32| {
        let port = [58725, 36155, 58609][id as usize - 1];
        let address = Address { host: "127.0.0.1".to_owned(), port };
        let (listener, protocol) = (LISTENER.to_owned(), SecurityProtocol::Plaintext);
        BrokerInfo {
            id: BrokerId(id),
            endpoints: vec![Endpoint { listener, protocol, address }],
            rack: None,
        }
    };
    brokers.iter().map(broker).collect()
}

fn id(topic: &str, partition: i32) -> TopicPartition {
    TopicName::new(topic).unwrap().partition(partition)
}

/// A partition led by the first of its ISR, after this many changes.
fn entry(
    partition: TopicPartition,
    replicas: &[i32],
    isr: &[i32],
    changes: i32,
) -> LeaderAndIsrEntry {
    let value = PartitionState {
        controller_epoch: ControllerEpoch(1),
        leader: Some(BrokerId(isr[0])),
        leader_epoch: LeaderEpoch(changes),
        isr: ids(isr),
        is_recovering: false,
    };
    let state = Versioned { value, version: ZkVersion(changes) };
    LeaderAndIsrEntry {
        partition,
        topic_id: None,
        assignment: ids(replicas).into(),
        state,
        is_new: changes == 0,
        is_chosen: false,
    }
}

fn new_orders() -> [LeaderAndIsrEntry; 2] {
    [
        entry(id("orders", 1), &[2, 3, 1], &[2, 3, 1], 0),
        entry(id("orders", 0), &[3, 2, 1], &[3, 2, 1], 0),
    ]
}

#[test]
#[ignore = "needs ZURAU_KAFKA_FIXTURES"]
fn leader_and_isr_is_kafkas_byte_for_byte() {
    let created = to(25).leader_and_isr(4, &new_orders(), &brokers(&[3, 2]), LISTENER);
    assert_recorded("leader-and-isr-create", created);

    let handed_over = [entry(id("orders", 0), &[3, 2, 1], &[2, 1], 1)];
    let handed_over = to(59).leader_and_isr(4, &handed_over, &brokers(&[2]), LISTENER);
    assert_recorded("leader-and-isr-shutdown", handed_over);

    let assignment =
        ReplicaAssignment { replicas: ids(&[1, 3, 2]), adding: ids(&[3]), removing: ids(&[2]) };
    let moving = [LeaderAndIsrEntry { assignment, ..entry(id("moved", 0), &[], &[1, 2], 1) }];
    assert_recorded(
        "leader-and-isr-reassign",
        to(58).leader_and_isr(4, &moving, &brokers(&[1]), LISTENER),
    );
}

#[test]
#[ignore = "needs ZURAU_KAFKA_FIXTURES"]
fn update_metadata_is_kafkas_byte_for_byte() {
    let update = |broker_epoch, entries: Vec<LeaderAndIsrEntry>, deleted| {
        let partitions = entries.into_iter().map(
            |LeaderAndIsrEntry { partition, assignment, state, .. }| {
                let replicas = assignment.replicas;
                PartitionMetadata {
                    partition,
                    topic_id: None,
                    replicas,
                    offline_replicas: Vec::new(),
                    state,
                    deleted,
                }
            },
        );
        let metadata = Metadata { brokers: brokers(&[1, 3, 2]), partitions: partitions.collect() };
        to(broker_epoch).update_metadata(&metadata)
    };
    assert_recorded("update-metadata-brokers", update(25, Vec::new(), false));
    assert_recorded("update-metadata-create", update(58, new_orders().into(), false));
    let gone = entry(id("gone", 0), &[2, 3], &[2, 3], 4);
    assert_recorded("update-metadata-delete", update(58, vec![gone], true));
}

#[test]
#[ignore = "needs ZURAU_KAFKA_FIXTURES"]
fn stop_replica_is_kafkas_byte_for_byte() {
    assert_recorded("stop-replica-keep", to(59).stop_replica(2, &[(id("gone", 0), None)], false));
    assert_recorded("stop-replica-delete", to(59).stop_replica(2, &[(id("gone", 0), None)], true));
    let followed = [id("moved", 0), id("__transaction_state", 0), id("orders", 1)]
        .map(|id| (id, Some(LeaderEpoch(1))));
    assert_recorded("stop-replica-shutdown", to(58).stop_replica(2, &followed, false));
}

#[test]
fn the_versions_follow_the_inter_broker_protocol() {
    for (protocol, versions) in [("2.4", [4, 6, 2, 3]), ("2.4-IV0", [4, 5, 1, 2])] {
        let file = Properties::from([
            ("zookeeper.connect".to_owned(), "localhost".to_owned()),
            ("inter.broker.protocol.version".to_owned(), protocol.to_owned()),
        ]);
        let settings = Settings::new(file).unwrap();
        let chosen = [
            inter_broker_version::<LeaderAndIsrRequest>(&settings),
            inter_broker_version::<UpdateMetadataRequest>(&settings),
            inter_broker_version::<StopReplicaRequest>(&settings),
            inter_broker_version::<ControlledShutdownRequest>(&settings),
        ];
        assert_eq!(chosen, versions, "{protocol}");
    }
}
