//! Keeps a broker's copy of the znodes current. It reads everything once in each session, and then
//! only what changes.
//!
//! | Znodes | A change shows in | It is read |
//! |---|---|---|
//! | Settings, users and ACLs | Their notifications | At once |
//! | Topics and assignments | The controller's UpdateMetadata | At once |
//! | Partitions' states | The same | After [`STATE_DELAY`] |
//! | The controller epoch | A watch | After [`PAUSE`], to let the new controller elect leaders first |
//! | The few others | A watch on each | At once |

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::convert::Infallible;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture, try_join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use crate::copy::{CopyReader, SEQUENCES, WATCHED};
use crate::notifications::NotificationListener;
use crate::{
    BrokerId, ConfigEntity, CopyChanges, Error, Result, TopicName, TopicPartition, ZnodeCopy,
    Zookeeper, acls, configs, paths,
};

/// A burst of changes costs one round of reads and one sync in this time.
const PAUSE: Duration = Duration::from_millis(100);
/// A failover rewrites many states, and must not share ZooKeeper with every broker's reads of them.
/// They can wait, because a restore trusts neither their ISRs nor their epochs.
const STATE_DELAY: Duration = Duration::from_secs(5);
/// An attempt reads everything, so one that has failed is not repeated at once.
const RETRY_PAUSE: Duration = Duration::from_secs(5);

/// The changes that have been announced and not yet read.
#[derive(Debug, Default)]
pub(crate) struct Announcements {
    pending: Mutex<Pending>,
    arrived: Notify,
}

#[derive(Debug, Default)]
struct Pending {
    paths: BTreeSet<String>,
    /// The replicas of each announced partition, by topic and number.
    replicas: BTreeMap<TopicName, BTreeMap<i32, Vec<BrokerId>>>,
    deleted: BTreeSet<TopicName>,
}

impl Announcements {
    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock().expect("a panic ends the process")
    }
}

