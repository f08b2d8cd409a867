use std::ops::Range;

use itertools::Itertools;
use proptest::prelude::*;

use super::disks::{EXCESS_COST, Shares};
use super::placement::Placement;
use super::*;

const MB: u64 = 1_000_000;

#[derive(Clone, Debug)]
struct Cluster {
    racks: Vec<usize>,
    partitions: Vec<Partition>,
}

impl Cluster {
    /// Partitions of these sizes, placed in turn on the first `filled` brokers.
    fn in_turn(racks: Vec<usize>, filled: usize, factor: usize, sizes: Vec<u64>) -> Self {
        let partition = |(number, bytes)| {
            let replicas = (number..number + factor).map(|it| it % filled).collect();
            Partition { replicas, factor, bytes, freedom: Freedom::Any }
        };
        Self { racks, partitions: sizes.into_iter().enumerate().map(partition).collect() }
    }

    fn without_last_broker(mut self) -> Self {
        self.racks.pop();
        self.partitions.iter_mut().for_each(|it| it.replicas.retain(|&id| id < self.racks.len()));
        self
    }

    fn plan(&self) -> Vec<Vec<usize>> {
        plan(&self.racks, &self.partitions)
    }

    fn after(&self, placed: &[Vec<usize>]) -> Self {
        let moved = |(it, replicas): (&Partition, &Vec<usize>)| Partition {
            replicas: replicas.clone(),
            ..it.clone()
        };
        let partitions = self.partitions.iter().zip(placed).map(moved).collect();
        Self { racks: self.racks.clone(), partitions }
    }

    fn copied(&self, placed: &[Vec<usize>]) -> u64 {
        let copies = |(it, replicas): (&Partition, &Vec<usize>)| {
            it.bytes * replicas.iter().filter(|id| !it.replicas.contains(id)).count() as u64
        };
        self.partitions.iter().zip(placed).map(copies).sum()
    }

    fn per_broker(&self, placed: &[Vec<usize>], amount: fn(&Partition) -> u64) -> Vec<u64> {
        let mut sums = vec![0; self.racks.len()];
        for (partition, replicas) in self.partitions.iter().zip(placed) {
            replicas.iter().for_each(|&broker| sums[broker] += amount(partition));
        }
        sums
    }

    fn bytes(&self, placed: &[Vec<usize>]) -> Vec<u64> {
        self.per_broker(placed, |it| it.bytes)
    }

    fn counts(&self, placed: &[Vec<usize>]) -> Vec<u64> {
        self.per_broker(placed, |_| 1)
    }

    fn leaders(&self, placed: &[Vec<usize>]) -> Vec<u64> {
        self.counts(&placed.iter().map(|it| vec![it[0]]).collect_vec())
    }

    /// Every sorted set of brokers that the first goal allows, found by trying them all.
    fn choices(&self, partition: &Partition) -> Vec<Vec<usize>> {
        if partition.freedom == Freedom::Fixed {
            return vec![partition.replicas.iter().copied().sorted().collect()];
        }
        let sets = (0..self.racks.len()).combinations(partition.factor);
        let in_racks = |set: &Vec<usize>| set.iter().counts_by(|&id| self.racks[id]).into_values();
        let spread = sets.min_set_by_key(|set| unevenness(in_racks(set).map(|it| it as u64)));
        spread.into_iter().min_set_by_key(|set| {
            let copies = set.iter().filter(|id| !partition.replicas.contains(id)).count();
            if partition.freedom == Freedom::NoExtraCopies { copies } else { 0 }
        })
    }

    /// Every placement that meets the first two goals.
    fn most_even(&self) -> Vec<Vec<Vec<usize>>> {
        let all = self.partitions.iter().map(|it| self.choices(it)).multi_cartesian_product();
        all.min_set_by_key(|placed| unevenness(self.counts(placed)))
    }
}

/// The sum of squares, which is least when numbers with a given sum are as even as they can be.
fn unevenness(numbers: impl IntoIterator<Item = u64>) -> u64 {
    numbers.into_iter().map(|it| it * it).sum()
}

fn spread(numbers: Vec<u64>) -> u64 {
    numbers.iter().max().unwrap() - numbers.iter().min().unwrap()
}

