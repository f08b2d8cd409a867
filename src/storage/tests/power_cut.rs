//! Watches every step that changes the disk, and says what a power cut after it could leave.
//!
//! A file keeps its content as of its last sync or of any later moment, or a torn state between
//! two of those. A directory keeps its names as of its last sync or of any later moment. Each file
//! and each directory does so on its own.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use fastrand::Rng;
use parking_lot::Mutex;

use crate::disk::Step;

static WATCHED: Mutex<Vec<(PathBuf, Arc<Mutex<History>>)>> = Mutex::new(Vec::new());

pub fn observe(step: Step) {
    let (Step::Changed(path) | Step::Synced(path)) = step;
    let watched = WATCHED.lock().iter().find(|(root, _)| path.starts_with(root)).cloned();
    if let Some((_, history)) = watched {
        history.lock().step(path, matches!(step, Step::Synced(_)));
    }
}

type Inode = u64;

#[derive(Clone, PartialEq)]
enum Version {
    File(Vec<u8>, SystemTime),
    Directory(BTreeMap<PathBuf, Inode>),
}

/// The files and directories that are left, parents first.
#[derive(Clone, Default, PartialEq)]
pub struct Image(Vec<(PathBuf, Version)>);

impl Image {
    pub fn restore(&self, root: &Path) {
        for (name, content) in &self.0 {
            let path = root.join(name);
            let Version::File(bytes, modified) = content else {
                fs::create_dir_all(path).unwrap();
                continue;
            };
            fs::write(&path, bytes).unwrap();
            File::open(path).unwrap().set_modified(*modified).unwrap();
        }
    }
}

struct History {
    root: Inode,
    /// The durable version comes first. The open file keeps the inode's number from being reused.
    inodes: HashMap<Inode, (File, Vec<Version>)>,
    random: Rng,
    last_worst: Image,
    images: Vec<Image>,
}

impl History {
    fn step(&mut self, path: &Path, synced: bool) {
        self.look(path.parent().unwrap(), false);
        if let Some(inode) = self.look(path, false).filter(|_| synced) {
            let (_, versions) = self.inodes.get_mut(&inode).unwrap();
            versions.drain(..versions.len() - 1);
        }
        let (worst, lucky) = (self.image(0.0), self.image(0.8));
        if worst != self.last_worst {
            self.images.push(worst.clone());
        }
        if lucky != worst {
            self.images.push(lucky);
        }
        self.last_worst = worst;
    }

    /// Notes the present version of `path`. What is new starts out empty, unless it is `durable`.
    fn look(&mut self, path: &Path, durable: bool) -> Option<Inode> {
        let metadata = fs::metadata(path).ok()?;
        let (empty, present) = if metadata.is_dir() {
            let mut names = BTreeMap::new();
            for entry in fs::read_dir(path).unwrap().map(Result::unwrap) {
                let inode = std::os::unix::fs::DirEntryExt::ino(&entry);
                if !self.inodes.contains_key(&inode) {
                    self.look(&entry.path(), durable);
                }
                names.insert(entry.file_name().into(), inode);
            }
            (Version::Directory(BTreeMap::new()), Version::Directory(names))
        } else {
            let modified = metadata.modified().unwrap();
            (Version::File(Vec::new(), modified), Version::File(fs::read(path).unwrap(), modified))
        };
        let new = || (File::open(path).unwrap(), if durable { Vec::new() } else { vec![empty] });
        let (_, versions) = self.inodes.entry(metadata.ino()).or_insert_with(new);
        if versions.last() != Some(&present) {
            versions.push(present);
        }
        Some(metadata.ino())
    }

    /// `luck` is the chance that a file or directory keeps more than was synced.
    fn image(&mut self, luck: f64) -> Image {
        let (mut image, mut waiting) = (Image::default(), vec![(PathBuf::new(), self.root)]);
        while let Some((path, inode)) = waiting.pop() {
            let version = self.surviving_version(inode, luck);
            if let Version::Directory(names) = &version {
                waiting.extend(names.iter().map(|(name, &inode)| (path.join(name), inode)));
            }
            image.0.push((path, version));
        }
        image
    }

    fn surviving_version(&mut self, inode: Inode, luck: f64) -> Version {
        let (versions, random) = (&self.inodes[&inode].1, &mut self.random);
        if versions.len() == 1 || random.f64() >= luck {
            return versions[0].clone();
        }
        let chosen =
            if random.bool() { versions.len() - 1 } else { random.usize(1..versions.len()) };
        let mut version = versions[chosen].clone();
        if let (Version::File(before, _), Version::File(bytes, _)) =
            (&versions[chosen - 1], &mut version)
            && before.len() < bytes.len()
        {
            let reached = random.usize(before.len()..bytes.len());
            match random.u8(..6) {
                0 => bytes.truncate(reached),
                // The size reached the disk and the data did not.
                1 => bytes[before.len()..].fill(0),
                _ => {}
            }
        }
        version
    }
}

/// Watches one directory tree, whose present content counts as durable, until it is dropped.
pub struct Watch(Arc<Mutex<History>>);

impl Watch {
    pub fn new(root: &Path, seed: u64) -> Self {
        let mut history = History {
            root: fs::metadata(root).unwrap().ino(),
            inodes: HashMap::new(),
            random: Rng::with_seed(seed),
            last_worst: Image::default(),
            images: Vec::new(),
        };
        history.look(root, true);
        let history = Arc::new(Mutex::new(history));
        WATCHED.lock().push((root.to_owned(), history.clone()));
        Self(history)
    }

    /// For each step since the last call: what is left if all that was not synced is lost, and
    /// what is left if a random part of it is.
    pub fn take_images(&self) -> Vec<Image> {
        std::mem::take(&mut self.0.lock().images)
    }

    /// What a power cut could leave now.
    pub fn cut(&self, luck: f64) -> Image {
        self.0.lock().image(luck)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        WATCHED.lock().retain(|(_, history)| !Arc::ptr_eq(history, &self.0));
    }
}
