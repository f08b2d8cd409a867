//! How soon a broker serves, and how little it holds when idle.

use std::time::Duration;

use anyhow::Result;

use super::ROUNDS;
use crate::lab::CONNECTIONS;
use crate::report::{Goal, Samples};
use crate::trial::Trial;
use crate::usage;

const SETTLE: Duration = Duration::from_secs(1);

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, "").await?;
    let partitions = lab.new_topic(CONNECTIONS).await?;
    let mut starts = Samples::default();
    for _ in 0..ROUNDS {
        trial.pass_turn().await;
        lab.process().stop().await;
        starts.push_millis(lab.time_start(&partitions).await?);
    }
    trial.show("start until serving", starts, "ms").goal(Goal::Under(300.0)).beats(20.0);

    tokio::time::sleep(SETTLE).await;
    trial
        .show("anonymous memory, idle", usage::anonymous_mb(lab.pid()?)?, "MB")
        .goal(Goal::Under(20.0))
        .beats(20.0);
    Ok(())
}
