//! Replacing a damaged range by another replica's batches, or giving it up.
//!
//! A copy of the same size overwrites the damage, which a crash cannot make worse. Any other takes
//! a new file for the whole segment.
//!
//! Replicas of a compacted topic differ. The other may still hold a record that this one has
//! dropped, together with the tombstone or abort marker that made it obsolete. So the other's log
//! is read on to the end of this one's clean part, and what that makes obsolete is left out.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::IoSlice;
use std::ops::Range;
use std::path::PathBuf;
use std::slice;
use std::sync::Arc;

use zurau_wire::config::MessageFormat;
use zurau_wire::decision;
use zurau_wire::ids::{BrokerId, LeaderEpoch, Offset, ProducerId};
use zurau_wire::record::{Batch, BatchHeader, Batches, Corrupt, Magic, Outcome, Retained};

use super::recovery::index_in_memory;
use super::{Log, flush_all};
use crate::damage::{CheckedBytes, DamagedRange};
use crate::decisions::{Decision, RollCause};
use crate::disk;
use crate::epochs::Epochs;
use crate::error::{RepairError, Result, StorageError, if_space};
use crate::names::{REPAIR_FILE, Stage};
use crate::scanner::{BULK_BYTES, Scanner};
use crate::segment::Segment;

impl Log {
    /// The known damage that reaches above the log start offset.
    pub fn damage(&self) -> Vec<DamagedRange> {
        let state = self.state.lock();
        let all = state.contents.segments.iter().flat_map(|it| it.health.lock().damaged.clone());
        all.filter(|range| range.offsets.end > state.log_start).collect()
    }

    /// Fails as closed if the damage is no longer there.
    fn segment_with(&self, range: &DamagedRange) -> Result<Segment> {
        let has_it = |segment: &&Segment| {
            let is_it = |it: &DamagedRange| it.bytes == range.bytes && it.offsets == range.offsets;
            segment.health.lock().damaged.iter().any(is_it)
        };
        self.open_state()?
            .contents
            .segments
            .iter()
            .find(has_it)
            .cloned()
            .ok_or(StorageError::Closed)
    }

    /// Notes that no replica gave a sound copy, and whether all of them could be asked.
    pub fn note_no_copy(&self, range: &DamagedRange, all_answered: bool) {
        let Ok(segment) = self.segment_with(range) else { return };
        let mut health = segment.health.lock();
        if range.only_epoch {
            health.damaged.retain(|it| !it.only_epoch);
            health.accepts_epochs = true;
        } else if let Some(known) = health.damaged.iter_mut().find(|it| it.bytes == range.bytes)
            && !std::mem::replace(&mut known.is_lost, all_answered)
            && all_answered
        {
            let (first, last) = (range.offsets.start, range.offsets.end - 1);
            decision::record(&Decision::NoSoundCopy {
                partition: self.partition.clone(),
                first,
                last,
            });
        }
    }
}

/// One attempt to replace a damaged range, with the batches of one replica. All its methods block.
pub struct Repair {
    log: Arc<Log>,
    segment: Segment,
    range: DamagedRange,
    epochs: Epochs,
    /// The end of the part that the cleaner has been over, if the log is compacted.
    clean_end: Option<Offset>,
    /// The offset from which the other replica is read next.
    next: Offset,
    has_gaps: bool,
    /// The batches of the range, in a file without a name.
    copy: Arc<File>,
    copy_size: u64,
    markers: HashSet<Offset>,
    obsolete: Obsolete,
    temporary: PathBuf,
}

impl Repair {
    pub fn begin(log: &Arc<Log>, range: &DamagedRange) -> Result<Self> {
        let segment = log.segment_with(range)?;
        let state = log.writable_state()?;
        let (epochs, temporary) =
            (state.contents.epochs.clone(), state.contents.path.join(REPAIR_FILE));
        let clean_end = state.config.cleanup_policy.compact.then_some(state.compaction.first_dirty);
        let next = range.offsets.start.max(state.log_start);
        drop(state);
        disk::remove(&temporary)?;
        let copy = Arc::new(disk::create(&temporary)?);
        disk::remove(&temporary)?;
        let (log, range, (has_gaps, copy_size, markers, obsolete)) =
            (log.clone(), range.clone(), Default::default());
        Ok(Self {
            log,
            segment,
            range,
            epochs,
            clean_end,
            next,
            has_gaps,
            copy,
            copy_size,
            markers,
            obsolete,
            temporary,
        })
    }

    /// The offsets that are still to be read, all of which the other replica must know to be
    /// committed. `None` once the copy is complete.
    pub fn wanted(&self) -> Option<Range<Offset>> {
        let mut end = self.range.offsets.end;
        if self.has_range() && !self.is_same_size() {
            end = self.clean_end.unwrap_or(end);
        }
        Some(self.next..end).filter(|wanted| !wanted.is_empty())
    }

