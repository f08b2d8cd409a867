//! Applies the leader's rules to the log: moves the high watermark and changes the ISR.

use std::sync::Arc;
use std::time::Instant;

use zurau_zk::{StateOutcome, StateWrite};

use super::{Partition, Role, State};
use crate::ids::{BrokerId, LeaderEpoch, TopicIncarnation};
use crate::protocol::ErrorCode;
use crate::replica::decision::Event;
use crate::replica::interest::Change;
use crate::replica::isr::Work;
use crate::replica::leader::{Aftermath, Extent, Leader, Local, Proposal};

impl Partition {
    /// Raises the high watermark as far as the rules allow, and tells those who wait for it.
    pub(super) fn advance(self: &Arc<Self>, state: &mut State, now: Instant) {
        let Role::Leader { rules, waiting } = &mut state.role else { return };
        let offsets = self.log.offsets();
        let allowed = rules.high_watermark(offsets.log_end, now);
        let high_watermark = allowed.unwrap_or_default().max(offsets.high_watermark);
        if high_watermark > offsets.high_watermark {
            self.log.set_high_watermark(high_watermark);
            state.subscribers.wake(Change::Committed);
        }
        waiting.settle(high_watermark, || {
            let enough = rules.isr().len() >= self.log.config().min_insync_replicas;
            if enough { Ok(()) } else { Err(ErrorCode::NotEnoughReplicasAfterAppend) }
        });
        if !state.lag_check_due && rules.waits_for_followers(offsets.log_end, now) {
            state.lag_check_due = true;
            self.hand_over(Work::CheckLag(self.clone()));
        }
    }

    /// Takes note of where a follower's log stands, as the fetch that has just arrived says.
    pub(super) fn follower_fetched(self: &Arc<Self>, state: &mut State, id: BrokerId, at: Extent) {
        let (offsets, now) = (self.log.offsets(), Instant::now());
        let Ok(rules) = state.leader_mut() else { return };
        if !(offsets.log_start..=offsets.log_end).contains(&at.log_end) {
            return;
        }
        let earlier = rules.extent_of(id);
        let local = Local { high_watermark: offsets.high_watermark, log_end: offsets.log_end };
        let is_live = || self.context.metadata.view().brokers.contains_key(&id);
        let proposal = rules.fetched(id, at, local, is_live, now);
        self.propose(proposal);
        self.advance(state, now);
        if earlier.is_none_or(|earlier| earlier.log_start != at.log_start) {
            self.trimmed.notify_waiters();
        }
    }

    pub(in crate::replica) fn forget_follower(self: &Arc<Self>, id: BrokerId) {
        let mut state = self.state.lock();
        let Ok(rules) = state.leader_mut() else { return };
        rules.forget(id);
        self.advance(&mut state, Instant::now());
        // If it has another connection, that must report its position again.
        state.subscribers.wake(Change::Appended);
    }

    pub(in crate::replica) fn check_lag(self: &Arc<Self>) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.lag_check_due = false;
        let Ok(rules) = state.leader_mut() else { return };
        self.propose(rules.check_lag(self.log.offsets().log_end, now));
        self.advance(&mut state, now);
    }

    pub(in crate::replica) fn leads_in(&self, epoch: LeaderEpoch) -> bool {
        let state = self.state.lock();
        state.leader().is_ok() && state.epoch == epoch
    }

    pub(in crate::replica) fn write_of(
        &self,
        proposal: &Proposal,
    ) -> (StateWrite, TopicIncarnation) {
        (proposal.write(self.id().clone(), self.context.me), self.incarnation)
    }

    pub(in crate::replica) fn proposal_ended(self: &Arc<Self>, ours: Proposal, end: StateOutcome) {
        let mut state = self.state.lock();
        let Ok(rules) = state.leader_mut() else { return };
        let (epoch, before) = (ours.epoch, rules.isr().to_vec());
        let isr = match rules.proposal_ended(self.context.me, ours, end) {
            Aftermath::Obsolete => return,
            Aftermath::Stored => rules.isr().to_vec(),
            Aftermath::Deposed(newest) => {
                state.epoch = newest;
                self.step_down(&mut state, Role::Idle);
                drop(state);
                return Event::Deposed { epoch }.record(self.id());
            }
        };
        self.flush_if_alone(rules);
        self.advance(&mut state, Instant::now());
        // A follower that was dropped is admitted again only by a fetch that is looked at.
        state.subscribers.wake(Change::Appended);
        drop(state);
        self.report_isr_change(&before, isr);
    }

    pub(super) fn flush_if_alone(&self, rules: &Leader) {
        if rules.is_alone() {
            self.log.request_flush();
        }
    }

    fn report_isr_change(&self, before: &[BrokerId], isr: Vec<BrokerId>) {
        let missing_from = |from: &[BrokerId], ids: &[BrokerId]| -> Vec<BrokerId> {
            ids.iter().copied().filter(|id| !from.contains(id)).collect()
        };
        let (left, joined) = (missing_from(&isr, before), missing_from(before, &isr));
        if !left.is_empty() {
            self.context.counters.isr_shrinks.inc();
            let max_lag_ms = self.context.max_lag.as_millis() as u64;
            Event::IsrShrunk { left, isr: isr.clone(), max_lag_ms }.record(self.id());
        }
        if !joined.is_empty() {
            self.context.counters.isr_expansions.inc();
            Event::IsrExpanded { joined, isr }.record(self.id());
        }
    }

    fn propose(self: &Arc<Self>, proposal: Option<Proposal>) {
        if let Some(proposal) = proposal {
            self.hand_over(Work::Store(self.clone(), proposal));
        }
    }

    fn hand_over(&self, work: Work) {
        // The driver ends only when the broker has left ZooKeeper for good.
        let _ = self.context.isr_work.send(work);
    }
}
