//! `zurau explain`: one topic's partitions, replica by replica.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::ensure;
use axum::body::to_bytes;
use futures_util::future::join_all;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use zurau_client::admin::{Admin, IsolationLevel, OffsetSpec, PerPartition};
use zurau_client::cluster::PartitionMetadata;
use zurau_wire::ids::{
    Address, BrokerId, LeaderEpoch, Offset, ProducerId, TopicName, TopicPartition,
};

use super::diagnosis::{Diagnosis, ReplicaState};
use super::{Inspection, best_effort};
use crate::broker_http::HttpClient;
use crate::cli::admin::target::{Target, TargetArgs, Topic};
use crate::cli::output::OutputArgs;
use crate::cli::topic_names::no_such_topic;

const LARGEST_HTTP_ANSWER: usize = 16 << 20;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  zurau explain orders --bootstrap-server localhost:9092
  zurau explain orders 0 --zookeeper localhost:2181 --output json")]
pub struct Args {
    topic: TopicName,
    /// By default, all of them
    partition: Option<i32>,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    output: OutputArgs,
}

/// An offset is `None` if the broker that knows it did not answer.
#[derive(Serialize)]
struct Explanation {
    #[serde(flatten)]
    id: TopicPartition,
    leader: Option<BrokerId>,
    leader_epoch: Option<LeaderEpoch>,
    /// In assignment order.
    replicas: Vec<Replica>,
    log_start_offset: Option<Offset>,
    high_watermark: Option<Offset>,
    last_stable_offset: Option<Offset>,
    open_transactions: Vec<OpenTransaction>,
    next_leader: Option<Successor>,
    trouble: Option<Diagnosis>,
}

#[derive(Serialize)]
struct Replica {
    broker: BrokerId,
    standing: ReplicaState,
    in_isr: bool,
    log_end_offset: Option<Offset>,
}

#[derive(Serialize, Deserialize)]
struct OpenTransaction {
    /// Kafka's protocol does not tell; the leader's HTTP listener does.
    producer_id: Option<ProducerId>,
    first_offset: Offset,
}

#[derive(Serialize)]
struct Successor {
    broker: BrokerId,
    unclean: bool,
}

/// What the brokers say about the partitions.
#[derive(Default)]
struct Offsets {
    starts: PerPartition<Option<Offset>>,
    stable: PerPartition<Option<Offset>>,
    watermarks: PerPartition<Option<Offset>>,
    ends: BTreeMap<BrokerId, PerPartition<Option<Offset>>>,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let explanations = self.target.with(async |target| self.explain(target).await).await?;
        self.output.print(&explanations, |out, explanations| {
            explanations.iter().enumerate().try_for_each(|(index, explanation)| {
                write!(out, "{}", if index > 0 { "\n" } else { "" })?;
                explanation.write(out)
            })
        })
    }

    async fn explain(&self, target: &Target) -> anyhow::Result<Vec<Explanation>> {
        let admin = self.target.brokers(target).await?;
        let inspection = Inspection::of(target, admin, std::slice::from_ref(&self.topic)).await?;
        let Some(topic) = inspection.snapshot.topics.first() else {
            return Err(no_such_topic(&self.topic, &target.topic_names().await?));
        };
        let is_wanted = |it: &&PartitionMetadata| self.partition.is_none_or(|n| n == it.partition);
        let partitions = topic.partitions.iter().filter(is_wanted).collect_vec();
        let last = topic.partitions.len().saturating_sub(1);
        ensure!(!partitions.is_empty(), "Topic '{}' has only partitions 0 to {last}", topic.name);

        let offsets = match &inspection.admin {
            Some(admin) => Offsets::ask(admin, &inspection, topic, &partitions).await,
            None => Offsets::default(),
        };
        let explain = |partition| Explanation::new(&inspection, topic, partition, &offsets);
        let mut explanations = partitions.into_iter().map(explain).collect_vec();

        let mut open =
            explanations.iter_mut().filter(|it| !it.open_transactions.is_empty()).peekable();
        if open.peek().is_some() {
            let listeners = inspection.ask_zookeeper(target, async |it| it.http_addresses().await);
            let listeners = listeners.await.unwrap_or_default();
            let client = HttpClient::new(self.target.command_config())?;
            join_all(open.map(|explanation| async {
                let listener = listeners.get(&explanation.leader?)?;
                let broker = &inspection.snapshot.brokers.get(&explanation.leader?)?.address;
                explanation.open_transactions =
                    best_effort(open_transactions(&client, listener, broker, &explanation.id))
                        .await?;
                Some(())
            }))
            .await;
        }
        Ok(explanations)
    }
}

impl Offsets {
    async fn ask(
        admin: &Admin,
        inspection: &Inspection,
        topic: &Topic,
        partitions: &[&PartitionMetadata],
    ) -> Self {
        let id = |partition: &PartitionMetadata| topic.name.partition(partition.partition);
        let by_leader = (partitions.iter())
            .filter_map(|partition| {
                Some((inspection.snapshot.live_leader(partition)?, id(partition)))
            })
            .into_group_map();
        // Each leader is asked separately, so that a frozen one does not lose the others' results.
        let from_leaders = join_all(by_leader.values().map(|led| async move {
            let list = async |position, isolation| {
                let positions = led.iter().map(|id| (id.clone(), position)).collect();
                best_effort(admin.list_offsets(&positions, isolation)).await
            };
            let starts = list(OffsetSpec::Earliest, IsolationLevel::ReadUncommitted).await?;
            // The high watermark is read first. Otherwise, records that arrive in between would put
            // it above the last stable offset, and look like an open transaction.
            let watermarks = list(OffsetSpec::Latest, IsolationLevel::ReadUncommitted).await?;
            let stable = list(OffsetSpec::Latest, IsolationLevel::ReadCommitted).await?;
            Some((starts, stable, watermarks))
        }));
        let mut offsets = Self::default();
        for (starts, stable, watermarks) in from_leaders.await.into_iter().flatten() {
            offsets.starts.extend(starts);
            offsets.stable.extend(stable);
            offsets.watermarks.extend(watermarks);
        }

        let by_broker = (partitions.iter())
            .flat_map(|partition| partition.replicas.iter().map(|&broker| (broker, id(partition))))
            .filter(|(broker, _)| inspection.snapshot.brokers.contains_key(broker))
            .into_group_map();
        let ends = join_all(by_broker.into_iter().map(|(broker, held)| async move {
            Some((broker, best_effort(admin.log_ends(broker, held)).await?))
        }));
        offsets.ends = ends.await.into_iter().flatten().collect();
        offsets
    }
}

