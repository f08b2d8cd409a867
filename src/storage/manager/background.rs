//! The manager's threads: flushing, checkpoints, retention, compaction, checks, moves and file
//! removal.

use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use zurau_wire::config::{Settings, keys};
use zurau_wire::{clock, decision};

use super::LogManager;
use crate::context::{Flusher, LogContext, Task};
use crate::decisions::{Decision, SyncCause};
use crate::log::flush_all;
use crate::scheduler::Throttle;
use crate::{Log, cleaner, handle};

/// A file that is not used for one to two of these is closed.
const IDLE_INTERVAL: Duration = Duration::from_secs(30);
const PRODUCER_EXPIRY_INTERVAL: Duration = Duration::from_secs(600);
const FULL_DIRECTORY_INTERVAL: Duration = Duration::from_secs(1);
/// The background check pauses this many times as long as its last round took, up to the limit.
const CHECK_PAUSE_FACTOR: u32 = 10;
const LONGEST_CHECK_PAUSE: Duration = Duration::from_secs(24 * 3600);
/// An interval of 0 in the settings must not make a thread spin.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

// Errors are dropped below because each has been reported, and acted on, where it arose.
impl LogManager {
    pub(super) fn start_threads(self: &Arc<Self>) {
        self.spawn("log-flusher", |manager| manager.context.flusher.run(manager));
        self.spawn("log-remover", |manager| manager.context.run_removals());
        self.spawn("log-mover", |manager| while manager.advance_moves() {});
        self.spawn("log-space", Self::free_full_directories);
        self.every("log-checkpoints", checkpoint_interval, Self::checkpoint);
        self.every("log-idle", |_| IDLE_INTERVAL, Self::release_idle);
        self.every(
            "log-retention",
            |settings| settings.millis(keys::LOG_RETENTION_CHECK_INTERVAL_MS),
            |manager| manager.apply_retention(clock::now_ms()),
        );
        self.every(
            "log-checker",
            |settings| settings.millis(keys::ZURAU_LOG_CHECK_INTERVAL_MS),
            |manager| {
                let started = Instant::now();
                manager.check_closed_segments();
                let pause = started.elapsed() * CHECK_PAUSE_FACTOR;
                manager.context.stop.sleep(pause.min(LONGEST_CHECK_PAUSE));
            },
        );
        self.every(
            "log-producers",
            |settings| settings.producer_id_expiration().min(PRODUCER_EXPIRY_INTERVAL),
            |manager| manager.expire_producers(clock::now_ms()),
        );
        if self.context.settings.current().get(keys::LOG_CLEANER_ENABLE) {
            self.every(
                "log-cleaner",
                |settings| settings.millis(keys::LOG_CLEANER_BACKOFF_MS),
                Self::compact,
            );
        }
    }

    pub(super) fn stop_threads(&self) {
        self.context.stop.signal();
        self.context.flusher.stop();
        self.context.removals.close();
        self.moves.stop();
        for thread in self.threads.lock().drain(..) {
            thread.join().expect("a log thread does not panic");
        }
    }

    fn spawn(self: &Arc<Self>, name: &str, work: impl FnOnce(&Self) + Send + 'static) {
        let manager = self.clone();
        let thread =
            std::thread::Builder::new().name(name.to_owned()).spawn(move || work(&manager));
        self.threads.lock().push(thread.expect("a starting broker can start threads"));
    }

    fn every(self: &Arc<Self>, name: &str, interval: fn(&Settings) -> Duration, work: fn(&Self)) {
        let asked = interval(&self.context.settings.current());
        if asked < SHORTEST_INTERVAL {
            let (shortest, asked) = (SHORTEST_INTERVAL.as_millis(), asked.as_millis());
            tracing::info!("{name} pauses {shortest} ms, the least it can, and not {asked} ms");
        }
        self.spawn(name, move |manager| {
            let LogContext { stop, settings, .. } = &*manager.context;
            loop {
                stop.sleep(interval(&settings.current()).max(SHORTEST_INTERVAL));
                if stop.is_signalled() {
                    return;
                }
                work(manager);
            }
        });
    }

    pub(crate) fn checkpoint(&self) {
        for directory in &self.directories {
            let _ = directory.offline_on_disk_error(directory.checkpoint());
        }
    }

    pub(crate) fn apply_retention(&self, now_ms: i64) {
        self.apply_retention_to(&self.all(), now_ms);
    }

    /// Applies retention to the full directories, without its usual pause, until none is left.
    fn free_full_directories(&self) {
        let full =
            || self.directories.iter().filter(|log_dir| log_dir.is_full() && log_dir.is_online());
        while full().next().is_some() && !self.context.stop.is_signalled() {
            for log_dir in full() {
                self.apply_retention_to(&log_dir.current_logs(), clock::now_ms());
                let _ = log_dir.offline_on_disk_error(log_dir.resume_if_freed());
            }
            self.context.stop.sleep(FULL_DIRECTORY_INTERVAL);
        }
    }

    fn apply_retention_to(&self, logs: &[Arc<Log>], now_ms: i64) {
        logs.iter().for_each(|log| _ = log.apply_retention(now_ms));
        self.checkpoint();
        for log in logs {
            let _ = log.report_error(log.expire_truncated(now_ms));
            let _ = log.delete_old_segments().and_then(|()| log.check_suspects());
        }
    }

