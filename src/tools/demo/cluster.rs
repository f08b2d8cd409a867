//! Lays out, starts and stops ZooKeeper and a few brokers. Everything but a class's listener is
//! on the loopback.

use std::fs::{self, File, TryLockError};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use futures_util::FutureExt;
use futures_util::future::{join_all, select_all, try_join_all};
use itertools::Itertools;
use tokio::process::Command;
use tokio::time::sleep;
use zurau_client::ConnectionOptions;
use zurau_client::cluster::{Cluster, Topics};
use zurau_wire::ids::{Address, BrokerId, TopicPartition};
use zurau_zk::{Options, Zookeeper};

use super::child::Reservation;
use super::relay::{BrokerRelays, Network};
use super::zookeeper::{LocalZookeeper, ZOOKEEPER_PORT};
use super::{Child, Exit, FaultError, LaunchError};

/// Timeouts short enough to watch.
pub const CLASSROOM: &str = include_str!("classroom.properties");

/// Kafka's default port. If broker 1 uses it, ZooKeeper also takes its default port if that is
/// free.
pub const KAFKA_PORT: u16 = 9092;

pub const MOST_BROKERS: u16 = 100;

/// How far a broker's port for a class lies above its port for other clients.
const CLASS_PORT_OFFSET: u16 = MOST_BROKERS;
const SETTINGS_FILE: &str = "server.properties";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(10);

#[derive(Clone)]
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
    /// Whether to start three ZooKeeper servers instead of one.
    pub ensemble: bool,
    /// Whether brokers get an HTTP listener, and reach ZooKeeper and each other through relays.
    pub relays: bool,
    /// Lines for every broker's settings file.
    pub settings: String,
    pub class_listener: Option<ClassListener>,
}

/// One more listener on every broker, `CLASS`, for clients on other machines. It asks for a login.
#[derive(Clone)]
pub struct ClassListener {
    pub bind: IpAddr,
    /// The name or address under which those machines reach this one.
    pub host: String,
}

/// One of a broker's listeners.
pub(super) struct Listener {
    pub name: &'static str,
    pub protocol: &'static str,
    pub bound: Address,
    pub advertised: Address,
}

/// Dropping it kills its processes.
pub struct LocalCluster {
    /// In the order of their ids, which start at 1.
    pub brokers: Vec<LocalBroker>,
    pub(super) network: Arc<Network>,
    pub(super) own_zookeeper: LocalZookeeper,
    /// With an absolute directory.
    plan: Plan,
    zookeeper_connect: String,
    /// Open for as long as the processes run.
    session: Zookeeper,
    _directory_lock: File,
}

pub struct LocalBroker {
    pub id: BrokerId,
    pub process: Child,
    directory: PathBuf,
    ports: ClientPorts,
    relays: Option<BrokerRelays>,
}

struct ClientPorts {
    local: Reservation,
    class: Option<(Reservation, Address)>,
}

impl LocalCluster {
    /// Returns once every broker has heard of all the others.
    pub async fn start(plan: &Plan) -> Result<Self, LaunchError> {
        let (directory, directory_lock) = plan.claim_directory()?;
        let plan = Plan { directory: directory.clone(), ..plan.clone() };
        let ports: Vec<_> =
            (0..plan.brokers).map(|nth| plan.ports(plan.first_port, nth)).try_collect()?;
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
                (LocalZookeeper::default(), connect.clone(), session)
            }
            None => {
                let port = if plan.first_port == KAFKA_PORT { ZOOKEEPER_PORT } else { 0 };
                let (own, session) = LocalZookeeper::start(&directory, plan.ensemble, port).await?;
                let connect = own.connect_string();
                (own, connect, session)
            }
        };
        let (mut brokers, network) = (Vec::new(), Arc::default());
        for (id, ports) in (1..).map(BrokerId).zip(ports) {
            brokers.push(plan.start_broker(id, ports, &zookeeper_connect, &network)?);
        }
        let size = brokers.len();
        try_join_all(brokers.iter_mut().map(|broker| broker.wait_for_brokers(size))).await?;
        Ok(Self {
            brokers,
            network,
            own_zookeeper,
            plan,
            zookeeper_connect,
            session,
            _directory_lock: directory_lock,
        })
    }

    /// Starts a broker with the next id, on the next port if that is free. Does not wait for it.
    pub(super) fn add_broker(&mut self) -> Result<BrokerId, LaunchError> {
        let (plan, nth) = (&self.plan, self.brokers.len() as u16);
        let ports = plan.ports(plan.first_port, nth).or_else(|_| plan.ports(0, nth))?;
        let id = BrokerId(nth.into()).next();
        self.brokers.push(plan.start_broker(id, ports, &self.zookeeper_connect, &self.network)?);
        Ok(id)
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

    /// The advertised addresses of the `CLASS` listeners.
    pub fn class_bootstrap(&self) -> Vec<Address> {
        let ports = self.brokers.iter().filter_map(|broker| broker.ports.class.as_ref());
        ports.map(|(_, advertised)| advertised.clone()).collect()
    }

    fn processes(&mut self) -> impl Iterator<Item = &mut Child> {
        let brokers = self.brokers.iter_mut().map(|broker| &mut broker.process);
        brokers.chain(self.own_zookeeper.servers.iter_mut().map(|server| &mut server.process))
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
        join_all(self.own_zookeeper.servers.iter_mut().map(|server| server.process.stop())).await;
    }
}

