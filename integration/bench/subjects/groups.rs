//! The group coordinator: loading stored commits, and keeping idle members.

use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::try_join_all;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    GroupId, HeartbeatRequest, JoinGroupRequest, OffsetCommitRequest, OffsetFetchRequest,
    SyncGroupRequest,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;
use zurau_client::Connection;
use zurau_client::cluster::{Cluster, CoordinatorKey};
use zurau_wire::ids::{Address, BrokerId, TopicPartition};
use zurau_wire::protocol::{Wire, outcome, text};

use super::exchange::{self, Floor, MAX_FRAME};
use crate::contender::Contender;
use crate::frames;
use crate::lab::{CLIENT, Lab, eventually};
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
/// Each round has one heartbeat of each member.
const ROUNDS: usize = 3;
const HEARTBEAT_VERSION: i16 = 4;
const HEARTBEAT_ERROR_AT: usize = 9;
const WARM_UP_SECONDS: u64 = 4;
/// The newest JoinGroup that admits a member in one step.
const JOIN_VERSION: i16 = 3;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, SETTINGS).await?;
    let client = lab.client();
    client.retry(|| client.coordinator(CoordinatorKey::Group("any"))).await?;
    eventually("the coordinator", async || Ok(commits_of(&client, 0).await.is_ok())).await?;

    idle_members(trial, &lab).await?;

    let groups = trial.of(1_000_000) / PARTITIONS;
    commit(&client, groups, &lab.new_topic(PARTITIONS).await?).await?;
    let mut loads = Samples::default();
    for _ in 0..RESTARTS {
        trial.pass_turn().await;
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

/// Measures the share of one core that is used while members do nothing but send heartbeats. The
/// turn is kept throughout, or their sessions would end.
async fn idle_members(trial: &mut Trial, lab: &Lab) -> Result<()> {
    let (client, count) = (lab.client(), trial.of(1000));
    let mut connections = Vec::new();
    for _ in 0..count {
        connections.push(client.connect(COORDINATOR).await?);
    }
    let joins = connections.iter_mut().zip(0..).map(|(each, n)| join(each, n / GROUP_SIZE));
    let heartbeats = try_join_all(joins).await?;
    drop(connections);

    let (mut members, started) = (connect(lab.address(), &heartbeats).await?, Instant::now());
    beat(&mut members, Duration::ZERO).await?;
    while started.elapsed() < trial.warm_up(WARM_UP_SECONDS) {
        beat(&mut members, Duration::ZERO).await?;
    }
    let mut shares = Samples::default();
    for _ in 0..ROUNDS {
        let (started, cpu_before) = (Instant::now(), lab.cpu_seconds()?);
        beat(&mut members, HEARTBEAT_INTERVAL).await?;
        shares.push(100.0 * (lab.cpu_seconds()? - cpu_before) / started.elapsed().as_secs_f64());
    }
    trial.show(&format!("CPU for {count} idle members"), shares, "% core").goal(Goal::Under(2.0));

    if trial.contender == Contender::Zurau {
        let floor = Floor::start(heartbeats.len(), |_, _| Ok(()))?;
        let (mut members, started) = (connect(&floor.address, &heartbeats).await?, Instant::now());
        beat(&mut members, HEARTBEAT_INTERVAL).await?;
        drop(members);
        let elapsed = started.elapsed().as_secs_f64();
        trial.show("  the floor", 100.0 * floor.finish()? / elapsed, "% core");
    }
    Ok(())
}

struct Member {
    socket: TcpStream,
    heartbeat: Bytes,
    /// Its place in each interval. Real members do not beat in step, which would save wake-ups.
    phase: f64,
}

async fn connect(address: &Address, heartbeats: &[Bytes]) -> Result<Vec<Member>> {
    let mut members = Vec::new();
    for heartbeat in heartbeats.iter().cloned() {
        let socket = TcpStream::connect(address.to_string()).await?;
        socket.set_nodelay(true)?;
        members.push(Member { socket, heartbeat, phase: fastrand::f64() });
    }
    Ok(members)
}

/// Each member sends one heartbeat within the interval.
async fn beat(members: &mut [Member], interval: Duration) -> Result<()> {
    let beats = members.iter_mut().map(async |Member { socket, heartbeat, phase }| {
        sleep(interval.mul_f64(*phase)).await;
        socket.write_all(heartbeat).await?;
        let mut answer = Vec::with_capacity(MAX_FRAME);
        socket.read_buf(&mut answer).await?;
        anyhow::Ok(outcome(exchange::field(&answer, HEARTBEAT_ERROR_AT)?)?)
    });
    try_join_all(beats).await.map(drop)
}

/// Joins a group, and returns the new member's heartbeat.
async fn join(connection: &mut Connection, group: u64) -> Result<Bytes> {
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
    let heartbeat = HeartbeatRequest::default()
        .with_group_id(group)
        .with_generation_id(joined.generation_id)
        .with_member_id(joined.member_id);
    Ok(frames::frame(HEARTBEAT_VERSION, CLIENT, &heartbeat))
}
