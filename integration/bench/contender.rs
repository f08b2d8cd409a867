//! The two brokers that can be measured, and how each is started.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

/// Takes the arguments of `zurau server`. Heap, collector and logging stay as Kafka ships them;
/// only the JMX port, which would listen on every interface, is left out.
const KAFKA_LAUNCHER: &str = r#"#!/bin/sh
export LOG_DIR="${2%/*}" EXTRA_ARGS= KAFKA_JMX_OPTS=-Dcom.sun.management.jmxremote.host=127.0.0.1
exec "$KAFKA_HOME/bin/kafka-server-start.sh" "$2"
"#;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contender {
    Zurau,
    Kafka,
}

impl Contender {
    /// The program that runs a broker, which may have to be written to `scratch`.
    pub fn program(self, scratch: &Path) -> Result<PathBuf> {
        match self {
            Self::Zurau => Ok(built()?.join("zurau")),
            Self::Kafka => {
                let launcher = scratch.join("kafka");
                fs::write(&launcher, KAFKA_LAUNCHER)?;
                fs::set_permissions(&launcher, fs::Permissions::from_mode(0o755))?;
                Ok(launcher)
            }
        }
    }
}

/// The release of Kafka that zurau is compared with. Each has its own goals.
#[derive(Clone, Copy)]
pub enum Peer {
    Kafka2_4,
    Kafka3_9,
}

impl Peer {
    /// The one in KAFKA_HOME, if that is set.
    pub fn find() -> Result<Option<Self>> {
        let Some(home) = kafka_home() else { return Ok(None) };
        let libs = home.join("libs");
        let jars =
            fs::read_dir(&libs).with_context(|| format!("cannot list {}", libs.display()))?;
        for jar in jars {
            // The broker's is named kafka_SCALA-VERSION.jar.
            let name = jar?.file_name().to_string_lossy().into_owned();
            match name.strip_prefix("kafka_").and_then(|rest| rest.split_once('-')) {
                Some((_, version)) if version.starts_with("2.4.") => {
                    return Ok(Some(Self::Kafka2_4));
                }
                Some((_, version)) if version.starts_with("3.9.") => {
                    return Ok(Some(Self::Kafka3_9));
                }
                _ => {}
            }
        }
        bail!("KAFKA_HOME must name a Kafka 2.4 or 3.9")
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Kafka2_4 => "Kafka 2.4",
            Self::Kafka3_9 => "Kafka 3.9",
        }
    }
}

pub fn kafka_home() -> Option<PathBuf> {
    std::env::var_os("KAFKA_HOME").map(PathBuf::from)
}

/// Cargo's folder for this profile, which holds the broker and, under `examples`, this program.
pub fn built() -> Result<PathBuf> {
    let mut path = std::env::current_exe()?;
    ensure!(path.pop() && path.pop(), "the benchmark runs from Cargo's target folder");
    Ok(path)
}
