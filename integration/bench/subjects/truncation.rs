//! A former leader rejoins, and truncates records that it alone had in every partition.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::sleep;
use zurau_client::admin::{Admin, Layout};
use zurau_client::cluster::Cluster;
use zurau_wire::ids::{BrokerId, Offset, TopicName, TopicPartition};
use zurau_wire::protocol;
use zurau_wire::record::Compression;

use crate::frames::{self, Acks};
use crate::lab::Lab;
use crate::report::{Goal, MB, Samples};
use crate::serving;
use crate::trial::Trial;

const FEW: u64 = 300;
const REPEATS: usize = 5;
/// Until a frozen follower's last fetches have been answered.
const LAST_FETCH: Duration = Duration::from_millis(600);
/// A frozen follower stays in the ISR, and a leader stops without waiting for it.
const SETTINGS: &str = "\
    zookeeper.session.timeout.ms=60000\n\
    replica.lag.time.max.ms=60000\n\
    replica.fetch.wait.max.ms=100\n\
    controlled.shutdown.enable=false\n";

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let (few, many) = (costs(trial, FEW).await?, costs(trial, 10 * FEW).await?);
    for (what, few, many, unit) in
        [("start until in sync", few.0, many.0, "ms"), ("written", few.1, many.1, "MB")]
    {
        let growth = many.over(&few);
        trial.show(&format!("{what}, 300 partitions to truncate"), few, unit);
        trial.show("  3,000", many, unit);
        trial.show("  ratio", growth, "times").goal(Goal::Under(12.0));
    }
    Ok(())
}

/// The times, and the megabytes written. The two brokers change roles in each round.
async fn costs(trial: &Trial, count: u64) -> Result<(Samples, Samples)> {
    let mut lab = trial.lab(2, SETTINGS).await?;
    let (mut leader, mut follower) = (BrokerId(1), BrokerId(2));
    let (topic, count) = (TopicName::new("topic")?, trial.of(count));
    let layout = Layout::Assigned(vec![vec![leader, follower]; count as usize]);
    Admin::new(lab.client()).create_topic(&topic, &layout, &Default::default()).await?;
    let partitions = (0..count as i32).map(|index| topic.partition(index)).collect_vec();
    serving::until_led(lab.client(), &partitions).await?;

    let (mut times, mut written) = (Samples::default(), Samples::default());
    for _ in 0..REPEATS {
        write(&lab, leader, &partitions, 1, Acks::All).await?;
        let frozen = Pid::from_raw(pid(&mut lab, follower)? as i32).context("no process id")?;
        kill_process(frozen, Signal::STOP)?;
        sleep(LAST_FETCH).await;
        write(&lab, leader, &partitions, 10, Acks::Leader).await?;
        let diverged = log_ends(&lab, leader, &partitions).await?;
        lab.stop_cleanly(leader).await?;
        kill_process(frozen, Signal::CONT)?;
        (leader, follower) = (follower, leader);
        serving::until_led(lab.client(), &partitions).await?;
        write(&lab, leader, &partitions, 1, Acks::Leader).await?;
        rustix::fs::sync();

        let started = Instant::now();
        lab.broker(follower)?.process.spawn()?;
        serving::until_in_sync(only(&lab, leader), &partitions).await?;
        times.push_millis(started.elapsed());
        written.push(bytes_written(pid(&mut lab, follower)?)? / MB as f64);

        let ends = log_ends(&lab, follower, &partitions).await?;
        ensure!(ends.iter().zip(&diverged).all(|(now, before)| now < before), "not truncated");
        ensure!(ends == log_ends(&lab, leader, &partitions).await?, "the replicas differ");
    }
    Ok((times, written))
}

/// A client that asks no other broker for metadata, because the other may be frozen.
fn only(lab: &Lab, broker: BrokerId) -> Cluster {
    let own = lab.cluster.brokers.iter().filter(|it| it.id == broker);
    Cluster::new(own.map(|it| it.address().clone()).collect(), lab.client().options().clone())
}

/// Writes one batch to each partition.
async fn write(
    lab: &Lab,
    leader: BrokerId,
    partitions: &[TopicPartition],
    records: u64,
    acks: Acks,
) -> Result<()> {
    let batch = frames::random_batch(records, Compression::None);
    let mut request = frames::produce_request(&partitions[0], batch, acks);
    let all = &mut request.topic_data[0].partition_data;
    *all = partitions.iter().map(|id| all[0].clone().with_index(id.partition)).collect();
    let answer = only(lab, leader).call(leader, &request).await?;
    let mut results = answer.responses.iter().flat_map(|topic| &topic.partition_responses);
    Ok(results.try_for_each(|it| protocol::outcome(it.error_code))?)
}

async fn log_ends(
    lab: &Lab,
    on: BrokerId,
    partitions: &[TopicPartition],
) -> Result<Vec<Option<Offset>>> {
    let ends = Admin::new(only(lab, on)).log_ends(on, partitions.iter().cloned()).await?;
    Ok(ends.into_values().try_collect()?)
}

fn pid(lab: &mut Lab, broker: BrokerId) -> Result<u32> {
    lab.broker(broker)?.process.pid().context("the broker is not running")
}

/// What the process has passed to `write` and its like.
fn bytes_written(pid: u32) -> Result<f64> {
    let counts = fs::read_to_string(format!("/proc/{pid}/io"))?;
    Ok(counts.lines().find_map(|line| line.strip_prefix("wchar: ")).context("no wchar")?.parse()?)
}
