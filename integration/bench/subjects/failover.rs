//! `kill -9` of the controller under load: from its session's end until all partitions take writes.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use zurau_client::cluster::{Cluster, Topics};
use zurau_wire::ids::TopicPartition;
use zurau_wire::protocol;
use zurau_wire::record::Compression;

use super::ROUNDS;
use crate::frames::{self, Acks};
use crate::lab::SHORT_SESSION;
use crate::report::{Goal, Samples};
use crate::trial::Trial;

const PARTITIONS: u64 = 6;
const BETWEEN_WRITES: Duration = Duration::from_millis(5);
const LOAD_BEFORE_KILL: Duration = Duration::from_millis(300);
const DEADLINE: Duration = Duration::from_secs(60);

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut times = Samples::default();
    for _ in 0..ROUNDS {
        times.push_millis(fail_over(trial).await?);
    }
    trial.show("session's end until acks=all writes succeed", times, "ms").goal(Goal::Under(200.0));
    Ok(())
}

async fn fail_over(trial: &Trial) -> Result<Duration> {
    let mut lab = trial.lab(3, SHORT_SESSION).await?;
    let partitions = lab.new_topic(PARTITIONS).await?;
    let controller = lab.client().controller().await?;
    let session_end = Cell::new(None);
    let writers = partitions.iter().map(|each| write_past(&session_end, lab.client(), each));
    let writers = timeout(DEADLINE, join_all(writers));
    let kill = async {
        sleep(LOAD_BEFORE_KILL).await;
        lab.broker(controller)?.process.kill().await;
        lab.until_unregistered(controller).await?;
        session_end.set(Some(Instant::now()));
        Ok(())
    };
    let (waits, ()) = tokio::try_join!(async { writers.await.context("no new leaders") }, kill)?;
    waits.into_iter().max().context("no partitions")
}

/// Keeps writing, and returns how long after the moment the first acknowledgement came.
async fn write_past(
    moment: &Cell<Option<Instant>>,
    client: Cluster,
    partition: &TopicPartition,
) -> Duration {
    let request =
        frames::produce_request(partition, frames::random_batch(1, Compression::None), Acks::All);
    let write = async || -> Result<()> {
        let leader = client.metadata(Topics::All).await?.leader(partition)?;
        let answer = client.call(leader, &request).await?;
        Ok(protocol::outcome(answer.responses[0].partition_responses[0].error_code)?)
    };
    loop {
        if let (Ok(()), Some(moment)) = (write().await, moment.get()) {
            return moment.elapsed();
        }
        sleep(BETWEEN_WRITES).await;
    }
}
