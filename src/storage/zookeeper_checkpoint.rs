//! The file in each log directory that records the latest ZooKeeper state the broker has seen.

use zurau_zk::Checkpoint;

use super::{LogDirs, LogManager, disk};

const FILE: &str = "zurau-zookeeper-checkpoint";

impl LogDirs {
    /// The latest that any directory holds of this cluster.
    pub fn zookeeper_checkpoint(&self, cluster_id: &str) -> Option<Checkpoint> {
        let files = self.0.iter().filter_map(|dir| disk::read(&dir.path.join(FILE)).ok());
        let stored = files.filter_map(|bytes| serde_json::from_slice::<Checkpoint>(&bytes).ok());
        stored.filter(|it| it.cluster_id == cluster_id).max_by_key(|it| (it.recoveries, it.time_ms))
    }
}

impl LogManager {
    /// A directory that cannot take the file keeps the earlier one, which is still true. Blocks.
    pub fn store_zookeeper_checkpoint(&self, checkpoint: Option<Checkpoint>) {
        let Some(checkpoint) = checkpoint else { return };
        let text = serde_json::to_vec(&checkpoint).expect("it holds only strings and numbers");
        for directory in self.online_directories() {
            if let Err(error) = disk::replace(&directory.join(FILE), &text) {
                tracing::warn!("cannot store how far ZooKeeper has come: {error}");
            }
        }
    }
}
