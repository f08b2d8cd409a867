//! Reads PKCS12 stores (RFC 7292), and finds the certificates in one that Java would trust.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use openssl::asn1::Asn1Object;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkcs5::pbkdf2_hmac;
use openssl::pkcs12::{ParsedPkcs12_2, Pkcs12};
use openssl::provider::Provider;
use openssl::sha::sha1;
use openssl::symm::{self, Cipher};
use openssl::x509::X509;

use super::der::Element;
use super::jks::utf16;

/// The attribute that keytool gives to a certificate that it imports as trusted.
const TRUSTED_KEY_USAGE: &str = "2.16.840.1.113894.746875.1.1";
/// The attribute of a certificate that belongs to a key.
const LOCAL_KEY_ID: &str = "1.2.840.113549.1.9.21";

pub fn open(file: &[u8], password: &str) -> Result<ParsedPkcs12_2> {
    // Java 8 and OpenSSL 1 encrypt a store's certificates with RC2, which this provider has.
    static LEGACY: LazyLock<Option<Provider>> =
        LazyLock::new(|| Provider::try_load(None, "legacy", true).ok());
    LazyLock::force(&LEGACY);
    let store = Pkcs12::from_der(file).ok().context("it is neither a JKS nor a PKCS12 store")?;
    store.parse2(password).map_err(|errors| {
        let reason = errors.errors().first().and_then(|first| first.reason());
        anyhow::anyhow!(match reason.unwrap_or_default() {
            "mac verify failure" => "the password is missing or wrong".to_owned(),
            "unsupported" => "its cipher needs OpenSSL's legacy provider".to_owned(),
            other => format!("it cannot be decrypted: {other}"),
        })
    })
}

/// Java trusts a key's own certificate but not the issuers in its chain. OpenSSL lists those
/// together with the trusted certificates, so a store with a key is walked to tell them apart.
pub fn trusted(file: &[u8], password: &str) -> Result<Vec<X509>> {
    let store = open(file, password)?;
    match store.pkey {
        None => Ok(store.ca.into_iter().flatten().collect()),
        Some(_) => marked(file, password).context("it is not encoded as keytool or openssl would"),
    }
}

fn marked(file: &[u8], password: &str) -> Option<Vec<X509>> {
    let mut certificates = Vec::new();
    for part in Element::parse(file)?.at(&[1, 1, 0, 0])?.children()? {
        let content = part.at(&[1, 0])?;
        let bags = match algorithm(part)? {
            Nid::PKCS7_DATA => content.content.to_vec(),
            _ => decrypt(content.at(&[1, 1])?, content.at(&[1, 2])?.content, password)?,
        };
        for bag in Element::parse(&bags)?.children()? {
            let attributes = bag.at(&[2]).and_then(Element::children).unwrap_or_default();
            let mut names = attributes.into_iter().filter_map(Element::identifier);
            if algorithm(bag)? == Nid::CERTBAG
                && names.any(|name| name == TRUSTED_KEY_USAGE || name == LOCAL_KEY_ID)
            {
                certificates.push(X509::from_der(bag.at(&[1, 0, 1, 0])?.content).ok()?);
            }
        }
    }
    Some(certificates)
}

/// OpenSSL's name for the object identifier that is the element's first child.
fn algorithm(element: Element) -> Option<Nid> {
    Some(Asn1Object::from_str(&element.identifier()?).ok()?.nid())
}

fn decrypt(scheme: Element, data: &[u8], password: &str) -> Option<Vec<u8>> {
    let parameters = scheme.at(&[1])?;
    let cipher = match algorithm(scheme)? {
        Nid::PBES2 => return decrypt_pbes2(parameters, data, password),
        Nid::PBE_WITHSHA1AND40BITRC2_CBC => Cipher::rc2_40_cbc(),
        Nid::PBE_WITHSHA1AND3_KEY_TRIPLEDES_CBC => Cipher::des_ede3_cbc(),
        _ => return None,
    };
    let (salt, iterations) = (parameters.at(&[0])?.content, parameters.at(&[1])?.integer());
    let (key, iv) = (derive(1, password, salt, iterations), derive(2, password, salt, iterations));
    symm::decrypt(cipher, &key[..cipher.key_len()], Some(&iv[..cipher.iv_len()?]), data).ok()
}

fn decrypt_pbes2(parameters: Element, data: &[u8], password: &str) -> Option<Vec<u8>> {
    let (derivation, encryption) = (parameters.at(&[0, 1])?.children()?, parameters.at(&[1])?);
    let [salt, iterations, optional @ ..] = &derivation[..] else { return None };
    let digest = match optional.last().and_then(|&function| algorithm(function)) {
        Some(Nid::HMACWITHSHA256) => MessageDigest::sha256(),
        Some(Nid::HMACWITHSHA384) => MessageDigest::sha384(),
        Some(Nid::HMACWITHSHA512) => MessageDigest::sha512(),
        _ => MessageDigest::sha1(),
    };
    let cipher = Cipher::from_nid(algorithm(encryption)?)?;
    let mut key = vec![0; cipher.key_len()];
    pbkdf2_hmac(password.as_bytes(), salt.content, iterations.integer(), digest, &mut key).ok()?;
    symm::decrypt(cipher, &key, Some(encryption.at(&[1])?.content), data).ok()
}

/// The first 40 bytes that appendix B.2 of the RFC derives. Purpose 1 is a key, and 2 an IV.
fn derive(purpose: u8, password: &str, salt: &[u8], iterations: usize) -> Vec<u8> {
    const BLOCK: usize = 64;
    let in_blocks = |bytes: &[u8]| -> Vec<u8> {
        bytes.iter().copied().cycle().take(bytes.len().next_multiple_of(BLOCK)).collect()
    };
    let digest = |input: &[u8]| {
        let first = sha1(&[&[purpose; BLOCK], input].concat());
        (1..iterations).fold(first, |last, _| sha1(&last))
    };
    let mut input = [in_blocks(salt), in_blocks(&utf16(&format!("{password}\0")))].concat();
    let first = digest(&input);
    // Each block, read as a big-endian number, grows by the repeated digest and by one.
    for block in input.chunks_mut(BLOCK) {
        let mut carry = 1;
        for (byte, added) in block.iter_mut().zip(in_blocks(&first)).rev() {
            [carry, *byte] = (u16::from(*byte) + u16::from(added) + u16::from(carry)).to_be_bytes();
        }
    }
    [first, digest(&input)].concat()
}
