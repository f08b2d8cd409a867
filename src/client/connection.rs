//! One connection to one broker: TLS, version negotiation, the SASL login, and requests.

use std::io;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use futures_util::future::BoxFuture;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{
    ApiVersionsRequest, FetchRequest, OffsetForLeaderEpochRequest, SaslAuthenticateRequest,
    SaslHandshakeRequest,
};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use zurau_wire::ids::Address;
use zurau_wire::protocol::{
    self, Api, ErrorCode, FrameError, FrameReader, InterBrokerVersion, Request, StrBytes, outcome,
    text,
};
use zurau_wire::security::sasl::Login;
use zurau_wire::security::{Dialer, Stream, socket_of};
use zurau_wire::trace::{self, Cause};

/// The largest response accepted. Text from another protocol, such as `HTTP`, decodes as a larger
/// size and is refused.
const MAX_RESPONSE: usize = 1 << 30;
/// Smaller responses are copied, so that keeping one does not pin the read buffer.
const SMALL_RESPONSE: usize = 4096;

#[derive(Clone, Debug)]
pub struct ConnectionOptions {
    pub client_id: String,
    /// The limit for connecting, and for each request.
    pub timeout: Duration,
    pub dialer: Dialer,
    /// Between brokers, the cluster's level chooses the versions.
    level: Option<InterBrokerVersion>,
}

impl ConnectionOptions {
    pub fn new(client_id: impl Into<String>, timeout: Duration) -> Self {
        Self { client_id: client_id.into(), timeout, dialer: Dialer::default(), level: None }
    }

    pub fn secured(self, dialer: Dialer) -> Self {
        Self { dialer, ..self }
    }

    pub fn between_brokers(self, level: InterBrokerVersion) -> Self {
        Self { level: Some(level), ..self }
    }
}

