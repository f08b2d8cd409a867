//! Finishing or undoing, as Kafka does, what a crash left half done in a log's folder.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use zurau_wire::ids::Offset;

use crate::disk;
use crate::error::Result;
use crate::names::{FileKind, FileName, Stage};
use crate::scanner::Scanner;
use crate::segment::{remove_files, split_damage};

/// The files in a log's folder. Those with other names than Kafka's are left out and alone.
pub struct Listing(Vec<FileName>);

impl Listing {
    /// Leaves only live files in `folder`, and lists them.
    pub fn tidy(folder: &Path) -> Result<Self> {
        let listing = Self::read(folder)?;
        let logs = listing.offsets(FileKind::Log, Stage::Live);
        if !listing.0.iter().any(|file| is_leftover(file, &logs)) {
            return Ok(listing);
        }
        listing.finish_swaps(folder)?;
        let listing = Self::read(folder)?;
        let logs = listing.offsets(FileKind::Log, Stage::Live);
        for leftover in listing.0.iter().filter(|file| is_leftover(file, &logs)) {
            disk::remove(&leftover.path(folder))?;
        }
        disk::sync(folder)?;
        Self::read(folder)
    }

    pub fn offsets(&self, kind: FileKind, stage: Stage) -> BTreeSet<Offset> {
        let files = self.0.iter().filter(|file| (file.kind, file.stage) == (kind, stage));
        files.map(|file| file.offset).collect()
    }

    fn read(folder: &Path) -> Result<Self> {
        Ok(Self(disk::list(folder)?.iter().filter_map(|(name, _)| FileName::parse(name)).collect()))
    }

    /// A `.log.swap` is complete, and replaces the segments that it overlaps.
    fn finish_swaps(&self, folder: &Path) -> Result<()> {
        // A Java broker can split a segment into several. It renames the last part first, so a
        // part is valid only if none before it is still being written.
        let unfinished = self.offsets(FileKind::Log, Stage::Cleaned).first().copied();
        let mut swaps = self.offsets(FileKind::Log, Stage::Swap);
        for void in swaps.extract_if(.., |&base| unfinished.is_some_and(|first| first <= base)) {
            remove_files(folder, void, Stage::Swap)?;
        }
        let logs = self.offsets(FileKind::Log, Stage::Live);
        for base in swaps {
            let swap = FileName { offset: base, kind: FileKind::Log, stage: Stage::Swap };
            for &replaced in logs.range(base..end_of(&swap.path(folder), base)?.max(base.next())) {
                remove_files(folder, replaced, Stage::Live)?;
            }
            remove_indexes(folder, base)?;
            disk::sync(folder)?;
            disk::rename(&swap.path(folder), &swap.at(Stage::Live).path(folder))?;
        }
        // The new `.log` may be in place without all of its indexes. They will be rebuilt.
        let stranded = self.0.iter().filter(|file| file.stage == Stage::Swap);
        stranded.map(|file| file.offset).try_for_each(|base| remove_indexes(folder, base))
    }
}

fn is_leftover(file: &FileName, logs: &BTreeSet<Offset>) -> bool {
    let orphan = FileKind::INDEXES.contains(&file.kind) && !logs.contains(&file.offset);
    file.stage != Stage::Live || orphan
}

fn remove_indexes(folder: &Path, base: Offset) -> Result<()> {
    FileKind::INDEXES.into_iter().try_for_each(|kind| disk::remove(&kind.path(folder, base)))
}

/// The offset after the last readable batch of a segment's file.
fn end_of(path: &Path, base: Offset) -> Result<Offset> {
    let file = Arc::new(disk::open_to_read(path)?);
    let mut scanner = Scanner::new(file, path, base, 0..disk::size(path)?);
    let mut end = base;
    while let Ok(Some(batch)) = split_damage(scanner.next())? {
        end = batch.next_offset();
    }
    Ok(end)
}
