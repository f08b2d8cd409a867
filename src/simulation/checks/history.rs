//! Compares what the clients were told with what the cluster holds in the end.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use bytes::Bytes;
use zurau_broker::group::{Generation, MemberId};
use zurau_wire::ids::TopicPartition;
use zurau_wire::record::Outcome;

use super::Anomaly;
use crate::clients::{GROUP, OFFSETS_GROUP, Transaction, committed_offset};
use crate::disk::{Batch, Content};
use crate::world::World;

#[derive(Default)]
pub struct History {
    pub transactions: BTreeMap<u64, Transaction>,
    /// The last offsets that the group's members were told are stored.
    pub offsets: BTreeMap<TopicPartition, u64>,
    pub plans: BTreeMap<(Generation, MemberId), Bytes>,
}

pub async fn history(world: &World) {
    let History { transactions, offsets, .. } = world.history.take();
    let orders = &world.topics.orders;
    let [seen, also_seen] =
        orders.each_ref().map(|id| read_committed(&world.ledgers.committed(id)));
    if seen != also_seen {
        world.fail(Anomaly::Torn, format!("one partition has {seen:?}, the other {also_seen:?}"));
    }
    for (number, known) in transactions {
        let is_seen = seen.contains(&number);
        if known != Transaction::CommitAsked && is_seen != (known == Transaction::Committed) {
            world.fail(Anomaly::Torn, format!("{number} is {known:?}, and {seen:?} are seen"));
        }
    }
    let stored = committed_offset(world, OFFSETS_GROUP, &orders[0]).await;
    if stored != seen.last().copied() {
        world.fail(Anomaly::Torn, format!("the offset is {stored:?}, and {seen:?} are seen"));
    }
    for (id, acknowledged) in offsets {
        let stored = committed_offset(world, GROUP, &id).await;
        if stored < Some(acknowledged) {
            world.fail(Anomaly::WrongGroupOffset, format!("{id}: {stored:?} for {acknowledged}"));
        }
    }
}

/// The numbers of the transactions that a marker commits.
fn read_committed(batches: &[Option<Rc<Batch>>]) -> BTreeSet<u64> {
    let (mut open, mut seen) = (BTreeMap::<_, Vec<u64>>::new(), BTreeSet::new());
    for batch in batches.iter().flatten().filter(|batch| batch.header.is_transactional) {
        let pending = open.entry(batch.header.producer_id).or_default();
        match batch.content {
            Content::Value(number) => pending.push(number),
            Content::Marker(marker) if marker.outcome == Outcome::Commit => {
                seen.extend(pending.drain(..));
            }
            _ => pending.clear(),
        }
    }
    seen
}
