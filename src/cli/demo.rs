//! `zurau demo`: a cluster on this machine, narrated until it is interrupted.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::Context;
use itertools::Itertools;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::options::say;
use crate::demo::{CLASSROOM, KAFKA_PORT, LocalCluster, Narrator, Plan};

const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = "Example:\n  zurau demo --brokers 5 --port 0 --dir ./cluster")]
pub struct Args {
    /// How many brokers to start
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=100))]
    brokers: u16,
    /// Keep settings, logs and data here, and take over what an earlier demo left
    /// [default: a temporary directory, removed at the end]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Broker 1's port, which the others follow; 0 picks free ports for everything
    #[arg(long, value_name = "FIRST", default_value_t = KAFKA_PORT)]
    port: u16,
    /// Use this running ZooKeeper, as HOST:PORT[/CHROOT], instead of starting one
    #[arg(long, value_name = "CONNECT")]
    zookeeper: Option<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let temporary = args.dir.is_none();
    let fresh_directory = || env::temp_dir().join(format!("zurau-demo-{:08x}", fastrand::u32(..)));
    let plan = Plan {
        program: env::current_exe()?,
        directory: args.dir.unwrap_or_else(fresh_directory),
        brokers: args.brokers,
        first_port: args.port,
        zookeeper: args.zookeeper,
        settings: CLASSROOM.to_owned(),
    };
    let outcome = show(&plan).await;
    if temporary && outcome.is_ok() {
        let directory = &plan.directory;
        fs::remove_dir_all(directory).with_context(|| format!("Cannot remove {directory:?}"))?;
    } else if temporary {
        // Logs stay, for the error names them; a directory without any goes.
        let _ = fs::remove_dir(&plan.directory);
    }
    outcome
}

async fn show(plan: &Plan) -> anyhow::Result<()> {
    let mut interruptions = Interruptions::new()?;
    say!("Starting a cluster in {}", plan.directory.display());
    let mut cluster = tokio::select! {
        biased;
        started = LocalCluster::start(plan) => started?,
        () = interruptions.next() => return Ok(()),
    };
    let outcome = tokio::select! {
        failure = narrate(&mut cluster) => failure,
        () = interruptions.next() => tell("Stopping the cluster"),
    };
    // A second interruption drops the cluster, which kills it.
    tokio::select! {
        () = cluster.stop() => {}
        () = interruptions.next() => {}
    }
    outcome
}

async fn narrate(cluster: &mut LocalCluster) -> anyhow::Result<()> {
    let mut narrator = Narrator::new(cluster.zookeeper().clone()).await?;
    introduce(cluster).await?;
    loop {
        tokio::select! {
            exit = cluster.next_exit() => tell(exit)?,
            news = narrator.news() => match news {
                Ok(news) => news.into_iter().try_for_each(tell)?,
                Err(error) => {
                    tell(format!("Cannot see the cluster: {error}"))?;
                    tokio::time::sleep(LOOK_AGAIN_AFTER).await;
                }
            },
        }
    }
}

async fn introduce(cluster: &LocalCluster) -> anyhow::Result<()> {
    let controller = cluster.zookeeper().controller().await?.map(|controller| controller.broker);

    say!("\nbootstrap.servers={}", cluster.bootstrap().iter().join(","));
    say!("zookeeper.connect={}\n", cluster.zookeeper_connect());
    for broker in &cluster.brokers {
        let role = if Some(broker.id) == controller { ", the controller" } else { "" };
        let pid = broker.process.pid().unwrap_or_default();
        say!("broker {}: pid {pid}, {}{role}", broker.id, broker.address());
    }

    let zurau = shell_word(Path::new(&env::args_os().next().unwrap_or_default()));
    let survivor = cluster.brokers.iter().find(|broker| Some(broker.id) != controller);
    let victim = survivor.and(cluster.brokers.iter().find(|broker| Some(broker.id) == controller));
    let server = survivor.unwrap_or(&cluster.brokers[0]).address();
    let place = format!("--bootstrap-server {server} --topic orders");
    let copies = cluster.brokers.len().min(3);
    say!("\nTry these in another terminal:");
    say!("  {zurau} topics {place} --create --partitions 3 --replication-factor {copies}");
    say!("  seq 5 | {zurau} console-producer {place} --request-required-acks all");
    if let Some(victim) = victim {
        say!("  kill -9 {}", victim.process.pid().unwrap_or_default());
    }
    say!("  {zurau} console-consumer {place} --from-beginning --max-messages 5");
    if let Some(victim) = victim {
        say!("  {zurau} server {}", shell_word(&victim.settings_file()));
    }
    say!("\nCtrl-C stops the cluster.\n");
    Ok(())
}

fn tell(sentence: impl Display) -> anyhow::Result<()> {
    say!("{}  {sentence}", jiff::ZonedDateTime::now().strftime("%H:%M:%S%.3f"));
    Ok(())
}

fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    let plain = text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    if plain { text.into_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// Ctrl-C or SIGTERM.
struct Interruptions([Signal; 2]);

impl Interruptions {
    fn new() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn next(&mut self) {
        futures_util::future::select_all(self.0.iter_mut().map(|it| Box::pin(it.recv()))).await;
    }
}
