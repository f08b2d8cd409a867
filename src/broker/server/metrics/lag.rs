//! How far behind the groups are that this broker coordinates, in records and in seconds.
//!
//! At intervals the broker asks the leaders where the logs end, and remembers when it first saw
//! each end. A group's lag in seconds is the time since a log was first seen to end past its
//! commit. That reads no record, and is not misled by the timestamps that producers choose. It
//! starts from zero when a group gets a new coordinator.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use itertools::Itertools;
use kafka_protocol::messages::ListOffsetsRequest;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use tokio::time::sleep;
use zurau_client::admin::DEBUGGING_REPLICA;
use zurau_client::{ClientError, Connection, ConnectionOptions, flatten};
use zurau_wire::config::keys;
use zurau_wire::ids::{BrokerId, Offset, TopicName, TopicPartition};
use zurau_wire::protocol::{InterBrokerVersion, Wire, by_topic};
use zurau_wire::security::Dialer;

use super::page::{Page, label};
use crate::group::GroupCommits;
use crate::replication::list_offsets::LATEST;
use crate::server::Broker;
use crate::trace::requests::LAG_MONITOR;
use crate::transaction::channel::{Batched, Channels, Transport};

/// The most pairs of group and topic that are shown. Those furthest behind come first.
const MOST_SERIES: usize = 1000;
const MOST_SIGHTINGS: usize = 32;
const LEADER_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause grows to this many times the work of a round, so that millions of commits cost little.
const PAUSE_FACTOR: u32 = 50;

#[derive(Default)]
pub struct GroupLags {
    groups: usize,
    lags: Vec<((Arc<str>, TopicName), Lag)>,
}

#[derive(Clone, Copy, Default)]
struct Lag {
    /// Of all partitions together.
    records: i64,
    /// Of the partition that has waited longest.
    time: Duration,
    members: usize,
}

impl GroupLags {
    pub fn write(&self, page: &mut Page) {
        page.gauge("groups", "Groups with commits that this broker coordinates", self.groups);
        let rows = || self.lags.iter().map(|((group, topic), lag)| ([&**group, &**topic], lag));
        let (keys, records) = (["group", "topic"], rows().map(|(it, lag)| (it, lag.records)));
        page.gauges("group_lag_records", "Records past the group's commits", keys, records);
        let seconds = rows().map(|(it, lag)| (it, lag.time.as_secs()));
        page.gauges("group_lag_seconds", "How long the oldest of them has waited", keys, seconds);
        let members = rows().map(|([group, _], lag)| ([group], lag.members)).unique_by(|it| it.0);
        page.gauges("group_members", "Members of the group", ["group"], members);
    }
}

/// When a log was first seen to end at each of some offsets. Both rise.
#[derive(Default)]
struct History(Vec<(Instant, Offset)>);

impl History {
    fn end(&self) -> Option<Offset> {
        Some(self.0.last()?.1)
    }

    fn note(&mut self, end: Offset, now: Instant) {
        // The log was truncated, or the topic made anew. What is left of it is at least as old.
        let kept = self.0.partition_point(|&(_, earlier)| earlier < end);
        let seen_at = self.0.get(kept).map_or(now, |&(at, _)| at);
        self.0.truncate(kept);
        self.0.push((seen_at, end));
        if self.0.len() > MOST_SIGHTINGS {
            // Without a sighting its records seem younger. The one goes by which that error is the
            // smallest share of their age. The oldest stays, so a stuck group's lag is exact.
            let error = |index: usize| {
                let (at, next) = (self.0[index].0, self.0[index + 1].0);
                (next - self.0[index - 1].0).as_secs_f64() / (now - at).as_secs_f64()
            };
            let least = (1..MOST_SIGHTINGS).min_by(|&a, &b| error(a).total_cmp(&error(b)));
            self.0.remove(least.expect("there are sightings between the first and the last"));
        }
    }

    /// Forgets the ends that every group has reached, but for the latest.
    fn forget_up_to(&mut self, committed: Offset) {
        let reached = self.0.partition_point(|&(_, end)| end <= committed);
        self.0.drain(..reached.min(self.0.len().saturating_sub(1)));
    }

    fn lag(&self, committed: Offset, now: Instant) -> Option<(i64, Duration)> {
        let records = (self.end()? - committed).max(0);
        // One last offset may be a transaction's marker, past which many consumers never commit.
        let first_unread = self.0.iter().find(|&&(_, end)| end - committed > 1);
        Some((records, first_unread.map_or(Duration::ZERO, |&(seen_at, _)| now - seen_at)))
    }
}

pub async fn monitor(broker: &Broker, dialer: Dialer) {
    let settings = broker.settings.current();
    let leaders = Channels::new(Transport {
        metadata: broker.metadata.clone(),
        listener: settings.inter_broker_listener(),
        options: ConnectionOptions::new(
            format!("broker-{}{LAG_MONITOR}", broker.id),
            LEADER_TIMEOUT,
        )
        .secured(dialer)
        .between_brokers(InterBrokerVersion::of(&settings)),
    });
    let (mut histories, mut work) = (HashMap::<TopicPartition, History>::new(), Duration::ZERO);
    loop {
        sleep(settings.millis(keys::ZURAU_METRICS_LAG_INTERVAL_MS).max(work * PAUSE_FACTOR)).await;
        let groups = broker.groups.commits().await;
        let least = groups.iter().flat_map(|group| &group.offsets).map(|(id, at)| (id, *at));
        let least = least.into_grouping_map().min();
        let ends = log_ends(broker, &leaders, least.keys().copied()).await;

        let now = Instant::now();
        ends.into_iter().for_each(|(id, end)| histories.entry(id).or_default().note(end, now));
        histories.retain(|id, history| least.get(id).map(|&it| history.forget_up_to(it)).is_some());
        *broker.metrics.lags.lock() = Arc::new(lags(&groups, &histories, now));
        work = now.elapsed().min(Duration::from_secs(1));
    }
}

