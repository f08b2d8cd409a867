//! Produce: checks batches in place, appends them, and answers once they are committed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use futures_util::future::join_all;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, NodeEndpoint, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{self, ProduceRequest, ProduceResponse};
use smallvec::SmallVec;
use tokio::task::block_in_place;
use tokio::time::timeout_at;
use zurau_storage::resources::threads::LARGE_PRODUCE_BYTES;
use zurau_wire::clock;
use zurau_wire::ids::{BrokerId, CoordinatorEpoch, Offset};
use zurau_wire::protocol::{self, ErrorCode, RequestFrame, StrBytes, Wire, text};
use zurau_wire::record::{
    self, BatchHeader, Checked, InvalidBatch, MAX_DECOMPRESSED_BYTES, Origin, Rules,
};
use zurau_wire::security::acl::{self, Operation};
use zurau_wire::trace;

use super::sequence_gaps::{Refusals, Sequences, is_gap};
use crate::coordinator::Producer;
use crate::quota::Resource;
use crate::replication::{Acks, Partition, PendingAppend};
use crate::server::close::CloseReason;
use crate::server::metrics::Meter;
use crate::server::{Broker, Call, routes};
use crate::trace::requests;
use crate::transaction::{TransactionalId, Verification};

/// The most produces of one connection that wait for their answers. They hold no records.
const MAX_WAITING: usize = 1024;
/// The memory for their answers, which the last one to start may exceed.
const MAX_WAITING_BYTES: usize = 4 << 20;

/// How long a connection waits for a new leader to take writes. It serves nothing else meanwhile.
pub(super) const MAX_HOLD: Duration = Duration::from_secs(2);

/// The places of a topic in a response, and of a partition in that topic.
type Place = (usize, usize);

/// The answers to one request, by topic. Those for a single partition are kept off the heap: many
/// small blocks that are held at once overflow the allocator's fast lists.
type Answers = SmallVec<[TopicAnswers; 1]>;
type TopicAnswers = (StrBytes, SmallVec<[PartitionProduceResponse; 1]>);

/// The batches of one request that have sequence numbers.
type Sequenced = SmallVec<[(Place, Sequences); 1]>;

/// A Produce whose batches have been appended or refused.
pub struct PendingProduce {
    version: i16,
    correlation_id: i32,
    wants_answer: bool,
    arrived: Instant,
    appended_at: Instant,
    timeout: Duration,
    throttle: Duration,
    answers: Answers,
    sequenced: Sequenced,
    /// About how much memory the answers hold.
    bytes: usize,
    uncommitted: Vec<(Place, PendingAppend)>,
}

/// The produces of one connection that have not been answered, oldest first.
#[derive(Default)]
pub struct ProduceQueue {
    requests: VecDeque<PendingProduce>,
    bytes: usize,
    refusals: Refusals,
    /// Set while the client has used up its share of the budget. Only one produce may wait then.
    pub is_limited: bool,
}

impl ProduceQueue {
    /// About how much memory the produces hold, with their places in their partitions' queues.
    pub fn memory(&self) -> usize {
        self.bytes + self.requests.len() * 2 * size_of::<PendingProduce>()
    }

    pub fn has_room(&self) -> bool {
        self.has_room_after(0, 0)
    }

    fn has_room_after(&self, requests: usize, bytes: usize) -> bool {
        let most = if self.is_limited { 1 } else { MAX_WAITING };
        self.requests.len() + requests < most && self.bytes + bytes < MAX_WAITING_BYTES
    }

    fn push(&mut self, request: PendingProduce) {
        self.bytes += request.bytes;
        self.requests.push_back(request);
    }

    pub fn oldest(&mut self) -> Option<&mut PendingProduce> {
        self.requests.front_mut()
    }

    pub fn pop_finished(&mut self) -> Option<PendingProduce> {
        let mut request = self.requests.pop_front_if(PendingProduce::is_finished)?;
        self.bytes -= request.bytes;
        for &((topic, partition), batch) in &request.sequenced {
            let (name, answers) = &mut request.answers[topic];
            let answer = &mut answers[partition];
            if let Err(error) = protocol::outcome(answer.error_code) {
                answer.error_code = self.refusals.answer((name, answer.index), batch, error).code();
            }
        }
        Some(request)
    }
}

