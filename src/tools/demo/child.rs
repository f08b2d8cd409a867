//! A server process that can be started again and again and never outlives its launcher, and the
//! port that is held for it meanwhile.

use std::fmt;
use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{self, Pid, Signal};
use tokio::net::TcpSocket;
use tokio::process::Command;
use tokio::time::timeout;
use zurau_wire::ids::Address;

use super::LaunchError;

const START_DEADLINE: Duration = Duration::from_secs(90);
const STOP_DEADLINE: Duration = Duration::from_secs(30);

pub struct Child {
    name: String,
    command: Command,
    log: PathBuf,
    running: Option<tokio::process::Child>,
}

/// The end of a process.
pub struct Exit {
    name: String,
    status: ExitStatus,
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}'s process has ended ({})", self.name, self.status)
    }
}

impl Child {
    /// Starts nothing yet. Both output streams will be appended to `log`.
    pub(super) fn new(name: String, mut command: Command, log: PathBuf) -> Self {
        // In its own process group the child gets no Ctrl-C, so the demo controls the shutdown
        // order.
        command.process_group(0).stdin(Stdio::null()).kill_on_drop(true);
        die_with_this_process(&mut command);
        Self { name, command, log, running: None }
    }

    /// Starts the process, without waiting until it is ready.
    ///
    /// The kernel kills it when the calling thread ends, so do not call from `spawn_blocking`.
    pub fn spawn(&mut self) -> Result<(), LaunchError> {
        let open_log = || {
            let log = File::options().create(true).append(true).open(&self.log);
            log.map_err(LaunchError::at(&self.log))
        };
        let spawned = self.command.stdout(open_log()?).stderr(open_log()?).spawn();
        let program = self.command.as_std().get_program().into();
        self.running = Some(spawned.map_err(|cause| LaunchError::Spawn { program, cause })?);
        Ok(())
    }

    /// Waits for `ready`, unless the process ends first or takes too long.
    pub(super) async fn until<T>(
        &mut self,
        ready: impl Future<Output = T>,
    ) -> Result<T, LaunchError> {
        let (name, log) = (self.name.clone(), self.log.clone());
        tokio::select! {
            ready = timeout(START_DEADLINE, ready) => {
                ready.map_err(|_| LaunchError::TooSlow { name, log })
            }
            exit = self.exit() => {
                let output = fs::read_to_string(&log).unwrap_or_default();
                let last_line = output.lines().last().map_or(exit.to_string(), str::to_owned);
                Err(LaunchError::Ended { name, last_line, log })
            }
        }
    }

    pub fn pid(&self) -> Option<u32> {
        self.running.as_ref()?.id()
    }

    /// Waits until the running process ends; for ever if none runs. Cancel-safe.
    pub async fn exit(&mut self) -> Exit {
        let Some(running) = &mut self.running else { return std::future::pending().await };
        let status = running.wait().await.expect("nobody else reaps our child");
        self.running = None;
        Exit { name: self.name.clone(), status }
    }

    /// Asks for a clean stop, also of a frozen process, and kills it if that takes too long.
    pub async fn stop(&mut self) {
        self.signal(Signal::TERM);
        self.signal(Signal::CONT);
        if self.running.is_some() && timeout(STOP_DEADLINE, self.exit()).await.is_err() {
            self.kill().await;
        }
    }

    pub async fn kill(&mut self) {
        self.signal(Signal::KILL);
        if self.running.is_some() {
            self.exit().await;
        }
    }

    pub(super) fn signal(&self, signal: Signal) {
        if let Some(pid) = self.pid().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
            // A child that has not been reaped can always be signalled.
            let _ = process::kill_process(pid, signal);
        }
    }
}

/// Has the kernel kill the child even if this process gets no chance to, as after `kill -9`.
#[allow(unsafe_code)]
fn die_with_this_process(command: &mut Command) {
    let parent = process::getpid();
    let ask_kernel = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let asked_in_time = process::getppid() == Some(parent);
        if asked_in_time { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
    };
    // SAFETY: between fork and exec the closure makes two system calls, and neither allocates
    // nor locks.
    unsafe { command.pre_exec(ask_kernel) };
}

/// A socket that is bound but does not listen: the kernel gives its port to nobody else, yet a
/// server that sets `SO_REUSEADDR` can listen there.
pub struct Reservation {
    pub address: Address,
    _socket: TcpSocket,
}

impl Reservation {
    /// A port on the loopback. Port 0 is any free one.
    pub fn new(port: u16) -> Result<Self, LaunchError> {
        Self::on(Ipv4Addr::LOCALHOST.into(), port)
    }

    pub fn on(interface: IpAddr, port: u16) -> Result<Self, LaunchError> {
        let reserve = || {
            let socket =
                if interface.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(SocketAddr::from((interface, port)))?;
            let bound = socket.local_addr()?;
            let address = Address { host: bound.ip().to_string(), port: bound.port() };
            Ok(Self { address, _socket: socket })
        };
        reserve().map_err(|cause| LaunchError::Port(port, cause))
    }
}
