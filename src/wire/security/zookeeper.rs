//! How a session with ZooKeeper is secured: by the login in the `Client` section of the JAAS file,
//! and by TLS.

use std::io;
use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use tokio::net::TcpStream;
use zurau_zk::{Login, Options, Password, Protection};

use super::tls::{
    self, Certificate, Identity, Store, Stores, TlsClient, TlsOptions, default_truststore,
};
use super::{SetupError, jaas};
use crate::config::{Key, Properties, Settings, keys};

pub(super) const STORE_OPTIONS: [&str; 2] =
    ["-Dzookeeper.ssl.keyStore.location", "-Dzookeeper.ssl.trustStore.location"];
/// Each of Kafka's settings, with the Java option that gives its value when it is not set.
const JAVA_OPTIONS: [(&str, &str); 14] = [
    (keys::ZOOKEEPER_SSL_CLIENT_ENABLE.name, "-Dzookeeper.client.secure"),
    (keys::ZOOKEEPER_CLIENT_CNXN_SOCKET.name, "-Dzookeeper.clientCnxnSocket"),
    (keys::ZOOKEEPER_SSL_KEYSTORE_LOCATION.name, STORE_OPTIONS[0]),
    (keys::ZOOKEEPER_SSL_KEYSTORE_PASSWORD.name, "-Dzookeeper.ssl.keyStore.password"),
    (keys::ZOOKEEPER_SSL_KEYSTORE_TYPE.name, "-Dzookeeper.ssl.keyStore.type"),
    (keys::ZOOKEEPER_SSL_TRUSTSTORE_LOCATION.name, STORE_OPTIONS[1]),
    (keys::ZOOKEEPER_SSL_TRUSTSTORE_PASSWORD.name, "-Dzookeeper.ssl.trustStore.password"),
    (keys::ZOOKEEPER_SSL_TRUSTSTORE_TYPE.name, "-Dzookeeper.ssl.trustStore.type"),
    (keys::ZOOKEEPER_SSL_PROTOCOL.name, "-Dzookeeper.ssl.protocol"),
    (keys::ZOOKEEPER_SSL_ENABLED_PROTOCOLS.name, "-Dzookeeper.ssl.enabledProtocols"),
    (keys::ZOOKEEPER_SSL_CIPHER_SUITES.name, "-Dzookeeper.ssl.ciphersuites"),
    (HOST_CHECK.name, "-Dzookeeper.ssl.hostnameVerification"),
    ("zookeeper.ssl.crl.enable", "-Dzookeeper.ssl.crl"),
    ("zookeeper.ssl.ocsp.enable", "-Dzookeeper.ssl.ocsp"),
];
const HOST_CHECK: Key<String> = keys::ZOOKEEPER_SSL_ENDPOINT_IDENTIFICATION_ALGORITHM;
/// This is what ZooKeeper calls the switch for TLS.
const SECURE: &str = "zookeeper.client.secure";

/// The content of a tool's `--zk-tls-config-file`. Like the JAAS file, it holds for the process.
pub static TOOL_TLS_SETTINGS: OnceLock<Properties> = OnceLock::new();

/// How a broker reaches ZooKeeper, with the secrets that it has read for that.
#[derive(Clone)]
pub struct SecuredSession {
    pub options: Options,
    tls: Option<(TlsClient, Stores)>,
}

impl SecuredSession {
    pub fn new(settings: &Settings) -> Result<Self, SetupError> {
        let (password, tls) = (password()?, tls_settings(settings.file())?);
        let protects_znodes = settings.get(keys::ZOOKEEPER_SET_ACL);
        if protects_znodes && password.is_none() && !tls.as_ref().is_some_and(has_certificate) {
            return Err(SetupError::Missing(format!(
                "zookeeper.set.acl needs a login to ZooKeeper: a Client section in the file that \
                 KAFKA_OPTS names with {}, or TLS with zookeeper.ssl.keystore.location",
                jaas::FILE_OPTION
            )));
        }
        let protection = if protects_znodes { Protection::Always } else { Protection::Never };
        let tls = tls.as_ref().map(tls_client).transpose().inspect_err(|_| tls::forget_errors())?;
        let options = Options {
            connect: settings.get(keys::ZOOKEEPER_CONNECT),
            session_timeout: settings.millis(keys::ZOOKEEPER_SESSION_TIMEOUT_MS),
            connection_timeout: settings.zookeeper_connection_timeout(),
            create_chroot: true,
            login: Some(Login { password, protection }),
            tls: tls.as_ref().map(|(client, _)| Arc::new(client.clone()) as _),
        };
        Ok(Self { options, tls })
    }

