//! What people run: the command line, the demo, the web console and its lessons.
//!
//! This crate is a part of zurau and has no stable API of its own.

mod broker_http;
mod cli;
mod console;
pub mod demo;

pub use cli::main;
