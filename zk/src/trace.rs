//! Tells a tracer, if the process has one, of each write and of each watch that fires.

use std::sync::OnceLock;

use zookeeper_client::{Error as ClientError, EventType, WatchedEvent};

static TRACER: OnceLock<&'static dyn Tracer> = OnceLock::new();

pub trait Tracer: Sync {
    /// Called just before a multi is sent. The data may hold secrets.
    fn sending(&self, changes: &[Change]) -> Option<Box<dyn SentWrite>>;
    /// Called by the task that waited for the watch.
    fn watch_fired(&self, event: &'static str, path: &str);
}

/// A multi that is in flight. It is dropped if no answer comes.
pub trait SentWrite: Send {
    /// A refusal names the znode at fault, and ZooKeeper's error, such as `NODE_EXISTS`.
    fn answered(self: Box<Self>, refusal: Option<(&str, &'static str)>);
}

/// One operation of a multi.
pub struct Change<'a> {
    /// `create`, `set` or `delete`.
    pub action: &'static str,
    pub path: &'a str,
    pub data: &'a [u8],
}

/// A process keeps its first tracer.
pub fn install(tracer: &'static dyn Tracer) {
    TRACER.get_or_init(|| tracer);
}

pub(crate) fn tracer() -> Option<&'static dyn Tracer> {
    TRACER.get().copied()
}

pub(crate) fn error_name(error: &ClientError) -> &'static str {
    match error {
        ClientError::NodeExists => "NODE_EXISTS",
        ClientError::NoNode => "NO_NODE",
        ClientError::BadVersion => "BAD_VERSION",
        ClientError::NotEmpty => "NOT_EMPTY",
        ClientError::NoAuth => "NO_AUTH",
        _ => "REFUSED",
    }
}

pub(crate) fn watch_fired(event: &WatchedEvent) {
    let Some(tracer) = tracer() else { return };
    let name = match event.event_type {
        EventType::NodeCreated => "created",
        EventType::NodeDeleted => "deleted",
        EventType::NodeDataChanged => "changed",
        EventType::NodeChildrenChanged => "children",
        EventType::Session => "session",
    };
    tracer.watch_fired(name, &event.path);
}
