//! What goes wrong, and when.

use std::rc::Rc;

use futures_util::future::join;
use zurau_wire::ids::BrokerId;

use super::broker::Broker;
use super::disk::Loss;
use super::network::Node;
use super::scheduler::{Millis, chance, now, pick, random, sleep};
use super::world::World;
use super::zookeeper::{Backup, SESSION_TIMEOUT, Subject};

/// How long faults go on.
const STORM: Millis = 3000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Kill,
    PowerCut,
    Wipe,
    Shutdown,
    Freeze,
    ExpireSession,
    CutFromZookeeper,
    /// Its writes take effect, and it does not hear so.
    DeafToZookeeper,
    Isolate,
    /// One direction between two brokers.
    CutLink,
    /// `/controller` is deleted by hand, so the deposed controller keeps its session.
    DeposeController,
    /// The ZooKeeper client takes its session for lost, though the server may still have it.
    GiveUpSession,
    /// One of two log directories fails, until the broker is restarted.
    FailDirectory,
    /// Every machine loses power.
    Blackout,
    /// ZooKeeper's leaders and ISRs go back to a backup. An operator accepts that, and restarts the
    /// brokers.
    Rollback,
}

impl Fault {
    pub const ALL: [(Self, &str); 15] = [
        (Self::Kill, "kill"),
        (Self::PowerCut, "power cut"),
        (Self::Wipe, "wipe"),
        (Self::Shutdown, "controlled shutdown"),
        (Self::Freeze, "freeze"),
        (Self::ExpireSession, "sudden expiry"),
        (Self::CutFromZookeeper, "cut from ZooKeeper"),
        (Self::DeafToZookeeper, "deaf to ZooKeeper"),
        (Self::Isolate, "isolation"),
        (Self::CutLink, "cut link"),
        (Self::DeposeController, "controller deposed"),
        (Self::GiveUpSession, "session given up"),
        (Self::FailDirectory, "failed log directory"),
        (Self::Blackout, "power cut of all"),
        (Self::Rollback, "rollback"),
    ];

    fn loss(self) -> Loss {
        match self {
            Self::PowerCut | Self::Blackout => Loss::Unsynced,
            Self::Wipe => Loss::Everything,
            _ => Loss::Nothing,
        }
    }
}

/// Each run has its own few kinds of fault and its own pace, which reaches corners that an even
/// mixture seldom does.
pub async fn strike(world: &Rc<World>) {
    let kinds = Vec::from_iter((0..random(2..=8)).map(|_| pick(&Fault::ALL)));
    let longest_lull = pick(&[120, 300, 700]);
    let mut backup = world.zookeeper.read().backup();
    while now() < STORM {
        sleep(random(1..=longest_lull)).await;
        if chance(25) {
            backup = world.zookeeper.read().backup();
        }
        let controller = world.zookeeper.read().controller.filter(|_| chance(30));
        let victim = controller.map_or_else(|| world.any_host(), |(broker, _)| broker);
        let ((fault, name), span) = (pick(&kinds), random(1..=pick(&[1, 3]) * SESSION_TIMEOUT));
        // A disk can also be replaced while its broker is down.
        if world.broker(victim).is_some() || fault == Fault::Wipe {
            world.note(name, format_args!("broker {victim} for {span} ms"));
            inflict(world, fault, victim, span, &backup);
        }
    }
}

pub fn heal(world: &Rc<World>) {
    world.note("healed", format_args!("all"));
    world.is_healed.set(true);
    world.network.heal();
}

fn inflict(world: &Rc<World>, fault: Fault, victim: BrokerId, span: Millis, backup: &Backup) {
    let crash = |id, span| {
        world.kill(id, fault.loss());
        world.outside.spawn(restart(world.clone(), id, span));
    };
    let (Some(broker), node) = (world.broker(victim), Node::Broker(victim)) else {
        return crash(victim, span);
    };
    let sever = |other| {
        world.network.cut(node, other, span);
        world.network.cut(other, node, span);
    };
    match fault {
        Fault::Kill | Fault::PowerCut | Fault::Wipe => crash(victim, span),
        Fault::Blackout => world.hosts.keys().for_each(|&id| crash(id, random(1..=span))),
        Fault::Rollback => {
            for (&id, host) in &world.hosts {
                crash(id, random(1..=span));
                host.may_lack_logs.set(true);
                host.disk.all().iter().for_each(|log| log.is_in_doubt.set(true));
            }
            world.zookeeper.change(|znodes| znodes.restore(backup));
        }
        Fault::Shutdown => restart_cleanly(broker, span),
        Fault::GiveUpSession => {
            broker.gives_up_session.0.set(true);
            broker.gives_up_session.1.notify();
        }
        Fault::FailDirectory => {
            let failed = &world.hosts[&victim].disk.state.failed_directory;
            failed.set(failed.get().or(Some(chance(50))));
            broker.process.clone().spawn(async move {
                join(broker.lose_log_directory(), sleep(span)).await;
                broker.world.outside.spawn(restart(broker.world.clone(), victim, 50));
                broker.world.kill(victim, Loss::Nothing);
            });
        }
        Fault::Freeze => broker.process.freeze(span),
        Fault::ExpireSession => world.zookeeper.change(|it| it.end_session(broker.session.get())),
        Fault::CutFromZookeeper => sever(Node::Zookeeper),
        Fault::DeafToZookeeper => world.network.cut(Node::Zookeeper, node, span),
        Fault::Isolate => {
            let peers = world.hosts.keys().filter(|&&id| id != victim).map(|&id| Node::Broker(id));
            peers.chain([Node::Zookeeper]).for_each(sever);
        }
        Fault::CutLink => world.network.cut(node, Node::Broker(world.any_host()), span),
        Fault::DeposeController => world.zookeeper.change(|znodes| {
            znodes.controller = None;
            znodes.touch(Subject::Controller);
        }),
    }
}

/// A controlled shutdown, and a start `span` after it.
pub fn restart_cleanly(broker: Rc<Broker>, span: Millis) {
    broker.process.clone().spawn(async move {
        broker.shut_down().await;
        let world = &broker.world;
        world.outside.spawn(restart(world.clone(), broker.id, span));
        world.kill(broker.id, Loss::Nothing);
    });
}

async fn restart(world: Rc<World>, id: BrokerId, span: Millis) {
    sleep(span).await;
    world.start(id);
}
