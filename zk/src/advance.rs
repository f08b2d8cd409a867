//! Decides what must change in an old state of ZooKeeper before brokers can go on from it.
//!
//! The brokers may have used later epochs and ids than the state shows. A leader epoch that is used
//! twice misleads truncation, and a producer id that is used twice makes new records look like
//! duplicates. How far they came is unknown, so each counter moves ahead by a wide margin.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use crate::json::keep_unknown_fields;
use crate::read::{parse_json, parse_text};
use crate::write::to_json;
use crate::{
    BrokerId, Error, LeaderEpoch, ReplicaAssignment, Result, TopicName, TopicPartition, ZnodeCopy,
    cluster, paths, topics,
};

/// An election every second for eleven days. Epochs have room for two thousand such margins.
const EPOCH_MARGIN: i32 = 1_000_000;
const PRODUCER_ID_MARGIN: i64 = 1_000_000_000_000;
/// For generated broker ids and notifications' numbers, which ZooKeeper raises only one by one.
const SEQUENCE_MARGIN: i32 = 1000;

/// The work that was under way in the old state and is not taken up again. It would delete logs,
/// and the state is too old to show that this is still wanted and safe.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Cancelled {
    pub deletions: Vec<TopicName>,
    /// These keep both their old and their new replicas.
    pub reassignments: Vec<TopicPartition>,
}

pub(crate) struct Advance {
    /// The new data of znodes, some of which do not exist yet.
    pub writes: BTreeMap<String, Vec<u8>>,
    pub sequence_margin: usize,
    pub cancelled: Cancelled,
}

impl ZnodeCopy {
    /// `recoveries` counts the one that is being made. If the cluster has gone on from this same
    /// state before, it has used what lies one margin ahead, so there is a margin for each recovery
    /// that the state does not know of.
    pub(crate) fn advance(
        &self,
        recoveries: i32,
        log_epochs: &HashMap<TopicPartition, LeaderEpoch>,
    ) -> Result<Advance> {
        let margins = recoveries.saturating_sub(self.position().recoveries);
        let ahead = |path: &str, epoch: i32| {
            let moved = EPOCH_MARGIN.checked_mul(margins).and_then(|it| it.checked_add(epoch));
            moved.ok_or_else(|| Error::malformed(path, "no epoch is left"))
        };
        let (mut writes, mut cancelled) = (BTreeMap::new(), Cancelled::default());

        let path = paths::CONTROLLER_EPOCH;
        let controller_epoch = match self.data(path).trim_ascii() {
            [] => 0,
            text => parse_text(path, text)?,
        };
        writes.insert(path.to_owned(), ahead(path, controller_epoch)?.to_string().into_bytes());
        let (path, skipped) = (paths::PRODUCER_ID_BLOCK, PRODUCER_ID_MARGIN * i64::from(margins));
        let (_, block) = cluster::next_producer_ids(self.data(path), skipped, BrokerId::NONE)?;
        writes.insert(path.to_owned(), block);

        cancelled.deletions = self.topics_in(paths::DELETIONS);
        for topic in self.topics() {
            let (mut assignment, moves) = (self.assignment(&topic), cancelled.reassignments.len());
            for (&number, row) in &mut assignment {
                let id = topic.partition(number);
                let path = paths::partition_state(&id);
                let stored: Value = parse_json(&path, self.data(&path)).unwrap_or_default();
                let epoch = stored["leader_epoch"].as_i64().and_then(|it| it.try_into().ok());
                let epoch = epoch.max(log_epochs.get(&id).map(|it| it.0)).unwrap_or(0);
                let mut isr: Vec<BrokerId> =
                    serde_json::from_value(stored["isr"].clone()).unwrap_or_default();
                isr.retain(|member| row.replicas.contains(member));
                let state = json!({
                    "controller_epoch": controller_epoch,
                    "leader": BrokerId::NONE,
                    "version": 1,
                    "leader_epoch": ahead(&path, epoch)?,
                    "isr": if isr.is_empty() { &row.replicas } else { &isr },
                });
                let state = keep_unknown_fields(self.data(&path), to_json(&state));
                writes.insert(path, state);
                if row.is_moving() {
                    *row = ReplicaAssignment::from(row.replicas.clone());
                    cancelled.reassignments.push(id);
                }
            }
            if cancelled.reassignments.len() > moves {
                let path = paths::topic(&topic);
                let data = keep_unknown_fields(self.data(&path), topics::encode(None, &assignment));
                writes.insert(path, data);
            }
        }
        let sequence_margin = usize::try_from(SEQUENCE_MARGIN * margins).unwrap_or_default();
        Ok(Advance { writes, sequence_margin, cancelled })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::copy::Znode;

    const STATE: &str = "/brokers/topics/orders/partitions/0/state";

    fn copy(znodes: &[(&str, &str)]) -> ZnodeCopy {
        let mut copy = ZnodeCopy::default();
        for &(path, data) in znodes {
            copy.znodes.insert(path.to_owned(), Znode { data: data.into(), ..Znode::default() });
        }
        copy
    }

    fn written(advance: &Advance, path: &str) -> Value {
        parse_json(path, &advance.writes[path]).unwrap()
    }

    #[test]
    fn a_second_recovery_from_one_state_passes_the_first() {
        let copy = copy(&[
            ("/controller_epoch", "7"),
            ("/latest_producer_id_block", r#"{"block_end":"999"}"#),
            ("/brokers/topics/orders", r#"{"partitions":{"0":[1,2]}}"#),
            (STATE, r#"{"leader":2,"leader_epoch":4,"isr":[2]}"#),
        ]);
        let in_logs = HashMap::from([("orders-0".parse().unwrap(), LeaderEpoch(9))]);

        let (first, second) = (copy.advance(1, &HashMap::new()), copy.advance(2, &in_logs));

        let counters = |advance: Result<Advance>| {
            let of = |path| written(advance.as_ref().unwrap(), path);
            let block = of("/latest_producer_id_block");
            json!([of("/controller_epoch"), of(STATE)["leader_epoch"], block["block_start"]])
        };
        assert_eq!(counters(first), json!([1_000_007, 1_000_004, "1000000001000"]));
        assert_eq!(counters(second), json!([2_000_007, 2_000_009, "2000000001000"]));
    }

    #[test]
    fn a_move_under_way_keeps_all_its_replicas_and_its_topic_id() {
        let moving = r#"{"partitions":{"0":[2,1]},"adding_replicas":{"0":[2]},
                         "removing_replicas":{"0":[1]},"topic_id":"Uwii69y-SQacoU_vUzE1ow"}"#;

        let advance = copy(&[("/brokers/topics/orders", moving)]).advance(1, &HashMap::new());

        let advance = advance.unwrap();
        let (id, assignment) =
            topics::decode_with_id("", &advance.writes["/brokers/topics/orders"]).unwrap();
        assert_eq!(id.unwrap().to_string(), "Uwii69y-SQacoU_vUzE1ow");
        assert_eq!(assignment[&0], vec![BrokerId(2), BrokerId(1)].into());
        assert_eq!(advance.cancelled.reassignments, ["orders-0".parse().unwrap()]);
        assert_eq!(written(&advance, STATE)["isr"], json!([2, 1]));
    }

    #[test]
    fn an_epoch_does_not_wrap() {
        let copy = copy(&[("/controller_epoch", "2147000000")]);
        assert!(copy.advance(1, &HashMap::new()).is_err());
    }
}
