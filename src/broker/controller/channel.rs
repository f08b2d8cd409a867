//! The controller's line to one broker: one connection, one request at a time, in order.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use zurau_client::{ClientError, Connection, ConnectionOptions};
use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::{Address, BrokerId, BrokerInfo, TopicName, TopicPartition};
use zurau_wire::protocol::{ErrorCode, Request, outcome};
use zurau_wire::security::Dialer;

use super::frames::{Stamp, inter_broker_version};
use super::machine::{Event, Message};

/// How many messages may wait for a broker that is registered but does not answer.
const BACKLOG: usize = 1024;
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const REFUSAL_PAUSE: Duration = Duration::from_secs(1);

/// Dropping it drops whatever has not been delivered.
pub struct Channel {
    queue: mpsc::Sender<Message>,
    queued: u64,
    progress: watch::Receiver<Progress>,
    courier: JoinHandle<()>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    delivered: u64,
    failing: bool,
}

impl Channel {
    /// What the broker's answers mean for the controller goes to `events`.
    pub fn open(
        broker: &BrokerInfo,
        stamp: Stamp,
        settings: Arc<Settings>,
        dialer: Dialer,
        events: mpsc::UnboundedSender<Event>,
    ) -> Option<Self> {
        let listener = settings.control_plane_listener();
        let listener = listener.unwrap_or_else(|| settings.inter_broker_listener());
        let Some(address) = broker.address(&listener).cloned() else {
            tracing::warn!("Cannot reach broker {}: it has no listener {listener}", broker.id);
            return None;
        };
        let (queue, messages) = mpsc::channel(BACKLOG);
        let (reporter, progress) = watch::channel(Progress::default());
        let broker = broker.id;
        let courier =
            Courier { broker, address, stamp, settings, dialer, events, reporter, line: None };
        Some(Self { queue, queued: 0, progress, courier: tokio::spawn(courier.run(messages)) })
    }

    /// False if the backlog is full.
    pub fn send(&mut self, message: Message) -> bool {
        self.queued += 1;
        self.queue.try_send(message).is_ok()
    }

    /// Completes when the broker has answered all that is queued now, or cannot be reached.
    pub fn drained(&self) -> impl Future<Output = ()> + use<> {
        let (queued, mut progress) = (self.queued, self.progress.clone());
        async move {
            // An error means that the channel is closed, and so has nothing left to deliver.
            let _ = progress.wait_for(|it| it.delivered >= queued || it.failing).await;
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.courier.abort();
    }
}

struct Courier {
    broker: BrokerId,
    address: Address,
    stamp: Stamp,
    settings: Arc<Settings>,
    dialer: Dialer,
    events: mpsc::UnboundedSender<Event>,
    reporter: watch::Sender<Progress>,
    line: Option<Connection>,
}

impl Courier {
    async fn run(mut self, mut messages: mpsc::Receiver<Message>) {
        use ErrorCode::{StaleBrokerEpoch, StaleControllerEpoch};
        while let Some(message) = messages.recv().await {
            while let Err(error) = self.deliver(&message).await {
                tracing::warn!("Broker {} refused the controller's request: {error}", self.broker);
                // A newer controller, or the broker's newer registration, brings a new channel.
                if matches!(error, StaleControllerEpoch | StaleBrokerEpoch) {
                    break;
                }
                // The broker takes orders only from the connection that it accepted last.
                self.line = None;
                tokio::time::sleep(REFUSAL_PAUSE).await;
            }
            self.reporter.send_modify(|progress| progress.delivered += 1);
        }
    }

    /// Fails if the broker refuses the message as a whole.
    async fn deliver(&mut self, message: &Message) -> Result<(), ErrorCode> {
        let (broker, stamp) = (self.broker, self.stamp);
        match message {
            Message::UpdateMetadata(metadata) => {
                outcome(self.call(&stamp.update_metadata(metadata)).await.error_code)
            }
            Message::LeaderAndIsr { roles, leaders } => {
                let listener = self.settings.inter_broker_listener();
                let answer = self.call(&stamp.leader_and_isr(roles, leaders, &listener)).await;
                let failed = (answer.partition_errors.iter())
                    .filter(|it| it.error_code == ErrorCode::KafkaStorageError.code())
                    .filter_map(|it| partition(&it.topic_name, it.partition_index));
                let (epoch, partitions) = (stamp.broker_epoch, failed.collect());
                self.report(Event::ReplicasFailed { broker, epoch, partitions });
                outcome(answer.error_code)
            }
            Message::StopReplica { partitions, delete, round } => {
                let answer = self.call(&stamp.stop_replica(partitions, *delete)).await;
                outcome(answer.error_code)?;
                if *delete {
                    let deleted = (answer.partition_errors.iter().filter(|it| it.error_code == 0))
                        .filter_map(|it| partition(&it.topic_name, it.partition_index));
                    let deleted: Vec<_> = deleted.collect();
                    if deleted.len() < partitions.len() {
                        tracing::warn!(
                            "Broker {broker} could not delete {} replicas; it is asked again when \
                             it restarts",
                            partitions.len() - deleted.len()
                        );
                    }
                    let round = *round;
                    self.report(Event::ReplicasDeleted { broker, round, partitions: deleted });
                }
                Ok(())
            }
        }
    }

    fn report(&self, event: Event) {
        // Nobody listens once the controller has resigned.
        let _ = self.events.send(event);
    }

    /// Repeats a request until it is answered. Only the end of the broker's registration, which
    /// closes the channel, shows that it never will be.
    async fn call<R: Request>(&mut self, request: &R) -> R::Response {
        loop {
            let answer = self.try_call(request).await;
            let was_failing = self.reporter.borrow().failing;
            self.reporter.send_modify(|progress| progress.failing = answer.is_err());
            match answer {
                Ok(answer) => return answer,
                Err(_) if was_failing => {}
                Err(error) => {
                    tracing::warn!("The controller keeps trying broker {} at {error}", self.broker);
                }
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn try_call<R: Request>(&mut self, request: &R) -> Result<R::Response, ClientError> {
        let version = inter_broker_version::<R>(&self.settings);
        if let Some(mut line) = self.line.take() {
            // The broker may have closed the connection for being idle, which is no failure.
            if let Ok(answer) = line.call_at(version, request).await {
                self.line = Some(line);
                return Ok(answer);
            }
        }
        let timeout = self.settings.millis(keys::CONTROLLER_SOCKET_TIMEOUT_MS);
        let options = ConnectionOptions::new(self.stamp.controller.to_string(), timeout);
        let mut line =
            Connection::open(&self.address, &options.secured(self.dialer.clone())).await?;
        let answer = line.call_at(version, request).await?;
        self.line = Some(line);
        Ok(answer)
    }
}

fn partition(topic: &str, partition: i32) -> Option<TopicPartition> {
    Some(TopicName::new(topic).ok()?.partition(partition))
}
