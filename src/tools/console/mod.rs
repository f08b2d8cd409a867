//! The web console, and the lessons that run in it and in a terminal.
//!
//! The [`observer`] follows any cluster through ZooKeeper and the Kafka protocol. What it sees,
//! and the data of the [`pictures`], goes into one [`recording`], which the [`api`] serves to the
//! JavaScript in `page/`. Under `zurau demo`, the [`classroom`] adds faults and clients, which the
//! [`lessons`] use. All text for users is in `words/`.

mod api;
mod class;
mod classroom;
mod errors;
pub mod lessons;
mod narration;
mod observer;
mod pictures;
mod recording;
mod words;

use std::time::Duration;

use anyhow::Context;
pub use api::save_page;
pub use api::{Access, ClassSocket, Listener, Login};
pub use class::{Class, Logins};
pub use classroom::Classroom;
pub use observer::{ClusterAddress, Lane, Observer};
pub use pictures::{Picture, RecordPlace};
use tokio::sync::watch;
use tokio::time::timeout;
pub use words::{Language, Phrase};

/// The timeout for anything that should happen within seconds.
const WAIT_LIMIT: Duration = Duration::from_secs(60);

/// Awaits `work` for up to [`WAIT_LIMIT`]. `what` names it in the error, as in "the new topic".
async fn wait_for<T>(what: &str, work: impl Future<Output = T>) -> anyhow::Result<T> {
    let outcome = timeout(WAIT_LIMIT, work).await.ok();
    outcome.with_context(|| format!("Waited {} s in vain for {what}", WAIT_LIMIT.as_secs()))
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
