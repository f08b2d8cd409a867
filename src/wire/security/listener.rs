//! The secrets of one listener as they were read, with the acceptor and the dialer made of them.
//!
//! Each [`Part`] can be read again and replaced by itself, so that a broker can take a good
//! truststore while it refuses a keystore that came with it.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use openssl::ssl::SslVerifyMode;
use openssl::x509::X509;

use super::sasl::{Account, EnabledMechanisms, Login, Mechanism, Users};
use super::tls::{self, Certificate, Hosts, Identity, NameRules, Stores, TlsClient, TlsServer};
use super::{ANONYMOUS, Acceptor, Dialer, SetupError, jaas, zookeeper};
use crate::clock;
use crate::config::{Layer, Settings, keys};
use crate::ids::Endpoint;

/// A larger truststore is not published, because every broker reads what every other publishes.
const MOST_PUBLISHED: usize = 32;

/// In an order in which they can be replaced one by one: what admits others comes before what
/// needs to be admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Truststore,
    Users,
    Keystore,
    Login,
}

impl Part {
    pub const ALL: [Self; 4] = [Self::Truststore, Self::Users, Self::Keystore, Self::Login];

    /// Whether this part depends on a setting, given that it is one of a listener's secrets.
    pub fn depends_on(self, setting: &str) -> bool {
        let is_jaas = setting.ends_with(keys::SASL_JAAS_CONFIG.name);
        match self {
            Self::Users | Self::Login => is_jaas,
            Self::Truststore => setting.contains(".ssl.truststore."),
            Self::Keystore => setting.contains(".ssl.key"),
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Truststore => "truststore",
            Self::Users => "PLAIN users",
            Self::Keystore => "keystore",
            Self::Login => "login",
        })
    }
}

/// The new content of one part.
pub struct Secret {
    pub part: Part,
    content: Secrets,
}

/// A part that the listener does not use is empty.
#[derive(Clone, Default, PartialEq)]
struct Secrets {
    stores: Stores,
    users: Users,
    account: Option<Arc<Account>>,
}

impl Secrets {
    fn take(&mut self, part: Part, from: &Self) {
        match part {
            Part::Truststore => self.stores.trusted.clone_from(&from.stores.trusted),
            Part::Users => self.users.clone_from(&from.users),
            Part::Keystore => self.stores.identity.clone_from(&from.stores.identity),
            Part::Login => self.account.clone_from(&from.account),
        }
    }
}

/// One listener under one version of the broker's settings.
struct Source<'a> {
    settings: &'a Settings,
    /// With the listener's own settings in place of the general ones.
    own: Settings,
    endpoint: &'a Endpoint,
}

impl<'a> Source<'a> {
    fn new(settings: &'a Settings, endpoint: &'a Endpoint) -> Result<Self, SetupError> {
        Ok(Self { settings, own: settings.for_listener(&endpoint.listener)?, endpoint })
    }

    fn is_dialled(&self) -> bool {
        let name = &self.endpoint.listener;
        self.settings.inter_broker_listener() == *name
            || self.settings.control_plane_listener().as_ref() == Some(name)
    }

    /// As in Kafka 2.8, a listener with SASL follows only an `ssl.client.auth` of its own.
    fn client_auth(&self) -> SslVerifyMode {
        let own_name = format!("listener.name.{}.ssl.client.auth", self.endpoint.listener);
        let has_own = self.settings.file().keys().any(|name| name.eq_ignore_ascii_case(&own_name));
        let may_ask = has_own || !self.endpoint.protocol.has_sasl();
        match self.own.get(keys::SSL_CLIENT_AUTH).as_str() {
            "required" if may_ask => SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT,
            "requested" if may_ask => SslVerifyMode::PEER,
            _ => SslVerifyMode::NONE,
        }
    }

    fn uses(&self, part: Part) -> bool {
        let protocol = self.endpoint.protocol;
        let verifies = self.is_dialled() || self.client_auth() != SslVerifyMode::NONE;
        match part {
            Part::Truststore => protocol.has_tls() && verifies,
            Part::Users => protocol.has_sasl(),
            Part::Keystore => protocol.has_tls(),
            Part::Login => protocol.has_sasl() && self.is_dialled(),
        }
    }

