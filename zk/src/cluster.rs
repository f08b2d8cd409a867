//! Cluster-wide znodes: the top-level folders, the cluster id, and the counters of broker ids and
//! producer ids.

use std::ops::RangeInclusive;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::Deserialize;
use serde_json::json;

use crate::json::keep_unknown_fields;
use crate::read::{parse_json, parse_text};
use crate::write::{Operation, to_json};
use crate::{BrokerId, Error, Result, ZkVersion, Zookeeper, paths};

const PRODUCER_IDS_PER_BLOCK: i64 = 1000;

#[derive(Deserialize)]
pub(crate) struct ClusterId {
    pub id: String,
}

#[derive(Deserialize)]
struct ProducerIdBlock {
    block_end: String,
}

impl Zookeeper {
    /// Creates the persistent znodes of an empty cluster, where they are missing.
    pub async fn create_layout(&self) -> Result<()> {
        self.ensure(&paths::LAYOUT).await
    }

    pub async fn cluster_id(&self) -> Result<Option<String>> {
        Ok(self.get_json::<ClusterId>(paths::CLUSTER_ID).await?.map(|znode| znode.value.id))
    }

    /// Gives the cluster a random id unless it has one, and returns the id that stands.
    pub async fn create_cluster_id(&self) -> Result<String> {
        loop {
            if let Some(id) = self.cluster_id().await? {
                return Ok(id);
            }
            let id = URL_SAFE_NO_PAD.encode(uuid::Uuid::new_v4().as_bytes());
            let data = to_json(&json!({"version": "1", "id": id}));
            self.ensure(&[paths::parent(paths::CLUSTER_ID)]).await?;
            if let Err(conflict) =
                self.transact(&[Operation::create(paths::CLUSTER_ID, data)]).await?
            {
                conflict.fail_if_parent_missing()?;
            }
        }
    }

    /// An id that no broker was given before, above `reserved.broker.max.id`.
    pub async fn generate_broker_id(&self, reserved_max: i32) -> Result<BrokerId> {
        let path = paths::BROKER_SEQUENCE;
        let stat = self.transact(&[Operation::set(path, vec![], None)]).await??;
        let id = stat.and_then(|stat| stat.version.checked_add(reserved_max));
        id.map(BrokerId).ok_or_else(|| Error::malformed(path, "no broker id is left"))
    }

    /// Takes the next thousand producer ids for this broker alone.
    pub async fn take_producer_ids(&self, broker: BrokerId) -> Result<RangeInclusive<i64>> {
        let path = paths::PRODUCER_ID_BLOCK;
        loop {
            let znode = self.get(path).await?;
            let stored = znode.as_ref().map_or(&[][..], |(data, _)| data);
            let (ids, data) = next_producer_ids(stored, 0, broker)?;
            // As with Kafka, the znode's version counts the blocks.
            let creation = znode.is_none().then(|| Operation::create(path, vec![]));
            let version = ZkVersion(znode.map_or(0, |(_, stat)| stat.version));
            let update = Operation::set(path, data, Some(version));
            match self.transact(&Vec::from_iter(creation.into_iter().chain([update]))).await? {
                Ok(_) => return Ok(ids),
                // If the conflict is with our own unanswered write, a block goes unused.
                Err(conflict) => conflict.fail_if_parent_missing()?,
            }
        }
    }
}

/// The block that starts `skipped` ids after the stored one, and the znode's data that records it.
pub(crate) fn next_producer_ids(
    stored: &[u8],
    skipped: i64,
    broker: BrokerId,
) -> Result<(RangeInclusive<i64>, Vec<u8>)> {
    let path = paths::PRODUCER_ID_BLOCK;
    let taken: i64 = match stored {
        [] => -1,
        _ => parse_text(path, parse_json::<ProducerIdBlock>(path, stored)?.block_end.as_bytes())?,
    };
    let end = taken.checked_add(skipped + PRODUCER_IDS_PER_BLOCK);
    let end = end.ok_or_else(|| Error::malformed(path, "no producer id is left"))?;
    let start = taken + skipped + 1;
    let data = to_json(&json!({
        "version": 1,
        "broker": broker,
        "block_start": start.to_string(),
        "block_end": end.to_string(),
    }));
    Ok((start..=end, keep_unknown_fields(stored, data)))
}
