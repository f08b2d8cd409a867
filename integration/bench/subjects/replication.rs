//! `acks=all` on three replicas: throughput, and the latency of a single record.

use anyhow::Result;

use super::ROUNDS;
use crate::Scale;
use crate::lab::{CONNECTIONS, Lab};
use crate::replay::{Acks, Until};
use crate::report::{GB, MB, Samples, show};

const REPLICAS: u16 = 3;

pub async fn measure(scale: Scale) -> Result<()> {
    let mut lab = Lab::start(REPLICAS, &format!("min.insync.replicas={REPLICAS}\n")).await?;

    let bytes = scale.of(300 * MB);
    let (mut rates, mut cpu) = (Samples::default(), Samples::default());
    for _ in 0..ROUNDS {
        let partitions = lab.new_topic(CONNECTIONS).await?;
        // Followers may still be finding their leaders.
        lab.fill(&partitions, MB, Acks::All).await?;
        lab.warm_page_cache(bytes * u64::from(REPLICAS))?;
        let cpu_before = lab.cpu_seconds()?;
        let tally = lab.fill(&partitions, bytes, Acks::All).await?;
        rates.push(tally.sent_mb_per_second());
        cpu.push((lab.cpu_seconds()? - cpu_before) * GB as f64 / tally.sent as f64);
        lab.delete_topic(&partitions[0].topic).await?;
    }
    show("16 KB batches, acks=all, three replicas", rates, "MB/s");
    show("  CPU of all brokers", cpu, "s/GB");

    let partitions = lab.new_topic(1).await?;
    let mut producer = lab.producers(&partitions, 1, Acks::All).remove(0).connect()?;
    producer.play(Until::Requests(100))?;
    let mut latencies = Samples::default();
    for _ in 0..scale.of(10_000) {
        latencies.push_millis(producer.play(Until::Requests(1))?.elapsed);
    }
    show("latency of one acks=all record, p50", latencies.median(), "ms");
    show("  p99", latencies.quantile(0.99), "ms");
    Ok(())
}
