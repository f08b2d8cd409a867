//! Reads Java's JKS stores.

use anyhow::{Context, Result, bail, ensure};
use bytes::Buf;
use openssl::pkey::{PKey, Private};
use openssl::sha::sha1;
use openssl::x509::X509;

use super::der::Element;

pub const MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
const SHA1_BYTES: usize = 20;

pub struct Entry<'a> {
    pub alias: &'a [u8],
    /// `None` for a trusted certificate.
    pub encrypted_key: Option<&'a [u8]>,
    /// A trusted certificate, or a key's certificate followed by its issuers.
    pub certificates: Vec<X509>,
}

/// As in Java, the password serves only to check the file, and without one nothing is checked.
pub fn entries<'a>(file: &'a [u8], password: Option<&str>) -> Result<Vec<Entry<'a>>> {
    let (signed, digest) = file.split_last_chunk::<SHA1_BYTES>().context("it is cut short")?;
    if let Some(password) = password {
        let expected = sha1(&[&utf16(password), &b"Mighty Aphrodite"[..], signed].concat());
        ensure!(expected == *digest, "the password is wrong, or the file is damaged");
    }
    let rest = &mut &*signed;
    let (_magic, version) = (rest.try_get_u32()?, rest.try_get_u32()?);
    ensure!(version == 2, "it has version {version} of the JKS format, not 2");
    (0..rest.try_get_u32()?).map(|_| entry(rest).context("it is damaged")).collect()
}

fn entry<'a>(rest: &mut &'a [u8]) -> Result<Entry<'a>> {
    let (kind, alias, _created) = (rest.try_get_u32()?, field(rest, 2)?, rest.try_get_u64()?);
    let (encrypted_key, count) = match kind {
        1 => (Some(field(rest, 4)?), rest.try_get_u32()?),
        2 => (None, 1),
        _ => bail!("an entry is of the unknown kind {kind}"),
    };
    let certificates = (0..count).map(|_| {
        let _certificate_type = field(rest, 2)?;
        Ok(X509::from_der(field(rest, 4)?)?)
    });
    Ok(Entry { alias, encrypted_key, certificates: certificates.collect::<Result<_>>()? })
}

/// Takes a length of `width` bytes, and then that many bytes.
fn field<'a>(rest: &mut &'a [u8], width: usize) -> Result<&'a [u8]> {
    let length = rest.try_get_uint(width)? as usize;
    rest.split_off(..length).context("a field runs past the end")
}

/// The key is stored between a salt and a checksum, XORed with a chain of SHA-1 digests.
pub fn decrypt_key(encrypted: &[u8], password: &str) -> Option<PKey<Private>> {
    let (salt, rest) = Element::parse(encrypted)?.at(&[1])?.content.split_first_chunk()?;
    let (masked, checksum) = rest.split_last_chunk::<SHA1_BYTES>()?;
    let password = utf16(password);
    let digest = |bytes: &[u8]| sha1(&[&password, bytes].concat());
    let mask = std::iter::successors(Some(*salt), |last| Some(digest(last))).skip(1).flatten();
    let key: Vec<u8> = masked.iter().zip(mask).map(|(byte, mask)| byte ^ mask).collect();
    PKey::private_key_from_pkcs8(&key).ok().filter(|_| digest(&key) == *checksum)
}

pub fn utf16(password: &str) -> Vec<u8> {
    password.encode_utf16().flat_map(u16::to_be_bytes).collect()
}
