//! How the limit on open files is shared among logs, clients, brokers and the HTTP listener.
//!
//! Each kind of user has a largest count. The counts add up to more than the limit, because the
//! logs close the files that they are not using when descriptors run short. The last descriptors
//! are therefore guarded by their number too: the kernel gives out the lowest free one, so a high
//! number shows that all below it are taken.

use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};

/// For ZooKeeper, connections to other brokers, checkpoints and the runtime.
const MISCELLANEOUS: usize = 32;

static LIMIT: LazyLock<usize> = LazyLock::new(|| {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    limit.min(i32::MAX as u64) as usize
});

/// The most files that the logs keep open or mapped. Half of Linux's 65,530 mappings are left to
/// the allocator.
pub fn max_log_files() -> usize {
    (*LIMIT / 2).min(32_768)
}

pub fn most_client_connections() -> usize {
    (*LIMIT / 8 * 5).saturating_sub(MISCELLANEOUS)
}

/// How many connections other brokers may open after clients have reached a limit.
pub fn reserve_for_brokers() -> usize {
    (*LIMIT / 16).min(1024)
}

pub fn most_http_connections() -> usize {
    (*LIMIT / 16).min(1024)
}

/// Who wants to keep a descriptor. What none of them may keep is left for writes to the logs,
/// which must not fail.
#[derive(Clone, Copy)]
pub enum Holder {
    /// A fetch, whose answer keeps a segment open until a slow client has read it.
    Reader,
    Client,
    Broker,
}

impl Holder {
    pub fn may_keep(self, descriptor: &impl AsRawFd) -> bool {
        let parts_of_32 = match self {
            Self::Reader => 28,
            Self::Client => 29,
            Self::Broker => 30,
        };
        (descriptor.as_raw_fd() as usize) < *LIMIT / 32 * parts_of_32
    }
}
