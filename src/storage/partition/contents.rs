//! A log's segments, and all that follows from the batches in them.

use std::collections::{BTreeSet, VecDeque};
use std::path::PathBuf;

use zurau_wire::ids::Offset;
use zurau_wire::record::{BatchHeader, Marker};

use crate::disk;
use crate::epochs::Epochs;
use crate::error::{Result, if_space};
use crate::names::{FileKind, Stage};
use crate::producers::Producers;
use crate::segment::{self, Segment};

pub struct Contents {
    pub path: PathBuf,
    /// Rising, and never empty once loaded. Only the last one, the active segment, grows.
    pub segments: VecDeque<Segment>,
    pub end: Offset,
    pub epochs: Epochs,
    pub producers: Producers,
    /// The offsets of the `.snapshot` files.
    pub snapshots: BTreeSet<Offset>,
    /// The offsets of the `.unsynced` files.
    pub unsynced_rolls: BTreeSet<Offset>,
    /// A file has come or gone since the directory was last synced.
    pub names_unsynced: bool,
}

impl Contents {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            segments: VecDeque::with_capacity(1),
            end: Offset(0),
            epochs: Epochs::new(),
            producers: Producers::default(),
            snapshots: BTreeSet::new(),
            unsynced_rolls: BTreeSet::new(),
            names_unsynced: true,
        }
    }

    pub fn active(&self) -> &Segment {
        self.segments.back().expect("a log has a segment")
    }

    pub fn active_mut(&mut self) -> &mut Segment {
        self.segments.back_mut().expect("a log has a segment")
    }

    pub fn size(&self) -> u64 {
        self.segments.iter().map(|segment| segment.size).sum()
    }

    /// The number of the last segment whose base is at or below `offset`, or else 0.
    pub fn floor(&self, offset: Offset) -> usize {
        self.segments.partition_point(|segment| segment.base <= offset).saturating_sub(1)
    }

    /// The first segment whose base is above `offset`.
    pub fn after(&self, offset: Offset) -> Option<&Segment> {
        self.segments.get(self.segments.partition_point(|segment| segment.base <= offset))
    }

    /// The offset at which the segment with this number ends.
    pub fn end_of(&self, number: usize) -> Offset {
        self.segments.get(number + 1).map_or(self.end, |next| next.base)
    }

    /// Takes in the next batch of the active segment, whoever wrote it.
    pub fn note(
        &mut self,
        batch: &BatchHeader,
        marker: Option<Marker>,
        interval: u64,
        now_ms: i64,
    ) {
        self.epochs.note(batch);
        let aborted = self.producers.apply(batch, marker, now_ms);
        let active = self.active_mut();
        active.note(batch, interval);
        aborted.into_iter().for_each(|aborted| active.aborts.push(aborted));
        self.end = batch.next_offset();
    }

    /// Finishes the active segment, and writes the snapshot from which the next one, at `base`,
    /// can be replayed. Recovery and retention must do this on a full disk too. The index entries
    /// then wait in memory for the next flush, and a replay starts from an earlier snapshot.
    pub fn seal(&mut self, base: Offset) -> Result<()> {
        if_space(self.active_mut().seal())?;
        if !self.snapshots.contains(&base) {
            let path = FileKind::Snapshot.path(&self.path, base);
            match if_space(disk::write(&path, &self.producers.snapshot()))? {
                Some(()) => _ = self.snapshots.insert(base),
                None => disk::remove(&path)?,
            }
        }
        Ok(())
    }

    pub fn roll(&mut self, base: Offset) -> Result<()> {
        self.seal(base)?;
        if base == self.end && !self.unsynced_rolls.contains(&base) {
            match if_space(disk::create(&FileKind::Unsynced.path(&self.path, base)))? {
                Some(_) => _ = self.unsynced_rolls.insert(base),
                // Without the file that says otherwise, recovery takes the segment for synced.
                None => disk::sync(self.active().file.path())?,
            }
        }
        self.start_segment(base)
    }

    pub fn start_segment(&mut self, base: Offset) -> Result<()> {
        self.segments.push_back(Segment::create(&self.path, base, Stage::Live)?);
        (self.end, self.names_unsynced) = (base, true);
        Ok(())
    }

    /// Removes the snapshots and the notes of rolls that lie above `end`.
    pub fn remove_sidecars_above(&mut self, end: Offset) -> Result<()> {
        let sidecars = [
            (FileKind::Snapshot, &mut self.snapshots),
            (FileKind::Unsynced, &mut self.unsynced_rolls),
        ];
        for (kind, offsets) in sidecars {
            for offset in offsets.split_off(&end.next()) {
                disk::remove(&kind.path(&self.path, offset))?;
            }
        }
        Ok(())
    }

    /// Removes the segments that start at `offset` or later. The newest goes first, so that a
    /// crash leaves no hole.
    pub fn remove_segments_from(&mut self, offset: Offset) -> Result<()> {
        while let Some(last) = self.segments.pop_back_if(|last| last.base >= offset) {
            last.retire();
            segment::remove_files(&self.path, last.base, Stage::Live)?;
        }
        Ok(())
    }
}
