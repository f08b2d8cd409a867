//! An operator who moves partitions, holds elections, and grows, deletes and creates a topic.

use std::rc::Rc;

use zurau_broker::controller::machine::{Controller, Election, Event};
use zurau_wire::ids::{TopicPartition, ZkVersion};
use zurau_zk::{TopicAssignment, Versioned};

use super::{pause, transactions};
use crate::broker::Broker;
use crate::network::{Node, Straggling};
use crate::scheduler::{pick, random};
use crate::world::World;
use crate::zookeeper::{Subject, Znodes};

pub fn create_topics(world: &World) {
    let topics = &world.topics;
    world.zookeeper.change(|znodes| {
        znodes.create_topic(&topics.orders[0].topic, assignment(world, 2));
        for topic in [&topics.scratch, &topics.offsets.topic, &topics.transactions.topic] {
            znodes.create_topic(topic, assignment(world, 1));
        }
    });
}

fn assignment(world: &World, partitions: i32) -> TopicAssignment {
    (0..partitions).map(|partition| (partition, world.any_replicas().into())).collect()
}

pub async fn work(world: Rc<World>) {
    let longest_pause = pick(&[100, 300, 1500]);
    while !world.is_healed.get() {
        let (id, target) = (any_partition(&world), world.any_replicas());
        match random(if world.has_reassignments { 0 } else { 5 }..=11) {
            0..=2 => {
                world.note("move asked", format_args!("{id} to {target:?}"));
                command(&world, move |it| drop(it.reassign(&id, Some(target))));
            }
            3 => command(&world, move |it| drop(it.reassign(&id, None))),
            4 => world.zookeeper.change(|znodes| {
                world.note("plan written", format_args!("{id} to {target:?}"));
                let value = [(id, target)].into();
                znodes.plan.get_or_insert(Versioned { value, version: ZkVersion(0) });
                znodes.touch(Subject::Plan);
            }),
            5 => command(&world, move |it| it.elect(Election::Preferred, &id).unwrap_or_default()),
            6 => command(&world, |it| it.handle(Event::RebalanceDue)),
            7 => world.zookeeper.change(|znodes| grow(&world, znodes)),
            8..=10 => world.zookeeper.change(|znodes| delete_or_create(&world, znodes)),
            _ => {
                let rival = world.clone();
                world.outside.spawn(async move { _ = transactions::init(&rival).await });
            }
        }
        pause(longest_pause).await;
    }
}

fn any_partition(world: &World) -> TopicPartition {
    let (topics, scratch) = (&world.topics, world.topics.scratch.partition(0));
    let [first, second] = &topics.orders;
    pick(&[first, second, &topics.offsets, &topics.transactions, &scratch, &scratch]).clone()
}

/// Does not wait for the answer: the checks hold whether or not it is obeyed.
fn command(world: &Rc<World>, command: impl FnOnce(&mut Controller) + 'static) {
    let Some((controller, _)) = world.zookeeper.read().controller else { return };
    let request = async move |to: Rc<Broker>| to.command(command).await;
    let caller = world.clone();
    world.outside.spawn(async move {
        let _ = caller.call(Node::Client, controller, Straggling::Possible, request).await;
    });
}

fn grow(world: &World, znodes: &mut Znodes) {
    let topic = &world.topics.scratch;
    if let Some(mut grown) = znodes.lasting_assignments().remove(topic) {
        grown.value.entry(1).or_insert_with(|| world.any_replicas().into());
        world.note("topic grown", format_args!("{:?}", grown.value));
        znodes.set_assignment(topic, &grown);
    }
}

fn delete_or_create(world: &World, znodes: &mut Znodes) {
    let topic = &world.topics.scratch;
    if !znodes.assignments.contains_key(topic) {
        let assignment = assignment(world, 1);
        world.note("topic created again", format_args!("{assignment:?}"));
        znodes.create_topic(topic, assignment);
    } else if znodes.deletions.insert(topic.clone()) {
        world.note("deletion asked", format_args!("{topic}"));
        znodes.touch(Subject::Deletions);
    }
}
