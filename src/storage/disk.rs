//! The log's system calls. Every step that changes a file or a directory is made here, so that a
//! test can watch each one and ask what a power cut at that moment would have left.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use itertools::Itertools;
use rustix::fs::{Advice, FallocateFlags};
use rustix::io::{Errno, ReadWriteFlags, retry_on_intr};
use rustix::process::{Resource, geteuid, getrlimit};

use super::error::{During, Result, if_present};
use super::handle;

/// Linux refuses a vectored write of more pieces than this.
const MAX_IO_SLICES: usize = 1024;
/// Past this many files, one sync of their whole file system is cheaper than one of each.
const MAX_SINGLE_SYNCS: usize = 256;
const COPY_BYTES: u64 = 1 << 20;
/// A file system is full when less than both of these is free. They are above the 16 MiB or 2 %
/// that ext4 counts as free and gives to no user.
const MIN_FREE_BYTES: u64 = 32 << 20;
const MIN_FREE_PERCENT: u64 = 3;
const MIN_FREE_INODES: u64 = 1024;
const OWNER_ONLY: u32 = 0o700;

/// The size to which this process may grow a file: `ulimit -f`.
pub static MAX_FILE_SIZE: LazyLock<u64> =
    LazyLock::new(|| getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX));

/// Before Linux 5.8, `syncfs` returns success even if a write to the disk failed.
static SYNCFS_REPORTS_ERRORS: LazyLock<bool> = LazyLock::new(|| {
    let kernel = rustix::system::uname();
    let release = kernel.release().to_string_lossy();
    release.split('.').map_while(|part| part.parse::<u32>().ok()).next_tuple() >= Some((5, 8))
});

/// A step that has just been made.
#[cfg_attr(not(test), expect(dead_code, reason = "only tests watch"))]
pub enum Step<'a> {
    Changed(&'a Path),
    Synced(&'a Path),
}

#[cfg(test)]
pub(super) use super::tests::power_cut::observe;

#[cfg(not(test))]
fn observe(_: Step) {}

fn step(result: Result<(), impl Into<io::Error>>, action: &'static str, path: &Path) -> Result<()> {
    observe(Step::Changed(path));
    result.during(action, path)
}

fn open_with(options: &OpenOptions, action: &'static str, path: &Path) -> Result<File> {
    match options.open(path).during(action, path) {
        Err(error) if error.is(Errno::MFILE) => {
            handle::close_unused_files();
            options.open(path).during(action, path)
        }
        opened => opened,
    }
}

pub fn open_to_read(path: &Path) -> Result<File> {
    open_with(File::options().read(true), "read", path)
}

pub fn open(path: &Path) -> Result<File> {
    open_with(File::options().read(true).write(true), "read and write", path)
}

/// The permissions for a new entry of a directory: the directory's own, less the right of others
/// to write. So an operator who opens a log directory to a group opens its data too.
fn inherited_mode(path: &Path) -> u32 {
    let parent = path.parent().and_then(|parent| fs::metadata(parent).ok());
    OWNER_ONLY | parent.map_or(0, |parent| parent.mode() & 0o075)
}

/// Opens a file for reading and writing, and makes it if it is missing.
pub fn create(path: &Path) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(inherited_mode(path) & 0o666);
    let file = open_with(&options, "write", path);
    observe(Step::Changed(path));
    file
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    io::Read::read_to_end(&mut open_to_read(path)?, &mut bytes).during("read", path)?;
    Ok(bytes)
}

pub fn size(path: &Path) -> Result<u64> {
    Ok(fs::metadata(path).during("read", path)?.len())
}

pub fn modified_ms(path: &Path) -> Result<i64> {
    let modified = fs::metadata(path).and_then(|file| file.modified()).during("read", path)?;
    Ok(modified.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64))
}

/// The entries of a directory: each one's name, and whether it is or links to a directory.
pub fn list(directory: &Path) -> Result<Vec<(String, bool)>> {
    let describe = |entry: io::Result<fs::DirEntry>| {
        let entry = entry?;
        let kind = entry.file_type()?;
        let is_directory = kind.is_dir() || (kind.is_symlink() && entry.path().is_dir());
        Ok((entry.file_name().to_string_lossy().into_owned(), is_directory))
    };
    fs::read_dir(directory)
        .and_then(|entries| entries.map(describe).collect::<io::Result<_>>())
        .during("list", directory)
}

pub fn write_at(file: &File, path: &Path, mut at: u64, mut pieces: &mut [IoSlice]) -> Result<()> {
    IoSlice::advance_slices(&mut pieces, 0);
    while !pieces.is_empty() {
        match rustix::io::pwritev(file, &pieces[..pieces.len().min(MAX_IO_SLICES)], at) {
            Ok(0) => return step(Err(io::ErrorKind::WriteZero), "write", path),
            Ok(written) => {
                at += written as u64;
                IoSlice::advance_slices(&mut pieces, written);
            }
            Err(Errno::INTR) => {}
            Err(errno) => return step(Err(errno), "write", path),
        }
    }
    observe(Step::Changed(path));
    Ok(())
}

