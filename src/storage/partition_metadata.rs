//! `partition.metadata`, the file in a log's folder that holds the id of its topic.

use std::path::Path;

use zurau_wire::ids::TopicId;

use crate::disk;
use crate::names::PARTITION_METADATA_FILE;

/// The topic id in a log's folder. `None` if the file is missing or cannot be understood. Blocks.
pub fn read_topic_id(folder: &Path) -> Option<TopicId> {
    parse(str::from_utf8(&disk::read(&folder.join(PARTITION_METADATA_FILE)).ok()?).ok()?)
}

pub fn format(id: TopicId) -> String {
    format!("version: 0\ntopic_id: {id}")
}

/// A later version may add lines, but keeps the first two.
fn parse(text: &str) -> Option<TopicId> {
    let mut lines = text.lines();
    lines.next()?.strip_prefix("version:")?.trim().parse::<u32>().ok()?;
    let id: TopicId = lines.next()?.strip_prefix("topic_id:")?.trim().parse().ok()?;
    TopicId::known(id.0)
}
