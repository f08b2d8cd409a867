//! Following `/config/changes`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use serde::Deserialize;

use crate::error::skip_malformed;
use crate::read::parse_json;
use crate::{ConfigEntity, EntityConfig, Error, Result, Subject, Watch, Zookeeper, paths};

/// How long a notification stays for other brokers to read.
const KEPT_MS: i64 = 15 * 60 * 1000;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Deserialize)]
#[serde(untagged)]
enum ChangeJson {
    Version2 { entity_path: String },
    Version1 { entity_type: String, entity_name: String },
}

/// Yields the current settings of entities as they change.
pub struct ConfigWatcher {
    zookeeper: Zookeeper,
    /// `None` until everything has been read, and again whenever a change may have been missed.
    following: Option<Following>,
}

struct Following {
    session: Zookeeper,
    watch: Watch,
    /// The names and creation times of the notifications that were read and still exist.
    seen: VecDeque<(String, i64)>,
}

impl ConfigWatcher {
    pub fn new(zookeeper: Zookeeper) -> Self {
        Self { zookeeper, following: None }
    }

    /// Waits for changes. The first call, and the first after a lost session or a cancelled call,
    /// gives every entity at once. `None` once the connection is closed.
    pub async fn changes(&mut self) -> Option<BTreeMap<ConfigEntity, EntityConfig>> {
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

    async fn read(&mut self) -> Result<BTreeMap<ConfigEntity, EntityConfig>> {
        let from_scratch = self.following.is_none();
        let (session, mut seen) = match self.following.take() {
            Some(Following { session, watch, seen }) => {
                watch.fired().await;
                (session, seen)
            }
            None => (self.zookeeper.session().await?, VecDeque::new()),
        };
        let watch = session.watch(&Subject::ConfigChanges).await?;
        let announced = read_notifications(&session, &mut seen).await?;
        let entities = if from_scratch { session.config_entities().await? } else { announced };
        let changes = session.configs(&entities).await?;
        purge(&session, &mut seen).await?;
        self.following = Some(Following { session, watch, seen });
        Ok(changes)
    }
}

/// The entities named by the notifications that are not in `seen` yet.
async fn read_notifications(
    session: &Zookeeper,
    seen: &mut VecDeque<(String, i64)>,
) -> Result<Vec<ConfigEntity>> {
    let names = session.list(paths::CONFIG_CHANGES).await?.unwrap_or_default();
    seen.retain(|(name, _)| names.binary_search(name).is_ok());
    let known: BTreeSet<&String> = seen.iter().map(|(name, _)| name).collect();
    let new: Vec<String> = names.into_iter().filter(|name| !known.contains(name)).collect();
    let read: Vec<_> = session
        .get_each(
            &new,
            |name| path_of(name),
            |path, data, stat| Ok((skip_malformed(decode(path, data)), stat.ctime)),
        )
        .await?;
    let mut entities = BTreeSet::new();
    for (name, (entity, created_ms)) in read {
        seen.push_back((name, created_ms));
        entities.extend(entity);
    }
    Ok(entities.into_iter().collect())
}

/// Deletes the notifications that are old by ZooKeeper's own clock, as the newest one shows it.
async fn purge(session: &Zookeeper, seen: &mut VecDeque<(String, i64)>) -> Result<()> {
    let Some(&(_, now_ms)) = seen.back() else { return Ok(()) };
    let old = seen.iter().take_while(|(_, created_ms)| now_ms - created_ms > KEPT_MS).count();
    session.delete_each(seen.drain(..old).map(|(name, _)| path_of(&name)).collect()).await
}

fn path_of(name: &str) -> String {
    format!("{}/{name}", paths::CONFIG_CHANGES)
}

fn decode(path: &str, data: &[u8]) -> Result<ConfigEntity> {
    let entity = match parse_json(path, data)? {
        ChangeJson::Version2 { entity_path } => entity_path,
        ChangeJson::Version1 { entity_type, entity_name } => format!("{entity_type}/{entity_name}"),
    };
    entity.parse().map_err(|reason| Error::malformed(path, reason))
}
