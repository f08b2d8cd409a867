//! Topics: their assignments of replicas, their creation and their deletion.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::configs::encode_config;
use crate::error::skip_malformed;
use crate::json::keep_unknown_fields;
use crate::read::parse_json;
use crate::write::{Operation, to_json};
use crate::{
    BrokerId, ConfigEntity, EntityConfig, Error, Result, TopicId, TopicIncarnation, TopicName,
    Versioned, ZkVersion, Zookeeper, Zxid, paths,
};

/// The most replicas of one partition: more than anyone needs, and few enough for a linear search.
pub const MAX_REPLICAS: usize = 1000;
/// This many deletion marks make a multi of a good size, whatever their names.
const MARKS_AT_ONCE: usize = 250;
/// The versions of a topic's znode. Kafka reads either at every level.
const VERSION_WITHOUT_ID: i32 = 2;
pub(crate) const VERSION_WITH_ID: i32 = 3;

/// Whether a partition can have this list as its replicas.
pub fn are_replicas(brokers: &[BrokerId]) -> bool {
    let distinct = || brokers.iter().filter(|id| id.0 >= 0).collect::<HashSet<_>>().len();
    (1..=MAX_REPLICAS).contains(&brokers.len()) && distinct() == brokers.len()
}

/// Each partition's replicas, by partition number.
pub type TopicAssignment = BTreeMap<i32, ReplicaAssignment>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReplicaAssignment {
    /// The first is the preferred leader. During a reassignment this holds the old and the new.
    pub replicas: Vec<BrokerId>,
    pub adding: Vec<BrokerId>,
    pub removing: Vec<BrokerId>,
}

impl From<Vec<BrokerId>> for ReplicaAssignment {
    fn from(replicas: Vec<BrokerId>) -> Self {
        Self { replicas, ..Self::default() }
    }
}

impl ReplicaAssignment {
    pub fn is_moving(&self) -> bool {
        !self.adding.is_empty() || !self.removing.is_empty()
    }

    /// The replicas from before the reassignment.
    pub fn origin(&self) -> Vec<BrokerId> {
        self.replicas.iter().copied().filter(|id| !self.adding.contains(id)).collect()
    }

    /// The replicas that remain once the reassignment is complete.
    pub fn target(&self) -> Vec<BrokerId> {
        self.replicas.iter().copied().filter(|id| !self.removing.contains(id)).collect()
    }
}

/// A topic that exists.
#[derive(Clone, Debug)]
pub struct StoredTopic {
    pub incarnation: TopicIncarnation,
    /// The write that created its znode. A restored topic's incarnation is of another ZooKeeper, so
    /// only this can be compared with a broker epoch.
    pub created: Zxid,
    /// `None` below level 2.8, and until the controller has given the topic one.
    pub id: Option<TopicId>,
    /// `None` if the topic's znode is malformed.
    pub assignment: Option<Versioned<TopicAssignment>>,
}

#[derive(Serialize, Deserialize)]
struct TopicJson {
    #[serde(default)]
    version: i32,
    /// What is no id counts as none, and does not make the assignment unreadable.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    topic_id: Value,
    partitions: BTreeMap<i32, Vec<BrokerId>>,
    #[serde(default)]
    adding_replicas: BTreeMap<i32, Vec<BrokerId>>,
    #[serde(default)]
    removing_replicas: BTreeMap<i32, Vec<BrokerId>>,
}

impl Zookeeper {
    /// Every topic, sorted, including those marked for deletion.
    pub async fn topics(&self) -> Result<Vec<TopicName>> {
        self.list_as(paths::TOPICS).await
    }

    pub async fn assignment(
        &self,
        topic: &TopicName,
    ) -> Result<Option<Versioned<TopicAssignment>>> {
        let path = paths::topic(topic);
        let Some((data, stat)) = self.get(&path).await? else { return Ok(None) };
        Ok(Some(Versioned::at(&stat, decode(&path, &data)?)))
    }

