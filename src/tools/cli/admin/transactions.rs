//! `kafka-transactions.sh`: transactions and producers, and the way out of one that hangs.
//!
//! A transaction hangs if a partition holds it open but no coordinator will send its marker.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use kafka_protocol::messages::ListTransactionsRequest;
use kafka_protocol::messages::describe_producers_response::ProducerState;
use kafka_protocol::messages::describe_transactions_response::TransactionState;
use zurau_client::admin::Admin;
use zurau_client::cluster::{ClusterError, Topics};
use zurau_client::{ClientError, Failure, flatten};
use zurau_wire::clock;
use zurau_wire::ids::{
    BrokerId, CoordinatorEpoch, LeaderEpoch, ProducerEpoch, ProducerId, TopicName, TopicPartition,
};
use zurau_wire::protocol::Wire;

use crate::cli::bootstrap::ClusterArgs;
use crate::cli::output::{say, say_error};
use crate::cli::topic_names::check_absence;

const MINUTE_MS: i64 = 60_000;

#[derive(clap::Args)]
#[command(after_help = "Example:
  zurau transactions --bootstrap-server localhost:9092 find-hanging --topic orders")]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the transactional ids of all coordinators
    List {
        /// Only those whose latest transaction began more than this long ago
        #[arg(long, value_name = "MS", allow_negative_numbers = true)]
        duration_filter: Option<i64>,
    },
    /// Show the latest transaction of one transactional id
    Describe {
        /// The producer's transactional.id
        #[arg(long, value_name = "ID")]
        transactional_id: String,
    },
    /// Show the producers that a partition knows
    DescribeProducers {
        #[command(flatten)]
        partition: PartitionArgs,
        /// Ask the replica on this broker instead of the leader
        #[arg(long, value_name = "ID")]
        broker_id: Option<BrokerId>,
    },
    /// Find open transactions that no coordinator will end
    FindHanging(FindHanging),
    /// Abort a transaction that hangs, in one partition
    Abort(Abort),
}

#[derive(clap::Args)]
struct PartitionArgs {
    /// The topic
    #[arg(long)]
    topic: TopicName,
    /// The partition's number
    #[arg(long, value_name = "N")]
    partition: i32,
}

#[derive(clap::Args)]
struct FindHanging {
    /// Search the replicas on this broker
    #[arg(long, value_name = "ID", required_unless_present = "topic")]
    broker_id: Option<BrokerId>,
    /// Search this topic
    #[arg(long)]
    topic: Option<TopicName>,
    /// Search only this partition of it
    #[arg(long, value_name = "N", requires = "topic")]
    partition: Option<i32>,
    /// Leave out producers that have written within this time
    #[arg(long, value_name = "MINUTES", default_value_t = 15)]
    max_transaction_timeout: u32,
}

#[derive(clap::Args)]
struct Abort {
    #[command(flatten)]
    partition: PartitionArgs,
    /// The transaction's first offset, as find-hanging shows it
    #[arg(long, value_name = "OFFSET", required_unless_present = "producer_id")]
    #[arg(conflicts_with_all = ["producer_id", "producer_epoch", "coordinator_epoch"])]
    start_offset: Option<i64>,
    /// Name the producer instead, for a leader that is older than Kafka 3.0
    #[arg(long, value_name = "ID", requires_all = ["producer_epoch", "coordinator_epoch"])]
    producer_id: Option<i64>,
    /// With --producer-id: its epoch
    #[arg(long, value_name = "EPOCH", requires = "producer_id")]
    producer_epoch: Option<i16>,
    /// With --producer-id: the coordinator epoch of its last marker, or -1
    #[arg(long, value_name = "EPOCH", requires = "producer_id", allow_negative_numbers = true)]
    coordinator_epoch: Option<i32>,
}

