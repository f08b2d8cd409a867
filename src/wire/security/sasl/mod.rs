//! The SASL mechanisms PLAIN and SCRAM (RFC 5802) as exchanges of tokens without I/O, and the
//! credentials that are stored in place of passwords. [`Login`] is the client's side, and
//! [`Exchange`] the broker's.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use itertools::Itertools;
use parking_lot::RwLock;
use sha2::{Digest, Sha256, Sha512};
use subtle::ConstantTimeEq;

use super::SetupError;
use super::jaas::{self, Module};
use crate::config::{Properties, Settings, keys};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mechanism {
    Plain,
    Scram(Hash),
}

/// A login has failed. A wrong password and an unknown user look the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error("Authentication failed: Invalid username or password")]
    Credentials,
    #[error("Authentication failed: the SASL message is malformed")]
    Malformed,
    #[error("Authentication failed: a user cannot act as another")]
    OtherUser,
    #[error("Authentication failed: the broker does not hold this user's credential")]
    Impostor,
}

impl Mechanism {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Scram(Hash::Sha256), Self::Scram(Hash::Sha512)];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(Hash::Sha256) => "SCRAM-SHA-256",
            Self::Scram(Hash::Sha512) => "SCRAM-SHA-512",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|mechanism| mechanism.name() == name)
    }

    pub(super) fn required(setting: &'static str, name: &str) -> Result<Self, SetupError> {
        Self::named(&name.to_uppercase()).ok_or_else(|| {
            let reason =
                format!("zurau has PLAIN, SCRAM-SHA-256 and SCRAM-SHA-512, but not {name}");
            SetupError::invalid(setting, reason)
        })
    }

    pub(super) fn enabled(settings: &Settings, listener: &str) -> Result<Vec<Self>, SetupError> {
        let key = keys::SASL_ENABLED_MECHANISMS;
        let names = settings.for_listener(listener)?.get(key);
        names.iter().map(|name| Self::required(key.name, name)).collect()
    }

    pub(super) fn between_brokers(settings: &Settings, listener: &str) -> Result<Self, SetupError> {
        let key = keys::SASL_MECHANISM_INTER_BROKER_PROTOCOL;
        let mechanism = Self::required(key.name, &settings.get(key))?;
        if !Self::enabled(settings, listener)?.contains(&mechanism) {
            return Err(SetupError::invalid(key.name, "it is not in sasl.enabled.mechanisms"));
        }
        Ok(mechanism)
    }

    /// The end of the name of the Java class that JAAS configures it with.
    fn login_module(self) -> &'static str {
        match self {
            Self::Plain => ".PlainLoginModule",
            Self::Scram(_) => ".ScramLoginModule",
        }
    }
}

/// The numbers are those of the SCRAM mechanisms on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hash {
    Sha256 = 1,
    Sha512 = 2,
}

/// Evaluates an expression with the type `H` standing for a [`Hash`].
macro_rules! with_hash {
    ($hash:expr, $body:expr) => {
        match $hash {
            Hash::Sha256 => {
                type H = Sha256;
                $body
            }
            Hash::Sha512 => {
                type H = Sha512;
                $body
            }
        }
    };
}

impl Hash {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    pub fn from_code(code: i8) -> Option<Self> {
        Self::ALL.into_iter().find(|&hash| hash as i8 == code)
    }

    /// The name of its SCRAM mechanism, under which a credential is stored.
    pub fn name(self) -> &'static str {
        Mechanism::Scram(self).name()
    }

    pub fn size(self) -> usize {
        with_hash!(self, H::output_size())
    }

    fn digest(self, bytes: &[u8]) -> Vec<u8> {
        with_hash!(self, H::digest(bytes).to_vec())
    }

    fn hmac(self, key: &[u8], message: &str) -> Vec<u8> {
        with_hash!(self, {
            let mac = Hmac::<H>::new_from_slice(key).expect("HMAC takes a key of any length");
            mac.chain_update(message).finalize().into_bytes().to_vec()
        })
    }

    pub fn salted(self, password: &str, salt: &[u8], iterations: u32) -> Vec<u8> {
        with_hash!(self, {
            let mut salted = vec![0; H::output_size()];
            pbkdf2::pbkdf2_hmac::<H>(password.as_bytes(), salt, iterations, &mut salted);
            salted
        })
    }
}

