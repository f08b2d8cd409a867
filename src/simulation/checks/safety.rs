//! What must hold after every step. It is judged from the znodes and the disks alone.

use std::cell::{Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use zurau_wire::ids::{BrokerId, LeaderEpoch, ProducerEpoch, ProducerId, TopicPartition};
use zurau_zk::{PartitionState, Zxid};

use super::Anomaly;
use crate::disk::{Batch, Content};
use crate::world::World;
use crate::zookeeper::Znodes;

type Verdict = Result<(), (Anomaly, String)>;

#[derive(Default)]
pub struct Ledgers {
    by_partition: RefCell<BTreeMap<TopicPartition, Ledger>>,
    /// The partitions that this step has changed.
    pub touched: Rc<RefCell<BTreeSet<TopicPartition>>>,
}

/// All that one partition has been known to be.
#[derive(Default)]
struct Ledger {
    birth: Zxid,
    state: Option<PartitionState>,
    /// Every leader that ZooKeeper has named, also for earlier topics of this name.
    leaders: BTreeSet<(LeaderEpoch, BrokerId)>,
    /// Every batch that has been below any replica's high watermark.
    committed: Vec<Option<Rc<Batch>>>,
    /// After an unclean election only the ISR counts: other replicas may hold what was given up.
    has_had_unclean_election: bool,
    /// From an unclean election until its winner leads, nothing is known to be committed.
    awaits_unclean_leader: bool,
    next_sequences: BTreeMap<(ProducerId, ProducerEpoch), i32>,
    /// Who has deleted its log by a note in this leader epoch. The leader has not heard of that
    /// move and may admit it, but the next epoch must be without it.
    dropped: BTreeSet<BrokerId>,
}

impl Ledgers {
    pub fn touch(&self, id: &TopicPartition) {
        self.touched.borrow_mut().insert(id.clone());
    }

    pub fn dropped(&self, broker: BrokerId, id: &TopicPartition) {
        self.by_partition.borrow_mut().entry(id.clone()).or_default().dropped.insert(broker);
    }

    /// A fault has destroyed the last copy of a committed record.
    pub fn give_up(&self, id: &TopicPartition) {
        self.by_partition.borrow_mut().entry(id.clone()).or_default().give_up();
    }

    pub fn committed(&self, id: &TopicPartition) -> Ref<'_, [Option<Rc<Batch>>]> {
        Ref::map(self.by_partition.borrow(), |all| all.get(id).map_or(&[][..], |it| &it.committed))
    }
}

pub fn after_step(world: &World) {
    if let Err((anomaly, detail)) = judge(world) {
        world.fail(anomaly, detail);
    }
}

pub fn holds_all_committed(world: &World, broker: BrokerId, id: &TopicPartition) -> bool {
    holds(world, broker, id, &world.ledgers.committed(id))
}

fn judge(world: &World) -> Verdict {
    let ledgers = &world.ledgers;
    if world.zookeeper.read().unchecked.is_empty() && ledgers.touched.borrow().is_empty() {
        return Ok(());
    }
    let writes = world.zookeeper.change(|znodes| std::mem::take(&mut znodes.unchecked));
    let (znodes, mut by_partition) = (world.zookeeper.read(), ledgers.by_partition.borrow_mut());
    for (id, state) in writes {
        world.trace(format_args!("ZooKeeper holds {id}: {state:?}"));
        ledgers.touch(&id);
        let ledger = by_partition.entry(id.clone()).or_default();
        ledger.written(world, &znodes, &id, state)?;
    }
    for id in ledgers.touched.take() {
        let ledger = by_partition.entry(id.clone()).or_default();
        ledger.check_leaders(world, &id)?;
        if znodes.states.contains_key(&id)
            && !znodes.deletions.contains(&id.topic)
            && ledger.knows_commits(world, &id)
        {
            ledger.take_in_commits(world, &id)?;
            ledger.check_isr(world, &id)?;
        }
    }
    Ok(())
}

impl Ledger {
    fn written(
        &mut self,
        world: &World,
        znodes: &Znodes,
        id: &TopicPartition,
        new: PartitionState,
    ) -> Verdict {
        let birth = znodes.births[&id.topic];
        if birth != self.birth {
            *self = Self { birth, leaders: std::mem::take(&mut self.leaders), ..Self::default() };
        }
        let old = self.state.replace(new.clone());
        let change = || format!("{id} went from {old:?} to {new:?}");
        match &old {
            // A leader may change the ISR, and nothing else.
            Some(old) if new.leader_epoch == old.leader_epoch && new.leader == old.leader => {}
            Some(old) if new.leader_epoch <= old.leader_epoch => {
                return Err((Anomaly::TwoLeaders, change()));
            }
            _ if new.controller_epoch != znodes.controller_epoch => {
                return Err((Anomaly::DeposedControllerWrote, change()));
            }
            _ => {}
        }
        if let Some((old, leader)) = old.as_ref().zip(new.leader)
            && (!old.isr.contains(&leader) || is_in_doubt(world, leader, id))
        {
            // Where none is allowed, `check_isr` finds out whether the election lost anything.
            if world.allows_unclean_election(&id.topic) {
                world.note("unclean election", format_args!("in {id}"));
                self.give_up();
            } else if !old.isr.contains(&leader) {
                world.note("election from outside the ISR", format_args!("in {id}"));
            }
        }
        if old.is_none_or(|old| old.leader_epoch != new.leader_epoch) {
            self.dropped.clear();
        }
        self.leaders.extend(new.leader.map(|leader| (new.leader_epoch, leader)));
        Ok(())
    }