/// After any of these the connection is useless, and a request may or may not have been applied.
#[derive(Debug, thiserror::Error)]
#[error("{address}: {failure}")]
pub struct ClientError {
    pub address: Address,
    pub failure: Failure,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("the TLS handshake failed: {0}")]
    Tls(io::Error),
    #[error("{0}")]
    Refused(String),
    #[error("no answer within {} ms", .0.as_millis())]
    TimedOut(Duration),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("the broker does not serve {0} at a version that zurau has")]
    Unsupported(&'static str),
    #[error("cannot encode a {0} request: {1}")]
    Unencodable(&'static str, anyhow::Error),
    #[error("the answer to {0} is malformed: {1}")]
    Undecodable(&'static str, anyhow::Error),
}

/// A request that has been sent, and whose answer is still to be received.
pub struct Sent<R> {
    version: i16,
    correlation_id: i32,
    request: PhantomData<fn() -> R>,
}

pub struct Connection {
    address: Address,
    client_id: StrBytes,
    timeout: Duration,
    stream: Stream,
    reader: FrameReader,
    outgoing: BytesMut,
    correlation_id: i32,
    unanswered: usize,
    served: Vec<ApiVersion>,
    level: Option<InterBrokerVersion>,
    /// When to re-authenticate, if the broker sets `connections.max.reauth.ms`.
    renewal: Option<(Instant, Arc<Login>)>,
}

impl Connection {
    /// Connects, and learns which versions the broker serves.
    pub async fn open(address: &Address, options: &ConnectionOptions) -> Result<Self, ClientError> {
        let connect = async {
            let socket = TcpStream::connect((address.host.as_str(), address.port)).await;
            let socket = socket.map_err(Failure::Connect)?;
            socket.set_nodelay(true).map_err(Failure::Connect)?;
            options.dialer.secure(socket, &address.host).await.map_err(Failure::Tls)
        };
        let stream = within(options.timeout, connect)
            .await
            .map_err(|failure| ClientError { address: address.clone(), failure })?;
        let mut connection = Self {
            address: address.clone(),
            client_id: protocol::text(&options.client_id),
            timeout: options.timeout,
            stream,
            reader: FrameReader::new(MAX_RESPONSE),
            outgoing: BytesMut::new(),
            correlation_id: 0,
            unanswered: 0,
            served: Vec::new(),
            level: options.level,
            renewal: None,
        };
        connection.served = connection.call_at(0, &ApiVersionsRequest::default()).await?.api_keys;
        if let Some(login) = &options.dialer.login {
            connection.log_in(login.clone()).await?;
        }
        Ok(connection)
    }

    /// Boxed, because a login is made of requests and a request may need a login first.
    fn log_in(&mut self, login: Arc<Login>) -> BoxFuture<'_, Result<(), ClientError>> {
        Box::pin(async move {
            self.renewal = log_in(self, &login).await?.map(|at| (at, login));
            Ok(())
        })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The APIs that the broker advertises.
    pub fn served(&self) -> &[ApiVersion] {
        &self.served
    }

    /// Changes the timeout of later requests. A broker may delay some for long, such as JoinGroup.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Fixes the sizes of the socket's buffers, which the kernel otherwise adapts to the traffic.
    pub fn set_buffer_sizes(&self, send: Option<usize>, receive: Option<usize>) {
        let socket = socket2::SockRef::from(socket_of(&self.stream));
        // They are hints: the connection works the same if the kernel takes neither.
        let _ = send.map(|bytes| socket.set_send_buffer_size(bytes));
        let _ = receive.map(|bytes| socket.set_recv_buffer_size(bytes));
    }

    /// The newest version of `R` that this side asks for and the broker serves.
    pub fn version_of<R: Request>(&self) -> Result<i16, ClientError> {
        let api = Api::of::<R>();
        let wanted = self.level.map_or(api.client_version, InterBrokerVersion::version_of::<R>);
        (self.served.iter())
            .find(|served| served.api_key == R::KEY && served.min_version <= wanted)
            .map(|served| served.max_version.min(wanted))
            .ok_or_else(|| self.error(Failure::Unsupported(api.name())))
    }

    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response, ClientError> {
        self.call_at(self.version_of::<R>()?, request).await
    }

    pub async fn call_at<R: Request>(
        &mut self,
        version: i16,
        request: &R,
    ) -> Result<R::Response, ClientError> {
        let sent = self.send_at(version, request).await?;
        self.receive(&sent).await
    }

    /// Sends without waiting for the answer. Answers must be received in the order of sending.
    pub async fn send<R: Request>(&mut self, request: &R) -> Result<Sent<R>, ClientError> {
        self.send_at(self.version_of::<R>()?, request).await
    }

    pub async fn send_at<R: Request>(
        &mut self,
        version: i16,
        request: &R,
    ) -> Result<Sent<R>, ClientError> {
        let renews = self.unanswered == 0 && self.login_is_due();
        if let Some((_, login)) = self.renewal.take_if(|_| renews) {
            self.log_in(login).await?;
        }
        let correlation_id =
            if trace::is_on() { trace::next_correlation_id() } else { self.correlation_id };
        self.correlation_id = correlation_id.wrapping_add(1);
        self.outgoing.clear();
        let Self { outgoing, client_id, .. } = self;
        protocol::encode_request(outgoing, version, correlation_id, client_id, request)
            .map_err(|cause| self.error(Failure::Unencodable(Api::of::<R>().name(), cause)))?;
        trace::sending(R::KEY, correlation_id);
        self.write().await?;
        self.unanswered += 1;
        Ok(Sent { version, correlation_id, request: PhantomData })
    }

    /// Says that the broker does not answer this request, as under `acks=0`.
    pub fn expect_no_answer<R>(&mut self, _: Sent<R>) {
        self.unanswered -= 1;
    }

    /// Whether it is time to re-authenticate. That needs a connection with no request in flight, so
    /// a caller that pipelines must let them drain.
    pub fn login_is_due(&self) -> bool {
        self.renewal.as_ref().is_some_and(|(at, _)| *at <= Instant::now())
    }

    /// Waits for the answer to the oldest unanswered request. Cancel-safe.
    pub async fn receive<R: Request>(
        &mut self,
        sent: &Sent<R>,
    ) -> Result<R::Response, ClientError> {
        let frame = self.read().await?;
        self.unanswered -= 1;
        if matches!(R::KEY, FetchRequest::KEY | OffsetForLeaderEpochRequest::KEY) {
            trace::set_cause(Some(Cause::Answer(sent.correlation_id)));
        }
        protocol::decode_response::<R>(frame, sent.version, sent.correlation_id)
            .map_err(|cause| self.error(Failure::Undecodable(Api::of::<R>().name(), cause)))
    }

    /// Waits, with no answer outstanding, until the broker ends the connection. Cancel-safe.
    pub async fn closed(&mut self) -> ClientError {
        loop {
            if let Err(error) = self.reader.read(&mut self.stream).await {
                return self.error(error.into());
            }
        }
    }

    async fn write(&mut self) -> Result<(), ClientError> {
        let write = async {
            self.stream.write_all(&self.outgoing).await?;
            self.stream.flush().await
        };
        let written = within(self.timeout, async { Ok(write.await.map_err(FrameError::Io)?) });
        written.await.map_err(|failure| self.error(failure))
    }

    async fn read(&mut self) -> Result<Bytes, ClientError> {
        let read = within(self.timeout, async { Ok(self.reader.read(&mut self.stream).await?) });
        let frame = read.await.map_err(|failure| self.error(failure))?;
        Ok(if frame.len() < SMALL_RESPONSE { Bytes::copy_from_slice(&frame) } else { frame })
    }

    fn error(&self, failure: Failure) -> ClientError {
        ClientError { address: self.address.clone(), failure }
    }
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    timeout(limit, work).await.map_err(|_| Failure::TimedOut(limit))?
}

/// The part of a login's lifetime after which it is renewed.
const RENEW_AFTER: f64 = 0.8;

/// Logs in with SASL. Returns when to re-authenticate, if the broker requires that.
pub(super) async fn log_in(
    connection: &mut Connection,
    login: &Login,
) -> Result<Option<Instant>, ClientError> {
    let (started, address) = (Instant::now(), connection.address().clone());
    let refused = |reason: String| ClientError {
        address: address.clone(),
        failure: Failure::Refused(reason),
    };
    let name = login.mechanism.name();
    let answer =
        connection.call(&SaslHandshakeRequest::default().with_mechanism(text(name))).await?;
    outcome(answer.error_code).map_err(|code| match code {
        ErrorCode::UnsupportedSaslMechanism => {
            let offered: Vec<&str> = answer.mechanisms.iter().map(|name| name.as_str()).collect();
            refused(format!(
                "the listener offers {}, not {name} (sasl.mechanism)",
                offered.join(", ")
            ))
        }
        _ => refused("the listener takes no SASL login (security.protocol)".to_owned()),
    })?;
    let (mut attempt, mut token) = login.begin();
    loop {
        let request = SaslAuthenticateRequest::default().with_auth_bytes(token.into());
        let answer = connection.call(&request).await?;
        outcome(answer.error_code).map_err(|code| {
            refused(answer.error_message.as_ref().map_or(code.to_string(), ToString::to_string))
        })?;
        match login.step(attempt, &answer.auth_bytes).map_err(|cause| refused(cause.to_string()))? {
            Some(next) => (attempt, token) = next,
            None => {
                let lifetime = u64::try_from(answer.session_lifetime_ms).ok().filter(|&ms| ms > 0);
                let span = lifetime.map(|ms| Duration::from_millis(ms).mul_f64(RENEW_AFTER));
                return Ok(span.and_then(|span| started.checked_add(span)));
            }
        }
    }
}
