//! The lessons and the console's page. They need a browser, so a Python program measures them.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::contender::built;

pub fn measure(part: &str) -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let status = Command::new(root.join("target/venv/bin/python"))
        .arg(root.join("integration/measure_console.py"))
        .arg(part)
        .env("ZURAU_BIN", built()?.join("zurau"))
        .status()
        .context("cannot run the Python that `make bench` installs")?;
    ensure!(status.success(), "measure_console.py ended with {status}");
    Ok(())
}
