//! Starts a server in the background, and finds and stops servers however they were started.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, io};

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use zurau_broker::signals;

use super::output::say;

/// Leaves `server` running, with its output appended to a file named `log`.
pub fn start(mut server: Command, log: &str) -> anyhow::Result<()> {
    let directory = match env::var_os("LOG_DIR").filter(|directory| !directory.is_empty()) {
        Some(directory) => directory.into(),
        None => env::current_exe()?.ancestors().nth(2).unwrap_or(Path::new("/")).join("logs"),
    };
    let path = directory.join(log);
    let output = fs::create_dir_all(&directory)
        .and_then(|()| File::options().create(true).append(true).open(&path))
        .with_context(|| format!("Cannot write {} (LOG_DIR chooses the folder)", path.display()))?;
    // In a group of its own it misses the terminal's Ctrl-C and hang-up.
    server.process_group(0).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
    // As under `nohup`, it also outlives a SIGHUP that is sent to it.
    signals::ignore_hangup();
    let child = server.spawn().with_context(|| format!("Cannot run {:?}", server.get_program()))?;
    say!("Started process {}, which logs to {}", child.id(), path.display());
    Ok(())
}

/// Sends SIGTERM to each process whose binary and arguments `is_ours` accepts, and waits for all.
pub fn stop(kind: &str, is_ours: impl Fn(&Path, Vec<OsString>) -> bool) -> anyhow::Result<()> {
    let names = fs::read_dir("/proc").context("Cannot list the processes")?.flatten();
    let pids = names.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    let wanted = |pid: &Pid| inspect(*pid).is_ok_and(|(binary, words)| is_ours(&binary, words));
    let mut stopping = Vec::new();
    for pid in pids.filter(wanted) {
        let process = pidfd_open(pid, PidfdFlags::empty())
            .and_then(|process| pidfd_send_signal(&process, Signal::TERM).map(|()| process));
        match process {
            Ok(process) => stopping.push((pid, process)),
            Err(Errno::SRCH) => {}
            Err(error) => return Err(error).context(format!("Cannot stop process {pid}")),
        }
    }
    ensure!(!stopping.is_empty(), "No {kind} of this installation is running");
    for (pid, process) in stopping {
        // A pidfd turns readable once the last thread is gone, and with it every lock and port.
        retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], None))?;
        say!("Stopped the {kind} in process {pid}");
    }
    Ok(())
}

/// Fails for a process that has ended or is another user's.
fn inspect(pid: Pid) -> io::Result<(PathBuf, Vec<OsString>)> {
    let owned = |bytes: &[u8]| OsString::from_vec(bytes.to_vec());
    let link = fs::read_link(format!("/proc/{pid}/exe"))?;
    // The kernel marks the path of a binary that an upgrade has since replaced.
    let marked = link.as_os_str().as_bytes();
    let binary = owned(marked.strip_suffix(b" (deleted)").unwrap_or(marked));
    let line = fs::read(format!("/proc/{pid}/cmdline"))?;
    Ok((binary.into(), line.split(|&byte| byte == 0).map(owned).collect()))
}