impl Zookeeper {
    /// Takes note of the partitions in an UpdateMetadata. One without replicas is being deleted.
    pub fn note_announced<'a>(
        &self,
        partitions: impl Iterator<Item = (&'a TopicPartition, Option<&'a [BrokerId]>)>,
    ) {
        let mut pending = self.shared.announcements.pending();
        for (TopicPartition { topic, partition }, replicas) in partitions {
            if let Some(replicas) = replicas {
                let of_topic = pending.replicas.entry(topic.clone()).or_default();
                of_topic.insert(*partition, replicas.to_vec());
            } else {
                pending.deleted.insert(topic.clone());
            }
        }
        self.shared.announcements.arrived.notify_one();
    }

    /// Calls `store` with each new copy, and with how it differs from the last if that is known.
    /// `store` says whether it succeeded. Runs until the connection is closed.
    pub async fn mirror(
        &self,
        cluster_id: &str,
        mut store: impl FnMut(&ZnodeCopy, Option<&CopyChanges>) -> bool,
    ) {
        loop {
            match self.mirror_session(cluster_id, &mut store).await {
                Ok(()) | Err(Error::SessionEnded) => {}
                Err(Error::Closed) => return,
                Err(error) => {
                    tracing::warn!("Cannot keep the copy of ZooKeeper's data current: {error}");
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// Returns when everything has to be read again.
    async fn mirror_session(
        &self,
        cluster_id: &str,
        store: &mut impl FnMut(&ZnodeCopy, Option<&CopyChanges>) -> bool,
    ) -> Result<()> {
        let listener = NotificationListener::open(self, &SEQUENCES).await?;
        let session = listener.session.clone();
        let follow = async {
            let mut mirror = Mirror::new(CopyReader::open(session).await?);
            mirror.read_watched(WATCHED.map(str::to_owned).into()).await?;
            // A deletion may have ended before its mark was watched.
            mirror.reader.read_trees(vec![paths::TOPICS.to_owned()]).await?;
            mirror.reader.complete_topics().await?;
            mirror.reader.changed.clear();
            let mut changes = None;
            while !mirror.reader.saw_new_access {
                mirror.reader.check_cluster(cluster_id).await?;
                let copy = &mirror.reader.copy;
                let is_stored = store(copy, changes.as_ref());
                if is_stored {
                    self.shared.history.note_copy(copy.position());
                }
                sleep(PAUSE).await;
                self.request_checkpoint_through(copy.position().zxid);
                let retry_at = (!is_stored).then(|| Instant::now() + RETRY_PAUSE);
                changes = Some(mirror.next_changes(retry_at).await?).filter(|_| is_stored);
            }
            Ok(())
        };
        tokio::select! {
            outcome = follow => outcome,
            Err(error) = listen(listener, &self.shared.announcements) => Err(error),
        }
    }
}

async fn listen(mut listener: NotificationListener, to: &Announcements) -> Result<Infallible> {
    fn changed_znode(notification: &str, data: &[u8]) -> Result<String> {
        match paths::parent(notification) {
            paths::CONFIG_CHANGES => Ok(configs::decode_change(notification, data)?.path()),
            _ => Ok(acls::path(&acls::decode_change(notification, data)?)),
        }
    }
    loop {
        let changed = listener.next(changed_znode).await?;
        to.pending().paths.extend(changed.into_iter().chain(SEQUENCES.map(str::to_owned)));
        to.arrived.notify_one();
        sleep(PAUSE).await;
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Watched {
    Data,
    Children,
}

struct Mirror {
    reader: CopyReader,
    watched: HashSet<(String, Watched)>,
    watches: FuturesUnordered<BoxFuture<'static, (String, Watched)>>,
    /// The partitions whose states are to be read at `states_due`.
    stale_states: BTreeSet<TopicPartition>,
    states_due: Instant,
}

impl Mirror {
    fn new(reader: CopyReader) -> Self {
        let (watched, watches, stale_states) = Default::default();
        Self { reader, watched, watches, stale_states, states_due: Instant::now() }
    }

    /// Waits until the copy has changed, or else until `latest`.
    async fn next_changes(&mut self, latest: Option<Instant>) -> Result<CopyChanges> {
        let shared = self.reader.zookeeper.shared.clone();
        while self.reader.changed.is_empty() {
            let mut fired = tokio::select! {
                Some(fired) = self.watches.next() => vec![fired],
                Some(()) = OptionFuture::from(latest.map(sleep_until)) => break,
                () = shared.announcements.arrived.notified() => Vec::new(),
                () = sleep_until(self.states_due), if !self.stale_states.is_empty() => Vec::new(),
            };
            if fired.iter().any(|(path, _)| path == paths::CONTROLLER_EPOCH) {
                sleep(PAUSE).await;
            }
            fired.extend(std::iter::from_fn(|| self.watches.next().now_or_never().flatten()));
            fired.iter().for_each(|watch| _ = self.watched.remove(watch));
            let fired = BTreeSet::from_iter(fired.into_iter().map(|(path, _)| path));
            self.read_watched(Vec::from_iter(fired)).await?;
            let pending = std::mem::take(&mut *shared.announcements.pending());
            self.read_announced(pending).await?;
        }
        Ok(self.reader.take_changes())
    }

    /// Reads znodes of the watched trees, and reads each again after setting its watches. A watch
    /// that was set first, on a znode that is gone for good, would never be removed.
    async fn read_watched(&mut self, mut paths: Vec<String>) -> Result<()> {
        while !paths.is_empty() {
            let mut new = Vec::new();
            for path in self.reader.read_trees(paths).await? {
                // A deletion mark only comes and goes, which the watch on its folder shows.
                let may_change = self.reader.copy.znodes.contains_key(&path)
                    && paths::parent(&path) != paths::DELETIONS;
                if may_change || WATCHED.contains(&path.as_str()) {
                    new.extend([(path.clone(), Watched::Data), (path, Watched::Children)]);
                }
            }
            new.retain(|watch| self.watched.insert(watch.clone()));
            paths = Vec::from_iter(BTreeSet::from_iter(new.iter().map(|(path, _)| path.clone())));
            let zookeeper = &self.reader.zookeeper;
            let watches = new.into_iter().map(|(path, kind)| async move {
                let watch = match kind {
                    Watched::Data => zookeeper.watch_znode(&path).await?,
                    Watched::Children => zookeeper.watch_children(&path).await?,
                };
                Ok::<_, Error>(watch.fired().map(move |()| (path, kind)).boxed())
            });
            self.watches.extend(try_join_all(watches).await?);
        }
        Ok(())
    }

    async fn read_announced(&mut self, pending: Pending) -> Result<()> {
        let Pending { paths: mut leaves, replicas, deleted: mut topics } = pending;
        let mut states = BTreeSet::new();
        if Instant::now() >= self.states_due {
            states = std::mem::take(&mut self.stale_states);
            self.states_due = Instant::now() + STATE_DELAY;
            topics.extend(states.iter().map(|id| id.topic.clone()));
        } else if self.stale_states.is_empty() {
            self.states_due = Instant::now() + STATE_DELAY;
        }
        for (topic, announced) in replicas {
            self.stale_states.extend(announced.keys().map(|&number| topic.partition(number)));
            let known = self.reader.copy.assignment(&topic);
            let is_known =
                |(number, replicas)| known.get(&number).is_some_and(|it| it.replicas == replicas);
            topics.extend((!announced.into_iter().all(is_known)).then_some(topic));
        }
        // The end of a deletion is not announced, but it removes the topic's mark.
        let marks = self.reader.changed.iter().filter(|it| paths::parent(it) == paths::DELETIONS);
        topics.extend(marks.filter_map(|it| it.rsplit('/').next()?.parse().ok()));
        for topic in &topics {
            let settings = ConfigEntity::Topic(topic.clone()).path();
            leaves.extend([paths::deletion(topic), paths::topic(topic), settings]);
            let restored = paths::incarnation(topic);
            leaves.extend(self.reader.copy.znodes.contains_key(&restored).then_some(restored));
        }
        if leaves.is_empty() {
            return Ok(());
        }
        // This broker's server may lag behind the controller's.
        self.reader.zookeeper.catch_up().await?;
        self.reader.read_with_ancestors(leaves.iter().map(String::as_str)).await?;
        self.reader.read(states.iter().map(paths::partition_state).collect()).await?;
        self.reader.read_new_states(&Vec::from_iter(topics)).await
    }
}
