//! Records one partition's replicas, what they have truncated, and where groups have committed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use zurau_wire::clock::now_ms;
use zurau_wire::ids::{BrokerId, LeaderEpoch, Offset, TopicPartition};

use super::Pace;
use crate::console::observer::RecordView;
use crate::console::recording::{Recording, Weight};
use crate::console::{Observer, until};

const BETWEEN_LOOKS: Duration = Duration::from_millis(120);
const DISCARDED_KEPT: usize = 100;
const GROUPS_SHOWN: usize = 2;

/// A value in the recording, which is removed when nobody keeps it up any more.
struct Recorded {
    recording: Arc<Recording>,
    name: &'static str,
    key: String,
}

impl Recorded {
    fn set(&self, value: Value) {
        self.recording.set_at(self.name, &self.key, Weight::Traffic, now_ms(), value);
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        self.set(Value::Null);
    }
}

/// The page finds the parts `commits` by `orders-0` or `orders-0@44`, and `replica` by the same
/// with `/BROKER` after it.
pub fn record(observer: &Arc<Observer>, id: TopicPartition, around: Option<Offset>) -> JoinSet<()> {
    let key = around.map_or_else(|| id.to_string(), |offset| format!("{id}@{offset}"));
    let mut tasks = JoinSet::new();
    tasks.spawn(record_commits(observer.clone(), id.clone(), key.clone()));
    let observer = observer.clone();
    let start_polling = move || poll_assigned(observer.clone(), id.clone(), around, key.clone());
    // The first pollers are made here, so that a lesson which settles at once waits for them.
    let first = start_polling();
    tasks.spawn(async move {
        first.await;
        loop {
            start_polling().await;
        }
    });
    tasks
}

/// Polls each replica apart, so that a silent broker delays no other, until the assignment changes.
fn poll_assigned(
    observer: Arc<Observer>,
    id: TopicPartition,
    around: Option<Offset>,
    key: String,
) -> impl Future<Output = ()> {
    let assigned = observer.layout().partition(&id).map(|it| it.replicas.clone());
    let paces = assigned.iter().flatten().map(|&broker| (broker, observer.pace())).collect_vec();
    async move {
        let pollers = paces.into_iter().map(|(broker, pace)| {
            let (recording, key) = (observer.recording.clone(), format!("{key}/{broker}"));
            poll(&observer, broker, &id, around, pace, Recorded { recording, name: "replica", key })
        });
        let pollers = join_all(pollers.collect_vec());
        let reassigned = until(&observer.layout, |layout| {
            (layout.partition(&id).map(|it| &it.replicas) != assigned.as_ref()).then_some(())
        });
        tokio::select! {
            () = reassigned => {}
            _ = pollers, if assigned.as_ref().is_some_and(|all| !all.is_empty()) => {}
        }
    }
}

async fn poll(
    observer: &Observer,
    broker: BrokerId,
    id: &TopicPartition,
    around: Option<Offset>,
    mut pace: Pace,
    recorded: Recorded,
) {
    // The last known log end is all there is to show of a broker that is down.
    let log_end = {
        let stats = observer.stats.borrow();
        stats.brokers.get(&broker).and_then(|it| it.log_ends.get(id).copied())
    };
    let (mut known, mut losses) =
        (json!({"broker": broker, "log_end": log_end}), Losses::default());
    recorded.set(known.clone());
    loop {
        let view = async { observer.broker_client(broker)?.replica_around(id, around).await }.await;
        if let Ok(view) = &view {
            let place = |record: &RecordView| (record.offset, record.epoch);
            losses.take(&view.records, place, view.read_until, view.log_end);
            let discarded = losses.discarded.values().collect_vec();
            known = json!({"broker": broker, "view": view, "discarded": discarded});
        }
        recorded.set(known.clone());
        pace.pause(BETWEEN_LOOKS, view.is_ok()).await;
    }
}

async fn record_commits(observer: Arc<Observer>, id: TopicPartition, key: String) {
    let recorded = Recorded { recording: observer.recording.clone(), name: "commits", key };
    until(&observer.groups, |groups| {
        let commits = groups.known.iter().filter_map(|(name, group)| {
            Some((name, group.partitions.iter().find(|it| it.partition == id)?.committed?))
        });
        recorded.set(json!(commits.take(GROUPS_SHOWN).collect_vec()));
        None
    })
    .await
}

/// Tells from one look at a replica and the next what it has truncated.
struct Losses<Record> {
    /// The records of the last look, and the earlier ones that it did not read as far as.
    held: Vec<Record>,
    /// The records that the replica has been seen to hold, and has since cut off its log.
    discarded: BTreeMap<Offset, Record>,
}

impl<Record> Default for Losses<Record> {
    fn default() -> Self {
        Self { held: Vec::new(), discarded: BTreeMap::new() }
    }
}

impl<Record: Clone> Losses<Record> {
    fn take(
        &mut self,
        records: &[Record],
        place: impl Fn(&Record) -> (Offset, LeaderEpoch),
        read_until: Offset,
        log_end: Offset,
    ) {
        let epochs: BTreeMap<_, _> = records.iter().map(&place).collect();
        for record in std::mem::replace(&mut self.held, records.to_vec()) {
            let (offset, epoch) = place(&record);
            if offset >= log_end || epochs.get(&offset).is_some_and(|&now| now != epoch) {
                self.discarded.insert(offset, record);
            } else if offset >= read_until {
                self.held.push(record);
            }
        }
        // A replica that has lost its disk copies the same records again.
        self.discarded.retain(|offset, record| {
            epochs.get(offset) != Some(&place(record).1) || *offset >= log_end
        });
        while self.discarded.len() > DISCARDED_KEPT {
            self.discarded.pop_first();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A look is each record's epoch and the log's end, which is asked for before the records.
    #[test]
    fn a_truncation_is_shown_whole_whenever_the_replica_is_looked_at() {
        let midway =
            [("000000000", 9), ("00000", 5), ("00000", 9), ("000001", 9), ("0000011", 9)].map(Some);
        for midway in midway.into_iter().chain([None]) {
            let mut losses = Losses::default();
            for (epochs, end) in
                [Some(("000000000", 9)), midway, Some(("0000011", 7))].iter().flatten()
            {
                let epochs = epochs.bytes().map(|digit| LeaderEpoch((digit - b'0').into()));
                let records = (0..).map(Offset).zip(epochs).collect_vec();
                losses.take(&records, |&it| it, Offset(records.len() as i64), Offset(*end));
            }
            let cut = (5..9).map(|offset| (Offset(offset), LeaderEpoch(0))).collect_vec();
            assert_eq!(losses.discarded.into_values().collect_vec(), cut, "{midway:?}");
        }
    }

    #[test]
    fn a_record_that_is_copied_again_is_no_longer_shown_as_lost() {
        let (mut losses, record) = (Losses::default(), (Offset(0), LeaderEpoch(0)));
        let lost = [&[record][..], &[], &[record]].map(|records| {
            let end = Offset(records.len() as i64);
            losses.take(records, |&it| it, end, end);
            losses.discarded.len()
        });
        assert_eq!(lost, [0, 1, 0]);
    }
}
