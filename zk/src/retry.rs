//! Work that nobody will ask for again, and so has to outlast any trouble with ZooKeeper.

use std::time::Duration;

use crate::{Error, Result};

const PAUSE: Duration = Duration::from_millis(200);

/// Repeats an attempt until it succeeds. `None` once the connection has been closed for good.
pub async fn persevere<T, F>(purpose: &str, attempt: impl Fn() -> F) -> Option<T>
where
    F: Future<Output = Result<T>>,
{
    loop {
        match attempt().await {
            Ok(outcome) => return Some(outcome),
            Err(Error::Closed) => return None,
            Err(error) => tracing::warn!("cannot {purpose} yet: {error}"),
        }
        tokio::time::sleep(PAUSE).await;
    }
}
