//! Keeps the layout up with ZooKeeper: each watch that fires has only its own znode read again.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, try_join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use itertools::Itertools;
use tokio::time::{Instant, sleep};
use zurau_wire::clock::now_ms;
use zurau_wire::ids::{SecurityProtocol, TopicName, TopicPartition};
use zurau_wire::security::zookeeper::tool_options;
use zurau_zk::{Options, Registration, Result, Subject, Zookeeper};

use super::layout::{ActiveController, Change, Layout, Registered};
use super::{Event, Lane, Observer, POLL_INTERVAL, POLL_TIMEOUT};
use crate::console::Phrase;

/// Short, because a lost ZooKeeper is noticed only when the session ends.
const SESSION_TIMEOUT: Duration = Duration::from_secs(4);
/// How many partitions are read between two updates of the layout. The limit keeps a failover of
/// thousands of partitions from delaying the event that caused it.
const PARTITIONS_AT_ONCE: usize = 500;

pub fn options(connect: &str) -> anyhow::Result<Options> {
    let (session_timeout, connection_timeout) = (SESSION_TIMEOUT, POLL_TIMEOUT);
    Ok(Options { session_timeout, connection_timeout, ..tool_options(connect)? })
}

pub async fn follow(observer: Arc<Observer>, options: Options, mut attempt: Result<Zookeeper>) {
    loop {
        let error = match attempt {
            Ok(zookeeper) => {
                *observer.session.lock() = Some(zookeeper.clone());
                let Err(error) = ZnodeWatcher::run(&observer, &zookeeper).await;
                *observer.session.lock() = None;
                zookeeper.close().await;
                error
            }
            Err(error) => error,
        };
        let trouble = Some(Phrase::of_error(&error.to_string()));
        observer.layout.send_modify(|layout| Arc::make_mut(layout).trouble = trouble);
        observer.sequencer.lock().zookeeper_read([(now_ms(), observer.layout())], Instant::now());
        sleep(POLL_INTERVAL).await;
        attempt = Zookeeper::connect(options.clone()).await;
    }
}

/// Follows ZooKeeper for the length of one session.
struct ZnodeWatcher {
    session: Zookeeper,
    layout: Layout,
    /// The subjects that have an entry in `watches`.
    watched: HashSet<Subject>,
    watches: FuturesUnordered<BoxFuture<'static, Subject>>,
    stale_topics: Vec<TopicName>,
    stale_partitions: Vec<TopicPartition>,
    /// When the states that were read last had been written.
    written_ms: HashMap<TopicPartition, i64>,
    /// The time of the latest change that was published.
    published_ms: i64,
}

impl ZnodeWatcher {
    async fn run(observer: &Observer, zookeeper: &Zookeeper) -> Result<Infallible> {
        let session = zookeeper.session().await?;
        let layout = Layout { trouble: None, ..Layout::clone(&observer.layout()) };
        let mut this = Self {
            session,
            layout,
            watched: HashSet::new(),
            watches: FuturesUnordered::new(),
            stale_topics: Vec::new(),
            stale_partitions: Vec::new(),
            written_ms: HashMap::new(),
            published_ms: 0,
        };
        loop {
            let woken_ms = now_ms();
            observer.sequencer.lock().reading_zookeeper(Instant::now());
            this.read_topics().await?;
            // Partitions are read before brokers, so that a leader change is never published
            // without the broker failure that caused it.
            this.read_partitions().await?;
            this.read_brokers(observer.route.dialer.protocol()).await?;
            this.publish(observer, woken_ms).await?;
            this.collect_fired().await;
        }
    }

    /// Takes in the watches that have fired, waiting for one if there is nothing else to do.
    async fn collect_fired(&mut self) {
        let mut fired = match self.stale_partitions.is_empty() {
            true => self.watches.next().await,
            false => self.watches.next().now_or_never().flatten(),
        };
        while let Some(subject) = fired {
            self.watched.remove(&subject);
            match subject {
                Subject::Assignment(topic) => self.stale_topics.push(topic),
                Subject::PartitionState(partition) => self.stale_partitions.push(partition),
                _ => {}
            }
            fired = self.watches.next().now_or_never().flatten();
        }
    }

    async fn read_topics(&mut self) -> Result<()> {
        if self.watch([Subject::Topics, Subject::Deletions]).await? {
            let names: HashSet<_> = self.session.topics().await?.into_iter().collect();
            self.layout.doomed = self.session.deletions().await?.into_iter().collect();
            self.layout.topics.retain(|topic, _| names.contains(topic));
            let is_new = |topic: &TopicName| {
                !self.layout.topics.contains_key(topic)
                    || !self.watched.contains(&Subject::Assignment(topic.clone()))
            };
            self.stale_topics.retain(|topic| names.contains(topic));
            self.stale_topics.extend(names.into_iter().filter(is_new));
        }
        let topics = self.stale_topics.drain(..).unique().collect_vec();
        self.watch(topics.iter().cloned().map(Subject::Assignment)).await?;
        for (topic, assignment) in self.session.assignments(&topics).await? {
            let partitions = self.layout.topics.entry(topic.clone()).or_default();
            partitions.retain(|index, _| assignment.value.contains_key(index));
            for (index, assigned) in assignment.value {
                partitions.entry(index).or_default().replicas = assigned.replicas;
                if !self.watched.contains(&Subject::PartitionState(topic.partition(index))) {
                    self.stale_partitions.push(topic.partition(index));
                }
            }
        }
        Ok(())
    }