impl Explanation {
    fn new(
        inspection: &Inspection,
        topic: &Topic,
        partition: &PartitionMetadata,
        offsets: &Offsets,
    ) -> Self {
        let id = topic.name.partition(partition.partition);
        let offset = |answers: &PerPartition<Option<Offset>>| answers.get(&id)?.ok()?;
        let replica_states = inspection.replica_states(topic, partition);
        let replicas = replica_states.iter().map(|&(broker, standing)| Replica {
            broker,
            standing,
            in_isr: partition.isr.contains(&broker),
            log_end_offset: offsets.ends.get(&broker).and_then(offset),
        });
        let replicas = replicas.collect_vec();
        let high_watermark = offset(&offsets.watermarks);
        let last_stable_offset = offset(&offsets.stable).zip(high_watermark).map(|(a, b)| a.min(b));
        let oldest_open = last_stable_offset.filter(|&stable| Some(stable) < high_watermark);
        Self {
            leader: inspection.snapshot.live_leader(partition),
            leader_epoch: partition.leader_epoch,
            next_leader: successor(topic, &replicas),
            replicas,
            log_start_offset: offset(&offsets.starts),
            high_watermark,
            last_stable_offset,
            open_transactions: Vec::from_iter(
                oldest_open.map(|first_offset| OpenTransaction { producer_id: None, first_offset }),
            ),
            trouble: inspection.diagnose(topic, partition),
            id,
        }
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let show = |offset: Option<Offset>| offset.map_or("unknown".into(), |it| it.to_string());
        match self.leader {
            Some(leader) => write!(out, "{}: broker {leader} leads", self.id)?,
            None => write!(out, "{}: no leader", self.id)?,
        }
        let epoch = self.leader_epoch.iter().map(|epoch| format!(", leader epoch {epoch}"));
        writeln!(out, "{}\n  Replicas, in assignment order:", epoch.format(""))?;
        for Replica { broker, standing, in_isr, log_end_offset } in &self.replicas {
            let last = if *in_isr && !standing.is_online() { ", still in the ISR" } else { "" };
            let end = show(*log_end_offset);
            writeln!(out, "    broker {broker:<5} {standing:<12} log end offset {end}{last}")?;
        }
        writeln!(out, "  Log start offset:    {}", show(self.log_start_offset))?;
        writeln!(out, "  High watermark:      {}", show(self.high_watermark))?;
        writeln!(out, "  Last stable offset:  {}", show(self.last_stable_offset))?;
        for OpenTransaction { producer_id, first_offset } in &self.open_transactions {
            let owner = producer_id.iter().map(|id| format!(", of producer {id}")).format("");
            writeln!(out, "  Open transaction:    from offset {first_offset}{owner}")?;
        }
        let next = match self.next_leader {
            Some(Successor { broker, unclean: false }) => {
                format!("broker {broker}, the first other replica that is alive and in sync")
            }
            Some(Successor { broker, unclean: true }) => {
                format!("broker {broker}, uncleanly: the records that it lacks would be lost")
            }
            None => "nobody, since no other replica is alive and in sync".to_owned(),
        };
        writeln!(out, "  Next leader:         {next}")?;
        self.trouble.iter().try_for_each(|Diagnosis { condition, cause, way_out }| {
            writeln!(out, "  {condition}\n    Cause:   {cause}\n    Way out: {way_out}")
        })
    }
}

/// Whom the controller would elect if the leader went now. For an unclean election it compares the
/// logs' leader epochs before their lengths, but brokers tell a client only the length.
fn successor(topic: &Topic, replicas: &[Replica]) -> Option<Successor> {
    if let Some(in_sync) = replicas.iter().find(|it| it.standing == ReplicaState::InSync) {
        return Some(Successor { broker: in_sync.broker, unclean: false });
    }
    let live =
        replicas.iter().filter(|it| it.standing.is_online() && it.standing != ReplicaState::Leader);
    let longest = live.min_by_key(|it| Reverse(it.log_end_offset))?;
    let is_allowed = topic.resolved.unclean_leader_election_enable;
    is_allowed.then_some(Successor { broker: longest.broker, unclean: true })
}

/// Asks a leader's HTTP listener.
async fn open_transactions(
    client: &HttpClient,
    listener: &Address,
    broker: &Address,
    id: &TopicPartition,
) -> anyhow::Result<Vec<OpenTransaction>> {
    #[derive(Deserialize)]
    struct Detail {
        open_transactions: Vec<OpenTransaction>,
    }

    let answer = client
        .open(listener, broker, &format!("/partitions/{}/{}", id.topic, id.partition))
        .await?;
    let page = to_bytes(answer, LARGEST_HTTP_ANSWER).await?;
    Ok(serde_json::from_slice::<Detail>(&page)?.open_transactions)
}
