//! One client's connection. Requests take effect and are answered in order.
//!
//! Only a Produce may start while an earlier Produce still waits for its replicas. Those that
//! arrive together are appended together, in one write for each partition. If one of them
//! opens a transaction, all wait for its coordinator's word, and nothing more is read meanwhile.

mod login;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, FetchRequest, ProduceRequest, SaslHandshakeRequest,
};
use tokio::net::TcpStream;
use tokio::sync::SemaphorePermit;
use tokio::time::{sleep, sleep_until, timeout, timeout_at};
use zurau_storage::resources::threads;
use zurau_wire::config::keys;
use zurau_wire::ids::BrokerId;
use zurau_wire::protocol::{BadRequest, FrameError, FrameReader, Request, RequestFrame};
use zurau_wire::security::acl::{Operation, Resource};
use zurau_wire::security::{Acceptor, Stream};

use super::budget::{Allocation, fetch_bytes, is_inter_broker};
use super::close::{CloseReason, HANDSHAKE_TIMEOUT};
use super::handlers::fetch::{self, Served};
use super::handlers::metadata;
use super::handlers::produce::{PendingProduce, ProduceBatcher, ProduceQueue};
use super::limits::Unconfirmed;
use super::metrics::{Handled, Meter};
use super::outgoing::Outgoing;
use super::{Broker, Call, handlers, routes};
use crate::trace::requests;

/// After checking batches for this long, a connection lets the others of its thread have a turn.
const MAX_RUN: Duration = Duration::from_millis(2);

/// The longest that a connection pauses in place of a fetch for which there was no room to wait.
const MAX_FETCH_PAUSE: Duration = Duration::from_millis(500);

/// The largest request that a peer may send before it has logged in.
const MAX_BEFORE_LOGIN: usize = 16 << 10;

struct Connection {
    broker: Arc<Broker>,
    stream: Stream,
    session: Option<login::Session>,
    allocation: Allocation,
    call: Call,
    reader: FrameReader,
    outgoing: Outgoing,
    waiting: ProduceQueue,
    meter: Meter,
    /// How long a quota demands that nothing more be read.
    throttle: Duration,
    max_idle: Duration,
    /// The follower that fetches on this connection, with its latest fetch session id.
    follower: Option<(BrokerId, i32)>,
    /// Set while the connection is in the brokers' reserve, and has not yet sent a broker's
    /// request.
    unconfirmed: Option<Unconfirmed>,
}

/// Serves a connection that a listener has accepted, until it ends.
pub async fn serve(
    broker: Arc<Broker>,
    acceptor: Arc<Acceptor>,
    socket: TcpStream,
    peer: SocketAddr,
    listener: String,
    connected_at: std::time::Instant,
    unconfirmed: Option<Unconfirmed>,
) {
    let (metrics, name) = (broker.metrics.clone(), listener.clone());
    let opening = async {
        let (stream, user) = acceptor.accept(socket).await?;
        let call =
            Call { version: 0, client_id: String::new(), peer, connected_at, listener, user };
        Connection::open(broker, acceptor, stream, call).await
    };
    let Err(reason) = match timeout(HANDSHAKE_TIMEOUT, opening).await {
        Ok(Ok(connection)) => Connection { unconfirmed, ..connection }.serve().await,
        Ok(Err(reason)) => Err(reason),
        Err(_) => Err(CloseReason::SlowHandshake),
    };
    metrics.note_close(&name, peer.ip(), &reason);
    match reason {
        CloseReason::Frame(FrameError::Closed | FrameError::Io(_))
        | CloseReason::Io(_)
        | CloseReason::Idle => {
            tracing::debug!("the connection from {peer} ended: {reason}");
        }
        _ => tracing::warn!("closed the connection from {peer}: {reason}"),
    }
}

