//! Writing five times the memory that the broker may use, and reading it back from the disk.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::fs::{OFlags, syncfs};

use super::memory_limit::MemoryLimit;
use crate::contender::Contender;
use crate::frames::{Acks, FULL_BATCH, Script};
use crate::lab::{CLIENT, CONNECTIONS, Lab};
use crate::replay::{self, Player, Until};
use crate::report::{Goal, MB, Samples};
use crate::trial::Trial;
use crate::usage;

/// Each broker's limit is this much above the memory that it holds itself.
const PAGE_CACHE: u64 = 300 * MB;
/// Kafka's heap is 1 GiB.
const MOST_FOR_JAVA: u64 = 1200 * MB;
const BYTES: u64 = 5 * (PAGE_CACHE + MOST_FOR_JAVA);
const ROUNDS: usize = 3;

const BETWEEN_TIMED_WRITES: Duration = Duration::from_millis(2);
const FETCH_BYTES: i32 = 1 << 20;
const BATCHES_PER_FETCH: u64 = 64;
/// Large enough that the disk has several requests to work on.
const DIRECT_BYTES: usize = 16 << 20;
const DIRECT_ALIGNMENT: usize = 4096;

/// In MB/s.
struct Rates {
    write: f64,
    read: f64,
}

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let limit = match trial.contender {
        Contender::Zurau => MemoryLimit::new("zurau", PAGE_CACHE)?,
        Contender::Kafka => MemoryLimit::new("kafka", PAGE_CACHE + MOST_FOR_JAVA)?,
    };
    let mut lab = Lab::start_with(trial.contender, 1, "", |plan| {
        plan.program = limit.launcher(&plan.program, &plan.directory)?;
        Ok(())
    })
    .await?;
    let warm_up = async || Ok(round(&mut lab, BYTES / 10).await?.0.write);
    trial.warm_until_steady(12, warm_up).await?;

    let (mut rates, mut latencies, mut floors) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        trial.pass_turn().await;
        if trial.contender == Contender::Zurau {
            floors.push(sequential_rates(lab.directory(), trial.of(BYTES / 2))?);
        }
        limit.set(PAGE_CACHE + (usage::anonymous_mb(lab.pid()?)? * MB as f64) as u64)?;
        let (rate, latency) = round(&mut lab, trial.of(BYTES)).await?;
        rates.push(rate);
        latencies.push(latency);
    }

    show(trial, "writes of 7.5 GB with 0.3 GB of page cache", &rates, &floors, |it| it.write);
    let quantile = |share| Samples::from_iter(latencies.iter().map(|it| it.quantile(share)));
    trial.show("  a write meanwhile, p50", quantile(0.5), "ms");
    trial.show("  p99", quantile(0.99), "ms").beats_3_9(5.0);
    show(trial, "reading them from the disk", &rates, &floors, |it| it.read);
    Ok(())
}

fn show(trial: &mut Trial, what: &str, rates: &[Rates], floors: &[Rates], of: fn(&Rates) -> f64) {
    trial.show(what, Samples::from_iter(rates.iter().map(of)), "MB/s");
    if !floors.is_empty() {
        let shares = rates.iter().zip(floors).map(|(rate, floor)| 100.0 * of(rate) / of(floor));
        trial.show(
            "  the disk's sequential rate",
            Samples::from_iter(floors.iter().map(of)),
            "MB/s",
        );
        trial.show("  share of that", Samples::from_iter(shares), "%").goal(Goal::AtLeast(90.0));
    }
}

/// Fills a new topic as fast as the broker allows, and reads it from its start. The writes count
/// as done when they are synced. Also gives the latencies of one more producer.
async fn round(lab: &mut Lab, bytes: u64) -> Result<(Rates, Samples)> {
    let partitions = lab.new_topic(CONNECTIONS).await?;
    let producers = lab.producers(&partitions, FULL_BATCH, Acks::Leader);
    let sync = || anyhow::Ok(syncfs(File::open(lab.directory())?)?);
    sync()?;
    let (timed, (is_writing, ended)) = (Player::connect(producers[0].clone())?, mpsc::channel());
    let timing = thread::spawn(move || time_writes(timed, &ended));
    let started = Instant::now();
    let written = replay::play(producers, Until::sent(bytes / CONNECTIONS)).await?;
    drop(is_writing);
    sync()?;
    let write = written.sent as f64 / MB as f64 / started.elapsed().as_secs_f64();
    let latencies = timing.join().expect("writing does not panic")?;

    let fetches = written.requests / CONNECTIONS / BATCHES_PER_FETCH;
    let offsets = (0..fetches).map(|fetch| fetch * BATCHES_PER_FETCH * FULL_BATCH);
    let readers = partitions.iter().map(|partition| {
        Script::fetch(lab.address(), lab.versions, CLIENT, partition, offsets.clone(), FETCH_BYTES)
    });
    let read = replay::play(readers, Until::requests(fetches)).await?;
    ensure!(read.received > written.sent / 100 * 97, "only {} bytes were served", read.received);
    lab.delete_topic(&partitions[0].topic).await?;
    Ok((Rates { write, read: read.received_mb_per_second() }, latencies))
}

/// Writes at a fixed rate until `ended` is closed. Each latency counts from when its write was
/// due, so a stall delays all that follow it.
fn time_writes(mut player: Player, ended: &Receiver<()>) -> Result<Samples> {
    let (mut due, mut latencies) = (Instant::now(), Samples::default());
    loop {
        player.ask()?;
        latencies.push_millis(due.elapsed());
        due += BETWEEN_TIMED_WRITES;
        let early = due.saturating_duration_since(Instant::now());
        if ended.recv_timeout(early) == Err(RecvTimeoutError::Disconnected) {
            break;
        }
    }
    // The writes that are still due have waited at least until now.
    while let Some(waited) = Instant::now().checked_duration_since(due) {
        latencies.push_millis(waited);
        due += BETWEEN_TIMED_WRITES;
    }
    Ok(latencies)
}

/// Writes one file, syncs it and reads it. This bypasses the page cache, which would slow it down.
fn sequential_rates(directory: &Path, bytes: u64) -> Result<Rates> {
    let (path, direct) = (directory.join("sequential"), OFlags::DIRECT.bits().cast_signed());
    let mut file =
        File::options().read(true).write(true).create_new(true).custom_flags(direct).open(&path)?;
    let mut memory = vec![0; DIRECT_BYTES + DIRECT_ALIGNMENT];
    fastrand::fill(&mut memory);
    let start = memory.as_ptr().align_offset(DIRECT_ALIGNMENT);
    let (chunk, chunks) = (&mut memory[start..][..DIRECT_BYTES], bytes / DIRECT_BYTES as u64);
    let mb = (chunks * DIRECT_BYTES as u64) as f64 / MB as f64;

    syncfs(&file)?;
    let started = Instant::now();
    (0..chunks).try_for_each(|_| file.write_all(chunk))?;
    file.sync_all()?;
    let write = mb / started.elapsed().as_secs_f64();
    file.rewind()?;
    let started = Instant::now();
    (0..chunks).try_for_each(|_| file.read_exact(chunk))?;
    let read = mb / started.elapsed().as_secs_f64();
    fs::remove_file(path)?;
    Ok(Rates { write, read })
}
