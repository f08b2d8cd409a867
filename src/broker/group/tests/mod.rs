//! Stories of one group, told to its coordinator.

mod membership;
mod offsets;
mod static_members;

use std::time::Duration;

use bytes::{BufMut, Bytes};
use uuid::Uuid;
use zurau_wire::ids::{Offset, TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode::{self, *};
use zurau_wire::protocol::fields::Writer;

use super::*;
use crate::coordinator::harness::{Answer, Harness};

const SESSION: Duration = Duration::from_secs(10);
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(60);
const INITIAL_DELAY: Duration = Duration::from_secs(3);
const RETENTION: Duration = Duration::from_secs(30);
const SECOND: Duration = Duration::from_secs(1);

type Story = Harness<GroupCoordinator>;

fn settings() -> GroupSettings {
    GroupSettings {
        session_timeouts_ms: 6_000..=1_800_000,
        initial_rebalance_delay: INITIAL_DELAY,
        max_size: 100,
        max_metadata_length: 8,
        retention_ms: RETENTION.as_millis() as i64,
        retention_check_interval: SECOND,
    }
}

fn story() -> Story {
    Harness::new(settings())
}

fn group() -> GroupId {
    GroupId::new("shop")
}

fn partition(topic: &str) -> TopicPartition {
    TopicName::new(topic).unwrap().partition(0)
}

/// A consumer of `orders`. It holds whatever id and generation it was last given.
#[derive(Clone)]
struct Client {
    join: Join,
    generation: Generation,
}

impl Client {
    fn named(name: &str) -> Self {
        let profile = MemberMetadata {
            client_id: name.to_owned(),
            client_host: "/127.0.0.1".to_owned(),
            session_timeout_ms: SESSION.as_millis() as i32,
            rebalance_timeout_ms: REBALANCE_TIMEOUT.as_millis() as i32,
            protocols: Vec::new(),
        };
        let join = Join {
            identity: Identity::default(),
            protocol_type: CONSUMER.to_owned(),
            profile,
            needs_member_id: false,
            can_skip_assignment: false,
            reason: None,
            nonce: Uuid::new_v4(),
        };
        Self { join, generation: Generation::NONE }.offering(&["range"], "orders")
    }

    fn instance(name: &str) -> Self {
        let mut client = Self::named(name);
        client.join.identity.instance = Some(InstanceId::new(name));
        client
    }

    fn offering(mut self, protocols: &[&str], topic: &str) -> Self {
        let mut subscription = Vec::new();
        subscription.put_i16(0);
        subscription.put_count(1);
        subscription.put_string(topic);
        let metadata = Bytes::from(subscription);
        let protocol =
            |name: &&str| Protocol { name: name.to_string(), metadata: metadata.clone() };
        self.join.profile.protocols = protocols.iter().map(protocol).collect();
        self
    }

    fn id(&self) -> MemberId {
        self.join.identity.member.clone()
    }

    fn caller(&self) -> Caller {
        Caller { identity: self.join.identity.clone(), generation: self.generation }
    }

    #[track_caller]
    fn accept(&mut self, answer: &Answer<JoinResult>) -> Joined {
        let JoinResult::Joined(joined) = answer.get().unwrap() else { panic!("not joined yet") };
        self.join.identity.member = joined.member.clone();
        self.generation = joined.generation;
        joined
    }
}

impl Story {
    fn join(&mut self, client: &Client) -> Answer<JoinResult> {
        self.ask(|groups, now, reply| groups.join(&group(), client.join.clone(), now, reply))
    }

    /// As the leader, the client assigns each of `members` its own name.
    fn sync(&mut self, client: &Client, members: &[Client]) -> Answer<Bytes> {
        let share = |member: &Client| (member.id(), member.join.profile.client_id.clone().into());
        let assignments = members.iter().map(share).collect();
        self.ask(|groups, now, reply| {
            groups.sync(&group(), &client.caller(), None, assignments, now, reply)
        })
    }

    fn heartbeat(&mut self, client: &Client) -> Result<(), ErrorCode> {
        self.call(|groups, now| groups.heartbeat(&group(), &client.caller(), now))
    }

    fn leave(&mut self, client: &Client) -> Result<(), ErrorCode> {
        self.call(|groups, now| groups.leave(&group(), &client.join.identity, None, now))
    }

    /// Lets time pass while these clients send heartbeats, whatever the answers.
    fn live(&mut self, duration: Duration, clients: &[&Client]) {
        for _ in 0..duration.as_secs() {
            clients.iter().for_each(|client| _ = self.heartbeat(client));
            self.wait(SECOND);
        }
    }

    /// The clients form the first generation, led by the first of them.
    fn gather<const N: usize>(&mut self, mut clients: [Client; N]) -> [Client; N] {
        let answers = clients.each_ref().map(|client| self.join(client));
        self.wait(INITIAL_DELAY * if N > 1 { 2 } else { 1 });
        for (client, answer) in clients.iter_mut().zip(&answers) {
            client.accept(answer);
        }
        clients
    }

    fn stable<const N: usize>(&mut self, clients: [Client; N]) -> [Client; N] {
        let clients = self.gather(clients);
        for client in &clients {
            self.sync(client, &clients).get().unwrap();
        }
        clients
    }

    fn state(&mut self) -> (&'static str, usize) {
        let description = self.call(|groups, _| groups.describe(&group()));
        (description.state, description.members.len())
    }

    fn commit_as(
        &mut self,
        committer: Committer,
        commits: &[(&str, i64, &str)],
    ) -> Answer<PartitionErrors> {
        let commits = commits.iter().map(|&(topic, offset, metadata)| {
            let commit = Commit {
                offset: Offset(offset),
                leader_epoch: None,
                metadata: metadata.into(),
                committed_at: self.now.timestamp,
                expires_at: None,
            };
            (partition(topic), commit)
        });
        let commits = commits.collect();
        self.ask(|groups, now, reply| groups.commit(&group(), committer, commits, now, reply))
    }

    fn commit(&mut self, client: &Client, topic: &str, offset: i64) -> Result<(), ErrorCode> {
        let answer = self.commit_as(Committer::Consumer(client.caller()), &[(topic, offset, "")]);
        answer.get()?.into_values().next().map_or(Ok(()), Err)
    }

    fn offset(&mut self, topic: &str) -> Option<i64> {
        self.call(|groups, _| Some(groups.offset(&group(), &partition(topic))?.offset.0))
    }
}
