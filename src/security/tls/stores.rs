//! Reads keys and certificates from PEM files and from Java's PKCS12 and JKS stores.

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use p12_keystore::{KeyStoreEntry, Pkcs12ImportPolicy};
use tokio_rustls::rustls::RootCertStore;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};

use crate::config::{Key, Secret, Settings, keys};
use crate::security::SetupError;

/// A chain of certificates, the holder's own first, and the holder's key.
pub type Own = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

/// What the keystore holds, if one is set.
pub fn own(settings: &Settings) -> Result<Option<Own>, SetupError> {
    let password = text_of(settings.get(keys::SSL_KEYSTORE_PASSWORD));
    let key_password = settings.get(keys::SSL_KEY_PASSWORD).map_or(password.clone(), |it| it.0);
    read(settings, keys::SSL_KEYSTORE_LOCATION, keys::SSL_KEYSTORE_TYPE, &password, |store| {
        store.own(&key_password)?.context("it holds no private key with its certificate")
    })
}

/// What the truststore holds, if one is set.
pub fn trusted(settings: &Settings) -> Result<Option<RootCertStore>, SetupError> {
    let password = text_of(settings.get(keys::SSL_TRUSTSTORE_PASSWORD));
    read(settings, keys::SSL_TRUSTSTORE_LOCATION, keys::SSL_TRUSTSTORE_TYPE, &password, |store| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(store.trusted()?);
        ensure!(!roots.is_empty(), "it holds no trusted certificate");
        Ok(roots)
    })
}

fn text_of(password: Option<Secret>) -> String {
    password.map(|secret| secret.0).unwrap_or_default()
}

fn read<T>(
    settings: &Settings,
    location: Key<Option<String>>,
    kind: Key<String>,
    password: &str,
    take: impl FnOnce(Store) -> anyhow::Result<T>,
) -> Result<Option<T>, SetupError> {
    let Some(file) = settings.get(location) else { return Ok(None) };
    let content = Store::open(file.as_ref(), &settings.get(kind), password).and_then(take);
    let (setting, file) = (location.name, file.into());
    content.map(Some).map_err(|cause| SetupError::File {
        setting,
        file,
        reason: format!("{cause:#}"),
    })
}

enum Store {
    Pem(Vec<u8>),
    Pkcs12(p12_keystore::KeyStore),
    Jks(jks::KeyStore),
}

impl Store {
    fn open(file: &Path, kind: &str, password: &str) -> anyhow::Result<Self> {
        let bytes = std::fs::read(file)?;
        let unreadable = || format!("the password is missing or wrong, or its type is not {kind}");
        // Java takes either of its formats for either type, and keytool writes PKCS12 by default.
        match kind.to_ascii_uppercase().as_str() {
            "PEM" => Ok(Self::Pem(bytes)),
            "JKS" | "PKCS12" if bytes.starts_with(&jks::common::MAGIC.to_be_bytes()) => {
                let mut store = jks::KeyStore::new();
                store.load(&bytes[..], password.as_bytes()).with_context(unreadable)?;
                Ok(Self::Jks(store))
            }
            "JKS" | "PKCS12" => {
                let policy = Pkcs12ImportPolicy::Strict;
                let store = p12_keystore::KeyStore::from_pkcs12(&bytes, password, policy);
                Ok(Self::Pkcs12(store.with_context(unreadable)?))
            }
            _ => Err(anyhow!("its type is {kind}, and zurau reads JKS, PKCS12 and PEM")),
        }
    }

    fn own(&self, key_password: &str) -> anyhow::Result<Option<Own>> {
        let pkcs8 = |der: &[u8]| PrivatePkcs8KeyDer::from(der.to_vec()).into();
        Ok(match self {
            Self::Pem(text) => {
                let key =
                    PrivateKeyDer::from_pem_slice(text).context("it holds no unencrypted key")?;
                Some((self.trusted()?, key))
            }
            Self::Pkcs12(store) => store.private_key_chain().map(|(_, entry)| {
                let chain = entry.certs().iter().map(|it| it.as_der().to_vec().into());
                (chain.collect(), pkcs8(entry.key().as_der()))
            }),
            Self::Jks(store) => {
                let aliases = store.aliases().into_iter();
                let Some(alias) = aliases.filter(|it| store.is_private_key_entry(it)).min() else {
                    return Ok(None);
                };
                let entry = store.get_private_key_entry(&alias, key_password.as_bytes());
                let entry = entry.context("ssl.key.password does not open its key")?;
                let chain = entry.certificate_chain.into_iter().map(|it| it.content.into());
                Some((chain.collect(), pkcs8(&entry.private_key)))
            }
        })
    }

    fn trusted(&self) -> anyhow::Result<Vec<CertificateDer<'static>>> {
        Ok(match self {
            Self::Pem(text) => CertificateDer::pem_slice_iter(text).collect::<Result<_, _>>()?,
            Self::Pkcs12(store) => (store.entries())
                .filter_map(|(_, entry)| match entry {
                    KeyStoreEntry::Certificate(it) => Some(it.as_der().to_vec().into()),
                    _ => None,
                })
                .collect(),
            Self::Jks(store) => (store.aliases().iter())
                .filter_map(|alias| store.get_trusted_certificate_entry(alias).ok())
                .map(|entry| entry.certificate.content.into())
                .collect(),
        })
    }
}
