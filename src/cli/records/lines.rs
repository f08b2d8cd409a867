//! Standard input as the console producer reads it: a line at a time, each with its key and value.

use std::io::{self, Write};

use anyhow::{Context, bail, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use super::clients::warn_of_unknown;
use crate::client::settings::Settings;
use crate::config::Properties;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct Lines {
    input: BufReader<tokio::io::Stdin>,
    prompts: io::BufWriter<io::Stdout>,
    line: Vec<u8>,
    pub number: u64,
    longest: usize,
    /// Present if lines begin with a key.
    separator: Option<Vec<u8>>,
    key_is_optional: bool,
}

impl Lines {
    pub fn new(mut properties: Properties, longest: usize) -> anyhow::Result<Self> {
        let separator = properties.remove("key.separator").map_or(b"\t".into(), String::into_bytes);
        ensure!(!separator.is_empty(), "key.separator is empty");
        let mut settings = Settings(&mut properties);
        let separator = settings.take("parse.key", false)?.then_some(separator);
        let key_is_optional = settings.take("ignore.error", false)?;
        warn_of_unknown(&properties);
        let input = BufReader::with_capacity(256 << 10, tokio::io::stdin());
        let prompts = io::BufWriter::new(io::stdout());
        Ok(Self {
            input,
            prompts,
            line: Vec::new(),
            number: 0,
            longest,
            separator,
            key_is_optional,
        })
    }

    /// Begins the next line. That nobody reads the prompts is no reason to drop the input.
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

    /// The line's key and value.
    pub fn split(&self) -> anyhow::Result<(Option<&[u8]>, &[u8])> {
        let line = self.line.strip_suffix(b"\n").unwrap_or(&self.line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        let line = line.strip_prefix(BYTE_ORDER_MARK).filter(|_| self.number == 1).unwrap_or(line);
        let Some(separator) = &self.separator else { return Ok((None, line)) };
        match line.windows(separator.len()).position(|window| window == separator) {
            Some(at) => Ok((Some(&line[..at]), &line[at + separator.len()..])),
            None if self.key_is_optional => Ok((None, line)),
            None => {
                bail!("No key found on line {}: {}", self.number, String::from_utf8_lossy(line))
            }
        }
    }
}
