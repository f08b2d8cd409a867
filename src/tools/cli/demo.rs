//! `zurau demo`: a cluster on this machine, with its console, narrated until it is interrupted.

use std::fmt::Display;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use anyhow::Context;
use itertools::Itertools;
use serde_json::json;
use zurau_broker::signals::StopSignals;

use super::class::{self, ClassArgs};
use super::console::{DEFAULT_PORT, Links, Serving};
use super::fault::{self, FaultArgs};
use super::output::{ignore_closed_pipe, say, shell_word};
use crate::console::lessons::Lesson;
use crate::console::{
    Class, ClassSocket, Classroom, Lane, Language, Listener, Login, Logins, Observer,
};
use crate::demo::remote::{self, FaultSocket};
use crate::demo::{ClassListener, KAFKA_PORT, LaunchError, LocalCluster, MOST_BROKERS, Plan};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  zurau demo --brokers 5 --port 0 --dir ./cluster\n  \
                        zurau demo --class\n  \
                        zurau demo kill 2")]
pub struct Args {
    #[command(flatten)]
    fault: FaultArgs,
    /// How many brokers to start
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(MOST_BROKERS)))]
    brokers: u16,
    /// Keep settings, logs and data here, and take over what an earlier demo left
    /// [default: a temporary directory, removed at the end]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Broker 1's port, which the others follow; 0 picks free ports for everything
    #[arg(long, value_name = "FIRST", default_value_t = KAFKA_PORT)]
    port: u16,
    /// Use this running ZooKeeper, as HOST:PORT[/CHROOT], instead of starting one
    #[arg(long, value_name = "CONNECT")]
    zookeeper: Option<String>,
    /// Start three ZooKeeper servers instead of one
    #[arg(long, conflicts_with = "zookeeper")]
    ensemble: bool,
    /// Offer this lesson file in the console too; may be repeated
    #[arg(long = "lesson", value_name = "PATH")]
    lessons: Vec<PathBuf>,
    #[command(flatten)]
    class: ClassArgs,
    #[command(flatten)]
    serving: Serving,
    /// The language of what is printed [default: that of the locale]
    #[arg(long, value_enum, default_value_t = Language::of_locale(), hide_default_value = true)]
    pub lang: Language,
}

/// The ports that are taken before the cluster starts, so that a busy one is reported at once.
struct Sockets {
    console: Listener,
    class: Option<(Logins, ClassSocket)>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    if let Some(request) = args.fault.request() {
        return fault::send(request, args.dir.as_deref(), args.lang).await;
    }
    let lessons = Lesson::from_files(&args.lessons)?;
    let class_address = args.class.address()?;
    let login = || if class_address.is_some() { Login::by_link() } else { Login::Open };
    let bind = |port| args.serving.bind(port, login());
    let listener = match bind(if args.port == 0 { 0 } else { DEFAULT_PORT }).await {
        Err(_) if args.serving.listen.is_none() => bind(0).await?,
        bound => bound?,
    };
    let temporary = args.dir.is_none();
    let mut plan = Plan {
        brokers: args.brokers,
        first_port: args.port,
        zookeeper: args.zookeeper,
        ensemble: args.ensemble,
        ..Plan::new(args.dir.unwrap_or_else(remote::fresh_entry))?
    };
    let mut class = None;
    if let Some(address) = class_address {
        let logins = Logins::generate();
        plan.settings += &logins.broker_settings();
        plan.class_listener =
            Some(ClassListener { bind: address.into(), host: address.to_string() });
        class = Some((logins, ClassSocket::bind((address, listener.port()).into())?));
    }
    let directory = &plan.directory;
    if temporary {
        // Under --class it holds every student's password.
        let private = DirBuilder::new().recursive(true).mode(0o700).create(directory);
        private.map_err(|cause| LaunchError::File { path: directory.clone(), cause })?;
    }
    let sockets = Sockets { console: listener, class };
    let outcome = ignore_closed_pipe(show(&plan, &lessons, sockets, args.lang).await);
    if temporary && outcome.as_ref().is_err_and(|error| error.is::<LaunchError>()) {
        // This removes only an empty directory. One with logs stays, because the error names them.
        let _ = fs::remove_dir(directory);
    } else if temporary {
        fs::remove_dir_all(directory).with_context(|| format!("Cannot remove {directory:?}"))?;
    }
    outcome
}

async fn show(
    plan: &Plan,
    lessons: &[Arc<Lesson>],
    sockets: Sockets,
    language: Language,
) -> anyhow::Result<()> {
    let mut stop = StopSignals::install()?;
    say!("{}", language.phrase("starting", json!({"directory": plan.directory.to_string_lossy()})));
    let mut cluster = tokio::select! {
        biased;
        started = LocalCluster::start(plan) => started?,
        _ = stop.received() => return Ok(()),
    };
    let serving = serve_until_failure(&mut cluster, &plan.directory, lessons, sockets, language);
    let outcome = tokio::select! {
        failure = serving => failure,
        _ = stop.received() => {
            // The signal may be that of a closed terminal, which takes no more text.
            let _ = tell(language.phrase("stopping", json!({})));
            Ok(())
        }
    };
    // A second interruption drops the cluster, which kills it.
    tokio::select! {
        () = cluster.stop() => {}
        _ = stop.received() => {}
    }
    outcome
}

