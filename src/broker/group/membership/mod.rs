//! One group's membership: its states, its sessions, and the requests of those already in it.
//!
//! ```text
//!            join                  all joined, or time is up
//!   Empty ---------> PreparingRebalance ------------> CompletingRebalance
//!     ^                |    ^      ^                        |      |
//!     +-- nobody left -+    |      +-- the members change --+      | the leader's assignment
//!                           +--------- the members change --- Stable  is stored
//! ```

mod joining;
mod rebalance;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use bytes::Bytes;
use zurau_wire::protocol::ErrorCode;
use zurau_wire::protocol::fields::Reader;

use self::rebalance::Window;
use super::decision::{Decision, Departure, RebalanceCause};
use super::machine::{Context, Sequel};
use super::members::{Member, Members};
use super::{
    Admission, CONSUMER, Caller, Description, Generation, GroupId, GroupRecord, Identity, MemberId,
    MemberRecord, OffsetsRecord,
};
use crate::coordinator::{Deadlines, Entry, Reply};

pub struct Group {
    id: GroupId,
    state: State,
    /// Unknown after loading an old record.
    state_since: Option<i64>,
    generation: Generation,
    /// Empty if the group has never had a member, and only keeps offsets.
    protocol_type: String,
    protocol: Option<String>,
    /// During a rebalance it may name a member that is gone.
    leader: Option<MemberId>,
    members: Members,
    /// Ids given to newcomers that have yet to come back with them.
    promised: BTreeSet<MemberId>,
    /// Holds every member and every promised id at all times, so that no rebalance can stick.
    sessions: Deadlines<MemberId>,
}

enum State {
    Empty,
    PreparingRebalance { window: Window, joined: BTreeMap<MemberId, Reply<Admission>> },
    CompletingRebalance { is_assigned: bool, syncing: BTreeMap<MemberId, Reply<Bytes>> },
    Stable,
}

/// What a group's members mean for the expiry of its offsets.
pub enum Usage<'a> {
    /// It has had no members since then, or never had any.
    Idle {
        since: Option<i64>,
    },
    Subscribed(BTreeSet<&'a str>),
    /// Any offset may be needed.
    Unknown,
}

impl Group {
    pub fn new(id: GroupId) -> Self {
        Self {
            id,
            state: State::Empty,
            state_since: None,
            generation: Generation(0),
            protocol_type: String::new(),
            protocol: None,
            leader: None,
            members: Members::default(),
            promised: BTreeSet::new(),
            sessions: Deadlines::default(),
        }
    }

    /// Carries on from a stored record. Every member gets a whole session to find us.
    pub fn restore(&mut self, record: GroupRecord, cx: &mut Context) {
        self.state = if record.members.is_empty() { State::Empty } else { State::Stable };
        self.state_since = record.state_since;
        self.generation = record.generation;
        self.protocol_type = record.protocol_type;
        self.protocol = record.protocol;
        self.leader = record.leader;
        for member in record.members {
            let id = member.id.clone();
            self.members.insert(id.clone(), Member::restored(member, self.protocol()));
            self.renew(&id, cx);
        }
        if self.members.count() > cx.settings.max_size {
            self.rebalance(RebalanceCause::Oversized, cx);
        }
    }

    pub fn heartbeat(&mut self, caller: &Caller, cx: &mut Context) -> Result<(), ErrorCode> {
        self.hear_from(caller, cx)?;
        match self.state {
            State::Stable => Ok(()),
            _ => Err(ErrorCode::RebalanceInProgress),
        }
    }

    /// Members may commit while a rebalance is prepared: that is how they hand partitions over.
    pub fn admit_commit(&mut self, caller: &Caller, cx: &mut Context) -> Result<(), ErrorCode> {
        if caller.generation.0 < 0 && self.is_empty() { Ok(()) } else { self.hear_from(caller, cx) }
    }

    /// An operator removes a static member by its instance id alone.
    pub fn leave(&mut self, identity: &Identity, cx: &mut Context) -> Result<(), ErrorCode> {
        if !identity.member.is_empty() {
            self.members.check_fence(identity)?;
        }
        let id = self.members.holder(identity).unwrap_or(&identity.member).clone();
        if self.members.get(&id).is_none() && !self.promised.contains(&id) {
            return Err(ErrorCode::UnknownMemberId);
        }
        self.expel(&id, Departure::Left, cx);
        Ok(())
    }

    pub fn deadline(&self) -> Option<Instant> {
        let window = match &self.state {
            State::PreparingRebalance { window, .. } => Some(window.closes),
            _ => None,
        };
        window.into_iter().chain(self.sessions.earliest()).min()
    }

    pub fn tick(&mut self, cx: &mut Context) {
        while let Some(id) = self.sessions.pop_due(cx.now.instant) {
            if self.is_excused(&id) {
                self.renew(&id, cx);
            } else {
                self.expel(&id, Departure::SessionExpired, cx);
            }
        }
        self.close_window_if_due(cx);
    }

    pub fn is_empty(&self) -> bool {
        matches!(self.state, State::Empty)
    }

    pub fn expects_newcomers(&self) -> bool {
        !self.promised.is_empty()
    }

    pub fn protocol_type(&self) -> &str {
        &self.protocol_type
    }

