//! Waiting until partitions are served, at little cost to the brokers that are being timed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use itertools::Itertools;
use zurau_client::admin::{Admin, IsolationLevel, OffsetSpec};
use zurau_client::cluster::{Cluster, Topics};
use zurau_wire::ids::{BrokerId, TopicPartition};

use crate::lab::WAIT_LIMIT;

/// Until each partition's leader has told a client where it ends.
pub async fn until_led(client: Cluster, partitions: &[TopicPartition]) -> Result<()> {
    let admin = Admin::new(client);
    until_none_left(partitions, async |left| {
        let Ok(known) = admin.cluster().metadata(Topics::All).await else { return };
        let led = left.iter().filter_map(|each| Some((known.leader(each).ok()?, each.clone())));
        for (leader, some) in led.into_group_map() {
            let latest: BTreeMap<_, _> =
                some.into_iter().map(|it| (it, OffsetSpec::Latest)).collect();
            let ends = admin.list_offsets_at(
                leader,
                latest,
                IsolationLevel::ReadUncommitted,
                BrokerId::NONE,
            );
            for (partition, _) in ends.await.iter().flatten().filter(|(_, end)| end.is_ok()) {
                left.remove(partition);
            }
        }
    })
    .await
}

/// Until the broker holds a replica of each partition, as leader or follower.
pub async fn until_held(
    client: Cluster,
    by: BrokerId,
    partitions: &[TopicPartition],
) -> Result<()> {
    let admin = Admin::new(client);
    until_none_left(partitions, async |left| {
        let ends = admin.log_ends(by, left.iter().cloned()).await;
        for (partition, _) in ends.iter().flatten().filter(|(_, end)| end.is_ok()) {
            left.remove(partition);
        }
    })
    .await
}

/// Until every replica of each partition is in sync.
pub async fn until_in_sync(client: Cluster, partitions: &[TopicPartition]) -> Result<()> {
    until_none_left(partitions, async |left| {
        let Ok(known) = client.metadata(Topics::All).await else { return };
        left.retain(|it| !known.partition(it).is_ok_and(|it| it.isr.len() == it.replicas.len()));
    })
    .await
}

/// Pauses between probes for a thirtieth of the elapsed time, which bounds the measurement's error.
async fn until_none_left(
    partitions: &[TopicPartition],
    mut probe: impl AsyncFnMut(&mut BTreeSet<TopicPartition>),
) -> Result<()> {
    let (started, mut left) = (Instant::now(), partitions.iter().cloned().collect());
    loop {
        probe(&mut left).await;
        let Some(first) = left.first() else { return Ok(()) };
        ensure!(started.elapsed() < WAIT_LIMIT, "waited in vain for {first}, of {}", left.len());
        tokio::time::sleep((started.elapsed() / 30).max(Duration::from_millis(1))).await;
    }
}