/// Any replicas on any brokers, some missing as in a drain, and at times with a change of factor.
fn clusters(brokers: Range<usize>, partitions: Range<usize>) -> impl Strategy<Value = Cluster> {
    (brokers, partitions, 1..4_usize, any::<u64>()).prop_map(
        |(brokers, partitions, racks, seed)| {
            let mut random = fastrand::Rng::with_seed(seed);
            let (filled, is_resized) = (random.usize(1..=brokers), random.u8(..4) == 0);
            let racks = (0..brokers).map(|_| random.usize(..racks)).collect();
            let partition = |_| {
                let mut replicas = (0..filled).collect_vec();
                random.shuffle(&mut replicas);
                replicas.truncate(random.usize(1..=3));
                let bytes = [0, random.u64(..100 * MB), random.u64(..1000 * MB)][random.usize(..3)];
                let (freedom, factor) = match (is_resized, random.u8(..4)) {
                    (true, 0) => (Freedom::Fixed, replicas.len()),
                    (true, _) => (Freedom::NoExtraCopies, random.usize(1..=brokers.min(3))),
                    (false, 0) => {
                        replicas.pop();
                        (Freedom::Any, replicas.len() + 1)
                    }
                    (false, _) => (Freedom::Any, replicas.len()),
                };
                Partition { replicas, factor, bytes, freedom }
            };
            Cluster { racks, partitions: (0..partitions).map(partition).collect() }
        },
    )
}

/// Sizes from a megabyte to a gigabyte, of which most are small.
fn skewed(count: usize, seed: u64) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| (MB as f64 * 1000_f64.powf(random.f64())) as u64).collect()
}

/// The search for few bytes may miss now and then, so its cases are the same in every run.
fn cases(cases: u32) -> ProptestConfig {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn a_small_plan_is_as_even_as_any_and_costs_at_most_a_tenth_more_than_the_best(
        cluster in clusters(1..5, 1..6),
    ) {
        let (placed, candidates) = (cluster.plan(), cluster.most_even());
        let sorted = placed.iter().map(|it| it.iter().copied().sorted().collect_vec());
        prop_assert!(candidates.contains(&sorted.collect()));

        let orders = cluster.partitions.iter().zip(&placed).map(|(partition, replicas)| {
            let is_fixed = partition.freedom == Freedom::Fixed;
            let may_lead = if is_fixed { &partition.replicas[..1] } else { replicas };
            may_lead.iter().map(|&id| vec![id])
        });
        let best = orders.multi_cartesian_product().map(|it| unevenness(cluster.counts(&it))).min();
        prop_assert_eq!(Some(unevenness(cluster.leaders(&placed))), best);

        let before = Placement::new(&cluster.racks, &cluster.partitions);
        let shares = Shares::new(&before);
        let cost = |placed: &Vec<Vec<usize>>| {
            let bytes = cluster.bytes(placed);
            cluster.copied(placed) as i64 + EXCESS_COST * shares.excess(|it| bytes[it] as i64)
        };
        let least = candidates.iter().map(cost).min().unwrap();
        let is_left_alone = cluster.copied(&placed) == 0 && shares.are_tolerated(&before);
        prop_assert!(is_left_alone || cost(&placed) <= least + least / 10, "{placed:?} {least}");
    }
}

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn a_plan_keeps_the_rules_and_a_second_changes_nothing(cluster in clusters(2..9, 10..80)) {
        let placed = cluster.plan();
        for (partition, replicas) in cluster.partitions.iter().zip(&placed) {
            let sorted = replicas.iter().copied().sorted().collect();
            prop_assert!(cluster.choices(partition).contains(&sorted));
        }
        prop_assert_eq!(cluster.after(&placed).plan(), placed);
    }

    #[test]
    fn new_brokers_are_filled_with_at_most_a_tenth_more_than_they_need(
        (old, added, factor, count, seed)
            in (3..8_usize, 1..5_usize, 1..4_usize, 300..900_usize, any::<u64>()),
    ) {
        let cluster = Cluster::in_turn(vec![0; old + added], old, factor, skewed(count, seed));
        let placed = cluster.plan();
        prop_assert!(spread(cluster.counts(&placed)) <= 1 && spread(cluster.leaders(&placed)) <= 1);
        let bytes = cluster.bytes(&placed);
        let mean = bytes.iter().sum::<u64>() / bytes.len() as u64;
        prop_assert!(bytes.iter().all(|it| it.abs_diff(mean) <= mean * 6 / 100), "{bytes:?}");
        // Each new broker has to get 95 % of the mean, from wherever.
        let least = added as u64 * mean * 95 / 100;
        prop_assert!(cluster.copied(&placed) <= least + least / 10);
    }

    #[test]
    fn a_drain_copies_at_most_a_tenth_more_than_the_broker_holds(
        (brokers, factor, count, seed) in (4..9_usize, 1..4_usize, 600..1200_usize, any::<u64>()),
    ) {
        let uneven = Cluster::in_turn(vec![0; brokers], brokers, factor, skewed(count, seed));
        let even = uneven.plan();
        let cluster = uneven.after(&even).without_last_broker();
        let placed = cluster.plan();
        prop_assert!(spread(cluster.counts(&placed)) <= 1 && spread(cluster.leaders(&placed)) <= 1);
        let least = uneven.bytes(&even)[brokers - 1];
        prop_assert!(cluster.copied(&placed) <= least + least / 10);
    }
}

