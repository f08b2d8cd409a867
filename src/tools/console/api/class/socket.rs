//! The socket that faces the students' network, and the bounds on its connections.
//!
//! It is served by a thread of its own. So no number of requests from students can keep the
//! threads of the lesson and of the teacher's page busy.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, thread};

use anyhow::Context;
use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

const MOST_CONNECTIONS: u64 = 4096;
/// One address may hold this share of them. A whole class may be behind one router.
const SHARE_OF_AN_ADDRESS: usize = 4;
/// How long a connection may go without a whole request head, or leave its answer unread.
const SILENCE: Duration = Duration::from_secs(20);
const LONGEST_HEAD: usize = 16 << 10;
/// A class opens the page all at once.
const BACKLOG: u32 = 1024;

/// A port that is held, but not yet served.
pub struct ClassSocket {
    socket: std::net::TcpListener,
    address: SocketAddr,
}

impl ClassSocket {
    /// Takes any free port if the wanted one is busy.
    pub fn bind(wanted: SocketAddr) -> anyhow::Result<Self> {
        let bind = |address| {
            let socket = TcpSocket::new_v4()?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = socket.listen(BACKLOG)?.into_std()?;
            io::Result::Ok(Self { address: socket.local_addr()?, socket })
        };
        let address = wanted.ip();
        (bind(wanted).or_else(|_| bind((address, 0).into())))
            .with_context(|| format!("Cannot listen on {address} (choose with --class-address)"))
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until the result is dropped.
    pub(super) fn serve(self, routes: Router) -> io::Result<oneshot::Sender<()>> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let socket = {
            let _inside = runtime.enter();
            TcpListener::from_std(self.socket)?
        };
        let (serving, dropped) = oneshot::channel();
        thread::spawn(move || {
            runtime.spawn(accept(socket, routes));
            let _ = runtime.block_on(dropped);
        });
        Ok(serving)
    }
}

/// Half of the process's descriptors stay for the relays and the teacher.
fn most_connections() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (limit / 2).min(MOST_CONNECTIONS) as usize
}

async fn accept(mut socket: TcpListener, routes: Router) {
    let (most, mut connections) = (most_connections(), JoinSet::new());
    // Each connection holds a reference that counts it for its address.
    let mut by_address: HashMap<IpAddr, Weak<()>> = HashMap::new();
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(SILENCE).max_buf_size(LONGEST_HEAD);
    loop {
        let (stream, peer) = Listener::accept(&mut socket).await;
        while connections.try_join_next().is_some() {}
        by_address.retain(|_, count| count.strong_count() > 0);
        let counted = by_address.get(&peer.ip()).and_then(Weak::upgrade).unwrap_or_default();
        if connections.len() >= most || Arc::strong_count(&counted) > most / SHARE_OF_AN_ADDRESS {
            continue;
        }
        by_address.insert(peer.ip(), Arc::downgrade(&counted));
        let _ = stream.set_nodelay(true);
        let _ = sockopt::set_tcp_user_timeout(&stream, SILENCE.as_millis() as u32);
        let service = TowerToHyperService::new(routes.clone());
        let connection = http.serve_connection(TokioIo::new(stream), service);
        connections.spawn(async move {
            let _counted = counted;
            let _ = connection.await;
        });
    }
}
