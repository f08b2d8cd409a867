//! The demo's cluster, with the faults and the clients that a teacher or a lesson runs against it.

mod reader;
mod traffic;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Context;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::watch;
use zurau_wire::clock::now_ms;
use zurau_wire::config::Properties;
use zurau_wire::ids::{Address, BrokerId, TopicName};

use self::reader::{Reader, ReaderView};
use self::traffic::{Tally, Traffic};
use super::{ClusterAddress, Lane, Observer, until, wait_for};
use crate::demo::{DemoEvent, FaultRequest, Faults, LocalCluster};

pub struct Classroom {
    pub observer: Arc<Observer>,
    pub faults: Faults,
    pub(super) scene: watch::Sender<ClientsView>,
    /// A client that starts from these addresses talks through the relays.
    pub(super) relays: Vec<Address>,
    traffic: Mutex<Option<Traffic>>,
    readers: Mutex<Vec<Reader>>,
}

/// What the classroom's own clients are doing.
#[derive(Default, Serialize)]
pub struct ClientsView {
    /// The topic that traffic goes to.
    producing: Option<TopicName>,
    pub tally: Option<Tally>,
    /// By client id.
    pub readers: BTreeMap<String, ReaderView>,
}

impl Classroom {
    /// Returns once the observer has read the cluster. The returned future injects the faults, and
    /// must be polled for as long as the classroom is used.
    pub async fn open(
        cluster: &mut LocalCluster,
    ) -> anyhow::Result<(Arc<Self>, impl Future<Output = Infallible>)> {
        let route = ClusterAddress {
            zookeeper: cluster.zookeeper_connect().to_owned(),
            ..ClusterAddress::default()
        };
        let (observer, observing) = Observer::start(route).await?;
        let seen = until(&observer.layout, |layout| layout.complete.then_some(()));
        wait_for("a first look at ZooKeeper", seen).await?;
        let (faults, injector) = Faults::new(cluster);
        let relays = cluster.brokers.iter().filter_map(|broker| broker.relay().cloned()).collect();
        let (scene, traffic, readers) = Default::default();
        let room = Self { observer: observer.clone(), faults, scene, relays, traffic, readers };
        let operating = async move {
            let _observing = observing;
            injector
                .run(cluster, |demo_event| {
                    observer.note(lane_of(&demo_event), now_ms(), &demo_event)
                })
                .await
        };
        Ok((Arc::new(room), operating))
    }

    pub(super) fn brokers(&self) -> Vec<BrokerId> {
        self.faults.network.conditions.borrow().keys().copied().collect()
    }

    /// Takes the place of any earlier traffic, and starts a new tally.
    pub(super) async fn start_traffic(&self, topic: &TopicName, acks: &str) -> anyhow::Result<()> {
        self.forget_traffic();
        let traffic = Traffic::start(self, topic, acks).await?;
        *self.traffic.lock() = Some(traffic);
        self.scene.send_modify(|scene| scene.producing = Some(topic.clone()));
        Ok(())
    }

    /// Stops producing. Acknowledged records are still audited.
    pub(super) fn stop_traffic(&self) {
        self.traffic.lock().iter_mut().for_each(Traffic::stop_writing);
        self.scene.send_modify(|scene| scene.producing = None);
    }

    pub(super) fn forget_traffic(&self) {
        *self.traffic.lock() = None;
        self.scene.send_modify(|scene| (scene.producing, scene.tally) = (None, None));
    }

    /// Checks every acknowledged record again, now.
    pub(super) async fn audit(&self) -> anyhow::Result<Tally> {
        let auditor = self.traffic.lock().as_ref().map(Traffic::auditor);
        auditor.context("There has been no traffic")?.audit_all().await
    }

    /// Starts a consumer, and gives its client id.
    pub(super) fn add_reader(
        &self,
        topics: &[TopicName],
        settings: &[(&str, &str)],
    ) -> anyhow::Result<String> {
        let mut readers = self.readers.lock();
        let mut settings = properties(settings);
        let name = settings.remove("client.id").unwrap_or(format!("C{}", readers.len() + 1));
        readers.push(Reader::start(self, &name, topics, settings)?);
        Ok(name)
    }

    /// The latest `count` consumers commit and leave.
    pub(super) async fn remove_readers(&self, count: usize) {
        let leaving = {
            let mut readers = self.readers.lock();
            let staying = readers.len().saturating_sub(count);
            readers.split_off(staying)
        };
        join_all(leaving.into_iter().map(Reader::close)).await;
    }

    /// Undoes every fault, and stops all clients.
    pub(super) async fn reset(&self) -> anyhow::Result<()> {
        self.stop_traffic();
        self.faults.undo_all().await?;
        self.remove_readers(usize::MAX).await;
        Ok(())
    }
}

fn lane_of(demo_event: &DemoEvent) -> Lane {
    match *demo_event {
        DemoEvent::Fault(FaultRequest { broker, .. }) => Lane::Launcher(broker),
        DemoEvent::ProcessEnded { broker, .. } => broker.map_or(Lane::Zookeeper, Lane::Launcher),
    }
}

pub fn properties(pairs: &[(&str, &str)]) -> Properties {
    pairs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}
