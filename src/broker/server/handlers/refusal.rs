//! Why one item of a request was not served, for the APIs that give a message beside the code.

use zurau_wire::protocol::{ErrorCode, StrBytes, text};

/// A message may quote what the client sent, and must still fit a string field.
const MAX_MESSAGE: usize = 1000;

#[derive(Clone)]
pub(super) struct Refusal {
    pub code: ErrorCode,
    pub message: String,
}

impl Refusal {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self { code: ErrorCode::InvalidRequest, message: message.into() }
    }

    /// For the code that [`crate::server::Broker::authorize`] gave.
    pub fn denied(code: ErrorCode) -> Self {
        Self { code, message: "Authorization failed.".into() }
    }

    pub fn not_controller() -> Self {
        Self { code: ErrorCode::NotController, message: "This broker is not the controller".into() }
    }

    /// The `error_code` and `error_message` fields.
    pub fn fields<T>(result: &Result<T, Self>) -> (i16, Option<StrBytes>) {
        let Err(Self { code, message }) = result else { return (0, None) };
        (code.code(), Some(text(&message[..message.floor_char_boundary(MAX_MESSAGE)])))
    }
}

impl From<zurau_zk::Error> for Refusal {
    fn from(error: zurau_zk::Error) -> Self {
        Self { code: ErrorCode::UnknownServerError, message: error.to_string() }
    }
}
