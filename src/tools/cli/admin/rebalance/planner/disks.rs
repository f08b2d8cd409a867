//! Brings each broker's bytes near its share with few copies, and keeps the counts as even as they
//! are.
//!
//! A broker's *excess* is how far its bytes lie outside a band around its share. The search lowers
//! one cost: the bytes copied, plus [`EXCESS_COST`] times the excess of all brokers. Its step is an
//! exchange of replicas between two brokers, which may also take back a copy that was planned.

use std::cmp::Reverse;
use std::collections::HashMap;

use itertools::Itertools;

use super::counts::Holdings;
use super::placement::{Placement, Replica};

/// A plan aims this close to each share. Disks that are within twice as much are left alone, so
/// that the writes of the next hour do not call for another plan.
const BAND_PERCENT: i64 = 5;
/// A difference that is smaller than this is not worth a move, however little a cluster holds.
const NARROWEST_BAND: i64 = 1_000_000;
/// The most bytes that are copied to remove one byte of excess. Without such a limit, two large
/// partitions of nearly one size would trade places to gain their difference.
pub const EXCESS_COST: i64 = 4;
/// An exchange must gain one part in this many of its replicas' bytes. Otherwise a new broker would
/// get only the topic whose partitions are slightly the smallest, and not a part of each.
const LEAST_GAIN: i64 = 64;
/// How many replicas of one kind are each tried with their best partner in a step.
const TRIED: usize = 6;
/// The most restarts of the search, and the work that they may take in all.
const RESTARTS: usize = 300;
const RESTART_WORK: usize = 1_500_000;

#[derive(Clone, Copy)]
struct Band {
    share: i64,
    width: i64,
}

impl Band {
    fn excess(self, bytes: i64) -> i64 {
        // Unlike `max`, this is inlined at the level of optimisation that the tools have.
        let beyond = (bytes - self.share).abs() - self.width;
        if beyond > 0 { beyond } else { 0 }
    }

    /// 1 above the band, 0 within it and -1 below it.
    fn side(self, bytes: i64) -> i64 {
        if self.excess(bytes) == 0 { 0 } else { (bytes - self.share).signum() }
    }
}

/// The bytes that each broker should hold.
pub struct Shares {
    bands: Vec<Band>,
    /// No placement costs less.
    least_cost: i64,
    /// Whether each rack has a set part of every partition, so that no replica can leave its rack.
    are_racks_closed: bool,
}

impl Shares {
    /// `placement` is the one before the plan.
    pub fn new(placement: &Placement) -> Self {
        let (total, limits) = rack_limits(placement);
        let of_racks = share_by_rack(&placement.rack_sizes, total, &limits);
        let are_racks_closed = limits.iter().all(|(least, most)| least == most);
        let band =
            |share: i64| Band { share, width: NARROWEST_BAND.max(share / 100 * BAND_PERCENT) };
        let bands = placement.racks.iter().map(|&rack| band(of_racks[rack])).collect_vec();
        let below = bands
            .iter()
            .enumerate()
            .map(|(broker, band)| (band.share - band.width - placement.bytes(broker)).max(0));
        let missing = (placement.partitions.iter())
            .map(|it| it.weight() * it.factor.saturating_sub(it.replicas.len()) as i64);
        Self { least_cost: below.sum::<i64>().max(missing.sum()), bands, are_racks_closed }
    }

    pub fn are_tolerated(&self, placement: &Placement) -> bool {
        let mut bands = self.bands.iter().enumerate();
        bands.all(|(broker, band)| band.excess(placement.bytes(broker)) <= band.width)
    }

