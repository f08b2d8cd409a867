//! `kafka-consumer-groups.sh`: lists, describes and deletes groups, and moves their offsets.

mod list;
mod plan_file;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, anyhow, bail, ensure};
use clap::ArgGroup;
use itertools::Itertools;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use serde::Serialize;
use zurau_client::admin::{Admin, IsolationLevel, OffsetSpec};
use zurau_client::cluster::{Cluster, ClusterError, Topics};
use zurau_client::consumer::{Group, GroupDescription, MemberDescription, Offsets, list_groups};
use zurau_wire::ids::{Offset, TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use self::plan_file::Plan;
use super::clients::ClientSettings;
use crate::cli::bootstrap::Bootstrap;
use crate::cli::output::{OutputArgs, say, say_error};
use crate::cli::topic_names::partition_count;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("action").required(true), group = ArgGroup::new("groups"))]
#[command(after_help = "Examples:
  zurau consumer-groups --bootstrap-server localhost:9092 --list
  zurau consumer-groups --bootstrap-server localhost:9092 --list --state stable,empty
  zurau consumer-groups --bootstrap-server localhost:9092 --describe --group billing
  zurau consumer-groups --bootstrap-server localhost:9092 --reset-offsets --group billing \\
      --topic orders --to-earliest --execute
  zurau consumer-groups --bootstrap-server localhost:9092 --delete --group billing")]
pub struct Args {
    /// Brokers to ask first, with commas
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: Bootstrap,
    /// Client settings: client.id, request.timeout.ms, and those of TLS and SASL
    #[arg(long, value_name = "FILE")]
    command_config: Option<PathBuf>,
    /// How long to keep trying each request [default: request.timeout.ms]
    #[arg(long, value_name = "MS")]
    timeout: Option<u32>,

    /// List the groups
    #[arg(long, group = "action")]
    list: bool,
    /// Show each group's offsets and lag, its members or its state
    #[arg(long, group = "action", requires = "groups")]
    describe: bool,
    /// Delete groups that have no members
    #[arg(long, group = "action", requires = "groups", conflicts_with = "topic")]
    delete: bool,
    /// Move the offsets of groups that have no members
    #[arg(long, group = "action", requires = "groups", requires = "target")]
    reset_offsets: bool,
    /// Forget a group's offsets for topics that it no longer reads
    #[arg(long, group = "action", requires = "group", requires = "topic")]
    delete_offsets: bool,

    /// May be repeated
    #[arg(long, group = "groups")]
    group: Vec<String>,
    /// Every consumer group
    #[arg(long, group = "groups")]
    all_groups: bool,
    /// A topic, or some of its partitions as in orders:0,2; may be repeated
    #[arg(long)]
    topic: Vec<Selection>,
    /// With --list, show the states, and only groups in STATES if given, as in stable,empty.
    /// With --describe, show the coordinator, the assignor and the state
    #[arg(long, value_name = "STATES")]
    #[arg(conflicts_with_all = ["delete", "reset_offsets", "delete_offsets"])]
    state: Option<Option<String>>,
    /// With --list, show the types, and only groups of TYPES if given: classic or consumer
    #[arg(long = "type", value_name = "TYPES")]
    group_type: Option<Option<String>>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten, next_help_heading = "With --describe")]
    view: View,
    #[command(flatten, next_help_heading = "With --reset-offsets")]
    reset: Reset,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        ensure!(
            self.list || self.describe || !self.output.is_json(),
            "--output json goes with --list and --describe"
        );
        ensure!(self.list || self.group_type.is_none(), "--type goes with --list");
        ensure!(
            self.list || !matches!(self.state, Some(Some(_))),
            "--state takes a value only with --list"
        );
        let filters = list::Filters::parse(&self.group_type, &self.state)?;
        let mut settings = ClientSettings::gather(self.command_config.as_deref(), &[])?;
        settings.flag("request.timeout.ms", self.timeout);
        let cluster = self.bootstrap_server.cluster("zurau-admin", &settings.0)?;
        if self.list {
            return filters.list(&cluster, &self.output).await;
        }
        let groups = if self.all_groups {
            list_groups(&cluster).await?
        } else {
            // A wrong address fails here, rather than being waited for.
            cluster.metadata(Topics::Named(&[])).await?;
            self.group.iter().cloned().collect()
        };

        if self.describe {
            self.view.run(&cluster, &groups, self.state.is_some(), &self.output).await
        } else if self.delete {
            delete_groups(&cluster, &groups).await
        } else if self.delete_offsets {
            delete_offsets(&cluster, &groups, &self.topic).await
        } else {
            self.reset.run(&cluster, &groups, &self.topic, self.group.len() == 1).await
        }
    }
}

