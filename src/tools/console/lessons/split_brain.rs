//! Two brokers that each believe they are in charge: first two controllers, then two leaders.

use std::time::Duration;

use anyhow::Result;
use kafka_protocol::messages::StopReplicaRequest;
use serde_json::json;
use zurau_client::producer::Acks;
use zurau_wire::protocol::{ErrorCode, Wire, outcome};

use super::LessonRun;
use super::actions::{error_name, eventually, numbers};
use crate::console::{Lane, until, wait_for};
use crate::demo::Fault;

const WAIT_FOR_FOLLOWERS: Duration = Duration::from_secs(2);

pub async fn teach(run: &mut LessonRun) -> Result<()> {
    two_controllers(run).await?;
    two_leaders(run).await
}

async fn two_controllers(run: &mut LessonRun) -> Result<()> {
    let [c, a, _] = run.pick_brokers().await?;
    let old = run.wait_for_layout("the controller", |layout| layout.controller).await?;
    run.add_facts(json!({"old_epoch": old.epoch}));

    run.step("freeze").await?;
    run.inject(Fault::Freeze, c).await?;
    let new =
        run.wait_for_layout("a new controller", |it| it.controller.filter(|&it| it != old)).await?;
    run.claim("replaced", new.broker != c && new.epoch > old.epoch, json!(new))?;

    run.step("thaw").await?;
    run.until_serving(a).await?;
    let order = StopReplicaRequest::default()
        .with_controller_id(c.wire())
        .with_controller_epoch(old.epoch.0);
    let answer = outcome(run.broker_client(a)?.admin.cluster().call(a, &order).await?.error_code);
    let fenced = answer == Err(ErrorCode::StaleControllerEpoch);
    run.claim("stale", fenced, json!({"answer": error_name(&answer)}))?;
    let thawed = run.inject(Fault::Thaw, c).await?;
    let resigned = until(&run.room.observer.timeline, |timeline| {
        let own = timeline.since(run.since).filter(|entry| entry.lane == Lane::Broker(c));
        let gave_up = |kind: &_| ["resigned", "fenced"].iter().any(|name| kind == name);
        own.map(|entry| &entry.event).find(|it| gave_up(it.fact("kind"))).map(|it| it.time_ms)
    });
    let resigned = wait_for("the old controller to resign", resigned).await?;
    run.note("resigned", json!({"ms": resigned - thawed}));
    run.until_serving(c).await?;
    let now = run.wait_for_layout("the controller", |layout| layout.controller).await?;
    run.claim("still", now == new, json!(now))
}

async fn two_leaders(run: &mut LessonRun) -> Result<()> {
    let [c, a, b] = run.pick_brokers().await?;
    let partition = run.topic("split", &[&[a, b, c]], &[]).await?;
    run.commit(&partition, 1..=5).await?;

    run.step("cut").await?;
    run.inject(Fault::CutZookeeper, a).await?;
    let state = run.state("a new leader", &partition, |state| state.leader != Some(a)).await?;
    run.claim("moved", state.leader == Some(b), json!(state))?;
    run.commit(&partition, 6..=7).await?;
    let mut raw_producer = run.raw_producer(a, &partition).await?;
    let answer = raw_producer.write(Acks::Leader, 101..=103).await?;
    run.claim("leader_only", answer.is_ok(), json!({"answer": error_name(&answer)}))?;

    run.step("all").await?;
    raw_producer.timeout = WAIT_FOR_FOLLOWERS;
    let answer = raw_producer.write(Acks::All, [104]).await?;
    run.claim("all", answer.is_err(), json!({"answer": error_name(&answer)}))?;
    for broker in [a, b] {
        let values = run.values(broker, &partition).await?;
        run.note("holds", json!({"broker": broker, "values": values}));
    }

    run.step("heal").await?;
    run.inject(Fault::Heal, a).await?;
    let truncated = json!({"kind": "truncated", "topic": partition.topic});
    let truncated = run.event(Lane::Broker(a), truncated).await?;
    run.note("truncated", json!(truncated.facts));
    run.state("the ISR to grow", &partition, |state| state.isr.contains(&a)).await?;
    let values = eventually("its log", || async { run.values(a, &partition).await.map(Some) });
    let values = values.await?;
    run.claim("holds", values == numbers(1..=7), json!({"broker": a, "values": values}))
}
