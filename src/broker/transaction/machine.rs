//! The coordinator of the transactional ids in one partition of `__transaction_state`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use itertools::Itertools;
use zurau_wire::ids::{ProducerId, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::Outcome;

use super::decision::{Decision, FenceCause};
use super::rules::{Init, Transaction};
use super::{State, StateRecord, TransactionRecord, TransactionSettings, TransactionalId};
use crate::coordinator::{
    Coordinator, Deadlines, Effect, Entry, Now, Outbox, Producer, Reply, is_too_large,
    tombstone_batches, write_error,
};

/// The pause after a failed step of an ending doubles, from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Leaders move all the time. Only markers that have failed this often, some ten seconds' worth,
/// are worth a warning.
const FAILURES_TO_WARN: u32 = 25;

pub struct TransactionCoordinator {
    settings: TransactionSettings,
    transactions: BTreeMap<TransactionalId, Transaction>,
    /// One for each transaction in a Prepare state. Either one step of it is under way, or it waits
    /// in `retries`, so it completes exactly once.
    endings: BTreeMap<TransactionalId, Ending>,
    retries: Deadlines<TransactionalId>,
    next_timeout_check: Instant,
    next_expiration_check: Instant,
    outbox: Outbox<Self, Sequel>,
}

struct Ending {
    outcome: Outcome,
    /// False for an outcome that was loaded: the log's tail may not have reached the followers,
    /// and no partition may hear of an outcome that could still be lost.
    is_committed: bool,
    unmarked: BTreeSet<TopicPartition>,
    failures: u32,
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

/// What awaits the result of a write.
enum Sequel {
    Nothing,
    Answer(Reply<()>),
    /// A step of an [`Ending`], to be taken again if it fails.
    Retry,
}

impl TransactionCoordinator {
    /// InitProducerId. The answer `None` means: ask again, with a `fresh` producer id.
    pub fn init(
        &mut self,
        id: &TransactionalId,
        timeout_ms: i32,
        fresh: Option<ProducerId>,
        now: Now,
        reply: Reply<Option<Producer>>,
    ) {
        if !self.transactions.contains_key(id) {
            let Some(fresh) = fresh else { return reply.send(Ok(None)) };
            self.transactions.insert(id.clone(), Transaction::unclaimed(fresh, now.timestamp));
        }
        match self.transactions[id].init(timeout_ms, fresh, now.timestamp) {
            Err(error) => reply.send(Err(error)),
            Ok(Init::NeedsProducerId) => reply.send(Ok(None)),
            Ok(Init::Store(next)) => {
                let producer = next.producer();
                let reply = Reply::new(move |result| reply.send(result.map(|()| Some(producer))));
                self.store(id, next, Sequel::Answer(reply));
            }
            Ok(Init::Fence) => {
                let ask_again = Err(ErrorCode::ConcurrentTransactions);
                let reply = Reply::new(move |result| reply.send(result.and(ask_again)));
                self.fence(id, FenceCause::Replaced, Sequel::Answer(reply), now);
            }
        }
    }

    pub fn add_partitions(
        &mut self,
        id: &TransactionalId,
        producer: Producer,
        partitions: BTreeSet<TopicPartition>,
        now: Now,
        reply: Reply<()>,
    ) {
        self.change(id, reply, |transaction| transaction.add(producer, partitions, now.timestamp));
    }

    /// EndTxn. It is answered once the outcome is stored, and the markers follow.
    pub fn end(
        &mut self,
        id: &TransactionalId,
        producer: Producer,
        outcome: Outcome,
        now: Now,
        reply: Reply<()>,
    ) {
        self.change(id, reply, |transaction| transaction.end(producer, outcome, now.timestamp));
    }

    /// A partition without a result is tried again, like one that failed.
    pub fn markers_answered(
        &mut self,
        id: &TransactionalId,
        results: Vec<(TopicPartition, Result<(), ErrorCode>)>,
        now: Now,
    ) {
        let Some(ending) = self.endings.get_mut(id) else { return };
        let mut failure = None;
        for (partition, result) in results {
            match result {
                // A partition that has seen a later epoch, or whose format knows no transactions,
                // has none of this producer's left to end.
                Ok(())
                | Err(ErrorCode::InvalidProducerEpoch | ErrorCode::UnsupportedForMessageFormat) => {
                    ending.unmarked.remove(&partition);
                }
                Err(error) => failure = Some((partition, error)),
            }
        }
        if ending.unmarked.is_empty() {
            return self.advance(id, now);
        }
        if let Some((partition, error)) = failure.filter(|_| ending.failures == FAILURES_TO_WARN) {
            let (id, error) = (id.clone(), error.to_string());
            self.outbox.decide(Decision::MarkerDelayed { id, partition, error });
        }
        self.retry_later(id, now);
    }

    fn change(
        &mut self,
        id: &TransactionalId,
        reply: Reply<()>,
        rule: impl FnOnce(&Transaction) -> Result<TransactionRecord, ErrorCode>,
    ) {
        match self.transactions.get(id).ok_or(ErrorCode::InvalidProducerIdMapping).and_then(rule) {
            Ok(next) => self.store(id, next, Sequel::Answer(reply)),
            Err(error) => reply.send(Err(error)),
        }
    }

    fn fence(&mut self, id: &TransactionalId, cause: FenceCause, sequel: Sequel, now: Now) {
        let Some(transaction) = self.transactions.get_mut(id) else { return };
        if !transaction.is_fenced {
            let (id, epoch) = (id.clone(), transaction.stored.producer_epoch);
            self.outbox.decide(Decision::ProducerFenced { id, epoch, cause });
        }
        let abort = transaction.fence(now.timestamp);
        self.store(id, abort, sequel);
    }

    fn store(&mut self, id: &TransactionalId, next: TransactionRecord, sequel: Sequel) {
        self.write(vec![StateRecord { id: id.clone(), value: Some(next) }], sequel);
    }

    fn write(&mut self, records: Vec<StateRecord>, sequel: Sequel) {
        self.set_changing(&records, true);
        self.outbox.write(Entry::Records(records), sequel);
    }

    fn set_changing(&mut self, records: &[StateRecord], is_changing: bool) {
        for record in records {
            if let Some(transaction) = self.transactions.get_mut(&record.id) {
                transaction.is_changing = is_changing;
            }
        }
    }

    fn apply(&mut self, StateRecord { id, value }: &StateRecord, now: Now) {
        self.endings.remove(id);
        let Some(stored) = value else { return drop(self.transactions.remove(id)) };
        self.transactions.insert(id.clone(), Transaction::new(stored.clone()));
        if stored.state == State::Empty {
            let Producer { id: producer_id, epoch } = stored.producer();
            self.outbox.decide(Decision::ProducerStarted { id: id.clone(), producer_id, epoch });
        }
        self.begin_ending(id, true, now);
    }

    /// Does nothing unless the transaction is in a Prepare state.
    fn begin_ending(&mut self, id: &TransactionalId, is_committed: bool, now: Now) {
        let stored = &self.transactions[id].stored;
        if let Some(outcome) = stored.prepared() {
            let unmarked = stored.partitions.clone();
            self.endings
                .insert(id.clone(), Ending { outcome, is_committed, unmarked, failures: 0 });
            self.advance(id, now);
        }
    }

    /// Takes the next step of an ending.
    fn advance(&mut self, id: &TransactionalId, now: Now) {
        let (ending, transaction) = (&self.endings[id], &self.transactions[id]);
        if !ending.is_committed {
            self.store(id, transaction.stored.clone(), Sequel::Retry);
        } else if ending.unmarked.is_empty() {
            self.store(id, transaction.complete(ending.outcome, now.timestamp), Sequel::Retry);
        } else {
            self.outbox.run(Markers {
                id: id.clone(),
                producer: transaction.stored.producer(),
                outcome: ending.outcome,
                partitions: ending.unmarked.iter().cloned().collect(),
            });
        }
    }

    fn retry_later(&mut self, id: &TransactionalId, now: Now) {
        if let Some(ending) = self.endings.get_mut(id) {
            let pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(ending.failures));
            ending.failures = ending.failures.saturating_add(1);
            self.retries.set(id, now.instant + pause.min(LONGEST_PAUSE));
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
            self.write(batch, Sequel::Nothing);
        }
    }

    /// One id that cannot be stored must not keep the others of its batch alive.
    fn write_singly(&mut self, records: &[StateRecord], error: ErrorCode) {
        match records {
            [StateRecord { id, value: None }] => {
                let (id, error) = (id.clone(), error.to_string());
                self.outbox.decide(Decision::TransactionalIdKept { id, error });
            }
            [_] => {}
            _ => records.iter().for_each(|one| self.write(vec![one.clone()], Sequel::Nothing)),
        }
    }
}

impl Coordinator for TransactionCoordinator {
    type Settings = TransactionSettings;
    type Record = StateRecord;
    type Stored = BTreeMap<TransactionalId, TransactionRecord>;
    type Decision = Decision;
    type Errand = Markers;

    fn replay(stored: &mut Self::Stored, entry: &Entry<StateRecord>) {
        for StateRecord { id, value } in entry.records() {
            match value {
                Some(value) => stored.insert(id.clone(), value.clone()),
                None => stored.remove(id),
            };
        }
    }

    fn resume(stored: Self::Stored, settings: TransactionSettings, now: Now) -> Self {
        let transactions = stored.into_iter().map(|(id, stored)| (id, Transaction::new(stored)));
        let mut coordinator = Self {
            transactions: transactions.collect(),
            endings: BTreeMap::new(),
            retries: Deadlines::default(),
            next_timeout_check: now.instant + settings.timeout_check_interval,
            next_expiration_check: now.instant + settings.expiration_check_interval,
            outbox: Outbox::default(),
            settings,
        };
        for id in coordinator.select(|transaction| transaction.stored.prepared().is_some()) {
            coordinator.begin_ending(&id, false, now);
            let commit = coordinator.endings[&id].outcome == Outcome::Commit;
            coordinator.outbox.decide(Decision::TransactionResumed { id, commit });
        }
        coordinator
    }

    fn written(&mut self, result: Result<(), ErrorCode>, now: Now) {
        let (entry, sequel) = self.outbox.finish_oldest_write();
        let records = entry.records();
        match result {
            Ok(()) => records.iter().for_each(|record| self.apply(record, now)),
            Err(_) => self.set_changing(records, false),
        }
        match (sequel, result) {
            (Sequel::Answer(reply), _) => reply.send(result.map_err(|error| {
                write_error(
                    error,
                    ErrorCode::CoordinatorNotAvailable,
                    ErrorCode::UnknownServerError,
                )
            })),
            (Sequel::Retry, Err(_)) => self.retry_later(&records[0].id, now),
            (Sequel::Nothing, Err(error)) if is_too_large(error) => {
                self.write_singly(records, error);
            }
            // What a periodic check could not store, the next one finds again.
            (Sequel::Nothing | Sequel::Retry, _) => {}
        }
    }

    fn deadline(&self) -> Instant {
        let check = self.next_timeout_check.min(self.next_expiration_check);
        self.retries.earliest().map_or(check, |retry| retry.min(check))
    }

    fn tick(&mut self, now: Now) {
        while let Some(id) = self.retries.pop_due(now.instant) {
            self.advance(&id, now);
        }
        if self.next_timeout_check <= now.instant {
            self.next_timeout_check = now.instant + self.settings.timeout_check_interval;
            for id in self.select(|transaction| transaction.is_overdue(now.timestamp)) {
                self.fence(&id, FenceCause::TimedOut, Sequel::Nothing, now);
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
