//! A copy of the cluster's persistent znodes, and how it is read from ZooKeeper.
//!
//! `mirror.rs` keeps a broker's copy current, and `restore.rs` writes one back. The copy leaves out
//! what describes only the present moment: registrations, notifications, requests to the controller
//! and most of `/zurau`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use zookeeper_client::Stat;

use crate::cluster::ClusterId;
use crate::protection::AccessEntry;
use crate::read::parse_json;
use crate::{
    ConfigEntity, Error, Result, TopicAssignment, TopicName, Zookeeper, Zxid, history, paths,
    topics,
};

/// The copied trees whose changes are announced, by a notification or by the controller.
pub(crate) const ANNOUNCED: [&str; 9] = [
    paths::TOPICS,
    "/config/brokers",
    "/config/clients",
    "/config/ips",
    paths::TOPIC_SETTINGS,
    "/config/users",
    paths::LITERAL_ACLS,
    paths::PREFIXED_ACLS,
    paths::INCARNATIONS,
];

/// The copied trees whose changes only a watch can show.
pub(crate) const WATCHED: [&str; 9] = [
    paths::CLUSTER_ID,
    paths::CONTROLLER_EPOCH,
    paths::BROKER_SEQUENCE,
    paths::PRODUCER_ID_BLOCK,
    paths::DELETIONS,
    paths::CONSUMERS,
    paths::DELEGATION_TOKENS,
    paths::FEATURE,
    paths::ROLLBACK_ACCEPTED,
];

/// The folders of notifications that every broker reads. Only their counters are copied.
pub(crate) const SEQUENCES: [&str; 3] =
    [paths::CONFIG_CHANGES, paths::LITERAL_ACL_CHANGES, paths::PREFIXED_ACL_CHANGES];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Znode {
    #[serde(with = "as_base64")]
    pub data: Vec<u8>,
    /// Empty for a partition's state: there are many, and brokers protect them all alike.
    pub access: Vec<AccessEntry>,
    pub access_version: i32,
    pub version: i32,
    /// The sequence number that the next sequential child would get.
    pub next_child: i32,
    pub created: Zxid,
    pub created_ms: i64,
    pub modified: Zxid,
    pub modified_ms: i64,
}

impl Znode {
    pub fn new(data: &[u8], stat: &Stat) -> Self {
        Self {
            data: data.to_vec(),
            access: Vec::new(),
            access_version: stat.aversion,
            version: stat.version,
            // `cversion` counts the children's creations and their deletions.
            next_child: stat.cversion.midpoint(stat.num_children),
            created: Zxid(stat.czxid),
            created_ms: stat.ctime,
            modified: Zxid(stat.mzxid),
            modified_ms: stat.mtime,
        }
    }
}

mod as_base64 {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(data: &[u8], to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&STANDARD.encode(data))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<u8>, D::Error> {
        STANDARD.decode(String::deserialize(from)?).map_err(de::Error::custom)
    }
}

/// Serializes as the [`CopyChanges`] that make it from an empty copy.
#[derive(Debug, Default, Serialize)]
pub struct ZnodeCopy {
    /// The latest write in the copied trees, which may have been a deletion.
    zxid: Zxid,
    pub(crate) znodes: BTreeMap<String, Znode>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CopyChanges {
    zxid: Zxid,
    /// `None` for a znode that is gone.
    znodes: BTreeMap<String, Option<Znode>>,
}

/// Orders the copies of one cluster from the oldest to the newest, without the brokers' clocks.
/// Zxids start again after a recovery, and after the znodes are moved to another ensemble.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CopyPosition {
    pub(crate) recoveries: i32,
    cluster_created_ms: i64,
    pub(crate) zxid: Zxid,
}

impl ZnodeCopy {
    pub fn apply(&mut self, changes: CopyChanges) {
        self.zxid = changes.zxid;
        for (path, znode) in changes.znodes {
            match znode {
                Some(znode) => self.znodes.insert(path, znode),
                None => self.znodes.remove(&path),
            };
        }
    }

    pub fn cluster_id(&self) -> Option<String> {
        parse_json::<ClusterId>("", self.data(paths::CLUSTER_ID)).ok().map(|it| it.id)
    }

