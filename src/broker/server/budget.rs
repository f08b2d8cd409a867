//! The memory for requests that have only partly arrived, for fetches that wait and for answers
//! that are not being read, shared by all connections.
//!
//! While memory is plentiful, a connection pays for the bytes that it has sent. Once it is not, an
//! ordinary request waits unread until it can pay for all of itself, so that the memory is not
//! spread over many requests of which none can finish. While somebody waits, connections that have
//! stalled are closed; one that is merely slow is not. Huge requests have a pool of their own, so
//! that a queue of them holds up no ordinary one.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use zurau_storage::resources::memory;
use zurau_wire::config::{Settings, keys};
use zurau_wire::protocol::{FrameError, FrameReader};
use zurau_wire::security::Stream;

use super::connection::Hangup;

/// When `queued.max.request.bytes` is not set, huge requests share this much. Ordinary ones share
/// an eighth of the memory, but no less.
const LEAST_DEFAULT_POOL: usize = 32 << 20;
/// What a connection may hold without paying, so that small requests never wait.
const FREE_BYTES: usize = 32 << 10;
/// A request is ordinary up to this size, which a batch of the default `message.max.bytes` fits,
/// or if the pool for ordinary requests could hold 64 like it.
const ALWAYS_ORDINARY: usize = 2 << 20;
const UNIT: usize = 1 << 10;
/// A request has stalled when [`PROGRESS_BYTES`] more of it have not come for this long. It is
/// also how long a fetch may wait, or an answer take to leave, before it must pay.
const GRACE: Duration = Duration::from_secs(2);
const PROGRESS_BYTES: usize = 4 << 10;
/// How long a request may wait for memory: the clients' default `request.timeout.ms`. Those who
/// wait hold some too, and may have stalled unnoticed.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Budget {
    ordinary: Pool,
    huge: Pool,
    /// As large as the other two together. Nobody waits for it.
    answers: Semaphore,
    /// Like `answers`, for the requests of fetches that wait for records.
    fetches: Semaphore,
    units: usize,
}

struct Pool {
    units: Arc<Semaphore>,
    capacity: usize,
    /// Lets one request at a time finish without paying, so that those who each hold a part of
    /// the budget never all wait for each other.
    overdraft: Arc<Semaphore>,
    waiting: watch::Sender<usize>,
}

impl Budget {
    pub fn new(settings: &Settings) -> Arc<Self> {
        let chosen = usize::try_from(settings.get(keys::QUEUED_MAX_REQUEST_BYTES)).ok();
        let sizes = match chosen.filter(|&bytes| bytes > 0) {
            Some(bytes) => [bytes.div_ceil(2); 2],
            None => [(memory::usable() as usize / 8).max(LEAST_DEFAULT_POOL), LEAST_DEFAULT_POOL],
        };
        let [ordinary, huge] = sizes.map(Pool::new);
        let units = ordinary.capacity + huge.capacity;
        let [answers, fetches] = [units; 2].map(Semaphore::new);
        Arc::new(Self { ordinary, huge, answers, fetches, units })
    }

    /// Pays for memory that is held past [`GRACE`], until dropped. Returns only if it cannot.
    async fn hold(&self, pool: &Semaphore, bytes: usize) {
        if bytes <= FREE_BYTES {
            return pending().await;
        }
        sleep(GRACE).await;
        if let Ok(_permit) = pool.try_acquire_many(bytes.div_ceil(UNIT).min(self.units) as u32) {
            pending().await
        }
    }

    /// The pool for the request that is arriving, and how many bytes it must pay for by now.
    fn price(&self, reader: &FrameReader) -> Result<(&Pool, usize), FrameError> {
        let (size, room, pool) = (reader.next_size()?.unwrap_or(0), reader.room()?, &self.ordinary);
        if size > ALWAYS_ORDINARY.max(pool.capacity * UNIT / 64) {
            return Ok((&self.huge, room));
        }
        let is_plentiful = pool.units.available_permits() > pool.capacity / 4 * 3;
        Ok((pool, if is_plentiful { room } else { room.max(4 + size) }))
    }

