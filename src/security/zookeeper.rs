//! The login to ZooKeeper, from the `Client` section of the JAAS file.

use zurau_zk::{Login, Options};

use super::{SetupError, jaas};
use crate::config::{Settings, keys};

pub fn broker_options(settings: &Settings) -> Result<Options, SetupError> {
    let protects_znodes = settings.get(keys::ZOOKEEPER_SET_ACL);
    let login = login(protects_znodes)?;
    if protects_znodes && login.is_none() {
        return Err(SetupError::Missing(format!(
            "zookeeper.set.acl needs a login to ZooKeeper: a Client section in the file that \
             KAFKA_OPTS names with {}",
            jaas::FILE_OPTION
        )));
    }
    Ok(Options {
        connect: settings.get(keys::ZOOKEEPER_CONNECT),
        session_timeout: settings.millis(keys::ZOOKEEPER_SESSION_TIMEOUT_MS),
        connection_timeout: settings.zookeeper_connection_timeout(),
        create_chroot: true,
        login,
    })
}

/// Like Kafka's tools, ours protect the znodes that they create whenever they have a login.
pub fn tool_options(connect: &str) -> Result<Options, SetupError> {
    Ok(Options { login: login(true)?, ..Options::for_tool(connect) })
}

fn login(protects_znodes: bool) -> Result<Option<Login>, SetupError> {
    let wanted = jaas::java_option("-Dzookeeper.sasl.client");
    if wanted.is_some_and(|wanted| !wanted.eq_ignore_ascii_case("true")) {
        return Ok(None);
    }
    let section = jaas::java_option("-Dzookeeper.sasl.clientconfig").unwrap_or("Client".into());
    let Some(mut module) = jaas::from_file(&[&section])?.into_iter().next() else {
        return Ok(None);
    };
    match (module.options.remove("username"), module.options.remove("password")) {
        (Some(user), Some(password)) => Ok(Some(Login { user, password, protects_znodes })),
        _ => Err(SetupError::Missing(format!(
            "The {section} section of the JAAS file needs a username and a password: zurau logs \
             in to ZooKeeper with DIGEST-MD5, and has no Kerberos"
        ))),
    }
}
