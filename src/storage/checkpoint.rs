//! Kafka's checkpoint files: a version, a count, and that many lines of words.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::path::Path;

use itertools::Itertools;
use zurau_wire::decision;
use zurau_wire::ids::{Offset, TopicName, TopicPartition};

use super::decisions::Decision;
use super::disk;
use super::error::{Damage, Result, if_present};

const VERSION: &str = "0";

pub fn format(lines: impl ExactSizeIterator<Item = impl Display>) -> String {
    let mut text = format!("{VERSION}\n{}\n", lines.len());
    lines.for_each(|line| writeln!(text, "{line}").expect("a String takes any text"));
    text
}

/// `None` if the file is missing or, which is reported, damaged: every checkpoint has a safe
/// value to fall back on. An empty file counts as missing, because Kafka creates each one so.
pub fn read<T>(path: &Path, entry: impl Fn(&str) -> Option<T>) -> Result<Option<Vec<T>>> {
    let bytes = if_present(disk::read(path))?.filter(|bytes| !bytes.is_empty());
    let Some(bytes) = bytes else { return Ok(None) };
    let entries = parse(&String::from_utf8_lossy(&bytes), entry);
    if entries.is_none() {
        let damage = Damage::at(path, 0, "it is not a version, a count and that many entries");
        decision::record(&Decision::FileIgnored { damage });
    }
    Ok(entries)
}

fn parse<T>(text: &str, entry: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
    let text = text.trim_start_matches('\u{feff}');
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let (version, count) = lines.next_tuple()?;
    let entries: Vec<T> = lines.map(entry).collect::<Option<_>>()?;
    (version == VERSION && count.parse() == Ok(entries.len())).then_some(entries)
}

/// Reads a file with one offset for each partition.
pub fn read_offsets(path: &Path) -> Result<BTreeMap<TopicPartition, Offset>> {
    let entries = read(path, |line| {
        let (topic, partition, offset) = line.split_whitespace().collect_tuple()?;
        let (partition, offset) = (partition.parse().ok()?, offset.parse().ok()?);
        // A Java broker takes a folder that was set aside for a log, and lists it here.
        Some(TopicName::new(topic).ok().map(|topic| (topic.partition(partition), offset)))
    })?;
    Ok(entries.into_iter().flatten().flatten().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbers(text: &str) -> Option<Vec<u8>> {
        parse(text, |line| line.parse().ok())
    }

    #[test]
    fn a_checkpoint_survives_an_editor() {
        assert_eq!(format([4, 5].iter()), "0\n2\n4\n5\n");
        assert_eq!(numbers("\u{feff}0\r\n2\r\n 4 \r\n\r\n5"), Some(vec![4, 5]));
    }

    #[test]
    fn a_checkpoint_that_is_cut_or_foreign_is_not_believed() {
        for text in ["", "0\n", "0\n2\n4\n", "1\n1\n4\n", "0\n1\nx\n"] {
            assert_eq!(numbers(text), None, "{text:?}");
        }
    }
}
