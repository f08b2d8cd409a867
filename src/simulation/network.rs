//! The network: delays, broken connections, and cuts that hold up what is sent across them.
//!
//! Every request travels by itself, as if on its own connection, so any two can swap places.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use tokio::sync::oneshot;
use zurau_wire::ids::BrokerId;
use zurau_wire::protocol::ErrorCode;

use super::broker::Broker;
use super::scheduler::{Millis, chance, now, pick, random, sleep, timeout};
use super::world::World;

const REQUEST_TIMEOUT: Millis = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Node {
    Zookeeper,
    Broker(BrokerId),
    Client,
}

/// Whether a request can still take effect after its sender has given up on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Straggling {
    Possible,
    /// For the requests that Kafka 2.4's protocol gives no means to turn away when they are late.
    Excluded,
}

pub struct Network {
    /// When each cut ends. A cut has a direction.
    cuts: RefCell<BTreeMap<(Node, Node), Millis>>,
    delayed_percent: Cell<u64>,
    broken_percent: Cell<u64>,
}

impl Network {
    pub fn new() -> Self {
        let (delayed, broken) = (pick(&[0, 1, 3, 8]), pick(&[0, 1, 4]));
        Self {
            cuts: RefCell::default(),
            delayed_percent: Cell::new(delayed),
            broken_percent: Cell::new(broken),
        }
    }

    pub fn cut(&self, from: Node, to: Node, span: Millis) {
        self.cuts.borrow_mut().insert((from, to), now() + span);
    }

    pub fn is_cut(&self, from: Node, to: Node) -> bool {
        self.cut_for(from, to) > 0
    }

    pub fn heal(&self) {
        self.cuts.take();
        self.delayed_percent.set(0);
        self.broken_percent.set(0);
    }

    /// Takes as long as one message does. False if its connection broke on the way.
    pub async fn cross(&self, from: Node, to: Node) -> bool {
        let longest = if chance(self.delayed_percent.get()) { pick(&[40, 150, 600]) } else { 4 };
        sleep(random(1..=longest)).await;
        while let span @ 1.. = self.cut_for(from, to) {
            // TCP tries again in its own time.
            sleep(span + random(0..=60)).await;
        }
        !chance(self.broken_percent.get())
    }

    fn cut_for(&self, from: Node, to: Node) -> Millis {
        self.cuts.borrow().get(&(from, to)).map_or(0, |end| end.saturating_sub(now()))
    }
}

impl World {
    /// Has a broker run `request`. After a network error, it may or may not have done so.
    pub async fn call<T: 'static>(
        &self,
        from: Node,
        to: BrokerId,
        straggling: Straggling,
        request: impl AsyncFnOnce(Rc<Broker>) -> Result<T, ErrorCode> + 'static,
    ) -> Result<T, ErrorCode> {
        let (sender, answer) = oneshot::channel();
        if let Some(broker) = self.broker(to) {
            broker.process.clone().spawn(async move {
                let has_arrived = broker.world.network.cross(from, Node::Broker(to)).await;
                if has_arrived && (straggling == Straggling::Possible || !sender.is_closed()) {
                    drop(sender.send(request(broker).await));
                }
            });
        } else {
            drop(sender);
        }
        let round_trip = async {
            let answer = answer.await.ok();
            self.network.cross(Node::Broker(to), from).await.then_some(answer?)
        };
        let answer = timeout(REQUEST_TIMEOUT, round_trip).await.flatten();
        answer.unwrap_or(Err(ErrorCode::NetworkException))
    }
}