/// Where a checked batch goes, and where its outcome belongs.
struct Target {
    partition: Arc<Partition>,
    acks: Acks,
    request: usize,
    place: Place,
    /// Whether the batch may be appended only if its request's transaction is verified.
    needs_verification: bool,
}

impl Target {
    fn is_held(&self) -> bool {
        self.acks == Acks::All && self.partition.holds_writes()
    }
}

/// The produces that arrived together on one connection.
pub struct ProduceBatcher<'a> {
    broker: &'a Broker,
    /// When the first of them arrived, by both clocks.
    now: Option<(Instant, i64)>,
    /// The time spent in [`Self::wait`].
    waited: Duration,
    requests: Vec<PendingProduce>,
    bytes: usize,
    frame_bytes: usize,
    batches: Vec<(Target, Checked)>,
    /// What to ask for each request that opens a transaction in some partition, with the highest
    /// coordinator epoch that those partitions know for its producer.
    unverified: BTreeMap<usize, (Verification, CoordinatorEpoch)>,
    /// Produces that arrive together mostly name the same topic.
    last_topic: Option<Topic>,
}

struct Topic {
    /// A copy, because the frame must not be kept while the answer waits.
    name: StrBytes,
    is_known_allowed: bool,
}

impl Topic {
    fn authorize(&mut self, broker: &Broker, call: &Call) -> Result<(), ErrorCode> {
        if !self.is_known_allowed {
            broker.authorize(call, Operation::Write, acl::Resource::Topic(&self.name))?;
            self.is_known_allowed = true;
        }
        Ok(())
    }
}

impl<'a> ProduceBatcher<'a> {
    pub fn new(broker: &'a Broker) -> Self {
        let (requests, bytes, frame_bytes, batches, unverified) = Default::default();
        Self {
            broker,
            now: None,
            waited: Duration::ZERO,
            requests,
            bytes,
            frame_bytes,
            batches,
            unverified,
            last_topic: None,
        }
    }

    /// Whether [`Self::wait`] must come before [`Self::append`].
    pub fn must_wait(&self) -> bool {
        !self.unverified.is_empty() || self.batches.iter().any(|(target, _)| target.is_held())
    }

    pub async fn wait(&mut self) {
        let started = Instant::now();
        self.wait_for_new_leaders().await;
        self.verify().await;
        self.waited = started.elapsed();
    }

    /// A new leader holds writes back until its in-sync followers have fetched. An answer would have
    /// to wait for those anyway, and a refusal would cost the producer its pause between retries.
    async fn wait_for_new_leaders(&mut self) {
        for (target, _) in self.batches.iter().filter(|(target, _)| target.is_held()) {
            let request = &self.requests[target.request];
            // The request's other batches need the rest of its time to be replicated.
            let deadline = (request.arrived + MAX_HOLD.min(request.timeout / 2)).into();
            _ = timeout_at(deadline, target.partition.writes_released()).await;
        }
        for (target, _) in self.batches.extract_if(.., |(target, _)| target.is_held()) {
            let request = &mut self.requests[target.request];
            let answer = answer_at(&mut request.answers, target.place);
            refuse(answer, ErrorCode::NotEnoughReplicas, request.version);
            answer.error_message = Some(text("an in-sync replica has not reached its new leader"));
        }
    }

