//! The wire: framing, versions, the shape guard and error codes.
//!
//! The messages themselves are the types of the `kafka-protocol` crate.

mod apis;
mod envelope;
mod fetch;
pub mod fields;
mod frames;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod probe;
mod shape;
mod wire;

pub use apis::{Api, Level};
pub use envelope::{
    BadRequest, RequestFrame, begin_response, decode_response, encode_request, encode_response,
};
pub use fetch::FetchWriter;
pub use frames::{FrameError, FrameReader};
pub use kafka_protocol::ResponseError as ErrorCode;
pub use kafka_protocol::protocol::{Request, StrBytes};
pub use wire::{Wire, broker_ids, by_topic, code, outcome, text};
