//! A consumer with the behaviour and the settings of Java's, and the administration of groups.
//!
//! The [`fetcher`] reads whatever is assigned. Under a subscription, a [`member`] task decides what
//! that is. Commits go through one more task, which keeps them in order.

mod assignor;
mod config;
mod consumer_protocol;
mod fetcher;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod group;
mod member;

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};
use zurau_wire::ids::{Offset, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::protocol::fields::Unreadable;
use zurau_wire::record::Corrupt;

pub use self::assignor::Assignor;
pub use self::config::ConsumerConfig;
pub use self::fetcher::Fetched;
use self::fetcher::Fetcher;
use self::group::ConsumerGroupMetadata;
pub use self::group::{
    Group, GroupDescription, GroupListing, MemberDescription, Offsets, list_group_states,
    list_groups,
};
pub use self::member::Subscription;
use self::member::{LastPoll, Member, MemberEvent};
use super::admin::OffsetSpec;
use super::cluster::{Cluster, ClusterError};

/// Where to read a partition from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The group's offset, or else where `auto.offset.reset` says.
    Committed,
    At(OffsetSpec),
    Offset(Offset),
}

pub enum Event {
    Records(Fetched),
    /// The group assigned these partitions. A caller that stores offsets elsewhere should seek now.
    Assigned(Vec<TopicPartition>),
    /// These partitions are given up at the next poll. A caller that commits manually should do so
    /// now.
    Revoked(Vec<TopicPartition>),
    /// A broker or coordinator is unavailable, and the consumer keeps retrying.
    Delayed(ClusterError),
}

#[derive(Debug, thiserror::Error)]
pub enum ConsumerError {
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error("Cannot read {0}: the broker answered {1}")]
    Refused(TopicPartition, ErrorCode),
    #[error("Cannot read {partition} at offset {offset}: {cause}")]
    Corrupt { partition: TopicPartition, offset: Offset, cause: Corrupt },
    #[error("{0} has no committed offset, and auto.offset.reset is none")]
    NoOffset(TopicPartition),
    #[error("{0} has no offset {1}, and auto.offset.reset is none")]
    OutOfRange(TopicPartition, Offset),
    #[error("{0} is not assigned to this consumer")]
    NotAssigned(TopicPartition),
    #[error("Subscribing and committing need a group.id")]
    NoGroup,
    #[error("The consumer is no longer in its group")]
    Left,
    #[error("Another member's subscription or assignment cannot be read: {0}")]
    Unreadable(#[from] Unreadable),
}

/// Takes the outcome of a commit.
type Reply = oneshot::Sender<Result<(), ClusterError>>;

pub struct Consumer {
    config: Arc<ConsumerConfig>,
    fetcher: Fetcher,
    membership: Option<Membership>,
    group_metadata: ConsumerGroupMetadata,
    /// The queue of the commit task. It holds one commit besides the one in flight.
    commits: Option<mpsc::Sender<(ConsumerGroupMetadata, Offsets, Reply)>>,
    last_auto_commit: Instant,
}

struct Membership {
    events: mpsc::Receiver<MemberEvent>,
    last_poll: LastPoll,
    /// Present from [`Event::Revoked`] until the next poll.
    revoked: Option<Reply>,
    task: JoinHandle<()>,
}

/// Records the time at which `poll` returns or is cancelled.
struct PollGuard(LastPoll);

impl Drop for PollGuard {
    fn drop(&mut self) {
        *self.0.lock() = Some(Instant::now());
    }
}

impl Consumer {
    /// Reads these partitions, each from [`Start::Committed`] unless [`Self::seek`] says otherwise.
    pub fn assign(
        cluster: Cluster,
        config: ConsumerConfig,
        partitions: Vec<TopicPartition>,
    ) -> Self {
        let commits = config.group_id.as_ref().map(|id| {
            let (commits, mut queue) = mpsc::channel::<(ConsumerGroupMetadata, Offsets, Reply)>(1);
            let mut group = Group::new(&cluster, id);
            tokio::spawn(async move {
                while let Some((group_metadata, offsets, reply)) = queue.recv().await {
                    let _ = reply.send(group.commit_from(group_metadata, &offsets).await);
                }
            });
            commits
        });
        let config = Arc::new(config);
        let mut fetcher = Fetcher::new(cluster, config.clone());
        fetcher.assign(partitions);
        let (group_metadata, last_auto_commit) =
            (ConsumerGroupMetadata::non_member(), Instant::now());
        Self { config, fetcher, membership: None, group_metadata, commits, last_auto_commit }
    }

