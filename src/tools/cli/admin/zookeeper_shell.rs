//! `zookeeper-shell.sh`, for reading only: `ls`, `get`, `stat` and a tree view.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, anyhow, ensure};
use clap::Parser;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use zurau_zk::{Stat, Zookeeper};

use super::secrets;
use super::target::with_zookeeper;
use crate::cli::output::{OutputArgs, say_error};
use crate::cli::usage::mistake;

#[derive(clap::Args)]
#[command(disable_help_subcommand = true)]
#[command(after_help = "Without a command, it reads commands from standard input.

Examples:
  zurau zookeeper-shell localhost:2181 ls /brokers/ids
  zurau zookeeper-shell localhost:2181 get /controller
  zurau zookeeper-shell localhost:2181 tree /brokers")]
pub struct Args {
    #[arg(value_name = "HOST:PORT[/CHROOT]")]
    connect: String,
    #[command(flatten)]
    output: OutputArgs,
    #[command(subcommand)]
    command: Option<Query>,
}

#[derive(Parser)]
#[command(multicall = true, about = None, long_about = None)]
struct Line {
    #[command(subcommand)]
    query: Query,
}

#[derive(clap::Subcommand)]
enum Query {
    /// List a znode's children
    Ls {
        /// List the path of everything below it
        #[arg(short = 'R')]
        recursive: bool,
        path: String,
    },
    /// Print a znode's data
    Get {
        /// Print its versions, times and owner too
        #[arg(short = 's')]
        stat: bool,
        path: String,
    },
    /// Print a znode's versions, times and owner
    Stat { path: String },
    /// Draw a znode and everything below it, with the data
    Tree {
        #[arg(default_value = "/")]
        path: String,
    },
}

/// One znode of a tree, in the order of drawing.
struct Visited {
    path: String,
    /// For it and each of its ancestors below the root, whether a sibling follows.
    siblings_follow: Vec<bool>,
    data: String,
    ephemeral: bool,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        with_zookeeper(&self.connect, async |zookeeper| match &self.command {
            Some(query) => self.answer(zookeeper, query).await,
            None => self.read_commands(zookeeper).await,
        })
        .await
    }

    /// At a terminal a mistake is reported and the next line read; in a script it ends the run.
    async fn read_commands(&self, zookeeper: &Zookeeper) -> anyhow::Result<()> {
        let interactive = io::stdin().is_terminal();
        let mut lines = BufReader::new(tokio::io::stdin()).lines();
        loop {
            if interactive {
                write!(io::stderr(), "zk> ")?;
            }
            let Some(line) = lines.next_line().await? else { return Ok(()) };
            let outcome = match line.trim_start_matches('\u{feff}').trim() {
                "" => continue,
                "quit" | "exit" => return Ok(()),
                line => match Line::try_parse_from(line.split_whitespace()) {
                    Ok(line) => self.answer(zookeeper, &line.query).await,
                    Err(help) if !help.use_stderr() => Ok(help.print()?),
                    Err(error) => Err(anyhow!("{}; `help` lists the commands", mistake(&error))),
                },
            };
            match outcome {
                Err(error) if interactive => say_error!("{error:#}"),
                outcome => outcome?,
            }
        }
    }

    async fn answer(&self, zookeeper: &Zookeeper, query: &Query) -> anyhow::Result<()> {
        let (Query::Ls { path, .. }
        | Query::Get { path, .. }
        | Query::Stat { path }
        | Query::Tree { path }) = query;
        ensure!(path.starts_with('/'), "A path must start with /, and {path:?} does not");
        let missing = || format!("Node does not exist: {path}");
        let (data, stat) = zookeeper.get(path).await?.with_context(missing)?;
        let data = secrets::printable(&data);
        match *query {
            Query::Ls { recursive: false, .. } => {
                let children = zookeeper.list(path).await?.with_context(missing)?;
                self.output.print(&children, |out, names| writeln!(out, "[{}]", names.join(", ")))
            }
            Query::Ls { recursive: true, .. } => {
                let tree = walk(zookeeper, path).await?;
                let paths: Vec<String> = tree.into_iter().map(|znode| znode.path).collect();
                self.output.print(&paths, |out, paths| writeln!(out, "{}", paths.join("\n")))
            }
            Query::Get { stat: with_stat, .. } => {
                self.output.print(&json!({"data": data, "stat": stat_json(&stat)}), |out, _| {
                    writeln!(out, "{}", if data.is_empty() { "null" } else { &data })?;
                    if with_stat { write_stat(out, &stat) } else { Ok(()) }
                })
            }
            Query::Stat { .. } => {
                self.output.print(&stat_json(&stat), |out, _| write_stat(out, &stat))
            }
            Query::Tree { .. } => {
                let tree = walk(zookeeper, path).await?;
                let by_path: Value = tree.iter().map(|it| (&it.path, it.data.as_str())).collect();
                self.output.print(&by_path, |out, _| tree.iter().try_for_each(|it| it.draw(out)))
            }
        }
    }
}

