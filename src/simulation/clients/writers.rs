//! Producers outside transactions.

use std::rc::Rc;

use futures_util::future::join_all;
use zurau_broker::coordinator::Producer;
use zurau_wire::ids::{Offset, ProducerEpoch, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use super::pause;
use crate::broker::Broker;
use crate::checks::Anomaly;
use crate::disk::{Batch, Content};
use crate::network::Straggling;
use crate::scheduler::random;
use crate::world::World;

/// Writes a batch with `acks=all`, and has the checks look at the acknowledgement.
pub async fn produce(
    world: &World,
    id: &TopicPartition,
    batch: Batch,
    straggling: Straggling,
) -> Result<Offset, ErrorCode> {
    let (partition, content) = (id.clone(), batch.content.clone());
    let append = async move |to: Rc<Broker>| to.produce(&partition, batch, None).await;
    let offset = world.insist(id, straggling, append).await?;
    world.note("write acknowledged", format_args!("{id} at {offset}: {content:?}"));
    if world
        .ledgers
        .committed(id)
        .get(offset.0 as usize)
        .and_then(Option::as_ref)
        .is_none_or(|it| it.content != content)
    {
        world.fail(Anomaly::Lost, format!("{id} does not hold {content:?} at {offset}"));
    }
    Ok(offset)
}

/// Keeps up to three batches in flight, and retries each until it is acknowledged.
pub async fn idempotent(world: Rc<World>, id: TopicPartition) {
    let producer = Producer { id: world.new_producer_id(), epoch: ProducerEpoch(0) };
    let mut acknowledged = 0;
    loop {
        let (is_last, end) = (world.is_healed.get(), acknowledged + random(1..=3) as i32);
        while acknowledged < end {
            let sends = (acknowledged..end).map(|sequence| {
                let batch = Batch::new(Content::Value(sequence as u64)).by(producer, sequence);
                produce(&world, &id, batch, Straggling::Possible)
            });
            let answers = join_all(sends).await;
            // A later batch may have overtaken the oldest, but the oldest can never be refused.
            if let Err(error) = answers[0] {
                return world.fail(Anomaly::Refused, format!("{id}: {error} at {acknowledged}"));
            }
            acknowledged += answers.iter().take_while(|answer| answer.is_ok()).count() as i32;
        }
        if is_last {
            return;
        }
        pause(250).await;
    }
}

/// Leaves records in the topic that comes and goes, and minds no failure.
pub async fn plain(world: Rc<World>) {
    while !world.is_healed.get() {
        let id = world.topics.scratch.partition(random(0..=1) as i32);
        let (partition, batch) = (id.clone(), Batch::new(Content::Value(world.unique())));
        let append = async move |to: Rc<Broker>| to.produce(&partition, batch, None).await;
        let _ = world.ask_leader(&id, Straggling::Possible, append).await;
        pause(200).await;
    }
}
