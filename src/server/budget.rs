//! The memory for requests that have only partly arrived and for answers that are not being read,
//! shared by all connections.
//!
//! A connection pays for the bytes that it has sent, never for the size that it has announced.
//! While somebody waits for memory, those whose requests are slow to arrive are closed. Huge
//! requests have a half of their own, so that a queue of them holds up no ordinary one.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::connection::Hangup;
use crate::config::{Settings, keys};
use crate::protocol::FrameReader;
use crate::security::Stream;

/// The budget when `queued.max.request.bytes` sets none.
const DEFAULT_BYTES: usize = 64 << 20;
/// What a connection may hold without paying, so that small requests never wait.
const FREE_BYTES: usize = 32 << 10;
/// A batch of the default `message.max.bytes` fits.
const LARGEST_ORDINARY: usize = 2 << 20;
const UNIT: usize = 1 << 10;
/// How long a request may take to arrive, or an answer to leave, while memory is short.
const GRACE: Duration = Duration::from_secs(2);
/// How long it may wait for memory. Those who wait hold some too, and may have stalled unnoticed.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Budget {
    ordinary: Pool,
    huge: Pool,
    /// As large as the other two together. Nobody waits for it.
    answers: Semaphore,
    units: usize,
}

struct Pool {
    units: Arc<Semaphore>,
    /// Lets one request at a time finish without paying, so that those who each hold a part of
    /// the budget never all wait for each other.
    overdraft: Arc<Semaphore>,
    waiting: watch::Sender<usize>,
}

impl Budget {
    pub fn new(settings: &Settings) -> Arc<Self> {
        let chosen = usize::try_from(settings.get(keys::QUEUED_MAX_REQUEST_BYTES)).ok();
        let bytes = chosen.filter(|&bytes| bytes > 0).unwrap_or(DEFAULT_BYTES);
        let units = bytes.div_ceil(UNIT).min(u32::MAX as usize);
        let half = || Pool {
            units: Arc::new(Semaphore::new(units.div_ceil(2))),
            overdraft: Arc::new(Semaphore::new(1)),
            waiting: watch::Sender::new(0),
        };
        Arc::new(Self { ordinary: half(), huge: half(), answers: Semaphore::new(units), units })
    }

    fn is_short(&self) -> bool {
        [&self.ordinary, &self.huge].iter().any(|pool| pool.units.available_permits() == 0)
    }
}

impl Pool {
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
    /// The end of the present request's grace. Waiting for memory postpones it.
    due: Option<Instant>,
    waited: Duration,
}

impl Share {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { budget, permits: Vec::new(), paid_units: 0, due: None, waited: Duration::ZERO }
    }

    /// A request has arrived whole.
    pub fn release(&mut self) {
        self.permits.clear();
        (self.paid_units, self.due, self.waited) = (0, None, Duration::ZERO);
    }

    /// Pays for an answer that is slow to leave, until dropped. Returns only if it cannot.
    pub async fn hold_answer(&self, bytes: usize) -> Hangup {
        if bytes <= FREE_BYTES {
            return pending().await;
        }
        sleep(GRACE).await;
        let units = bytes.div_ceil(UNIT).min(self.budget.units);
        match self.budget.answers.try_acquire_many(units as u32) {
            Ok(_permit) => pending().await,
            Err(_) => Hangup::Deaf,
        }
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
        let is_huge = reader.next_size()?.is_some_and(|size| size > LARGEST_ORDINARY);
        let pool = if is_huge { &self.budget.huge } else { &self.budget.ordinary };
        let now = Instant::now();
        let due = *self.due.get_or_insert(now + GRACE);
        let owed = reader.room()?.div_ceil(UNIT).saturating_sub(self.paid_units);
        if owed > 0 {
            let (permit, units) = timeout(PATIENCE.saturating_sub(self.waited), pool.take(owed))
                .await
                .map_err(|_| Hangup::ShortOfMemory)?;
            self.permits.push(permit);
            self.paid_units = self.paid_units.saturating_add(units);
            self.waited += now.elapsed();
        }
        tokio::select! {
            biased;
            read = reader.fill(stream) => Ok(read?),
            () = pool.is_short_after(due + self.waited) => Err(Hangup::ShortOfMemory),
        }
    }
}
