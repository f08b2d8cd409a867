use super::FetchState::{Fetching, Truncating};
use super::*;

fn end(epoch: i32, offset: i64) -> Option<EpochEnd> {
    Some((LeaderEpoch(epoch), Offset(offset)))
}

/// By default it is empty.
#[derive(Clone, Copy, Default)]
struct Log {
    topic_id: Option<TopicId>,
    /// Its only epoch, and where that ends.
    epoch: Option<EpochEnd>,
    is_in_doubt: bool,
    is_full: bool,
}

impl FollowerLog for Log {
    fn topic_id(&self) -> Option<TopicId> {
        self.topic_id
    }

    fn offsets(&self) -> Offsets {
        Offsets { log_end: self.epoch.unwrap_or_default().1, ..Offsets::default() }
    }

    fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }

    fn is_writable(&self) -> bool {
        !self.is_full
    }

    fn latest_epoch(&self) -> Option<LeaderEpoch> {
        Some(self.epoch?.0)
    }

    fn end_offset_for_epoch(&self, _: LeaderEpoch) -> Option<EpochEnd> {
        self.epoch
    }

    fn throttle_time(&self, _: Instant) -> Duration {
        Duration::ZERO
    }
}

fn new_fetcher() -> Fetcher<Log> {
    Fetcher::new(BrokerId(2), FetcherSettings::default())
}

/// At the newest level, with `t-0` in epoch 9.
fn fetcher_of(log: Log) -> Fetcher<Log> {
    let settings = FetcherSettings {
        truncates_on_fetch: true,
        fetches_by_topic_id: true,
        ..Default::default()
    };
    let mut fetcher = Fetcher::new(BrokerId(2), settings);
    fetcher.add(partition("t-0"), log, LeaderEpoch(9));
    fetcher
}

fn partition(name: &str) -> TopicPartition {
    name.parse().unwrap()
}

fn next_fetch(fetcher: &mut Fetcher<Log>) -> Fetch {
    match fetcher.next_request(Instant::now()) {
        Some(Request::Fetch(fetch)) => fetch,
        _ => panic!("a fetch was due"),
    }
}

/// Answers for `t-0` with this diverging epoch, and takes the step that follows, if any.
fn answer_fetch(
    fetcher: &mut Fetcher<Log>,
    answer: Result<Option<EpochEnd>, ErrorCode>,
) -> Option<(LogChange<()>, FetchState)> {
    let (high_watermark, log_start) = Default::default();
    let fetched = answer.map(|diverging_epoch| FetchedRecords {
        records: (),
        high_watermark,
        log_start,
        diverging_epoch,
    });
    let response = FetchResponse { session_id: 7, partitions: vec![(partition("t-0"), fetched)] };
    let (id, step) = fetcher.fetch_answered(Ok(response)).pop()?;
    let (change, next) = step.unwrap();
    fetcher.log_changed(&id, Some(next), Instant::now());
    Some((change, next))
}

#[test]
fn only_the_first_fetch_of_an_epoch_has_the_leader_compare_the_logs() {
    let mut fetcher = fetcher_of(Log { epoch: end(3, 70), ..Log::default() });
    assert_eq!(next_fetch(&mut fetcher).partitions[0].1.last_fetched_epoch, Some(LeaderEpoch(3)));
    assert!(matches!(answer_fetch(&mut fetcher, Ok(None)), Some((LogChange::Append(_), Fetching))));
    assert_eq!(next_fetch(&mut fetcher).partitions[0].1.last_fetched_epoch, None);
}

#[test]
fn a_diverging_epoch_truncates_and_what_it_leaves_open_is_asked_apart() {
    let step = |answer| {
        let mut fetcher = fetcher_of(Log { epoch: end(3, 70), ..Log::default() });
        next_fetch(&mut fetcher);
        answer_fetch(&mut fetcher, answer).unwrap()
    };
    assert!(matches!(step(Ok(end(3, 50))), (LogChange::Truncate(Offset(50)), Fetching)));
    assert!(matches!(step(Ok(end(2, 50))), (LogChange::Truncate(_), Truncating)));
    assert!(matches!(step(Err(ErrorCode::OffsetOutOfRange)), (LogChange::Nothing, Truncating)));
}

#[test]
fn after_a_diverging_epoch_a_new_session_has_the_leader_repeat_its_offsets() {
    let mut fetcher = fetcher_of(Log { epoch: end(3, 70), ..Log::default() });
    next_fetch(&mut fetcher);
    answer_fetch(&mut fetcher, Ok(end(3, 50)));
    assert!(!next_fetch(&mut fetcher).session.is_incremental());
}

#[test]
fn the_answer_to_a_fetch_of_an_earlier_epoch_is_not_taken_for_a_comparison() {
    let log = Log { epoch: end(3, 70), ..Log::default() };
    let mut fetcher = fetcher_of(log);
    next_fetch(&mut fetcher);
    fetcher.add(partition("t-0"), log, LeaderEpoch(10));
    assert!(answer_fetch(&mut fetcher, Ok(None)).is_none());
}

#[test]
fn a_log_in_doubt_or_on_a_full_disk_or_without_epochs_does_not_begin_with_a_fetch() {
    let sound = Log { epoch: end(3, 70), ..Log::default() };
    for log in [Log::default(), Log { is_in_doubt: true, ..sound }, Log { is_full: true, ..sound }]
    {
        assert!(matches!(
            fetcher_of(log).next_request(Instant::now()),
            Some(Request::EpochEnds(_))
        ));
    }
}

#[test]
fn one_topic_without_an_id_has_a_new_session_name_all_topics() {
    let log = Log { topic_id: Some(TopicId::random()), epoch: end(3, 70), ..Log::default() };
    let mut fetcher = fetcher_of(log);
    let round = |fetcher: &mut Fetcher<Log>| {
        let fetch = next_fetch(fetcher);
        assert!(
            fetch.partitions.iter().all(|(_, it)| it.topic_id.is_some() == fetch.uses_topic_ids)
        );
        answer_fetch(fetcher, Ok(None));
        (fetch.uses_topic_ids, fetch.session.is_incremental())
    };
    assert_eq!([round(&mut fetcher), round(&mut fetcher)], [(true, false), (true, true)]);
    fetcher.add(partition("u-0"), Log { topic_id: None, ..log }, LeaderEpoch(0));
    assert_eq!([round(&mut fetcher), round(&mut fetcher)], [(false, false), (false, true)]);
    fetcher.remove(&partition("u-0"));
    assert_eq!(round(&mut fetcher), (true, false));
}

#[test]
fn a_new_epoch_during_a_fetch_replaces_the_session_but_a_new_partition_does_not() {
    let (mut fetcher, now) = (new_fetcher(), Instant::now());
    let mut is_incremental_after_adding = |id: &str, epoch| {
        let id = id.parse::<TopicPartition>().unwrap();
        fetcher.remove(&id);
        fetcher.add(id.clone(), Log::default(), LeaderEpoch(epoch));
        fetcher.fetch_answered::<()>(Ok(FetchResponse { session_id: 7, partitions: Vec::new() }));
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
    fetcher.add(failing.clone(), Log::default(), LeaderEpoch(0));
    fetcher.add(healthy.clone(), Log::default(), LeaderEpoch(0));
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