    fn read(&self, part: Part, into: &mut Secrets, is_reload: bool) -> Result<(), SetupError> {
        let (settings, name) = (self.settings, &self.endpoint.listener);
        match part {
            _ if !self.uses(part) => {}
            Part::Truststore => into.stores.trusted = tls::profile(&self.own)?.read_trusted()?,
            Part::Users => into.users = EnabledMechanisms::read_users(settings, name, is_reload)?,
            Part::Keystore => into.stores.identity = tls::profile(&self.own)?.read_identity()?,
            Part::Login => into.account = Some(Arc::new(Account::of_broker(settings, name)?)),
        }
        Ok(())
    }

    fn secure(&self, secrets: Secrets) -> Result<SecuredListener, SetupError> {
        let Endpoint { listener: name, protocol, .. } = self.endpoint;
        let (mut server, mut client) = (None, None);
        if protocol.has_tls() {
            let (options, stores) = (tls::profile(&self.own)?, &secrets.stores);
            let tls = TlsServer::new(&options, stores, self.client_auth())?;
            let rules = NameRules::parse(&self.own.get(keys::SSL_PRINCIPAL_MAPPING_RULES))?;
            server = Some((tls, rules));
            client = self.is_dialled().then(|| TlsClient::new(&options, stores)).transpose()?;
        }
        let mut sasl = (protocol.has_sasl())
            .then(|| EnabledMechanisms::new(self.settings, name, secrets.users.clone()))
            .transpose()?;
        sasl.iter_mut().for_each(|offer| offer.is_between_brokers = self.is_dialled());
        let login = secrets.account.clone().map(|account| {
            let mechanism = Mechanism::between_brokers(self.settings, name);
            mechanism.map(|mechanism| Arc::new(Login::of(mechanism, account)))
        });
        let dialer = Dialer { tls: client, login: login.transpose()? };
        Ok(SecuredListener {
            endpoint: self.endpoint.clone(),
            acceptor: Arc::new(Acceptor { tls: server, sasl }),
            dialer: self.is_dialled().then_some(dialer),
            asks_for_certificates: self.client_auth() != SslVerifyMode::NONE,
            secrets,
        })
    }
}

#[derive(Clone)]
pub struct SecuredListener {
    pub endpoint: Endpoint,
    pub acceptor: Arc<Acceptor>,
    /// Present if brokers connect to each other through this listener.
    pub dialer: Option<Dialer>,
    asks_for_certificates: bool,
    secrets: Secrets,
}

impl SecuredListener {
    pub fn new(settings: &Settings, endpoint: &Endpoint) -> Result<Self, SetupError> {
        let (source, mut secrets) = (Source::new(settings, endpoint)?, Secrets::default());
        for part in [Part::Keystore, Part::Truststore, Part::Users, Part::Login] {
            source.read(part, &mut secrets, false)?;
        }
        source.secure(secrets)
    }

    /// Reads each part again, and gives those that now differ or cannot be read. Blocks.
    pub fn changes(&self, settings: &Settings) -> Vec<Result<Secret, (Part, SetupError)>> {
        let changed = |part| {
            let source = Source::new(settings, &self.endpoint)?;
            let store = match part {
                _ if !source.uses(part) => return Ok(None),
                Part::Truststore => tls::profile(&source.own)?.truststore,
                Part::Keystore => tls::profile(&source.own)?.keystore,
                Part::Users | Part::Login => None,
            };
            store.iter().try_for_each(|store| store.check_is_regular())?;
            let mut content = self.secrets.clone();
            source.read(part, &mut content, true)?;
            // Its dialer would trust every public authority instead.
            if self.secrets.stores.trusted.is_some() && content.stores.trusted.is_none() {
                return Err(SetupError::Missing("no truststore is named any more".into()));
            }
            Ok((content != self.secrets).then_some(Secret { part, content }))
        };
        let all = Part::ALL.map(|part| changed(part).map_err(|error| (part, error)).transpose());
        tls::forget_errors();
        all.into_iter().flatten().collect()
    }

    /// A listener with these parts replaced, whose dialer shares nothing with this one's.
    pub fn with(&self, settings: &Settings, changes: &[&Secret]) -> Result<Self, SetupError> {
        let mut secrets = self.secrets.clone();
        changes.iter().for_each(|change| secrets.take(change.part, &change.content));
        Source::new(settings, &self.endpoint)?.secure(secrets)
    }

