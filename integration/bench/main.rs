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

use anyhow::Result;
use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::contender::Contender;
use crate::subjects::Subject;
use crate::trial::Trial;

/// Measures zurau on this machine, beside the Kafka 2.4.1 that KAFKA_HOME names if it is set.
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
    let everything = Subject::value_variants();
    let mut failed = Vec::new();
    for &subject in if args.subjects.is_empty() { everything } else { &args.subjects } {
        println!("\n{subject:?}");
        tokio::select! {
            outcome = compare(subject, args.quick) => if let Err(error) = outcome {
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
async fn compare(subject: Subject, quick: bool) -> Result<()> {
    let mut ours = Trial::new(Contender::Zurau, quick);
    let kafka = Contender::kafka().filter(|_| subject.is_compared());
    let mut theirs = kafka.map(|kafka| Trial::new(kafka, quick));
    let both = async {
        subject.measure(&mut ours).await?;
        match &mut theirs {
            Some(theirs) => subject.measure(theirs).await,
            None => Ok(()),
        }
    };
    let outcome = both.await;
    report::print(ours.rows(), theirs.as_ref().map_or(&[], Trial::rows));
    outcome
}
