//! Where a broker listens and what it advertises, worked out from a dozen settings.

use std::collections::HashMap;
use std::net::IpAddr;

use itertools::Itertools;

use super::{ConfigError, Key, Settings, keys};
use crate::ids::{Address, Endpoint, SecurityProtocol};

const CHECKED: &str = "listeners are checked when settings are made";

impl Settings {
    /// Where to bind. An empty host is every interface, and port 0 is any free port.
    pub fn listeners(&self) -> Vec<Endpoint> {
        self.parse_listeners().expect(CHECKED)
    }

    /// What to tell clients and peers. An empty host stands for this machine's canonical name, and
    /// port 0 for the port that the listener of the same name was given.
    pub fn advertised_listeners(&self) -> Vec<Endpoint> {
        self.parse_advertised_listeners().expect(CHECKED)
    }

    /// The name of the listener on which brokers reach each other.
    pub fn inter_broker_listener(&self) -> String {
        let name = self.get(keys::INTER_BROKER_LISTENER_NAME);
        name.unwrap_or_else(|| self.get(keys::SECURITY_INTER_BROKER_PROTOCOL)).to_uppercase()
    }

    /// The name of the listener that is kept for the controller, if one is.
    pub fn control_plane_listener(&self) -> Option<String> {
        self.get(keys::CONTROL_PLANE_LISTENER_NAME).map(|name| name.to_uppercase())
    }

    /// Where to serve metrics and health, if anywhere.
    pub fn http_listener(&self) -> Option<Address> {
        self.parse_http_listener().expect(CHECKED)
    }

    /// Hosts or addresses with a connection limit of their own.
    pub fn max_connections_overrides(&self) -> Vec<(String, usize)> {
        self.parse_max_connections_overrides().expect(CHECKED)
    }

    pub(super) fn check_listeners(&self) -> Result<(), ConfigError> {
        let (bound, advertised) = (self.parse_listeners()?, self.parse_advertised_listeners()?);
        self.parse_http_listener()?;
        let overrides = self.parse_max_connections_overrides()?;
        let has = |list: &[Endpoint], name: &str| list.iter().any(|one| one.listener == name);
        let inter_broker = self.inter_broker_listener();
        let control_plane = self.control_plane_listener();
        let ports = bound.iter().map(|endpoint| endpoint.address.port).filter(|&port| port != 0);
        let wildcard = (advertised.iter())
            .find_map(|endpoint| endpoint.address.host.parse().ok().filter(IpAddr::is_unspecified));

        let conflict = if let Some(port) = ports.duplicates().next() {
            format!("listeners has port {port} twice")
        } else if let Some(stray) = advertised.iter().find(|one| !has(&bound, &one.listener)) {
            format!("advertised.listeners has {}, which is not in listeners", stray.listener)
        } else if let Some(wildcard) = wildcard {
            format!(
                "{wildcard} cannot be advertised; set advertised.listeners to an address that \
                 clients can reach"
            )
        } else if self.get(keys::INTER_BROKER_LISTENER_NAME).is_some()
            && self.file.contains_key(keys::SECURITY_INTER_BROKER_PROTOCOL.name)
        {
            "Set only one of inter.broker.listener.name and security.inter.broker.protocol".into()
        } else if !has(&advertised, &inter_broker) {
            let names = advertised.iter().map(|endpoint| &endpoint.listener).join(", ");
            format!(
                "No listener named {inter_broker} is advertised; set inter.broker.listener.name \
                 to one of: {names}"
            )
        } else if let Some(name) =
            control_plane.filter(|name| *name == inter_broker || !has(&advertised, name))
        {
            format!(
                "control.plane.listener.name is {name}, but must name an advertised listener \
                 other than the inter-broker one"
            )
        } else if self.get(keys::MAX_CONNECTIONS_PER_IP) == 0 && overrides.is_empty() {
            "max.connections.per.ip can be 0 only with max.connections.per.ip.overrides".into()
        } else {
            return Ok(());
        };
        Err(ConfigError::Conflict(conflict))
    }

