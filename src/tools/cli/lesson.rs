//! `zurau lesson`: one lesson in the terminal, on a cluster that lasts as long.

use std::{env, fs};

use anyhow::{Context, anyhow};
use clap::builder::PossibleValuesParser;
use zurau_broker::signals::StopSignals;
use zurau_wire::config::properties;

use super::output::say;
use crate::console::lessons::{self, LESSONS, Lesson};
use crate::console::{Classroom, Language};
use crate::demo::{CLASSROOM, LocalCluster, Plan};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  zurau lesson controller-failover --lang zh")]
pub struct Args {
    /// Without one, the lessons are listed
    #[arg(value_parser = PossibleValuesParser::new(LESSONS.iter().map(|lesson| lesson.name)))]
    name: Option<String>,
    /// Ask for no predictions, and do not pause
    #[arg(long)]
    auto: bool,
    /// The lesson's language [default: that of the locale]
    #[arg(long, value_enum, default_value_t = Language::of_locale(), hide_default_value = true)]
    pub lang: Language,
    /// A setting for every broker, to see whether the lesson still holds
    #[arg(long = "override", value_name = "NAME=VALUE", value_parser = properties::pair)]
    overrides: Vec<(String, String)>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let Some(lesson) = args.name.as_deref().and_then(Lesson::named) else {
        for lesson in &LESSONS {
            let summary = lesson.words().summary;
            say!("{:21}{}", lesson.name, summary.text(args.lang).replace('`', ""));
        }
        return Ok(());
    };
    let overrides = args.overrides.iter().map(|(name, value)| format!("{name}={value}\n"));
    let directory = env::temp_dir().join(format!("zurau-lesson-{:08x}", fastrand::u32(..)));
    let settings = [CLASSROOM.to_owned()].into_iter().chain(overrides).collect();
    let plan = Plan { settings, ..Plan::new(directory)? };
    let mut stop = StopSignals::install()?;
    // If it does not start, its directory stays, for the error names a log in it.
    let mut cluster = LocalCluster::start(&plan).await?;
    let outcome = tokio::select! {
        outcome = give(lesson, &mut cluster, &args) => outcome,
        _ = stop.received() => Err(anyhow!("The lesson was broken off")),
    };
    cluster.kill().await;
    let directory = &plan.directory;
    outcome
        .and(fs::remove_dir_all(directory).with_context(|| format!("Cannot remove {directory:?}")))
}

async fn give(lesson: &Lesson, cluster: &mut LocalCluster, args: &Args) -> anyhow::Result<()> {
    let (classroom, operating) = Classroom::open(cluster).await?;
    tokio::select! {
        outcome = lessons::present(lesson, classroom, args.lang, args.auto) => outcome,
        never = operating => match never {},
    }
}