impl Args {
    pub async fn run(self) -> Result<()> {
        let admin = &Admin::new(self.cluster.cluster()?);
        match self.action {
            Action::List { duration_filter } => list(admin, duration_filter.unwrap_or(-1)).await,
            Action::Describe { transactional_id } => describe(admin, &transactional_id).await,
            Action::DescribeProducers { partition, broker_id } => {
                describe_producers(admin, partition.id(), broker_id).await
            }
            Action::FindHanging(args) => args.run(admin).await,
            Action::Abort(args) => args.run(admin).await,
        }
    }
}

impl PartitionArgs {
    fn id(&self) -> TopicPartition {
        self.topic.partition(self.partition)
    }
}

/// The cells of one row.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}

async fn list(admin: &Admin, duration_ms: i64) -> Result<()> {
    let filters = ListTransactionsRequest::default().with_duration_filter(duration_ms.max(-1));
    let listed = admin.list_transactions(&filters).await?.listed;
    let rows = listed.into_iter().map(|(coordinator, it)| {
        row![it.transactional_id.as_str(), coordinator, it.producer_id.0, it.transaction_state]
    });
    if let Err(error) = coordinators(admin).await {
        say_error!("The list may be incomplete: {error:#}");
    }
    print_table("TransactionalId Coordinator ProducerId TransactionState", rows.sorted())
}

async fn describe(admin: &Admin, id: &str) -> Result<()> {
    let Some((coordinator, it)) = admin.describe_transaction(id).await? else {
        bail!("No producer has the transactional id {id:?}; `list` shows those that exist");
    };
    let started = Some(it.transaction_start_time_ms).filter(|&ms| ms >= 0);
    let row = row![
        coordinator,
        id,
        it.producer_id.0,
        it.producer_epoch,
        it.transaction_state,
        it.transaction_timeout_ms,
        or_none(started),
        or_none(started.map(|ms| clock::now_ms() - ms)),
        partitions_of(&it).join(","),
    ];
    let titles = "CoordinatorId TransactionalId ProducerId ProducerEpoch TransactionState \
        TransactionTimeoutMs CurrentTransactionStartTimeMs TransactionDurationMs TopicPartitions";
    print_table(titles, [row])
}

async fn describe_producers(
    admin: &Admin,
    partition: TopicPartition,
    broker: Option<BrokerId>,
) -> Result<()> {
    let rows = producers(admin, vec![partition], broker).await?.into_iter().map(|(_, it)| {
        row![
            it.producer_id.0,
            it.producer_epoch,
            it.coordinator_epoch,
            it.last_sequence,
            it.last_timestamp,
            or_none(start_offset(&it)),
        ]
    });
    let titles = "ProducerId ProducerEpoch LatestCoordinatorEpoch LastSequence LastTimestamp \
        CurrentTransactionStartOffset";
    print_table(titles, rows)
}

impl FindHanging {
    async fn run(self, admin: &Admin) -> Result<()> {
        let now = clock::now_ms();
        let horizon = now - i64::from(self.max_transaction_timeout) * MINUTE_MS;
        let hanging =
            hanging(admin, self.partitions(admin).await?, self.broker_id, horizon).await?;
        let rows = hanging.iter().map(|(id, it)| {
            row![
                id.topic,
                id.partition,
                it.producer_id.0,
                it.producer_epoch,
                it.coordinator_epoch,
                it.current_txn_start_offset,
                it.last_timestamp,
                (now - it.last_timestamp) / MINUTE_MS,
            ]
        });
        let titles = "Topic Partition ProducerId ProducerEpoch CoordinatorEpoch StartOffset \
            LastTimestamp Duration(min)";
        print_table(titles, rows)
    }

    async fn partitions(&self, admin: &Admin) -> Result<Vec<TopicPartition>> {
        let topics = match (&self.topic, self.partition) {
            (Some(topic), Some(index)) => return Ok(vec![topic.partition(index)]),
            (Some(topic), None) => Topics::Named(std::slice::from_ref(topic)),
            (None, _) => Topics::All,
        };
        let (metadata, mut found) = (admin.metadata(topics).await?, Vec::new());
        for (topic, partitions) in metadata.topics {
            let partitions = partitions.map_err(ClusterError::from);
            for partition in partitions.with_context(|| format!("Cannot search {topic}"))? {
                if self.broker_id.is_none_or(|broker| partition.replicas.contains(&broker)) {
                    found.push(topic.partition(partition.partition));
                }
            }
        }
        Ok(found)
    }
}

