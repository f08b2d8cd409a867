//! Keeps a recording to its budget. The oldest frames go first, in three rounds: the traffic that
//! is far from any decision, then all traffic, and only then decisions.
//!
//! Of a value's frames in one stretch of time the last stays, so what follows the stretch is exact.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde_json::Value;

use super::{Frame, Log, Weight, patch, to_json};

/// The traffic around a decision shows what led to it, and what came of it.
const BEFORE_DECISION_MS: i64 = 1000;
const AFTER_DECISION_MS: i64 = 3000;

#[derive(Clone, Copy, PartialEq)]
enum Round {
    QuietTraffic,
    Traffic,
    Everything,
}

impl Log {
    pub(super) fn keep_to_budget(&mut self) {
        if self.bytes <= self.budget + self.overdraft {
            return;
        }
        // Freeing a quarter at once makes the work of a thinning a constant for each byte recorded.
        let goal = self.budget / 4 * 3;
        for round in [Round::QuietTraffic, Round::Traffic, Round::Everything] {
            if self.bytes > goal {
                // What stays of a stretch may eat a part of what was freed, hence the margin.
                self.thin(round, self.bytes - goal + self.budget / 8);
            }
        }
        self.overdraft = 2 * self.bytes.saturating_sub(goal);
    }

    fn thin(&mut self, round: Round, excess: usize) {
        let stretches = self.choose(round, excess);
        let chosen = self.frames.iter().zip(&stretches);
        let chosen = chosen.filter_map(|(frame, stretch)| Some(((*stretch)?, frame))).collect_vec();
        let Some((_, newest)) = chosen.last() else { return };
        self.thinned_through = self.thinned_through.max(newest.sequence);
        let times = chosen.iter().map(|(stretch, frame)| (*stretch, frame.time_ms));
        let spans = times.into_grouping_map().minmax().into_values();
        let spans = spans.filter_map(|span| span.into_option()).collect_vec();
        if round == Round::Everything {
            self.begins_ms = spans.iter().fold(self.begins_ms, |begins, span| begins.max(span.1));
        }
        let gaps = self.gaps.iter().copied().chain(spans).filter(|gap| gap.1 > self.begins_ms);
        let merge = |a: (i64, i64), b: (i64, i64)| {
            if b.0 <= a.1 { Ok((a.0, a.1.max(b.1))) } else { Err((a, b)) }
        };
        self.gaps = gaps.sorted().coalesce(merge).collect();

        let stays = self.survivors(round, &stretches);
        self.drop_frames(&stays);
        self.bytes = self.frames.iter().map(|frame| frame.line.len()).sum();
    }

    /// For each of the oldest frames, the stretch of time with which it is thinned, if it is.
    fn choose(&self, round: Round, excess: usize) -> Vec<Option<usize>> {
        let decisions = self.frames.iter().filter(|frame| frame.weight == Weight::Decision);
        let decisions = decisions.map(|frame| frame.time_ms).sorted().collect_vec();
        let stretch_of = |frame: &Frame| match (round, frame.weight) {
            (Round::Everything, _) | (Round::Traffic, Weight::Traffic) => Some(0),
            (_, Weight::Decision) => None,
            (Round::QuietTraffic, Weight::Traffic) => {
                let next = decisions.partition_point(|&at| at + AFTER_DECISION_MS < frame.time_ms);
                let is_far = |at: &i64| at - BEFORE_DECISION_MS > frame.time_ms;
                decisions.get(next).is_none_or(is_far).then_some(next)
            }
        };
        // The newest frames are left alone, because connections may not have sent them yet.
        let (mut newer, mut freed) = (self.bytes, 0);
        let stretches = self.frames.iter().map_while(|frame| {
            newer -= frame.line.len();
            (freed < excess && newer >= self.budget / 8)
                .then(|| stretch_of(frame).inspect(|_| freed += frame.line.len()))
        });
        stretches.collect()
    }

    /// Which of those frames stay all the same.
    fn survivors(&self, round: Round, stretches: &[Option<usize>]) -> Vec<bool> {
        let mut stays = stretches.iter().map(Option::is_none).collect_vec();
        let values = self.frames[..stretches.len()].iter().enumerate();
        let values = values.filter(|(_, frame)| frame.part.key.is_some());
        for places in values.map(|(at, frame)| (&frame.part, at)).into_group_map().into_values() {
            // A value's first frame is what a page shows of it during a gap.
            stays[places[0]] |= round != Round::Everything;
            for (nth, &at) in places.iter().enumerate() {
                stays[at] |=
                    places.get(nth + 1).is_none_or(|&next| stretches[next] != stretches[at]);
            }
        }
        stays
    }

    /// A frame that follows dropped ones of its value takes over their changes.
    fn drop_frames(&mut self, stays: &[bool]) {
        let dropped = self.frames.iter().zip(stays).filter(|(_, stays)| !**stays);
        let affected = dropped.map(|(frame, _)| frame.part.clone());
        let affected: BTreeSet<_> = affected.filter(|part| part.key.is_some()).collect();
        let mut replayed = BTreeMap::<_, Replay>::new();
        let frames = std::mem::take(&mut self.frames).into_iter().enumerate();
        let frames = frames.filter_map(|(at, frame)| {
            let Some(&stays) = stays.get(at) else { return Some(frame) };
            if !affected.contains(&frame.part) {
                return stays.then_some(frame);
            }
            replayed.entry(frame.part.clone()).or_default().take(frame, stays)
        });
        self.frames = frames.collect();
        self.forget_removed_values();
    }

