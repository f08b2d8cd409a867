//! Other people's producers. On few cores they limit the rate, so the broker's CPU says more.

use std::fs::{self, File};
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use zurau_wire::ids::TopicName;

use super::{ROUNDS, SharedBroker};
use crate::contender::kafka_home;
use crate::frames::{self, VALUE_BYTES};
use crate::lab::{CONNECTIONS, Lab, run};
use crate::report::{GB, MB, Row, Samples};
use crate::trial::Trial;

const RECORDS: u64 = 3_000_000;
/// For the rows that have no goal of their own.
const FEW_ROUNDS: usize = 3;
const LIBRDKAFKA: [(&str, &str); 2] = [
    ("librdkafka, idempotent", "enable.idempotence=true"),
    ("librdkafka, one transaction", "transactional.id=bench"),
];
const JAVA: [(&str, &str); 2] = [
    ("Java's producer", "acks=1"),
    ("Java's, a transaction each 100 ms", "acks=all --transaction-duration-ms 100"),
];

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut shared = SharedBroker::take(trial).await?;
    measure_librdkafka(trial, &mut shared.lab).await?;
    measure_java(trial, &mut shared.lab).await?;
    trial.shared = Some(shared);
    Ok(())
}

async fn measure_librdkafka(trial: &mut Trial, lab: &mut Lab) -> Result<()> {
    let (address, lines) = (lab.address().to_string(), lab.directory().join("lines"));
    let line = |_| frames::random_value().into_iter().chain([b'\n']);
    let thousand: Vec<_> = (0..1000).flat_map(line).collect();
    fs::write(&lines, thousand.repeat(trial.of(RECORDS) as usize / 1000))?;
    File::open(&lines)?.sync_all()?;
    let kcat = |topic: &TopicName, setting| {
        let mut kcat = Command::new("kcat");
        kcat.args(["-P", "-b", &address, "-t", topic, "-X", "batch.size=16384", "-X", setting]);
        // Its commit waits for all queued records, and by default gives up after 5 s.
        kcat.args(["-m", "60", "-X", "queue.buffering.max.messages=0", "-l"]).arg(&lines);
        kcat
    };
    show_client(trial, lab, "librdkafka", ROUNDS, |to| kcat(to, "acks=1")).await?.beats_3_9(5.0);
    for (what, setting) in LIBRDKAFKA {
        show_client(trial, lab, what, FEW_ROUNDS, |to| kcat(to, setting)).await?;
    }
    Ok(fs::remove_file(&lines)?)
}

async fn measure_java(trial: &mut Trial, lab: &mut Lab) -> Result<()> {
    let Some(kafka) = kafka_home() else { return Ok(()) };
    let (records, address) = (trial.of(RECORDS), lab.address().to_string());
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
        show_client(trial, lab, what, FEW_ROUNDS, perf_test).await?;
    }
    Ok(())
}

/// Returns the row of the broker's CPU.
async fn show_client<'a>(
    trial: &'a mut Trial,
    lab: &mut Lab,
    what: &str,
    rounds: usize,
    client: impl Fn(&TopicName) -> Command,
) -> Result<&'a mut Row> {
    let records = trial.of(RECORDS);
    trial.warm_until_steady(5, async || Ok(time_client(lab, records, &client).await?.0)).await?;
    let (mut rates, mut cpu) = (Samples::default(), Samples::default());
    for _ in 0..rounds {
        trial.pass_turn().await;
        let (mb_per_second, cpu_per_gb) = time_client(lab, records, &client).await?;
        rates.push(mb_per_second);
        cpu.push(cpu_per_gb);
    }
    trial.show(what, rates, "MB/s");
    Ok(trial.show("  broker CPU", cpu, "s/GB"))
}

/// MB/s over the client's whole process, and the broker's CPU s/GB. Only values count as bytes.
async fn time_client(
    lab: &mut Lab,
    records: u64,
    client: impl Fn(&TopicName) -> Command,
) -> Result<(f64, f64)> {
    let bytes = records * VALUE_BYTES as u64;
    let partitions = lab.new_topic(CONNECTIONS).await?;
    lab.warm_page_cache(bytes)?;
    let (started, cpu_before) = (Instant::now(), lab.cpu_seconds()?);
    run(&mut client(&partitions[0].topic))?;
    let (seconds, cpu) = (started.elapsed().as_secs_f64(), lab.cpu_seconds()? - cpu_before);
    let stored = lab.stored(&partitions).await?;
    ensure!(stored >= records, "the client stored {stored} of {records} records");
    lab.delete_topic(&partitions[0].topic).await?;
    Ok((bytes as f64 / MB as f64 / seconds, cpu * GB as f64 / bytes as f64))
}
