//! What the tools share: how they are pointed at a cluster, read JSON files and print.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use regex::Regex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::client::ConnectionOptions;
use crate::client::cluster::Cluster;
use crate::config::{self, Properties, properties};
use crate::ids::{Address, TopicName};
use crate::security::Dialer;

const DEFAULT_TIMEOUT_MS: u32 = 30_000;

/// `println!` that returns an error, rather than panicking, when nobody reads any more.
macro_rules! say {
    ($($line:tt)*) => {{
        use std::io::Write as _;
        writeln!(std::io::stdout(), $($line)*)?
    }};
}
pub(crate) use say;

/// A flag's value with commas in it. Spaces and empty entries do not count.
#[derive(Clone, Debug)]
pub struct List<T>(pub Vec<T>);

impl<T: FromStr> FromStr for List<T> {
    type Err = T::Err;

    fn from_str(list: &str) -> Result<Self, T::Err> {
        let entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        entries.map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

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
        let settings = command_config.map(properties::read).transpose()?;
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

/// A regular expression for whole topic names, in which a comma also means "or".
#[derive(Clone, Debug)]
pub struct TopicPattern {
    pub text: String,
    regex: Regex,
}

impl FromStr for TopicPattern {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let pattern = text.replace(',', "|").replace(' ', "");
        let pattern = pattern.trim_matches(['"', '\'']);
        // Checked alone first, or a stray parenthesis could undo the anchors.
        let regex = Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
        let regex = regex.map_err(|error| {
            let drawing = error.to_string();
            let reason = drawing.rsplit("error: ").next().unwrap_or_default();
            anyhow!("{text:?} is not a regular expression: {reason}")
        })?;
        Ok(Self { text: text.to_owned(), regex })
    }
}

impl TopicPattern {
    pub fn matches(&self, topic: &str) -> bool {
        self.regex.is_match(topic)
    }
}

/// The error for a topic that does not exist, with the name that was perhaps meant.
pub fn no_such_topic<'a>(
    name: &str,
    existing: impl IntoIterator<Item = &'a TopicName>,
) -> anyhow::Error {
    match config::nearest(name, existing.into_iter().map(TopicName::as_str)) {
        Some(nearest) => anyhow!("Topic '{name}' does not exist; did you mean '{nearest}'?"),
        None => anyhow!("Topic '{name}' does not exist"),
    }
}

#[derive(clap::Args)]
pub struct OutputArgs {
    /// How to print what is listed or described
    #[arg(long, value_enum, default_value_t = Format::Text, value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl OutputArgs {
    pub fn is_json(&self) -> bool {
        self.output == Format::Json
    }

    /// Prints `value` as one line of JSON, or lets `text` print it.
    pub fn print<T: Serialize + ?Sized>(
        &self,
        value: &T,
        text: impl FnOnce(&mut dyn Write, &T) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        if self.is_json() {
            self::say!("{}", serde_json::to_string(value)?);
            return Ok(());
        }
        let mut out = io::BufWriter::new(io::stdout().lock());
        text(&mut out, value)?;
        Ok(out.flush()?)
    }
}

/// Reads a JSON file, with or without a byte order mark.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let bytes = std::fs::read(path).with_context(|| format!("Cannot read {}", path.display()))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    serde_json::from_str(&text).with_context(|| format!("{} is not valid", path.display()))
}
