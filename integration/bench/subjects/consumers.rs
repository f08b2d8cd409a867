//! What consumers cost the broker: a hundred at the end of a partition, and three under TLS.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use openssl::ssl::SslAcceptor;
use zurau_wire::ids::TopicPartition;

use super::SharedBroker;
use super::caller::read_frame;
use super::fetch::fill_for_readers;
use super::load::MANY_ROUNDS;
use super::tailing::{Round, Shape, Tailing};
use crate::contender::Contender;
use crate::frames::{FULL_BATCH, Script};
use crate::lab::{CONNECTIONS, Lab};
use crate::replay::{Players, Until};
use crate::report::{GB, MB, Samples};
use crate::trial::Trial;
use crate::{tls, usage};

/// Slow enough for either broker to answer every consumer between two batches. One that fell
/// behind would send several batches in each answer, and seem the cheaper for it.
const AT_THE_TAIL: Shape =
    Shape { consumers: 100, records_per_batch: FULL_BATCH, interval: Duration::from_millis(20) };

/// The floor answers each fetch with this many pieces, which make a megabyte.
const PIECES: usize = 8;
const PIECE_BYTES: usize = 128 << 10;
/// Zeros before the records, so that any error code reads as none.
const ANSWER_HEAD: [u8; 64] = [0; 64];

pub async fn measure(trial: &mut Trial) -> Result<()> {
    let mut shared = SharedBroker::take(trial).await?;
    let SharedBroker { lab, tls: (address, trust) } = &mut shared;
    at_the_tail(trial, lab).await?;

    let partitions = lab.new_topic(CONNECTIONS).await?;
    let mut readers = fill_for_readers(lab, &partitions, trial.of(GB / 2)).await?;
    for reader in &mut readers {
        (reader.address, reader.tls) = (address.clone(), Some(trust.clone()));
    }
    // Sync now, or the kernel would write the data out in the middle of a round.
    rustix::fs::sync();
    under_tls(trial, lab, &readers, &partitions).await?;
    lab.delete_topic(&partitions[0].topic).await?;
    trial.shared = Some(shared);
    Ok(())
}

async fn at_the_tail(trial: &mut Trial, lab: &mut Lab) -> Result<()> {
    let mut load = Tailing::start(lab, AT_THE_TAIL).await?;
    load.warm_up(trial, 25).await?;
    let micros = |round: Round| round.cpu_seconds * 1e6 / round.latencies.len() as f64;
    let (mut cpu, mut floor) = (Samples::default(), Samples::default());
    let with_floor = trial.contender == Contender::Zurau;
    for _ in 0..MANY_ROUNDS {
        trial.pass_turn().await;
        if with_floor {
            floor.push(micros(load.floor_round(lab, trial.seconds(1))?));
        }
        cpu.push(micros(load.round(lab, trial.seconds(1))?));
    }
    trial.show("100 at the tail, CPU per 16 KB batch and consumer", cpu, "µs").beats_3_9(2.0);
    if with_floor {
        trial.show("  the floor", floor, "µs");
    }
    load.delete(lab).await
}

async fn under_tls(
    trial: &mut Trial,
    lab: &Lab,
    readers: &[Script],
    partitions: &[TopicPartition],
) -> Result<()> {
    let until = Until::elapsed(trial.seconds(1) / 2);
    let mut players = Players::connect(readers.to_vec())?;
    let mut play = async || players.play(until).await;
    trial.warm_until_steady(20, async || Ok(play().await?.received_mb_per_second())).await?;

    let [mut rates, mut cpu, mut floor] = <[Samples; 3]>::default();
    let with_floor = trial.contender == Contender::Zurau;
    for _ in 0..MANY_ROUNDS {
        trial.pass_turn().await;
        if with_floor {
            floor.push(floor_cpu_per_gb(lab, readers.to_vec(), partitions, until).await?);
        }
        let cpu_before = lab.cpu_seconds()?;
        let tally = play().await?;
        ensure!(tally.received > tally.requests * MB, "the answers hold too few records");
        cpu.push((lab.cpu_seconds()? - cpu_before) * GB as f64 / tally.received as f64);
        rates.push(tally.received_mb_per_second());
    }
    trial.show("under TLS, 1 MB at a time from the page cache", rates, "MB/s");
    trial.show("  broker CPU", cpu, "s/GB").beats_3_9(2.0);
    if with_floor {
        trial.show("  the floor", floor, "s/GB");
    }
    Ok(())
}

/// The floor is a thread for each connection that reads the broker's segment and encrypts it.
async fn floor_cpu_per_gb(
    lab: &Lab,
    mut readers: Vec<Script>,
    partitions: &[TopicPartition],
    until: Until,
) -> Result<f64> {
    let acceptor = tls::acceptor(lab.directory())?;
    let mut servers = Vec::new();
    for (reader, partition) in readers.iter_mut().zip(partitions) {
        let (listener, acceptor) = (TcpListener::bind("127.0.0.1:0")?, acceptor.clone());
        reader.address = listener.local_addr()?.to_string().parse()?;
        let folder = lab.cluster.brokers[0].log_dir().join(partition.to_string());
        let segment = File::open(folder.join(format!("{:020}.log", 0)))?;
        servers.push(thread::spawn(move || serve(listener.accept()?.0, &acceptor, &segment)));
    }
    let tally = Players::connect(readers)?.play(until).await?;
    let cpu = servers.into_iter().map(|server| server.join().expect("serving does not panic"));
    Ok(cpu.sum::<Result<f64>>()? * GB as f64 / tally.received as f64)
}

/// Returns the CPU that it took after the handshake, once the client has gone.
fn serve(socket: TcpStream, acceptor: &SslAcceptor, segment: &File) -> Result<f64> {
    socket.set_nodelay(true)?;
    let mut stream = acceptor.accept(Buffered(BufWriter::with_capacity(PIECE_BYTES, socket)))?;
    let handshake_cpu = usage::thread_cpu_seconds()?;
    let last_piece = segment.metadata()?.len() - PIECE_BYTES as u64;
    let mut positions = (0..last_piece).step_by(PIECE_BYTES).cycle();
    let (mut request, mut piece) = (Vec::new(), vec![0; PIECE_BYTES]);
    let size = (ANSWER_HEAD.len() + PIECES * PIECE_BYTES) as u32;
    // The client closes its socket without the farewell of TLS, which reads as an error.
    while read_frame(&mut stream, &mut request).unwrap_or(false) {
        stream.write_all(&[&size.to_be_bytes()[..], &ANSWER_HEAD].concat())?;
        for position in positions.by_ref().take(PIECES) {
            segment.read_exact_at(&mut piece, position)?;
            stream.write_all(&piece)?;
        }
        stream.flush()?;
    }
    Ok(usage::thread_cpu_seconds()? - handshake_cpu)
}

/// Lets several records of TLS share a system call.
#[derive(Debug)]
struct Buffered(BufWriter<TcpStream>);

impl Read for Buffered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.get_mut().read(buffer)
    }
}

impl Write for Buffered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
