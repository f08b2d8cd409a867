//! Finding damage: in the bytes that a read is about to return, and in whole segments.
//!
//! Whoever meets damage marks its segment as suspect. A check of that segment then lists the
//! damaged ranges for `repair.rs`, and rebuilds the indexes if they are what is wrong. The
//! background check does the same for every closed segment in turn.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use zurau_wire::decision;
use zurau_wire::ids::Offset;
use zurau_wire::record::{BatchHeader, Magic};

use super::recovery::replace_indexes;
use super::{Log, State};
use crate::damage::{DamagedRange, SoundBatch, Verifier};
use crate::decisions::Decision;
use crate::disk;
use crate::epochs::Epochs;
use crate::error::{Damage, Result, StorageError};
use crate::index::{AbortedTransaction, OffsetEntry, TimeEntry};
use crate::names::Stage;
use crate::producers::Producers;
use crate::scanner::Scanner;
use crate::scheduler::Throttle;
use crate::segment::Segment;

/// Opening a segment and reading its indexes counts as this much against the rate of the check.
const SEGMENT_COST_BYTES: u64 = 32 << 10;

/// A segment as it was at one moment.
pub(super) struct SegmentView {
    pub segment: Segment,
    pub end: Offset,
    pub is_active: bool,
}

impl State {
    pub(super) fn view(&self, number: usize) -> SegmentView {
        let (segments, end) = (&self.contents.segments, self.contents.end_of(number));
        SegmentView {
            segment: segments[number].clone(),
            end,
            is_active: number + 1 == segments.len(),
        }
    }
}

/// The damage, if the batch's leader epoch is not the one that the log lists for its offset.
fn unlisted_epoch(segment: &Segment, batch: &SoundBatch, epochs: &Epochs) -> Option<Damage> {
    let BatchHeader { magic, leader_epoch: found, base_offset, .. } = batch.header;
    let listed = epochs.at(base_offset).filter(|&it| magic == Magic::V2 && it != found)?;
    let reason = format!("a batch has leader epoch {found} in place of {listed}");
    Some(Damage::at(segment.file.path(), batch.bytes.start, reason))
}

impl SegmentView {
    /// Whether a read has just checked the batches in `bytes`.
    pub(super) fn was_checked(&self, bytes: &Range<u64>) -> Result<bool> {
        // Only another program changes a closed segment.
        let path = self.segment.file.path();
        let modified_ms = if self.is_active { 0 } else { disk::modified_ms(path)? };
        Ok(self.segment.health.lock().checked.contains(bytes, modified_ms))
    }
}

