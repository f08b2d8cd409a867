//! The workload. Each client works through the faults, and once more after they have ended.

mod members;
mod operator;
mod transactions;
mod writers;

use std::rc::Rc;

use futures_util::FutureExt;
use tokio::sync::oneshot;
use zurau_wire::ids::TopicPartition;
use zurau_wire::protocol::ErrorCode;

pub use self::members::{GROUP, committed_offset};
pub use self::operator::create_topics;
pub use self::transactions::{OFFSETS_GROUP, Transaction};
use super::broker::Broker;
use super::levels;
use super::network::{Node, Straggling};
use super::scheduler::{Millis, random, sleep};
use super::world::World;

/// Gives each client's name, and word of its having been served by the healed cluster.
pub fn start(world: &Rc<World>) -> Vec<(&'static str, oneshot::Receiver<()>)> {
    let [first, second] = world.topics.orders.clone();
    let mut clients = vec![
        ("first writer", writers::idempotent(world.clone(), first).boxed_local()),
        ("second writer", writers::idempotent(world.clone(), second).boxed_local()),
        ("scratch writer", writers::plain(world.clone()).boxed_local()),
        ("transactional writer", transactions::work(world.clone()).boxed_local()),
        ("group", members::work(world.clone()).boxed_local()),
        ("operator", operator::work(world.clone()).boxed_local()),
    ];
    if world.scenario.levels.first != world.scenario.levels.last {
        clients.push(("raise of the level", levels::raise(world.clone()).boxed_local()));
    }
    let start = |(name, client): (_, futures_util::future::LocalBoxFuture<'static, ()>)| {
        let (sender, served) = oneshot::channel();
        world.outside.spawn(client.map(|()| sender.send(()).unwrap_or_default()));
        (name, served)
    };
    clients.into_iter().map(start).collect()
}

impl World {
    /// Sends a request to the partition's leader, as some broker's metadata has it.
    async fn ask_leader<T: 'static>(
        &self,
        id: &TopicPartition,
        straggling: Straggling,
        request: impl AsyncFnOnce(Rc<Broker>) -> Result<T, ErrorCode> + 'static,
    ) -> Result<T, ErrorCode> {
        let informant = self.broker(self.any_host());
        let leader =
            informant.and_then(|it| it.metadata.view().partition(&id.topic, id.partition)?.leader);
        let (leader, id) = (leader.ok_or(ErrorCode::LeaderNotAvailable)?, id.clone());
        let request = async move |to: Rc<Broker>| {
            // A leader that has not heard of its successor refuses by what it knew. That can end a
            // real client, but only its successes can do harm to the data.
            let appointed = to.world.zookeeper.read().state(&id).map(|it| it.value.leader_epoch);
            let is_outdated =
                to.replicas.get(&id).ok().map(|it| it.inspect(|it| it.epoch())) != appointed;
            let answer = request(to).await;
            answer.map_err(|error| if is_outdated { ErrorCode::NotLeaderOrFollower } else { error })
        };
        self.call(Node::Client, leader, straggling, request).await
    }

    /// Repeats a request until it succeeds or fails for good.
    async fn insist<T: 'static>(
        &self,
        id: &TopicPartition,
        straggling: Straggling,
        request: impl AsyncFnOnce(Rc<Broker>) -> Result<T, ErrorCode> + Clone + 'static,
    ) -> Result<T, ErrorCode> {
        loop {
            match self.ask_leader(id, straggling, request.clone()).await {
                Err(error)
                    if error.is_retriable() || error == ErrorCode::ConcurrentTransactions =>
                {
                    pause(80).await;
                }
                answer => return answer,
            }
        }
    }
}

async fn pause(longest: Millis) {
    sleep(random(1..=longest)).await;
}
