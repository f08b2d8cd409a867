//! How a group's leader shares the partitions out among the members.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use zurau_wire::ids::{Generation, TopicName, TopicPartition};

use crate::settings::simple_name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assignor {
    /// Each topic by itself, in consecutive runs. The first members get what is left over.
    Range,
    /// All partitions, dealt like cards.
    RoundRobin,
    /// As even as round-robin, but a partition stays with its owner where it can.
    Sticky,
}

/// What a member asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Wish {
    pub topics: BTreeSet<TopicName>,
    /// What it had in `generation`. Only the sticky assignor's members tell.
    pub owned: Vec<TopicPartition>,
    pub generation: Generation,
}

/// How many partitions each topic has.
pub(super) type Sizes = BTreeMap<TopicName, i32>;

/// The partitions of each member, in the order of their wishes.
type Shares = Vec<Vec<TopicPartition>>;

impl FromStr for Assignor {
    type Err = &'static str;

    /// Takes Java's class name or the name on the wire.
    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let name = simple_name(name).trim_end_matches("Assignor").to_ascii_lowercase();
        let mut all = [Self::Range, Self::RoundRobin, Self::Sticky].into_iter();
        let known = all.find(|assignor| assignor.protocol() == name);
        known.ok_or("expected RangeAssignor, RoundRobinAssignor or StickyAssignor")
    }
}

impl Assignor {
    pub(super) fn protocol(self) -> &'static str {
        match self {
            Self::Range => "range",
            Self::RoundRobin => "roundrobin",
            Self::Sticky => "sticky",
        }
    }

    pub(super) fn assign(self, wishes: &[Wish], sizes: &Sizes) -> Shares {
        let subscribers =
            |topic| (0..wishes.len()).filter(move |&m| wishes[m].topics.contains(topic));
        let topics: Vec<Topic> = (sizes.iter())
            .map(|(name, &size)| Topic { name, size, members: subscribers(name).collect() })
            .filter(|topic| !topic.members.is_empty())
            .collect();
        let owners = match self {
            Self::Range => range(&topics),
            Self::RoundRobin => round_robin(&topics),
            Self::Sticky => sticky(&topics, wishes),
        };
        let mut shares = vec![Vec::new(); wishes.len()];
        for ((topic, index), owner) in partitions(&topics).zip(owners) {
            shares[owner].push(topic.name.partition(index));
        }
        shares
    }
}

/// A topic that somebody wants. Members are numbered by their wishes.
struct Topic<'a> {
    name: &'a TopicName,
    size: i32,
    members: Vec<usize>,
}

/// Each of the rules below gives the owners of the partitions in this order.
fn partitions<'a>(topics: &'a [Topic]) -> impl Iterator<Item = (&'a Topic<'a>, i32)> {
    topics.iter().flat_map(|topic| (0..topic.size).map(move |index| (topic, index)))
}

fn range(topics: &[Topic]) -> Vec<usize> {
    let mut owners = Vec::new();
    for Topic { size, members, .. } in topics {
        let (each, extra) = (*size as usize / members.len(), *size as usize % members.len());
        for (place, &member) in members.iter().enumerate() {
            owners.extend(std::iter::repeat_n(member, each + usize::from(place < extra)));
        }
    }
    owners
}

fn round_robin(topics: &[Topic]) -> Vec<usize> {
    let mut turn = 0;
    let deal = |(Topic { members, .. }, _): (&Topic, i32)| {
        let owner = members[members.partition_point(|&member| member < turn) % members.len()];
        turn = owner + 1;
        owner
    };
    partitions(topics).map(deal).collect()
}

