//! Evens out the preferred leaders, by choosing which of a partition's replicas comes first.

use itertools::Itertools;

use super::counts::{self, Holdings, scattered};
use super::{Freedom, Partition};

/// `before` are the same partitions as they were before the plan.
pub fn even_out(brokers: usize, before: &[Partition], partitions: &mut [Partition]) {
    let leaders = partitions.iter().map(|it| it.replicas[0]).collect_vec();
    let mut led = vec![0; brokers];
    leaders.iter().for_each(|&broker| led[broker] += 1);
    let mut chosen = Leaders { before, partitions, leaders, led };
    counts::even_out(&mut chosen);
    for (leader, partition) in chosen.leaders.into_iter().zip(partitions) {
        partition.replicas.sort_by_key(|&broker| broker != leader);
    }
}

struct Leaders<'a> {
    before: &'a [Partition],
    partitions: &'a [Partition],
    leaders: Vec<usize>,
    /// How many partitions each broker leads.
    led: Vec<usize>,
}

impl Holdings for Leaders<'_> {
    fn brokers(&self) -> usize {
        self.led.len()
    }

    fn count(&self, broker: usize) -> usize {
        self.led[broker]
    }

    /// Partitions that get another leader anyway come first.
    fn offers(&self, broker: usize) -> Vec<usize> {
        let mut offers = self.leaders.iter().positions(|&it| it == broker).collect_vec();
        let is_unchanged =
            |partition: usize| self.before[partition].replicas.first() == Some(&broker);
        offers.sort_by_cached_key(|&it| (is_unchanged(it), scattered(it, broker)));
        offers
    }

    fn can_move(&self, partition: usize, from: usize, to: usize) -> bool {
        let Partition { replicas, freedom, .. } = &self.partitions[partition];
        self.leaders[partition] == from && *freedom != Freedom::Fixed && replicas.contains(&to)
    }

    fn apply(&mut self, partition: usize, from: usize, to: usize) {
        self.leaders[partition] = to;
        self.led[from] -= 1;
        self.led[to] += 1;
    }
}
