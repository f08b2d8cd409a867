//! The controller's side of ZooKeeper: its watches, and its reads and fenced writes.

use std::collections::{BTreeMap, HashSet};
use std::mem::take;
use std::ops::RangeInclusive;

use futures_util::future::{LocalBoxFuture, OptionFuture, try_join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use itertools::Itertools;
use zurau_wire::config::{Properties, Settings, TopicConfig};
use zurau_wire::decision::record;
use zurau_wire::ids::{BrokerId, TopicId, TopicName, TopicPartition};
use zurau_wire::protocol::InterBrokerVersion;
use zurau_zk::{
    ConfigEntity, Error, ReassignmentPlan, Registration, Result, StoredTopic, Subject,
    TopicAssignment, TopicsWatch, Versioned, Zookeeper, Zxid,
};

use super::decision::Decision;
use super::machine::{Answer, Assignments, Request, Snapshot, TopicIdentities, TopicIdentity};

/// With fewer topics, listing them all at each change costs no more than avoiding that.
const MANY_TOPICS: usize = 200;

pub struct Store {
    /// This handle works in one session only, and its writes fail once a newer controller is
    /// elected.
    pub zookeeper: Zookeeper,
    level: InterBrokerVersion,
    /// The identity of each topic as last read. A write to the topic's znode checks its
    /// incarnation, and so cannot reach a new topic of the same name.
    identities: TopicIdentities,
    watched: HashSet<Subject>,
    watches: FuturesUnordered<LocalBoxFuture<'static, Subject>>,
    /// Takes the place of the one-shot watch on the list of topics, once they are many.
    topics_watch: Option<TopicsWatch>,
    /// The topics whose watches have fired since they were read.
    stale_topics: Vec<TopicName>,
    /// A known topic has been found missing or replaced since the topics were last listed.
    needs_listing: bool,
}

#[derive(Default)]
pub struct Topics {
    /// Every topic, sorted. `None` if they were not listed, because none can have been removed.
    pub all: Option<Vec<TopicName>>,
    /// The assignments that are new or have changed since they were last read.
    pub changed: Assignments,
    pub identities: TopicIdentities,
    /// The topics whose znodes were removed by hand and created again since the last read.
    pub replaced: Vec<TopicName>,
}

impl Store {
    pub fn new(zookeeper: Zookeeper, level: InterBrokerVersion) -> Self {
        let (identities, watched, watches, topics_watch, stale_topics) = Default::default();
        let needs_listing = false;
        Self {
            zookeeper,
            level,
            identities,
            watched,
            watches,
            topics_watch,
            stale_topics,
            needs_listing,
        }
    }

    /// Watches those of the subjects that are not being watched, and says whether there were any.
    pub async fn watch(&mut self, subjects: impl IntoIterator<Item = Subject>) -> Result<bool> {
        let mut new =
            subjects.into_iter().filter(|it| self.watched.insert(it.clone())).collect_vec();
        let any = !new.is_empty();
        if self.identities.len() >= MANY_TOPICS && new.contains(&Subject::Topics) {
            self.topics_watch = self.zookeeper.watch_topics().await?;
            new.retain(|it| *it != Subject::Topics || self.topics_watch.is_none());
        }
        let watches = try_join_all(new.iter().map(|subject| self.zookeeper.watch(subject))).await?;
        for (watch, subject) in watches.into_iter().zip(new) {
            self.watches.push(watch.fired().map(|()| subject).boxed_local());
        }
        Ok(any)
    }

    /// Waits for watches to fire, and gives their subjects, which are then no longer watched.
    /// A change to one broker or topic counts as a change to the list of them. Cancel-safe.
    pub async fn changes(&mut self) -> Vec<Subject> {
        let topics_watch = OptionFuture::from(self.topics_watch.as_mut().map(TopicsWatch::fired));
        let first = tokio::select! {
            Some(subject) = self.watches.next() => subject,
            Some(()) = topics_watch => Subject::Topics,
        };
        let others = std::iter::from_fn(|| self.watches.next().now_or_never().flatten());
        let lists = [first].into_iter().chain(others).map(|subject| {
            if subject == Subject::Topics {
                self.topics_watch.take_if(|watch| watch.is_lost());
            }
            if subject != Subject::Topics || self.topics_watch.is_none() {
                self.watched.remove(&subject);
            }
            match subject {
                Subject::Registration(_) => Subject::Brokers,
                Subject::Assignment(topic) => {
                    self.stale_topics.push(topic);
                    Subject::Topics
                }
                other => other,
            }
        });
        lists.unique().collect()
    }

    /// Reads the cluster's state for a new controller. Partitions may be without a leader until
    /// this returns, so independent reads run concurrently.
    pub async fn snapshot(&mut self) -> Result<Snapshot> {
        use Subject::*;
        self.watch([Brokers, Topics, Deletions, IsrChanges, LogDirEvents, ConfigChanges]).await?;
        let zookeeper = self.zookeeper.clone();
        let (brokers, deletions, topics, ..) = tokio::try_join!(
            zookeeper.brokers(),
            zookeeper.deletions(),
            self.topics(Vec::new()),
            // Pending notifications are discarded. The state znodes read below and the responses to
            // LeaderAndIsr carry the same information.
            zookeeper.take_isr_changes(),
            zookeeper.take_log_dir_failures(),
        )?;
        let (assignments, identities) = (topics.changed, topics.identities);
        let partitions = assignments.iter().flat_map(|(topic, assignment)| {
            assignment.value.keys().map(|&partition| topic.partition(partition))
        });
        let partitions = partitions.collect_vec();
        let (states, orphans) = tokio::try_join!(
            zookeeper.dated_partition_states(&partitions),
            zookeeper.all_orphans(),
        )?;
        let snapshot = Snapshot { brokers, assignments, identities, states, deletions, orphans };
        let brokers = snapshot.brokers.iter().map(|it| it.info.id);
        crate::trace::znodes::cluster_read(brokers, snapshot.states.len());
        Ok(snapshot)
    }

    pub async fn brokers(&mut self) -> Result<Vec<Registration>> {
        loop {
            let brokers = self.zookeeper.brokers().await?;
            if !self.watch(brokers.iter().map(|it| Subject::Registration(it.info.id))).await? {
                return Ok(brokers);
            }
        }
    }

    /// Reads the topics that are new or have changed. `hints` names some that may be new.
    ///
    /// Each known topic has a watch, which fires if it is removed. So if ZooKeeper counts as many
    /// topics as are known, either there is no other, or a watch is about to have this called again.
    pub async fn topics(&mut self, mut hints: Vec<TopicName>) -> Result<Topics> {
        let (mut topics, mut stale) = (Topics::default(), take(&mut self.stale_topics));
        if let Some(watch) = &mut self.topics_watch
            && let Some(summary) = watch.summary(&self.zookeeper).await?
        {
            // The watch of a topic that this controller has removed fires too.
            stale.retain(|topic| self.identities.contains_key(topic));
            hints.extend(stale.into_iter().chain(summary.hints));
            let (mut names, unknown): (Vec<_>, Vec<_>) =
                hints.into_iter().partition(|topic| self.identities.contains_key(topic));
            // A watch on a topic that never comes would never end.
            names.extend(self.zookeeper.stored_topics(&unknown).await?.into_keys());
            let created = self.read_unwatched(&names, &mut topics).await?;
            let uncounted = created.into_iter().filter(|&zxid| zxid > summary.changed).count();
            if !self.needs_listing && self.identities.len() == summary.count + uncounted {
                return Ok(topics);
            }
        }
        let (all, known) = (self.zookeeper.topics().await?, self.identities.len());
        let is_listed = |topic: &TopicName| all.binary_search(topic).is_ok();
        self.identities.retain(|topic, _| is_listed(topic));
        topics.changed.retain(|topic, _| is_listed(topic));
        let has_vanished = self.identities.len() < known;
        self.needs_listing = false;
        self.read_unwatched(&all, &mut topics).await?;
        if has_vanished || !topics.replaced.is_empty() {
            self.zookeeper.note_topic_removal().await?;
        }
        Ok(Topics { all: Some(all), ..topics })
    }

    /// Watches and reads those of the topics that have no watch. Returns when each was created.
    async fn read_unwatched(
        &mut self,
        names: &[TopicName],
        into: &mut Topics,
    ) -> Result<Vec<Zxid>> {
        let is_unwatched =
            |topic: &&TopicName| !self.watched.contains(&Subject::Assignment((*topic).clone()));
        let names = names.iter().filter(is_unwatched).unique().cloned().collect_vec();
        let mut created = Vec::new();
        if names.is_empty() {
            return Ok(created);
        }
        self.watch(names.iter().cloned().map(Subject::Assignment)).await?;
        let found = self.topics_with_ids(&names).await?;
        self.needs_listing |=
            names.iter().any(|it| self.identities.contains_key(it) && !found.contains_key(it));
        for (topic, stored) in found {
            // A znode that is malformed for a while does not make the controller forget the id.
            let id = stored.id.or(self.known_id(&topic, &stored));
            let identity = TopicIdentity { incarnation: stored.incarnation, id };
            let earlier = self.identities.insert(topic.clone(), identity);
            if earlier.is_some_and(|it| it.incarnation.differs_from(stored.incarnation)) {
                into.replaced.push(topic.clone());
                self.needs_listing = true;
            }
            created.push(stored.created);
            into.identities.insert(topic.clone(), identity);
            into.changed.extend(stored.assignment.map(|assignment| (topic, assignment)));
        }
        Ok(created)
    }

    /// Reads topics, and if the level has ids, first stores one for each topic that lacks it. A tool
    /// from before that level drops the id when it rewrites the znode; the same id is then put
    /// back, because the logs have it.
    async fn topics_with_ids(
        &self,
        topics: &[TopicName],
    ) -> Result<BTreeMap<TopicName, StoredTopic>> {
        loop {
            let stored = self.zookeeper.stored_topics(topics).await?;
            let lacking =
                stored.iter().filter(|(_, it)| it.id.is_none() && it.assignment.is_some());
            let (ids, incarnations): (BTreeMap<_, _>, Vec<_>) = lacking
                .filter(|_| self.level.has_topic_ids())
                .map(|(topic, it)| {
                    let id = self.known_id(topic, it).unwrap_or_else(TopicId::random);
                    ((topic.clone(), id), (topic.clone(), it.incarnation))
                })
                .unzip();
            if ids.is_empty() {
                return Ok(stored);
            }
            match self.zookeeper.for_topics(incarnations).add_topic_ids(&ids).await {
                Ok(false) | Err(Error::TopicDeleted(_)) => {}
                Err(error) => return Err(error),
                // What is read next is used as it is. A topic that has lost its id again, or has
                // been replaced, has fired its watch.
                Ok(true) => return self.zookeeper.stored_topics(topics).await,
            }
        }
    }

    fn known_id(&self, topic: &TopicName, stored: &StoredTopic) -> Option<TopicId> {
        self.identities.get(topic).filter(|it| !it.incarnation.differs_from(stored.incarnation))?.id
    }

    /// A plan that cannot be read is removed, or no tool could ever submit another.
    pub async fn plan(&self) -> Result<Option<Versioned<ReassignmentPlan>>> {
        match self.zookeeper.reassignment_plan().await {
            Err(error @ Error::Malformed { .. }) => {
                skip("a reassignment", &error);
                self.zookeeper.trim_reassignment_plan(&ReassignmentPlan::new(), None).await?;
                Ok(None)
            }
            plan => plan,
        }
    }

    pub async fn preferred_elections(&self) -> Result<Option<Vec<TopicPartition>>> {
        match self.zookeeper.preferred_elections().await {
            Err(error @ Error::Malformed { .. }) => {
                skip("a preferred-leader election", &error);
                Ok(Some(Vec::new()))
            }
            partitions => partitions,
        }
    }

    /// `None` if the znode of the blocks is malformed.
    pub async fn take_producer_ids(&self, broker: BrokerId) -> Result<Option<RangeInclusive<i64>>> {
        match self.zookeeper.take_producer_ids(broker).await {
            Err(error @ Error::Malformed { .. }) => {
                skip(&format!("a block of producer ids for broker {broker}"), &error);
                Ok(None)
            }
            block => block.map(Some),
        }
    }

    pub async fn perform(&mut self, request: Request, settings: &Settings) -> Result<Answer> {
        let zookeeper = &self.zookeeper;
        match request {
            Request::ReadStates(partitions) => {
                zookeeper.partition_states(&partitions).await.map(Answer::States)
            }
            Request::WriteStates(writes) => {
                let outcomes = zookeeper.write_partition_states(&writes).await?;
                Ok(Answer::Outcomes(writes.into_iter().zip(outcomes).collect()))
            }
            Request::WriteAssignments(assignments) => {
                let writes = assignments.into_iter().map(|(topic, assignment)| async {
                    let stored = self.write_assignment(&topic, assignment).await?;
                    Ok((topic, stored))
                });
                try_join_all(writes).await.map(Answer::Assignments)
            }
            // The setting is read from ZooKeeper each time, because a cached value could allow an
            // unclean election that the operator has just forbidden.
            Request::ReadUncleanSettings(topics) => {
                let entities = topics.iter().cloned().map(ConfigEntity::Topic).collect_vec();
                let (configs, none) = (zookeeper.configs(&entities).await?, Properties::new());
                let enabled = entities.iter().map(|entity| {
                    let overrides = configs.get(entity).unwrap_or(&none);
                    TopicConfig::resolve(settings, overrides).unclean_leader_election_enable
                });
                Ok(Answer::UncleanSettings(topics.into_iter().zip(enabled).collect()))
            }
            Request::RemoveTopics(topics) => {
                topics.iter().for_each(|topic| _ = self.identities.remove(topic));
                zookeeper.remove_topics(&topics).await.map(|()| Answer::Done)
            }
            Request::UnmarkForDeletion(topics) => {
                zookeeper.unmark_for_deletion(&topics).await.map(|()| Answer::Done)
            }
            Request::StoreOrphans { noted, forgotten } => {
                zookeeper.note_orphans(&noted).await?;
                zookeeper.forget_orphans(&forgotten).await.map(|()| Answer::Done)
            }
            Request::TrimPlan(Versioned { value, version }) => {
                zookeeper.trim_reassignment_plan(&value, Some(version)).await.map(|()| Answer::Done)
            }
        }
    }

    async fn write_assignment(
        &self,
        topic: &TopicName,
        Versioned { value, version }: Versioned<TopicAssignment>,
    ) -> Result<Option<Versioned<TopicAssignment>>> {
        let Some(identity) = self.identities.get(topic) else { return Ok(None) };
        let fenced = self.zookeeper.for_topics(vec![(topic.clone(), identity.incarnation)]);
        let stored = match fenced.set_assignment(topic, &value, version).await {
            Ok(true) => Ok(Some(Versioned { value, version: version.next() })),
            Ok(false) => self.zookeeper.assignment(topic).await,
            Err(error) => Err(error),
        };
        match stored {
            Err(
                error @ (Error::Malformed { .. } | Error::TooLarge { .. } | Error::TopicDeleted(_)),
            ) => {
                skip("a change of replicas", &error);
                Ok(None)
            }
            stored => stored,
        }
    }
}

fn skip(what: &str, cause: &Error) {
    record(&Decision::Skipped { what: what.to_owned(), cause: cause.to_string() });
}
