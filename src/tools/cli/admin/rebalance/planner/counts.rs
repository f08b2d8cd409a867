//! Evens out how many replicas, or how many leaders, each broker has.
//!
//! One goes from the fullest broker to the emptiest that it can reach, if need be along a chain in
//! which each broker between passes another on. When no chain leads to a broker with two fewer, no
//! placement is more even. This is the method of augmenting paths, as for a maximum flow.

use std::cmp::Reverse;
use std::collections::VecDeque;

/// Something that brokers hold for partitions, and can pass to each other.
pub trait Holdings {
    fn brokers(&self) -> usize;
    fn count(&self, broker: usize) -> usize;
    /// The broker's partitions, in the order in which it should give them up.
    fn offers(&self, broker: usize) -> Vec<usize>;
    fn can_move(&self, partition: usize, from: usize, to: usize) -> bool;
    fn apply(&mut self, partition: usize, from: usize, to: usize);
}

/// A key by which any first few of a broker's partitions are a fair sample of its topics, and
/// other ones than those of the next broker. Multiples of the golden ratio lie evenly on a circle.
pub fn scattered(partition: usize, broker: usize) -> u32 {
    let start = (broker as u32).wrapping_mul(0x6A09_E667);
    (partition as u32).wrapping_mul(0x9E37_79B9).wrapping_add(start)
}

/// Returns whether anything moved.
pub fn even_out(holdings: &mut impl Holdings) -> bool {
    let mut has_changed = false;
    while Pass::new(holdings.brokers()).run(holdings) {
        has_changed = true;
    }
    has_changed
}

#[derive(Clone, Copy)]
struct Hop {
    partition: usize,
    from: usize,
    to: usize,
}

/// A pass looks at each offer once for each taker. So it misses the moves that its own moves make
/// possible, and only a pass that finds nothing proves that nothing is left.
struct Pass {
    offers: Vec<Option<Vec<usize>>>,
    /// For each giver and taker, the next offer to look at. It is `None` after the last.
    cursors: Vec<Vec<Option<usize>>>,
}

impl Pass {
    fn new(brokers: usize) -> Self {
        Self { offers: vec![None; brokers], cursors: vec![vec![Some(0); brokers]; brokers] }
    }

    fn run(mut self, holdings: &mut impl Holdings) -> bool {
        let mut givers: Vec<_> = (0..holdings.brokers()).collect();
        let mut has_changed = false;
        while let Some(&giver) = givers.iter().min_by_key(|&&it| Reverse(holdings.count(it))) {
            match self.chain_from(holdings, giver) {
                Some(chain) if apply_all(holdings, &chain) => has_changed = true,
                _ => givers.retain(|&it| it != giver),
            }
        }
        has_changed
    }

    /// A shortest chain to a broker that has at least two fewer.
    fn chain_from(&mut self, holdings: &impl Holdings, giver: usize) -> Option<Vec<Hop>> {
        let brokers = 0..holdings.brokers();
        let is_taker = |broker: usize| holdings.count(broker) + 2 <= holdings.count(giver);
        if !brokers.clone().any(is_taker) {
            return None;
        }
        let mut reached_by: Vec<Option<Hop>> = vec![None; brokers.len()];
        let mut queue = VecDeque::from([giver]);
        while let Some(from) = queue.pop_front() {
            while let Some(to) = (brokers.clone())
                .filter(|&to| self.cursors[from][to].is_some() && is_taker(to))
                .min_by_key(|&to| holdings.count(to))
            {
                if let Some(last) = self.hop(holdings, from, to) {
                    return Some(
                        std::iter::successors(Some(last), |it| reached_by[it.from]).collect(),
                    );
                }
            }
            for to in brokers.clone().filter(|&to| to != giver && to != from) {
                if reached_by[to].is_none() {
                    reached_by[to] = self.hop(holdings, from, to);
                    queue.extend(reached_by[to].map(|_| to));
                }
            }
        }
        None
    }

    fn hop(&mut self, holdings: &impl Holdings, from: usize, to: usize) -> Option<Hop> {
        let offers = self.offers[from].get_or_insert_with(|| holdings.offers(from));
        let cursor = &mut self.cursors[from][to];
        *cursor = ((*cursor)?..offers.len()).find(|&at| holdings.can_move(offers[at], from, to));
        Some(Hop { partition: offers[(*cursor)?], from, to })
    }
}

/// Makes all of the hops or none. Two hops of one partition may rule each other out, but only if
/// the pass has missed a shorter chain, which the next pass then finds.
fn apply_all(holdings: &mut impl Holdings, chain: &[Hop]) -> bool {
    for (done, hop) in chain.iter().enumerate() {
        if !holdings.can_move(hop.partition, hop.from, hop.to) {
            chain[..done].iter().rev().for_each(|it| holdings.apply(it.partition, it.to, it.from));
            return false;
        }
        holdings.apply(hop.partition, hop.from, hop.to);
    }
    true
}
