//! The only replica that is left lacks committed records: stay offline, or lose them.

use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use serde_json::json;
use tokio::time::sleep;
use zurau_client::producer::Acks;

use super::LessonRun;
use super::actions::{error_name, numbers};
use crate::console::Lane;
use crate::demo::Fault;

/// An election, if there is to be one, takes a small part of this.
const TIME_FOR_AN_ELECTION: Duration = Duration::from_secs(1);

pub async fn teach(run: &mut LessonRun) -> Result<()> {
    let [_, a, b] = run.pick_brokers().await?;
    let partition = run.topic("unclean", &[&[a, b]], &[]).await?;
    run.commit(&partition, 1..=5).await?;

    run.step("alone").await?;
    run.inject(Fault::Stop, b).await?;
    let state = run.state("the ISR to shrink", &partition, |it| it.isr == [a]).await?;
    let answer = run.raw_producer(a, &partition).await?.write(Acks::All, 6..=9).await?;
    run.claim("alone", answer.is_ok(), json!({"isr": state.isr, "answer": error_name(&answer)}))?;

    run.step("offline").await?;
    run.inject(Fault::Kill, a).await?;
    run.state("the leader to go", &partition, |state| state.leader.is_none()).await?;
    run.inject(Fault::Start, b).await?;
    run.until_serving(b).await?;
    sleep(TIME_FOR_AN_ELECTION).await;
    let state = run.state("its state", &partition, |_| true).await?;
    run.claim("leader", state.leader.is_none(), json!(state))?;
    let answer = run.raw_producer(b, &partition).await?.write(Acks::Leader, [10]).await?;
    run.claim("refused", answer.is_err(), json!({"answer": error_name(&answer)}))?;

    run.step("elect").await?;
    run.configure(&partition.topic, "unclean.leader.election.enable", "true").await?;
    let state = run.state("a leader", &partition, |state| state.leader.is_some()).await?;
    run.claim("leader", state.leader == Some(b), json!(state))?;
    let offset = run.commit(&partition, 101..=102).await?;
    let kept = run.values(b, &partition).await?;
    let lost = numbers(1..=9).into_iter().filter(|value| !kept.contains(value)).collect_vec();
    run.claim("lost", lost == numbers(6..=9), json!({"lost": lost, "offset": offset}))?;

    run.step("return").await?;
    run.inject(Fault::Start, a).await?;
    let truncated = json!({"kind": "truncated", "topic": partition.topic});
    run.note("truncated", json!(run.event(Lane::Broker(a), truncated).await?.facts));
    run.state("the ISR to grow", &partition, |state| state.isr.contains(&a)).await?;
    let values = run.values(a, &partition).await?;
    run.claim("holds", values == kept, json!({"values": values}))
}
