//! A tool's round trip: from the start of its process to its end.

use std::time::Instant;

use anyhow::Result;

use crate::report::{Goal, Samples};
use crate::trial::Trial;

const RUNS: usize = 21;
const COMMANDS: [&str; 3] = ["topics --describe", "consumer-groups --list", "status"];

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(3, "").await?;
    lab.new_topic(6).await?;
    for command in COMMANDS {
        let arguments = format!("{command} --bootstrap-server {}", lab.address());
        let mut times = Samples::default();
        for _ in 0..RUNS {
            let started = Instant::now();
            lab.tool(&arguments)?;
            times.push_millis(started.elapsed());
        }
        trial.show(&format!("zurau {command}"), times, "ms").goal(Goal::Under(50.0));
    }
    Ok(())
}
