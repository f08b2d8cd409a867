//! The followers of one leader: how each truncates its log, and then fetches.
//!
//! **States.** Each partition is in one [`FetchState`]:
//!
//! ```text
//!   new leader epoch --> Starting --> Comparing -------+
//!                           |             |            v
//!                           +-------> Truncating --> Fetching <--> OutOfRange
//!                                       ^    |
//!                                       +----+  the leader named an epoch that this log lacks
//! ```
//!
//! `Truncating` asks where the logs part in a request of its own. From level 2.7 on, `Comparing`
//! saves that round trip: the first fetch names the log's last epoch, and the leader sends either
//! records or the place to truncate at. What one such answer does not settle is left to
//! `Truncating`.
//!
//! A log that may have lost records passes through `OutOfRange` once before it fetches, to learn
//! how far it has to come. Apart from that a partition is ready for its next step, in the fetch
//! session, or paused after a failure or by the throttle.
//!
//! **Events.** Partitions are added and removed. [`Fetcher::next_request`] says what to ask the
//! leader. The answer turns into a [`LogChange`] for each partition, which the driver applies and
//! reports to [`Fetcher::log_changed`].
//!
//! **Invariant.** A partition fetches only once its log is a prefix of the leader's. A fetch tells
//! the leader that the follower holds everything below its offset, so that would be a lie before.
//! The fetch of `Comparing` is the exception, because the leader checks it before believing it.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::time::{Duration, Instant};

