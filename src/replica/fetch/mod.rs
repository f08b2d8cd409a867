//! Serves a fetch: reads the partitions that are due, and sleeps until there is enough to send.

mod session;

use std::pin::pin;
use std::time::{Duration, Instant};

use session::Session;
pub use session::SessionRequest;
pub(super) use session::Sessions;

use super::partition::{Allowance, Reading};
use super::{Position, Reader, Replicas};
use crate::ids::{BrokerId, Offset, TopicPartition};
use crate::protocol::ErrorCode;

/// A session ends past this, or partitions that do not exist could make it grow without bound.
const MOST_ERRORS: usize = 1000;

pub struct Fetch {
    pub reader: Reader,
    pub session: SessionRequest,
    /// Every partition, or in an incremental fetch those whose position has changed.
    pub partitions: Vec<(TopicPartition, Position)>,
    pub forgotten: Vec<TopicPartition>,
    pub min_bytes: usize,
    pub max_bytes: usize,
    pub max_wait: Duration,
}

#[derive(Default)]
pub struct Fetched {
    pub session_id: i32,
    pub answers: Vec<Answer>,
}

pub struct Answer {
    pub partition: TopicPartition,
    pub from: Offset,
    pub outcome: Result<Reading, ErrorCode>,
}

impl Answer {
    pub fn bytes(&self) -> usize {
        let slice = self.outcome.as_ref().ok().and_then(|reading| reading.read.slice.as_ref());
        slice.map_or(0, |slice| slice.len)
    }

    fn marks(&self) -> Option<[Offset; 3]> {
        let offsets = self.outcome.as_ref().ok()?.read.offsets;
        Some([offsets.log_start, offsets.last_stable, offsets.high_watermark])
    }

    /// Whether the reader must act on it, by asking elsewhere or giving up.
    fn is_referral(&self) -> bool {
        self.outcome.as_ref().map_or(true, |reading| reading.preferred_replica.is_some())
    }
}

impl Replicas {
    /// Answers once `min_bytes` are there, `max_wait` is over, or `interruption` completes.
    /// `may_read` is asked before each read, because a session can outlast a permission.
    pub async fn fetch(
        &self,
        mut fetch: Fetch,
        may_read: impl Fn(&str) -> Result<(), ErrorCode>,
        interruption: impl Future<Output = ()>,
    ) -> Result<Fetched, ErrorCode> {
        let now = Instant::now();
        let follower = if let Reader::Follower(id) = fetch.reader { Some(id) } else { None };
        let (id, mut session) = self.sessions.check_out(fetch.session, follower, now)?;
        session.update(std::mem::take(&mut fetch.partitions), &fetch.forgotten);

        let mut interruption = pin!(interruption);
        let mut deadline = pin!(tokio::time::sleep_until((now + fetch.max_wait).into()));
        let mut answers = self.read_due(&mut session, &fetch, &may_read, true).await;
        let mut may_wait = !fetch.max_wait.is_zero() && !session.entries.is_empty();
        while may_wait && !self.suffices(&answers, &session, &fetch) {
            may_wait = tokio::select! {
                biased;
                () = &mut deadline => false,
                () = session.inbox.changed() => true,
                () = &mut interruption => false,
            };
            answers = self.read_due(&mut session, &fetch, &may_read, false).await;
        }

        for answer in &answers {
            if answer.outcome.as_ref().is_ok_and(|reading| reading.throttled) {
                self.context.leader_throttle.spend(answer.bytes(), Instant::now());
            }
        }
        if id != SessionRequest::NO_ID {
            remember(&mut session, &mut answers);
            if answers.iter().filter(|answer| answer.outcome.is_err()).count() > MOST_ERRORS {
                session.entries.clear();
            }
        }
        Ok(Fetched { session_id: self.sessions.check_in(id, session), answers })
    }

    /// A follower's connection has closed: what it reported over it is no longer evidence.
    pub fn follower_disconnected(&self, follower: BrokerId, session_id: i32) {
        self.sessions.close(session_id);
        self.all().iter().for_each(|partition| partition.forget_follower(follower));
    }

    async fn read_due(
        &self,
        session: &mut Session,
        fetch: &Fetch,
        may_read: impl Fn(&str) -> Result<(), ErrorCode>,
        on_arrival: bool,
    ) -> Vec<Answer> {
        session.inbox.drain_into(&mut session.due);
        let mut allowance = Allowance { bytes: fetch.max_bytes, at_least_one: true, on_arrival };
        let mut answers = Vec::with_capacity(session.due.len());
        for id in &session.due {
            let Some(entry) = session.entries.get(id) else { continue };
            let allowed = may_read(&id.topic);
            let outcome = match allowed.and_then(|()| self.partition(&id.topic, id.partition)) {
                Ok(it) => it.read(&fetch.reader, entry.position, allowance, &entry.interest).await,
                Err(code) => Err(code),
            };
            let answer = Answer { partition: id.clone(), from: entry.position.offset, outcome };
            allowance.bytes = allowance.bytes.saturating_sub(answer.bytes());
            allowance.at_least_one &= answer.bytes() == 0;
            answers.push(answer);
        }
        answers
    }

    fn suffices(&self, answers: &[Answer], session: &Session, fetch: &Fetch) -> bool {
        // Deleted records wait for followers, and so do consumers that read from them.
        let is_news_to_a_follower = |answer: &Answer| {
            let told = session.entries.get(&answer.partition).and_then(|entry| entry.told);
            told.zip(answer.marks()).is_some_and(
                |(told @ [told_start, ..], marks @ [start, ..])| {
                    told_start != start || (self.context.reads_from_followers && told != marks)
                },
            )
        };
        // Waiting adds nothing to a read that a size limit or the end of a segment has stopped.
        let is_stopped = |answer: &Answer| {
            answer.outcome.as_ref().is_ok_and(|it| it.read.ends_segment || it.read.leaves_more)
        };
        let bytes: usize = answers.iter().map(Answer::bytes).sum();
        bytes >= fetch.min_bytes.min(fetch.max_bytes)
            || answers.iter().any(Answer::is_referral)
            || bytes > 0 && answers.iter().any(is_stopped)
            || matches!(fetch.reader, Reader::Follower(_))
                && answers.iter().any(is_news_to_a_follower)
    }
}

/// Notes what the reader is about to be told, and drops the answers that tell it nothing new.
fn remember(session: &mut Session, answers: &mut Vec<Answer>) {
    session.due.clear();
    let unsettled = answers.iter().filter(|it| !it.outcome.as_ref().is_ok_and(|it| it.settled));
    // Partitions that were served go to the back, so that none starves under `max_bytes`.
    let (served, unserved): (Vec<_>, Vec<_>) = unsettled.partition(|answer| answer.bytes() > 0);
    session.due.extend(unserved.into_iter().chain(served).map(|it| it.partition.clone()));
    answers.retain(|answer| {
        let Some(entry) = session.entries.get_mut(&answer.partition) else { return false };
        let told = std::mem::replace(&mut entry.told, answer.marks());
        told != entry.told || answer.bytes() > 0 || answer.is_referral()
    });
}
