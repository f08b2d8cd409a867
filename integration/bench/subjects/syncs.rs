//! A hundred producers that each wait until their record is synced: `flush.messages=1`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::thread;

use anyhow::{Result, ensure};
use itertools::Itertools;
use rustix::event::{PollFd, PollFlags, poll};
use zurau_wire::record::Compression;

use super::ROUNDS;
use crate::contender::Contender;
use crate::frames::{self, Acks, Script};
use crate::lab::{CONNECTIONS, Lab};
use crate::replay::{self, Tally, Until};
use crate::report::Samples;
use crate::trial::Trial;

const PRODUCERS: usize = 100;

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, "log.flush.interval.messages=1\n").await?;
    let (one, several) = (lab.new_topic(1).await?, lab.new_topic(CONNECTIONS).await?);
    let [one, several] = [one, several].map(|partitions| {
        let scripts = lab.producers(&partitions, 1, Acks::Leader).into_iter().cycle();
        scripts.take(PRODUCERS).map(|script| Script { in_flight: 1, ..script }).collect_vec()
    });
    let until = Until::elapsed(trial.seconds(1));
    trial.warm_until_steady(15, async || round(&lab, &one, until).await).await?;

    let [mut floor, mut share, mut on_one, mut on_several] = <[Samples; 4]>::default();
    for _ in 0..ROUNDS {
        trial.pass_turn().await;
        let rate = round(&lab, &one, until).await?;
        on_one.push(rate);
        if trial.contender == Contender::Zurau {
            let best = thousands(&play_floor(one.clone(), until, lab.directory()).await?);
            floor.push(best);
            share.push(100.0 * rate / best);
        }
        trial.pass_turn().await;
        on_several.push(round(&lab, &several, until).await?);
    }
    trial.show("100 producers, one partition", on_one, "k/s").beats_3_9(10.0);
    if trial.contender == Contender::Zurau {
        trial.show("  the floor", floor, "k/s");
        trial.show("  share of the floor", share, "%");
    }
    trial.show("100 producers, three partitions", on_several, "k/s").beats_3_9(10.0);
    Ok(())
}

fn thousands(tally: &Tally) -> f64 {
    tally.per_second(tally.requests) / 1000.0
}

async fn round(lab: &Lab, producers: &[Script], until: Until) -> Result<f64> {
    let before = stored_bytes(lab)?;
    let tally = replay::play(producers.to_vec(), until).await?;
    let expected = tally.requests * frames::random_batch(1, Compression::None).len() as u64;
    let stored = stored_bytes(lab)? - before;
    ensure!(stored == expected, "{expected} bytes were acknowledged, and {stored} stored");
    Ok(thousands(&tally))
}

fn stored_bytes(lab: &Lab) -> Result<u64> {
    let entries = fs::read_dir(lab.cluster.brokers[0].log_dir())?.flatten();
    let files = entries.flat_map(|entry| fs::read_dir(entry.path())).flatten().flatten();
    let segments = files.filter(|file| file.path().extension() == Some("log".as_ref()));
    segments.map(|file| Ok(file.metadata()?.len())).sum()
}

async fn play_floor(mut producers: Vec<Script>, until: Until, directory: &Path) -> Result<Tally> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    for producer in &mut producers {
        producer.address = listener.local_addr()?.to_string().parse()?;
    }
    let (file, frame_bytes) = (tempfile::tempfile_in(directory)?, producers[0].frames[0].len());
    let floor = thread::spawn(move || store_in_groups(&listener, file, frame_bytes));
    let tally = replay::play(producers, until).await?;
    floor.join().expect("the floor does not panic")?;
    Ok(tally)
}

/// Takes the requests that have arrived, writes and syncs them together, and answers each. Ends
/// when a producer leaves.
fn store_in_groups(listener: &TcpListener, mut file: File, frame_bytes: usize) -> Result<()> {
    // Of about the size of Produce's response, and all zeros where that has its error code.
    let answer = [&60u32.to_be_bytes()[..], &[0; 60]].concat();
    let sockets: Vec<TcpStream> = listener.incoming().take(PRODUCERS).try_collect()?;
    sockets.iter().try_for_each(|socket| socket.set_nodelay(true))?;
    let mut watched = sockets.iter().map(|socket| PollFd::new(socket, PollFlags::IN)).collect_vec();
    let mut group = vec![0; PRODUCERS * frame_bytes];
    loop {
        poll(&mut watched, None)?;
        let ready = sockets.iter().zip(&watched).filter(|(_, it)| !it.revents().is_empty());
        let ready = ready.map(|(socket, _)| socket).collect_vec();
        for (mut socket, frame) in ready.iter().copied().zip(group.chunks_mut(frame_bytes)) {
            if socket.read_exact(frame).is_err() {
                return Ok(());
            }
        }
        file.write_all(&group[..ready.len() * frame_bytes])?;
        file.sync_data()?;
        ready.into_iter().try_for_each(|mut socket| socket.write_all(&answer))?;
    }
}