/// The value of `--topic`.
#[derive(Clone)]
struct Selection {
    text: String,
    topic: TopicName,
    /// Empty for all.
    partitions: Vec<i32>,
}

impl FromStr for Selection {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (topic, list) =
            text.split_once(':').map_or((text, None), |(topic, list)| (topic, Some(list)));
        let numbers =
            list.into_iter().flat_map(|list| list.split(',')).map(|number| number.trim().parse());
        let partitions =
            numbers.collect::<Result<_, _>>().context("expected TOPIC or TOPIC:0,1,2")?;
        Ok(Self { text: text.to_owned(), topic: topic.parse()?, partitions })
    }
}

/// The partitions meant, all of which must exist.
async fn select(
    cluster: &Cluster,
    selections: &[Selection],
) -> anyhow::Result<BTreeSet<TopicPartition>> {
    let mut selected = BTreeSet::new();
    for Selection { topic, partitions, .. } in selections {
        let all = 0..partition_count(cluster, topic).await??;
        for index in partitions {
            ensure!(all.contains(index), "Topic '{topic}' has no partition {index}");
        }
        let indexes = all.filter(|index| partitions.is_empty() || partitions.contains(index));
        selected.extend(indexes.map(|index| topic.partition(index)));
    }
    Ok(selected)
}

/// Fails the command with the groups' problems, after the other groups have been handled.
fn fail_with(problems: &[String]) -> anyhow::Result<()> {
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}

#[derive(clap::Args)]
struct View {
    /// Each partition's committed offset, log end and lag; the default
    #[arg(long, requires = "describe", conflicts_with_all = ["members", "state"])]
    offsets: bool,
    /// Each member, and how many partitions it has
    #[arg(long, requires = "describe", conflicts_with = "state")]
    members: bool,
    /// With --members, name the partitions
    #[arg(long, requires = "describe")]
    verbose: bool,
}

#[derive(Serialize)]
struct Described {
    group: String,
    #[serde(flatten)]
    description: GroupDescription,
    #[serde(skip_serializing_if = "Option::is_none")]
    offsets: Option<Vec<Progress>>,
}

#[derive(Serialize)]
struct Progress {
    #[serde(flatten)]
    partition: TopicPartition,
    current_offset: Option<Offset>,
    log_end_offset: Option<Offset>,
    lag: Option<i64>,
    member_id: Option<String>,
    host: Option<String>,
    client_id: Option<String>,
}

impl View {
    async fn run(
        &self,
        cluster: &Cluster,
        ids: &BTreeSet<String>,
        shows_state: bool,
        output: &OutputArgs,
    ) -> anyhow::Result<()> {
        let (mut groups, mut problems) = (Vec::new(), Vec::new());
        for id in ids {
            let mut group = Group::new(cluster, id);
            let description = group.describe().await?;
            match description.state.as_str() {
                "Dead" => {
                    problems.push(format!("Consumer group '{id}' does not exist"));
                    continue;
                }
                "Stable" => {}
                "Empty" => say_error!("\nConsumer group '{id}' has no active members."),
                _ => say_error!("\nWarning: Consumer group '{id}' is rebalancing."),
            }
            let mut offsets = None;
            if !self.members && !shows_state {
                offsets = Some(progress(cluster, &mut group, &description.members).await?);
            }
            groups.push(Described { group: id.clone(), description, offsets });
        }
        output.print(&groups, |out, groups| {
            groups.iter().try_for_each(|Described { group, description, offsets }| match offsets {
                Some(offsets) => print_offsets(out, group, offsets),
                None if shows_state => print_state(out, group, description),
                None => print_members(out, group, &description.members, self.verbose),
            })
        })?;
        fail_with(&problems)
    }
}