fn sticky(topics: &[Topic], wishes: &[Wish]) -> Vec<usize> {
    // Of two members that claim a partition, the one that missed a generation is wrong.
    let mut claims = BTreeMap::new();
    for (member, wish) in wishes.iter().enumerate() {
        for id in wish.owned.iter().filter(|id| wish.topics.contains(&id.topic)) {
            let claim = (wish.generation, Reverse(member));
            let best = claims.entry((&id.topic, id.partition)).or_insert(claim);
            *best = claim.max(*best);
        }
    }
    let mut loads = vec![0usize; wishes.len()];
    let claimant = |(topic, index): (&Topic, i32)| claims.get(&(topic.name, index)).map(|c| c.1.0);
    let mut owners: Vec<Option<usize>> = partitions(topics).map(claimant).collect();
    owners.iter().flatten().for_each(|&owner| loads[owner] += 1);

    // Orphans go first, and of those the ones that the fewest members can take.
    let mut order: Vec<_> = partitions(topics).map(|(topic, _)| topic).enumerate().collect();
    order.sort_by_key(|&(place, topic)| (owners[place].is_some(), topic.members.len()));
    // Every move lowers the sum of the squared loads, so this ends.
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for &(place, Topic { members, .. }) in &order {
            let Some(&lightest) = members.iter().min_by_key(|&&member| loads[member]) else {
                continue;
            };
            let heaviest = members.iter().map(|&member| loads[member]).max();
            match owners[place] {
                Some(owner) if loads[owner] <= loads[lightest] + 1 => continue,
                // Taking from a member in the middle would only have to be made good later.
                Some(owner) if moved && Some(loads[owner]) < heaviest => continue,
                Some(owner) => loads[owner] -= 1,
                None => {}
            }
            (owners[place], moved) = (Some(lightest), true);
            loads[lightest] += 1;
        }
    }
    owners.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use proptest::prelude::*;

    use super::*;

    fn wish(topics: &str) -> Wish {
        Wish {
            topics: topics.split(' ').map(|name| name.parse().unwrap()).collect(),
            ..Wish::default()
        }
    }

    fn sizes(sizes: &[i32]) -> Sizes {
        ["a", "b", "c"]
            .iter()
            .map(|name| name.parse().unwrap())
            .zip(sizes.iter().copied())
            .collect()
    }

    fn shown(assignor: Assignor, wishes: &[Wish], counts: &[i32]) -> Vec<String> {
        assignor.assign(wishes, &sizes(counts)).iter().map(|share| share.iter().join(" ")).collect()
    }

    #[test]
    fn range_favours_the_first_member_and_round_robin_does_not() {
        let both = [wish("a b"), wish("a b")];
        assert_eq!(shown(Assignor::Range, &both, &[3, 3]), ["a-0 a-1 b-0 b-1", "a-2 b-2"]);
        assert_eq!(shown(Assignor::RoundRobin, &both, &[3, 3]), ["a-0 a-2 b-1", "a-1 b-0 b-2"]);
    }

    #[test]
    fn sticky_is_more_even_than_round_robin_when_subscriptions_differ() {
        let wishes = [wish("a"), wish("a b"), wish("a b c")];
        assert_eq!(
            shown(Assignor::RoundRobin, &wishes, &[1, 2, 3]),
            ["a-0", "b-0", "b-1 c-0 c-1 c-2"]
        );
        assert_eq!(shown(Assignor::Sticky, &wishes, &[1, 2, 3]), ["a-0", "b-0 b-1", "c-0 c-1 c-2"]);
    }

    #[test]
    fn the_later_generation_wins_a_disputed_partition() {
        let owned = vec![TopicName::new("a").unwrap().partition(0)];
        let claim =
            |number| Wish { owned: owned.clone(), generation: Generation(number), ..wish("a") };
        assert_eq!(shown(Assignor::Sticky, &[claim(3), claim(4)], &[2]), ["a-1", "a-0"]);
    }

    proptest! {
        #[test]
        fn sticky_moves_only_what_a_newcomer_needs(members in 1..8usize, a in 1..30, b in 0..30) {
            let sizes = sizes(&[a, b]);
            let before = Assignor::Sticky.assign(&vec![wish("a b"); members], &sizes);
            let owning = |owned: &Vec<_>| Wish { owned: owned.clone(), ..wish("a b") };
            let wishes = before.iter().map(owning).chain([wish("a b")]).collect_vec();
            let after = Assignor::Sticky.assign(&wishes, &sizes);

            prop_assert_eq!(after.iter().flatten().unique().count(), (a + b) as usize);
            let (least, most) = after.iter().map(Vec::len).minmax().into_option().unwrap();
            prop_assert!(most - least <= 1);
            for (old, new) in before.iter().zip(&after) {
                prop_assert!(new.iter().all(|id| old.contains(id)));
            }
        }
    }
}
