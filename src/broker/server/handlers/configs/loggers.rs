//! A broker's loggers, seen as settings whose values are log4j's levels. They last until it stops.

use itertools::Itertools;
use tracing::level_filters::LevelFilter;
use zurau_client::admin::ConfigChange;
use zurau_wire::config::{Described, Source};

use super::{Changes, Refusal};
use crate::server::logging::{Loggers, ROOT};

const LEVELS: [(&str, LevelFilter); 6] = [
    ("FATAL", LevelFilter::OFF),
    ("ERROR", LevelFilter::ERROR),
    ("WARN", LevelFilter::WARN),
    ("INFO", LevelFilter::INFO),
    ("DEBUG", LevelFilter::DEBUG),
    ("TRACE", LevelFilter::TRACE),
];

pub fn describe(loggers: &Loggers) -> Vec<Described> {
    let described = loggers.levels().into_iter().map(|(name, level)| Described {
        name: name.to_owned(),
        value: LEVELS.iter().find(|(_, it)| *it == level).map(|(word, _)| word.to_string()),
        source: Source::Logger,
        read_only: false,
        sensitive: false,
        synonyms: Vec::new(),
    });
    described.collect()
}

/// Makes all of the changes or none.
pub fn alter(loggers: &Loggers, changes: &Changes, validate_only: bool) -> Result<(), Refusal> {
    let known = loggers.levels();
    let levels = changes.iter().map(|(name, change)| match change {
        _ if !known.contains_key(name.as_str()) => {
            Err(format!("Logger {name} does not exist; there are {}", known.keys().join(", ")))
        }
        ConfigChange::Set(word) => match LEVELS.iter().find(|(it, _)| it == word) {
            Some(&(_, level)) => Ok((name, Some(level))),
            None => Err(format!("{word} is not one of {}", LEVELS.map(|(it, _)| it).join(", "))),
        },
        ConfigChange::Delete if name == ROOT => Err("The root logger needs a level".to_owned()),
        ConfigChange::Delete => Ok((name, None)),
        _ => Err(format!("The level of {name} can only be set or deleted")),
    });
    let levels: Vec<_> = levels.try_collect().map_err(Refusal::invalid)?;
    if !validate_only {
        levels.into_iter().for_each(|(name, level)| loggers.set(name, level));
    }
    Ok(())
}
