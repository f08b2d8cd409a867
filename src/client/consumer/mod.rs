//! A consumer with the behaviour and the settings of Java's, and the administration of groups.
//!
//! The [`fetcher`] reads whatever is assigned. Under a subscription, a [`member`] task decides what
//! that is. The [`commits`] go through one more task, which keeps them in order.

mod assignor;
mod commits;
mod config;
mod consumer_protocol;
mod fetcher;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod group;
mod member;

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};
use zurau_wire::ids::{Offset, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::protocol::fields::Unreadable;
use zurau_wire::record::Corrupt;

pub use self::assignor::Assignor;
use self::commits::{Commits, Reply, Standing};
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
    /// A rebalance has added these partitions, which may be none. A caller that stores offsets
    /// elsewhere should seek now.
    Assigned(Vec<TopicPartition>),
    /// These partitions are given up at the next poll. A caller that commits manually should do so
    /// now.
    Revoked(Vec<TopicPartition>),
    /// The coordinator has fenced the consumer, so others may already be reading these partitions.
    /// They are given up at the next poll, and the consumer joins again.
    Lost(Vec<TopicPartition>),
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

pub struct Consumer {
    config: Arc<ConsumerConfig>,
    fetcher: Fetcher,
    membership: Option<Membership>,
    commits: Option<Commits>,
    last_auto_commit: Instant,
}

struct Membership {
    events: mpsc::Receiver<MemberEvent>,
    last_poll: LastPoll,
    /// Present from [`Event::Revoked`] or [`Event::Lost`] until the next poll.
    revoked: Option<(Vec<TopicPartition>, Reply)>,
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
        let (mut consumer, _) = Self::new(cluster, config);
        consumer.fetcher.add(&partitions);
        consumer
    }

    fn new(cluster: Cluster, config: ConsumerConfig) -> (Self, watch::Sender<Standing>) {
        let group_metadata = ConsumerGroupMetadata::non_member();
        let (standing, watched) = watch::channel(Standing { group_metadata, is_rejoining: false });
        let commits = config.group_id.as_ref().map(|id| commits::start(&cluster, id, watched));
        let config = Arc::new(config);
        let (fetcher, last_auto_commit) = (Fetcher::new(cluster, config.clone()), Instant::now());
        (Self { config, fetcher, membership: None, commits, last_auto_commit }, standing)
    }

    /// Joins the group of `group.id`, and reads what that assigns.
    pub fn subscribe(
        cluster: Cluster,
        config: ConsumerConfig,
        subscription: Subscription,
    ) -> Result<Self, ConsumerError> {
        let group = config.group_id.clone().ok_or(ConsumerError::NoGroup)?;
        let (mut consumer, standing) = Self::new(cluster.clone(), config);
        let (sender, events) = mpsc::channel(4);
        let (config, last_poll) = (consumer.config.clone(), LastPoll::default());
        let member =
            Member::new(cluster, config, &group, subscription, sender, last_poll.clone(), standing);
        let task = tokio::spawn(member.run());
        consumer.membership = Some(Membership { events, last_poll, revoked: None, task });
        Ok(consumer)
    }

    /// The partitions that are being read.
    pub fn assignment(&self) -> Vec<TopicPartition> {
        self.fetcher.assignment()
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
                // Nothing waits for it. If it fails or the queue is full, the next commit covers
                // it.
                if let Some(commits) = &self.commits {
                    let _ = commits.try_send((self.positions(), oneshot::channel().0));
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
        let (event, revoked) = match events {
            MemberEvent::Assigned(partitions) => {
                self.fetcher.add(&partitions);
                (Event::Assigned(partitions), None)
            }
            MemberEvent::Revoked(ids, reply) => (Event::Revoked(ids.clone()), Some((ids, reply))),
            MemberEvent::Lost(ids, reply) => (Event::Lost(ids.clone()), Some((ids, reply))),
            MemberEvent::Delayed(error) => (Event::Delayed(error), None),
            MemberEvent::Failed(error) => {
                self.fetcher.remove(&self.assignment());
                return Err(error);
            }
        };
        if let Some(membership) = &mut self.membership {
            membership.revoked = revoked;
        }
        Ok(event)
    }

    /// Gives up the partitions, and lets the member rejoin once their offsets are committed. For
    /// lost partitions the coordinator decides whether that is still allowed.
    async fn release_revoked(&mut self) {
        let Some(Membership { revoked: revoked @ Some(_), .. }) = &mut self.membership else {
            return;
        };
        let place = match (&self.commits, self.config.auto_commit_interval) {
            (Some(commits), Some(_)) => commits.reserve().await.ok(),
            _ => None,
        };
        let Some((partitions, reply)) = revoked.take() else { return };
        if let Some(place) = place {
            place.send((self.fetcher.positions(), reply));
        }
        self.fetcher.remove(&partitions);
    }

    /// Commits these offsets, usually [`Self::positions`], and waits for the coordinator.
    pub async fn commit(&self, offsets: Offsets) -> Result<(), ConsumerError> {
        let commits = self.commits.as_ref().ok_or(ConsumerError::NoGroup)?;
        let (reply, outcome) = oneshot::channel();
        let _ = commits.send((offsets, reply)).await;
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