    /// The assignments of those of the topics that exist.
    pub async fn assignments(
        &self,
        topics: &[TopicName],
    ) -> Result<BTreeMap<TopicName, Versioned<TopicAssignment>>> {
        let stored = self.stored_topics(topics).await?.into_iter();
        Ok(stored.filter_map(|(topic, it)| Some((topic, it.assignment?))).collect())
    }

    /// Those of the topics that exist.
    pub async fn stored_topics(
        &self,
        topics: &[TopicName],
    ) -> Result<BTreeMap<TopicName, StoredTopic>> {
        let read = self.get_each(topics, paths::topic, |path, data, stat| {
            Ok((*stat, skip_malformed(decode_with_id(path, data))))
        });
        let (origin, found): (_, Vec<_>) = tokio::try_join!(self.cluster_origin(), read)?;
        let restored = found.iter().filter(|(_, (stat, _))| origin.has_restored(Zxid(stat.czxid)));
        let restored = Vec::from_iter(restored.map(|(topic, _)| topic.clone()));
        let mut restored = self.restored_incarnations(&restored).await?;
        let stored = found.into_iter().map(|(topic, (stat, decoded))| {
            let incarnation =
                restored.remove(&topic).unwrap_or(TopicIncarnation::of(&stat, origin.time_ms));
            let id = decoded.as_ref().and_then(|(id, _)| *id);
            let assignment = decoded.map(|(_, it)| Versioned::at(&stat, it));
            (topic, StoredTopic { incarnation, created: Zxid(stat.czxid), id, assignment })
        });
        Ok(stored.collect())
    }

    /// Writes a new topic's settings and assignment at once. False if the topic exists.
    pub async fn create_topic(
        &self,
        topic: &TopicName,
        id: Option<TopicId>,
        assignment: &TopicAssignment,
        config: &EntityConfig,
    ) -> Result<bool> {
        let (path, config_path) = (paths::topic(topic), ConfigEntity::Topic(topic.clone()).path());
        loop {
            let leftover = self.get(&config_path).await?.map(|(_, stat)| ZkVersion(stat.version));
            let operations = [
                Operation::create(&path, encode(id, assignment)),
                Operation::replace(&config_path, encode_config(config), leftover),
            ];
            let Err(conflict) = self.transact(&operations).await? else { return Ok(true) };
            let (exists, after_retry) = (conflict.path == path, conflict.after_retry);
            conflict.fail_if_parent_missing()?;
            if exists {
                return Ok(after_retry && self.holds(topic, id, assignment).await?);
            }
        }
    }

    /// Replaces an assignment that was read at `version`, and keeps the topic's id. False if it has
    /// changed or gone since.
    pub async fn set_assignment(
        &self,
        topic: &TopicName,
        assignment: &TopicAssignment,
        version: ZkVersion,
    ) -> Result<bool> {
        let path = paths::topic(topic);
        // The fields to keep must come from the very version that is replaced.
        let stored = self.get(&path).await?.filter(|(_, stat)| stat.version == version.0);
        let Some((stored, _)) = stored else { return Ok(false) };
        let data = keep_unknown_fields(&stored, encode(None, assignment));
        match self.transact(&[Operation::set(path, data, Some(version))]).await? {
            Ok(_) => Ok(true),
            Err(conflict) => Ok(conflict.after_retry && self.holds(topic, None, assignment).await?),
        }
    }

    /// Whether the topic has this assignment, and the id if one is given.
    async fn holds(
        &self,
        topic: &TopicName,
        id: Option<TopicId>,
        assignment: &TopicAssignment,
    ) -> Result<bool> {
        let path = paths::topic(topic);
        let Some((data, _)) = self.get(&path).await? else { return Ok(false) };
        let (stored_id, stored) = decode_with_id(&path, &data)?;
        Ok(stored == *assignment && (id.is_none() || id == stored_id))
    }

