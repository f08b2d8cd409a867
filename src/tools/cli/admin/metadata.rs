//! `zurau metadata`: backing up ZooKeeper's data, and what to do when it has lost some.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use itertools::Itertools;
use jiff::Timestamp;
use zurau_storage::zookeeper_copy;
use zurau_zk::{Cancelled, ZnodeCopy, Zookeeper};

use super::target::{ensure_chroot, with_zookeeper};

#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("action").required(true),
    after_help = "Examples:
  zurau metadata --zookeeper localhost:2181 --export backup.zurau
  zurau metadata --zookeeper localhost:2181 --restore /var/lib/zurau
  zurau metadata --zookeeper localhost:2181 --accept-rollback"
)]
pub struct Args {
    /// ZooKeeper's HOST:PORT[,HOST:PORT...][/CHROOT]
    #[arg(long, value_name = "CONNECT")]
    zookeeper: String,
    /// Write a copy of the cluster's znodes to this file. It holds credentials
    #[arg(long, group = "action", value_name = "FILE")]
    export: Option<PathBuf>,
    /// Rebuild an empty or rolled-back ZooKeeper from the newest copy in these log directories or
    /// files
    #[arg(long, group = "action", value_name = "PATH", num_args = 1..)]
    restore: Vec<PathBuf>,
    /// Let brokers go on from this ZooKeeper though it was restored from an older backup. Whatever
    /// topics, settings, users and ACLs were changed after the backup are as they were before
    #[arg(long, group = "action")]
    accept_rollback: bool,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        if let Some(file) = &self.export {
            return export(&self.zookeeper, file).await;
        }
        let (done, cancelled) = if self.accept_rollback {
            let accept = async |zookeeper: &Zookeeper| Ok(zookeeper.accept_rollback().await?);
            ("The rollback is accepted.".to_owned(), with_zookeeper(&self.zookeeper, accept).await?)
        } else {
            restore(&self.zookeeper, &self.restore).await?
        };
        let mut out = io::stdout();
        writeln!(out, "{done}")?;
        for topic in cancelled.deletions {
            writeln!(out, "Topic {topic} was being deleted, and is kept; delete it again.")?;
        }
        for id in cancelled.reassignments {
            writeln!(out, "{id} was being moved, and keeps all its replicas; reassign it again.")?;
        }
        Ok(writeln!(out, "Brokers that are running restart by themselves; start the others.")?)
    }
}

async fn export(connect: &str, file: &Path) -> anyhow::Result<()> {
    let name = file.display();
    // The new file is renamed into place, which would replace a device or a link itself.
    let is_replaceable = file.symlink_metadata().ok().is_none_or(|found| found.is_file());
    ensure!(is_replaceable, "{name} is not a regular file; give the path of one");
    let copy = with_zookeeper(connect, async |zookeeper| Ok(zookeeper.read_copy().await?)).await?;
    copy.cluster_id()
        .context("This ZooKeeper holds no cluster; check the address and the chroot")?;
    zookeeper_copy::export(file, &copy)?;
    Ok(writeln!(io::stdout(), "Exported {} to {name}.", describe(&copy))?)
}

async fn restore(connect: &str, paths: &[PathBuf]) -> anyhow::Result<(String, Cancelled)> {
    let (mut newest, mut log_epochs) = (None::<(&PathBuf, ZnodeCopy)>, HashMap::new());
    for path in paths {
        let unusable =
            |error| anyhow!("Nothing was changed, because {error}; leave {} out", path.display());
        let copy = zookeeper_copy::read(path).map_err(unusable)?;
        if path.is_dir() {
            let found = zookeeper_copy::log_epochs(path).map_err(unusable)?;
            log_epochs = found.into_iter().chain(log_epochs).into_grouping_map().max();
        }
        if let Some((other, best)) = &newest {
            ensure!(
                best.cluster_id() == copy.cluster_id(),
                "{} and {} are of different clusters, so nothing was changed; leave one out",
                other.display(),
                path.display()
            );
        }
        newest = newest.into_iter().chain([(path, copy)]).max_by_key(|(_, it)| it.position());
    }
    let (path, copy) = newest.context("Give a log directory or a file to restore from")?;
    ensure_chroot(connect).await?;
    let restore = async |zookeeper: &Zookeeper| Ok(zookeeper.restore(&copy, &log_epochs).await?);
    let cancelled = with_zookeeper(connect, restore).await?;
    Ok((format!("Restored {} from {}.", describe(&copy), path.display()), cancelled))
}

fn describe(copy: &ZnodeCopy) -> String {
    let (id, topics) = (copy.cluster_id().unwrap_or_default(), copy.topics().len());
    let time = Timestamp::from_millisecond(copy.modified_ms()).unwrap_or_default();
    format!("cluster {id} (topics: {topics}, last written: {time})")
}
