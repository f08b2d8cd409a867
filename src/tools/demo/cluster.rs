//! Lays out, starts and stops ZooKeeper and a few brokers, all on the loopback.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join_all, select_all, try_join_all};
use tokio::process::Command;
use tokio::time::sleep;
use zurau_client::ConnectionOptions;
use zurau_client::cluster::{Cluster, Topics};
use zurau_wire::ids::{Address, BrokerId};
use zurau_zk::{Options, Zookeeper};

use super::child::Reservation;
use super::relay::{BrokerRelays, Network};
use super::zookeeper::{LocalZookeeper, ZOOKEEPER_PORT};
use super::{Child, Exit, LaunchError};

/// Timeouts short enough to watch.
pub const CLASSROOM: &str = include_str!("classroom.properties");

/// Kafka's default port. If broker 1 uses it, ZooKeeper also takes its default port if that is
/// free.
pub const KAFKA_PORT: u16 = 9092;

const SETTINGS_FILE: &str = "server.properties";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// Short, because ZooKeeper 3.8.0 may never answer a connection made while it starts, and the
/// client waits a share of its session timeout before it makes another.
const OBSERVER_SESSION: Duration = Duration::from_secs(3);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(10);

pub struct Plan {
    /// The zurau binary.
    pub program: PathBuf,
    /// Holds all settings, logs and data. What an earlier cluster left there is taken over.
    pub directory: PathBuf,
    pub brokers: u16,
    /// Broker 1's port, which the others follow. 0 picks free ports.
    pub first_port: u16,
    /// An ensemble to use, instead of starting a server.
    pub zookeeper: Option<String>,
    /// Whether brokers get an HTTP listener, and reach ZooKeeper and each other through relays.
    pub relays: bool,
    /// Lines for every broker's settings file.
    pub settings: String,
}

/// Dropping it kills its processes.
pub struct LocalCluster {
    /// In the order of their ids, which start at 1.
    pub brokers: Vec<LocalBroker>,
    pub(super) network: Arc<Network>,
    own_zookeeper: Option<LocalZookeeper>,
    zookeeper_connect: String,
    /// Open for as long as the processes run.
    session: Zookeeper,
    _directory_lock: File,
}

pub struct LocalBroker {
    pub id: BrokerId,
    pub process: Child,
    directory: PathBuf,
    port: Reservation,
    relays: Option<BrokerRelays>,
}

impl LocalCluster {
    /// Returns once every broker has heard of all the others.
    pub async fn start(plan: &Plan) -> Result<Self, LaunchError> {
        let (directory, directory_lock) = plan.claim_directory()?;
        let ports: Vec<_> =
            (0..plan.brokers).map(|nth| plan.port(nth)).collect::<Result<_, _>>()?;
        let (own_zookeeper, zookeeper_connect, session) = match &plan.zookeeper {
            Some(connect) => {
                let options = Options { create_chroot: true, ..Options::for_tool(connect) };
                let session = Zookeeper::connect(options).await?;
                // Refuse to join an existing cluster: it would give these brokers replicas, or
                // mistake them for its stopped brokers with empty logs.
                let is_new = !broker_directory(&directory, BrokerId(1)).exists();
                if is_new && session.cluster_id().await?.is_some() {
                    return Err(LaunchError::OtherCluster(connect.clone()));
                }
                (None, connect.clone(), session)
            }
            None => {
                let (server, session) = plan.start_zookeeper(&directory).await?;
                let connect = server.port.address.to_string();
                (Some(server), connect, session)
            }
        };
        let (mut brokers, network) = (Vec::new(), Arc::default());
        for (id, port) in (1..).map(BrokerId).zip(ports) {
            let mut broker =
                plan.prepare_broker(id, port, &directory, &zookeeper_connect, &network)?;
            broker.process.spawn()?;
            brokers.push(broker);
        }
        let size = brokers.len();
        try_join_all(brokers.iter_mut().map(|broker| broker.wait_for_brokers(size))).await?;
        Ok(Self {
            brokers,
            network,
            own_zookeeper,
            zookeeper_connect,
            session,
            _directory_lock: directory_lock,
        })
    }

    pub fn zookeeper_connect(&self) -> &str {
        &self.zookeeper_connect
    }

    pub fn zookeeper(&self) -> &Zookeeper {
        &self.session
    }

    pub fn bootstrap(&self) -> Vec<Address> {
        self.brokers.iter().map(|broker| broker.address().clone()).collect()
    }

    fn processes(&mut self) -> impl Iterator<Item = &mut Child> {
        let brokers = self.brokers.iter_mut().map(|broker| &mut broker.process);
        let zookeeper = self.own_zookeeper.as_mut().map(|server| &mut server.process);
        brokers.chain(zookeeper)
    }

    /// Waits until one of the running processes ends. Cancel-safe.
    pub async fn next_exit(&mut self) -> Exit {
        select_all(self.processes().map(|process| process.exit().boxed())).await.0
    }

    /// Ends every process at once, for a cluster whose data is not wanted.
    pub async fn kill(mut self) {
        join_all(self.processes().map(Child::kill)).await;
    }

    /// Stops the brokers cleanly, and then the ZooKeeper that they need for that.
    pub async fn stop(mut self) {
        self.network.conditions.send_modify(|cuts| cuts.clear());
        join_all(self.brokers.iter_mut().map(|broker| broker.process.stop())).await;
        self.session.close().await;
        if let Some(server) = &mut self.own_zookeeper {
            server.process.stop().await;
        }
    }
}

