//! A single ZooKeeper server, from the system's package or from `ZOOKEEPER_HOME`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use super::child::Reservation;
use super::{Child, LaunchError};

pub(super) const ZOOKEEPER_PORT: u16 = 2181;
const SHIPPED_SETTINGS: &str = include_str!("zookeeper.properties");
const SETTINGS_FILE: &str = "./zookeeper.properties";
const PACKAGED_JAR: &str = "/usr/share/java/zookeeper.jar";
/// The package's jar names its dependencies, but no logger, nor the part of Netty that TLS needs.
const PACKAGED_EXTRAS: &str = "/usr/share/java/slf4j-simple.jar:/usr/share/java/netty-codec.jar";

pub struct LocalZookeeper {
    pub process: Child,
    pub port: Reservation,
}

impl LocalZookeeper {
    pub fn prepare(directory: &Path, port: Reservation) -> Result<Self, LaunchError> {
        let options = ["-Xmx256m", "-XX:+UseSerialGC", "-XX:-UsePerfData"];
        let mut java = zookeeper_command(options, Path::new(SETTINGS_FILE))?;
        java.current_dir(directory);

        let settings = format!(
            "{SHIPPED_SETTINGS}\n\
             # This cluster's own settings, which override those above.\n\
             dataDir=./data\n\
             clientPort={}\n\
             tickTime=200\n\
             maxSessionTimeout=60000\n",
            port.address.port
        );
        fs::create_dir_all(directory)
            .and_then(|()| fs::write(directory.join(SETTINGS_FILE), settings))
            .map_err(LaunchError::at(directory))?;
        let process =
            Child::new("ZooKeeper".to_owned(), java.into(), directory.join("zookeeper.log"));
        Ok(Self { process, port })
    }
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