/// Prints as Kafka stores it under `/config/users`.
#[derive(Clone, PartialEq, Eq)]
pub struct Credential {
    hash: Hash,
    salt: Vec<u8>,
    iterations: u32,
    stored_key: Vec<u8>,
    server_key: Vec<u8>,
}

impl Credential {
    pub const ITERATIONS: RangeInclusive<u32> = 4096..=1_000_000;

    /// With a fresh salt.
    pub fn new(hash: Hash, password: &str, iterations: u32) -> Self {
        Self::derive(hash, password, nonce().into_bytes(), iterations).0
    }

    fn derive(hash: Hash, password: &str, salt: Vec<u8>, iterations: u32) -> (Self, Vec<u8>) {
        Self::from_salted(hash, &hash.salted(password, &salt, iterations), salt, iterations)
    }

    /// Also gives the client key, which only the holder of the password can know.
    pub fn from_salted(
        hash: Hash,
        salted: &[u8],
        salt: Vec<u8>,
        iterations: u32,
    ) -> (Self, Vec<u8>) {
        let (client_key, server_key) =
            (hash.hmac(salted, "Client Key"), hash.hmac(salted, "Server Key"));
        (
            Self { hash, salt, iterations, stored_key: hash.digest(&client_key), server_key },
            client_key,
        )
    }

    pub fn iterations(&self) -> u32 {
        self.iterations
    }

    pub fn parse(hash: Hash, text: &str) -> Option<Self> {
        let bytes = |name| BASE64_STANDARD.decode(field(text, name).ok()?).ok();
        let iterations = field(text, "iterations").ok()?.parse().ok();
        Some(Self {
            hash,
            salt: bytes("salt")?,
            iterations: iterations.filter(|count| count >= Self::ITERATIONS.start())?,
            stored_key: bytes("stored_key")?,
            server_key: bytes("server_key")?,
        })
    }

    fn is_of(&self, password: &str) -> bool {
        let (given, _) = Self::derive(self.hash, password, self.salt.clone(), self.iterations);
        given.stored_key.ct_eq(&self.stored_key).into()
    }

    /// Turns the client key into the proof for a conversation, and the proof back into the key.
    fn mask(&self, bytes: &[u8], conversation: &str) -> Vec<u8> {
        let signature = self.hash.hmac(&self.stored_key, conversation);
        bytes.iter().zip(signature).map(|(byte, mask)| byte ^ mask).collect()
    }

    fn accepts(&self, proof: &[u8], conversation: &str) -> bool {
        self.hash.digest(&self.mask(proof, conversation)).ct_eq(&self.stored_key).into()
    }

    /// The server's last message, which shows that it holds this credential.
    fn signature(&self, conversation: &str) -> String {
        format!("v={}", BASE64_STANDARD.encode(self.hash.hmac(&self.server_key, conversation)))
    }
}

impl fmt::Display for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [salt, stored, server] =
            [&self.salt, &self.stored_key, &self.server_key].map(|it| BASE64_STANDARD.encode(it));
        let iterations = self.iterations;
        write!(f, "salt={salt},stored_key={stored},server_key={server},iterations={iterations}")
    }
}

/// The credentials under `/config/users`, and those that the running brokers have published.
///
/// ZooKeeper stores one credential for a user, and the brokers cannot all change their password at
/// the instant when it changes. So each broker publishes a credential for the password that it has,
/// and asks for it by beginning its nonce with that credential's salt. To a Java broker that is
/// just a longer nonce. An ordinary client does not ask, so its old password ends with the stored
/// credential. The salt is no strong secret, so a published credential counts only on the listeners
/// between brokers, and only while its user has a stored one.
#[derive(Default)]
pub struct Credentials {
    stored: RwLock<HashMap<(String, Mechanism), Credential>>,
    /// Each with its user.
    of_brokers: RwLock<Vec<(String, Credential)>>,
}