    pub fn has_secrets(&self) -> bool {
        self.tls.is_some() || self.options.password().is_some()
    }

    pub fn has_same_secrets(&self, other: &Self) -> bool {
        self.stores() == other.stores() && self.password() == other.password()
    }

    /// Says why a running broker cannot go over from the earlier secrets to these.
    pub fn check_replaces(&self, earlier: &Self) -> Result<(), &'static str> {
        let kinds = |it: &Self| {
            let stores = it.stores().map(|it| (it.identity.is_some(), it.trusted.is_some()));
            (stores, it.password().is_some())
        };
        // The znodes belong to each name of their creator, and one name is enough to use them.
        let keeps_a_name =
            self.names().iter().zip(earlier.names()).any(|(a, b)| b.is_some() && *a == b);
        let login = self.options.login.as_ref();
        if kinds(self) != kinds(earlier) {
            Err("adding or removing a store or the login needs a restart")
        } else if login.is_some_and(|it| it.protection == Protection::Always) && !keeps_a_name {
            Err("under zookeeper.set.acl the znodes belong to the earlier user or subject")
        } else {
            Ok(())
        }
    }

    /// Makes the sessions that were opened with these options use the other's secrets when they
    /// next need them.
    pub fn adopt(&mut self, other: Self) {
        if let Some((ours, theirs)) = self.options.password().zip(other.password()) {
            ours.set(theirs);
        }
        if let Some(((ours, stores), (theirs, newer))) = self.tls.as_mut().zip(other.tls) {
            ours.adopt(&theirs);
            *stores = newer;
        }
    }

    pub fn certificates(&self) -> Vec<Certificate> {
        self.stores().map(Stores::certificates).unwrap_or_default()
    }

    fn stores(&self) -> Option<&Stores> {
        self.tls.as_ref().map(|(_, stores)| stores)
    }

    fn password(&self) -> Option<(String, String)> {
        self.options.password().map(Password::get)
    }

    fn names(&self) -> [Option<String>; 2] {
        let subject = self.stores().and_then(|it| it.identity.as_ref()).map(Identity::subject);
        [self.password().map(|(user, _)| user), subject]
    }
}

/// Like Kafka's tools, ours protect the znodes that they create whenever they have a password. A
/// certificate is often there only because ZooKeeper demands one, and may not be the brokers' own.
pub fn tool_options(connect: &str) -> Result<Options, SetupError> {
    let (password, tls) = (password()?, tls_settings(TOOL_TLS_SETTINGS.get_or_init(<_>::default))?);
    let protection = match password {
        Some(_) => Protection::Always,
        None if tls.as_ref().is_some_and(has_certificate) => Protection::AsTheBrokersDo,
        None => Protection::Never,
    };
    let tls = tls.as_ref().map(tls_client).transpose()?.map(|(client, _)| Arc::new(client) as _);
    Ok(Options { login: Some(Login { password, protection }), tls, ..Options::for_tool(connect) })
}

fn password() -> Result<Option<Password>, SetupError> {
    let wanted = jaas::java_option("-Dzookeeper.sasl.client");
    if wanted.is_some_and(|wanted| !wanted.eq_ignore_ascii_case("true")) {
        return Ok(None);
    }
    let section = jaas::java_option("-Dzookeeper.sasl.clientconfig").unwrap_or("Client".into());
    let Some(mut module) = jaas::from_file(&[&section])?.into_iter().next() else {
        return Ok(None);
    };
    match (module.options.remove("username"), module.options.remove("password")) {
        (Some(user), Some(password)) => Ok(Some(Password::new(user, password))),
        _ => Err(SetupError::Missing(format!(
            "The {section} section of the JAAS file needs a username and a password: zurau logs \
             in to ZooKeeper with DIGEST-MD5, and has no Kerberos"
        ))),
    }
}

