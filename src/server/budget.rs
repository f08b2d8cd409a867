//! The memory for requests that have only partly arrived, shared by all connections.
//!
//! A connection pays for the bytes that it has sent, never for the size that it has announced.
//! While somebody waits for memory, those whose requests are slow to arrive are closed.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep_until};

use super::connection::Hangup;
use crate::config::{Settings, keys};
use crate::protocol::FrameReader;
use crate::security::Stream;

/// The budget when `queued.max.request.bytes` sets none.
const DEFAULT_BYTES: usize = 64 << 20;
/// What a connection may hold without paying, so that small requests never wait.
const FREE_BYTES: usize = 32 << 10;
const UNIT: usize = 1 << 10;
/// How long a request may take to arrive while memory is short.
const GRACE: Duration = Duration::from_secs(2);
/// Each of those who wait holds one read buffer that it has not paid for.
const MOST_WAITING: usize = 256;

pub struct Budget {
    units: Arc<Semaphore>,
    total: usize,
    waiting: watch::Sender<usize>,
}

impl Budget {
    pub fn new(settings: &Settings) -> Arc<Self> {
        let chosen = usize::try_from(settings.get(keys::QUEUED_MAX_REQUEST_BYTES)).ok();
        let bytes = chosen.filter(|&bytes| bytes > 0).unwrap_or(DEFAULT_BYTES);
        let total = bytes.div_ceil(UNIT).min(u32::MAX as usize);
        Arc::new(Self {
            units: Arc::new(Semaphore::new(total)),
            total,
            waiting: watch::Sender::new(0),
        })
    }

    async fn take(&self, units: usize) -> Result<OwnedSemaphorePermit, Hangup> {
        if let Ok(permit) = self.units.clone().try_acquire_many_owned(units as u32) {
            return Ok(permit);
        }
        if *self.waiting.borrow() >= MOST_WAITING {
            return Err(Hangup::ShortOfMemory);
        }
        self.waiting.send_modify(|count| *count += 1);
        let _waiting = Waiting(self);
        self.units.clone().acquire_many_owned(units as u32).await.map_err(|_| Hangup::ShortOfMemory)
    }

    async fn is_short_after(&self, time: Instant) {
        sleep_until(time).await;
        // The sender lives as long as `self`, so the wait cannot fail.
        let _ = self.waiting.subscribe().wait_for(|count| *count > 0).await;
    }
}

struct Waiting<'a>(&'a Budget);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.send_modify(|count| *count -= 1);
    }
}

/// What one connection holds of the budget.
pub struct Share {
    budget: Arc<Budget>,
    paid: Vec<OwnedSemaphorePermit>,
    /// When the present request outgrew what is free.
    since: Option<Instant>,
}

impl Share {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { budget, paid: Vec::new(), since: None }
    }

    /// A request has arrived whole.
    pub fn release(&mut self) {
        self.paid.clear();
        self.since = None;
    }

    /// Reads once, having paid for the room that the read may fill. Cancel-safe.
    pub async fn fill(
        &mut self,
        reader: &mut FrameReader,
        stream: &mut Stream,
    ) -> Result<(), Hangup> {
        if reader.len() <= FREE_BYTES {
            return Ok(reader.fill(stream).await?);
        }
        let (budget, paid) = (&self.budget, &mut self.paid);
        let deadline = *self.since.get_or_insert_with(Instant::now) + GRACE;
        let read = async {
            // A request larger than the whole budget is let in when it is alone.
            let needed = reader.room()?.div_ceil(UNIT).min(budget.total);
            let owed = needed.saturating_sub(paid.iter().map(|permit| permit.num_permits()).sum());
            if owed > 0 {
                paid.push(budget.take(owed).await?);
            }
            Ok(reader.fill(stream).await?)
        };
        tokio::select! {
            biased;
            read = read => read,
            () = budget.is_short_after(deadline) => Err(Hangup::ShortOfMemory),
        }
    }
}
