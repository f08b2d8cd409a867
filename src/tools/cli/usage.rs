//! Reads a command line as Kafka's tools do, and says in one sentence what is wrong with one.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use itertools::Itertools;

use super::output::say_error;

/// After help, the version or a mistake has been printed, gives the code to exit with.
pub fn parse<T: clap::Parser>(
    mut arguments: Vec<OsString>,
) -> Result<(T, clap::ArgMatches), ExitCode> {
    let command = T::command();
    let tool = arguments.get(1).and_then(|name| command.find_subcommand(name));
    if let Some(tool) = tool {
        double_dashes(tool, &mut arguments[2..]);
    }
    let name = [&command].into_iter().chain(tool).map(clap::Command::get_name).join(" ");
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
fn double_dashes(tool: &clap::Command, words: &mut [OsString]) {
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
