//! The actions that break something: the demo's faults, and an order from a deposed controller.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use kafka_protocol::messages::StopReplicaRequest;
use serde_json::{Value, json};
use zurau_wire::ids::{BrokerId, TopicName};
use zurau_wire::protocol::{Wire, outcome};

use super::{Action, Nature, answer_name};
use crate::console::lessons::fields::{Fields, Parsed};
use crate::console::lessons::names::{Broker, Number, Partition};
use crate::console::lessons::stage::Stage;
use crate::demo::{Fault, FaultRequest};

pub struct Inject {
    fault: Fault,
    broker: Option<Broker>,
    delay_ms: Option<u32>,
    partition: Option<Partition>,
}

impl Action for Inject {
    const FACTS: &[&str] = &["broker", "servers"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        let word = fields.need_node("do")?;
        let fault = Fault::from_str(word.text()?, false).map_err(|why| word.mistake(why))?;
        let broker = fault.needs_broker().then(|| fields.need("broker")).transpose()?;
        let delay_ms = fields.number("delay_ms", 1..=60_000)?;
        let partition = fields.node("partition").map(|_| Partition::own(fields)).transpose()?;
        if fault == Fault::EmptyDisk && partition.is_none() {
            return Err(fields.mistake("A lesson may empty only its own logs; name a partition"));
        }
        let sample = FaultRequest {
            delay_ms,
            partition: partition.as_ref().map(|_| TopicName::consumer_offsets().partition(0)),
            ..FaultRequest::new(fault, broker.as_ref().map(|_| BrokerId(1)))
        };
        sample.check().map_err(|why| fields.mistake(why))?;
        let needs_ensemble =
            matches!(fault, Fault::KillZookeeperLeader | Fault::KillZookeeperQuorum);
        if needs_ensemble && !fields.names.has_ensemble {
            return Err(fields.mistake("This fault needs ensemble = true above the first step"));
        }
        Ok(Self { fault, broker, delay_ms, partition })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let request = FaultRequest {
            delay_ms: self.delay_ms,
            partition: self.partition.as_ref().map(|it| stage.partition(it)).transpose()?,
            ..FaultRequest::new(self.fault, stage.broker_if_named(&self.broker)?)
        };
        let injected = stage.inject(request).await?;
        Ok(json!({"broker": injected.broker, "servers": injected.servers}))
    }
}

/// An empty StopReplica request in the name of an earlier controller.
pub struct StaleOrder {
    from: Broker,
    to: Broker,
    controller_epoch: Number,
}

impl Action for StaleOrder {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &["answer"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        let (from, to) = (fields.need("from")?, fields.need("to")?);
        Ok(Self { from, to, controller_epoch: fields.need("controller_epoch")? })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let epoch = i32::try_from(stage.number(&self.controller_epoch)?)?;
        let current = stage.room.observer.layout().controller.context("There is no controller")?;
        // A broker that had heard of a later epoch would refuse the real controller from then on.
        ensure!(epoch < current.epoch.0, "Controller epoch {epoch} is not over yet");
        let order = StopReplicaRequest::default()
            .with_controller_id(stage.broker(&self.from)?.wire())
            .with_controller_epoch(epoch);
        let to = stage.client(stage.broker(&self.to)?)?;
        let answer = to.admin.cluster().call(to.id, &order).await?;
        Ok(json!({"answer": answer_name(&outcome(answer.error_code))}))
    }
}
