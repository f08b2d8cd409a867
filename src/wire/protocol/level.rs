//! The table of levels: what each value of `inter.broker.protocol.version` changes.
//!
//! A level decides what a broker sends and stores. What it accepts does not depend on it, because
//! the brokers of one cluster are at two levels while theirs is being raised. [`since`] says what
//! the version of a received request means.
//!
//! The records of `__consumer_offsets` and `__transaction_state` are not in the table, because
//! Kafka writes them in the same versions at all of these levels.

use std::fmt;
use std::str::FromStr;

use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

use super::Api;
use crate::config::Settings;

/// The first version of a request between brokers that has a feature.
pub mod since {
    pub const LEADER_AND_ISR_TOPIC_IDS: i16 = 5;
    pub const LEADER_AND_ISR_RECOVERY_STATE: i16 = 6;
    pub const UPDATE_METADATA_TOPIC_IDS: i16 = 7;
    pub const STOP_REPLICA_LEADER_EPOCHS: i16 = 3;
    pub const FETCH_DIVERGING_EPOCH: i16 = 12;
    pub const FETCH_TOPIC_IDS: i16 = 13;
    pub const FETCH_REPLICA_STATE: i16 = 15;
    pub const ALTER_PARTITION_RECOVERY_STATE: i16 = 1;
    pub const ALTER_PARTITION_TOPIC_IDS: i16 = 2;
    pub const ALTER_PARTITION_BROKER_EPOCHS: i16 = 3;
}

macro_rules! levels {
    ($($($level:ident $name:literal),+;)*) => {
        /// A value of `inter.broker.protocol.version`. Many levels change only KRaft, and so
        /// behave here as the one before them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum InterBrokerVersion {
            $($($level,)+)*
        }

        impl InterBrokerVersion {
            /// The oldest is first.
            pub const ALL: &[Self] = &[$($(Self::$level,)+)*];

            pub const fn name(self) -> &'static str {
                match self {
                    $($(Self::$level => $name,)+)*
                }
            }
        }
    };
}

levels! {
    V2_4Iv0 "2.4-IV0", V2_4Iv1 "2.4-IV1";
    V2_5Iv0 "2.5-IV0";
    V2_6Iv0 "2.6-IV0";
    V2_7Iv0 "2.7-IV0", V2_7Iv1 "2.7-IV1", V2_7Iv2 "2.7-IV2";
    V2_8Iv0 "2.8-IV0", V2_8Iv1 "2.8-IV1";
    V3_0Iv0 "3.0-IV0", V3_0Iv1 "3.0-IV1";
    V3_1Iv0 "3.1-IV0";
    V3_2Iv0 "3.2-IV0";
    V3_3Iv0 "3.3-IV0", V3_3Iv1 "3.3-IV1", V3_3Iv2 "3.3-IV2", V3_3Iv3 "3.3-IV3";
    V3_4Iv0 "3.4-IV0";
    V3_5Iv0 "3.5-IV0", V3_5Iv1 "3.5-IV1", V3_5Iv2 "3.5-IV2";
    V3_6Iv0 "3.6-IV0", V3_6Iv1 "3.6-IV1", V3_6Iv2 "3.6-IV2";
    V3_7Iv0 "3.7-IV0", V3_7Iv1 "3.7-IV1", V3_7Iv2 "3.7-IV2", V3_7Iv3 "3.7-IV3", V3_7Iv4 "3.7-IV4";
    V3_8Iv0 "3.8-IV0";
    V3_9Iv0 "3.9-IV0";
}

use InterBrokerVersion::*;

/// The settings whose default Kafka changed, each with the first level of the release that did.
const CHANGED_DEFAULTS: &[(&str, InterBrokerVersion, &str)] = &[
    ("message.max.bytes", V2_5Iv0, "1048588"),
    ("replica.lag.time.max.ms", V2_5Iv0, "30000"),
    ("transaction.abort.timed.out.transaction.cleanup.interval.ms", V2_5Iv0, "10000"),
    ("zookeeper.session.timeout.ms", V2_5Iv0, "18000"),
    ("fetch.max.bytes", V2_5Iv0, "57671680"),
    ("ssl.enabled.protocols", V2_6Iv0, "TLSv1.2,TLSv1.3"),
    ("log.message.format.version", V3_0Iv1, "3.0-IV1"),
    ("producer.id.expiration.ms", V3_4Iv0, "86400000"),
];

impl InterBrokerVersion {
    pub const NEWEST: Self = V3_9Iv0;

    /// The level that a broker with these settings runs at. It is settled before the broker opens
    /// its logs, and stays until the process ends.
    pub fn of(settings: &Settings) -> Self {
        settings.level()
    }