    /// Whether the damaged range itself has been read.
    pub fn has_range(&self) -> bool {
        self.next >= self.range.offsets.end
    }

    fn is_same_size(&self) -> bool {
        self.copy_size == self.range.bytes.end - self.range.bytes.start
    }

    /// Takes in the answer to a fetch at the start of [`Self::wanted`].
    pub fn add(&mut self, records: &[u8]) -> Result<(), RepairError> {
        let Some(wanted) = self.wanted() else { return Ok(()) };
        if records.is_empty() {
            self.has_gaps |= wanted.start < self.range.offsets.end;
            self.next = wanted.end;
            return Ok(());
        }
        Batch::parse(records)?;
        let mut batches = Batches::new(records);
        while self.wanted().is_some()
            && let Some(batch) = batches.next()
        {
            self.add_batch(&batch?)?;
        }
        Ok(())
    }

    fn add_batch(&mut self, batch: &Batch) -> Result<(), RepairError> {
        batch.verify()?;
        let (Range { start, end }, first) = (self.range.offsets.clone(), batch.first_offset()?);
        let is_inside = first < end;
        // Only the log start offset can lie inside a batch.
        let least = if self.copy_size == 0 { start } else { self.next };
        if first < least || batch.last_offset < self.next || (is_inside && batch.last_offset >= end)
        {
            return Err(RepairError::Misplaced(first));
        }
        self.has_gaps |= first.min(end) > self.next;
        self.next = batch.next_offset();
        if self.clean_end.is_some_and(|clean_end| first < clean_end) {
            self.obsolete.note(batch, is_inside)?;
        }
        if !is_inside {
            return Ok(());
        }
        // Batches with the same offset and leader epoch are the same on every replica.
        let listed = self.epochs.at(first).filter(|_| batch.magic == Magic::V2);
        if listed.is_some_and(|listed| listed != batch.leader_epoch) {
            return Err(RepairError::OtherEpoch(first));
        }
        self.markers.extend(batch.is_control.then_some(first));
        Ok(self.keep(batch.bytes())?)
    }

    fn keep(&mut self, batch: &[u8]) -> Result<()> {
        disk::write_at(&self.copy, &self.temporary, self.copy_size, &mut [IoSlice::new(batch)])?;
        self.copy_size += batch.len() as u64;
        Ok(())
    }

    /// Puts the complete copy in place. `source` is missing if no records were needed.
    pub fn finish(self, source: Option<BrokerId>) -> Result<(), RepairError> {
        if self.has_gaps && self.clean_end.is_none() && !self.is_same_size() {
            return Err(RepairError::Incomplete);
        }
        self.install()?;
        let (partition, Range { start: first, end }) =
            (self.log.partition.clone(), self.range.offsets);
        decision::record(&Decision::RecordsRepaired { partition, first, last: end - 1, source });
        Ok(())
    }

    /// Moves the damaged bytes to a `.damaged` file. A batch without records takes their offsets,
    /// so that readers and followers get past them even at the log's end.
    pub fn discard(mut self) -> Result<()> {
        let kept = self.segment.file.path().with_added_extension("damaged");
        disk::append_range(&*self.segment.file.file()?, self.range.bytes.clone(), &kept)?;
        disk::sync(&kept)?;
        let Range { start: first, end } = self.range.offsets;
        if first < end && self.log.config().message_format == MessageFormat::V2 {
            let epoch = self.epochs.at(self.next).unwrap_or(LeaderEpoch::NONE);
            self.keep(&BatchHeader::placeholder(first, end - 1, epoch))?;
        }
        self.install()?;
        let partition = self.log.partition.clone();
        decision::record(&Decision::DamageDiscarded { partition, first, last: end - 1, kept });
        Ok(())
    }

    fn install(&self) -> Result<()> {
        let installed = if self.is_same_size() { self.overwrite() } else { self.rewrite() };
        let _ = disk::remove(&self.temporary);
        // A repair that lacks space can wait, and is no reason to take the directory offline.
        let installed = if_space(installed).map(|done| done.ok_or(self.log.log_dir().path.clone()));
        let installed = match installed {
            Ok(done) => done,
            failed => {
                self.log.unless_replaced(&self.segment, failed)?.ok_or(StorageError::Closed)?
            }
        };
        installed.map_err(StorageError::Full)?;
        self.log.state.lock().compaction.given_up = false;
        self.log.context.announce_damage();
        Ok(())
    }

