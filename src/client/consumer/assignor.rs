//! The partition assignors, with which a group's leader divides partitions among the members.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use zurau_wire::ids::{Generation, TopicName, TopicPartition};

use crate::settings::simple_name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assignor {
    /// Gives each member a consecutive range of each topic. The first members get the remainder.
    Range,
    /// Gives the partitions of all topics to the members in turn.
    RoundRobin,
    /// As even as round-robin, but a partition stays with its owner where it can.
    Sticky,
    /// Sticky, for members that go on reading during a rebalance. A partition that has to move is
    /// given to nobody. Its owner then gives it up and joins again, and that rebalance places it.
    CooperativeSticky,
}

/// What a member sends in JoinGroup.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct MemberSubscription {
    pub topics: BTreeSet<TopicName>,
    /// The partitions that the member owned in `generation`. Under the sticky assignor it has given
    /// them up since. Under any other it still reads them.
    pub owned: Vec<TopicPartition>,
    pub generation: Generation,
}

/// How many partitions each topic has.
pub(super) type PartitionCounts = BTreeMap<TopicName, i32>;

/// The partitions of each member, in the same order as the subscriptions.
type Assignments = Vec<Vec<TopicPartition>>;

impl FromStr for Assignor {
    type Err = &'static str;

    /// Takes Java's class name or the name on the wire.
    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let name = simple_name(name).trim_end_matches("Assignor").to_ascii_lowercase();
        let all = [Self::Range, Self::RoundRobin, Self::Sticky, Self::CooperativeSticky];
        let is_named = |it: &Self| it.protocol() == name || it.protocol().replace('-', "") == name;
        all.into_iter().find(is_named).ok_or(
            "expected RangeAssignor, RoundRobinAssignor, StickyAssignor or \
             CooperativeStickyAssignor",
        )
    }
}

impl Assignor {
    pub(super) fn protocol(self) -> &'static str {
        match self {
            Self::Range => "range",
            Self::RoundRobin => "roundrobin",
            Self::Sticky => "sticky",
            Self::CooperativeSticky => "cooperative-sticky",
        }
    }

    pub(super) fn assign(
        self,
        subscriptions: &[MemberSubscription],
        partition_counts: &PartitionCounts,
    ) -> Assignments {
        let subscribers = |topic| {
            (0..subscriptions.len()).filter(move |&m| subscriptions[m].topics.contains(topic))
        };
        let topics: Vec<Topic> = (partition_counts.iter())
            .map(|(name, &size)| Topic { name, size, members: subscribers(name).collect() })
            .filter(|topic| !topic.members.is_empty())
            .collect();
        let owners = match self {
            Self::Range => range(&topics),
            Self::RoundRobin => round_robin(&topics),
            Self::Sticky | Self::CooperativeSticky => sticky(&topics, subscriptions),
        };
        // A member that no longer subscribes to a topic may still be reading it.
        let readers = claimants(subscriptions, |_, _| self == Self::CooperativeSticky);
        let mut assignments = vec![Vec::new(); subscriptions.len()];
        for ((topic, index), owner) in partitions(&topics).zip(owners) {
            if readers.get(&(topic.name, index)).is_none_or(|&reader| reader == owner) {
                assignments[owner].push(topic.name.partition(index));
            }
        }
        assignments
    }
}

/// A topic with at least one subscriber. `members` holds indexes into the subscriptions.
struct Topic<'a> {
    name: &'a TopicName,
    size: i32,
    members: Vec<usize>,
}

/// Every partition, in the order in which the assignor functions below return their owners.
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

/// The member that claims each partition, among the claims that `counts` lets through. If two
/// claim the same, it is the one with the later generation.
fn claimants(
    subscriptions: &[MemberSubscription],
    counts: impl Fn(&MemberSubscription, &TopicPartition) -> bool,
) -> BTreeMap<(&TopicName, i32), usize> {
    let mut claims = BTreeMap::new();
    for (member, subscription) in subscriptions.iter().enumerate() {
        for id in subscription.owned.iter().filter(|id| counts(subscription, id)) {
            let best = claims.entry((&id.topic, id.partition)).or_insert(member);
            if subscription.generation > subscriptions[*best].generation {
                *best = member;
            }
        }
    }
    claims
}

