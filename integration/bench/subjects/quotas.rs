//! A throttled producer and consumer, beside a client without a quota.

use std::time::Duration;

use anyhow::Result;

use crate::Scale;
use crate::lab::{CLIENT, Lab};
use crate::replay::{self, Acks, FULL_BATCH, Script, Until};
use crate::report::{Goal, MB, judge, show};

const THROTTLED: &str = "throttled";
const QUOTA: u64 = 2 * MB;
const WITHIN_A_TENTH: Goal = Goal::Between(90.0, 110.0);

pub async fn measure(scale: Scale) -> Result<()> {
    let mut lab = Lab::start(1, "").await?;
    lab.tool(&format!(
        "configs --zookeeper {} --entity-type clients --entity-name {THROTTLED} --alter \
         --add-config producer_byte_rate={QUOTA},consumer_byte_rate={QUOTA}",
        lab.cluster.zookeeper_connect()
    ))?;
    let partitions = lab.new_topic(1).await?;
    lab.fill(&partitions, 2 * MB, Acks::Leader).await?;

    let (address, partition) = (lab.address(), &partitions[0]);
    let batch = [replay::random_batch(FULL_BATCH)];
    let producer = Script::produce(address, THROTTLED, partition, batch, Acks::Leader);
    let consumer = Script::fetch(address, THROTTLED, partition, [0], 64 << 10);
    let free = Script::fetch(address, CLIENT, partition, [0], 1 << 20);
    let lasting = |millis| Until::Elapsed(Duration::from_millis(scale.of(millis)));

    let alone = replay::play([free.clone()], lasting(3000)).await?;
    let (produced, consumed, beside) = tokio::try_join!(
        replay::play([producer], lasting(30_000)),
        replay::play([consumer], lasting(30_000)),
        replay::play([free], lasting(30_000)),
    )?;

    let of_quota = |rate: f64| 100.0 * rate / QUOTA as f64;
    let producing = of_quota(produced.per_second(produced.sent));
    let consuming = of_quota(consumed.per_second(consumed.received));
    judge("producer's rate, of its quota", producing, "%", WITHIN_A_TENTH);
    judge("consumer's rate, of its quota", consuming, "%", WITHIN_A_TENTH);
    show("a consumer without a quota, meanwhile", beside.received_mb_per_second(), "MB/s");
    show("  and alone", alone.received_mb_per_second(), "MB/s");
    Ok(())
}