use indexmap::{IndexMap, IndexSet};
use zurau_storage::Offsets;
use zurau_wire::ids::{BrokerId, LeaderEpoch, Offset, TopicId, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use super::fetch::{EpochEnd, Fetch, FetchPosition, Reader, SessionRequest};

/// Most refusals mean that the leader has not yet heard from the controller, which takes a moment.
const FIRST_BACKOFF: Duration = Duration::from_millis(2);

/// The `replica.fetch.*` settings, and what the level adds to Fetch.
#[derive(Clone, Copy, Default)]
pub struct FetcherSettings {
    pub max_wait: Duration,
    pub min_bytes: usize,
    pub partition_max_bytes: usize,
    pub response_max_bytes: usize,
    pub max_backoff: Duration,
    pub truncates_on_fetch: bool,
    pub fetches_by_topic_id: bool,
}

/// What a fetcher reads of a follower's log.
pub trait FollowerLog {
    fn topic_id(&self) -> Option<TopicId>;
    fn offsets(&self) -> Offsets;
    fn is_in_doubt(&self) -> bool;
    fn is_writable(&self) -> bool;
    fn latest_epoch(&self) -> Option<LeaderEpoch>;
    fn end_offset_for_epoch(&self, epoch: LeaderEpoch) -> Option<EpochEnd>;
    /// How long `follower.replication.throttled.rate` holds this log back while it is out of sync.
    fn throttle_time(&self, now: Instant) -> Duration;
}

/// The leader's answer for each partition.
pub type Answers<T> = HashMap<TopicPartition, Result<T, ErrorCode>>;

pub struct EpochQuery {
    pub partition: TopicPartition,
    pub current_epoch: LeaderEpoch,
    /// The last epoch in the follower's log. A log without epochs has nothing to ask.
    pub last_epoch: Option<LeaderEpoch>,
}

pub enum Request {
    /// OffsetForLeaderEpoch. Each answer goes to [`Fetcher::epoch_end_answered`].
    EpochEnds(Vec<EpochQuery>),
    /// ListOffsets for the log start and end. Each answer goes to [`Fetcher::log_range_answered`].
    LogRanges(Vec<(TopicPartition, LeaderEpoch)>),
    /// The answer goes to [`Fetcher::fetch_answered`].
    Fetch(Fetch),
}

/// What the leader sent for one partition.
pub struct FetchedRecords<R> {
    pub records: R,
    pub high_watermark: Offset,
    pub log_start: Offset,
    /// Set, in place of records, if the follower holds records that the leader does not.
    pub diverging_epoch: Option<EpochEnd>,
}

pub struct FetchResponse<R> {
    pub session_id: i32,
    pub partitions: Vec<(TopicPartition, Result<FetchedRecords<R>, ErrorCode>)>,
}

/// What to do to a follower's log.
pub enum LogChange<R> {
    Nothing,
    /// Discard the records from this offset on.
    Truncate(Offset),
    /// Discard the whole log, because the leader's begins after its end.
    StartOver(Offset),
    Append(FetchedRecords<R>),
}

/// A change, and the state that follows if it succeeds.
pub type Step<R> = Result<(LogChange<R>, FetchState), ErrorCode>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchState {
    /// It has asked nothing under its leader epoch yet.
    Starting,
    /// It fetches on condition that the leader's log has its last epoch, at least as far.
    Comparing,
    /// It asks where its log parts from the leader's.
    Truncating,
    /// Its log ends outside the range that the leader holds, or may do so.
    OutOfRange,
    Fetching,
}

pub struct Follower<L> {
    pub log: L,
    pub epoch: LeaderEpoch,
    /// `None` if it is fetched by name.
    topic_id: Option<TopicId>,
    state: FetchState,
    /// How many steps in a row have failed.
    pub failures: u32,
    /// The leader's, as of its last answer. A follower that has reached it is never throttled.
    leader_high_watermark: Option<Offset>,
    /// For a log in doubt, the leader's log end. The high watermark would not do, because the
    /// leader may yet raise it on the word of a fetch from before the loss.
    doubt_ends_at: Option<Offset>,
}

pub struct Fetcher<L> {
    me: BrokerId,
    settings: FetcherSettings,
    followers: IndexMap<TopicPartition, Follower<L>>,
    /// Those whose next step is to be taken. The others are in the session, or are paused.
    ready: IndexSet<TopicPartition>,
    paused: BinaryHeap<Reverse<(Instant, TopicPartition)>>,
    /// Whether the last request was not a Fetch. Paused partitions then stay paused, or two that
    /// keep failing could take turns and keep the others from ever fetching.
    is_fetch_delayed: bool,
    session: Session,
}

impl<L: FollowerLog> Fetcher<L> {
    pub fn new(me: BrokerId, settings: FetcherSettings) -> Self {
        let (followers, ready, paused, session) = Default::default();
        Self { me, settings, followers, ready, paused, is_fetch_delayed: false, session }
    }

    pub fn add(&mut self, id: TopicPartition, log: L, epoch: LeaderEpoch) {
        let follower = Follower {
            topic_id: self.settings.fetches_by_topic_id.then(|| log.topic_id()).flatten(),
            log,
            epoch,
            state: FetchState::Starting,
            failures: 0,
            leader_high_watermark: None,
            doubt_ends_at: None,
        };
        // The leader's last answer for the old epoch may have been dropped, and within one session
        // it does not send the same high watermark twice.
        if self.session.positions.contains_key(&id) || self.session.changed.contains(&id) {
            self.session.reset();
        }
        self.followers.insert(id.clone(), follower);
        self.ready.insert(id);
    }

    pub fn remove(&mut self, id: &TopicPartition) {
        self.followers.swap_remove(id);
        self.session.set(id, None);
    }

    pub fn follower(&self, id: &TopicPartition) -> Option<&Follower<L>> {
        self.followers.get(id)
    }

    /// The leader may not have seen the last request, and no answer to it will come.
    pub fn connection_failed(&mut self) {
        self.session.reset();
        self.ready = self.followers.keys().cloned().collect();
    }

    /// When a paused partition is to be tried again.
    pub fn deadline(&self) -> Option<Instant> {
        self.paused.peek().map(|Reverse((until, _))| *until)
    }

    /// `None` if every partition is paused.
    pub fn next_request(&mut self, now: Instant) -> Option<Request> {
        while !self.is_fetch_delayed && self.deadline().is_some_and(|until| until <= now) {
            self.ready.extend(self.paused.pop().map(|Reverse((_, id))| id));
        }
        let (mut truncating, mut out_of_range) = (Vec::new(), Vec::new());
        for partition in std::mem::take(&mut self.ready) {
            let Some(Follower { log, epoch, state, .. }) = self.followers.get_mut(&partition)
            else {
                continue;
            };
            // A log in doubt must learn the leader's log end before it fetches. One on a full disk
            // must not fetch its way into the ISR, and is kept out by failing to truncate.
            if *state == FetchState::Starting
                && self.settings.truncates_on_fetch
                && !log.is_in_doubt()
                && log.is_writable()
                && log.latest_epoch().is_some()
            {
                *state = FetchState::Comparing;
            }
            match state {
                FetchState::Starting | FetchState::Truncating => {
                    let (current_epoch, last_epoch) = (*epoch, log.latest_epoch());
                    truncating.push(EpochQuery { partition, current_epoch, last_epoch });
                }
                FetchState::OutOfRange => out_of_range.push((partition, *epoch)),
                FetchState::Comparing | FetchState::Fetching => {
                    self.add_to_session(&partition, now)
                }
            }
        }
        self.is_fetch_delayed = !(truncating.is_empty() && out_of_range.is_empty());
        if !truncating.is_empty() {
            self.ready.extend(out_of_range.into_iter().map(|(id, _)| id));
            Some(Request::EpochEnds(truncating))
        } else if !out_of_range.is_empty() {
            Some(Request::LogRanges(out_of_range))
        } else if self.session.positions.is_empty() {
            None
        } else {
            Some(Request::Fetch(self.session.request(self.me, self.settings)))
        }
    }

    /// Puts a partition into the session at its log end, unless the throttle holds it back.
    fn add_to_session(&mut self, id: &TopicPartition, now: Instant) {
        let Follower { log, epoch, topic_id, state, leader_high_watermark, .. } =
            &self.followers[id];
        let Offsets { log_start, log_end, .. } = log.offsets();
        if leader_high_watermark.is_none_or(|it| log_end < it) {
            let wait = log.throttle_time(now);
            if !wait.is_zero() {
                // Not for the whole time, because the throttle may be lifted meanwhile.
                return self.pause(id, now + wait.min(self.backoff(u32::MAX)));
            }
        }
        let is_comparing = *state == FetchState::Comparing;
        let position = FetchPosition {
            topic_id: *topic_id,
            epoch: Some(*epoch),
            offset: log_end,
            last_fetched_epoch: is_comparing.then(|| log.latest_epoch()).flatten(),
            log_start,
            max_bytes: self.settings.partition_max_bytes,
        };
        self.session.set(id, Some(position));
    }

    /// The leader has said where the follower's last epoch ends in its own log.
    pub fn epoch_end_answered<R>(
        &self,
        query: &EpochQuery,
        ends: &Answers<Option<EpochEnd>>,
    ) -> Step<R> {
        let log = &self.followers[&query.partition].log;
        let leaders = query.last_epoch.map(|_| answer(ends, &query.partition)).transpose()?;
        Ok(truncate(log, leaders.flatten()))
    }

    /// The leader has said where its log starts and ends. The follower's end moves into that range.
    pub fn log_range_answered<R>(
        &mut self,
        id: &TopicPartition,
        ranges: &Answers<(Offset, Offset)>,
    ) -> Step<R> {
        let follower = &mut self.followers[id];
        let ((start, end), ours) = (answer(ranges, id)?, follower.log.offsets().log_end);
        follower.doubt_ends_at = follower.log.is_in_doubt().then_some(end);
        let change = if end < ours {
            LogChange::Truncate(end)
        } else if ours < start {
            LogChange::StartOver(start)
        } else {
            LogChange::Nothing
        };
        Ok((change, FetchState::Fetching))
    }

    pub fn fetch_answered<R>(
        &mut self,
        response: Result<FetchResponse<R>, ErrorCode>,
    ) -> Vec<(TopicPartition, Step<R>)> {
        let Ok(FetchResponse { session_id, partitions }) = response else {
            self.session.reset();
            return Vec::new();
        };
        self.session.answered(session_id);
        let steps = partitions.into_iter().filter_map(|(id, outcome)| {
            // One that was removed, or given a new epoch, during the fetch has left the session.
            let is_in_session = |it: &&mut Follower<L>| {
                matches!(it.state, FetchState::Comparing | FetchState::Fetching)
            };
            let follower = self.followers.get_mut(&id).filter(is_in_session)?;
            let step = match outcome {
                Ok(FetchedRecords { diverging_epoch: leaders @ Some(_), .. }) => {
                    // The offsets in this answer cannot be used yet, and within one session a Java
                    // leader does not send them twice.
                    self.session.reset();
                    Ok(truncate(&follower.log, leaders))
                }
                Ok(fetched) => {
                    follower.leader_high_watermark = Some(fetched.high_watermark);
                    Ok((LogChange::Append(fetched), FetchState::Fetching))
                }
                // The leader may have been unable to compare the logs.
                Err(ErrorCode::OffsetOutOfRange) if follower.state == FetchState::Comparing => {
                    Ok((LogChange::Nothing, FetchState::Truncating))
                }
                Err(ErrorCode::OffsetOutOfRange) => {
                    Ok((LogChange::Nothing, FetchState::OutOfRange))
                }
                Err(error) => Err(error),
            };
            Some((id, step))
        });
        steps.collect()
    }

    /// A step has ended in this state, or with `None` has failed and is tried again after a pause.
    /// Returns the follower if it was in doubt and has now caught up.
    pub fn log_changed(
        &mut self,
        id: &TopicPartition,
        next: Option<FetchState>,
        now: Instant,
    ) -> Option<&Follower<L>> {
        let (index, _, follower) = self.followers.get_full_mut(id)?;
        let Some(next) = next else {
            follower.failures = follower.failures.saturating_add(1);
            let failures = follower.failures;
            self.pause(id, now + self.backoff(failures));
            return None;
        };
        if matches!(follower.state, FetchState::Comparing | FetchState::Fetching) {
            follower.failures = 0;
        }
        follower.state = next;
        self.ready.insert(id.clone());
        follower.doubt_ends_at.take_if(|end| follower.log.offsets().log_end >= *end)?;
        Some(&self.followers[index])
    }

    fn pause(&mut self, id: &TopicPartition, until: Instant) {
        self.session.set(id, None);
        self.paused.push(Reverse((until, id.clone())));
    }

    /// Doubles with each failure, up to `replica.fetch.backoff.ms`.
    pub fn backoff(&self, failures: u32) -> Duration {
        let doubled = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)));
        doubled.min(self.settings.max_backoff.max(FIRST_BACKOFF))
    }
}

