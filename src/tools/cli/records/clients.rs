//! The settings of the record tools: a producer's or consumer's, from a file, `NAME=VALUE` pairs
//! and flags, and the tool's own `--property` flags.

use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, bail};
use zurau_client::cluster::Cluster;
use zurau_client::consumer::ConsumerConfig;
use zurau_client::producer::ProducerConfig;
use zurau_client::settings::{InvalidSetting, Settings};
use zurau_wire::config::{self, Properties, placeholders, properties};
use zurau_wire::security::Dialer;

use crate::cli::bootstrap::Bootstrap;
use crate::cli::output::{say, say_error};

pub type Pair = (String, String);

/// Settings that the tools deal with themselves, or that Kafka's tools overwrite.
const HANDLED_BY_TOOL: [&str; 7] = [
    "bootstrap.servers",
    "client.id",
    "request.timeout.ms",
    "key.serializer",
    "value.serializer",
    "key.deserializer",
    "value.deserializer",
];

/// Parses `NAME=VALUE`, keeping any space in the value: it may be a separator.
pub fn verbatim_pair(text: &str) -> Result<Pair, &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.trim().to_owned(), value.to_owned()))
}

pub struct ClientSettings(pub Properties);

impl ClientSettings {
    /// Reads the file and the `NAME=VALUE` pairs, which take precedence over it.
    pub fn gather(file: Option<&Path>, pairs: &[Pair]) -> anyhow::Result<Self> {
        let mut settings = file.map(properties::read).transpose()?.unwrap_or_default();
        settings.extend(pairs.iter().cloned());
        Ok(Self(placeholders::resolve(settings, |_| true)?))
    }

    /// Applies a flag, if it was given. It takes precedence over the file and the pairs.
    pub fn flag(&mut self, name: &str, value: Option<impl ToString>) -> &mut Self {
        self.0.extend(value.map(|value| (name.to_owned(), value.to_string())));
        self
    }

    pub fn default(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.0.entry(name.to_owned()).or_insert_with(|| value.to_string());
        self
    }

    pub fn producer(
        mut self,
        bootstrap: Option<Bootstrap>,
        client_id: &str,
    ) -> anyhow::Result<(Cluster, ProducerConfig)> {
        let config = ProducerConfig::take_from(&mut self.0)?;
        Ok((self.cluster(bootstrap, client_id)?, config))
    }

    pub fn consumer(
        mut self,
        bootstrap: Bootstrap,
        client_id: &str,
    ) -> anyhow::Result<(Cluster, ConsumerConfig)> {
        let config = ConsumerConfig::take_from(&mut self.0)?;
        Ok((self.cluster(Some(bootstrap), client_id)?, config))
    }

    fn cluster(mut self, bootstrap: Option<Bootstrap>, client_id: &str) -> anyhow::Result<Cluster> {
        let bootstrap = match bootstrap {
            Some(bootstrap) => bootstrap,
            None => {
                let list = self.0.get("bootstrap.servers");
                let list = list.context("Name the brokers with bootstrap.servers=HOST:PORT")?;
                list.parse().context("The setting bootstrap.servers is not valid")?
            }
        };
        let cluster = bootstrap.cluster(client_id, &self.0)?;
        self.0.retain(|name, _| !HANDLED_BY_TOOL.contains(&name.as_str()) && !Dialer::reads(name));
        for name in self.0.keys() {
            say_error!("Warning: the setting {name} is unknown here, and has no effect");
        }
        Ok(cluster)
    }
}

/// Prints the table of `--print-metrics`.
pub fn print_metrics(cluster: &Cluster, metrics: &[(&str, u64)]) -> anyhow::Result<()> {
    let tags = format!(":{{client-id={}}}", cluster.options().client_id);
    let width = metrics.iter().map(|(name, _)| name.len() + tags.len()).max().unwrap_or(0);
    say!("\n{:width$}   Value", "Metric Name");
    for (name, value) in metrics {
        say!("{:width$} : {value}.000", format!("{name}{tags}"));
    }
    Ok(())
}

/// Remembers the names that were asked for, so that any other can be refused.
pub struct ToolProperties {
    given: Properties,
    known: Vec<&'static str>,
}

impl ToolProperties {
    /// Reads the file and the `NAME=VALUE` pairs, which take precedence over it.
    pub fn gather(
        file: Option<&Path>,
        pairs: impl IntoIterator<Item = Pair>,
    ) -> anyhow::Result<Self> {
        let mut given = file.map(properties::read_verbatim).transpose()?.unwrap_or_default();
        given.extend(pairs);
        Ok(Self { given, known: Vec::new() })
    }

    /// The value exactly as given, since a separator may be a space.
    pub fn take<T>(&mut self, name: &'static str) -> Result<Option<T>, InvalidSetting>
    where
        T: FromStr<Err: Display>,
    {
        self.known.push(name);
        Settings(&mut self.given).take_with(name, str::parse)
    }

    pub fn text(&mut self, name: &'static str, default: &str) -> Result<String, InvalidSetting> {
        Ok(self.take(name)?.unwrap_or_else(|| default.to_owned()))
    }

    pub fn flag(&mut self, name: &'static str, default: bool) -> Result<bool, InvalidSetting> {
        self.known.push(name);
        Settings(&mut self.given).take(name, default)
    }

    /// Fails on a property that nobody took, since ignoring it would give other records or other
    /// output than the user asked for. `client_flag` is where a client's settings go instead.
    pub fn refuse_others(self, client_flag: &str) -> anyhow::Result<()> {
        let Some(name) = self.given.keys().next() else { return Ok(()) };
        match config::nearest(name, self.known) {
            Some(nearest) => bail!("The property {name} is unknown; did you mean {nearest}?"),
            None => bail!(
                "The property {name} is unknown here; --help lists the properties, and a client's \
                 setting goes in {client_flag}"
            ),
        }
    }
}