/// The busiest member's partitions come first, and those that nobody reads last.
async fn progress(
    cluster: &Cluster,
    group: &mut Group,
    members: &[MemberDescription],
) -> anyhow::Result<Vec<Progress>> {
    let committed = group.committed().await?;
    let busiest_first = members.iter().sorted_by_key(|member| Reverse(member.assignment.len()));
    let assigned =
        busiest_first.flat_map(|member| member.assignment.iter().map(move |id| (id, Some(member))));
    let rows =
        assigned.chain(committed.keys().map(|id| (id, None))).unique_by(|row| row.0).collect_vec();
    let questions = rows.iter().map(|row| (row.0.clone(), OffsetSpec::Latest)).collect();
    let ends = Admin::new(cluster.clone())
        .list_offsets(&questions, IsolationLevel::ReadUncommitted)
        .await?;
    let row = |(id, member): (&TopicPartition, Option<&MemberDescription>)| {
        let current_offset = committed.get(id).copied();
        let log_end_offset = ends.get(id).and_then(|end| end.ok().flatten());
        Progress {
            partition: id.clone(),
            current_offset,
            log_end_offset,
            lag: log_end_offset.zip(current_offset).map(|(end, current)| end - current),
            member_id: member.map(|member| member.member_id.clone()),
            host: member.map(|member| member.host.clone()),
            client_id: member.map(|member| member.client_id.clone()),
        }
    };
    Ok(rows.into_iter().map(row).collect())
}

fn print_offsets(out: &mut dyn Write, group: &str, offsets: &[Progress]) -> io::Result<()> {
    let columns = [
        ("GROUP", 15),
        ("TOPIC", 15),
        ("PARTITION", 10),
        ("CURRENT-OFFSET", 15),
        ("LOG-END-OFFSET", 15),
        ("LAG", 15),
        ("CONSUMER-ID", 15),
        ("HOST", 15),
        ("CLIENT-ID", 0),
    ];
    let rows = offsets.iter().map(|row| {
        [
            group.to_owned(),
            row.partition.topic.to_string(),
            row.partition.partition.to_string(),
            cell(row.current_offset),
            cell(row.log_end_offset),
            cell(row.lag),
            cell(row.member_id.as_ref()),
            cell(row.host.as_ref()),
            cell(row.client_id.as_ref()),
        ]
    });
    print_table(out, columns, rows.collect())
}

fn print_members(
    out: &mut dyn Write,
    group: &str,
    members: &[MemberDescription],
    verbose: bool,
) -> io::Result<()> {
    let columns = [
        ("GROUP", 15),
        ("CONSUMER-ID", 15),
        ("HOST", 15),
        ("CLIENT-ID", 15),
        ("#PARTITIONS", 15),
        (if verbose { "ASSIGNMENT" } else { "" }, 0),
    ];
    let rows = members.iter().map(|member| {
        let topics = member.assignment.iter().chunk_by(|id| &id.topic);
        let topics = topics
            .into_iter()
            .map(|(topic, ids)| format!("{topic}({})", ids.map(|id| id.partition).join(",")));
        let assignment = cell(topics.reduce(|list, topic| format!("{list}, {topic}")));
        [
            group.to_owned(),
            member.member_id.clone(),
            member.host.clone(),
            member.client_id.clone(),
            member.assignment.len().to_string(),
            if verbose { assignment } else { String::new() },
        ]
    });
    print_table(out, columns, rows.collect())
}

