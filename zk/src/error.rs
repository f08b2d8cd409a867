//! What can go wrong with ZooKeeper, in sentences that an operator can act on.

use std::time::Duration;

use crate::{Mismatch, TopicName};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{connect:?} is not of the form HOST:PORT[,HOST:PORT...][/CHROOT]: {reason}")]
    InvalidConnectString { connect: String, reason: &'static str },
    #[error(
        "ZooKeeper at {connect} did not answer within {} ms; check that it runs and that the \
         address is right",
        waited.as_millis()
    )]
    Unreachable { connect: String, waited: Duration },
    #[error("TLS with ZooKeeper at {server} failed: {reason}")]
    Tls { server: String, reason: String },
    #[error("ZooKeeper at {0} is too old: version 3.5 or newer is needed")]
    TooOld(String),
    #[error(
        "ZooKeeper at {0} refused the login; check the Client section of the JAAS file that \
         KAFKA_OPTS names"
    )]
    LoginRefused(String),
    #[error(
        "ZooKeeper's access lists forbid that; log in as the brokers do, with a Client section in \
         the JAAS file that KAFKA_OPTS names, or with their certificate"
    )]
    NotAuthorized,
    #[error("ZooKeeper has no path {0}; check the chroot, or start a broker with it first")]
    NoChroot(String),
    /// Only a handle that is tied to one session fails in this way.
    #[error("the ZooKeeper session has ended")]
    SessionEnded,
    #[error("the connection to ZooKeeper was closed")]
    Closed,
    #[error("another controller has been elected")]
    Fenced,
    #[error("this broker is not registered in ZooKeeper at the moment")]
    NotRegistered,
    #[error("topic {0} has been deleted meanwhile")]
    TopicDeleted(TopicName),
    #[error(transparent)]
    Mismatch(Mismatch),
    #[error("the znode {path} is malformed: {reason}")]
    Malformed { path: String, reason: String },
    #[error("{0:?} cannot be part of a znode's path")]
    InvalidName(String),
    #[error("a write of {bytes} bytes to {path} is more than ZooKeeper takes in one request")]
    TooLarge { path: String, bytes: usize },
    #[error("ZooKeeper refused a write to {path}: {cause}")]
    Refused { path: String, cause: zookeeper_client::Error },
    /// A write by hand has failed.
    #[error("{problem}: {path}")]
    Znode { problem: &'static str, path: String },
    #[error("a request to ZooKeeper failed: {0}")]
    Request(zookeeper_client::Error),
}

impl From<zookeeper_client::Error> for Error {
    fn from(error: zookeeper_client::Error) -> Self {
        match error {
            zookeeper_client::Error::NoAuth => Self::NotAuthorized,
            other => Self::Request(other),
        }
    }
}

impl Error {
    pub(crate) fn refused(path: impl Into<String>, cause: zookeeper_client::Error) -> Self {
        match cause {
            zookeeper_client::Error::NoAuth => Self::NotAuthorized,
            cause => Self::Refused { path: path.into(), cause },
        }
    }

    pub(crate) fn malformed(path: &str, reason: impl ToString) -> Self {
        Self::Malformed { path: path.to_owned(), reason: reason.to_string() }
    }
}

/// Some other tool's bad znode must not stop the reading of the good ones.
pub(crate) fn skip_malformed<T>(decoded: Result<T>) -> Option<T> {
    decoded.inspect_err(|error| tracing::warn!("Skipping what cannot be read: {error}")).ok()
}
