//! The form in which a broker's dynamic passwords are stored in ZooKeeper, which is Kafka's.
//!
//! A value is a list of `name:value` with commas. It holds the password, encrypted under a key that
//! PBKDF2 derives from `password.encoder.secret`, and every other parameter of that. No error here
//! repeats a part of a value, because one that was stored by hand may be the password itself.

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use openssl::hash::MessageDigest;
use openssl::pkcs5::pbkdf2_hmac;
use openssl::rand::rand_bytes;
use openssl::symm::{self, Cipher};

use crate::config::{ConfigError, Properties, Settings, is_password, keys};

const DEFAULT_KEY_FACTORY: &str = "PBKDF2WithHmacSHA512";
const SALT_BYTES: usize = 256;
const TAG_BYTES: usize = 16;
/// A stored value must not keep a broker busy for minutes.
const MOST_ITERATIONS: usize = 1_000_000;

/// How a password is encrypted, in Java's names.
struct Scheme<'a> {
    key_factory: &'a str,
    cipher: &'a str,
    key_bits: usize,
    iterations: usize,
}

impl Scheme<'_> {
    /// Also says whether the cipher appends a tag.
    fn cipher(&self) -> Result<(Cipher, bool)> {
        let (ciphers, is_tagged) = match self.cipher.to_ascii_uppercase().as_str() {
            "AES/CBC/PKCS5PADDING" => {
                ([Cipher::aes_128_cbc(), Cipher::aes_192_cbc(), Cipher::aes_256_cbc()], false)
            }
            "AES/GCM/NOPADDING" | "AES/GCM/PKCS5PADDING" => {
                ([Cipher::aes_128_gcm(), Cipher::aes_192_gcm(), Cipher::aes_256_gcm()], true)
            }
            _ => bail!("zurau has only the ciphers AES/CBC/PKCS5Padding and AES/GCM/NoPadding"),
        };
        let cipher = ciphers.into_iter().find(|it| it.key_len() * 8 == self.key_bits);
        Ok((cipher.context("a key of AES has 128, 192 or 256 bits")?, is_tagged))
    }

    fn key(&self, secret: &str, salt: &[u8]) -> Result<Vec<u8>> {
        let factory = self.key_factory.to_ascii_uppercase();
        let digest = (factory.strip_prefix("PBKDF2WITHHMAC").filter(|it| it.starts_with("SHA")))
            .filter(|it| it.bytes().all(|byte| byte.is_ascii_alphanumeric()))
            .and_then(MessageDigest::from_name)
            .context(
                "zurau has only the key factories PBKDF2WithHmacSHA1 to PBKDF2WithHmacSHA512",
            )?;
        ensure!(self.iterations <= MOST_ITERATIONS, "it has over {MOST_ITERATIONS} iterations");
        let mut key = vec![0; self.key_bits / 8];
        pbkdf2_hmac(secret.as_bytes(), salt, self.iterations, digest, &mut key)?;
        Ok(key)
    }
}

/// The stored form of the password that a setting of this name is to have.
pub fn encrypt(settings: &Settings, name: &str, password: &str) -> Result<String, ConfigError> {
    encrypted(settings, password).map_err(|cause| ConfigError::Unencrypted {
        name: name.to_owned(),
        cause: cause.to_string(),
    })
}

fn encrypted(settings: &Settings, password: &str) -> Result<String> {
    let secret = settings.get(keys::PASSWORD_ENCODER_SECRET).context(
        "a password is stored only encrypted, which needs the broker's password.encoder.secret",
    )?;
    let key_factory = settings.get(keys::PASSWORD_ENCODER_KEYFACTORY_ALGORITHM);
    let cipher_name = settings.get(keys::PASSWORD_ENCODER_CIPHER_ALGORITHM);
    let scheme = Scheme {
        key_factory: key_factory.as_deref().unwrap_or(DEFAULT_KEY_FACTORY),
        cipher: &cipher_name,
        key_bits: settings.get(keys::PASSWORD_ENCODER_KEY_LENGTH) as usize,
        iterations: settings.get(keys::PASSWORD_ENCODER_ITERATIONS) as usize,
    };
    let (cipher, is_tagged) = scheme.cipher()?;
    let (mut salt, mut vector) = ([0; SALT_BYTES], vec![0; cipher.iv_len().unwrap_or_default()]);
    rand_bytes(&mut salt)?;
    rand_bytes(&mut vector)?;
    let (key, plain) = (scheme.key(&secret.0, &salt)?, password.as_bytes());
    let bytes = if is_tagged {
        let mut tag = [0; TAG_BYTES];
        let bytes = symm::encrypt_aead(cipher, &key, Some(&vector), &[], plain, &mut tag)?;
        [&bytes[..], &tag].concat()
    } else {
        symm::encrypt(cipher, &key, Some(&vector), plain)?
    };
    let fields = [
        ("keyFactoryAlgorithm", scheme.key_factory.to_owned()),
        ("cipherAlgorithm", scheme.cipher.to_owned()),
        ("keyLength", scheme.key_bits.to_string()),
        ("iterations", scheme.iterations.to_string()),
        ("salt", BASE64_STANDARD.encode(salt)),
        ("initializationVector", BASE64_STANDARD.encode(vector)),
        ("encryptedPassword", BASE64_STANDARD.encode(bytes)),
        ("passwordLength", password.encode_utf16().count().to_string()),
    ];
    let of_tag = is_tagged.then(|| ("authenticationTagLength", (TAG_BYTES * 8).to_string()));
    Ok(fields.into_iter().chain(of_tag).map(|(name, value)| format!("{name}:{value}")).join(","))
}

