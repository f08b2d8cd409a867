//! A throttled producer and consumer, beside a client without a quota.

use anyhow::Result;
use zurau_wire::record::Compression;

use crate::frames::{self, Acks, FULL_BATCH, Script};
use crate::lab::CLIENT;
use crate::replay::{self, Until};
use crate::report::{Goal, MB};
use crate::trial::Trial;

const THROTTLED: &str = "throttled";
const QUOTA: u64 = 2 * MB;
const WITHIN_A_TENTH: Goal = Goal::Between(90.0, 110.0);

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, "").await?;
    lab.tool(&format!(
        "configs --zookeeper {} --entity-type clients --entity-name {THROTTLED} --alter \
         --add-config producer_byte_rate={QUOTA},consumer_byte_rate={QUOTA}",
        lab.cluster.zookeeper_connect()
    ))?;
    let partitions = lab.new_topic(1).await?;
    lab.fill(&partitions, 2 * MB, Acks::Leader).await?;

    let (address, partition) = (lab.address(), &partitions[0]);
    let batch = [frames::random_batch(FULL_BATCH, Compression::None)];
    let producer =
        Script::produce(address, lab.versions, THROTTLED, partition, batch, Acks::Leader);
    let consumer = Script::fetch(address, lab.versions, THROTTLED, partition, [0], 64 << 10);
    let free = Script::fetch(address, lab.versions, CLIENT, partition, [0], 1 << 20);
    let lasting = |seconds| Until::elapsed(trial.seconds(seconds));

    let alone = replay::play([free.clone()], lasting(3)).await?;
    let (produced, consumed, beside) = tokio::try_join!(
        replay::play([producer], lasting(30)),
        replay::play([consumer], lasting(30)),
        replay::play([free], lasting(30)),
    )?;

    let of_quota = |rate: f64| 100.0 * rate / QUOTA as f64;
    let producing = of_quota(produced.per_second(produced.sent));
    let consuming = of_quota(consumed.per_second(consumed.received));
    trial.show("producer's rate, of its quota", producing, "%").goal(WITHIN_A_TENTH);
    trial.show("consumer's rate, of its quota", consuming, "%").goal(WITHIN_A_TENTH);
    trial.show("a consumer without a quota, meanwhile", beside.received_mb_per_second(), "MB/s");
    trial.show("  and alone", alone.received_mb_per_second(), "MB/s");
    Ok(())
}
