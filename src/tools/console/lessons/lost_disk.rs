//! The last in-sync replica returns without its log: the partition waits, and loses nothing.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use zurau_client::producer::Acks;

use super::LessonRun;
use super::actions::{error_name, numbers};
use crate::console::Lane;
use crate::demo::Fault;

pub async fn teach(run: &mut LessonRun) -> Result<()> {
    let [_, a, b] = run.pick_brokers().await?;
    let partition = run.topic("lost-disk", &[&[a, b]], &[]).await?;
    run.commit(&partition, 1..=5).await?;
    let log_dir: PathBuf = run.setting(a, "log.dirs").await?;

    run.step("down").await?;
    run.inject(Fault::Stop, b).await?;
    run.state("the ISR to shrink", &partition, |it| it.isr == [a]).await?;
    run.inject(Fault::Kill, a).await?;
    let state = run.state("the leader to go", &partition, |it| it.leader.is_none()).await?;
    run.claim("leader", state.isr == [a], json!(state))?;

    run.step("empty").await?;
    // Only the lesson's own log goes, so that the class's other topics keep their copies.
    tokio::fs::remove_dir_all(log_dir.join(partition.to_string())).await?;
    run.inject(Fault::Start, a).await?;
    run.event(Lane::Broker(a), json!({"kind": "leadership_refused", "topic": partition.topic}))
        .await?;
    let is_waiting = |leader: Option<_>, epoch| leader.is_none() && epoch > state.epoch;
    let state = run.state("the wait", &partition, |it| is_waiting(it.leader, it.epoch)).await?;
    run.note("leader", json!(state));
    let answer = run.raw_producer(a, &partition).await?.write(Acks::Leader, [6]).await?;
    run.claim("refused", answer.is_err(), json!({"answer": error_name(&answer)}))?;

    run.step("compare").await?;
    run.inject(Fault::Start, b).await?;
    let state = run.state("a leader", &partition, |it| it.leader.is_some()).await?;
    run.claim("leader", state.leader == Some(b), json!(state))?;
    run.state("the ISR to grow", &partition, |it| it.isr.contains(&a)).await?;
    let values = run.values(a, &partition).await?;
    run.claim("holds", values == numbers(1..=5), json!({"values": values}))
}
