//! Notices that a file with a secret has changed.
//!
//! The files are polled by name, with links followed. That sees a file that is overwritten, one
//! that is renamed into place, and a link that Kubernetes turns anywhere along the path, on any
//! file system.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::{Instant, sleep};
use zurau_wire::config::SettingsFile;
use zurau_wire::decision;
use zurau_wire::security::sasl::{Credential, Mechanism};
use zurau_wire::security::watched_files;

use super::{Reload, Secrets};

/// Files are read only once they have stayed the same for this long, because the first part of one
/// that is being written may be valid by itself.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// A file's device, inode and size, and when it last changed. `None` if it cannot be found.
type Stamp = Option<(u64, u64, u64, i64, i64)>;

fn stamp(path: &PathBuf) -> Stamp {
    let file = std::fs::metadata(path).ok()?;
    Some((file.dev(), file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

impl Secrets {
    /// Reloads whenever a file or a setting has changed. Returns at once if there is no secret.
    pub async fn follow_files(self: Arc<Self>, mut file: SettingsFile) {
        if self.secured().is_empty() && !self.session.read().has_secrets() {
            return;
        }
        let mut settings = self.settings.watch();
        // Nothing counts as loaded, because a file may have changed since the start read it.
        let (mut seen, mut loaded, mut tried_at) = (Vec::new(), Vec::new(), Instant::now());
        let mut own_credentials = HashMap::new();
        loop {
            sleep(POLL_INTERVAL).await;
            self.report_outdated_password(&mut own_credentials);
            let paths = [watched_files(&self.settings.current()), file.sources()].concat();
            let stamps = spawn_blocking(move || Vec::from_iter(paths.iter().map(stamp)));
            let Ok(stamps) = stamps.await else { return };
            if std::mem::replace(&mut seen, stamps) != seen {
                continue;
            }
            let is_due = self.reloads().is_refusing && tried_at.elapsed() >= RETRY_INTERVAL;
            if loaded != seen || is_due || settings.has_changed().unwrap_or(false) {
                let outcome = block_in_place(|| self.reload_settings(&mut file));
                self.report_one("the broker", "earlier settings", outcome.map(|()| false));
                settings.mark_unchanged();
                self.reload_listeners().await;
                self.reload_session().await;
                (loaded, tried_at) = (seen.clone(), Instant::now());
            }
        }
    }

    /// A mistake in the broker's file does not hold up the placeholders of its last good text.
    fn reload_settings(&self, file: &mut SettingsFile) -> Result<(), String> {
        let read = file.read_again();
        let resolved = file.settings().and_then(|newer| self.settings.reload(&newer));
        read.and(resolved).map_err(|error| error.to_string())
    }

    /// `known` has the stored credential that was last compared with each listener's login.
    fn report_outdated_password(&self, known: &mut HashMap<String, Option<Credential>>) {
        for listener in self.secured() {
            let Some(login) = listener.login().filter(|it| it.mechanism != Mechanism::Plain) else {
                continue;
            };
            let (user, mechanism) = (login.user(), login.mechanism);
            let stored = self.credentials.stored(&user, mechanism);
            let earlier = known.insert(listener.endpoint.listener.clone(), stored.clone());
            if earlier.as_ref() != Some(&stored)
                && !stored.is_some_and(|it| block_in_place(|| login.has_password_of(&it)))
            {
                let mechanism = mechanism.name();
                decision::record(&Reload::OwnPasswordOutdated { user, mechanism });
            }
        }
    }
}
