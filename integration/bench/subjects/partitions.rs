//! Three brokers that each hold a replica of thousands of partitions.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::time::sleep;
use zurau_client::admin::Admin;

use crate::contender::Contender;
use crate::report::{Goal, Samples};
use crate::trial::Trial;
use crate::{serving, usage};

const PER_TOPIC: u64 = 3000;
const REPEATS: usize = 3;
/// A round of Kafka's takes a minute and a half.
const KAFKA_REPEATS: usize = 2;
/// Kafka 3.9's default is three times this, which would only add waiting.
const SESSION: &str = "zookeeper.session.timeout.ms=6000\n";

#[derive(Default)]
struct Costs {
    creation: Samples,
    idle_cpu: Samples,
    memory: Samples,
    stop: Samples,
    start: Samples,
    failover: Samples,
}

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let costs = costs(trial, 1, trial.seconds(5)).await?;
    trial.show("create 3,000 partitions, until all serve", costs.creation, "ms").beats(10.0);
    trial.show("CPU of the three brokers, idle", costs.idle_cpu, "% core").beats(20.0);
    trial.show("anonymous memory of the controller", costs.memory, "MB");
    trial.show("clean stop of a broker", costs.stop, "ms").beats(10.0);
    trial.show("its start, until it holds all replicas", costs.start, "ms");
    trial.show("controller's session ends, until all serve", costs.failover, "ms").beats(20.0);
    Ok(())
}

pub async fn measure_growth(trial: &mut Trial) -> Result<()> {
    let idle = trial.seconds(1);
    let (few, many) = (costs(trial, 1, idle).await?, costs(trial, 10, idle).await?);
    for (what, few, many, unit) in [
        ("creation", few.creation, many.creation, "ms"),
        ("failover", few.failover, many.failover, "ms"),
        ("start", few.start, many.start, "ms"),
        ("memory", few.memory, many.memory, "MB"),
    ] {
        let growth = many.median() / few.median();
        trial.show(&format!("{what}, 3,000 partitions"), few, unit);
        trial.show("  30,000", many, unit);
        trial.show("  ratio", growth, "times").goal(Goal::Under(12.0));
    }
    Ok(())
}

async fn costs(trial: &Trial, topics: u64, idle: Duration) -> Result<Costs> {
    let mut costs = Costs::default();
    for _ in 0..if trial.contender == Contender::Zurau { REPEATS } else { KAFKA_REPEATS } {
        // Each round has a cluster of its own, so Kafka's idle load is gone when zurau's turn comes.
        trial.pass_turn().await;
        add_round(trial, topics, idle, &mut costs).await?;
    }
    Ok(costs)
}

async fn add_round(trial: &Trial, topics: u64, idle: Duration, costs: &mut Costs) -> Result<()> {
    let mut lab = trial.lab(3, SESSION).await?;
    // A warm-up, so that the JVM loads no class and runs no code for the first time while timed.
    let rehearsal = lab.new_topic(trial.of(PER_TOPIC / 10)).await?;
    Admin::new(lab.client()).delete_topics(&[rehearsal[0].topic.clone()]).await?;
    rustix::fs::sync();

    let (started, mut partitions) = (Instant::now(), Vec::new());
    for _ in 0..topics {
        partitions.extend(lab.create_topic(trial.of(PER_TOPIC)).await?);
    }
    serving::until_led(lab.client(), &partitions).await?;
    costs.creation.push_millis(started.elapsed());

    let ids: Vec<_> = lab.cluster.brokers.iter().map(|broker| broker.id).collect();
    for &id in &ids {
        serving::until_held(lab.client(), id, &partitions).await?;
    }
    sleep(idle).await;
    let cpu_before = lab.cpu_seconds()?;
    sleep(idle).await;
    costs.idle_cpu.push(100.0 * (lab.cpu_seconds()? - cpu_before) / idle.as_secs_f64());
    let controller = lab.client().controller().await?;
    let pid = lab.broker(controller)?.process.pid().context("the controller has ended")?;
    costs.memory.push(usage::anonymous_mb(pid)?);

    let other = ids.into_iter().find(|&id| id != controller).context("no other broker")?;
    let started = Instant::now();
    lab.stop_cleanly(other).await?;
    costs.stop.push_millis(started.elapsed());

    let started = Instant::now();
    lab.broker(other)?.process.spawn()?;
    serving::until_held(lab.client(), other, &partitions).await?;
    costs.start.push_millis(started.elapsed());
    serving::until_in_sync(lab.client(), &partitions).await?;

    lab.broker(controller)?.process.kill().await;
    lab.until_unregistered(controller).await?;
    let started = Instant::now();
    serving::until_led(lab.client(), &partitions).await?;
    costs.failover.push_millis(started.elapsed());
    Ok(())
}
