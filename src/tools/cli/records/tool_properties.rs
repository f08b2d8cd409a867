//! The `--property` flags of the console producer and consumer.

use std::fmt::Display;
use std::str::FromStr;

use anyhow::bail;
use zurau_client::settings::{InvalidSetting, Settings};
use zurau_wire::config::{self, Properties};

/// Remembers the names that were asked for, so that any other can be refused.
pub struct ToolProperties {
    given: Properties,
    known: Vec<&'static str>,
}

impl ToolProperties {
    pub fn new(given: Properties) -> Self {
        Self { given, known: Vec::new() }
    }

    /// The value exactly as given, since a separator may be a space.
    pub fn take<T>(&mut self, name: &'static str) -> Result<Option<T>, InvalidSetting>
    where
        T: FromStr<Err: Display>,
    {
        self.known.push(name);
        Settings(&mut self.given).take_with(name, str::parse)
    }

    pub fn text(&mut self, name: &'static str, default: &str) -> Result<String, InvalidSetting> {
        Ok(self.take(name)?.unwrap_or_else(|| default.to_owned()))
    }

    pub fn flag(&mut self, name: &'static str, default: bool) -> Result<bool, InvalidSetting> {
        self.known.push(name);
        Settings(&mut self.given).take(name, default)
    }

    /// Fails on a property that nobody took, since ignoring it would give other records or other
    /// output than the user asked for. `client_flag` is where a client's settings go instead.
    pub fn refuse_others(self, client_flag: &str) -> anyhow::Result<()> {
        let Some(name) = self.given.keys().next() else { return Ok(()) };
        match config::nearest(name, self.known) {
            Some(nearest) => bail!("The property {name} is unknown; did you mean {nearest}?"),
            None => bail!(
                "The property {name} is unknown here; --help lists the properties, and a client's \
                 setting goes in {client_flag}"
            ),
        }
    }
}
