//! Lists in flags, and JSON in files, as people write them.

use std::path::Path;
use std::str::FromStr;

use anyhow::Context;
use serde::de::DeserializeOwned;
use zurau_wire::config::{items, text};

/// A flag's value with commas in it. Spaces and empty entries do not count.
#[derive(Clone, Debug)]
pub struct List<T>(pub Vec<T>);

impl<T: FromStr> FromStr for List<T> {
    type Err = T::Err;

    fn from_str(list: &str) -> Result<Self, T::Err> {
        items(list).map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

/// Reads a JSON file, with or without a byte order mark.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let text = text::read(path).with_context(|| format!("Cannot read {}", path.display()))?;
    serde_json::from_str(&text).with_context(|| format!("{} is not valid", path.display()))
}
