//! The settings of topics, brokers and loggers: DescribeConfigs and the two ways to alter them.

mod alter;
mod describe;
mod loggers;

use kafka_protocol::messages::{
    AlterConfigsRequest, DescribeConfigsRequest, IncrementalAlterConfigsRequest,
};

use crate::client::admin::ConfigResource;
use crate::config::ConfigError;
use crate::ids::TopicName;
use crate::protocol::{ErrorCode, StrBytes, text};
use crate::server::Broker;
use crate::server::routes::{Route, route};

pub const ROUTES: &[Route] = &[
    route!(DescribeConfigsRequest => describe::describe_configs),
    route!(AlterConfigsRequest => alter::alter_configs),
    route!(IncrementalAlterConfigsRequest => alter::incremental_alter_configs),
];

/// A message may quote what the client sent, and must still fit a string field.
const LONGEST_MESSAGE: usize = 1000;

/// Why one resource of a request was not served.
#[derive(Clone)]
struct Refusal {
    code: ErrorCode,
    message: String,
}

impl Refusal {
    fn invalid(message: impl Into<String>) -> Self {
        Self { code: ErrorCode::InvalidRequest, message: message.into() }
    }

    fn unknown_topic(topic: &TopicName) -> Self {
        let message = format!("Topic '{topic}' does not exist");
        Self { code: ErrorCode::UnknownTopicOrPartition, message }
    }

    /// The `error_code` and `error_message` fields.
    fn fields<T>(result: &Result<T, Self>) -> (i16, Option<StrBytes>) {
        let Err(Self { code, message }) = result else { return (0, None) };
        (code.code(), Some(text(&message[..message.floor_char_boundary(LONGEST_MESSAGE)])))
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

impl From<zurau_zk::Error> for Refusal {
    fn from(error: zurau_zk::Error) -> Self {
        Self { code: ErrorCode::UnknownServerError, message: error.to_string() }
    }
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
