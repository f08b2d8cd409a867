//! DescribeConfigs.

use std::collections::HashSet;

use itertools::Itertools;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};
use zurau_client::admin::ConfigResource;
use zurau_wire::config::{Described, Properties, Source};
use zurau_wire::protocol::text;
use zurau_wire::security::acl::Operation;
use zurau_zk::ConfigEntity;

use super::{Refusal, authorize, loggers, resource};
use crate::server::{Broker, Call};

pub async fn describe_configs(
    broker: &Broker,
    call: &Call,
    request: DescribeConfigsRequest,
) -> DescribeConfigsResponse {
    let asked = (request.resources.iter())
        .unique_by(|asked| (asked.resource_type, &asked.resource_name))
        .map(|asked| (asked, existing(broker, call, asked.resource_type, &asked.resource_name)))
        .collect_vec();
    // A broker keeps the settings only of topics that it has logs of, or has seen changed.
    let topics = asked.iter().filter_map(|(_, resource)| match resource {
        Ok(ConfigResource::Topic(topic)) => Some(ConfigEntity::Topic(topic.clone())),
        _ => None,
    });
    let topics = topics.collect_vec();
    let stored = broker.zookeeper.configs(&topics).await.map_err(Refusal::from);

    let settings = broker.settings.current();
    let results = asked.into_iter().map(|(asked, resource)| {
        let described = resource.and_then(|resource| match resource {
            ConfigResource::Topic(topic) => {
                let overrides =
                    stored.as_ref().map_err(Clone::clone)?.get(&ConfigEntity::Topic(topic));
                Ok(settings.describe_topic(overrides.unwrap_or(&Properties::new())))
            }
            ConfigResource::Broker(Some(_)) => Ok(settings.describe_broker()),
            ConfigResource::Broker(None) => Ok(settings.describe_cluster_default()),
            ConfigResource::Loggers(_) => Ok(loggers::describe(&broker.loggers)),
        });
        let (error_code, error_message) = Refusal::fields(&described);
        let wanted: Option<HashSet<&str>> =
            asked.configuration_keys.as_ref().map(|names| names.iter().map(|it| &**it).collect());
        let entries = (described.into_iter().flatten())
            .filter(|entry| wanted.as_ref().is_none_or(|names| names.contains(&*entry.name)))
            .map(|entry| wire_entry(entry, call.version, request.include_synonyms));
        DescribeConfigsResult::default()
            .with_resource_type(asked.resource_type)
            .with_resource_name(asked.resource_name.clone())
            .with_error_code(error_code)
            .with_error_message(error_message)
            .with_configs(entries.collect())
    });
    DescribeConfigsResponse::default().with_results(results.collect())
}

fn existing(broker: &Broker, call: &Call, kind: i8, name: &str) -> Result<ConfigResource, Refusal> {
    authorize(broker, call, Operation::DescribeConfigs, kind, name)?;
    match resource(broker, kind, name)? {
        ConfigResource::Topic(topic) if broker.metadata.view().partition_count(name).is_none() => {
            Err(Refusal::unknown_topic(&topic))
        }
        resource => Ok(resource),
    }
}

fn wire_entry(
    entry: Described,
    version: i16,
    with_synonyms: bool,
) -> DescribeConfigsResourceResult {
    let common = DescribeConfigsResourceResult::default()
        .with_name(text(entry.name))
        .with_value(entry.value.map(text))
        .with_read_only(entry.read_only)
        .with_is_sensitive(entry.sensitive);
    if version == 0 {
        return common.with_is_default(entry.source == Source::Default);
    }
    let synonyms = entry.synonyms.into_iter().filter(|_| with_synonyms).map(|synonym| {
        DescribeConfigsSynonym::default()
            .with_name(text(synonym.name))
            .with_value(synonym.value.map(text))
            .with_source(synonym.source as i8)
    });
    common.with_config_source(entry.source as i8).with_synonyms(synonyms.collect())
}
