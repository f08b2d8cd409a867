//! Reads the cluster, refuses a goal that is unsafe in it, and asks the planner.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, bail, ensure};
use futures_util::future::try_join_all;
use indicatif::DecimalBytes;
use itertools::Itertools;
use zurau_client::admin::{Admin, LogDir};
use zurau_client::cluster::{Metadata, PartitionMetadata, Topics};
use zurau_wire::config::{Settings, TopicConfig};
use zurau_wire::ids::{BrokerId, TopicName, TopicPartition};

use super::Goal;
use super::plan::Plan;
use super::planner::{self, Freedom, Partition};
use crate::cli::admin::reassign::progress::{Stored, sizes};
use crate::cli::admin::target::effective_configs;
use crate::cli::admin::whole_cluster::{self, first_few};
use crate::cli::topic_names::no_such_topic;

/// The share of a broker's free space that copies may take. The rest is for the writes meanwhile.
const ROOM_PERCENT: u64 = 90;

type Partitions<'a> = [(TopicPartition, &'a PartitionMetadata)];

pub async fn newest_metadata(admin: &Admin, topics: Topics<'_>) -> anyhow::Result<Metadata> {
    Ok(admin.cluster().retry(|| whole_cluster::at_controller(admin, topics)).await?)
}

pub async fn plan(admin: &Admin, goal: &Goal, throttle: u64) -> anyhow::Result<Plan> {
    ensure_none_moving(&admin.reassignments().await?.into_keys().collect_vec())?;
    let metadata = newest_metadata(admin, Topics::All).await?;
    let stored = try_join_all(metadata.brokers.keys().map(|&id| async move {
        let directories = admin.log_dirs(id).await;
        anyhow::Ok((
            id,
            directories.with_context(|| format!("The sizes on broker {id} are unknown"))?,
        ))
    }));
    let stored: Stored = stored.await?.into_iter().collect();
    whole_cluster::ensure_none_hidden(admin, &metadata, stored.values().flatten()).await?;
    if let (Some(topic), Some(factor)) = (&goal.topic, goal.replication_factor) {
        check_factor(admin, &metadata, topic, factor.into()).await?;
    }

    let partitions = whole_cluster::partitions(&metadata).collect_vec();
    let staying = metadata.brokers.keys().copied().filter(|id| !goal.drain.contains(id));
    let staying = staying.collect_vec();
    check_brokers(goal, &metadata, &stored, &partitions)?;
    check_partitions(goal, &partitions, staying.len())?;
    let racks = racks(goal, &metadata, &staying, &partitions)?;

    let sizes = sizes(&stored);
    let bytes = partitions.iter().map(|(id, _)| sizes.get(id).copied().unwrap_or(0)).collect_vec();
    let targets = targets(goal, &staying, &racks, &partitions, &bytes);
    let placed = itertools::izip!(partitions, bytes, targets);
    let plan = Plan::new(goal, &metadata, throttle, placed);
    for (id, growth) in plan.growth() {
        ensure_room(id, growth, stored.get(&id).map_or(&[], Vec::as_slice))?;
    }
    Ok(plan)
}

/// Refuses to drain a broker that the cluster does not know, which is likely a slip of the fingers.
pub async fn check_ids(admin: &Admin, drained: &[BrokerId]) -> anyhow::Result<()> {
    let live = newest_metadata(admin, Topics::Named(&[])).await?.brokers;
    for &id in drained.iter().filter(|id| !live.contains_key(id)) {
        whole_cluster::ensure_known(&newest_metadata(admin, Topics::All).await?, id)?;
    }
    Ok(())
}

pub fn ensure_none_moving(moving: &[TopicPartition]) -> anyhow::Result<()> {
    ensure!(
        moving.is_empty(),
        "Another reassignment is moving {}; wait for its end, or cancel it with `zurau \
         reassign-partitions --cancel`",
        first_few(moving)
    );
    Ok(())
}

