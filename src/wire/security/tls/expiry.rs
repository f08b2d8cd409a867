//! Whose the certificates in use are, and when they are valid.

use openssl::asn1::{Asn1Time, Asn1TimeRef};
use openssl::x509::X509Ref;

use super::names::rfc_2253;
use super::stores::{Identity, Stores};

/// A store of every public authority would otherwise give hundreds of series of a metric.
const MOST_LISTED: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Certificate {
    /// `keystore` for our own certificate and its issuers, or `truststore`.
    pub store: &'static str,
    /// The end of its validity, in seconds since 1970.
    pub not_after: i64,
    /// As RFC 2253 writes it. Whoever made the certificate has chosen this text.
    pub subject: String,
}

impl Stores {
    /// Of each store, those that expire first.
    pub fn certificates(&self) -> Vec<Certificate> {
        let own = self.identity.iter().flat_map(Identity::chain);
        let trusted = self.trusted.iter().flatten().map(|it| &**it);
        [listed("keystore", own), listed("truststore", trusted)].concat()
    }
}

impl Identity {
    fn chain(&self) -> impl Iterator<Item = &X509Ref> {
        [&self.certificate].into_iter().chain(&self.issuers).map(|it| &**it)
    }

    pub fn subject(&self) -> String {
        subject(&self.certificate)
    }

    /// Says why no peer would take the certificate at this time. An issuer that has expired does no
    /// harm where a peer has another path.
    pub fn check_validity(&self, now: i64) -> Result<(), String> {
        let (from, to) = (self.certificate.not_before(), self.certificate.not_after());
        if seconds(to) < now {
            Err(format!("its certificate expired on {to}"))
        } else if seconds(from) > now {
            Err(format!("its certificate is not valid before {from}"))
        } else {
            Ok(())
        }
    }
}

fn listed<'a>(store: &'static str, all: impl Iterator<Item = &'a X509Ref>) -> Vec<Certificate> {
    let describe = |it: &X509Ref| Certificate {
        store,
        subject: subject(it),
        not_after: seconds(it.not_after()),
    };
    let mut listed: Vec<_> = all.map(describe).collect();
    listed.sort();
    listed.truncate(MOST_LISTED);
    listed
}

fn subject(certificate: &X509Ref) -> String {
    certificate.subject_name().to_der().ok().and_then(|der| rfc_2253(&der)).unwrap_or_default()
}

/// A time that cannot be read counts as long past.
fn seconds(time: &Asn1TimeRef) -> i64 {
    let since = Asn1Time::from_unix(0).and_then(|epoch| epoch.diff(time));
    since.map_or(0, |it| i64::from(it.days) * 86_400 + i64::from(it.secs))
}
