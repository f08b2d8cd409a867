//! Files that are opened or mapped when used and closed when idle, so that descriptors and
//! mappings follow use and not the number of segments.

use std::collections::VecDeque;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use memmap2::Mmap;
use parking_lot::{Mutex, MutexGuard};
use rustix::io::Errno;

use super::disk;
use super::error::{During, Result, StorageError};
use crate::resources::open_files::{self, Holder};

/// Every handle that holds a descriptor or a mapping. Like the limits, it is process-wide.
static OPEN: Mutex<VecDeque<Weak<Handle>>> = Mutex::new(VecDeque::new());

/// A file that is opened or mapped on demand. Code that renames, replaces or shortens the file
/// retires its handle first. A reader with the old handle then gets `Closed`, and never other bytes
/// than it expects.
pub struct Handle {
    path: PathBuf,
    slot: Mutex<Slot>,
}

#[derive(Default)]
struct Slot {
    held: Held,
    /// Whether the handle was used since [`close_idle`] last ran.
    used: bool,
}

#[derive(Default)]
enum Held {
    #[default]
    Nothing,
    File(Arc<File>),
    Map(Mmap),
    Retired,
}

impl Handle {
    pub fn new(path: PathBuf) -> Arc<Self> {
        Arc::new(Self { path, slot: Mutex::default() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(self: &Arc<Self>) -> Result<Arc<File>> {
        let mut slot = self.live_slot()?;
        if let Held::File(file) = &slot.held {
            return Ok(file.clone());
        }
        let file = Arc::new(disk::open(&self.path)?);
        disk::read_far_ahead(&file);
        self.hold(&mut slot, Held::File(file.clone()));
        Ok(file)
    }

    /// The file, for a fetch response to keep until it has been sent. Fails if descriptors are
    /// short.
    pub fn lend(self: &Arc<Self>) -> Result<Arc<File>> {
        if let Some(file) = Some(self.file()?).filter(|file| Holder::Reader.may_keep(file)) {
            return Ok(file);
        }
        close_unused_files();
        let file = Some(self.file()?).filter(|file| Holder::Reader.may_keep(file));
        file.ok_or(Errno::MFILE).during("lend", &self.path)
    }

    /// Like [`Self::lend`], but only if that takes no system call and no waiting.
    pub fn lend_if_open(&self) -> Option<Arc<File>> {
        let mut slot = self.slot.try_lock()?;
        slot.used = true;
        match &slot.held {
            Held::File(file) if Holder::Reader.may_keep(file) => Some(file.clone()),
            _ => None,
        }
    }

    /// Shows `look` the first `size` bytes of the file, or all of it if it is shorter.
    pub fn mapped<T>(self: &Arc<Self>, size: usize, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let mut slot = self.live_slot()?;
        if let Held::Map(map) = &slot.held
            && map.len() >= size
        {
            return Ok(look(&map[..size]));
        }
        let file = disk::open_to_read(&self.path)?;
        // SAFETY: the mapping is read only while the slot is locked. Mapped bytes are never
        // rewritten, and the file is shortened only after `retire` has unmapped it.
        #[expect(unsafe_code)]
        let map = unsafe { Mmap::map(&file) }.during("map", &self.path)?;
        let seen = look(&map[..size.min(map.len())]);
        self.hold(&mut slot, Held::Map(map));
        Ok(seen)
    }

    /// Closes the file until its next use.
    pub fn close(&self) {
        if let Ok(mut slot) = self.live_slot() {
            *slot = Slot::default();
        }
    }

    /// Closes the file for good. Every later use fails as [`StorageError::Closed`].
    pub fn retire(&self) {
        self.slot.lock().held = Held::Retired;
    }

    pub fn is_retired(&self) -> bool {
        matches!(self.slot.lock().held, Held::Retired)
    }

    fn live_slot(&self) -> Result<MutexGuard<'_, Slot>> {
        let mut slot = self.slot.lock();
        if matches!(slot.held, Held::Retired) {
            return Err(StorageError::Closed);
        }
        slot.used = true;
        Ok(slot)
    }

    fn hold(self: &Arc<Self>, slot: &mut Slot, held: Held) {
        if matches!(std::mem::replace(&mut slot.held, held), Held::Nothing) {
            let mut open = OPEN.lock();
            // This is second-chance eviction. The first round clears `used`, so two rounds reach
            // every handle that is not in use right now.
            for _ in 0..2 * open.len() {
                if open.len() < open_files::max_log_files() {
                    break;
                }
                let survivor = open.pop_front().filter(stays_open);
                open.extend(survivor);
            }
            open.push_back(Arc::downgrade(self));
        }
    }
}

/// Closes a handle unless it was used since the last call.
fn stays_open(handle: &Weak<Handle>) -> bool {
    let Some(handle) = handle.upgrade() else { return false };
    let Some(mut slot) = handle.slot.try_lock() else { return true };
    if matches!(slot.held, Held::Retired) {
        return false;
    }
    let used = std::mem::take(&mut slot.used);
    if !used {
        slot.held = Held::Nothing;
    }
    used
}

/// Closes what was not used since the previous call.
pub fn close_idle() {
    let mut open = std::mem::take(&mut *OPEN.lock());
    open.retain(stays_open);
    OPEN.lock().append(&mut open);
}

/// Gives back every descriptor that is not in use this instant.
pub fn close_unused_files() {
    close_idle();
    close_idle();
}
