//! TLS to one host of the ensemble.
//!
//! `zookeeper-client` opens its own sockets, and its own TLS refuses many certificates that Java
//! accepts. So it connects to a loopback port of this process, which passes the bytes on under TLS.
//! Whoever uses that port acts with our certificate, so it serves this process's sockets only.

use std::fmt::Debug;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io};

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::Error;

const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// The client's side of a TLS handshake with ZooKeeper.
pub trait Tls: Debug + Send + Sync {
    fn secure<'a>(
        &'a self,
        socket: TcpStream,
        host: &'a str,
    ) -> BoxFuture<'a, io::Result<Box<dyn Stream>>>;
}

pub(crate) struct Tunnel {
    pub local_address: SocketAddr,
    listener: TcpListener,
    host: String,
    port: u16,
    tls: Arc<dyn Tls>,
    /// The time after which the library has surely given a connection up.
    io_timeout: Duration,
    /// Each connection begins with the next of the host's addresses.
    connections: AtomicUsize,
    failure: Mutex<Option<Error>>,
}

impl Tunnel {
    pub fn new(
        host: &str,
        port: u16,
        tls: Arc<dyn Tls>,
        io_timeout: Duration,
    ) -> io::Result<Arc<Self>> {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let (local_address, listener) = (listener.local_addr()?, TcpListener::from_std(listener)?);
        let (host, connections, failure) = (host.to_owned(), 0.into(), Mutex::default());
        Ok(Arc::new(Self {
            local_address,
            listener,
            host,
            port,
            tls,
            io_timeout,
            connections,
            failure,
        }))
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure.lock().expect("nothing panics under this lock").clone()
    }

    pub async fn serve(self: &Arc<Self>) {
        loop {
            let Ok((local, SocketAddr::V4(peer))) = self.listener.accept().await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let local_address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, self.local_address.port());
            match spawn_blocking(move || is_own_socket(peer, local_address)).await {
                Ok(Ok(true)) => drop(tokio::spawn(self.clone().forward(local))),
                Ok(Err(cause)) => self.report(format!("cannot read /proc/self: {cause}")),
                Ok(Ok(false)) | Err(_) => {}
            }
        }
    }

    /// Forwards one connection. Returning closes it, which makes the library retry or try another
    /// host.
    async fn forward(self: Arc<Self>, mut local: TcpStream) {
        let Ok(Ok(socket)) = timeout(self.io_timeout, self.dial()).await else { return };
        // Requests and answers are small, and must not wait for more to send.
        let _ = (local.set_nodelay(true), socket.set_nodelay(true));
        let mut remote = match timeout(self.io_timeout, self.tls.secure(socket, &self.host)).await {
            Ok(Ok(remote)) => remote,
            Ok(Err(cause)) => return self.report(cause.to_string()),
            Err(_) => return,
        };
        let mut copy = std::pin::pin!(copy_bidirectional(&mut local, &mut remote));
        // Under TLS 1.3 a server refuses the client's certificate only after the handshake.
        match timeout(self.io_timeout, &mut copy).await {
            Ok(Err(cause)) if cause.raw_os_error().is_none() => self.report(cause.to_string()),
            Ok(_) => {}
            Err(_) => {
                *self.failure.lock().expect("nothing panics under this lock") = None;
                let _ = copy.await;
            }
        }
    }

    async fn dial(&self) -> io::Result<TcpStream> {
        let mut addresses: Vec<_> = lookup_host((&*self.host, self.port)).await?.collect();
        // A name server may rotate its answers, which could cancel out the rotation below.
        addresses.sort_by(|a, b| b.cmp(a));
        let turn = self.connections.fetch_add(1, Ordering::Relaxed);
        let first = turn.checked_rem(addresses.len()).unwrap_or(0);
        addresses.rotate_left(first);
        TcpStream::connect(&addresses[..]).await
    }

    /// Logs a failure unless it repeats the last one.
    fn report(&self, reason: String) {
        let failure = Error::Tls { server: format!("{}:{}", self.host, self.port), reason };
        let mut last = self.failure.lock().expect("nothing panics under this lock");
        if last.replace(failure.clone()).as_ref() != Some(&failure) {
            tracing::warn!("{failure}");
        }
    }
}

/// Whether this process holds the socket that connects `from` to `to`. The kernel's table of TCP
/// sockets gives its inode, and the process's open files link to the inodes of its own.
fn is_own_socket(from: SocketAddrV4, to: SocketAddrV4) -> io::Result<bool> {
    let ends = [from, to]
        .map(|end| format!("{:08X}:{:04X}", u32::from_ne_bytes(end.ip().octets()), end.port()));
    let table = fs::read_to_string("/proc/self/net/tcp")?;
    let link = table.lines().find_map(|row| match row.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, remote, _, _, _, _, _, _, inode, ..] if ends == [local, remote] => {
            Some(format!("socket:[{inode}]"))
        }
        _ => None,
    });
    let Some(link) = link else { return Ok(false) };
    let mut files = fs::read_dir("/proc/self/fd")?.flatten();
    Ok(files.any(|file| fs::read_link(file.path()).is_ok_and(|it| it.as_os_str() == &*link)))
}
