//! `zurau metadata`: what to do when ZooKeeper has lost data.

use std::io::{self, Write};

use anyhow::{Context, ensure};
use zurau_zk::Zookeeper;

use super::target::with_zookeeper;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  zurau metadata --zookeeper localhost:2181 --accept-rollback")]
pub struct Args {
    /// ZooKeeper's HOST:PORT[,HOST:PORT...][/CHROOT]
    #[arg(long, value_name = "CONNECT")]
    zookeeper: String,
    /// Let brokers start on this ZooKeeper though it was restored from an older backup. Whatever
    /// topics, settings, users and ACLs were changed after the backup are as they were before
    #[arg(long, required = true)]
    accept_rollback: bool,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        with_zookeeper(&self.zookeeper, accept_rollback).await
    }
}

async fn accept_rollback(zookeeper: &Zookeeper) -> anyhow::Result<()> {
    let cluster_id = zookeeper.cluster_id().await?.context(
        "This ZooKeeper holds no cluster; check the address and the chroot, or restore its data",
    )?;
    let reports = zookeeper.mismatch_reports().await?;
    ensure!(
        reports.iter().any(|(_, report)| report.cluster_id == cluster_id),
        "No broker has found this ZooKeeper rolled back, so nothing was changed; start a broker \
         first"
    );
    zookeeper.accept_rollback().await?;
    let done = "The rollback is accepted. Brokers that refused it stop now; start them again.";
    Ok(writeln!(io::stdout(), "{done}")?)
}
