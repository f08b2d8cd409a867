//! A consumer with the behaviour and the settings of Java's, and the administration of groups.
//!
//! The [`fetcher`] reads whatever is assigned. Under a subscription, a [`member`] task decides what
//! that is. Commits go through one more task, which keeps them in order.

mod assignor;
mod chunk;
mod config;
mod embedded;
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
pub use self::chunk::Fetched;
pub use self::config::ConsumerConfig;
use self::fetcher::Fetcher;
use self::group::Seat;
pub use self::group::{Group, GroupDescription, MemberDescription, Offsets, list_groups};
pub use self::member::Subscription;
use self::member::{AwaySince, Member, News};
use super::admin::Position;
use super::cluster::{Cluster, ClusterError};

/// Where to read a partition from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The group's offset, or else where `auto.offset.reset` says.
    Committed,
    At(Position),
    Offset(Offset),
}

pub enum Event {
    Records(Fetched),
    /// The group gave us these. Whoever keeps offsets elsewhere seeks now.
    Assigned(Vec<TopicPartition>),
    /// These are ours until the next poll. Whoever commits by hand does so now.
    Revoked(Vec<TopicPartition>),
    /// Something is out of reach, and the consumer keeps trying.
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
type Receipt = oneshot::Sender<Result<(), ClusterError>>;

pub struct Consumer {
    config: Arc<ConsumerConfig>,
    fetcher: Fetcher,
    membership: Option<Membership>,
    seat: Seat,
    /// Holds one commit beside the one that is under way.
    commits: Option<mpsc::Sender<(Seat, Offsets, Receipt)>>,
    last_auto_commit: Instant,
}

struct Membership {
    news: mpsc::Receiver<News>,
    away_since: AwaySince,
    /// Present from [`Event::Revoked`] until the next poll.
    revoked: Option<Receipt>,
    task: JoinHandle<()>,
}

/// Marks the consumer as away when `poll` returns or is cancelled.
struct Polling(AwaySince);

impl Drop for Polling {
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
            let (commits, mut queue) = mpsc::channel::<(Seat, Offsets, Receipt)>(1);
            let mut group = Group::new(&cluster, id);
            tokio::spawn(async move {
                while let Some((seat, offsets, receipt)) = queue.recv().await {
                    let _ = receipt.send(group.commit_from(seat, &offsets).await);
                }
            });
            commits
        });
        let config = Arc::new(config);
        let mut fetcher = Fetcher::new(cluster, config.clone());
        fetcher.assign(partitions);
        let (seat, last_auto_commit) = (Seat::outside(), Instant::now());
        Self { config, fetcher, membership: None, seat, commits, last_auto_commit }
    }

    /// Joins the group of `group.id`, and reads what that assigns.
    pub fn subscribe(
        cluster: Cluster,
        config: ConsumerConfig,
        subscription: Subscription,
    ) -> Result<Self, ConsumerError> {
        let group = config.group_id.clone().ok_or(ConsumerError::NoGroup)?;
        let mut consumer = Self::assign(cluster.clone(), config, Vec::new());
        let (sender, news) = mpsc::channel(4);
        let (config, away_since) = (consumer.config.clone(), AwaySince::default());
        let member = Member::new(cluster, config, &group, subscription, sender, away_since.clone());
        let task = tokio::spawn(member.run());
        consumer.membership = Some(Membership { news, away_since, revoked: None, task });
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
            *membership.away_since.lock() = None;
            Polling(membership.away_since.clone())
        });
        self.release_revoked().await;
        loop {
            let interval = self.config.auto_commit_interval;
            let next_commit = self.last_auto_commit + interval.unwrap_or_default();
            if interval.is_some() && next_commit <= Instant::now() {
                self.auto_commit();
                // Even an interval of 0 must let the records through.
                self.last_auto_commit = Instant::now() + self.config.retry_backoff;
                continue;
            }
            let news = async {
                match &mut self.membership {
                    Some(membership) => membership.news.recv().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                news = news => return self.hear(news.ok_or(ConsumerError::Left)?),
                event = self.fetcher.next() => return event,
                () = sleep_until(next_commit), if interval.is_some() => {}
            }
        }
    }

    fn hear(&mut self, news: News) -> Result<Event, ConsumerError> {
        match news {
            News::Assigned(seat, partitions) => {
                self.seat = seat;
                self.fetcher.assign(partitions);
                Ok(Event::Assigned(self.fetcher.assignment()))
            }
            News::Revoked(receipt) => {
                if let Some(membership) = &mut self.membership {
                    membership.revoked = Some(receipt);
                }
                Ok(Event::Revoked(self.fetcher.assignment()))
            }
            News::Delayed(error) => Ok(Event::Delayed(error)),
            News::Failed(error) => {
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
        if let (Some(receipt), Some(place)) = (revoked.take(), place) {
            place.send((self.seat.clone(), self.fetcher.positions(), receipt));
        }
        self.fetcher.assign([]);
    }

    /// A commit that fails, or finds the queue full, is made good by the next.
    fn auto_commit(&self) {
        if let Some(commits) = &self.commits {
            let _ = commits.try_send((self.seat.clone(), self.positions(), oneshot::channel().0));
        }
    }

    /// Commits these offsets, usually [`Self::positions`], and waits for the coordinator.
    pub async fn commit(&self, offsets: Offsets) -> Result<(), ConsumerError> {
        let commits = self.commits.as_ref().ok_or(ConsumerError::NoGroup)?;
        let (receipt, outcome) = oneshot::channel();
        let _ = commits.send((self.seat.clone(), offsets, receipt)).await;
        Ok(outcome.await.expect("the committing task lives as long as its queue")?)
    }

    /// Commits, if commits are automatic, and leaves the group.
    pub async fn close(self) -> Result<(), ConsumerError> {
        let committed = match self.config.auto_commit_interval {
            Some(_) => self.commit(self.positions()).await,
            None => Ok(()),
        };
        if let Some(Membership { news, task, .. }) = self.membership {
            drop(news);
            let _ = task.await;
        }
        committed
    }
}
