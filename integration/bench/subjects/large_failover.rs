//! `kill -9` of the controller of 100,000 partitions, beside its floor: a bare ZooKeeper client that
//! makes the same reads and writes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;
use itertools::Itertools;
use tokio::time::sleep;
use zookeeper_client::{Client, MultiReadResult};
use zurau_client::admin::{Admin, Election, IsolationLevel, OffsetSpec};
use zurau_client::cluster::Topics;
use zurau_wire::ids::{BrokerId, TopicPartition};

use crate::lab::{Lab, eventually};
use crate::report::{Goal, Samples};
use crate::serving;
use crate::trial::Trial;

const TOPICS: u64 = 100;
const PER_TOPIC: u64 = 1000;
const REPEATS: usize = 3;
/// As many as the controller puts in one multi.
const READS_AT_ONCE: usize = 1000;
const WRITES_AT_ONCE: usize = 500;
const BETWEEN_PROBES: Duration = Duration::from_millis(10);

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let (mut lab, mut partitions) = (trial.lab(3, "").await?, Vec::new());
    for _ in 0..trial.of(TOPICS) {
        partitions.extend(lab.create_topic(PER_TOPIC).await?);
    }
    partitions.sort();
    for broker in &lab.cluster.brokers {
        serving::until_held(lab.client(), broker.id, &partitions).await?;
    }
    let (mut times, mut floor) = (Samples::default(), Samples::default());
    for round in 1..=REPEATS {
        let controller = lab.client().controller().await?;
        times.push_millis(fail_over(&mut lab, controller, &partitions).await?);
        if round < REPEATS {
            lab.broker(controller)?.process.spawn()?;
            serving::until_in_sync(lab.client(), &partitions).await?;
            Admin::new(lab.client()).elect_leaders(Election::Preferred, None).await?;
        }
    }
    for broker in &mut lab.cluster.brokers {
        broker.process.kill().await;
    }
    let zookeeper = Client::connect(lab.cluster.zookeeper_connect()).await?;
    for _ in 0..REPEATS {
        floor.push_millis(read_and_write_states(&zookeeper, &partitions).await?);
    }
    let ratio = times.over(&floor);
    trial.show("session's end until 100,000 partitions serve", times, "ms");
    trial.show("  the same reads and writes, by a bare client", floor, "ms");
    trial.show("  ratio", ratio, "times").goal(Goal::Under(2.0));
    Ok(())
}

/// Asking for all partitions over and over would take much of the machine. Brokers take their roles
/// in order, so the clock stops when the last ones serve, and all must then do so at once.
async fn fail_over(
    lab: &mut Lab,
    controller: BrokerId,
    partitions: &[TopicPartition],
) -> Result<Duration> {
    lab.broker(controller)?.process.kill().await;
    lab.until_unregistered(controller).await?;
    let (started, admin) = (Instant::now(), Admin::new(lab.client()));
    // Each broker is the preferred leader of one of these.
    let last = &partitions[partitions.len() - lab.cluster.brokers.len()..];
    let next_leaders = next_leaders(lab, controller);
    eventually("the last partitions to serve", async || {
        sleep(BETWEEN_PROBES).await;
        Ok(serve(&admin, last, &next_leaders).await)
    })
    .await?;
    let time = started.elapsed();
    ensure!(serve(&admin, partitions, &next_leaders).await, "some partitions are not served");

    // The floor writes every state, so the controller must have done so too.
    let metadata = admin.metadata(Topics::All).await?;
    for id in partitions {
        ensure!(!metadata.partition(id)?.isr.contains(&controller), "{id} has its old ISR");
    }
    Ok(time)
}

/// Who leads partition 0, 1 and 2 of each topic without the broker `gone`, and so on in turns.
fn next_leaders(lab: &Lab, gone: BrokerId) -> Vec<BrokerId> {
    let ids = lab.cluster.brokers.iter().map(|broker| broker.id);
    let ids = ids.collect_vec().into_iter().circular_tuple_windows();
    ids.map(|(first, second)| if first == gone { second } else { first }).collect()
}

/// Whether each partition's leader tells where it ends.
async fn serve(admin: &Admin, partitions: &[TopicPartition], leaders: &[BrokerId]) -> bool {
    let leader_of = |id: &&TopicPartition| leaders[id.partition as usize % leaders.len()];
    for (leader, some) in partitions.iter().into_group_map_by(leader_of) {
        let latest =
            BTreeMap::from_iter(some.into_iter().map(|it| (it.clone(), OffsetSpec::Latest)));
        let ends =
            admin.list_offsets_at(leader, latest, IsolationLevel::ReadUncommitted, BrokerId::NONE);
        if !ends.await.is_ok_and(|ends| ends.values().all(Result::is_ok)) {
            return false;
        }
    }
    true
}

/// Reads the assignments and then the states, and writes each state back under its version. The
/// multis of each step are all in flight at once, and nothing is decoded.
async fn read_and_write_states(zookeeper: &Client, ids: &[TopicPartition]) -> Result<Duration> {
    let topics = ids.iter().map(|id| format!("/brokers/topics/{}", id.topic)).dedup().collect_vec();
    let path_of = |TopicPartition { topic, partition }: &_| {
        format!("/brokers/topics/{topic}/partitions/{partition}/state")
    };
    let paths = ids.iter().map(path_of).collect_vec();
    let epoch = zookeeper.check_stat("/controller_epoch").await?.context("no epoch")?.version;

    let started = Instant::now();
    try_join_all(topics.iter().map(|topic| zookeeper.get_data(topic))).await?;
    let (mut reads, mut writes) = (Vec::new(), Vec::new());
    for paths in paths.chunks(READS_AT_ONCE) {
        let mut multi = zookeeper.new_multi_reader();
        paths.iter().try_for_each(|path| multi.add_get_data(path))?;
        reads.push(multi.commit());
    }
    let states = try_join_all(reads).await?;
    for some in &paths.iter().zip(states.iter().flatten()).chunks(WRITES_AT_ONCE) {
        let mut multi = zookeeper.new_multi_writer();
        multi.add_check_version("/controller_epoch", epoch)?;
        for (path, state) in some {
            let MultiReadResult::Data { data, stat } = state else { bail!("cannot read {path}") };
            multi.add_set_data(path, data, Some(stat.version))?;
        }
        writes.push(multi.commit());
    }
    try_join_all(writes).await?;
    Ok(started.elapsed())
}
