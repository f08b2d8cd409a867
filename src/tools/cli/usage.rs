//! Reads a command line as Kafka's tools do, also when it comes through a link that is named after
//! one of them, and says in one sentence what is wrong with one.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, ArgMatches, Command, value_parser};
use itertools::Itertools;
use zurau_wire::config::{placeholders, properties};
use zurau_wire::security::zookeeper::TOOL_TLS_SETTINGS;

use super::output::say_error;

/// After help, the version or a mistake has been printed, gives the code to exit with.
pub fn parse<T: clap::Parser>(mut arguments: Vec<OsString>) -> Result<(T, ArgMatches), ExitCode> {
    let command = T::command();
    let tool = arguments.get(1).and_then(|name| command.find_subcommand(name));
    if let Some(tool) = tool {
        double_dashes(tool, &mut arguments[2..]);
    }
    let name = [&command].into_iter().chain(tool).map(Command::get_name).join(" ");
    let parsed = command.try_get_matches_from(arguments);
    parsed.and_then(|matches| Ok((T::from_arg_matches(&matches)?, matches))).map_err(|error| {
        if error.use_stderr() && error.kind() != ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
        {
            say_error!("{}; see `{name} --help`", mistake(&error));
        } else {
            // If even this cannot be printed, there is nobody left to tell.
            let _ = error.print();
        }
        if error.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
    })
}

/// Kafka's tools take `-list` for `--list`, and many course notes write it so.
fn double_dashes(tool: &Command, words: &mut [OsString]) {
    let is_flag = |name: &str| {
        tool.get_arguments().any(|flag| {
            flag.get_long() == Some(name)
                || flag.get_all_aliases().is_some_and(|it| it.contains(&name))
        })
    };
    for word in words.iter_mut().take_while(|word| *word != "--") {
        if let Some(flag) = word.to_str().and_then(|word| word.strip_prefix('-'))
            && flag.split('=').next().is_some_and(is_flag)
        {
            *word = format!("--{flag}").into();
        }
    }
}

/// The error and the nearest match on one line, without the usage.
pub fn mistake(error: &clap::Error) -> String {
    if error.kind() == ErrorKind::MissingRequiredArgument
        && let Some(ContextValue::Strings(missing)) = error.get(ContextKind::InvalidArg)
    {
        return format!("This needs {}", missing.iter().map(|it| choices(it)).format(", and "));
    }
    let text = error.to_string();
    let first_paragraph =
        text.trim_start_matches("error: ").lines().take_while(|it| !it.is_empty());
    let mut sentence = first_paragraph.map(str::trim).join(" ");
    if let Some(initial) = sentence.get_mut(..1) {
        initial.make_ascii_uppercase();
    }
    let suggestions =
        [ContextKind::SuggestedArg, ContextKind::SuggestedSubcommand, ContextKind::SuggestedValue];
    // Of several, the nearest comes last.
    let nearest = suggestions.into_iter().find_map(|kind| match error.get(kind)? {
        ContextValue::Strings(names) => names.last().cloned(),
        name => Some(name.to_string()),
    });
    match nearest {
        Some(nearest) => format!("{sentence} (did you mean '{nearest}'?)"),
        None => sentence,
    }
}

/// A group of flags, `<--create|--list>`, becomes `--create or --list`.
fn choices(usage: &str) -> String {
    let group = usage.strip_prefix("<--").and_then(|rest| rest.strip_suffix('>'));
    group.map_or(usage.to_owned(), |flags| format!("--{}", flags.replace("|--", " or --")))
}

/// Rewrites `kafka-topics.sh ARGS` as `zurau topics ARGS`. Other calls stay as they are.
pub fn as_zurau(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let script = arguments.first().and_then(|program| Path::new(program).file_name()?.to_str());
    let name = script.unwrap_or_default().trim_end_matches(".sh");
    let Some(name) = name.strip_prefix("kafka-").or(name.starts_with("zookeeper-").then_some(name))
    else {
        return arguments;
    };
    let command: &[&str] = match (name, arguments.get(1).and_then(|first| first.to_str())) {
        ("server-start", Some("-daemon")) => &["server", "--daemon"],
        ("server-start", _) => &["server"],
        ("zookeeper-server-start", Some("-daemon")) => &["zookeeper-server", "--daemon"],
        ("zookeeper-server-start", _) => &["zookeeper-server"],
        ("run-class", Some("kafka.tools.GetOffsetShell")) => &["get-offsets"],
        ("run-class", Some("org.apache.kafka.tools.GetOffsetShell")) => &["get-offsets"],
        ("run-class", Some("kafka.tools.DumpLogSegments")) => &["dump-log"],
        ("run-class", Some(class)) => &[class],
        _ => &[name],
    };
    let takes_first = command.len() > 1 || name == "run-class";
    let replaced = if takes_first { arguments.len().min(2) } else { 1 };
    let command: Vec<OsString> = ["zurau"].iter().chain(command).map(OsString::from).collect();
    arguments.splice(..replaced, command);
    arguments
}

const FLAG: &str = "zk-tls-config-file";
/// The ids of the arguments by which tools are pointed at ZooKeeper.
const ADDRESSES: [&str; 3] = ["zookeeper", "authorizer_properties", "connect"];

/// Gives `--zk-tls-config-file` to every tool that can reach ZooKeeper.
pub fn add_zookeeper_tls_flag(tool: Command) -> Command {
    let has_address = tool.get_arguments().any(|it| ADDRESSES.contains(&it.get_id().as_str()));
    // The demo's brokers would not get these settings.
    if !has_address || tool.get_name() == "demo" {
        return tool;
    }
    let flag = Arg::new(FLAG).long(FLAG).value_name("FILE").value_parser(value_parser!(PathBuf));
    tool.arg(flag.help("The zookeeper.ssl.* settings for reaching ZooKeeper under TLS"))
}

/// Reads the file, if the command line names one, for every session that this process opens.
pub fn apply_zookeeper_tls(matches: &ArgMatches) -> anyhow::Result<()> {
    let file = matches.subcommand().and_then(|(_, tool)| tool.try_get_one::<PathBuf>(FLAG).ok()?);
    if let Some(file) = file {
        let is_read = |name: &str| name.starts_with("zookeeper.");
        let settings = placeholders::resolve(properties::read(file)?, is_read)?;
        TOOL_TLS_SETTINGS.get_or_init(|| settings);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_the_tool_that_it_is_named_after() {
        for (call, meant) in [
            ("/opt/bin/kafka-topics.sh --list", "zurau topics --list"),
            ("kafka-console-consumer --topic t", "zurau console-consumer --topic t"),
            ("kafka-server-start.sh a.properties", "zurau server a.properties"),
            ("kafka-server-start.sh -daemon a", "zurau server --daemon a"),
            ("kafka-server-stop.sh", "zurau server-stop"),
            ("zookeeper-server-start.sh -daemon a", "zurau zookeeper-server --daemon a"),
            ("kafka-run-class.sh", "zurau run-class"),
            ("kafka-run-class.sh kafka.tools.GetOffsetShell -h", "zurau get-offsets -h"),
            ("zookeeper-shell.sh zk:2181 ls /", "zurau zookeeper-shell zk:2181 ls /"),
            ("/opt/kafka-2.4.1/zurau topics", "/opt/kafka-2.4.1/zurau topics"),
        ] {
            let words = |line: &str| line.split(' ').map(OsString::from).collect::<Vec<_>>();
            assert_eq!(as_zurau(words(call)), words(meant));
        }
    }
}
