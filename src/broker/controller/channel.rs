//! The controller's connection to one broker, like Kafka's `ControllerChannelManager`. Requests are
//! sent in order, one at a time, and each is retried until the broker answers.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::{LeaderAndIsrRequest, LeaderAndIsrResponse, StopReplicaRequest};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use zurau_client::{ClientError, Connection, ConnectionOptions};
use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::{Address, BrokerId, BrokerInfo, TopicId, TopicName, TopicPartition};
use zurau_wire::protocol::{ErrorCode, Request, outcome};
use zurau_wire::security::Dialer;
use zurau_wire::trace::{self, Cause};

use super::machine::{Event, LeaderAndIsrEntry, Message, StoppedReplica};
use super::requests::{ControlHeader, inter_broker_version};
use super::tagged_fields;
use crate::replication::LeaderAndIsrOutcome;

/// How many messages may wait for a broker that is registered but does not answer.
const QUEUE_CAPACITY: usize = 1024;
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const REFUSAL_PAUSE: Duration = Duration::from_secs(1);

/// The request queue of one broker. Dropping it discards the requests that are not yet delivered.
pub struct Channel {
    queue: mpsc::Sender<(Message, Option<Cause>)>,
    queued: u64,
    progress: watch::Receiver<Progress>,
    sender: JoinHandle<()>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    delivered: u64,
    failing: bool,
}

impl Channel {
    /// Starts the sending task, which reports the broker's answers to `events`.
    pub fn open(
        broker: &BrokerInfo,
        header: ControlHeader,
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
        let (queue, messages) = mpsc::channel(QUEUE_CAPACITY);
        let (reporter, progress) = watch::channel(Progress::default());
        let broker = broker.id;
        let sender = RequestSender {
            broker,
            address,
            header,
            settings,
            dialer,
            events,
            reporter,
            connection: None,
        };
        let sender = tokio::spawn(trace::with_causes(sender.run(messages)));
        Some(Self { queue, queued: 0, progress, sender })
    }

    /// Queues a request. Returns false if the queue is full.
    pub fn send(&mut self, message: Message) -> bool {
        self.queued += 1;
        self.queue.try_send((message, trace::cause())).is_ok()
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
        self.sender.abort();
    }
}

/// The task that works through a [`Channel`]'s queue, like Kafka's `RequestSendThread`.
struct RequestSender {
    broker: BrokerId,
    address: Address,
    header: ControlHeader,
    settings: Arc<Settings>,
    dialer: Dialer,
    events: mpsc::UnboundedSender<Event>,
    reporter: watch::Sender<Progress>,
    connection: Option<Connection>,
}

impl RequestSender {
    async fn run(mut self, mut messages: mpsc::Receiver<(Message, Option<Cause>)>) {
        use ErrorCode::{StaleBrokerEpoch, StaleControllerEpoch};
        while let Some((message, cause)) = messages.recv().await {
            trace::set_cause(cause);
            while let Err(error) = self.deliver(&message).await {
                tracing::warn!("Broker {} refused the controller's request: {error}", self.broker);
                // A retry cannot cure a stale epoch. The newer controller, or the broker's newer
                // registration, gets a new channel with the full state.
                if matches!(error, StaleControllerEpoch | StaleBrokerEpoch) {
                    break;
                }
                // Reconnect, because a broker accepts control requests only on its newest
                // connection.
                self.connection = None;
                tokio::time::sleep(REFUSAL_PAUSE).await;
            }
            self.reporter.send_modify(|progress| progress.delivered += 1);
        }
    }