/// Serves the console and fault requests from other terminals, until one of these fails.
async fn serve_until_failure(
    cluster: &mut LocalCluster,
    directory: &Path,
    lessons: &[Arc<Lesson>],
    Sockets { console, class }: Sockets,
    language: Language,
) -> anyhow::Result<()> {
    let remote = FaultSocket::open(directory)?;
    let (mut links, class_bootstrap) = (Links::of(&console), cluster.class_bootstrap());
    let introduction = introduce(cluster, &links.latest(), language).await?;
    let (classroom, operating) = Classroom::open(cluster).await?;
    classroom.offer(lessons);
    let class = match class {
        Some((logins, socket)) => {
            let observer = classroom.observer.clone();
            Some((Class::open(socket.address(), logins, class_bootstrap, observer).await?, socket))
        }
        None => None,
    };
    let invitation = class.as_ref().map(|(class, _)| class::invitation(class, language));
    let how_to_stop = language.phrase("how_to_stop", json!({}));
    say!("{introduction}{}\n\n{how_to_stop}\n", invitation.unwrap_or_default());
    tokio::select! {
        never = operating => match never {},
        failure = narrate(&classroom.observer, language) => failure,
        failure = remote.serve(&classroom.faults) => match failure? {},
        failure = console.serve(classroom.observer.clone(), Some(classroom.clone()), class) => failure,
        failure = links.print_each_next(language) => failure,
    }
}

/// Prints injected faults and changes in ZooKeeper. The brokers' own decisions appear only in their
/// logs and the console.
async fn narrate(observer: &Observer, language: Language) -> anyhow::Result<()> {
    let (mut timeline, mut told) = (observer.timeline.subscribe(), 0);
    let mut layout = observer.layout.subscribe();
    let mut was_disconnected = false;
    loop {
        let mut news = Vec::new();
        {
            let timeline = timeline.borrow_and_update();
            let entries = timeline.since(told).filter(|it| !matches!(it.lane, Lane::Broker(_)));
            for entry in entries {
                news.extend(
                    (entry.id > told)
                        .then(|| language.event(&entry.event.text, &entry.event.facts)),
                );
                let more = || language.phrase("more", json!({"count": entry.more}));
                news.extend((entry.more > 0).then(more));
            }
            told = timeline.revision();
        }
        let trouble = layout.borrow_and_update().trouble.clone();
        if !std::mem::replace(&mut was_disconnected, trouble.is_some()) {
            let cause = trouble.as_ref().map(|trouble| trouble.text(language));
            news.extend(cause.map(|cause| language.phrase("blind", json!({"cause": cause}))));
        }
        news.into_iter().try_for_each(tell)?;
        tokio::select! {
            changed = timeline.changed() => changed?,
            changed = layout.changed() => changed?,
        }
    }
}

async fn introduce(
    cluster: &LocalCluster,
    console: &str,
    language: Language,
) -> anyhow::Result<String> {
    let controller = cluster.zookeeper().controller().await?.map(|controller| controller.broker);
    let mut lines = vec![
        format!("\nconsole={console}"),
        format!("bootstrap.servers={}", cluster.bootstrap().iter().join(",")),
        format!("zookeeper.connect={}\n", cluster.zookeeper_connect()),
    ];
    lines.extend(cluster.brokers.iter().map(|broker| {
        let role =
            (Some(broker.id) == controller).then(|| language.phrase("controller", json!({})));
        let (pid, address) = (broker.process.pid(), broker.address().to_string());
        let facts = json!({"broker": broker.id, "pid": pid, "address": address});
        language.phrase("broker", facts) + &role.unwrap_or_default()
    }));

    let zurau = shell_word(&env::args_os().next().unwrap_or_default().to_string_lossy());
    let survivor = cluster.brokers.iter().find(|broker| Some(broker.id) != controller);
    let fault = |fault| survivor.and(controller).map(|victim| format!("demo {fault} {victim}"));
    let server = survivor.unwrap_or(&cluster.brokers[0]).address();
    let place = format!("--bootstrap-server {server} --topic orders");
    let copies = cluster.brokers.len().min(3);
    lines.extend([
        format!("\n{}", language.phrase("suggestions", json!({}))),
        format!("  {zurau} topics {place} --create --partitions 3 --replication-factor {copies}"),
        format!("  seq 5 | {zurau} console-producer {place}"),
    ]);
    let consume = format!("console-consumer {place} --from-beginning --max-messages 5");
    let commands = [fault("kill"), Some(consume), fault("start")].into_iter().flatten();
    lines.extend(commands.map(|command| format!("  {zurau} {command}")));
    Ok(lines.join("\n"))
}

fn tell(sentence: impl Display) -> anyhow::Result<()> {
    use std::io::Write;
    // Unlike `say!`, this ends the demo once nobody reads.
    let now = jiff::ZonedDateTime::now();
    Ok(writeln!(std::io::stdout(), "{}  {sentence}", now.strftime("%H:%M:%S%.3f"))?)
}