    /// The size of the requests, which stay in memory until they are appended.
    pub fn frame_bytes(&self) -> usize {
        self.frame_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn leaves_room_in(&self, waiting: &ProduceQueue) -> bool {
        waiting.has_room_after(self.requests.len(), self.bytes)
    }

    /// Checks one request's batches, and gives the time for which its client is throttled.
    pub fn take(&mut self, call: &Call, frame: RequestFrame) -> Result<Duration, CloseReason> {
        let (arrived, now_ms) = *self.now.get_or_insert_with(|| (Instant::now(), clock::now_ms()));
        let (size, correlation_id, quotas) =
            (frame.size(), frame.correlation_id, &self.broker.quotas);
        let started = quotas.limits(Resource::RequestTime).then(Instant::now);
        let request: ProduceRequest = frame.decode()?;
        call.trace(correlation_id, &request);
        let (wants_answer, timeout_ms) = (request.acks != 0, request.timeout_ms.max(0));
        let (answers, sequenced) = if size < LARGE_PRODUCE_BYTES {
            self.check_all(call, request, now_ms)
        } else {
            block_in_place(|| self.check_all(call, request, now_ms))
        };

        let throttle = (quotas.spend(Resource::ProducedBytes, call.client(), size as f64, arrived))
            .max(
                started.map_or(Duration::ZERO, |at| {
                    routes::spend_time(self.broker, call, at.elapsed())
                }),
            );
        let bytes = answers.iter().map(memory_of).sum::<usize>() + size_of_val(&sequenced[..]);
        self.bytes += bytes;
        self.frame_bytes += size;
        self.requests.push(PendingProduce {
            version: call.version,
            timeout: Duration::from_millis(timeout_ms as u64),
            uncommitted: Vec::new(),
            appended_at: arrived,
            correlation_id,
            wants_answer,
            arrived,
            throttle,
            answers,
            sequenced,
            bytes,
        });
        Ok(throttle)
    }

    fn check_all(
        &mut self,
        call: &Call,
        request: ProduceRequest,
        now_ms: i64,
    ) -> (Answers, Sequenced) {
        let producer_allowed = self.authorize_producer(call, &request);
        let most_decompressed = record::decompressed_by_thread() + MAX_DECOMPRESSED_BYTES;
        let mut topics = Answers::with_capacity(request.topic_data.len());
        let mut sequenced = Sequenced::new();
        for topic in request.topic_data {
            let (broker, known) = (self.broker, self.topic(&topic.name));
            let allowed = producer_allowed.and_then(|()| known.authorize(broker, call));
            let name = known.name.clone();
            let mut answers = SmallVec::with_capacity(topic.partition_data.len());
            for data in topic.partition_data {
                let mut answer = PartitionProduceResponse::default().with_index(data.index);
                let (place, records) = ((topics.len(), answers.len()), data.records);
                let target = || self.target(call, request.acks, &topic.name, data.index, place);
                match allowed.and_then(|()| target()) {
                    Ok(_) if record::decompressed_by_thread() >= most_decompressed => {
                        refuse(&mut answer, ErrorCode::MessageTooLarge, call.version);
                    }
                    Ok(target) => match check(call, &target, records.unwrap_or_default(), now_ms) {
                        Ok(batch) => {
                            sequenced.extend(Sequences::of(batch.header()).map(|it| (place, it)));
                            if let Err(code) = self.admit(target, batch, &request.transactional_id)
                            {
                                refuse(&mut answer, code, call.version);
                            }
                        }
                        Err(refusal) => explain(&mut answer, &target, refusal, call.version),
                    },
                    Err(code) => {
                        let header = records.and_then(|it| BatchHeader::parse(&it).ok());
                        let sequences = header.as_ref().and_then(Sequences::of);
                        sequenced.extend(sequences.map(|it| (place, it)));
                        refuse(&mut answer, code, call.version);
                    }
                }
                answers.push(answer);
            }
            topics.push((name, answers));
        }
        (topics, sequenced)
    }

    /// Queues a batch. A transactional one gets its guard, and a verification if it needs one.
    fn admit(
        &mut self,
        mut target: Target,
        mut batch: Checked,
        id: &Option<messages::TransactionalId>,
    ) -> Result<(), ErrorCode> {
        let header = batch.header();
        if header.is_transactional {
            let id = id.as_ref().ok_or(ErrorCode::TransactionalIdAuthorizationFailed)?;
            let producer = Producer { id: header.producer_id, epoch: header.producer_epoch };
            target.partition.inspect(|replica| replica.leader().map(drop))?;
            let status = target.partition.log().transaction_status(producer.id, producer.epoch);
            batch.guard = Some(status.guard);
            if !status.is_open {
                let (asked, marked_under) =
                    self.unverified.entry(target.request).or_insert_with(|| {
                        let (id, partitions) = (TransactionalId::new(id), BTreeSet::new());
                        (Verification { id, producer, partitions }, CoordinatorEpoch::NONE)
                    });
                // The request has one transactional id, and that has one producer.
                if asked.producer != producer {
                    return Err(ErrorCode::InvalidProducerIdMapping);
                }
                asked.partitions.insert(target.partition.id().clone());
                *marked_under = status.coordinator_epoch.max(*marked_under);
                target.needs_verification = true;
            }
        }
        self.batches.push((target, batch));
        Ok(())
    }

    /// Asks the coordinators, and refuses the batches for which they do not vouch.
    async fn verify(&mut self) {
        let transactions = &self.broker.transactions;
        let questions = std::mem::take(&mut self.unverified).into_iter();
        let verdicts = questions.map(|(request, (asked, marked_under))| async move {
            (request, transactions.verify(asked, marked_under).await)
        });
        let verdicts = BTreeMap::from_iter(join_all(verdicts).await);
        self.batches.retain(|(target, _)| {
            let request = &mut self.requests[target.request];
            let code = match verdicts.get(&target.request).filter(|_| target.needs_verification) {
                None | Some(Ok(())) => return true,
                // Not every producer retries a write on a coordinator's error. All do on this one.
                Some(Err(ErrorCode::CoordinatorNotAvailable)) => ErrorCode::NotEnoughReplicas,
                Some(Err(ErrorCode::InvalidTxnState)) if request.version >= 11 => {
                    protocol::TRANSACTION_ABORTABLE
                }
                Some(Err(code)) => *code,
            };
            let answer = answer_at(&mut request.answers, target.place);
            refuse(answer, code, request.version);
            answer.log_start_offset = target.partition.log().offsets().log_start.0;
            answer.error_message = Some(text("its coordinator has not verified the transaction"));
            false
        });
    }

    /// The batches decide which kind of producer this is, not the request's transactional id.
    fn authorize_producer(&self, call: &Call, request: &ProduceRequest) -> Result<(), ErrorCode> {
        if self.broker.authorizer.is_none() {
            return Ok(());
        }
        let partitions = request.topic_data.iter().flat_map(|topic| &topic.partition_data);
        let mut headers = partitions.filter_map(|it| BatchHeader::parse(it.records.as_ref()?).ok());
        if !headers.any(|header| header.is_transactional) {
            return Ok(());
        }
        let id = request.transactional_id.as_ref();
        let id = id.ok_or(ErrorCode::TransactionalIdAuthorizationFailed)?;
        self.broker.authorize(call, Operation::Write, acl::Resource::TransactionalId(id))
    }

    fn topic(&mut self, name: &str) -> &mut Topic {
        self.last_topic.take_if(|last| last.name.as_str() != name);
        self.last_topic.get_or_insert_with(|| Topic { name: text(name), is_known_allowed: false })
    }

    fn target(
        &self,
        call: &Call,
        acks: i16,
        topic: &str,
        index: i32,
        place: Place,
    ) -> Result<Target, ErrorCode> {
        let acks = match acks {
            0 | 1 => Acks::Leader,
            -1 => Acks::All,
            _ => return Err(ErrorCode::InvalidRequiredAcks),
        };
        let partition = self.broker.replicas.partition(topic, index)?;
        if partition.id().topic.is_internal() && call.client_id != "__admin_client" {
            return Err(ErrorCode::InvalidTopicException);
        }
        Ok(Target {
            partition,
            acks,
            request: self.requests.len(),
            place,
            needs_verification: false,
        })
    }

    /// Appends every batch, and queues the requests that are to be answered.
    pub fn append(
        mut self,
        waiting: &mut ProduceQueue,
        meter: &mut Meter,
    ) -> Result<(), CloseReason> {
        let Some((arrived, _)) = self.now else { return Ok(()) };
        // The sort is stable, so each partition's batches stay in order.
        self.batches.sort_by_key(|(target, _)| Arc::as_ptr(&target.partition));
        let (targets, mut batches): (Vec<Target>, Vec<Checked>) = self.batches.into_iter().unzip();
        let mut batches = &mut batches[..];
        let alike =
            |a: &Target, b: &Target| Arc::ptr_eq(&a.partition, &b.partition) && a.acks == b.acks;
        for run in targets.chunk_by(alike) {
            let batches = batches.split_off_mut(..run.len()).expect("a batch for each target");
            if trace::is_on() {
                let mut ids = run.iter().map(|it| self.requests[it.request].correlation_id);
                requests::appending(&mut ids);
            }
            let outcomes = run[0].partition.append(batches, run[0].acks, None);
            let log_start = run[0].partition.log().offsets().log_start;
            let stored = batches.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok());
            let (bytes, records) = stored.fold((0, 0), |(bytes, records), (batch, _)| {
                let header = batch.header();
                (bytes + header.size, records + (header.last_offset - header.base_offset) + 1)
            });
            meter.appended(&run[0].partition.id().topic, bytes, records);
            for (target, outcome) in run.iter().zip(outcomes) {
                let request = &mut self.requests[target.request];
                if outcome.as_ref().is_err_and(|&error| is_gap(error))
                    && let Ok(index) =
                        request.sequenced.binary_search_by_key(&target.place, |it| it.0)
                {
                    request.sequenced[index].1.refused_by(&target.partition);
                }
                request.appended(target.place, outcome, log_start);
            }
        }
        let appended_at = meter.produces_appended(arrived, self.waited);
        for mut request in self.requests {
            if request.wants_answer {
                request.appended_at = appended_at;
                waiting.push(request);
                continue;
            }
            for answer in request.answers.iter().flat_map(|(_, answers)| answers) {
                protocol::outcome(answer.error_code).map_err(CloseReason::Unacknowledged)?;
            }
        }
        Ok(())
    }
}

