//! The followers of one leader: how each truncates its log, and then fetches.
//!
//! **States.** Each partition is in one [`FetchState`]:
//!
//! ```text
//!   new leader epoch --> Truncating --> Fetching <--> OutOfRange
//!                          ^    |
//!                          +----+  the leader named an epoch that this log lacks
//! ```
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

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::time::{Duration, Instant};

use indexmap::{IndexMap, IndexSet};
use zurau_storage::Offsets;
use zurau_wire::ids::{BrokerId, LeaderEpoch, Offset, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use super::fetch::{EpochEnd, Fetch, FetchPosition, Reader, SessionRequest};

/// Most refusals mean that the leader has not yet heard from the controller, which takes a moment.
const FIRST_BACKOFF: Duration = Duration::from_millis(2);

/// The `replica.fetch.*` settings.
#[derive(Clone, Copy)]
pub struct FetcherSettings {
    pub max_wait: Duration,
    pub min_bytes: usize,
    pub partition_max_bytes: usize,
    pub response_max_bytes: usize,
    pub max_backoff: Duration,
}

/// What a fetcher reads of a follower's log.
pub trait FollowerLog {
    fn offsets(&self) -> Offsets;
    fn is_in_doubt(&self) -> bool;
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
    /// It has yet to find where its log parts from the leader's.
    Truncating,
    /// Its log ends outside the range that the leader holds, or may do so.
    OutOfRange,
    Fetching,
}

pub struct Follower<L> {
    pub log: L,
    pub epoch: LeaderEpoch,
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
        let (state, leader_high_watermark) = (FetchState::Truncating, None);
        let follower =
            Follower { log, epoch, state, failures: 0, leader_high_watermark, doubt_ends_at: None };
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
            let Some(Follower { log, epoch, state, .. }) = self.followers.get(&partition) else {
                continue;
            };
            match state {
                FetchState::Truncating => {
                    let (current_epoch, last_epoch) = (*epoch, log.latest_epoch());
                    truncating.push(EpochQuery { partition, current_epoch, last_epoch });
                }
                FetchState::OutOfRange => out_of_range.push((partition, *epoch)),
                FetchState::Fetching => self.add_to_session(&partition, now),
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
        let Follower { log, epoch, leader_high_watermark, .. } = &self.followers[id];
        let Offsets { log_start, log_end, .. } = log.offsets();
        if leader_high_watermark.is_none_or(|it| log_end < it) {
            let wait = log.throttle_time(now);
            if !wait.is_zero() {
                // Not for the whole time, because the throttle may be lifted meanwhile.
                return self.pause(id, now + wait.min(self.backoff(u32::MAX)));
            }
        }
        let (epoch, max_bytes) = (Some(*epoch), self.settings.partition_max_bytes);
        let (offset, last_fetched_epoch) = (log_end, None);
        let position = FetchPosition { epoch, offset, last_fetched_epoch, log_start, max_bytes };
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
        let (offset, next) = truncation(
            leaders.flatten(),
            |it| log.end_offset_for_epoch(it),
            log.offsets().high_watermark,
        );
        let needs_leaders_end = next == FetchState::Fetching && log.is_in_doubt();
        Ok((
            LogChange::Truncate(offset),
            if needs_leaders_end { FetchState::OutOfRange } else { next },
        ))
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
            let follower =
                self.followers.get_mut(&id).filter(|it| it.state == FetchState::Fetching)?;
            let step = match outcome {
                Ok(fetched) => {
                    follower.leader_high_watermark = Some(fetched.high_watermark);
                    Ok((LogChange::Append(fetched), FetchState::Fetching))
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
        if follower.state == FetchState::Fetching {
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
}

impl Default for Session {
    fn default() -> Self {
        let next = SessionRequest { id: SessionRequest::NO_ID, epoch: SessionRequest::OPEN };
        Self { next, positions: IndexMap::new(), changed: IndexSet::new(), is_reset: false }
    }
}

impl Session {
    /// Sets where a partition is fetched from, or with `None` takes it out.
    fn set(&mut self, id: &TopicPartition, position: Option<FetchPosition>) {
        let earlier = match position {
            Some(position) => self.positions.insert(id.clone(), position),
            None => self.positions.swap_remove(id),
        };
        if earlier != position {
            self.changed.insert(id.clone());
        }
    }

    fn request(&mut self, me: BrokerId, settings: FetcherSettings) -> Fetch {
        let mut named = Vec::from_iter(self.changed.drain(..));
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
                Some(position) => partitions.push((id, *position)),
                None => forgotten.push(id),
            }
        }
        let FetcherSettings { max_wait, min_bytes, response_max_bytes: max_bytes, .. } = settings;
        let (reader, session) = (Reader::Follower(me), self.next);
        Fetch { reader, session, partitions, forgotten, min_bytes, max_bytes, max_wait }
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
mod tests {
    use super::FetchState::{Fetching, Truncating};
    use super::*;

    fn end(epoch: i32, offset: i64) -> Option<EpochEnd> {
        Some((LeaderEpoch(epoch), Offset(offset)))
    }

    struct EmptyLog;

    impl FollowerLog for EmptyLog {
        fn offsets(&self) -> Offsets {
            Offsets::default()
        }

        fn is_in_doubt(&self) -> bool {
            false
        }

        fn latest_epoch(&self) -> Option<LeaderEpoch> {
            None
        }

        fn end_offset_for_epoch(&self, _: LeaderEpoch) -> Option<EpochEnd> {
            None
        }

        fn throttle_time(&self, _: Instant) -> Duration {
            Duration::ZERO
        }
    }

    fn new_fetcher() -> Fetcher<EmptyLog> {
        let (max_wait, min_bytes, partition_max_bytes, response_max_bytes, max_backoff) =
            Default::default();
        let settings = FetcherSettings {
            max_wait,
            min_bytes,
            partition_max_bytes,
            response_max_bytes,
            max_backoff,
        };
        Fetcher::new(BrokerId(2), settings)
    }

    #[test]
    fn a_new_epoch_during_a_fetch_replaces_the_session_but_a_new_partition_does_not() {
        let (mut fetcher, now) = (new_fetcher(), Instant::now());
        let mut is_incremental_after_adding = |id: &str, epoch| {
            let id = id.parse::<TopicPartition>().unwrap();
            fetcher.remove(&id);
            fetcher.add(id.clone(), EmptyLog, LeaderEpoch(epoch));
            fetcher
                .fetch_answered::<()>(Ok(FetchResponse { session_id: 7, partitions: Vec::new() }));
            assert!(matches!(fetcher.next_request(now), Some(Request::EpochEnds(_))));
            fetcher.log_changed(&id, Some(Fetching), now);
            let request = fetcher.next_request(now);
            matches!(request, Some(Request::Fetch(it)) if it.session.is_incremental())
        };
        is_incremental_after_adding("t-0", 0);

        assert!(is_incremental_after_adding("t-1", 0));
        assert!(!is_incremental_after_adding("t-0", 1));
    }

    #[test]
    fn a_partition_that_keeps_failing_to_truncate_does_not_keep_another_from_fetching() {
        let (mut fetcher, now) = (new_fetcher(), Instant::now());
        let [failing, healthy] = ["t-0", "t-1"].map(|id| id.parse::<TopicPartition>().unwrap());
        fetcher.add(failing.clone(), EmptyLog, LeaderEpoch(0));
        fetcher.add(healthy.clone(), EmptyLog, LeaderEpoch(0));
        assert!(matches!(fetcher.next_request(now), Some(Request::EpochEnds(_))));
        fetcher.log_changed(&failing, None, now);
        fetcher.log_changed(&healthy, Some(Fetching), now);

        let later = now + Duration::from_secs(1);
        assert!(matches!(fetcher.next_request(later), Some(Request::Fetch(_))));
        assert!(matches!(fetcher.next_request(later), Some(Request::EpochEnds(_))));
    }

    #[test]
    fn a_shared_epoch_is_cut_where_the_shorter_copy_ends() {
        assert_eq!(truncation(end(3, 50), |_| end(3, 70), Offset(9)), (Offset(50), Fetching));
        assert_eq!(truncation(end(3, 70), |_| end(3, 50), Offset(9)), (Offset(50), Fetching));
    }

    #[test]
    fn an_epoch_that_we_never_had_leads_to_another_question() {
        assert_eq!(truncation(end(2, 70), |_| end(1, 40), Offset(9)), (Offset(40), Truncating));
    }

    #[test]
    fn without_epochs_only_committed_records_are_kept() {
        assert_eq!(truncation(None, |_| end(3, 70), Offset(9)), (Offset(9), Fetching));
    }
}
