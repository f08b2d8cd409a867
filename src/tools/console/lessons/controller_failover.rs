//! The controller is killed under traffic, and each step of the failover is timed.

use anyhow::Result;
use serde_json::json;
use zurau_wire::clock::now_ms;

use super::LessonRun;
use crate::console::{Lane, until, wait_for};
use crate::demo::Fault;

pub async fn teach(run: &mut LessonRun) -> Result<()> {
    let [c, a, b] = run.pick_brokers().await?;
    let first = run.topic("failover", &[&[c, a, b], &[a, b, c], &[b, c, a]], &[]).await?;
    let session_ms: u64 = run.setting(c, "zookeeper.session.timeout.ms").await?;
    run.add_facts(json!({"session_ms": session_ms}));

    run.step("traffic").await?;
    run.room.start_traffic(&first.topic, "all").await?;
    until_acknowledged(run, 6).await?;
    let before = run.wait_for_layout("the controller", |layout| layout.controller).await?;
    let state = run.state("a leader", &first, |state| state.leader.is_some()).await?;
    run.claim("controller", before.broker == c, json!(before))?;
    run.claim("placed", state.leader == Some(c), json!(state))?;

    run.step("reorder").await?;
    run.inject(Fault::Stop, a).await?;
    run.state("the ISR to shrink", &first, |state| !state.isr.contains(&a)).await?;
    run.inject(Fault::Start, a).await?;
    let state = run.state("the ISR to grow", &first, |state| state.isr.len() == 3).await?;
    run.claim("reordered", state.isr == [c, b, a], json!(state))?;
    run.until_serving(a).await?;

    run.step("kill").await?;
    let killed = run.inject(Fault::Kill, c).await?;
    let gone = run.event(Lane::Zookeeper, json!({"kind": "registration_gone", "broker": c}));
    run.note("expired", json!({"ms": gone.await?.time_ms - killed}));
    let chosen = run.event(Lane::Zookeeper, json!({"kind": "controller_chosen"})).await?;
    let after = run
        .wait_for_layout("a new controller", |it| it.controller.filter(|&it| it != before))
        .await?;
    let facts =
        json!({"ms": chosen.time_ms - killed, "broker": after.broker, "epoch": after.epoch});
    run.claim("won", after.broker != c && after.epoch == before.epoch.next(), facts)?;
    let moved = json!({"kind": "leader_moved", "partition": first});
    let moved = run.event(Lane::Zookeeper, moved).await?;
    let facts = json!({"ms": moved.time_ms - killed, "leader": moved.fact("leader")});
    run.claim("elected", *moved.fact("leader") == json!(a), facts)?;
    run.commit(&first, 0..=0).await?;
    run.note("writable", json!({"ms": now_ms() - killed}));

    run.step("audit").await?;
    until_acknowledged(run, run.room.audit().await?.acknowledged + 6).await?;
    let tally = run.room.audit().await?;
    run.claim("audited", tally.lost == 0, json!(tally))?;

    run.step("return").await?;
    run.inject(Fault::Start, c).await?;
    let state = run.state("the ISR to grow", &first, |state| state.isr.contains(&c)).await?;
    let now = run.wait_for_layout("the controller", |layout| layout.controller).await?;
    run.note("rejoined", json!(state));
    run.claim("controller", now == after, json!(now))?;
    run.room.stop_traffic();
    Ok(())
}

async fn until_acknowledged(run: &LessonRun, count: u64) -> Result<()> {
    let enough = until(&run.room.scene, |it| it.tally.filter(|it| it.acknowledged >= count));
    wait_for("the traffic to be acknowledged", enough).await.map(drop)
}