impl PendingProduce {
    fn appended(
        &mut self,
        place: Place,
        outcome: Result<PendingAppend, ErrorCode>,
        log_start: Offset,
    ) {
        let answer = answer_at(&mut self.answers, place);
        // An error carries the log start too. From it a producer that gets UNKNOWN_PRODUCER_ID can
        // tell that retention has deleted its records.
        if !matches!(outcome, Err(ErrorCode::NotLeaderOrFollower | ErrorCode::KafkaStorageError)) {
            answer.log_start_offset = log_start.0;
        }
        match outcome {
            Ok(commit) => {
                answer.base_offset = commit.appended.first_offset.0;
                answer.log_append_time_ms = commit.appended.log_append_time.unwrap_or(-1);
                if !commit.is_done() {
                    self.uncommitted.push((place, commit));
                }
            }
            Err(code) => refuse(answer, code, self.version),
        }
    }

    /// Takes note of the outcomes that are known, and says whether all are.
    fn is_finished(&mut self) -> bool {
        self.uncommitted.retain_mut(|(place, commit)| {
            let outcome = tokio::task::unconstrained(commit).now_or_never();
            if let Some(Err(code)) = outcome {
                refuse(answer_at(&mut self.answers, *place), code, self.version);
            }
            outcome.is_none()
        });
        self.uncommitted.is_empty()
    }

