//! Says whether zurau can take over a broker's file and data, and changes nothing.

use std::path::PathBuf;

use anyhow::ensure;

use super::output::say;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  zurau check /etc/kafka/server.properties")]
pub struct Args {
    /// The broker's settings. Run this on its machine, as its user and with its KAFKA_OPTS
    file: PathBuf,
    /// A setting that takes precedence over the file's, as for `zurau server`
    #[arg(long = "override", value_name = "NAME=VALUE")]
    overrides: Vec<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let report = zurau_broker::server::check::run(&args.file, &args.overrides).await?;
    for fact in &report.facts {
        say!("{fact}");
    }
    for obstacle in &report.obstacles {
        say!("Obstacle: {obstacle}");
    }
    ensure!(
        report.obstacles.is_empty(),
        "zurau cannot replace this broker; remove each obstacle, and check again"
    );
    say!("zurau can replace this broker.");
    Ok(())
}
