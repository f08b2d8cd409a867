//! The faults that can be injected into the demo's brokers, and the task that injects them.

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;

use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use zurau_wire::decision::Decision;
use zurau_wire::ids::BrokerId;

use super::{Condition, Exit, LaunchError, LocalBroker, LocalCluster, Network, Process};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// End its process at once, with SIGKILL
    Kill,
    /// Shut it down cleanly, with SIGTERM
    Stop,
    /// Start it again
    Start,
    /// Suspend its process, like a very long pause of a garbage collector
    Freeze,
    /// Let a frozen broker run on
    Thaw,
    /// Let nothing pass between it and ZooKeeper
    CutZookeeper,
    /// Let nothing pass between it and the other brokers
    CutPeers,
    /// Undo both cuts
    Heal,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FaultRequest {
    pub fault: Fault,
    pub broker: BrokerId,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum DemoEvent {
    Fault(FaultRequest),
    ProcessEnded {
        /// `None` is ZooKeeper.
        broker: Option<BrokerId>,
        #[serde(skip)]
        exit: Exit,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum FaultError {
    #[error("This demo has no broker {0}")]
    NoBroker(BrokerId),
    #[error("Broker {0} is not running; start it first")]
    Down(BrokerId),
    #[error("Broker {0} is running already")]
    Running(BrokerId),
    #[error("Broker {0} is not frozen")]
    NotFrozen(BrokerId),
    #[error("The demo is shutting down")]
    Over,
    #[error(transparent)]
    Launch(#[from] LaunchError),
}

type Reply = oneshot::Sender<Result<(), FaultError>>;

/// A handle for injecting faults, cheap to clone. It works while its [`FaultInjector`] runs.
#[derive(Clone)]
pub struct Faults {
    pub network: Arc<Network>,
    requests: mpsc::Sender<(FaultRequest, Reply)>,
}

pub struct FaultInjector(mpsc::Receiver<(FaultRequest, Reply)>);

impl Faults {
    pub fn new(cluster: &LocalCluster) -> (Self, FaultInjector) {
        let (requests, queue) = mpsc::channel(1);
        let conditions = cluster.brokers.iter().map(|broker| (broker.id, Condition::default()));
        cluster.network.conditions.send_replace(conditions.collect());
        (Self { network: cluster.network.clone(), requests }, FaultInjector(queue))
    }

    /// A broker that is killed or stopped has ended when this returns.
    pub async fn apply(&self, request: FaultRequest) -> Result<(), FaultError> {
        let (reply, outcome) = oneshot::channel();
        self.requests.send((request, reply)).await.map_err(|_| FaultError::Over)?;
        outcome.await.map_err(|_| FaultError::Over)??;
        if matches!(request.fault, Fault::Kill | Fault::Stop) {
            let mut conditions = self.network.conditions.subscribe();
            let _ =
                conditions.wait_for(|now| now[&request.broker].process != Process::Stopping).await;
        }
        Ok(())
    }

    /// Undoes every fault.
    pub async fn undo_all(&self) -> Result<(), FaultError> {
        let conditions = self.network.conditions.borrow().clone();
        for (broker, condition) in conditions {
            let heal = condition.cut_from_zookeeper || condition.cut_from_peers;
            let revive: &[Fault] = match condition.process {
                Process::Running => &[],
                Process::Frozen => &[Fault::Thaw],
                Process::Stopping => &[Fault::Kill, Fault::Start],
                Process::Down => &[Fault::Start],
            };
            for &fault in heal.then_some(&Fault::Heal).into_iter().chain(revive) {
                self.apply(FaultRequest { fault, broker }).await?;
            }
        }
        Ok(())
    }
}

impl FaultInjector {
    /// Executes fault requests. It reports each of them, and the exit of any process.
    pub async fn run(
        mut self,
        cluster: &mut LocalCluster,
        report: impl Fn(DemoEvent),
    ) -> Infallible {
        loop {
            tokio::select! {
                Some((request, reply)) = self.0.recv() => {
                    let outcome = execute(cluster, request);
                    let _ = reply.send(outcome.map(|()| report(DemoEvent::Fault(request))));
                }
                exit = cluster.next_exit() => {
                    report(DemoEvent::ProcessEnded { broker: mark_as_down(cluster), exit });
                }
            }
        }
    }
}

fn execute(
    cluster: &mut LocalCluster,
    FaultRequest { fault, broker }: FaultRequest,
) -> Result<(), FaultError> {
    let local = cluster.brokers.iter_mut().find(|local| local.id == broker);
    let local = local.ok_or(FaultError::NoBroker(broker))?;
    let before = cluster.network.conditions.borrow()[&broker];
    let after = fault.inject(local, before)?;
    cluster.network.conditions.send_modify(|all| all.extend([(broker, after)]));
    Ok(())
}

/// Finds the broker whose process has just ended, if it was a broker's.
fn mark_as_down(cluster: &LocalCluster) -> Option<BrokerId> {
    let conditions = &cluster.network.conditions;
    let without_process = cluster.brokers.iter().filter(|broker| broker.process.pid().is_none());
    let mut ids = without_process.map(|broker| broker.id);
    let ended = ids.find(|id| conditions.borrow()[id].process != Process::Down)?;
    conditions.send_modify(|all| all.entry(ended).or_default().process = Process::Down);
    Some(ended)
}

impl Fault {
    fn inject(self, broker: &mut LocalBroker, before: Condition) -> Result<Condition, FaultError> {
        let signal = |signals: &[Signal], process| {
            signals.iter().for_each(|&signal| broker.process.signal(signal));
            Ok(Condition { process, ..before })
        };
        match (self, before.process) {
            (Self::CutZookeeper, _) => Ok(Condition { cut_from_zookeeper: true, ..before }),
            (Self::CutPeers, _) => Ok(Condition { cut_from_peers: true, ..before }),
            (Self::Heal, process) => Ok(Condition { process, ..Condition::default() }),
            (Self::Start, Process::Down) => {
                broker.process.spawn()?;
                Ok(Condition { process: Process::Running, ..before })
            }
            (Self::Start, _) => Err(FaultError::Running(broker.id)),
            (_, Process::Down) | (Self::Freeze, Process::Stopping) => {
                Err(FaultError::Down(broker.id))
            }
            (Self::Kill, _) => signal(&[Signal::KILL], Process::Stopping),
            (Self::Stop, _) => signal(&[Signal::TERM, Signal::CONT], Process::Stopping),
            (Self::Freeze, _) => signal(&[Signal::STOP], Process::Frozen),
            (Self::Thaw, Process::Frozen) => signal(&[Signal::CONT], Process::Running),
            (Self::Thaw, _) => Err(FaultError::NotFrozen(broker.id)),
        }
    }
}

impl Decision for DemoEvent {}

impl fmt::Display for DemoEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fault(request) => request.fmt(f),
            Self::ProcessEnded { exit, .. } => exit.fmt(f),
        }
    }
}

impl fmt::Display for FaultRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let done = match self.fault {
            Fault::Kill => "killed",
            Fault::Stop => "told to shut down",
            Fault::Start => "started",
            Fault::Freeze => "frozen",
            Fault::Thaw => "thawed",
            Fault::CutZookeeper => "cut from ZooKeeper",
            Fault::CutPeers => "cut from the other brokers",
            Fault::Heal => "connected again",
        };
        write!(f, "Broker {} was {done}", self.broker)
    }
}