impl Credentials {
    /// Replaces a user's credentials with those among its settings.
    pub fn set(&self, user: &str, settings: &Properties) {
        let mut all = self.stored.write();
        for hash in Hash::ALL {
            let (key, name) = ((user.to_owned(), Mechanism::Scram(hash)), hash.name());
            all.remove(&key);
            match settings.get(name).map(|text| Credential::parse(hash, text)) {
                Some(Some(credential)) => drop(all.insert(key, credential)),
                Some(None) => tracing::warn!("the {name} credential of user {user:?} is malformed"),
                None => {}
            }
        }
    }

    pub fn set_of_brokers(&self, mut published: Vec<(String, Credential)>) {
        // A shorter salt would begin the nonces of ordinary clients too.
        published.retain(|(_, credential)| credential.salt.len() == uuid::fmt::Simple::LENGTH);
        *self.of_brokers.write() = published;
    }

    pub fn stored(&self, user: &str, mechanism: Mechanism) -> Option<Credential> {
        self.stored.read().get(&(user.to_owned(), mechanism)).cloned()
    }

    /// Whether a running broker logs in with this user and password.
    pub fn is_of_a_broker(&self, login: &Login) -> bool {
        let (user, published) = (login.user(), self.of_brokers.read().clone());
        published.iter().any(|(of, credential)| *of == user && login.has_password_of(credential))
    }

    fn of_broker(&self, user: &str, hash: Hash, nonce: &str) -> Option<Credential> {
        let is_asked_for = |it: &Credential| {
            let start = nonce.as_bytes().get(..it.salt.len());
            it.hash == hash && start.is_some_and(|start| start.ct_eq(&it.salt).into())
        };
        let published = self.of_brokers.read();
        published.iter().find(|(of, it)| of == user && is_asked_for(it)).map(|(_, it)| it.clone())
    }
}

/// 122 random bits from the operating system.
pub fn nonce() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// A value in `name=value,name=value`.
fn field<'a>(message: &'a str, name: &str) -> Result<&'a str, Rejected> {
    let value = message.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    value.ok_or(Rejected::Malformed)
}

fn bytes_field(message: &str, name: &str) -> Result<Vec<u8>, Rejected> {
    BASE64_STANDARD.decode(field(message, name)?).map_err(|_| Rejected::Malformed)
}

/// Who we log in as.
pub struct Login {
    pub mechanism: Mechanism,
    account: RwLock<Arc<Account>>,
}

pub struct Account {
    user: String,
    password: String,
    /// The salt of the credential that a broker publishes: see [`Credentials`]. Empty for a client.
    salt: String,
}

impl PartialEq for Account {
    fn eq(&self, other: &Self) -> bool {
        self.user == other.user && self.password == other.password
    }
}

/// A login that waits for the broker's next token.
pub enum Attempt {
    Plain,
    ScramBegun { hash: Hash, first: String, account: Arc<Account> },
    ScramProven { signature: String },
}

impl Account {
    /// From the mechanism's own login module, or else from any that has a name and a password.
    fn new(mechanism: Mechanism, modules: &[Module], setting: &str) -> Result<Self, SetupError> {
        let own = modules.iter().filter(|module| module.class.ends_with(mechanism.login_module()));
        let account = own.chain(modules).find_map(|Module { options, .. }| {
            let (user, password) = (options.get("username")?, options.get("password")?);
            Some(Self { user: user.clone(), password: password.clone(), salt: String::new() })
        });
        account.ok_or_else(|| {
            SetupError::Missing(format!(
                "Logging in with {} needs a username and a password, in {setting} or in the JAAS file",
                mechanism.name()
            ))
        })
    }

    /// As whom a broker logs in to the listener of this name.
    pub(super) fn of_broker(settings: &Settings, listener: &str) -> Result<Self, SetupError> {
        let mechanism = Mechanism::between_brokers(settings, listener)?;
        let (modules, source) = jaas::of_listener(settings, listener, mechanism.name())?;
        Ok(Self { salt: nonce(), ..Self::new(mechanism, &modules, &source)? })
    }
}

