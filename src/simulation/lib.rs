//! A whole cluster on one thread, where a seed decides every delay and every fault.
//!
//! Every decision is made by the product's own code: the controller's and the coordinators' state
//! machines, and all of replication. The simulator supplies time ([`scheduler`]), the [`network`],
//! each broker's [`disk`] and [`zookeeper`]. [`clients`] keep the cluster busy, [`faults`] strike,
//! and [`checks`] judge every step.
#![cfg(test)]

mod broker;
mod budget;
mod checks;
mod clients;
mod disk;
mod faults;
mod levels;
mod network;
mod scheduler;
mod tests;
mod world;
mod zookeeper;

use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::future::join_all;
use tokio::sync::oneshot;

use self::checks::{Anomaly, Violation};
use self::disk::Loss;
use self::levels::Levels;
use self::scheduler::{Millis, Run, timeout};
use self::world::World;

/// How long the healed cluster has to serve every client, and then again to come to rest.
const PATIENCE: Millis = 10_000;
/// Far more than any run takes, unless a task spins without letting time pass.
const MOST_STEPS: u64 = 2_000_000;

/// A way in which the simulated world undoes one of the product's rules, to show that the checks
/// would notice if that rule were broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sabotage {
    /// ZooKeeper takes the writes of a controller whose epoch is over.
    ControllerEpochFence,
    /// The network drops the leader epoch from a follower's requests.
    LeaderEpochCheck,
    /// Logs have no epochs, so a new follower truncates at its high watermark.
    TruncationByEpoch,
    /// A leader's log commits what is appended to it.
    HighWatermark,
    /// Every ISR change lets all replicas in.
    IsrAdmission,
    /// The brokers have a lower `min.insync.replicas` than the checks expect.
    MinInSyncReplicas,
    /// A leader's log appends whatever sequence number a batch has.
    SequenceCheck,
    /// A log that has lost records is not in doubt, as in Kafka.
    Doubt,
}

#[derive(Clone, Copy, Debug)]
struct Scenario {
    seed: u64,
    levels: Levels,
    broken: Option<Sabotage>,
    is_traced: bool,
}

#[derive(Debug, PartialEq, Eq)]
struct Report {
    violation: Option<Violation>,
    steps: u64,
    /// How often each kind of event happened.
    tally: BTreeMap<&'static str, u64>,
    /// Empty unless the run was traced.
    journal: String,
}

impl Scenario {
    fn new(seed: u64) -> Self {
        Self { seed, levels: Levels::of(seed), broken: None, is_traced: false }
    }

    fn run(self) -> Report {
        let run = Run::new(self.seed);
        let world = World::new(self);
        let (ended, mut has_ended) = oneshot::channel();
        world.outside.spawn(world.clone().expire_sessions());
        world.outside.spawn(story(world.clone(), ended));

        let mut steps = 0;
        while world.violation.borrow().is_none() && has_ended.try_recv().is_err() {
            run.step();
            checks::after_step(&world);
            steps += 1;
            if steps == MOST_STEPS {
                world.fail(Anomaly::Stuck, "a task spins".to_owned());
            }
        }
        world.hosts.keys().for_each(|&id| world.kill(id, Loss::Nothing));
        let (tally, journal) = (world.tally.take(), world.journal.take());
        Report { violation: world.violation.take(), steps, tally, journal }
    }
}

async fn story(world: Rc<World>, ended: oneshot::Sender<()>) {
    clients::create_topics(&world);
    world.hosts.keys().for_each(|&id| world.start(id));
    let clients = clients::start(&world);

    faults::strike(&world).await;
    faults::heal(&world);

    for (name, served) in join_all(
        clients.into_iter().map(async |(name, served)| (name, timeout(PATIENCE, served).await)),
    )
    .await
    {
        if served.is_none() {
            let unrest = checks::unrest(&world).err().unwrap_or_default();
            return world.fail(Anomaly::Stuck, format!("the {name} is not served; {unrest}"));
        }
    }
    checks::comes_to_rest(&world, PATIENCE).await;
    checks::history(&world).await;
    ended.send(()).expect("the run waits for its end");
}
