//! Topic ids: their text, and giving one to a topic whose znode lacks it.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::alphabet::URL_SAFE;
use base64::engine::general_purpose::{GeneralPurpose, NO_PAD_INDIFFERENT};
use serde_json::json;
use uuid::Uuid;

use crate::json::keep_unknown_fields;
use crate::topics::{VERSION_WITH_ID, decode_with_id};
use crate::write::{Operation, to_json};
use crate::{Result, TopicName, ZkVersion, Zookeeper, paths};

/// Reads every spelling that Kafka reads, so that no id which it accepts is taken for missing.
const TEXT: GeneralPurpose =
    GeneralPurpose::new(&URL_SAFE, NO_PAD_INDIFFERENT.with_decode_allow_trailing_bits(true));

/// Tells a topic from earlier and later ones of its name, from level 2.8 on. It is never nil.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicId(pub Uuid);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a topic id")]
pub struct InvalidTopicId(String);

impl TopicId {
    pub fn random() -> Self {
        loop {
            // On a command line, an id that starts with a dash would be taken for a flag.
            let id = Self(Uuid::new_v4());
            if !id.to_string().starts_with('-') {
                return id;
            }
        }
    }

    /// Reads a field in which the nil UUID means "no id".
    pub fn known(field: Uuid) -> Option<Self> {
        (!field.is_nil()).then_some(Self(field))
    }

    pub fn or_nil(id: Option<Self>) -> Uuid {
        id.map_or(Uuid::nil(), |id| id.0)
    }
}

impl fmt::Display for TopicId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&TEXT.encode(self.0.as_bytes()))
    }
}

impl fmt::Debug for TopicId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for TopicId {
    type Err = InvalidTopicId;

    fn from_str(text: &str) -> Result<Self, InvalidTopicId> {
        let uuid = TEXT.decode(text).ok().and_then(|bytes| Uuid::from_slice(&bytes).ok());
        uuid.and_then(Self::known).ok_or_else(|| InvalidTopicId(text.to_owned()))
    }
}

impl Zookeeper {
    /// Adds each id to its topic's znode, unless that has one already. Returns false if a znode
    /// changed meanwhile, and so may still lack its id.
    pub async fn add_topic_ids(&self, ids: &BTreeMap<TopicName, TopicId>) -> Result<bool> {
        let topics = Vec::from_iter(ids.keys().cloned());
        let read = self.get_each(&topics, paths::topic, |path, data, stat| {
            let (id, _) = decode_with_id(path, data)?;
            Ok(id.is_none().then(|| (data.to_vec(), ZkVersion(stat.version))))
        });
        let stored: Vec<_> = read.await?;
        let writes = stored.into_iter().filter_map(|(topic, lacking)| {
            let (data, version) = lacking?;
            let id = json!({"version": VERSION_WITH_ID, "topic_id": ids[&topic].to_string()});
            let data = keep_unknown_fields(&data, to_json(&id));
            let write = Operation::set(paths::topic(&topic), data, Some(version));
            if !write.fits_a_request() {
                tracing::warn!("Topic {topic} gets no id: its znode has no room for one");
                return None;
            }
            Some(vec![write])
        });
        Ok(self.transact_each(&Vec::from_iter(writes)).await?.iter().all(Result::is_ok))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_prints_as_kafka_prints_it() {
        let id: TopicId = "Uwii69y-SQacoU_vUzE1ow".parse().unwrap();

        assert_eq!(id.0.to_string(), "5308a2eb-dcbe-4906-9ca1-4fef533135a3");
        assert_eq!(id.to_string(), "Uwii69y-SQacoU_vUzE1ow");
        assert_eq!("Uwii69y-SQacoU_vUzE1ow==".parse(), Ok(id));
        for text in ["", "x", "AAAAAAAAAAAAAAAAAAAAAA", "Uwii69y+SQacoU/vUzE1ow"] {
            assert!(text.parse::<TopicId>().is_err(), "{text}");
        }
    }
}
