//! SIGINT, SIGTERM and SIGHUP, caught so that a command can finish what it has begun.

use std::io;
use std::sync::LazyLock;

use rustix::process;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// A process that was started with SIGHUP ignored, as by `nohup`, goes on ignoring it.
static HANGUP_WAS_IGNORED: LazyLock<bool> = LazyLock::new(ignore_hangup);

pub struct StopSignals {
    interrupt: Signal,
    terminate: Signal,
    hangup: Option<Signal>,
}

impl StopSignals {
    pub fn install() -> io::Result<Self> {
        // A write past `ulimit -f` raises SIGXFSZ, which would end the process without a word.
        // With a handler, which tokio never removes, the write fails and names its file instead.
        let _ = signal(SignalKind::from_raw(process::Signal::XFSZ.as_raw()))?;
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: (!*HANGUP_WAS_IGNORED).then(|| signal(SignalKind::hangup())).transpose()?,
        })
    }

    /// Gives the name of the next one. SIGHUP counts only as the first: a closing terminal sends
    /// it twice, which is no request to hurry.
    pub async fn received(&mut self) -> &'static str {
        let name = tokio::select! {
            _ = self.interrupt.recv() => "SIGINT",
            _ = self.terminate.recv() => "SIGTERM",
            Some(()) = async { self.hangup.as_mut()?.recv().await } => "SIGHUP",
        };
        self.hangup = None;
        name
    }
}

/// Makes this process, and the programs that it starts, ignore SIGHUP. Says whether it did before.
#[expect(unsafe_code)]
pub fn ignore_hangup() -> bool {
    // SAFETY: `SIG_IGN` installs no code of ours, so nothing runs in a signal handler.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) == libc::SIG_IGN }
}
