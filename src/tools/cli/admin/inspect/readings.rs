//! The metrics of all brokers at one moment, and the warnings that are drawn from them.

use std::fmt;
use std::path::Path;
use std::time::Instant;

use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::timeout;
use zurau_client::admin::Admin;
use zurau_client::admin::metrics::Metrics;
use zurau_client::cluster::{ClusterError, Topics};
use zurau_wire::ids::{Address, BrokerId};

use super::DETAIL_TIMEOUT;
use crate::cli::output::shell_word;

/// The label under which a broker sums up the names that have no series of their own.
pub const OTHER: &str = "(other)";

#[derive(Default)]
pub struct Readings {
    pub brokers: Vec<Reading>,
    /// The brokers that gave none. A Java broker has no error.
    pub missing: Vec<(BrokerId, Option<ClusterError>)>,
    /// Those that did not answer in time.
    pub silent: Vec<BrokerId>,
}

pub struct Reading {
    pub broker: BrokerId,
    pub metrics: Metrics,
    pub taken_at: Instant,
    /// The flags that bring a tool to this broker.
    connection: String,
}

impl Readings {
    pub async fn take(admin: &Admin, command_config: Option<&Path>) -> Result<Self, ClusterError> {
        let brokers = admin.metadata(Topics::Named(&[])).await?.brokers;
        let ask = async |&id| (timeout(DETAIL_TIMEOUT, admin.metrics(id)).await, Instant::now());
        let answers = join_all(brokers.keys().map(ask)).await;
        let mut readings = Self::default();
        for ((&broker, place), (answer, taken_at)) in brokers.iter().zip(answers) {
            match answer {
                Ok(Ok(Some(metrics))) => {
                    let connection = connection_flags(&place.address, command_config);
                    readings.brokers.push(Reading { broker, metrics, taken_at, connection });
                }
                Ok(answer) => readings.missing.push((broker, answer.err())),
                Err(_) => readings.silent.push(broker),
            }
        }
        Ok(readings)
    }

    pub fn without_zookeeper(&self) -> Vec<BrokerId> {
        let is_cut_off = |it: &&Reading| it.metrics.total("zookeeper_connected") == Some(0.0);
        self.brokers.iter().filter(is_cut_off).map(|it| it.broker).collect()
    }
}

fn connection_flags(address: &Address, command_config: Option<&Path>) -> String {
    let file =
        command_config.map(|it| format!(" {}", flag("command-config", &it.to_string_lossy())));
    flag("bootstrap-server", &address.to_string()) + &file.unwrap_or_default()
}

/// A flag with a value that somebody else may have chosen, as a shell takes it.
pub fn flag(name: &str, value: &str) -> String {
    let separator = if value.starts_with('-') { '=' } else { ' ' };
    format!("--{name}{separator}{}", shell_word(value))
}

impl Reading {
    /// A command that can be run as it stands, in backquotes.
    pub fn command(&self, tool: &str, arguments: impl fmt::Display) -> String {
        format!("`zurau {tool} {} {arguments}`", self.connection)
    }
}

/// A trouble that needs an operator, though every partition may still be served.
#[derive(Serialize)]
pub struct Warning {
    pub kind: &'static str,
    /// Tells it from others of its kind. Unlike the cause, it has no figure that keeps changing.
    pub about: String,
    pub cause: String,
    pub way_out: String,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Warning: {}\n  Way out: {}", self.cause, self.way_out)
    }
}
