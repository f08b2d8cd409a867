//! Kafka's protocol: framing, headers, versions and error codes. To add an API or a version of one,
//! start at `apis.rs`. What brokers send each other is in `level.rs`.
//!
//! The messages themselves are the types of the `kafka-protocol` crate. Before it decodes one,
//! `shape.rs` checks that the message's lengths and counts fit its size.

mod apis;
mod convert;
mod fetch;
pub mod fields;
mod frames;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod headers;
mod level;
mod probe;
mod shape;

pub use apis::{Api, VERIFY_ONLY_VERSION};
pub use convert::{Wire, broker_ids, by_topic, code, error_name, outcome, text};
pub use fetch::FetchWriter;
pub use frames::{FrameError, FrameReader};
pub use headers::{
    BadRequest, RequestFrame, begin_response, decode_response, encode_request, encode_response,
    prepare,
};
pub use kafka_protocol::ResponseError as ErrorCode;
pub use kafka_protocol::protocol::{Request, StrBytes};
pub use level::{InterBrokerVersion, UnknownLevel, since};

/// An error code for which `kafka-protocol` has no name (KIP-890).
pub const TRANSACTION_ABORTABLE: ErrorCode = ErrorCode::Unknown(120);
