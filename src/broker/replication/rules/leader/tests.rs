use super::*;

const LAG: Duration = Duration::from_secs(10);

/// Broker 1 leads replicas 1, 2 and 3, in an epoch that began at offset 10.
struct Story {
    leader: Leader,
    local: Offsets,
    now: Instant,
}

fn ids(ids: &[i32]) -> Vec<BrokerId> {
    ids.iter().copied().map(BrokerId).collect()
}

impl Story {
    fn with_isr(isr: &[i32]) -> Self {
        let given = LeaderAndIsr {
            is_chosen: false,
            leader: Some(BrokerId(1)),
            epoch: LeaderEpoch(4),
            controller_epoch: ControllerEpoch(1),
            replicas: ids(&[1, 2, 3]),
            adding: Vec::new(),
            removing: Vec::new(),
            isr: ids(isr),
            version: ZkVersion(7),
        };
        let now = Instant::now();
        let local =
            Offsets { high_watermark: Offset(5), log_end: Offset(10), ..Offsets::default() };
        Self { leader: Leader::new(&given, local.log_end, LAG, now), local, now }
    }

    fn append(&mut self, records: i64) {
        self.leader.appending(self.local.log_end, self.now);
        self.local.log_end = self.local.log_end + records;
    }

    fn fetch_while(&mut self, live: bool, id: i32, offset: i64) -> Option<Vec<BrokerId>> {
        let offsets = FollowerOffsets { log_start: Offset(0), log_end: Offset(offset) };
        Some(self.leader.fetched(BrokerId(id), offsets, self.local, || live, self.now)?.isr)
    }

    fn fetch(&mut self, id: i32, offset: i64) -> Option<Vec<BrokerId>> {
        self.fetch_while(true, id, offset)
    }

    fn after(&mut self, seconds: u64) -> Option<Vec<BrokerId>> {
        self.now += Duration::from_secs(seconds);
        Some(self.leader.check_lag(self.local.log_end, self.now)?.isr)
    }

    fn watermark(&self) -> Option<i64> {
        Some(self.leader.high_watermark(self.local.log_end, self.now)?.0)
    }
}

#[test]
fn the_watermark_is_the_least_log_end_once_all_of_the_isr_has_fetched() {
    let mut story = Story::with_isr(&[1, 2, 3]);
    story.fetch(2, 10);
    assert_eq!(story.watermark(), None);
    story.fetch(3, 8);
    assert_eq!(story.watermark(), Some(8));
}

#[test]
fn an_idle_follower_is_never_dropped_and_its_lag_counts_from_the_next_append() {
    let mut story = Story::with_isr(&[1, 2]);
    story.fetch(2, 10);
    assert_eq!(story.after(3600), None);
    story.append(1);
    assert_eq!(story.after(9), None);
    assert_eq!(story.after(2), Some(ids(&[1])));
}

#[test]
fn a_follower_that_stays_one_fetch_behind_steady_traffic_stays_in_sync() {
    let mut story = Story::with_isr(&[1, 2]);
    for offset in 10..50 {
        story.append(1);
        story.fetch(2, offset);
        assert_eq!(story.after(1), None);
    }
}

#[test]
fn a_follower_that_fetches_but_falls_ever_further_behind_is_dropped() {
    let mut story = Story::with_isr(&[1, 2]);
    let dropped = (10..30).find_map(|offset| {
        story.append(5);
        story.fetch(2, offset);
        story.after(1)
    });
    assert_eq!(dropped, Some(ids(&[1])));
}

#[test]
fn until_an_isr_write_is_known_the_watermark_covers_the_old_and_the_new_isr() {
    let mut story = Story::with_isr(&[1, 2]);
    story.fetch(2, 9);
    assert_eq!(story.after(11), Some(ids(&[1])));
    assert_eq!(story.watermark(), Some(9));
    story.leader.stored(ids(&[1]), ZkVersion(8));
    assert_eq!(story.watermark(), Some(10));

    assert_eq!(story.fetch(3, 10), Some(ids(&[1, 3])));
    story.append(5);
    assert_eq!(story.after(60), None, "one write at a time");
    assert_eq!(story.watermark(), Some(10));
}