    fn overwrite(&self) -> Result<()> {
        let (_maintenance, file) = (self.log.maintenance.lock(), &self.segment.file);
        self.segment.check_live()?;
        disk::copy_range(&self.copy, 0..self.copy_size, file.path(), self.range.bytes.start)?;
        disk::sync(file.path())?;
        let contents = &mut self.log.state.lock().contents;
        let number = contents.floor(self.segment.base);
        // New handles make a check or a move that has read the old bytes begin again.
        contents.segments[number].relocate(&contents.path);
        let mut health = self.segment.health.lock();
        health.damaged.retain(|it| it.bytes != self.range.bytes);
        // The indexes may have been built from the damaged bytes.
        (health.is_suspect, health.last_met) = (true, None);
        health.checked = CheckedBytes::default();
        Ok(())
    }

    fn rewrite(&self) -> Result<()> {
        let (log, base, path) = (&self.log, self.segment.base, &self.temporary);
        log.roll_if(RollCause::Repair, |state| state.contents.active().base == base)?;
        // Recovery must not meet the new file where it expects what it knows to be unsynced.
        flush_all(&log.log_dir(), slice::from_ref(log))?;
        log.checkpoint()?;
        let old = log.segment_with(&self.range)?;
        self.segment.check_live()?;

        let (source, target) = (old.file.file()?, Arc::new(disk::create(path)?));
        disk::append_range(&source, 0..self.range.bytes.start, path)?;
        let mut size = self.range.bytes.start;
        let mut copied = Scanner::new(self.copy.clone(), path, base, 0..self.copy_size)
            .reading_ahead(BULK_BYTES);
        while copied.next()?.is_some() {
            let batch = copied.inspect(|batch| self.obsolete.without(batch))?;
            disk::write_at(&target, path, size, &mut [IoSlice::new(&batch)])?;
            size += batch.len() as u64;
        }
        disk::append_range(&source, self.range.bytes.end..old.size, path)?;
        disk::sync(path)?;

        let folder = log.open_state()?.contents.path.clone();
        let mut new = Segment::blank(&folder, base, Stage::Live);
        index_in_memory(&mut new, target, path, log.config().index_interval_bytes, |_, _| ())?;
        // An entry without its marker would hide the producer's later transactions too.
        let has_marker =
            |offset| !self.range.offsets.contains(&offset) || self.markers.contains(&offset);
        for aborted in old.aborts.entries()?.into_iter().filter(|it| has_marker(it.last_offset)) {
            new.aborts.push(aborted);
        }
        let _maintenance = log.maintenance.lock();
        old.check_live()?;
        log.replace_segment(new, || disk::rename(path, old.file.path()))
    }
}

/// Which of the copied records later batches make obsolete.
#[derive(Default)]
struct Obsolete {
    /// The keys in the copy, and whether a committed record behind it has each.
    keys: HashMap<Vec<u8>, bool>,
    /// The last offsets of the copy's batches that were aborted.
    aborted: HashSet<Offset>,
    open: HashMap<ProducerId, Transaction>,
}

/// What a transaction makes obsolete: its batches in the copy if it aborts, or else these keys.
#[derive(Default)]
struct Transaction {
    batches: Vec<Offset>,
    keys: HashSet<Vec<u8>>,
}

impl Obsolete {
    fn note(&mut self, batch: &Batch, is_copied: bool) -> Result<(), Corrupt> {
        let mut transaction = self.open.remove(&batch.producer_id).unwrap_or_default();
        if !batch.is_control {
            transaction.batches.extend(is_copied.then_some(batch.last_offset));
            for record in &batch.records()? {
                match record?.key {
                    Some(key) if is_copied => _ = self.keys.insert(key.to_vec(), false),
                    Some(key) if self.keys.contains_key(key) => {
                        _ = transaction.keys.insert(key.to_vec())
                    }
                    _ => {}
                }
            }
        }
        if batch.is_transactional && !batch.is_control {
            self.open.insert(batch.producer_id, transaction);
        } else if batch.marker()?.is_some_and(|marker| marker.outcome == Outcome::Abort) {
            self.aborted.extend(transaction.batches);
        } else {
            self.keys.extend(transaction.keys.into_iter().map(|key| (key, true)));
        }
        Ok(())
    }

    /// The bytes of a copied batch without its obsolete records.
    fn without(&self, batch: &Batch) -> Result<Vec<u8>, Corrupt> {
        if self.aborted.contains(&batch.last_offset) {
            return Ok(Vec::new());
        }
        if batch.is_control || batch.record_count == 0 {
            return Ok(batch.bytes().to_vec());
        }
        Ok(match batch.retain(|it| it.key.and_then(|key| self.keys.get(key)) != Some(&true))? {
            Retained::All => batch.bytes().to_vec(),
            Retained::Some(bytes) => bytes.into(),
            Retained::Nothing => Vec::new(),
        })
    }
}
