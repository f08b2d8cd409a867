//! Compaction: keeping, of each key, only the latest record.

mod filter;
mod key_map;
mod pass;

use std::sync::Arc;

use zurau_wire::config::{Settings, keys};
use zurau_wire::decision;

use super::Log;
use super::decisions::{CompactionCause, Decision};
use super::error::StorageError;
use super::log::CompactionDue;
use super::scheduler::in_parallel;

/// What the cleaner may use, or one thread's share of it.
#[derive(Clone, Copy)]
pub struct Limits {
    threads: usize,
    pub map_bytes: usize,
    load_factor: f64,
    /// The size of the read buffer, and of the write buffer.
    io_bytes: usize,
    bytes_per_second: f64,
}

impl Limits {
    pub fn new(settings: &Settings) -> Self {
        let memory = settings.get(keys::LOG_CLEANER_DEDUPE_BUFFER_SIZE) as usize;
        let buffers = settings.get(keys::LOG_CLEANER_IO_BUFFER_SIZE) as usize;
        Self {
            threads: settings.get(keys::LOG_CLEANER_THREADS) as usize,
            // The buffers, and as much again for the indexes being built, come out of the same sum.
            map_bytes: memory - (2 * buffers).min(memory / 2),
            load_factor: settings.get(keys::LOG_CLEANER_IO_BUFFER_LOAD_FACTOR),
            io_bytes: buffers / 2,
            bytes_per_second: settings.get(keys::LOG_CLEANER_IO_MAX_BYTES_PER_SECOND),
        }
    }

    /// The share of each thread that has work, when this many logs are due.
    fn shared(self, logs: usize) -> Self {
        let threads = self.threads.min(logs).max(1);
        Self {
            threads,
            map_bytes: self.map_bytes / threads,
            load_factor: self.load_factor,
            io_bytes: self.io_bytes / threads,
            bytes_per_second: self.bytes_per_second / threads as f64,
        }
    }
}

/// Makes one pass over each log that needs it, dirtiest first. Says whether any was cleaned, after
/// which more may be due.
pub fn clean(logs: &[Arc<Log>], limits: Limits, now_ms: impl Fn() -> i64 + Sync) -> bool {
    let mut due: Vec<_> =
        logs.iter().filter_map(|log| Some((log, log.compaction_due(now_ms()).ok()??))).collect();
    due.sort_by(|(_, a), (_, b)| b.dirty_ratio.total_cmp(&a.dirty_ratio));
    let limits = limits.shared(due.len());
    let clean =
        |(log, due_for): (_, CompactionDue)| clean_log(log, due_for.cause, &limits, now_ms());
    in_parallel(limits.threads, due, clean).contains(&true)
}

fn clean_log(log: &Arc<Log>, cause: CompactionCause, limits: &Limits, now_ms: i64) -> bool {
    if log.context().stop.is_signalled() {
        return false;
    }
    let partition = log.partition().clone();
    match log.report_error(pass::run(log, limits, now_ms)) {
        Ok(Some((end, pass))) => {
            decision::record(&Decision::Compacted { partition, end, pass, cause });
            return true;
        }
        Err(StorageError::Damaged(damage)) => {
            log.give_up_compaction();
            decision::record(&Decision::CompactionGivenUp { partition, cause: damage.to_string() });
        }
        // The log was cut, moved or closed meanwhile, or its directory has been taken offline.
        Ok(None) | Err(_) => {}
    }
    false
}
