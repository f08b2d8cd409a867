//! The command line: a file per tool.

// These macros panic on a closed pipe. The module `output` has the ones to use.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod admin;
mod bootstrap;
mod check;
mod class;
mod console;
mod demo;
mod fault;
mod input;
mod lesson;
mod output;
mod records;
mod server;
mod topic_names;
mod usage;

use std::io;
use std::process::ExitCode;

use clap::CommandFactory;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::output::{ignore_closed_pipe, say_error};
use crate::console::Language;

/// A message broker that is Apache Kafka 2.4.1 in ZooKeeper mode, with Kafka's tools.
///
/// Called through a link named kafka-topics.sh or kafka-topics (and so on), it is that tool.
#[derive(clap::Parser)]
#[command(name = "zurau", bin_name = "zurau", version, propagate_version = true)]
#[command(mut_subcommands = usage::add_zookeeper_tls_flag)]
enum Command {
    /// Run a broker
    Server(server::Args),
    /// Stop the brokers that run from this binary, and wait until they have ended
    #[command(after_help = "Example:\n  zurau server-stop")]
    ServerStop,
    /// Say whether zurau can replace the Kafka broker that has these settings; changes nothing
    Check(check::Args),
    /// Run the ZooKeeper that is installed on this machine
    ZookeeperServer(server::ZookeeperArgs),
    /// Stop the ZooKeepers that zookeeper-server started from this binary
    #[command(after_help = "Example:\n  zurau zookeeper-server-stop")]
    ZookeeperServerStop,
    /// Start ZooKeeper and a few brokers on this machine, and narrate what they do
    Demo(demo::Args),
    /// Give a lesson on a cluster of its own, or list the lessons
    Lesson(lesson::Args),
    /// Serve the web console for a running cluster
    Console(console::Args),
    #[command(flatten)]
    Admin(admin::Tool),
    #[command(flatten)]
    Records(records::Tool),
    /// Print a script that completes zurau's commands and flags in a shell
    #[command(after_help = "Example:\n  source <(zurau completions bash)")]
    Completions { shell: clap_complete::Shell },
}

/// Runs the command that the process was called as.
pub fn main() -> ExitCode {
    let arguments = usage::as_zurau(std::env::args_os().collect());
    let (command, matches) = match usage::parse(arguments) {
        Ok(parsed) => parsed,
        Err(exit_code) => return exit_code,
    };
    match ignore_closed_pipe(usage::apply_zookeeper_tls(&matches).and_then(|()| run(command))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            say_error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    if !matches!(command, Command::Server(_)) {
        warn_on_standard_error(&command);
    }
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Server(args) => server::run(args).await,
            Command::ServerStop => server::stop(),
            Command::Check(args) => check::run(args).await,
            Command::ZookeeperServer(args) => server::run_zookeeper(&args),
            Command::ZookeeperServerStop => server::stop_zookeeper(),
            Command::Demo(args) => translated(args.lang, demo::run(args).await),
            Command::Lesson(args) => translated(args.lang, lesson::run(args).await),
            Command::Console(args) => translated(args.lang, console::run(args).await),
            Command::Admin(tool) => tool.run().await,
            Command::Records(tool) => tool.run().await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Command::command(), "zurau", &mut script);
                Ok(io::Write::write_all(&mut io::stdout(), &script)?)
            }
        }
    });
    // A read of standard input or a name lookup may block for ever; nothing waits for them.
    runtime.shutdown_background();
    outcome
}

fn translated(language: Language, outcome: anyhow::Result<()>) -> anyhow::Result<()> {
    let translate = |error| anyhow::Error::msg(language.error(&format!("{error:#}")));
    ignore_closed_pipe(outcome).map_err(translate)
}

fn warn_on_standard_error(command: &Command) {
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).without_time();
    let mut ours = Targets::new().with_target("zurau", Level::WARN);
    if matches!(command, Command::Demo(_) | Command::Lesson(_)) {
        // These lose ZooKeeper on purpose, and tell of it in the reader's language.
        ours = ours.with_target("zurau_zk::session", Level::ERROR);
    }
    tracing_subscriber::registry().with(lines.with_target(false)).with(ours).init();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_of_every_tool_are_consistent() {
        Command::command().debug_assert();
    }
}