fn answer<T: Copy>(answers: &Answers<T>, id: &TopicPartition) -> Result<T, ErrorCode> {
    answers.get(id).copied().unwrap_or(Err(ErrorCode::UnknownTopicOrPartition))
}

/// The step that follows the leader's answer about the follower's last epoch.
fn truncate<R>(log: &impl FollowerLog, leaders: Option<EpochEnd>) -> (LogChange<R>, FetchState) {
    let (offset, next) =
        truncation(leaders, |it| log.end_offset_for_epoch(it), log.offsets().high_watermark);
    let needs_leaders_end = next == FetchState::Fetching && log.is_in_doubt();
    (LogChange::Truncate(offset), if needs_leaders_end { FetchState::OutOfRange } else { next })
}

/// Where a follower truncates, given the leader's answer about the follower's last epoch (KIP-101).
///
/// For example, the follower's epoch 3 ends at offset 70 and the leader's at 50. Offsets 50 to 69
/// were then written by a leader that was replaced before it committed them, so they go.
fn truncation(
    leaders: Option<EpochEnd>,
    ours: impl FnOnce(LeaderEpoch) -> Option<EpochEnd>,
    high_watermark: Offset,
) -> (Offset, FetchState) {
    // Logs in the old message formats have no epochs. Only what was committed is surely shared.
    let Some((epoch, leaders_end)) = leaders else { return (high_watermark, FetchState::Fetching) };
    match ours(epoch) {
        Some((ours, end)) if ours == epoch => (end.min(leaders_end), FetchState::Fetching),
        // The leader named an epoch that we lack, so we ask again about our one before (KIP-279).
        Some((_, end)) => (end, FetchState::Truncating),
        None => (leaders_end, FetchState::Fetching),
    }
}

