//! The task that commits a consumer's offsets, one commit after the other.

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use zurau_wire::protocol::ErrorCode;

use super::group::{ConsumerGroupMetadata, Group, Offsets};
use crate::cluster::{Cluster, ClusterError};

/// Takes the outcome of a commit.
pub(super) type Reply = oneshot::Sender<Result<(), ClusterError>>;

/// Holds one commit besides the one in flight.
pub(super) type Commits = mpsc::Sender<(Offsets, Reply)>;

/// Who the consumer is in its group.
pub(super) struct Standing {
    /// That of the last assignment, also after the member was fenced, so that commits are refused.
    pub group_metadata: ConsumerGroupMetadata,
    /// Whether the member is joining again while it still reads partitions.
    pub is_rejoining: bool,
}

/// The task ends when its queue is dropped.
pub(super) fn start(
    cluster: &Cluster,
    group: &str,
    mut standing: watch::Receiver<Standing>,
) -> Commits {
    let (commits, mut queue) = mpsc::channel::<(Offsets, Reply)>(1);
    let (mut group, limit) = (Group::new(cluster, group), cluster.options().timeout);
    tokio::spawn(async move {
        while let Some((offsets, reply)) = queue.recv().await {
            let outcome = loop {
                let member = standing.borrow().group_metadata.clone();
                let generation = member.generation;
                let outcome = group.commit_from(member, &offsets).await;
                // The coordinator takes no commit between JoinGroup and SyncGroup. A cooperative
                // member reads on meanwhile, so its commit is made in the next generation.
                let code = outcome.as_ref().err().and_then(ClusterError::code);
                let rejoined = async {
                    let settled = standing.wait_for(|standing| !standing.is_rejoining).await;
                    settled.is_ok_and(|standing| standing.group_metadata.generation != generation)
                };
                if !matches!(
                    code,
                    Some(ErrorCode::RebalanceInProgress | ErrorCode::IllegalGeneration)
                ) || timeout(limit, rejoined).await != Ok(true)
                {
                    break outcome;
                }
            };
            let _ = reply.send(outcome);
        }
    });
    commits
}
