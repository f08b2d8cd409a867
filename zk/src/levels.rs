//! What ZooKeeper holds about the cluster's `inter.broker.protocol.version`. Kafka stores it
//! nowhere, so each zurau broker notes its own in `/zurau/levels/ID`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::skip_malformed;
use crate::read::parse_json;
use crate::write::{Operation, to_json};
use crate::{BrokerId, Result, TopicName, ZkVersion, Zookeeper, paths};

/// Once topics have ids, all of them do, but for those that the controller has yet to see.
const TOPICS_SAMPLED: usize = 100;

#[derive(Serialize, Deserialize)]
struct NoteJson {
    level: String,
    is_guess: bool,
    /// The session that wrote the note.
    session: i64,
}

/// The level at which zurau last started as one broker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NotedLevel {
    pub level: String,
    /// Whether the level is only the lower bound that the znodes gave.
    pub is_guess: bool,
    /// Whether the session that wrote the note holds the broker's registration. If another does,
    /// it may be that of a Java broker.
    pub is_current: bool,
}

#[derive(Deserialize)]
struct RegistrationJson {
    #[serde(default)]
    version: u8,
}

#[derive(Deserialize)]
struct ControllerJson {
    #[serde(rename = "kraftControllerEpoch")]
    kraft_epoch: Option<i32>,
}

impl Zookeeper {
    pub async fn note_level(&self, broker: BrokerId, level: &str, is_guess: bool) -> Result<()> {
        let (path, session) = (paths::level(broker), self.client().await?.session_id().0);
        let data = to_json(&NoteJson { level: level.to_owned(), is_guess, session });
        loop {
            let stored = self.get(&path).await?.map(|(_, stat)| ZkVersion(stat.version));
            if stored.is_none() {
                self.ensure(&[paths::LEVELS]).await?;
            }
            if self.transact(&[Operation::replace(&path, data.clone(), stored)]).await?.is_ok() {
                return Ok(());
            }
        }
    }

    pub async fn noted_levels(&self) -> Result<BTreeMap<BrokerId, NotedLevel>> {
        let ids: Vec<BrokerId> = self.list_as(paths::LEVELS).await?;
        let (notes, sessions): (Vec<(_, NoteJson)>, BTreeMap<_, i64>) = tokio::try_join!(
            self.get_each(&ids, |&id| paths::level(id), |path, it, _| parse_json(path, it)),
            self.get_each(&ids, |&id| paths::broker(id), |_, _, it| Ok(it.ephemeral_owner)),
        )?;
        let noted = notes.into_iter().map(|(id, NoteJson { level, is_guess, session })| {
            (id, NotedLevel { level, is_guess, is_current: sessions.get(&id) == Some(&session) })
        });
        Ok(noted.collect())
    }

    /// The version of the JSON in each broker's registration, which follows that broker's level.
    pub async fn registration_versions(&self) -> Result<BTreeMap<BrokerId, u8>> {
        let ids: Vec<BrokerId> = self.list_as(paths::BROKERS).await?;
        let version = |path: &str, data: &[u8], _: &_| {
            Ok(parse_json::<RegistrationJson>(path, data)?.version)
        };
        self.get_each(&ids, |&id| paths::broker(id), version).await
    }

    pub async fn has_topic_ids(&self) -> Result<bool> {
        let mut topics: Vec<TopicName> = self.topics().await?;
        topics.truncate(TOPICS_SAMPLED);
        let ids: Vec<(TopicName, bool)> = self
            .get_each(&topics, paths::topic, |path, data, _| {
                Ok(parse_json::<serde_json::Value>(path, data)?["topic_id"].is_string())
            })
            .await?;
        Ok(ids.iter().any(|&(_, has_id)| has_id))
    }

    /// Whether a KRaft controller has taken the cluster over, as it does in a migration.
    pub async fn has_kraft_controller(&self) -> Result<bool> {
        let Some((data, _)) = self.get(paths::CONTROLLER).await? else { return Ok(false) };
        let znode = skip_malformed(parse_json::<ControllerJson>(paths::CONTROLLER, &data));
        Ok(znode.and_then(|it| it.kraft_epoch).is_some_and(|epoch| epoch >= 0))
    }
}
