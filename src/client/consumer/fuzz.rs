//! The fuzz target for the subscriptions and assignments that a group's members pass each other.

use itertools::sorted;
use zurau_wire::ids::{Generation, TopicName};

use super::Assignor;
use super::assignor::Wish;
use super::embedded::{read_share, read_wish, write_share, write_wish};

/// What can be read as either names the same topics and partitions once written and read again.
pub fn consumer_protocol(data: &[u8]) -> Option<()> {
    let share = read_share(data).map(|share| {
        assert!(sorted(read_share(&write_share(&share)).unwrap()).eq(sorted(share)));
    });
    let wish = read_wish(data).map(|wish| {
        let again = read_wish(&write_wish(&wish, Assignor::Sticky)).unwrap();
        assert!(wish.owned.is_empty() || again.generation == wish.generation);
        assert_eq!(again.topics, wish.topics);
        assert!(sorted(again.owned).eq(sorted(wish.owned)));
    });
    share.or(wish).ok()
}

pub fn consumer_protocol_seeds() -> Vec<Vec<u8>> {
    let [a, b] = ["a", "b"].map(|name| TopicName::new(name).unwrap());
    let owned = vec![a.partition(2), b.partition(0), a.partition(1)];
    let wish = Wish { owned, topics: [a, b].into(), generation: Generation(9) };
    vec![write_share(&wish.owned).into(), write_wish(&wish, Assignor::Sticky).into()]
}
