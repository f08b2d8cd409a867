//! What a process costs, as the kernel accounts for it.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};

use crate::report::MB;

const SAMPLE_MEMORY_EVERY: Duration = Duration::from_millis(10);

/// User and system time of all threads, also of those that have ended.
#[allow(unsafe_code)]
pub fn cpu_seconds(pid: u32) -> Result<f64> {
    let mut clock = 0;
    // SAFETY: the call writes only to `clock`.
    let failure = unsafe { libc::clock_getcpuclockid(pid.cast_signed(), &raw mut clock) };
    ensure!(failure == 0, "process {pid} has ended");
    seconds_on(clock)
}

/// User and system time of the calling thread.
pub fn thread_cpu_seconds() -> Result<f64> {
    seconds_on(libc::CLOCK_THREAD_CPUTIME_ID)
}

#[allow(unsafe_code)]
fn seconds_on(clock: libc::clockid_t) -> Result<f64> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to `time`.
    let failure = unsafe { libc::clock_gettime(clock, &raw mut time) };
    ensure!(failure == 0, io::Error::last_os_error());
    Ok(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}

/// The CPU time that the JVMs among this process's children have spent on compiling.
pub fn compiling_seconds() -> f64 {
    let parent = std::process::id().to_string();
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let children = entries(Path::new("/proc"))
        .filter(|process| stat(&process.path()).is_some_and(|(_, fields)| fields[1] == parent));
    let threads = children.flat_map(|child| entries(&child.path().join("task")));
    let compilers =
        threads.filter_map(|it| stat(&it.path())).filter(|(name, _)| name.contains(" Compiler"));
    let user_and_system = compilers.flat_map(|(_, fields)| fields.into_iter().skip(11).take(2));
    let ticks: f64 = user_and_system.flat_map(|ticks| ticks.parse::<f64>()).sum();
    ticks / rustix::param::clock_ticks_per_second() as f64
}

/// A task's id and name, and the fields after them, unless it has ended.
fn stat(task: &Path) -> Option<(String, Vec<String>)> {
    let stat = fs::read_to_string(task.join("stat")).ok()?;
    let (name, fields) = stat.rsplit_once(") ")?;
    Some((name.to_owned(), fields.split(' ').map(str::to_owned).collect()))
}

/// Resident memory that no file backs, in MB.
pub fn anonymous_mb(pid: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
    let kibibytes: f64 = line.context("no RssAnon")?.trim_end_matches("kB").trim().parse()?;
    Ok(kibibytes * 1024.0 / MB as f64)
}

/// The result of `work`, and the most anonymous memory that the process held meanwhile.
pub async fn peak_mb_during<T>(
    pid: u32,
    work: impl Future<Output = Result<T>>,
) -> Result<(T, f64)> {
    let mut work = std::pin::pin!(work);
    let mut peak = 0f64;
    loop {
        let finished = tokio::time::timeout(SAMPLE_MEMORY_EVERY, &mut work).await;
        peak = peak.max(anonymous_mb(pid)?);
        if let Ok(result) = finished {
            return Ok((result?, peak));
        }
    }
}