/// Writes `bytes` into a file at a position, and makes the file if it is missing.
pub fn write_into(path: &Path, position: u64, bytes: &[u8]) -> Result<()> {
    write_at(&create(path)?, path, position, &mut [IoSlice::new(bytes)])
}

/// Gives a file new content. A crash may leave any part of it.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let file = create(path)?;
    // ext4 writes a file to the disk when it is closed after a truncation, even one of no bytes.
    if file.metadata().during("write", path)?.len() > 0 {
        step(file.set_len(0), "write", path)?;
    }
    write_at(&file, path, 0, &mut [IoSlice::new(bytes)])
}

/// Gives a file new content. A crash leaves the old or the new; once the directory has been
/// synced, the new.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let temporary = temporary_path(path);
    write(&temporary, bytes)?;
    sync(&temporary)?;
    rename(&temporary, path)
}

/// Where the next content of a file is written before it is renamed into place.
pub fn temporary_path(path: &Path) -> PathBuf {
    path.with_added_extension("tmp")
}

/// Copies a range of one file to the end of another, which is made if it is missing.
pub fn append_range(from: &File, range: Range<u64>, to: &Path) -> Result<()> {
    copy_range(from, range, to, if_present(size(to))?.unwrap_or(0))
}

/// Copies a range of one file to the position `end` of another, which is made if it is missing.
pub fn copy_range(from: &File, range: Range<u64>, to: &Path, mut end: u64) -> Result<()> {
    let mut buffer = vec![0; COPY_BYTES.min(range.end - range.start) as usize];
    let target = create(to)?;
    for position in range.clone().step_by(COPY_BYTES as usize) {
        let chunk = &mut buffer[..COPY_BYTES.min(range.end - position) as usize];
        from.read_exact_at(chunk, position).during("read the source of", to)?;
        write_at(&target, to, end, &mut [IoSlice::new(chunk)])?;
        end += chunk.len() as u64;
    }
    Ok(())
}

pub fn link(from: &Path, to: &Path) -> Result<()> {
    step(fs::hard_link(from, to), "link", to)
}

/// Gives a file a second name, or copies it where the file system cannot do that.
pub fn link_or_copy(from: &Path, to: &Path) -> Result<()> {
    link(from, to).or_else(|_| append_range(&open_to_read(from)?, 0..size(from)?, to))
}

/// Like [`cut`], but any other name of the file keeps all its bytes.
pub fn cut_unshared(path: &Path, size: u64) -> Result<()> {
    let metadata = fs::metadata(path).during("read", path)?;
    if metadata.nlink() == 1 || metadata.len() == size {
        return cut(path, size);
    }
    let temporary = temporary_path(path);
    remove(&temporary)?;
    append_range(&open_to_read(path)?, 0..size, &temporary)?;
    sync(&temporary)?;
    rename(&temporary, path)
}

/// Has the kernel read twice as far ahead as usual, where it takes advice.
pub fn read_far_ahead(file: &File) {
    let _ = rustix::fs::fadvise(file, 0, None, Advice::Sequential);
}

/// Whether a range is in the page cache, judging by its ends and by a byte of every 128 KiB. False
/// also if the file system cannot tell.
pub fn is_cached(file: &File, bytes: Range<u64>) -> bool {
    bytes.clone().step_by(128 << 10).chain(bytes.last()).dedup().all(|position| {
        let mut byte = [0];
        let into = &mut [IoSliceMut::new(&mut byte)];
        rustix::io::preadv2(file, into, position, ReadWriteFlags::NOWAIT) == Ok(1)
    })
}

/// Waits until a range of a file is in the page cache.
pub fn warm(file: &File, path: &Path, Range { mut start, end }: Range<u64>) -> Result<()> {
    // Sending the range to /dev/null reads it without a copy.
    if let Ok(sink) = File::options().write(true).open("/dev/null") {
        while start < end {
            let wanted = (end - start) as usize;
            let send = || rustix::fs::sendfile(&sink, file, Some(&mut start), wanted);
            let Ok(1..) = retry_on_intr(send) else { break };
        }
    }
    // Not every file system has `sendfile`, so only a failed read counts against the disk.
    let mut buffer = vec![0; COPY_BYTES.min(end - start) as usize];
    while start < end {
        let chunk = &mut buffer[..COPY_BYTES.min(end - start) as usize];
        match retry_on_intr(|| rustix::io::pread(file, &mut *chunk, start)).during("read", path)? {
            0 => break,
            read => start += read as u64,
        }
    }
    Ok(())
}

pub fn cut(path: &Path, size: u64) -> Result<()> {
    step(open(path)?.set_len(size), "shorten", path)
}

