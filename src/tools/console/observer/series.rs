//! The last few minutes of a figure, for a chart.

use std::collections::VecDeque;

use serde::Serialize;
use zurau_wire::clock::now_ms;

const KEPT: usize = 300;
/// About five seconds, which is how often a consumer commits by default.
const WINDOW: usize = 5;

/// Pairs of a time and a value, oldest first.
#[derive(Clone, Default, Serialize)]
pub struct Series(VecDeque<(i64, i64)>);

impl Series {
    pub fn push(&mut self, value: i64) {
        if self.0.len() == KEPT {
            self.0.pop_front();
        }
        self.0.push_back((now_ms(), value));
    }

    pub fn latest(&self, count: usize) -> Self {
        Self(self.0.range(self.0.len().saturating_sub(count)..).copied().collect())
    }

    /// Whether the minimum has risen over three windows, to above the first window's maximum. The
    /// sawtooth lag of a consumer that keeps up does not count.
    pub fn keeps_growing(&self) -> bool {
        let values: Vec<_> = self.latest(3 * WINDOW).0.iter().map(|&(_, value)| value).collect();
        let [first, second, third] = values.as_chunks::<WINDOW>().0 else { return false };
        let floors = [first, second, third].map(|stretch| stretch.iter().min());
        floors[0] < floors[1] && floors[1] < floors[2] && first.iter().max() < floors[2]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grows(samples: i64, value_at: impl Fn(i64) -> i64) -> bool {
        let mut series = Series::default();
        (0..samples).for_each(|second| series.push(value_at(second)));
        series.keeps_growing()
    }

    #[test]
    fn lag_keeps_growing_only_if_commits_do_not_bring_it_back() {
        assert!(grows(15, |second| second));
        assert!(grows(400, |second| second * 3 + second % 5 * 4));
        assert!(!grows(14, |second| second));
        assert!(!grows(400, |second| second % 5 * 100));
        assert!(!grows(400, |_| 1000));
        assert!(!grows(400, |second| if second < 399 { second } else { 0 }));
    }
}
