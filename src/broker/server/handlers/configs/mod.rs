//! The settings of topics, brokers and loggers: DescribeConfigs and the two ways to alter them.

mod alter;
mod describe;
mod loggers;

use kafka_protocol::messages::{
    AlterConfigsRequest, DescribeConfigsRequest, IncrementalAlterConfigsRequest,
};
use zurau_client::admin::ConfigResource;
use zurau_wire::config::ConfigError;
use zurau_wire::ids::TopicName;
use zurau_wire::protocol::ErrorCode;
use zurau_wire::security::acl::{Operation, Resource};

use super::refusal::Refusal;
use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] = &[
    route!(DescribeConfigsRequest => describe::describe_configs),
    route!(AlterConfigsRequest => alter::alter_configs),
    route!(IncrementalAlterConfigsRequest => alter::incremental_alter_configs),
];

impl Refusal {
    fn unknown_topic(topic: &TopicName) -> Self {
        let message = format!("Topic '{topic}' does not exist");
        Self { code: ErrorCode::UnknownTopicOrPartition, message }
    }
}

impl From<ConfigError> for Refusal {
    fn from(error: ConfigError) -> Self {
        let code = match error {
            ConfigError::UnknownTopicSetting(_) | ConfigError::CompactionLags { .. } => {
                ErrorCode::InvalidConfig
            }
            _ => ErrorCode::InvalidRequest,
        };
        Self { code, message: error.to_string() }
    }
}

fn authorize(
    broker: &Broker,
    call: &Call,
    operation: Operation,
    kind: i8,
    name: &str,
) -> Result<(), Refusal> {
    let resource =
        if kind == ConfigResource::TOPIC { Resource::Topic(name) } else { Resource::Cluster };
    broker.authorize(call, operation, resource).map_err(Refusal::denied)
}

/// What a request's type and name stand for, if this broker can answer for it.
fn resource(broker: &Broker, kind: i8, name: &str) -> Result<ConfigResource, Refusal> {
    let me = broker.id;
    // Only the plain spelling, or one small request could ask for the same settings without end.
    let this_broker = || {
        let other = || format!("Unexpected broker id, expected {me}, but received {name:?}");
        (name == me.to_string()).then_some(me).ok_or_else(|| Refusal::invalid(other()))
    };
    match kind {
        ConfigResource::TOPIC => TopicName::new(name).map(ConfigResource::Topic).map_err(|error| {
            Refusal { code: ErrorCode::InvalidTopicException, message: error.to_string() }
        }),
        ConfigResource::BROKER if name.is_empty() => Ok(ConfigResource::Broker(None)),
        ConfigResource::BROKER => Ok(ConfigResource::Broker(Some(this_broker()?))),
        ConfigResource::BROKER_LOGGER => Ok(ConfigResource::Loggers(this_broker()?)),
        _ => Err(Refusal::invalid(format!("Unsupported resource type: {kind}"))),
    }
}
