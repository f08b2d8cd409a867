//! A transactional producer that commits, aborts, walks away, and is fenced by rivals.

use std::collections::BTreeSet;
use std::rc::Rc;

use zurau_broker::coordinator::Producer;
use zurau_broker::group::{Caller, Committer};
use zurau_broker::transaction::{InitRequest, TransactionalId};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::Outcome;

use super::writers::produce;
use super::{members, pause};
use crate::broker::Broker;
use crate::checks::Anomaly;
use crate::disk::{Batch, Content};
use crate::network::Straggling::{Excluded, Possible};
use crate::scheduler::{chance, sleep};
use crate::world::World;

/// Its offset is the number of the last transaction that committed.
pub const OFFSETS_GROUP: &str = "pipeline";
const TIMEOUT_MS: i32 = 900;

/// What a producer knows of a transaction. It writes the transaction's number to both partitions of
/// `orders`, and commits it as an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transaction {
    NeverCommitted,
    CommitAsked,
    Committed,
}

fn name() -> TransactionalId {
    TransactionalId::new("till")
}

pub async fn work(world: Rc<World>) {
    loop {
        let Err(error) = run_producer(&world).await else { return };
        if error != ErrorCode::InvalidProducerEpoch {
            return world.fail(Anomaly::Refused, format!("a transaction got {error}"));
        }
        world.note("producer fenced", format_args!("{}", name()));
    }
}

/// Takes the transactional id, and so fences whoever held it.
pub async fn init(world: &World) -> Result<Producer, ErrorCode> {
    let fresh = Some(world.new_producer_id());
    let asked = InitRequest { timeout_ms: TIMEOUT_MS, current: None, fresh };
    let init = async move |to: Rc<Broker>| {
        to.transactions.ask(move |it, now, reply| it.init(&name(), asked, now, reply)).await
    };
    let producer = world.insist(&world.topics.transactions, Possible, init).await?;
    Ok(producer.expect("it was given a fresh id"))
}

async fn run_producer(world: &World) -> Result<(), ErrorCode> {
    let producer = init(world).await?;
    for sequence in 0.. {
        let is_last = world.is_healed.get();
        transact(world, producer, sequence).await?;
        if is_last {
            break;
        }
        pause(150).await;
    }
    Ok(())
}

async fn transact(world: &World, producer: Producer, sequence: i32) -> Result<(), ErrorCode> {
    let (topics, number) = (&world.topics, world.unique());
    let know = |state| world.history.borrow_mut().transactions.insert(number, state);
    know(Transaction::NeverCommitted);
    for partitions in [&topics.orders[..], std::slice::from_ref(&topics.offsets)] {
        let partitions = BTreeSet::from_iter(partitions.iter().cloned());
        let add = async move |to: Rc<Broker>| {
            // The real handler checks this too: a marker for an unknown partition is dropped.
            if partitions
                .iter()
                .any(|id| to.metadata.view().partition(&id.topic, id.partition).is_none())
            {
                return Err(ErrorCode::UnknownTopicOrPartition);
            }
            let slot = &to.transactions;
            slot.ask(move |it, now, reply| {
                it.add_partitions(&name(), producer, partitions, now.instant, now, reply)
            })
            .await
        };
        world.insist(&topics.transactions, Excluded, add).await?;
    }
    for id in &topics.orders {
        let batch = Batch::new(Content::Value(number)).by(producer, sequence).transactional();
        produce(world, id, batch, Excluded).await?;
    }
    let committer = move || Committer::Transaction(producer, Caller::non_member());
    members::commit(world, OFFSETS_GROUP, committer, &topics.orders[0], number).await?;

    if chance(8) && !world.is_healed.get() {
        sleep(2 * TIMEOUT_MS as u64).await;
    }
    let outcome = if chance(75) { Outcome::Commit } else { Outcome::Abort };
    if outcome == Outcome::Commit {
        know(Transaction::CommitAsked);
    }
    let end = async move |to: Rc<Broker>| {
        to.transactions
            .ask(move |it, now, reply| it.end(&name(), producer, outcome, now.instant, now, reply))
            .await
    };
    world.insist(&topics.transactions, Excluded, end).await?;
    world.note("transaction ended", format_args!("{number} by {outcome:?}"));
    if outcome == Outcome::Commit {
        know(Transaction::Committed);
    }
    Ok(())
}
