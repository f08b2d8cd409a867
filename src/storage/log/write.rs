//! Changing the end of a log: appending as leader or follower, rolling segments, and making all
//! that durable.
//!
//! A *sync* makes the batches durable, which is all that `flush.messages` waits for. A *flush* also
//! does so for the indexes, the leader epochs and a producer snapshot, and only then raises the
//! recovery point.

use std::io::IoSlice;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use tokio::sync::oneshot;
use zurau_wire::ids::{LeaderEpoch, Offset};
use zurau_wire::record::{Batch, BatchHeader, Batches, Checked, Compression, Magic, Marker};
use zurau_wire::{clock, decision};

use super::read::Tail;
use super::{Log, Offsets, State};
use crate::decisions::{Decision, RollCause, SyncCause};
use crate::directory::Directory;
use crate::disk;
use crate::error::{AppendError, Result};
use crate::names::{EPOCHS_FILE, FileKind};
use crate::segment::Segment;

/// The offsets that a batch was given. If the batch is a producer's retry, nothing is written and
/// these are the offsets of the original.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    pub first_offset: Offset,
    pub last_offset: Offset,
    /// Present if the topic's `message.timestamp.type` is `LogAppendTime`.
    pub log_append_time: Option<i64>,
}

/// The age of the active segment, which is compared with `segment.ms`.
pub struct SegmentAge {
    first_timestamp: Option<i64>,
    started_ms: i64,
    /// This segment's share of `segment.jitter.ms`.
    jitter: f64,
}

impl SegmentAge {
    pub fn new(first_timestamp: Option<i64>) -> Self {
        Self { first_timestamp, started_ms: clock::now_ms(), jitter: fastrand::f64() }
    }

    /// As in Kafka, a segment ages by its records' timestamps, and by the clock only without them.
    pub fn age_ms(&self, timestamp: i64, now_ms: i64) -> i64 {
        match self.first_timestamp {
            Some(first) => timestamp.saturating_sub(first),
            None => now_ms - self.started_ms,
        }
    }
}

impl State {
    fn cause_to_roll(&self, batch: &BatchHeader, now_ms: i64) -> Option<RollCause> {
        let (active, config) = (self.contents.active(), &self.config);
        let age_ms = self.segment_age.age_ms(batch.max_timestamp, now_ms);
        let jitter_ms =
            config.segment_jitter_ms.min(config.segment_ms) as f64 * self.segment_age.jitter;
        let index_limit = config.segment_index_bytes;
        if !active.reaches(batch.last_offset) {
            Some(RollCause::OffsetRange)
        } else if active.size == 0 {
            None
        } else if active.size + batch.size as u64 > config.segment_bytes {
            Some(RollCause::Size)
        } else if active.size + batch.size as u64 > *disk::MAX_FILE_SIZE {
            Some(RollCause::FileSizeLimit)
        } else if age_ms > config.segment_ms - jitter_ms as i64 {
            Some(RollCause::Age)
        } else if config.cleanup_policy.compact && age_ms > config.max_compaction_lag_ms {
            Some(RollCause::CompactionLag)
        } else if active.offsets.lacks_room(1, index_limit)
            || active.times.lacks_room(2, index_limit)
        {
            // The time index keeps room for the entry that seals it.
            Some(RollCause::IndexSize)
        } else {
            None
        }
    }

    /// Resets the state that belongs to the active segment, after a new one has been started.
    pub(super) fn begin_segment(&mut self) {
        self.log_end = self.contents.end;
        self.segment_age = SegmentAge::new(None);
        self.tail = Tail::new(self.log_end, 0);
    }
}

/// The batches of one append. Each updates the log's state at once, so that the next is checked
/// against it, and all are written with one system call. A failed write needs no rollback, because
/// it takes the directory offline.
struct Appender<'a> {
    log: &'a Log,
    state: &'a mut State,
    now_ms: i64,
    unwritten: Vec<IoSlice<'a>>,
}

