//! One pass over one log: map the keys of the dirty part, then rewrite the log up to there.

use std::io::IoSlice;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use zurau_wire::config::TopicConfig;
use zurau_wire::ids::Offset;
use zurau_wire::record::{Batch, BatchHeader, Corrupt};

use super::Limits;
use super::filter::{Aborts, Action, RecordFilter};
use super::key_map::KeyMap;
use crate::decisions::PassTotals;
use crate::error::{Result, StorageError};
use crate::log::{Cleanable, PassResult};
use crate::names::Stage;
use crate::scheduler::Throttle;
use crate::segment::{Segment, remove_files};
use crate::{Log, disk};

/// `delete.retention.ms` is divided into this many steps. Segments with tombstones are merged only
/// if they were cleaned in the same step, and at most one pass in each step runs only to remove
/// tombstones.
const EXPIRY_STEPS: i64 = 4;

struct Pass<'a> {
    log: &'a Log,
    folder: &'a Path,
    config: &'a TopicConfig,
    first_dirty: Offset,
    limits: &'a Limits,
    throttle: Throttle<'a>,
    now_ms: i64,
    keeps_tombstones: bool,
    totals: PassTotals,
    expiring_since_ms: Option<i64>,
}

/// The `.cleaned` segment that is to replace a run of old ones.
///
/// Its file's time of change says when its newest records entered the clean part, which is what
/// `delete.retention.ms` counts from.
struct Output {
    segment: Segment,
    replaces: Vec<Segment>,
    unwritten: Vec<u8>,
    cleaned_ms: i64,
    expires: bool,
}

/// Cleans as much of the log as the key map allows, and says up to where.
pub fn run(log: &Arc<Log>, limits: &Limits, now_ms: i64) -> Result<Option<(Offset, PassTotals)>> {
    let started = Instant::now();
    let Some(Cleanable { folder, config, segments, first_dirty, last_batches }) =
        log.cleanable(now_ms)?
    else {
        return Ok(None);
    };
    let mut pass = Pass {
        log,
        folder: &folder,
        config: &config,
        first_dirty,
        limits,
        throttle: Throttle::new(&log.context().stop, limits.bytes_per_second),
        now_ms,
        keeps_tombstones: log.context().keeps_tombstones(log.partition()),
        totals: PassTotals::default(),
        expiring_since_ms: None,
    };
    let cleanable_end = segments.last().map_or(first_dirty, |(_, end)| *end);
    let aborts = Aborts::new(log.aborted_between(Offset(0)..cleanable_end)?);
    let (keys, mapped_end) = pass
        .map_keys(&segments, cleanable_end, &aborts)
        .map_err(|error| closed_if_replaced(&segments, error))?;
    let segments = &segments[..segments.partition_point(|(segment, _)| segment.base < mapped_end)];
    let end = segments.last().map_or(mapped_end, |(_, end)| *end);
    pass.rewrite(segments, &mut RecordFilter::new(keys, mapped_end, end, aborts, last_batches))?;

    let step_ms = config.delete_retention_ms / EXPIRY_STEPS;
    let not_before = now_ms - (config.delete_retention_ms - step_ms);
    log.finish_pass(PassResult {
        first_dirty: mapped_end,
        expiring_since_ms: pass.expiring_since_ms.map(|since| since.max(not_before)),
        unfinished: mapped_end < cleanable_end,
    })?;
    Ok(Some((mapped_end, PassTotals { ms: started.elapsed().as_millis(), ..pass.totals })))
}

/// Replaces `error` by `Closed` if one of the segments was truncated, moved or deleted during the
/// pass. The error then says nothing about the disk.
fn closed_if_replaced(segments: &[(Segment, Offset)], error: StorageError) -> StorageError {
    segments.iter().find_map(|(segment, _)| segment.check_live().err()).unwrap_or(error)
}