impl Connection {
    async fn open(
        broker: Arc<Broker>,
        acceptor: Arc<Acceptor>,
        stream: Stream,
        call: Call,
    ) -> Result<Self, CloseReason> {
        let settings = broker.settings.current();
        let max_idle = u64::try_from(settings.get(keys::CONNECTIONS_MAX_IDLE_MS));
        let mut connection = Self {
            reader: FrameReader::new(MAX_BEFORE_LOGIN),
            allocation: Allocation::new(&broker.budget, &call),
            max_idle: Duration::from_millis(max_idle.unwrap_or(u64::MAX).min(u32::MAX.into())),
            outgoing: Outgoing::default(),
            waiting: ProduceQueue::default(),
            meter: Meter::new(broker.metrics.clone()),
            throttle: Duration::ZERO,
            follower: None,
            unconfirmed: None,
            session: None,
            broker,
            stream,
            call,
        };
        if let Some(offer) = &acceptor.sasl {
            connection.log_in(offer).await?;
            connection.meter.forget_client();
        }
        connection.allow_large_requests();
        let (quotas, client) = (&connection.broker.quotas, connection.call.client());
        connection.throttle = quotas.inherited_throttle(client, Instant::now());
        // Only now is it known for which user the connection counts.
        connection.allocation = Allocation::new(&connection.broker.budget, &connection.call);
        Ok(connection)
    }

    fn allow_large_requests(&mut self) {
        let largest = self.broker.settings.current().get(keys::SOCKET_REQUEST_MAX_BYTES);
        self.reader.set_max_size(largest as usize);
    }

    async fn serve(mut self) -> Result<Infallible, CloseReason> {
        let ended = requests::of_connection(self.serve_requests()).await;
        if let Some((follower, session_id)) = self.follower {
            self.broker.replicas.follower_disconnected(follower, session_id);
        }
        ended
    }

    async fn serve_requests(&mut self) -> Result<Infallible, CloseReason> {
        let mut idle = pin!(sleep(self.max_idle));
        loop {
            self.meter.note_queue(self.reader.has_frame());
            if self.reader.has_frame() {
                self.allocation.take_turn().await;
            }
            let permit = match self.reader.next_size() {
                Ok(Some(size))
                    if 4 + size >= threads::LARGE_PRODUCE_BYTES && self.reader.has_frame() =>
                {
                    threads::LARGE_PRODUCES.acquire().await.ok()
                }
                _ => None,
            };
            let other = self.start_produces(permit).await;
            self.meter.note_queue(self.reader.has_frame());
            // What came before a bad frame is still answered.
            if !matches!(other, Ok(None)) || !self.throttle.is_zero() {
                let next = other.as_ref().ok().and_then(Option::as_ref);
                self.finish_produces(next.map_or(0, RequestFrame::size)).await?;
            }
            if let Some(frame) = other? {
                if self.session.is_some_and(|session| session.may_be_renewed_by(&frame)) {
                    self.log_in_again(frame).await?;
                } else {
                    self.answer(frame).await?;
                }
                self.allocation.end_requests();
            } else if self.throttle.is_zero() {
                self.allocation.end_requests();
                self.answer_finished_produces(0).await?;
                idle.as_mut().reset((Instant::now() + self.max_idle).into());
                let may_start = self.waiting.has_room();
                if may_start && self.reader.has_frame() {
                    tokio::task::yield_now().await;
                    continue;
                }
                if Allocation::is_large(&self.reader) {
                    self.allocation.attribute(&self.broker, &self.call, self.reader.peek());
                }
                let oldest = self.waiting.oldest();
                let is_idle = oldest.is_none();
                tokio::select! {
                    biased;
                    Some(()) = OptionFuture::from(oldest.map(PendingProduce::finish)) => {}
                    read = self.allocation.fill(&mut self.reader, &mut self.stream), if may_start
                        => read?,
                    () = &mut idle, if is_idle => return Err(CloseReason::Idle),
                }
            }
            if !self.throttle.is_zero() {
                self.pause().await?;
            }
        }
    }

    /// Serves nothing until the throttle has passed. A client that hangs up meanwhile is noticed,
    /// or one that opens a new connection for each request would use up the places of all.
    async fn pause(&mut self) -> Result<(), CloseReason> {
        let until = (Instant::now() + std::mem::take(&mut self.throttle)).into();
        self.allocation.end_requests();
        if self.reader.is_empty() {
            let read = self.allocation.fill(&mut self.reader, &mut self.stream);
            timeout_at(until, read).await.unwrap_or(Ok(()))?;
        }
        self.allocation.hold_standing(self.reader.len());
        sleep_until(until).await;
        self.allocation.hold_standing(0);
        Ok(())
    }

