//! The routes about one topic, group or znode: its details, and the changes that can be made to it.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use axum::Json;
use axum::body::Bytes;
use axum::extract::{Query, RawQuery};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::json;
use zurau_client::admin::{ConfigChange, ConfigResource, Election, Layout};
use zurau_wire::config::{Source, properties};
use zurau_wire::ids::{BrokerId, TopicName};
use zurau_wire::protocol::ErrorCode;

use super::{Answer, State};
use crate::console::observer::Payload;

#[derive(Deserialize)]
pub struct Topic {
    topic: TopicName,
}

#[derive(Deserialize)]
pub struct Replica {
    topic: TopicName,
    partition: i32,
    broker: BrokerId,
}

#[derive(Deserialize)]
pub struct Creation {
    /// Checked here, where the reason for refusing it can be told plainly.
    topic: String,
    partitions: i32,
    replicas: i16,
    /// Lines of `name=value`.
    #[serde(default)]
    settings: String,
}

#[derive(Deserialize)]
pub struct Growth {
    topic: TopicName,
    partitions: i32,
}

#[derive(Deserialize)]
pub struct Setting {
    topic: TopicName,
    name: String,
    /// `None` goes back to the default.
    value: Option<String>,
}

pub async fn describe(console: State, Query(Topic { topic }): Query<Topic>) -> Answer {
    let (layout, stats) = (console.observer.layout(), console.observer.stats.borrow());
    let partitions = layout.topics.get(&topic).context("There is no such topic")?;
    let offsets = partitions.iter().map(|(&index, partition)| {
        let id = topic.partition(index);
        let log_end = |broker| stats.brokers.get(broker)?.log_ends.get(&id);
        let log_ends = partition.replicas.iter().map(log_end).collect_vec();
        (index, json!({"extent": stats.extents.get(&id), "log_ends": log_ends}))
    });
    let groups = console.observer.groups.borrow();
    let groups = groups.known.iter().filter_map(|(name, group)| {
        let ours = group.partitions.iter().filter(|it| it.partition.topic == topic);
        let committed = ours.filter_map(|it| Some((it.partition.partition, it.committed?)));
        let committed: BTreeMap<_, _> = committed.collect();
        (!committed.is_empty()).then(|| json!({"name": name, "committed": committed}))
    });
    Ok(Json(json!({
        "offsets": offsets.collect::<BTreeMap<_, _>>(),
        "traffic": stats.topic_traffic.get(&topic),
        "groups": groups.collect_vec(),
    })))
}

pub async fn settings(console: State, Query(Topic { topic }): Query<Topic>) -> Answer {
    let settings = console.observer.admin().config(&ConfigResource::Topic(topic)).await?;
    let settings = settings
        .iter()
        .map(|it| json!({"name": it.name, "value": it.value, "own": it.source == Source::Topic}));
    Ok(Json(settings.collect()))
}

/// Proxies the broker's segments page, passing on the query's `offset`.
pub async fn segments(
    console: State,
    Query(Replica { topic, partition, broker }): Query<Replica>,
    RawQuery(query): RawQuery,
) -> Answer<Bytes> {
    let path = format!("/partitions/{topic}/{partition}/segments?{}", query.unwrap_or_default());
    Ok(console.observer.broker_client(broker)?.page(&path).await?)
}

pub async fn create(console: State, Json(new): Json<Creation>) -> Answer<()> {
    let lines = new.settings.lines().map(str::trim).filter(|line| !line.is_empty());
    let settings = lines.map(properties::pair).try_collect()?;
    let (partitions, replication_factor) = (Some(new.partitions), Some(new.replicas));
    let layout = Layout::Spread { partitions, replication_factor };
    Ok(console
        .observer
        .admin()
        .create_topic(&new.topic.trim().parse()?, &layout, &settings)
        .await?)
}

pub async fn grow(console: State, Json(growth): Json<Growth>) -> Answer<()> {
    refuse_internal(&growth.topic)?;
    Ok(console.observer.admin().grow_topic(&growth.topic, growth.partitions, None).await?)
}

pub async fn delete(console: State, Json(Topic { topic }): Json<Topic>) -> Answer<()> {
    refuse_internal(&topic)?;
    Ok(console.observer.admin().delete_topics(&[topic]).await?)
}

pub async fn configure(console: State, Json(setting): Json<Setting>) -> Answer<()> {
    let value = setting.value.map(|value| value.trim().to_owned());
    let changes = [(setting.name, value.map_or(ConfigChange::Delete, ConfigChange::Set))].into();
    let topic = ConfigResource::Topic(setting.topic);
    Ok(console.observer.admin().change_config(&topic, &changes).await?)
}

/// Gives every partition back to its preferred leader.
pub async fn elect(console: State, Json(Topic { topic }): Json<Topic>) -> Answer<()> {
    let layout = console.observer.layout();
    let indexes = layout.topics.get(&topic).context("There is no such topic")?.keys();
    let partitions = indexes.map(|&index| topic.partition(index)).collect_vec();
    let admin = console.observer.admin();
    for (partition, outcome) in admin.elect_leaders(Election::Preferred, Some(&partitions)).await? {
        if outcome.as_ref().is_err_and(|error| error.code() != Some(ErrorCode::ElectionNotNeeded)) {
            outcome.context(partition)?;
        }
    }
    Ok(())
}

/// Internal topics cannot change, because a group's or transaction's partition is a hash modulo the
/// partition count.
fn refuse_internal(topic: &TopicName) -> anyhow::Result<()> {
    ensure!(!topic.is_internal(), "{topic} belongs to the brokers, and stays as it is");
    Ok(())
}

#[derive(Deserialize)]
pub struct Named {
    name: String,
}

pub async fn describe_group(console: State, Query(Named { name }): Query<Named>) -> Answer {
    let groups = console.observer.groups.borrow();
    let group = groups.known.get(&name).with_context(|| format!("There is no group {name:?}"))?;
    Ok(Json(json!(group)))
}

const SHOWN_BYTES: usize = 64 << 10;
const SHOWN_CHILDREN: usize = 1000;
/// Below these lie SCRAM credentials, brokers' encrypted passwords and delegation tokens. Another
/// cluster's chroot may lie in this tree, so they count anywhere in a path.
const MAY_HOLD_SECRETS: [&str; 4] =
    ["/config/users/", "/config/brokers/", "/delegation_token/", "/zurau/peer_security/"];

#[derive(Deserialize)]
pub struct Znode {
    path: String,
}

pub async fn describe_znode(console: State, Query(Znode { path }): Query<Znode>) -> Answer {
    let zookeeper = console.observer.zookeeper()?;
    let (znode, children) = tokio::try_join!(zookeeper.get(&path), zookeeper.list(&path))?;
    let (data, stat) = znode.with_context(|| format!("There is no znode {path}"))?;
    let mut children = children.unwrap_or_default();
    children.sort_by_key(|name| name.parse::<u64>().ok());
    children.truncate(SHOWN_CHILDREN);
    let is_secret = MAY_HOLD_SECRETS.iter().any(|place| path.contains(place));
    Ok(Json(json!({
        "data": (!is_secret).then(|| Payload::new(&data, SHOWN_BYTES)),
        "children": children,
        "child_count": stat.num_children,
        "version": stat.version,
        "czxid": stat.czxid.to_string(),
        "created_ms": stat.ctime,
        "modified_ms": stat.mtime,
        "owner": (stat.ephemeral_owner != 0).then(|| format!("{:#x}", stat.ephemeral_owner)),
    })))
}
