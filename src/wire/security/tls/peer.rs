//! Java's checks of a peer's certificate, where OpenSSL's are different.

use std::net::IpAddr;

use itertools::Itertools;
use openssl::nid::Nid;
use openssl::x509::X509Ref;

use super::der::Element;

/// The hosts that a certificate is for.
pub struct Hosts {
    /// The DNS names among the alternative names, or without any the last common name.
    names: Vec<String>,
    addresses: Vec<IpAddr>,
}

impl Hosts {
    pub fn of(certificate: &X509Ref) -> Self {
        let (mut names, mut addresses) = (Vec::new(), Vec::new());
        for name in certificate.subject_alt_names().iter().flatten() {
            names.extend(name.dnsname().map(str::to_owned));
            let bytes = name.ipaddress().unwrap_or_default();
            addresses.extend(<[u8; 4]>::try_from(bytes).map(IpAddr::from));
            addresses.extend(<[u8; 16]>::try_from(bytes).map(IpAddr::from));
        }
        if names.is_empty() {
            let common = certificate.subject_name().entries_by_nid(Nid::COMMONNAME).last();
            names.extend(common.map(|it| String::from_utf8_lossy(it.data().as_slice()).into()));
        }
        Self { names, addresses }
    }

    /// An IP address must be among the alternative names; the common name cannot stand for one.
    pub fn include(&self, host: &str) -> bool {
        match host.parse() {
            Ok(address) => self.addresses.contains(&address),
            Err(_) => self.names.iter().any(|pattern| matches(pattern, host)),
        }
    }

    /// ZooKeeper's client also takes the address that it reached, even as the common name.
    pub fn include_for_zookeeper(&self, host: &str, address: IpAddr) -> bool {
        self.include(host)
            || self.addresses.contains(&address)
            || (self.addresses.is_empty() && self.names == [address.to_string()])
    }

    pub fn mismatch(&self, host: &str) -> String {
        let names = self.names.iter().map(|name| format!("the name {name:?}"));
        let all = names.chain(self.addresses.iter().map(|it| format!("the address {it}")));
        let all = Some(all.format(", ").to_string()).filter(|all| !all.is_empty());
        let all = all.as_deref().unwrap_or("no host");
        format!("the certificate is not valid for {host}: it is for {all}")
    }
}

/// One `*` in the first label stands for any part of the host's first label.
fn matches(pattern: &str, host: &str) -> bool {
    let (pattern, host) = (pattern.to_ascii_lowercase(), host.to_ascii_lowercase());
    let host = host.strip_suffix('.').unwrap_or(&host);
    let by_wildcard = || {
        let ((first, domain), (label, of_host)) = (pattern.split_once('.')?, host.split_once('.')?);
        let (before, after) = first.split_once('*')?;
        Some(domain == of_host && label.strip_prefix(before)?.ends_with(after))
    };
    pattern == host || by_wildcard() == Some(true)
}

/// A certificate that lists the uses of its key must list digital signatures. OpenSSL is content
/// with key agreement or encipherment too.
pub fn may_sign(certificate: &X509Ref) -> bool {
    const EXTENSIONS: u8 = 0xa3;
    const KEY_USAGE: &str = "2.5.29.15";
    let is_forbidden = || {
        let encoding = certificate.to_der().ok()?;
        let fields = Element::parse(&encoding)?.at(&[0])?.children()?;
        let list = fields.into_iter().find(|it| it.tag == EXTENSIONS)?.at(&[0])?.children()?;
        let usage =
            list.into_iter().find(|it| it.identifier().is_some_and(|it| it == KEY_USAGE))?;
        // A bit string begins with the number of its unused bits.
        Some(usage.children()?.last()?.at(&[0])?.content.get(1)? & 0x80 == 0)
    };
    is_forbidden() != Some(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_covers_the_first_label_only() {
        for (pattern, host, expected) in [
            ("Kafka.shop", "kafka.SHOP.", true),
            ("*.local", "kafka.local", true),
            ("kafka-*.shop.test", "kafka-1.shop.test", true),
            ("kafka-*.shop.test", "other-1.shop.test", false),
            ("*.shop.test", "a.b.shop.test", false),
            ("*.shop.test", "shop.test", false),
            ("a.*.test", "a.shop.test", false),
            ("ab*ba.test", "aba.test", false),
            ("*", "localhost", false),
        ] {
            assert_eq!(matches(pattern, host), expected, "{pattern} and {host}");
        }
    }
}
