//! What a process costs, as the kernel accounts for it.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::report::MB;

const SAMPLE_MEMORY_EVERY: Duration = Duration::from_millis(10);

/// User and system time of all threads, in seconds.
pub fn cpu_seconds(pid: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, after_name) = stat.rsplit_once(") ").context("no name in stat")?;
    let user_and_system = after_name.split(' ').skip(11).take(2);
    let ticks: f64 = user_and_system.map(str::parse::<f64>).sum::<Result<_, _>>()?;
    Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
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
