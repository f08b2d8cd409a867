//! The task that injects faults and follows the demo's processes, and the handle that asks it to.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use rustix::process::Signal;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use zurau_wire::ids::BrokerId;

use super::zookeeper::{LocalZookeeper, majority_runs};
use super::{
    Condition, DemoEvent, Fault, FaultError, FaultRequest, Injected, LocalCluster, MOST_BROKERS,
    Network, Process, Role, ZookeeperServer,
};

/// How long ZooKeeper's servers may take to start and to elect a leader.
const ELECTION_DEADLINE: Duration = Duration::from_secs(60);

type Reply = oneshot::Sender<Result<Injected, FaultError>>;

/// A handle for injecting faults, cheap to clone. It works while its [`FaultInjector`] runs.
#[derive(Clone)]
pub struct Faults {
    pub network: Arc<Network>,
    /// Empty if the demo was given its ZooKeeper.
    pub zookeeper_servers: watch::Sender<Vec<ZookeeperServer>>,
    requests: mpsc::Sender<(FaultRequest, Reply)>,
}

pub struct FaultInjector(mpsc::Receiver<(FaultRequest, Reply)>);

impl Faults {
    pub fn new(cluster: &LocalCluster) -> (Self, FaultInjector) {
        let (requests, queue) = mpsc::channel(1);
        let conditions = cluster.brokers.iter().map(|broker| (broker.id, Condition::default()));
        cluster.network.conditions.send_replace(conditions.collect());
        let (network, zookeeper_servers) =
            (cluster.network.clone(), cluster.own_zookeeper.roles.clone());
        (Self { network, zookeeper_servers, requests }, FaultInjector(queue))
    }

    /// A process that is killed or stopped has ended when this returns.
    pub async fn apply(&self, request: FaultRequest) -> Result<Injected, FaultError> {
        request.check()?;
        if request.fault == Fault::KillZookeeperLeader {
            // If this wait is in vain, the injector says that there is no leader.
            self.until_zookeeper(|all| !majority_runs(all) || leader_of(all).is_some()).await;
        }
        let (reply, outcome) = oneshot::channel();
        self.requests.send((request, reply)).await.map_err(|_| FaultError::Over)?;
        let injected = outcome.await.map_err(|_| FaultError::Over)??;
        if let (Fault::Kill | Fault::Stop, Some(broker)) = (injected.fault, injected.broker) {
            let mut conditions = self.network.conditions.subscribe();
            let ended = conditions
                .wait_for(|now| now.get(&broker).is_none_or(|it| it.process != Process::Stopping));
            let _ = ended.await;
        }
        Ok(injected)
    }

    /// Undoes every fault that can be undone. Brokers that were added stay.
    pub async fn undo_all(&self) -> Result<(), FaultError> {
        if self.zookeeper_servers.borrow().iter().any(|server| server.role == Role::Down) {
            self.apply(FaultRequest::new(Fault::StartZookeeper, None)).await?;
        }
        if !self.until_zookeeper(|all| all.iter().all(|server| server.role.serves())).await {
            return Err(FaultError::ZookeeperNotServing);
        }
        let conditions = self.network.conditions.borrow().clone();
        for (broker, condition) in conditions {
            let heal = condition != condition.healed();
            let revive: &[Fault] = match condition.process {
                Process::Running => &[],
                Process::Frozen => &[Fault::Thaw],
                Process::Stopping => &[Fault::Kill, Fault::Start],
                Process::Down => &[Fault::Start],
            };
            for &fault in heal.then_some(&Fault::Heal).into_iter().chain(revive) {
                self.apply(FaultRequest::new(fault, broker)).await?;
            }
        }
        Ok(())
    }

    /// Says whether the servers' roles passed the test in time.
    async fn until_zookeeper(&self, test: impl Fn(&[ZookeeperServer]) -> bool) -> bool {
        let mut servers = self.zookeeper_servers.subscribe();
        timeout(ELECTION_DEADLINE, servers.wait_for(|all| test(all))).await.is_ok()
    }
}

impl FaultInjector {
    /// Executes fault requests. It reports each of them, the exit of any process, and ZooKeeper's
    /// elections.
    pub async fn run(
        mut self,
        cluster: &mut LocalCluster,
        report: impl Fn(DemoEvent),
    ) -> Infallible {
        loop {
            let before = cluster.own_zookeeper.roles.borrow().clone();
            let changed_roles = cluster.own_zookeeper.changed_roles();
            tokio::select! {
                Some((request, reply)) = self.0.recv() => {
                    let _ = reply.send(execute(cluster, request.into(), &report).await);
                }
                exit = cluster.next_exit() => {
                    if let Some(broker) = mark_as_down(cluster) {
                        report(DemoEvent::ProcessEnded { broker, exit });
                    } else if let Some(server) = cluster.own_zookeeper.mark_as_down() {
                        report(DemoEvent::ZookeeperEnded { server, exit });
                    }
                }
                roles = changed_roles => drop(cluster.own_zookeeper.roles.send_replace(roles)),
            }
            let news = zookeeper_news(&before, &cluster.own_zookeeper.roles.borrow());
            news.into_iter().for_each(&report);
        }
    }
}