impl LocalBroker {
    /// Where its peers reach it, if that is through a relay.
    pub fn relay(&self) -> Option<&Address> {
        self.relays.as_ref().map(|relays| &relays.from_peers.address)
    }

    pub fn address(&self) -> &Address {
        &self.ports.local.address
    }

    pub fn settings_file(&self) -> PathBuf {
        self.directory.join(SETTINGS_FILE)
    }

    pub fn log_dir(&self) -> PathBuf {
        self.directory.join("data")
    }

    /// Deletes all that the broker has stored, or one partition's log. The broker must be down.
    pub(super) async fn empty_disk(&self, only: Option<&TopicPartition>) -> Result<(), FaultError> {
        let log_dir = self.log_dir();
        // The demo makes no links, so whoever made one keeps this data somewhere else.
        if let Some(link) = [&self.directory, &log_dir].into_iter().find(|it| it.is_symlink()) {
            return Err(FaultError::DiskElsewhere(link.clone()));
        }
        let doomed = only.map_or(log_dir.clone(), |partition| log_dir.join(partition.to_string()));
        // This follows no link that it finds.
        match tokio::fs::remove_dir_all(&doomed).await {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && only.is_none() => Ok(()),
            removed => Ok(removed.map_err(LaunchError::at(&doomed))?),
        }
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
    /// Three brokers of this binary on free ports, with relays and the classroom's timeouts.
    pub fn new(directory: PathBuf) -> io::Result<Self> {
        Ok(Self {
            program: env::current_exe()?,
            directory,
            brokers: 3,
            first_port: 0,
            zookeeper: None,
            ensemble: false,
            relays: true,
            settings: CLASSROOM.to_owned(),
            class_listener: None,
        })
    }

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

    fn ports(&self, first: u16, nth: u16) -> Result<ClientPorts, LaunchError> {
        let too_high = || io::Error::other("the ports after it do not suffice");
        let port = |offset: u16| match first {
            0 => Ok(0),
            _ => first.checked_add(offset).ok_or_else(|| LaunchError::Port(first, too_high())),
        };
        let class = self.class_listener.as_ref().map(|ClassListener { bind, host }| {
            let reserved = Reservation::on(*bind, port(nth + CLASS_PORT_OFFSET)?)?;
            let advertised = Address { host: host.clone(), port: reserved.address.port };
            Ok::<_, LaunchError>((reserved, advertised))
        });
        Ok(ClientPorts { local: Reservation::new(port(nth)?)?, class: class.transpose()? })
    }

    fn start_broker(
        &self,
        id: BrokerId,
        ports: ClientPorts,
        zookeeper_connect: &str,
        network: &Arc<Network>,
    ) -> Result<LocalBroker, LaunchError> {
        let directory = broker_directory(&self.directory, id);
        let mut command = Command::new(&self.program);
        command.arg("server").arg(directory.join(SETTINGS_FILE));
        let process = Child::new(format!("Broker {id}"), command, directory.join("server.log"));
        let relays =
            self.relays.then(|| BrokerRelays::open(id, zookeeper_connect, network)).transpose()?;
        let listeners = ports.listener_settings(relays.as_ref().map(BrokerRelays::listener));
        let connections = match &relays {
            Some(relays) => relays.settings(),
            None => format!("zookeeper.connect={zookeeper_connect}"),
        };
        let mut broker = LocalBroker { id, process, directory, ports, relays };

        let copies = self.brokers.min(3);
        let settings = format!(
            "broker.id={id}\n\
             {listeners}\n\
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
        broker.process.spawn()?;
        Ok(broker)
    }
}

impl ClientPorts {
    /// The local listener comes first, because the console calls a broker at its first one.
    fn listener_settings(&self, for_peers: Option<Listener>) -> String {
        let (bound, advertised) = (self.local.address.clone(), self.local.address.clone());
        let local = Listener { name: "PLAINTEXT", protocol: "PLAINTEXT", bound, advertised };
        let class = self.class.as_ref().map(|(reserved, advertised)| Listener {
            name: "CLASS",
            protocol: "SASL_PLAINTEXT",
            bound: reserved.address.clone(),
            advertised: advertised.clone(),
        });
        let all = [local].into_iter().chain(for_peers).chain(class).collect_vec();
        format!(
            "listeners={}\nadvertised.listeners={}\nlistener.security.protocol.map={}",
            all.iter().map(|it| format!("{}://{}", it.name, it.bound)).join(","),
            all.iter().map(|it| format!("{}://{}", it.name, it.advertised)).join(","),
            all.iter().map(|it| format!("{}:{}", it.name, it.protocol)).join(","),
        )
    }
}

fn broker_directory(cluster_directory: &Path, id: BrokerId) -> PathBuf {
    cluster_directory.join(format!("broker-{id}"))
}
