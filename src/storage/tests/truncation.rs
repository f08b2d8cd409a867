//! Many logs that are truncated together.

use itertools::Itertools;

use super::power_cut::Watch;
use super::*;
use crate::Truncation;

const SMALL: [(&str, &str); 1] = [("segment.bytes", "300")];
const LOGS: i32 = 6;

fn all_logs(store: &Store) -> Vec<Arc<Log>> {
    let log =
        |number| store.manager.get_or_create(&orders(number), store.setup.config.clone(), true);
    (0..LOGS).map(|number| log(number).unwrap()).collect()
}

/// Each log has eight records, which are flushed and not committed.
fn filled() -> (Store, Vec<Arc<Log>>) {
    let store = Store::new(&SMALL);
    let logs = all_logs(&store);
    for log in &logs {
        for _ in 0..8 {
            let batch = data(plain(), NOW, "k=old");
            log.append_as_leader(LeaderEpoch(0), NOW, &mut [batch]).remove(0).unwrap();
        }
        flush_all(&log.log_dir(), slice::from_ref(log)).unwrap();
    }
    store.manager.checkpoint();
    (store, logs)
}

fn recovery_points(directory: &Path) -> Option<String> {
    fs::read_to_string(directory.join("recovery-point-offset-checkpoint")).ok()
}

#[test]
fn the_recovery_points_of_a_directory_fall_in_one_write_before_any_log_is_cut() {
    let (store, logs) = filled();
    let watch = Watch::new(store.setup.root.path(), 0);
    let truncations = logs.iter().map(|log| (&**log, Truncation::To(Offset(3)))).collect_vec();
    assert!(Log::truncate_all(&truncations).iter().all(Result::is_ok));

    let mut seen = Vec::new();
    for image in watch.take_images().into_iter().chain([watch.cut(0.0)]) {
        let copy = Setup::new(&SMALL);
        image.restore(copy.root.path());
        seen.extend(recovery_points(&copy.path("a")));
        for log in all_logs(&copy.start()) {
            let records = read_all(&log, Offset(0), UpTo::LogEnd, 300).len();
            assert!(records >= 3 && log.offsets().log_end == Offset(records as i64));
            assert!(!log.is_in_doubt(), "it ends below its recovery point");
        }
    }
    let all_at =
        |offset| format!("0\n3\norders 0 {offset}\norders 2 {offset}\norders 4 {offset}\n");
    assert_eq!(seen.last(), Some(&all_at(3)));
    assert!(seen.iter().all(|text| *text == all_at(8) || *text == all_at(3)));
}

#[test]
fn each_log_gets_its_own_truncation_and_its_own_result() {
    let (store, logs) = filled();
    store.manager.delete(&[orders(2)]).remove(0).unwrap();
    let (to, over) = (|at| Truncation::To(Offset(at)), |at| Truncation::StartOver(Offset(at)));
    let truncations = [to(5), to(9), to(1), over(20), to(0), over(2)];
    let results = Log::truncate_all(&logs.iter().map(Arc::as_ref).zip(truncations).collect_vec());

    assert_eq!(results.iter().positions(Result::is_err).collect_vec(), [2]);
    drop(logs);
    let ends = all_logs(&store.kill().start()).into_iter().map(|log| log.offsets().log_end.0);
    assert_eq!(ends.collect_vec(), [5, 8, 0, 20, 0, 2]);
}
