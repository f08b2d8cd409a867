//! Where each znode lives, below the chroot.

use crate::{BrokerId, TopicName, TopicPartition};

pub const CLUSTER_ID: &str = "/cluster/id";
pub const CONTROLLER: &str = "/controller";
pub const CONTROLLER_EPOCH: &str = "/controller_epoch";
pub const BROKERS: &str = "/brokers/ids";
pub const BROKER_SEQUENCE: &str = "/brokers/seqid";
pub const TOPICS: &str = "/brokers/topics";
pub const DELETIONS: &str = "/admin/delete_topics";
pub const REASSIGNMENTS: &str = "/admin/reassign_partitions";
pub const PREFERRED_ELECTIONS: &str = "/admin/preferred_replica_election";
pub const CONFIG: &str = "/config";
pub const TOPIC_SETTINGS: &str = "/config/topics";
pub const CONFIG_CHANGES: &str = "/config/changes";
pub const ISR_CHANGES: &str = "/isr_change_notification";
pub const LOG_DIR_EVENTS: &str = "/log_dir_event_notification";
pub const PRODUCER_ID_BLOCK: &str = "/latest_producer_id_block";
pub const CONSUMERS: &str = "/consumers";
pub const LITERAL_ACLS: &str = "/kafka-acl";
pub const LITERAL_ACL_CHANGES: &str = "/kafka-acl-changes";
pub const PREFIXED_ACLS: &str = "/kafka-acl-extended/prefixed";
pub const PREFIXED_ACL_CHANGES: &str = "/kafka-acl-extended-changes";
pub const DELEGATION_TOKENS: &str = "/delegation_token/tokens";
pub const FEATURE: &str = "/feature";
// `/zurau` is the one subtree that Kafka does not have.
pub const ZURAU: &str = "/zurau";
pub const INCARNATIONS: &str = "/zurau/incarnations";
pub const RESTORING: &str = "/zurau/restoring";
pub const HTTP_ADDRESSES: &str = "/zurau/http";
pub const LEVELS: &str = "/zurau/levels";
pub const ORPHANS: &str = "/zurau/orphans";
pub const PEER_FAILURES: &str = "/zurau/peer_failures";
pub const PEER_SECURITY: &str = "/zurau/peer_security";
pub const CHECKPOINTS: &str = "/zurau/checkpoints";
pub const MISMATCHES: &str = "/zurau/mismatches";
pub const ROLLBACK_ACCEPTED: &str = "/zurau/rollback_accepted";

/// The folders of requests and notifications. They hold no state, so operators do remove them to
/// clear a backlog, and whoever next writes to one makes it again.
pub const NOTIFICATION_FOLDERS: [&str; 7] = [
    "/admin",
    DELETIONS,
    CONFIG_CHANGES,
    ISR_CHANGES,
    LOG_DIR_EVENTS,
    LITERAL_ACL_CHANGES,
    PREFIXED_ACL_CHANGES,
];

/// The znodes that a broker creates at startup if they are missing, with their ancestors. They are
/// empty where Kafka's are null, so the producer id block, which Kafka parses, is not among them.
pub const LAYOUT: [&str; 12] = [
    BROKERS,
    BROKER_SEQUENCE,
    TOPICS,
    DELETIONS,
    CONFIG_CHANGES,
    "/config/brokers",
    "/config/clients",
    TOPIC_SETTINGS,
    "/config/users",
    ISR_CHANGES,
    LOG_DIR_EVENTS,
    CONSUMERS,
];

pub fn broker(id: BrokerId) -> String {
    format!("{BROKERS}/{id}")
}

pub fn http_address(id: BrokerId) -> String {
    format!("{HTTP_ADDRESSES}/{id}")
}

pub fn checkpoint(id: BrokerId) -> String {
    format!("{CHECKPOINTS}/{id}")
}

pub fn level(id: BrokerId) -> String {
    format!("{LEVELS}/{id}")
}

pub fn mismatch(id: BrokerId) -> String {
    format!("{MISMATCHES}/{id}")
}

pub fn peer_failures(id: BrokerId) -> String {
    format!("{PEER_FAILURES}/{id}")
}

pub fn peer_security(id: BrokerId) -> String {
    format!("{PEER_SECURITY}/{id}")
}

pub fn orphans(id: BrokerId) -> String {
    format!("{ORPHANS}/{id}")
}

pub fn topic(topic: &TopicName) -> String {
    format!("{TOPICS}/{topic}")
}

pub fn incarnation(topic: &TopicName) -> String {
    format!("{INCARNATIONS}/{topic}")
}

pub fn deletion(topic: &TopicName) -> String {
    format!("{DELETIONS}/{topic}")
}

pub fn partitions(topic: &TopicName) -> String {
    format!("{TOPICS}/{topic}/partitions")
}

pub fn partition(TopicPartition { topic, partition }: &TopicPartition) -> String {
    format!("{TOPICS}/{topic}/partitions/{partition}")
}

pub fn partition_state(id: &TopicPartition) -> String {
    partition(id) + "/state"
}

pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// Whether `path` is `root` or lies below it.
pub fn is_within(path: &str, root: &str) -> bool {
    path.strip_prefix(root).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// `/a`, `/a/b` and `/a/b/c` for `/a/b/c`.
pub fn with_ancestors(path: &str) -> impl Iterator<Item = &str> {
    let ancestors = path.match_indices('/').skip(1).map(|(end, _)| &path[..end]);
    ancestors.chain([path])
}
