//! Bounds the HTTP listener's connections, which would otherwise take the logs' descriptors.

use std::io;
use std::sync::Arc;

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::log;
use crate::server::limits::on_spare_descriptor;

const MOST_SEATS: u64 = 1024;

/// Connections past the limit wait in the kernel's backlog.
pub struct Door {
    socket: TcpListener,
    seats: Arc<Semaphore>,
}

/// Stands for the peer's address, which axum keeps for as long as the connection.
#[derive(Clone, Debug, Default)]
pub struct Seat {
    _permit: Option<Arc<OwnedSemaphorePermit>>,
}

impl Door {
    pub fn new(socket: TcpListener) -> Self {
        let seats = (*log::DESCRIPTORS / 16).min(MOST_SEATS);
        Self { socket, seats: Arc::new(Semaphore::new(seats as usize)) }
    }
}

impl Listener for Door {
    type Io = TcpStream;
    type Addr = Seat;

    async fn accept(&mut self) -> (TcpStream, Seat) {
        let seat = Seat { _permit: self.seats.clone().acquire_owned().await.ok().map(Arc::new) };
        loop {
            if let Some(stream) = on_spare_descriptor(Listener::accept(&mut self.socket).await.0) {
                return (stream, seat);
            }
        }
    }

    fn local_addr(&self) -> io::Result<Seat> {
        Ok(Seat::default())
    }
}

impl Connected<IncomingStream<'_, Door>> for Seat {
    fn connect_info(stream: IncomingStream<'_, Door>) -> Self {
        stream.remote_addr().clone()
    }
}
