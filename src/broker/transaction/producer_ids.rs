//! Producer ids, handed out from blocks that this broker takes from ZooKeeper.

use std::ops::RangeInclusive;

use tokio::sync::Mutex;
use zurau_wire::decision::record;
use zurau_wire::ids::{BrokerId, ProducerId};
use zurau_wire::protocol::ErrorCode;
use zurau_zk::Zookeeper;

use super::decision::Decision;

pub struct ProducerIds {
    me: BrokerId,
    zookeeper: Zookeeper,
    /// What is left of the current block. Whoever finds it empty takes the next, while others wait.
    block: Mutex<Option<RangeInclusive<i64>>>,
}

impl ProducerIds {
    pub fn new(me: BrokerId, zookeeper: Zookeeper) -> Self {
        Self { me, zookeeper, block: Mutex::default() }
    }

    pub async fn next(&self) -> Result<ProducerId, ErrorCode> {
        let mut block = self.block.lock().await;
        loop {
            if let Some(id) = block.as_mut().and_then(Iterator::next) {
                return Ok(ProducerId(id));
            }
            let taken = self.zookeeper.take_producer_ids(self.me).await.map_err(|error| {
                record(&Decision::NoProducerIds { error: error.to_string() });
                // Every client retries on this error code.
                ErrorCode::CoordinatorLoadInProgress
            })?;
            let (first, last) = (ProducerId(*taken.start()), ProducerId(*taken.end()));
            record(&Decision::ProducerIdsTaken { first, last });
            *block = Some(taken);
        }
    }
}
