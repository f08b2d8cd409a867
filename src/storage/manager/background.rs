//! The manager's threads, and what every log shares with them.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};
use std::time::Duration;

use zurau_wire::clock;
use zurau_wire::config::{LiveSettings, Settings, keys};
use zurau_wire::ids::Offset;

use super::LogManager;
use super::flusher::Flusher;
use crate::agenda::{Agenda, Stop};
use crate::directory::{DirFailure, Directory};
use crate::names::Stage;
use crate::{Log, cleaner, disk, handle, segment};

/// A file that is not used for one to two of these is closed.
const IDLE_INTERVAL: Duration = Duration::from_secs(30);
const PRODUCER_EXPIRY_INTERVAL: Duration = Duration::from_secs(600);
const FULL_DIRECTORY_INTERVAL: Duration = Duration::from_secs(1);
/// An interval of 0 in the settings must not make a thread spin.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

pub struct Services {
    pub settings: Arc<LiveSettings>,
    pub flusher: Flusher,
    pub stop: Stop,
    pub online_directories: AtomicUsize,
    pub on_failure: Box<dyn Fn(DirFailure) + Send + Sync>,
    removals: Agenda<Removal>,
}

/// A `-delete` folder, or the `.deleted` files of one segment in a folder.
struct Removal {
    home: Weak<Directory>,
    folder: PathBuf,
    segment: Option<Offset>,
}

impl Services {
    pub fn new(
        settings: Arc<LiveSettings>,
        on_failure: Box<dyn Fn(DirFailure) + Send + Sync>,
    ) -> Self {
        Self {
            flusher: Flusher::new(&settings.current()),
            settings,
            stop: Stop::default(),
            online_directories: AtomicUsize::new(0),
            on_failure,
            removals: Agenda::default(),
        }
    }

    pub fn remove_segment_later(
        &self,
        delay: Duration,
        home: &Arc<Directory>,
        folder: &Path,
        base: Offset,
    ) {
        let (home, folder) = (Arc::downgrade(home), folder.to_owned());
        self.removals.add(delay, Removal { home, folder, segment: Some(base) });
    }

    pub fn remove_folder_later(&self, delay: Duration, home: &Arc<Directory>, folder: PathBuf) {
        self.removals.add(delay, Removal { home: Arc::downgrade(home), folder, segment: None });
    }

    fn run_removals(&self) {
        let due = std::iter::from_fn(|| self.removals.take_due()).flatten();
        for Removal { home, folder, segment } in due.take_while(|_| !self.stop.is_given()) {
            if let Some(home) = home.upgrade().filter(|home| home.is_online()) {
                let _ = home.watch(match segment {
                    Some(base) => segment::remove_files(&folder, base, Stage::Deleted),
                    None => disk::remove_directory(&folder),
                });
            }
        }
    }
}

// Errors are dropped below because each has been reported, and acted on, where it arose.
impl LogManager {
    pub(super) fn start_threads(self: &Arc<Self>) {
        self.spawn("log-flusher", |manager| manager.services.flusher.run(manager));
        self.spawn("log-remover", |manager| manager.services.run_removals());
        self.spawn("log-mover", |manager| while manager.advance_moves() {});
        self.spawn("log-space", Self::free_full_directories);
        self.every("log-checkpoints", checkpoint_interval, Self::checkpoint);
        self.every("log-idle", |_| IDLE_INTERVAL, Self::release_idle);
        self.every(
            "log-retention",
            |settings| settings.millis(keys::LOG_RETENTION_CHECK_INTERVAL_MS),
            |manager| manager.apply_retention(clock::now_ms()),
        );
        self.every(
            "log-producers",
            |settings| {
                settings.millis(keys::TRANSACTIONAL_ID_EXPIRATION_MS).min(PRODUCER_EXPIRY_INTERVAL)
            },
            |manager| manager.expire_producers(clock::now_ms()),
        );
        if self.services.settings.current().get(keys::LOG_CLEANER_ENABLE) {
            self.every(
                "log-cleaner",
                |settings| settings.millis(keys::LOG_CLEANER_BACKOFF_MS),
                Self::compact,
            );
        }
    }

    pub(super) fn stop_threads(&self) {
        self.services.stop.give();
        self.services.flusher.stop();
        self.services.removals.close();
        self.moves.stop();
        for thread in self.threads.lock().drain(..) {
            thread.join().expect("a log thread does not panic");
        }
    }

    fn spawn(self: &Arc<Self>, name: &str, work: impl FnOnce(&Self) + Send + 'static) {
        let manager = self.clone();
        let thread =
            std::thread::Builder::new().name(name.to_owned()).spawn(move || work(&manager));
        self.threads.lock().push(thread.expect("a starting broker can start threads"));
    }

    fn every(self: &Arc<Self>, name: &str, interval: fn(&Settings) -> Duration, work: fn(&Self)) {
        let asked = interval(&self.services.settings.current());
        if asked < SHORTEST_INTERVAL {
            let (shortest, asked) = (SHORTEST_INTERVAL.as_millis(), asked.as_millis());
            tracing::info!("{name} pauses {shortest} ms, the least it can, and not {asked} ms");
        }
        self.spawn(name, move |manager| {
            let Services { stop, settings, .. } = &*manager.services;
            loop {
                stop.sleep(interval(&settings.current()).max(SHORTEST_INTERVAL));
                if stop.is_given() {
                    return;
                }
                work(manager);
            }
        });
    }

    pub(crate) fn checkpoint(&self) {
        for directory in &self.directories {
            let _ = directory.watch(directory.checkpoint());
        }
    }

    pub(crate) fn apply_retention(&self, now_ms: i64) {
        self.apply_retention_to(&self.all(), now_ms);
    }

    /// Applies retention to the full directories, without its usual pause, until none is left.
    fn free_full_directories(&self) {
        let full = || self.directories.iter().filter(|home| home.is_full() && home.is_online());
        while full().next().is_some() && !self.services.stop.is_given() {
            for home in full() {
                self.apply_retention_to(&home.residents(), clock::now_ms());
                let _ = home.watch(home.resume_if_freed());
            }
            self.services.stop.sleep(FULL_DIRECTORY_INTERVAL);
        }
    }

    fn apply_retention_to(&self, logs: &[Arc<Log>], now_ms: i64) {
        logs.iter().for_each(|log| _ = log.apply_retention(now_ms));
        self.checkpoint();
        logs.iter().for_each(|log| _ = log.delete_old_segments().and_then(|()| log.mend_indexes()));
    }

    fn compact(&self) {
        let limits = || cleaner::Limits::new(&self.services.settings.current());
        while cleaner::clean(&self.all(), limits(), clock::now_ms) {}
    }

    pub(crate) fn expire_producers(&self, now_ms: i64) {
        let age_ms = self.services.settings.current().get(keys::TRANSACTIONAL_ID_EXPIRATION_MS);
        self.all().iter().for_each(|log| log.expire_producers(now_ms - i64::from(age_ms)));
    }

    fn release_idle(&self) {
        let now_ms = clock::now_ms();
        self.all().iter().for_each(|log| log.cool(now_ms));
        handle::close_idle();
    }
}

/// The checkpoint files are written together, and only those that have changed.
fn checkpoint_interval(settings: &Settings) -> Duration {
    (settings.millis(keys::REPLICA_HIGH_WATERMARK_CHECKPOINT_INTERVAL_MS))
        .min(settings.millis(keys::LOG_FLUSH_OFFSET_CHECKPOINT_INTERVAL_MS))
        .min(settings.millis(keys::LOG_FLUSH_START_OFFSET_CHECKPOINT_INTERVAL_MS))
}
