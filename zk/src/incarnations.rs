//! The incarnations of topics that were restored from a copy.
//!
//! A topic's incarnation is when its znode was created, and each log remembers that. A restore has
//! to create the znodes anew, so it records what they replace: `/zurau/incarnations` holds the time
//! at which the first `/cluster/id` was created, and a child for each restored topic.

use std::collections::BTreeMap;

use crate::copy::Znode;
use crate::read::parse_json;
use crate::write::to_json;
use crate::{Result, TopicIncarnation, TopicName, ZnodeCopy, Zookeeper, Zxid, paths};

#[derive(Clone, Copy)]
pub(crate) struct ClusterOrigin {
    pub time_ms: i64,
    /// The topics whose znodes are older than this were restored. Zero if none was.
    restored: Zxid,
}

impl ClusterOrigin {
    /// A restore writes both znodes in one multi. If they differ in age, they have been moved to
    /// another ensemble since, and the record is about other znodes.
    fn of(cluster_id: Option<&Znode>, record: Option<&Znode>) -> Self {
        let record = record.filter(|it| cluster_id.is_some_and(|id| id.created == it.modified));
        match record.and_then(|it| Some((parse_json("", &it.data).ok()?, it.modified))) {
            Some((time_ms, restored)) => Self { time_ms, restored },
            None => Self { time_ms: cluster_id.map_or(0, |it| it.created_ms), restored: Zxid(0) },
        }
    }

    pub fn has_restored(self, topic_created: Zxid) -> bool {
        topic_created < self.restored
    }
}

impl Zookeeper {
    pub(crate) async fn cluster_origin(&self) -> Result<ClusterOrigin> {
        let both = tokio::try_join!(self.get(paths::CLUSTER_ID), self.get(paths::INCARNATIONS))?;
        let [cluster_id, record] =
            [both.0, both.1].map(|found| found.map(|(data, stat)| Znode::new(&data, &stat)));
        Ok(ClusterOrigin::of(cluster_id.as_ref(), record.as_ref()))
    }

    pub(crate) async fn restored_incarnations(
        &self,
        topics: &[TopicName],
    ) -> Result<BTreeMap<TopicName, TopicIncarnation>> {
        self.get_each(topics, paths::incarnation, |path, data, _| parse_json(path, data)).await
    }
}

impl ZnodeCopy {
    pub(crate) fn origin(&self) -> ClusterOrigin {
        ClusterOrigin::of(self.znodes.get(paths::CLUSTER_ID), self.znodes.get(paths::INCARNATIONS))
    }

    /// The path and data of the znode that keeps a topic's incarnation through a restore.
    pub(crate) fn incarnation_record(&self, topic: &TopicName) -> (String, Vec<u8>) {
        let (path, origin) = (paths::incarnation(topic), self.origin());
        let Znode { created, created_ms, .. } = self.znodes[&paths::topic(topic)];
        let own = TopicIncarnation {
            zxid: created,
            time_ms: created_ms,
            cluster_time_ms: origin.time_ms,
        };
        let earlier = parse_json(&path, self.data(&path)).ok();
        (path, to_json(&earlier.filter(|_| origin.has_restored(created)).unwrap_or(own)))
    }
}