    /// A value of which only its removal is left would otherwise stay for ever.
    fn forget_removed_values(&mut self) {
        let counts = self.frames.iter().map(|frame| frame.part.clone()).counts();
        self.values.retain(|part, latest| {
            let is_over = latest.value.is_null() && latest.time_ms <= self.begins_ms;
            !(is_over && counts[part] == 1 && part.key.as_deref() != Some(""))
        });
        self.frames.retain(|it| it.part.key.is_none() || self.values.contains_key(&it.part));
    }
}

/// One value, on the way through its frames.
#[derive(Default)]
struct Replay {
    value: Value,
    /// The value at the last frame that stayed, if frames have been dropped since.
    before_gap: Option<Value>,
}

impl Replay {
    fn take(&mut self, frame: Frame, stays: bool) -> Option<Frame> {
        if !stays && self.before_gap.is_none() {
            self.before_gap = Some(self.value.clone());
        }
        let change = serde_json::from_slice(&frame.payload()).expect("a frame holds JSON");
        patch::apply(&mut self.value, change);
        if !stays {
            return None;
        }
        let Some(before) = self.before_gap.take() else { return Some(frame) };
        let unchanged = || patch::whole(&self.value);
        let change = to_json(&patch::between(&before, &self.value).unwrap_or_else(unchanged));
        Some(Frame::new(frame.sequence, frame.time_ms, frame.part, frame.weight, &change))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use serde_json::json;

    use super::super::{Cursor, Recording};
    use super::*;

    const BUDGET: usize = 64 << 10;
    const TICK_MS: i64 = 100;

    /// A window of the last few ticks, so that a lost patch shows.
    fn window(tick: i64) -> Value {
        json!({"ticks": (tick - 3..=tick).collect_vec()})
    }

    /// Ten ticks a second, each with traffic, and a decision every so many. Gives the first's time.
    fn record(recording: &Recording, ticks: i64, decision_every: i64) -> i64 {
        let start = recording.log.borrow().begins_ms;
        for tick in 0..ticks {
            let time = start + tick * TICK_MS;
            recording.set_at("log", "", Weight::Traffic, time, window(tick));
            recording.add("messages", Weight::Traffic, time, &json!({"id": tick}));
            if tick % decision_every == 0 {
                recording.add("events", Weight::Decision, time, &json!({"id": tick}));
            }
            assert!(recording.log.borrow().bytes <= BUDGET);
        }
        start
    }

    /// The ticks of which a part still has a frame. Every frame of `log` must replay exactly.
    fn ticks_of(recording: &Recording, name: &str, start: i64) -> Vec<i64> {
        let (log, mut value) = (recording.log.borrow(), Value::Null);
        let ticks = log.frames.iter().filter(|frame| frame.part.name == name).map(|frame| {
            let tick = (frame.time_ms - start) / TICK_MS;
            if name == "log" {
                patch::apply(&mut value, serde_json::from_slice(&frame.payload()).unwrap());
                assert_eq!(value, window(tick));
            }
            tick
        });
        ticks.collect()
    }

    #[test]
    fn quiet_traffic_goes_first_and_the_traffic_around_decisions_stays() {
        let recording = Recording::with_budget(BUDGET);
        let start = record(&recording, 3000, 1000);
        assert_eq!(ticks_of(&recording, "events", start), [0, 1000, 2000]);
        for name in ["messages", "log"] {
            let ticks = ticks_of(&recording, name, start);
            assert!((990..=1030).chain(2900..3000).all(|tick| ticks.contains(&tick)), "{name}");
            assert!(!ticks.contains(&500));
        }
        let (log, quiet) = (recording.log.borrow(), start + 500 * TICK_MS);
        assert!(log.gaps.iter().any(|gap| (gap.0..gap.1).contains(&quiet)));
        assert_eq!(log.begins_ms, start);
    }

    #[test]
    fn no_decision_goes_while_there_is_old_traffic() {
        let recording = Recording::with_budget(BUDGET);
        let start = record(&recording, 5000, 10);
        assert_eq!(ticks_of(&recording, "events", start).len(), 500);
        assert_eq!(ticks_of(&recording, "log", start).last(), Some(&4999));
    }

    #[test]
    fn in_the_end_the_beginning_moves_and_removed_values_are_forgotten() {
        let recording = Recording::with_budget(BUDGET);
        let begins = recording.log.borrow().begins_ms;
        for value in [json!(1), Value::Null] {
            recording.set_at("replica", "gone", Weight::Traffic, begins, value);
        }
        let start = record(&recording, 5000, 1);
        let first = ticks_of(&recording, "events", start)[0];
        assert!(first > 3000);
        assert!(ticks_of(&recording, "log", start)[0] <= first);
        assert!(recording.log.borrow().begins_ms >= start + (first - 1) * TICK_MS);
        assert_eq!(recording.log.borrow().values.len(), 1);
    }

    #[test]
    fn only_a_reader_that_has_missed_dropped_frames_starts_over() {
        let recording = Recording::with_budget(BUDGET);
        let [mut quick, mut slow] = [(); 2].map(|()| recording.reader(Cursor::default()));
        let first_line = |reader: &mut super::super::reading::Reader| {
            reader.frames().now_or_never().flatten().unwrap().remove(0)
        };
        assert_eq!([first_line(&mut quick), first_line(&mut slow)], ["event: start\n"; 2]);
        for tick in 0..3000 {
            recording.set("log", Weight::Traffic, &window(tick));
            assert_eq!(first_line(&mut quick), "event: frames\n");
        }
        assert_eq!(first_line(&mut slow), "event: start\n");
        recording.restart();
        assert_eq!(first_line(&mut quick), "event: start\n");
    }
}
