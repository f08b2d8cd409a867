//! Which logs may have lost records. Replication calls such a log *in doubt*, and does not let it
//! lead.
//!
//! A log falls in doubt in three ways:
//!
//! - The machine has restarted since the broker stopped uncleanly, so unflushed pages are gone.
//!   After `kill -9` alone the page cache still holds them.
//! - Recovery cuts off more than an unfinished write, or finds less than the checkpoints say that
//!   there was.
//! - It is created for a replica that is not new, for example on a replaced disk.
//!
//! An empty file in the log's folder keeps the doubt across restarts.

use std::path::Path;
use std::sync::Arc;

use super::Log;
use crate::error::{Result, if_present, if_space};
use crate::{LogDirs, directory, disk};

pub const DOUBT_FILE: &str = "zurau-in-doubt";
/// In each log directory: the kernel's boot id, for as long as its page cache can be relied on.
const BOOT_ID_FILE: &str = "zurau-boot-id";

impl Log {
    pub fn is_in_doubt(&self) -> bool {
        self.state.lock().is_in_doubt
    }

    /// Nothing is synced: a power cut puts the log in doubt again anyway.
    pub fn end_doubt(&self) {
        let mut state = self.state.lock();
        if std::mem::take(&mut state.is_in_doubt) {
            // A file that stays only brings the doubt back at the next start.
            let _ = disk::remove(&state.contents.path.join(DOUBT_FILE));
        }
    }
}

impl LogDirs {
    /// Makes every log fall in doubt when it is loaded, as after a power cut.
    pub fn put_in_doubt(&self) -> Result<()> {
        for dir in self.0.iter().filter(|dir| dir.lock.is_ok()) {
            disk::remove(&dir.path.join(directory::CLEAN_SHUTDOWN_FILE))?;
            forget_boot(&dir.path)?;
            disk::sync(&dir.path)?;
        }
        Ok(())
    }
}

/// Makes the doubts of these logs durable. False if the disk is too full for that, in which case
/// the directory must go on looking as if the power had been cut.
pub fn store_doubts(log_dir: &Path, logs: &[Arc<Log>]) -> Result<bool> {
    let mut folders = Vec::new();
    for log in logs {
        let state = log.state.lock();
        if state.is_in_doubt {
            if if_space(disk::create(&state.contents.path.join(DOUBT_FILE)))?.is_none() {
                return Ok(false);
            }
            folders.push(state.contents.path.clone());
        }
    }
    disk::sync_all(log_dir, &folders).map(|()| true)
}

fn boot_id() -> Option<Vec<u8>> {
    std::fs::read("/proc/sys/kernel/random/boot_id").ok()
}

/// Whether the page cache still holds what the last broker wrote to this directory.
pub fn is_same_boot(log_dir: &Path) -> Result<bool> {
    let stored = if_present(disk::read(&log_dir.join(BOOT_ID_FILE)))?;
    Ok(stored.is_some() && stored == boot_id())
}

/// Needs no sync, because whatever a power cut leaves of the file differs from the next boot id.
pub fn note_boot(log_dir: &Path) -> Result<()> {
    if_space(disk::write(&log_dir.join(BOOT_ID_FILE), &boot_id().unwrap_or_default())).map(drop)
}

pub fn forget_boot(log_dir: &Path) -> Result<()> {
    disk::remove(&log_dir.join(BOOT_ID_FILE))
}
