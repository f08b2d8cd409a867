//! `zurau zookeeper-server` and `zurau zookeeper-server-stop`: this machine's ZooKeeper, run as
//! Kafka's scripts run the one that Kafka ships.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{self, PathBuf};

use anyhow::Context;
use zurau_wire::config::{java, properties};

use super::daemon;
use crate::demo::zookeeper_command;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  zurau zookeeper-server config/zookeeper.properties")]
pub struct Args {
    /// ZooKeeper's settings. Java takes its options from KAFKA_OPTS and the like
    file: PathBuf,
    /// Run in the background, and log to zookeeper.log in LOG_DIR or in the installation's logs/
    #[arg(long)]
    daemon: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    properties::read(&args.file)?;
    let default_heap = env::var_os("KAFKA_HEAP_OPTS").is_none().then(|| "-Xmx512m".to_owned());
    let given = default_heap.into_iter().chain(java::script_options());
    let options = given.map(OsString::from).chain([mark()?]);
    let mut java = zookeeper_command(options, &path::absolute(&args.file)?)?;
    if args.daemon {
        return daemon::start(java, "zookeeper.log");
    }
    Err(java.exec()).context("Cannot run java; check that it is installed")
}

pub fn stop() -> anyhow::Result<()> {
    let mark = mark()?;
    daemon::stop("ZooKeeper", |_, arguments| arguments.contains(&mark))
}

/// An option that does nothing but tell this installation's servers from other Java processes.
fn mark() -> anyhow::Result<OsString> {
    let mut option = OsString::from("-Dzurau.started.by=");
    option.push(env::current_exe()?);
    Ok(option)
}