    /// Exchanges reach only the nearest minimum, which with few partitions may be a poor one. So a
    /// small cluster is searched again and again, each time after a few random moves.
    pub fn improve<'a>(&self, mut best: Placement<'a>) -> Placement<'a> {
        self.descend(&mut best);
        let brokers = best.brokers();
        let replicas: usize = (0..brokers).map(|broker| best.count(broker)).sum();
        let work_of_one = brokers * (replicas + 100 * brokers);
        // The seed is fixed, so that the plan that is shown is the one that is executed.
        let mut random = fastrand::Rng::with_seed(0);
        let mut latest = None;
        for _ in 0..RESTARTS.min(RESTART_WORK / work_of_one.max(1)) {
            if self.is_good_enough(&best) {
                break;
            }
            let start = latest.get_or_insert_with(|| best.clone());
            let mut next = start.clone();
            for _ in 0..random.usize(1..=3) {
                disturb(&mut next, &mut random);
            }
            self.descend(&mut next);
            if self.cost(&next) < self.cost(&best) - best.copied() / 100 {
                best = next.clone();
            }
            if self.cost(&next) <= self.cost(start) {
                *start = next;
            }
        }
        best
    }

    pub fn excess(&self, bytes: impl Fn(usize) -> i64) -> i64 {
        self.bands.iter().enumerate().map(|(broker, band)| band.excess(bytes(broker))).sum()
    }

    fn cost(&self, placement: &Placement) -> i64 {
        placement.copied() + EXCESS_COST * self.excess(|broker| placement.bytes(broker))
    }

    fn is_good_enough(&self, placement: &Placement) -> bool {
        placement.copied() <= self.least_cost + self.least_cost / 100
            && self.cost(placement) == placement.copied()
    }

    /// Makes exchanges until a round of all pairs of brokers gains next to nothing.
    fn descend(&self, placement: &mut Placement) {
        let side = |it: &Placement, broker: usize| self.bands[broker].side(it.bytes(broker));
        let mut pairs = (0..placement.brokers()).array_combinations().collect_vec();
        if self.are_racks_closed {
            pairs.retain(|&[a, b]| placement.racks[a] == placement.racks[b]);
        }
        // The bytes that two brokers had when they last ran out of exchanges.
        let mut exhausted = HashMap::new();
        while !self.is_good_enough(placement) {
            let before = self.cost(placement);
            let surplus = |broker: usize| placement.bytes(broker) - self.bands[broker].share;
            pairs.sort_by_cached_key(|&[a, b]| Reverse((surplus(a) - surplus(b)).abs()));
            // A byte that goes from above a band to below one counts twice, so those go first.
            for &pair @ [a, b] in &pairs {
                self.exchange(placement, pair, &mut exhausted, |it| side(it, a) * side(it, b) < 0);
            }
            let can_return = can_return(placement);
            for &pair @ [a, b] in &pairs {
                if side(placement, a) != side(placement, b) || can_return[a][b] || can_return[b][a]
                {
                    self.exchange(placement, pair, &mut exhausted, |it| !self.is_good_enough(it));
                }
            }
            if before - self.cost(placement) <= placement.copied() / 200 {
                return;
            }
        }
    }

    /// Makes the best exchange between two brokers, for as long as one gains and `goes_on` holds.
    fn exchange(
        &self,
        placement: &mut Placement,
        brokers: [usize; 2],
        exhausted: &mut HashMap<[usize; 2], [i64; 2]>,
        goes_on: impl Fn(&Placement) -> bool,
    ) {
        let is_much_as = |then: &[i64; 2]| {
            let mut both = brokers.iter().zip(then);
            both.all(|(&it, then)| (placement.bytes(it) - then).abs() < self.bands[it].width / 5)
        };
        if !goes_on(placement) || exhausted.get(&brokers).is_some_and(is_much_as) {
            return;
        }
        let [a, b] = brokers;
        let mut offers = [Offers::new(placement, a, b), Offers::new(placement, b, a)];
        while goes_on(placement) {
            let forth = self.best_exchange(placement, &offers[0], &offers[1]);
            let back = self.best_exchange(placement, &offers[1], &offers[0]);
            let given = match (forth, back) {
                ((gain, given), (other, _)) if gain > 0 && gain >= other => given,
                (_, (gain, [of_b, of_a])) if gain > 0 => [of_a, of_b],
                _ => {
                    exhausted.insert(brokers, brokers.map(|it| placement.bytes(it)));
                    return;
                }
            };
            for (side, replica) in given.into_iter().enumerate() {
                let Some(replica) = replica else { continue };
                offers[side].remove(placement, replica);
                placement.apply(replica.partition, brokers[side], brokers[1 - side]);
                offers[1 - side].insert(placement, replica);
            }
        }
    }

    /// The greatest gain for one of a sample of `ours`, with what each side gives for it.
    fn best_exchange(
        &self,
        placement: &Placement,
        ours: &Offers,
        theirs: &Offers,
    ) -> (i64, [Option<Replica>; 2]) {
        let (from, to) = (ours.from, ours.to);
        let (giver, taker) = (self.bands[from], self.bands[to]);
        let (giver_has, taker_has) = (placement.bytes(from), placement.bytes(to));
        let excess = |net: i64| giver.excess(giver_has - net) + taker.excess(taker_has + net);
        let before = excess(0);
        let gain = |net: i64, copied: i64, handled: i64| {
            LEAST_GAIN * (EXCESS_COST * (before - excess(net)) - copied) - handled
        };
        let mut best = (0, [None, None]);
        let mut consider = |gain: i64, given| {
            if gain > best.0 {
                best = (gain, given);
            }
        };
        // A replica can go without one in return if the brokers thereby trade their counts.
        if placement.count(from) > placement.count(to) {
            for (copies, replicas) in ours.by_extra_copies() {
                let gain = |bytes| gain(bytes, copies * bytes, bytes);
                peak(replicas, gain).for_each(|it| consider(gain(it.bytes), [Some(it), None]));
            }
        }
        for (our_copies, replicas) in ours.by_extra_copies() {
            for given in sample(replicas) {
                for (their_copies, partners) in theirs.by_extra_copies() {
                    let gain = |taken: i64| {
                        let copied = our_copies * given.bytes + their_copies * taken;
                        gain(given.bytes - taken, copied, given.bytes + taken)
                    };
                    for taken in peak(partners, gain) {
                        consider(gain(taken.bytes), [Some(given), Some(taken)]);
                    }
                }
            }
        }
        best
    }
}

