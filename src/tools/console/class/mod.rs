//! The students of `zurau demo --class`: who has joined, how they voted, and their clients' logins.
//!
//! The [`roster`] is in memory only. The [`accounts`] are in the cluster, whose directory goes when
//! the demo ends. Names are shown to the teacher, and enter neither the cluster nor the recording.

mod accounts;
mod roster;

use std::net::SocketAddr;
use std::sync::Arc;

use qrcode::QrCode;
use tokio::sync::watch;
use zurau_wire::ids::Address;

use self::accounts::Accounts;
pub use self::accounts::{BROKERS_TOPICS, Logins};
pub use self::roster::{Question, Roster, StudentId};
use super::Observer;

const CODE_LENGTH: usize = 8;

pub struct Class {
    /// Where students reach the console.
    address: SocketAddr,
    pub(super) code: String,
    pub(super) roster: watch::Sender<Roster>,
    pub(super) accounts: Accounts,
}

impl Class {
    /// `bootstrap` names the listeners that ask for these logins.
    pub async fn open(
        address: SocketAddr,
        logins: Logins,
        bootstrap: Vec<Address>,
        observer: Arc<Observer>,
    ) -> anyhow::Result<Arc<Self>> {
        let accounts = Accounts::open(logins, bootstrap, observer).await?;
        let (code, roster) = (typable_secret(CODE_LENGTH), watch::Sender::default());
        Ok(Arc::new(Self { address, code, roster, accounts }))
    }

    pub fn link(&self) -> String {
        format!("http://{}/#join?code={}", self.address, self.code)
    }

    pub fn qr_code(&self) -> QrCode {
        QrCode::new(self.link()).expect("a link of sixty bytes fits")
    }

    /// Changes the roster, and tells its watchers unless the change is refused.
    pub(super) fn change<T>(
        &self,
        change: impl FnOnce(&mut Roster) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let mut outcome = None;
        self.roster.send_if_modified(|roster| outcome.insert(change(roster)).is_ok());
        outcome.expect("the closure has run")
    }
}

/// Five random bits a character, up to 15 characters, without those that look alike on a projector.
fn typable_secret(length: usize) -> String {
    const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";
    let mut random = uuid::Uuid::new_v4().into_bytes().to_vec();
    // This byte holds the UUID's version.
    random.remove(6);
    random[..length].iter().map(|&byte| char::from(ALPHABET[usize::from(byte % 32)])).collect()
}
