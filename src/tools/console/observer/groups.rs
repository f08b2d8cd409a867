//! Follows the consumer groups: their members, their offsets and their lag.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::time::Instant;
use zurau_client::cluster::{Cluster, ClusterError};
use zurau_client::consumer::{Group, GroupDescription, Offsets, list_groups};
use zurau_wire::clock::now_ms;
use zurau_wire::ids::{Offset, TopicPartition};

use super::series::Series;
use super::{ClusterStats, Observer, POLL_INTERVAL, pause_between_polls};
use crate::console::Phrase;

const ASKED_AT_ONCE: usize = 8;

#[derive(Default)]
pub struct Groups {
    /// Why the groups could not be listed last time. Those known before are kept.
    pub trouble: Option<Phrase>,
    pub known: BTreeMap<String, GroupView>,
}

#[derive(Serialize)]
pub struct GroupView {
    pub heard_ms: i64,
    #[serde(flatten)]
    pub description: GroupDescription,
    pub partitions: Vec<Progress>,
    pub lag: i64,
    pub history: Series,
}

#[derive(Serialize)]
pub struct Progress {
    #[serde(flatten)]
    pub partition: TopicPartition,
    pub committed: Option<Offset>,
    high_watermark: Option<Offset>,
    lag: Option<i64>,
}

pub async fn follow(observer: Arc<Observer>) {
    let (mut bootstrap, mut cluster) = (Vec::new(), observer.polling_client(Vec::new()));
    loop {
        let began = Instant::now();
        let registered = observer.layout().bootstrap();
        if registered != bootstrap {
            (cluster, bootstrap) = (observer.polling_client(registered.clone()), registered);
        }
        let listed = list_groups(&cluster).await;
        observer.groups.send_modify(|groups| {
            groups.trouble =
                listed.as_ref().err().map(|error| Phrase::of_error(&error.to_string()));
            groups.known.retain(|name, _| listed.as_ref().map_or(true, |all| all.contains(name)));
        });
        let names =
            listed.unwrap_or_else(|_| observer.groups.borrow().known.keys().cloned().collect());
        let looks = stream::iter(names).map(|name| look_at(&observer, &cluster, name));
        // A group that does not answer stays as it was, and shows its age.
        looks.buffer_unordered(ASKED_AT_ONCE).count().await;
        pause_between_polls(POLL_INTERVAL, began).await;
    }
}

async fn look_at(observer: &Observer, cluster: &Cluster, name: String) -> Result<(), ClusterError> {
    let mut group = Group::new(cluster, &name);
    let (description, committed) = (group.describe().await?, group.committed().await?);
    let partitions = progress(&description, &committed, &observer.stats.borrow());
    let lag = partitions.iter().filter_map(|progress| progress.lag).sum();
    observer.groups.send_modify(|groups| {
        let mut history = groups.known.remove(&name).map(|view| view.history).unwrap_or_default();
        history.push(lag);
        let view = GroupView { heard_ms: now_ms(), description, partitions, lag, history };
        groups.known.insert(name, view);
    });
    Ok(())
}

fn progress(group: &GroupDescription, committed: &Offsets, stats: &ClusterStats) -> Vec<Progress> {
    let assigned = group.members.iter().flat_map(|member| &member.assignment);
    let partitions: BTreeSet<_> = assigned.chain(committed.keys()).collect();
    let progress = partitions.into_iter().map(|partition| {
        let committed = committed.get(partition).copied();
        let high_watermark = stats.extents.get(partition).map(|extent| extent.high_watermark);
        // The two are read at different moments, so a commit may seem to be ahead.
        let lag = high_watermark.zip(committed).map(|(end, done)| (end - done).max(0));
        Progress { partition: partition.clone(), committed, high_watermark, lag }
    });
    progress.collect()
}
