//! Latency at a fixed offered rate, while logs are synced, segments roll and a consumer reads
//! from the disk.

use std::fs::{self, File};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::fs::{Advice, fadvise};

use super::fetch::fill_for_readers;
use super::pace::{Latencies, Pace};
use crate::frames::{Acks, FULL_BATCH};
use crate::replay::{self, Player, Until};
use crate::report::MB;
use crate::trial::Trial;

/// A segment rolls every second, and either broker then syncs it in the background.
const SETTINGS: &str = "log.segment.bytes=33554432\n";
/// 2,000 batches of 16 KB a second.
const BETWEEN_WRITES: Duration = Duration::from_micros(500);
/// 100 MB a second.
const BETWEEN_READS: Duration = Duration::from_millis(10);
const ROUNDS: u64 = 8;
const SECONDS: u64 = 20;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, SETTINGS).await?;
    let (cold, hot) = (lab.new_topic(1).await?, lab.new_topic(1).await?);
    let reader = fill_for_readers(&lab, &cold, trial.of(2100 * MB)).await?.remove(0);
    let singles = lab.producers(&hot, 1, Acks::Leader);
    replay::play(singles.into_iter().chain([reader.clone()]), Until::elapsed(trial.warm_up(10)))
        .await?;
    evict(&lab.cluster.brokers[0].log_dir().join(cold[0].to_string()))?;

    // The reader goes on from round to round, and so meets no page twice.
    let mut reader = Player::connect(reader)?;
    let mut writer = Player::connect(lab.producers(&hot, FULL_BATCH, Acks::Leader).remove(0))?;
    let (mut writes, mut reads) = (Latencies::default(), Latencies::default());
    let time = trial.seconds(SECONDS) / ROUNDS as u32;
    for _ in 0..ROUNDS {
        trial.pass_turn().await;
        lab.warm_page_cache(trial.of(2700 * MB / ROUNDS))?;
        // The disk must not be busy with what the other contender wrote.
        rustix::fs::sync();
        thread::scope(|scope| {
            let reading = scope.spawn(|| at_fixed_rate(&mut reader, BETWEEN_READS, time));
            writes.add_round(at_fixed_rate(&mut writer, BETWEEN_WRITES, time)?);
            reads.add_round(reading.join().expect("reading does not panic")?);
            anyhow::Ok(())
        })?;
    }
    trial.show("writes at 32 MB/s, p50", writes.p50(), "ms");
    trial.show("  p99", writes.of_all(0.99), "ms");
    trial.show("  p99.9", writes.of_all(0.999), "ms");
    trial.show("cold reads at 100 MB/s meanwhile, p50", reads.p50(), "ms");
    Ok(())
}

fn at_fixed_rate(player: &mut Player, interval: Duration, time: Duration) -> Result<Vec<f64>> {
    let pace = Pace { first: Instant::now(), interval };
    let latency = |nth| {
        pace.wait_for(nth);
        player.ask().map(|_| pace.millis_since(nth))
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