impl LocalBroker {
    /// Where its peers reach it, if that is through a relay.
    pub fn relay(&self) -> Option<&Address> {
        self.relays.as_ref().map(|relays| &relays.from_peers.address)
    }

    pub fn address(&self) -> &Address {
        &self.port.address
    }

    pub fn settings_file(&self) -> PathBuf {
        self.directory.join(SETTINGS_FILE)
    }

    pub fn log_dir(&self) -> PathBuf {
        self.directory.join("data")
    }

    async fn wait_for_brokers(&mut self, brokers: usize) -> Result<(), LaunchError> {
        let options = ConnectionOptions::new("zurau-demo", REQUEST_TIMEOUT);
        let address = self.address().clone();
        let knows_all = || async {
            // A client that has learnt of the other brokers might ask them instead.
            let only_this = Cluster::new(vec![address.clone()], options.clone());
            let metadata = only_this.metadata(Topics::Named(&[])).await;
            metadata.is_ok_and(|known| known.brokers.len() >= brokers)
        };
        let ready = async {
            while !knows_all().await {
                sleep(ASK_AGAIN_AFTER).await;
            }
        };
        self.process.until(ready).await
    }
}

impl Plan {
    /// The directory's absolute path, and a lock that keeps other launchers out of it.
    fn claim_directory(&self) -> Result<(PathBuf, File), LaunchError> {
        let path =
            std::path::absolute(&self.directory).map_err(LaunchError::at(&self.directory))?;
        let fits_a_setting = |c: char| !c.is_control() && !matches!(c, ',' | '\\');
        if !path.to_str().is_some_and(|text| text.chars().all(fits_a_setting)) {
            return Err(LaunchError::DirectoryName(path));
        }
        if broker_directory(&path, BrokerId(self.brokers.into()).next()).exists() {
            return Err(LaunchError::LargerCluster(path));
        }
        let lock = fs::create_dir_all(&path).and_then(|()| File::open(&path));
        let lock = lock.map_err(LaunchError::at(&path))?;
        match lock.try_lock() {
            Ok(()) => Ok((path, lock)),
            Err(TryLockError::WouldBlock) => Err(LaunchError::DirectoryInUse(path)),
            Err(TryLockError::Error(cause)) => Err(LaunchError::File { path, cause }),
        }
    }

    fn port(&self, nth: u16) -> Result<Reservation, LaunchError> {
        let too_high = || std::io::Error::other("the ports after it do not suffice");
        Reservation::new(match self.first_port {
            0 => 0,
            first => first.checked_add(nth).ok_or_else(|| LaunchError::Port(first, too_high()))?,
        })
    }

    async fn start_zookeeper(
        &self,
        directory: &Path,
    ) -> Result<(LocalZookeeper, Zookeeper), LaunchError> {
        let preferred = if self.first_port == KAFKA_PORT { ZOOKEEPER_PORT } else { 0 };
        let port = Reservation::new(preferred).or_else(|_| Reservation::new(0))?;
        let options = Options {
            session_timeout: OBSERVER_SESSION,
            connection_timeout: REQUEST_TIMEOUT,
            ..Options::for_tool(&port.address.to_string())
        };
        let mut server = LocalZookeeper::prepare(&directory.join("zookeeper"), port)?;
        server.process.spawn()?;
        let session = server.process.until(Zookeeper::connect(options)).await??;
        Ok((server, session))
    }

    fn prepare_broker(
        &self,
        id: BrokerId,
        port: Reservation,
        cluster_directory: &Path,
        zookeeper_connect: &str,
        network: &Arc<Network>,
    ) -> Result<LocalBroker, LaunchError> {
        let directory = broker_directory(cluster_directory, id);
        let mut command = Command::new(&self.program);
        command.arg("server").arg(directory.join(SETTINGS_FILE));
        let process = Child::new(format!("Broker {id}"), command, directory.join("server.log"));
        let relays =
            self.relays.then(|| BrokerRelays::open(id, zookeeper_connect, network)).transpose()?;
        let connections = match &relays {
            Some(relays) => relays.settings(&port.address),
            None => format!(
                "listeners=PLAINTEXT://{}\nzookeeper.connect={zookeeper_connect}",
                port.address
            ),
        };
        let broker = LocalBroker { id, process, directory, port, relays };

        let copies = self.brokers.min(3);
        let settings = format!(
            "broker.id={id}\n\
             {connections}\n\
             log.dirs={log_dir}\n\
             default.replication.factor={copies}\n\
             offsets.topic.replication.factor={copies}\n\
             transaction.state.log.replication.factor={copies}\n\
             transaction.state.log.min.isr={in_sync}\n\n\
             {shared}",
            log_dir = broker.log_dir().display(),
            in_sync = copies.div_ceil(2),
            shared = self.settings,
        );
        fs::create_dir_all(&broker.directory)
            .and_then(|()| fs::write(broker.settings_file(), settings))
            .map_err(LaunchError::at(&broker.directory))?;
        Ok(broker)
    }
}

fn broker_directory(cluster_directory: &Path, id: BrokerId) -> PathBuf {
    cluster_directory.join(format!("broker-{id}"))
}
