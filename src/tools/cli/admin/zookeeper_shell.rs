//! `zookeeper-shell.sh`: reads and writes znodes, and draws them as a tree.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use anyhow::{Context, anyhow, ensure};
use clap::Parser;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use regex::Regex;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use zurau_zk::{AccessEntry, NewZnode, Stat, Zookeeper};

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
  zurau zookeeper-shell localhost:2181 tree /brokers
  zurau zookeeper-shell localhost:2181 delete /controller")]
pub struct Args {
    #[arg(value_name = "HOST:PORT[/CHROOT]")]
    connect: String,
    #[command(flatten)]
    output: OutputArgs,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Parser)]
#[command(multicall = true, about = None, long_about = None)]
struct Line {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    #[command(flatten)]
    Query(Query),
    #[command(flatten)]
    Change(Change),
}

#[derive(clap::Subcommand)]
enum Query {
    /// List a znode's children
    Ls {
        /// List the path of everything below it
        #[arg(short = 'R')]
        recursive: bool,
        /// Print its versions, times and owner too
        #[arg(short = 's', conflicts_with = "recursive")]
        stat: bool,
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
    /// Print a znode's access list
    #[command(name = "getAcl")]
    GetAcl { path: String },
    /// Count the znodes below a znode
    #[command(name = "getAllChildrenNumber")]
    Count { path: String },
    /// Draw a znode and everything below it, with the data
    Tree {
        #[arg(default_value = "/")]
        path: String,
    },
}

#[derive(clap::Subcommand)]
enum Change {
    /// Create a znode
    Create {
        /// End its name with the next number
        #[arg(short = 's')]
        sequential: bool,
        /// Let it go when the shell ends
        #[arg(short = 'e')]
        ephemeral: bool,
        path: String,
        #[arg(allow_negative_numbers = true)]
        data: Option<String>,
        /// Its access list, such as world:anyone:cdrwa, with commas
        #[arg(value_delimiter = ',', num_args = 1)]
        acl: Vec<AccessEntry>,
    },
    /// Replace a znode's data
    Set {
        /// Print its versions, times and owner afterwards
        #[arg(short = 's')]
        stat: bool,
        /// Only if its dataVersion is this
        #[arg(short = 'v', value_name = "VERSION", allow_negative_numbers = true)]
        expected: Option<i32>,
        path: String,
        #[arg(allow_negative_numbers = true)]
        data: String,
    },
    /// Delete a znode that has no children
    Delete {
        /// Only if its dataVersion is this
        #[arg(short = 'v', value_name = "VERSION", allow_negative_numbers = true)]
        expected: Option<i32>,
        path: String,
    },
    /// Delete a znode and everything below it
    #[command(visible_alias = "rmr")]
    Deleteall { path: String },
    /// Replace a znode's access list
    #[command(name = "setAcl")]
    SetAcl {
        path: String,
        /// Such as world:anyone:cdrwa, with commas
        #[arg(required = true, value_delimiter = ',', num_args = 1)]
        acl: Vec<AccessEntry>,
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
            Some(command) => self.carry_out(zookeeper, command).await,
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
                line => match Line::try_parse_from(words(line)) {
                    Ok(line) => self.carry_out(zookeeper, &line.command).await,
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

    async fn carry_out(&self, zookeeper: &Zookeeper, command: &Command) -> anyhow::Result<()> {
        match command {
            Command::Query(query) => self.answer(zookeeper, query).await,
            Command::Change(change) => self.change(zookeeper, change).await,
        }
    }

    async fn change(&self, zookeeper: &Zookeeper, change: &Change) -> anyhow::Result<()> {
        let (Change::Create { path, .. }
        | Change::Set { path, .. }
        | Change::Delete { path, .. }
        | Change::Deleteall { path }
        | Change::SetAcl { path, .. }) = change;
        check_path(path)?;
        match *change {
            Change::Create { sequential, ephemeral, ref data, ref acl, .. } => {
                let data = data.as_deref().unwrap_or_default();
                secrets::ensure_unmasked(data)?;
                let znode = NewZnode { data: data.as_bytes(), ephemeral, sequential, access: acl };
                let created = zookeeper.create_znode(path, znode).await?;
                // ZooKeeper's own shell says this on standard error.
                say_error!("Created {created}");
            }
            Change::Set { stat: with_stat, expected, ref data, .. } => {
                secrets::ensure_unmasked(data)?;
                let stat = zookeeper.set_znode(path, data.as_bytes(), expected).await?;
                if with_stat {
                    self.output.print(&stat_json(&stat), |out, _| write_stat(out, &stat))?;
                }
            }
            Change::Delete { expected, .. } => zookeeper.delete_znode(path, expected).await?,
            Change::Deleteall { .. } => zookeeper.delete_tree(path).await?,
            Change::SetAcl { ref acl, .. } => zookeeper.set_znode_access(path, acl).await?,
        }
        Ok(())
    }

    async fn answer(&self, zookeeper: &Zookeeper, query: &Query) -> anyhow::Result<()> {
        let (Query::Ls { path, .. }
        | Query::Get { path, .. }
        | Query::Stat { path }
        | Query::GetAcl { path }
        | Query::Count { path }
        | Query::Tree { path }) = query;
        check_path(path)?;
        let missing = || format!("Node does not exist: {path}");
        let (data, stat) = zookeeper.get(path).await?.with_context(missing)?;
        let data = secrets::printable(&data);
        match *query {
            Query::Ls { recursive: false, stat: with_stat, .. } => {
                let children = zookeeper.list(path).await?.with_context(missing)?;
                let as_json = match with_stat {
                    true => json!({"children": children, "stat": stat_json(&stat)}),
                    false => json!(children),
                };
                self.output.print(&as_json, |out, _| {
                    writeln!(out, "[{}]", children.join(", "))?;
                    if with_stat { write_stat(out, &stat) } else { Ok(()) }
                })
            }
            Query::GetAcl { .. } => {
                let access = zookeeper.znode_access(path).await?.with_context(missing)?;
                self.output.print(&access, |out, access| {
                    access.iter().try_for_each(|entry| writeln!(out, "{entry}"))
                })
            }
            Query::Count { .. } => {
                let count = walk(zookeeper, path).await?.len().saturating_sub(1);
                self.output.print(&count, |out, count| writeln!(out, "{count}"))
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

fn check_path(path: &str) -> anyhow::Result<()> {
    ensure!(path.starts_with('/'), "A path must start with /, and {path:?} does not");
    Ok(())
}

/// Splits a line at its spaces. As in ZooKeeper's shell, quotes count only around a whole word, so
/// JSON without spaces needs none.
fn words(line: &str) -> impl Iterator<Item = &str> {
    static WORD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""([^"]*)"(?:\s|$)|'([^']*)'(?:\s|$)|(\S+)"#).unwrap());
    WORD.captures_iter(line).map(|word| word.extract::<1>().1[0])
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
