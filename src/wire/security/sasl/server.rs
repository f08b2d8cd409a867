//! The broker's side of a login.

use std::collections::HashMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use subtle::ConstantTimeEq;

use super::scram::{bytes_field, field, nonce};
use super::{Credential, Credentials, Hash, Mechanism, Rejected};
use crate::config::{Settings, keys};
use crate::security::{SetupError, jaas};

/// The mechanisms of one listener.
pub struct EnabledMechanisms {
    /// Each mechanism, with the time after which a client must log in again, if there is one.
    pub mechanisms: Vec<(Mechanism, Option<Duration>)>,
    pub failure_delay: Duration,
    passwords: HashMap<String, String>,
}

impl EnabledMechanisms {
    pub(in crate::security) fn new(
        settings: &Settings,
        listener: &str,
    ) -> Result<Self, SetupError> {
        let (mut mechanisms, mut passwords) = (Vec::new(), HashMap::new());
        for mechanism in Mechanism::enabled(settings, listener)? {
            let own = settings.for_mechanism(listener, mechanism.name())?;
            let lifetime = own.millis(keys::CONNECTIONS_MAX_REAUTH_MS);
            mechanisms.push((mechanism, Some(lifetime).filter(|lifetime| !lifetime.is_zero())));
            if mechanism == Mechanism::Plain {
                passwords = Self::passwords(settings, listener)?;
            }
        }
        let failure_delay = settings.millis(keys::CONNECTION_FAILED_AUTHENTICATION_DELAY_MS);
        Ok(Self { mechanisms, failure_delay, passwords })
    }

    fn passwords(
        settings: &Settings,
        listener: &str,
    ) -> Result<HashMap<String, String>, SetupError> {
        let (modules, setting) = jaas::of_listener(settings, listener, Mechanism::Plain.name())?;
        let ours =
            modules.into_iter().filter(|it| it.class.ends_with(Mechanism::Plain.login_module()));
        // Reversed, so that a user's first entry is the one that stays.
        let users =
            (ours.rev().flat_map(|module| module.options)).filter_map(|(name, password)| {
                Some((name.strip_prefix("user_")?.to_owned(), password))
            });
        Some(users.collect::<HashMap<_, _>>()).filter(|users| !users.is_empty()).ok_or_else(|| {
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
            Self::Begun(Mechanism::Scram(hash)) => challenge(token, hash, credentials),
            Self::Challenged(challenge) => verify(token, *challenge),
        }
    }
}

fn plain(token: &str, offer: &EnabledMechanisms) -> Result<Progress, Rejected> {
    let (acting_as, user, password) =
        token.split('\0').collect_tuple().ok_or(Rejected::Malformed)?;
    let expected = offer.passwords.get(user).filter(|_| !password.is_empty());
    if !expected.is_some_and(|expected| expected.as_bytes().ct_eq(password.as_bytes()).into()) {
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
    let credential =
        credentials.get(&user, hash).filter(|_| !is_token).ok_or(Rejected::Credentials)?;
    let nonce = format!("{}{}", field(first, "r")?, nonce());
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
