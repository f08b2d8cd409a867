//! The certificates and passwords that a broker uses, and their replacement while it runs.
//!
//! A new secret comes from a changed file or a dynamic setting. It is read, put through
//! [`checks`], and then used for every connection that is opened or accepted from then on. Open
//! connections are left alone. One that fails a check changes nothing, and is tried again until it
//! passes, since its cause may be a peer that has yet to get its own files.

mod checks;
mod files;
pub mod peers;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use parking_lot::{Mutex, RwLock};
use serde::Serialize;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::sleep;
use zurau_wire::config::{LiveSettings, Settings, secret_prefix};
use zurau_wire::decision::{self, Decision};
use zurau_wire::ids::BrokerInfo;
use zurau_wire::security::acl::Authorizer;
use zurau_wire::security::sasl::Credentials;
use zurau_wire::security::zookeeper::SecuredSession;
use zurau_wire::security::{Acceptor, Certificate, Part, Secret, SecuredListener};
use zurau_zk::EntityConfig;

use self::peers::Peer;

/// The pauses before a request is checked again. It may follow so closely on a change to another
/// broker, or to a credential, that the news has not arrived yet.
const SECOND_LOOKS: [Duration; 2] = [Duration::from_millis(300), Duration::from_secs(1)];

pub struct Secrets {
    me: BrokerInfo,
    settings: Arc<LiveSettings>,
    credentials: Arc<Credentials>,
    authorizer: Option<Arc<Authorizer>>,
    listeners: RwLock<Vec<SecuredListener>>,
    session: RwLock<SecuredSession>,
    /// The other registered brokers, as last read.
    peers: RwLock<Arc<Vec<Peer>>>,
    /// What this broker tells them.
    published: watch::Sender<EntityConfig>,
    /// Held from reading the listeners' secrets until they are replaced.
    reloading: tokio::sync::Mutex<()>,
    outcomes: Mutex<Outcomes>,
}

#[derive(Default)]
struct Outcomes {
    /// The causes for which secrets are being refused, by their owner and then by their name.
    refusals: BTreeMap<String, BTreeMap<String, String>>,
    applied: u64,
    refused: u64,
}

pub struct CertificateInUse {
    /// The name of a listener, or `zookeeper`.
    pub user: String,
    pub certificate: Certificate,
}

pub struct Reloads {
    pub applied: u64,
    pub refused: u64,
    /// Whether a file or a setting now gives a secret that is not the one in use.
    pub is_refusing: bool,
}