impl<'a> Appender<'a> {
    fn add(
        &mut self,
        batch: &BatchHeader,
        marker: Option<Marker>,
        bytes: &[&'a [u8]],
    ) -> Result<()> {
        if let Some(cause) = self.state.cause_to_roll(batch, self.now_ms) {
            self.write()?;
            let end = self.state.contents.end;
            let base =
                if batch.last_offset - end > i32::MAX.into() { batch.base_offset } else { end };
            self.log.roll(self.state, base, cause)?;
        }
        let State { contents, config, segment_age, tail, .. } = self.state;
        if contents.active().size == 0 {
            segment_age.first_timestamp = Some(batch.max_timestamp).filter(|&time| time > 0);
            if config.preallocate {
                disk::reserve(&*contents.active().file.file()?, 0..config.segment_bytes);
            }
        }
        contents.note(batch, marker, config.index_interval_bytes, self.now_ms);
        if batch.magic < Magic::V2
            && batch.compression == Compression::None
            && batch.record_count > 1
        {
            // An uncompressed message set of format 0 or 1 is many batches on disk, and their
            // positions are not known here. A read of them has to scan the file.
            *tail = Tail::new(contents.end, contents.active().size);
        } else {
            tail.push(contents.end, contents.active().size, self.now_ms);
        }
        self.unwritten.extend(bytes.iter().map(|bytes| IoSlice::new(bytes)));
        Ok(())
    }

    fn write(&mut self) -> Result<()> {
        let bytes = self.unwritten.iter().map(|piece| piece.len() as u64).sum();
        if bytes > 0 {
            self.state.contents.active().reserve_ahead(bytes, self.state.config.segment_bytes)?;
            self.state.contents.active_mut().write(&mut self.unwritten)?;
            self.unwritten.clear();
            self.state.log_end = self.state.contents.end;
            self.log.note_unflushed(self.state, bytes);
        }
        Ok(())
    }

    fn add_as_leader(
        &mut self,
        epoch: LeaderEpoch,
        batch: &'a mut Checked,
    ) -> Result<Result<Appended, AppendError>> {
        let producers = &self.state.contents.producers;
        let (marker, log_append_time) = (batch.marker(), batch.log_append_time());
        // Only coordinators write markers, and to the internal topics.
        let sequenced = !batch.header().is_control && !self.log.partition.topic.is_internal();
        let guarded = producers.check_guard(batch, self.state.contents.epochs.latest());
        Ok(match guarded.and_then(|()| producers.check(batch.header(), marker, sequenced)) {
            Err(refusal) => {
                let (partition, producer) = (&self.log.partition, batch.header().producer_id);
                tracing::warn!("{partition}: refused a batch of producer {producer}: {refusal}");
                Err(refusal.into())
            }
            Ok(Some(original)) => Ok(Appended {
                first_offset: original.first_offset,
                last_offset: original.last_offset,
                log_append_time: log_append_time.map(|_| original.timestamp),
            }),
            Ok(None) => {
                batch.assign(self.state.contents.end, epoch);
                let batch: &'a Checked = batch;
                self.add(batch.header(), marker, &batch.slices())?;
                let BatchHeader { base_offset: first_offset, last_offset, .. } = *batch.header();
                Ok(Appended { first_offset, last_offset, log_append_time })
            }
        })
    }
}

impl Log {
    /// Gives the batches their offsets and `epoch`, and writes them with one system call. There is
    /// one result for each; a refused batch does not hinder the next.
    pub fn append_as_leader(
        &self,
        epoch: LeaderEpoch,
        now_ms: i64,
        batches: &mut [Checked],
    ) -> Vec<Result<Appended, AppendError>> {
        let count = batches.len();
        let _writer = self.writer.lock();
        let appended = self.writable_state().and_then(|mut state| {
            let unwritten = Vec::with_capacity(2 * count);
            let mut appender = Appender { log: self, state: &mut state, now_ms, unwritten };
            let added: Result<Vec<_>> =
                batches.iter_mut().map(|batch| appender.add_as_leader(epoch, batch)).collect();
            let written = added.and_then(|results| appender.write().map(|()| results));
            state.log_dir.offline_on_any_error(written)
        });
        appended.unwrap_or_else(|error| vec![Err(error.into()); count])
    }