    /// One round of the background check. The order is random, so that a broker that restarts often
    /// does not always check the same logs.
    pub(crate) fn check_closed_segments(&self) {
        let mut logs = self.all();
        fastrand::shuffle(&mut logs);
        for log in logs {
            let rate = self.context.settings.current().get(keys::ZURAU_LOG_CHECK_BYTES_PER_SECOND);
            if rate == 0 || self.context.stop.is_signalled() {
                return;
            }
            let _ = log.check_closed_segments(&mut Throttle::new(&self.context.stop, rate as f64));
        }
    }

    fn compact(&self) {
        let limits = || cleaner::Limits::new(&self.context.settings.current());
        while cleaner::clean(&self.all(), limits(), clock::now_ms) {}
    }

    pub(crate) fn expire_producers(&self, now_ms: i64) {
        let age_ms = self.context.settings.current().producer_id_expiration().as_millis() as i64;
        self.all().iter().for_each(|log| log.expire_producers(now_ms - age_ms));
    }

    fn release_idle(&self) {
        let now_ms = clock::now_ms();
        self.all().iter().for_each(|log| log.expire_tail(now_ms));
        handle::close_idle();
    }
}

/// The checkpoint files are written together, and only those that have changed.
fn checkpoint_interval(settings: &Settings) -> Duration {
    (settings.millis(keys::REPLICA_HIGH_WATERMARK_CHECKPOINT_INTERVAL_MS))
        .min(settings.millis(keys::LOG_FLUSH_OFFSET_CHECKPOINT_INTERVAL_MS))
        .min(settings.millis(keys::LOG_FLUSH_START_OFFSET_CHECKPOINT_INTERVAL_MS))
}

/// Logs that are flushed together wait for each other, and so does their truncation.
const MAX_LOGS_AT_ONCE: usize = 1024;
/// After a checkpoint, the flusher writes no other for this many times as long as it took.
const CHECKPOINT_PAUSE_FACTOR: u32 = 10;

impl Flusher {
    /// Flushes a log when a byte has waited too long in it, or too many bytes wait in all logs.
    pub fn run(&self, manager: &LogManager) {
        let (bytes, ms) = (self.max_bytes, self.longest_wait.as_millis());
        decision::record(&Decision::FlushLimits { bytes, ms });
        let (mut next_checkpoint, mut checkpoint_owed) = (Instant::now(), false);
        while let Some(tasks) = self.tasks.take_due() {
            let due = tasks.into_iter().filter_map(Task::if_still_due).into_group_map();
            let mut synced = Vec::new();
            due.into_iter().for_each(|(cause, logs)| flush(logs, cause, &mut synced));
            if self.unflushed_bytes() > self.max_bytes {
                flush(self.oldest(manager), SyncCause::DirtyRatio, &mut synced);
                if self.unflushed_bytes() > self.max_bytes {
                    // Appends are faster than the disk. `add_bytes` wakes this thread only when the
                    // total crosses the limit, so while it stays above, the thread must wake
                    // itself.
                    self.tasks.add(Duration::from_millis(1), Task::Wake);
                }
            }

            // A flush shortens the next recovery only once its recovery point is checkpointed.
            let (now, wanted) = (Instant::now(), checkpoint_owed || !synced.is_empty());
            if wanted && now >= next_checkpoint {
                manager.checkpoint();
                next_checkpoint = Instant::now() + now.elapsed() * CHECKPOINT_PAUSE_FACTOR;
                checkpoint_owed = false;
            } else if wanted && !std::mem::replace(&mut checkpoint_owed, true) {
                self.tasks.add(next_checkpoint - now, Task::Wake);
            }
            synced.iter().for_each(decision::record);
        }
    }

    /// The logs that have waited longest, as many as bring the total down to half the limit.
    fn oldest(&self, manager: &LogManager) -> Vec<Arc<Log>> {
        let mut excess = self.unflushed_bytes().saturating_sub(self.max_bytes / 2);
        let waiting = manager.all().into_iter().filter_map(|log| Some((log.unflushed()?, log)));
        let oldest =
            waiting.sorted_by_key(|((since, _), _)| *since).map_while(|((_, bytes), log)| {
                let needed = excess > 0;
                excess = excess.saturating_sub(bytes);
                needed.then_some(log)
            });
        oldest.collect()
    }
}

impl Task {
    fn if_still_due(self) -> Option<(SyncCause, Arc<Log>)> {
        let Self::Flush { log, since, cause } = self else { return None };
        let log = log.upgrade()?;
        (log.unflushed()?.0 == since).then_some((cause, log))
    }
}

fn flush(mut logs: Vec<Arc<Log>>, cause: SyncCause, synced: &mut Vec<Decision>) {
    logs.retain(|log| log.unflushed().is_some());
    let distinct = logs.into_iter().unique_by(Arc::as_ptr);
    let by_directory = distinct.into_group_map_by(|log| Arc::as_ptr(&log.log_dir()));
    for logs in by_directory.values().flat_map(|logs| logs.chunks(MAX_LOGS_AT_ONCE)) {
        let started = Instant::now();
        // A failure has taken the directory offline, and has been reported.
        if let Ok(bytes) = flush_all(&logs[0].log_dir(), logs) {
            let (partition, ms) = (logs[0].partition().clone(), started.elapsed().as_millis());
            synced.push(Decision::Synced { partition, others: logs.len() - 1, bytes, ms, cause });
        }
    }
}
