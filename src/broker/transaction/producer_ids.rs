//! Producer ids, handed out from blocks. This broker takes a block from ZooKeeper, or from level
//! 3.0 on asks the controller to. Both count in the same znode, so brokers may differ in this.

use std::ops::RangeInclusive;

use anyhow::{Context, ensure};
use kafka_protocol::messages::AllocateProducerIdsRequest;
use tokio::sync::Mutex;
use zurau_wire::decision::record;
use zurau_wire::ids::{BrokerId, ProducerId};
use zurau_wire::protocol::{ErrorCode, Wire, outcome};
use zurau_zk::Zookeeper;

use super::decision::Decision;
use crate::controller::ControllerClient;

pub struct ProducerIds {
    me: BrokerId,
    zookeeper: Zookeeper,
    /// Present if the level has the controller allocate the blocks.
    controller: Option<ControllerClient>,
    /// What is left of the current block. Whoever finds it empty takes the next, while others wait.
    block: Mutex<Option<RangeInclusive<i64>>>,
}

impl ProducerIds {
    pub fn new(me: BrokerId, zookeeper: Zookeeper, controller: Option<ControllerClient>) -> Self {
        Self { me, zookeeper, controller, block: Mutex::default() }
    }

    pub async fn next(&self) -> Result<ProducerId, ErrorCode> {
        let mut block = self.block.lock().await;
        loop {
            if let Some(id) = block.as_mut().and_then(Iterator::next) {
                return Ok(ProducerId(id));
            }
            let (taken, source) = self.take_block().await.map_err(|error| {
                record(&Decision::NoProducerIds { error: format!("{error:#}") });
                // Every client retries on this error code.
                ErrorCode::CoordinatorLoadInProgress
            })?;
            let (first, last) = (ProducerId(*taken.start()), ProducerId(*taken.end()));
            record(&Decision::ProducerIdsTaken { first, last, source });
            *block = Some(taken);
        }
    }

    /// Also says where the block is from.
    async fn take_block(&self) -> anyhow::Result<(RangeInclusive<i64>, &'static str)> {
        let Some(controller) = &self.controller else {
            return Ok((self.zookeeper.take_producer_ids(self.me).await?, "ZooKeeper"));
        };
        let request = AllocateProducerIdsRequest::default()
            .with_broker_id(self.me.wire())
            .with_broker_epoch(self.zookeeper.broker_epoch().0);
        let (_, answer) = controller.call(|_| request).await?;
        outcome(answer.error_code).context("the controller refuses")?;
        let (first, count) = (answer.producer_id_start.0, i64::from(answer.producer_id_len));
        ensure!(
            first >= 0 && count > 0 && first.checked_add(count).is_some(),
            "the controller gave {count} ids from {first} on"
        );
        Ok((first..=first + count - 1, "the controller"))
    }
}