/// The open transactions that no coordinator will end, of the producers that last wrote before
/// `horizon_ms`. The leaders are asked, or else the replicas on `broker`.
pub async fn hanging(
    admin: &Admin,
    partitions: Vec<TopicPartition>,
    broker: Option<BrokerId>,
    horizon_ms: i64,
) -> Result<Vec<(TopicPartition, ProducerState)>> {
    let mut open = producers(admin, partitions, broker).await?;
    open.retain(|(_, it)| start_offset(it).is_some() && it.last_timestamp < horizon_ms);
    let ids = open.iter().map(|(_, it)| ProducerId(it.producer_id.0));
    let known = known_to_coordinators(admin, ids.collect()).await?;
    open.retain(|(id, it)| !known.contains_key(&(id.clone(), ProducerId(it.producer_id.0))));

    // A transaction may have ended between the two questions.
    let suspects: BTreeSet<_> = open.iter().map(|(id, it)| (id, start_offset(it))).collect();
    let partitions = open.iter().map(|(id, _)| id.clone()).collect();
    let mut hanging = producers(admin, partitions, broker).await?;
    hanging.retain(|(id, it)| suspects.contains(&(id, start_offset(it))));
    Ok(hanging)
}

impl Abort {
    async fn run(self, admin: &Admin) -> Result<()> {
        let partition = self.partition.id();
        let named = (self.producer_id, self.producer_epoch, self.coordinator_epoch);
        let (producer, epoch, coordinator_epoch) = match named {
            (Some(id), Some(epoch), Some(coordinator_epoch)) => (id, epoch, coordinator_epoch),
            _ => {
                let all = producers(admin, vec![partition.clone()], None).await?;
                let found = all.iter().find(|(_, it)| start_offset(it) == self.start_offset);
                let (_, it) = found.with_context(|| {
                    format!("No open transaction of {partition} starts at that offset")
                })?;
                (it.producer_id.0, it.producer_epoch.try_into()?, it.coordinator_epoch)
            }
        };
        let producer = ProducerId(producer);
        let known = match known_to_coordinators(admin, [producer].into()).await {
            // Brokers that cannot list transactions leave the judgement to the operator.
            Err(error) if is_unsupported(&error) => BTreeMap::new(),
            known => known?,
        };
        // Its coordinator could still commit it in the other partitions.
        let holder = known.get(&(partition.clone(), producer));
        ensure!(
            holder.is_none(),
            "This transaction does not hang: the coordinator of {:?} will end it, at the latest \
             after its timeout",
            holder.map_or("", String::as_str)
        );
        let coordinator_epoch = CoordinatorEpoch(coordinator_epoch.max(0));
        let producer = (producer, ProducerEpoch(epoch));
        let aborted = admin.abort_transaction(&partition, producer, coordinator_epoch).await;
        aborted.with_context(|| format!("Cannot abort the transaction in {partition}"))
    }
}

fn is_unsupported(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(ClusterError::Failed(_, ClientError { failure: Failure::Unsupported(_), .. }))
    )
}

async fn producers(
    admin: &Admin,
    partitions: Vec<TopicPartition>,
    broker: Option<BrokerId>,
) -> Result<Vec<(TopicPartition, ProducerState)>> {
    let mut found = Vec::new();
    for (id, producers) in admin.producers(partitions, broker).await? {
        let producers = producers.map_err(ClusterError::from);
        let producers = producers.with_context(|| format!("Cannot list the producers of {id}"))?;
        found.extend(producers.into_iter().map(|producer| (id.clone(), producer)));
    }
    Ok(found)
}

