//! Identifiers and positions, each with its own type. Those that znodes hold come from `zurau-zk`.

use std::ops::{Add, Sub};

use zurau_zk::number_type;
pub use zurau_zk::{
    Address, BrokerEpoch, BrokerId, BrokerInfo, ControllerEpoch, Endpoint, LeaderEpoch,
    SecurityProtocol, TopicId, TopicIncarnation, TopicName, TopicPartition, ZkVersion,
};

number_type! {
    /// A record's place in its partition.
    Offset(i64)
}
number_type! {
    /// Names an idempotent producer across all partitions.
    ProducerId(i64)
}
number_type! {
    /// Rises to fence the earlier holders of a producer id.
    ProducerEpoch(i16)
}
number_type! {
    /// The leader epoch of the internal-topic partition under which a coordinator acts.
    CoordinatorEpoch(i32)
}
number_type! {
    /// Rises with every rebalance of a group.
    Generation(i32)
}

impl Add<i64> for Offset {
    type Output = Offset;

    fn add(self, records: i64) -> Offset {
        Offset(self.0.saturating_add(records))
    }
}

impl Sub<i64> for Offset {
    type Output = Offset;

    fn sub(self, records: i64) -> Offset {
        Offset(self.0.saturating_sub(records))
    }
}

impl Sub for Offset {
    type Output = i64;

    fn sub(self, earlier: Offset) -> i64 {
        self.0.saturating_sub(earlier.0)
    }
}
