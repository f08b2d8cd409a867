//! The members of one group, indexed so that no request has to scan them all.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use itertools::Itertools;
use zurau_wire::protocol::ErrorCode;

use super::{Identity, InstanceId, MemberId, MemberMetadata, MemberRecord, Protocol};
use crate::coordinator::millis;

/// How long a new member may wait for its first generation. It cannot send heartbeats yet, so
/// nothing else tells whether its client is still there.
const NEW_MEMBER_JOIN_TIMEOUT: Duration = Duration::from_secs(5 * 60);

pub struct Member {
    instance: Option<InstanceId>,
    profile: MemberMetadata,
    pub assignment: Bytes,
    /// True until the member's first rebalance ends.
    pub is_new: bool,
}

impl Member {
    pub fn new(instance: Option<InstanceId>, profile: MemberMetadata) -> Self {
        Self { instance, profile, assignment: Bytes::new(), is_new: true }
    }

    /// Of a member's protocols, only the group's is stored.
    pub fn restored(record: MemberRecord, protocol: &str) -> Self {
        let profile = MemberMetadata {
            client_id: record.client_id,
            client_host: record.client_host,
            session_timeout_ms: record.session_timeout_ms,
            rebalance_timeout_ms: record.rebalance_timeout_ms,
            protocols: vec![Protocol { name: protocol.to_owned(), metadata: record.subscription }],
        };
        let (instance, assignment) = (record.instance, record.assignment);
        Self { instance, profile, assignment, is_new: false }
    }

    pub fn record(&self, id: &MemberId, protocol: &str) -> MemberRecord {
        MemberRecord {
            id: id.clone(),
            instance: self.instance.clone(),
            client_id: self.profile.client_id.clone(),
            client_host: self.profile.client_host.clone(),
            rebalance_timeout_ms: self.profile.rebalance_timeout_ms,
            session_timeout_ms: self.profile.session_timeout_ms,
            subscription: self.metadata(protocol).cloned().unwrap_or_default(),
            assignment: self.assignment.clone(),
        }
    }

    pub fn is_static(&self) -> bool {
        self.instance.is_some()
    }

    /// Never zero, or a deadline that is renewed would be due again at once.
    pub fn session_timeout(&self) -> Duration {
        if self.is_new {
            NEW_MEMBER_JOIN_TIMEOUT
        } else {
            millis(self.profile.session_timeout_ms.max(1))
        }
    }

    pub fn protocols(&self) -> &[Protocol] {
        &self.profile.protocols
    }

    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols().iter().find(|own| own.name == protocol).map(|own| &own.metadata)
    }

    /// Each name once, however often the member gave it.
    fn protocol_names(&self) -> BTreeSet<&str> {
        self.protocols().iter().map(|protocol| protocol.name.as_str()).collect()
    }
}

#[derive(Default)]
pub struct Members {
    by_id: BTreeMap<MemberId, Member>,
    by_instance: BTreeMap<InstanceId, MemberId>,
    /// How many members know each protocol. Never zero.
    supporters: BTreeMap<String, usize>,
}

impl Members {
    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub fn get(&self, id: &MemberId) -> Option<&Member> {
        self.by_id.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&MemberId, &Member)> {
        self.by_id.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&MemberId, &mut Member)> {
        self.by_id.iter_mut()
    }

    /// The member that holds this identity's instance id, if it names one.
    pub fn static_member_id(&self, identity: &Identity) -> Option<&MemberId> {
        self.by_instance.get(identity.instance.as_ref()?)
    }

    /// Refuses a static member whose `group.instance.id` a later process has taken over, or nobody
    /// holds.
    pub fn check_fence(&self, identity: &Identity) -> Result<(), ErrorCode> {
        match self.static_member_id(identity) {
            Some(holder) if *holder != identity.member => Err(ErrorCode::FencedInstanceId),
            None if identity.instance.is_some() => Err(ErrorCode::UnknownMemberId),
            _ => Ok(()),
        }
    }

    pub fn insert(&mut self, id: MemberId, member: Member) {
        self.remove(&id);
        for name in member.protocol_names() {
            *self.supporters.entry(name.to_owned()).or_default() += 1;
        }
        self.by_instance.extend(member.instance.clone().map(|instance| (instance, id.clone())));
        self.by_id.insert(id, member);
    }

    pub fn remove(&mut self, id: &MemberId) -> Option<Member> {
        let member = self.by_id.remove(id)?;
        for name in member.protocol_names() {
            match self.supporters.get_mut(name) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(self.supporters.remove(name)),
            }
        }
        if let Some(instance) = &member.instance {
            self.by_instance.remove(instance);
        }
        Some(member)
    }

    /// Gives a member a new profile, and the id `to`. It keeps its assignment.
    pub fn update(&mut self, from: &MemberId, to: &MemberId, profile: MemberMetadata) {
        if let Some(member) = self.remove(from) {
            self.insert(to.clone(), Member { profile, ..member });
        }
    }

    pub fn all_support(&self, protocol: &str) -> bool {
        self.supporters.get(protocol).copied().unwrap_or(0) == self.count()
    }

    /// Each member votes for its favourite among the protocols that all know.
    pub fn elect_protocol(&self) -> Option<String> {
        let votes = self.by_id.values().filter_map(|member| {
            let mut names = member.protocols().iter().map(|protocol| &protocol.name);
            names.find(|name| self.all_support(name))
        });
        votes.sorted().dedup_with_count().max().map(|(_, winner)| winner.clone())
    }

    pub fn rebalance_timeout(&self) -> Duration {
        let timeouts = self.by_id.values().map(|member| member.profile.rebalance_timeout_ms);
        millis(timeouts.max().unwrap_or(0))
    }
}
