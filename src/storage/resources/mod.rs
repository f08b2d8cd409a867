//! What the whole process shares: memory, file descriptors and threads.

pub mod memory;
pub mod open_files;
pub mod threads;
