//! A limit on a broker's memory and page cache: a control group below the benchmark's own.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, io, process, thread};

use anyhow::{Context, Result};
use itertools::Itertools;

/// How long a killed broker may take to leave its group.
const EXIT_LIMIT: Duration = Duration::from_secs(30);

/// The group in which the benchmark started, and the name of the file that holds a limit.
static OWN_GROUP: LazyLock<Option<(PathBuf, &str)>> = LazyLock::new(|| {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path_of = |wanted| {
        let mut lines = groups.lines().filter_map(|line| line.splitn(3, ':').collect_tuple());
        lines.find_map(|(_, controllers, path)| (controllers == wanted).then_some(path))
    };
    Some(match path_of("memory") {
        Some(path) => (format!("/sys/fs/cgroup/memory{path}").into(), "memory.limit_in_bytes"),
        None => (format!("/sys/fs/cgroup{}", path_of("")?).into(), "memory.max"),
    })
});

/// Dropping it removes the group, so the broker must be dropped first.
pub struct MemoryLimit {
    group: PathBuf,
    limit_file: PathBuf,
}

impl MemoryLimit {
    pub fn new(name: &str, bytes: u64) -> Result<Self> {
        let create = || {
            let (own, limit_file) = OWN_GROUP.as_ref().context("it is in no control group")?;
            let group = own.join(format!("zurau-bench-{}-{name}", process::id()));
            fs::create_dir(&group).with_context(|| format!("cannot make {}", group.display()))?;
            let limit = Self { limit_file: group.join(limit_file), group };
            if !limit.limit_file.exists() {
                enable_memory_below(own).context("its group cannot limit those below it")?;
            }
            limit.set(bytes).map(|()| limit)
        };
        create().context(
            "the benchmark may not limit a broker's memory, so it cannot measure this; \
             start it under `systemd-run --scope -p Delegate=yes`",
        )
    }

    pub fn set(&self, bytes: u64) -> Result<()> {
        let written = fs::write(&self.limit_file, bytes.to_string());
        written.with_context(|| format!("cannot write {}", self.limit_file.display()))
    }

    /// A script, written to `scratch`, that runs `program` within the limit.
    pub fn launcher(&self, program: &Path, scratch: &Path) -> Result<PathBuf> {
        let quoted = |path: &Path| format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"));
        let (members, program) = (quoted(&self.group.join("cgroup.procs")), quoted(program));
        let launcher = scratch.join("limited");
        fs::write(&launcher, format!("#!/bin/sh\necho $$ > {members} && exec {program} \"$@\"\n"))?;
        fs::set_permissions(&launcher, fs::Permissions::from_mode(0o755))?;
        Ok(launcher)
    }
}

impl Drop for MemoryLimit {
    fn drop(&mut self) {
        let started = Instant::now();
        while let Err(error) = fs::remove_dir(&self.group) {
            if started.elapsed() > EXIT_LIMIT {
                return eprintln!("  cannot remove {}: {error}", self.group.display());
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}

/// In version 2, only a group without processes can limit those below it. So the benchmark moves
/// into a group of its own, which systemd removes with the scope.
fn enable_memory_below(own: &Path) -> io::Result<()> {
    let join = |group: &Path| fs::write(group.join("cgroup.procs"), process::id().to_string());
    let below = own.join(format!("zurau-bench-{}", process::id()));
    fs::create_dir(&below)?;
    let enabled =
        join(&below).and_then(|()| fs::write(own.join("cgroup.subtree_control"), "+memory"));
    if enabled.is_err() {
        join(own)?;
        fs::remove_dir(&below)?;
    }
    enabled
}
