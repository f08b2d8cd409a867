//! The only replica that is left lacks committed records: stay offline, or lose them.

use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use serde_json::json;
use tokio::time::sleep;
use zurau_client::producer::Acks;

use super::Class;
use super::acts::{numbers, verdict};
use crate::console::Lane;
use crate::demo::Fault;

/// An election, if there is to be one, takes a small part of this.
const TIME_FOR_AN_ELECTION: Duration = Duration::from_secs(1);

pub async fn teach(class: &mut Class) -> Result<()> {
    let [_, a, b] = class.cast().await?;
    let partition = class.topic("unclean", &[&[a, b]], &[]).await?;
    class.commit(&partition, 1..=5).await?;

    class.step("alone").await?;
    class.inflict(Fault::Stop, b).await?;
    let state = class.state("the ISR to shrink", &partition, |it| it.isr == [a]).await?;
    let answer = class.pen(a, &partition).await?.write(Acks::All, 6..=9).await?;
    class.claim("alone", answer.is_ok(), json!({"isr": state.isr, "answer": verdict(&answer)}))?;

    class.step("offline").await?;
    class.inflict(Fault::Kill, a).await?;
    class.state("the leader to go", &partition, |state| state.leader.is_none()).await?;
    class.inflict(Fault::Start, b).await?;
    class.until_serving(b).await?;
    sleep(TIME_FOR_AN_ELECTION).await;
    let state = class.state("its state", &partition, |_| true).await?;
    class.claim("leader", state.leader.is_none(), json!(state))?;
    let answer = class.pen(b, &partition).await?.write(Acks::Leader, [10]).await?;
    class.claim("refused", answer.is_err(), json!({"answer": verdict(&answer)}))?;

    class.step("elect").await?;
    class.configure(&partition.topic, "unclean.leader.election.enable", "true").await?;
    let state = class.state("a leader", &partition, |state| state.leader.is_some()).await?;
    class.claim("leader", state.leader == Some(b), json!(state))?;
    let offset = class.commit(&partition, 101..=102).await?;
    let kept = class.values(b, &partition).await?;
    let lost = numbers(1..=9).into_iter().filter(|value| !kept.contains(value)).collect_vec();
    class.claim("lost", lost == numbers(6..=9), json!({"lost": lost, "offset": offset}))?;

    class.step("return").await?;
    class.inflict(Fault::Start, a).await?;
    let truncated = json!({"kind": "truncated", "topic": partition.topic});
    class.note("truncated", json!(class.event(Lane::Broker(a), truncated).await?.facts));
    class.state("the ISR to grow", &partition, |state| state.isr.contains(&a)).await?;
    let values = class.values(a, &partition).await?;
    class.claim("holds", values == kept, json!({"values": values}))
}
