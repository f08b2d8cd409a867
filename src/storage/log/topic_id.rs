//! The id of a log's topic, which clusters have from level 2.8 on.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;
use zurau_wire::ids::TopicId;

use super::Log;
use crate::directory::Directory;
use crate::error::{Result, if_space};
use crate::names::PARTITION_METADATA_FILE;
use crate::{disk, partition_metadata};

impl Log {
    /// Blocks.
    pub fn topic_id(&self) -> Option<TopicId> {
        let folder = self.state.lock().contents.path.clone();
        partition_metadata::read_topic_id(&folder)
    }

    /// Writes the file under its temporary name, which it returns. `None` if the disk is full.
    fn draft_topic_id(&self, id: TopicId) -> Result<Option<PathBuf>> {
        let _maintenance = self.maintenance.lock();
        let draft = disk::temporary_path(&self.partition_metadata_path()?);
        let written = if_space(disk::write(&draft, partition_metadata::format(id).as_bytes()));
        Ok(self.report_error(written)?.map(|()| draft))
    }

    /// Gives the draft its final name. `is_synced` says whether the draft is known to be on disk.
    fn install_topic_id(&self, id: TopicId, draft: &Path, is_synced: bool) -> Result<()> {
        let _maintenance = self.maintenance.lock();
        let file = self.partition_metadata_path()?;
        // A move to another log directory leaves the draft behind.
        let installed = if is_synced && draft == disk::temporary_path(&file) {
            disk::rename(draft, &file)
        } else {
            disk::replace(&file, partition_metadata::format(id).as_bytes())
        };
        self.report_error(if_space(installed).map(drop))
    }

    fn partition_metadata_path(&self) -> Result<PathBuf> {
        Ok(self.open_state()?.contents.path.join(PARTITION_METADATA_FILE))
    }
}

/// Stores the ids of logs in one log directory.
///
/// Kafka takes a log directory offline if it finds one of these files empty, so each is synced
/// before it gets its name. They are synced together, so that creating many partitions stays fast.
/// A log that cannot be written stays without the file, which is tried again at the next start.
pub fn store_topic_ids(log_dir: &Directory, ids: &[&(Arc<Log>, TopicId)]) {
    let drafts =
        ids.iter().filter_map(|(log, id)| Some((log, *id, log.draft_topic_id(*id).ok()??)));
    let drafts = drafts.collect_vec();
    let paths = drafts.iter().map(|(_, _, path)| path.clone()).collect_vec();
    // After a failure each file is written again by itself, which finds out whose failure it was.
    let is_synced = disk::sync_all(&log_dir.path, &paths).is_ok();
    for (log, id, draft) in drafts {
        // The log is closed, or its directory has been reported.
        let _ = log.install_topic_id(id, &draft, is_synced);
    }
}
