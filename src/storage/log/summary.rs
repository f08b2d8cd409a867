//! What the metrics need to know of a log, read under one short hold of its lock.

use zurau_wire::ids::Offset;

use super::{Log, Offsets};

pub struct Summary {
    pub offsets: Offsets,
    /// The bytes in the `.log` files.
    pub bytes: u64,
    pub min_insync_replicas: usize,
    /// Of a compacted log, the bytes in finished segments that the cleaner has not been over.
    pub uncompacted_bytes: u64,
    /// The cleaner has met damage, and leaves the log alone.
    pub is_uncleanable: bool,
    /// The first offset of the oldest open transaction, and since when this broker has known of it.
    pub oldest_transaction: Option<(Offset, i64)>,
}

impl Log {
    pub fn summary(&self) -> Summary {
        let state = self.state.lock();
        let (contents, is_compacted) = (&state.contents, state.config.cleanup_policy.compact);
        let uncompacted_bytes = is_compacted.then(|| {
            let dirty = contents.floor(state.compaction.first_dirty)..contents.segments.len() - 1;
            contents.segments.range(dirty).map(|segment| segment.size).sum()
        });
        Summary {
            offsets: state.offsets(),
            bytes: contents.size(),
            min_insync_replicas: state.config.min_insync_replicas,
            uncompacted_bytes: uncompacted_bytes.unwrap_or(0),
            is_uncleanable: is_compacted && state.compaction.given_up,
            oldest_transaction: contents.producers.oldest_transaction(),
        }
    }
}
