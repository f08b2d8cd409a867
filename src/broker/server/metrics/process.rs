//! The process's own metrics, from `/proc`, under the names that every exporter uses.

use std::fs;

use rustix::param::{clock_ticks_per_second, page_size};
use rustix::process::{Resource, getrlimit};

use super::page::Page;

pub fn write(page: &mut Page, started_ms: i64) {
    page.gauge("process_start_time_seconds", "When the broker started", started_ms / 1000);
    let stat = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    // proc(5) numbers the fields from 1. The second is the program's name, which can hold anything.
    let after_name = stat.rsplit_once(')').map_or("", |(_, rest)| rest);
    let field = |number: usize| after_name.split_whitespace().nth(number - 3)?.parse::<u64>().ok();
    if let [Some(user), Some(system), Some(threads), Some(pages)] = [14, 15, 20, 24].map(field) {
        let seconds = (user + system) as f64 / clock_ticks_per_second() as f64;
        page.counter("process_cpu_seconds", "CPU time, in the program and in the kernel", seconds);
        page.gauge("process_threads", "Threads", threads);
        let help = "Memory in use, mapped indexes included";
        page.gauge("process_resident_memory_bytes", help, pages * page_size() as u64);
    }
    if let Some(open) = open_descriptors() {
        page.gauge("process_open_fds", "Open file descriptors", open);
    }
    if let Some(limit) = getrlimit(Resource::Nofile).current {
        page.gauge("process_max_fds", "The limit on open file descriptors", limit);
    }
}

/// Since Linux 6.2 the directory's size is their number, which saves listing thousands of them.
fn open_descriptors() -> Option<u64> {
    const DIRECTORY: &str = "/proc/self/fd";
    match fs::metadata(DIRECTORY).ok()?.len() {
        0 => Some(fs::read_dir(DIRECTORY).ok()?.count() as u64),
        count => Some(count),
    }
}
