//! Serves a fetch: reads the partitions that are due, and sleeps until there is enough to send.

use std::pin::pin;
use std::sync::Arc;

use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::{Offset, TopicId, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use super::fetch_session::{Session, SessionCache};
use super::partition::{Context, Partition, PartitionRead, ReadLimit};
use crate::replication::platform::{Platform, Slice};
use crate::replication::rules::fetch::{Fetch, FetchPosition, Reader, SessionRequest};

/// A session ends past this, or partitions that do not exist could make it grow without bound.
const MOST_ERRORS: usize = 1000;

pub struct Fetched<S> {
    pub session_id: i32,
    pub partitions: Vec<FetchedPartition<S>>,
}

impl<S> Default for Fetched<S> {
    fn default() -> Self {
        Self { session_id: SessionRequest::NO_ID, partitions: Vec::new() }
    }
}

pub struct FetchedPartition<S> {
    pub partition: TopicPartition,
    /// The id by which the reader asked, if it did.
    pub topic_id: Option<TopicId>,
    pub from: Offset,
    pub outcome: Result<PartitionRead<S>, ErrorCode>,
}

impl<S> FetchedPartition<S> {
    pub fn bytes(&self) -> usize {
        self.outcome.as_ref().map_or(0, |read| read.bytes)
    }

    /// The log start offset, the last stable offset and the high watermark. A reader whose log
    /// diverges does not take them in, and must be told them again.
    fn offsets(&self) -> Option<[Offset; 3]> {
        let offsets =
            self.outcome.as_ref().ok().filter(|it| it.diverging_epoch.is_none())?.read.offsets;
        Some([offsets.log_start, offsets.last_stable, offsets.high_watermark])
    }

    /// Whether the reader must act on it, by asking elsewhere, truncating or giving up.
    fn needs_action(&self) -> bool {
        let Ok(read) = &self.outcome else { return true };
        read.preferred_replica.is_some() || read.diverging_epoch.is_some()
    }
}

pub(super) struct FetchServer<P: Platform> {
    context: Arc<Context<P>>,
    sessions: SessionCache,
    /// `fetch.max.bytes`.
    max_bytes: usize,
}

impl<P: Platform> FetchServer<P> {
    pub fn new(context: Arc<Context<P>>, settings: &Settings) -> Self {
        let slots = settings.get(keys::MAX_INCREMENTAL_FETCH_SESSION_CACHE_SLOTS);
        let max_bytes = settings.get(keys::FETCH_MAX_BYTES).map_or(usize::MAX, |it| it as usize);
        Self { context, sessions: SessionCache::new(slots as usize), max_bytes }
    }

    /// `find` gives a partition's replica, if the reader may read it.
    pub async fn serve(
        &self,
        mut fetch: Fetch,
        find: impl Fn(&TopicPartition) -> Result<Arc<Partition<P>>, ErrorCode>,
        interruption: impl Future<Output = ()>,
    ) -> Result<Fetched<Slice<P>>, ErrorCode> {
        let (platform, now) = (&self.context.platform, self.context.platform.now());
        fetch.max_bytes = fetch.max_bytes.min(self.max_bytes);
        let follower = if let Reader::Follower(id) = fetch.reader { Some(id) } else { None };
        let (id, mut session) = self.sessions.check_out(fetch.session, follower, now)?;
        if fetch.session.is_incremental() && session.uses_topic_ids != fetch.uses_topic_ids {
            self.sessions.close(id);
            return Err(ErrorCode::FetchSessionTopicIdError);
        }
        session.uses_topic_ids = fetch.uses_topic_ids;
        session.update(std::mem::take(&mut fetch.partitions), &fetch.forgotten);

        let mut interruption = pin!(interruption);
        let mut deadline = pin!(platform.sleep_until(now + fetch.max_wait));
        session.changes.want(missing_bytes::<Slice<P>>(&[], &session, &fetch));
        let mut answers = self.read_due(&mut session, &fetch, &find, true).await;
        let mut may_wait = !fetch.max_wait.is_zero() && !session.entries.is_empty();
        while may_wait && !self.can_answer(&answers, &session, &fetch) {
            session.changes.want(missing_bytes(&answers, &session, &fetch));
            may_wait = tokio::select! {
                biased;
                () = &mut deadline => false,
                () = session.changes.changed() => true,
                () = &mut interruption => false,
            };
            answers = self.read_due(&mut session, &fetch, &find, false).await;
        }

        for answer in &answers {
            if answer.outcome.as_ref().is_ok_and(|read| read.throttled) {
                self.context.leader_throttle.spend(answer.bytes(), platform.now());
            }
        }
        if id != SessionRequest::NO_ID {
            update_session(&mut session, &mut answers);
            if answers.iter().filter(|answer| answer.outcome.is_err()).count() > MOST_ERRORS {
                session.entries.clear();
            }
        }
        Ok(Fetched { session_id: self.sessions.check_in(id, session), partitions: answers })
    }

    pub fn close_session(&self, id: i32) {
        self.sessions.close(id);
    }

    async fn read_due(
        &self,
        session: &mut Session,
        fetch: &Fetch,
        find: impl Fn(&TopicPartition) -> Result<Arc<Partition<P>>, ErrorCode>,
        on_arrival: bool,
    ) -> Vec<FetchedPartition<Slice<P>>> {
        session.changes.drain_into(&mut session.due);
        let Fetch { max_bytes: bytes, broker_epoch, .. } = *fetch;
        let mut limit = ReadLimit { bytes, at_least_one: true, on_arrival, broker_epoch };
        let mut answers = Vec::with_capacity(session.due.len());
        for id in &session.due {
            let Some(entry) = session.entries.get(id) else { continue };
            let outcome = match find(id) {
                Ok(it) => it.read(&fetch.reader, entry.position, limit, &entry.subscription).await,
                Err(code) => Err(code),
            };
            let FetchPosition { topic_id, offset: from, .. } = entry.position;
            let answer = FetchedPartition { partition: id.clone(), topic_id, from, outcome };
            limit.bytes = limit.bytes.saturating_sub(answer.bytes());
            limit.at_least_one &= answer.bytes() == 0;
            answers.push(answer);
        }
        answers
    }

    fn can_answer(
        &self,
        answers: &[FetchedPartition<Slice<P>>],
        session: &Session,
        fetch: &Fetch,
    ) -> bool {
        // Deleted records wait for followers, and so do consumers that read from them.
        let is_news_to_a_follower = |answer: &FetchedPartition<_>| {
            let told = session.entries.get(&answer.partition).and_then(|entry| entry.told);
            told.zip(answer.offsets()).is_some_and(
                |(told @ [told_start, ..], offsets @ [start, ..])| {
                    told_start != start || (self.context.reads_from_followers && told != offsets)
                },
            )
        };
        // Waiting adds nothing to a read that a size limit or the end of a segment has stopped.
        let is_stopped = |answer: &FetchedPartition<_>| {
            answer.outcome.as_ref().is_ok_and(|it| it.read.ends_segment || it.read.leaves_more)
        };
        let bytes: usize = answers.iter().map(FetchedPartition::bytes).sum();
        bytes >= fetch.min_bytes.min(fetch.max_bytes)
            || answers.iter().any(FetchedPartition::needs_action)
            || bytes > 0 && answers.iter().any(is_stopped)
            || matches!(fetch.reader, Reader::Follower(_))
                && answers.iter().any(is_news_to_a_follower)
    }
}

/// The fewest further bytes with which [`FetchServer::can_answer`] may say yes: those that reach
/// `min_bytes`, or fill a partition's limit. A follower also waits for news that has no bytes.
fn missing_bytes<S>(answers: &[FetchedPartition<S>], session: &Session, fetch: &Fetch) -> usize {
    if fetch.min_bytes <= 1 || matches!(fetch.reader, Reader::Follower(_)) {
        return 1;
    }
    let bytes = answers.iter().map(FetchedPartition::bytes).sum();
    let rooms = answers.iter().filter_map(|answer| {
        let limit = session.entries.get(&answer.partition)?.position.max_bytes;
        Some(limit.saturating_sub(answer.bytes()))
    });
    let missing = fetch.min_bytes.min(fetch.max_bytes).saturating_sub(bytes);
    rooms.chain(session.least_max_bytes).fold(missing, usize::min)
}

/// Notes what the reader is about to be told, and drops the answers that tell it nothing new.
fn update_session<S>(session: &mut Session, answers: &mut Vec<FetchedPartition<S>>) {
    session.due.clear();
    let still_due =
        answers.iter().filter(|it| !it.outcome.as_ref().is_ok_and(|it| it.is_caught_up));
    // Partitions that were served go to the back, so that none starves under `max_bytes`.
    let (served, unserved): (Vec<_>, Vec<_>) = still_due.partition(|answer| answer.bytes() > 0);
    session.due.extend(unserved.into_iter().chain(served).map(|it| it.partition.clone()));
    answers.retain(|answer| {
        let Some(entry) = session.entries.get_mut(&answer.partition) else { return false };
        let told = std::mem::replace(&mut entry.told, answer.offsets());
        told != entry.told || answer.bytes() > 0 || answer.needs_action()
    });
}
