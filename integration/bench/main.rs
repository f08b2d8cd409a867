//! The benchmark: `make bench [ARGS="SUBJECT... --quick"]`. docs/performance.md has the method.

mod floor;
mod lab;
mod replay;
mod report;
mod subjects;
mod usage;

use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::subjects::Subject;

/// Measures zurau on this machine, and prints each figure beside its goal.
#[derive(Parser)]
struct Args {
    /// What to measure [default: everything]
    subjects: Vec<Subject>,
    /// Use a twentieth of the data and time, to try the benchmark itself
    #[arg(long)]
    quick: bool,
}

/// Shrinks amounts of data and time for a quick run.
#[derive(Clone, Copy)]
pub struct Scale(u64);

impl Scale {
    pub fn of(self, full: u64) -> u64 {
        full / self.0
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let open_files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files })?;

    let scale = Scale(if args.quick { 20 } else { 1 });
    if args.quick || cfg!(debug_assertions) {
        println!("This is a quick run or a debug build: its figures say nothing about the goals.");
    }
    let everything = Subject::value_variants();
    let mut failed = Vec::new();
    for subject in if args.subjects.is_empty() { everything } else { &args.subjects } {
        println!("\n{subject:?}");
        tokio::select! {
            outcome = subject.measure(scale) => if let Err(error) = outcome {
                eprintln!("  failed: {error:#}");
                failed.push(subject);
            },
            _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted"),
        }
    }
    anyhow::ensure!(failed.is_empty(), "could not measure {failed:?}");
    Ok(())
}
