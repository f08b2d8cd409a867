//! SCRAM (RFC 5802): its arithmetic, and the credentials that are stored in place of passwords.

use std::collections::HashMap;
use std::fmt;
use std::ops::RangeInclusive;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::RwLock;
use sha2::{Digest, Sha256, Sha512};
use subtle::ConstantTimeEq;

use super::{Mechanism, Rejected};
use crate::config::Properties;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hash {
    Sha256,
    Sha512,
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
    fn digest(self, bytes: &[u8]) -> Vec<u8> {
        with_hash!(self, H::digest(bytes).to_vec())
    }

    fn hmac(self, key: &[u8], message: &str) -> Vec<u8> {
        with_hash!(self, {
            let mac = Hmac::<H>::new_from_slice(key).expect("HMAC takes a key of any length");
            mac.chain_update(message).finalize().into_bytes().to_vec()
        })
    }

    fn salted(self, password: &str, salt: &[u8], iterations: u32) -> Vec<u8> {
        with_hash!(self, {
            let mut salted = vec![0; H::output_size()];
            pbkdf2::pbkdf2_hmac::<H>(password.as_bytes(), salt, iterations, &mut salted);
            salted
        })
    }
}

/// Prints as Kafka stores it under `/config/users`.
#[derive(Clone)]
pub struct Credential {
    hash: Hash,
    pub(super) salt: Vec<u8>,
    pub(super) iterations: u32,
    stored_key: Vec<u8>,
    server_key: Vec<u8>,
}

impl Credential {
    pub const ITERATIONS: RangeInclusive<u32> = 4096..=1_000_000;

    /// With a fresh salt.
    pub fn new(hash: Hash, password: &str, iterations: u32) -> Self {
        Self::derive(hash, password, nonce().into_bytes(), iterations).0
    }

    /// Also gives the client key, which only the holder of the password can know.
    pub(super) fn derive(
        hash: Hash,
        password: &str,
        salt: Vec<u8>,
        iterations: u32,
    ) -> (Self, Vec<u8>) {
        let salted = hash.salted(password, &salt, iterations);
        let (client_key, server_key) =
            (hash.hmac(&salted, "Client Key"), hash.hmac(&salted, "Server Key"));
        (
            Self { hash, salt, iterations, stored_key: hash.digest(&client_key), server_key },
            client_key,
        )
    }

    fn parse(hash: Hash, text: &str) -> Option<Self> {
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

    /// Turns the client key into the proof for a conversation, and the proof back into the key.
    pub(super) fn mask(&self, bytes: &[u8], conversation: &str) -> Vec<u8> {
        let signature = self.hash.hmac(&self.stored_key, conversation);
        bytes.iter().zip(signature).map(|(byte, mask)| byte ^ mask).collect()
    }

    pub(super) fn accepts(&self, proof: &[u8], conversation: &str) -> bool {
        self.hash.digest(&self.mask(proof, conversation)).ct_eq(&self.stored_key).into()
    }

    /// The server's last message, which shows that it holds this credential.
    pub(super) fn signature(&self, conversation: &str) -> String {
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

/// The credentials under `/config/users`.
#[derive(Default)]
pub struct Credentials(RwLock<HashMap<(String, Mechanism), Credential>>);

impl Credentials {
    /// Replaces a user's credentials with those among its settings.
    pub fn set(&self, user: &str, settings: &Properties) {
        let mut all = self.0.write();
        for hash in [Hash::Sha256, Hash::Sha512] {
            let (key, name) =
                ((user.to_owned(), Mechanism::Scram(hash)), Mechanism::Scram(hash).name());
            all.remove(&key);
            match settings.get(name).map(|text| Credential::parse(hash, text)) {
                Some(Some(credential)) => drop(all.insert(key, credential)),
                Some(None) => tracing::warn!("the {name} credential of user {user:?} is malformed"),
                None => {}
            }
        }
    }

    pub(super) fn get(&self, user: &str, hash: Hash) -> Option<Credential> {
        self.0.read().get(&(user.to_owned(), Mechanism::Scram(hash))).cloned()
    }
}

/// 122 random bits from the operating system.
pub(super) fn nonce() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// A value in `name=value,name=value`.
pub(super) fn field<'a>(message: &'a str, name: &str) -> Result<&'a str, Rejected> {
    let value = message.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    value.ok_or(Rejected::Malformed)
}

pub(super) fn bytes_field(message: &str, name: &str) -> Result<Vec<u8>, Rejected> {
    BASE64_STANDARD.decode(field(message, name)?).map_err(|_| Rejected::Malformed)
}
