//! One client's connection. Requests take effect and are answered in order.
//!
//! Only a Produce may start while an earlier Produce still waits for its replicas. Those that
//! arrive together are appended together, in one write for each partition.

mod login;
mod reserve;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use kafka_protocol::messages::{
    ApiVersionsRequest, FetchRequest, ProduceRequest, SaslHandshakeRequest,
};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use zurau_storage::resources::threads;
use zurau_wire::config::keys;
use zurau_wire::ids::BrokerId;
use zurau_wire::protocol::{BadRequest, ErrorCode, FrameError, FrameReader, Request, RequestFrame};
use zurau_wire::security::sasl::Rejected;
use zurau_wire::security::{Acceptor, HandshakeError, Stream};

use super::budget::Share;
use super::handlers::fetch::{self, Served};
use super::handlers::metadata;
use super::handlers::produce::{Intake, Pending, Waiting};
use super::limits::{Limit, Unconfirmed};
use super::outgoing::Outgoing;
use super::{Broker, Call, routes};

/// After checking batches for this long, a connection lets the others of its thread have a turn.
const LONGEST_RUN: Duration = Duration::from_millis(2);

/// The limits on a peer that has not yet shown who it is.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const LARGEST_BEFORE_LOGIN: usize = 16 << 10;

/// Why a connection ends.
#[derive(Debug, thiserror::Error)]
pub enum Hangup {
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error(transparent)]
    Request(#[from] BadRequest),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Handshake(#[from] HandshakeError),
    #[error("it did not complete its handshake and login within {HANDSHAKE_TIMEOUT:?}")]
    SlowHandshake,
    #[error("it sent {0} where a SASL login was due")]
    BeforeLogin(&'static str),
    #[error("it asked for a SASL mechanism that it cannot use here")]
    UnknownMechanism,
    #[error(transparent)]
    Rejected(Rejected),
    #[error("it did not log in again within connections.max.reauth.ms")]
    LoginExpired,
    #[error(transparent)]
    Limit(#[from] Limit),
    #[error("its request had stopped arriving while queued.max.request.bytes was used up")]
    Stalled,
    #[error("its request waited too long for a part of queued.max.request.bytes")]
    ShortOfMemory,
    #[error("it was slow to read its answer while such answers filled queued.max.request.bytes")]
    Deaf,
    #[error("it was idle for connections.max.idle.ms")]
    Idle,
    #[error("a produce with acks=0 failed with {0}, and there is no other way to say so")]
    Unacknowledged(ErrorCode),
    #[error("the answer to its {0} request cannot be encoded: {1}")]
    Unencodable(&'static str, anyhow::Error),
}

struct Connection {
    broker: Arc<Broker>,
    acceptor: Arc<Acceptor>,
    stream: Stream,
    session: Option<login::Session>,
    share: Share,
    call: Call,
    reader: FrameReader,
    outgoing: Outgoing,
    waiting: Waiting,
    /// How long a quota demands that nothing more be read.
    throttle: Duration,
    max_idle: Duration,
    /// The follower that fetches here, with its latest session.
    follower: Option<(BrokerId, i32)>,
    /// Present while it may stay only by showing that a broker has opened it.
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
    let opening = async {
        let (stream, user) = acceptor.accept(socket).await?;
        let call =
            Call { version: 0, client_id: String::new(), peer, connected_at, listener, user };
        Connection::open(broker, acceptor, stream, call).await
    };
    let Err(hangup) = match timeout(HANDSHAKE_TIMEOUT, opening).await {
        Ok(Ok(connection)) => Connection { unconfirmed, ..connection }.serve().await,
        Ok(Err(hangup)) => Err(hangup),
        Err(_) => Err(Hangup::SlowHandshake),
    };
    match hangup {
        Hangup::Frame(FrameError::Closed | FrameError::Io(_)) | Hangup::Io(_) | Hangup::Idle => {
            tracing::debug!("the connection from {peer} ended: {hangup}");
        }
        _ => tracing::warn!("closed the connection from {peer}: {hangup}"),
    }
}

impl Connection {
    async fn open(
        broker: Arc<Broker>,
        acceptor: Arc<Acceptor>,
        stream: Stream,
        call: Call,
    ) -> Result<Self, Hangup> {
        let settings = broker.settings.current();
        let max_idle = u64::try_from(settings.get(keys::CONNECTIONS_MAX_IDLE_MS));
        let mut connection = Self {
            reader: FrameReader::new(LARGEST_BEFORE_LOGIN),
            share: Share::new(broker.budget.clone()),
            max_idle: Duration::from_millis(max_idle.unwrap_or(u64::MAX).min(u32::MAX.into())),
            outgoing: Outgoing::default(),
            waiting: Waiting::default(),
            throttle: Duration::ZERO,
            follower: None,
            unconfirmed: None,
            session: None,
            acceptor: acceptor.clone(),
            broker,
            stream,
            call,
        };
        if let Some(offer) = &acceptor.sasl {
            connection.log_in(offer).await?;
        }
        connection.allow_large_requests();
        Ok(connection)
    }

    fn allow_large_requests(&mut self) {
        let largest = self.broker.settings.current().get(keys::SOCKET_REQUEST_MAX_BYTES);
        self.reader.set_max_size(largest as usize);
    }

    async fn serve(mut self) -> Result<Infallible, Hangup> {
        let ended = self.converse().await;
        if let Some((follower, session_id)) = self.follower {
            self.broker.replicas.follower_disconnected(follower, session_id);
        }
        ended
    }

    async fn converse(&mut self) -> Result<Infallible, Hangup> {
        let mut idle = pin!(sleep(self.max_idle));
        loop {
            let permit = match self.reader.next_size() {
                Ok(Some(size))
                    if 4 + size >= threads::LARGE_PRODUCE_BYTES && self.reader.has_frame() =>
                {
                    Some(threads::LARGE_PRODUCES.acquire().await)
                }
                _ => None,
            };
            let other = self.start_produces();
            drop(permit);
            // What came before a bad frame is still answered.
            if !matches!(other, Ok(None)) || !self.throttle.is_zero() {
                self.finish_produces().await?;
            }
            if let Some(frame) = other? {
                if self.session.is_some_and(|session| session.may_be_renewed_by(&frame)) {
                    self.log_in_again(frame).await?;
                } else {
                    self.answer(frame).await?;
                }
            } else if self.throttle.is_zero() {
                self.answer_finished_produces().await?;
                idle.as_mut().reset((Instant::now() + self.max_idle).into());
                let may_start = self.waiting.has_room();
                if may_start && self.reader.has_frame() {
                    tokio::task::yield_now().await;
                    continue;
                }
                let oldest = self.waiting.oldest();
                let is_idle = oldest.is_none();
                tokio::select! {
                    biased;
                    Some(()) = OptionFuture::from(oldest.map(Pending::finish)) => {}
                    read = self.share.fill(&mut self.reader, &mut self.stream), if may_start => read?,
                    () = &mut idle, if is_idle => return Err(Hangup::Idle),
                }
            }
            if !self.throttle.is_zero() {
                sleep(std::mem::take(&mut self.throttle)).await;
            }
        }
    }

    /// Appends the produces that have been read, up to the first request of another kind.
    fn start_produces(&mut self) -> Result<Option<RequestFrame>, Hangup> {
        let broker = self.broker.clone();
        let mut intake = Intake::new(&broker);
        let other = self.take_produces(&mut intake);
        intake.append(&mut self.waiting)?;
        other
    }

    fn take_produces(&mut self, intake: &mut Intake) -> Result<Option<RequestFrame>, Hangup> {
        let started = Instant::now();
        while self.throttle.is_zero() && intake.leaves_room_in(&self.waiting) {
            if !intake.is_empty() && started.elapsed() > LONGEST_RUN {
                break;
            }
            let Some(frame) = self.reader.buffered()? else { break };
            let frame = self.begin(frame)?;
            let is_login = frame.api.key == SaslHandshakeRequest::KEY;
            if !is_login && self.session.is_some_and(|session| session.has_expired()) {
                return Err(Hangup::LoginExpired);
            }
            if self.unconfirmed.is_some() {
                self.identify_by_api(frame.api.key)?;
            }
            if frame.api.key != ProduceRequest::KEY {
                return Ok(Some(frame));
            }
            self.throttle = intake.take(&self.call, frame)?;
        }
        Ok(None)
    }

    /// Makes a frame that has arrived the current request.
    fn begin(&mut self, frame: Bytes) -> Result<RequestFrame, Hangup> {
        self.share.release();
        let frame = RequestFrame::parse(frame)?;
        self.call.version = frame.version;
        if frame.client_id() != self.call.client_id.as_bytes() {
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

    async fn answer_finished_produces(&mut self) -> Result<(), Hangup> {
        while let Some(produce) = self.waiting.pop_finished() {
            produce.answer(&self.broker, &mut self.outgoing.buffer)?;
        }
        self.flush().await
    }

    async fn finish_produces(&mut self) -> Result<(), Hangup> {
        self.answer_finished_produces().await?;
        while let Some(oldest) = self.waiting.oldest() {
            oldest.finish().await;
            self.answer_finished_produces().await?;
        }
        Ok(())
    }

    async fn answer(&mut self, mut frame: RequestFrame) -> Result<(), Hangup> {
        let (api, started) = (frame.api, Instant::now());
        frame.detach();
        if api.key == FetchRequest::KEY {
            self.fetch(frame).await?;
        } else if api.key == ApiVersionsRequest::KEY && !frame.has_known_version() {
            metadata::refuse_api_versions(frame.correlation_id, &mut self.outgoing.buffer)?;
        } else {
            let route = routes::find(api.key).ok_or(BadRequest::UnknownApi(api.key))?;
            let buffer = &mut self.outgoing.buffer;
            self.throttle = (route.serve)(&self.broker, &self.call, frame, buffer).await?;
        }
        if let Some(metrics) = &self.broker.metrics {
            metrics.answered(api, started);
        }
        self.flush().await
    }

    async fn fetch(&mut self, frame: RequestFrame) -> Result<(), Hangup> {
        let (correlation_id, size) = (frame.correlation_id, frame.size());
        let request: FetchRequest = frame.decode()?;
        let is_follower = BrokerId::known(request.replica_id.0).is_some();
        if self.unconfirmed.is_some() {
            self.identify(is_follower)?;
        }
        // Nobody waits for a client that has gone, nor for a follower that has more to ask.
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
                () = self.share.hold_fetch(size) => {}
            }
        };
        let (broker, call, outgoing) = (&self.broker, &self.call, &mut self.outgoing);
        let Served { follower, session_id, throttle } =
            fetch::serve(broker, call, correlation_id, request, interruption, outgoing).await?;
        self.throttle = throttle;
        self.follower = follower.map(|id| (id, session_id)).or(self.follower);
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), Hangup> {
        if self.outgoing.is_empty() {
            return Ok(());
        }
        let held = self.outgoing.memory();
        tokio::select! {
            biased;
            flushed = timeout(self.max_idle, self.outgoing.flush(&mut self.stream)) => {
                Ok(flushed.map_err(|_| Hangup::Idle)??)
            }
            hangup = self.share.hold_answer(held) => Err(hangup),
        }
    }
}
