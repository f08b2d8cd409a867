//! The command line: a file per tool.