    /// Appends the produces that have been read, up to the first request of another kind.
    async fn start_produces(
        &mut self,
        permit: Option<SemaphorePermit<'static>>,
    ) -> Result<Option<RequestFrame>, CloseReason> {
        let broker = self.broker.clone();
        let mut batcher = ProduceBatcher::new(&broker);
        let mut started = self.reader.has_frame().then(Instant::now);
        let other = self.take_produces(&mut batcher);
        if batcher.is_empty() {
            return other;
        }
        if batcher.must_wait() {
            drop(permit);
            self.allocation.spend(started.take().map_or(Duration::ZERO, |at| at.elapsed()));
            let size = batcher.frame_bytes();
            tokio::select! {
                biased;
                () = Box::pin(batcher.wait()) => {}
                reason = Box::pin(self.allocation.hold_request(size, false)) => return Err(reason),
            }
        }
        batcher.append(&mut self.waiting, &mut self.meter)?;
        self.allocation.spend(started.map_or(Duration::ZERO, |at| at.elapsed()));
        other
    }

    fn take_produces(
        &mut self,
        batcher: &mut ProduceBatcher,
    ) -> Result<Option<RequestFrame>, CloseReason> {
        let started = Instant::now();
        self.waiting.is_limited = self.allocation.is_used_up();
        while self.throttle.is_zero() && batcher.leaves_room_in(&self.waiting) {
            if !batcher.is_empty() && started.elapsed() > MAX_RUN {
                break;
            }
            let Some(frame) = self.reader.buffered()? else { break };
            let frame = self.begin(frame)?;
            let is_login = frame.api.key == SaslHandshakeRequest::KEY;
            if !is_login && self.session.is_some_and(|session| session.has_expired()) {
                return Err(CloseReason::LoginExpired);
            }
            if self.unconfirmed.is_some() {
                self.identify_by_api(&frame)?;
            }
            if frame.api.key != ProduceRequest::KEY {
                return Ok(Some(frame));
            }
            let size = frame.size();
            self.throttle = batcher.take(&self.call, frame)?;
            self.meter.produce_taken(&self.call, size, self.throttle);
        }
        Ok(None)
    }

    /// Makes a frame that has arrived the current request.
    fn begin(&mut self, frame: Bytes) -> Result<RequestFrame, CloseReason> {
        self.allocation.release();
        self.allocation.attribute(&self.broker, &self.call, &frame);
        let frame = RequestFrame::parse(frame)?;
        self.call.version = frame.version;
        if frame.client_id() != self.call.client_id.as_bytes() {
            self.meter.forget_client();
            self.call.client_id = String::from_utf8_lossy(frame.client_id()).into_owned();
            // Replacing invalid bytes can make it longer than the formats that store it allow.
            self.call
                .client_id
                .truncate(self.call.client_id.floor_char_boundary(i16::MAX as usize));
        }
        let Call { peer, version, client_id, .. } = &self.call;
        tracing::trace!("{} v{version} from {client_id:?} at {peer}", frame.api.name());
        Ok(frame)
    }

    /// `next` is the size of a request that has to wait for the other produces.
    async fn answer_finished_produces(&mut self, next: usize) -> Result<(), CloseReason> {
        while let Some(produce) = self.waiting.pop_finished() {
            let (meter, buffer) = (&mut self.meter, &mut self.outgoing.buffer);
            produce.answer(&self.broker, &self.call.listener, meter, buffer)?;
        }
        let waiting =
            if self.waiting.oldest().is_some() { self.waiting.memory() + next } else { 0 };
        let unread = if self.reader.has_frame() { self.reader.len() } else { 0 };
        self.allocation.hold_standing(waiting + unread);
        self.waiting.is_limited = self.allocation.is_used_up();
        self.flush().await
    }

    async fn finish_produces(&mut self, next: usize) -> Result<(), CloseReason> {
        self.answer_finished_produces(next).await?;
        while let Some(oldest) = self.waiting.oldest() {
            oldest.finish().await;
            self.answer_finished_produces(next).await?;
        }
        Ok(())
    }

    async fn answer(&mut self, frame: RequestFrame) -> Result<(), CloseReason> {
        let (api, size, started) = (frame.api, frame.size(), Instant::now());
        let is_lag_monitor = self.call.client_id.ends_with(requests::LAG_MONITOR);
        let is_broker =
            (is_inter_broker(api.key) || frame.has_broker_only_version() || is_lag_monitor)
                && self.broker.allows(&self.call, Operation::ClusterAction, Resource::Cluster);
        let (handled, busy) = routes::timed(pin!(self.handle(frame))).await;
        handled?;
        if is_broker || self.follower.is_some() {
            self.meter.mark_as_broker();
        }
        let throttle = self.throttle;
        self.meter.handled(&self.call, Handled { api, size, started, busy, throttle });
        let (flushed, sending) = routes::timed(pin!(self.flush())).await;
        self.allocation.spend(busy + sending);
        flushed
    }

