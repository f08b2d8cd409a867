//! Keeps counters for the busiest of any number of names, and one sum for all the others.
//!
//! Everything is counted exactly, and handed in from time to time. Only then is it decided whose
//! it is to show, so a name that has just become the busiest shows at the next scrape, with all
//! that it did since the last. Every counter that is shown only rises.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::{Duration, Instant};

use itertools::Itertools;

/// How fast a name's earlier load stops counting for its rank.
const HALF_LIFE: Duration = Duration::from_secs(60);
/// The most names that displace others at one time. Each makes new series in Prometheus, so a
/// client that keeps inventing names must not replace all of them at every scrape.
const MOST_DISPLACED: usize = 10;

pub struct Ranking<K, const N: usize> {
    capacity: usize,
    /// How much load some counts stand for.
    weigh: fn(&[u64; N]) -> u64,
    rows: HashMap<K, Row<N>>,
    others: [u64; N],
    updated_at: Instant,
}

struct Row<const N: usize> {
    totals: [u64; N],
    /// A moving average of the load per second.
    average: f64,
    /// The average, or the latest load per second if that is higher.
    rank: f64,
    active_at: Instant,
}

pub fn add<const N: usize>(sum: &mut [u64; N], counts: &[u64; N]) {
    sum.iter_mut().zip(counts).for_each(|(sum, count)| *sum = sum.wrapping_add(*count));
}

impl<K: Clone + Eq + Hash, const N: usize> Ranking<K, N> {
    pub fn new(capacity: usize, weigh: fn(&[u64; N]) -> u64, now: Instant) -> Self {
        Self { capacity, weigh, rows: HashMap::new(), others: [0; N], updated_at: now }
    }

    /// Takes in what each name has done since the last update.
    pub fn update(&mut self, mut counted: HashMap<K, [u64; N]>, now: Instant) {
        let elapsed = now.saturating_duration_since(self.updated_at).as_secs_f64().max(1e-3);
        let (kept, weigh) = (0.5_f64.powf(elapsed / HALF_LIFE.as_secs_f64()), self.weigh);
        self.updated_at = now;
        let advance = |row: &mut Row<N>, counts: &[u64; N]| {
            let load = weigh(counts) as f64;
            add(&mut row.totals, counts);
            row.average = row.average * kept + (1.0 - kept) * load / elapsed;
            // Two scrapes at nearly the same time must not make one request look like a flood.
            row.rank = row.average.max(load / elapsed.max(1.0));
            row.active_at = if load > 0.0 { now } else { row.active_at };
        };
        for (name, row) in &mut self.rows {
            advance(row, &counted.remove(name).unwrap_or([0; N]));
        }

        let mut displaced = 0;
        let busiest_first =
            counted.into_iter().sorted_unstable_by_key(|(_, it)| std::cmp::Reverse(weigh(it)));
        for (name, counts) in busiest_first {
            let mut row = Row { totals: [0; N], average: 0.0, rank: 0.0, active_at: now };
            advance(&mut row, &counts);
            if self.rows.len() == self.capacity && displaced < MOST_DISPLACED {
                let least = self.rows.iter().min_by(|(_, a), (_, b)| a.rank.total_cmp(&b.rank));
                match least.filter(|(_, least)| least.rank < row.rank).map(|it| it.0.clone()) {
                    Some(least) => {
                        self.rows.remove(&least);
                        displaced += 1;
                    }
                    // Those that follow are less busy still.
                    None => displaced = MOST_DISPLACED,
                }
            }
            if self.rows.len() < self.capacity {
                self.rows.insert(name, row);
            } else {
                add(&mut self.others, &counts);
            }
        }
    }

    /// `keep` is told for how long the name has done nothing.
    pub fn retain(&mut self, keep: impl Fn(&K, Duration) -> bool) {
        self.rows.retain(|name, row| keep(name, self.updated_at - row.active_at));
    }

    /// The names that are shown, in order, and then `None` for the others if there have been any.
    pub fn rows(&self) -> Vec<(Option<K>, [u64; N])>
    where
        K: Ord,
    {
        let named = self.rows.iter().map(|(name, row)| (Some(name.clone()), row.totals));
        let others = (self.others != [0; N]).then_some((None, self.others));
        named.sorted_unstable().chain(others).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn ranking(now: Instant) -> Ranking<u32, 1> {
        Ranking::new(20, |&[count]| count, now)
    }

    fn each(names: std::ops::Range<u32>, count: u64) -> HashMap<u32, [u64; 1]> {
        names.map(|name| (name, [count])).collect()
    }

    #[test]
    fn a_new_flood_shows_at_once_beside_names_that_were_busy_for_a_day() {
        let start = Instant::now();
        let (mut ranking, day_later) = (ranking(start), start + 86_400 * SECOND);
        ranking.update(each(0..5000, 86_400 * 100), day_later);

        let mut counted = each(0..5000, 100);
        counted.insert(9999, [150]);
        ranking.update(counted, day_later + SECOND);

        assert!(ranking.rows().contains(&(Some(9999), [150])));
        assert_eq!(ranking.rows().len(), 21);
    }

    #[test]
    fn what_is_not_shown_by_name_is_in_the_sum_of_the_others() {
        let now = Instant::now();
        let mut ranking = ranking(now);
        ranking.update(each(0..5000, 3), now + SECOND);
        assert_eq!(ranking.rows().iter().map(|(_, [count])| count).sum::<u64>(), 15_000);
    }

    #[test]
    fn invented_names_replace_only_some_at_a_time_and_never_a_busier_one() {
        let now = Instant::now();
        let mut ranking = ranking(now);
        let names = |ranking: &Ranking<u32, 1>| ranking.rows().into_iter().filter_map(|it| it.0);
        for round in 1..50 {
            let invented = round * 1000..(round + 1) * 1000;
            let mut counted = each(invented.clone(), 1);
            counted.insert(0, [2]);
            ranking.update(counted, now + round * SECOND);
            let new = names(&ranking).filter(|name| invented.contains(name)).count();
            assert_eq!(new, if round == 1 { 19 } else { MOST_DISPLACED });
            assert_eq!(ranking.rows()[0], (Some(0), [2 * u64::from(round)]));
        }
    }
}
