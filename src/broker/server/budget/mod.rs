//! What one connection takes of the memory and the time that all share.
//!
//! Memory comes in two amounts, each of `queued.max.request.bytes`. One is for requests that have
//! partly arrived ([`arriving`]). The other is for everything that waits: fetches, produces, joins
//! and other requests, answers that are slow to leave, and what a throttled connection has read.
//! Each client has a share of both, and of the threads' time ([`shares`]). Brokers have a budget of
//! their own, which no client touches.
//!
//! A client that has used its share up is slowed, and loses a connection only as a last resort:
//!
//! | What would wait | Past the share |
//! |---|---|
//! | Produces | One at a time on a connection |
//! | A fetch | Is answered at once, and the connection pauses instead |
//! | Any other small request or answer | Waits all the same, since a connection has only one |
//! | Any other large request or answer | One at a time is read. It has [`GRACE`] to end |

mod arriving;
mod shares;

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::{ApiKey, FetchRequest};
use tokio::io::AsyncReadExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::sleep;
use zurau_storage::resources::memory;
use zurau_wire::config::{Settings, keys};
use zurau_wire::protocol::{FrameReader, Request};
use zurau_wire::security::Stream;
use zurau_wire::security::acl::{Operation, Resource};

use self::arriving::Arrival;
pub use self::shares::WaitingUse;
use self::shares::{Ledger, Share};
use super::close::CloseReason;
use super::{Broker, Call};

/// When `queued.max.request.bytes` is not set, huge requests share this much. Ordinary ones share
/// an eighth of the memory, but no less.
const MIN_DEFAULT_POOL: usize = 32 << 20;
/// What a connection may hold whatever its client's share, so that small requests never wait.
const FREE_BYTES: usize = 32 << 10;
/// How long a large request or answer may wait without room in its client's share. It is also how
/// long a request may stop arriving while others wait for its memory.
const GRACE: Duration = Duration::from_secs(2);
/// About what the broker keeps for any request that waits, besides what the request holds.
const REQUEST_BYTES: usize = 1 << 10;
/// About what it keeps for each partition of a fetch.
const PARTITION_BYTES: usize = 256;
/// Clients whose ids differ only after this many bytes count as one.
const MAX_CLIENT_ID: usize = 255;

pub struct Budget {
    of_clients: Arc<Ledger>,
    of_brokers: Arc<Ledger>,
}

impl Budget {
    pub fn new(settings: &Settings) -> Self {
        let chosen = usize::try_from(settings.get(keys::QUEUED_MAX_REQUEST_BYTES)).ok();
        let pools = match chosen.filter(|&bytes| bytes > 0) {
            Some(bytes) => [bytes.div_ceil(2); 2],
            None => [(memory::usable() as usize / 8).max(MIN_DEFAULT_POOL), MIN_DEFAULT_POOL],
        };
        Self { of_clients: Ledger::new(pools), of_brokers: Ledger::new(pools) }
    }

    /// What the clients' waiting work takes.
    pub fn waiting(&self) -> WaitingUse {
        self.of_clients.waiting()
    }
}

/// What one connection holds of the budget.
pub struct Allocation {
    share: Share,
    client_id: Vec<u8>,
    is_of_broker: bool,
    arrival: Arrival,
    /// Present from the arrival of a large request past the share until it ends or finds room.
    overdraft: Option<OwnedSemaphorePermit>,
    /// What the connection holds apart from the request or answer that it is busy with.
    standing: usize,
}

/// Counts a request or an answer until it is dropped.
struct Holding<'a>(&'a mut Allocation);

impl Drop for Holding<'_> {
    fn drop(&mut self) {
        self.0.share.hold(self.0.standing);
    }
}

impl Allocation {
    pub fn new(budget: &Budget, call: &Call) -> Self {
        Self {
            share: budget.of_clients.share(call, b""),
            client_id: Vec::new(),
            is_of_broker: false,
            arrival: Arrival::default(),
            overdraft: None,
            standing: 0,
        }
    }

    /// Counts from now on for the sender of a request, of which `head` may be just the first part.
    /// A connection that has once been a broker's stays one.
    pub fn attribute(&mut self, broker: &Broker, call: &Call, head: &[u8]) {
        let Some((client_id, speaks_as_broker)) = sender(head) else { return };
        self.count_for(broker, call, client_id, speaks_as_broker);
    }

    /// The sender has turned out to be a follower, which the head of a later Fetch does not show.
    pub fn attribute_to_follower(&mut self, broker: &Broker, call: &Call) {
        if !self.is_of_broker {
            self.count_for(broker, call, &self.client_id.clone(), true);
        }
    }

    fn count_for(
        &mut self,
        broker: &Broker,
        call: &Call,
        client_id: &[u8],
        speaks_as_broker: bool,
    ) {
        let becomes_broker = speaks_as_broker
            && !self.is_of_broker
            && broker.allows(call, Operation::ClusterAction, Resource::Cluster);
        if becomes_broker || client_id != self.client_id {
            self.is_of_broker |= becomes_broker;
            client_id.clone_into(&mut self.client_id);
            let Budget { of_clients, of_brokers } = &broker.budget;
            let ledger = if self.is_of_broker { of_brokers } else { of_clients };
            self.share = ledger.share(call, client_id);
            self.share.hold(self.standing);
        }
    }

