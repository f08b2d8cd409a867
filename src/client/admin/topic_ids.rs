//! Finding a topic by its id.

use kafka_protocol::messages::MetadataRequest;
use zurau_wire::ids::TopicName;
use zurau_wire::protocol::Request;

use super::Admin;
use crate::cluster::{ClusterError, Topics};

/// The first version of Metadata whose answer has topic ids.
const WITH_IDS: i16 = 10;

impl Admin {
    /// `None` also if the cluster's level gives topics no ids.
    pub async fn topic_with_id(&self, id: [u8; 16]) -> Result<Option<TopicName>, ClusterError> {
        let controller = self.cluster.retry(|| self.cluster.controller()).await?;
        let mut connection = self.cluster.connect(controller).await?;
        let mut served = connection.served().iter();
        if !served.any(|it| it.api_key == MetadataRequest::KEY && it.max_version >= WITH_IDS) {
            return Ok(None);
        }
        let response = connection.call_at(WITH_IDS, &Topics::All.request()).await;
        let topics = response.map_err(|error| ClusterError::Failed(controller, error))?.topics;
        let found = topics.into_iter().find(|topic| *topic.topic_id.as_bytes() == id);
        Ok(found.and_then(|topic| topic.name?.parse().ok()))
    }
}
