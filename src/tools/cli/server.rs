//! Starts a broker or this machine's ZooKeeper, also in the background, and finds and stops them
//! however they were started.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, io};

use anyhow::{Context, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use zurau_broker::signals;
use zurau_wire::config::{Settings, environment, java, properties};

use super::output::say;
use super::usage;
use crate::demo::zookeeper_command;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  zurau server config/server.properties --override broker.id=2")]
pub struct Args {
    /// The broker's settings, as in Kafka's server.properties
    file: PathBuf,
    /// A setting that takes precedence over the file's and the environment's
    #[arg(long = "override", value_name = "NAME=VALUE")]
    overrides: Vec<String>,
    /// Take settings from variables too, such as broker.id from KAFKA_BROKER_ID
    #[arg(long)]
    from_environment: bool,
    /// Run in the background, and log to server.log in LOG_DIR or in the installation's logs/
    #[arg(long)]
    daemon: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut overrides = Vec::new();
    if args.from_environment {
        let mut given = properties::read(&args.file)?;
        given.extend(args.overrides.iter().filter_map(|text| properties::pair(text).ok()));
        let settings = environment::settings(env::vars_os(), &given)?;
        overrides.extend(settings.iter().map(|(name, value)| format!("{name}={value}")));
    }
    overrides.extend_from_slice(&args.overrides);
    if !args.daemon {
        return zurau_broker::server::run(&args.file, &overrides).await;
    }
    // Settings are checked before detaching, so that a mistake shows in the terminal.
    Settings::load(&args.file, &overrides)?;
    let mut broker = Command::new(env::current_exe()?);
    broker.arg("server").arg(&args.file);
    broker.args(args.overrides.iter().flat_map(|setting| ["--override", setting]));
    broker.args(args.from_environment.then_some("--from-environment"));
    start_daemon(broker, "server.log")
}

pub fn stop() -> anyhow::Result<()> {
    let this_binary = env::current_exe()?;
    stop_processes("broker", |binary, arguments| {
        binary == this_binary && usage::as_zurau(arguments).get(1).is_some_and(|it| it == "server")
    })
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  zurau zookeeper-server config/zookeeper.properties")]
pub struct ZookeeperArgs {
    /// ZooKeeper's settings. Java takes its options from KAFKA_OPTS and the like
    file: PathBuf,
    /// Run in the background, and log to zookeeper.log in LOG_DIR or in the installation's logs/
    #[arg(long)]
    daemon: bool,
}

/// Runs this machine's ZooKeeper as Kafka's scripts run the one that Kafka ships.
pub fn run_zookeeper(args: &ZookeeperArgs) -> anyhow::Result<()> {
    properties::read(&args.file)?;
    let default_heap = env::var_os("KAFKA_HEAP_OPTS").is_none().then(|| "-Xmx512m".to_owned());
    let given = default_heap.into_iter().chain(java::script_options());
    let options = given.map(OsString::from).chain([mark()?]);
    let mut java = zookeeper_command(options, &path::absolute(&args.file)?)?;
    if args.daemon {
        return start_daemon(java, "zookeeper.log");
    }
    Err(java.exec()).context("Cannot run java; check that it is installed")
}

pub fn stop_zookeeper() -> anyhow::Result<()> {
    let mark = mark()?;
    stop_processes("ZooKeeper", |_, arguments| arguments.contains(&mark))
}

/// An option that does nothing but tell this installation's servers from other Java processes.
fn mark() -> anyhow::Result<OsString> {
    let mut option = OsString::from("-Dzurau.started.by=");
    option.push(env::current_exe()?);
    Ok(option)
}

/// Leaves `server` running, with its output appended to a file named `log`.
fn start_daemon(mut server: Command, log: &str) -> anyhow::Result<()> {
    let directory = match env::var_os("LOG_DIR").filter(|directory| !directory.is_empty()) {
        Some(directory) => directory.into(),
        None => env::current_exe()?.ancestors().nth(2).unwrap_or(Path::new("/")).join("logs"),
    };
    let path = directory.join(log);
    let output = fs::create_dir_all(&directory)
        .and_then(|()| File::options().create(true).append(true).open(&path))
        .with_context(|| format!("Cannot write {} (LOG_DIR chooses the folder)", path.display()))?;
    // In a group of its own it misses the terminal's Ctrl-C and hang-up.
    server.process_group(0).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
    // As under `nohup`, it also outlives a SIGHUP that is sent to it.
    signals::ignore_hangup();
    let child = server.spawn().with_context(|| format!("Cannot run {:?}", server.get_program()))?;
    say!("Started process {}, which logs to {}", child.id(), path.display());
    Ok(())
}

/// Sends SIGTERM to each process whose binary and arguments `is_ours` accepts, and waits for all.
fn stop_processes(
    kind: &str,
    is_ours: impl Fn(&Path, Vec<OsString>) -> bool,
) -> anyhow::Result<()> {
    let names = fs::read_dir("/proc").context("Cannot list the processes")?.flatten();
    let pids = names.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    let wanted = |pid: &Pid| inspect(*pid).is_ok_and(|(binary, words)| is_ours(&binary, words));
    let mut stopping = Vec::new();
    for pid in pids.filter(wanted) {
        let process = pidfd_open(pid, PidfdFlags::empty())
            .and_then(|process| pidfd_send_signal(&process, Signal::TERM).map(|()| process));
        match process {
            Ok(process) => stopping.push((pid, process)),
            Err(Errno::SRCH) => {}
            Err(error) => return Err(error).context(format!("Cannot stop process {pid}")),
        }
    }
    ensure!(!stopping.is_empty(), "No {kind} of this installation is running");
    for (pid, process) in stopping {
        // A pidfd turns readable once the last thread is gone, and with it every lock and port.
        retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], None))?;
        say!("Stopped the {kind} in process {pid}");
    }
    Ok(())
}

/// Fails for a process that has ended or is another user's.
fn inspect(pid: Pid) -> io::Result<(PathBuf, Vec<OsString>)> {
    let owned = |bytes: &[u8]| OsString::from_vec(bytes.to_vec());
    let link = fs::read_link(format!("/proc/{pid}/exe"))?;
    // The kernel marks the path of a binary that an upgrade has since replaced.
    let marked = link.as_os_str().as_bytes();
    let binary = owned(marked.strip_suffix(b" (deleted)").unwrap_or(marked));
    let line = fs::read(format!("/proc/{pid}/cmdline"))?;
    Ok((binary.into(), line.split(|&byte| byte == 0).map(owned).collect()))
}
