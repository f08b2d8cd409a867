//! A broker process: start-up, serving, and shutdown.

mod addresses;
mod broker;
mod budget;
pub mod check;
mod checkpoints;
mod close;
mod connection;
mod handlers;
mod http;
mod identity;
pub mod level;
mod limits;
mod listener;
mod logging;
mod metrics;
mod outgoing;
mod reconfigure;
mod routes;
mod secrets;
mod start;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use broker::{Broker, Call};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use itertools::Itertools;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::mpsc;
use tokio::task::{JoinSet, block_in_place};
use zurau_storage::DirFailure;
use zurau_wire::config::SettingsFile;
use zurau_wire::ids::Endpoint;
use zurau_zk::{Zookeeper, retry_until_closed};

use crate::signals::StopSignals;

/// Runs a broker until it is told to stop, or can no longer serve.
///
/// An `async fn` is compiled in the crate that awaits it, with every task that it spawns. The box
/// keeps the data path in this crate, and out of the tools, which are optimised less.
#[inline(never)]
pub fn run<'a>(file: &'a Path, overrides: &'a [String]) -> LocalBoxFuture<'a, anyhow::Result<()>> {
    Box::pin(start_and_serve(file, overrides))
}

async fn start_and_serve(file: &Path, overrides: &[String]) -> anyhow::Result<()> {
    prepare_process();
    let (loggers, flush_guard) = logging::Loggers::install()?;
    let mut signals = StopSignals::install()?;
    let mut resources = start::LocalResources::acquire(SettingsFile::read(file, overrides)?)?;
    let zookeeper = tokio::select! {
        connected = resources.connect() => connected?,
        _ = signals.received() => return Ok(()),
    };
    let started = tokio::select! {
        started = start_in_one_session(resources, &zookeeper, loggers) => Some(started),
        _ = signals.received() => None,
    };
    let outcome = match started {
        Some(Ok(running)) => running.serve(&mut signals).await,
        unfinished => {
            zookeeper.close().await;
            unfinished.transpose().map(drop)
        }
    };
    match outcome {
        Err(error) if error.is::<Restart>() => {
            if signals.received().now_or_never().is_some() {
                return Ok(());
            }
            tracing::warn!("{error}, so this broker starts again");
            drop(flush_guard);
            let Err(cause) = restart();
            Err(anyhow!("{error}; start this broker again, which it could not do: {cause}"))
        }
        outcome => outcome,
    }
}

/// A start that fails after its session has ended may have failed for no other reason.
async fn start_in_one_session(
    resources: start::LocalResources,
    zookeeper: &Zookeeper,
    loggers: logging::Loggers,
) -> anyhow::Result<Running> {
    let session = zookeeper.session().await?;
    match resources.start(zookeeper.clone(), loggers).await {
        Err(error) if session.session_timeout().await == Err(zurau_zk::Error::SessionEnded) => {
            tracing::warn!("the start failed: {error:#}");
            Err(Restart::SessionLost.into())
        }
        outcome => outcome,
    }
}

#[derive(Debug, thiserror::Error)]
enum Restart {
    #[error(
        "An operator has restored ZooKeeper, or accepted that it went back to an earlier state"
    )]
    RollbackAccepted,
    #[error("The session with ZooKeeper ended during the start")]
    SessionLost,
}

/// Replaces this process with a new run of its command, which keeps nothing of the lost state.
fn restart() -> std::io::Result<std::convert::Infallible> {
    let mut words = std::env::args_os();
    let name = words.next().unwrap_or_default();
    Err(Command::new(std::env::current_exe()?).arg0(name).args(words).exec())
}

struct Running {
    broker: Arc<Broker>,
    /// The listeners, with their connections, and the follower of dynamic settings.
    tasks: JoinSet<()>,
    endpoints: Vec<Endpoint>,
    dir_failures: mpsc::UnboundedReceiver<DirFailure>,
}

impl Running {
    async fn serve(mut self, signals: &mut StopSignals) -> anyhow::Result<()> {
        let broker = self.broker.clone();
        let announce = async {
            broker.metadata.until(|view| view.brokers.contains_key(&broker.id)).await;
            let (id, endpoints) = (broker.id, self.endpoints.iter().join(", "));
            tracing::info!(
                "serving as broker {id} of cluster {} at {endpoints}",
                broker.cluster_id
            );
            std::future::pending().await
        };
        let outcome = tokio::select! {
            name = signals.received() => {
                tracing::info!("stopping, because of {name}");
                Ok(())
            }
            error = survive_dir_failures(&broker, &mut self.dir_failures) => Err(error),
            () = broker.zookeeper.rollback_accepted() => Err(Restart::RollbackAccepted.into()),
            never = announce => never,
        };

        broker.replicas.stop_following();
        if outcome.is_ok() {
            tokio::select! {
                () = broker.controller.request_controlled_shutdown() => {}
                name = signals.received() => {
                    tracing::info!("not handing over, because of another {name}");
                }
            }
        }
        broker.replicas.shutdown();
        broker.controller.shutdown().await;
        // Leaving first lets the cluster move on while the logs are being synced.
        broker.zookeeper.close().await;
        self.tasks.shutdown().await;
        let checkpoint = broker.zookeeper.checkpoints().borrow().clone();
        block_in_place(|| {
            broker.logs.store_zookeeper_checkpoint(checkpoint);
            broker.logs.shutdown();
        });
        tracing::info!("stopped");
        outcome
    }
}

/// Gives up the replicas of each log directory that fails, and returns once none is left.
async fn survive_dir_failures(
    broker: &Broker,
    failures: &mut mpsc::UnboundedReceiver<DirFailure>,
) -> anyhow::Error {
    while let Some(failure) = failures.recv().await {
        if failure.was_last {
            return anyhow!("No log directory is left to serve from: {}", failure.cause);
        }
        block_in_place(|| broker.replicas.drop_offline());
        let announce = || broker.zookeeper.announce_log_dir_failure(broker.id);
        retry_until_closed("tell the controller of a failed log directory", announce).await;
    }
    std::future::pending().await
}

fn prepare_process() {
    // Half a broker must not stay registered, so a panic in any task ends the process.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        // The report blocks if nobody reads standard error.
        let _ = std::thread::Builder::new().spawn(|| {
            std::thread::sleep(Duration::from_secs(5));
            std::process::abort();
        });
        report(panic);
        std::process::abort();
    }));
    // The usual soft limit of 1024 open files suits no broker. The JVM raises it too.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