    /// The topics that are marked for deletion, sorted.
    pub async fn deletions(&self) -> Result<Vec<TopicName>> {
        self.list_as(paths::DELETIONS).await
    }

    /// Those of the topics that are marked for deletion, in the same order.
    pub async fn deletions_among(&self, topics: &[TopicName]) -> Result<Vec<TopicName>> {
        let marks: Vec<_> = self.get_each(topics, paths::deletion, |_, _, _| Ok(())).await?;
        Ok(marks.into_iter().map(|(topic, ())| topic).collect())
    }

    pub async fn is_marked_for_deletion(&self, topic: &TopicName) -> Result<bool> {
        Ok(self.get(&paths::deletion(topic)).await?.is_some())
    }

    /// Asks the controller to delete a topic. False if that was asked already.
    pub async fn mark_for_deletion(&self, topic: &TopicName) -> Result<bool> {
        let deletion = (topic.clone(), None);
        self.mark_all_for_deletion(&[deletion]).await
    }

    /// Asks the controller to delete topics, hundreds at a time, and gives a result for each. A
    /// topic that comes with an id is marked only while it has that id.
    pub async fn mark_each_for_deletion(
        &self,
        topics: &[(TopicName, Option<TopicId>)],
    ) -> Vec<Result<()>> {
        let mut results = Vec::with_capacity(topics.len());
        for topics in topics.chunks(MARKS_AT_ONCE) {
            let together = self.mark_all_for_deletion(topics).await;
            for topic in topics.chunks(1) {
                results.push(match &together {
                    Ok(false) | Err(Error::TopicDeleted(_)) => {
                        self.mark_all_for_deletion(topic).await.map(drop)
                    }
                    outcome => outcome.clone().map(drop),
                });
            }
        }
        results
    }

    /// Marks none, and gives false, if one of the topics is marked already.
    async fn mark_all_for_deletion(&self, topics: &[(TopicName, Option<TopicId>)]) -> Result<bool> {
        let names = Vec::from_iter(topics.iter().map(|(topic, _)| topic.clone()));
        let stored = self.stored_topics(&names).await?;
        let incarnations = topics.iter().map(|(topic, id)| {
            let stored = stored.get(topic).filter(|it| id.is_none() || it.id == *id);
            let stored = stored.ok_or_else(|| Error::TopicDeleted(topic.clone()))?;
            Ok((topic.clone(), stored.incarnation))
        });
        let fenced = self.for_topics(incarnations.collect::<Result<_>>()?);
        if let [only] = &names[..] {
            return fenced.create_request(&paths::deletion(only), vec![]).await;
        }
        let marks = names.iter().map(|topic| Operation::create(paths::deletion(topic), vec![]));
        Ok(fenced.transact(&Vec::from_iter(marks)).await?.is_ok())
    }

    pub async fn unmark_for_deletion(&self, topics: &[TopicName]) -> Result<()> {
        self.delete_each(topics.iter().map(paths::deletion).collect()).await
    }

    /// Removes every znode of the topics.
    pub async fn remove_topics(&self, topics: &[TopicName]) -> Result<()> {
        let roots_of = |topic: &TopicName| {
            let settings = ConfigEntity::Topic(topic.clone()).path();
            [paths::topic(topic), settings, paths::deletion(topic), paths::incarnation(topic)]
        };
        let mut levels = self.walk(topics.iter().flat_map(roots_of).collect()).await?.into_iter();
        let present: HashSet<String> = levels.next().into_iter().flatten().collect();
        let delete = |path: String| Operation::delete(path, None);
        let mut transactions: Vec<_> = levels.rev().flatten().map(|it| vec![delete(it)]).collect();
        // A topic's assignment, settings and deletion mark are removed in one multi. Otherwise a
        // topic created again at once could lose its settings, or be deleted by the old mark.
        for roots in topics.iter().map(roots_of) {
            let roots = roots.into_iter().filter(|root| present.contains(root));
            transactions.push(roots.map(delete).chain([count_removal()]).collect());
        }
        self.transact_each(&transactions).await.map(drop)
    }

