//! The two brokers that can be measured, and how each is started.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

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
    pub fn kafka() -> Option<Self> {
        kafka_home().map(|_| Self::Kafka)
    }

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

pub fn kafka_home() -> Option<PathBuf> {
    std::env::var_os("KAFKA_HOME").map(PathBuf::from)
}

/// Cargo's folder for this profile, which holds the broker and, under `examples`, this program.
pub fn built() -> Result<PathBuf> {
    let mut path = std::env::current_exe()?;
    ensure!(path.pop() && path.pop(), "the benchmark runs from Cargo's target folder");
    Ok(path)
}
