//! The JSON files that list partitions: `{"version": 1, "partitions": [{"topic": ...}, ...]}`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use zurau_wire::ids::TopicPartition;

use crate::cli::input::read_json;

#[derive(Deserialize)]
struct File {
    version: Option<i32>,
    partitions: Vec<Map<String, Value>>,
}

/// Each partition with the other fields of its entry. An error names the entry at fault.
pub fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<BTreeMap<TopicPartition, T>> {
    let file: File = read_json(path)?;
    check_version(path, file.version)?;
    ensure!(!file.partitions.is_empty(), "{} lists no partitions", path.display());
    let mut entries = BTreeMap::new();
    for (entry, number) in file.partitions.into_iter().zip(1..) {
        // Keys are lowercased, or an optional field such as `Log_Dirs` would be silently ignored.
        let entry: &Value =
            &entry.into_iter().map(|(name, it)| (name.to_lowercase(), it)).collect();
        let which = || format!("Entry {number} of {} is not valid: {entry}", path.display());
        let partition = TopicPartition::deserialize(entry).with_context(which)?;
        let fields = T::deserialize(entry).with_context(which)?;
        let is_new = entries.insert(partition.clone(), fields).is_none();
        ensure!(is_new, "{} lists {partition} twice", path.display());
    }
    Ok(entries)
}

pub fn check_version(path: &Path, version: Option<i32>) -> anyhow::Result<()> {
    let version = version.unwrap_or(1);
    ensure!(version == 1, "{} has version {version}, and only 1 is known", path.display());
    Ok(())
}