impl Pass<'_> {
    /// Maps the committed records of the dirty part until the map is full, and says up to where.
    fn map_keys(
        &mut self,
        segments: &[(Segment, Offset)],
        end: Offset,
        aborts: &Aborts,
    ) -> Result<(KeyMap, Offset)> {
        let first_dirty = self.first_dirty;
        let max_keys = (end - first_dirty) as usize;
        let mut keys = KeyMap::new(self.limits.map_bytes, self.limits.load_factor, max_keys);
        let mut first_left_out = |batch: &Batch| -> Result<Option<Offset>, Corrupt> {
            for record in &batch.records()? {
                let record = record?;
                let key = record.key.filter(|_| record.offset >= first_dirty);
                if key.is_some_and(|key| !keys.insert(key, record.offset)) {
                    return Ok(Some(record.offset));
                }
            }
            Ok(None)
        };
        for (segment, _) in segments.iter().filter(|(_, end)| *end > first_dirty) {
            let mut scanner = segment.scan_from(first_dirty)?.reading_ahead(self.limits.io_bytes);
            while let Some(header) = scanner.next()? {
                self.throttle.spend(header.size as u64)?;
                if !header.is_control
                    && aborts.of(&header).is_none()
                    && let Some(left_out) = scanner.inspect(&mut first_left_out)?
                {
                    return Ok((keys, left_out));
                }
            }
        }
        Ok((keys, end))
    }

    /// Goes from the oldest segment to the newest, so a crash never keeps a record and loses the
    /// one that displaced it.
    fn rewrite(
        &mut self,
        mut segments: &[(Segment, Offset)],
        filter: &mut RecordFilter,
    ) -> Result<()> {
        while let Some((first, _)) = segments.first() {
            match self.rewrite_group(segments, filter) {
                Ok(taken) => segments = &segments[taken..],
                Err(error) => {
                    // If this fails too, the next start removes the files.
                    let _ = remove_files(self.folder, first.base, Stage::Cleaned);
                    return Err(closed_if_replaced(segments, error));
                }
            }
        }
        Ok(())
    }

    /// Replaces as many of the first segments as fit into one, and says how many.
    fn rewrite_group(
        &mut self,
        segments: &[(Segment, Offset)],
        filter: &mut RecordFilter,
    ) -> Result<usize> {
        let base = segments[0].0.base;
        remove_files(self.folder, base, Stage::Cleaned)?;
        let mut output = Output {
            segment: Segment::create(self.folder, base, Stage::Cleaned)?,
            replaces: Vec::new(),
            unwritten: Vec::new(),
            cleaned_ms: 0,
            expires: false,
        };
        for (segment, end) in segments {
            let was_clean = *end <= self.first_dirty;
            let cleaned_ms =
                if was_clean { disk::modified_ms(segment.file.path())? } else { self.now_ms };
            if !output.replaces.is_empty() && !self.may_join(&output, segment, *end, cleaned_ms) {
                break;
            }
            let expired = was_clean
                && !self.keeps_tombstones
                && self.now_ms - cleaned_ms >= self.config.delete_retention_ms;
            self.copy(segment, expired, filter, &mut output)?;
            output.cleaned_ms = output.cleaned_ms.max(cleaned_ms);
            output.replaces.push(segment.clone());
        }

        output.write()?;
        let Output { mut segment, replaces, cleaned_ms, expires, .. } = output;
        segment.seal()?;
        disk::set_modified(segment.file.path(), cleaned_ms)?;
        segment.take_unsynced().try_for_each(|path| disk::sync(&path))?;
        self.log.swap(&replaces, segment)?;
        if expires {
            self.expiring_since_ms =
                Some(self.expiring_since_ms.unwrap_or(i64::MAX).min(cleaned_ms));
        }
        Ok(replaces.len())
    }

    fn may_join(&self, output: &Output, next: &Segment, end: Offset, cleaned_ms: i64) -> bool {
        let (merged, index_limit) = (&output.segment, self.config.segment_index_bytes);
        let step_ms = (self.config.delete_retention_ms / EXPIRY_STEPS).max(1);
        merged.size + next.size <= self.config.segment_bytes.min(*disk::MAX_FILE_SIZE)
            && merged.offsets.size() + next.offsets.size() <= index_limit
            && merged.times.size() + next.times.size() <= index_limit
            && merged.reaches(end - 1)
            // A merged segment has the time of its newest part, so merging with newer segments
            // again and again would keep a tombstone for ever.
            && (!output.expires || cleaned_ms / step_ms <= output.cleaned_ms / step_ms)
    }

    fn copy(
        &mut self,
        from: &Segment,
        expired: bool,
        filter: &mut RecordFilter,
        to: &mut Output,
    ) -> Result<()> {
        let interval = self.config.index_interval_bytes;
        let mut scanner = from.scan_at(0)?.reading_ahead(self.limits.io_bytes);
        while let Some(header) = scanner.next()? {
            let kept = scanner.inspect(|batch| {
                let filtered = filter.filter_batch(batch, expired)?;
                to.expires |= filtered.expires;
                match filtered.action {
                    Action::Keep => to.add(batch.bytes(), interval).map(Some),
                    Action::Replace(bytes) => to.add(&bytes, interval).map(Some),
                    Action::Drop => Ok(None),
                }
            })?;
            if kept.is_some() && header.is_control {
                filter
                    .aborts
                    .of(&header)
                    .into_iter()
                    .for_each(|abort| to.segment.aborts.push(abort));
            }
            if to.unwritten.len() >= self.limits.io_bytes {
                to.write()?;
            }
            let (records, bytes) = kept.map_or((0, 0), |kept| (kept.record_count, kept.size));
            self.totals.records_read += header.record_count.max(0) as u64;
            self.totals.records_kept += records.max(0) as u64;
            self.totals.bytes_read += header.size as u64;
            self.totals.bytes_kept += bytes as u64;
            self.throttle.spend((header.size + bytes) as u64)?;
        }
        Ok(())
    }
}

impl Output {
    /// Takes one batch, and gives its header.
    fn add(&mut self, batch: &[u8], index_interval: u64) -> Result<BatchHeader, Corrupt> {
        let header = BatchHeader::parse(batch)?;
        self.segment.note(&header, index_interval);
        self.unwritten.extend_from_slice(batch);
        Ok(header)
    }

    fn write(&mut self) -> Result<()> {
        self.segment.write(&mut [IoSlice::new(&self.unwritten)])?;
        self.unwritten.clear();
        Ok(())
    }
}
