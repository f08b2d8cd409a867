//! The members of one consumer group, who rebalance and commit ever higher offsets.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::join_all;
use uuid::Uuid;
use zurau_broker::coordinator::{Now, Reply};
use zurau_broker::group::{
    Caller, Commit, Committer, Generation, GroupCoordinator, GroupId, Identity, InstanceId, Join,
    JoinResult, Joined, MemberId, MemberMetadata, Protocol,
};
use zurau_wire::ids::{Offset, TopicPartition};
use zurau_wire::protocol::ErrorCode::{self, *};

use super::pause;
use crate::broker::Broker;
use crate::checks::Anomaly;
use crate::network::Straggling;
use crate::scheduler::{chance, sleep};
use crate::world::World;

pub const GROUP: &str = "shop";
const SESSION_MS: i32 = 700;
/// Below the timeout of a request, as a client must have it.
const REBALANCE_MS: i32 = 350;

struct Member<'a> {
    world: &'a World,
    /// The partition for which it alone commits, so that the offsets there only rise.
    partition: &'a TopicPartition,
    identity: Identity,
    /// The generation in which each member has last committed to the healed cluster.
    served: &'a [Cell<Option<Generation>>; 2],
}

/// Ends when both members have committed to the healed cluster in the same generation.
pub async fn work(world: Rc<World>) {
    let served = Default::default();
    let members = world.topics.orders.iter().map(|partition| {
        let instance = chance(30).then(|| InstanceId::new(&partition.to_string()));
        let identity = Identity { member: MemberId::default(), instance };
        Member { world: &world, partition, identity, served: &served }.work()
    });
    join_all(members).await;
}

impl Member<'_> {
    async fn work(mut self) {
        while let Err(error) = self.run_generation().await {
            match error {
                UnknownMemberId | FencedInstanceId => self.identity.member = MemberId::default(),
                RebalanceInProgress | IllegalGeneration => {}
                _ => return self.world.fail(Anomaly::Refused, format!("a member got {error}")),
            }
        }
    }

    async fn run_generation(&mut self) -> Result<(), ErrorCode> {
        let world = self.world;
        let joined = self.join().await?;
        let caller = Caller { identity: self.identity.clone(), generation: joined.generation };
        self.sync(caller.clone(), joined).await?;
        while self.served[0].get().is_none() || self.served[0] != self.served[1] {
            let (was_healed, offset, asker) =
                (world.is_healed.get(), world.unique(), caller.clone());
            let committer = move || Committer::Consumer(asker.clone());
            commit(world, GROUP, committer, self.partition, offset).await?;
            world.history.borrow_mut().offsets.insert(self.partition.clone(), offset);
            if was_healed {
                self.served[self.partition.partition as usize].set(Some(caller.generation));
            } else if chance(4) {
                // It dies, and comes back knowing nothing.
                sleep(SESSION_MS as u64 / 2).await;
                return Err(UnknownMemberId);
            }
            pause(250).await;
            let caller = caller.clone();
            ask(world, move |it, now, reply| reply.send(it.heartbeat(&group(), &caller, now)))
                .await?;
        }
        Ok(())
    }

    async fn join(&mut self) -> Result<Joined, ErrorCode> {
        let profile = MemberMetadata {
            client_id: self.partition.to_string(),
            client_host: String::new(),
            session_timeout_ms: SESSION_MS,
            rebalance_timeout_ms: REBALANCE_MS,
            protocols: vec![Protocol { name: "range".to_owned(), metadata: Bytes::new() }],
        };
        loop {
            let (identity, profile) = (self.identity.clone(), profile.clone());
            let join = async move |to: Rc<Broker>| {
                let (protocol_type, nonce) = ("simulated".to_owned(), to.world.unique().into());
                let nonce = Uuid::from_u128(nonce);
                let needs_member_id = identity.instance.is_none();
                let join = Join {
                    identity,
                    protocol_type,
                    profile,
                    needs_member_id,
                    can_skip_assignment: false,
                    reason: None,
                    nonce,
                };
                to.groups.ask(move |it, now, reply| it.join(&group(), join, now, reply)).await
            };
            match self.world.insist(&self.world.topics.offsets, Straggling::Possible, join).await? {
                JoinResult::MemberIdRequired(id) => self.identity.member = id,
                JoinResult::Joined(joined) => {
                    self.identity.member = joined.member.clone();
                    return Ok(joined);
                }
            }
        }
    }

    /// A leader assigns every member the same new number, which tells two assignments apart.
    async fn sync(&self, caller: Caller, joined: Joined) -> Result<(), ErrorCode> {
        // A group that has expired counts its generations anew, but under another leader.
        let (world, generation, leader) = (self.world, joined.generation, joined.leader);
        let plan = Bytes::from(world.unique().to_string());
        let assignments =
            BTreeMap::from_iter(joined.members.into_iter().map(|it| (it.id, plan.clone())));
        let sync = async move |to: Rc<Broker>| {
            // A new coordinator serves what it has loaded, even before that is committed.
            let log = to.replicas.get(&to.world.topics.offsets)?.log().clone();
            let is_durable = log.contents.borrow().high_watermark >= to.groups.loaded.get();
            let assignment = to.groups.ask(move |it, now, reply| {
                it.sync(&group(), &caller, None, assignments, now, reply)
            });
            Ok((assignment.await?, is_durable))
        };
        let (assignment, is_durable) =
            world.insist(&world.topics.offsets, Straggling::Possible, sync).await?;
        world.note("share assigned", format_args!("{assignment:?} in generation {generation}"));
        let plans = &mut world.history.borrow_mut().plans;
        if is_durable
            && !assignment.is_empty()
            && *plans.entry((generation, leader)).or_insert(assignment.clone()) != assignment
        {
            world.fail(Anomaly::TwoAssignments, format!("in generation {generation}"));
        }
        Ok(())
    }
}

fn group() -> GroupId {
    GroupId::new(GROUP)
}

async fn ask<T: Send + 'static>(
    world: &World,
    request: impl FnOnce(&mut GroupCoordinator, Now, Reply<T>) + Clone + 'static,
) -> Result<T, ErrorCode> {
    let request = async move |to: Rc<Broker>| to.groups.ask(request).await;
    world.insist(&world.topics.offsets, Straggling::Possible, request).await
}

pub async fn commit(
    world: &World,
    group: &'static str,
    committer: impl Fn() -> Committer + Clone + 'static,
    partition: &TopicPartition,
    offset: u64,
) -> Result<(), ErrorCode> {
    let partition = partition.clone();
    let request = async move |to: Rc<Broker>| {
        let errors = to.groups.ask(move |it, now, reply| {
            let (offset, committed_at) = (Offset(offset as i64), now.timestamp);
            let commit = Commit { offset, committed_at, ..Commit::default() };
            it.commit(&GroupId::new(group), committer(), [(partition, commit)].into(), now, reply);
        });
        errors.await?.into_values().next().map_or(Ok(()), Err)
    };
    world.insist(&world.topics.offsets, Straggling::Excluded, request).await
}

pub async fn committed_offset(
    world: &World,
    group: &str,
    partition: &TopicPartition,
) -> Option<u64> {
    let (group, partition) = (GroupId::new(group), partition.clone());
    let offset = ask(world, move |it, _, reply| {
        reply.send(Ok(it.offset(&group, &partition).map(|commit| commit.offset.0 as u64)));
    });
    offset.await.expect("nobody is refused a look")
}
