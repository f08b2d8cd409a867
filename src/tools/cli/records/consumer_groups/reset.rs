//! `--reset-offsets`: works out where each group is to resume, and with `--execute` commits that.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use zurau_client::admin::{Admin, IsolationLevel, OffsetSpec};
use zurau_client::cluster::Cluster;
use zurau_client::consumer::{Group, Offsets};
use zurau_wire::ids::{Offset, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use super::plan_file::{self, Plan};
use super::{Selection, fail_with, select};
use crate::cli::output::{say, say_error};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").requires("reset_offsets"))]
pub struct Reset {
    /// Every partition that the group has an offset for
    #[arg(long, requires = "reset_offsets", conflicts_with = "topic")]
    all_topics: bool,
    /// To the log start
    #[arg(long, group = "target")]
    to_earliest: bool,
    /// To the high watermark
    #[arg(long, group = "target")]
    to_latest: bool,
    /// To where the group stands, or else the high watermark
    #[arg(long, group = "target")]
    to_current: bool,
    /// To this offset, or the nearest end of the log
    #[arg(long, group = "target", allow_negative_numbers = true, value_name = "OFFSET")]
    to_offset: Option<Offset>,
    /// Forwards, or backwards if negative
    #[arg(long, group = "target", allow_negative_numbers = true, value_name = "RECORDS")]
    shift_by: Option<i64>,
    /// To the first record since, say, 2020-03-09T08:00:00.000 (UTC, unless +08:00 or so follows)
    #[arg(long, group = "target", value_parser = moment, value_name = "TIME")]
    to_datetime: Option<Timestamp>,
    /// To the first record of the last, say, P1DT2H30M
    #[arg(long, group = "target", value_parser = moment_ago, value_name = "DURATION")]
    by_duration: Option<Timestamp>,
    /// To the offsets in a file that --export wrote
    #[arg(long, group = "target", value_name = "FILE")]
    from_file: Option<PathBuf>,
    /// Only show the new offsets; the default
    #[arg(long, requires = "reset_offsets", conflicts_with = "execute")]
    dry_run: bool,
    /// Commit the new offsets
    #[arg(long, requires = "reset_offsets")]
    execute: bool,
    /// Print CSV
    #[arg(long, requires = "reset_offsets")]
    export: bool,
}

fn moment(text: &str) -> anyhow::Result<Timestamp> {
    let in_utc =
        |_| anyhow::Ok(text.parse::<DateTime>()?.to_zoned_datetime(TimeZone::UTC)?.timestamp());
    text.parse().or_else(in_utc).context("expected a time such as 2020-03-09T08:00:00.000")
}

fn moment_ago(text: &str) -> anyhow::Result<Timestamp> {
    Ok(Timestamp::now()
        .to_zoned_datetime(TimeZone::UTC)
        .checked_sub(text.parse::<Span>()?)?
        .timestamp())
}

impl Reset {
    pub(super) async fn run(
        &self,
        cluster: &Cluster,
        ids: &BTreeSet<String>,
        topics: &[Selection],
        one_group: bool,
    ) -> anyhow::Result<()> {
        ensure!(
            self.all_topics || !topics.is_empty() || self.from_file.is_some(),
            "Say which offsets to reset, with --topic or --all-topics"
        );
        let only_group = ids.first().filter(|_| one_group).map(String::as_str);
        let file =
            self.from_file.as_deref().map(|path| plan_file::read(path, only_group)).transpose()?;
        // A file may hold groups that are not reset now, but a misspelt one must not be ignored.
        for id in file.iter().flat_map(Plan::keys).filter(|&id| !ids.contains(id)) {
            ensure!(
                Group::new(cluster, id).describe().await?.state != "Dead",
                "The file has offsets for the group {id:?}, which does not exist; correct its \
                 name, remove its lines, or create it by naming it with --group"
            );
        }
        let selected = select(cluster, topics).await?;

        // Nothing is committed until the new offsets of every group are known.
        let (mut plan, mut problems) = (Plan::new(), Vec::new());
        for id in ids {
            let mut group = Group::new(cluster, id);
            let state = group.describe().await?.state;
            let listed = file.as_ref().map(|file| file.get(id));
            if state != "Empty" && state != "Dead" {
                problems.push(format!(
                    "Offsets can only be reset if the group '{id}' is inactive, but it is {state}; \
                     stop its members first"
                ));
            } else if state == "Dead" && self.all_topics {
                problems.push(format!("Consumer group '{id}' does not exist"));
            } else if listed == Some(None) {
                problems.push(format!("The file has no offsets for the group '{id}'"));
            } else {
                let committed = group.committed().await?;
                let partitions = match listed.flatten().or(self.all_topics.then_some(&committed)) {
                    Some(offsets) => offsets.keys().cloned().collect(),
                    None => selected.clone(),
                };
                let log = Log { admin: Admin::new(cluster.clone()), partitions };
                plan.insert(id.clone(), self.offsets(&log, &committed, listed.flatten()).await?);
            }
        }
        if self.execute {
            for (id, offsets) in &plan {
                let committed = Group::new(cluster, id).commit(offsets).await;
                committed
                    .with_context(|| format!("The offsets of the group '{id}' were not reset"))?;
            }
        } else if !self.dry_run {
            say_error!("WARN: No action will be performed as the --execute option is missing.");
        }
        if self.export {
            plan_file::print(&plan, one_group)?
        } else {
            print(&plan)?
        }
        fail_with(&problems)
    }

    async fn offsets(
        &self,
        log: &Log,
        committed: &Offsets,
        listed: Option<&Offsets>,
    ) -> anyhow::Result<Offsets> {
        let (starts, ends) =
            (log.find(OffsetSpec::Earliest).await?, log.find(OffsetSpec::Latest).await?);
        let by_time = match self.to_datetime.or(self.by_duration) {
            Some(moment) => log.find(OffsetSpec::Time(moment.as_millisecond())).await?,
            None => Offsets::new(),
        };
        let mut offsets = Offsets::new();
        for id in &log.partitions {
            let bounds = starts.get(id).zip(ends.get(id));
            let (&start, &end) = bounds.with_context(|| format!("{id} has no known offsets"))?;
            let current = committed.get(id).copied();
            let shifted = self.shift_by.map(|shift| {
                current
                    .map(|current| current + shift)
                    .with_context(|| format!("{id} has no committed offset to shift"))
            });
            let offset =
                match shifted.transpose()?.or(self.to_offset).or(listed.map(|file| file[id])) {
                    Some(wanted) => within(id, wanted, start, end),
                    None if self.to_earliest => start,
                    None if self.to_current => current.unwrap_or(end),
                    None => by_time.get(id).copied().unwrap_or(end),
                };
            offsets.insert(id.clone(), offset);
        }
        Ok(offsets)
    }
}

/// The partitions whose offsets are being reset.
struct Log {
    admin: Admin,
    partitions: BTreeSet<TopicPartition>,
}

impl Log {
    /// Leaves a partition out only if it has no record as late as the time asked for.
    async fn find(&self, position: OffsetSpec) -> anyhow::Result<Offsets> {
        let questions: BTreeMap<_, _> =
            self.partitions.iter().map(|id| (id.clone(), position)).collect();
        let answers = self.admin.list_offsets(&questions, IsolationLevel::ReadUncommitted).await?;
        let found = answers.into_iter().filter_map(|(id, answer)| match answer {
            Ok(offset) => Some(Ok((id, offset?))),
            Err(ErrorCode::UnknownTopicOrPartition) => {
                Some(Err(anyhow!("Partition {id} does not exist")))
            }
            Err(code) => Some(Err(anyhow!("The offsets of {id} cannot be read: {code}"))),
        });
        found.collect()
    }
}

fn within(partition: &TopicPartition, wanted: Offset, start: Offset, end: Offset) -> Offset {
    let offset = wanted.max(start).min(end);
    if offset != wanted {
        let bound = if wanted > offset { "higher than latest" } else { "lower than earliest" };
        say_error!(
            "WARN New offset ({wanted}) is {bound} offset for topic partition {partition}. Value \
             will be set to {offset}"
        );
    }
    offset
}

fn print(plan: &Plan) -> anyhow::Result<()> {
    if !plan.is_empty() {
        say!("\n{:30} {:30} {:10} {:15}", "GROUP", "TOPIC", "PARTITION", "NEW-OFFSET");
    }
    for (group, offsets) in plan {
        for (id, offset) in offsets {
            say!("{group:30} {:30} {:<10} {offset:<15}", id.topic, id.partition);
        }
    }
    Ok(())
}
