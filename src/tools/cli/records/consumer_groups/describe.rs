//! `--describe`: a group's offsets and lag, its members, or its state.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, Write};

use itertools::Itertools;
use serde::Serialize;
use zurau_client::admin::{Admin, IsolationLevel, OffsetSpec};
use zurau_client::cluster::Cluster;
use zurau_client::consumer::{Group, GroupDescription, MemberDescription};
use zurau_wire::ids::{Offset, TopicPartition};

use super::fail_with;
use crate::cli::output::{OutputArgs, say_error};

#[derive(clap::Args)]
pub struct View {
    /// Each partition's committed offset, log end and lag; the default
    #[arg(long, requires = "describe", conflicts_with_all = ["members", "state"])]
    offsets: bool,
    /// Each member, and how many partitions it has
    #[arg(long, requires = "describe", conflicts_with = "state")]
    members: bool,
    /// The coordinator, the assignor and the state
    #[arg(long, requires = "describe")]
    state: bool,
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
    pub async fn run(
        &self,
        cluster: &Cluster,
        ids: &BTreeSet<String>,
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
            if !self.members && !self.state {
                offsets = Some(progress(cluster, &mut group, &description.members).await?);
            }
            groups.push(Described { group: id.clone(), description, offsets });
        }
        output.print(&groups, |out, groups| {
            groups.iter().try_for_each(|Described { group, description, offsets }| match offsets {
                Some(offsets) => print_offsets(out, group, offsets),
                None if self.state => print_state(out, group, description),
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
