//! Lets `zurau demo FAULT` reach a running demo, through a Unix socket in the demo's
//! directory. Only the same user may connect.
//!
//! A demo is found by its `zurau-demo-*` entry in the temporary directory, which is the demo's
//! directory or a link to it.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, anyhow, bail};
use itertools::Itertools;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use super::{FaultRequest, Faults, LaunchError};

const PREFIX: &str = "zurau-demo-";
const SOCKET: &str = "faults.sock";
const LONGEST_MESSAGE: u64 = 4096;

/// A name in the temporary directory under which a demo will be found.
pub fn fresh_entry() -> PathBuf {
    env::temp_dir().join(format!("{PREFIX}{:08x}", fastrand::u32(..)))
}

/// Dropping it removes the socket and the link.
pub struct FaultSocket {
    socket: UnixListener,
    files: Vec<PathBuf>,
}

impl FaultSocket {
    /// The caller holds the directory's lock, so an existing socket is stale and is replaced.
    pub fn open(directory: &Path) -> Result<Self, LaunchError> {
        let open = || {
            let directory = directory.canonicalize()?;
            let mut files = vec![directory.join(SOCKET)];
            let _ = fs::remove_file(&files[0]);
            let socket = UnixListener::bind(short_path(&File::open(&directory)?))?;
            if !entries().contains(&directory) {
                files.push(fresh_entry());
                std::os::unix::fs::symlink(&directory, &files[1])?;
            }
            Ok(Self { socket, files })
        };
        open().map_err(LaunchError::at(directory))
    }

    pub async fn serve(&self, faults: &Faults) -> io::Result<Infallible> {
        loop {
            let (mut caller, faults) = (self.socket.accept().await?.0, faults.clone());
            tokio::spawn(async move {
                check_user(&caller)?;
                let request = serde_json::from_str(&read(&mut caller).await?)?;
                let outcome = faults.apply(request).await;
                let outcome =
                    outcome.map(|done| (done.to_string(), done)).map_err(|why| why.to_string());
                caller.write_all(&serde_json::to_vec(&outcome)?).await
            });
        }
    }
}

impl Drop for FaultSocket {
    fn drop(&mut self) {
        self.files.iter().for_each(|file| drop(fs::remove_file(file)));
    }
}

/// What was done, as an English sentence and as its facts.
pub type Report = (String, serde_json::Map<String, serde_json::Value>);

/// Sends a fault to the demo in `directory`, or else to the only one that this user runs. Gives the
/// sentence that says what was done.
pub async fn send(request: FaultRequest, directory: Option<&Path>) -> anyhow::Result<Report> {
    let candidates = directory.map_or_else(entries, |named| [named.to_owned()].into());
    let mut running = Vec::new();
    for candidate in candidates {
        running.extend(connect(&candidate).await.map(|demo| (candidate, demo)));
    }
    let demo = match (&mut running[..], directory) {
        ([(_, demo)], _) => demo,
        ([], Some(named)) => bail!("No demo of yours is running in {}", named.display()),
        ([], None) => bail!("No demo of yours is running; start one with: zurau demo"),
        (several, _) => bail!(
            "Several demos are running; choose one with --dir: {}",
            several.iter().map(|(directory, _)| directory.display()).join(", ")
        ),
    };
    // The error becomes text, because `main` ignores a broken pipe as a closed standard output.
    let sent = demo.write_all(&serde_json::to_vec(&request)?).await.and(demo.shutdown().await);
    sent.map_err(|error| anyhow!("The demo cannot be reached: {error}"))?;
    let outcome: Result<Report, String> = serde_json::from_str(&read(demo).await?)
        .ok()
        .context("The demo ended before it answered")?;
    outcome.map_err(|reason| anyhow!(reason))
}

/// The directories of the demos that run, or once ran.
fn entries() -> BTreeSet<PathBuf> {
    let all = fs::read_dir(env::temp_dir()).into_iter().flatten().flatten();
    let ours = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX));
    ours.filter_map(|entry| entry.path().canonicalize().ok()).filter(|it| it.is_dir()).collect()
}

async fn connect(directory: &Path) -> io::Result<UnixStream> {
    let directory = File::open(directory)?;
    let demo = UnixStream::connect(short_path(&directory)).await?;
    check_user(&demo).map(|()| demo)
}

/// A path to the socket through `/proc`, because a socket's path is limited to 107 bytes.
fn short_path(directory: &File) -> String {
    format!("/proc/self/fd/{}/{SOCKET}", directory.as_raw_fd())
}

fn check_user(peer: &UnixStream) -> io::Result<()> {
    let same = peer.peer_cred()?.uid() == rustix::process::geteuid().as_raw();
    if same { Ok(()) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

async fn read(peer: &mut UnixStream) -> io::Result<String> {
    let mut message = String::new();
    peer.take(LONGEST_MESSAGE).read_to_string(&mut message).await?;
    Ok(message)
}