fn decrypted(secret: &str, stored: &str) -> Result<String> {
    const MALFORMED: &str = "it is not an encrypted password";
    const WRONG: &str = "it was encrypted under another password.encoder.secret";
    let field = |name: &str| {
        let found =
            stored.split(',').find_map(|it| it.trim().strip_prefix(name)?.strip_prefix(':'));
        found.context(MALFORMED)
    };
    let number = |name: &str| field(name)?.parse::<usize>().ok().context(MALFORMED);
    let binary = |name: &str| BASE64_STANDARD.decode(field(name)?).ok().context(MALFORMED);
    let scheme = Scheme {
        key_factory: field("keyFactoryAlgorithm")?,
        cipher: field("cipherAlgorithm")?,
        key_bits: number("keyLength")?,
        iterations: number("iterations")?,
    };
    let (cipher, is_tagged) = scheme.cipher()?;
    let (vector, bytes) = (binary("initializationVector")?, binary("encryptedPassword")?);
    ensure!(Some(vector.len()) == cipher.iv_len(), MALFORMED);
    let key = scheme.key(secret, &binary("salt")?)?;
    let plain = if is_tagged {
        let end = bytes.len().checked_sub(number("authenticationTagLength")? / 8);
        let (bytes, tag) = bytes.split_at(end.context(MALFORMED)?);
        symm::decrypt_aead(cipher, &key, Some(&vector), &[], bytes, tag)
    } else {
        symm::decrypt(cipher, &key, Some(&vector), &bytes)
    };
    let password = plain.ok().and_then(|it| String::from_utf8(it).ok()).context(WRONG)?;
    ensure!(password.encode_utf16().count() == number("passwordLength")?, WRONG);
    Ok(password)
}

/// Decrypts the passwords among a broker's stored settings, by its secret or by its old one. One
/// that cannot be decrypted is taken out, and gives an error.
pub fn decrypt_all(settings: &Settings, stored: &mut Properties) -> Vec<ConfigError> {
    let secret = settings.get(keys::PASSWORD_ENCODER_SECRET);
    let mut errors = Vec::new();
    stored.retain(|name, value| {
        if !is_password(name) {
            return true;
        }
        let secret = secret.as_ref().context("password.encoder.secret is not set");
        let password = secret.and_then(|secret| decrypted(&secret.0, value));
        match password.or_else(|cause| by_old_secret(settings, value).ok_or(cause)) {
            Ok(password) => *value = password,
            Err(cause) => {
                let (name, cause) = (name.clone(), cause.to_string());
                errors.push(ConfigError::Undecrypted { name, cause });
                return false;
            }
        }
        true
    });
    errors
}

/// Encrypts anew what `password.encoder.old.secret` decrypts, and says whether there was any.
pub fn renew_all(settings: &Settings, stored: &mut Properties) -> Result<bool, ConfigError> {
    let mut has_renewed = false;
    for (name, value) in stored.iter_mut().filter(|(name, _)| is_password(name)) {
        if let Some(password) = by_old_secret(settings, value) {
            (*value, has_renewed) = (encrypt(settings, name, &password)?, true);
        }
    }
    Ok(has_renewed)
}

fn by_old_secret(settings: &Settings, stored: &str) -> Option<String> {
    decrypted(&settings.get(keys::PASSWORD_ENCODER_OLD_SECRET)?.0, stored).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAME: &str = "listener.name.ssl.ssl.key.password";

    fn settings(pairs: &[(&str, &str)]) -> Settings {
        let named = pairs.iter().map(|(k, v)| (format!("password.encoder.{k}"), v.to_string()));
        Settings::new(named.collect()).unwrap()
    }

    fn decrypt(settings: &Settings, stored: &str) -> Result<String, String> {
        let mut all = Properties::from([(NAME.to_owned(), stored.to_owned())]);
        let errors = decrypt_all(settings, &mut all);
        all.remove(NAME).ok_or_else(|| errors[0].to_string())
    }

    #[test]
    fn a_password_comes_back_only_under_its_secret() {
        for cipher in ["AES/CBC/PKCS5Padding", "AES/GCM/NoPadding"] {
            let ours = settings(&[("secret", "s"), ("cipher.algorithm", cipher)]);
            let stored = encrypt(&ours, NAME, "a,b:密𝄞").unwrap();
            assert!(stored.contains("passwordLength:7"), "Java counts units of UTF-16");
            assert_eq!(decrypt(&ours, &stored).unwrap(), "a,b:密𝄞");
            let error = decrypt(&settings(&[("secret", "t")]), &stored).unwrap_err();
            assert!(error.ends_with("under another password.encoder.secret"));
        }
    }

    #[test]
    fn an_error_repeats_nothing_of_what_is_stored() {
        let error = decrypt(&settings(&[("secret", "s")]), "in-the-clear").unwrap_err();
        assert_eq!(error, format!("Cannot decrypt {NAME}: it is not an encrypted password"));
    }
}
