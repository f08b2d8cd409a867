//! The group coordinator: loading stored commits, and keeping idle members.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    GroupId, HeartbeatRequest, JoinGroupRequest, OffsetCommitRequest, OffsetFetchRequest,
    SyncGroupRequest,
};
use tokio::time::sleep;
use zurau_client::Connection;
use zurau_client::cluster::{Cluster, CoordinatorKey};
use zurau_wire::ids::{BrokerId, TopicPartition};
use zurau_wire::protocol::{Wire, outcome, text};

use crate::lab::{Lab, eventually};
use crate::report::{Goal, Samples};
use crate::trial::Trial;

const SETTINGS: &str = "offsets.topic.num.partitions=1\ngroup.initial.rebalance.delay.ms=1000\n";
const COORDINATOR: BrokerId = BrokerId(1);
const PARTITIONS: u64 = 100;
const COMMITTED: i64 = 42;
const RESTARTS: usize = 3;
const GROUP_SIZE: u64 = 10;
/// The defaults of Java's consumer.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
const SESSION_TIMEOUT_MS: i32 = 10_000;
const HEARTBEATS: u32 = 4;
/// The newest JoinGroup that admits a member in one step.
const JOIN_VERSION: i16 = 3;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, SETTINGS).await?;
    let client = lab.client();
    client.retry(|| client.coordinator(CoordinatorKey::Group("any"))).await?;
    eventually("the coordinator", async || Ok(commits_of(&client, 0).await.is_ok())).await?;

    let members = trial.of(1000);
    let share = idle_cpu_share(&lab, members).await?;
    trial
        .show(&format!("CPU for {members} idle members"), 100.0 * share, "% core")
        .goal(Goal::Under(5.0));

    let groups = trial.of(1_000_000) / PARTITIONS;
    commit(&client, groups, &lab.new_topic(PARTITIONS).await?).await?;
    let mut loads = Samples::default();
    for _ in 0..RESTARTS {
        lab.process().stop().await;
        let started = Instant::now();
        lab.process().spawn()?;
        eventually("the last group's commits", async || {
            Ok(commits_of(&client, groups - 1).await.is_ok_and(|found| found == PARTITIONS))
        })
        .await?;
        loads.push_millis(started.elapsed());
    }
    let what = format!("start until {} commits are loaded", groups * PARTITIONS);
    trial.show(&what, loads, "ms").goal(Goal::Under(2000.0));
    Ok(())
}

fn group_id(number: u64) -> GroupId {
    text(format!("group-{number}")).into()
}

/// Every group commits an offset for every partition, so that no commit replaces another.
async fn commit(client: &Cluster, groups: u64, partitions: &[TopicPartition]) -> Result<()> {
    let offsets = partitions.iter().map(|each| {
        let offset = OffsetCommitRequestPartition::default().with_committed_offset(COMMITTED);
        offset.with_partition_index(each.partition)
    });
    let topic = OffsetCommitRequestTopic::default()
        .with_name(partitions[0].topic.wire())
        .with_partitions(offsets.collect());
    let mut request = OffsetCommitRequest::default().with_topics(vec![topic]);
    for group in 0..groups {
        request.group_id = group_id(group);
        let answer = client.call(COORDINATOR, &request).await?;
        answer.topics[0].partitions.iter().try_for_each(|each| outcome(each.error_code))?;
    }
    Ok(())
}

async fn commits_of(client: &Cluster, group: u64) -> Result<u64> {
    let request = OffsetFetchRequest::default().with_group_id(group_id(group)).with_topics(None);
    let answer = client.call(COORDINATOR, &request).await?;
    outcome(answer.error_code)?;
    let partitions = answer.topics.iter().flat_map(|topic| &topic.partitions);
    Ok(partitions.filter(|each| each.committed_offset == COMMITTED).count() as u64)
}

/// The share of one core that the broker uses while members do nothing but send heartbeats.
async fn idle_cpu_share(lab: &Lab, count: u64) -> Result<f64> {
    let client = lab.client();
    let mut connections = Vec::new();
    for _ in 0..count {
        connections.push(client.connect(COORDINATOR).await?);
    }
    let joins = connections.iter_mut().zip(0..).map(|(each, n)| join(each, n / GROUP_SIZE));
    let heartbeats = try_join_all(joins).await?;

    let (started, cpu_before) = (Instant::now(), lab.cpu_seconds()?);
    let members = connections.iter_mut().zip(&heartbeats).map(async |(connection, heartbeat)| {
        // Real members do not beat in step, which would save the broker wake-ups.
        let phase = HEARTBEAT_INTERVAL.mul_f64(fastrand::f64());
        for beat in 0..HEARTBEATS {
            sleep((HEARTBEAT_INTERVAL * beat + phase).saturating_sub(started.elapsed())).await;
            outcome(connection.call(heartbeat).await?.error_code)?;
        }
        anyhow::Ok(())
    });
    try_join_all(members).await?;
    Ok((lab.cpu_seconds()? - cpu_before) / started.elapsed().as_secs_f64())
}

/// Joins a group, and returns the new member's heartbeat.
async fn join(connection: &mut Connection, group: u64) -> Result<HeartbeatRequest> {
    let group = GroupId(text(format!("idle-{group}")));
    let request = JoinGroupRequest::default()
        .with_group_id(group.clone())
        .with_session_timeout_ms(SESSION_TIMEOUT_MS)
        .with_rebalance_timeout_ms(SESSION_TIMEOUT_MS)
        .with_protocol_type(text("bench"))
        .with_protocols(vec![JoinGroupRequestProtocol::default().with_name(text("idle"))]);
    let joined = connection.call_at(JOIN_VERSION, &request).await?;
    outcome(joined.error_code)?;
    let request = SyncGroupRequest::default()
        .with_group_id(group.clone())
        .with_generation_id(joined.generation_id)
        .with_member_id(joined.member_id.clone());
    outcome(connection.call(&request).await?.error_code)?;
    Ok(HeartbeatRequest::default()
        .with_group_id(group)
        .with_generation_id(joined.generation_id)
        .with_member_id(joined.member_id))
}