/// Reserves blocks past the file's end, which leaves its size as it is. Failure is ignored, because
/// the file system may still have room for what is really written.
pub fn reserve(file: &File, Range { start, end }: Range<u64>) {
    let _ = rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, start, end - start);
}

/// On ext4 a write into reserved blocks takes a fifth less CPU. XFS reserves blocks by itself, and
/// Btrfs would no longer compress the file.
pub fn gains_by_reserving(file: &File) -> bool {
    const EXT4_MAGIC: rustix::fs::FsWord = 0xef53;
    rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type == EXT4_MAGIC)
}

/// Gives back the blocks past a file's end. Its time stays, because retention may go by that.
pub fn release_reserved(path: &Path, size: u64) -> Result<()> {
    let modified = modified_ms(path)?;
    cut(path, size)?;
    // Only the file's owner may set its time.
    let _ = set_modified(path, modified);
    Ok(())
}

pub fn set_modified(path: &Path, time_ms: i64) -> Result<()> {
    let time = UNIX_EPOCH + Duration::from_millis(time_ms.max(0) as u64);
    step(open(path)?.set_modified(time), "set the time of", path)
}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    step(fs::rename(from, to), "rename", from)
}

/// Removes a file, if it exists.
pub fn remove(path: &Path) -> Result<()> {
    if_present(step(fs::remove_file(path), "remove", path)).map(drop)
}

/// Makes one of `log.dirs` if it is missing, for this user alone.
pub fn create_log_directory(path: &Path) -> Result<()> {
    let parents = path.parent().map_or(Ok(()), fs::create_dir_all);
    let create = |()| DirBuilder::new().recursive(true).mode(OWNER_ONLY).create(path);
    step(parents.and_then(create), "create the directory", path)
}

/// Makes a folder in a log directory, if it is missing.
pub fn create_directory(path: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(inherited_mode(path)).create(path);
    step(created, "create the directory", path)
}

/// Whether the file system of `directory` has too little space, or too few inodes, left for this
/// user.
pub fn is_full(directory: &Path) -> Result<bool> {
    let space = rustix::fs::statvfs(directory).during("ask for the free space of", directory)?;
    let free_blocks = if geteuid().is_root() { space.f_bfree } else { space.f_bavail };
    let lacks_blocks = free_blocks < space.f_blocks / 100 * MIN_FREE_PERCENT
        && free_blocks.saturating_mul(space.f_frsize) < MIN_FREE_BYTES;
    let lacks_inodes =
        space.f_favail < (space.f_files / 100 * MIN_FREE_PERCENT).min(MIN_FREE_INODES);
    Ok(lacks_blocks || lacks_inodes)
}

/// Removes a directory, if it exists, with all that it holds.
pub fn remove_directory(path: &Path) -> Result<()> {
    if_present(step(fs::remove_dir_all(path), "remove", path)).map(drop)
}

/// Makes a file's content, or a directory's list of names, durable.
pub fn sync(path: &Path) -> Result<()> {
    open_to_read(path)?.sync_all().during("sync", path)?;
    observe(Step::Synced(path));
    Ok(())
}

/// Makes an open file's bytes and size durable.
pub fn sync_data(file: &File, path: &Path) -> Result<()> {
    file.sync_data().during("sync", path)?;
    observe(Step::Synced(path));
    Ok(())
}

/// Syncs files or directories in the log directory `root`.
pub fn sync_all(root: &Path, paths: &[PathBuf]) -> Result<()> {
    if paths.len() <= MAX_SINGLE_SYNCS || !syncfs_is_reliable(root)? {
        // The disk then has all the work at once, and does not stand idle between two syncs.
        paths.iter().flat_map(|path| open_to_read(path)).for_each(|it| start_writing(&it));
        return paths.iter().try_for_each(|path| sync(path));
    }
    rustix::fs::syncfs(open_to_read(root)?).during("sync the file system of", root)?;
    // A partition's folder may be a link to another file system, or a mount point.
    let device = |path: &Path| fs::metadata(path).map(|file| file.dev()).during("sync", path);
    let synced = device(root)?;
    paths.iter().try_for_each(|path| if device(path)? == synced { Ok(()) } else { sync(path) })
}

/// Starts to write a file's changed pages to the disk. A failure is left for the sync to report.
fn start_writing(file: &File) {
    // SAFETY: the call takes no pointer, and the descriptor is open.
    #[expect(unsafe_code)]
    let _ = unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// FUSE passes `fsync` on to the program that serves the file system, but not `syncfs`.
fn syncfs_is_reliable(root: &Path) -> Result<bool> {
    const FUSE_MAGIC: rustix::fs::FsWord = 0x6573_5546;
    let kind = rustix::fs::statfs(root).during("sync the file system of", root)?.f_type;
    Ok(*SYNCFS_REPORTS_ERRORS && kind != FUSE_MAGIC)
}
