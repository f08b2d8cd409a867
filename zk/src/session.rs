//! Keeps a ZooKeeper session open, on its own thread so that load cannot make it expire.
//!
//! A session is connected, disconnected or ended. After a disconnect the client library reconnects,
//! and requests wait until the new server has passed the rollback check in `history.rs`. When the
//! library gives a session up, the thread resumes it if the ensemble still holds it, and otherwise
//! opens a new one. Watches are lost in both cases, so the session number rises, and handles tied
//! to the old number fail.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};
use zookeeper_client::{Client, CreateMode, Error as ClientError, SessionInfo, SessionState};

use crate::connect::Connector;
use crate::fence::Fence;
use crate::history::History;
use crate::json::UnknownStateFields;
use crate::mirror::Announcements;
use crate::protection::access_list;
use crate::{Error, Options, Result};

const RETRY_PAUSE: Duration = Duration::from_millis(200);
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// How long a first connect may take before the log says what is being waited for.
const SLOW_CONNECT: Duration = Duration::from_millis(500);
/// How often a ZooKeeper that holds the wrong data is looked at again.
const MISMATCH_PAUSE: Duration = Duration::from_millis(500);
const CLOSE_DEADLINE: Duration = Duration::from_secs(2);
/// Some requests break the connection themselves, so none is repeated for ever.
const ATTEMPTS: usize = 8;

/// A connection to the ensemble that outlives its sessions. Cheap to clone.
///
/// Requests are repeated across reconnects. While there is no session they wait for one session
/// timeout and then fail as [`Error::Unreachable`].
#[derive(Clone, Debug)]
pub struct Zookeeper {
    pub(crate) options: Arc<Options>,
    /// The sender is dropped once the session has been closed.
    current: watch::Receiver<Option<Session>>,
    closing: watch::Sender<bool>,
    /// The only session that this handle may use.
    pub(crate) tied_to: Option<u64>,
    /// What must still be true for a write of this handle to take effect.
    pub(crate) fence: Fence,
    pub(crate) shared: Arc<Shared>,
}

/// What all handles of one connection know.
#[derive(Debug, Default)]
pub(crate) struct Shared {
    /// A multi-read has failed, as it does before ZooKeeper 3.6.
    pub lacks_multi_reads: AtomicBool,
    /// The same for a persistent watch.
    pub lacks_persistent_watches: AtomicBool,
    /// The number of the session in which the broker last registered, or 0.
    pub registered_in: AtomicU64,
    /// The broker epoch of that registration, or 0.
    pub broker_epoch: AtomicI64,
    pub history: History,
    pub announcements: Announcements,
    pub unknown_state_fields: UnknownStateFields,
}

#[derive(Debug)]
struct Session {
    /// Rises whenever watches are lost.
    number: u64,
    client: Client,
    /// Numbers the TCP connections of all sessions. `None` from a disconnect until the server that
    /// the library reconnects to has been checked against the broker's [`History`].
    connection: Option<u64>,
}

impl Session {
    fn is_alive(&self) -> bool {
        !self.client.state().is_terminated()
    }
}

impl Zookeeper {
    pub async fn connect(options: Options) -> Result<Self> {
        let options = Arc::new(options);
        let (publisher, current) = watch::channel(None);
        let (closing, close_requested) = watch::channel(false);
        let (connected, first_outcome) = oneshot::channel();
        let shared = Arc::<Shared>::default();
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        if options.tls.is_some() {
            runtime.enable_io();
        }
        let runtime =
            runtime.enable_time().build().map_err(|cause| options.tunnel_error(&cause))?;
        let for_thread = (options.clone(), shared.clone());
        let keep = async move {
            let (options, shared) = for_thread;
            match Connector::new(options.clone()) {
                Ok(connector) => {
                    let thread = SessionThread { options, shared, connector, publisher };
                    thread.run(connected, close_requested).await;
                }
                Err(error) => drop(connected.send(Err(error))),
            }
        };
        std::thread::Builder::new()
            .name("zookeeper".to_owned())
            .spawn(move || runtime.block_on(keep))
            .expect("the system can start a thread");
        first_outcome.await.map_err(|_| Error::Closed)??;
        let fence = Fence::default();
        Self { options, current, closing, tied_to: None, fence, shared }.resolve_protection().await
    }

    /// Ends the session, so that its ephemeral znodes go at once. Gives up after two seconds.
    pub async fn close(&self) {
        self.closing.send_replace(true);
        let mut current = self.current.clone();
        // The wait ends when the session's thread does, or at the deadline.
        let _ = timeout(CLOSE_DEADLINE, current.wait_for(|_| false)).await;
    }

