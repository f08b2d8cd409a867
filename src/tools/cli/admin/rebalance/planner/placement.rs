//! Which broker holds which replicas while a plan is being made, and which moves the racks allow.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use itertools::Itertools;

use super::counts::{Holdings, scattered};
use super::{Freedom, Partition};

#[derive(Clone)]
pub struct Placement<'a> {
    pub racks: &'a [usize],
    /// The partitions as they were before the plan.
    pub partitions: &'a [Partition],
    /// The number of brokers in each rack.
    pub rack_sizes: Vec<usize>,
    held: Vec<BTreeSet<Replica>>,
    bytes: Vec<i64>,
    copied: i64,
    /// For each broker and partition. The search asks millions of times about two brokers at a
    /// time, and their rows of this table and the next fit the processor's cache.
    cells: Vec<Vec<Cell>>,
    /// For each rack and partition, the number of replicas.
    in_racks: Vec<Vec<u16>>,
}

#[derive(Clone, Copy)]
struct Cell {
    is_held: bool,
    was_held: bool,
    freedom: Freedom,
}

/// Replicas are ordered by their size.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Replica {
    pub bytes: i64,
    pub partition: usize,
}

impl Partition {
    /// An empty partition counts as one byte, so that none is moved for nothing.
    pub(super) fn weight(&self) -> i64 {
        self.bytes as i64 + 1
    }
}

impl<'a> Placement<'a> {
    pub fn new(racks: &'a [usize], partitions: &'a [Partition]) -> Self {
        let mut rack_sizes = vec![0; racks.iter().max().map_or(0, |last| last + 1)];
        racks.iter().for_each(|&rack| rack_sizes[rack] += 1);
        let mut held = vec![Vec::new(); racks.len()];
        let empty = |it: &Partition| Cell { is_held: false, was_held: false, freedom: it.freedom };
        let mut cells = vec![partitions.iter().map(empty).collect_vec(); racks.len()];
        let mut in_racks = vec![vec![0; partitions.len()]; rack_sizes.len()];
        for (partition, it) in partitions.iter().enumerate() {
            for &broker in &it.replicas {
                cells[broker][partition] = Cell { is_held: true, was_held: true, ..empty(it) };
                in_racks[racks[broker]][partition] += 1;
                held[broker].push(Replica { bytes: it.weight(), partition });
            }
        }
        Self {
            racks,
            partitions,
            rack_sizes,
            bytes: held.iter().map(|all| all.iter().map(|it| it.bytes).sum()).collect(),
            held: held.into_iter().map(BTreeSet::from_iter).collect(),
            copied: 0,
            cells,
            in_racks,
        }
    }

    pub fn into_replicas(self) -> Vec<Vec<usize>> {
        let mut replicas = vec![Vec::new(); self.partitions.len()];
        for (broker, held) in self.held.iter().enumerate() {
            held.iter().for_each(|it| replicas[it.partition].push(broker));
        }
        replicas
    }

    pub fn held(&self, broker: usize) -> &BTreeSet<Replica> {
        &self.held[broker]
    }

    pub fn bytes(&self, broker: usize) -> i64 {
        self.bytes[broker]
    }

    /// The bytes that it takes to get here.
    pub fn copied(&self) -> i64 {
        self.copied
    }

    /// Whether the broker lacked the partition before the plan.
    pub fn is_copy(&self, partition: usize, broker: usize) -> bool {
        !self.cells[broker][partition].was_held
    }

    /// How many more copies of the partition the plan makes after this move: -1, 0 or 1.
    pub fn extra_copies(&self, partition: usize, from: usize, to: usize) -> i64 {
        i64::from(self.is_copy(partition, to)) - i64::from(self.is_copy(partition, from))
    }