/// The TLS settings of a file, completed from Java's options. `None` if TLS is off.
fn tls_settings(file: &Properties) -> Result<Option<Settings>, SetupError> {
    let enable = keys::ZOOKEEPER_SSL_CLIENT_ENABLE;
    let mut merged = Properties::new();
    for (name, option) in JAVA_OPTIONS {
        let of_java = jaas::java_option(option).map(|value| match value {
            _ if name != HOST_CHECK.name => value,
            _ if value.eq_ignore_ascii_case("false") => String::new(),
            _ => "HTTPS".to_owned(),
        });
        merged.extend(file.get(name).cloned().or(of_java).map(|value| (name.to_owned(), value)));
    }
    // To ignore a misspelt name, or stores without the switch, could mean plain text by mistake.
    let is_for_tls = |name: &&String| name.starts_with("zookeeper.ssl.") || *name == SECURE;
    for name in file.keys().filter(is_for_tls) {
        if !merged.contains_key(name) {
            let meant = JAVA_OPTIONS.iter().find(|(_, option)| option[2..] == **name);
            let hint = meant.map_or(String::new(), |(meant, _)| format!("; its name is {meant}"));
            return Err(SetupError::Missing(format!("Kafka has no setting {name}{hint}")));
        }
        if name.ends_with(".location")
            && !file[name].is_empty()
            && !merged.contains_key(enable.name)
        {
            return Err(SetupError::Missing(format!(
                "{name} needs {}=true, or false to reach ZooKeeper without TLS",
                enable.name
            )));
        }
    }
    Ok(Some(Settings::new(merged)?).filter(|settings| settings.get(enable)))
}

fn has_certificate(settings: &Settings) -> bool {
    settings.get(keys::ZOOKEEPER_SSL_KEYSTORE_LOCATION).is_some_and(|path| !path.is_empty())
}

fn tls_client(settings: &Settings) -> Result<(TlsClient, Stores), SetupError> {
    let store = |location, password, kind: Key<Option<String>>| {
        // As in ZooKeeper, a store without a type has that of its file's name.
        Store::at(settings, location, password, |path| {
            let by_name = if path.to_lowercase().ends_with(".pem") { "PEM" } else { "JKS" };
            settings.get(kind).filter(|kind| !kind.is_empty()).unwrap_or(by_name.into())
        })
    };
    let truststore = store(
        keys::ZOOKEEPER_SSL_TRUSTSTORE_LOCATION,
        keys::ZOOKEEPER_SSL_TRUSTSTORE_PASSWORD,
        keys::ZOOKEEPER_SSL_TRUSTSTORE_TYPE,
    );
    let list = |key: Key<Vec<String>>| (key.name, settings.get(key));
    let mut protocols = list(keys::ZOOKEEPER_SSL_ENABLED_PROTOCOLS);
    if protocols.1.is_empty() {
        let key = keys::ZOOKEEPER_SSL_PROTOCOL;
        protocols = match settings.get(key) {
            any if any == "TLS" => (key.name, vec!["TLSv1.2".into(), "TLSv1.3".into()]),
            one => (key.name, vec![one]),
        };
    }
    let profile = TlsOptions {
        keystore: store(
            keys::ZOOKEEPER_SSL_KEYSTORE_LOCATION,
            keys::ZOOKEEPER_SSL_KEYSTORE_PASSWORD,
            keys::ZOOKEEPER_SSL_KEYSTORE_TYPE,
        ),
        key_password: None,
        truststore: truststore.or_else(default_truststore),
        protocols,
        suites: list(keys::ZOOKEEPER_SSL_CIPHER_SUITES),
        checks_host: !settings.get(HOST_CHECK).is_empty(),
    };
    let stores = profile.read()?;
    Ok((TlsClient::new(&profile, &stores)?, stores))
}

impl zurau_zk::Tls for TlsClient {
    fn secure<'a>(
        &'a self,
        socket: TcpStream,
        host: &'a str,
    ) -> BoxFuture<'a, io::Result<Box<dyn zurau_zk::Stream>>> {
        Box::pin(async move {
            let address = socket.peer_addr()?.ip();
            let stream = self.connect(socket, host, |it| it.include_for_zookeeper(host, address));
            Ok(Box::new(stream.await?) as _)
        })
    }
}
