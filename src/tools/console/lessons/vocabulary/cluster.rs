//! The actions that wait for the brokers, or look at the cluster as a whole.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::time::sleep;
use zurau_client::admin::ConfigResource;

use super::{Action, Nature};
use crate::console::lessons::fields::{Fields, Parsed};
use crate::console::lessons::names::Broker;
use crate::console::lessons::stage::Stage;
use crate::demo::Role;

/// The broker settings that a lesson may read. Each is a number, so none tells of the machine.
const READABLE: [&str; 14] = [
    "group.initial.rebalance.delay.ms",
    "leader.imbalance.check.interval.seconds",
    "log.cleaner.backoff.ms",
    "log.index.interval.bytes",
    "log.retention.check.interval.ms",
    "log.segment.bytes",
    "message.max.bytes",
    "min.insync.replicas",
    "offsets.topic.num.partitions",
    "replica.fetch.wait.max.ms",
    "replica.lag.time.max.ms",
    "zookeeper.session.timeout.ms",
    "zurau.flush.dirty.expire.ms",
    "zurau.flush.dirty.ratio",
];

pub struct Cast;

impl Action for Cast {
    fn read(_: &mut Fields) -> Parsed<Self> {
        Ok(Self)
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        stage.cast().await.map(|()| json!({}))
    }
}

pub struct Serving(Option<Broker>);

impl Action for Serving {
    const NATURE: Nature = Nature::Awaited;

    fn read(fields: &mut Fields) -> Parsed<Self> {
        fields.get("broker").map(Self)
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let named = stage.broker_if_named(&self.0)?;
        stage.until_serving(&named.map_or_else(|| stage.room.brokers(), |it| vec![it])).await;
        Ok(json!({}))
    }
}

pub struct Wait(Duration);

impl Action for Wait {
    fn read(fields: &mut Fields) -> Parsed<Self> {
        fields.duration("for_ms", 50_000)?.map(Self).ok_or_else(|| fields.missing("for_ms"))
    }

    async fn run(&self, _: &Stage) -> Result<Value> {
        sleep(self.0).await;
        Ok(json!({}))
    }
}

pub struct Controller;

impl Action for Controller {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &["broker", "controller_epoch"];

    fn read(_: &mut Fields) -> Parsed<Self> {
        Ok(Self)
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let controller = stage.room.observer.layout().controller;
        let (broker, epoch) = controller.map(|it| (it.broker, it.epoch)).unzip();
        Ok(json!({"broker": broker, "controller_epoch": epoch}))
    }
}

pub struct Registration(Broker);

impl Action for Registration {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &["broker_epoch"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        fields.need("broker").map(Self)
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let (layout, broker) = (stage.room.observer.layout(), stage.broker(&self.0)?);
        Ok(json!({"broker_epoch": layout.brokers.get(&broker).map(|it| it.epoch)}))
    }
}

pub struct Zookeeper;

impl Action for Zookeeper {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &["zookeeper_leader", "serving", "running"];

    fn read(_: &mut Fields) -> Parsed<Self> {
        Ok(Self)
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let servers = stage.room.faults.zookeeper_servers.borrow();
        let running = servers.iter().filter(|server| server.role != Role::Down);
        Ok(json!({
            "zookeeper_leader": servers.iter().find(|it| it.role == Role::Leader).map(|it| it.id),
            "serving": running.clone().filter(|server| server.role != Role::Looking).count(),
            "running": running.count(),
        }))
    }
}

pub struct Setting {
    name: &'static str,
    broker: Broker,
}

impl Action for Setting {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &["value"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        let name = fields.need_node("name")?.one_of(&READABLE.map(|name| (name, name)))?;
        let broker = fields.get("broker")?.unwrap_or_else(|| Broker("c".to_owned()));
        Ok(Self { name, broker })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let (broker, name) = (stage.broker(&self.broker)?, self.name);
        let all = stage.room.observer.admin().config(&ConfigResource::Broker(Some(broker))).await?;
        let text = all.into_iter().find(|setting| setting.name == name).and_then(|it| it.value);
        let text = text.with_context(|| format!("Broker {broker} does not tell its {name}"))?;
        Ok(json!({"value": text.parse::<serde_json::Number>()?}))
    }
}