/// The follower's end of an incremental fetch session: what the leader has been told.
struct Session {
    next: SessionRequest,
    positions: IndexMap<TopicPartition, FetchPosition>,
    /// The partitions that have moved or left since the last request.
    changed: IndexSet<TopicPartition>,
    /// The next request replaces the session, whatever the answer to the one in flight.
    is_reset: bool,
    /// How many of the positions have no topic id. One is enough for all to go by name.
    without_topic_id: usize,
    /// Whether the last request named topics by id.
    uses_topic_ids: bool,
}

impl Default for Session {
    fn default() -> Self {
        let next = SessionRequest { id: SessionRequest::NO_ID, epoch: SessionRequest::OPEN };
        let (positions, changed, is_reset, without_topic_id, uses_topic_ids) = Default::default();
        Self { next, positions, changed, is_reset, without_topic_id, uses_topic_ids }
    }
}

impl Session {
    /// Sets where a partition is fetched from, or with `None` takes it out.
    fn set(&mut self, id: &TopicPartition, position: Option<FetchPosition>) {
        let earlier = match position {
            Some(position) => self.positions.insert(id.clone(), position),
            None => self.positions.swap_remove(id),
        };
        let count =
            |it: Option<FetchPosition>| usize::from(it.is_some_and(|it| it.topic_id.is_none()));
        self.without_topic_id = self.without_topic_id + count(position) - count(earlier);
        if earlier != position {
            self.changed.insert(id.clone());
        }
    }

