//! The fuzz target for the subscriptions and assignments that a group's members pass each other.

use itertools::sorted;
use zurau_wire::ids::{Generation, TopicName};

use super::Assignor;
use super::assignor::MemberSubscription;
use super::consumer_protocol::{
    read_assignment, read_subscription, write_assignment, write_subscription,
};

/// What can be read as either names the same topics and partitions once written and read again.
pub fn consumer_protocol(data: &[u8]) -> Option<()> {
    let assignment = read_assignment(data).map(|assignment| {
        assert!(
            sorted(read_assignment(&write_assignment(&assignment)).unwrap()).eq(sorted(assignment))
        );
    });
    let subscriptions = [Assignor::Sticky, Assignor::CooperativeSticky].map(|assignor| {
        let subscription = read_subscription(data, assignor).ok()?;
        let bytes = write_subscription(&subscription, assignor, None);
        let again = read_subscription(&bytes, assignor).unwrap();
        assert!(subscription.owned.is_empty() || again.generation == subscription.generation);
        assert_eq!(again.topics, subscription.topics);
        assert!(sorted(again.owned).eq(sorted(subscription.owned)));
        Some(())
    });
    assignment.ok().or(subscriptions[0])
}

pub fn consumer_protocol_seeds() -> Vec<Vec<u8>> {
    let [a, b] = ["a", "b"].map(|name| TopicName::new(name).unwrap());
    let owned = vec![a.partition(2), b.partition(0), a.partition(1)];
    let subscription =
        MemberSubscription { owned, topics: [a, b].into(), generation: Generation(9) };
    vec![
        write_assignment(&subscription.owned).into(),
        write_subscription(&subscription, Assignor::Sticky, None).into(),
        write_subscription(&subscription, Assignor::CooperativeSticky, Some("rack")).into(),
    ]
}
