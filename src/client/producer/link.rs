//! The task that carries batches to one broker, several requests at a time.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use tokio::time::{Instant, sleep, sleep_until};
use zurau_wire::ids::{BrokerId, Offset};
use zurau_wire::protocol::{self, ErrorCode, by_topic};

use super::queue::{Answer, Attempt};
use super::{Acks, ProducerError, Shared};
use crate::cluster::ClusterError;
use crate::{ClientError, Connection, Sent};

pub struct Link {
    shared: Arc<Shared>,
    broker: BrokerId,
    /// Holds what every request has in common.
    template: ProduceRequest,
    max_in_flight: usize,
    /// The requests that are not answered yet, oldest first. One being written has no `Sent`.
    in_flight: VecDeque<(Option<Sent<ProduceRequest>>, Vec<Attempt>)>,
}

impl Link {
    pub fn new(shared: Arc<Shared>, broker: BrokerId) -> Self {
        let buffer = shared.buffer.lock();
        let config = &buffer.config;
        let template = ProduceRequest::default()
            .with_acks(config.acks as i16)
            .with_timeout_ms(shared.cluster.options().timeout.as_millis() as i32)
            .with_transactional_id(
                config.transactional_id.as_ref().map(|id| protocol::text(id).into()),
            );
        let max_in_flight = config.max_in_flight;
        drop(buffer);
        Self { shared, broker, template, max_in_flight, in_flight: VecDeque::new() }
    }

    pub async fn run(mut self) {
        let broker = self.broker;
        loop {
            self.shared.until(|buffer| buffer.next_for(broker)).await;
            let error = ProducerError::from(match self.shared.cluster.connect(broker).await {
                Ok(connection) => ClusterError::Failed(broker, self.serve(connection).await),
                Err(error) => error,
            });
            let backoff = self.shared.change(|buffer| {
                let lost = Answer::Failed { error: error.clone(), log_start: None };
                for attempt in self.in_flight.drain(..).flat_map(|(_, attempts)| attempts) {
                    buffer.answer(&attempt, lost.clone(), Instant::now());
                }
                (buffer.stale, buffer.trouble) = (true, Some(error));
                buffer.config.retry_backoff
            });
            sleep(backoff).await;
        }
    }

    /// Uses the connection until it fails.
    async fn serve(&mut self, mut connection: Connection) -> ClientError {
        connection.set_buffer_sizes(self.shared.buffer.lock().config.send_buffer, None);
        loop {
            if let Err(error) = self.step(&mut connection).await {
                return error;
            }
        }
    }

    async fn step(&mut self, connection: &mut Connection) -> Result<(), ClientError> {
        let shared = self.shared.clone();
        let changed = shared.changed.notified();
        let window = if connection.login_is_due() { 1 } else { self.max_in_flight };
        let has_room = self.in_flight.len() < window;
        let due = has_room.then(|| shared.buffer.lock().next_for(self.broker)).flatten();
        let now = Instant::now();
        if due.is_some_and(|due| due <= now) {
            let attempts = shared.buffer.lock().take_for(self.broker, now);
            return self.send(connection, attempts).await;
        }
        let answer = async {
            match self.in_flight.front() {
                Some((Some(sent), _)) => connection.receive(sent).await,
                _ => Err(connection.closed().await),
            }
        };
        tokio::select! {
            biased;
            response = answer => self.settle(Some(&response?)),
            () = changed, if has_room => {}
            () = sleep_until(due.unwrap_or(now)), if due.is_some() => {}
        }
        Ok(())
    }

    async fn send(
        &mut self,
        connection: &mut Connection,
        attempts: Vec<Attempt>,
    ) -> Result<(), ClientError> {
        let transactional = self.template.transactional_id.is_some();
        let partitions = attempts.iter().map(|attempt| {
            let data = PartitionProduceData::default().with_index(attempt.partition.partition);
            (&attempt.partition, data.with_records(Some(attempt.encode(transactional))))
        });
        let topics = by_topic(partitions).map(|(name, data)| {
            TopicProduceData::default().with_name(name).with_partition_data(data)
        });
        let request = self.template.clone().with_topic_data(topics.collect());
        let (awaited, _) = self.in_flight.push_back_mut((None, attempts));
        let sent = connection.send(&request).await?;
        if request.acks == Acks::None as i16 {
            connection.expect_no_answer(sent);
            self.settle(None);
        } else {
            *awaited = Some(sent);
        }
        Ok(())
    }

    /// Settles the oldest request, which under `acks=0` has no response.
    fn settle(&mut self, response: Option<&ProduceResponse>) {
        let topics = response.iter().flat_map(|response| &response.responses);
        let entries: HashMap<_, _> = topics
            .flat_map(|topic| {
                let name = topic.name.as_str();
                topic.partition_responses.iter().map(move |entry| ((name, entry.index), entry))
            })
            .collect();
        let Some((_, attempts)) = self.in_flight.pop_front() else { return };
        let now = Instant::now();
        self.shared.change(|buffer| {
            for attempt in &attempts {
                let entry =
                    entries.get(&(attempt.partition.topic.as_str(), attempt.partition.partition));
                let answer =
                    if response.is_some() { read(entry.copied()) } else { Answer::Stored(None) };
                buffer.answer(attempt, answer, now);
            }
        });
    }
}

fn read(entry: Option<&PartitionProduceResponse>) -> Answer {
    let Some(entry) = entry else {
        let error = ClusterError::from(ErrorCode::UnknownServerError).into();
        return Answer::Failed { error, log_start: None };
    };
    match ClusterError::check(entry.error_code, &entry.error_message) {
        Ok(()) => Answer::Stored(Offset::known(entry.base_offset)),
        Err(error) => {
            Answer::Failed { error: error.into(), log_start: Offset::known(entry.log_start_offset) }
        }
    }
}