    pub fn position(&self) -> CopyPosition {
        CopyPosition {
            recoveries: history::decode_recoveries(self.data(paths::ROLLBACK_ACCEPTED)),
            cluster_created_ms: self.znodes.get(paths::CLUSTER_ID).map_or(0, |it| it.created_ms),
            zxid: self.zxid,
        }
    }

    /// When a znode of the copy was last written, by ZooKeeper's clock.
    pub fn modified_ms(&self) -> i64 {
        let copied = self.znodes.iter().filter(|(path, _)| is_copied(path));
        copied.map(|(_, znode)| znode.modified_ms).max().unwrap_or_default()
    }

    pub fn topics(&self) -> Vec<TopicName> {
        self.topics_in(paths::TOPICS)
    }

    /// The topics that have a znode in a folder.
    pub(crate) fn topics_in(&self, folder: &str) -> Vec<TopicName> {
        self.below(folder).filter_map(|path| path[folder.len() + 1..].parse().ok()).collect()
    }

    /// Empty if there is no such znode.
    pub(crate) fn data(&self, path: &str) -> &[u8] {
        self.znodes.get(path).map_or(&[], |znode| &znode.data)
    }

    /// Empty if the topic is missing or its znode is malformed.
    pub(crate) fn assignment(&self, topic: &TopicName) -> TopicAssignment {
        topics::decode("", self.data(&paths::topic(topic))).unwrap_or_default()
    }

    /// The paths of a znode's descendants.
    fn below(&self, path: &str) -> impl Iterator<Item = &String> {
        // `0` is the character after `/`.
        self.znodes.range(format!("{path}/")..format!("{path}0")).map(|(path, _)| path)
    }
}

/// Whether a znode lies in a copied tree. Those above the trees are kept for their access lists.
pub(crate) fn is_copied(path: &str) -> bool {
    ANNOUNCED.iter().chain(&WATCHED).any(|root| paths::is_within(path, root))
}

/// Whether a znode lies below that of a topic.
pub(crate) fn is_of_partition(path: &str) -> bool {
    paths::is_within(paths::parent(paths::parent(path)), paths::TOPICS)
}

/// Brings parts of a copy up to date, and notes what that changed.
pub(crate) struct CopyReader {
    pub zookeeper: Zookeeper,
    pub copy: ZnodeCopy,
    pub changed: BTreeSet<String>,
    /// Somebody has replaced an access list. No watch tells of that, so others may be stale too.
    pub saw_new_access: bool,
}

impl CopyReader {
    /// Reads everything but the watched trees.
    pub async fn open(zookeeper: Zookeeper) -> Result<Self> {
        zookeeper.catch_up().await?;
        let (copy, changed) = Default::default();
        let mut reader = Self { zookeeper, copy, changed, saw_new_access: false };
        reader.read(vec!["/".to_owned()]).await?;
        let folders = ANNOUNCED.into_iter().chain(WATCHED).map(paths::parent).chain(SEQUENCES);
        reader.read_with_ancestors(folders.filter(|it| !it.is_empty())).await?;
        reader.read_trees(ANNOUNCED.map(str::to_owned).into()).await?;
        reader.complete_topics().await?;
        Ok(reader)
    }

    /// Reads the settings and states that the copy lacks. A topic's settings are written before its
    /// znode, so those of a topic that was created during a read may have been missed.
    pub async fn complete_topics(&mut self) -> Result<()> {
        let topics = self.copy.topics();
        let settings = topics.iter().map(|topic| ConfigEntity::Topic(topic.clone()).path());
        let missing = Vec::from_iter(settings.filter(|it| !self.copy.znodes.contains_key(it)));
        self.read_with_ancestors(missing.iter().map(String::as_str)).await?;
        self.read_new_states(&topics).await
    }

    pub fn take_changes(&mut self) -> CopyChanges {
        let changed = std::mem::take(&mut self.changed).into_iter();
        let znodes = changed.map(|path| (path.clone(), self.copy.znodes.get(&path).cloned()));
        CopyChanges { zxid: self.copy.zxid, znodes: znodes.collect() }
    }