#[test]
fn after_a_version_conflict_the_next_write_uses_the_adopted_version() {
    let mut story = Story::with_isr(&[1]);
    story.fetch(2, 10);
    story.leader.stored(ids(&[1, 2]), ZkVersion(12));
    story.append(1);
    let change = story.leader.check_lag(story.local.log_end, story.now + 2 * LAG).unwrap();
    assert_eq!((change.isr, change.version), (ids(&[1]), ZkVersion(12)));
}

#[test]
fn a_follower_is_not_admitted_until_it_has_dropped_what_lies_below_the_leaders_log_start() {
    let mut story = Story::with_isr(&[1, 2]);
    story.local.log_start = Offset(3);
    assert_eq!(story.fetch(3, 10), None);

    let offsets = FollowerOffsets { log_start: Offset(3), log_end: Offset(10) };
    assert!(story.leader.fetched(BrokerId(3), offsets, story.local, || true, story.now).is_some());
}

#[test]
fn only_a_live_replica_that_reached_the_watermark_and_the_epoch_start_is_admitted() {
    let mut story = Story::with_isr(&[1]);
    assert_eq!(story.fetch(2, 9), None, "past the watermark, but short of the epoch's start");
    story.append(10);
    story.local.high_watermark = Offset(15);
    assert_eq!(story.fetch(2, 14), None, "short of the watermark");
    assert_eq!(story.fetch_while(false, 2, 20), None, "not registered");
    assert_eq!(story.fetch(9, 20), None, "not a replica");
    assert_eq!(story.fetch(2, 15), Some(ids(&[1, 2])));
}

#[test]
fn a_follower_that_caught_up_recently_holds_the_watermark_until_it_is_forgotten() {
    let mut story = Story::with_isr(&[1]);
    story.fetch(2, 3);
    story.append(10);
    story.local.high_watermark = Offset(20);
    assert_eq!(story.watermark(), Some(20));
    story.fetch(2, 10);
    assert_eq!(story.watermark(), Some(10));
    story.leader.forget(BrokerId(2));
    assert_eq!(story.watermark(), Some(20));
}

#[test]
fn a_follower_whose_connection_closed_leaves_even_an_idle_isr() {
    let mut story = Story::with_isr(&[1, 2]);
    story.fetch(2, 10);
    story.leader.forget(BrokerId(2));
    assert_eq!(story.after(11), Some(ids(&[1])));
}

#[test]
fn a_follower_that_the_controller_refuses_stops_counting_and_is_not_proposed_at_once_again() {
    let mut story = Story::with_isr(&[1]);
    let offsets = FollowerOffsets { log_start: Offset(0), log_end: Offset(10) };
    let change =
        story.leader.fetched(BrokerId(2), offsets, story.local, || true, story.now).unwrap();
    story.append(5);
    story
        .leader
        .isr_change_refused(&IsrChange { epoch: LeaderEpoch(3), ..change.clone() }, story.now);
    assert_eq!(story.watermark(), Some(10), "that refusal was for an earlier epoch");

    story.leader.isr_change_refused(&change, story.now);
    assert_eq!(story.watermark(), Some(15));
    assert_eq!(story.fetch(2, 15), None);
    story.after(1);
    assert_eq!(story.fetch(2, 15), Some(ids(&[1, 2])));
}

#[test]
fn a_follower_whose_admission_is_withdrawn_stops_counting() {
    let mut story = Story::with_isr(&[1]);
    assert_eq!(story.fetch(2, 10), Some(ids(&[1, 2])));
    story.leader.forget(BrokerId(2));
    assert_eq!(story.watermark(), None);
    story.leader.stored(ids(&[1]), ZkVersion(8));
    assert_eq!(story.watermark(), Some(10));
}
