//! JoinGroup: who is let in, and whose arrival needs a rebalance.

use zurau_wire::protocol::ErrorCode;

use super::{Group, State, refuse};
use crate::coordinator::{Reply, millis};
use crate::group::decision::{Decision, Departure, RebalanceCause};
use crate::group::machine::{Context, Sequel};
use crate::group::members::Member;
use crate::group::{Admission, InstanceId, Join, Joined, MemberId};

enum Applicant {
    /// Has no id yet.
    Stranger,
    /// Comes back with the id that it was promised.
    Expected,
    Member,
    /// A new process of the static member that has been `predecessor` so far.
    Successor {
        instance: InstanceId,
        predecessor: MemberId,
    },
}

impl Group {
    pub fn join(&mut self, join: Join, reply: Reply<Admission>, cx: &mut Context) {
        match self.screen(&join, cx) {
            Err(error) => reply.send(Err(error)),
            Ok(Applicant::Stranger) if join.needs_member_id => {
                let id = new_member_id(&join);
                self.sessions.set(&id, cx.now.instant + millis(join.profile.session_timeout_ms));
                self.promised.insert(id.clone());
                reply.send(Ok(Admission::MemberIdRequired(id)));
            }
            Ok(Applicant::Stranger) => self.add(new_member_id(&join), join, reply, cx),
            Ok(Applicant::Expected) => self.add(join.identity.member.clone(), join, reply, cx),
            Ok(Applicant::Member) => self.rejoin(join, reply, cx),
            Ok(Applicant::Successor { instance, predecessor }) => {
                self.succeed(instance, &predecessor, join, reply, cx);
            }
        }
    }

    fn screen(&mut self, join: &Join, cx: &mut Context) -> Result<Applicant, ErrorCode> {
        let applicant = self.recognize(join);
        let id = &join.identity.member;
        let (size, max_size) = (self.members.count(), cx.settings.max_size);
        let has_no_room = match applicant {
            Ok(Applicant::Stranger | Applicant::Expected) => size >= max_size,
            // A group loaded under a lower limit sheds members as they come to join again.
            Ok(Applicant::Member) => size > max_size && !self.is_excused(id),
            _ => false,
        };
        if has_no_room {
            self.expel(id, Departure::GroupFull, cx);
            Err(ErrorCode::GroupMaxSizeReached)
        } else if self.shares_a_protocol_with(join) {
            applicant
        } else {
            Err(ErrorCode::InconsistentGroupProtocol)
        }
    }

    fn recognize(&self, Join { identity, .. }: &Join) -> Result<Applicant, ErrorCode> {
        let is_member = self.members.get(&identity.member).is_some();
        match (&identity.instance, self.members.holder(identity)) {
            (Some(instance), Some(holder)) if identity.member.is_empty() => {
                Ok(Applicant::Successor { instance: instance.clone(), predecessor: holder.clone() })
            }
            _ if identity.member.is_empty() => Ok(Applicant::Stranger),
            (_, Some(_)) => self.members.check_fence(identity).map(|()| Applicant::Member),
            (None, _) if is_member => Ok(Applicant::Member),
            (None, _) if self.promised.contains(&identity.member) => Ok(Applicant::Expected),
            _ => Err(ErrorCode::UnknownMemberId),
        }
    }

    fn shares_a_protocol_with(&self, join: &Join) -> bool {
        let same_type = match self.state {
            State::Empty => !join.protocol_type.is_empty(),
            _ => join.protocol_type == self.protocol_type,
        };
        same_type && join.profile.protocols.iter().any(|own| self.members.all_support(&own.name))
    }

    fn add(&mut self, id: MemberId, join: Join, reply: Reply<Admission>, cx: &mut Context) {
        if let State::PreparingRebalance { window, .. } = &mut self.state
            && self.generation.0 == 0
        {
            window.note_newcomer();
        }
        self.promised.remove(&id);
        self.protocol_type = join.protocol_type;
        self.leader.get_or_insert_with(|| id.clone());
        self.members.insert(id.clone(), Member::newcomer(join.identity.instance, join.profile));
        self.renew(&id, cx);
        self.hold(id.clone(), RebalanceCause::Joined(id), reply, cx);
    }

    fn rejoin(&mut self, join: Join, reply: Reply<Admission>, cx: &mut Context) {
        let id = join.identity.member;
        let protocols = self.members.get(&id).map(Member::protocols);
        // With nothing new to say it has only lost our answer. But the leader of a stable group
        // joins again to ask for a rebalance, as when a topic has grown.
        let is_retry = protocols == Some(&join.profile.protocols)
            && match self.state {
                State::CompletingRebalance { .. } => true,
                State::Stable => !self.is_leader(&id),
                State::Empty | State::PreparingRebalance { .. } => false,
            };
        if is_retry {
            reply.send(Ok(Admission::Joined(self.joined(&id))));
        } else {
            self.members.update(&id, &id, join.profile);
            self.hold(id.clone(), RebalanceCause::Rejoined(id), reply, cx);
        }
    }

    /// A static member that restarts takes over its old assignment, and the others notice nothing.
    fn succeed(
        &mut self,
        instance: InstanceId,
        predecessor: &MemberId,
        join: Join,
        reply: Reply<Admission>,
        cx: &mut Context,
    ) {
        let id = new_member_id(&join);
        // The answer names the old leader: a member that saw itself lead would assign in vain.
        let joined = self.joined(&id);
        self.end_session(predecessor, ErrorCode::FencedInstanceId);
        self.members.update(predecessor, &id, join.profile);
        self.renew(&id, cx);
        if self.is_leader(predecessor) {
            self.leader = Some(id.clone());
        }
        let (group, member) = (self.id.clone(), id.clone());
        cx.outbox.decide(Decision::InstanceReplaced { group, instance, member });

        if matches!(self.state, State::Stable) && self.members.elect_protocol() == self.protocol {
            // Otherwise the next coordinator would know only the old id, and fence the new one.
            self.store(Sequel::Succession(joined, reply), cx);
        } else {
            // An assignment under way is addressed to the old id, so it has to be made again.
            self.hold(id.clone(), RebalanceCause::Rejoined(id), reply, cx);
        }
    }

    /// Keeps the request until the rebalance that it starts, or finds under way, has ended.
    fn hold(
        &mut self,
        id: MemberId,
        cause: RebalanceCause,
        reply: Reply<Admission>,
        cx: &mut Context,
    ) {
        self.rebalance(cause, cx);
        if let State::PreparingRebalance { joined, .. } = &mut self.state {
            refuse(joined.insert(id, reply), ErrorCode::RebalanceInProgress);
        }
        self.close_window_if_all_joined(cx);
    }

    pub(super) fn joined(&self, id: &MemberId) -> Joined {
        Joined {
            member: id.clone(),
            generation: self.generation,
            protocol: self.protocol().to_owned(),
            leader: self.leader.clone().unwrap_or_default(),
            members: if self.is_leader(id) { self.member_records() } else { Vec::new() },
        }
    }
}

fn new_member_id(join: &Join) -> MemberId {
    let name = join.identity.instance.as_deref().unwrap_or(&join.profile.client_id);
    // The name may already be as long as a string field can be.
    MemberId::new(&format!("{name:.1000}-{}", join.nonce))
}
