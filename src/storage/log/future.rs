//! Moving a log to another log directory while it serves.
//!
//! The segments are copied into a `-future` folder. Appends pause only for the last few bytes and
//! two renames, never for a sync. A restart that finds both folders believes the old one, and one
//! that finds only a complete future folder takes that.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::slice;
use std::sync::Arc;

use zurau_wire::ids::Offset;

use super::doubt::DOUBT_FILE;
use super::{Log, flush_all, set_aside};
use crate::directory::Directory;
use crate::disk;
use crate::epochs::Epochs;
use crate::error::{Result, if_present};
use crate::handle::Handle;
use crate::names::{
    EPOCHS_FILE, FileKind, FileName, Folder, INCARNATION_FILE, PARTITION_METADATA_FILE, Stage,
};

pub struct FutureLog {
    log: Arc<Log>,
    to: Arc<Directory>,
    future: PathBuf,
    /// For each segment, the file that is being copied and how much of it has been.
    copied: BTreeMap<Offset, (Arc<Handle>, u64)>,
    /// About as far as the copy reaches.
    pub copied_end: Offset,
}

impl FutureLog {
    pub fn begin(log: Arc<Log>, to: Arc<Directory>) -> Result<Self> {
        let future = to.path.join(Folder::future_name(&log.partition));
        disk::create_directory(&future)?;
        let copied_end = log.offsets().log_start;
        Ok(Self { log, to, future, copied: BTreeMap::new(), copied_end })
    }

    /// Whether a future folder holds a complete copy. The leader epoch file is copied last.
    pub fn is_complete(future: &Path) -> bool {
        future.join(EPOCHS_FILE).exists()
    }

    pub fn copied_bytes(&self) -> u64 {
        self.copied.values().map(|(_, bytes)| bytes).sum()
    }

    /// Copies up to `budget` more bytes, and says how many it did. Fewer means it has caught up.
    pub fn advance(&mut self, budget: u64) -> Result<u64> {
        loop {
            let mut spent = 0;
            self.drop_replaced()?;
            let segments = self.log.open_state()?.contents.segments.clone();
            for segment in &segments {
                let (source, done) =
                    self.copied.entry(segment.base).or_insert((segment.file.clone(), 0));
                let range = *done..segment.size.min(*done + budget - spent);
                if range.is_empty() {
                    continue;
                }
                let target = FileKind::Log.path(&self.future, segment.base);
                let copy = source.file().and_then(|file| {
                    disk::append_range(&file, range.clone(), &target)?;
                    segment.offsets.last_where(|entry| u64::from(entry.position) <= range.end)
                });
                if source.is_retired() {
                    break;
                }
                self.copied_end = copy?.map_or(segment.base, |entry| entry.offset);
                (spent, *done) = (spent + range.end - range.start, range.end);
            }
            if self.copied.values().all(|(source, _)| !source.is_retired()) {
                return Ok(spent);
            }
            drop(self.log.maintenance.lock());
        }
    }

    /// Removes the copies of segments that have since been cut, compacted or deleted.
    fn drop_replaced(&mut self) -> Result<()> {
        let mut replaced = self.copied.extract_if(.., |_, (source, _)| source.is_retired());
        replaced.try_for_each(|(base, _)| disk::remove(&FileKind::Log.path(&self.future, base)))
    }

    /// Copies the rest, and switches the log to its new directory. Returns the old directory and
    /// the old folder, which now has a `-delete` name.
    pub fn finish(&mut self) -> Result<(Arc<Directory>, PathBuf)> {
        let (log, from) = (self.log.clone(), self.log.log_dir());
        flush_all(&from, slice::from_ref(&log))?;
        let bulk = self.copied.iter().filter(|(_, (_, bytes))| *bytes > 0);
        let bulk: Vec<_> = bulk.map(|(&base, _)| FileKind::Log.path(&self.future, base)).collect();
        disk::sync_all(&self.to.path, &bulk)?;

        let _maintenance = log.maintenance.lock();
        let old = log.open_state()?.contents.path.clone();
        self.drop_replaced()?;
        if !old.join(EPOCHS_FILE).exists() {
            disk::replace(&old.join(EPOCHS_FILE), Epochs::blank_text().as_bytes())?;
        }
        if log.is_in_doubt() {
            disk::create(&self.future.join(DOUBT_FILE))?;
        }
        let mut unsynced = copy_new_bytes(&old, &self.future)?;
        unsynced.extend(set_aside::copy_all(&old, &self.future)?);
        unsynced.extend([self.future.clone(), self.to.path.clone()]);
        disk::sync_all(&self.to.path, &unsynced)?;
        self.to.add(&log);
        self.to.offline_on_disk_error(self.to.checkpoint())?;

        let to_delete = from.path.join(Folder::delete_name(&log.partition));
        let writer = log.writer.lock();
        copy_new_bytes(&old, &self.future)?;
        from.offline_on_any_error(self.switch(&old, &to_delete, &self.future))?;
        drop(writer);
        self.to.note_change();
        self.to.offline_on_any_error(self.to.checkpoint())?;
        // The rename of the old folder must be durable before the new folder gets its final name,
        // because a partition in two directories stops the next start. If the sync fails, the old
        // folder may be current again after a restart, so the new directory goes offline too.
        self.to.offline_on_any_error(from.offline_on_any_error(disk::sync(&from.path)))?;
        from.remove(&log);
        let _ = from.offline_on_any_error(from.checkpoint());

        let current = self.to.path.join(log.partition.to_string());
        let _writer = log.writer.lock();
        self.to.offline_on_any_error(self.switch(&self.future, &current, &current))?;
        Ok((from, to_delete))
    }

    /// Renames a folder, and carries on in the folder `next`.
    fn switch(&self, folder: &Path, renamed: &Path, next: &Path) -> Result<()> {
        let segments = self.log.state.lock().contents.segments.clone();
        segments.iter().for_each(|segment| segment.retire());
        disk::rename(folder, renamed)?;
        let mut state = self.log.state.lock();
        state.log_dir = self.to.clone();
        state.contents.path = next.to_owned();
        state.contents.segments.iter_mut().for_each(|segment| segment.relocate(next));
        (state.contents.names_unsynced, state.unflushed.folder_unsynced) = (true, true);
        // The flusher may have skipped the log while it changed directories.
        self.log.schedule_flush(&state);
        Ok(())
    }

    /// Undoes a move that was not finished.
    pub fn abandon(&self) -> Result<()> {
        if self.log.is_in(&self.to) {
            return Ok(());
        }
        self.to.remove(&self.log);
        disk::remove_directory(&self.future)
    }
}

/// Appends to each file in `to` the bytes that it lacks of its counterpart in `from`. Files in
/// `from` must only have grown since the last call. Returns the files that changed.
fn copy_new_bytes(from: &Path, to: &Path) -> Result<Vec<PathBuf>> {
    let is_live = |name: &String| {
        [INCARNATION_FILE, PARTITION_METADATA_FILE].contains(&name.as_str())
            || FileName::parse(name).is_some_and(|it| it.stage == Stage::Live)
    };
    let names = disk::list(from)?.into_iter().map(|(name, _)| name).filter(is_live);
    let mut changed = Vec::new();
    for name in names.chain([EPOCHS_FILE.to_owned()]) {
        let (source, target) = (from.join(&name), to.join(&name));
        let (size, copied) = (disk::size(&source)?, if_present(disk::size(&target))?);
        if copied != Some(size) {
            disk::append_range(&disk::open_to_read(&source)?, copied.unwrap_or(0)..size, &target)?;
            changed.push(target);
        }
    }
    Ok(changed)
}
