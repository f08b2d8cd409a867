//! What it costs to write and to read a log of many segments, beside one of a tenth as many.

use std::fs;

use anyhow::{Result, ensure};
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use zurau_client::{Connection, ConnectionOptions};
use zurau_wire::ids::TopicPartition;
use zurau_wire::protocol::{self, Wire, since};
use zurau_wire::record::BatchHeader;

use crate::frames::Acks;
use crate::lab::{CLIENT, Lab, WAIT_LIMIT};
use crate::replay::{self, Until};
use crate::report::{Goal, Samples};
use crate::trial::Trial;

/// No log is flushed, because that would be counted in a later log's round.
const SETTINGS: &str = "log.segment.bytes=1024\nzurau.flush.dirty.expire.ms=3600000\n";
/// A batch of this many records fills a segment.
const RECORDS: u64 = 8;
const ROUNDS: usize = 3;
const READ_COMMITTED: i8 = 1;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, SETTINGS).await?;
    let counts = [2_000, 20_000].map(|count| trial.of(count));
    let (mut writing, mut reading): ([Samples; 2], [Samples; 2]) = Default::default();
    // No topic is deleted, because ext4 is slow to make files where others have just gone.
    for _ in 0..ROUNDS {
        for (size, segments) in counts.into_iter().enumerate() {
            let partition = lab.new_topic(1).await?.remove(0);
            writing[size].push(write(&lab, &partition, segments).await?);
            reading[size].push(read(&lab, &partition, segments).await?);
        }
    }
    for (what, [few, many]) in [("writing", writing), ("reading", reading)] {
        let growth = many.over(&few);
        trial.show(&format!("{what} {} segments, broker CPU", counts[0]), few, "s");
        trial.show(&format!("  {} segments", counts[1]), many, "s");
        trial.show("  growth", growth, "times").goal(Goal::Under(12.0));
    }
    Ok(())
}

/// Returns the broker's CPU seconds.
async fn write(lab: &Lab, partition: &TopicPartition, segments: u64) -> Result<f64> {
    let producers = lab.producers(std::slice::from_ref(partition), RECORDS, Acks::Leader);
    let before = lab.cpu_seconds()?;
    replay::play(producers, Until::requests(segments)).await?;
    let spent = lab.cpu_seconds()? - before;

    let files = fs::read_dir(lab.cluster.brokers[0].log_dir().join(partition.to_string()))?;
    let made = files.flatten().filter(|it| it.path().extension() == Some("log".as_ref())).count();
    ensure!(made as u64 == segments, "the log has {made} segments in place of {segments}");
    Ok(spent)
}

/// Reads only committed records, as librdkafka does by default. Returns the broker's CPU seconds.
async fn read(lab: &Lab, partition: &TopicPartition, segments: u64) -> Result<f64> {
    let options = ConnectionOptions::new(CLIENT, WAIT_LIMIT);
    let mut broker = Connection::open(lab.address(), &options).await?;
    let before = lab.cpu_seconds()?;
    for offset in (0..segments).map(|segment| (segment * RECORDS).cast_signed()) {
        let wanted =
            FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(1 << 20);
        let topic = FetchTopic::default().with_topic(partition.topic.wire());
        let request = FetchRequest::default()
            .with_isolation_level(READ_COMMITTED)
            .with_topics(vec![topic.with_partitions(vec![wanted])]);
        let response = broker.call_at(since::FETCH_TOPIC_IDS - 1, &request).await?;
        let answer = &response.responses[0].partitions[0];
        protocol::outcome(answer.error_code)?;
        let first = BatchHeader::parse(answer.records.as_deref().unwrap_or_default())?;
        ensure!(first.base_offset.0 == offset, "offset {offset} was not served");
    }
    Ok(lab.cpu_seconds()? - before)
}
