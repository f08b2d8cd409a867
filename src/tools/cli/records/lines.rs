//! Standard input as the console producer reads it: a line at a time.

use std::io::{self, Write};

use anyhow::{Context, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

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

    /// The line that was read last, without its line end.
    pub fn current(&self) -> &[u8] {
        let line = self.line.strip_suffix(b"\n").unwrap_or(&self.line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        line.strip_prefix(BYTE_ORDER_MARK).filter(|_| self.number == 1).unwrap_or(line)
    }
}
