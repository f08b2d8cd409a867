//! Elections that no failure calls for: those that are asked for, and automatic rebalancing.

use std::collections::BTreeMap;

use zurau_wire::ids::{BrokerId, TopicPartition};

use super::{Controller, Election, Refusal};

impl Controller {
    /// Starts an election. [`Self::election_outcome`] then tells how it went.
    pub fn elect(&mut self, election: Election, id: &TopicPartition) -> Result<(), Refusal> {
        self.partition(id)?;
        if self.election_outcome(election, id).is_ok() {
            return Err(Refusal::ElectionNotNeeded);
        }
        self.revisit(id.clone(), |pending| match election {
            Election::Preferred => {
                pending.wishes.preferred_leader = true;
                pending.distrust_cache = true;
            }
            Election::Unclean => pending.wishes.unclean = Some(true),
        });
        Ok(())
    }

    /// Whether the partition has the leader that this kind of election is after.
    pub fn election_outcome(&self, election: Election, id: &TopicPartition) -> Result<(), Refusal> {
        let partition = self.partition(id)?;
        let preferred = partition.assignment.replicas[0];
        match (election, partition.leader()) {
            (Election::Preferred, leader) if leader == Some(preferred) => Ok(()),
            (Election::Preferred, _) => Err(Refusal::PreferredLeaderUnfit(preferred)),
            (Election::Unclean, Some(_)) => Ok(()),
            (Election::Unclean, None) => Err(Refusal::NoReplicaOnline),
        }
    }

    /// Gives each broker its partitions back, if others lead too large a share of them.
    pub(super) fn rebalance(&mut self) {
        #[derive(Default)]
        struct Share {
            preferred: i64,
            led_by_others: Vec<TopicPartition>,
        }
        let mut shares: BTreeMap<BrokerId, Share> = BTreeMap::new();
        for (id, partition) in &self.partitions {
            let preferred = partition.assignment.replicas[0];
            if self.brokers.is_staying(preferred) && !partition.assignment.is_moving() {
                let share = shares.entry(preferred).or_default();
                share.preferred += 1;
                share
                    .led_by_others
                    .extend((partition.leader() != Some(preferred)).then(|| id.clone()));
            }
        }
        let tolerated = i64::from(self.policy.leader_imbalance_per_broker_percentage);
        for Share { preferred, led_by_others } in shares.into_values() {
            if led_by_others.len() as i64 * 100 > preferred * tolerated {
                for id in led_by_others {
                    self.revisit(id, |pending| pending.wishes.preferred_leader = true);
                }
            }
        }
    }
}
