//! The memory for requests that have partly arrived.
//!
//! While memory is plentiful, a connection reserves only the bytes that it has sent. Once it is
//! short, an ordinary request waits unread until its whole size can be reserved, so that the memory
//! is not spread over many requests of which none can finish. So that slow ones cannot take all,
//! the requests that one client has announced must fit its part of the pool. A connection that has
//! stalled is closed if a request waits for the pool or for a part that it holds; one that is
//! merely slow is not. Huge requests have a pool of their own, so that a queue of them delays no
//! ordinary one.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep_until, timeout};
use zurau_wire::protocol::FrameReader;
use zurau_wire::security::Stream;

use super::GRACE;
use super::shares::Share;
use crate::server::close::CloseReason;

/// A request is ordinary up to this size, which a batch of the default `message.max.bytes` fits,
/// or if the pool for ordinary requests could hold 64 like it.
const ALWAYS_ORDINARY: usize = 2 << 20;
const UNIT: usize = 1 << 10;
/// A request has stalled when this much more of it has not come for [`GRACE`].
const PROGRESS_BYTES: usize = 4 << 10;
/// How long a request may wait for memory: the clients' default `request.timeout.ms`. A waiting
/// connection holds some memory too, and its client may have stalled unnoticed.
const MAX_MEMORY_WAIT: Duration = Duration::from_secs(30);

const ORDINARY: usize = 0;
const HUGE: usize = 1;

/// The pools for [`ORDINARY`] and for [`HUGE`] requests.
pub struct Pools([Pool; 2]);

struct Pool {
    units: Arc<Semaphore>,
    capacity: usize,
    /// Lets one request at a time finish without a reservation. Otherwise requests that each hold a
    /// part of the pool could deadlock.
    overdraft: Arc<Semaphore>,
    waiting: Waiters,
}

/// How much of each pool one client, or one host, may have announced.
pub struct Allowance([Part; 2]);

struct Part {
    left: Arc<Semaphore>,
    whole: usize,
    waiting: Waiters,
}

/// How many requests wait for one amount of memory.
struct Waiters(watch::Sender<usize>);

impl Waiters {
    fn new() -> Self {
        Self(watch::Sender::new(0))
    }

    async fn until_any(&self) {
        // The sender lives as long as `self`, so the wait cannot fail.
        let _ = self.0.subscribe().wait_for(|count| *count > 0).await;
    }
}

impl Pools {
    pub fn new(bytes: [usize; 2]) -> Self {
        Self(bytes.map(Pool::new))
    }

    pub fn allowance(&self, quarters: usize) -> Allowance {
        let units = self.0.each_ref().map(|pool| (pool.capacity * quarters).div_ceil(4));
        Allowance(units.map(|whole| Part {
            left: Arc::new(Semaphore::new(whole)),
            whole,
            waiting: Waiters::new(),
        }))
    }

    pub fn is_short(&self) -> bool {
        self.0.iter().any(|pool| pool.units.available_permits() == 0)
    }
}

impl Allowance {
    pub fn is_short(&self) -> bool {
        self.0.iter().any(|part| part.left.available_permits() == 0)
    }
}

impl Pool {
    fn new(bytes: usize) -> Self {
        let capacity = bytes.div_ceil(UNIT).min(i32::MAX as usize);
        Self {
            units: Arc::new(Semaphore::new(capacity)),
            capacity,
            overdraft: Arc::new(Semaphore::new(1)),
            waiting: Waiters::new(),
        }
    }

    /// Gives a permit, and how many units it covers.
    async fn take(&self, units: usize) -> (OwnedSemaphorePermit, usize) {
        tokio::select! {
            biased;
            Ok(permit) = self.units.clone().acquire_many_owned(units as u32) => (permit, units),
            Ok(permit) = self.overdraft.clone().acquire_owned() => (permit, usize::MAX),
        }
    }

    fn is_plentiful(&self) -> bool {
        self.units.available_permits() > self.capacity / 4 * 3
    }
}

