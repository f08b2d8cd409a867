//! The coordinator of the transactional ids in one partition of `__transaction_state`.
//!
//! `rules.rs` has the states of one id. The events are InitProducerId, AddPartitionsToTxn, EndTxn,
//! verifications, the results of writes and markers, and the checks for timeouts and expiry. The
//! invariants:
//!
//! - An id has at most one write in flight, and its state changes only when that is committed.
//! - No marker is sent before PrepareCommit or PrepareAbort is committed.
//! - Every prepared transaction has one [`Completion`], which retries until it is complete.
//! - A request that waits for a completion is judged when that ends, as if it had arrived then.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use itertools::Itertools;
use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::{ProducerId, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::Outcome;

use super::decision::{Decision, FenceCause};
use super::rules::{Init, InitRequest, Transaction};
use super::{State, StateRecord, TransactionRecord, TransactionalId, Verification};
use crate::coordinator::{
    Coordinator, Deadlines, Effect, Entry, Now, Outbox, Producer, Reply, is_too_large,
    tombstone_batches, write_error,
};

/// The pause after a failed step of a [`Completion`] doubles, from the first value to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(500);
/// Markers fail whenever a leader moves, so only this many failures, about ten seconds' worth, are
/// logged as a warning.
const FAILURES_TO_WARN: u32 = 25;
/// How long a producer's next transaction waits for its last one to complete. Its connection serves
/// nothing else meanwhile.
pub(super) const MAX_WAIT: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct TransactionSettings {
    pub timeout_check_interval: Duration,
    pub id_expiration_ms: i64,
    pub expiration_check_interval: Duration,
}

impl TransactionSettings {
    pub fn new(settings: &Settings) -> Self {
        Self {
            timeout_check_interval: settings
                .millis(keys::TRANSACTION_ABORT_TIMED_OUT_TRANSACTION_CLEANUP_INTERVAL_MS),
            id_expiration_ms: settings.get(keys::TRANSACTIONAL_ID_EXPIRATION_MS).into(),
            expiration_check_interval: settings
                .millis(keys::TRANSACTION_REMOVE_EXPIRED_TRANSACTION_CLEANUP_INTERVAL_MS),
        }
    }
}

pub struct TransactionCoordinator {
    settings: TransactionSettings,
    transactions: BTreeMap<TransactionalId, Transaction>,
    /// Has an entry for each transaction in a Prepare state. Each either has one step under way or
    /// waits in `retries`, so the transaction completes exactly once.
    completions: BTreeMap<TransactionalId, Completion>,
    retries: Deadlines<TransactionalId>,
    /// Has an entry for each completion with a [`WaitingAdd`].
    waits: Deadlines<TransactionalId>,
    next_timeout_check: Instant,
    next_expiration_check: Instant,
    outbox: Outbox<Self, AfterWrite>,
}

struct Completion {
    outcome: Outcome,
    /// False if the Prepare record was loaded from the log, whose tail may not have reached the
    /// followers. It is then written again first, so that no marker carries a losable outcome.
    is_committed: bool,
    unmarked: BTreeSet<TopicPartition>,
    failures: u32,
    waiting: Option<WaitingAdd>,
}

/// The AddPartitionsToTxn that begins the producer's next transaction. It usually arrives before
/// the markers are written, and on CONCURRENT_TRANSACTIONS its client would pause for 20 ms.
struct WaitingAdd {
    producer: Producer,
    partitions: BTreeSet<TopicPartition>,
    connected_at: Instant,
    reply: Reply<()>,
}

/// One attempt to write a transaction's marker into these partitions. Its results are expected in
/// [`TransactionCoordinator::markers_answered`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Markers {
    pub id: TransactionalId,
    pub producer: Producer,
    pub outcome: Outcome,
    pub partitions: Vec<TopicPartition>,
}

/// What to do once a write has succeeded or failed.
enum AfterWrite {
    Nothing,
    Answer(Reply<()>),
    /// Answers InitProducerId.
    Start {
        bumped_from: Option<Producer>,
        reply: Reply<()>,
    },
    /// A step of an [`Completion`], to be taken again if it fails.
    Retry,
}

impl TransactionCoordinator {
    /// Handles InitProducerId. The answer `None` tells the caller to allocate a producer id, and to
    /// call again with it as `fresh`.
    pub fn init(
        &mut self,
        id: &TransactionalId,
        asked: InitRequest,
        now: Now,
        reply: Reply<Option<Producer>>,
    ) {
        if !self.transactions.contains_key(id) {
            let Some(fresh) = asked.fresh else { return reply.send(Ok(None)) };
            self.transactions.insert(id.clone(), Transaction::unused(fresh, now.timestamp));
        }
        match self.transactions[id].init(asked, now.timestamp) {
            Err(error) => reply.send(Err(error)),
            Ok(Init::NeedsProducerId) => reply.send(Ok(None)),
            Ok(Init::Store(next)) => {
                let producer = next.producer();
                let reply = Reply::new(move |result| reply.send(result.map(|()| Some(producer))));
                self.store(id, next, AfterWrite::Start { bumped_from: asked.current, reply });
            }
            Ok(Init::Fence) => {
                let ask_again = Err(ErrorCode::ConcurrentTransactions);
                let reply = Reply::new(move |result| reply.send(result.and(ask_again)));
                self.fence(id, FenceCause::Replaced, AfterWrite::Answer(reply), now);
            }
        }
    }

