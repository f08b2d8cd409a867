//! A TCP proxy that delivers every byte later by the same time, however many are on their way.
//!
//! The demo's relays do that too, but by tokio's timer, whose millisecond is too coarse here.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use zurau_wire::ids::Address;

/// The time that all lines made from it add to a round trip.
#[derive(Clone, Default)]
pub struct RoundTrip(Arc<Mutex<Duration>>);

/// Takes no more connections once it is dropped.
pub struct DelayLine {
    pub address: Address,
    listener: TcpListener,
}

impl RoundTrip {
    /// Applies to open connections too.
    pub fn set(&self, time: Duration) {
        *self.0.lock().expect("no holder panics") = time;
    }

    pub fn line_to(&self, target: &Address) -> Result<DelayLine> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?.to_string().parse()?;
        let (accepting, target, this) = (listener.try_clone()?, target.to_string(), self.clone());
        thread::spawn(move || {
            while let Ok((near, _)) = accepting.accept() {
                // A failure closes the connection, which is how its client learns of it.
                let _ = TcpStream::connect(&target).and_then(|far| {
                    this.carry(near.try_clone()?, far.try_clone()?)?;
                    this.carry(far, near)
                });
            }
        });
        Ok(DelayLine { address, listener })
    }

    /// Carries one direction until either end closes. The protocol bounds what is on its way.
    fn carry(&self, mut from: TcpStream, mut to: TcpStream) -> io::Result<()> {
        to.set_nodelay(true)?;
        let ((sender, on_their_way), this) = (mpsc::channel(), self.clone());
        thread::spawn(move || {
            let mut buffer = vec![0; 1 << 20];
            while let Ok(read @ 1..) = from.read(&mut buffer) {
                let due = Instant::now() + *this.0.lock().expect("no holder panics") / 2;
                if sender.send((due, buffer[..read].to_vec())).is_err() {
                    break;
                }
            }
        });
        thread::spawn(move || {
            let _ = on_their_way.iter().try_for_each(|(due, bytes)| {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                to.write_all(&bytes)
            });
            to.shutdown(Shutdown::Both)
        });
        Ok(())
    }
}

impl Drop for DelayLine {
    fn drop(&mut self) {
        // This makes the waiting `accept` fail.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}
