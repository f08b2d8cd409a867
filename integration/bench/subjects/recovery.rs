//! Starting on a large log: after a clean stop, and after `kill -9`.

use anyhow::{Result, ensure};
use zurau::ids::{BrokerId, TopicPartition};

use crate::Scale;
use crate::lab::{CONNECTIONS, Lab, SHORT_SESSION};
use crate::replay::Acks;
use crate::report::{GB, Goal, MB, Samples, judge, show};

const RESTARTS: usize = 3;

pub async fn measure(scale: Scale) -> Result<()> {
    let mut lab = Lab::start(1, SHORT_SESSION).await?;
    let partitions = lab.new_topic(CONNECTIONS).await?;
    let (unflushed, stored) = (scale.of(200 * MB), scale.of(10 * GB));

    let on_little = after_kills(&mut lab, &partitions, unflushed).await?;
    lab.fill(&partitions, stored, Acks::Leader).await?;
    let mut clean = Samples::default();
    for _ in 0..RESTARTS {
        stop_cleanly(&mut lab).await?;
        clean.push_millis(lab.time_start(&partitions).await?);
    }
    let on_much = after_kills(&mut lab, &partitions, unflushed).await?;

    let (unflushed, stored) = (unflushed / MB, stored / MB);
    let growth = on_much.median() / on_little.median();
    judge(&format!("clean start on {stored} MB"), clean, "ms", Goal::Under(500.0));
    show(&format!("start after kill -9, {unflushed} MB unflushed"), on_little, "ms");
    show(&format!("  with {stored} MB more that were flushed"), on_much, "ms");
    judge("  ratio", growth, "times", Goal::Under(1.5));
    Ok(())
}

async fn stop_cleanly(lab: &mut Lab) -> Result<()> {
    lab.process().stop().await;
    let marker = lab.cluster.brokers[0].log_dir().join(".kafka_cleanshutdown");
    ensure!(marker.exists(), "the broker did not stop cleanly");
    Ok(())
}

async fn after_kills(lab: &mut Lab, partitions: &[TopicPartition], bytes: u64) -> Result<Samples> {
    let mut starts = Samples::default();
    for _ in 0..RESTARTS {
        // This flushes whatever was written before.
        stop_cleanly(lab).await?;
        lab.time_start(partitions).await?;

        lab.fill(partitions, bytes, Acks::Leader).await?;
        lab.process().kill().await;
        lab.until_unregistered(BrokerId(1)).await?;
        starts.push_millis(lab.time_start(partitions).await?);
    }
    Ok(starts)
}