    pub fn add_partitions(
        &mut self,
        id: &TransactionalId,
        producer: Producer,
        partitions: BTreeSet<TopicPartition>,
        connected_at: Instant,
        now: Now,
        reply: Reply<()>,
    ) {
        if self.completions.contains_key(id) && self.transactions[id].stored.producer() == producer
        {
            self.refuse_waiting(id);
            let completion = self.completions.get_mut(id).expect("it was just found");
            completion.waiting = Some(WaitingAdd { producer, partitions, connected_at, reply });
            return self.waits.set(id, now.instant + MAX_WAIT);
        }
        self.change(id, connected_at, reply, |it| it.add(producer, partitions, now.timestamp));
    }

    fn refuse_waiting(&mut self, id: &TransactionalId) {
        if let Some(add) = self.completions.get_mut(id).and_then(|it| it.waiting.take()) {
            add.reply.send(Err(ErrorCode::ConcurrentTransactions));
        }
    }

    /// Tells a leader whether the partitions are in the producer's open transaction.
    pub fn verify(&mut self, asked: &Verification, reply: Reply<()>) {
        let transaction =
            self.transactions.get(&asked.id).ok_or(ErrorCode::InvalidProducerIdMapping);
        let Err(refusal) = transaction.and_then(|it| it.verify(asked.producer, &asked.partitions))
        else {
            return reply.send(Ok(()));
        };
        // A coordinator that has been replaced, and does not know yet, would refuse a sound write
        // for good. It cannot commit anything, so the refusal waits for a write that changes
        // nothing: a tombstone for the empty id, which no producer may have.
        let reply = Reply::new(move |result| reply.send(result.and(Err(refusal))));
        let nothing = StateRecord { id: TransactionalId::default(), value: None };
        self.write(vec![nothing], AfterWrite::Answer(reply));
    }

    /// EndTxn. It is answered once the outcome is stored, and the markers follow.
    pub fn end(
        &mut self,
        id: &TransactionalId,
        producer: Producer,
        outcome: Outcome,
        connected_at: Instant,
        now: Now,
        reply: Reply<()>,
    ) {
        self.change(id, connected_at, reply, |it| it.end(producer, outcome, now.timestamp));
    }

    /// A transaction that is ending has only the partitions that still lack its marker.
    pub fn describe(&self, id: &TransactionalId) -> Option<TransactionRecord> {
        let stored = &self.transactions.get(id)?.stored;
        let partitions = self.completions.get(id).map_or(&stored.partitions, |it| &it.unmarked);
        Some(TransactionRecord { partitions: partitions.clone(), ..*stored })
    }

    pub fn list(
        &self,
        is_wanted: &dyn Fn(&TransactionRecord) -> bool,
    ) -> Vec<(TransactionalId, ProducerId, State)> {
        let wanted = self.transactions.iter().filter(|(_, it)| is_wanted(&it.stored));
        wanted.map(|(id, it)| (id.clone(), it.stored.producer_id, it.stored.state)).collect()
    }

    /// Takes the results of a [`Markers`] task. A partition that failed or has no result is
    /// retried.
    pub fn markers_answered(
        &mut self,
        id: &TransactionalId,
        results: Vec<(TopicPartition, Result<(), ErrorCode>)>,
        now: Now,
    ) {
        let Some(completion) = self.completions.get_mut(id) else { return };
        let mut failure = None;
        for (partition, result) in results {
            match result {
                // A partition that has seen a later producer epoch, or whose message format has no
                // transactions, has no open transaction of this producer.
                Ok(())
                | Err(ErrorCode::InvalidProducerEpoch | ErrorCode::UnsupportedForMessageFormat) => {
                    completion.unmarked.remove(&partition);
                }
                Err(error) => failure = Some((partition, error)),
            }
        }
        if completion.unmarked.is_empty() {
            return self.advance(id, now);
        }
        if let Some((partition, error)) =
            failure.filter(|_| completion.failures == FAILURES_TO_WARN)
        {
            let (id, error) = (id.clone(), error.to_string());
            self.outbox.decide(Decision::MarkerDelayed { id, partition, error });
        }
        self.retry_later(id, now);
    }

