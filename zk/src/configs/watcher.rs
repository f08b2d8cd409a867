//! Following `/config/changes`.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use crate::feed::Feed;
use crate::read::parse_json;
use crate::{ConfigEntity, EntityConfig, Error, Result, Zookeeper, paths};

const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Deserialize)]
#[serde(untagged)]
enum ChangeJson {
    Version2 { entity_path: String },
    Version1 { entity_type: String, entity_name: String },
}

/// Each entity's settings, or `None` if its znode is malformed.
pub type ConfigChanges = BTreeMap<ConfigEntity, Option<EntityConfig>>;

/// Yields the current settings of entities as they change.
pub struct ConfigWatcher {
    zookeeper: Zookeeper,
    /// `None` until everything has been read, and again whenever a change may have been missed.
    feed: Option<Feed>,
}

impl ConfigWatcher {
    pub fn new(zookeeper: Zookeeper) -> Self {
        Self { zookeeper, feed: None }
    }

    /// Waits for changes. The first call, and the first after a lost session or a cancelled call,
    /// gives every entity at once. `None` once the connection is closed.
    pub async fn changes(&mut self) -> Option<ConfigChanges> {
        loop {
            match self.read().await {
                Ok(changes) => return Some(changes),
                Err(Error::Closed) => return None,
                Err(Error::SessionEnded) => {}
                Err(error) => {
                    tracing::warn!("Cannot read the changed settings: {error}");
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    async fn read(&mut self) -> Result<ConfigChanges> {
        let (entities, feed) = match self.feed.take() {
            Some(mut feed) => (feed.next(decode).await?, feed),
            None => {
                let feed = Feed::open(&self.zookeeper, &[paths::CONFIG_CHANGES]).await?;
                (feed.session.config_entities().await?, feed)
            }
        };
        let changes = feed.session.configs_if_readable(&entities).await?;
        self.feed = Some(feed);
        Ok(changes)
    }
}

fn decode(path: &str, data: &[u8]) -> Result<ConfigEntity> {
    let entity = match parse_json(path, data)? {
        ChangeJson::Version2 { entity_path } => entity_path,
        ChangeJson::Version1 { entity_type, entity_name } => format!("{entity_type}/{entity_name}"),
    };
    entity.parse().map_err(|reason| Error::malformed(path, reason))
}