/// The partitions in which a marker is yet to come for one of these producers, with the
/// transactional id. Fails unless every coordinator was asked.
async fn known_to_coordinators(
    admin: &Admin,
    producers: BTreeSet<ProducerId>,
) -> Result<BTreeMap<(TopicPartition, ProducerId), String>> {
    let mut known = BTreeMap::new();
    // An empty filter would list all.
    if producers.is_empty() {
        return Ok(known);
    }
    let unknown = "Cannot tell whether a transaction hangs";
    let before = coordinators(admin).await.context(unknown)?;
    let filters = ListTransactionsRequest::default()
        .with_producer_id_filters(producers.iter().map(Wire::wire).collect());
    let found = admin.list_transactions(&filters).await?;
    let seen: BTreeSet<_> =
        found.listed.iter().map(|(_, it)| ProducerId(it.producer_id.0)).collect();
    ensure!(
        !found.may_hide_some || seen.is_superset(&producers),
        "{unknown}: ACLs may hide its transactional id; run this as a user who may describe the \
         cluster and all transactional ids"
    );
    for (_, listed) in found.listed {
        let id = listed.transactional_id.as_str();
        if let Some((_, it)) = admin.describe_transaction(id).await? {
            let producer = ProducerId(it.producer_id.0);
            known.extend(partitions_of(&it).map(|partition| ((partition, producer), id.into())));
        }
    }
    let after = coordinators(admin).await.context(unknown)?;
    ensure!(before == after, "{unknown}: a coordinator has just moved; try again");
    Ok(known)
}

/// The leader of each partition of `__transaction_state`, with its epoch. Fails if one has none,
/// because no broker lists the transactions of that partition.
async fn coordinators(admin: &Admin) -> Result<Vec<(BrokerId, Option<LeaderEpoch>)>> {
    let topic = &TopicName::transaction_state();
    let named = Topics::Named(std::slice::from_ref(topic));
    let metadata = admin.metadata(named).await?;
    let partitions = match metadata.partitions(topic) {
        Ok(partitions) => partitions,
        Err(code) => return check_absence(topic, code).map(|()| Vec::new()),
    };
    // Another broker may hear of a new leader before the leader itself does.
    let mut views = BTreeMap::new();
    for leader in partitions.iter().filter_map(|it| it.leader).unique() {
        views.insert(leader, admin.metadata_at(leader, named).await?);
    }
    let leaders = partitions.iter().map(|it| {
        let id = topic.partition(it.partition);
        let leader = it.leader.filter(|leader| views[leader].leader(&id) == Ok(*leader));
        let leader = leader.with_context(|| {
            format!("{id} has no leader to list its transactions; see `zurau status`")
        })?;
        Ok((leader, it.leader_epoch))
    });
    leaders.collect()
}

fn partitions_of(transaction: &TransactionState) -> impl Iterator<Item = TopicPartition> {
    let topics = transaction.topics.iter().map(|it| (it.topic.as_str(), &it.partitions));
    flatten(topics, |&index| (index, ())).map(|(partition, ())| partition)
}

pub fn start_offset(producer: &ProducerState) -> Option<i64> {
    Some(producer.current_txn_start_offset).filter(|&offset| offset >= 0)
}

fn or_none(number: Option<i64>) -> String {
    number.map_or("None".into(), |number| number.to_string())
}

/// Every cell is padded to its column's width and followed by a tab. `titles` has spaces between.
fn print_table(titles: &str, rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    // A transactional id is any text, and must not pass for further rows or move the cursor.
    let printable =
        |row: Vec<String>| row.iter().map(|it| it.replace(char::is_control, "?")).collect();
    let titles = titles.split(' ').map(String::from).collect_vec();
    let rows = [titles].into_iter().chain(rows.into_iter().map(printable)).collect_vec();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths = (0..rows[0].len()).filter_map(width).collect_vec();
    for row in &rows {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}\t"));
        say!("{}", cells.format(""));
    }
    Ok(())
}
