//! A demo consumer, which reports its assignment and how many records it has read.

use std::time::Duration;

use serde::Serialize;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use zurau_client::consumer::{Consumer, ConsumerConfig, Event, Subscription};
use zurau_wire::config::Properties;
use zurau_wire::ids::{TopicName, TopicPartition};

use super::{Classroom, ClientsView, properties};

const AFTER_AN_ERROR: Duration = Duration::from_millis(500);
/// Short times, so that a rebalance and a commit show at once.
const DEFAULTS: [(&str, &str); 6] = [
    ("group.id", "readers"),
    ("auto.offset.reset", "earliest"),
    ("auto.commit.interval.ms", "400"),
    ("heartbeat.interval.ms", "200"),
    ("metadata.max.age.ms", "2000"),
    ("allow.auto.create.topics", "false"),
];

#[derive(Clone, Default, Serialize)]
pub struct ReaderView {
    group: Option<String>,
    /// `None` while the group rebalances.
    pub partitions: Option<Vec<TopicPartition>>,
    pub records: u64,
}

pub struct Reader {
    leave: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Reader {
    pub fn start(
        room: &Classroom,
        name: &str,
        topics: &[TopicName],
        settings: Properties,
    ) -> anyhow::Result<Self> {
        let mut settings = properties(&DEFAULTS).into_iter().chain(settings).collect();
        let config = ConsumerConfig::take_from(&mut settings)?;
        let entry = ReaderView { group: config.group_id.clone(), ..ReaderView::default() };
        let subscription = Subscription::Topics(topics.to_vec());
        let consumer = Consumer::subscribe(room.observer.client(name), config, subscription)?;
        room.scene.send_modify(|scene| scene.readers.extend([(name.to_owned(), entry)]));
        let (leave, told_to_leave) = oneshot::channel();
        let reading = read(consumer, name.to_owned(), room.scene.clone(), told_to_leave);
        Ok(Self { leave, task: tokio::spawn(reading) })
    }

    pub async fn close(self) {
        drop(self.leave);
        let _ = self.task.await;
    }
}

async fn read(
    mut consumer: Consumer,
    name: String,
    scene: watch::Sender<ClientsView>,
    mut told_to_leave: oneshot::Receiver<()>,
) {
    loop {
        let event = tokio::select! {
            biased;
            _ = &mut told_to_leave => break,
            event = consumer.poll() => event,
        };
        let Ok(event) = event else {
            sleep(AFTER_AN_ERROR).await;
            continue;
        };
        scene.send_modify(|scene| {
            let reader = scene.readers.entry(name.clone()).or_default();
            match event {
                Event::Records(fetched) => reader.records += fetched.records().count() as u64,
                Event::Assigned(partitions) => reader.partitions = Some(partitions),
                Event::Revoked(_) => reader.partitions = None,
                Event::Delayed(_) => {}
            }
        });
    }
    scene.send_modify(|scene| drop(scene.readers.remove(&name)));
    // If the last commit fails, the next member reads a few records again.
    let _ = consumer.close().await;
}