impl Login {
    pub(super) fn new(
        mechanism: Mechanism,
        modules: &[Module],
        setting: &str,
    ) -> Result<Self, SetupError> {
        Ok(Self::of(mechanism, Arc::new(Account::new(mechanism, modules, setting)?)))
    }

    pub(super) fn of(mechanism: Mechanism, account: Arc<Account>) -> Self {
        Self { mechanism, account: RwLock::new(account) }
    }

    fn account(&self) -> Arc<Account> {
        self.account.read().clone()
    }

    pub fn user(&self) -> String {
        self.account().user.clone()
    }

    pub fn password(&self) -> String {
        self.account().password.clone()
    }

    /// Uses the other's user and password for the logins that begin from now on.
    pub(super) fn adopt(&self, other: &Self) {
        let account = other.account();
        *self.account.write() = account;
    }

    pub fn has_password_of(&self, credential: &Credential) -> bool {
        self.mechanism == Mechanism::Scram(credential.hash)
            && credential.is_of(&self.account().password)
    }

    /// What a broker publishes under SCRAM. It is as hard to guess from as the stored credential.
    pub fn credential(&self, credentials: &Credentials) -> Option<Credential> {
        let (Mechanism::Scram(hash), account) = (self.mechanism, self.account()) else {
            return None;
        };
        let stored = credentials.stored(&account.user, self.mechanism);
        let (least, most) = Credential::ITERATIONS.into_inner();
        let iterations = stored.map_or(least, |it| it.iterations.min(most));
        Some(Credential::derive(hash, &account.password, account.salt.clone().into(), iterations).0)
    }

    /// Runs both sides of a login in memory.
    pub fn rehearse(
        &self,
        offer: &EnabledMechanisms,
        credentials: &Credentials,
    ) -> Result<(), Rejected> {
        let (mut exchange, (mut attempt, mut token)) =
            (Exchange::Begun(self.mechanism), self.begin());
        while let (Progress::Continues(next), answer) =
            exchange.step(token.as_bytes(), offer, credentials)?
        {
            exchange = next;
            (attempt, token) = self.step(attempt, answer.as_bytes())?.ok_or(Rejected::Malformed)?;
        }
        Ok(())
    }

    /// The first token.
    pub fn begin(&self) -> (Attempt, String) {
        let account = self.account();
        let Account { user, password, salt } = &*account;
        let Mechanism::Scram(hash) = self.mechanism else {
            return (Attempt::Plain, format!("\0{user}\0{password}"));
        };
        let first =
            format!("n={},r={salt}{}", user.replace('=', "=3D").replace(',', "=2C"), nonce());
        let token = format!("n,,{first}");
        (Attempt::ScramBegun { hash, first, account }, token)
    }

    /// Takes the broker's token, and gives the next one unless the login is complete.
    pub fn step(
        &self,
        attempt: Attempt,
        token: &[u8],
    ) -> Result<Option<(Attempt, String)>, Rejected> {
        let token = str::from_utf8(token).map_err(|_| Rejected::Malformed)?;
        match attempt {
            Attempt::Plain => Ok(None),
            Attempt::ScramBegun { hash, first, account } => {
                account.prove(hash, &first, token).map(Some)
            }
            Attempt::ScramProven { signature } if token.split(',').next() == Some(&signature) => {
                Ok(None)
            }
            Attempt::ScramProven { .. } => Err(Rejected::Impostor),
        }
    }
}

impl Account {
    fn prove(
        &self,
        hash: Hash,
        first: &str,
        challenge: &str,
    ) -> Result<(Attempt, String), Rejected> {
        let nonce = field(challenge, "r")?;
        let iterations = field(challenge, "i")?.parse().map_err(|_| Rejected::Malformed)?;
        if !nonce.starts_with(field(first, "r")?) || !Credential::ITERATIONS.contains(&iterations) {
            return Err(Rejected::Malformed);
        }
        let salt = bytes_field(challenge, "s")?;
        let (credential, client_key) = Credential::derive(hash, &self.password, salt, iterations);
        // `biws` is `n,,` in Base64: no channel binding.
        let unproven = format!("c=biws,r={nonce}");
        let conversation = format!("{first},{challenge},{unproven}");
        let proof = BASE64_STANDARD.encode(credential.mask(&client_key, &conversation));
        let signature = credential.signature(&conversation);
        Ok((Attempt::ScramProven { signature }, format!("{unproven},p={proof}")))
    }
}