    /// Becomes the other, and so do the clones of this listener's dialer.
    pub fn adopt(&mut self, other: Self) {
        self.dialer.iter().zip(&other.dialer).for_each(|(ours, theirs)| ours.adopt(theirs));
        *self = Self { dialer: self.dialer.take(), ..other };
    }

    pub fn certificates(&self) -> Vec<Certificate> {
        self.secrets.stores.certificates()
    }

    pub fn login(&self) -> Option<&Login> {
        self.dialer.as_ref()?.login.as_deref()
    }

    /// The user that this broker is to its peers. `None` if their rules would name none.
    pub fn own_user(&self) -> Option<String> {
        match (self.login(), &self.acceptor.tls, self.identity()) {
            (Some(login), ..) => Some(login.user()),
            (None, Some((_, rules)), Some(own)) if self.asks_for_certificates => {
                rules.user_of(&own.certificate).ok()
            }
            _ => Some(ANONYMOUS.to_owned()),
        }
    }

    fn identity(&self) -> Option<&Identity> {
        self.secrets.stores.identity.as_ref()
    }

    /// Says why clients that took the earlier certificate at `host` would not take this one.
    pub fn check_replaces(&self, earlier: &Self, host: Option<&str>) -> Result<(), String> {
        let Some((new, old)) = self.identity().zip(earlier.identity()) else { return Ok(()) };
        new.check_validity(clock::now_ms() / 1000)?;
        let [new, old] = [new, old].map(|it| Hosts::of(&it.certificate));
        match host {
            Some(host) if old.include(host) && !new.include(host) => Err(new.mismatch(host)),
            _ => Ok(()),
        }
    }

    pub fn trusts_all_that(&self, earlier: &Self) -> bool {
        match (&self.secrets.stores.trusted, &earlier.secrets.stores.trusted) {
            (Some(now), Some(before)) => before.iter().all(|it| now.contains(it)),
            (now, before) => now == before,
        }
    }

    pub fn has_same_password(&self, other: &Self, plain_user: &str) -> bool {
        self.secrets.users.get(plain_user) == other.secrets.users.get(plain_user)
    }

    /// The truststore's certificates in Base64, with commas between them.
    pub fn published_truststore(&self) -> Option<String> {
        let trusted =
            self.secrets.stores.trusted.as_ref().filter(|it| it.len() <= MOST_PUBLISHED)?;
        Some(
            trusted
                .iter()
                .flat_map(|it| it.to_der())
                .map(|it| BASE64_STANDARD.encode(it))
                .join(","),
        )
    }

    /// Shakes hands with this listener in memory, as a peer would that dials `host`. The peer has
    /// the truststore that it has `published`, or else that of `like`.
    pub async fn rehearse(
        &self,
        settings: &Settings,
        host: &str,
        published: Option<&str>,
        like: &Self,
    ) -> io::Result<()> {
        let Some((server, _)) = &self.acceptor.tls else { return Ok(()) };
        let parse = |text| X509::from_der(&BASE64_STANDARD.decode(text).ok()?).ok();
        let trusted: Option<Vec<X509>> =
            published.and_then(|all| all.split(',').map(parse).collect());
        let trusted = trusted.or_else(|| like.secrets.stores.trusted.clone());
        let stores = Stores { trusted, ..self.secrets.stores.clone() };
        let client = Source::new(settings, &self.endpoint)
            .and_then(|source| TlsClient::new(&tls::profile(&source.own)?, &stores));
        server.rehearse(&client.map_err(io::Error::other)?, host).await
    }
}

/// Every keystore, truststore and JAAS file that the settings or Java's options name.
pub fn watched_files(settings: &Settings) -> Vec<PathBuf> {
    let named = (settings.file().iter().chain(settings.layer(Layer::Broker)))
        .filter(|(name, _)| name.ends_with("store.location"))
        .map(|(_, path)| path.trim().to_owned());
    let of_java = zookeeper::STORE_OPTIONS.into_iter().chain([tls::DEFAULT_TRUSTSTORE_OPTION]);
    named.chain(of_java.filter_map(jaas::java_option)).chain(jaas::file()).map_into().collect()
}
