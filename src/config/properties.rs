//! Java `.properties` files, for the broker and for clients alike.

use std::collections::BTreeMap;
use std::path::Path;

use encoding_rs::UTF_8;
use itertools::Itertools;
use java_properties::PropertiesIter;

use super::ConfigError;

pub type Properties = BTreeMap<String, String>;

/// Reads a UTF-8 file. Space around a value is dropped, and the last of two equal names counts.
pub fn read(path: &Path) -> Result<Properties, ConfigError> {
    let failed = |cause: String| ConfigError::File { path: path.to_owned(), cause };
    let bytes = std::fs::read(path).map_err(|error| failed(error.to_string()))?;
    // Comments may be in any encoding, so bad bytes are judged only where they end up.
    let (text, ..) = UTF_8.decode(&bytes);
    // A space after the backslash at a line's end would cut the value short there.
    let text = text.lines().map(str::trim_end).join("\n");
    let mut properties = Properties::new();
    PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8)
        .read_into(|name, value| {
            properties.insert(name.trim().to_owned(), value.trim().to_owned());
        })
        .map_err(|error| failed(error.to_string()))?;
    let garbled = |text: &str| text.contains([char::REPLACEMENT_CHARACTER, '\0']);
    match properties.iter().find(|(name, value)| garbled(name) || garbled(value)) {
        Some((name, _)) => Err(failed(format!("the line of {name:?} is not UTF-8 text"))),
        None => Ok(properties),
    }
}

/// Splits `name=value`, as given to `--override` or `--config`.
pub fn pair(text: &str) -> Result<(String, String), ConfigError> {
    match text.split_once('=') {
        Some((name, value)) if !name.trim().is_empty() => {
            Ok((name.trim().to_owned(), value.trim().to_owned()))
        }
        _ => Err(ConfigError::NotAPair(text.to_owned())),
    }
}
