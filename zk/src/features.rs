//! `/feature`, which says whether the cluster's level has feature versioning (KIP-584). No release
//! of Kafka defines a feature for ZooKeeper mode, so its list is normally empty.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::json::keep_unknown_fields;
use crate::read::parse_json;
use crate::write::{Operation, to_json};
use crate::{Result, Versioned, ZkVersion, Zookeeper, paths};

const ENABLED: i32 = 1;
/// The version of the znode that gives each feature a lowest level too.
const VERSION_WITH_MINIMUM: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Features {
    /// The version of the znode's JSON, which follows the controller's level.
    pub version: u8,
    pub is_enabled: bool,
    /// The level of each feature.
    pub finalized: BTreeMap<String, i16>,
}

#[derive(Serialize, Deserialize)]
struct FeaturesJson {
    #[serde(default)]
    features: BTreeMap<String, LevelsJson>,
    status: i32,
    #[serde(default)]
    version: u8,
}

#[derive(Serialize, Deserialize)]
struct LevelsJson {
    #[serde(skip_serializing_if = "Option::is_none")]
    min_version_level: Option<i16>,
    max_version_level: i16,
}

impl Zookeeper {
    pub async fn features(&self) -> Result<Option<Versioned<Features>>> {
        let Some((data, stat)) = self.get(paths::FEATURE).await? else { return Ok(None) };
        Ok(Some(Versioned::at(&stat, decode(&data)?)))
    }

    /// Makes the znode agree with the controller's level. A level without feature versioning
    /// creates none, but disables one that a higher level has left.
    pub async fn set_feature_versioning(&self, is_enabled: bool, version: u8) -> Result<()> {
        loop {
            let stored = self.get(paths::FEATURE).await?;
            let (data, stat) = stored.unzip();
            let Some(data) = rewritten(data.as_deref(), is_enabled, version) else { return Ok(()) };
            let expected = stat.map(|stat| ZkVersion(stat.version));
            if self.transact(&[Operation::replace(paths::FEATURE, data, expected)]).await?.is_ok() {
                return Ok(());
            }
        }
    }
}

fn decode(data: &[u8]) -> Result<Features> {
    let FeaturesJson { features, status, version } = parse_json(paths::FEATURE, data)?;
    let finalized = features.into_iter().map(|(name, it)| (name, it.max_version_level)).collect();
    Ok(Features { version, is_enabled: status == ENABLED, finalized })
}

/// The data to write, unless the znode can stay as it is.
fn rewritten(stored: Option<&[u8]>, is_enabled: bool, version: u8) -> Option<Vec<u8>> {
    let enabled = stored.and_then(|data| decode(data).ok()).filter(|it| it.is_enabled);
    if enabled.as_ref().map(|it| it.version) == is_enabled.then_some(version) {
        return None;
    }
    let kept = enabled.filter(|_| is_enabled).into_iter().flat_map(|it| it.finalized);
    let features = kept.map(|(name, level)| {
        let min_version_level = (version == VERSION_WITH_MINIMUM).then_some(level);
        (name, LevelsJson { min_version_level, max_version_level: level })
    });
    let ours = FeaturesJson { features: features.collect(), status: is_enabled.into(), version };
    // A broker refuses a version that it does not know, so the stored one must not be kept.
    let mut stored: serde_json::Value =
        parse_json("", stored.unwrap_or_default()).unwrap_or_default();
    stored.as_object_mut().map(|fields| fields.shift_remove("version"));
    Some(keep_unknown_fields(&to_json(&stored), to_json(&ours)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(stored: Option<&str>, is_enabled: bool, version: u8) -> Option<String> {
        let data = rewritten(stored.map(str::as_bytes), is_enabled, version)?;
        Some(String::from_utf8(data).unwrap())
    }

    #[test]
    fn the_znode_follows_the_controllers_level() {
        let (enabled, disabled) = (
            r#"{"features":{},"status":1,"version":2}"#,
            r#"{"features":{},"status":0,"version":1}"#,
        );

        for stored in [None, Some(disabled), Some("garbage")] {
            assert_eq!(after(stored, true, 2).as_deref(), Some(enabled));
            assert_eq!(after(stored, false, 1), None);
        }
        assert_eq!(after(Some(enabled), true, 2), None);
        assert_eq!(after(Some(enabled), false, 1).as_deref(), Some(disabled));
    }

    #[test]
    fn a_change_of_version_keeps_features_and_unknown_fields() {
        let stored = r#"{"features":{"a":{"max_version_level":3}},"status":1,"version":2,"z":7}"#;

        assert_eq!(
            after(Some(stored), true, 1).unwrap(),
            r#"{"features":{"a":{"min_version_level":3,"max_version_level":3}},"status":1,"version":1,"z":7}"#
        );
    }
}
