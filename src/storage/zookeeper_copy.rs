//! The file that holds a copy of ZooKeeper's data, in each log directory or as a backup.
//!
//! After a heading, each line is a CRC-32C and the JSON that it covers. The first such line is the
//! whole copy, and is written by rename. Each later line is appended, and holds what has changed.
//! The file is written anew when the changes outgrow the first line, so on average a change costs
//! the same in a cluster of any size.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use zurau_wire::ids::{LeaderEpoch, TopicPartition};
use zurau_zk::{CopyChanges, ZnodeCopy};

use super::epochs::Epochs;
use super::error::{Damage, During, Result};
use super::names::{EPOCHS_FILE, Folder};
use super::{LogManager, disk};

const FILE: &str = "zurau-zookeeper-copy";
const HEADING: &[u8] = b"zurau's copy of ZooKeeper, version 1\n";
/// The copy holds credentials, so it stays private in a log directory that others may read.
const OWNER_ONLY: u32 = 0o600;
/// A small copy is not worth writing anew for less than this.
const MIN_APPENDED_BYTES: u64 = 64 << 10;

/// The copies in a broker's log directories.
#[derive(Default)]
pub struct CopyFiles {
    /// Only the files that hold the last copy, and so can take its changes.
    current: HashMap<PathBuf, Extent>,
}

struct Extent {
    size: u64,
    limit: u64,
}

impl CopyFiles {
    /// Says whether any directory took the copy. One that did not keeps an earlier copy. Blocks.
    pub fn store(
        &mut self,
        logs: &LogManager,
        copy: &ZnodeCopy,
        changes: Option<&CopyChanges>,
    ) -> bool {
        let (changes, whole) = (changes.map(line), LazyCell::new(|| encode(copy)));
        let mut earlier = std::mem::take(&mut self.current);
        for file in logs.online_directories().map(|directory| directory.join(FILE)) {
            let appendable = earlier.remove(&file).zip(changes.as_ref()).filter(|(it, _)| {
                it.size < it.limit && disk::size(&file).is_ok_and(|size| size == it.size)
            });
            let stored = match appendable {
                Some((Extent { size, limit }, line)) => disk::write_into(&file, size, line)
                    .and_then(|()| disk::sync(&file))
                    .map(|()| Extent { size: size + line.len() as u64, limit }),
                None => replace(&file, &whole).map(|()| {
                    let size = whole.len() as u64;
                    Extent { size, limit: size + size.max(MIN_APPENDED_BYTES) }
                }),
            };
            match stored {
                Ok(extent) => drop(self.current.insert(file, extent)),
                Err(error) => tracing::warn!("cannot store the copy of ZooKeeper's data: {error}"),
            }
        }
        !self.current.is_empty()
    }
}

/// Writes a copy to a file of its own. Blocks.
pub fn export(file: &Path, copy: &ZnodeCopy) -> Result<()> {
    replace(&std::path::absolute(file).during("write", file)?, &encode(copy))
}

/// Reads the copy in a file or in a log directory. Blocks.
pub fn read(path: &Path) -> Result<ZnodeCopy> {
    let file = if path.is_dir() { path.join(FILE) } else { path.to_owned() };
    let damage = |(position, reason)| Damage::at(&file, position as u64, reason).into();
    decode(&disk::read(&file)?).map_err(damage)
}

/// The latest leader epoch of each log in a log directory. Blocks.
pub fn log_epochs(directory: &Path) -> Result<Vec<(TopicPartition, LeaderEpoch)>> {
    let mut found = Vec::new();
    for (name, is_folder) in disk::list(directory)? {
        if is_folder && let Some(Folder::Current(id) | Folder::Future(id)) = Folder::parse(&name) {
            let epochs = Epochs::read(&directory.join(name).join(EPOCHS_FILE))?;
            found.extend(epochs.and_then(|it| it.latest()).map(|epoch| (id, epoch)));
        }
    }
    Ok(found)
}

fn replace(file: &Path, bytes: &[u8]) -> Result<()> {
    let temporary = disk::temporary_path(file);
    disk::remove(&temporary)?;
    let created = File::options().write(true).create_new(true).mode(OWNER_ONLY).open(&temporary);
    created.during("write", &temporary)?;
    // What a full disk took of the new copy would keep that space from the logs.
    disk::replace(file, bytes).inspect_err(|_| drop(disk::remove(&temporary)))?;
    file.parent().map_or(Ok(()), disk::sync)
}

fn line(content: &impl Serialize) -> Vec<u8> {
    let json = serde_json::to_string(content).expect("it holds only strings, numbers and maps");
    format!("{:08x} {json}\n", crc32c::crc32c(json.as_bytes())).into_bytes()
}

fn encode(copy: &ZnodeCopy) -> Vec<u8> {
    [HEADING, &line(copy)].concat()
}

/// Fails with the position and the reason.
fn decode(bytes: &[u8]) -> Result<ZnodeCopy, (usize, &'static str)> {
    let lines = bytes.strip_prefix(HEADING).ok_or((0, "it is no copy of ZooKeeper's data"))?;
    let (mut copy, mut position) = (ZnodeCopy::default(), HEADING.len());
    // A last line without its end is an append that is under way, or that a crash cut short.
    for line in lines.split_inclusive(|&byte| byte == b'\n').filter(|it| it.ends_with(b"\n")) {
        copy.apply(parse_line(line).ok_or((position, "the line fails its checksum"))?);
        position += line.len();
    }
    if position == HEADING.len() { Err((position, "it is cut short")) } else { Ok(copy) }
}

fn parse_line(line: &[u8]) -> Option<CopyChanges> {
    let (checksum, json) = str::from_utf8(line).ok()?.trim_end().split_once(' ')?;
    let is_intact = u32::from_str_radix(checksum, 16) == Ok(crc32c::crc32c(json.as_bytes()));
    serde_json::from_str(json).ok().filter(|_| is_intact)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_append_that_was_cut_short_is_ignored_and_damage_is_not() {
        let first = encode(&ZnodeCopy::default());
        let both = [first.clone(), line(&json!({"zxid": 7, "znodes": {}}))].concat();
        let read = |bytes: &[u8]| decode(bytes).map(|copy| encode(&copy)).map_err(|it| it.0);

        assert_ne!(read(&both).unwrap(), first);
        for end in 0..both.len() {
            assert_eq!(read(&both[..end]).ok(), (end >= first.len()).then(|| first.clone()));
        }
        let flipped = String::from_utf8(both).unwrap().replace(":7", ":6");
        assert_eq!(read(flipped.as_bytes()), Err(first.len()));
    }
}
