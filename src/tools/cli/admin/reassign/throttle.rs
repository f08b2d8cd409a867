//! The settings that slow a move down: two rates on each broker, and two lists of replicas on each
//! topic. In every pair, the setting for leaders comes first.

use std::collections::{BTreeMap, BTreeSet};

use zurau_wire::config::keys;
use zurau_wire::ids::{BrokerId, TopicName, TopicPartition};

pub const RATES: [&str; 2] =
    [keys::LEADER_REPLICATION_THROTTLED_RATE.name, keys::FOLLOWER_REPLICATION_THROTTLED_RATE.name];
pub const LEADER_REPLICAS: &str = "leader.replication.throttled.replicas";
pub const FOLLOWER_REPLICAS: &str = "follower.replication.throttled.replicas";

/// The entries of a topic's two lists, each of the form `PARTITION:BROKER`.
pub type Lists = [BTreeSet<String>; 2];

/// For moves from some replicas to others, lists the old as leaders and the new as followers.
pub fn lists<'a>(
    moves: impl IntoIterator<Item = (&'a TopicPartition, &'a [BrokerId], &'a [BrokerId])>,
) -> BTreeMap<&'a TopicName, Lists> {
    let mut lists: BTreeMap<_, Lists> = BTreeMap::new();
    for (id, old, target) in moves {
        let entry = |broker: &BrokerId| format!("{}:{broker}", id.partition);
        let [leaders, followers] = lists.entry(&id.topic).or_default();
        leaders.extend(old.iter().map(entry));
        followers.extend(target.iter().filter(|broker| !old.contains(broker)).map(entry));
    }
    lists
}