    /// The version at which one broker sends `R` to another. What is not listed, such as a login,
    /// a broker sends as any client does.
    pub fn version_of<R: Request>(self) -> i16 {
        let steps: &[(Self, i16)] = match R::KEY {
            FetchRequest::KEY => &[
                (V2_4Iv0, 11),
                (V2_7Iv1, 12),
                (V3_1Iv0, 13),
                (V3_5Iv0, 14),
                (V3_5Iv1, 15),
                (V3_7Iv4, 16),
                (V3_9Iv0, 17),
            ],
            ListOffsetsRequest::KEY => {
                &[(V2_4Iv0, 5), (V2_8Iv0, 6), (V3_0Iv1, 7), (V3_5Iv0, 8), (V3_9Iv0, 9)]
            }
            // Kafka sends version 3 at 2.4-IV0. That has no tagged fields, by which a replica
            // reports lost records, and every release that knows the level answers version 4.
            LeaderAndIsrRequest::KEY => &[(V2_4Iv0, 4), (V2_8Iv1, 5), (V3_2Iv0, 6), (V3_4Iv0, 7)],
            StopReplicaRequest::KEY => &[(V2_4Iv0, 1), (V2_4Iv1, 2), (V2_6Iv0, 3), (V3_4Iv0, 4)],
            UpdateMetadataRequest::KEY => &[(V2_4Iv0, 5), (V2_4Iv1, 6), (V2_8Iv1, 7), (V3_4Iv0, 8)],
            ControlledShutdownRequest::KEY => &[(V2_4Iv0, 2), (V2_4Iv1, 3)],
            OffsetForLeaderEpochRequest::KEY => &[(V2_4Iv0, 3), (V2_8Iv0, 4)],
            WriteTxnMarkersRequest::KEY => &[(V2_4Iv0, 0), (V2_8Iv0, 1)],
            // This is only an upper bound: the controller's release decides what it serves.
            AlterPartitionRequest::KEY => &[(V2_4Iv0, 1), (V2_8Iv0, 3)],
            _ => return Api::of::<R>().client_version,
        };
        steps.iter().rfind(|(from, _)| *from <= self).expect("each row starts at the oldest").1
    }

    /// Like [`Self::version_of`], for a request about a topic whose id is not known. Just after
    /// the level was raised, the controller may not have given it one yet.
    pub fn version_without_topic_ids<R: Request>(self) -> i16 {
        let first_without_names = match R::KEY {
            FetchRequest::KEY => since::FETCH_TOPIC_IDS,
            AlterPartitionRequest::KEY => since::ALTER_PARTITION_TOPIC_IDS,
            _ => i16::MAX,
        };
        self.version_of::<R>().min(first_without_names - 1)
    }

    /// Whether the controller keeps `/feature` enabled (KIP-584).
    pub fn has_features(self) -> bool {
        self >= V2_7Iv0
    }

    /// Whether a follower learns where its log diverges from the answer to a Fetch (KIP-595).
    pub fn truncates_on_fetch(self) -> bool {
        self >= V2_7Iv1
    }

    /// Whether a leader asks the controller to change the ISR, instead of writing it (KIP-497).
    pub fn has_alter_partition(self) -> bool {
        self >= V2_7Iv2
    }

    /// Whether topics are given ids (KIP-516).
    pub fn has_topic_ids(self) -> bool {
        self >= V2_8Iv0
    }

    /// Whether a broker gets blocks of producer ids from the controller (KIP-730).
    pub fn allocates_producer_ids(self) -> bool {
        self >= V3_0Iv0
    }

    /// Whether new records are in format 2 whatever `message.format.version` says (KIP-724).
    pub fn ignores_message_format(self) -> bool {
        self >= V3_0Iv1
    }

    /// Whether an unclean election marks the partition as recovering (KIP-704).
    pub fn has_leader_recovery(self) -> bool {
        self >= V3_2Iv0
    }

    /// The version of the JSON under `/brokers/ids`.
    pub fn broker_znode_version(self) -> u8 {
        if self.has_features() { 5 } else { 4 }
    }

    /// The version of the JSON in `/feature`.
    pub fn feature_znode_version(self) -> u8 {
        if self >= V3_3Iv0 { 2 } else { 1 }
    }

    /// The oldest level at which a controller enables `/feature` in this version, and gives topics
    /// ids if they have them. `None` for a version that no level writes.
    pub fn shown_by_znodes(feature_version: u8, has_topic_ids: bool) -> Option<Self> {
        let writes_them = |level: &Self| {
            level.has_features()
                && level.feature_znode_version() >= feature_version
                && (level.has_topic_ids() || !has_topic_ids)
        };
        Self::ALL.iter().copied().find(writes_them)
    }

    /// Whether a controller at this level leaves `/feature` as it is. `shown` is what
    /// [`Self::shown_by_znodes`] gives, or `None` if `/feature` is not enabled.
    pub fn agrees_with_znodes(self, shown: Option<Self>) -> bool {
        let version = |level: Self| level.has_features().then(|| level.feature_znode_version());
        version(self) == shown.and_then(version)
    }

