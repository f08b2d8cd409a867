//! `zurau console`: the web console, for a cluster that runs already.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use itertools::Itertools;

use super::output::say;
use crate::console::{Access, Listener, Observer};
use crate::signals::StopSignals;

pub const DEFAULT_PORT: u16 = 8048;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  zurau console --zookeeper localhost:2181")]
pub struct Args {
    /// The cluster's ZooKeeper, as HOST:PORT[,HOST:PORT...][/CHROOT]
    #[arg(long, value_name = "CONNECT")]
    zookeeper: String,
    #[command(flatten)]
    serving: Serving,
}

#[derive(clap::Args)]
pub struct Serving {
    /// Where the console listens, as IP:PORT; any address but the loopback needs a password
    /// [default: 127.0.0.1:8048]
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<SocketAddr>,
    /// Ask browsers for the password that is the only line of this file
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Let the console change nothing
    #[arg(long)]
    read_only: bool,
    /// A host name by which browsers may call the console, besides localhost and IP addresses
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let listener = args.serving.bind(DEFAULT_PORT).await?;
    let (observer, _observing) = Observer::start(&args.zookeeper).await?;
    say!("console={}", listener.url());
    let mut stop = StopSignals::install()?;
    tokio::select! {
        failure = listener.serve(observer, None) => failure,
        _ = stop.received() => Ok(()),
    }
}

impl Serving {
    pub async fn bind(&self, default_port: u16) -> anyhow::Result<Listener> {
        let password = self.password_file.as_deref().map(read_password).transpose()?;
        let access = Access { password, read_only: self.read_only, hosts: self.allow_host.clone() };
        let address = self.listen.unwrap_or((Ipv4Addr::LOCALHOST, default_port).into());
        Listener::bind(address, access).await
    }
}

fn read_password(file: &Path) -> anyhow::Result<String> {
    let text = std::fs::read_to_string(file);
    let text = text.with_context(|| format!("Cannot read the password in {}", file.display()))?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    match lines.filter(|line| !line.is_empty()).exactly_one() {
        Ok(password) => Ok(password.to_owned()),
        Err(_) => bail!("{} must hold the password as its only line", file.display()),
    }
}
