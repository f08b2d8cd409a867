//! `kafka-configs.sh`: the settings that change while a cluster runs.

mod brokers;
mod entity;
mod stored;

use std::path::PathBuf;

use anyhow::{Context, ensure};
use itertools::Itertools;
use zurau_client::admin::ScramPassword;
use zurau_wire::config::{Properties, properties};
use zurau_wire::security::sasl::{Credential, Hash};
use zurau_zk::ConfigEntity;

use self::entity::EntityArgs;
use super::target::{Target, TargetArgs, ensure_chroot};
use crate::cli::output::OutputArgs;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("action").required(true))]
#[command(group = clap::ArgGroup::new("change").multiple(true).conflicts_with("describe"))]
#[command(
    after_help = "Running brokers and their loggers are changed only with --bootstrap-server.

Examples:
  zurau configs --bootstrap-server localhost:9092 --alter --topic orders \\
      --add-config 'retention.ms=3600000,cleanup.policy=[compact,delete]'
  zurau configs --zookeeper localhost:2181 --alter --entity-type clients --entity-default \\
      --add-config producer_byte_rate=1048576
  zurau configs --bootstrap-server localhost:9092 --describe --broker 1 --all"
)]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,
    /// Show the settings
    #[arg(long, group = "action")]
    describe: bool,
    /// Change the settings
    #[arg(long, group = "action", requires = "change")]
    alter: bool,
    /// Also show the settings that a topic or a broker inherits
    #[arg(long, conflicts_with = "zookeeper")]
    all: bool,
    #[command(flatten)]
    entity: EntityArgs,
    /// Settings to set, with commas; a value that holds commas goes in [brackets]
    #[arg(long, group = "change", value_name = "NAME=VALUE")]
    add_config: Vec<String>,
    /// A properties file of settings to set, whose values need no brackets
    #[arg(long, group = "change", conflicts_with = "add_config", value_name = "FILE")]
    add_config_file: Option<PathBuf>,
    /// Settings to return to their defaults, with commas
    #[arg(long, group = "change", value_delimiter = ',', value_name = "NAME")]
    delete_config: Vec<String>,
    /// Ignored, since nothing here asks for confirmation
    #[arg(long = "force")]
    _force: bool,
    #[command(flatten)]
    output: OutputArgs,
}

struct Change {
    added: Properties,
    deleted: Vec<String>,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut change = self.change()?;
        if let Some(connect) = self.target.zookeeper().filter(|_| self.alter) {
            let entity = self.entity.one()?;
            stored::prepare(&entity, &mut change)?;
            if change.deleted.is_empty() && !matches!(entity, ConfigEntity::Topic(_)) {
                ensure_chroot(connect).await?;
            }
        }

        let run = async |target: &Target| match target {
            Target::Zookeeper(zookeeper) if self.alter => {
                stored::alter(zookeeper, self.entity.one()?, change).await
            }
            Target::Zookeeper(zookeeper) => {
                stored::describe(zookeeper, &self.entity, &self.output).await
            }
            Target::Brokers(admin) if self.alter => self.alter_by_brokers(admin, change).await,
            Target::Brokers(admin) => self.describe_by_brokers(admin).await,
        };
        self.target.with(run).await
    }

    fn change(&self) -> anyhow::Result<Change> {
        let pairs = self.add_config.iter().flat_map(|list| split_outside_brackets(list));
        let mut added: Properties = pairs.map(properties::pair).try_collect()?;
        for value in added.values_mut() {
            let bare = value.strip_prefix('[').and_then(|value| value.strip_suffix(']'));
            *value = bare.unwrap_or(value).trim().to_owned();
        }
        let deleted = self.delete_config.iter().map(|name| name.trim().to_owned()).collect_vec();
        if let Some(file) = &self.add_config_file {
            added = properties::read(file)?;
            ensure!(added.len() + deleted.len() > 0, "{} holds no setting", file.display());
        }
        Ok(Change { added, deleted })
    }
}

impl Change {
    /// Refuses to delete a setting that is not set, because its name is probably mistyped.
    fn check_deleted(&self, is_set: impl Fn(&str) -> bool) -> anyhow::Result<()> {
        let unset = self.deleted.iter().filter(|name| !is_set(name)).join(",");
        ensure!(unset.is_empty(), "Invalid config(s): {unset}; only what is set can be deleted");
        Ok(())
    }
}

fn split_outside_brackets(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    list.split(move |character| {
        inside = character == '[' || (inside && character != ']');
        character == ',' && !inside
    })
    .filter(|entry| !entry.trim().is_empty())
}

fn scram_hash(setting: &str) -> Option<Hash> {
    Hash::ALL.into_iter().find(|hash| hash.name() == setting)
}

/// From `[iterations=N,]password=TEXT`. No error repeats the text, which holds the password.
fn scram_password(text: &str) -> anyhow::Result<ScramPassword<'_>> {
    let malformed =
        "A SCRAM credential is written [iterations=4096,password=SECRET] (in a file, no brackets)";
    let (least, most) = Credential::ITERATIONS.into_inner();
    let (iterations, rest) = match text.strip_prefix("iterations=") {
        Some(rest) => {
            let (number, rest) = rest.split_once(',').context(malformed)?;
            (number.parse().ok().context(malformed)?, rest)
        }
        None => (least, text),
    };
    let password = rest.strip_prefix("password=").context(malformed)?;
    // An unset shell variable, or the two parts in the wrong order, would become the password.
    ensure!(!password.is_empty(), "The SCRAM password is empty");
    ensure!(!password.contains(",iterations="), "{malformed}, in this order");
    ensure!(
        (least..=most).contains(&iterations),
        "SCRAM iterations must be from {least} to {most}"
    );
    Ok(ScramPassword { password, iterations })
}