#[test]
fn a_drain_of_equal_partitions_moves_only_the_replicas_of_that_broker() {
    let cluster = Cluster::in_turn(vec![0; 4], 4, 1, vec![100 * MB; 32]).without_last_broker();
    assert_eq!(cluster.copied(&cluster.plan()), 8 * 100 * MB);
}

#[test]
fn uneven_leaders_cost_no_bytes() {
    let mut cluster = Cluster::in_turn(vec![0; 3], 3, 3, skewed(30, 0));
    cluster.partitions.iter_mut().for_each(|it| it.replicas.sort_unstable());
    let placed = cluster.plan();
    assert_eq!((cluster.copied(&placed), cluster.leaders(&placed)), (0, vec![10; 3]));
    assert_eq!(placed.iter().filter(|it| **it == [0, 1, 2]).count(), 10);
}

#[test]
fn uneven_disks_trade_large_replicas_for_small_ones() {
    let sizes = (0..40).map(|number| if number % 2 == 0 { 100 * MB } else { 0 }).collect();
    let cluster = Cluster::in_turn(vec![0; 2], 2, 1, sizes);
    let placed = cluster.plan();
    assert_eq!(
        (cluster.bytes(&placed), cluster.counts(&placed)),
        (vec![1000 * MB; 2], vec![20; 2])
    );
    assert_eq!(cluster.copied(&placed), 1000 * MB);
}

#[test]
fn disks_that_have_drifted_a_little_are_left_alone() {
    let sizes =
        |large| (0..40).map(move |it| if it % 4 == 0 { large * MB } else { 10 * MB }).collect();
    let copied = |large| {
        let mut cluster = Cluster::in_turn(vec![0; 2], 2, 1, sizes(large));
        // With an empty partition to give in return, an exchange would pay.
        cluster.partitions[1].bytes = 0;
        cluster.copied(&cluster.plan())
    };
    assert_eq!(copied(13), 0);
    assert!(copied(30) > 0);
}

#[test]
fn a_new_broker_gets_a_part_of_every_topic() {
    let sizes = [0, 100 * MB, 101 * MB, 500 * MB].map(|bytes| vec![bytes; 60]).concat();
    let placed = Cluster::in_turn(vec![0; 4], 3, 2, sizes).plan();
    for topic in placed.chunks(60) {
        let taken = topic.iter().filter(|replicas| replicas.contains(&3)).count();
        assert!((20..=40).contains(&taken), "{taken}");
    }
}

#[test]
fn a_rack_of_one_broker_holds_everything_and_the_other_racks_are_even_within() {
    let cluster = Cluster::in_turn(vec![0, 1, 2, 1, 2, 2], 3, 3, skewed(600, 1));
    let placed = cluster.plan();
    assert_eq!(cluster.counts(&placed), [600, 300, 200, 300, 200, 200]);
    let bytes = cluster.bytes(&placed);
    for (held, part) in bytes.iter().zip([1, 2, 3, 2, 3, 3]) {
        assert!(held.abs_diff(bytes[0] / part) <= bytes[0] / part * 6 / 100, "{bytes:?}");
    }
}
