//! `zurau lesson`: one lesson in the terminal, on a cluster that lasts as long.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, anyhow, ensure};
use clap::builder::PossibleValuesParser;
use serde_json::json;
use zurau_broker::signals::StopSignals;
use zurau_wire::config::properties;

use super::output::say;
use crate::console::lessons::{self, BUILT_IN, Lesson, Pace};
use crate::console::{Classroom, Language, Observer, save_page};
use crate::demo::{CLASSROOM, LocalCluster, Plan};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  zurau lesson controller-failover --lang zh\n  \
                        zurau lesson --print isr > mine.toml\n  zurau lesson --file mine.toml")]
pub struct Args {
    /// Without one, the lessons are listed
    #[arg(group = "lesson", value_parser = PossibleValuesParser::new(BUILT_IN))]
    name: Option<String>,
    /// Give the lesson in this file
    #[arg(long, group = "lesson", value_name = "PATH")]
    file: Option<PathBuf>,
    /// Print a built-in lesson's file, to start your own from
    #[arg(long, conflicts_with = "lesson", value_name = "NAME", hide_possible_values = true)]
    #[arg(value_parser = PossibleValuesParser::new(BUILT_IN))]
    print: Option<String>,
    /// Only look for mistakes in the file
    #[arg(long, requires = "lesson", conflicts_with = "record")]
    check: bool,
    /// Ask for no predictions, and do not wait for a key
    #[arg(long)]
    auto: bool,
    /// With --auto, wait this long before each step acts
    #[arg(long, requires = "auto", value_name = "MS")]
    pause_ms: Option<u32>,
    /// Save the run as one page, which replays it without a server
    #[arg(long, requires = "lesson", value_name = "FILE.html")]
    record: Option<PathBuf>,
    /// The lesson's language [default: that of the locale]
    #[arg(long, value_enum, default_value_t = Language::of_locale(), hide_default_value = true)]
    pub lang: Language,
    /// Use an empty chroot of this running ZooKeeper, as HOST:PORT/CHROOT, instead of starting one
    #[arg(long, value_name = "CONNECT")]
    zookeeper: Option<String>,
    /// A setting for every broker, to see whether the lesson still holds
    #[arg(long = "override", value_name = "NAME=VALUE", value_parser = properties::pair)]
    overrides: Vec<(String, String)>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    if let Some(name) = &args.print {
        return Ok(io::stdout().write_all(&Lesson::source(name))?);
    }
    let own = args.file.as_deref().map(Lesson::from_file).transpose()?;
    let Some(lesson) = own.or_else(|| args.name.as_deref().and_then(Lesson::named)) else {
        for lesson in Lesson::built_in() {
            say!("{:21}{}", lesson.name, lesson.summary.text(args.lang).replace('`', ""));
        }
        return Ok(());
    };
    if args.check {
        say!("{}", args.lang.phrase("no_mistake", json!({})));
        return Ok(());
    }
    ensure!(
        !lesson.needs_ensemble || args.zookeeper.is_none(),
        "This lesson breaks ZooKeeper, so it must start its own; leave out --zookeeper"
    );
    if let Some(path) = &args.record {
        check_writable(path).with_context(|| format!("Cannot write {}", path.display()))?;
    }
    let overrides = args.overrides.iter().map(|(name, value)| format!("{name}={value}\n"));
    let directory = env::temp_dir().join(format!("zurau-lesson-{:08x}", fastrand::u32(..)));
    let plan = Plan {
        settings: [CLASSROOM.to_owned()].into_iter().chain(overrides).collect(),
        zookeeper: args.zookeeper.clone(),
        ensemble: lesson.needs_ensemble,
        ..Plan::new(directory.clone())?
    };
    let mut stop = StopSignals::install()?;
    let started = tokio::select! {
        biased;
        // If it does not start, its logs stay, for the error names one of them.
        started = LocalCluster::start(&plan) => {
            Some(started.inspect_err(|_| drop(fs::remove_dir(&directory)))?)
        }
        _ = stop.received() => None,
    };
    let mut outcome = Err(broken_off());
    if let Some(mut cluster) = started {
        outcome = give(lesson, &mut cluster, &args, &mut stop).await;
        cluster.kill().await;
    }
    outcome.and(remove(&directory).await)
}

fn broken_off() -> anyhow::Error {
    anyhow!("The lesson was broken off")
}

/// Nobody should learn only after the lesson that its page cannot be saved.
fn check_writable(path: &Path) -> io::Result<()> {
    match fs::File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(_) => fs::File::options().append(true).create(true).open(path).map(drop),
    }
}

/// Processes that were killed while they started may go on adding files for a moment.
async fn remove(directory: &Path) -> anyhow::Result<()> {
    for _ in 0..50 {
        match fs::remove_dir_all(directory) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
            removed => return removed.with_context(|| format!("Cannot remove {directory:?}")),
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Err(anyhow!("Cannot remove {directory:?}"))
}

async fn give(
    lesson: Arc<Lesson>,
    cluster: &mut LocalCluster,
    args: &Args,
    stop: &mut StopSignals,
) -> anyhow::Result<()> {
    let (classroom, operating) = Classroom::open(cluster).await?;
    let pause = Duration::from_millis(args.pause_ms.unwrap_or(0).into());
    let pace = if args.auto { Pace::Timed(pause) } else { Pace::Keyboard };
    let giving =
        lessons::present(lesson, classroom.clone(), args.lang, pace, args.record.is_some());
    let outcome = tokio::select! {
        outcome = giving => outcome,
        never = operating => match never {},
        _ = stop.received() => Err(broken_off()),
    };
    // The page of a lesson that has failed shows why.
    let saved = args.record.as_deref().map(|path| save(&classroom.observer, path));
    outcome.and(saved.unwrap_or(Ok(())))
}

fn save(observer: &Observer, path: &Path) -> anyhow::Result<()> {
    fs::write(path, save_page(observer)).with_context(|| format!("Cannot write {}", path.display()))
}
