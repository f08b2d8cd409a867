//! How the console producer splits a line into a record's headers, key and value.

use anyhow::{Context, ensure};
use itertools::Itertools;
use regex::bytes::Regex;
use zurau_wire::config::Properties;
use zurau_wire::record::Header;

use super::tool_properties::ToolProperties;

/// By default a whole line is `name:value,name:value<TAB>key<TAB>value`.
pub struct LineFormat {
    /// What ends the headers, if lines begin with them.
    headers_delimiter: Option<String>,
    /// What stands between two headers. As in Kafka, it is a regular expression.
    headers_separator: Regex,
    headers_key_separator: String,
    /// What ends the key, if lines have one.
    key_separator: Option<String>,
    null_marker: Option<String>,
    /// Whether a part whose separator is missing is left out, rather than being an error.
    ignores_errors: bool,
}

pub struct Fields<'a> {
    pub headers: Vec<Header<'a>>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
}

impl LineFormat {
    pub fn new(properties: Properties) -> anyhow::Result<Self> {
        let mut properties = ToolProperties::new(properties);
        let mut separator = |name, default| {
            let text = properties.text(name, default)?;
            ensure!(!text.is_empty(), "{name} is empty");
            Ok(text)
        };
        let key_separator = separator("key.separator", "\t")?;
        let delimiter = separator("headers.delimiter", "\t")?;
        let between = separator("headers.separator", ",")?;
        let within = separator("headers.key.separator", ":")?;
        ensure!(
            [&delimiter, &between, &within].into_iter().all_unique(),
            "headers.delimiter, headers.separator and headers.key.separator must all differ"
        );
        let null_marker: Option<String> = properties.take("null.marker")?;
        let separators = [&key_separator, &delimiter, &between, &within];
        ensure!(
            null_marker.as_ref().is_none_or(|marker| !separators.contains(&marker)),
            "null.marker must differ from every separator"
        );
        let headers_separator = Regex::new(&between).ok().filter(|regex| !regex.is_match(b""));
        let format = Self {
            headers_delimiter: properties.flag("parse.headers", false)?.then_some(delimiter),
            headers_separator: headers_separator.with_context(|| {
                let escaped = regex::escape(&between);
                format!("headers.separator is a regular expression; write {between} as {escaped}")
            })?,
            headers_key_separator: within,
            key_separator: properties.flag("parse.key", false)?.then_some(key_separator),
            null_marker,
            ignores_errors: properties.flag("ignore.error", false)?,
        };
        properties.refuse_others("--producer-property")?;
        Ok(format)
    }

    pub fn split<'a>(&self, line: &'a [u8], number: u64) -> anyhow::Result<Fields<'a>> {
        let tolerate_missing = |what: &str| {
            ensure!(
                self.ignores_errors,
                "No {what} found on line {number}: {}",
                String::from_utf8_lossy(line)
            );
            Ok(())
        };
        let mut rest = line;
        let mut take_until = |separator: &Option<String>, what| {
            let Some(separator) = separator else { return Ok(None) };
            let Some((field, after)) = split_once(rest, separator) else {
                return tolerate_missing(what).map(|()| None);
            };
            rest = after;
            Ok(self.unless_null(field))
        };
        let list = take_until(&self.headers_delimiter, "headers delimiter")?;
        let key = take_until(&self.key_separator, "key")?;

        let mut headers = Vec::new();
        let pairs = list.into_iter().flat_map(|list| self.headers_separator.split(list));
        for pair in pairs.filter(|pair| !pair.is_empty()) {
            let (name, value) = match split_once(pair, &self.headers_key_separator) {
                Some((name, value)) => (name, self.unless_null(value)),
                None => tolerate_missing("header key separator").map(|()| (pair, None))?,
            };
            let name = self.unless_null(name).with_context(|| {
                format!("A header's key cannot be null, as it is on line {number}")
            })?;
            headers.push(Header { key: name, value });
        }
        Ok(Fields { headers, key, value: self.unless_null(rest) })
    }

    fn unless_null<'a>(&self, field: &'a [u8]) -> Option<&'a [u8]> {
        self.null_marker.as_ref().is_none_or(|marker| marker.as_bytes() != field).then_some(field)
    }
}

fn split_once<'a>(text: &'a [u8], separator: &str) -> Option<(&'a [u8], &'a [u8])> {
    let at = text.windows(separator.len()).position(|window| window == separator.as_bytes())?;
    Some((&text[..at], &text[at + separator.len()..]))
}
