//! `kafka-features.sh`: the features whose levels a cluster has agreed on.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use itertools::Itertools;
use serde::Serialize;
use zurau_client::admin::{Admin, FeatureChange};
use zurau_wire::config::properties;

use crate::cli::bootstrap::ClusterArgs;
use crate::cli::output::{OutputArgs, say};

const METADATA_VERSION: &str = "metadata.version";
/// The names of its levels, from 1 on.
const METADATA_LEVELS: [&str; 21] = [
    "3.0-IV1", "3.1-IV0", "3.2-IV0", "3.3-IV0", "3.3-IV1", "3.3-IV2", "3.3-IV3", "3.4-IV0",
    "3.5-IV0", "3.5-IV1", "3.5-IV2", "3.6-IV0", "3.6-IV1", "3.6-IV2", "3.7-IV0", "3.7-IV1",
    "3.7-IV2", "3.7-IV3", "3.7-IV4", "3.8-IV0", "3.9-IV0",
];

#[derive(clap::Args)]
#[command(after_help = "A cluster in ZooKeeper mode has no features, and refuses every change.

Example:
  zurau features --bootstrap-server localhost:9092 describe")]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show each feature's levels
    Describe(OutputArgs),
    /// Raise the levels of features
    Upgrade(Levels),
    /// Lower the levels of features
    Downgrade {
        #[command(flatten)]
        levels: Levels,
        /// Even if that loses metadata
        #[arg(long = "unsafe")]
        is_unsafe: bool,
    },
    /// Lower the levels of features to 0
    Disable {
        /// Can be repeated
        #[arg(long, required = true, value_name = "NAME")]
        feature: Vec<String>,
        /// Even if that loses metadata
        #[arg(long = "unsafe")]
        is_unsafe: bool,
        /// Only check the change
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("levels").required(true).multiple(true))]
struct Levels {
    /// The level of metadata.version, such as 3.3-IV3 or 3.9
    #[arg(long, group = "levels", value_name = "VERSION", value_parser = metadata_level)]
    metadata: Option<i16>,
    /// Can be repeated
    #[arg(long, group = "levels", value_name = "NAME=LEVEL", value_parser = name_and_level)]
    feature: Vec<(String, i16)>,
    /// Only check the change
    #[arg(long)]
    dry_run: bool,
}

/// A release such as `3.7` or `3.7.1` stands for its last level.
fn metadata_level(version: &str) -> anyhow::Result<i16> {
    let release = version.split('.').take(2).join(".");
    let is_meant = |name: &&str| *name == version || name.split('-').next() == Some(&release);
    let found = METADATA_LEVELS.iter().rposition(is_meant);
    Ok(found.context("expected a version from 3.0-IV1 to 3.9-IV0")? as i16 + 1)
}

fn name_and_level(text: &str) -> anyhow::Result<(String, i16)> {
    let (name, level) = properties::pair(text)?;
    Ok((name, level.parse().context("the level must be a small whole number")?))
}

impl Levels {
    fn named(self) -> Vec<(String, i16)> {
        let metadata = self.metadata.map(|level| (METADATA_VERSION.to_owned(), level));
        metadata.into_iter().chain(self.feature).collect()
    }
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let admin = Admin::new(self.cluster.cluster()?);
        let down = |is_unsafe| match is_unsafe {
            true => FeatureChange::UnsafeDowngrade,
            false => FeatureChange::SafeDowngrade,
        };
        let (verb, change, dry_run, named) = match self.command {
            Command::Describe(output) => return describe(&admin, &output).await,
            Command::Upgrade(it) => ("upgrade", FeatureChange::Upgrade, it.dry_run, it.named()),
            Command::Downgrade { levels, is_unsafe } => {
                ("downgrade", down(is_unsafe), levels.dry_run, levels.named())
            }
            Command::Disable { feature, is_unsafe, dry_run } => {
                let named = feature.into_iter().map(|name| (name, 0)).collect();
                ("disable", down(is_unsafe), dry_run, named)
            }
        };
        let repeated = named.iter().map(|(name, _)| name).duplicates().join(", ");
        ensure!(repeated.is_empty(), "Feature {repeated} was specified more than once.");
        let levels = BTreeMap::from_iter(named);

        let failures = admin.update_features(&levels, change, dry_run).await?;
        let (can, was) = if dry_run { ("Can", "can be") } else { ("Could", "was") };
        for (name, level) in &levels {
            let to = if verb == "disable" { String::new() } else { format!(" to {level}") };
            match failures.get(name) {
                Some(reason) => say!("{can} not {verb} {name}{to}. {reason}"),
                None => say!("{name} {was} {verb}d{to}."),
            }
        }
        let (failed, asked) = (failures.len(), levels.len());
        ensure!(failed == 0, "{failed} out of {asked} operation(s) failed.");
        Ok(())
    }
}

#[derive(Serialize)]
struct Feature {
    name: String,
    supported_min: i16,
    supported_max: i16,
    finalized: i16,
    epoch: Option<i64>,
}

async fn describe(admin: &Admin, output: &OutputArgs) -> anyhow::Result<()> {
    let answer = admin.api_versions().await?;
    let features = answer.supported_features.iter().map(|supported| {
        let finalized = answer.finalized_features.iter().find(|it| it.name == supported.name);
        Feature {
            name: supported.name.to_string(),
            supported_min: supported.min_version,
            supported_max: supported.max_version,
            finalized: finalized.map_or(0, |it| it.max_version_level),
            epoch: Some(answer.finalized_features_epoch).filter(|&epoch| epoch >= 0),
        }
    });
    let features = features.sorted_by(|a, b| a.name.cmp(&b.name)).collect_vec();
    output.print(&features, |out, features| {
        features.iter().try_for_each(|it| {
            let [min, max, finalized] = [it.supported_min, it.supported_max, it.finalized]
                .map(|level| level_text(&it.name, level));
            let epoch = it.epoch.map_or("-".to_owned(), |epoch| epoch.to_string());
            writeln!(
                out,
                "Feature: {}\tSupportedMinVersion: {min}\tSupportedMaxVersion: {max}\t\
                 FinalizedVersionLevel: {finalized}\tEpoch: {epoch}",
                it.name
            )
        })
    })
}

fn level_text(feature: &str, level: i16) -> String {
    if feature != METADATA_VERSION {
        return level.to_string();
    }
    let named = (1..).zip(METADATA_LEVELS).find(|&(number, _)| number == level);
    named.map_or(format!("UNKNOWN {level}"), |(_, name)| name.to_owned())
}
