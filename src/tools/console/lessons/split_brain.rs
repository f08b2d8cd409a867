//! Two brokers that each believe they are in charge: first two controllers, then two leaders.

use std::time::Duration;

use anyhow::Result;
use kafka_protocol::messages::StopReplicaRequest;
use serde_json::json;
use zurau_client::producer::Acks;
use zurau_wire::protocol::{ErrorCode, Wire, outcome};

use super::Class;
use super::acts::{eventually, numbers, verdict};
use crate::console::{Lane, patiently, until};
use crate::demo::Fault;

const WAIT_FOR_FOLLOWERS: Duration = Duration::from_secs(2);

pub async fn teach(class: &mut Class) -> Result<()> {
    two_controllers(class).await?;
    two_leaders(class).await
}

async fn two_controllers(class: &mut Class) -> Result<()> {
    let [c, a, _] = class.cast().await?;
    let old = class.see("the controller", |layout| layout.controller).await?;
    class.know(json!({"old_epoch": old.epoch}));

    class.step("freeze").await?;
    class.inflict(Fault::Freeze, c).await?;
    let new = class.see("a new controller", |it| it.controller.filter(|&it| it != old)).await?;
    class.claim("replaced", new.broker != c && new.epoch > old.epoch, json!(new))?;

    class.step("thaw").await?;
    class.until_serving(a).await?;
    let order = StopReplicaRequest::default()
        .with_controller_id(c.wire())
        .with_controller_epoch(old.epoch.0);
    let answer = outcome(class.contact(a)?.admin.cluster().call(a, &order).await?.error_code);
    let fenced = answer == Err(ErrorCode::StaleControllerEpoch);
    class.claim("stale", fenced, json!({"answer": verdict(&answer)}))?;
    let thawed = class.inflict(Fault::Thaw, c).await?;
    let resigned = until(&class.room.observer.timeline, |timeline| {
        let own = timeline.since(class.since).filter(|entry| entry.lane == Lane::Broker(c));
        let gave_up = |kind: &_| ["resigned", "fenced"].iter().any(|name| kind == name);
        own.map(|entry| &entry.event).find(|it| gave_up(it.fact("kind"))).map(|it| it.time_ms)
    });
    let resigned = patiently("the old controller to resign", resigned).await?;
    class.note("resigned", json!({"ms": resigned - thawed}));
    class.until_serving(c).await?;
    let now = class.see("the controller", |layout| layout.controller).await?;
    class.claim("still", now == new, json!(now))
}

async fn two_leaders(class: &mut Class) -> Result<()> {
    let [c, a, b] = class.cast().await?;
    let partition = class.topic("split", &[&[a, b, c]], &[]).await?;
    class.commit(&partition, 1..=5).await?;

    class.step("cut").await?;
    class.inflict(Fault::CutZookeeper, a).await?;
    let state = class.state("a new leader", &partition, |state| state.leader != Some(a)).await?;
    class.claim("moved", state.leader == Some(b), json!(state))?;
    class.commit(&partition, 6..=7).await?;
    let mut pen = class.pen(a, &partition).await?;
    let answer = pen.write(Acks::Leader, 101..=103).await?;
    class.claim("leader_only", answer.is_ok(), json!({"answer": verdict(&answer)}))?;

    class.step("all").await?;
    pen.timeout = WAIT_FOR_FOLLOWERS;
    let answer = pen.write(Acks::All, [104]).await?;
    class.claim("all", answer.is_err(), json!({"answer": verdict(&answer)}))?;
    for broker in [a, b] {
        let values = class.values(broker, &partition).await?;
        class.note("holds", json!({"broker": broker, "values": values}));
    }

    class.step("heal").await?;
    class.inflict(Fault::Heal, a).await?;
    let truncated = json!({"kind": "truncated", "topic": partition.topic});
    let truncated = class.event(Lane::Broker(a), truncated).await?;
    class.note("truncated", json!(truncated.facts));
    class.state("the ISR to grow", &partition, |state| state.isr.contains(&a)).await?;
    let values = eventually("its log", || async { class.values(a, &partition).await.map(Some) });
    let values = values.await?;
    class.claim("holds", values == numbers(1..=7), json!({"broker": a, "values": values}))
}