    /// The offset at which an empty follower must restart its log before it can append `records`,
    /// if any. That happens when the leader's log start offset lies inside a batch. For example,
    /// after DeleteRecords up to 5 the follower starts at 5, and is sent the batch of offsets 3 to
    /// 9.
    pub fn start_needed_for(&self, records: &[u8]) -> Option<Offset> {
        let Offsets { log_start, log_end, .. } = self.offsets();
        let first = Batches::new(records).next().filter(|_| log_start == log_end)?.ok()?;
        let start = first.verify().and_then(|()| first.first_offset()).ok()?;
        (start.next()..=first.last_offset).contains(&log_end).then_some(start)
    }

    /// Writes what the leader sent, as it is and whatever its size. A partial batch at the end is
    /// ignored. If any batch is corrupt or out of order, nothing is written.
    pub fn append_as_follower(&self, records: &[u8], now_ms: i64) -> Result<(), AppendError> {
        let batches = verified(records)?;
        let Some((first, _)) = batches.first() else { return Ok(()) };
        let found = first.first_offset()?;
        let _writer = self.writer.lock();
        let mut state = self.writable_state()?;
        if found < state.log_end {
            return Err(AppendError::OutOfOrder { expected: state.log_end, found });
        }
        let unwritten = Vec::with_capacity(batches.len());
        let mut appender = Appender { log: self, state: &mut state, now_ms, unwritten };
        let written = (batches.iter())
            .try_for_each(|(batch, marker)| appender.add(batch, *marker, &[batch.bytes()]))
            .and_then(|()| appender.write());
        Ok(state.log_dir.offline_on_any_error(written)?)
    }

    /// Starts a new segment at `base`. The caller holds `writer`, and takes the directory offline
    /// if this fails.
    pub(super) fn roll(&self, state: &mut State, base: Offset, cause: RollCause) -> Result<()> {
        let (active, config) = (state.contents.active(), &state.config);
        if config.preallocate || active.has_reserved()? {
            disk::release_reserved(active.file.path(), active.size)?;
        }
        state.contents.roll(base)?;
        state.begin_segment();
        self.note_unflushed(state, 0);
        decision::record(&Decision::SegmentRolled {
            partition: self.partition.clone(),
            base,
            cause,
        });
        Ok(())
    }
}

/// The whole batches in `records`, each with its marker, if their checksums and offsets are right.
fn verified(records: &[u8]) -> Result<Vec<(Batch<'_>, Option<Marker>)>, AppendError> {
    let mut expected = Offset(0);
    let verify = |batch: Result<_, _>| {
        let batch: Batch = batch?;
        batch.verify()?;
        if batch.base_offset < expected || batch.last_offset < batch.base_offset {
            return Err(AppendError::OutOfOrder { expected, found: batch.base_offset });
        }
        expected = batch.next_offset();
        let marker = batch.marker()?;
        Ok((batch, marker))
    };
    Batches::new(records).map(verify).collect()
}

/// `flush.messages=1` syncs for every request, and not each of those gets a line in the log.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// What a log has not yet made durable.
pub struct Unflushed {
    pub bytes: u64,
    /// When the log first changed after its last flush began.
    pub since: Option<Instant>,
    /// The batches below it are durable. At or above the recovery point.
    pub synced_end: Offset,
    /// The log directory may not yet durably hold this log's folder.
    pub folder_unsynced: bool,
    last_report: Option<Instant>,
    /// Those who wait for the next sync. `None` while nobody runs [`Log::sync_for_waiters`].
    waiters: Option<Vec<oneshot::Sender<Result<()>>>>,
}

impl Unflushed {
    pub fn new(synced_end: Offset, folder_unsynced: bool) -> Self {
        Self {
            bytes: 0,
            since: None,
            synced_end,
            folder_unsynced,
            last_report: None,
            waiters: None,
        }
    }
}

impl State {
    /// The segments that can have changed since the log ended at `end`. One that ends just there
    /// can have been sealed since.
    fn segments_changed_since(&mut self, end: Offset) -> impl Iterator<Item = &mut Segment> {
        let first = self.contents.floor(end - 1);
        self.contents.segments.range_mut(first..)
    }

