//! Latency at a fixed offered rate, while logs are synced, segments roll and a consumer reads
//! from the disk.

use std::fs::{self, File};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::fs::{Advice, fadvise};

use super::fetch::fill_for_readers;
use crate::frames::{Acks, FULL_BATCH, Script};
use crate::replay::{self, Player, Until};
use crate::report::{GB, MB, Samples};
use crate::trial::Trial;

/// A segment rolls every second, and either broker then syncs it in the background.
const SETTINGS: &str = "log.segment.bytes=33554432\n";
/// 2,000 batches of 16 KB a second.
const BETWEEN_WRITES: Duration = Duration::from_micros(500);
/// 100 MB a second.
const BETWEEN_READS: Duration = Duration::from_millis(10);

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, SETTINGS).await?;
    let (cold, hot) = (lab.new_topic(1).await?, lab.new_topic(1).await?);
    let reader = fill_for_readers(&lab, &cold, trial.of(2 * GB)).await?.remove(0);
    let writer = lab.producers(&hot, FULL_BATCH, Acks::Leader).remove(0);
    let singles = lab.producers(&hot, 1, Acks::Leader);
    replay::play(singles.into_iter().chain([reader.clone()]), Until::elapsed(trial.warm_up(10)))
        .await?;
    evict(&lab.cluster.brokers[0].log_dir().join(cold[0].to_string()))?;
    lab.warm_page_cache(trial.of(2700 * MB))?;

    let time = trial.seconds(20);
    let reading = thread::spawn(move || at_fixed_rate(reader, BETWEEN_READS, time));
    let writes = at_fixed_rate(writer, BETWEEN_WRITES, time)?;
    let reads = reading.join().expect("reading does not panic")?;
    for (what, share) in [("writes at 32 MB/s, p50", 0.5), ("  p99", 0.99), ("  p99.9", 0.999)] {
        trial.show(what, writes.quantile(share), "ms");
    }
    trial.show("cold reads at 100 MB/s meanwhile, p50", reads.median(), "ms");
    Ok(())
}

/// Each latency counts from when its request was due, so a stall delays all that follow it.
fn at_fixed_rate(script: Script, interval: Duration, time: Duration) -> Result<Samples> {
    let mut player = Player::connect(script)?;
    let started = Instant::now();
    let latency = |nth| {
        let due = started + interval * nth;
        thread::sleep(due.saturating_duration_since(Instant::now()));
        player.ask().map(|_| due.elapsed().as_secs_f64() * 1000.0)
    };
    (0..time.div_duration_f64(interval) as u32).map(latency).collect()
}

/// Takes a folder's files out of the page cache.
fn evict(folder: &Path) -> Result<()> {
    rustix::fs::sync();
    for entry in fs::read_dir(folder)? {
        fadvise(File::open(entry?.path())?, 0, None, Advice::DontNeed)?;
    }
    Ok(())
}
