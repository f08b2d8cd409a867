//! The end of one replica's log, looked at several times a second while somebody watches.

use std::ops::{ControlFlow, Range};
use std::time::Duration;

use serde::Serialize;
use tokio::time::{Instant, sleep};
use zurau_client::admin::{Isolation, Position};
use zurau_wire::ids::{BrokerId, Offset, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use super::{Contact, Observer, Shown, rest};

const RECORDS_SHOWN: i64 = 24;
const PREVIEW_BYTES: usize = 120;
const FETCH_BYTES: i32 = 128 << 10;
const BETWEEN_LOOKS: Duration = Duration::from_millis(120);

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ReplicaView {
    pub log_start: Offset,
    pub last_stable: Offset,
    pub high_watermark: Offset,
    pub log_end: Offset,
    /// Whether it acts as the leader, whatever ZooKeeper says.
    leads: bool,
    /// Those before `read_until` that are not among the `records` have been compacted away.
    read_until: Offset,
    pub records: Vec<Shown>,
}

impl Contact {
    pub async fn replica(&self, partition: &TopicPartition) -> anyhow::Result<ReplicaView> {
        let Range { start: log_start, end: log_end } = self.span(partition).await?;
        let from = log_start.max(log_end - RECORDS_SHOWN).min(log_end);
        let (mut records, mut read_until, mut budget) = (Vec::new(), from, FETCH_BYTES);
        // A fetch ends with its segment.
        let chunk = loop {
            let chunk = self.read(partition, read_until, budget).await?;
            budget -= i32::try_from(chunk.bytes.len())?;
            read_until = chunk.visit(|batch, record| {
                if record.offset >= from + 2 * RECORDS_SHOWN {
                    return ControlFlow::Break(());
                }
                records.push(Shown::new(batch, record, PREVIEW_BYTES));
                ControlFlow::Continue(())
            })?;
            if read_until >= log_end || budget <= 0 || chunk.bytes.is_empty() {
                break chunk;
            }
        };

        let (positions, isolation) =
            ([(partition.clone(), Position::Earliest)].into(), Isolation::ReadUncommitted);
        let as_consumer = self.admin.list_offsets_at(self.id, positions, isolation, BrokerId::NONE);
        let refusal = as_consumer.await?.remove(partition).and_then(Result::err);
        Ok(ReplicaView {
            log_start,
            last_stable: chunk.last_stable,
            high_watermark: chunk.high_watermark,
            log_end: log_end.max(read_until).max(chunk.high_watermark),
            leads: refusal.is_none_or(|code| code == ErrorCode::OffsetNotAvailable),
            read_until,
            records,
        })
    }
}

impl Observer {
    /// Waits until a replica can be seen, and differs from what was `known`.
    pub async fn next_view(
        &self,
        broker: BrokerId,
        partition: &TopicPartition,
        known: Option<&ReplicaView>,
    ) -> ReplicaView {
        let mut began = Instant::now();
        loop {
            if known.is_some() {
                rest(BETWEEN_LOOKS, began).await;
            }
            began = Instant::now();
            match async { self.contact(broker)?.replica(partition).await }.await {
                Ok(view) if known != Some(&view) => return view,
                Ok(_) => {}
                // The time spent waiting for a silent broker is no measure of its work.
                Err(_) => {
                    sleep(BETWEEN_LOOKS).await;
                    began = Instant::now();
                }
            }
        }
    }
}