    fn request(&mut self, me: BrokerId, settings: FetcherSettings) -> Fetch {
        let mut named = Vec::from_iter(self.changed.drain(..));
        let uses_topic_ids = self.without_topic_id == 0;
        self.is_reset |=
            std::mem::replace(&mut self.uses_topic_ids, uses_topic_ids) != uses_topic_ids;
        if std::mem::take(&mut self.is_reset) {
            self.next.epoch = SessionRequest::OPEN;
        }
        if self.next.is_incremental() {
            named.sort_unstable();
        } else {
            named = self.positions.keys().cloned().collect();
            // Without a session the leader serves in this order, and the last could starve.
            fastrand::shuffle(&mut named);
        }
        let (mut partitions, mut forgotten) = (Vec::new(), Vec::new());
        for id in named {
            match self.positions.get(&id) {
                Some(position) => {
                    let topic_id = position.topic_id.filter(|_| uses_topic_ids);
                    partitions.push((id, FetchPosition { topic_id, ..*position }));
                }
                None => forgotten.push(id),
            }
        }
        let FetcherSettings { max_wait, min_bytes, response_max_bytes: max_bytes, .. } = settings;
        Fetch {
            reader: Reader::Follower(me),
            // The connection knows the registration, and adds it if the version has room.
            broker_epoch: None,
            session: self.next,
            uses_topic_ids,
            partitions,
            forgotten,
            min_bytes,
            max_bytes,
            max_wait,
        }
    }

    fn answered(&mut self, id: i32) {
        let has_session = id != SessionRequest::NO_ID;
        let epoch = if has_session { self.next.next_epoch() } else { SessionRequest::OPEN };
        self.next = SessionRequest { id, epoch };
    }

    fn reset(&mut self) {
        self.is_reset = true;
    }
}

#[cfg(test)]
mod tests;