    fn give_up(&mut self) {
        (self.has_had_unclean_election, self.awaits_unclean_leader) = (true, true);
        self.committed.clear();
    }

    fn check_leaders(&self, world: &World, id: &TopicPartition) -> Verdict {
        for broker in world.brokers() {
            if let Some(epoch) = broker.leads(id)
                && !self.leaders.contains(&(epoch, broker.id))
            {
                let detail = format!("{} leads {id} in epoch {epoch} unappointed", broker.id);
                return Err((Anomaly::TwoLeaders, detail));
            }
        }
        Ok(())
    }

    fn knows_commits(&mut self, world: &World, id: &TopicPartition) -> bool {
        if let Some(state) = self.state.as_ref().filter(|_| self.awaits_unclean_leader) {
            let leader = state.leader.and_then(|leader| world.broker(leader));
            self.awaits_unclean_leader =
                leader.and_then(|it| it.leads(id)) != Some(state.leader_epoch);
        }
        !self.awaits_unclean_leader
    }

    fn take_in_commits(&mut self, world: &World, id: &TopicPartition) -> Verdict {
        for (broker, host) in &world.hosts {
            let is_member = self.state.as_ref().is_some_and(|state| state.isr.contains(broker));
            let Some(log) =
                host.disk.get(id).filter(|_| is_member || !self.has_had_unclean_election)
            else {
                continue;
            };
            let (birth, log) = (log.birth, log.contents.borrow());
            let first = log.batches.iter().flatten().next();
            if birth != self.birth || first.is_some_and(|batch| batch.birth != self.birth) {
                let replica = world.broker(*broker).and_then(|it| it.replicas.get(id).ok());
                let is_in_use = replica.is_some_and(|it| !it.inspect(|it| it.is_idle()));
                if is_member && is_in_use && !log.batches.is_empty() {
                    return Err((Anomaly::Resurrected, format!("{id} on {broker}")));
                }
                continue;
            }
            if let Some((found, known)) = first_difference(log.committed(), &self.committed) {
                return Err((
                    Anomaly::Changed,
                    format!("{id} on {broker} has {found}, not {known}"),
                ));
            }
            for batch in log.committed().iter().skip(self.committed.len()) {
                batch.iter().try_for_each(|batch| self.check_sequence(id, batch))?;
                self.committed.push(batch.clone());
            }
        }
        Ok(())
    }

    fn check_sequence(&mut self, id: &TopicPartition, batch: &Batch) -> Verdict {
        let header = &batch.header;
        if header.has_producer_id() && matches!(batch.content, Content::Value(_)) {
            let next = self.next_sequences.entry((header.producer_id, header.producer_epoch));
            let expected = std::mem::replace(next.or_default(), header.base_sequence + 1);
            if header.base_sequence != expected {
                return Err((
                    Anomaly::Disordered,
                    format!("{id}: {batch} for sequence {expected}"),
                ));
            }
        }
        Ok(())
    }

    /// Any member can be elected. One in doubt is excused only while it does not lead.
    fn check_isr(&self, world: &World, id: &TopicPartition) -> Verdict {
        let Some(state) = &self.state else { return Ok(()) };
        let leads =
            |member| world.broker(member).and_then(|it| it.leads(id)) == Some(state.leader_epoch);
        for &member in &state.isr {
            let has_lost = is_in_doubt(world, member, id) || self.dropped.contains(&member);
            let is_excused = has_lost && !leads(member);
            if !is_excused && !holds(world, member, id, &self.committed) {
                let count = self.committed.len();
                let detail = format!("{member} lacks some of the {count} of {id} in {state:?}");
                return Err((Anomaly::Lost, detail));
            }
        }
        Ok(())
    }
}

/// Also true if the log is missing, and so will be in doubt once it is created.
pub fn is_in_doubt(world: &World, broker: BrokerId, id: &TopicPartition) -> bool {
    let host = &world.hosts[&broker];
    host.disk.get(id).map_or(host.may_lack_logs.get(), |log| log.is_in_doubt.get())
}

fn holds(
    world: &World,
    broker: BrokerId,
    id: &TopicPartition,
    committed: &[Option<Rc<Batch>>],
) -> bool {
    let Some(log) = world.hosts[&broker].disk.get(id) else { return committed.is_empty() };
    let batches = &log.contents.borrow().batches;
    batches.len() >= committed.len() && first_difference(batches, committed).is_none()
}

/// What retention has removed from either side is no difference.
fn first_difference<'a>(
    found: &'a [Option<Rc<Batch>>],
    known: &'a [Option<Rc<Batch>>],
) -> Option<(&'a Rc<Batch>, &'a Rc<Batch>)> {
    let mut pairs = found.iter().zip(known).filter_map(|(a, b)| a.as_ref().zip(b.as_ref()));
    pairs.find(|(a, b)| !Rc::ptr_eq(a, b))
}