    /// The folders whose lists of names have changed since the last call.
    fn take_unsynced_folders(&mut self) -> impl Iterator<Item = PathBuf> + use<> {
        let own = std::mem::take(&mut self.contents.names_unsynced);
        let parent = std::mem::take(&mut self.unflushed.folder_unsynced);
        [own.then(|| self.contents.path.clone()), parent.then(|| self.log_dir.path.clone())]
            .into_iter()
            .flatten()
    }
}

impl Log {
    /// Whether `flush.messages` is reached, so that an answer must wait for [`Self::sync`].
    pub fn needs_sync(&self) -> bool {
        let state = self.state.lock();
        state.log_end - state.unflushed.synced_end >= state.config.flush_messages.max(1)
    }

    /// Makes every batch appended so far durable. Concurrent callers share one sync. Blocks.
    pub fn sync(&self) -> Result<()> {
        self.sync_for(SyncCause::FlushMessages)
    }

    /// Asks to be told once every batch appended so far is durable. If the flag is set, the caller
    /// must see to it that [`Self::sync_for_waiters`] is called until it returns false.
    pub fn wait_for_sync(&self) -> (oneshot::Receiver<Result<()>>, bool) {
        let (waiter, synced) = oneshot::channel();
        let waiters = &mut self.state.lock().unflushed.waiters;
        let is_first = waiters.is_none();
        waiters.get_or_insert_default().push(waiter);
        (synced, is_first)
    }

    /// Answers all who wait now with one sync, and says whether more have come meanwhile. Blocks.
    pub fn sync_for_waiters(&self) -> bool {
        let waiters = self.state.lock().unflushed.waiters.replace(Vec::new());
        let synced = self.sync();
        // A producer may have given up.
        waiters.into_iter().flatten().for_each(|waiter| _ = waiter.send(synced.clone()));
        self.state.lock().unflushed.waiters.take_if(|later| later.is_empty()).is_none()
    }

    pub(crate) fn sync_for(&self, cause: SyncCause) -> Result<()> {
        let wanted = self.offsets().log_end;
        let _maintenance = self.maintenance.lock();
        let started = Instant::now();
        let mut state = self.open_state()?;
        let synced_end = state.unflushed.synced_end;
        if synced_end >= wanted {
            return Ok(());
        }
        let (log_dir, end, bytes) = (state.log_dir.clone(), state.log_end, state.unflushed.bytes);
        let active = state.contents.active_mut();
        let active = std::mem::take(&mut active.unsynced).then(|| active.file.clone());
        let closed = state.segments_changed_since(synced_end);
        let mut paths: Vec<_> = closed.filter_map(Segment::take_unsynced_log_path).collect();
        paths.extend(state.take_unsynced_folders());
        log_dir.offline_on_any_error(MutexGuard::unlocked(&mut state, || {
            active
                .iter()
                .try_for_each(|active| disk::sync_data(&*active.file()?, active.path()))?;
            disk::sync_all(&log_dir.path, &paths)
        }))?;
        self.context.flusher.durations.observe(started.elapsed(), 1);

        state.unflushed.synced_end = end;
        self.forget_unflushed(&mut state, bytes);
        if state.unflushed.last_report.is_none_or(|last| started > last + REPORT_INTERVAL) {
            state.unflushed.last_report = Some(started);
            drop(state);
            let (partition, ms) = (self.partition.clone(), started.elapsed().as_millis());
            decision::record(&Decision::Synced { partition, others: 0, bytes, ms, cause });
        }
        Ok(())
    }

    /// Asks the flusher to take this log next.
    pub fn request_flush(&self) {
        if let Some(since) = self.state.lock().unflushed.since {
            let flusher = &self.context.flusher;
            flusher.schedule(self.this.clone(), since, Duration::ZERO, SyncCause::Requested);
        }
    }

    /// Since when the log has waited for a flush, and how many bytes are not synced.
    pub(crate) fn unflushed(&self) -> Option<(Instant, u64)> {
        let unflushed = &self.state.lock().unflushed;
        Some((unflushed.since?, unflushed.bytes))
    }

