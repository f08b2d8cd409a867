//! How a tool is pointed at a cluster's brokers.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, ensure};
use zurau_client::ConnectionOptions;
use zurau_client::cluster::Cluster;
use zurau_wire::config::{Properties, properties};
use zurau_wire::ids::Address;
use zurau_wire::security::Dialer;

use super::input::List;

const DEFAULT_TIMEOUT_MS: u32 = 30_000;

/// The value of `--bootstrap-server` or `bootstrap.servers`.
#[derive(Clone, Debug)]
pub struct Bootstrap(pub Vec<Address>);

impl FromStr for Bootstrap {
    type Err = anyhow::Error;

    fn from_str(list: &str) -> anyhow::Result<Self> {
        let List::<String>(entries) = list.parse()?;
        // Like Java's clients, take a listener's whole URL and ignore the name in it.
        let addresses = entries.iter().map(|it| it.split_once("://").map_or(&**it, |url| url.1));
        let addresses: Vec<Address> = addresses.map(str::parse).collect::<Result<_, _>>()?;
        ensure!(!addresses.is_empty(), "expected HOST:PORT");
        Ok(Self(addresses))
    }
}

impl Bootstrap {
    /// Applies the settings that every kind of client has: `client.id`, `request.timeout.ms` and
    /// those of TLS and SASL.
    pub fn cluster(&self, client_id: &str, settings: &Properties) -> anyhow::Result<Cluster> {
        let timeout_ms = match settings.get("request.timeout.ms") {
            Some(text) => text.parse().with_context(|| format!("request.timeout.ms={text}"))?,
            None => DEFAULT_TIMEOUT_MS,
        };
        let client_id = settings.get("client.id").map_or(client_id, String::as_str);
        let options = ConnectionOptions::new(client_id, Duration::from_millis(timeout_ms.into()));
        Ok(Cluster::new(self.0.clone(), options.secured(Dialer::for_client(settings)?)))
    }

    /// The cluster as an administrator reaches it, with the settings of `--command-config`.
    pub fn admin_cluster(&self, command_config: Option<&Path>) -> anyhow::Result<Cluster> {
        let settings = command_config.map(properties::read_resolved).transpose()?;
        self.cluster("zurau-admin", &settings.unwrap_or_default())
    }
}

/// The flags of a tool that talks only to brokers.
#[derive(clap::Args)]
pub struct ClusterArgs {
    /// Brokers to ask first, with commas
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: Bootstrap,
    /// Client settings: client.id, request.timeout.ms, and those of TLS and SASL
    #[arg(long, alias = "admin.config", value_name = "FILE")]
    command_config: Option<PathBuf>,
}

impl ClusterArgs {
    pub fn cluster(&self) -> anyhow::Result<Cluster> {
        self.bootstrap_server.admin_cluster(self.command_config.as_deref())
    }
}
