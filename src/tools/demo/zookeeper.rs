//! One ZooKeeper server or an ensemble of three, from the system's package or from
//! `ZOOKEEPER_HOME`, and the role that each server reports.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, io};

use futures_util::future::{join_all, try_join_all};
use itertools::Itertools;
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use zurau_wire::ids::Address;
use zurau_zk::{Options, Zookeeper};

use super::child::Reservation;
use super::{Child, LaunchError};

pub(super) const ZOOKEEPER_PORT: u16 = 2181;
const ENSEMBLE_SIZE: u8 = 3;
const SHIPPED_SETTINGS: &str = include_str!("zookeeper.properties");
const SETTINGS_FILE: &str = "./zookeeper.properties";
const PACKAGED_JAR: &str = "/usr/share/java/zookeeper.jar";
/// The package's jar names its dependencies, but no logger, nor the part of Netty that TLS needs.
const PACKAGED_EXTRAS: &str = "/usr/share/java/slf4j-simple.jar:/usr/share/java/netty-codec.jar";
const JAVA_OPTIONS: [&str; 6] = [
    "-Xmx768m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    // A server without a quorum otherwise asks for votes ever more rarely, up to once a minute.
    "-Dzookeeper.fastleader.maxNotificationInterval=1000",
    // This class logs every question about the role, and every client that it turns away.
    "-Dorg.slf4j.simpleLogger.log.org.apache.zookeeper.server.NIOServerCnxn=error",
];

/// Short, because ZooKeeper 3.8.0 may never answer a connection made while it starts, and the
/// client waits a share of its session timeout before it makes another.
const LAUNCHER_SESSION: Duration = Duration::from_secs(3);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const ROLE_TIMEOUT: Duration = Duration::from_secs(1);
const BETWEEN_POLLS: Duration = Duration::from_secs(1);
const BETWEEN_POLLS_IN_ELECTION: Duration = Duration::from_millis(100);
const LONGEST_REPORT: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Leader,
    Follower,
    /// The only server.
    Standalone,
    /// It runs but serves no client: it is starting, or is not part of a quorum.
    Looking,
    Down,
}

impl Role {
    pub fn serves(self) -> bool {
        !matches!(self, Self::Looking | Self::Down)
    }

