//! The SASL mechanisms, both sides, as exchanges of tokens without I/O.

mod client;
mod scram;
mod server;

pub use client::Login;
pub use scram::{Credential, Credentials, Hash};
pub use server::{EnabledMechanisms, Exchange, Progress};

use super::SetupError;
use crate::config::{Settings, keys};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mechanism {
    Plain,
    Scram(Hash),
}

/// A login has failed. A wrong password and an unknown user look the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error("Authentication failed: Invalid username or password")]
    Credentials,
    #[error("Authentication failed: the SASL message is malformed")]
    Malformed,
    #[error("Authentication failed: a user cannot act as another")]
    OtherUser,
    #[error("Authentication failed: the broker does not hold this user's credential")]
    Impostor,
}

impl Mechanism {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Scram(Hash::Sha256), Self::Scram(Hash::Sha512)];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(Hash::Sha256) => "SCRAM-SHA-256",
            Self::Scram(Hash::Sha512) => "SCRAM-SHA-512",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|mechanism| mechanism.name() == name)
    }

    pub(super) fn required(setting: &'static str, name: &str) -> Result<Self, SetupError> {
        Self::named(&name.to_uppercase()).ok_or_else(|| {
            let reason =
                format!("zurau has PLAIN, SCRAM-SHA-256 and SCRAM-SHA-512, but not {name}");
            SetupError::invalid(setting, reason)
        })
    }

    pub(super) fn enabled(settings: &Settings, listener: &str) -> Result<Vec<Self>, SetupError> {
        let key = keys::SASL_ENABLED_MECHANISMS;
        let names = settings.for_listener(listener)?.get(key);
        names.iter().map(|name| Self::required(key.name, name)).collect()
    }

    /// The end of the name of the Java class that JAAS configures it with.
    fn login_module(self) -> &'static str {
        match self {
            Self::Plain => ".PlainLoginModule",
            Self::Scram(_) => ".ScramLoginModule",
        }
    }
}

#[cfg(test)]
mod tests;
