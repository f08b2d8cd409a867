//! Logs that ZooKeeper does not know: setting them aside, and listing those that were.

use std::path::Path;

use zurau_wire::decision;
use zurau_wire::ids::TopicPartition;

use super::LogManager;
use crate::decisions::Decision;
use crate::disk;
use crate::error::Result;
use crate::names::{Folder, INCARNATION_FILE};

/// A folder that was set aside.
#[derive(Clone, Debug)]
pub struct Stray {
    /// The folder's name up to the partition's number.
    pub name: String,
    pub partition: i32,
    pub size: u64,
}

impl LogManager {
    /// Takes logs out of service and keeps their files, under a name that no topic can have. There
    /// is one result for each partition, and one without a log is no error. Blocks.
    pub fn set_aside(&self, partitions: &[TopicPartition]) -> Vec<Result<()>> {
        self.remove(partitions, Folder::stray_name, |log, path| {
            // An operator who gives the folder its old name again wants it to join that topic.
            let _ = disk::remove(&path.join(INCARNATION_FILE));
            decision::record(&Decision::LogSetAside { partition: log.partition().clone(), path });
        })
    }

    /// The logs that were set aside in one of the log directories. Blocks.
    pub fn strays_in(directory: &Path) -> Vec<Stray> {
        let names = disk::list(directory).into_iter().flatten().map(|(name, _)| name);
        let strays = names.filter(|name| Folder::parse(name) == Some(Folder::Stray));
        let describe = |folder: String| {
            let (path, (name, partition)) = (directory.join(&folder), folder.rsplit_once('-')?);
            let files =
                disk::list(&path).ok()?.into_iter().filter(|(name, _)| name.ends_with(".log"));
            let size = files.filter_map(|(name, _)| disk::size(&path.join(name)).ok()).sum();
            Some(Stray { name: name.to_owned(), partition: partition.parse().ok()?, size })
        };
        strays.filter_map(describe).collect()
    }
}
