//! Rebuilding, from the batches, what a log's other files should hold.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use zurau_wire::clock;
use zurau_wire::decision;
use zurau_wire::ids::Offset;
use zurau_wire::record::{BatchHeader, Marker};

use super::Log;
use super::contents::Contents;
use crate::decisions::Decision;
use crate::disk;
use crate::epochs::Epochs;
use crate::error::{Damage, Result};
use crate::names::{FileKind, Stage};
use crate::producers::Producers;
use crate::producers::snapshot::read_snapshot;
use crate::scanner::Scanner;
use crate::segment::{Segment, split_damage};

/// The producers' state at some offset, which can be brought forward.
#[derive(Default)]
pub struct Replay {
    producers: Producers,
    at: Offset,
}

impl Replay {
    pub fn producers_at(mut self, contents: &mut Contents, end: Offset) -> Result<Producers> {
        self.advance(contents, end)?;
        Ok(self.producers)
    }

    /// Jumps to the latest sound snapshot up to `end`, and reads the batches from there.
    fn advance(&mut self, contents: &mut Contents, end: Offset) -> Result<()> {
        // A snapshot from before the first segment could hold open a transaction that has ended.
        let earliest = contents.segments.front().map_or(end, |first| first.base).max(self.at);
        while let Some(&offset) = contents.snapshots.range(..=end).next_back()
            && offset >= earliest
        {
            let path = FileKind::Snapshot.path(&contents.path, offset);
            match split_damage(read_snapshot(&path))? {
                Ok(entries) => {
                    *self = Self { producers: Producers::restore(entries), at: offset };
                    break;
                }
                Err(damage) => decision::record(&Decision::FileIgnored { damage }),
            }
            contents.snapshots.remove(&offset);
            disk::remove(&path)?;
        }
        let now_ms = clock::now_ms();
        walk(contents, self.at..end, |batch, marker| {
            _ = self.producers.apply(batch, marker, now_ms)
        })?;
        self.at = end;
        Ok(())
    }

    /// Builds all indexes of the segment at `base`, which is to follow those in `contents`.
    pub fn rebuild(
        &mut self,
        contents: &mut Contents,
        base: Offset,
        interval: u64,
    ) -> Result<Segment> {
        self.advance(contents, base)?;
        let (folder, now_ms) = (&contents.path, clock::now_ms());
        let (mut segment, damage) =
            index_anew(folder, base, interval, |segment, batch, marker| {
                let aborted = self.producers.apply(batch, marker, now_ms);
                aborted.into_iter().for_each(|aborted| segment.aborts.push(aborted));
                self.at = batch.next_offset();
            })?;
        report(damage);
        // Until the offset index is back, a crash leads here again.
        disk::remove(segment.offsets.file().path())?;
        match segment.aborts.last() {
            Some(_) => segment.aborts.replace_file()?,
            None => disk::remove(segment.aborts.file().path())?,
        }
        replace_lookup_indexes(folder, &mut segment)?;
        Ok(segment)
    }
}

/// The epochs that the batches below `end` carry.
pub fn rebuild_epochs(contents: &Contents, end: Offset) -> Result<Epochs> {
    let mut epochs = Epochs::new();
    walk(contents, Offset(0)..end, |batch, _| epochs.note(batch))?;
    Ok(epochs)
}

impl Log {
    /// Rebuilds the offset and time indexes of the finished segments in which a reader was misled.
    pub(crate) fn mend_indexes(&self) -> Result<()> {
        let state = self.writable_state()?;
        let (folder, interval) = (state.contents.path.clone(), state.config.index_interval_bytes);
        let finished = state.contents.segments.range(..state.contents.segments.len() - 1);
        let misleading: Vec<_> =
            finished.filter(|segment| segment.misled.swap(false, Relaxed)).cloned().collect();
        drop(state);
        for old in misleading {
            let _maintenance = self.maintenance.lock();
            if old.file.is_retired() {
                continue;
            }
            let (mut new, damage) =
                self.watch(index_anew(&folder, old.base, interval, |_, _, _| ()))?;
            if let Some(damage) = damage {
                // The index was right, and it alone leads past the damage.
                return self.watch(Err(damage.into()));
            }
            old.offsets.file().retire();
            old.times.file().retire();
            self.home().fence(replace_lookup_indexes(&folder, &mut new))?;
            let contents = &mut self.state.lock().contents;
            let number = contents.floor(old.base);
            let segment = &mut contents.segments[number];
            (segment.offsets, segment.times) = (new.offsets, new.times);
        }
        Ok(())
    }
}

/// Indexes a segment's file in memory, as far as any damage.
fn index_anew(
    folder: &Path,
    base: Offset,
    interval: u64,
    mut also: impl FnMut(&mut Segment, &BatchHeader, Option<Marker>),
) -> Result<(Segment, Option<Damage>)> {
    let mut segment = Segment::blank(folder, base, Stage::Live);
    let size = disk::size(segment.file.path())?;
    let scanner = Scanner::new(segment.file.file()?, segment.file.path(), base, 0..size);
    let walked = walk_segment(scanner, Offset(i64::MAX), |batch, marker| {
        segment.note(batch, interval);
        also(&mut segment, batch, marker);
    });
    segment.index_latest_timestamp();
    segment.size = size;
    Ok((segment, split_damage(walked)?.err()))
}

fn replace_lookup_indexes(folder: &Path, segment: &mut Segment) -> Result<()> {
    segment.times.replace_file()?;
    segment.offsets.replace_file()?;
    decision::record(&Decision::IndexesRebuilt { segment: segment.file.path().to_owned() });
    disk::sync(folder)
}

/// Shows `visit` the batches in a range of offsets. Damage is reported, and ends only its segment.
fn walk(
    contents: &Contents,
    offsets: Range<Offset>,
    mut visit: impl FnMut(&BatchHeader, Option<Marker>),
) -> Result<()> {
    let segments = contents.segments.iter().skip(contents.floor(offsets.start));
    for segment in segments.take_while(|segment| segment.base.max(offsets.start) < offsets.end) {
        let scanner = segment.scan_from(offsets.start);
        let walked = scanner.and_then(|scanner| walk_segment(scanner, offsets.end, &mut visit));
        report(split_damage(walked)?.err());
    }
    Ok(())
}

fn walk_segment(
    mut scanner: Scanner,
    end: Offset,
    mut visit: impl FnMut(&BatchHeader, Option<Marker>),
) -> Result<()> {
    while let Some(batch) = scanner.next()?.filter(|batch| batch.last_offset < end) {
        visit(&batch, scanner.marker(&batch)?);
    }
    Ok(())
}

pub fn report(damage: Option<Damage>) {
    if let Some(damage) = damage {
        decision::record(&Decision::DamageFound { damage });
    }
}
