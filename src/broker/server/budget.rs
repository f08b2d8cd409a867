//! The memory that all connections share (`queued.max.request.bytes`): for requests that have
//! partly arrived, for large requests that wait, and for responses that are not being read.
//!
//! While memory is plentiful, a connection reserves only the bytes that it has sent. Once it is
//! short, an ordinary request waits unread until its whole size can be reserved, so that the memory
//! is not spread over many requests of which none can finish. While a request waits, connections
//! that have stalled are closed; one that is merely slow is not. Huge requests have a pool of their
//! own, so that a queue of them delays no ordinary one.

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

use super::close::CloseReason;

/// When `queued.max.request.bytes` is not set, huge requests share this much. Ordinary ones share
/// an eighth of the memory, but no less.
const MIN_DEFAULT_POOL: usize = 32 << 20;
/// What a connection may hold without a reservation, so that small requests never wait.
const FREE_BYTES: usize = 32 << 10;
/// A request is ordinary up to this size, which a batch of the default `message.max.bytes` fits,
/// or if the pool for ordinary requests could hold 64 like it.
const ALWAYS_ORDINARY: usize = 2 << 20;
const UNIT: usize = 1 << 10;
/// A request has stalled when [`PROGRESS_BYTES`] more of it have not come for this long. It is also
/// how long a whole request or a response may be held before it needs a reservation.
const GRACE: Duration = Duration::from_secs(2);
const PROGRESS_BYTES: usize = 4 << 10;
/// How long a request may wait for memory: the clients' default `request.timeout.ms`. A waiting
/// connection holds some memory too, and its client may have stalled unnoticed.
const MAX_MEMORY_WAIT: Duration = Duration::from_secs(30);

pub struct Budget {
    ordinary: Pool,
    huge: Pool,
    /// For responses that are slow to leave. It is as large as both pools, and nobody waits for it.
    answers: Semaphore,
    /// Like `answers`, for the requests of fetches that wait for records.
    fetches: Semaphore,
    /// Like `answers`, for every other request that waits, such as a JoinGroup.
    requests: Semaphore,
    units: usize,
}

struct Pool {
    units: Arc<Semaphore>,
    capacity: usize,
    /// Lets one request at a time finish without a reservation. Otherwise requests that each hold a
    /// part of the pool could deadlock.
    overdraft: Arc<Semaphore>,
    waiting: watch::Sender<usize>,
}

impl Budget {
    pub fn new(settings: &Settings) -> Arc<Self> {
        let chosen = usize::try_from(settings.get(keys::QUEUED_MAX_REQUEST_BYTES)).ok();
        let sizes = match chosen.filter(|&bytes| bytes > 0) {
            Some(bytes) => [bytes.div_ceil(2); 2],
            None => [(memory::usable() as usize / 8).max(MIN_DEFAULT_POOL), MIN_DEFAULT_POOL],
        };
        let [ordinary, huge] = sizes.map(Pool::new);
        let units = ordinary.capacity + huge.capacity;
        let [answers, fetches, requests] = [units; 3].map(Semaphore::new);
        Arc::new(Self { ordinary, huge, answers, fetches, requests, units })
    }

    /// Reserves memory that is held past [`GRACE`], until dropped. Returns only if there is none.
    async fn hold(&self, pool: &Semaphore, bytes: usize) {
        if bytes <= FREE_BYTES {
            return pending().await;
        }
        sleep(GRACE).await;
        if let Ok(_permit) = pool.try_acquire_many(bytes.div_ceil(UNIT).min(self.units) as u32) {
            pending().await
        }
    }

    /// The pool for the request that is arriving, and how many bytes must be reserved by now.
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
pub struct Allocation {
    budget: Arc<Budget>,
    permits: Vec<OwnedSemaphorePermit>,
    paid_units: usize,
    /// How much of the present request had come when it last made progress, and when that was.
    progress: Option<(usize, Instant)>,
    waited: Duration,
}

impl Allocation {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { budget, permits: Vec::new(), paid_units: 0, progress: None, waited: Duration::ZERO }
    }

    /// A request has arrived whole.
    pub fn release(&mut self) {
        self.permits.clear();
        (self.paid_units, self.progress, self.waited) = (0, None, Duration::ZERO);
    }

    /// Reserves memory for a slow response, until dropped. Returns only if there is none.
    pub async fn hold_answer(&self, bytes: usize) -> CloseReason {
        self.budget.hold(&self.budget.answers, bytes).await;
        CloseReason::SlowReader
    }

    /// Likewise for the request of a fetch that waits.
    pub async fn hold_fetch(&self, bytes: usize) {
        self.budget.hold(&self.budget.fetches, bytes).await;
    }

    /// Likewise for any other request while its handler runs.
    pub async fn hold_request(&self, bytes: usize) -> CloseReason {
        self.budget.hold(&self.budget.requests, bytes).await;
        CloseReason::LargeRequestWaited
    }

    /// Reads once, after reserving the room that the read may fill. Cancel-safe.
    pub async fn fill(
        &mut self,
        reader: &mut FrameReader,
        stream: &mut Stream,
    ) -> Result<(), CloseReason> {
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
            let (permit, units) =
                timeout(MAX_MEMORY_WAIT.saturating_sub(self.waited), pool.take(owed))
                    .await
                    .map_err(|_| CloseReason::ShortOfMemory)?;
            self.permits.push(permit);
            self.paid_units = self.paid_units.saturating_add(units);
            let waited = now.elapsed();
            self.waited += waited;
            *progress_at += waited;
        }
        tokio::select! {
            biased;
            read = reader.fill(stream) => Ok(read?),
            () = pool.is_short_after(*progress_at + GRACE) => Err(CloseReason::Stalled),
        }
    }
}
