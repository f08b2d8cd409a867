//! The CSV of `--export` and `--from-file`: topic, partition and offset, with the group in front
//! unless the command names exactly one.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, bail};
use itertools::Itertools;

use crate::client::consumer::Offsets;
use crate::ids::TopicName;

/// The offsets of each group.
pub type Plan = BTreeMap<String, Offsets>;

pub fn read(path: &Path, only_group: Option<&str>) -> anyhow::Result<Plan> {
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader.has_headers(false).flexible(true).trim(csv::Trim::All).from_path(path);
    let mut plan = Plan::new();
    for row in reader.with_context(|| format!("Cannot read {}", path.display()))?.records() {
        let row = row.with_context(|| format!("Cannot read {}", path.display()))?;
        let fields = row.iter().collect_vec();
        add(&mut plan, &fields, only_group).with_context(|| {
            format!("The entry {:?} of {} is not valid", fields.join(","), path.display())
        })?;
    }
    Ok(plan)
}

fn add(plan: &mut Plan, fields: &[&str], only_group: Option<&str>) -> anyhow::Result<()> {
    let (group, topic, partition, offset) = match (fields, only_group) {
        ([""], _) => return Ok(()),
        (&[group, topic, partition, offset], _) | (&[topic, partition, offset], Some(group)) => {
            (group, topic, partition, offset)
        }
        (_, Some(_)) => bail!("expected TOPIC,PARTITION,OFFSET"),
        (_, None) => bail!("expected GROUP,TOPIC,PARTITION,OFFSET"),
    };
    let partition = TopicName::new(topic)?.partition(partition.parse().context("its partition")?);
    plan.entry(group.to_owned())
        .or_default()
        .insert(partition, offset.parse().context("its offset")?);
    Ok(())
}

pub fn print(plan: &Plan, one_group: bool) -> anyhow::Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (group, offsets) in plan {
        for (id, offset) in offsets {
            let fields = [group, id.topic.as_str(), &id.partition.to_string(), &offset.to_string()];
            writer.write_record(&fields[usize::from(one_group)..])?;
        }
    }
    Ok(std::io::stdout().write_all(&[writer.into_inner()?, b"\n".into()].concat())?)
}
