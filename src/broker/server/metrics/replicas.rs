//! What one pass over this broker's replicas finds: their health, sizes and open transactions.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use zurau_wire::clock;
use zurau_wire::ids::{BrokerId, Offset, TopicName, TopicPartition};

use super::page::{OTHER, Page};
use super::traffic::MOST_TOPICS;
use crate::replication::rules::leader::Leader;
use crate::replication::{Partition, ReplicaManager};

/// The most partitions whose open transaction is shown, oldest first.
const MOST_TRANSACTIONS: usize = 20;
/// Younger transactions are the ordinary kind, and would make new series at every scrape.
const LEAST_TRANSACTION_AGE_MS: i64 = 5000;

#[derive(Default)]
pub struct Survey {
    replicas: usize,
    leaders: usize,
    under_replicated: usize,
    under_min_isr: usize,
    at_min_isr: usize,
    being_added: usize,
    largest_lag: i64,
    followers: BTreeMap<BrokerId, Follower>,
    topic_bytes: HashMap<TopicName, u64>,
    uncompacted_bytes: u64,
    uncleanable: usize,
    oldest_transaction_ms: i64,
    /// The age of each partition's oldest transaction, and its first offset.
    transactions: Vec<(i64, TopicPartition, Offset)>,
}

/// Another broker, over all the partitions that it follows here.
#[derive(Default)]
struct Follower {
    records_behind: i64,
    out_of_sync: usize,
}

impl Survey {
    pub fn of(replicas: &ReplicaManager) -> Self {
        let (mut survey, now_ms) = (Self::default(), clock::now_ms());
        for topic in replicas.all().chunk_by(|a, b| a.id().topic == b.id().topic) {
            let bytes: u64 = topic.iter().map(|partition| survey.add(partition, now_ms)).sum();
            *survey.topic_bytes.entry(topic[0].id().topic.clone()).or_default() += bytes;
        }
        survey
    }

    /// Returns the replica's size.
    fn add(&mut self, partition: &Partition, now_ms: i64) -> u64 {
        let (log, leads) = partition.inspect(|replica| {
            let log = partition.log().summary();
            let leader = replica.leader().ok();
            leader.inspect(|it| self.add_led(it, log.offsets.log_end, log.min_insync_replicas));
            (log, leader.is_some())
        });
        self.replicas += 1;
        self.uncompacted_bytes += log.uncompacted_bytes;
        self.uncleanable += usize::from(log.is_uncleanable);
        if let Some((first_offset, since_ms)) = log.oldest_transaction.filter(|_| leads) {
            let age_ms = now_ms - since_ms;
            self.oldest_transaction_ms = self.oldest_transaction_ms.max(age_ms);
            if age_ms >= LEAST_TRANSACTION_AGE_MS {
                self.transactions.push((age_ms, partition.id().clone(), first_offset));
            }
        }
        log.bytes
    }

    fn add_led(&mut self, leader: &Leader, log_end: Offset, min_insync_replicas: usize) {
        let isr = leader.isr();
        self.leaders += 1;
        self.under_replicated += usize::from(leader.is_under_replicated());
        self.under_min_isr += usize::from(isr.len() < min_insync_replicas);
        self.at_min_isr += usize::from(isr.len() == min_insync_replicas);
        for (id, offsets) in leader.followers() {
            self.being_added += usize::from(leader.is_adding(id));
            if leader.is_moving(id) {
                continue;
            }
            let behind = offsets.map_or(0, |offsets| (log_end - offsets.log_end).max(0));
            let follower = self.followers.entry(id).or_default();
            follower.records_behind += behind;
            follower.out_of_sync += usize::from(!isr.contains(&id));
            self.largest_lag = self.largest_lag.max(behind);
        }
    }

    /// A follower that is down is not slow, so only those that are `live` get series.
    pub fn write_totals(&self, page: &mut Page, live: &[BrokerId]) {
        page.gauge("replicas", "Replicas on this broker", self.replicas);
        page.gauge("leaders", "Partitions led", self.leaders);
        let help = "Led, and not all in sync, apart from replicas that are being added";
        page.gauge("under_replicated_partitions", help, self.under_replicated);
        page.gauge("under_min_isr_partitions", "Led, and refusing acks=all", self.under_min_isr);
        page.gauge("at_min_isr_partitions", "Led, with no replica to spare", self.at_min_isr);
        let help = "Replicas that a reassignment is adding to the partitions led";
        page.gauge("adding_replicas", help, self.being_added);
        page.gauge("follower_max_lag", "Records that the slowest follower lacks", self.largest_lag);

        let followers = self.followers.iter().filter(|(id, _)| live.contains(id));
        let followers = followers.map(|(id, follower)| ([id.to_string()], follower));
        let behind = followers.clone().map(|(id, it)| (id, it.records_behind));
        page.gauges("follower_lag_records", "Records that it lacks in all", ["follower"], behind);
        let out_of_sync = followers.map(|(id, it)| (id, it.out_of_sync));
        let help = "Partitions led in which it is not in sync";
        page.gauges("follower_out_of_sync_partitions", help, ["follower"], out_of_sync);

        page.gauge("log_bytes", "Bytes in all replicas", self.topic_bytes.values().sum::<u64>());
        let help = "Bytes in finished segments of compacted logs that are not yet compacted";
        page.gauge("cleaner_backlog_bytes", help, self.uncompacted_bytes);
        let help = "Compacted logs that the cleaner leaves alone, because they are damaged";
        page.gauge("uncleanable_partitions", help, self.uncleanable);
        let help = "Age of the oldest open transaction in the partitions led";
        page.gauge("oldest_transaction_seconds", help, self.oldest_transaction_ms / 1000);
    }

    pub fn write_names(&self, page: &mut Page) {
        let mut sizes = self.topic_bytes.iter().map(|(it, &bytes)| ([&**it], bytes)).collect_vec();
        if sizes.len() > MOST_TOPICS {
            sizes.select_nth_unstable_by_key(MOST_TOPICS, |&(topic, size)| (Reverse(size), topic));
            let others = sizes.drain(MOST_TOPICS..).map(|(_, bytes)| bytes).sum();
            sizes.push(([OTHER], others));
        }
        sizes.sort_unstable();
        page.gauges("topic_size_bytes", "Bytes in the topic's replicas here", ["topic"], sizes);

        let oldest = self.transactions.iter().k_largest(MOST_TRANSACTIONS).collect_vec();
        let labels = |id: &TopicPartition| [id.topic.to_string(), id.partition.to_string()];
        let (keys, help) = (["topic", "partition"], "Age of the partition's oldest transaction");
        let ages = oldest.iter().map(|(age_ms, id, _)| (labels(id), age_ms / 1000));
        page.gauges("open_transaction_seconds", help, keys, ages);
        let offsets = oldest.iter().map(|(_, id, first_offset)| (labels(id), first_offset));
        page.gauges("open_transaction_start_offset", "Its first offset", keys, offsets);
    }
}
