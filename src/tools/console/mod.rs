//! The web console, and the lessons that run in it and in a terminal.
//!
//! The [`observer`] follows any cluster through ZooKeeper and the Kafka protocol. The [`api`] hands
//! what it sees to the files in `page/`. Around a cluster of the launcher's own, a [`classroom`]
//! adds faults and clients, with which the [`lessons`] act. All wording is in `words/`.

mod api;
mod classroom;
pub mod lessons;
mod observer;
mod words;

use std::time::Duration;

use anyhow::Context;
pub use api::{Access, Listener, Login};
pub use classroom::Classroom;
pub use observer::{Lane, Observer, Route};
use tokio::sync::watch;
use tokio::time::timeout;
pub use words::{Language, Phrase};

/// After this long, something that should happen within seconds counts as never happening.
const PATIENCE: Duration = Duration::from_secs(60);

/// Gives `work` its time. `what` completes "waited for".
async fn patiently<T>(what: &str, work: impl Future<Output = T>) -> anyhow::Result<T> {
    let outcome = timeout(PATIENCE, work).await.ok();
    outcome.with_context(|| format!("Waited {} s in vain for {what}", PATIENCE.as_secs()))
}

/// Looks at a value now and after each change, until `probe` finds something in it.
async fn until<State, T>(
    state: &watch::Sender<State>,
    mut probe: impl FnMut(&State) -> Option<T>,
) -> T {
    let mut state = state.subscribe();
    loop {
        if let Some(found) = probe(&state.borrow_and_update()) {
            return found;
        }
        state.changed().await.expect("the sender is borrowed");
    }
}
