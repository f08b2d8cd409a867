//! `kafka-cluster.sh`: the cluster's id.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use kafka_protocol::messages::ApiKey;
use serde_json::json;
use zurau_client::admin::Admin;
use zurau_client::cluster::Topics;

use crate::cli::bootstrap::Bootstrap;
use crate::cli::output::OutputArgs;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  zurau cluster cluster-id --bootstrap-server localhost:9092")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print the cluster's id
    ClusterId {
        #[command(flatten)]
        brokers: Brokers,
        #[command(flatten)]
        output: OutputArgs,
    },
    /// Fails, because ZooKeeper forgets a broker by itself; only KRaft needs this
    Unregister {
        #[command(flatten)]
        brokers: Brokers,
        /// The broker's id
        #[arg(long, short)]
        id: i32,
    },
}

#[derive(clap::Args)]
struct Brokers {
    /// Brokers to ask first, with commas
    #[arg(long, short, value_name = "HOST:PORT")]
    bootstrap_server: Bootstrap,
    /// Client settings, such as those of TLS and SASL
    #[arg(long, short, alias = "command-config", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Brokers {
    fn admin(&self) -> anyhow::Result<Admin> {
        self.bootstrap_server.admin_cluster(self.config.as_deref()).map(Admin::new)
    }
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        match self.command {
            Command::ClusterId { brokers, output } => {
                let id = brokers.admin()?.metadata(Topics::Named(&[])).await?.cluster_id;
                let id = id.context("The broker is too old to tell its cluster's id")?;
                output.print(&json!({"cluster_id": id}), |out, _| writeln!(out, "Cluster ID: {id}"))
            }
            Command::Unregister { brokers, id } => {
                let served = brokers.admin()?.api_versions().await?.api_keys;
                ensure!(
                    served.iter().all(|api| api.api_key != ApiKey::UnregisterBroker as i16),
                    "This is a KRaft cluster; unregister its brokers with Kafka's own tool"
                );
                bail!(
                    "The target cluster does not support the broker unregistration API; stop \
                     broker {id}, and ZooKeeper ends its registration"
                )
            }
        }
    }
}