    /// Waits for every outcome, or for the request's timeout. Cancel-safe.
    pub async fn finish(&mut self) {
        let deadline = (self.arrived + self.timeout).into();
        while let Some((place, commit)) = self.uncommitted.last_mut() {
            let outcome = tokio::time::timeout_at(deadline, commit).await;
            if let Err(code) = outcome.unwrap_or(Err(ErrorCode::RequestTimedOut)) {
                refuse(answer_at(&mut self.answers, *place), code, self.version);
            }
            self.uncommitted.pop();
        }
    }

    pub fn answer(
        self,
        broker: &Broker,
        listener: &str,
        meter: &mut Meter,
        buffer: &mut BytesMut,
    ) -> Result<(), CloseReason> {
        meter.produce_answered(self.arrived, self.appended_at);
        let Self { version, correlation_id, throttle, mut answers, .. } = self;
        for answer in answers.iter().flat_map(|(_, answers)| answers) {
            broker.metrics.note_error::<ProduceRequest>(answer.error_code);
        }
        let leaders =
            if version >= 10 { name_leaders(broker, listener, &mut answers) } else { Vec::new() };
        let topics = answers.into_iter().map(|(name, answers)| {
            (TopicProduceResponse::default().with_name(name.into()))
                .with_partition_responses(answers.into_vec())
        });
        let response = (ProduceResponse::default().with_responses(topics.collect()))
            .with_throttle_time_ms(routes::millis(throttle))
            .with_node_endpoints(leaders);
        if trace::is_on() {
            requests::answered(correlation_id, &response);
        }
        protocol::encode_response::<ProduceRequest>(buffer, version, correlation_id, &response)
            .map_err(|cause| CloseReason::Unencodable("Produce", cause))
    }
}

