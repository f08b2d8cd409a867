//! A rebalance from start to end: the window for joining, the new generation, its assignment.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::Bytes;
use itertools::Itertools;
use zurau_wire::protocol::ErrorCode;

use super::{Group, State, refuse};
use crate::coordinator::Reply;
use crate::group::decision::{Decision, Departure, RebalanceCause};
use crate::group::machine::{Context, Sequel};
use crate::group::{Admission, Caller, Generation, MemberId};

/// The least time before looking again at a group in which nobody has joined.
const LEAST_EXTENSION: Duration = Duration::from_secs(1);

/// The time in which members may join the next generation.
pub struct Window {
    pub closes: Instant,
    /// In a group that was empty, nobody knows how many are coming, so the window never closes
    /// early.
    initial: Option<InitialDelay>,
}

struct InitialDelay {
    /// Whether someone has come since the window was last extended.
    has_newcomer: bool,
    limit: Instant,
}

impl Window {
    pub fn note_newcomer(&mut self) {
        if let Some(initial) = &mut self.initial {
            initial.has_newcomer = true;
        }
    }

    /// Consumers that are started together should not cause a rebalance each.
    fn extend_for_newcomers(&mut self, delay: Duration) {
        if let Some(initial) = &mut self.initial
            && std::mem::take(&mut initial.has_newcomer)
        {
            self.closes = (self.closes + delay).min(initial.limit).max(self.closes);
        }
    }
}

impl Group {
    /// Opens a window for joining, unless one is open.
    pub(super) fn rebalance(&mut self, cause: RebalanceCause, cx: &mut Context) {
        if let State::PreparingRebalance { .. } = self.state {
            return;
        }
        let limit = cx.now.instant + self.members.rebalance_timeout();
        let window = if self.is_empty() {
            let closes = cx.now.instant + cx.settings.initial_rebalance_delay;
            Window { closes, initial: Some(InitialDelay { has_newcomer: false, limit }) }
        } else {
            Window { closes: limit, initial: None }
        };
        self.answer_syncs(Err(ErrorCode::RebalanceInProgress), cx);
        self.enter(State::PreparingRebalance { window, joined: BTreeMap::new() }, cx);
        let (group, generation) = (self.id.clone(), self.generation);
        cx.outbox.decide(Decision::RebalanceStarted { group, generation, cause });
    }

    pub(super) fn close_window_if_all_joined(&mut self, cx: &mut Context) {
        if let State::PreparingRebalance { window, joined } = &self.state
            && window.initial.is_none()
            && joined.len() == self.members.count()
            && self.promised.is_empty()
        {
            self.close_window(cx);
        }
    }

    pub(super) fn close_window_if_due(&mut self, cx: &mut Context) {
        if let State::PreparingRebalance { window, .. } = &mut self.state
            && window.closes <= cx.now.instant
        {
            window.extend_for_newcomers(cx.settings.initial_rebalance_delay);
            if window.closes <= cx.now.instant {
                self.close_window(cx);
            }
        }
    }

    fn close_window(&mut self, cx: &mut Context) {
        let State::PreparingRebalance { joined, .. } = &mut self.state else { return };
        let joined = std::mem::take(joined);
        // A static member keeps its place for as long as its session lasts.
        let absent = (self.members.iter())
            .filter(|(id, member)| !joined.contains_key(id) && !member.is_static())
            .map(|(id, _)| id.clone())
            .collect_vec();
        for id in absent {
            self.remove(&id, Departure::DidNotRejoin, cx);
        }

        let incumbent = self.leader.clone().filter(|leader| joined.contains_key(leader));
        match incumbent.or_else(|| joined.keys().next().cloned()) {
            Some(leader) => self.form_generation(leader, joined, cx),
            None if self.members.count() == 0 => self.become_empty(cx),
            // Only absent static members are left, and none of them can lead.
            None => {
                let closes = cx.now.instant + self.members.rebalance_timeout().max(LEAST_EXTENSION);
                let window = Window { closes, initial: None };
                self.state = State::PreparingRebalance { window, joined };
            }
        }
    }

    fn form_generation(
        &mut self,
        leader: MemberId,
        joined: BTreeMap<MemberId, Reply<Admission>>,
        cx: &mut Context,
    ) {
        self.generation = self.generation.next();
        self.protocol = self.members.elect_protocol();
        self.leader = Some(leader.clone());
        self.enter(State::CompletingRebalance { is_assigned: false, syncing: BTreeMap::new() }, cx);
        for (id, member) in self.members.iter_mut() {
            member.is_newcomer = false;
            self.sessions.set(id, cx.now.instant + member.session_timeout());
        }
        for (id, reply) in joined {
            reply.send(Ok(Admission::Joined(self.joined(&id))));
        }
        let (group, generation, members) = (self.id.clone(), self.generation, self.members.count());
        cx.outbox.decide(Decision::GenerationFormed { group, generation, members, leader });
    }

    fn become_empty(&mut self, cx: &mut Context) {
        self.generation = self.generation.next();
        self.protocol = None;
        self.leader = None;
        self.enter(State::Empty, cx);
        self.store(Sequel::Nothing, cx);
        let (group, generation) = (self.id.clone(), self.generation);
        cx.outbox.decide(Decision::GroupEmptied { group, generation });
    }

    /// SyncGroup. Only the leader's `assignments` count, and none is seen until it is stored.
    pub fn sync(
        &mut self,
        caller: &Caller,
        mut assignments: BTreeMap<MemberId, Bytes>,
        reply: Reply<Bytes>,
        cx: &mut Context,
    ) {
        if let Err(error) = self.check(caller) {
            return reply.send(Err(error));
        }
        let id = &caller.identity.member;
        let is_leader = self.is_leader(id);
        match &mut self.state {
            State::Empty | State::PreparingRebalance { .. } => {
                reply.send(Err(ErrorCode::RebalanceInProgress));
            }
            State::CompletingRebalance { is_assigned, syncing } => {
                refuse(syncing.insert(id.clone(), reply), ErrorCode::RebalanceInProgress);
                if is_leader && !std::mem::replace(is_assigned, true) {
                    for (id, member) in self.members.iter_mut() {
                        member.assignment = assignments.remove(id).unwrap_or_default();
                    }
                    self.store(Sequel::Assignment(self.id.clone(), self.generation), cx);
                }
            }
            State::Stable => self.hand_out(id, Ok(()), reply, cx),
        }
    }

    pub fn assignment_stored(
        &mut self,
        generation: Generation,
        result: Result<(), ErrorCode>,
        cx: &mut Context,
    ) {
        let is_awaited = matches!(self.state, State::CompletingRebalance { is_assigned: true, .. });
        if !is_awaited || generation != self.generation {
            return;
        }
        self.answer_syncs(result, cx);
        match result {
            Ok(()) => self.enter(State::Stable, cx),
            Err(_) => self.rebalance(RebalanceCause::AssignmentNotStored, cx),
        }
    }

    fn answer_syncs(&mut self, result: Result<(), ErrorCode>, cx: &Context) {
        if let State::CompletingRebalance { syncing, .. } = &mut self.state {
            for (id, reply) in std::mem::take(syncing) {
                self.hand_out(&id, result, reply, cx);
            }
        }
    }

    fn hand_out(
        &mut self,
        id: &MemberId,
        result: Result<(), ErrorCode>,
        reply: Reply<Bytes>,
        cx: &Context,
    ) {
        let member = self.members.get(id).ok_or(ErrorCode::UnknownMemberId);
        reply.send(result.and(member).map(|member| member.assignment.clone()));
        self.renew(id, cx);
    }
}
