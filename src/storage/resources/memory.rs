//! How much memory the process may use.

use std::fs;
use std::path::Path;

use itertools::Itertools;

/// The machine's memory, or the least limit of this process's control groups.
pub fn usable() -> u64 {
    let system = rustix::system::sysinfo();
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit_files =
        groups.lines().filter_map(|line| match line.splitn(3, ':').collect_tuple()? {
            (_, "", group) => Some(("/sys/fs/cgroup", group, "memory.max")),
            (_, "memory", group) => Some(("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes")),
            _ => None,
        });
    let limits = limit_files.flat_map(|(root, group, file)| {
        Path::new(group).ancestors().filter_map(move |group| {
            let limit = fs::read_to_string(format!("{root}{}/{file}", group.display())).ok()?;
            limit.trim().parse().ok()
        })
    });
    limits.fold(system.totalram * u64::from(system.mem_unit), u64::min)
}
