//! Java `.properties` files, for the broker and for clients alike.

use std::collections::BTreeMap;
use std::path::Path;

use encoding_rs::UTF_8;
use encoding_rs::mem::decode_latin1;
use itertools::Itertools;
use java_properties::{Line, LineContent, PropertiesIter};

use super::{ConfigError, placeholders};

pub type Properties = BTreeMap<String, String>;

/// Space around a value is dropped, and the last of two equal names counts.
pub fn read(path: &Path) -> Result<Properties, ConfigError> {
    read_trimming(path, char::is_whitespace)
}

/// Keeps the space in values as Java does, for files that define separators.
pub fn read_verbatim(path: &Path) -> Result<Properties, ConfigError> {
    read_trimming(path, |_| false)
}

fn read_trimming(path: &Path, is_trimmed: fn(char) -> bool) -> Result<Properties, ConfigError> {
    let failed = |cause: String| ConfigError::File { path: path.to_owned(), cause };
    let text = decode(&std::fs::read(path).map_err(|error| failed(error.to_string()))?);
    if text.contains('\0') {
        return Err(failed("it is not text in UTF-8 or Latin-1".to_owned()));
    }
    // A space after the backslash at a line's end would cut the value short there.
    let lines = text.lines().flat_map(|line| line.split('\r'));
    let lines = lines.map(|line| line.trim_end_matches(is_trimmed)).collect_vec();
    // Without a last line end, the parser drops a last line that ends in a backslash.
    let text = lines.join("\n") + "\n";
    let is_comment = |number: usize| lines[number - 1].trim_start().starts_with(['#', '!']);
    let mut properties = Properties::new();
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8) {
        match line.map(Line::consume_content) {
            Ok(LineContent::KVPair(name, value)) => {
                properties
                    .insert(name.trim().to_owned(), value.trim_matches(is_trimmed).to_owned());
            }
            Ok(LineContent::Comment(_)) => {}
            // Unlike Java, the parser looks for escapes in a comment such as `# C:\users`.
            Err(error) if error.line_number().is_some_and(is_comment) => {}
            Err(error) => return Err(failed(error.to_string())),
        }
    }
    Ok(properties)
}

/// Reads a client's settings, with their placeholders resolved.
pub fn read_resolved(path: &Path) -> Result<Properties, ConfigError> {
    placeholders::resolve(read(path)?, |_| true)
}

/// People save these files as UTF-8, and Java writes them as Latin-1. Each byte that is no part of
/// a UTF-8 character therefore stands for its Latin-1 character.
fn decode(bytes: &[u8]) -> String {
    let chunks = bytes.utf8_chunks().map(|it| [it.valid().into(), decode_latin1(it.invalid())]);
    chunks.flatten().collect::<String>().trim_start_matches('\u{feff}').to_owned()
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