/// A broker that does not tell its free space is taken to have enough.
fn ensure_room(broker: BrokerId, bytes: u64, directories: &[LogDir]) -> anyhow::Result<()> {
    // Directories that report the same figures are taken to share a file system.
    let disks = directories.iter().filter_map(|it| it.space);
    let disks = disks.unique_by(|it| (it.total_bytes, it.usable_bytes));
    let Some(free) = disks.map(|it| it.usable_bytes).reduce(u64::saturating_add) else {
        return Ok(());
    };
    ensure!(
        bytes <= free / 100 * ROOM_PERCENT,
        "Broker {broker} would get {}, and has only {} free; make room there, or add a broker",
        DecimalBytes(bytes),
        DecimalBytes(free)
    );
    Ok(())
}

/// A broker chooses the directory of a new replica by its number of partitions, not by its free
/// space. So the copies that begin together must fit the fullest one.
pub fn ensure_room_anywhere(
    broker: BrokerId,
    bytes: u64,
    directories: &[LogDir],
) -> anyhow::Result<()> {
    directories.chunks(1).try_for_each(|directory| ensure_room(broker, bytes, directory))
}

async fn check_factor(
    admin: &Admin,
    metadata: &Metadata,
    topic: &TopicName,
    factor: usize,
) -> anyhow::Result<()> {
    let configs = effective_configs(admin, std::slice::from_ref(topic)).await?;
    let config = configs.get(topic).ok_or_else(|| no_such_topic(topic, metadata.topics.keys()))?;
    let minimum = TopicConfig::resolve(Settings::defaults(), config).min_insync_replicas;
    ensure!(
        factor >= minimum,
        "With a replication factor of {factor}, {topic} would refuse acks=all, because its \
         min.insync.replicas is {minimum}; lower that first with `zurau configs`"
    );
    Ok(())
}

fn check_brokers(
    goal: &Goal,
    metadata: &Metadata,
    stored: &Stored,
    partitions: &Partitions,
) -> anyhow::Result<()> {
    let is_live = |id: &BrokerId| metadata.brokers.contains_key(id);
    let covered = partitions.iter().filter(|(id, _)| goal.covers(&id.topic));
    let mut holders = covered.flat_map(|(_, it)| &it.replicas);
    if let Some(id) = holders.find(|id| !is_live(id) && !goal.drain.contains(id)) {
        bail!(
            "Broker {id} has replicas and is not running; start it, or move them to the others \
             with --drain {id}"
        );
    }
    for (id, directories) in stored.iter().filter(|(id, _)| !goal.drain.contains(id)) {
        if let Some(LogDir { path, .. }) = directories.iter().find(|it| it.error.is_some()) {
            bail!(
                "The log directory {path:?} of broker {id} has failed; mend it, or move the \
                 broker's replicas to the others with --drain {id}"
            );
        }
    }
    Ok(())
}

fn check_partitions(goal: &Goal, partitions: &Partitions, staying: usize) -> anyhow::Result<()> {
    ensure!(staying > 0, "No broker would be left");
    let covered = partitions.iter().filter(|(id, _)| goal.covers(&id.topic));
    let offline = covered.clone().filter(|(_, it)| it.leader.is_none()).map(|(id, _)| id);
    let offline = offline.collect_vec();
    ensure!(
        offline.is_empty(),
        "There is no leader to tell the size of {}, or to copy from; `zurau status` shows the way \
         out",
        first_few(&offline)
    );
    match goal.replication_factor {
        Some(factor) => ensure!(
            usize::from(factor) <= staying,
            "A replication factor of {factor} needs as many brokers, and only {staying} can take \
             replicas"
        ),
        None => {
            let too_wide = covered.filter(|(_, it)| it.replicas.len() > staying);
            let topics = too_wide.map(|(id, _)| &id.topic).dedup().collect_vec();
            ensure!(
                topics.is_empty(),
                "The brokers that are left are too few for the replicas of {}; start another, or \
                 first add --topic NAME --replication-factor {staying} for each",
                first_few(&topics)
            );
        }
    }
    Ok(())
}

