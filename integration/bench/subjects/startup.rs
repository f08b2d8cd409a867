//! How soon a broker serves, and how little it holds when idle.

use std::time::Duration;

use anyhow::Result;

use super::ROUNDS;
use crate::lab::{CONNECTIONS, Lab};
use crate::report::{Goal, Samples, judge};
use crate::usage;

const SETTLE: Duration = Duration::from_secs(1);

pub async fn measure() -> Result<()> {
    let mut lab = Lab::start(1, "").await?;
    let partitions = lab.new_topic(CONNECTIONS).await?;
    let mut starts = Samples::default();
    for _ in 0..ROUNDS {
        lab.process().stop().await;
        starts.push_millis(lab.time_start(&partitions).await?);
    }
    judge("start until serving", starts, "ms", Goal::Under(300.0));

    tokio::time::sleep(SETTLE).await;
    judge("anonymous memory, idle", usage::anonymous_mb(lab.pid()?)?, "MB", Goal::Under(20.0));
    Ok(())
}
