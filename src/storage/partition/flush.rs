//! Making a log durable.
//!
//! A *sync* makes the batches durable, which is all that `flush.messages` waits for. A *flush* also
//! does so for the indexes, the epochs and a snapshot, and only then raises the recovery point.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use zurau_wire::decision;
use zurau_wire::ids::Offset;

use super::{Log, State};
use crate::decisions::{Decision, SyncCause};
use crate::directory::Directory;
use crate::disk;
use crate::error::Result;
use crate::names::{EPOCHS_FILE, FileKind};
use crate::segment::Segment;

/// `flush.messages=1` syncs for every request, and not each of those gets a line in the log.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// What a log has not yet made durable.
pub struct Backlog {
    pub bytes: u64,
    /// When the log first changed after its last flush began.
    pub since: Option<Instant>,
    /// The batches below it are durable. At or above the recovery point.
    pub synced_end: Offset,
    /// The log directory may not yet durably hold this log's folder.
    pub folder_unsynced: bool,
    last_report: Option<Instant>,
}

impl Backlog {
    pub fn new(synced_end: Offset, folder_unsynced: bool) -> Self {
        Self { bytes: 0, since: None, synced_end, folder_unsynced, last_report: None }
    }
}

impl State {
    /// The segments that can have changed since the last flush. One that ends just at the recovery
    /// point can have been sealed since.
    fn unflushed_segments(&mut self) -> impl Iterator<Item = &mut Segment> {
        let first = self.contents.floor(self.recovery_point - 1);
        self.contents.segments.range_mut(first..)
    }

    /// The folders whose lists of names have changed since the last call.
    fn take_unsynced_folders(&mut self) -> impl Iterator<Item = PathBuf> + use<> {
        let own = std::mem::take(&mut self.contents.names_unsynced);
        let parent = std::mem::take(&mut self.backlog.folder_unsynced);
        [own.then(|| self.contents.path.clone()), parent.then(|| self.home.path.clone())]
            .into_iter()
            .flatten()
    }
}

impl Log {
    /// Whether `flush.messages` is reached, so that an answer must wait for [`Self::sync`].
    pub fn needs_sync(&self) -> bool {
        let state = self.state.lock();
        state.log_end - state.backlog.synced_end >= state.config.flush_messages.max(1)
    }

    /// Makes every batch appended so far durable. Blocks; callers that meet share one sync.
    pub fn sync(&self) -> Result<()> {
        self.sync_for(SyncCause::FlushMessages)
    }

    pub(crate) fn sync_for(&self, cause: SyncCause) -> Result<()> {
        let wanted = self.offsets().log_end;
        let _maintenance = self.maintenance.lock();
        let started = Instant::now();
        let mut state = self.open_state()?;
        if state.backlog.synced_end >= wanted {
            return Ok(());
        }
        let (home, end, bytes) = (state.home.clone(), state.log_end, state.backlog.bytes);
        let mut paths: Vec<_> =
            state.unflushed_segments().filter_map(Segment::take_unsynced_log).collect();
        paths.extend(state.take_unsynced_folders());
        home.fence(MutexGuard::unlocked(&mut state, || disk::sync_all(&home.path, &paths)))?;

        state.backlog.synced_end = end;
        self.forget_unflushed(&mut state, bytes);
        if state.backlog.last_report.is_none_or(|last| started > last + REPORT_INTERVAL) {
            state.backlog.last_report = Some(started);
            drop(state);
            let (partition, ms) = (self.partition.clone(), started.elapsed().as_millis());
            decision::record(&Decision::Synced { partition, others: 0, bytes, ms, cause });
        }
        Ok(())
    }

    /// Asks the flusher to take this log next.
    pub fn request_flush(&self) {
        if let Some(since) = self.state.lock().backlog.since {
            let flusher = &self.services.flusher;
            flusher.schedule(self.this.clone(), since, Duration::ZERO, SyncCause::Requested);
        }
    }

    /// Since when the log has waited for a flush, and how many bytes are not synced.
    pub(crate) fn unflushed(&self) -> Option<(Instant, u64)> {
        let backlog = &self.state.lock().backlog;
        Some((backlog.since?, backlog.bytes))
    }

    /// Notes a change that the next flush must cover, with `bytes` of new batches.
    pub(super) fn note_unflushed(&self, state: &mut State, bytes: u64) {
        state.backlog.bytes += bytes;
        if state.backlog.since.is_none() {
            state.backlog.since = Some(Instant::now());
            self.schedule_flush(state);
        }
        self.services.flusher.add_bytes(bytes);
    }

    pub(super) fn forget_unflushed(&self, state: &mut State, bytes: u64) {
        state.backlog.bytes -= bytes;
        self.services.flusher.remove_bytes(bytes);
    }

    pub(super) fn schedule_flush(&self, state: &State) {
        if let Some(since) = state.backlog.since {
            self.services.flusher.schedule_by_age(self.this.clone(), since, state.config.flush_ms);
        }
    }

