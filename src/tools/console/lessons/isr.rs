//! Followers stall one after the other, and come back.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tokio::time::sleep;
use zurau_client::producer::Acks;
use zurau_wire::clock::now_ms;
use zurau_wire::ids::{BrokerId, Offset, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use super::LessonRun;
use super::actions::{error_name, eventually};
use crate::demo::Fault;

pub async fn teach(run: &mut LessonRun) -> Result<()> {
    let [c, a, b] = run.pick_brokers().await?;
    let partition = run.topic("isr", &[&[c, a, b]], &[("min.insync.replicas", "2")]).await?;
    let lag_ms: u64 = run.setting(c, "replica.lag.time.max.ms").await?;
    run.add_facts(json!({"lag_ms": lag_ms}));
    run.commit(&partition, 1..=5).await?;

    run.step("stall").await?;
    let cut = run.inject(Fault::CutPeers, b).await?;
    let mut raw_producer = run.raw_producer(c, &partition).await?;
    raw_producer.write(Acks::Leader, 6..=8).await??;
    let stalled = run.replica(c, &partition).await?;
    let facts = json!({"leo": stalled.log_end, "hw": stalled.high_watermark});
    run.claim("held_back", stalled.high_watermark < stalled.log_end, facts)?;
    let state = run.state("the ISR to shrink", &partition, |it| it.isr.len() < 3).await?;
    run.claim("shrunk", state.isr == [c, a], json!({"ms": now_ms() - cut, "isr": state.isr}))?;
    run.note("released", json!({"hw": until_committed(run, c, &partition).await?}));

    run.step("minimum").await?;
    run.inject(Fault::CutPeers, a).await?;
    let answer = raw_producer.write(Acks::Leader, [9]).await?;
    let state = run.state("the ISR to shrink", &partition, |it| it.isr.len() < 2).await?;
    until_committed(run, c, &partition).await?;
    run.note("alone", json!({"isr": state.isr, "answer": error_name(&answer)}));
    let answer = raw_producer.write(Acks::All, [10]).await?;
    let refused = answer == Err(ErrorCode::NotEnoughReplicas);
    run.claim("all", refused, json!({"answer": error_name(&answer)}))?;

    run.step("heal").await?;
    let healed = run.inject(Fault::Heal, a).await?;
    run.inject(Fault::Heal, b).await?;
    let isr = until_all_hold(run, &partition, Offset(9)).await?;
    run.note("later", json!({"ms": now_ms() - healed, "isr": isr}));
    let answer = raw_producer.write(Acks::All, [10]).await?;
    run.claim("all", answer.is_ok(), json!({"answer": error_name(&answer)}))?;

    run.step("idle").await?;
    until_all_hold(run, &partition, Offset(10)).await?;
    let cut = run.inject(Fault::CutPeers, b).await?;
    // The leader checks for lagging followers every half of `replica.lag.time.max.ms`.
    sleep(Duration::from_millis(lag_ms * 3 / 2)).await;
    let isr = run.state("its state", &partition, |_| true).await?.isr;
    run.claim("later", isr.len() == 3, json!({"ms": now_ms() - cut, "isr": isr}))?;
    run.inject(Fault::Heal, b).await.map(drop)
}

/// Waits until the high watermark has reached the leader's log end, and gives it.
async fn until_committed(run: &LessonRun, leader: BrokerId, id: &TopicPartition) -> Result<Offset> {
    eventually("the high watermark to rise", || async {
        let view = run.replica(leader, id).await?;
        Ok((view.high_watermark == view.log_end).then_some(view.high_watermark))
    })
    .await
}

/// Waits until all three replicas are in sync and know that `end` is committed. Gives the ISR.
async fn until_all_hold(
    run: &LessonRun,
    id: &TopicPartition,
    end: Offset,
) -> Result<Vec<BrokerId>> {
    eventually("every replica to catch up", || async {
        let isr = run.state("the ISR to grow", id, |state| state.isr.len() == 3).await?.isr;
        for &broker in &isr {
            if run.replica(broker, id).await?.high_watermark < end {
                return Ok(None);
            }
        }
        Ok(Some(isr))
    })
    .await
}
