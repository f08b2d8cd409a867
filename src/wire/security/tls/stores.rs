//! Keystores and truststores: where they are, and the keys and certificates that they give.

use std::fs::File;
use std::io::Read;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use openssl::pkey::{PKey, Private};
use openssl::x509::X509;
use regex::Regex;

use super::{jks, pkcs12};
use crate::config::{Key, Secret, Settings};
use crate::security::SetupError;

/// A store of every public authority has a sixtieth of this.
const MAX_STORE_BYTES: u64 = 16 << 20;

/// What one side of a connection presents.
#[derive(Clone)]
pub struct Identity {
    pub key: PKey<Private>,
    pub certificate: X509,
    /// The certificate's issuer, then the issuer of that, as far as the store has them.
    pub issuers: Vec<X509>,
}

/// A certificate belongs to one key.
impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.certificate == other.certificate && self.issuers == other.issuers
    }
}

/// What a keystore and a truststore held when they were read.
#[derive(Clone, Default, PartialEq)]
pub struct Stores {
    pub identity: Option<Identity>,
    pub trusted: Option<Vec<X509>>,
}

pub struct Store {
    /// The setting that errors name.
    pub setting: &'static str,
    pub source: Source,
    pub password: Option<String>,
}

pub enum Source {
    File {
        path: String,
        kind: String,
    },
    /// PEM text in a setting, whose line ends a `.properties` file has turned into spaces.
    Text(String),
}

enum Format {
    Pem,
    Jks,
    Pkcs12,
}

impl Store {
    /// The store that the settings name, if they name one.
    pub fn at(
        settings: &Settings,
        location: Key<Option<String>>,
        password: Key<Option<Secret>>,
        kind: impl FnOnce(&str) -> String,
    ) -> Option<Self> {
        let path = settings.get(location).filter(|path| !path.is_empty())?;
        let password = settings.get(password).map(|it| it.0).filter(|it| !it.is_empty());
        let source = Source::File { kind: kind(&path), path };
        Some(Self { setting: location.name, source, password })
    }

    /// The key's password is the store's, unless it has its own.
    pub fn identity(&self, key_password: Option<&str>) -> Result<Identity, SetupError> {
        const NO_KEY: &str = "it holds no private key";
        const LOCKED: &str = "the password of its key (ssl.key.password) is missing or wrong";
        let password = self.password.as_deref();
        let key_password = key_password.or(password).unwrap_or_default();
        self.read(|format, bytes| match format {
            Format::Pem => {
                ensure!(String::from_utf8_lossy(bytes).contains("PRIVATE KEY-----"), NO_KEY);
                ensure!(!key_password.contains('\0'), LOCKED);
                let key = PKey::private_key_from_pem_passphrase(bytes, key_password.as_bytes());
                Identity::new(key.ok().context(LOCKED)?, pem_certificates(bytes)?)
            }
            Format::Jks => {
                let entries = jks::entries(bytes, password)?.into_iter();
                let keys = entries.filter_map(|entry| Some((entry.encrypted_key?, entry)));
                let (key, entry) = keys.min_by_key(|(_, entry)| entry.alias).context(NO_KEY)?;
                let key = jks::decrypt_key(key, key_password).context(LOCKED)?;
                Identity::new(key, entry.certificates)
            }
            Format::Pkcs12 => {
                let store = pkcs12::open(bytes, password.unwrap_or_default())?;
                let certificates = store.cert.into_iter().chain(store.ca.into_iter().flatten());
                Identity::new(store.pkey.context(NO_KEY)?, certificates.collect())
            }
        })
    }

    /// As in Java, these include the certificate of each key in the store, without its issuers.
    pub fn trusted(&self) -> Result<Vec<X509>, SetupError> {
        let password = self.password.as_deref();
        self.read(|format, bytes| {
            let trusted = match format {
                Format::Pem => pem_certificates(bytes)?,
                Format::Jks => (jks::entries(bytes, password)?.into_iter())
                    .filter_map(|entry| entry.certificates.into_iter().next())
                    .collect(),
                Format::Pkcs12 => pkcs12::trusted(bytes, password.unwrap_or_default())?,
            };
            ensure!(!trusted.is_empty(), "it holds no trusted certificate");
            Ok(trusted)
        })
    }

    /// Refuses a pipe or a device, whose reading might never end. A missing file fails when read.
    pub fn check_is_regular(&self) -> Result<(), SetupError> {
        match &self.source {
            Source::File { path, .. } if std::fs::metadata(path).is_ok_and(|it| !it.is_file()) => {
                Err(self.unusable("it is not a regular file".into()))
            }
            _ => Ok(()),
        }
    }

    pub fn unusable(&self, reason: String) -> SetupError {
        let setting = self.setting;
        match &self.source {
            Source::File { path, .. } => SetupError::File { setting, file: path.into(), reason },
            Source::Text(_) => SetupError::Invalid { setting, reason },
        }
    }

    fn read<T>(&self, take: impl FnOnce(Format, &[u8]) -> Result<T>) -> Result<T, SetupError> {
        let content = self.content().and_then(|(format, bytes)| take(format, &bytes));
        content.map_err(|cause| self.unusable(format!("{cause:#}")))
    }

    fn content(&self) -> Result<(Format, Vec<u8>)> {
        static PEM_LINE: LazyLock<Regex> =
            LazyLock::new(|| Regex::new("-----[A-Z ]+-----|[A-Za-z0-9+/=]{1,64}").unwrap());
        let (bytes, kind) = match &self.source {
            Source::File { path, kind } => (read_file(path)?, kind),
            Source::Text(text) => {
                let lines = PEM_LINE.find_iter(text).map(|line| line.as_str()).join("\n");
                return Ok((Format::Pem, lines.into()));
            }
        };
        ensure!(!self.password.iter().any(|it| it.contains('\0')), "the password holds a NUL");
        // Java takes either of its formats for either type, and keytool writes PKCS12 by default.
        let format = match kind.to_ascii_uppercase().as_str() {
            "PEM" => Format::Pem,
            "JKS" | "PKCS12" if bytes.starts_with(&jks::MAGIC) => Format::Jks,
            "JKS" | "PKCS12" => Format::Pkcs12,
            _ => bail!("its type is {kind}, and zurau reads JKS, PKCS12 and PEM"),
        };
        Ok((format, bytes))
    }
}

fn read_file(path: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_STORE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_STORE_BYTES, "it is over {} MiB", MAX_STORE_BYTES >> 20);
    Ok(bytes)
}

fn pem_certificates(text: &[u8]) -> Result<Vec<X509>> {
    X509::stack_from_pem(text).ok().context("one of its certificates is malformed")
}

impl Identity {
    /// Picks the key's certificate and its issuers from certificates in any order.
    fn new(key: PKey<Private>, mut others: Vec<X509>) -> Result<Self> {
        let own = others.iter().position(|it| it.public_key().is_ok_and(|it| it.public_eq(&key)));
        let certificate = others.remove(own.context("it holds no certificate for its key")?);
        let is_issuer = |issuer: &X509, of: &X509| {
            issuer.subject_name().try_cmp(of.issuer_name()).is_ok_and(|order| order.is_eq())
                && issuer.public_key().and_then(|key| of.verify(&key)).unwrap_or(false)
        };
        let mut issuers: Vec<X509> = Vec::new();
        while let last = issuers.last().unwrap_or(&certificate)
            && !is_issuer(last, last)
            && let Some(next) = others.iter().position(|it| is_issuer(it, last))
        {
            issuers.push(others.remove(next));
        }
        Ok(Self { key, certificate, issuers })
    }
}