async fn execute(
    cluster: &mut LocalCluster,
    mut injected: Injected,
    report: &impl Fn(DemoEvent),
) -> Result<Injected, FaultError> {
    match (injected.fault, injected.broker) {
        (_, Some(broker)) => inject_into_broker(cluster, broker, &injected).await?,
        (Fault::AddBroker, None) if cluster.brokers.len() >= MOST_BROKERS.into() => {
            return Err(FaultError::TooManyBrokers);
        }
        (Fault::AddBroker, None) => {
            let added = cluster.add_broker()?;
            cluster.network.conditions.send_modify(|all| all.extend([(added, Default::default())]));
            injected.broker = Some(added);
        }
        (fault, None) => {
            injected.servers = inject_into_zookeeper(&mut cluster.own_zookeeper, fault)?;
        }
    }
    report(DemoEvent::Fault(injected.clone()));
    if injected.fault != Fault::StartZookeeper {
        // No other request is served until these have ended, so none counts on a dying server.
        for &id in &injected.servers {
            let exit = cluster.own_zookeeper.servers[usize::from(id) - 1].process.exit().await;
            cluster.own_zookeeper.mark_as_down();
            report(DemoEvent::ZookeeperEnded { server: id, exit });
        }
    }
    Ok(injected)
}

async fn inject_into_broker(
    cluster: &mut LocalCluster,
    id: BrokerId,
    injected: &Injected,
) -> Result<(), FaultError> {
    let broker = cluster.brokers.iter_mut().find(|local| local.id == id);
    let broker = broker.ok_or(FaultError::NoBroker(id))?;
    let before = cluster.network.conditions.borrow()[&id];
    let delay_ms = injected.delay_ms.unwrap_or_default();
    let signal = |signals: &[Signal], process| {
        signals.iter().for_each(|&signal| broker.process.signal(signal));
        Condition { process, ..before }
    };
    let after = match (injected.fault, before.process) {
        (Fault::CutZookeeper, _) => Condition { cut_from_zookeeper: true, ..before },
        (Fault::CutPeers, _) => Condition { cut_from_peers: true, ..before },
        (Fault::SlowZookeeper, _) => Condition { zookeeper_delay_ms: delay_ms, ..before },
        (Fault::SlowPeers, _) => Condition { peers_delay_ms: delay_ms, ..before },
        (Fault::Heal, _) => before.healed(),
        (Fault::EmptyDisk, Process::Down) => {
            broker.empty_disk(injected.partition.as_ref()).await?;
            Condition { disk_emptied: true, ..before }
        }
        (Fault::EmptyDisk, _) => return Err(FaultError::DiskInUse(id)),
        (Fault::Start, Process::Down) => {
            broker.process.spawn()?;
            Condition { process: Process::Running, disk_emptied: false, ..before }
        }
        (Fault::Start, _) => return Err(FaultError::Running(id)),
        (_, Process::Down) | (Fault::Freeze, Process::Stopping) => {
            return Err(FaultError::Down(id));
        }
        (Fault::Kill, _) => signal(&[Signal::KILL], Process::Stopping),
        (Fault::Stop, _) => signal(&[Signal::TERM, Signal::CONT], Process::Stopping),
        (Fault::Freeze, _) => signal(&[Signal::STOP], Process::Frozen),
        (Fault::Thaw, Process::Frozen) => signal(&[Signal::CONT], Process::Running),
        (Fault::Thaw, _) => return Err(FaultError::NotFrozen(id)),
        (other, _) => return Err(FaultError::TakesNoBroker(other)),
    };
    cluster.network.conditions.send_modify(|all| all.extend([(id, after)]));
    Ok(())
}

/// Gives the ids of the servers that were started, or sent SIGKILL.
fn inject_into_zookeeper(
    zookeeper: &mut LocalZookeeper,
    fault: Fault,
) -> Result<Vec<u8>, FaultError> {
    if zookeeper.servers.is_empty() {
        return Err(FaultError::ForeignZookeeper);
    }
    if fault == Fault::StartZookeeper {
        let started = zookeeper.start_those_down()?;
        return if started.is_empty() { Err(FaultError::ZookeeperRunning) } else { Ok(started) };
    }
    let victims = victims(&zookeeper.roles.borrow(), fault)?;
    for &id in &victims {
        zookeeper.servers[usize::from(id) - 1].process.signal(Signal::KILL);
    }
    Ok(victims)
}

/// A quorum is ended by killing followers, which shows that a leader cannot go on alone.
fn victims(servers: &[ZookeeperServer], fault: Fault) -> Result<Vec<u8>, FaultError> {
    if !majority_runs(servers) {
        return Err(FaultError::NoQuorum);
    }
    if fault == Fault::KillZookeeperLeader {
        return Ok(vec![leader_of(servers).ok_or(FaultError::NoLeader)?]);
    }
    let running = servers.iter().filter(|server| server.role != Role::Down);
    let leader_first = running.sorted_by_key(|server| !server.role.leads());
    Ok(leader_first.skip(servers.len() / 2).map(|server| server.id).sorted().collect())
}

fn leader_of(servers: &[ZookeeperServer]) -> Option<u8> {
    servers.iter().find(|server| server.role.leads()).map(|server| server.id)
}

fn zookeeper_news(before: &[ZookeeperServer], now: &[ZookeeperServer]) -> Option<DemoEvent> {
    let is_out = |servers: &[ZookeeperServer]| {
        !majority_runs(servers) && !servers.iter().any(|server| server.role.serves())
    };
    match leader_of(now) {
        Some(server) if leader_of(before) != Some(server) => {
            Some(DemoEvent::ZookeeperElected { server })
        }
        None if is_out(now) && !is_out(before) => {
            let running = now.iter().filter(|server| server.role != Role::Down).count();
            Some(DemoEvent::ZookeeperQuorumLost { running, of: now.len() })
        }
        _ => None,
    }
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