    /// Fences the writes that were meant for a topic whose znodes somebody else has removed.
    pub async fn note_topic_removal(&self) -> Result<()> {
        self.transact(&[count_removal()]).await.map(drop)
    }

    /// The roots that exist, then their children, and so on, a level at a time.
    pub(crate) async fn walk(&self, mut paths: Vec<String>) -> Result<Vec<Vec<String>>> {
        let mut levels = Vec::new();
        while !paths.is_empty() {
            let listings = self.list_each(&paths).await?;
            let (mut level, mut below) = (Vec::new(), Vec::new());
            for (path, children) in paths.into_iter().zip(listings) {
                let Some(children) = children else { continue };
                below.extend(children.iter().map(|child| format!("{path}/{child}")));
                level.push(path);
            }
            levels.push(level);
            paths = below;
        }
        Ok(levels)
    }
}

/// Raises the version of `/brokers/topics`, which `fence.rs` checks and Kafka never reads.
fn count_removal() -> Operation {
    Operation::set(paths::TOPICS, Vec::new(), None)
}

pub(crate) fn encode(id: Option<TopicId>, assignment: &TopicAssignment) -> Vec<u8> {
    let column = |pick: fn(&ReplicaAssignment) -> &Vec<BrokerId>| {
        let rows = assignment.iter().map(|(&partition, row)| (partition, pick(row).clone()));
        rows.filter(|(_, brokers)| !brokers.is_empty()).collect()
    };
    to_json(&TopicJson {
        version: if id.is_some() { VERSION_WITH_ID } else { VERSION_WITHOUT_ID },
        topic_id: id.map(|id| id.to_string()).into(),
        partitions: column(|row| &row.replicas),
        adding_replicas: column(|row| &row.adding),
        removing_replicas: column(|row| &row.removing),
    })
}

pub(crate) fn decode(path: &str, data: &[u8]) -> Result<TopicAssignment> {
    Ok(decode_with_id(path, data)?.1)
}

pub(crate) fn decode_with_id(
    path: &str,
    data: &[u8],
) -> Result<(Option<TopicId>, TopicAssignment)> {
    let mut znode: TopicJson = parse_json(path, data)?;
    let id = znode.topic_id.as_str().and_then(|text| text.parse().ok());
    let rows = znode.partitions.into_iter().map(|(partition, replicas)| {
        let adding = znode.adding_replicas.remove(&partition).unwrap_or_default();
        let removing = znode.removing_replicas.remove(&partition).unwrap_or_default();
        let row = ReplicaAssignment { replicas, adding, removing };
        if partition < 0 || !are_replicas(&row.replicas) || row.target().is_empty() {
            let reason =
                format!("partition {partition} needs 1 to {MAX_REPLICAS} distinct brokers");
            return Err(Error::malformed(path, reason));
        }
        Ok((partition, row))
    });
    Ok((id, rows.collect::<Result<_>>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_assignment_from_before_reassignments_were_recorded_is_read() {
        let assignment = decode("/", br#"{"version":1,"partitions":{"1":[2],"0":[1]}}"#).unwrap();
        assert_eq!(assignment[&1], vec![BrokerId(2)].into());
    }

    #[test]
    fn an_assignment_that_no_controller_could_serve_is_malformed() {
        for partitions in [r#"{"0":[]}"#, r#"{"0":[1,1]}"#, r#"{"-1":[1]}"#, r#"{"0":[-1]}"#, "7"] {
            let data = format!(r#"{{"version":2,"partitions":{partitions}}}"#);
            assert!(decode("/", data.as_bytes()).is_err(), "{partitions}");
        }
    }
}
