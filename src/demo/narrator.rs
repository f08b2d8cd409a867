//! Follows a cluster through ZooKeeper's watches, and tells what changes.

use std::collections::HashSet;

use futures_util::future::{BoxFuture, try_join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use zurau_zk::{Result, Subject, Zookeeper};

use super::picture::Picture;

pub struct Narrator {
    zookeeper: Zookeeper,
    told: Picture,
    /// Whether nothing has been heard to change since `told` was read.
    up_to_date: bool,
    /// Those subjects that have an entry in `watches`.
    watched: HashSet<Subject>,
    watches: FuturesUnordered<BoxFuture<'static, Subject>>,
}

impl Narrator {
    /// What the cluster looks like now is not news.
    pub async fn new(zookeeper: Zookeeper) -> Result<Self> {
        let (told, watched, watches) = Default::default();
        let mut narrator = Self { zookeeper, told, up_to_date: true, watched, watches };
        narrator.told = narrator.look().await?;
        Ok(narrator)
    }

    /// Waits for changes, and returns a sentence for each. Cancel-safe.
    pub async fn news(&mut self) -> Result<Vec<String>> {
        if self.up_to_date {
            let mut fired = self.watches.next().await;
            while let Some(subject) = fired {
                self.watched.remove(&subject);
                fired = self.watches.next().now_or_never().flatten();
            }
            self.up_to_date = false;
        }
        self.zookeeper.session().await?;
        let now = self.look().await?;
        let news = now.news(&self.told);
        (self.told, self.up_to_date) = (now, true);
        Ok(news)
    }

    async fn look(&mut self) -> Result<Picture> {
        self.watch([Subject::Controller, Subject::Brokers, Subject::Topics]).await?;
        let topics = self.zookeeper.topics().await?;
        self.watch(topics.iter().cloned().map(Subject::Assignment)).await?;
        let mut partitions = Vec::new();
        for (topic, assignment) in self.zookeeper.assignments(&topics).await? {
            partitions.extend(assignment.value.keys().map(|&index| topic.partition(index)));
        }
        self.watch(partitions.iter().cloned().map(Subject::PartitionState)).await?;

        // Effects are read before their causes, so that none is told without its cause.
        let states = self.zookeeper.partition_states(&partitions).await?;
        let controller = self.zookeeper.controller().await?;
        let brokers = self.zookeeper.brokers().await?;
        Ok(Picture {
            brokers: brokers.iter().map(|broker| (broker.info.id, broker.epoch)).collect(),
            controller,
            partitions: states.into_iter().map(|(id, state)| (id, state.value)).collect(),
        })
    }

    async fn watch(&mut self, subjects: impl IntoIterator<Item = Subject>) -> Result<()> {
        let new: Vec<_> = subjects.into_iter().filter(|it| !self.watched.contains(it)).collect();
        let watches = try_join_all(new.iter().map(|subject| self.zookeeper.watch(subject))).await?;
        for (subject, watch) in new.into_iter().zip(watches) {
            self.watched.insert(subject.clone());
            self.watches.push(watch.fired().map(|()| subject).boxed());
        }
        Ok(())
    }
}
