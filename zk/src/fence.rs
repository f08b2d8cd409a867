//! The conditions that keep a late write from taking effect.
//!
//! A process can stall for any time between deciding and writing, and a request can be held up on
//! its way. A znode's version does not protect against that: a topic that is deleted and created
//! again has znodes of version 0 again. So a handle can carry conditions, which go into each of its
//! multis as version checks:
//!
//! | Condition | Check |
//! |---|---|
//! | The broker is registered | It registered in this very session, and `/brokers/ids/ID` exists |
//! | It is still the controller | The version of `/controller_epoch` |
//! | The topic is still the same one | See [`Zookeeper::checks`] |

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use serde::{Deserialize, Serialize};
use zookeeper_client::Stat;

use crate::{BrokerId, Error, Result, TopicName, ZkVersion, Zookeeper, Zxid, paths};

/// Identifies a topic by when its znode was created, so that a topic that is deleted and created
/// again under the same name counts as a different one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicIncarnation {
    pub zxid: Zxid,
    /// A ZooKeeper that was restored from a backup uses some zxids a second time.
    pub time_ms: i64,
    /// When `/cluster/id` was created.
    pub cluster_time_ms: i64,
}

impl TopicIncarnation {
    pub(crate) fn of(topic: &Stat, cluster_time_ms: i64) -> Self {
        Self { zxid: Zxid(topic.czxid), time_ms: topic.ctime, cluster_time_ms }
    }

    /// Whether these are two different topics. Copying a cluster's znodes to another ensemble
    /// creates them all anew, `/cluster/id` too; across such a copy only the name tells.
    pub fn differs_from(self, other: Self) -> bool {
        self.cluster_time_ms == other.cluster_time_ms && self != other
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Fence {
    broker: Option<BrokerId>,
    pub controller_epoch: Option<ZkVersion>,
    topics: Arc<[(TopicName, TopicIncarnation)]>,
    pub skips_checkpoint: bool,
}

/// A znode that must exist, at a version, for a multi to take effect.
pub(crate) struct Check {
    pub path: String,
    pub version: Option<ZkVersion>,
    /// What it means if the check fails. `None` if the checks only have to be made anew.
    pub failure: Option<Error>,
}

impl Zookeeper {
    /// A handle whose writes fail as [`Error::NotRegistered`] unless the broker is registered.
    pub fn as_broker(&self, broker: BrokerId) -> Self {
        let mut handle = self.clone();
        handle.fence.broker = Some(broker);
        handle
    }

    /// A handle whose writes fail as [`Error::TopicDeleted`] once one of the topics is gone.
    pub fn for_topics(&self, topics: Vec<(TopicName, TopicIncarnation)>) -> Self {
        let mut handle = self.clone();
        handle.fence.topics = topics.into();
        handle
    }

    /// As [`Self::for_topics`], for the topic that has this name now.
    pub async fn for_topic(&self, topic: &TopicName) -> Result<Option<Self>> {
        let stored = self.stored_topics(std::slice::from_ref(topic)).await?.remove(topic);
        Ok(stored.map(|it| self.for_topics(vec![(topic.clone(), it.incarnation)])))
    }

    /// For the writes that come before a registration, or that are harmless however late.
    pub(crate) fn unfenced(&self) -> Self {
        let mut handle = self.clone();
        handle.fence = Fence::default();
        handle
    }

    /// The handle through which to send a multi, and the checks to put in front of it.
    ///
    /// A multi cannot check when a znode was created. So the topics are read, and the multi checks
    /// that no topic has been removed since: our controller raises the version of `/brokers/topics`
    /// with every removal that it makes or notices, and a new controller raises the epoch.
    pub(crate) async fn checks(&self) -> Result<(Self, Vec<Check>)> {
        let Fence { broker, controller_epoch, topics, .. } = &self.fence;
        let (mut handle, mut checks) = (self.clone(), Vec::new());
        if let Some(version) = *controller_epoch {
            let path = paths::CONTROLLER_EPOCH.to_owned();
            checks.push(Check { path, version: Some(version), failure: Some(Error::Fenced) });
        }
        if let Some(broker) = *broker {
            let registered_in = self.shared.registered_in.load(SeqCst);
            if *handle.tied_to.get_or_insert(registered_in) != registered_in {
                return Err(Error::SessionEnded);
            }
            let failure = Some(Error::NotRegistered);
            checks.push(Check { path: paths::broker(broker), version: None, failure });
        }
        if topics.is_empty() {
            return Ok((handle, checks));
        }
        let counters = [paths::TOPICS, paths::CONTROLLER_EPOCH].map(str::to_owned);
        let versions: Vec<(String, ZkVersion)> =
            self.get_each(&counters, String::clone, |_, _, it| Ok(ZkVersion(it.version))).await?;
        let names: Vec<TopicName> = topics.iter().map(|(name, _)| name.clone()).collect();
        let stored = self.stored_topics(&names).await?;
        for (name, ours) in topics.iter() {
            if stored.get(name).is_none_or(|it| it.incarnation.differs_from(*ours)) {
                return Err(Error::TopicDeleted(name.clone()));
            }
        }
        let unchanged = |(path, version)| Check { path, version: Some(version), failure: None };
        checks.extend(versions.into_iter().map(unchanged));
        Ok((handle, checks))
    }

    /// Requests a checkpoint after a broker's write. The broker acts on what it wrote, so it must
    /// notice if ZooKeeper loses that write.
    pub(crate) fn checkpoint_after_write(&self) {
        if self.fence.broker.is_some() && !self.fence.skips_checkpoint {
            self.request_checkpoint();
        }
    }
}
