//! Keeps what the broker remembers of ZooKeeper current: a checkpoint and a copy of the znodes.
//!
//! `zk/src/history.rs` says how a checkpoint shows that ZooKeeper has lost data.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::{sleep, timeout};
use zurau_storage::LogManager;
use zurau_storage::zookeeper_copy::CopyFiles;
use zurau_zk::{Zookeeper, retry_until_closed};

use crate::replication::MetadataCache;

/// A burst of changes, such as a failover, costs one write and one sync in this time.
const PAUSE: Duration = Duration::from_millis(100);
/// How long the first copy waits for the controller to tell of the cluster.
const CONTROLLER_WAIT: Duration = Duration::from_secs(1);

/// Keeps a copy of the znodes in each log directory, until the connection is closed.
pub async fn keep_copy(
    zookeeper: Zookeeper,
    cluster_id: String,
    logs: Arc<LogManager>,
    metadata: Arc<MetadataCache>,
) {
    // A session's requests are served in order, so reading every znode would hold up the start.
    let _ = timeout(CONTROLLER_WAIT, metadata.until(|view| !view.brokers.is_empty())).await;
    sleep(PAUSE).await;
    let mut files = CopyFiles::default();
    let store =
        |copy: &_, changes: Option<&_>| block_in_place(|| files.store(&logs, copy, changes));
    zookeeper.mirror(&cluster_id, store).await;
}

/// Keeps the checkpoint current in ZooKeeper and in each log directory, until it is dropped.
pub async fn maintain(zookeeper: Zookeeper, logs: Arc<LogManager>) {
    let write = async {
        loop {
            zookeeper.checkpoint_requested().await;
            retry_until_closed("write a checkpoint to ZooKeeper", || zookeeper.checkpoint()).await;
            sleep(PAUSE).await;
        }
    };
    let store = async {
        let mut checkpoints = zookeeper.checkpoints();
        loop {
            let (logs, latest) = (logs.clone(), checkpoints.borrow_and_update().clone());
            // Blocking work is cancelled only when the broker is stopping.
            let _ = spawn_blocking(move || logs.store_zookeeper_checkpoint(latest)).await;
            sleep(PAUSE).await;
            // The sender lives as long as `zookeeper`, so the wait cannot fail.
            let _ = checkpoints.changed().await;
        }
    };
    tokio::select! {
        () = write => {}
        () = store => {}
    }
}
