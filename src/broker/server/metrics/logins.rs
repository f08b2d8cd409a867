//! The failed logins, by the user that each claimed to be.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use super::page::{Page, label};

/// Anybody can claim any name, so only this many get series of their own.
const MOST_USERS: usize = 100;
const FORGET_AFTER_MS: i64 = 3_600_000;

#[derive(Clone, Default)]
pub struct FailedLogins {
    total: u64,
    tls_failures: u64,
    /// By listener and user.
    users: BTreeMap<[Arc<str>; 2], Failures>,
}

#[derive(Clone)]
struct Failures {
    count: u64,
    latest_ms: i64,
    latest_peer: IpAddr,
}

impl FailedLogins {
    pub fn count_tls_failure(&mut self) {
        self.tls_failures += 1;
    }

    pub fn count(&mut self, listener: &str, user: &str, peer: IpAddr, now_ms: i64) {
        self.total += 1;
        self.forget_old(now_ms);
        let key = [label(listener), label(user)];
        let count = self.users.remove(&key).map_or(0, |earlier| earlier.count) + 1;
        // A client with a wrong password keeps trying, and so outlasts names that are tried once.
        if self.users.len() == MOST_USERS
            && let Some((rarest, _)) =
                self.users.iter().min_by_key(|(_, it)| (it.count, it.latest_ms))
        {
            self.users.remove(&rarest.clone());
        }
        self.users.insert(key, Failures { count, latest_ms: now_ms, latest_peer: peer });
    }

    pub fn forget_old(&mut self, now_ms: i64) {
        self.users.retain(|_, failures| now_ms - failures.latest_ms < FORGET_AFTER_MS);
    }

    pub fn write_totals(&self, page: &mut Page) {
        page.counter("failed_logins", "Logins that were refused", self.total);
        page.counter("failed_tls_handshakes", "TLS handshakes that failed", self.tls_failures);
    }

    pub fn write_users(&self, page: &mut Page) {
        let counts = self.users.iter().map(|(key, failures)| (key.clone(), failures.count));
        let help = "Logins that were refused, by the user that they claimed to be";
        page.counters("user_failed_logins", help, ["listener", "user"], counts);
        let latest = self.users.iter().map(|([listener, user], failures)| {
            let labels = [listener.clone(), user.clone(), failures.latest_peer.to_string().into()];
            (labels, failures.latest_ms / 1000)
        });
        let (name, keys) = ("user_failed_login_timestamp_seconds", ["listener", "user", "address"]);
        page.gauges(name, "When the latest of them was, and where it came from", keys, latest);
    }
}