    pub fn describe(&self) -> Description {
        let state = match self.state {
            State::Empty => "Empty",
            State::PreparingRebalance { .. } => "PreparingRebalance",
            State::CompletingRebalance { .. } => "CompletingRebalance",
            State::Stable => "Stable",
        };
        let mut description = Description {
            state,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol().to_owned(),
            members: self.member_records(),
        };
        if !matches!(self.state, State::Stable) {
            description.protocol.clear();
            for member in &mut description.members {
                member.subscription.clear();
                member.assignment.clear();
            }
        }
        description
    }

    pub fn usage(&self) -> Usage<'_> {
        match self.state {
            State::Empty => Usage::Idle { since: self.state_since },
            State::Stable => self.subscribed_topics().map_or(Usage::Unknown, Usage::Subscribed),
            // In the middle of a rebalance, subscriptions tell nothing of what will be needed.
            _ => Usage::Unknown,
        }
    }

    /// `None` unless the members are consumers, and every subscription can be read.
    pub fn subscribed_topics(&self) -> Option<BTreeSet<&str>> {
        if self.protocol_type != CONSUMER {
            return None;
        }
        let mut topics = BTreeSet::new();
        for (_, member) in self.members.iter() {
            let mut subscription = Reader(member.metadata(self.protocol())?);
            subscription.version(0..=i16::MAX).ok()?;
            topics.extend(subscription.array(Reader::string).ok()?);
        }
        Some(topics)
    }

    fn check(&self, caller: &Caller) -> Result<(), ErrorCode> {
        self.members.check_fence(&caller.identity)?;
        self.members.get(&caller.identity.member).ok_or(ErrorCode::UnknownMemberId)?;
        if caller.generation == self.generation {
            Ok(())
        } else {
            Err(ErrorCode::IllegalGeneration)
        }
    }

    fn hear_from(&mut self, caller: &Caller, cx: &mut Context) -> Result<(), ErrorCode> {
        self.check(caller)?;
        // Only SyncGroup counts now, or a leader could put off its assignment for ever.
        if let State::CompletingRebalance { .. } = self.state {
            return Err(ErrorCode::RebalanceInProgress);
        }
        self.renew(&caller.identity.member, cx);
        Ok(())
    }

    fn renew(&mut self, id: &MemberId, cx: &Context) {
        if let Some(member) = self.members.get(id) {
            self.sessions.set(id, cx.now.instant + member.session_timeout());
        }
    }

    /// A member sends no heartbeats while we hold its request.
    fn is_excused(&self, id: &MemberId) -> bool {
        let is_waiting = match &self.state {
            State::PreparingRebalance { joined, .. } => joined.contains_key(id),
            State::CompletingRebalance { syncing, .. } => syncing.contains_key(id),
            State::Empty | State::Stable => false,
        };
        is_waiting && self.members.get(id).is_some_and(|member| !member.is_newcomer)
    }

    /// Ends a session, and lets the others share out its work.
    fn expel(&mut self, id: &MemberId, cause: Departure, cx: &mut Context) {
        if self.remove(id, cause, cx) {
            self.rebalance(RebalanceCause::Removed(id.clone()), cx);
        }
        self.close_window_if_all_joined(cx);
    }

    /// Whether the id was a member's, and not merely promised.
    fn remove(&mut self, id: &MemberId, cause: Departure, cx: &mut Context) -> bool {
        self.end_session(id, ErrorCode::UnknownMemberId);
        self.promised.remove(id);
        let was_member = self.members.remove(id).is_some();
        if was_member {
            cx.outbox.decide(Decision::MemberRemoved {
                group: self.id.clone(),
                member: id.clone(),
                cause,
            });
        }
        was_member
    }

    /// A request that we hold for the member fails with `error`.
    fn end_session(&mut self, id: &MemberId, error: ErrorCode) {
        self.sessions.cancel(id);
        match &mut self.state {
            State::PreparingRebalance { joined, .. } => refuse(joined.remove(id), error),
            State::CompletingRebalance { syncing, .. } => refuse(syncing.remove(id), error),
            State::Empty | State::Stable => {}
        }
    }

    fn enter(&mut self, state: State, cx: &Context) {
        self.state_since = Some(cx.now.timestamp);
        self.state = state;
    }

    fn store(&self, sequel: Sequel, cx: &mut Context) {
        let value = Some(GroupRecord {
            protocol_type: self.protocol_type.clone(),
            generation: self.generation,
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            state_since: self.state_since,
            members: self.member_records(),
        });
        let record = OffsetsRecord::Group { group: self.id.clone(), value };
        cx.outbox.write(Entry::Records(vec![record]), sequel);
    }

    fn protocol(&self) -> &str {
        self.protocol.as_deref().unwrap_or_default()
    }

    fn is_leader(&self, id: &MemberId) -> bool {
        self.leader.as_ref() == Some(id)
    }

    fn member_records(&self) -> Vec<MemberRecord> {
        self.members.iter().map(|(id, member)| member.record(id, self.protocol())).collect()
    }
}

fn refuse<T>(held: Option<Reply<T>>, error: ErrorCode) {
    if let Some(reply) = held {
        reply.send(Err(error));
    }
}