/// The replicas that one broker could give to another.
struct Offers {
    from: usize,
    to: usize,
    /// Those whose move saves a copy, those whose move is free, and those whose move costs a copy.
    /// Each list is sorted.
    kinds: [Vec<Replica>; 3],
}

impl Offers {
    fn new(placement: &Placement, from: usize, to: usize) -> Self {
        let mut offers = Self { from, to, kinds: Default::default() };
        for &replica in placement.held(from) {
            if placement.can_move(replica.partition, from, to) {
                offers.kind(placement, replica).push(replica);
            }
        }
        offers
    }

    fn by_extra_copies(&self) -> impl Iterator<Item = (i64, &[Replica])> {
        (-1..).zip(self.kinds.iter().map(Vec::as_slice)).filter(|(_, all)| !all.is_empty())
    }

    fn kind(&mut self, placement: &Placement, replica: Replica) -> &mut Vec<Replica> {
        let copies = placement.extra_copies(replica.partition, self.from, self.to);
        &mut self.kinds[(copies + 1) as usize]
    }

    fn insert(&mut self, placement: &Placement, replica: Replica) {
        if placement.can_move(replica.partition, self.from, self.to) {
            let kind = self.kind(placement, replica);
            kind.insert(kind.partition_point(|&it| it < replica), replica);
        }
    }

    fn remove(&mut self, placement: &Placement, replica: Replica) {
        let kind = self.kind(placement, replica);
        kind.remove(kind.partition_point(|&it| it < replica));
    }
}

/// The smallest, the largest, and a few evenly between.
fn sample(replicas: &[Replica]) -> impl Iterator<Item = Replica> {
    let taken = TRIED.min(replicas.len());
    (0..taken).map(move |nth| replicas[nth * (replicas.len() - 1) / (taken - 1).max(1)])
}

/// The replicas on either side of the size at which `gain` is greatest. As sizes grow, a gain first
/// rises and then falls.
fn peak(replicas: &[Replica], gain: impl Fn(i64) -> i64) -> impl Iterator<Item = Replica> {
    let falling = replicas.partition_point(|it| gain(it.bytes + 1) > gain(it.bytes));
    replicas[falling.saturating_sub(1)..replicas.len().min(falling + 1)].iter().copied()
}