fn lags(
    groups: &[GroupCommits],
    histories: &HashMap<TopicPartition, History>,
    now: Instant,
) -> GroupLags {
    let mut lags = BTreeMap::<_, Lag>::new();
    for group in groups {
        let name = label(&group.id);
        for (id, committed) in &group.offsets {
            let known = histories.get(id).and_then(|history| history.lag(*committed, now));
            let Some((records, time)) = known else { continue };
            let lag = lags.entry((name.clone(), id.topic.clone())).or_default();
            let (records, time) = (lag.records.saturating_add(records), lag.time.max(time));
            *lag = Lag { records, time, members: group.members };
        }
    }
    let worst_first = lags.into_iter().sorted_by_key(|(_, lag)| Reverse((lag.time, lag.records)));
    GroupLags { groups: groups.len(), lags: worst_first.take(MOST_SERIES).collect() }
}

/// Leaves out the partitions whose leader does not answer.
async fn log_ends(
    broker: &Broker,
    leaders: &Channels<EndsWanted>,
    partitions: impl Iterator<Item = &TopicPartition>,
) -> Vec<(TopicPartition, Offset)> {
    let by_leader = {
        let view = broker.metadata.view();
        let leader = |id: &TopicPartition| view.partition(&id.topic, id.partition)?.leader;
        partitions.filter_map(|id| Some((leader(id)?, id.clone()))).into_group_map()
    };
    let ask = async |(leader, partitions): (BrokerId, Vec<TopicPartition>)| {
        if leader != broker.id {
            return leaders.send(leader, EndsWanted(partitions)).await.unwrap_or_default();
        }
        let end = |id: &_| Some(broker.replicas.get(id).ok()?.log().offsets().log_end);
        partitions.into_iter().filter_map(|id| end(&id).map(|end| (id, end))).collect()
    };
    let asking: Vec<_> = by_leader.into_iter().map(ask).collect();
    join_all(asking).await.concat()
}

struct EndsWanted(Vec<TopicPartition>);

impl Batched for EndsWanted {
    type Answer = Vec<(TopicPartition, Offset)>;

    async fn exchange(
        connection: &mut Connection,
        batch: Vec<Self>,
    ) -> Result<Vec<Option<Self::Answer>>, ClientError> {
        let mut answers = Vec::new();
        for Self(partitions) in batch {
            let response = connection.call(&latest_offsets(&partitions)).await?;
            let topics = response.topics.iter().map(|it| (it.name.as_str(), &it.partitions));
            let ends = flatten(topics, |it| (it.partition_index, Offset::known(it.offset)));
            answers.push(Some(ends.filter_map(|(id, end)| Some((id, end?))).collect()));
        }
        Ok(answers)
    }
}

/// A broker that asks as the debugging replica needs no other right than a follower's.
fn latest_offsets(partitions: &[TopicPartition]) -> ListOffsetsRequest {
    let latest = ListOffsetsPartition::default().with_timestamp(LATEST);
    let entries =
        partitions.iter().map(|id| (id, latest.clone().with_partition_index(id.partition)));
    let topics = by_topic(entries)
        .map(|(name, all)| ListOffsetsTopic::default().with_name(name).with_partitions(all));
    ListOffsetsRequest::default()
        .with_replica_id(DEBUGGING_REPLICA.wire())
        .with_topics(topics.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// A log that has grown by ten records a second.
    fn grown_for(seconds: u32) -> (History, Instant) {
        let (mut history, start) = (History::default(), Instant::now());
        (0..=seconds).for_each(|it| history.note(Offset(10 * i64::from(it)), start + it * SECOND));
        (history, start + seconds * SECOND)
    }

    #[test]
    fn a_long_history_stays_short_and_never_overstates_a_lag() {
        let (history, now) = grown_for(10_000);
        assert_eq!(history.0.len(), MOST_SIGHTINGS);
        for behind in [5, 60, 600, 6000] {
            let (records, time) = history.lag(Offset(100_000 - 10 * behind), now).unwrap();
            assert_eq!(records, 10 * behind);
            assert!((behind / 2..behind).contains(&(time.as_secs() as i64)), "{behind}: {time:?}");
        }
    }

    #[test]
    fn the_lag_of_a_group_that_never_moves_is_exact() {
        let (mut history, start) = (History::default(), Instant::now());
        for second in 0..=1000 {
            history.note(Offset(10 * i64::from(second)), start + second * SECOND);
            history.forget_up_to(Offset(50));
        }
        assert_eq!(history.lag(Offset(50), start + 1000 * SECOND), Some((9950, 994 * SECOND)));
    }

    #[test]
    fn a_last_marker_does_not_age_and_an_idle_log_keeps_its_age() {
        let (mut history, then) = grown_for(1);
        let now = then + 500 * SECOND;
        history.note(Offset(10), now);
        assert_eq!(history.lag(Offset(9), now), Some((1, Duration::ZERO)));
        assert_eq!(history.lag(Offset(8), now), Some((2, 500 * SECOND)));
        assert_eq!(history.lag(Offset(12), now), Some((0, Duration::ZERO)));
    }
}
