//! Bounds the HTTP listener's connections, which would otherwise take the logs' descriptors.

use std::io;
use std::sync::Arc;

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use zurau_storage::resources::open_files::{self, Holder};

use crate::server::limits::on_low_descriptor;

/// Connections past the limit wait in the kernel's backlog.
pub struct BoundedListener {
    socket: TcpListener,
    slots: Arc<Semaphore>,
}

/// Stands for the peer's address, which axum keeps for as long as the connection.
#[derive(Clone, Debug, Default)]
pub struct Slot {
    _permit: Option<Arc<OwnedSemaphorePermit>>,
}

impl BoundedListener {
    pub fn new(socket: TcpListener) -> Self {
        Self { socket, slots: Arc::new(Semaphore::new(open_files::most_http_connections())) }
    }
}

impl Listener for BoundedListener {
    type Io = TcpStream;
    type Addr = Slot;

    async fn accept(&mut self) -> (TcpStream, Slot) {
        let slot = Slot { _permit: self.slots.clone().acquire_owned().await.ok().map(Arc::new) };
        loop {
            let stream = on_low_descriptor(Listener::accept(&mut self.socket).await.0);
            if let Some(stream) = stream.filter(|stream| Holder::Client.may_keep(stream)) {
                return (stream, slot);
            }
        }
    }

    fn local_addr(&self) -> io::Result<Slot> {
        Ok(Slot::default())
    }
}

impl Connected<IncomingStream<'_, BoundedListener>> for Slot {
    fn connect_info(stream: IncomingStream<'_, BoundedListener>) -> Self {
        stream.remote_addr().clone()
    }
}
