//! The time that `zurau rebalance` takes to show a plan: its whole process, with all its requests.

use std::time::Instant;

use anyhow::Result;
use itertools::Itertools;
use zurau_client::admin::{Admin, Layout};
use zurau_wire::ids::{BrokerId, TopicName};

use super::ROUNDS;
use crate::frames::{Acks, FULL_BATCH};
use crate::replay::{self, Until};
use crate::report::{Goal, MB, Samples};
use crate::serving;
use crate::trial::Trial;

const TOPICS: u64 = 10;
const PER_TOPIC: u64 = 3000;
/// This many partitions of each topic hold records, so that the disks need evening out too.
const FILLED: usize = 30;

/// Five brokers, of which the first three hold a replica of every partition.
pub async fn measure(trial: &mut Trial) -> Result<()> {
    let lab = trial.lab(5, "").await?;
    let admin = Admin::new(lab.client());
    let old = lab.cluster.brokers[..3].iter().map(|broker| broker.id).collect_vec();
    let rotated = |by| old.iter().copied().cycle().skip(by % 3).take(3).collect::<Vec<BrokerId>>();
    let count = trial.of(PER_TOPIC) as usize;
    for number in 1..=TOPICS {
        let topic = TopicName::new(&format!("topic-{number}"))?;
        let layout = Layout::Assigned((0..count).map(rotated).collect());
        admin.create_topic(&topic, &layout, &Default::default()).await?;
        let partitions = (0..count as i32).map(|index| topic.partition(index)).collect_vec();
        serving::until_led(lab.client(), &partitions).await?;
        for &id in &old {
            serving::until_held(lab.client(), id, &partitions).await?;
        }
        for some in partitions[..FILLED].chunks(old.len()) {
            let until = Until::sent(trial.of(number * MB / 5));
            replay::play(lab.producers(some, FULL_BATCH, Acks::All), until).await?;
        }
    }

    for (what, flags) in [
        ("30,000 partitions, from 3 brokers to 5", String::new()),
        ("the same, draining one", format!("--drain {}", old[0])),
    ] {
        let mut times = Samples::default();
        for _ in 0..ROUNDS {
            let started = Instant::now();
            lab.tool(&format!("rebalance --bootstrap-server {} {flags}", lab.address()))?;
            times.push_millis(started.elapsed());
        }
        trial.show(&format!("plan: {what}"), times, "ms").goal(Goal::Under(1000.0));
    }
    Ok(())
}
