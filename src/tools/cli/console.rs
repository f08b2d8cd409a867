//! `zurau console`: the web console, for a cluster that runs already.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use serde_json::json;
use tokio::sync::watch;
use zurau_broker::signals::StopSignals;
use zurau_wire::config::{properties, text};
use zurau_wire::security::Dialer;

use super::output::say;
use crate::console::{Access, ClusterAddress, Language, Listener, Login, Observer};

pub const DEFAULT_PORT: u16 = 8048;

#[derive(clap::Args)]
#[command(after_help = "Without --password-file, it prints a link that logs one browser in.\n\n\
                        Example:\n  zurau console --zookeeper localhost:2181")]
pub struct Args {
    /// The cluster's ZooKeeper, as HOST:PORT[,HOST:PORT...][/CHROOT]
    #[arg(long, value_name = "CONNECT")]
    zookeeper: String,
    /// Client settings for the brokers: those of TLS and SASL
    #[arg(long, value_name = "FILE")]
    command_config: Option<PathBuf>,
    #[command(flatten)]
    serving: Serving,
    /// The language of what is printed [default: that of the locale]
    #[arg(long, value_enum, default_value_t = Language::of_locale(), hide_default_value = true)]
    pub lang: Language,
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
    let Args { zookeeper, command_config, serving, lang } = args;
    let settings = command_config.as_deref().map(properties::read_resolved).transpose()?;
    let dialer = Dialer::for_client(&settings.unwrap_or_default())?;
    let listener = serving.bind(DEFAULT_PORT, Login::by_link()).await?;
    let (observer, _observing) =
        Observer::start(ClusterAddress { zookeeper, dialer, command_config }).await?;
    let mut stop = StopSignals::install()?;
    let mut links = Links::of(&listener);
    say!("console={}", links.latest());
    tokio::select! {
        failure = links.print_each_next(lang) => failure,
        failure = listener.serve(observer, None, None) => failure,
        _ = stop.received() => Ok(()),
    }
}

/// Where the console is. A link with a token works once, and its use makes the next one.
pub struct Links {
    url: String,
    tokens: Option<watch::Receiver<String>>,
}

impl Links {
    pub fn of(listener: &Listener) -> Self {
        Self { url: listener.url(), tokens: listener.tokens() }
    }

    pub fn latest(&mut self) -> String {
        match &mut self.tokens {
            // A browser sends the part after # to no server, so nothing on the way can log it.
            Some(tokens) => format!("{}/#login?token={}", self.url, *tokens.borrow_and_update()),
            None => self.url.clone(),
        }
    }

    pub async fn print_each_next(mut self, language: Language) -> anyhow::Result<()> {
        while let Some(tokens) = &mut self.tokens {
            tokens.changed().await?;
            say!("{}\nconsole={}", language.phrase("next_link", json!({})), self.latest());
        }
        std::future::pending().await
    }
}

impl Serving {
    pub async fn bind(
        &self,
        default_port: u16,
        without_password: Login,
    ) -> anyhow::Result<Listener> {
        let password = self.password_file.as_deref().map(read_password).transpose()?;
        let login = password.map_or(without_password, Login::Password);
        let access = Access { login, read_only: self.read_only, hosts: self.allow_host.clone() };
        let address = self.listen.unwrap_or((Ipv4Addr::LOCALHOST, default_port).into());
        Listener::bind(address, access).await
    }
}

fn read_password(file: &Path) -> anyhow::Result<String> {
    let text = text::read(file);
    let text = text.with_context(|| format!("Cannot read the password in {}", file.display()))?;
    ensure!(!text.contains(char::REPLACEMENT_CHARACTER), "{} is not UTF-8 text", file.display());
    match text.lines().map(str::trim).filter(|line| !line.is_empty()).exactly_one() {
        Ok(password) => Ok(password.to_owned()),
        Err(_) => bail!("{} must hold the password as its only line", file.display()),
    }
}
