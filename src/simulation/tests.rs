//! The runs: many seeds that must pass, and broken rules that must be caught.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;
use std::thread;

use itertools::Itertools;

use super::checks::Anomaly;
use super::faults::Fault;
use super::levels::Levels;
use super::{Report, Sabotage, Scenario};

type Tally = BTreeMap<&'static str, u64>;

/// `make simulate LEVEL=2.8` runs every seed at that level.
fn scenario(seed: u64) -> Scenario {
    let text = std::env::var("ZURAU_LEVEL").ok().filter(|text| !text.is_empty());
    let level = text.map(|it| it.parse().unwrap_or_else(|_| panic!("{it:?} is not a level")));
    Scenario { levels: level.map_or(Levels::of(seed), Levels::only), ..Scenario::new(seed) }
}

/// Runs the seeds on every core, and fails with those that do.
fn survey(seeds: Range<u64>) -> Tally {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let share = |core| {
        let (mut tally, mut failures) = (Tally::new(), Vec::new());
        for seed in seeds.clone().skip(core).step_by(cores) {
            match catch_unwind(|| scenario(seed).run()) {
                Ok(Report { violation: Some(it), .. }) => failures.push(format!("{seed}: {it:?}")),
                Ok(report) => {
                    add(&mut tally, report.tally.into_iter().chain([("step", report.steps)]))
                }
                Err(_) => failures.push(format!("{seed}: panicked")),
            }
        }
        (tally, failures)
    };
    let (mut tally, mut failures) = (Tally::new(), Vec::new());
    thread::scope(|scope| {
        for thread in (0..cores).map(|core| scope.spawn(move || share(core))).collect_vec() {
            let (counted, failed) = thread.join().unwrap();
            add(&mut tally, counted);
            failures.extend(failed);
        }
    });
    let (count, list) = (failures.len(), failures.join("\n"));
    assert!(count == 0, "{count} seeds fail; `make simulate SEED=n` tells of one:\n{list}");
    tally
}

fn add(tally: &mut Tally, counts: impl IntoIterator<Item = (&'static str, u64)>) {
    counts.into_iter().for_each(|(kind, count)| *tally.entry(kind).or_default() += count);
}

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(text.trim().parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}

/// `make simulate` sets how many, or picks one to be told of.
#[test]
fn the_cluster_survives_every_seed() {
    if let Some(seed) = setting("ZURAU_SEED") {
        let report = Scenario { is_traced: true, ..scenario(seed) }.run();
        println!("{}", report.journal);
        return assert_eq!(report.violation, None);
    }
    let first = setting("ZURAU_FIRST_SEED").unwrap_or(0);
    let seeds = setting("ZURAU_SEEDS").unwrap_or(200);
    let tally = survey(first..first + seeds);
    tally.iter().for_each(|(kind, count)| println!("{count:12} {kind}"));

    // A run in which nothing happens passes too.
    let faults = Fault::ALL.map(|(_, name)| name);
    let consequences = [
        "answer of ZooKeeper lost",
        "doubt ended by catching up",
        "election from outside the ISR",
        "last copy destroyed",
        "last copy spared",
        "leader deposed by a conflict",
        "leadership refused",
        "log started over",
        "log truncated",
        "producer fenced",
        "replica deleted",
        "retry recognised",
        "session expired",
        "session resumed",
        "topic created again",
        "unclean election",
        "write fenced",
    ];
    let of_some_levels = [
        "ISR change failed",
        "ISR change refused",
        "ISR change withdrawn",
        "ISR written by controller",
        "ISR written by leader",
        "diverging epoch",
        "level raised",
        "topic id unknown",
    ];
    let has_all_levels = scenario(0).levels.first != scenario(1).levels.first;
    let of_some_levels = of_some_levels.iter().filter(|_| has_all_levels);
    for kind in faults.iter().chain(&consequences).chain(of_some_levels) {
        assert!(tally.contains_key(kind), "no seed had a case of: {kind}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    let run = |seed| Scenario { is_traced: true, ..Scenario::new(seed) }.run();
    for seed in 0..5 {
        // Another thread has other keys for its hash maps.
        let (first, second) = (run(seed), thread::spawn(move || run(seed)).join().unwrap());
        assert!(first == second, "seed {seed} ran in two ways");
        assert!(first.journal != run(seed + 1).journal);
    }
}

#[track_caller]
fn assert_caught(rule: Sabotage, expected: &[Anomaly]) {
    let run =
        |seed| Some((seed, Scenario { broken: Some(rule), ..scenario(seed) }.run().violation?));
    let noticed = (0..200).filter_map(run).find(|(_, it)| expected.contains(&it.anomaly));
    let (seed, violation) =
        noticed.unwrap_or_else(|| panic!("no seed ends in one of {expected:?}"));
    println!("{rule:?}: seed {seed}: {violation:?}");
}

#[test]
fn a_broken_controller_epoch_fence_is_caught() {
    assert_caught(Sabotage::ControllerEpochFence, &[Anomaly::DeposedControllerWrote]);
}

#[test]
fn a_broken_leader_epoch_fence_is_caught() {
    assert_caught(Sabotage::LeaderEpochCheck, &[Anomaly::StaleFollowerServed]);
}

#[test]
fn truncation_by_the_high_watermark_is_caught() {
    assert_caught(Sabotage::TruncationByEpoch, &[Anomaly::Lost, Anomaly::Changed]);
}

#[test]
fn a_high_watermark_that_ignores_followers_is_caught() {
    assert_caught(Sabotage::HighWatermark, &[Anomaly::Lost]);
}

#[test]
fn admitting_a_follower_that_is_behind_is_caught() {
    assert_caught(Sabotage::IsrAdmission, &[Anomaly::Lost]);
}

#[test]
fn an_ignored_min_insync_replicas_is_caught() {
    assert_caught(Sabotage::MinInSyncReplicas, &[Anomaly::TooFewCopies]);
}

#[test]
fn a_missing_sequence_check_is_caught() {
    assert_caught(Sabotage::SequenceCheck, &[Anomaly::Disordered]);
}

#[test]
fn trusting_a_replica_that_has_lost_records_is_caught() {
    assert_caught(Sabotage::Doubt, &[Anomaly::Lost]);
}