    /// Whether the next read needs a reservation, before which the sender must be known.
    pub fn is_large(reader: &FrameReader) -> bool {
        reader.len() > FREE_BYTES
    }

    /// Reads once, after reserving the room that the read may fill. Cancel-safe.
    pub async fn fill(
        &mut self,
        reader: &mut FrameReader,
        stream: &mut Stream,
    ) -> Result<(), CloseReason> {
        if Self::is_large(reader) {
            return self.arrival.fill(&self.share, reader, stream).await;
        }
        // A connection waits for its turn before it reads, or each that waits would hold a buffer.
        // Under TLS the socket does not tell whether there is something to read.
        if let (true, Stream::Left(socket)) = (reader.is_empty(), &*stream) {
            reader.release_buffer();
            poll_fn(|context| socket.poll_read_ready(context)).await?;
            self.take_turn().await;
        }
        // While memory is short, not even one read may go far past what is free.
        let is_short = self.share.pools().is_short()
            || self.share.allowances().iter().any(|allowance| allowance.is_short())
            || self.is_used_up();
        let most = if is_short { FREE_BYTES as u64 } else { u64::MAX };
        Ok(reader.fill(&mut stream.take(most)).await?)
    }

    /// A request has arrived whole.
    pub fn release(&mut self) {
        if let Some(overdraft) = self.arrival.finish() {
            self.overdraft = Some(overdraft);
        }
    }

    pub fn is_used_up(&self) -> bool {
        self.share.is_used_up()
    }

    /// Between two requests the connection holds this much, in produces that wait and in requests
    /// that it has read and not begun.
    pub fn hold_standing(&mut self, bytes: usize) {
        // Most changes then leave the counts that all connections share alone.
        self.standing = bytes.next_multiple_of(4 * REQUEST_BYTES);
        self.share.hold(self.standing);
    }

    /// The requests that have arrived whole have been served or appended.
    pub fn end_requests(&mut self) {
        self.overdraft = None;
    }

    /// Counts a slow answer until dropped. Returns only if it has to be given up.
    pub async fn hold_answer(&mut self, bytes: usize) -> CloseReason {
        self.hold(bytes, (bytes > FREE_BYTES).then_some(GRACE)).await;
        CloseReason::SlowReader
    }

    /// Likewise for a request while its handler waits.
    pub async fn hold_request(&mut self, bytes: usize, may_give_up: bool) -> CloseReason {
        self.hold(bytes, (may_give_up && bytes > FREE_BYTES).then_some(GRACE)).await;
        CloseReason::LargeRequestWaited
    }

    /// Likewise for a fetch, whose size is that of [`fetch_bytes`].
    pub async fn hold_fetch(&mut self, bytes: usize) {
        self.hold(bytes, Some(Duration::ZERO)).await;
    }

    /// Returns if the share still has no room after `patience`.
    async fn hold(&mut self, bytes: usize, patience: Option<Duration>) {
        let total = self.standing + self.share.price(REQUEST_BYTES + bytes);
        let holding = Holding(self);
        let mut fits = holding.0.share.hold(total);
        if let Some(patience) = patience.filter(|_| !fits) {
            if !patience.is_zero() {
                sleep(patience).await;
                holding.0.share.hold(holding.0.standing);
                fits = holding.0.share.hold(total);
            }
            if !fits {
                return holding.0.share.count_refusal();
            }
        }
        if fits {
            holding.0.overdraft = None;
        }
        pending().await
    }

    /// Waits if the client has had more of the threads' time than others that want some.
    pub async fn take_turn(&self) {
        if !self.is_of_broker {
            self.share.take_turn().await;
        }
    }

    pub fn spend(&self, busy: Duration) {
        if !self.is_of_broker {
            self.share.spend(busy);
        }
    }
}

/// About how much memory a fetch keeps while it waits. It does not keep its frame.
pub fn fetch_bytes(request: &FetchRequest) -> usize {
    let wanted = request.topics.iter().map(|it| (it.topic.len(), it.partitions.len()));
    let forgotten = request.forgotten_topics_data.iter();
    let topics = wanted.chain(forgotten.map(|it| (it.topic.len(), it.partitions.len())));
    topics.map(|(name, partitions)| name + (1 + partitions) * PARTITION_BYTES).sum()
}

/// Whether only brokers send this API, which then needs `ClusterAction`.
pub fn is_inter_broker(key: i16) -> bool {
    use ApiKey::*;
    matches!(
        ApiKey::try_from(key),
        Ok(LeaderAndIsr
            | UpdateMetadata
            | StopReplica
            | ControlledShutdown
            | WriteTxnMarkers
            | AlterPartition
            | AllocateProducerIds)
    )
}

/// The client id at the start of a request, and whether the request is one that brokers send.
fn sender(head: &[u8]) -> Option<(&[u8], bool)> {
    let number = |at: usize| Some(i16::from_be_bytes(*head.get(at..)?.first_chunk()?));
    let (key, version) = (number(0)?, number(2)?);
    let length = usize::try_from(number(8)?).unwrap_or(0);
    // Up to this version the replica id comes right after the client id.
    let is_follower = || {
        key == FetchRequest::KEY && version <= 11 && number(10 + length).is_some_and(|it| it >= 0)
    };
    Some((head.get(10..10 + length.min(MAX_CLIENT_ID))?, is_follower() || is_inter_broker(key)))
}
