//! How clients share the memory for waiting work, and the threads' time.
//!
//! A client is a user at an address with a client id, however many connections it has. Since it
//! chooses the id itself, all clients of a user at an address also count together, as its host.
//!
//! **Memory.** A client may add to what it holds while that is less than what is still free. One
//! client that wants everything so gets half, two get a third each, and something always stays free
//! for a client that holds little. Nobody has to be evicted, and no share is kept for the idle.
//!
//! **Time** is given out by deficit round robin. The runtime serves tasks in turn, and so would
//! give a client with a thousand connections a thousand turns. Here a client that has spent its
//! slice gets the next one only after everybody else who is ready has run.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::num::NonZero;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::thread::available_parallelism;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use super::arriving::{Allowance, Pools};
use crate::server::Call;

/// What a client or a host may have.
struct Limits {
    /// How many times the free memory it may hold.
    times_free: usize,
    /// How many quarters of a pool its arriving requests may take.
    quarters: usize,
    slice: Duration,
}

const OF_CLIENT: Limits = Limits { times_free: 1, quarters: 2, slice: Duration::from_millis(2) };
const OF_HOST: Limits = Limits { times_free: 7, quarters: 3, slice: Duration::from_millis(8) };
/// A request that seems to take longer has mostly waited for the kernel to run its thread.
const MAX_SPENT: Duration = Duration::from_millis(100);

pub struct Ledger {
    pools: Pools,
    limit: usize,
    /// What is held within the shares. Two threads that admit at once may take it past the limit.
    admitted: AtomicUsize,
    /// What is held past them. It counts against its holder alone.
    overdrawn: AtomicUsize,
    refused: AtomicU64,
    threads: usize,
    /// By a keyed hash of who it is, because users and client ids can be long.
    accounts: Mutex<HashMap<u64, Weak<Account>>>,
    hasher: RandomState,
}

pub struct WaitingUse {
    pub bytes: usize,
    pub limit: usize,
    /// The fetches that were answered early and the connections that were closed, for lack of room.
    pub refused: u64,
}

struct Account {
    limits: &'static Limits,
    held: AtomicUsize,
    allowance: Allowance,
    /// Lets one large request at a time be read while the share is used up.
    overdraft: Arc<Semaphore>,
    /// The nanoseconds that are left of its slice.
    credit: AtomicI64,
    /// Lets one connection for each thread wait in the runtime's queue. The others wait here.
    turns: Semaphore,
}

impl Ledger {
    /// Waiting work gets as much as both pools of arriving requests have.
    pub fn new(pools: [usize; 2]) -> Arc<Self> {
        Arc::new(Self {
            pools: Pools::new(pools),
            limit: pools.iter().sum(),
            admitted: AtomicUsize::new(0),
            overdrawn: AtomicUsize::new(0),
            refused: AtomicU64::new(0),
            threads: available_parallelism().map_or(1, NonZero::get),
            accounts: Mutex::default(),
            hasher: RandomState::new(),
        })
    }

    pub fn waiting(&self) -> WaitingUse {
        let bytes = self.admitted.load(Relaxed) + self.overdrawn.load(Relaxed);
        WaitingUse { bytes, limit: self.limit, refused: self.refused.load(Relaxed) }
    }

    pub fn share(self: &Arc<Self>, call: &Call, client_id: &[u8]) -> Share {
        let host = (&call.user, call.peer.ip());
        let of_client = self.account((&host, Some(client_id)), &OF_CLIENT);
        let of_host = self.account((&host, None::<&[u8]>), &OF_HOST);
        Share { ledger: self.clone(), accounts: [of_client, of_host], admitted: 0, overdrawn: 0 }
    }

    fn account(&self, who: impl Hash, limits: &'static Limits) -> Arc<Account> {
        let (key, mut accounts) = (self.hasher.hash_one(who), self.accounts.lock());
        if let Some(account) = accounts.get(&key).and_then(Weak::upgrade) {
            return account;
        }
        if accounts.len() == accounts.capacity() {
            accounts.retain(|_, account| account.strong_count() > 0);
            let in_use = accounts.len();
            accounts.reserve(in_use);
        }
        let account = Arc::new(Account {
            held: AtomicUsize::new(0),
            allowance: self.pools.allowance(limits.quarters),
            overdraft: Arc::new(Semaphore::new(1)),
            credit: AtomicI64::new(limits.slice.as_nanos() as i64),
            turns: Semaphore::new(self.threads),
            limits,
        });
        accounts.insert(key, Arc::downgrade(&account));
        account
    }

