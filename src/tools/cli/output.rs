//! A tool's two output streams, and the choice between text and JSON.
//!
//! A closed pipe, as after `| head`, must neither interrupt a change nor alter the exit code. It
//! ends only a tool that would otherwise print for ever.

use std::io::{self, Write};

use serde::Serialize;

/// `println!` that ignores a closed pipe.
macro_rules! say {
    ($($line:tt)*) => {{
        use std::io::Write as _;
        let written = writeln!(std::io::stdout(), $($line)*);
        $crate::cli::output::ignore_closed_pipe(written.map_err(Into::into))?
    }};
}
pub(crate) use say;

/// `eprintln!` that does not panic. If standard error fails, there is nowhere to report that.
macro_rules! say_error {
    ($($line:tt)*) => {{
        use std::io::Write as _;
        let _ = writeln!(std::io::stderr(), $($line)*);
    }};
}
pub(crate) use say_error;

/// Turns a broken pipe error into success.
pub fn ignore_closed_pipe(outcome: anyhow::Result<()>) -> anyhow::Result<()> {
    let kind = outcome.as_ref().err().and_then(|error| error.downcast_ref()).map(io::Error::kind);
    if kind == Some(io::ErrorKind::BrokenPipe) { Ok(()) } else { outcome }
}

/// Text as one word of a command that is printed for somebody to run.
pub fn shell_word(text: &str) -> String {
    let plain =
        !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "/._-:".contains(c));
    if plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[derive(clap::Args)]
pub struct OutputArgs {
    /// How to print what is listed or described
    #[arg(long, value_enum, default_value_t = Format::Text, value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl OutputArgs {
    pub fn is_json(&self) -> bool {
        self.output == Format::Json
    }

    /// Prints `value` as one line of JSON, or lets `text` print it.
    pub fn print<T: Serialize + ?Sized>(
        &self,
        value: &T,
        text: impl FnOnce(&mut dyn Write, &T) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        ignore_closed_pipe(self.print_update(value, text))
    }

    /// [`Self::print`] for a tool that prints again and again. It fails when the reader has gone.
    pub fn print_update<T: Serialize + ?Sized>(
        &self,
        value: &T,
        text: impl FnOnce(&mut dyn Write, &T) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        if self.is_json() {
            return Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?);
        }
        let mut out = io::BufWriter::new(io::stdout().lock());
        text(&mut out, value)?;
        Ok(out.flush()?)
    }
}