fn print_state(out: &mut dyn Write, group: &str, description: &GroupDescription) -> io::Result<()> {
    let columns = [
        ("GROUP", 25),
        ("COORDINATOR (ID)", 25),
        ("ASSIGNMENT-STRATEGY", 20),
        ("STATE", 15),
        ("#MEMBERS", 0),
    ];
    let row = [
        group.to_owned(),
        format!("{} ({})", description.coordinator_address, description.coordinator),
        description.assignor.clone(),
        description.state.clone(),
        description.members.len().to_string(),
    ];
    print_table(out, columns, vec![row])
}

fn cell(value: Option<impl Display>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

/// Each column has a heading and a least width; the last is not padded. No rows, no table.
fn print_table<const N: usize>(
    out: &mut dyn Write,
    columns: [(&str, usize); N],
    rows: Vec<[String; N]>,
) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let widths: [usize; N] = std::array::from_fn(|column| {
        let cells = rows.iter().map(|row| row[column].chars().count());
        if column + 1 < N { cells.fold(columns[column].1, usize::max) } else { 0 }
    });
    writeln!(out)?;
    for row in [columns.map(|(heading, _)| heading.to_owned())].iter().chain(&rows) {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
        writeln!(out, "{}", cells.format(" "))?;
    }
    Ok(())
}

async fn delete_groups(cluster: &Cluster, ids: &BTreeSet<String>) -> anyhow::Result<()> {
    let (mut deleted, mut problems) = (Vec::new(), Vec::new());
    for id in ids {
        match Group::new(cluster, id).delete().await {
            Ok(()) => deleted.push(id),
            Err(error) => {
                problems.push(format!("Group '{id}' could not be deleted: {}", reason(error)))
            }
        }
    }
    let names = deleted.iter().join("', '");
    if problems.is_empty() {
        say!("Deletion of requested consumer groups ('{names}') was successful.");
    } else if !deleted.is_empty() {
        say!("These consumer groups were deleted successfully: '{names}'");
    }
    fail_with(&problems)
}

async fn delete_offsets(
    cluster: &Cluster,
    ids: &BTreeSet<String>,
    topics: &[Selection],
) -> anyhow::Result<()> {
    let Ok(id) = ids.iter().exactly_one() else { bail!("--delete-offsets takes one --group") };
    let partitions = select(cluster, topics).await?;
    let results = Group::new(cluster, id).delete_offsets(&partitions).await;
    let results = results.map_err(|error| {
        anyhow!("The offsets of group '{id}' could not be deleted: {}", reason(error))
    })?;
    let failures = results.values().filter(|result| result.is_err()).count();
    if failures == 0 {
        let topics = topics.iter().map(|selection| &selection.text).join(", ");
        say!("Request succeed for deleting offsets with topic {topics} group {id}");
    }
    say!("\n{:30} {:15} {:15}", "TOPIC", "PARTITION", "STATUS");
    for (partition, result) in results {
        let status = result.map_or_else(
            |code| format!("Error: {}", reason(code.into())),
            |()| "Successful".into(),
        );
        say!("{:30} {:<15} {status:15}", partition.topic, partition.partition);
    }
    ensure!(failures == 0, "The offsets of {failures} partitions were not deleted");
    Ok(())
}

fn reason(error: ClusterError) -> String {
    match error.code() {
        Some(ErrorCode::NonEmptyGroup) => "the group is not empty; stop its members first".into(),
        Some(ErrorCode::GroupIdNotFound) => "the group does not exist".into(),
        Some(ErrorCode::GroupSubscribedToTopic) => "a member is subscribed to the topic".into(),
        _ => error.to_string(),
    }
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").requires("reset_offsets"))]
struct Reset {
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
    async fn run(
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
            print_plan(&plan)?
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

fn print_plan(plan: &Plan) -> anyhow::Result<()> {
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
