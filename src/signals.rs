//! Ctrl-C and SIGTERM, caught so that a command can finish what it has begun.

use std::io;

use rustix::process;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct StopSignals {
    interrupt: Signal,
    terminate: Signal,
}

impl StopSignals {
    pub fn install() -> io::Result<Self> {
        // A write past `ulimit -f` raises SIGXFSZ, which would end the process without a word.
        // With a handler, which tokio never removes, the write fails and names its file instead.
        let _ = signal(SignalKind::from_raw(process::Signal::XFSZ.as_raw()))?;
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    /// Gives the name of the next one.
    pub async fn received(&mut self) -> &'static str {
        tokio::select! {
            _ = self.interrupt.recv() => "SIGINT",
            _ = self.terminate.recv() => "SIGTERM",
        }
    }
}
