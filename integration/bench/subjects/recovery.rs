//! Starting on a large log: after a clean stop, and after `kill -9`.

use anyhow::Result;
use zurau_wire::ids::{BrokerId, TopicPartition};

use crate::frames::Acks;
use crate::lab::{CONNECTIONS, Lab, SHORT_SESSION};
use crate::report::{GB, Goal, MB, Samples};
use crate::trial::Trial;

const ONLY: BrokerId = BrokerId(1);
const RESTARTS: usize = 3;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, SHORT_SESSION).await?;
    let partitions = lab.new_topic(CONNECTIONS).await?;
    let (unflushed, stored) = (trial.of(200 * MB), trial.of(10 * GB));

    let on_little = after_kills(&mut lab, &partitions, unflushed).await?;
    lab.fill(&partitions, stored, Acks::Leader).await?;
    let mut clean = Samples::default();
    for _ in 0..RESTARTS {
        lab.stop_cleanly(ONLY).await?;
        clean.push_millis(lab.time_start(&partitions).await?);
    }
    let on_much = after_kills(&mut lab, &partitions, unflushed).await?;

    let (unflushed, stored) = (unflushed / MB, stored / MB);
    let growth = on_much.median() / on_little.median();
    trial.show(&format!("clean start on {stored} MB"), clean, "ms").goal(Goal::Under(500.0));
    trial.show(&format!("start after kill -9, {unflushed} MB unflushed"), on_little, "ms");
    trial.show(&format!("  with {stored} MB more that were flushed"), on_much, "ms");
    trial.show("  ratio", growth, "times").goal(Goal::Under(1.5));
    Ok(())
}

async fn after_kills(lab: &mut Lab, partitions: &[TopicPartition], bytes: u64) -> Result<Samples> {
    let mut starts = Samples::default();
    for _ in 0..RESTARTS {
        // This flushes whatever was written before.
        lab.stop_cleanly(ONLY).await?;
        lab.time_start(partitions).await?;

        lab.fill(partitions, bytes, Acks::Leader).await?;
        lab.process().kill().await;
        lab.until_unregistered(ONLY).await?;
        starts.push_millis(lab.time_start(partitions).await?);
    }
    Ok(starts)
}