/// Depth first. A znode that goes meanwhile is left out.
async fn walk(zookeeper: &Zookeeper, root: &str) -> anyhow::Result<Vec<Visited>> {
    let mut visited = Vec::new();
    let mut waiting = vec![(root.to_owned(), Vec::new())];
    while let Some((path, siblings_follow)) = waiting.pop() {
        let (znode, children) = tokio::try_join!(zookeeper.get(&path), zookeeper.list(&path))?;
        let Some((data, stat)) = znode else { continue };
        for (from_end, child) in children.unwrap_or_default().iter().rev().enumerate() {
            let child = format!("{}/{child}", path.trim_end_matches('/'));
            waiting.push((child, [&siblings_follow[..], &[from_end > 0]].concat()));
        }
        let data = secrets::printable(&data);
        visited.push(Visited { path, siblings_follow, data, ephemeral: stat.ephemeral_owner != 0 });
    }
    Ok(visited)
}

impl Visited {
    fn draw(&self, out: &mut dyn Write) -> io::Result<()> {
        match self.siblings_follow.split_last() {
            None => write!(out, "{}", self.path)?,
            Some((&more, ancestors)) => {
                for &more in ancestors {
                    write!(out, "{}", if more { "│   " } else { "    " })?;
                }
                let name = self.path.rsplit('/').next().unwrap_or_default();
                write!(out, "{} {name}", if more { "├──" } else { "└──" })?;
            }
        }
        if self.ephemeral {
            write!(out, " (ephemeral)")?;
        }
        if !self.data.is_empty() {
            write!(out, "  {}", self.data.replace(char::is_control, " "))?;
        }
        writeln!(out)
    }
}

/// How ZooKeeper's own shell shows a number.
enum Shown {
    Decimal,
    Hex,
    Date,
}

fn stat_fields(stat: &Stat) -> [(&'static str, i64, Shown); 11] {
    [
        ("cZxid", stat.czxid, Shown::Hex),
        ("ctime", stat.ctime, Shown::Date),
        ("mZxid", stat.mzxid, Shown::Hex),
        ("mtime", stat.mtime, Shown::Date),
        ("pZxid", stat.pzxid, Shown::Hex),
        ("cversion", stat.cversion.into(), Shown::Decimal),
        ("dataVersion", stat.version.into(), Shown::Decimal),
        ("aclVersion", stat.aversion.into(), Shown::Decimal),
        ("ephemeralOwner", stat.ephemeral_owner, Shown::Hex),
        ("dataLength", stat.data_length.into(), Shown::Decimal),
        ("numChildren", stat.num_children.into(), Shown::Decimal),
    ]
}

fn stat_json(stat: &Stat) -> Value {
    stat_fields(stat).into_iter().map(|(name, number, _)| (name, number)).collect()
}

fn write_stat(out: &mut dyn Write, stat: &Stat) -> io::Result<()> {
    stat_fields(stat).into_iter().try_for_each(|(name, number, shown)| match shown {
        Shown::Decimal => writeln!(out, "{name} = {number}"),
        Shown::Hex => writeln!(out, "{name} = {number:#x}"),
        Shown::Date => {
            let time = Timestamp::from_millisecond(number).unwrap_or_default();
            let local = time.to_zoned_datetime(TimeZone::system());
            writeln!(out, "{name} = {}", local.strftime("%a %b %d %H:%M:%S %Z %Y"))
        }
    })
}