    /// Fails if the broker refuses the message as a whole.
    async fn deliver(&mut self, message: &Message) -> Result<(), ErrorCode> {
        let (broker, header) = (self.broker, self.header);
        match message {
            Message::UpdateMetadata(metadata) => {
                outcome(self.call(&header.update_metadata(metadata)).await.error_code)
            }
            Message::LeaderAndIsr { entries, leaders } => {
                let listener = self.settings.inter_broker_listener();
                let version = inter_broker_version::<LeaderAndIsrRequest>(&self.settings);
                let request = header.leader_and_isr(version, entries, leaders, &listener);
                let answer = self.call(&request).await;
                let outcomes = leader_and_isr_outcomes(entries, &answer);
                let events = Event::answering(broker, header.broker_epoch, entries, outcomes);
                events.into_iter().for_each(|event| self.report(event));
                outcome(answer.error_code)
            }
            Message::StopReplica { partitions, delete, batch_id } => {
                let (mut deleted, fenced) = self.stop_replicas(partitions, *delete).await?;
                if *delete {
                    // No later epoch can have overtaken the request on this channel. Kafka before
                    // 3.5 also refuses the epoch that it has, so those logs are asked for again
                    // without one.
                    if !fenced.is_empty() {
                        deleted.extend(self.stop_replicas(&fenced, true).await?.0);
                    }
                    if deleted.len() < partitions.len() {
                        tracing::warn!(
                            "Broker {broker} could not delete {} replicas; it is asked again when \
                             it restarts",
                            partitions.len() - deleted.len()
                        );
                    }
                    let batch_id = *batch_id;
                    self.report(Event::ReplicasDeleted { broker, batch_id, partitions: deleted });
                }
                Ok(())
            }
        }
    }

    /// Gives the replicas that were stopped, and those whose leader epoch was refused, without it.
    async fn stop_replicas(
        &mut self,
        partitions: &[StoppedReplica],
        delete: bool,
    ) -> Result<(Vec<TopicPartition>, Vec<StoppedReplica>), ErrorCode> {
        let version = inter_broker_version::<StopReplicaRequest>(&self.settings);
        let answer = self.call(&self.header.stop_replica(version, partitions, delete)).await;
        outcome(answer.error_code)?;
        let with = |code: i16| {
            let errors = answer.partition_errors.iter().filter(move |it| it.error_code == code);
            errors.filter_map(|it| partition(&it.topic_name, it.partition_index))
        };
        let fenced = with(ErrorCode::FencedLeaderEpoch.code()).map(|id| (id, None));
        Ok((with(0).collect(), fenced.collect()))
    }

    fn report(&self, event: Event) {
        // Nobody listens once the controller has resigned.
        let _ = self.events.send(event);
    }

    /// Repeats a request until it is answered. There is no limit: if the broker is dead, its
    /// registration expires and the controller drops the channel.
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
        if let Some(mut connection) = self.connection.take() {
            // The broker may have closed the connection for being idle, which is no failure.
            if let Ok(answer) = connection.call_at(version, request).await {
                self.connection = Some(connection);
                return Ok(answer);
            }
        }
        let timeout = self.settings.millis(keys::CONTROLLER_SOCKET_TIMEOUT_MS);
        let options = ConnectionOptions::new(self.header.controller.to_string(), timeout);
        let mut connection =
            Connection::open(&self.address, &options.secured(self.dialer.clone())).await?;
        let answer = connection.call_at(version, request).await?;
        self.connection = Some(connection);
        Ok(answer)
    }
}

/// A response names its topics, or in later versions gives their ids. It has only one of the lists.
fn leader_and_isr_outcomes(
    entries: &[LeaderAndIsrEntry],
    answer: &LeaderAndIsrResponse,
) -> impl Iterator<Item = (TopicPartition, LeaderAndIsrOutcome)> {
    let names: HashMap<_, _> =
        entries.iter().map(|it| (TopicId::or_nil(it.topic_id), &it.partition.topic)).collect();
    let by_name = (answer.partition_errors.iter())
        .filter_map(|it| Some((partition(&it.topic_name, it.partition_index)?, it)));
    let by_id = answer.topics.iter().filter_map(move |it| Some((*names.get(&it.topic_id)?, it)));
    let by_id = by_id.flat_map(|(name, topic)| {
        topic.partition_errors.iter().map(|it| (name.partition(it.partition_index), it))
    });
    by_name.chain(by_id).map(|(id, it)| {
        let report = tagged_fields::report(&it.unknown_tagged_fields);
        (id, LeaderAndIsrOutcome { outcome: outcome(it.error_code), report })
    })
}

fn partition(topic: &str, partition: i32) -> Option<TopicPartition> {
    Some(TopicName::new(topic).ok()?.partition(partition))
}
