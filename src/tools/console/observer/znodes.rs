//! Keeps the layout up with ZooKeeper: each watch that fires has only its own znode read again.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, try_join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use itertools::Itertools;
use tokio::time::sleep;
use zurau_wire::clock::now_ms;
use zurau_wire::ids::{SecurityProtocol, TopicName, TopicPartition};
use zurau_wire::security::zookeeper::tool_options;
use zurau_zk::{Options, Registration, Result, Subject, Zookeeper};

use super::layout::{ActiveController, Change, Layout, Registered};
use super::{Lane, Observer, POLL_INTERVAL, POLL_TIMEOUT};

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
        let trouble = Some(error.to_string());
        observer.layout.send_modify(|layout| Arc::make_mut(layout).trouble = trouble);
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
}

impl ZnodeWatcher {
    async fn run(observer: &Observer, zookeeper: &Zookeeper) -> Result<Infallible> {
        let session = zookeeper.session().await?;
        let layout = Layout { trouble: None, ..Layout::clone(&observer.layout()) };
        let (watched, watches, stale_topics, stale_partitions) = Default::default();
        let mut this = Self { session, layout, watched, watches, stale_topics, stale_partitions };
        loop {
            let woken_ms = now_ms();
            this.read_topics().await?;
            // Partitions are read before brokers, so that a leader change is never published
            // without the broker failure that caused it.
            this.read_partitions().await?;
            this.read_brokers(observer.route.dialer.protocol()).await?;
            this.publish(observer, woken_ms);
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
        for (id, state) in self.session.partition_states(&stale).await? {
            let topic = self.layout.topics.get_mut(&id.topic);
            if let Some(partition) = topic.and_then(|topic| topic.get_mut(&id.partition)) {
                partition.leader = state.value.leader;
                partition.epoch = Some(state.value.leader_epoch);
                partition.isr = state.value.isr;
            }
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
    fn publish(&mut self, observer: &Observer, woken_ms: i64) {
        self.layout.complete |= self.stale_partitions.is_empty();
        let before = observer.layout();
        if before.complete {
            for change in self.layout.changes(&before) {
                // These get the time of the watch event, so they sort before the brokers'
                // reactions.
                let is_cause =
                    matches!(change, Change::RegistrationGone { .. } | Change::ControllerVacant);
                observer.note(Lane::Zookeeper, if is_cause { woken_ms } else { now_ms() }, &change);
            }
        }
        observer.layout.send_replace(Arc::new(self.layout.clone()));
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