/// The number of each staying broker's rack.
fn racks(
    goal: &Goal,
    metadata: &Metadata,
    staying: &[BrokerId],
    partitions: &Partitions,
) -> anyhow::Result<Vec<usize>> {
    let rack = |id: &BrokerId| {
        metadata.brokers.get(id)?.rack.as_ref().filter(|_| !goal.disable_rack_aware)
    };
    let names = staying.iter().filter_map(rack).unique().collect_vec();
    if let Some(id) = staying.iter().find(|id| rack(id).is_none() && !names.is_empty()) {
        bail!(
            "Broker {id} has no broker.rack, and others have one; set it, or plan without racks \
             with --disable-rack-aware"
        );
    }
    let left = names.len().max(1);
    let is_narrowed = |(id, it): &&(TopicPartition, &PartitionMetadata)| {
        goal.covers(&id.topic)
            && factor(goal, it) > left
            && it.replicas.iter().filter_map(rack).collect::<BTreeSet<_>>().len() > left
    };
    if !goal.drain.is_empty() && !goal.allow_fewer_racks {
        let topics = partitions.iter().filter(is_narrowed).map(|(id, _)| &id.topic).dedup();
        let topics = topics.collect_vec();
        ensure!(
            topics.is_empty(),
            "The drain empties a rack, so {} would lie in fewer racks than now; start another \
             broker in that rack, or add --allow-fewer-racks",
            first_few(&topics)
        );
    }
    Ok(staying
        .iter()
        .map(|id| names.iter().position(|&it| Some(it) == rack(id)).unwrap_or(0))
        .collect())
}

/// The number of replicas that a partition which the goal covers is to have.
fn factor(goal: &Goal, partition: &PartitionMetadata) -> usize {
    goal.replication_factor.map_or(partition.replicas.len(), usize::from)
}

/// The replicas that each partition is to have.
fn targets(
    goal: &Goal,
    staying: &[BrokerId],
    racks: &[usize],
    partitions: &Partitions,
    bytes: &[u64],
) -> Vec<Vec<BrokerId>> {
    let numbers: HashMap<_, _> = staying.iter().zip(0..).collect();
    let described = partitions.iter().zip(bytes).map(|((id, it), &bytes)| {
        let replicas = it.replicas.iter().filter_map(|id| numbers.get(id).copied()).collect_vec();
        let (factor, freedom) = match &goal.topic {
            None => (factor(goal, it), Freedom::Any),
            Some(only) if *only == id.topic => (factor(goal, it), Freedom::NoExtraCopies),
            Some(_) => (replicas.len(), Freedom::Fixed),
        };
        // Another topic's partition that lies only on brokers that do not stay burdens nobody.
        (factor > 0).then_some(Partition { replicas, factor, bytes, freedom })
    });
    let described = described.collect_vec();
    let has_place = described.iter().map(Option::is_some).collect_vec();
    let mut planned =
        planner::plan(racks, &described.into_iter().flatten().collect_vec()).into_iter();
    let targets = partitions.iter().zip(has_place).map(|((id, it), has_place)| {
        match has_place.then(|| planned.next()).flatten().filter(|_| goal.covers(&id.topic)) {
            Some(numbers) => numbers.into_iter().map(|number| staying[number]).collect(),
            None => it.replicas.clone(),
        }
    });
    targets.collect()
}

#[cfg(test)]
mod tests {
    use zurau_client::admin::DiskSpace;

    use super::*;

    fn directories(disks: &[(u64, u64)]) -> Vec<LogDir> {
        let directory = |&(total_bytes, usable_bytes)| LogDir {
            path: String::new(),
            error: None,
            replicas: Vec::new(),
            strays: Vec::new(),
            space: Some(DiskSpace { total_bytes, usable_bytes }),
        };
        disks.iter().map(directory).collect()
    }

    #[test]
    fn a_batch_must_fit_the_fullest_disk() {
        let disks = directories(&[(7000, 6000), (5000, 1000)]);
        assert!(ensure_room_anywhere(BrokerId(1), 900, &disks).is_ok());
        assert!(ensure_room_anywhere(BrokerId(1), 901, &disks).is_err());
    }

    #[test]
    fn copies_must_fit_the_disks_and_leave_a_tenth_of_their_room() {
        let fits =
            |bytes, disks: &[_]| ensure_room(BrokerId(1), bytes, &directories(disks)).is_ok();
        assert!(fits(900, &[(5000, 1000)]) && !fits(901, &[(5000, 1000)]));
        assert!(fits(1800, &[(5000, 1000), (7000, 1000)]));
        assert!(!fits(1800, &[(5000, 1000), (5000, 1000)]));
        assert!(fits(u64::MAX, &[]));
    }
}