    fn parse_listeners(&self) -> Result<Vec<Endpoint>, ConfigError> {
        let (host, port) = (self.get(keys::HOST_NAME), self.get(keys::PORT));
        let list = self.get(keys::LISTENERS).unwrap_or_else(|| plaintext(host, port));
        self.parse_endpoints(keys::LISTENERS, &list)
    }

    fn parse_advertised_listeners(&self) -> Result<Vec<Endpoint>, ConfigError> {
        let (host, port) = (self.get(keys::ADVERTISED_HOST_NAME), self.get(keys::ADVERTISED_PORT));
        let list = match self.get(keys::ADVERTISED_LISTENERS) {
            Some(list) => list,
            None if host.is_none() && port.is_none() => return self.parse_listeners(),
            None => plaintext(
                host.unwrap_or_else(|| self.get(keys::HOST_NAME)),
                port.unwrap_or_else(|| self.get(keys::PORT)),
            ),
        };
        self.parse_endpoints(keys::ADVERTISED_LISTENERS, &list)
    }

    fn parse_endpoints<T>(&self, key: Key<T>, list: &str) -> Result<Vec<Endpoint>, ConfigError> {
        let protocols = self.parse_protocol_map()?;
        let mut endpoints: Vec<Endpoint> = Vec::new();
        for entry in entries(list) {
            let invalid = |reason: &str| invalid(key, entry, reason);
            let (listener, address) = (entry.split_once("://"))
                .and_then(|(name, address)| Some((name.to_uppercase(), address.parse().ok()?)))
                .ok_or_else(|| invalid("Expected NAME://HOST:PORT"))?;
            let protocol = *(protocols.get(&listener))
                .ok_or_else(|| invalid("The name is not in listener.security.protocol.map"))?;
            if endpoints.iter().any(|earlier| earlier.listener == listener) {
                return Err(invalid("Each listener must have a name of its own"));
            }
            endpoints.push(Endpoint { listener, protocol, address });
        }
        Ok(endpoints)
    }

    fn parse_protocol_map(&self) -> Result<HashMap<String, SecurityProtocol>, ConfigError> {
        let key = keys::LISTENER_SECURITY_PROTOCOL_MAP;
        self.parse_map(key, "Expected NAME:PROTOCOL", |name, protocol| {
            Some((name.to_uppercase(), SecurityProtocol::named(protocol)?))
        })
    }

    fn parse_max_connections_overrides(&self) -> Result<Vec<(String, usize)>, ConfigError> {
        let key = keys::MAX_CONNECTIONS_PER_IP_OVERRIDES;
        self.parse_map(key, "Expected HOST:COUNT", |host, count| {
            Some((host.trim_matches(['[', ']']).to_owned(), count.parse().ok()?))
        })
    }

    /// Reads `LEFT:RIGHT,LEFT:RIGHT`.
    fn parse_map<T, Map: FromIterator<T>>(
        &self,
        key: Key<String>,
        expected: &str,
        parse: impl Fn(&str, &str) -> Option<T>,
    ) -> Result<Map, ConfigError> {
        let list = self.get(key);
        let pairs = entries(&list).map(|entry| {
            let pair = entry.rsplit_once(':');
            pair.and_then(|(left, right)| parse(left.trim(), right.trim()))
                .ok_or_else(|| invalid(key, entry, expected))
        });
        pairs.collect()
    }

    fn parse_http_listener(&self) -> Result<Option<Address>, ConfigError> {
        let key = keys::ZURAU_HTTP_LISTENER;
        let parse = |text: String| {
            let address = text.strip_prefix("http://").unwrap_or(&text).parse();
            address.map_err(|_| invalid(key, &text, "Expected HOST:PORT"))
        };
        self.get(key).map(parse).transpose()
    }
}

/// The listener that the settings from before `listeners` describe.
fn plaintext(host: String, port: i32) -> String {
    format!("PLAINTEXT://{host}:{port}")
}

fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|entry| !entry.is_empty())
}

fn invalid<T>(key: Key<T>, value: &str, reason: &str) -> ConfigError {
    ConfigError::Invalid { name: key.name.into(), value: value.into(), reason: reason.into() }
}