    pub fn leads(self) -> bool {
        matches!(self, Self::Leader | Self::Standalone)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct ZookeeperServer {
    pub id: u8,
    pub role: Role,
}

/// Whether more than half of the servers run.
pub(super) fn majority_runs(servers: &[ZookeeperServer]) -> bool {
    servers.iter().filter(|server| server.role != Role::Down).count() > servers.len() / 2
}

/// The demo's own servers. There are none if it was given a ZooKeeper.
#[derive(Default)]
pub struct LocalZookeeper {
    /// In the order of their ids, which start at 1.
    pub servers: Vec<LocalServer>,
    /// In the same order. A server is `Down` exactly while it has no process.
    pub roles: watch::Sender<Vec<ZookeeperServer>>,
}

pub struct LocalServer {
    pub process: Child,
    client_port: Reservation,
    /// Where followers reach it as their leader, and where it takes votes.
    _peer_ports: Option<[Reservation; 2]>,
}

impl LocalZookeeper {
    /// Returns a session once every server serves. The first one takes `port` if that is free.
    pub async fn start(
        directory: &Path,
        ensemble: bool,
        port: u16,
    ) -> Result<(Self, Zookeeper), LaunchError> {
        let (alone, first_member) = (directory.join("zookeeper"), member_directory(directory, 1));
        // The brokers' logs are worth nothing without the znodes that were made with them.
        if ensemble && alone.exists() {
            return Err(LaunchError::HoldsOneZookeeper(directory.to_owned()));
        } else if !ensemble && first_member.exists() {
            return Err(LaunchError::HoldsEnsemble(directory.to_owned()));
        }
        let port = Reservation::new(port).or_else(|_| Reservation::new(0))?;
        let servers = match ensemble {
            true => prepare_ensemble(directory, port)?,
            false => vec![LocalServer::prepare("ZooKeeper".to_owned(), &alone, port, "")?],
        };
        let mut this = Self { servers, roles: watch::Sender::default() };
        this.servers.iter_mut().try_for_each(|server| server.process.spawn())?;
        let roles = match ensemble {
            true => try_join_all(this.servers.iter_mut().map(LocalServer::until_serving)).await?,
            false => vec![Role::Standalone],
        };
        this.roles.send_replace(numbered(roles));
        let options = Options {
            session_timeout: LAUNCHER_SESSION,
            connection_timeout: CONNECT_TIMEOUT,
            ..Options::for_tool(&this.connect_string())
        };
        let session = this.servers[0].process.until(Zookeeper::connect(options)).await??;
        Ok((this, session))
    }

    pub fn connect_string(&self) -> String {
        self.servers.iter().map(|server| &server.client_port.address).join(",")
    }

    /// Starts the servers that are down, and gives their ids.
    pub fn start_those_down(&mut self) -> Result<Vec<u8>, LaunchError> {
        let mut started = Vec::new();
        for (id, server) in (1..).zip(&mut self.servers) {
            if server.process.pid().is_none() {
                server.process.spawn()?;
                self.roles.send_modify(|roles| roles[usize::from(id) - 1].role = Role::Looking);
                started.push(id);
            }
        }
        Ok(started)
    }

    /// Finds the server whose process has just ended, if it was a server's.
    pub fn mark_as_down(&self) -> Option<u8> {
        let has_ended = |(server, known): (&LocalServer, &ZookeeperServer)| {
            server.process.pid().is_none() && known.role != Role::Down
        };
        let nth = self.servers.iter().zip(&*self.roles.borrow()).position(has_ended)?;
        self.roles.send_modify(|roles| roles[nth].role = Role::Down);
        Some(self.roles.borrow()[nth].id)
    }

    /// Asks the servers for their roles until one has changed, and gives them all. The result holds
    /// only if no server was started or has ended meanwhile.
    pub fn changed_roles(&self) -> impl Future<Output = Vec<ZookeeperServer>> + use<> {
        let known = self.roles.borrow().clone();
        let addresses = self.servers.iter().map(|it| it.client_port.address.clone()).collect_vec();
        let in_election = majority_runs(&known) && known.iter().any(|it| it.role == Role::Looking);
        let has_leader = known.iter().any(|it| it.role.leads());
        // What servers reported is out of date once their leader or its majority has ended.
        let outdated =
            known.iter().any(|it| it.role.serves()) && !(has_leader && majority_runs(&known));
        let pause = if in_election || outdated { BETWEEN_POLLS_IN_ELECTION } else { BETWEEN_POLLS };
        async move {
            loop {
                sleep(pause).await;
                let asked = addresses.iter().zip(&known).map(|(address, known)| async move {
                    match known.role {
                        Role::Down => Role::Down,
                        last => ask_role(address).await.unwrap_or(last),
                    }
                });
                let roles = numbered(join_all(asked).await);
                if roles != known {
                    return roles;
                }
            }
        }
    }
}

impl LocalServer {
    fn prepare(
        name: String,
        directory: &Path,
        client_port: Reservation,
        more_settings: &str,
    ) -> Result<Self, LaunchError> {
        let mut java = zookeeper_command(JAVA_OPTIONS, Path::new(SETTINGS_FILE))?;
        java.current_dir(directory);

        let settings = format!(
            "{SHIPPED_SETTINGS}\n\
             # This cluster's own settings, which override those above.\n\
             dataDir=./data\n\
             clientPort={}\n\
             tickTime=200\n\
             maxSessionTimeout=60000\n\
             {more_settings}",
            client_port.address.port
        );
        fs::create_dir_all(directory.join("data"))
            .and_then(|()| fs::write(directory.join(SETTINGS_FILE), settings))
            .map_err(LaunchError::at(directory))?;
        let process = Child::new(name, java.into(), directory.join("zookeeper.log"));
        Ok(Self { process, client_port, _peer_ports: None })
    }

    async fn until_serving(&mut self) -> Result<Role, LaunchError> {
        let address = &self.client_port.address;
        let serving = async {
            loop {
                match ask_role(address).await {
                    Some(role) if role.serves() => return role,
                    _ => sleep(BETWEEN_POLLS_IN_ELECTION).await,
                }
            }
        };
        self.process.until(serving).await
    }
}

fn prepare_ensemble(directory: &Path, first: Reservation) -> Result<Vec<LocalServer>, LaunchError> {
    // Both limits are ten seconds, in ticks. A member that is killed is missed at once anyway, by
    // its closed connections. An election that goes wrong is repeated only after `initLimit`.
    let mut settings = "initLimit=50\nsyncLimit=50\n".to_owned();
    let (mut first, mut ports) = (Some(first), Vec::new());
    for id in 1..=ENSEMBLE_SIZE {
        let [quorum, election] = [Reservation::new(0)?, Reservation::new(0)?];
        settings += &format!("server.{id}={}:{}\n", quorum.address, election.address.port);
        ports.push((id, first.take().map_or_else(|| Reservation::new(0), Ok)?, [quorum, election]));
    }
    let members = ports.into_iter().map(|(id, client_port, peer_ports)| {
        let (name, directory) = (format!("ZooKeeper server {id}"), member_directory(directory, id));
        let server = LocalServer::prepare(name, &directory, client_port, &settings)?;
        fs::write(directory.join("data/myid"), format!("{id}\n"))
            .map_err(LaunchError::at(&directory))?;
        Ok(LocalServer { _peer_ports: Some(peer_ports), ..server })
    });
    members.collect()
}

fn member_directory(cluster_directory: &Path, id: u8) -> PathBuf {
    cluster_directory.join(format!("zookeeper-{id}"))
}

fn numbered(roles: Vec<Role>) -> Vec<ZookeeperServer> {
    (1..).zip(roles).map(|(id, role)| ZookeeperServer { id, role }).collect()
}

/// Asks with `srvr`, the one four-letter command that is allowed by default. `None` if the server
/// gives no answer in time.
async fn ask_role(address: &Address) -> Option<Role> {
    let ask = async {
        let mut server = TcpStream::connect((address.host.as_str(), address.port)).await?;
        server.write_all(b"srvr").await?;
        let mut report = String::new();
        server.take(LONGEST_REPORT).read_to_string(&mut report).await?;
        io::Result::Ok(report)
    };
    let report = timeout(ROLE_TIMEOUT, ask).await.ok()?.ok().filter(|it| !it.is_empty())?;
    Some(match report.lines().find_map(|line| line.strip_prefix("Mode: ")) {
        Some("leader") => Role::Leader,
        Some("follower") => Role::Follower,
        Some("standalone") => Role::Standalone,
        _ => Role::Looking,
    })
}

/// Java, with these options, as a ZooKeeper server.
pub fn zookeeper_command(
    options: impl IntoIterator<Item = impl AsRef<OsStr>>,
    settings: &Path,
) -> Result<Command, LaunchError> {
    let mut java = Command::new("java");
    java.args(options)
        .args(["-cp", &class_path()?, "org.apache.zookeeper.server.quorum.QuorumPeerMain"])
        .arg(settings)
        // Under another locale Java cannot name a directory that is not ASCII.
        .env("LC_ALL", "C.UTF-8");
    Ok(java)
}

fn class_path() -> Result<String, LaunchError> {
    let existing = |path: PathBuf| path.canonicalize().map_err(|_| LaunchError::NoZookeeper(path));
    Ok(match env::var_os("ZOOKEEPER_HOME").filter(|home| !home.is_empty()) {
        Some(home) => format!("{}/*", existing(Path::new(&home).join("lib"))?.display()),
        None => format!("{}:{PACKAGED_EXTRAS}", existing(PACKAGED_JAR.into())?.display()),
    })
}