/// The password of each user of PLAIN.
pub(super) type Users = HashMap<String, String>;

/// The mechanisms of one listener.
pub struct EnabledMechanisms {
    /// Each mechanism, with the time after which a client must log in again, if there is one.
    pub mechanisms: Vec<(Mechanism, Option<Duration>)>,
    pub failure_delay: Duration,
    /// Whether the credentials that brokers publish count.
    pub(super) is_between_brokers: bool,
    passwords: Users,
}

impl EnabledMechanisms {
    pub(super) fn new(
        settings: &Settings,
        listener: &str,
        passwords: Users,
    ) -> Result<Self, SetupError> {
        let mut mechanisms = Vec::new();
        for mechanism in Mechanism::enabled(settings, listener)? {
            let own = settings.for_mechanism(listener, mechanism.name())?;
            let lifetime = own.millis(keys::CONNECTIONS_MAX_REAUTH_MS);
            mechanisms.push((mechanism, Some(lifetime).filter(|lifetime| !lifetime.is_zero())));
        }
        let failure_delay = settings.millis(keys::CONNECTION_FAILED_AUTHENTICATION_DELAY_MS);
        Ok(Self { mechanisms, failure_delay, is_between_brokers: false, passwords })
    }

    /// Whether any of the mechanisms would take this password. Under SCRAM that costs milliseconds.
    pub fn admits(&self, user: &str, password: &str, credentials: &Credentials) -> bool {
        self.mechanisms.iter().any(|&(mechanism, _)| match mechanism {
            Mechanism::Plain => self.has_plain_user(user, password),
            scram => credentials.stored(user, scram).is_some_and(|it| it.is_of(password)),
        })
    }

    fn has_plain_user(&self, user: &str, password: &str) -> bool {
        let expected = self.passwords.get(user).filter(|_| !password.is_empty());
        expected.is_some_and(|expected| expected.as_bytes().ct_eq(password.as_bytes()).into())
    }

    /// Empty if the listener does not offer PLAIN. A module without users is a mistake at the
    /// start, but on a running broker it is how the last user is removed.
    pub(super) fn read_users(
        settings: &Settings,
        listener: &str,
        is_reload: bool,
    ) -> Result<Users, SetupError> {
        if !Mechanism::enabled(settings, listener)?.contains(&Mechanism::Plain) {
            return Ok(Users::new());
        }
        let (modules, setting) = jaas::of_listener(settings, listener, Mechanism::Plain.name())?;
        let may_be_empty = is_reload
            && modules.iter().any(|it| it.class.ends_with(Mechanism::Plain.login_module()));
        let ours =
            modules.into_iter().filter(|it| it.class.ends_with(Mechanism::Plain.login_module()));
        // Reversed, so that a user's first entry is the one that stays.
        let users =
            (ours.rev().flat_map(|module| module.options)).filter_map(|(name, password)| {
                Some((name.strip_prefix("user_")?.to_owned(), password))
            });
        let users: Users = users.collect();
        Some(users).filter(|users| may_be_empty || !users.is_empty()).ok_or_else(|| {
            SetupError::Missing(format!(
                "PLAIN needs a PlainLoginModule with user_NAME options, in {setting} or in the \
                 KafkaServer section of the JAAS file"
            ))
        })
    }
}

/// A login that waits for the client's next token.
pub enum Exchange {
    Begun(Mechanism),
    Challenged(Box<Challenge>),
}

pub struct Challenge {
    user: String,
    credential: Credential,
    nonce: String,
    /// The messages so far, over which both sides sign.
    conversation: String,
}

pub enum Progress {
    Continues(Exchange),
    LoggedIn { user: String },
}