    /// Refuses all further use but a last flush, for which it completes the time index.
    pub(crate) fn stop(&self) {
        let _maintenance = self.maintenance.lock();
        let mut state = self.state.lock();
        state.closed = true;
        state.contents.active_mut().index_latest_timestamp();
    }

    /// Removes the snapshots that neither a recovery nor a truncation will start from. Those of
    /// the active segment's base stay, since a Java broker recovers from there. The caller holds
    /// `maintenance`.
    pub(super) fn prune_snapshots(&self) -> Result<()> {
        let durable = self.home().durable_marks(&self.partition).recovery_point;
        let mut state = self.state.lock();
        let settled = durable.min(state.high_watermark);
        let contents = &mut state.contents;
        let (path, active) = (contents.path.clone(), contents.active().base);
        let Some(&needed) = contents.snapshots.range(..=settled).next_back() else { return Ok(()) };
        let old: Vec<_> = contents.snapshots.extract_if(..needed, |&old| old != active).collect();
        drop(state);
        old.into_iter().try_for_each(|offset| disk::remove(&FileKind::Snapshot.path(&path, offset)))
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.services.flusher.remove_bytes(self.state.get_mut().backlog.bytes);
    }
}

/// One log's part in a flush.
struct Flush<'a> {
    log: &'a Log,
    _maintenance: MutexGuard<'a, ()>,
    folder: PathBuf,
    end: Offset,
    bytes: u64,
    new_epochs: bool,
}

/// The paths that a flush syncs: first the files, then the folders that name them.
#[derive(Default)]
struct Unsynced {
    files: Vec<PathBuf>,
    folders: Vec<PathBuf>,
}

impl<'a> Flush<'a> {
    /// Writes out what is only in memory. `None` if the log has left `home`.
    fn begin(log: &'a Log, home: &Arc<Directory>, unsynced: &mut Unsynced) -> Result<Option<Self>> {
        let maintenance = log.maintenance.lock();
        let mut state = log.state.lock();
        if !Arc::ptr_eq(&state.home, home) || state.contents.active().file.is_retired() {
            return Ok(None);
        }
        let (folder, end, bytes) =
            (state.contents.path.clone(), state.log_end, state.backlog.bytes);
        let changed = state.backlog.since.take().is_some();
        for segment in state.unflushed_segments() {
            segment.store_indexes()?;
            unsynced.files.extend(segment.take_unsynced());
        }
        let contents = &mut state.contents;
        let snapshot =
            (changed && contents.snapshots.insert(end)).then(|| contents.producers.snapshot());
        let epochs = contents.epochs.take_text(end);
        contents.names_unsynced |= changed || epochs.is_some();
        unsynced.folders.extend(state.take_unsynced_folders());
        drop(state);

        if changed {
            let path = FileKind::Snapshot.path(&folder, end);
            snapshot.map_or(Ok(()), |snapshot| disk::write(&path, &snapshot))?;
            unsynced.files.push(path);
        }
        if let Some(epochs) = &epochs {
            let draft = disk::draft_of(&folder.join(EPOCHS_FILE));
            disk::write(&draft, epochs.as_bytes())?;
            unsynced.files.push(draft);
        }
        let new_epochs = epochs.is_some();
        Ok(Some(Self { log, _maintenance: maintenance, folder, end, bytes, new_epochs }))
    }

    fn publish_epochs(&self) -> Result<()> {
        let path = self.folder.join(EPOCHS_FILE);
        if self.new_epochs { disk::rename(&disk::draft_of(&path), &path) } else { Ok(()) }
    }

    /// Raises the recovery point, now that everything below it is durable.
    fn finish(self) -> Result<u64> {
        let mut state = self.log.state.lock();
        (state.recovery_point, state.backlog.synced_end) = (self.end, self.end);
        state.home.note_change();
        self.log.forget_unflushed(&mut state, self.bytes);
        let rolls: Vec<_> =
            state.contents.unsynced_rolls.extract_if(..=self.end, |_| true).collect();
        drop(state);
        for base in rolls {
            disk::remove(&FileKind::Unsynced.path(&self.folder, base))?;
        }
        self.log.prune_snapshots()?;
        Ok(self.bytes)
    }
}

/// Flushes distinct logs of one directory together, and says how many bytes that synced. Blocks.
pub fn flush_all(home: &Arc<Directory>, logs: &[Arc<Log>]) -> Result<u64> {
    let flush = || {
        home.check_writable()?;
        let (mut unsynced, mut flushes) = (Unsynced::default(), Vec::new());
        for log in logs {
            flushes.extend(Flush::begin(log, home, &mut unsynced)?);
        }
        disk::sync_all(&home.path, &unsynced.files)?;
        flushes.iter().try_for_each(Flush::publish_epochs)?;
        unsynced.folders.sort();
        unsynced.folders.dedup();
        disk::sync_all(&home.path, &unsynced.folders)?;
        flushes.into_iter().map(Flush::finish).sum()
    };
    home.fence(flush())
}
