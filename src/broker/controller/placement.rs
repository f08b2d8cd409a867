//! Assigns the replicas of new partitions to brokers: leaders round-robin, and each partition's
//! replicas across as many racks as possible.

use std::collections::BTreeMap;
use std::ops::Range;

use zurau_wire::ids::{BrokerId, BrokerInfo};
use zurau_zk::TopicAssignment;

/// What to do when only some brokers have a `broker.rack`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Racks {
    /// Fail with [`PlacementError::MissingRack`].
    Required,
    /// Place as if none had one.
    IfAllHaveOne,
    /// Never look at racks.
    Ignored,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlacementError {
    #[error("Replication factor must be larger than 0.")]
    NoReplicas,
    #[error("Replication factor: {wanted} larger than available brokers: {brokers}.")]
    TooFewBrokers { wanted: usize, brokers: usize },
    #[error(
        "Not all brokers have rack information: broker {0} has no broker.rack. Set it, assign the \
         replicas by hand, or use --disable-rack-aware with --zookeeper."
    )]
    MissingRack(BrokerId),
}

/// The brokers in a circle, in which neighbours are in different racks as far as that is possible.
pub struct Ring<'a> {
    entries: Vec<RingEntry<'a>>,
}

#[derive(Clone, Copy)]
struct RingEntry<'a> {
    broker: BrokerId,
    rack: Option<&'a str>,
}

impl<'a> Ring<'a> {
    pub fn new(brokers: &'a [BrokerInfo], racks: Racks) -> Result<Self, PlacementError> {
        let some_have_one = brokers.iter().any(|broker| broker.rack.is_some());
        let use_racks = match (racks, brokers.iter().find(|broker| broker.rack.is_none())) {
            (Racks::Required, Some(bare)) if some_have_one => {
                return Err(PlacementError::MissingRack(bare.id));
            }
            (_, bare) => racks != Racks::Ignored && bare.is_none(),
        };
        let mut by_rack: BTreeMap<Option<&str>, Vec<BrokerId>> = BTreeMap::new();
        for broker in brokers {
            let rack = broker.rack.as_deref().filter(|_| use_racks);
            by_rack.entry(rack).or_default().push(broker.id);
        }
        let mut entries = Vec::new();
        for (rack, mut members) in by_rack {
            members.sort_unstable();
            entries
                .extend(members.into_iter().map(|broker| RingEntry { broker, rack }).enumerate());
        }
        // The first broker of each rack, then the second of each, and so on.
        entries.sort_by_key(|&(turn, _)| turn);
        Ok(Self { entries: entries.into_iter().map(|(_, entry)| entry).collect() })
    }

    /// The `start` at which this broker leads partition 0, so that a topic grows as it began.
    pub fn position_of(&self, broker: BrokerId) -> usize {
        self.entries.iter().position(|entry| entry.broker == broker).unwrap_or(0)
    }

    /// Places the partitions. A random `start` keeps small topics from piling up on one broker.
    pub fn assign(
        &self,
        partitions: Range<i32>,
        replication_factor: i32,
        start: usize,
    ) -> Result<TopicAssignment, PlacementError> {
        let brokers = self.entries.len();
        let wanted = usize::try_from(replication_factor).unwrap_or(0);
        if wanted == 0 {
            return Err(PlacementError::NoReplicas);
        } else if wanted > brokers {
            return Err(PlacementError::TooFewBrokers { wanted, brokers });
        }
        let start = start % (brokers * brokers);
        let place = |partition: i32| {
            let (lap, step) = (partition as usize / brokers, partition as usize % brokers);
            self.replicas((start + step) % brokers, start / brokers + lap, wanted).into()
        };
        Ok(partitions.map(|partition| (partition, place(partition))).collect())
    }

    /// The replicas of one partition, leader first. `lap` counts the trips round the ring. Each lap
    /// puts the followers further from the leader, so that the partitions of a failed broker are
    /// spread over all the others.
    fn replicas(&self, leader: usize, lap: usize, wanted: usize) -> Vec<BrokerId> {
        let brokers = self.entries.len();
        let distances = (0..brokers - 1).map(|nth| 1 + (lap + nth) % (brokers - 1));
        let mut others: Vec<RingEntry> =
            distances.map(|it| self.entries[(leader + it) % brokers]).collect();
        let mut chosen = vec![self.entries[leader]];
        while chosen.len() < wanted {
            let in_same_rack =
                |entry: &RingEntry| chosen.iter().filter(|it| it.rack == entry.rack).count();
            let emptiest = (0..others.len()).min_by_key(|&index| in_same_rack(&others[index]));
            chosen.extend(emptiest.map(|index| others.remove(index)));
        }
        chosen.into_iter().map(|entry| entry.broker).collect()
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    /// Broker N is in the rack named by the Nth letter; a dash is no rack.
    fn brokers(racks: &str) -> Vec<BrokerInfo> {
        let broker = |(id, rack): (i32, char)| BrokerInfo {
            id: BrokerId(id),
            endpoints: Vec::new(),
            rack: (rack != '-').then(|| rack.to_string()),
        };
        (0..).zip(racks.chars()).map(broker).collect()
    }

    fn place(racks: &str, partitions: i32, replicas: i32, start: usize) -> Vec<Vec<BrokerId>> {
        let brokers = brokers(racks);
        let ring = Ring::new(&brokers, Racks::Required).unwrap();
        let assignment = ring.assign(0..partitions, replicas, start).unwrap();
        assignment.into_values().map(|partition| partition.replicas).collect()
    }

    #[test]
    fn every_broker_leads_and_follows_equally() {
        for (racks, start) in ["------", "aabbcc", "abcabc"].into_iter().cartesian_product(0..40) {
            let partitions = place(racks, 30, 3, start);
            let leaders = partitions.iter().counts_by(|replicas| replicas[0]);
            let replicas = partitions.iter().flatten().counts();
            assert!(leaders.values().all(|&count| count == 5), "{racks} {leaders:?}");
            assert!(replicas.values().all(|&count| count == 15), "{racks} {replicas:?}");
        }
    }

    #[test]
    fn a_partition_is_in_as_many_racks_as_it_can_be() {
        for (racks, wanted, spanned) in [("aaaabc", 3, 3), ("aaabbb", 4, 2), ("abbbcd", 2, 2)] {
            for replicas in place(racks, 60, wanted, 7) {
                let in_racks = replicas.iter().map(|id| racks.as_bytes()[id.0 as usize]);
                assert_eq!(in_racks.unique().count(), spanned, "{racks} {replicas:?}");
                assert_eq!(replicas.iter().unique().count(), wanted as usize);
            }
        }
    }

    #[test]
    fn the_partitions_of_a_failed_broker_pass_to_all_the_others() {
        let partitions = place("-----", 20, 2, 0);
        let led = partitions.iter().filter(|replicas| replicas[0] == BrokerId(0));
        assert_eq!(led.map(|replicas| replicas[1]).unique().count(), 4);
    }

    #[test]
    fn a_broker_without_a_rack_among_racked_ones_is_named() {
        let mixed = brokers("a-b");
        let refusal = Ring::new(&mixed, Racks::Required).err();
        assert_eq!(refusal, Some(PlacementError::MissingRack(BrokerId(1))));
        assert!(Ring::new(&mixed, Racks::IfAllHaveOne).is_ok());
    }
}
