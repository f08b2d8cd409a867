//! A cluster of real processes on this machine, and the faults that can be done to it.

mod child;
mod cluster;
mod faults;
mod injector;
mod relay;
pub mod remote;
mod zookeeper;

use std::io;
use std::path::{Path, PathBuf};

pub use child::{Child, Exit};
pub use cluster::{
    CLASSROOM, ClassListener, KAFKA_PORT, LocalBroker, LocalCluster, MOST_BROKERS, Plan,
};
pub use faults::{DemoEvent, Fault, FaultError, FaultRequest, Injected};
pub use injector::Faults;
pub use relay::{Condition, Loss, Network, Process};
pub use zookeeper::{Role, ZookeeperServer, zookeeper_command};

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("Cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("Another demo is running in {}; stop it, or choose another --dir", .0.display())]
    DirectoryInUse(PathBuf),
    #[error("log.dirs cannot name {0:?}; choose a --dir without commas and backslashes")]
    DirectoryName(PathBuf),
    #[error("{} holds a larger cluster; raise --brokers, or choose another --dir", .0.display())]
    LargerCluster(PathBuf),
    #[error("{} holds an ensemble; add --ensemble, or choose another --dir", .0.display())]
    HoldsEnsemble(PathBuf),
    #[error("{} holds a single ZooKeeper; drop --ensemble, or choose another --dir", .0.display())]
    HoldsOneZookeeper(PathBuf),
    #[error(
        "ZooKeeper at {0} already holds a cluster; give the demo a chroot of its own, or the \
         --dir of the demo that made it"
    )]
    OtherCluster(String),
    #[error("Cannot listen on port {0}: {1}; choose another --port, or 0 for free ones")]
    Port(u16, io::Error),
    #[error(
        "Found no ZooKeeper at {}; install the package zookeeper, set ZOOKEEPER_HOME to an \
         unpacked release, or give the demo a running one with --zookeeper",
        .0.display()
    )]
    NoZookeeper(PathBuf),
    #[error("Cannot run {}: {cause}; check that it is installed", program.display())]
    Spawn { program: PathBuf, cause: io::Error },
    #[error("{name} did not start: {last_line} (from {})", log.display())]
    Ended { name: String, last_line: String, log: PathBuf },
    #[error("{name} was not ready in time; see {}", log.display())]
    TooSlow { name: String, log: PathBuf },
    #[error(transparent)]
    Zookeeper(#[from] zurau_zk::Error),
}

impl LaunchError {
    fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { path: path.to_owned(), cause }
    }
}