/// For each two brokers, whether the first has a copy that the second had before the plan.
fn can_return(placement: &Placement) -> Vec<Vec<bool>> {
    let of_broker = |broker| {
        let mut to = vec![false; placement.brokers()];
        let held = placement.held(broker).iter().map(|it| it.partition);
        for partition in held.filter(|&it| placement.is_copy(it, broker)) {
            for &former in &placement.partitions[partition].replicas {
                to[former] |= placement.can_move(partition, broker, former);
            }
        }
        to
    };
    (0..placement.brokers()).map(of_broker).collect()
}

/// Passes random replicas along a few random brokers, so that the counts stay as even as they are.
fn disturb(placement: &mut Placement, random: &mut fastrand::Rng) {
    let mut chain = (0..placement.brokers()).collect_vec();
    random.shuffle(&mut chain);
    chain.truncate(random.usize(2..=4));
    let (first, last) = (chain[0], chain[chain.len() - 1]);
    if placement.count(first) != placement.count(last) + 1 || random.bool() {
        chain.push(first);
    }
    let mut made: Vec<(usize, usize, usize)> = Vec::new();
    for &[from, to] in chain.array_windows() {
        let held = placement.held(from).iter().map(|it| it.partition);
        let movable = held.filter(|&it| placement.can_move(it, from, to)).collect_vec();
        let Some(partition) = random.choice(movable) else {
            return made.iter().rev().for_each(|&(it, from, to)| placement.apply(it, to, from));
        };
        placement.apply(partition, from, to);
        made.push((partition, from, to));
    }
}

/// The bytes that are to be shared, and the least and the most of them that each rack can hold. A
/// rack must hold its part of every partition and may hold no more, however many brokers it has.
fn rack_limits(placement: &Placement) -> (i64, Vec<(i64, i64)>) {
    let sizes = &placement.rack_sizes;
    let mut by_factor = vec![0; placement.brokers() + 1];
    let largest = largest_that_fits(placement);
    placement.partitions.iter().for_each(|it| by_factor[it.factor] += it.weight().min(largest));
    let (mut total, mut limits) = (0, vec![(0, 0); sizes.len()]);
    for (factor, &bytes) in by_factor.iter().enumerate().filter(|(_, bytes)| **bytes > 0) {
        let room = |each: usize| sizes.iter().map(|&size| size.min(each)).sum::<usize>();
        let in_each = (0..=factor).rfind(|&each| room(each) <= factor).unwrap_or(0);
        let in_some = in_each + usize::from(room(in_each) < factor);
        for ((least, most), &size) in limits.iter_mut().zip(sizes) {
            *least += bytes * size.min(in_each) as i64;
            *most += bytes * size.min(in_some) as i64;
        }
        total += bytes * factor as i64;
    }
    (total, limits)
}

/// The share of a broker in each rack, which is the same as far as the racks' limits allow.
fn share_by_rack(sizes: &[usize], total: i64, limits: &[(i64, i64)]) -> Vec<i64> {
    let of_racks = |level: i64| {
        let racks = limits.iter().zip(sizes);
        racks.map(move |(&(least, most), &size)| (level * size as i64).clamp(least, most))
    };
    let (mut low, mut high) = (0, total);
    while low < high {
        let level = low.midpoint(high);
        (low, high) =
            if of_racks(level).sum::<i64>() < total { (level + 1, high) } else { (low, level) };
    }
    of_racks(low).zip(sizes).map(|(bytes, &size)| bytes / size.max(1) as i64).collect()
}

/// A replica that is larger than a share fills its broker, and what it has beyond that cannot be
/// shared. This is the share that the other brokers are then left with.
fn largest_that_fits(placement: &Placement) -> i64 {
    let replicas = placement.partitions.iter().map(|it| (it.weight(), it.factor as i64));
    let mut bytes: i64 = replicas.clone().map(|(size, factor)| size * factor).sum();
    let mut brokers = placement.brokers() as i64;
    for (size, factor) in replicas.k_largest(placement.brokers()) {
        if size * brokers <= bytes || factor >= brokers {
            return size.max(bytes / brokers);
        }
        (bytes, brokers) = (bytes - size * factor, brokers - factor);
    }
    // Every replica can have a broker of its own, and nothing is left to share.
    1
}