    /// Joins the group of `group.id`, and reads what that assigns.
    pub fn subscribe(
        cluster: Cluster,
        config: ConsumerConfig,
        subscription: Subscription,
    ) -> Result<Self, ConsumerError> {
        let group = config.group_id.clone().ok_or(ConsumerError::NoGroup)?;
        let mut consumer = Self::assign(cluster.clone(), config, Vec::new());
        let (sender, events) = mpsc::channel(4);
        let (config, last_poll) = (consumer.config.clone(), LastPoll::default());
        let member = Member::new(cluster, config, &group, subscription, sender, last_poll.clone());
        let task = tokio::spawn(member.run());
        consumer.membership = Some(Membership { events, last_poll, revoked: None, task });
        Ok(consumer)
    }

    pub fn seek(&mut self, partition: &TopicPartition, to: Start) -> Result<(), ConsumerError> {
        self.fetcher.seek(partition, to)
    }

    /// The offset after the last batch that was returned, for each partition that has one yet.
    pub fn positions(&self) -> Offsets {
        self.fetcher.positions()
    }

    pub fn fetch_count(&self) -> u64 {
        self.fetcher.fetches
    }

    /// Waits for the next event. Calling it says that the records returned before have been dealt
    /// with, and so may be committed. Cancel-safe.
    pub async fn poll(&mut self) -> Result<Event, ConsumerError> {
        let _polling = self.membership.as_ref().map(|membership| {
            *membership.last_poll.lock() = None;
            PollGuard(membership.last_poll.clone())
        });
        self.release_revoked().await;
        loop {
            let interval = self.config.auto_commit_interval;
            let next_commit = self.last_auto_commit + interval.unwrap_or_default();
            if interval.is_some() && next_commit <= Instant::now() {
                // Nothing waits for it. If it fails or the queue is full, the next commit covers it.
                if let Some(commits) = &self.commits {
                    let (member, reply) = (self.group_metadata.clone(), oneshot::channel().0);
                    let _ = commits.try_send((member, self.positions(), reply));
                }
                // The added backoff lets records through even with `auto.commit.interval.ms=0`.
                self.last_auto_commit = Instant::now() + self.config.retry_backoff;
                continue;
            }
            let events = async {
                match &mut self.membership {
                    Some(membership) => membership.events.recv().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                events = events => return self.on_member_event(events.ok_or(ConsumerError::Left)?),
                event = self.fetcher.next() => return event,
                () = sleep_until(next_commit), if interval.is_some() => {}
            }
        }
    }

    fn on_member_event(&mut self, events: MemberEvent) -> Result<Event, ConsumerError> {
        match events {
            MemberEvent::Assigned(group_metadata, partitions) => {
                self.group_metadata = group_metadata;
                self.fetcher.assign(partitions);
                Ok(Event::Assigned(self.fetcher.assignment()))
            }
            MemberEvent::Revoked(reply) => {
                if let Some(membership) = &mut self.membership {
                    membership.revoked = Some(reply);
                }
                Ok(Event::Revoked(self.fetcher.assignment()))
            }
            MemberEvent::Delayed(error) => Ok(Event::Delayed(error)),
            MemberEvent::Failed(error) => {
                self.fetcher.assign([]);
                Err(error)
            }
        }
    }

    /// Gives up the partitions, and lets the member rejoin once their offsets are committed.
    async fn release_revoked(&mut self) {
        let Some(Membership { revoked: revoked @ Some(_), .. }) = &mut self.membership else {
            return;
        };
        let place = match (&self.commits, self.config.auto_commit_interval) {
            (Some(commits), Some(_)) => commits.reserve().await.ok(),
            _ => None,
        };
        if let (Some(reply), Some(place)) = (revoked.take(), place) {
            place.send((self.group_metadata.clone(), self.fetcher.positions(), reply));
        }
        self.fetcher.assign([]);
    }

    /// Commits these offsets, usually [`Self::positions`], and waits for the coordinator.
    pub async fn commit(&self, offsets: Offsets) -> Result<(), ConsumerError> {
        let commits = self.commits.as_ref().ok_or(ConsumerError::NoGroup)?;
        let (reply, outcome) = oneshot::channel();
        let _ = commits.send((self.group_metadata.clone(), offsets, reply)).await;
        Ok(outcome.await.expect("the committing task lives as long as its queue")?)
    }

    /// Commits, if commits are automatic, and leaves the group.
    pub async fn close(self) -> Result<(), ConsumerError> {
        let committed = match self.config.auto_commit_interval {
            Some(_) => self.commit(self.positions()).await,
            None => Ok(()),
        };
        if let Some(Membership { events, task, .. }) = self.membership {
            drop(events);
            let _ = task.await;
        }
        committed
    }
}
