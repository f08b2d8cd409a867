//! A hundred producers that each wait until their record is synced: `flush.messages=1`.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::thread;

use anyhow::{Result, ensure};
use itertools::Itertools;
use rustix::event::{PollFd, PollFlags, poll};
use zurau_wire::ids::TopicPartition;

use super::ROUNDS;
use crate::contender::Contender;
use crate::frames::{Acks, Script};
use crate::lab::Lab;
use crate::replay::{self, Players, Tally, Until};
use crate::report::Samples;
use crate::trial::Trial;

const PRODUCERS: usize = 100;

/// Connections that each have one request of one record in flight.
struct Producers {
    partitions: Vec<TopicPartition>,
    scripts: Vec<Script>,
    players: Players,
}

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut lab = trial.lab(1, "log.flush.interval.messages=1\n").await?;
    let mut one = Producers::connect(&mut lab, 1).await?;
    let mut three = Producers::connect(&mut lab, 3).await?;
    let until = Until::elapsed(trial.seconds(1));
    trial.warm_until_steady(20, async || three.round(&lab, until).await).await?;

    let [mut floor, mut on_one, mut on_three] = <[Samples; 3]>::default();
    for _ in 0..ROUNDS {
        trial.pass_turn().await;
        on_one.push(one.round(&lab, until).await?);
        if trial.contender == Contender::Zurau {
            floor.push(thousands(&play_floor(one.scripts.clone(), until, lab.directory()).await?));
        }
        trial.pass_turn().await;
        on_three.push(three.round(&lab, until).await?);
    }
    trial.show("100 producers, one partition", on_one.clone(), "k/s").beats_3_9(10.0);
    if trial.contender == Contender::Zurau {
        trial.show("  the floor", floor.clone(), "k/s");
        trial.show("  share of the floor", on_one.over(&floor).scaled(100.0), "%");
    }
    trial.show("100 producers, three partitions", on_three, "k/s").beats_3_9(10.0);
    Ok(())
}

impl Producers {
    async fn connect(lab: &mut Lab, partitions: u64) -> Result<Self> {
        let partitions = lab.new_topic(partitions).await?;
        let scripts = lab.producers(&partitions, 1, Acks::Leader).into_iter().cycle();
        let scripts = scripts.take(PRODUCERS).map(|it| Script { in_flight: 1, ..it }).collect_vec();
        let mut players = Players::connect(scripts.clone())?;
        // The broker accepts the connections before the first round.
        players.play(Until::requests(1)).await?;
        Ok(Self { partitions, scripts, players })
    }

    async fn round(&mut self, lab: &Lab, until: Until) -> Result<f64> {
        let before = lab.stored(&self.partitions).await?;
        let tally = self.players.play(until).await?;
        let (sent, stored) = (tally.requests, lab.stored(&self.partitions).await? - before);
        ensure!(stored == sent, "{sent} records were acknowledged, and {stored} stored");
        Ok(thousands(&tally))
    }
}

fn thousands(tally: &Tally) -> f64 {
    tally.per_second(tally.requests) / 1000.0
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