impl Log {
    /// Checks the batches in `bytes`. If damage follows a sound batch past the position `needed`,
    /// returns the position and the offset at which the sound batches end. Earlier damage is an
    /// error. Blocks.
    pub(super) fn check_for_read(
        &self,
        SegmentView { segment, end, .. }: &SegmentView,
        bytes: Range<u64>,
        needed: u64,
    ) -> Result<Option<(u64, Offset)>> {
        let (file, path) = (segment.file.file()?, segment.file.path());
        // A reader waits for a better leader epoch only if somebody will look for one.
        let checks_epochs =
            !segment.health.lock().accepts_epochs && self.context.on_damage.get().is_some();
        let epochs = checks_epochs.then(|| self.state.lock().contents.epochs.clone());
        let with_next_header = bytes.start..segment.size.min(bytes.end + BatchHeader::SIZE as u64);
        let scanner = Scanner::new(file, path, segment.base, with_next_header);
        let mut verifier = Verifier::new(scanner, segment.base..*end);
        let mut sound = (bytes.start, segment.base);
        let mut walk = || {
            while sound.0 < bytes.end
                && let Some(batch) = verifier.next_sound()?
            {
                if let Some(damage) =
                    epochs.as_ref().and_then(|it| unlisted_epoch(segment, &batch, it))
                {
                    return Err(damage.into());
                }
                sound = (batch.bytes.end, batch.header.next_offset());
            }
            Ok(())
        };
        match walk() {
            Ok(()) => segment.health.lock().checked.add(bytes),
            Err(StorageError::Damaged(_)) if sound.0 > needed => return Ok(Some(sound)),
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    /// Has the segment in which someone met `damage` checked, unless that damage is known.
    pub(super) fn suspect(&self, state: &State, damage: &Damage) {
        let mut segments = state.contents.segments.iter();
        let Some(segment) = segments.find(|it| it.file.path() == damage.file) else { return };
        let mut health = segment.health.lock();
        let is_known = health.damaged.iter().any(|it| it.bytes.contains(&damage.position));
        if !is_known && health.last_met.replace(damage.position) != Some(damage.position) {
            health.is_suspect = true;
            decision::record(&Decision::DamageFound { damage: damage.clone() });
            self.context.announce_damage();
        }
    }

    /// Checks each segment in which someone has met damage or a wrong index entry. Blocks.
    pub fn check_suspects(&self) -> Result<()> {
        let state = self.open_state()?;
        let suspects = state.contents.segments.iter().enumerate();
        let suspects = suspects.filter(|(_, segment)| segment.health.lock().is_suspect);
        let suspects: Vec<_> = suspects.map(|(number, _)| state.view(number)).collect();
        drop(state);
        for view in suspects {
            view.segment.health.lock().is_suspect = false;
            let checked =
                self.check(&view, &mut Throttle::new(&self.context.stop, f64::MAX), &mut None);
            if checked.is_err() {
                view.segment.health.lock().is_suspect = true;
            }
            self.unless_replaced(&view.segment, checked)?;
        }
        Ok(())
    }

    /// Checks every closed segment. Blocks.
    pub(crate) fn check_closed_segments(&self, throttle: &mut Throttle) -> Result<()> {
        let state = self.open_state()?;
        let closed: Vec<_> =
            (0..state.contents.segments.len() - 1).map(|it| state.view(it)).collect();
        let complete_from = match state.config.cleanup_policy.compact {
            true => Offset(i64::MAX),
            false => state.contents.segments[0].base,
        };
        drop(state);
        let mut replay = Some(TransactionReplay { producers: Producers::default(), complete_from });
        for view in closed {
            let checked = self.check(&view, throttle, &mut replay);
            // The file would otherwise stay open as if it had readers.
            view.segment.handles().for_each(|handle| handle.close());
            throttle.spend(SEGMENT_COST_BYTES)?;
            if self.unless_replaced(&view.segment, checked)?.is_none() {
                replay = None;
            }
        }
        Ok(())
    }

    /// Lists a segment's damage, or if it has none, rebuilds indexes that do not fit its batches.
    /// The transaction index is judged only with `replay`, which ends where a marker may be lost.
    fn check(
        &self,
        SegmentView { segment, end, is_active }: &SegmentView,
        throttle: &mut Throttle,
        replay: &mut Option<TransactionReplay>,
    ) -> Result<()> {
        let state = self.open_state()?;
        let (epochs, interval) = (state.contents.epochs.clone(), state.config.index_interval_bytes);
        let mut rebuilt = Segment::blank(&state.contents.path, segment.base, Stage::Live);
        drop(state);
        let (mut indexes, mut aborts) = (IndexCheck::of(segment)?, Vec::new());
        let mut damaged: Vec<DamagedRange> = Vec::new();
        let mut verifier = Verifier::new(segment.scan_at(0)?, segment.base..*end);
        let (mut next_offset, mut has_unlisted_epoch) = (segment.base, false);
        while let Some(found) = verifier.next()? {
            let batch = match found {
                Ok(batch) => batch,
                Err(range) => {
                    (next_offset, *replay) = (range.offsets.end, None);
                    damaged.push(range);
                    continue;
                }
            };
            let offsets = next_offset..batch.header.next_offset();
            next_offset = offsets.end;
            // If the list of epochs is wrong, every batch differs. One is enough to find that out.
            if !has_unlisted_epoch && let Some(cause) = unlisted_epoch(segment, &batch, &epochs) {
                let bytes = batch.bytes.clone();
                damaged.push(DamagedRange {
                    offsets,
                    bytes,
                    cause,
                    only_epoch: true,
                    is_lost: false,
                });
                has_unlisted_epoch = true;
            }
            replay.take_if(|_| batch.header.is_placeholder());
            aborts.extend(replay.as_mut().and_then(|replay| replay.apply(&batch)));
            indexes.note(&batch);
            rebuilt.note(&batch.header, interval);
            throttle.spend(batch.header.size as u64)?;
        }

        let stored_aborts = segment.aborts.entries()?;
        let has_wrong_aborts =
            replay.as_ref().is_some_and(|it| !it.confirms(&stored_aborts, &aborts));
        let can_index = !is_active && damaged.iter().all(|it| it.only_epoch);
        let _maintenance = self.maintenance.lock();
        segment.check_live()?;
        self.note_damage(segment, damaged);
        let needs_indexes = can_index && (has_wrong_aborts || !indexes.fit(segment));
        if needs_indexes && !self.log_dir().is_full() {
            let aborts = if has_wrong_aborts { aborts } else { stored_aborts };
            aborts.into_iter().for_each(|aborted| rebuilt.aborts.push(aborted));
            rebuilt.index_latest_timestamp();
            rebuilt.health = segment.health.clone();
            self.replace_segment(rebuilt, || Ok(()))?;
            decision::record(&Decision::IndexesRebuilt { segment: segment.file.path().to_owned() });
        }
        Ok(())
    }

    fn note_damage(&self, segment: &Segment, mut found: Vec<DamagedRange>) {
        let mut state = self.state.lock();
        let (mut health, mut is_news) = (segment.health.lock(), false);
        for range in &mut found {
            if let Some(known) = health.damaged.iter().find(|known| known.bytes == range.bytes) {
                range.is_lost = known.is_lost;
                continue;
            }
            is_news = true;
            if !range.only_epoch {
                let (partition, damage) = (self.partition.clone(), range.cause.clone());
                let (first, last) = (range.offsets.start, range.offsets.end - 1);
                decision::record(&Decision::RecordsDamaged { partition, first, last, damage });
            }
        }
        health.damaged = found;
        if is_news {
            // Reads that are answered from memory would pass the damage by.
            state.forget_tail();
            self.context.announce_damage();
        }
    }

    /// Puts `new`, whose indexes are in memory, in place of the closed segment of the same base.
    /// `change_batches` may replace the `.log` file. The caller holds `maintenance`.
    pub(super) fn replace_segment(
        &self,
        mut new: Segment,
        change_batches: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let state = self.open_state()?;
        let (log_dir, folder) = (state.log_dir.clone(), state.contents.path.clone());
        let old = &state.contents.segments[state.contents.floor(new.base)];
        old.retire();
        new.unsynced = old.unsynced;
        drop(state);
        log_dir.offline_on_any_error(replace_indexes(&folder, &mut new, change_batches))?;
        let contents = &mut self.state.lock().contents;
        let number = contents.floor(new.base);
        contents.replace(number..number + 1, new);
        Ok(())
    }
}

/// Compares a segment's offset and time indexes with its batches. A Java broker indexes other
/// batches than zurau does, so any entry that is true passes.
struct IndexCheck {
    offsets: VecDeque<OffsetEntry>,
    times: VecDeque<TimeEntry>,
    /// An entry's position has been reached, and a batch that ends at this offset is to follow.
    awaited: Option<Offset>,
    max_timestamp: i64,
    is_wrong: bool,
}

impl IndexCheck {
    fn of(segment: &Segment) -> Result<Self> {
        let (offsets, times) = (segment.offsets.entries()?.into(), segment.times.entries()?.into());
        Ok(Self { offsets, times, awaited: None, max_timestamp: 0, is_wrong: false })
    }

    fn note(&mut self, SoundBatch { header, bytes, .. }: &SoundBatch) {
        if let Some(entry) = self.offsets.pop_front_if(|it| u64::from(it.position) <= bytes.start) {
            self.is_wrong |= u64::from(entry.position) != bytes.start;
            self.is_wrong |= self.awaited.replace(entry.offset).is_some();
        }
        if let Some(offset) = self.awaited.take_if(|offset| *offset <= header.last_offset) {
            self.is_wrong |= offset != header.last_offset;
        }
        self.max_timestamp = self.max_timestamp.max(header.max_timestamp);
        while let Some(entry) = self.times.pop_front_if(|it| it.offset <= header.last_offset) {
            self.is_wrong |= entry.timestamp != self.max_timestamp;
        }
    }

    fn fit(&self, segment: &Segment) -> bool {
        let all_met = self.offsets.is_empty() && self.times.is_empty() && self.awaited.is_none();
        all_met && !self.is_wrong && segment.max_timestamp().unwrap_or(0) == self.max_timestamp
    }
}

/// Works out the transaction indexes anew, from the log's first segment on.
struct TransactionReplay {
    producers: Producers,
    /// No batch from this offset on has been removed by retention or compaction.
    complete_from: Offset,
}

impl TransactionReplay {
    fn apply(&mut self, batch: &SoundBatch) -> Option<AbortedTransaction> {
        if !batch.header.is_transactional {
            return None;
        }
        self.producers.committed_up_to(batch.header.base_offset);
        self.producers.apply(&batch.header, batch.marker, 0)
    }

    /// Whether the stored entries hide from readers just what the replayed ones do. They may reach
    /// further back, to batches that are gone, and may leave out a marker that ends no batches.
    fn confirms(&self, stored: &[AbortedTransaction], replayed: &[AbortedTransaction]) -> bool {
        let mut by_marker: HashMap<_, _> =
            replayed.iter().map(|it| ((it.producer_id, it.last_offset), it)).collect();
        let is_true = |entry: &AbortedTransaction| {
            by_marker.remove(&(entry.producer_id, entry.last_offset)).is_some_and(|seen| {
                let began_earlier = entry.first_offset < seen.first_offset.min(self.complete_from);
                (began_earlier || entry.first_offset == seen.first_offset)
                    && entry.last_stable_offset <= seen.last_stable_offset
            })
        };
        stored.iter().all(is_true) && by_marker.values().all(|it| it.first_offset == it.last_offset)
    }
}
