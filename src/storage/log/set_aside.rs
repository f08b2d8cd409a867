//! Keeping records that a truncation or a recovery cuts off though they may have been acknowledged.
//!
//! They lie as `.log` files in `zurau-truncated/FIRST-LAST.TIME/`, inside the log's folder. A Java
//! broker looks at no folder there, and deletes it with the log. The files are durable before the
//! log changes, and their folder gets its name last, so a crash can keep records twice but loses
//! none.

use std::ops::Range;
use std::path::{Path, PathBuf};

use zurau_wire::ids::Offset;
use zurau_wire::{clock, decision};

use super::Log;
use crate::decisions::Decision;
use crate::disk;
use crate::error::{Result, if_present};
use crate::names::{FileKind, TRUNCATED_FOLDER, Truncated};
use crate::segment::Segment;

const UNFINISHED: &str = "unfinished";

/// What is about to be cut off the log in `folder`.
pub struct Removed<'a> {
    pub folder: &'a Path,
    pub offsets: Range<Offset>,
    /// The segment whose file is shortened, and the bytes that it loses.
    pub tail: Option<(&'a Segment, Range<u64>)>,
    /// The bases of the segments whose files are removed.
    pub segments: Vec<Offset>,
}

impl Removed<'_> {
    /// Blocks.
    pub fn set_aside(self) -> Result<()> {
        let parent = self.folder.join(TRUNCATED_FOLDER);
        let unfinished = parent.join(UNFINISHED);
        disk::remove_directory(&unfinished)?;
        disk::create_directory(&parent)?;
        self.store_in(&unfinished).inspect_err(|_| _ = disk::remove_directory(&unfinished))?;

        let (first, last) = (self.offsets.start, self.offsets.end - 1);
        let path_at = |time_ms| Truncated { first, last, time_ms }.path(self.folder);
        let path = (clock::now_ms()..).map(path_at).find(|path| !path.exists());
        let path = path.expect("a folder holds only so many names");
        disk::rename(&unfinished, &path)?;
        disk::sync(&parent)?;
        disk::sync(self.folder)?;
        decision::record(&Decision::RecordsSetAside { first, last, path });
        Ok(())
    }

    fn store_in(&self, to: &Path) -> Result<()> {
        disk::create_directory(to)?;
        let mut files = Vec::new();
        if let Some((segment, bytes)) = self.tail.clone().filter(|(_, bytes)| !bytes.is_empty()) {
            let copy = FileKind::Log.path(to, self.offsets.start);
            disk::append_range(&*segment.file.file()?, bytes, &copy)?;
            files.push(copy);
        }
        for &base in &self.segments {
            let [source, link] = [self.folder, to].map(|it| FileKind::Log.path(it, base));
            if disk::size(&source)? > 0 {
                disk::link_or_copy(&source, &link)?;
                files.push(link);
            }
        }
        files.iter().try_for_each(|file| disk::sync(file))?;
        disk::sync(to)
    }
}

/// Each set of records that was set aside from the log in `folder`, with its files.
fn list(folder: &Path) -> Result<Vec<(Truncated, Vec<PathBuf>)>> {
    // An operator may remove any of these folders at any time.
    let names_in = |folder: &Path| {
        if_present(disk::list(folder)).map(|all| all.into_iter().flatten().map(|(name, _)| name))
    };
    let (parent, mut found) = (folder.join(TRUNCATED_FOLDER), Vec::new());
    for truncated in names_in(&parent)?.filter_map(|name| Truncated::parse(&name)) {
        let path = truncated.path(folder);
        let logs = names_in(&path)?.filter(|name| name.ends_with(".log"));
        found.push((truncated, logs.map(|name| path.join(name)).collect()));
    }
    Ok(found)
}

/// Copies what was set aside to the folder that a log is moving to. Returns what must be synced.
pub fn copy_all(from: &Path, to: &Path) -> Result<Vec<PathBuf>> {
    let (parent, mut unsynced) = (to.join(TRUNCATED_FOLDER), Vec::new());
    for (truncated, files) in list(from)? {
        let folder = truncated.path(to);
        disk::create_directory(&parent)?;
        disk::create_directory(&folder)?;
        for file in files {
            let copy = folder.join(file.file_name().unwrap_or_default());
            disk::link_or_copy(&file, &copy)?;
            unsynced.push(copy);
        }
        unsynced.extend([folder, parent.clone()]);
    }
    Ok(unsynced)
}

impl Log {
    /// What has been set aside, with its size in bytes. Blocks.
    pub(crate) fn truncated(&self) -> Vec<(Truncated, u64)> {
        let folder = self.state.lock().contents.path.clone();
        let size = |files: Vec<PathBuf>| files.iter().filter_map(|it| disk::size(it).ok()).sum();
        list(&folder).into_iter().flatten().map(|(it, files)| (it, size(files))).collect()
    }

    /// Removes what was set aside `retention.ms` ago, or lies wholly below the log start offset.
    /// Blocks.
    pub(crate) fn expire_truncated(&self, now_ms: i64) -> Result<()> {
        if !self.open_state()?.contents.path.join(TRUNCATED_FOLDER).exists() {
            return Ok(());
        }
        let _maintenance = self.maintenance.lock();
        let folder = self.open_state()?.contents.path.clone();
        let (parent, log_start) = (folder.join(TRUNCATED_FOLDER), self.offsets().log_start);
        let horizon_ms =
            self.config().retention_ms.map_or(i64::MIN, |ms| now_ms.saturating_sub(ms));
        disk::remove_directory(&parent.join(UNFINISHED))?;
        for (truncated, _) in list(&folder)? {
            if truncated.time_ms < horizon_ms || truncated.last < log_start {
                let path = truncated.path(&folder);
                disk::remove_directory(&path)?;
                decision::record(&Decision::SetAsideRecordsExpired { path });
            }
        }
        Ok(())
    }
}
