//! The benchmark: `make bench [ARGS="SUBJECT... --quick"]`. docs/performance.md has the method.

mod contender;
mod floor;
mod frames;
mod lab;
mod replay;
mod report;
mod serving;
mod subjects;
mod tls;
mod trial;
mod usage;

use std::time::Instant;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::contender::{Contender, Peer};
use crate::subjects::Subject;
use crate::trial::{Trial, Turns};

/// Measures zurau on this machine, beside the Kafka 2.4 or 3.9 in KAFKA_HOME if that is set.
#[derive(Parser)]
struct Args {
    /// What to measure [default: everything]
    subjects: Vec<Subject>,
    /// Use a twentieth of the data and time, to try the benchmark itself
    #[arg(long)]
    quick: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let open_files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files })?;

    if args.quick || cfg!(debug_assertions) {
        println!("This is a quick run or a debug build: its figures say nothing about the goals.");
    }
    let peer = Peer::find()?;
    let turns = Turns::default();
    let mut trials =
        [Contender::Zurau, Contender::Kafka].map(|it| Trial::new(it, args.quick, turns.clone()));
    let everything = Subject::value_variants();
    let mut failed = Vec::new();
    for &subject in if args.subjects.is_empty() { everything } else { &args.subjects } {
        println!("\n{subject:?}");
        tokio::select! {
            outcome = compare(subject, peer, &mut trials) => if let Err(error) = outcome {
                eprintln!("  failed: {error:#}");
                failed.push(subject);
            },
            _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted"),
        }
    }
    anyhow::ensure!(failed.is_empty(), "could not measure {failed:?}");
    Ok(())
}

/// Prints what was measured, also if a failure cut that short.
async fn compare(subject: Subject, peer: Option<Peer>, trials: &mut [Trial; 2]) -> Result<()> {
    let (started, [ours, theirs]) = (Instant::now(), trials);
    if !subject.shares_a_broker() {
        (ours.shared, theirs.shared) = (None, None);
    }
    let peer = peer.filter(|_| subject.is_compared());
    let (our_outcome, their_outcome) = tokio::join!(take_part(subject, ours), async {
        let Some(peer) = peer else { return Ok(()) };
        take_part(subject, theirs).await.context(peer.name())
    });
    report::print(&ours.take_rows(), peer, &theirs.take_rows());
    println!("  took {} s", started.elapsed().as_secs());
    our_outcome.and(their_outcome)
}

async fn take_part(subject: Subject, trial: &mut Trial) -> Result<()> {
    trial.pass_turn().await;
    let outcome = Box::pin(subject.measure(trial)).await;
    trial.end_turn();
    outcome
}