    fn change(
        &mut self,
        id: &TransactionalId,
        connected_at: Instant,
        reply: Reply<()>,
        rule: impl FnOnce(&Transaction) -> Result<TransactionRecord, ErrorCode>,
    ) {
        let Some(transaction) = self.transactions.get_mut(id) else {
            return reply.send(Err(ErrorCode::InvalidProducerIdMapping));
        };
        let next = rule(transaction);
        match next.and_then(|next| transaction.admit(next.state, connected_at).map(|()| next)) {
            Ok(next) => self.store(id, next, AfterWrite::Answer(reply)),
            Err(error) => reply.send(Err(error)),
        }
    }

    fn fence(
        &mut self,
        id: &TransactionalId,
        cause: FenceCause,
        after_write: AfterWrite,
        now: Now,
    ) {
        let Some(transaction) = self.transactions.get_mut(id) else { return };
        if !transaction.is_fenced {
            let (id, epoch) = (id.clone(), transaction.stored.producer_epoch);
            self.outbox.decide(Decision::ProducerFenced { id, epoch, cause });
        }
        let abort = transaction.fence(now.timestamp);
        self.store(id, abort, after_write);
    }

    fn store(&mut self, id: &TransactionalId, next: TransactionRecord, after_write: AfterWrite) {
        self.write(vec![StateRecord { id: id.clone(), value: Some(next) }], after_write);
    }

    fn write(&mut self, records: Vec<StateRecord>, after_write: AfterWrite) {
        self.set_pending_write(&records, true);
        self.outbox.write(Entry::Records(records), after_write);
    }

    fn set_pending_write(&mut self, records: &[StateRecord], has_pending_write: bool) {
        for record in records {
            if let Some(transaction) = self.transactions.get_mut(&record.id) {
                transaction.has_pending_write = has_pending_write;
            }
        }
    }

    fn apply(&mut self, StateRecord { id, value }: &StateRecord, now: Now) {
        let waiting = self.completions.remove(id).and_then(|it| it.waiting);
        let Some(stored) = value else { return drop(self.transactions.remove(id)) };
        // An Empty record starts a new producer, whose connections owe nothing to the last one's.
        let earlier = self.transactions.get(id).filter(|_| stored.state != State::Empty);
        let connected_at = earlier.and_then(|it| it.connected_at);
        self.transactions
            .insert(id.clone(), Transaction { connected_at, ..Transaction::new(stored.clone()) });
        if stored.state == State::Empty {
            let Producer { id: producer_id, epoch } = stored.producer();
            self.outbox.decide(Decision::ProducerStarted { id: id.clone(), producer_id, epoch });
        }
        self.begin_completion(id, true, now);
        if let Some(WaitingAdd { producer, partitions, connected_at, reply }) = waiting {
            self.waits.cancel(id);
            self.add_partitions(id, producer, partitions, connected_at, now, reply);
        }
    }

    /// Does nothing unless the transaction is in a Prepare state.
    fn begin_completion(&mut self, id: &TransactionalId, is_committed: bool, now: Now) {
        let stored = &self.transactions[id].stored;
        if let Some(outcome) = stored.prepared() {
            let unmarked = stored.partitions.clone();
            let completion =
                Completion { outcome, is_committed, unmarked, failures: 0, waiting: None };
            self.completions.insert(id.clone(), completion);
            self.advance(id, now);
        }
    }

    /// Takes a completion's next step: commit the Prepare record, send markers, or store Complete.
    fn advance(&mut self, id: &TransactionalId, now: Now) {
        let (completion, transaction) = (&self.completions[id], &self.transactions[id]);
        if !completion.is_committed {
            self.store(id, transaction.stored.clone(), AfterWrite::Retry);
        } else if completion.unmarked.is_empty() {
            self.store(
                id,
                transaction.complete(completion.outcome, now.timestamp),
                AfterWrite::Retry,
            );
        } else {
            self.outbox.run(Markers {
                id: id.clone(),
                producer: transaction.stored.producer(),
                outcome: completion.outcome,
                partitions: completion.unmarked.iter().cloned().collect(),
            });
        }
    }

