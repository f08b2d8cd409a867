//! `consumer-groups --list`, with its filters `--state` and `--type`.

use std::io::{self, Write};

use anyhow::Context;
use zurau_client::cluster::Cluster;
use zurau_client::consumer::{GroupListing, list_group_states, list_groups};

use crate::cli::output::OutputArgs;

const TYPES: &[&str] = &["Classic", "Consumer"];
/// Only groups of the type `Consumer` have the last two.
const STATES: &[&str] = &[
    "PreparingRebalance",
    "CompletingRebalance",
    "Stable",
    "Dead",
    "Empty",
    "Assigning",
    "Reconciling",
];

/// `None` hides the column. An empty list shows it, and passes every group.
type Filter = Option<Vec<&'static str>>;

pub struct Filters {
    types: Filter,
    states: Filter,
}

impl Filters {
    pub fn parse(
        types: &Option<Option<String>>,
        states: &Option<Option<String>>,
    ) -> anyhow::Result<Self> {
        Ok(Self { types: parse("type", types, TYPES)?, states: parse("state", states, STATES)? })
    }

    pub async fn list(&self, cluster: &Cluster, output: &OutputArgs) -> anyhow::Result<()> {
        if self.types.is_none() && self.states.is_none() {
            let ids = list_groups(cluster).await?;
            return output
                .print(&ids, |out, ids| ids.iter().try_for_each(|id| writeln!(out, "{id}")));
        }
        // The filters are applied here, because a Kafka 2.4.1 broker cannot be sent them.
        let mut groups = list_group_states(cluster).await?;
        groups.retain(|it| passes(&self.types, it.group_type) && passes(&self.states, &it.state));
        output.print(&groups, |out, groups| self.print(out, groups))
    }

    fn print(&self, out: &mut dyn Write, groups: &[GroupListing]) -> io::Result<()> {
        let width = groups.iter().map(|it| it.group.chars().count()).fold(15, usize::max) + 10;
        let rows = groups.iter().map(|it| (it.group.as_str(), it.group_type, it.state.as_str()));
        for (group, group_type, state) in [("GROUP", "TYPE", "STATE")].into_iter().chain(rows) {
            write!(out, "{group:width$}")?;
            if self.types.is_some() {
                write!(out, " {group_type:20}")?;
            }
            if self.states.is_some() {
                write!(out, " {state:20}")?;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}

fn parse(
    what: &str,
    flag: &Option<Option<String>>,
    known: &[&'static str],
) -> anyhow::Result<Filter> {
    let Some(list) = flag else { return Ok(None) };
    let names = list.iter().flat_map(|list| list.split(',')).map(str::trim);
    let names = names.filter(|name| !name.is_empty()).map(|name| {
        let found = known.iter().copied().find(|known| known.eq_ignore_ascii_case(name));
        found.with_context(|| format!("'{name}' is no group {what}; use {}", known.join(", ")))
    });
    names.collect::<anyhow::Result<_>>().map(Some)
}

fn passes(filter: &Filter, value: &str) -> bool {
    filter.as_ref().is_none_or(|wanted| wanted.is_empty() || wanted.contains(&value))
}
