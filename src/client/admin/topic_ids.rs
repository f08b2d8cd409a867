//! The ids of topics.

use std::collections::BTreeMap;

use kafka_protocol::messages::MetadataRequest;
use zurau_wire::ids::{TopicId, TopicName};
use zurau_wire::protocol::Request;

use super::Admin;
use crate::cluster::{ClusterError, Topics};

/// The first version of Metadata whose answer has topic ids.
const WITH_IDS: i16 = 10;

impl Admin {
    /// Empty if the cluster's level gives topics no ids.
    pub async fn topic_ids(
        &self,
        topics: Topics<'_>,
    ) -> Result<BTreeMap<TopicName, TopicId>, ClusterError> {
        let controller = self.cluster.retry(|| self.cluster.controller()).await?;
        let mut connection = self.cluster.connect(controller).await?;
        let mut served = connection.served().iter();
        if !served.any(|it| it.api_key == MetadataRequest::KEY && it.max_version >= WITH_IDS) {
            return Ok(BTreeMap::new());
        }
        let response = connection.call_at(WITH_IDS, &topics.request()).await;
        let topics = response.map_err(|error| ClusterError::Failed(controller, error))?.topics;
        let ids = (topics.into_iter())
            .filter_map(|it| Some((it.name?.parse().ok()?, TopicId::known(it.topic_id)?)));
        Ok(ids.collect())
    }
}