    /// Waits as long as it takes for a session, and returns a handle that fails as
    /// [`Error::SessionEnded`] once that session is over. Ephemeral znodes and watches need this.
    pub async fn session(&self) -> Result<Self> {
        let mut current = self.current.clone();
        let session = current.wait_for(|session| session.as_ref().is_some_and(Session::is_alive));
        let tied_to = session.await.map_err(|_| Error::Closed)?.as_ref().map(|it| it.number);
        Ok(Self { tied_to, ..self.clone() })
    }

    /// The timeout that the server granted, which may differ from the one asked for.
    pub async fn session_timeout(&self) -> Result<Duration> {
        Ok(self.client().await?.session_timeout())
    }

    /// Whether a request would be sent now. A server without a quorum drops its clients at once.
    pub fn is_connected(&self) -> bool {
        self.current.borrow().as_ref().is_some_and(|it| it.is_alive() && it.connection.is_some())
    }

    pub(crate) async fn client(&self) -> Result<Client> {
        Ok(self.connection().await?.0)
    }

    /// The client and the number of its connection, once that connection has been checked.
    async fn connection(&self) -> Result<(Client, u64)> {
        let mut current = self.current.clone();
        loop {
            let has_session = match &*current.borrow_and_update() {
                Some(session)
                    if session.is_alive() && self.tied_to.is_none_or(|it| it == session.number) =>
                {
                    if let Some(connection) = session.connection {
                        return Ok((session.client.clone(), connection));
                    }
                    true
                }
                _ if self.tied_to.is_some() => return Err(Error::SessionEnded),
                _ => self.mismatch().map(Error::Mismatch).map_or(Ok(false), Err)?,
            };
            // A session that cannot reconnect ends by itself, so that wait needs no deadline.
            let waited = self.options.session_timeout;
            let changed = timeout(waited, current.changed()).await;
            match changed {
                Ok(changed) => changed.map_err(|_| Error::Closed)?,
                Err(_) if has_session => {}
                Err(_) => return Err(self.options.unreachable(waited)),
            }
        }
    }