    async fn read_partitions(&mut self) -> Result<()> {
        let count = self.stale_partitions.len().min(PARTITIONS_AT_ONCE);
        let stale = self.stale_partitions.drain(..count).unique();
        let stale = stale.filter(|id| self.layout.partition(id).is_some()).collect_vec();
        self.watch(stale.iter().cloned().map(Subject::PartitionState)).await?;
        self.written_ms.clear();
        for (id, (state, written_ms)) in self.session.timed_partition_states(&stale).await? {
            let topic = self.layout.topics.get_mut(&id.topic);
            if let Some(partition) = topic.and_then(|topic| topic.get_mut(&id.partition)) {
                partition.leader = state.leader;
                partition.epoch = Some(state.leader_epoch);
                partition.isr = state.isr;
            }
            self.written_ms.insert(id, written_ms);
        }
        Ok(())
    }

    async fn read_brokers(&mut self, protocol: SecurityProtocol) -> Result<()> {
        self.watch([Subject::Controller, Subject::Brokers]).await?;
        let controller = self.session.controller().await?;
        let (brokers, mut http) =
            tokio::try_join!(self.session.brokers(), self.session.http_addresses())?;
        let brokers = brokers.into_iter().map(|Registration { info, epoch }| {
            let mut endpoints = info.endpoints.into_iter();
            let address = endpoints.find(|it| it.protocol == protocol).map(|it| it.address);
            (info.id, Registered { epoch, rack: info.rack, address, http: http.remove(&info.id) })
        });
        self.layout.brokers = brokers.collect();
        self.layout.controller =
            controller.map(|it| ActiveController { broker: it.broker, epoch: it.epoch });
        Ok(())
    }

    /// Publishes the layout, and puts its changes on the timeline, except after the first read.
    async fn publish(&mut self, observer: &Observer, woken_ms: i64) -> Result<()> {
        self.layout.complete |= self.stale_partitions.is_empty();
        let before = observer.layout();
        let changes = if before.complete { self.layout.changes(&before) } else { Vec::new() };
        let mut written = Vec::with_capacity(changes.len());
        for change in &changes {
            written.push(self.written_ms(change).await?);
        }
        let times = date(&changes, &written, self.published_ms, woken_ms, now_ms());
        let changes = times.into_iter().zip(changes).collect_vec();
        self.published_ms = changes.iter().map(|it| it.0).fold(self.published_ms, i64::max);

        for (time_ms, change) in &changes {
            match change.is_end_of_session() {
                true => observer.note(Lane::Zookeeper, *time_ms, change),
                // Among the messages, the write itself tells of these.
                false => observer.add_to_timeline(Lane::Zookeeper, Event::at(*time_ms, change)),
            }
        }
        let layout = Arc::new(self.layout.clone());
        let stages = layout.stages(&before, &changes, woken_ms);
        let mut sequencer = observer.sequencer.lock();
        for (&id, broker) in &layout.brokers {
            if broker.http.is_some() && before.brokers.get(&id) != Some(broker) {
                sequencer.expect(id, Instant::now());
            }
        }
        sequencer.zookeeper_read(stages, Instant::now());
        drop(sequencer);
        observer.layout.send_replace(layout);
        Ok(())
    }

    /// When ZooKeeper made a change, by its own clock. It keeps no time of a deletion.
    async fn written_ms(&mut self, change: &Change) -> Result<Option<i64>> {
        let path = match change {
            Change::RegistrationMade { broker } => format!("/brokers/ids/{broker}"),
            Change::ControllerChosen(_) => "/controller".to_owned(),
            _ => return Ok(change.partition().and_then(|it| self.written_ms.get(it).copied())),
        };
        Ok(self.session.get(&path).await?.map(|(_, stat)| stat.ctime))
    }

    /// Watches those subjects that are not watched yet, and says whether there were any.
    async fn watch(&mut self, subjects: impl IntoIterator<Item = Subject>) -> Result<bool> {
        let new = subjects.into_iter().filter(|it| !self.watched.contains(it)).collect_vec();
        let watches = try_join_all(new.iter().map(|subject| self.session.watch(subject))).await?;
        let any = !new.is_empty();
        for (subject, watch) in new.into_iter().zip(watches) {
            self.watched.insert(subject.clone());
            self.watches.push(watch.fired().map(|()| subject).boxed());
        }
        Ok(any)
    }
}

/// The time of each change. The observer reads a change later than the brokers act on it, so the
/// time of its reading would put their reactions first.
///
/// A write has ZooKeeper's time, kept between the last change and now in case that clock is off.
/// The end of a session has the time of the watch event, but comes before the writes read with it.
fn date(
    changes: &[Change],
    written: &[Option<i64>],
    earliest_ms: i64,
    woken_ms: i64,
    now_ms: i64,
) -> Vec<i64> {
    let latest_ms = now_ms.max(earliest_ms);
    let ended_ms = written.iter().flatten().map(|it| it - 1).fold(woken_ms, i64::min);
    let time = |(change, written): (&Change, &Option<i64>)| {
        let otherwise = if change.is_end_of_session() { ended_ms } else { now_ms };
        written.unwrap_or(otherwise).clamp(earliest_ms, latest_ms)
    };
    changes.iter().zip(written).map(time).collect()
}

#[cfg(test)]
mod tests {
    use zurau_wire::ids::{BrokerId, ControllerEpoch};

    use super::*;

    #[test]
    fn a_late_look_gives_each_change_its_own_time_and_a_wrong_clock_is_bounded() {
        let controller = ActiveController { broker: BrokerId(2), epoch: ControllerEpoch(2) };
        let changes = [Change::ControllerVacant, Change::ControllerChosen(controller)];
        let dated = |written_ms| date(&changes, &[None, Some(written_ms)], 100, 500, 510);

        assert_eq!(dated(400), [399, 400]);
        assert_eq!(dated(505), [500, 505]);
        assert_eq!(dated(9000), [500, 510]);
        assert_eq!(dated(7), [100, 100]);
    }
}