struct Waiting<'a>(&'a Waiters);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let Waiters(count) = self.0;
        count.send_modify(|count| *count -= 1);
    }
}

/// What the request that is arriving on one connection has reserved.
#[derive(Default)]
pub struct Arrival {
    /// The parts of its client's and its host's allowance, and then those of the pool.
    permits: Vec<OwnedSemaphorePermit>,
    overdraft: Option<OwnedSemaphorePermit>,
    paid_units: usize,
    /// How much of it had come when it last made progress, and when that was.
    progress: Option<(usize, Instant)>,
    waited: Duration,
}

impl Arrival {
    /// Frees the memory of a request that is whole, and gives the overdraft that it has needed.
    pub fn finish(&mut self) -> Option<OwnedSemaphorePermit> {
        self.permits.clear();
        (self.paid_units, self.progress, self.waited) = (0, None, Duration::ZERO);
        self.overdraft.take()
    }

    /// Reads once, after reserving the room that the read may fill. Cancel-safe.
    pub async fn fill(
        &mut self,
        share: &Share,
        reader: &mut FrameReader,
        stream: &mut Stream,
    ) -> Result<(), CloseReason> {
        let (size, room) = (4 + reader.next_size()?.unwrap_or(0), reader.room()?);
        let Pools(pools) = share.pools();
        let is_huge = size - 4 > ALWAYS_ORDINARY.max(pools[ORDINARY].capacity * UNIT / 64);
        let kind = if is_huge { HUGE } else { ORDINARY };
        let pool = &pools[kind];
        let [of_client, of_host] = share.allowances().map(|allowance| &allowance.0[kind]);
        self.progress.take_if(|(earlier, _)| reader.len() >= *earlier + PROGRESS_BYTES);
        self.progress.get_or_insert_with(|| (reader.len(), Instant::now()));

        if self.permits.is_empty() && self.overdraft.is_none() && share.is_used_up() {
            self.overdraft = self.wait_for(&of_client.waiting, share.overdraft()).await?;
        }
        for Part { left, whole, waiting } in
            [of_client, of_host].into_iter().skip(self.permits.len())
        {
            let part = left.clone().acquire_many_owned(size.div_ceil(UNIT).min(*whole) as u32);
            let part = self.wait_for(waiting, part).await?;
            self.permits.push(part.expect("an allowance is never closed"));
        }
        let price = if is_huge || pool.is_plentiful() { room } else { room.max(size) };
        let owed = price.div_ceil(UNIT).saturating_sub(self.paid_units);
        if owed > 0 {
            let (permit, units) = self.wait_for(&pool.waiting, pool.take(owed)).await?;
            self.permits.push(permit);
            self.paid_units = self.paid_units.saturating_add(units);
        }

        let (_, progress_at) = self.progress.expect("it was set above");
        let is_in_the_way = async {
            sleep_until(progress_at + GRACE).await;
            tokio::select! {
                () = pool.waiting.until_any() => {}
                () = of_client.waiting.until_any() => {}
                () = of_host.waiting.until_any() => {}
            }
        };
        tokio::select! {
            biased;
            read = reader.fill(stream) => Ok(read?),
            () = is_in_the_way => Err(CloseReason::Stalled),
        }
    }

    /// Time that is spent here does not count as a stall.
    async fn wait_for<T>(
        &mut self,
        waiters: &Waiters,
        memory: impl Future<Output = T>,
    ) -> Result<T, CloseReason> {
        // Being made to yield would look like a shortage, and close the connections that stall.
        let mut memory = std::pin::pin!(unconstrained(memory));
        if let Some(granted) = memory.as_mut().now_or_never() {
            return Ok(granted);
        }
        waiters.0.send_modify(|count| *count += 1);
        let (_waiting, started) = (Waiting(waiters), Instant::now());
        let granted = timeout(MAX_MEMORY_WAIT.saturating_sub(self.waited), memory).await;
        let waited = started.elapsed();
        self.waited += waited;
        self.progress.iter_mut().for_each(|(_, at)| *at += waited);
        granted.map_err(|_| CloseReason::ShortOfMemory)
    }
}
