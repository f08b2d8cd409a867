//! A tool's standard output, as text or as JSON.

use std::io::{self, Write};

use serde::Serialize;

/// `println!` for a tool that has work left to do. A reader that has gone, such as `head`, must
/// not leave a change half made, so that alone is no error.
macro_rules! say {
    ($($line:tt)*) => {{
        use std::io::Write as _;
        match writeln!(std::io::stdout(), $($line)*) {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {}
            written => written?,
        }
    }};
}
pub(crate) use say;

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
        if self.is_json() {
            return Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?);
        }
        let mut out = io::BufWriter::new(io::stdout().lock());
        text(&mut out, value)?;
        Ok(out.flush()?)
    }
}
