//! The rule that chooses a broker's level from what is known of its cluster.

use std::collections::BTreeMap;
use std::fmt;

use zurau_wire::ids::BrokerId;
use zurau_wire::protocol::InterBrokerVersion;

#[derive(Debug, Default)]
pub struct Evidence {
    pub configured: Option<InterBrokerVersion>,
    /// The levels of the other running brokers, as far as they could be learnt.
    pub running: BTreeMap<BrokerId, InterBrokerVersion>,
    /// The highest version among the other brokers' registrations, which follows their levels.
    pub newest_registration: Option<u8>,
    /// The level at which zurau last ran in this cluster.
    pub kept: Option<InterBrokerVersion>,
    /// The oldest level whose controller writes `/feature` and the topics as they are.
    pub of_znodes: Option<InterBrokerVersion>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Found {
    pub level: InterBrokerVersion,
    pub source: Source,
    /// What the operator should do about it, if anything.
    pub warning: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    File,
    Broker(BrokerId),
    Kept,
    Znodes,
    Default,
}

impl Evidence {
    /// A level that is too low costs features, while one that is too high sends requests that a
    /// peer cannot read. So the lowest level is taken that fits what a controller has stored.
    pub fn choose(&self) -> Found {
        // The znodes count only if a running broker could have written them. Kafka before 2.7
        // leaves `/feature` as it finds it, and cannot read the requests of the level that it shows.
        let least = self.of_znodes.filter(|least| {
            self.newest_registration.is_none_or(|version| version >= least.broker_znode_version())
        });
        let fits = |level: InterBrokerVersion| least.is_none_or(|least| level >= least);
        let running = self.running.iter().min_by_key(|(_, level)| (!fits(**level), **level));
        // Java brokers may have changed the level since zurau last ran.
        let kept = self.kept.filter(|&it| fits(it) && it.agrees_with_znodes(least));
        let (level, source) = (self.configured.map(|level| (level, Source::File)))
            .or(running.map(|(&id, &level)| (level, Source::Broker(id))))
            .or(kept.map(|level| (level, Source::Kept)))
            .or(least.map(|least| (least.last_of_release(), Source::Znodes)))
            .unwrap_or((InterBrokerVersion::default(), Source::Default));
        let warning = match self.of_znodes.map(InterBrokerVersion::release) {
            Some(least) if source == Source::Znodes => Some(format!(
                "Only ZooKeeper tells this cluster's level, which is {least} or above; set \
                 inter.broker.protocol.version to run at the exact level"
            )),
            // This is no error: it is the state of each broker that a raise has yet to reach.
            Some(least) if self.of_znodes > Some(level) => Some(format!(
                "This broker runs at level {level}, but a controller of this cluster has run at \
                 {least} or above; give every broker the same inter.broker.protocol.version"
            )),
            _ if source == Source::Default && self.newest_registration.is_some() => Some(
                "No other broker tells its level; set inter.broker.protocol.version if this \
                 cluster is above 2.4"
                    .to_owned(),
            ),
            _ => None,
        };
        Found { level, source, warning }
    }
}

/// Follows the level's name in a sentence.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File => f.write_str("which the file sets"),
            Self::Broker(id) => write!(f, "which broker {id} runs at"),
            Self::Kept => f.write_str("at which zurau last ran in this cluster"),
            Self::Znodes => f.write_str("the lowest that fits what ZooKeeper holds"),
            Self::Default => f.write_str("because nothing shows a later one"),
        }
    }
}

#[cfg(test)]
mod tests {
    use InterBrokerVersion::*;

    use super::*;

    fn running(levels: &[InterBrokerVersion]) -> BTreeMap<BrokerId, InterBrokerVersion> {
        (1..).map(BrokerId).zip(levels.iter().copied()).collect()
    }

    /// The level, its source, and whether there is a warning.
    fn chosen(evidence: Evidence) -> (InterBrokerVersion, Source, bool) {
        let Found { level, source, warning } = evidence.choose();
        (level, source, warning.is_some())
    }

    fn at_3_3_or_above() -> Evidence {
        Evidence { of_znodes: Some(V3_3Iv0), ..Default::default() }
    }

    #[test]
    fn a_new_cluster_is_at_2_4() {
        assert_eq!(chosen(Evidence::default()), (V2_4Iv1, Source::Default, false));
    }

    #[test]
    fn the_file_counts_even_if_the_controller_has_been_raised_already() {
        let pinned = Evidence { configured: Some(V2_4Iv1), ..at_3_3_or_above() };
        assert_eq!(chosen(pinned), (V2_4Iv1, Source::File, true));
    }

    #[test]
    fn the_lowest_running_broker_counts_over_the_kept_level() {
        let running = running(&[V3_9Iv0, V3_5Iv2]);
        let evidence = Evidence { running, kept: Some(V3_9Iv0), ..at_3_3_or_above() };
        assert_eq!(chosen(evidence), (V3_5Iv2, Source::Broker(BrokerId(2)), false));
    }

    #[test]
    fn no_level_is_taken_that_is_too_low_for_the_znodes() {
        let guessed = (V3_3Iv3, Source::Znodes, true);
        assert_eq!(chosen(at_3_3_or_above()), guessed);
        assert_eq!(chosen(Evidence { kept: Some(V2_8Iv1), ..at_3_3_or_above() }), guessed);
    }

    #[test]
    fn a_raise_that_has_reached_the_controller_is_joined() {
        let raising = Evidence { running: running(&[V2_4Iv1, V3_9Iv0]), ..at_3_3_or_above() };
        assert_eq!(chosen(raising), (V3_9Iv0, Source::Broker(BrokerId(2)), false));
    }

    #[test]
    fn znodes_that_no_running_broker_could_have_written_raise_nothing() {
        let lowered = Evidence { running: running(&[V2_4Iv1]), ..at_3_3_or_above() };
        assert_eq!(chosen(lowered), (V2_4Iv1, Source::Broker(BrokerId(1)), true));

        let silent = |version| Evidence { newest_registration: Some(version), ..at_3_3_or_above() };
        let kept = Evidence { kept: Some(V3_9Iv0), ..silent(4) };
        assert_eq!(chosen(kept), (V2_4Iv1, Source::Default, true));
        assert_eq!(chosen(silent(5)), (V3_3Iv3, Source::Znodes, true));
    }

    #[test]
    fn the_level_is_kept_unless_a_controller_has_lowered_it() {
        let kept = |of_znodes| Evidence { kept: Some(V3_9Iv0), of_znodes, ..Default::default() };
        assert_eq!(chosen(kept(Some(V3_3Iv0))), (V3_9Iv0, Source::Kept, false));
        assert_eq!(chosen(kept(Some(V2_8Iv0))), (V2_8Iv1, Source::Znodes, true));
        assert_eq!(chosen(kept(None)), (V2_4Iv1, Source::Default, false));
    }
}
