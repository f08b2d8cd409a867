//! Figures, and the lines that set them beside their goals.

use std::fmt;
use std::time::Duration;

use itertools::Itertools;

use crate::contender::Peer;

pub const MB: u64 = 1_000_000;
pub const GB: u64 = 1000 * MB;

/// How far from the middle a 95 % interval reaches, in standard deviations.
const DEVIATIONS: f64 = 1.96;

/// One or more measurements of the same thing, in the order in which they were taken.
#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, sample: f64) {
        self.0.push(sample);
    }

    pub fn push_millis(&mut self, time: Duration) {
        self.push(time.as_secs_f64() * 1000.0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn scaled(&self, by: f64) -> Self {
        self.0.iter().map(|sample| sample * by).collect()
    }

    pub fn quantile(&self, share: f64) -> f64 {
        self.ranked(((self.0.len() - 1) as f64 * share).round() as usize)
    }

    pub fn median(&self) -> f64 {
        let count = self.0.len();
        f64::midpoint(self.ranked((count - 1) / 2), self.ranked(count / 2))
    }

    /// Each sample divided by that of the same round, or the ratio of the medians if the rounds
    /// do not pair up.
    pub fn over(&self, other: &Self) -> Self {
        if self.0.len() != other.0.len() {
            return (self.median() / other.median()).into();
        }
        self.0.iter().zip(&other.0).map(|(a, b)| if a == b { 1.0 } else { a / b }).collect()
    }

    /// The 95 % confidence interval of the median, which assumes no distribution: the number of
    /// samples below the true median is binomial. With up to eight it is the least to the most.
    fn interval(&self) -> (f64, f64) {
        let count = self.0.len() as f64;
        let outside = ((count - DEVIATIONS * count.sqrt() - 1.0) / 2.0) as usize;
        (self.ranked(outside), self.ranked(self.0.len() - 1 - outside))
    }

    fn ranked(&self, rank: usize) -> f64 {
        *self.0.clone().select_nth_unstable_by(rank, f64::total_cmp).1
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(samples: I) -> Self {
        Self(samples.into_iter().collect())
    }
}

/// The median, and its confidence interval.
impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (median, (least, most)) = (self.median(), self.interval());
        let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| median < bound).count();
        let spread = match self.0.len() {
            1 => String::new(),
            _ => format!("({least:.decimals$} to {most:.decimals$})"),
        };
        write!(f, "{median:>8.decimals$} {spread:<17}")
    }
}

impl From<f64> for Samples {
    fn from(only: f64) -> Self {
        Self(vec![only])
    }
}

#[derive(Clone, Copy)]
pub enum Goal {
    Under(f64),
    AtLeast(f64),
    Between(f64, f64),
}

impl Goal {
    fn is_met_by(self, figure: f64) -> bool {
        match self {
            Self::Under(limit) => figure < limit,
            Self::AtLeast(least) => figure >= least,
            Self::Between(least, most) => (least..=most).contains(&figure),
        }
    }

    fn verdict(self, samples: &Samples) -> String {
        let (least, most) = samples.interval();
        let outcome = if self.is_met_by(samples.median()) { "met" } else { "MISSED" };
        let is_clear = self.is_met_by(least) == self.is_met_by(most);
        format!("goal {self}: {outcome}{}", if is_clear { "" } else { ", within the spread" })
    }
}

impl fmt::Display for Goal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Under(limit) => write!(f, "under {limit}"),
            Self::AtLeast(least) => write!(f, "at least {least}"),
            Self::Between(least, most) => write!(f, "{least} to {most}"),
        }
    }
}

pub struct Row {
    what: String,
    samples: Samples,
    /// For a rate (per second) higher is better, and for any other unit lower is.
    unit: &'static str,
    goal: Option<Goal>,
    times_kafka_2_4: Option<f64>,
    times_kafka_3_9: f64,
}

impl Row {
    pub fn new(what: &str, samples: Samples, unit: &'static str) -> Self {
        let what = what.to_owned();
        Self { what, samples, unit, goal: None, times_kafka_2_4: None, times_kafka_3_9: 1.0 }
    }

    pub fn goal(&mut self, goal: Goal) -> &mut Self {
        self.goal = Some(goal);
        self
    }

    /// Sets the goal of being this many times better than Kafka 2.4.
    pub fn beats(&mut self, times: f64) -> &mut Self {
        self.times_kafka_2_4 = Some(times);
        self
    }

    /// The same for Kafka 3.9, against which the goal is otherwise not to be behind.
    pub fn beats_3_9(&mut self, times: f64) -> &mut Self {
        self.times_kafka_3_9 = times;
        self
    }

    fn comparison(&self, peer: Peer, theirs: &Samples) -> String {
        let figure = format!("{} {theirs}", peer.name());
        let times = match self.unit {
            // Such a row is a ratio already, of two figures of the same broker.
            "%" | "times" => return figure,
            rate if rate.ends_with("/s") => self.samples.over(theirs),
            _ => theirs.over(&self.samples),
        };
        let least = match peer {
            Peer::Kafka2_4 => self.times_kafka_2_4,
            Peer::Kafka3_9 => Some(self.times_kafka_3_9),
        };
        let verdict = least.map(|least| Goal::AtLeast(least).verdict(&times));
        format!("{figure} times{times} {}", verdict.unwrap_or_default())
    }
}

/// A line for each of our rows, with the peer's figure for the row of the same name. Where a
/// name is used several times, the first goes with the first, and so on.
pub fn print(ours: &[Row], peer: Option<Peer>, theirs: &[Row]) {
    let mut unmatched: Vec<_> = theirs.iter().collect();
    for row in ours {
        let Row { what, samples, unit, goal, .. } = row;
        let same = unmatched.extract_if(.., |it| it.what == *what).next();
        let comparison = peer.zip(same).map(|(peer, same)| row.comparison(peer, &same.samples));
        let verdict = goal.map(|goal| goal.verdict(samples));
        let remarks = comparison.into_iter().chain(verdict).join("; alone, ");
        println!("{}", format!("  {what:<50}{unit:>7}{samples} {remarks}").trim_end());
    }
}