/// What the present files and settings would make of one listener.
struct Plan {
    next: SecuredListener,
    taken: Vec<Part>,
    refused: Vec<(Part, String)>,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Reload {
    SecretsReplaced { owner: String, secrets: String },
    SecretRefused { owner: String, secret: String, cause: String },
    OwnPasswordOutdated { user: String, mechanism: &'static str },
}

impl Secrets {
    pub fn new(
        me: BrokerInfo,
        settings: Arc<LiveSettings>,
        credentials: Arc<Credentials>,
        authorizer: Option<Arc<Authorizer>>,
        listeners: Vec<SecuredListener>,
        session: SecuredSession,
    ) -> Arc<Self> {
        Arc::new(Self {
            published: watch::Sender::new(peers::facts(&listeners, &credentials)),
            listeners: RwLock::new(listeners),
            session: RwLock::new(session),
            peers: RwLock::default(),
            reloading: tokio::sync::Mutex::default(),
            outcomes: Mutex::default(),
            me,
            settings,
            credentials,
            authorizer,
        })
    }

    /// To be asked anew for each connection and each login.
    pub fn acceptor(&self, listener: &str) -> Arc<Acceptor> {
        let listeners = self.listeners.read();
        let found = listeners.iter().find(|it| it.endpoint.listener == listener);
        found.expect("every listener is secured at the start").acceptor.clone()
    }

    pub fn certificates(&self) -> Vec<CertificateInUse> {
        let mut all = Vec::new();
        let mut add = |user: &str, certificates: Vec<Certificate>| {
            let of_user = |certificate| CertificateInUse { user: user.to_owned(), certificate };
            all.extend(certificates.into_iter().map(of_user));
        };
        for listener in self.listeners.read().iter() {
            add(&listener.endpoint.listener, listener.certificates());
        }
        add("zookeeper", self.session.read().certificates());
        all
    }

    pub fn reloads(&self) -> Reloads {
        let Outcomes { refusals, applied, refused } = &*self.outcomes.lock();
        let is_refusing = refusals.values().any(|causes| !causes.is_empty());
        Reloads { applied: *applied, refused: *refused, is_refusing }
    }

    /// Refuses the name of a listener's secret that would have no effect on this broker.
    pub fn check_name(&self, setting: &str) -> Result<(), String> {
        let Some((name, mechanism)) = secret_prefix(setting) else { return Ok(()) };
        // A Java broker reads these parts of a name only in lower case.
        let known = |it: &SecuredListener| it.endpoint.listener.to_lowercase();
        let listeners = self.listeners.read();
        let listener = listeners.iter().find(|it| known(it) == name).ok_or_else(|| {
            let names = listeners.iter().map(known).join(", ");
            format!("{setting} names no listener of this broker, which has {names}")
        })?;
        let offered = listener.acceptor.sasl.iter().flat_map(|offer| &offer.mechanisms);
        let offered = offered.map(|(it, _)| it.name().to_lowercase()).collect_vec();
        match mechanism {
            None if !listener.endpoint.protocol.has_tls() => {
                Err(format!("{setting} is for TLS, which that listener does not have"))
            }
            Some(asked) if !offered.iter().any(|it| it == asked) => Err(format!(
                "{setting} names no SASL mechanism of that listener, which has [{}]",
                offered.join(", ")
            )),
            _ => Ok(()),
        }
    }

    /// Says why the secrets that depend on the `named` settings would be refused under `settings`.
    pub async fn check(&self, settings: &Settings, named: &[&str]) -> Result<(), String> {
        let mut outcome = self.check_once(settings, named).await;
        for pause in SECOND_LOOKS {
            if outcome.is_err() {
                sleep(pause).await;
                outcome = self.check_once(settings, named).await;
            }
        }
        outcome
    }

    async fn check_once(&self, settings: &Settings, named: &[&str]) -> Result<(), String> {
        for current in self.secured() {
            let name = &current.endpoint.listener;
            let own = named.iter().filter(|setting| {
                secret_prefix(setting).is_some_and(|(it, _)| it.eq_ignore_ascii_case(name))
            });
            let own = own.collect_vec();
            if own.is_empty() {
                continue;
            }
            for (part, cause) in self.plan(&current, settings).await.refused {
                if own.iter().any(|setting| part.depends_on(setting)) {
                    return Err(format!("The listener {name} keeps its {part}: {cause}"));
                }
            }
        }
        Ok(())
    }

    /// Reads the secrets of every listener again, and uses those that have changed and pass.
    pub async fn reload_listeners(&self) {
        let _reloading = self.reloading.lock().await;
        let settings = self.settings.current();
        for current in self.secured() {
            let Plan { next, taken, refused } = self.plan(&current, &settings).await;
            let name = &current.endpoint.listener;
            if !taken.is_empty() {
                let mut listeners = self.listeners.write();
                let in_use = listeners.iter_mut().find(|it| it.endpoint.listener == *name);
                in_use.expect("no listener is ever removed").adopt(next);
                drop(listeners);
                let facts = block_in_place(|| peers::facts(&self.secured(), &self.credentials));
                self.published.send_replace(facts);
            }
            let refused = refused.into_iter().map(|(part, cause)| (part.to_string(), cause));
            let taken = (!taken.is_empty()).then(|| taken.iter().join(" and "));
            self.report(&format!("the listener {name}"), taken, refused.collect());
        }
    }

    /// The listeners that have any secret.
    fn secured(&self) -> Vec<SecuredListener> {
        let mut listeners = self.listeners.read().clone();
        listeners.retain(|it| it.endpoint.protocol.has_tls() || it.endpoint.protocol.has_sasl());
        listeners
    }

    /// Takes all changes together if they pass, and otherwise each that passes by itself. If every
    /// broker gets a new authority and a certificate from it at once, none can begin with both.
    async fn plan(&self, current: &SecuredListener, settings: &Settings) -> Plan {
        let (changes, unreadable): (Vec<Secret>, Vec<_>) =
            block_in_place(|| current.changes(settings)).into_iter().partition_result();
        let refused = unreadable.into_iter().map(|(part, error)| (part, error.to_string()));
        let mut plan =
            Plan { next: current.clone(), taken: Vec::new(), refused: refused.collect() };
        let mut of_all = None;
        if changes.len() > 1 {
            match self.checked(current, settings, &Vec::from_iter(&changes)).await {
                Ok(next) => {
                    return Plan {
                        next,
                        taken: changes.iter().map(|it| it.part).collect(),
                        ..plan
                    };
                }
                Err(cause) => of_all = Some(cause),
            }
        }
        for change in &changes {
            match self.checked(&plan.next, settings, &[change]).await {
                Ok(next) => {
                    (plan.next, of_all) = (next, None);
                    plan.taken.push(change.part);
                }
                // A part may fail alone just for lack of the others, which is no help to know.
                Err(cause) => plan.refused.push((change.part, of_all.clone().unwrap_or(cause))),
            }
        }
        plan
    }

    /// Likewise for the secrets with which this broker reaches ZooKeeper.
    async fn reload_session(&self) {
        let current = self.session.read().clone();
        let reload = async {
            let settings = self.settings.current();
            let next = block_in_place(|| SecuredSession::new(&settings));
            let next = next.map_err(|error| error.to_string())?;
            if next.has_same_secrets(&current) {
                return Ok(false);
            }
            checks::check_session(&current, &next).await?;
            self.session.write().adopt(next);
            Ok::<_, String>(true)
        };
        self.report_one("the session with ZooKeeper", "stores and login", reload.await);
    }

    /// `outcome` says whether the secret has been replaced.
    fn report_one(&self, owner: &str, secret: &str, outcome: Result<bool, String>) {
        let taken = (outcome == Ok(true)).then(|| secret.to_owned());
        let refused = outcome.err().map(|cause| (secret.to_owned(), cause));
        self.report(owner, taken, refused.into_iter().collect());
    }

    /// A refusal is reported once, however often it is repeated.
    fn report(&self, owner: &str, taken: Option<String>, refused: BTreeMap<String, String>) {
        let mut outcomes = self.outcomes.lock();
        if let Some(secrets) = taken {
            outcomes.applied += 1;
            decision::record(&Reload::SecretsReplaced { owner: owner.to_owned(), secrets });
        }
        let earlier = outcomes.refusals.insert(owner.to_owned(), refused.clone());
        for (secret, cause) in refused {
            if earlier.as_ref().and_then(|it| it.get(&secret)) != Some(&cause) {
                outcomes.refused += 1;
                decision::record(&Reload::SecretRefused { owner: owner.to_owned(), secret, cause });
            }
        }
    }
}

impl fmt::Display for Reload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SecretsReplaced { owner, secrets } => {
                write!(f, "{owner} now uses its new {secrets}")
            }
            Self::SecretRefused { owner, secret, cause } => {
                write!(f, "{owner} keeps its {secret}: {cause}")
            }
            Self::OwnPasswordOutdated { user, mechanism } => write!(
                f,
                "this broker's password is not that of the stored {mechanism} credential of \
                 {user:?}; zurau's brokers admit it while one is stored, but give it the new one"
            ),
        }
    }
}

impl Decision for Reload {
    fn is_warning(&self) -> bool {
        !matches!(self, Self::SecretsReplaced { .. })
    }
}