    /// Adds the answer to what is to be sent.
    async fn handle(&mut self, mut frame: RequestFrame) -> Result<(), CloseReason> {
        let api = frame.api;
        frame.detach();
        if api.key == FetchRequest::KEY {
            self.fetch(frame).await?;
        } else if api.key == ApiVersionsRequest::KEY && !frame.has_known_version() {
            metadata::refuse_api_versions(frame.correlation_id, &mut self.outgoing.buffer)?;
        } else {
            let route = handlers::find(api.key).ok_or(BadRequest::UnknownApi(api.key))?;
            let (size, buffer) = (frame.size(), &mut self.outgoing.buffer);
            // A request from the controller must never be abandoned when it is half applied.
            let held = self.allocation.hold_request(size, !is_inter_broker(api.key));
            self.throttle = tokio::select! {
                biased;
                served = (route.serve)(&self.broker, &self.call, frame, buffer) => served?,
                reason = held => return Err(reason),
            };
        }
        Ok(())
    }

    async fn fetch(&mut self, frame: RequestFrame) -> Result<(), CloseReason> {
        let correlation_id = frame.correlation_id;
        let request: FetchRequest = frame.decode()?;
        let max_wait = Duration::from_millis(request.max_wait_ms.max(0) as u64);
        let (size, mut pause) = (fetch_bytes(&request), Duration::ZERO);
        let is_follower = BrokerId::known(fetch::replica_id(&request).0).is_some();
        if self.unconfirmed.is_some() {
            self.identify(is_follower)?;
        }
        if is_follower {
            self.allocation.attribute_to_follower(&self.broker, &self.call);
        }
        // A fetch stops waiting when its client disconnects, or when a follower sends another
        // request.
        let abandoned = async {
            if self.reader.is_empty() && self.reader.fill(&mut self.stream).await.is_err() {
                return;
            }
            if !is_follower {
                sleep(self.max_idle).await;
            }
        };
        let interruption = async {
            tokio::select! {
                () = abandoned => {}
                () = self.allocation.hold_fetch(size) => pause = max_wait.min(MAX_FETCH_PAUSE),
            }
        };
        let (broker, call, outgoing) = (&self.broker, &self.call, &mut self.outgoing);
        let meter = &mut self.meter;
        let Served { follower, session_id, throttle } =
            fetch::serve(broker, call, correlation_id, request, interruption, meter, outgoing)
                .await?;
        self.throttle = throttle.max(pause);
        self.follower = follower.map(|id| (id, session_id)).or(self.follower);
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), CloseReason> {
        if self.outgoing.is_empty() {
            return Ok(());
        }
        let held = self.outgoing.memory(&self.stream);
        self.meter.sending(self.outgoing.len());
        tokio::select! {
            biased;
            flushed = timeout(self.max_idle, self.outgoing.flush(&mut self.stream)) => {
                self.meter.sent();
                Ok(flushed.map_err(|_| CloseReason::Idle)??)
            }
            reason = self.allocation.hold_answer(held) => Err(reason),
        }
    }
}

impl Connection {
    /// Decides from a request's API whether a connection in the reserve is a broker's.
    fn identify_by_api(&mut self, frame: &RequestFrame) -> Result<(), CloseReason> {
        use ApiKey::*;
        match ApiKey::try_from(frame.api.key) {
            // Followers and consumers both send these. A Fetch tells which it is in its body.
            Ok(ApiVersions | SaslHandshake | OffsetForLeaderEpoch | ListOffsets | Fetch) => Ok(()),
            _ => self.identify(is_inter_broker(frame.api.key) || frame.has_broker_only_version()),
        }
    }

    /// Keeps the connection if it speaks as a broker and is allowed to, and otherwise closes it.
    fn identify(&mut self, speaks_as_broker: bool) -> Result<(), CloseReason> {
        let Some(unconfirmed) = self.unconfirmed.take() else { return Ok(()) };
        let is_allowed =
            self.broker.allows(&self.call, Operation::ClusterAction, Resource::Cluster);
        if speaks_as_broker && is_allowed {
            Ok(unconfirmed.confirm()?)
        } else {
            Err(unconfirmed.limit.into())
        }
    }
}
