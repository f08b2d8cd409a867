//! Turns a user's password into the SCRAM credential (RFC 5802) that is stored in its place.

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{EagerHash, Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256, Sha512};

const ITERATIONS: std::ops::RangeInclusive<u32> = 4096..=1_000_000;

#[derive(Clone, Copy)]
pub enum Mechanism {
    Sha256,
    Sha512,
}

impl Mechanism {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "SCRAM-SHA-256" => Some(Self::Sha256),
            "SCRAM-SHA-512" => Some(Self::Sha512),
            _ => None,
        }
    }

    /// From `[iterations=N,]password=TEXT`. No error repeats the text, which holds the password.
    pub fn credential(self, text: &str) -> anyhow::Result<String> {
        let malformed = "A SCRAM credential is written [iterations=4096,password=SECRET]";
        let (iterations, rest) = match text.strip_prefix("iterations=") {
            Some(rest) => {
                let (number, rest) = rest.split_once(',').context(malformed)?;
                (number.parse().ok().context(malformed)?, rest)
            }
            None => (*ITERATIONS.start(), text),
        };
        let password = rest.strip_prefix("password=").context(malformed)?;
        let (least, most) = ITERATIONS.into_inner();
        ensure!(
            ITERATIONS.contains(&iterations),
            "SCRAM iterations must be from {least} to {most}"
        );
        let salt = uuid::Uuid::new_v4().simple().to_string();
        Ok(self.salted(password, salt.as_bytes(), iterations))
    }

    fn salted(self, password: &str, salt: &[u8], iterations: u32) -> String {
        let [stored_key, server_key] = match self {
            Self::Sha256 => keys::<Sha256>(password, salt, iterations),
            Self::Sha512 => keys::<Sha512>(password, salt, iterations),
        };
        let salt = BASE64_STANDARD.encode(salt);
        format!(
            "salt={salt},stored_key={stored_key},server_key={server_key},iterations={iterations}"
        )
    }
}

/// The stored key and the server key, in Base64.
fn keys<Hash: EagerHash + Digest>(password: &str, salt: &[u8], iterations: u32) -> [String; 2] {
    let mut salted = vec![0; <Hash as Digest>::output_size()];
    pbkdf2::pbkdf2_hmac::<Hash>(password.as_bytes(), salt, iterations, &mut salted);
    let key = |purpose: &[u8]| {
        let mac = Hmac::<Hash>::new_from_slice(&salted).expect("HMAC takes a key of any length");
        mac.chain_update(purpose).finalize().into_bytes()
    };
    let stored_key = Hash::digest(key(b"Client Key"));
    [BASE64_STANDARD.encode(stored_key), BASE64_STANDARD.encode(key(b"Server Key"))]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs ZURAU_KAFKA_FIXTURES"]
    fn the_same_password_and_salt_give_the_credential_that_kafka_stored() {
        let fixtures = std::env::var("ZURAU_KAFKA_FIXTURES").unwrap();
        let znodes = std::fs::read_to_string(format!("{fixtures}/znodes.txt")).unwrap();
        let stored = regex::Regex::new(r#""(SCRAM-[^"]+)":"(salt=([^,]+),[^"]+=(\d+))""#).unwrap();
        let credentials: Vec<_> = stored.captures_iter(&znodes).map(|it| it.extract().1).collect();
        assert_eq!(credentials.len(), 2);
        for [mechanism, credential, salt, iterations] in credentials {
            let (salt, iterations) = (BASE64_STANDARD.decode(salt).unwrap(), iterations.parse());
            let mechanism = Mechanism::named(mechanism).unwrap();
            assert_eq!(mechanism.salted("alice-secret", &salt, iterations.unwrap()), credential);
        }
    }
}
