//! Figures, and the lines that set them beside their goals.

use std::fmt;
use std::time::Duration;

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

/// Prints a figure that has no goal of its own.
pub fn show(what: &str, samples: impl Into<Samples>, unit: &str) {
    println!("{}", line(what, &samples.into(), unit).trim_end());
}

pub fn judge(what: &str, samples: impl Into<Samples>, unit: &str, goal: Goal) {
    let samples = samples.into();
    let verdict = if goal.is_met_by(samples.median()) { "met" } else { "MISSED" };
    println!("{} goal {goal}: {verdict}", line(what, &samples, unit));
}

fn line(what: &str, samples: &Samples, unit: &str) -> String {
    let median = samples.median();
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| median < bound).count();
    let spread = match samples.0[..] {
        [least, .., most] => format!("({least:.decimals$} to {most:.decimals$})"),
        _ => String::new(),
    };
    format!("  {what:<46}{median:>9.decimals$} {unit:<7}{spread:<20}")
}