    fn free(&self) -> usize {
        self.limit.saturating_sub(self.admitted.load(Relaxed))
    }
}

impl Account {
    fn is_used_up(&self, free: usize) -> bool {
        self.held.load(Relaxed) >= free.saturating_mul(self.limits.times_free)
    }

    fn has_credit(&self) -> bool {
        self.credit.load(Relaxed) > 0
    }

    /// The account's other connections wait until the permit is dropped.
    async fn wait_for_credit(&self) -> Option<SemaphorePermit<'_>> {
        let turn = self.turns.acquire().await.ok();
        while !self.has_credit() {
            tokio::task::yield_now().await;
            self.credit.fetch_add(self.limits.slice.as_nanos() as i64, Relaxed);
        }
        turn
    }
}

/// One connection's part in the accounts of its client and of its host.
pub struct Share {
    ledger: Arc<Ledger>,
    accounts: [Arc<Account>; 2],
    admitted: usize,
    overdrawn: usize,
}

impl Share {
    pub fn pools(&self) -> &Pools {
        &self.ledger.pools
    }

    pub fn allowances(&self) -> [&Allowance; 2] {
        self.accounts.each_ref().map(|account| &account.allowance)
    }

    pub fn is_used_up(&self) -> bool {
        let free = self.ledger.free();
        self.accounts.iter().any(|account| account.is_used_up(free))
    }

    /// Waits for the overdraft of the widest account that is used up, unless it is no longer needed
    /// by then.
    pub async fn overdraft(&self) -> Option<OwnedSemaphorePermit> {
        let account = self.accounts.iter().rfind(|it| it.is_used_up(self.ledger.free()))?;
        account.overdraft.clone().acquire_owned().await.ok().filter(|_| self.is_used_up())
    }

    /// What a request or an answer counts as. One that is larger than the whole limit must be able
    /// to wait too, and then takes so much that no second one can.
    pub fn price(&self, bytes: usize) -> usize {
        bytes.min(self.ledger.limit / 8 * 5)
    }

    /// Counts that the connection now holds this much, and says whether what it has added, if
    /// anything, is within its shares.
    pub fn hold(&mut self, bytes: usize) -> bool {
        let (ledger, before) = (&*self.ledger, self.admitted + self.overdrawn);
        if bytes > before {
            let more = bytes - before;
            // Not even one request may take all that is free.
            let fits = !self.is_used_up() && more <= ledger.free() / 4 * 3;
            let (own, of_all) = match fits {
                true => (&mut self.admitted, &ledger.admitted),
                false => (&mut self.overdrawn, &ledger.overdrawn),
            };
            *own += more;
            for count in self.accounts.iter().map(|it| &it.held).chain([of_all]) {
                count.fetch_add(more, Relaxed);
            }
            return fits;
        }
        let mut fewer = before - bytes;
        for (own, of_all) in
            [(&mut self.overdrawn, &ledger.overdrawn), (&mut self.admitted, &ledger.admitted)]
        {
            let part = fewer.min(*own);
            if part > 0 {
                (*own, fewer) = (*own - part, fewer - part);
                for count in self.accounts.iter().map(|it| &it.held).chain([of_all]) {
                    count.fetch_sub(part, Relaxed);
                }
            }
        }
        true
    }

    pub fn count_refusal(&self) {
        self.ledger.refused.fetch_add(1, Relaxed);
    }

    pub async fn take_turn(&self) {
        let [client, host] = &self.accounts;
        if !client.has_credit() || !host.has_credit() {
            // Otherwise all of a client's connections would pass on one slice, and queue at the host.
            let _held = client.wait_for_credit().await;
            host.wait_for_credit().await;
        }
    }

    pub fn spend(&self, busy: Duration) {
        for account in &self.accounts {
            account.credit.fetch_sub(busy.min(MAX_SPENT).as_nanos() as i64, Relaxed);
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.hold(0);
    }
}
