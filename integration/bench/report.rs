//! Figures, and the lines that set them beside their goals.

use std::fmt;
use std::time::Duration;

use itertools::Itertools;

pub const MB: u64 = 1_000_000;
pub const GB: u64 = 1000 * MB;

/// One or more measurements of the same thing.
#[derive(Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, sample: f64) {
        self.0.insert(self.0.partition_point(|&each| each < sample), sample);
    }

    pub fn push_millis(&mut self, time: Duration) {
        self.push(time.as_secs_f64() * 1000.0);
    }

    pub fn quantile(&self, share: f64) -> f64 {
        self.0[((self.0.len() - 1) as f64 * share).round() as usize]
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(samples: I) -> Self {
        Self(samples.into_iter().sorted_by(f64::total_cmp).collect())
    }
}

/// The median, and the least and the most.
impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let median = self.median();
        let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| median < bound).count();
        let spread = match self.0[..] {
            [least, .., most] => format!("({least:.decimals$} to {most:.decimals$})"),
            _ => String::new(),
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
    fn verdict(self, figure: f64) -> String {
        let is_met = match self {
            Self::Under(limit) => figure < limit,
            Self::AtLeast(least) => figure >= least,
            Self::Between(least, most) => (least..=most).contains(&figure),
        };
        format!("goal {self}: {}", if is_met { "met" } else { "MISSED" })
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
    times_better: Option<f64>,
}

impl Row {
    pub fn new(what: &str, samples: Samples, unit: &'static str) -> Self {
        Self { what: what.to_owned(), samples, unit, goal: None, times_better: None }
    }

    pub fn goal(&mut self, goal: Goal) -> &mut Self {
        self.goal = Some(goal);
        self
    }

    /// Sets the goal of being this many times better than Kafka.
    pub fn beats(&mut self, times: f64) {
        self.times_better = Some(times);
    }

    fn comparison(&self, kafka: &Samples) -> String {
        let ratio = self.samples.median() / kafka.median();
        let times = if self.unit.ends_with("/s") { ratio } else { ratio.recip() };
        let verdict = self.times_better.map(|least| Goal::AtLeast(least).verdict(times));
        format!("Kafka {kafka} {times:>5.1}x  {}", verdict.unwrap_or_default())
    }
}

/// A line for each of our rows, with Kafka's figure for the same where there is one.
pub fn print(ours: &[Row], kafkas: &[Row]) {
    for row in ours {
        let Row { what, samples, unit, goal, .. } = row;
        let kafka = kafkas.iter().find(|it| it.what == *what);
        let comparison = kafka.map(|kafka| row.comparison(&kafka.samples));
        let verdict = goal.map(|goal| goal.verdict(samples.median()));
        let remarks = comparison.into_iter().chain(verdict).join("; alone, ");
        println!("{}", format!("  {what:<50}{unit:>7}{samples} {remarks}").trim_end());
    }
}
