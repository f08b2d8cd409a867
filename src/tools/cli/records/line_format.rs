//! The console producer's input: reading lines, and splitting each into headers, key and value.

use std::io;
use std::io::Write;

use anyhow::{Context, ensure};
use itertools::Itertools;
use regex::bytes::Regex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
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

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct Lines {
    input: BufReader<tokio::io::Stdin>,
    prompts: io::BufWriter<io::Stdout>,
    line: Vec<u8>,
    pub number: u64,
    longest: usize,
}

impl Lines {
    pub fn new(longest: usize) -> Self {
        let input = BufReader::with_capacity(256 << 10, tokio::io::stdin());
        let prompts = io::BufWriter::new(io::stdout());
        Self { input, prompts, line: Vec::new(), number: 0, longest }
    }

    /// Prints the prompt and begins the next line. A closed standard output does not stop the
    /// input.
    pub fn prompt(&mut self) {
        self.line.clear();
        self.number += 1;
        let _ = self.prompts.write_all(b">");
        if self.input.buffer().is_empty() {
            let _ = self.prompts.flush();
        }
    }

    /// False at the end of the input. Cancel-safe.
    pub async fn read(&mut self) -> anyhow::Result<bool> {
        let Self { input, line, number, longest, .. } = self;
        let room = (*longest + 1).saturating_sub(line.len());
        input.take(room as u64).read_until(b'\n', line).await.context("Cannot read the input")?;
        ensure!(
            line.len() <= *longest,
            "Line {number} is longer than max.request.size ({longest})"
        );
        Ok(!line.is_empty())
    }

    /// The line that was read last, without its line end.
    pub fn current(&self) -> &[u8] {
        let line = self.line.strip_suffix(b"\n").unwrap_or(&self.line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        line.strip_prefix(BYTE_ORDER_MARK).filter(|_| self.number == 1).unwrap_or(line)
    }
}