    /// Runs a request that is safe to repeat until ZooKeeper has answered it.
    pub(crate) async fn request<T, F>(&self, mut send: impl FnMut(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, ClientError>>,
    {
        let mut attempt = 1;
        loop {
            let (client, connection) = self.connection().await?;
            let mut answer = send(client).await;
            // The library keeps a request queued across a reconnect, so the answer may come from a
            // server that has not been checked.
            let current = self.current.borrow().as_ref().and_then(|session| session.connection);
            if current != Some(connection) {
                answer = Err(ClientError::ConnectionLoss);
            }
            match answer {
                Err(error) if went_unanswered(&error) && attempt < ATTEMPTS => attempt += 1,
                answer => return Ok(answer?),
            }
        }
    }
}

/// Whether the request may or may not have taken effect.
fn went_unanswered(error: &ClientError) -> bool {
    use ClientError::*;
    matches!(
        error,
        ConnectionLoss
            | Custom(_)
            | UnexpectedError(_)
            | SessionExpired
            | SessionMoved
            | AuthFailed
            | ClientClosed
    )
}

/// The session's thread.
struct SessionThread {
    options: Arc<Options>,
    shared: Arc<Shared>,
    connector: Connector,
    publisher: watch::Sender<Option<Session>>,
}

impl SessionThread {
    async fn run(self, connected: oneshot::Sender<Result<()>>, mut closing: watch::Receiver<bool>) {
        tokio::select! {
            () = self.keep_open(connected) => {}
            () = self.connector.serve_tunnels() => {}
            // Dropping every handle closes the session too.
            _ = closing.wait_for(|&closing| closing) => {}
        }
        let Some(Session { client, .. }) = self.publisher.send_replace(None) else { return };
        let mut states = client.state_watcher();
        // The library closes the session when the last clone of the client is dropped.
        drop(client);
        let closed = async {
            while !states.state().is_terminated() {
                states.changed().await;
            }
        };
        let _ = timeout(CLOSE_DEADLINE, closed).await;
    }

    async fn keep_open(&self, connected: oneshot::Sender<Result<()>>) {
        let first = self.open_first().await;
        let outcome = first.as_ref().map(drop).map_err(Error::clone);
        // Nobody listens if the caller gave up, and then `run` ends too.
        let _ = connected.send(outcome);
        let Ok(mut client) = first else { return };
        let mut connections = 0;
        for number in 1.. {
            let previous = client.session().clone();
            self.publish(number, client, &mut connections).await;
            self.publisher.send_replace(None);
            tracing::warn!("Lost the session with ZooKeeper at {}", self.options.connect);
            client = loop {
                match self.reopen(&previous).await {
                    Ok(client) => match self.shared.history.check(&client, &self.options).await {
                        Ok(()) => break client,
                        // Dropping the client closes its session, and any registration with it.
                        Err(Error::Mismatch(_)) => drop(client),
                        Err(error) => tracing::warn!("Cannot check the new session: {error}"),
                    },
                    Err(error) => {
                        tracing::warn!("Cannot open a new session: {error}");
                        sleep(self.options.session_timeout).await;
                    }
                }
                sleep(MISMATCH_PAUSE).await;
            };
            tracing::info!("Connected to ZooKeeper at {} again", self.options.connect);
        }
    }

    /// Lets the handles use a session until it ends, or reconnects to a server with other data.
    async fn publish(&self, number: u64, client: Client, connections: &mut u64) {
        let mut states = client.state_watcher();
        let publish = |connection| {
            self.publisher.send_replace(Some(Session {
                number,
                client: client.clone(),
                connection,
            }))
        };
        while !states.state().is_terminated() {
            if states.state() != SessionState::Disconnected {
                *connections += 1;
                publish(Some(*connections));
                states.changed().await;
            }
            publish(None);
            while states.state() == SessionState::Disconnected {
                states.changed().await;
            }
            loop {
                match self.shared.history.check(&client, &self.options).await {
                    Ok(()) => break,
                    Err(Error::Request(error))
                        if went_unanswered(&error) && !states.state().is_terminated() => {}
                    Err(_) => return,
                }
            }
        }
    }

    async fn open_first(&self) -> Result<Client> {
        let Options { connect, connection_timeout: limit, .. } = &*self.options;
        let give_up = async {
            let deadline = sleep(*limit);
            sleep(SLOW_CONNECT.min(*limit)).await;
            tracing::info!("Waiting up to {} ms for ZooKeeper at {connect}", limit.as_millis());
            deadline.await;
        };
        tokio::select! {
            client = self.open() => client,
            () = give_up => {
                Err(self.connector.tls_failure().unwrap_or(self.options.unreachable(*limit)))
            }
        }
    }

    /// Tries the hosts until one grants a new session.
    async fn open(&self) -> Result<Client> {
        loop {
            match self.try_hosts(None).await {
                Err(Error::Request(ClientError::BadArguments(reason))) => {
                    return Err(self.options.invalid(reason));
                }
                Err(Error::Request(ClientError::AuthFailed)) => {
                    return Err(Error::LoginRefused(self.options.connect.clone()));
                }
                Err(Error::Request(_)) => sleep(RECONNECT_PAUSE).await,
                settled => return settled,
            }
        }
    }

    /// The library gives a session up after a long silence, but an ensemble that was down all that
    /// time still honours it. Resuming it keeps the broker registered.
    ///
    /// Each attempt to resume renews the session on the server, even if the response is lost. So a
    /// new session is opened first, to prove that responses arrive. Otherwise a broker that can
    /// send but not receive would hold `/controller` for ever.
    async fn reopen(&self, previous: &SessionInfo) -> Result<Client> {
        loop {
            let fresh = self.open().await?;
            match self.try_hosts(Some(previous)).await {
                Err(Error::Request(ClientError::SessionExpired | ClientError::AuthFailed)) => {
                    return Ok(fresh);
                }
                Err(Error::Request(_)) => sleep(RECONNECT_PAUSE).await,
                settled => return settled,
            }
        }
    }

    async fn try_hosts(&self, resumed: Option<&SessionInfo>) -> Result<Client> {
        let (client, chroot) = (self.connector.connect(resumed).await?, self.options.chroot());
        if chroot.is_empty() {
            return Ok(client);
        }
        if client.check_stat(chroot).await?.is_none() {
            if !self.options.create_chroot {
                return Err(Error::NoChroot(chroot.to_owned()));
            }
            let access = access_list(self.options.login.as_ref(), chroot);
            let made = client.mkdir(chroot, &CreateMode::Persistent.with_acls(access)).await;
            made.map_err(|cause| Error::refused(chroot, cause))?;
        }
        client.chroot(chroot.to_owned()).map_err(|_| self.options.invalid("invalid chroot"))
    }
}

/// Repeats an attempt until it succeeds. `None` once the connection has been closed for good.
pub async fn retry_until_closed<T, F>(purpose: &str, attempt: impl Fn() -> F) -> Option<T>
where
    F: Future<Output = Result<T>>,
{
    loop {
        match attempt().await {
            Ok(outcome) => return Some(outcome),
            Err(Error::Closed) => return None,
            Err(error) => tracing::warn!("cannot {purpose} yet: {error}"),
        }
        sleep(RETRY_PAUSE).await;
    }
}
