//! `zurau server` and `zurau server-stop`: a broker's start and end.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use zurau_wire::config::{Settings, environment, properties};

use super::{daemon, links};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  zurau server config/server.properties --override broker.id=2")]
pub struct Args {
    /// The broker's settings, as in Kafka's server.properties
    file: PathBuf,
    /// A setting that takes precedence over the file's and the environment's
    #[arg(long = "override", value_name = "NAME=VALUE")]
    overrides: Vec<String>,
    /// Take settings from variables too, such as broker.id from KAFKA_BROKER_ID
    #[arg(long)]
    from_environment: bool,
    /// Run in the background, and log to server.log in LOG_DIR or in the installation's logs/
    #[arg(long)]
    daemon: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut overrides = Vec::new();
    if args.from_environment {
        let mut given = properties::read(&args.file)?;
        given.extend(args.overrides.iter().filter_map(|text| properties::pair(text).ok()));
        let settings = environment::settings(env::vars_os(), &given)?;
        overrides.extend(settings.iter().map(|(name, value)| format!("{name}={value}")));
    }
    overrides.extend_from_slice(&args.overrides);
    if !args.daemon {
        return zurau_broker::server::run(&args.file, &overrides).await;
    }
    // Settings are checked before detaching, so that a mistake shows in the terminal.
    Settings::load(&args.file, &overrides)?;
    let mut broker = Command::new(env::current_exe()?);
    broker.arg("server").arg(&args.file);
    broker.args(args.overrides.iter().flat_map(|setting| ["--override", setting]));
    broker.args(args.from_environment.then_some("--from-environment"));
    daemon::start(broker, "server.log")
}

pub fn stop() -> anyhow::Result<()> {
    let this_binary = env::current_exe()?;
    daemon::stop("broker", |binary, arguments| {
        binary == this_binary && links::as_zurau(arguments).get(1).is_some_and(|it| it == "server")
    })
}
