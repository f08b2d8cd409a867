//! `zurau server`: runs a broker.

use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  zurau server config/server.properties --override broker.id=2")]
pub struct Args {
    /// The broker's settings, as in Kafka's server.properties
    file: PathBuf,
    /// A setting that takes precedence over the file's
    #[arg(long = "override", value_name = "NAME=VALUE")]
    overrides: Vec<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    crate::server::run(&args.file, &args.overrides).await
}