fn sticky(topics: &[Topic], subscriptions: &[MemberSubscription]) -> Vec<usize> {
    let claims = claimants(subscriptions, |member, id| member.topics.contains(&id.topic));
    let mut loads = vec![0usize; subscriptions.len()];
    let claimant = |(topic, index): (&Topic, i32)| claims.get(&(topic.name, index)).copied();
    let mut owners: Vec<Option<usize>> = partitions(topics).map(claimant).collect();
    owners.iter().flatten().for_each(|&owner| loads[owner] += 1);

    // Unowned partitions go first, starting with those that have the fewest subscribers.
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
                // Take only from the most loaded member, to avoid moves that must be undone later.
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

    fn subscription(topics: &str) -> MemberSubscription {
        MemberSubscription {
            topics: topics.split(' ').map(|name| name.parse().unwrap()).collect(),
            ..MemberSubscription::default()
        }
    }

    fn partition_counts(partition_counts: &[i32]) -> PartitionCounts {
        ["a", "b", "c"]
            .iter()
            .map(|name| name.parse().unwrap())
            .zip(partition_counts.iter().copied())
            .collect()
    }

    fn shown(
        assignor: Assignor,
        subscriptions: &[MemberSubscription],
        counts: &[i32],
    ) -> Vec<String> {
        assignor
            .assign(subscriptions, &partition_counts(counts))
            .iter()
            .map(|assignment| assignment.iter().join(" "))
            .collect()
    }

    #[test]
    fn range_favours_the_first_member_and_round_robin_does_not() {
        let both = [subscription("a b"), subscription("a b")];
        assert_eq!(shown(Assignor::Range, &both, &[3, 3]), ["a-0 a-1 b-0 b-1", "a-2 b-2"]);
        assert_eq!(shown(Assignor::RoundRobin, &both, &[3, 3]), ["a-0 a-2 b-1", "a-1 b-0 b-2"]);
    }

    #[test]
    fn sticky_is_more_even_than_round_robin_when_subscriptions_differ() {
        let subscriptions = [subscription("a"), subscription("a b"), subscription("a b c")];
        assert_eq!(
            shown(Assignor::RoundRobin, &subscriptions, &[1, 2, 3]),
            ["a-0", "b-0", "b-1 c-0 c-1 c-2"]
        );
        assert_eq!(
            shown(Assignor::Sticky, &subscriptions, &[1, 2, 3]),
            ["a-0", "b-0 b-1", "c-0 c-1 c-2"]
        );
    }

    #[test]
    fn the_later_generation_wins_a_disputed_partition() {
        let owned = vec![TopicName::new("a").unwrap().partition(0)];
        let claim = |number| MemberSubscription {
            owned: owned.clone(),
            generation: Generation(number),
            ..subscription("a")
        };
        assert_eq!(shown(Assignor::Sticky, &[claim(3), claim(4)], &[2]), ["a-1", "a-0"]);
    }

    #[test]
    fn a_partition_that_is_still_read_goes_to_nobody_else() {
        let owned = vec![TopicName::new("a").unwrap().partition(0)];
        let members = [MemberSubscription { owned, ..subscription("b") }, subscription("a")];
        assert_eq!(shown(Assignor::CooperativeSticky, &members, &[2]), ["", "a-1"]);
        assert_eq!(shown(Assignor::Sticky, &members, &[2]), ["", "a-0 a-1"]);
    }

    /// Rebalances until no member has to give anything up, and returns how many rounds that took.
    fn settle(members: &mut [MemberSubscription], counts: &PartitionCounts) -> usize {
        for round in 1..100 {
            let assignments = Assignor::CooperativeSticky.assign(members, counts);
            let read: BTreeSet<_> = members.iter().flat_map(|it| it.owned.clone()).collect();
            let mut revokes = false;
            for (member, assignment) in members.iter_mut().zip(assignments) {
                assert!(
                    assignment.iter().all(|id| member.owned.contains(id) || !read.contains(id))
                );
                revokes |= member.owned.iter().any(|id| !assignment.contains(id));
                member.owned = assignment;
            }
            if !revokes {
                return round;
            }
        }
        panic!("the group never settles");
    }

    proptest! {
        #[test]
        fn equal_cooperative_members_are_even_after_two_rounds(
            sizes in prop::collection::vec(1..9usize, 1..5), a in 1..30, b in 0..30,
        ) {
            let (mut members, counts) = (Vec::new(), partition_counts(&[a, b]));
            for size in sizes {
                members.resize(size, subscription("a b"));
                prop_assert!(settle(&mut members, &counts) <= 2);
                let loads = members.iter().map(|member| member.owned.len());
                prop_assert_eq!(loads.clone().sum::<usize>(), (a + b) as usize);
                let (least, most) = loads.minmax().into_option().unwrap();
                prop_assert!(most - least <= 1);
            }
        }

        #[test]
        fn any_cooperative_members_settle_with_every_partition_read_once(
            choices in prop::collection::vec(0..6usize, 0..8),
            sizes in prop::array::uniform3(1..12),
        ) {
            let (mut members, counts) = (vec![subscription("a b c")], partition_counts(&sizes));
            for choice in choices {
                members.push(subscription(["a", "b", "c", "a b", "b c", "a b c"][choice]));
                settle(&mut members, &counts);
                let owned = members.iter().flat_map(|member| &member.owned).collect_vec();
                prop_assert!(owned.iter().all_unique());
                prop_assert_eq!(owned.len(), sizes.iter().sum::<i32>() as usize);
            }
        }

        #[test]
        fn sticky_moves_only_what_a_newcomer_needs(members in 1..8usize, a in 1..30, b in 0..30) {
            let partition_counts = partition_counts(&[a, b]);
            let before =
                Assignor::Sticky.assign(&vec![subscription("a b"); members], &partition_counts);
            let owning =
                |owned: &Vec<_>| MemberSubscription { owned: owned.clone(), ..subscription("a b") };
            let subscriptions =
                before.iter().map(owning).chain([subscription("a b")]).collect_vec();
            let after = Assignor::Sticky.assign(&subscriptions, &partition_counts);

            prop_assert_eq!(after.iter().flatten().unique().count(), (a + b) as usize);
            let (least, most) = after.iter().map(Vec::len).minmax().into_option().unwrap();
            prop_assert!(most - least <= 1);
            for (old, new) in before.iter().zip(&after) {
                prop_assert!(new.iter().all(|id| old.contains(id)));
            }
        }
    }
}
