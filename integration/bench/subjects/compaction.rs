//! The cleaner's time and memory, on a log and on one ten times as long.

use std::fs;
use std::time::Instant;

use anyhow::{Result, ensure};
use bytes::Bytes;
use zurau_wire::clock::now_ms;
use zurau_wire::ids::TopicPartition;
use zurau_wire::record::{BatchBuilder, Compression};

use crate::frames::{Acks, Script, VALUE_BYTES};
use crate::lab::{CLIENT, Lab, eventually};
use crate::replay::{self, Until};
use crate::report::{Goal, MB, Samples};
use crate::trial::Trial;
use crate::usage;

const RECORDS_PER_BATCH: u64 = 100;
const VERSIONS_PER_KEY: u64 = 10;
const KEY_MAP_MB: u64 = 40;
const REPEATS: usize = 3;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let (few, many) = (trial.of(1_000_000), trial.of(10_000_000));
    let (mut short, mut long, mut most_mb) = (Samples::default(), Samples::default(), 0f64);
    for _ in 0..REPEATS {
        for (records, times) in [(few, &mut short), (many, &mut long)] {
            most_mb = most_mb.max(compact(trial, records, times).await?);
        }
    }
    let growth = long.median() / short.median();
    trial.show(&format!("compacting {few} records"), short, "ms");
    trial.show(&format!("compacting {many} records"), long, "ms");
    trial.show("  ratio", growth, "times").goal(Goal::Under(12.0));
    trial
        .show("  anonymous memory taken meanwhile", most_mb, "MB")
        .goal(Goal::Under(KEY_MAP_MB as f64));
    Ok(())
}

/// Adds the time taken to `times`, and returns by how many MB the broker grew at most.
async fn compact(trial: &Trial, records: u64, times: &mut Samples) -> Result<f64> {
    let key_map = KEY_MAP_MB * MB;
    // The end of a pass shows in the next checkpoint.
    let settings = format!(
        "log.cleaner.backoff.ms=1\nlog.cleaner.dedupe.buffer.size={key_map}\n\
         replica.high.watermark.checkpoint.interval.ms=10\n"
    );
    let mut lab = trial.lab(1, &settings).await?;
    let partition = lab.new_topic(1).await?.remove(0);
    let batches = records / RECORDS_PER_BATCH;
    let written = append(&lab, &partition, batches / VERSIONS_PER_KEY, batches).await?;

    // The cleaner leaves the active segment alone, so one more batch must start a new one.
    let configure = |setting| {
        let topic = format!("--entity-type topics --entity-name {}", partition.topic);
        let zookeeper = lab.cluster.zookeeper_connect();
        lab.tool(&format!("configs --zookeeper {zookeeper} {topic} --alter --add-config {setting}"))
    };
    let log_dir = lab.cluster.brokers[0].log_dir();
    let folder = log_dir.join(partition.to_string());
    configure("segment.ms=1")?;
    let mut active = records - RECORDS_PER_BATCH;
    eventually("a new segment", async || {
        append(&lab, &partition, 1, 1).await?;
        active += RECORDS_PER_BATCH;
        Ok(folder.join(format!("{active:020}.log")).exists())
    })
    .await?;

    let before_mb = usage::anonymous_mb(lab.pid()?)?;
    configure("cleanup.policy=compact")?;
    let started = Instant::now();
    let done = format!("{} 0 {active}", partition.topic);
    let cleaned = eventually("the cleaner", async || {
        let checkpoint = fs::read_to_string(log_dir.join("cleaner-offset-checkpoint"));
        Ok(checkpoint.is_ok_and(|text| text.lines().any(|line| line == done)))
    });
    let ((), peak_mb) = usage::peak_mb_during(lab.pid()?, cleaned).await?;
    times.push_millis(started.elapsed());

    let files = fs::read_dir(folder)?.flatten();
    let segments = files.filter(|file| file.path().extension().is_some_and(|it| it == "log"));
    let left: u64 = segments.flat_map(|file| file.metadata()).map(|file| file.len()).sum();
    ensure!(left < 2 * written / VERSIONS_PER_KEY, "{left} of {written} bytes are left");
    Ok(peak_mb - before_mb)
}

/// Sends `batches` batches, cycling through `distinct` that share no key. Returns their bytes.
async fn append(lab: &Lab, partition: &TopicPartition, distinct: u64, batches: u64) -> Result<u64> {
    let keyed = (0..distinct).map(keyed_batch);
    let script =
        Script::produce(lab.address(), lab.versions, CLIENT, partition, keyed, Acks::Leader);
    Ok(replay::play([script], Until::requests(batches)).await?.sent)
}

fn keyed_batch(number: u64) -> Bytes {
    let (mut builder, now) = (BatchBuilder::new(Compression::None), now_ms());
    for key in number * RECORDS_PER_BATCH..(number + 1) * RECORDS_PER_BATCH {
        builder.push(now, Some(&key.to_be_bytes()), Some(&[0; VALUE_BYTES]));
    }
    builder.finish()
}