    /// Whether the settings that Kafka 2.4 lacks are listed, and can be given to a topic.
    pub(crate) fn has_later_settings(self) -> bool {
        self >= V2_5Iv0
    }

    /// The default of a broker setting, if at this level it is not Kafka 2.4's.
    pub(crate) fn changed_default(self, name: &str) -> Option<&'static str> {
        if name == "inter.broker.protocol.version" {
            return Some(self.name());
        }
        Self::changes_of_default(name).filter(|(from, _)| *from <= self).last().map(|(_, it)| it)
    }

    /// Each later default of a broker setting, with the level from which it holds.
    pub(crate) fn changes_of_default(name: &str) -> impl Iterator<Item = (Self, &'static str)> {
        CHANGED_DEFAULTS.iter().filter(move |row| row.0 == name).map(|&(_, from, it)| (from, it))
    }

    /// The release of Kafka that brought this level, such as `2.8`.
    pub fn release(self) -> &'static str {
        self.name().split_once('-').map_or(self.name(), |(release, _)| release)
    }

    /// The level that [`Self::release`] stands for. Whoever speaks this level speaks that one too.
    pub fn last_of_release(self) -> Self {
        self.release().parse().expect("a release names a level")
    }
}

/// The level of a new cluster.
impl Default for InterBrokerVersion {
    fn default() -> Self {
        V2_4Iv1
    }
}

impl fmt::Display for InterBrokerVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} is not an inter.broker.protocol.version from 2.4 to 3.9")]
pub struct UnknownLevel(String);

/// Reads `2.8-IV0`, `2.8` or `2.8.2`. A release stands for its last level.
impl FromStr for InterBrokerVersion {
    type Err = UnknownLevel;

    fn from_str(text: &str) -> Result<Self, UnknownLevel> {
        let name = text.match_indices('.').nth(1).map_or(text, |(dot, _)| &text[..dot]);
        let named = Self::ALL.iter().rfind(|level| level.name() == name || level.release() == name);
        named.copied().ok_or_else(|| UnknownLevel(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn level(name: &str) -> InterBrokerVersion {
        name.parse().unwrap()
    }

    fn versions(level: InterBrokerVersion) -> [i16; 8] {
        [
            level.version_of::<FetchRequest>(),
            level.version_of::<ListOffsetsRequest>(),
            level.version_of::<OffsetForLeaderEpochRequest>(),
            level.version_of::<LeaderAndIsrRequest>(),
            level.version_of::<StopReplicaRequest>(),
            level.version_of::<UpdateMetadataRequest>(),
            level.version_of::<ControlledShutdownRequest>(),
            level.version_of::<WriteTxnMarkersRequest>(),
        ]
    }

    #[test]
    fn a_release_names_its_last_level() {
        assert_eq!(
            ["2.4", "2.7.2", "2.8-IV0", "3.7", "3.9.0"].map(level),
            [V2_4Iv1, V2_7Iv2, V2_8Iv0, V3_7Iv4, V3_9Iv0]
        );
        for name in ["", "3", "2.3", "2.9", "2.40", "2.8-IV2", "3.10", "4.0", "4.0-IV0"] {
            assert!(name.parse::<InterBrokerVersion>().is_err(), "{name}");
        }
        assert!(InterBrokerVersion::ALL.iter().all(|&it| level(it.name()) == it));
    }

    /// At its own level, a release sends the newest versions that it has.
    #[test]
    fn brokers_send_what_kafkas_releases_do() {
        assert_eq!(versions(level("2.4")), [11, 5, 3, 4, 2, 6, 3, 0]);
        assert_eq!(versions(level("2.7")), [12, 5, 3, 4, 3, 6, 3, 0]);
        assert_eq!(versions(level("2.8")), [12, 6, 4, 5, 3, 7, 3, 1]);
        assert_eq!(versions(level("3.3")), [13, 7, 4, 6, 3, 7, 3, 1]);
        assert_eq!(versions(level("3.6")), [15, 8, 4, 7, 4, 8, 3, 1]);
        assert_eq!(versions(level("3.9")), [17, 9, 4, 7, 4, 8, 3, 1]);
    }

    #[test]
    fn znodes_show_the_oldest_level_that_writes_them() {
        let shown = InterBrokerVersion::shown_by_znodes;
        assert_eq!(shown(3, true), None);
        assert_eq!(shown(1, false), Some(V2_7Iv0));
        assert_eq!(shown(1, true), Some(V2_8Iv0));
        assert_eq!(shown(2, false), Some(V3_3Iv0));
    }

    #[test]
    fn a_topic_without_an_id_is_named() {
        assert_eq!(V3_9Iv0.version_without_topic_ids::<FetchRequest>(), 12);
        assert_eq!(V2_4Iv1.version_without_topic_ids::<FetchRequest>(), 11);
        assert_eq!(V3_9Iv0.version_without_topic_ids::<AlterPartitionRequest>(), 1);
    }
}