    fn retry_later(&mut self, id: &TransactionalId, now: Now) {
        if let Some(completion) = self.completions.get_mut(id) {
            let pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(completion.failures));
            completion.failures = completion.failures.saturating_add(1);
            self.retries.set(id, now.instant + pause.min(MAX_PAUSE));
        }
    }

    fn select(&self, wanted: impl Fn(&Transaction) -> bool) -> Vec<TransactionalId> {
        let selected = self.transactions.iter().filter(|(_, transaction)| wanted(transaction));
        selected.map(|(id, _)| id.clone()).collect()
    }

    fn expire_ids(&mut self, now: Now) {
        let cutoff = now.timestamp - self.settings.id_expiration_ms;
        let expired = self.select(|transaction| transaction.is_unused_since(cutoff));
        if !expired.is_empty() {
            self.outbox.decide(Decision::TransactionalIdsExpired { count: expired.len() });
        }
        let tombstones = expired.into_iter().map(|id| StateRecord { id, value: None });
        for batch in tombstone_batches(tombstones.collect_vec()) {
            self.write(batch, AfterWrite::Nothing);
        }
    }

    /// Retries a batch that was too large record by record, so that one huge id does not stop the
    /// others from expiring.
    fn write_singly(&mut self, records: &[StateRecord], error: ErrorCode) {
        match records {
            [StateRecord { id, value: None }] => {
                let (id, error) = (id.clone(), error.to_string());
                self.outbox.decide(Decision::TransactionalIdKept { id, error });
            }
            [_] => {}
            _ => records.iter().for_each(|one| self.write(vec![one.clone()], AfterWrite::Nothing)),
        }
    }
}

impl Coordinator for TransactionCoordinator {
    type Settings = TransactionSettings;
    type Record = StateRecord;
    type Stored = BTreeMap<TransactionalId, TransactionRecord>;
    type Decision = Decision;
    type Task = Markers;

    fn replay(stored: &mut Self::Stored, entry: &Entry<StateRecord>) {
        for StateRecord { id, value } in entry.records() {
            match value {
                Some(value) => stored.insert(id.clone(), value.clone()),
                None => stored.remove(id),
            };
        }
    }

    fn resume(stored: Self::Stored, settings: TransactionSettings, now: Now) -> Self {
        let transactions = stored.into_iter().map(|(id, stored)| {
            // An open transaction was begun elsewhere, perhaps after its producer had given up a
            // connection to this broker. So only a connection that is made from now on may end it.
            let connected_at = (stored.state == State::Ongoing).then_some(now.instant);
            (id, Transaction { connected_at, ..Transaction::new(stored) })
        });
        let mut coordinator = Self {
            transactions: transactions.collect(),
            completions: BTreeMap::new(),
            retries: Deadlines::default(),
            waits: Deadlines::default(),
            next_timeout_check: now.instant + settings.timeout_check_interval,
            next_expiration_check: now.instant + settings.expiration_check_interval,
            outbox: Outbox::default(),
            settings,
        };
        for id in coordinator.select(|transaction| transaction.stored.prepared().is_some()) {
            coordinator.begin_completion(&id, false, now);
            let commit = coordinator.completions[&id].outcome == Outcome::Commit;
            coordinator.outbox.decide(Decision::TransactionResumed { id, commit });
        }
        coordinator
    }

    fn written(&mut self, result: Result<(), ErrorCode>, now: Now) {
        let (entry, after_write) = self.outbox.finish_oldest_write();
        let records = entry.records();
        match result {
            Ok(()) => records.iter().for_each(|record| self.apply(record, now)),
            Err(_) => self.set_pending_write(records, false),
        }
        if let (AfterWrite::Start { bumped_from, .. }, Ok(())) = (&after_write, result)
            && let Some(started) = self.transactions.get_mut(&records[0].id)
        {
            started.bumped_from = *bumped_from;
        }
        match (after_write, result) {
            (AfterWrite::Answer(reply) | AfterWrite::Start { reply, .. }, _) => {
                reply.send(result.map_err(|error| {
                    write_error(
                        error,
                        ErrorCode::CoordinatorNotAvailable,
                        ErrorCode::UnknownServerError,
                    )
                }))
            }
            (AfterWrite::Retry, Err(_)) => self.retry_later(&records[0].id, now),
            (AfterWrite::Nothing, Err(error)) if is_too_large(error) => {
                self.write_singly(records, error);
            }
            // The next periodic check repeats a write of its own that failed.
            (AfterWrite::Nothing | AfterWrite::Retry, _) => {}
        }
    }

    fn deadline(&self) -> Instant {
        let check = self.next_timeout_check.min(self.next_expiration_check);
        self.retries.earliest().into_iter().chain(self.waits.earliest()).fold(check, Instant::min)
    }

    fn tick(&mut self, now: Now) {
        while let Some(id) = self.retries.pop_due(now.instant) {
            self.advance(&id, now);
        }
        while let Some(id) = self.waits.pop_due(now.instant) {
            self.refuse_waiting(&id);
        }
        if self.next_timeout_check <= now.instant {
            self.next_timeout_check = now.instant + self.settings.timeout_check_interval;
            for id in self.select(|transaction| transaction.is_overdue(now.timestamp)) {
                self.fence(&id, FenceCause::TimedOut, AfterWrite::Nothing, now);
            }
        }
        if self.next_expiration_check <= now.instant {
            self.next_expiration_check = now.instant + self.settings.expiration_check_interval;
            self.expire_ids(now);
        }
    }

    fn take_effects(&mut self) -> Vec<Effect<Self>> {
        self.outbox.take_effects()
    }
}