/// Tells a producer that came to the wrong broker where to go, which saves it a Metadata request
/// (KIP-951). Returns the addresses of the leaders that it names.
fn name_leaders(broker: &Broker, listener: &str, answers: &mut Answers) -> Vec<NodeEndpoint> {
    let mut named = BTreeSet::new();
    for (topic, answers) in answers {
        let is_misdirected = |code| code == ErrorCode::NotLeaderOrFollower.code();
        for answer in answers.iter_mut().filter(|it| is_misdirected(it.error_code)) {
            let (leader, epoch) = broker.replicas.current_leader(topic, answer.index);
            answer.current_leader.leader_id = leader.unwrap_or(BrokerId::NONE).wire();
            answer.current_leader.leader_epoch = epoch.0;
            named.extend(leader);
        }
    }
    let endpoints = named.into_iter().filter_map(|id| {
        let view = broker.metadata.view();
        let (address, rack) = (view.address(id, listener)?, &view.brokers[&id].rack);
        let endpoint = NodeEndpoint::default()
            .with_node_id(id.wire())
            .with_host(text(&address.host))
            .with_port(address.port.into())
            .with_rack(rack.as_ref().map(text));
        Some(endpoint)
    });
    endpoints.collect()
}

/// Why a batch was refused, and which of its records are at fault.
type Refusal = (InvalidBatch, Vec<i32>);

fn check(call: &Call, to: &Target, records: Bytes, now_ms: i64) -> Result<Checked, Refusal> {
    let origin = Origin::Client { produce_version: call.version };
    let rules = Rules::new(&to.partition.log().config(), origin);
    record::check(records.clone(), &rules, now_ms).map_err(|invalid| {
        let indices = invalid.record_indices(&records, &rules, now_ms);
        (invalid, indices)
    })
}

fn memory_of((name, answers): &TopicAnswers) -> usize {
    size_of::<TopicAnswers>() + name.len() + size_of_val(&answers[..])
}

fn answer_at(answers: &mut Answers, (topic, partition): Place) -> &mut PartitionProduceResponse {
    &mut answers[topic].1[partition]
}

fn refuse(answer: &mut PartitionProduceResponse, code: ErrorCode, version: i16) {
    let code = match code {
        ErrorCode::KafkaStorageError if version < 4 => ErrorCode::NotLeaderOrFollower,
        code => code,
    };
    (answer.error_code, answer.base_offset) = (code.code(), -1);
}

fn explain(
    answer: &mut PartitionProduceResponse,
    to: &Target,
    (invalid, indices): Refusal,
    version: i16,
) {
    // Before Produce v8 the answer has no place for the reason.
    tracing::warn!("{}: refused a batch: {invalid}", to.partition.id());
    refuse(answer, invalid.code(), version);
    if invalid.includes_log_start_offset() {
        answer.log_start_offset = to.partition.log().offsets().log_start.0;
    }
    answer.error_message = Some(text(invalid.to_string()));
    let record_error = |index| BatchIndexAndErrorMessage::default().with_batch_index(index);
    answer.record_errors = indices.into_iter().map(record_error).collect();
}