impl Exchange {
    /// Who the client says it is, if this token or an earlier one says so. Nothing is proven yet.
    pub fn claimed_user(&self, token: &[u8]) -> Option<String> {
        let token = str::from_utf8(token).unwrap_or_default();
        match self {
            // In a token with other than three parts, the second might be the password.
            Self::Begun(Mechanism::Plain) => {
                token.split('\0').collect_tuple().map(|(_, user, _)| user.to_owned())
            }
            Self::Begun(Mechanism::Scram(_)) => {
                field(token.splitn(3, ',').nth(2)?, "n").ok().map(unescaped)
            }
            Self::Challenged(challenge) => Some(challenge.user.clone()),
        }
    }

    /// Takes the client's token, and gives the one to answer with.
    pub fn step(
        self,
        token: &[u8],
        offer: &EnabledMechanisms,
        credentials: &Credentials,
    ) -> Result<(Progress, String), Rejected> {
        let token = str::from_utf8(token).map_err(|_| Rejected::Malformed)?;
        match self {
            Self::Begun(Mechanism::Plain) => Ok((plain(token, offer)?, String::new())),
            Self::Begun(Mechanism::Scram(hash)) => challenge(token, hash, offer, credentials),
            Self::Challenged(challenge) => verify(token, *challenge),
        }
    }
}

fn plain(token: &str, offer: &EnabledMechanisms) -> Result<Progress, Rejected> {
    let (acting_as, user, password) =
        token.split('\0').collect_tuple().ok_or(Rejected::Malformed)?;
    if !offer.has_plain_user(user, password) {
        return Err(Rejected::Credentials);
    }
    if !acting_as.is_empty() && acting_as != user {
        return Err(Rejected::OtherUser);
    }
    Ok(Progress::LoggedIn { user: user.to_owned() })
}

fn challenge(
    token: &str,
    hash: Hash,
    offer: &EnabledMechanisms,
    credentials: &Credentials,
) -> Result<(Progress, String), Rejected> {
    let after_flag = token.strip_prefix("n,").ok_or(Rejected::Malformed)?;
    let (acting_as, first) = after_flag.split_once(',').ok_or(Rejected::Malformed)?;
    let name = field(first, "n")?;
    if !acting_as.is_empty() && field(acting_as, "a")? != name {
        return Err(Rejected::OtherUser);
    }
    let user = unescaped(name);
    // A delegation token's id is not a user's name, and tokens are not offered.
    let is_token = field(first, "tokenauth").is_ok_and(|flag| flag.eq_ignore_ascii_case("true"));
    let of_client = field(first, "r")?;
    let stored = credentials.stored(&user, Mechanism::Scram(hash)).filter(|_| !is_token);
    let stored = stored.ok_or(Rejected::Credentials)?;
    let published = credentials.of_broker(&user, hash, of_client);
    let credential = published.filter(|_| offer.is_between_brokers).unwrap_or(stored);
    let nonce = format!("{of_client}{}", nonce());
    let salt = BASE64_STANDARD.encode(&credential.salt);
    let answer = format!("r={nonce},s={salt},i={}", credential.iterations);
    let challenge =
        Challenge { user, credential, nonce, conversation: format!("{first},{answer}") };
    Ok((Progress::Continues(Exchange::Challenged(Box::new(challenge))), answer))
}

fn unescaped(scram_name: &str) -> String {
    scram_name.replace("=2C", ",").replace("=3D", "=")
}

fn verify(token: &str, challenge: Challenge) -> Result<(Progress, String), Rejected> {
    let Challenge { user, credential, nonce, conversation } = challenge;
    let (unproven, _) = token.rsplit_once(",p=").ok_or(Rejected::Malformed)?;
    let conversation = format!("{conversation},{unproven}");
    // librdkafka before 2.6.1 puts its own nonce in front once more.
    let is_fresh = field(unproven, "r")?.ends_with(&nonce);
    if !is_fresh || !credential.accepts(&bytes_field(token, "p")?, &conversation) {
        return Err(Rejected::Credentials);
    }
    Ok((Progress::LoggedIn { user }, credential.signature(&conversation)))
}
