//! Reaches a server of the ensemble: the connect string, the addresses of each name, TLS, the
//! login, and the check of the server's version.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::lookup_host;
use tokio::time::timeout;
use zookeeper_client::{Acls, Client, CreateMode, Error as ClientError, SaslOptions, SessionInfo};

use crate::tunnel::Tunnel;
use crate::{Error, Login, Password, Result, Tls};

const DEFAULT_PORT: u16 = 2181;

#[derive(Clone, Debug)]
pub struct Options {
    /// As `zookeeper.connect`: hosts separated by commas, then an optional chroot.
    pub connect: String,
    pub session_timeout: Duration,
    /// How long the first connect may take.
    pub connection_timeout: Duration,
    pub create_chroot: bool,
    pub login: Option<Login>,
    pub tls: Option<Arc<dyn Tls>>,
}

impl Options {
    /// For a short-lived command, which creates nothing by connecting.
    pub fn for_tool(connect: &str) -> Self {
        Self {
            connect: connect.to_owned(),
            session_timeout: Duration::from_secs(30),
            connection_timeout: Duration::from_secs(10),
            create_chroot: false,
            login: None,
            tls: None,
        }
    }

    pub fn password(&self) -> Option<&Password> {
        self.login.as_ref()?.password.as_ref()
    }

    pub(crate) fn unreachable(&self, waited: Duration) -> Error {
        Error::Unreachable { connect: self.connect.clone(), waited }
    }

    pub(crate) fn invalid(&self, reason: &'static str) -> Error {
        Error::InvalidConnectString { connect: self.connect.clone(), reason }
    }

    pub(crate) fn tunnel_error(&self, cause: &std::io::Error) -> Error {
        let reason = format!("cannot listen on the loopback interface: {cause}");
        Error::Tls { server: self.connect.clone(), reason }
    }

    /// Empty for the root.
    pub(crate) fn chroot(&self) -> &str {
        let start = self.connect.find('/').unwrap_or(self.connect.len());
        self.connect[start..].trim().trim_end_matches('/')
    }

    pub fn hosts(&self) -> Result<Vec<(String, u16)>> {
        let list = self.connect.split('/').next().unwrap_or_default();
        let entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let hosts = entries.map(|entry| {
            let (host, port) = match entry.rsplit_once(':') {
                Some((host, port)) if !entry.ends_with(']') => (host, port.parse().ok()),
                _ => (entry, Some(DEFAULT_PORT)),
            };
            match (host.trim_matches(['[', ']']), port) {
                ("", _) => Err(self.invalid("a host is empty")),
                (_, None | Some(0)) => Err(self.invalid("a port is not from 1 to 65535")),
                (host, Some(port)) => Ok((host.to_owned(), port)),
            }
        });
        let hosts = hosts.collect::<Result<Vec<_>>>()?;
        if hosts.is_empty() { Err(self.invalid("it names no host")) } else { Ok(hosts) }
    }
}

/// Lives on the session's thread, for as long as any client that it has made.
pub(crate) struct Connector {
    options: Arc<Options>,
    hosts: Vec<(String, u16)>,
    /// With TLS there is one for each host.
    tunnels: Vec<Arc<Tunnel>>,
}

impl Connector {
    pub fn new(options: Arc<Options>) -> Result<Self> {
        let (hosts, mut tunnels) = (options.hosts()?, Vec::new());
        if let Some(tls) = &options.tls {
            for (host, port) in &hosts {
                let tunnel = Tunnel::new(host, *port, tls.clone(), options.session_timeout);
                tunnels.push(tunnel.map_err(|cause| options.tunnel_error(&cause))?);
            }
        }
        Ok(Self { options, hosts, tunnels })
    }

    /// Carries the connections of clients under TLS, and never ends.
    pub async fn serve_tunnels(&self) {
        join_all(self.tunnels.iter().map(Tunnel::serve)).await;
        std::future::pending().await
    }

    /// Why TLS last failed, if that is why no server has answered.
    pub fn tls_failure(&self) -> Option<Error> {
        self.tunnels.iter().find_map(|tunnel| tunnel.failure())
    }

    /// Tries each server once, for a new session or to resume one. The client has no chroot.
    pub async fn connect(&self, resumed: Option<&SessionInfo>) -> Result<Client> {
        let mut connector = Client::connector()
            .with_session_timeout(self.options.session_timeout)
            .with_fail_eagerly();
        if let Some(session) = resumed {
            connector = connector.with_session(session.clone());
        }
        if let Some((user, password)) = self.options.password().map(Password::get) {
            connector = connector.with_sasl(SaslOptions::digest_md5(user, password));
        }
        let endpoints = self.endpoints().await.join(",");
        let client = connector.connect(&endpoints).await.map_err(Error::Request)?;
        // This server may lag behind the one that an earlier session read from.
        client.sync("/").await?;
        self.check_version(&client).await?;
        Ok(client)
    }

    /// Of a name's addresses the library uses the first that accepts a connection, even if that
    /// server is frozen or has no quorum. So each address is listed for itself. The name is listed
    /// too, because the library looks it up at every reconnect, and its addresses may change.
    async fn endpoints(&self) -> Vec<String> {
        if self.options.tls.is_some() {
            return self.tunnels.iter().map(|tunnel| tunnel.local_address.to_string()).collect();
        }
        let of_hosts = self.hosts.iter().map(async |(host, port)| {
            // A name whose lookup is slow must not keep the session from the other hosts.
            let found = timeout(self.options.session_timeout / 6, lookup_host((&**host, *port)));
            let addresses = found.await.into_iter().flatten().flatten();
            let mut endpoints: Vec<_> = addresses.map(|address| address.to_string()).collect();
            if endpoints.len() == 1 {
                endpoints.clear();
            }
            // The library takes any host in brackets, and needs them around an IPv6 address.
            endpoints.push(format!("[{host}]:{port}"));
            endpoints
        });
        join_all(of_hosts).await.concat()
    }

    async fn check_version(&self, client: &Client) -> Result<()> {
        // This znode came with 3.5, but a standalone server with the data of 3.4 lacks it too.
        if client.check_stat("/zookeeper/config").await?.is_some() {
            return Ok(());
        }
        // The library creates with a request that came with 3.5. This path always exists, so a
        // server that knows the request refuses it, and nothing changes.
        let mode = CreateMode::Persistent.with_acls(Acls::anyone_read());
        match client.create("/zookeeper", &[], &mode).await {
            Err(ClientError::Unimplemented) => Err(Error::TooOld(self.options.connect.clone())),
            Ok(_) | Err(ClientError::NodeExists | ClientError::NoAuth) => Ok(()),
            Err(other) => Err(other.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connect_string_may_have_stray_spaces_and_slashes() {
        for (connect, hosts, chroot) in [
            ("a:1", &[("a", 1)][..], ""),
            (" a:1, b ,/kafka/one/ ", &[("a", 1), ("b", 2181)], "/kafka/one"),
            ("[::1]:2,[::2]/", &[("::1", 2), ("::2", 2181)], ""),
        ] {
            let options = Options::for_tool(connect);
            let hosts = hosts.iter().map(|&(host, port)| (host.to_owned(), port)).collect();
            assert_eq!((options.hosts(), options.chroot()), (Ok(hosts), chroot));
        }
    }

    #[test]
    fn a_connect_string_needs_hosts_and_valid_ports() {
        for connect in ["", "/kafka", ":2181", "a:0", "a:x", "a:1,b:65536"] {
            assert!(Options::for_tool(connect).hosts().is_err(), "{connect}");
        }
    }
}
