//! Other people's producers. On few cores they limit the rate, so the broker's CPU says more.

use std::fs::{self, File};
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use zurau_client::admin::{Admin, IsolationLevel, OffsetSpec};
use zurau_wire::ids::{TopicName, TopicPartition};

use crate::contender::kafka_home;
use crate::frames::{self, Acks, FULL_BATCH, VALUE_BYTES};
use crate::lab::{CONNECTIONS, Lab, run};
use crate::replay::{self, Until};
use crate::report::{GB, MB, Samples};
use crate::trial::Trial;

const SETTINGS: &str = "transaction.state.log.num.partitions=1\n";
const REPEATS: usize = 3;
const LIBRDKAFKA: [(&str, &str); 3] = [
    ("librdkafka", "acks=1"),
    ("librdkafka, idempotent", "enable.idempotence=true"),
    ("librdkafka, one transaction", "transactional.id=bench"),
];
const JAVA: [(&str, &str); 2] = [
    ("Java's producer", "acks=1"),
    ("Java's, a transaction each 100 ms", "acks=all --transaction-duration-ms 100"),
];

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, SETTINGS).await?;
    let partitions = lab.new_topic(CONNECTIONS).await?;
    for (records, seconds) in [(1, 8), (FULL_BATCH, 2)] {
        let scripts = lab.producers(&partitions, records, Acks::Leader);
        replay::play(scripts, Until::elapsed(trial.warm_up(seconds))).await?;
    }
    lab.delete_topic(&partitions[0].topic).await?;

    let (records, address) = (trial.of(3_000_000), lab.address().to_string());
    let lines = lab.directory().join("lines");
    let line = |_| frames::random_value().into_iter().chain([b'\n']);
    fs::write(
        &lines,
        (0..1000).flat_map(line).collect::<Vec<_>>().repeat(records as usize / 1000),
    )?;
    File::open(&lines)?.sync_all()?;
    for (what, setting) in LIBRDKAFKA {
        let kcat = |topic: &TopicName| {
            let mut kcat = Command::new("kcat");
            kcat.args(["-P", "-b", &address, "-t", topic, "-X", "batch.size=16384", "-X", setting]);
            kcat.args(["-X", "queue.buffering.max.messages=0", "-l"]).arg(&lines);
            kcat
        };
        time_client(trial, &mut lab, what, records, kcat).await?;
    }

    let Some(kafka) = kafka_home() else { return Ok(()) };
    for (what, settings) in JAVA {
        let perf_test = |topic: &TopicName| {
            let arguments = format!(
                "--topic {topic} --num-records {records} --record-size {VALUE_BYTES} \
                 --throughput -1 --producer-props bootstrap.servers={address} {settings}"
            );
            let mut script = Command::new(kafka.join("bin/kafka-producer-perf-test.sh"));
            script.args(arguments.split(' '));
            script.env("KAFKA_JMX_OPTS", "-Dcom.sun.management.jmxremote.host=127.0.0.1");
            script
        };
        time_client(trial, &mut lab, what, records, perf_test).await?;
    }
    Ok(())
}

/// Times the client's whole process. Only the records' values count as bytes.
async fn time_client(
    trial: &mut Trial,
    lab: &mut Lab,
    what: &str,
    records: u64,
    client: impl Fn(&TopicName) -> Command,
) -> Result<()> {
    let bytes = records * VALUE_BYTES as u64;
    let (mut rates, mut cpu) = (Samples::default(), Samples::default());
    for _ in 0..REPEATS {
        let partitions = lab.new_topic(CONNECTIONS).await?;
        lab.warm_page_cache(bytes)?;
        let (started, cpu_before) = (Instant::now(), lab.cpu_seconds()?);
        run(&mut client(&partitions[0].topic))?;
        rates.push(bytes as f64 / MB as f64 / started.elapsed().as_secs_f64());
        cpu.push((lab.cpu_seconds()? - cpu_before) * GB as f64 / bytes as f64);
        let stored = stored(lab, &partitions).await?;
        ensure!(stored >= records, "{what} stored {stored} of {records} records");
        lab.delete_topic(&partitions[0].topic).await?;
    }
    trial.show(what, rates, "MB/s");
    trial.show(&format!("  broker CPU, {what}"), cpu, "s/GB");
    Ok(())
}

/// Records and transaction markers.
async fn stored(lab: &Lab, partitions: &[TopicPartition]) -> Result<u64> {
    let latest = partitions.iter().map(|each| (each.clone(), OffsetSpec::Latest)).collect();
    let ends =
        Admin::new(lab.client()).list_offsets(&latest, IsolationLevel::ReadUncommitted).await?;
    Ok(ends.into_values().flatten().flatten().map(|end| end.0.cast_unsigned()).sum())
}
