//! Reading and changing the settings of topics and brokers.

use std::collections::BTreeMap;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};
use zurau_wire::config::{Described, Source, Synonym};
use zurau_wire::ids::{Address, BrokerId, TopicName};
use zurau_wire::protocol::{ErrorCode, StrBytes, text};

use super::Admin;
use crate::cluster::{ClusterError, Topics};
use crate::{ClientError, Connection};

/// Something whose settings a broker serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConfigResource {
    Topic(TopicName),
    /// One broker, or the default for all of them.
    Broker(Option<BrokerId>),
    Loggers(BrokerId),
}

/// One step of IncrementalAlterConfigs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConfigChange {
    Set(String),
    Delete,
    /// Adds items to a list.
    Append(String),
    Subtract(String),
}

impl ConfigResource {
    pub const TOPIC: i8 = 2;
    pub const BROKER: i8 = 4;
    pub const BROKER_LOGGER: i8 = 8;

    /// The one broker that serves this resource, if not any does.
    pub fn broker(&self) -> Option<BrokerId> {
        match *self {
            Self::Topic(_) => None,
            Self::Broker(id) => id,
            Self::Loggers(id) => Some(id),
        }
    }

    fn wire(&self) -> (i8, StrBytes) {
        match self {
            Self::Topic(topic) => (Self::TOPIC, text(topic.as_str())),
            Self::Broker(None) => (Self::BROKER, text("")),
            Self::Broker(Some(id)) => (Self::BROKER, text(id.to_string())),
            Self::Loggers(id) => (Self::BROKER_LOGGER, text(id.to_string())),
        }
    }
}

impl ConfigChange {
    /// `None` if the operation is unknown, or lacks its value.
    pub fn from_wire(operation: i8, value: Option<&str>) -> Option<Self> {
        let value = value.map(str::to_owned);
        match operation {
            0 => value.map(Self::Set),
            1 => Some(Self::Delete),
            2 => value.map(Self::Append),
            3 => value.map(Self::Subtract),
            _ => None,
        }
    }

    fn wire(&self) -> (i8, &str) {
        match self {
            Self::Set(value) => (0, value),
            Self::Delete => (1, ""),
            Self::Append(items) => (2, items),
            Self::Subtract(items) => (3, items),
        }
    }
}

impl Admin {
    /// Every setting of each topic. A topic that has gone meanwhile is left out.
    pub async fn topic_configs(
        &self,
        topics: &[TopicName],
    ) -> Result<BTreeMap<TopicName, Vec<Described>>, ClusterError> {
        let request = describe(topics.iter().cloned().map(ConfigResource::Topic));
        let response = self.cluster.retry(|| self.cluster.call_any(&request)).await?;
        let present = (response.results.iter())
            .filter(|result| result.error_code != ErrorCode::UnknownTopicOrPartition.code())
            .filter_map(|result| Some((result.resource_name.parse().ok()?, result)));
        present.map(|(topic, result)| Ok((topic, entries(result)?))).collect()
    }

    /// Every setting of one resource, by name, with its synonyms.
    pub async fn config(&self, resource: &ConfigResource) -> Result<Vec<Described>, ClusterError> {
        let request = describe([resource.clone()]).with_include_synonyms(true);
        let response = self.cluster.call(self.broker_for(resource).await?, &request).await?;
        response.results.first().map_or(Ok(Vec::new()), entries)
    }

    /// Whether the broker at an address is another than `id`. A broker describes only its own
    /// settings, which shows who it is to any user that may ask for them.
    pub async fn is_other_broker(&self, at: &Address, id: BrokerId) -> Result<bool, ClientError> {
        let request = describe([ConfigResource::Broker(Some(id))]);
        let response = Connection::open(at, self.cluster.options()).await?.call(&request).await?;
        Ok(response.results.iter().any(|it| it.error_code == ErrorCode::InvalidRequest.code()))
    }

    /// Makes all of the changes or none.
    pub async fn change_config(
        &self,
        resource: &ConfigResource,
        changes: &BTreeMap<String, ConfigChange>,
    ) -> Result<(), ClusterError> {
        let changes = changes.iter().map(|(name, change)| {
            let (operation, value) = change.wire();
            let entry = AlterableConfig::default().with_name(text(name));
            entry.with_config_operation(operation).with_value(Some(text(value)))
        });
        let (kind, name) = resource.wire();
        let entry = AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_configs(changes.collect());
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![entry]);
        let response = self.cluster.call(self.broker_for(resource).await?, &request).await?;
        let mut results = response.responses.iter();
        results.try_for_each(|result| ClusterError::check(result.error_code, &result.error_message))
    }

    /// What is not one broker's own goes to the controller, so that a read follows a write there.
    async fn broker_for(&self, resource: &ConfigResource) -> Result<BrokerId, ClusterError> {
        let metadata = self.metadata(Topics::Named(&[])).await?;
        let any = metadata.brokers.keys().next().copied();
        resource.broker().or(metadata.controller).or(any).ok_or(ClusterError::NoController)
    }
}

fn describe(resources: impl IntoIterator<Item = ConfigResource>) -> DescribeConfigsRequest {
    let resources = resources.into_iter().map(|resource| {
        let (kind, name) = resource.wire();
        let entry = DescribeConfigsResource::default().with_configuration_keys(None);
        entry.with_resource_type(kind).with_resource_name(name)
    });
    DescribeConfigsRequest::default().with_resources(resources.collect())
}

fn entries(result: &DescribeConfigsResult) -> Result<Vec<Described>, ClusterError> {
    ClusterError::check(result.error_code, &result.error_message)?;
    let source = |code| Source::from_code(code).unwrap_or(Source::Default);
    let entries = result.configs.iter().map(|entry| {
        let synonyms = entry.synonyms.iter().map(|synonym| Synonym {
            name: synonym.name.to_string(),
            value: synonym.value.as_deref().map(str::to_owned),
            source: source(synonym.source),
        });
        Described {
            name: entry.name.to_string(),
            value: entry.value.as_deref().map(str::to_owned),
            source: source(entry.config_source),
            read_only: entry.read_only,
            sensitive: entry.is_sensitive,
            synonyms: synonyms.collect(),
        }
    });
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}
