//! The controller is killed under traffic, and each step of the failover is timed.

use anyhow::Result;
use serde_json::json;
use zurau_wire::clock::now_ms;

use super::Class;
use crate::console::{Lane, patiently, until};
use crate::demo::Fault;

pub async fn teach(class: &mut Class) -> Result<()> {
    let [c, a, b] = class.cast().await?;
    let first = class.topic("failover", &[&[c, a, b], &[a, b, c], &[b, c, a]], &[]).await?;
    let session_ms = class.setting(c, "zookeeper.session.timeout.ms").await?;
    class.know(json!({"session_ms": session_ms}));

    class.step("traffic").await?;
    class.room.start_traffic(&first.topic, "all").await?;
    until_acknowledged(class, 6).await?;
    let before = class.see("the controller", |layout| layout.controller).await?;
    let state = class.state("a leader", &first, |state| state.leader.is_some()).await?;
    class.claim("controller", before.broker == c, json!(before))?;
    class.claim("placed", state.leader == Some(c), json!(state))?;

    class.step("reorder").await?;
    class.inflict(Fault::Stop, a).await?;
    class.state("the ISR to shrink", &first, |state| !state.isr.contains(&a)).await?;
    class.inflict(Fault::Start, a).await?;
    let state = class.state("the ISR to grow", &first, |state| state.isr.len() == 3).await?;
    class.claim("reordered", state.isr == [c, b, a], json!(state))?;
    class.until_serving(a).await?;

    class.step("kill").await?;
    let killed = class.inflict(Fault::Kill, c).await?;
    let gone = class.event(Lane::Zookeeper, json!({"kind": "registration_gone", "broker": c}));
    class.note("expired", json!({"ms": gone.await?.time_ms - killed}));
    let chosen = class.event(Lane::Zookeeper, json!({"kind": "controller_chosen"})).await?;
    let after =
        class.see("a new controller", |it| it.controller.filter(|&it| it != before)).await?;
    let facts =
        json!({"ms": chosen.time_ms - killed, "broker": after.broker, "epoch": after.epoch});
    class.claim("won", after.broker != c && after.epoch == before.epoch.next(), facts)?;
    let moved = json!({"kind": "leader_moved", "partition": first});
    let moved = class.event(Lane::Zookeeper, moved).await?;
    let facts = json!({"ms": moved.time_ms - killed, "leader": moved.fact("leader")});
    class.claim("elected", *moved.fact("leader") == json!(a), facts)?;
    class.commit(&first, 0..=0).await?;
    class.note("writable", json!({"ms": now_ms() - killed}));

    class.step("audit").await?;
    until_acknowledged(class, class.room.audit().await?.acknowledged + 6).await?;
    let tally = class.room.audit().await?;
    class.claim("audited", tally.lost == 0, json!(tally))?;

    class.step("return").await?;
    class.inflict(Fault::Start, c).await?;
    let state = class.state("the ISR to grow", &first, |state| state.isr.contains(&c)).await?;
    let now = class.see("the controller", |layout| layout.controller).await?;
    class.note("rejoined", json!(state));
    class.claim("controller", now == after, json!(now))?;
    class.room.stop_traffic();
    Ok(())
}

async fn until_acknowledged(class: &Class, count: u64) -> Result<()> {
    let enough = until(&class.room.scene, |it| it.tally.filter(|it| it.acknowledged >= count));
    patiently("the traffic to be acknowledged", enough).await.map(drop)
}
