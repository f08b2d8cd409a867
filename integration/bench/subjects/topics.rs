//! Creating and deleting thousands of topics, each with one partition on three brokers.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;
use kafka_protocol::messages::CreateTopicsRequest;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use tokio::time::sleep;
use zurau_client::admin::Admin;
use zurau_wire::ids::TopicName;
use zurau_wire::protocol::{self, Wire};

use crate::frames::TIMEOUT;
use crate::lab::{Lab, eventually};
use crate::report::{Goal, Samples};
use crate::serving;
use crate::trial::Trial;

const FEW: u64 = 2000;
const PER_REQUEST: usize = 100;
const REPEATS: usize = 2;
const SINGLE_DELETIONS: usize = 9;
/// Until the brokers have written their checkpoints, and copied the partitions' states.
const AFTER_CREATION: Duration = Duration::from_secs(6);
/// Until the brokers have removed the files, and the topic from their copies of the znodes.
const AFTER_DELETION: Duration = Duration::from_millis(300);

#[derive(Default)]
struct Costs {
    creation: Samples,
    deletion: Samples,
    one_time: Samples,
    one_cpu: Samples,
}

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let (mut few, mut many) = (Costs::default(), Costs::default());
    for _ in 0..REPEATS {
        add_round(trial, FEW, &mut few).await?;
        add_round(trial, 10 * FEW, &mut many).await?;
    }
    for (what, few, many, unit) in [
        ("CPU to create all", few.creation, many.creation, "s"),
        ("CPU to delete all", few.deletion, many.deletion, "s"),
        ("time to delete one", few.one_time, many.one_time, "ms"),
        ("CPU to delete one", few.one_cpu, many.one_cpu, "ms"),
    ] {
        let growth = many.over(&few);
        trial.show(&format!("{what} of 2,000 topics"), few, unit);
        trial.show("  of 20,000", many, unit);
        trial.show("  ratio", growth, "times").goal(Goal::Under(12.0));
    }
    Ok(())
}

async fn add_round(trial: &Trial, count: u64, costs: &mut Costs) -> Result<()> {
    let lab = trial.lab(3, "").await?;
    let admin = Admin::new(lab.client());
    let names = (0..trial.of(count)).map(|number| TopicName::new(&format!("topic-{number}")));
    let mut topics: Vec<_> = names.try_collect()?;

    let before = lab.cpu_seconds()?;
    for some in topics.chunks(PER_REQUEST) {
        create(&admin, some).await?;
    }
    sleep(AFTER_CREATION).await;
    costs.creation.push(lab.cpu_seconds()? - before);
    let partitions = topics.iter().map(|topic| topic.partition(0)).collect_vec();
    for broker in &lab.cluster.brokers {
        serving::until_held(lab.client(), broker.id, &partitions).await?;
    }

    let zookeeper = lab.cluster.zookeeper();
    for topic in topics.drain(..SINGLE_DELETIONS) {
        let (before, started) = (lab.cpu_seconds()?, Instant::now());
        admin.delete_topics(std::slice::from_ref(&topic)).await?;
        let is_gone = async || Ok(zookeeper.assignment(&topic).await?.is_none());
        eventually("the topic's znode to go", is_gone).await?;
        costs.one_time.push_millis(started.elapsed());
        sleep(AFTER_DELETION).await;
        costs.one_cpu.push(1000.0 * (lab.cpu_seconds()? - before));
    }

    let before = lab.cpu_seconds()?;
    for some in topics.chunks(PER_REQUEST) {
        admin.delete_topics(some).await?;
    }
    eventually("the topics' files and znodes to go", async || {
        sleep(AFTER_DELETION).await;
        Ok(!has_logs(&lab)? && zookeeper.topics().await?.is_empty())
    })
    .await?;
    costs.deletion.push(lab.cpu_seconds()? - before);
    Ok(())
}

async fn create(admin: &Admin, names: &[TopicName]) -> Result<()> {
    let topics = names.iter().map(|name| {
        let topic = CreatableTopic::default().with_name(name.wire());
        topic.with_num_partitions(1).with_replication_factor(3)
    });
    let request = CreateTopicsRequest::default()
        .with_topics(topics.collect())
        .with_timeout_ms(TIMEOUT.as_millis() as i32);
    let answer = admin.cluster().call(admin.cluster().controller().await?, &request).await?;
    Ok(answer.topics.iter().try_for_each(|topic| protocol::outcome(topic.error_code))?)
}

fn has_logs(lab: &Lab) -> Result<bool> {
    for broker in &lab.cluster.brokers {
        if fs::read_dir(broker.log_dir())?.flatten().any(|entry| entry.path().is_dir()) {
            return Ok(true);
        }
    }
    Ok(false)
}