    pub fn unflushed_bytes(&self) -> u64 {
        self.state.lock().unflushed.bytes
    }

    /// Notes a change that the next flush must cover, with `bytes` of new batches.
    pub(super) fn note_unflushed(&self, state: &mut State, bytes: u64) {
        state.unflushed.bytes += bytes;
        if state.unflushed.since.is_none() {
            state.unflushed.since = Some(Instant::now());
            self.schedule_flush(state);
        }
        self.context.flusher.add_bytes(bytes);
    }

    pub(super) fn forget_unflushed(&self, state: &mut State, bytes: u64) {
        state.unflushed.bytes -= bytes;
        self.context.flusher.remove_bytes(bytes);
    }

    pub(super) fn schedule_flush(&self, state: &State) {
        if let Some(since) = state.unflushed.since {
            self.context.flusher.schedule_by_age(self.this.clone(), since, state.config.flush_ms);
        }
    }

    /// Closes the log for everything but the last flush of a shutdown, and completes the time index
    /// for that flush.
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
        let durable = self.log_dir().checkpointed(&self.partition).recovery_point;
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
        self.context.flusher.remove_bytes(self.state.get_mut().unflushed.bytes);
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
    /// Writes out what is only in memory. `None` if the log has left `log_dir`.
    fn begin(
        log: &'a Log,
        log_dir: &Arc<Directory>,
        unsynced: &mut Unsynced,
    ) -> Result<Option<Self>> {
        let maintenance = log.maintenance.lock();
        let mut state = log.state.lock();
        if !Arc::ptr_eq(&state.log_dir, log_dir) || state.contents.active().file.is_retired() {
            return Ok(None);
        }
        let (folder, end, bytes) =
            (state.contents.path.clone(), state.log_end, state.unflushed.bytes);
        let changed = state.unflushed.since.take().is_some();
        let recovery_point = state.recovery_point;
        for segment in state.segments_changed_since(recovery_point) {
            segment.store_indexes()?;
            unsynced.files.extend(segment.take_unsynced());
        }
        let contents = &mut state.contents;
        // A truncation can make any of those that rolls have written the last one.
        let rolled = contents.snapshots.range(..end).rev().take_while(|&&at| at > recovery_point);
        unsynced.files.extend(rolled.map(|&at| FileKind::Snapshot.path(&folder, at)));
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
            let temporary = disk::temporary_path(&folder.join(EPOCHS_FILE));
            disk::write(&temporary, epochs.as_bytes())?;
            unsynced.files.push(temporary);
        }
        let new_epochs = epochs.is_some();
        Ok(Some(Self { log, _maintenance: maintenance, folder, end, bytes, new_epochs }))
    }

    fn publish_epochs(&self) -> Result<()> {
        let path = self.folder.join(EPOCHS_FILE);
        if self.new_epochs { disk::rename(&disk::temporary_path(&path), &path) } else { Ok(()) }
    }

    /// Raises the recovery point, now that everything below it is durable.
    fn finish(self) -> Result<u64> {
        let mut state = self.log.state.lock();
        (state.recovery_point, state.unflushed.synced_end) = (self.end, self.end);
        state.log_dir.note_change();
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
pub fn flush_all(log_dir: &Arc<Directory>, logs: &[Arc<Log>]) -> Result<u64> {
    let flush = || {
        log_dir.check_writable()?;
        let (mut unsynced, mut flushes) = (Unsynced::default(), Vec::new());
        for log in logs {
            flushes.extend(Flush::begin(log, log_dir, &mut unsynced)?);
        }
        let started = Instant::now();
        disk::sync_all(&log_dir.path, &unsynced.files)?;
        flushes.iter().try_for_each(Flush::publish_epochs)?;
        unsynced.folders.sort();
        unsynced.folders.dedup();
        disk::sync_all(&log_dir.path, &unsynced.folders)?;
        log_dir.context.flusher.durations.observe(started.elapsed(), (!flushes.is_empty()).into());
        flushes.into_iter().map(Flush::finish).sum()
    };
    log_dir.offline_on_any_error(flush())
}