    /// A folder is read with its child, because only the folder shows when a child was deleted.
    pub async fn read_with_ancestors<'a>(
        &mut self,
        leaves: impl IntoIterator<Item = &'a str>,
    ) -> Result<()> {
        let all: BTreeSet<&str> = leaves.into_iter().flat_map(paths::with_ancestors).collect();
        self.read(all.into_iter().map(str::to_owned).collect()).await
    }

    /// Reads the states that the copy lacks of these topics' partitions.
    pub async fn read_new_states(&mut self, topics: &[TopicName]) -> Result<()> {
        let mut new = Vec::new();
        for topic in topics {
            let numbers = self.copy.assignment(topic).into_keys();
            new.extend(numbers.map(|number| paths::partition_state(&topic.partition(number))));
        }
        new.retain(|path| !self.copy.znodes.contains_key(path));
        self.read(new).await
    }

    /// Reads znodes, and those of their descendants that have come or gone, down to the topics'
    /// own znodes. Returns every path that was read.
    pub async fn read_trees(&mut self, mut level: Vec<String>) -> Result<Vec<String>> {
        let mut visited = Vec::new();
        while !level.is_empty() {
            self.read(level.clone()).await?;
            visited.extend_from_slice(&level);
            level.retain(|path| {
                let has_had_children =
                    self.copy.znodes.get(path).is_some_and(|it| it.next_child > 0);
                has_had_children && paths::parent(path) != paths::TOPICS
            });
            let listings = self.zookeeper.list_each(&level).await?;
            let mut next = Vec::new();
            for (folder, names) in level.iter().zip(listings) {
                let listed = names.into_iter().flatten().map(|name| format!("{folder}/{name}"));
                let known = self.copy.below(folder).filter(|it| paths::parent(it) == folder);
                let known = BTreeSet::from_iter(known.cloned());
                next.extend(known.symmetric_difference(&listed.collect()).cloned());
            }
            level = next;
        }
        Ok(visited)
    }

    /// Reads these znodes alone. Parents must come before their children.
    pub async fn read(&mut self, paths: Vec<String>) -> Result<()> {
        let decode = |_: &str, data: &[u8], stat: &Stat| Ok((Znode::new(data, stat), *stat));
        let mut found: BTreeMap<_, _> =
            self.zookeeper.get_each(&paths, String::clone, decode).await?;
        let mut unknown_access = Vec::new();
        for path in paths {
            let persistent = found.remove(&path).filter(|(_, stat)| stat.ephemeral_owner == 0);
            let Some((mut znode, stat)) = persistent else {
                self.remove(&path);
                continue;
            };
            if is_copied(&path) {
                self.copy.zxid = self.copy.zxid.max(Zxid(stat.mzxid.max(stat.pzxid)));
            }
            if let Some(known) =
                self.copy.znodes.get(&path).filter(|it| it.created == znode.created)
            {
                self.saw_new_access |= known.access_version != znode.access_version;
                znode.access.clone_from(&known.access);
                if *known == znode {
                    continue;
                }
            } else {
                self.remove(&path);
                unknown_access.extend((!is_of_partition(&path)).then(|| path.clone()));
            }
            self.changed.insert(path.clone());
            self.copy.znodes.insert(path, znode);
        }
        let lists = self.zookeeper.access_lists(&unknown_access).await?;
        for (path, list) in unknown_access.iter().zip(lists) {
            match (self.copy.znodes.get_mut(path), list) {
                (Some(znode), Some(list)) => znode.access = list,
                _ => self.remove(path),
            }
        }
        Ok(())
    }

    fn remove(&mut self, path: &str) {
        if self.copy.znodes.contains_key(path) {
            let gone = Vec::from_iter(self.copy.below(path).cloned().chain([path.to_owned()]));
            gone.iter().for_each(|path| drop(self.copy.znodes.remove(path)));
            self.changed.extend(gone);
        }
    }

    /// Fails unless ZooKeeper still holds the copy's cluster, so that the emptying of a ZooKeeper
    /// does not replace the copy that could undo it.
    pub async fn check_cluster(&self, cluster_id: &str) -> Result<()> {
        let found = [self.copy.cluster_id(), self.zookeeper.cluster_id().await?];
        if found.iter().any(|id| id.as_deref() != Some(cluster_id)) {
            return Err(Error::malformed(
                paths::CLUSTER_ID,
                format!("it lacks the id {cluster_id}"),
            ));
        }
        Ok(())
    }
}

impl Zookeeper {
    pub async fn read_copy(&self) -> Result<ZnodeCopy> {
        let mut reader = CopyReader::open(self.clone()).await?;
        reader.read_trees(WATCHED.map(str::to_owned).into()).await?;
        Ok(reader.copy)
    }
}
