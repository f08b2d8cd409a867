//! Followers stall one after the other, and come back.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tokio::time::sleep;
use zurau_client::producer::Acks;
use zurau_wire::clock::now_ms;
use zurau_wire::ids::{BrokerId, Offset, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use super::Class;
use super::acts::{eventually, verdict};
use crate::demo::Fault;

pub async fn teach(class: &mut Class) -> Result<()> {
    let [c, a, b] = class.cast().await?;
    let partition = class.topic("isr", &[&[c, a, b]], &[("min.insync.replicas", "2")]).await?;
    let lag_ms = class.setting(c, "replica.lag.time.max.ms").await?;
    class.know(json!({"lag_ms": lag_ms}));
    class.commit(&partition, 1..=5).await?;

    class.step("stall").await?;
    let cut = class.inflict(Fault::CutPeers, b).await?;
    let mut pen = class.pen(c, &partition).await?;
    pen.write(Acks::Leader, 6..=8).await??;
    let stalled = class.replica(c, &partition).await?;
    let facts = json!({"leo": stalled.log_end, "hw": stalled.high_watermark});
    class.claim("held_back", stalled.high_watermark < stalled.log_end, facts)?;
    let state = class.state("the ISR to shrink", &partition, |it| it.isr.len() < 3).await?;
    class.claim("shrunk", state.isr == [c, a], json!({"ms": now_ms() - cut, "isr": state.isr}))?;
    class.note("released", json!({"hw": until_committed(class, c, &partition).await?}));

    class.step("minimum").await?;
    class.inflict(Fault::CutPeers, a).await?;
    let answer = pen.write(Acks::Leader, [9]).await?;
    let state = class.state("the ISR to shrink", &partition, |it| it.isr.len() < 2).await?;
    until_committed(class, c, &partition).await?;
    class.note("alone", json!({"isr": state.isr, "answer": verdict(&answer)}));
    let answer = pen.write(Acks::All, [10]).await?;
    let refused = answer == Err(ErrorCode::NotEnoughReplicas);
    class.claim("all", refused, json!({"answer": verdict(&answer)}))?;

    class.step("heal").await?;
    let healed = class.inflict(Fault::Heal, a).await?;
    class.inflict(Fault::Heal, b).await?;
    let isr = until_all_hold(class, &partition, Offset(9)).await?;
    class.note("later", json!({"ms": now_ms() - healed, "isr": isr}));
    let answer = pen.write(Acks::All, [10]).await?;
    class.claim("all", answer.is_ok(), json!({"answer": verdict(&answer)}))?;

    class.step("idle").await?;
    until_all_hold(class, &partition, Offset(10)).await?;
    let cut = class.inflict(Fault::CutPeers, b).await?;
    // Followers are checked every half of the limit.
    sleep(Duration::from_millis(lag_ms * 3 / 2)).await;
    let isr = class.state("its state", &partition, |_| true).await?.isr;
    class.claim("later", isr.len() == 3, json!({"ms": now_ms() - cut, "isr": isr}))?;
    class.inflict(Fault::Heal, b).await.map(drop)
}

/// Waits until the high watermark has reached the leader's log end, and gives it.
async fn until_committed(class: &Class, leader: BrokerId, id: &TopicPartition) -> Result<Offset> {
    eventually("the high watermark to rise", || async {
        let view = class.replica(leader, id).await?;
        Ok((view.high_watermark == view.log_end).then_some(view.high_watermark))
    })
    .await
}

/// Waits until all three replicas are in sync and know that `end` is committed. Gives the ISR.
async fn until_all_hold(class: &Class, id: &TopicPartition, end: Offset) -> Result<Vec<BrokerId>> {
    eventually("every replica to catch up", || async {
        let isr = class.state("the ISR to grow", id, |state| state.isr.len() == 3).await?.isr;
        for &broker in &isr {
            if class.replica(broker, id).await?.high_watermark < end {
                return Ok(None);
            }
        }
        Ok(Some(isr))
    })
    .await
}