    /// Gives each partition its number of replicas, spread over the racks, with the fewest copies.
    /// Returns whether any needed that.
    pub fn meet_factors_and_racks(&mut self) -> bool {
        let partitions = self.partitions;
        let unmet = (0..partitions.len()).filter(|&partition| !self.is_met(partition));
        // The largest go first, so that the small ones can level what they leave uneven.
        let unmet = unmet.sorted_by_key(|&it| Reverse(partitions[it].bytes)).collect_vec();
        for &partition in &unmet {
            let Partition { replicas: before, factor, .. } = &partitions[partition];
            before.iter().for_each(|&broker| self.remove(partition, broker));
            for _ in 0..*factor {
                let fewest = self.fewest_in_a_rack_with_room(partition);
                let fits = |&broker: &usize| {
                    !self.cells[broker][partition].is_held
                        && Some(self.in_rack(partition, self.racks[broker])) == fewest
                };
                let chosen = before.iter().copied().find(fits).or_else(|| {
                    (0..self.brokers())
                        .filter(fits)
                        .min_by_key(|&it| (self.count(it), self.bytes[it]))
                });
                self.add(partition, chosen.expect("the factor is at most the number of brokers"));
            }
        }
        !unmet.is_empty()
    }

    /// Whether a partition that has not been touched yet can stay as it is.
    fn is_met(&self, partition: usize) -> bool {
        let it @ Partition { replicas, .. } = &self.partitions[partition];
        let most = replicas.iter().map(|&id| self.in_rack(partition, self.racks[id])).max();
        let most = most.unwrap_or(0);
        let is_spread = || {
            most <= 1 || self.fewest_in_a_rack_with_room(partition).is_none_or(|it| most <= it + 1)
        };
        it.freedom == Freedom::Fixed || (replicas.len() == it.factor && is_spread())
    }

    fn in_rack(&self, partition: usize, rack: usize) -> usize {
        self.in_racks[rack][partition].into()
    }

    fn fewest_in_a_rack_with_room(&self, partition: usize) -> Option<usize> {
        let racks = self.rack_sizes.iter().enumerate();
        let counts = racks.map(|(rack, &size)| (self.in_rack(partition, rack), size));
        counts.filter(|(count, size)| count < size).map(|(count, _)| count).min()
    }

    fn add(&mut self, partition: usize, broker: usize) {
        let bytes = self.partitions[partition].weight();
        self.cells[broker][partition].is_held = true;
        self.in_racks[self.racks[broker]][partition] += 1;
        self.held[broker].insert(Replica { bytes, partition });
        self.bytes[broker] += bytes;
        self.copied += bytes * i64::from(self.is_copy(partition, broker));
    }

    fn remove(&mut self, partition: usize, broker: usize) {
        let bytes = self.partitions[partition].weight();
        self.cells[broker][partition].is_held = false;
        self.in_racks[self.racks[broker]][partition] -= 1;
        self.held[broker].remove(&Replica { bytes, partition });
        self.bytes[broker] -= bytes;
        self.copied -= bytes * i64::from(self.is_copy(partition, broker));
    }
}

impl Holdings for Placement<'_> {
    fn brokers(&self) -> usize {
        self.racks.len()
    }

    fn count(&self, broker: usize) -> usize {
        self.held[broker].len()
    }

    /// A copy that is only planned can go elsewhere for free, so those come first.
    fn offers(&self, broker: usize) -> Vec<usize> {
        let mut offers = self.held[broker].iter().map(|it| it.partition).collect_vec();
        offers.sort_by_cached_key(|&it| (!self.is_copy(it, broker), scattered(it, broker)));
        offers
    }

    fn can_move(&self, partition: usize, from: usize, to: usize) -> bool {
        let (giver, taker) = (self.cells[from][partition], self.cells[to][partition]);
        let (old, new) = (self.racks[from], self.racks[to]);
        giver.is_held
            && !taker.is_held
            // The partition is spread evenly, and stays so only if the racks trade their counts.
            && (old == new || self.in_rack(partition, old) > self.in_rack(partition, new))
            && match giver.freedom {
                Freedom::Any => true,
                Freedom::NoExtraCopies => self.extra_copies(partition, from, to) <= 0,
                Freedom::Fixed => false,
            }
    }

    fn apply(&mut self, partition: usize, from: usize, to: usize) {
        self.remove(partition, from);
        self.add(partition, to);
    }
}