    fn is_short(&self) -> bool {
        [&self.ordinary, &self.huge].iter().any(|pool| pool.units.available_permits() == 0)
    }
}

impl Pool {
    fn new(bytes: usize) -> Self {
        let capacity = bytes.div_ceil(UNIT).min(i32::MAX as usize);
        Self {
            units: Arc::new(Semaphore::new(capacity)),
            capacity,
            overdraft: Arc::new(Semaphore::new(1)),
            waiting: watch::Sender::new(0),
        }
    }

    /// Gives a permit, and how many units it covers.
    async fn take(&self, units: usize) -> (OwnedSemaphorePermit, usize) {
        if let Ok(permit) = self.units.clone().try_acquire_many_owned(units as u32) {
            return (permit, units);
        }
        self.waiting.send_modify(|count| *count += 1);
        let _waiting = Waiting(self);
        tokio::select! {
            biased;
            Ok(permit) = self.units.clone().acquire_many_owned(units as u32) => (permit, units),
            Ok(permit) = self.overdraft.clone().acquire_owned() => (permit, usize::MAX),
        }
    }

    async fn is_short_after(&self, time: Instant) {
        sleep_until(time).await;
        // The sender lives as long as `self`, so the wait cannot fail.
        let _ = self.waiting.subscribe().wait_for(|count| *count > 0).await;
    }
}

struct Waiting<'a>(&'a Pool);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.send_modify(|count| *count -= 1);
    }
}

/// What one connection holds of the budget.
pub struct Share {
    budget: Arc<Budget>,
    permits: Vec<OwnedSemaphorePermit>,
    paid_units: usize,
    /// How much of the present request had come when it last made progress, and when that was.
    progress: Option<(usize, Instant)>,
    waited: Duration,
}

impl Share {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { budget, permits: Vec::new(), paid_units: 0, progress: None, waited: Duration::ZERO }
    }

    /// A request has arrived whole.
    pub fn release(&mut self) {
        self.permits.clear();
        (self.paid_units, self.progress, self.waited) = (0, None, Duration::ZERO);
    }

    /// Pays for an answer that is slow to leave, until dropped. Returns only if it cannot.
    pub async fn hold_answer(&self, bytes: usize) -> Hangup {
        self.budget.hold(&self.budget.answers, bytes).await;
        Hangup::Deaf
    }

    /// Likewise for the request of a fetch that waits.
    pub async fn hold_fetch(&self, bytes: usize) {
        self.budget.hold(&self.budget.fetches, bytes).await;
    }

    /// Reads once, having paid for the room that the read may fill. Cancel-safe.
    pub async fn fill(
        &mut self,
        reader: &mut FrameReader,
        stream: &mut Stream,
    ) -> Result<(), Hangup> {
        if reader.len() <= FREE_BYTES {
            // While memory is short, not even one read may go far past what is free.
            let most = if self.budget.is_short() { FREE_BYTES as u64 } else { u64::MAX };
            return Ok(reader.fill(&mut stream.take(most)).await?);
        }
        let (pool, price) = self.budget.price(reader)?;
        let (held, now) = (reader.len(), Instant::now());
        self.progress.take_if(|(earlier, _)| held >= *earlier + PROGRESS_BYTES);
        let (_, progress_at) = self.progress.get_or_insert((held, now));
        let owed = price.div_ceil(UNIT).saturating_sub(self.paid_units);
        if owed > 0 {
            let (permit, units) = timeout(PATIENCE.saturating_sub(self.waited), pool.take(owed))
                .await
                .map_err(|_| Hangup::ShortOfMemory)?;
            self.permits.push(permit);
            self.paid_units = self.paid_units.saturating_add(units);
            let waited = now.elapsed();
            self.waited += waited;
            *progress_at += waited;
        }
        tokio::select! {
            biased;
            read = reader.fill(stream) => Ok(read?),
            () = pool.is_short_after(*progress_at + GRACE) => Err(Hangup::Stalled),
        }
    }
}
