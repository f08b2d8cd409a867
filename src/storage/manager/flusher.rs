//! The thread that flushes logs: when a byte has waited too long, or too many bytes wait.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use itertools::Itertools;
use zurau_wire::config::{Settings, keys};
use zurau_wire::decision;

use super::LogManager;
use crate::Log;
use crate::agenda::Agenda;
use crate::decisions::{Decision, SyncCause};
use crate::partition::flush_all;
use crate::resources::memory;

/// Logs that are flushed together wait for each other, and so does their truncation.
const MOST_LOGS_AT_ONCE: usize = 1024;
/// The flusher rests from checkpoints this many times as long as the last one took.
const CHECKPOINT_REST: u32 = 10;

pub struct Flusher {
    agenda: Agenda<Task>,
    unflushed_bytes: AtomicU64,
    pub most_bytes: u64,
    longest_wait: Duration,
}

enum Task {
    /// Void if the log has been flushed since it began to wait at `since`.
    Flush { log: Weak<Log>, since: Instant, cause: SyncCause },
    /// Only wakes the thread, which then looks at the total and at the checkpoints.
    Look,
}

impl Flusher {
    pub fn new(settings: &Settings) -> Self {
        Self {
            agenda: Agenda::default(),
            unflushed_bytes: AtomicU64::new(0),
            most_bytes: (memory::usable() as f64 * settings.get(keys::ZURAU_FLUSH_DIRTY_RATIO))
                as u64,
            longest_wait: settings.millis(keys::ZURAU_FLUSH_DIRTY_EXPIRE_MS),
        }
    }

    pub fn unflushed_bytes(&self) -> u64 {
        self.unflushed_bytes.load(Relaxed)
    }

    pub fn add_bytes(&self, bytes: u64) {
        let before = self.unflushed_bytes.fetch_add(bytes, Relaxed);
        if (before..before + bytes).contains(&self.most_bytes) {
            self.agenda.add(Duration::ZERO, Task::Look);
        }
    }

    pub fn remove_bytes(&self, bytes: u64) {
        self.unflushed_bytes.fetch_sub(bytes, Relaxed);
    }

    pub fn schedule(&self, log: Weak<Log>, since: Instant, wait: Duration, cause: SyncCause) {
        self.agenda.add(wait.saturating_sub(since.elapsed()), Task::Flush { log, since, cause });
    }

    pub fn schedule_by_age(&self, log: Weak<Log>, since: Instant, flush_ms: i64) {
        match Duration::from_millis(flush_ms as u64) {
            wait if wait <= self.longest_wait => {
                self.schedule(log, since, wait, SyncCause::FlushMs)
            }
            _ => self.schedule(log, since, self.longest_wait, SyncCause::DirtyExpire),
        }
    }

    pub fn stop(&self) {
        self.agenda.close();
    }

    pub fn run(&self, manager: &LogManager) {
        let (bytes, ms) = (self.most_bytes, self.longest_wait.as_millis());
        decision::record(&Decision::FlushLimits { bytes, ms });
        let (mut next_checkpoint, mut checkpoint_owed) = (Instant::now(), false);
        while let Some(tasks) = self.agenda.take_due() {
            let due = tasks.into_iter().filter_map(Task::if_still_due).into_group_map();
            let mut synced = Vec::new();
            due.into_iter().for_each(|(cause, logs)| flush(logs, cause, &mut synced));
            if self.unflushed_bytes() > self.most_bytes {
                flush(self.oldest(manager), SyncCause::DirtyRatio, &mut synced);
                if self.unflushed_bytes() > self.most_bytes {
                    // Appends have outrun the disk, and none of them will cross the limit again.
                    self.agenda.add(Duration::from_millis(1), Task::Look);
                }
            }

            // Until its recovery point is checkpointed, a flush saves a restart nothing.
            let (now, wanted) = (Instant::now(), checkpoint_owed || !synced.is_empty());
            if wanted && now >= next_checkpoint {
                manager.checkpoint();
                next_checkpoint = Instant::now() + now.elapsed() * CHECKPOINT_REST;
                checkpoint_owed = false;
            } else if wanted && !std::mem::replace(&mut checkpoint_owed, true) {
                self.agenda.add(next_checkpoint - now, Task::Look);
            }
            synced.iter().for_each(decision::record);
        }
    }

    /// The logs that have waited longest, as many as bring the total down to half the limit.
    fn oldest(&self, manager: &LogManager) -> Vec<Arc<Log>> {
        let mut excess = self.unflushed_bytes().saturating_sub(self.most_bytes / 2);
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
    let by_directory = distinct.into_group_map_by(|log| Arc::as_ptr(&log.home()));
    for logs in by_directory.values().flat_map(|logs| logs.chunks(MOST_LOGS_AT_ONCE)) {
        let started = Instant::now();
        // A failure has taken the directory offline, and has been reported.
        if let Ok(bytes) = flush_all(&logs[0].home(), logs) {
            let (partition, ms) = (logs[0].partition().clone(), started.elapsed().as_millis());
            synced.push(Decision::Synced { partition, others: logs.len() - 1, bytes, ms, cause });
        }
    }
}
