//! What must hold after every step. It is judged from the znodes and the disks alone.

use std::cell::{Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use zurau_zk::{PartitionState, Zxid};

use super::Anomaly;
use crate::ids::{BrokerId, LeaderEpoch, ProducerEpoch, ProducerId, TopicPartition};
use crate::simulation::budget;
use crate::simulation::disk::{Batch, Content};
use crate::simulation::world::World;
use crate::simulation::zookeeper::Znodes;

type Verdict = Result<(), (Anomaly, String)>;

#[derive(Default)]
pub struct Ledgers {
    by_partition: RefCell<BTreeMap<TopicPartition, Ledger>>,
    /// The partitions that this step has changed.
    touched: RefCell<BTreeSet<TopicPartition>>,
}

/// All that one partition has been known to be.
#[derive(Default)]
struct Ledger {
    birth: Zxid,
    state: Option<PartitionState>,
    /// Every leader that ZooKeeper has named, also for earlier topics of this name.
    leaders: BTreeSet<(LeaderEpoch, BrokerId)>,
    /// Every batch that has been below any replica's high watermark.
    committed: Vec<Rc<Batch>>,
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

    pub fn committed(&self, id: &TopicPartition) -> Ref<'_, [Rc<Batch>]> {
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
        budget::written(world, &state, |broker| holds(world, broker, &id, &ledger.committed));
        ledger.written(&znodes, &id, state)?;
    }
    for id in ledgers.touched.take() {
        let ledger = by_partition.entry(id.clone()).or_default();
        ledger.check_leaders(world, &id)?;
        if znodes.states.contains_key(&id) && !znodes.deletions.contains(&id.topic) {
            ledger.take_in_commits(world, &id)?;
            ledger.check_isr(world, &id)?;
        }
    }
    Ok(())
}

impl Ledger {
    fn written(&mut self, znodes: &Znodes, id: &TopicPartition, new: PartitionState) -> Verdict {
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
        if old.is_none_or(|old| old.leader_epoch != new.leader_epoch) {
            self.dropped.clear();
        }
        self.leaders.extend(new.leader.map(|leader| (new.leader_epoch, leader)));
        Ok(())
    }

    fn check_leaders(&self, world: &World, id: &TopicPartition) -> Verdict {
        for broker in world.brokers() {
            let led = broker.replica(id).ok().filter(|replica| replica.leads());
            if let Some(epoch) = led.map(|replica| replica.epoch.get())
                && !self.leaders.contains(&(epoch, broker.id))
            {
                let detail = format!("{} leads {id} in epoch {epoch} unappointed", broker.id);
                return Err((Anomaly::TwoLeaders, detail));
            }
        }
        Ok(())
    }

    fn take_in_commits(&mut self, world: &World, id: &TopicPartition) -> Verdict {
        for (broker, host) in &world.hosts {
            let logs = host.logs.borrow();
            let Some(log) = logs.get(id).map(|log| log.borrow()) else { continue };
            if log.batches.first().is_some_and(|batch| batch.birth != self.birth) {
                if self.state.as_ref().is_some_and(|state| state.isr.contains(broker)) {
                    return Err((Anomaly::Resurrected, format!("{id} on {broker}")));
                }
                continue;
            }
            let mut pairs = log.committed().iter().zip(&self.committed);
            if let Some((found, known)) = pairs.find(|(found, known)| !Rc::ptr_eq(found, known)) {
                return Err((
                    Anomaly::Changed,
                    format!("{id} on {broker} has {found}, not {known}"),
                ));
            }
            for batch in log.committed().iter().skip(self.committed.len()) {
                self.check_sequence(id, batch)?;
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

    /// Any member can be elected. One that has lost records is excused only while it does not lead.
    fn check_isr(&self, world: &World, id: &TopicPartition) -> Verdict {
        let Some(state) = &self.state else { return Ok(()) };
        let leads = |member| {
            let replica = world.broker(member).and_then(|broker| broker.replica(id).ok());
            replica.is_some_and(|it| it.leads() && it.epoch.get() == state.leader_epoch)
        };
        for &member in &state.isr {
            let has_lost = world.amnesiac.get() == Some(member) || self.dropped.contains(&member);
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

fn holds(world: &World, broker: BrokerId, id: &TopicPartition, committed: &[Rc<Batch>]) -> bool {
    let logs = world.hosts[&broker].logs.borrow();
    let log = logs.get(id).map(|log| log.borrow());
    let batches = log.as_ref().map_or(&[][..], |log| &log.batches);
    batches.len() >= committed.len() && committed.iter().zip(batches).all(|(a, b)| Rc::ptr_eq(a, b))
}
