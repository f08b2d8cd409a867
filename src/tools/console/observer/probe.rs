//! Polls each broker for its view of the controller and its offsets. From a zurau broker's HTTP
//! listener it also reads the metrics and the stream of decisions.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use axum::body::{Body, Bytes, to_bytes};
use futures_util::StreamExt;
use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use zurau_client::admin::{Admin, IsolationLevel, OffsetSpec, PerPartition};
use zurau_client::cluster::{ClusterError, Topics};
use zurau_wire::clock::now_ms;
use zurau_wire::ids::{Address, BrokerId, Offset, TopicName, TopicPartition};

use super::series::Series;
use super::{Event, Lane, Observer, POLL_INTERVAL, POLL_TIMEOUT, pause_between_polls, trace};
use crate::broker_http::HttpClient;
use crate::console::Phrase;

/// A client of one particular broker, which works even if that broker is no longer registered.
#[derive(Clone)]
pub struct BrokerClient {
    pub id: BrokerId,
    pub address: Address,
    pub admin: Admin,
    pub(super) http: Option<Address>,
    http_client: HttpClient,
}

#[derive(Default)]
pub struct ClusterStats {
    pub brokers: BTreeMap<BrokerId, BrokerStats>,
    /// Each partition's offsets, as its leader last reported them.
    pub extents: HashMap<TopicPartition, OffsetRange>,
    /// Records committed each second, outside the internal topics.
    pub traffic: Series,
    /// The same for each topic that has had any.
    pub topic_traffic: HashMap<TopicName, Series>,
}

#[derive(Default, Serialize)]
pub struct BrokerStats {
    pub address: String,
    /// When the broker last answered. The fields below date from then.
    pub heard_ms: Option<i64>,
    /// Why it did not answer last time.
    pub trouble: Option<Phrase>,
    /// The controller according to this broker.
    pub controller: Option<BrokerId>,
    /// A zurau broker's plain metrics, without their prefix.
    pub metrics: Metrics,
    /// Bytes each second.
    pub produced: Series,
    pub fetched: Series,
    #[serde(skip)]
    pub log_ends: HashMap<TopicPartition, Offset>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct OffsetRange {
    pub log_start: Offset,
    pub high_watermark: Offset,
    /// How far the high watermark has risen since the traffic was last measured.
    #[serde(skip)]
    uncounted: i64,
}

type Metrics = BTreeMap<String, i64>;
type Offsets = HashMap<TopicPartition, Offset>;

struct Answers {
    controller: Option<BrokerId>,
    log_ends: Offsets,
    log_starts: Offsets,
    high_watermarks: Offsets,
    metrics: Metrics,
}

/// Keeps a probe on every broker that has ever been seen, at its latest address.
pub async fn follow_brokers(observer: Arc<Observer>) {
    let mut layout = observer.layout.subscribe();
    let mut probes = BTreeMap::new();
    loop {
        let brokers = layout.borrow_and_update().brokers.clone();
        for (id, broker) in brokers {
            let Some(address) = broker.address else { continue };
            let unmoved =
                |known: BrokerClient| known.address == address && known.http == broker.http;
            if observer.broker_client(id).is_ok_and(unmoved) {
                continue;
            }
            let admin = Admin::new(observer.polling_client(vec![address.clone()]));
            let (http, http_client) = (broker.http, observer.http_client.clone());
            let broker_client = BrokerClient { id, address, admin, http, http_client };
            observer.broker_clients.lock().insert(id, broker_client.clone());
            let (observer, mut probe) = (observer.clone(), JoinSet::new());
            probe.spawn(async move {
                tokio::join!(
                    keep_asking(&observer, &broker_client),
                    follow_decisions(&observer, &broker_client),
                    trace::follow(&observer, &broker_client),
                )
            });
            probes.insert(id, probe);
        }
        layout.changed().await.expect("the observer holds the sender");
    }
}

async fn keep_asking(observer: &Observer, broker: &BrokerClient) {
    let mut was_answered = false;
    loop {
        let began = Instant::now();
        let answers = ask(observer, broker).await;
        let is_answered = answers.is_ok();
        observer.stats.send_modify(|stats| stats.take(broker, answers));
        // A broker that has just woken answered late, and with what it believed before.
        if is_answered && was_answered {
            pause_between_polls(POLL_INTERVAL, began).await
        } else {
            sleep(POLL_INTERVAL / 4).await
        }
        was_answered = is_answered;
    }
}

async fn ask(observer: &Observer, broker: &BrokerClient) -> Result<Answers, ClusterError> {
    let (id, admin, layout) = (broker.id, &broker.admin, observer.layout());
    let held = layout.partitions().filter(|(_, it)| it.replicas.contains(&id)).collect_vec();
    let offsets = async |position| {
        let led = held.iter().filter(|(_, partition)| partition.leader == Some(id));
        let positions = led.map(|(partition, _)| (partition.clone(), position)).collect();
        let isolation = IsolationLevel::ReadUncommitted;
        admin.list_offsets_at(id, positions, isolation, BrokerId::NONE).await.map(known)
    };
    let held_ids = held.iter().map(|(partition, _)| partition.clone()).collect_vec();
    Ok(Answers {
        controller: admin.metadata_at(id, Topics::Named(&[])).await?.controller,
        log_starts: offsets(OffsetSpec::Earliest).await?,
        high_watermarks: offsets(OffsetSpec::Latest).await?,
        log_ends: known(admin.log_ends(id, held_ids).await?),
        metrics: broker.metrics().await.unwrap_or_default(),
    })
}

fn known(offsets: PerPartition<Option<Offset>>) -> Offsets {
    offsets.into_iter().filter_map(|(partition, offset)| Some((partition, offset.ok()??))).collect()
}

impl BrokerClient {
    pub async fn metrics(&self) -> anyhow::Result<Metrics> {
        let page = self.page("/metrics?scope=broker").await?;
        let samples = str::from_utf8(&page)?.lines().filter_map(|line| {
            let (name, value) = line.strip_prefix("zurau_")?.split_once(' ')?;
            Some((name.to_owned(), value.parse().ok().filter(|_| !name.contains('{'))?))
        });
        Ok(samples.collect())
    }
}

impl ClusterStats {
    fn take(&mut self, broker: &BrokerClient, answers: Result<Answers, ClusterError>) {
        let stats = self.brokers.entry(broker.id).or_default();
        stats.address = broker.address.to_string();
        stats.trouble = answers.as_ref().err().map(|error| Phrase::of_error(&error.to_string()));
        let Ok(answers) = answers else { return };

        let now = now_ms();
        let elapsed_ms = (now - stats.heard_ms.replace(now).unwrap_or(now)).max(1);
        for (series, counter) in [
            (&mut stats.produced, "produced_bytes_total"),
            (&mut stats.fetched, "fetched_bytes_total"),
        ] {
            if let Some((now, before)) =
                answers.metrics.get(counter).zip(stats.metrics.get(counter))
            {
                series.push((now - before).max(0) * 1000 / elapsed_ms);
            }
        }
        stats.controller = answers.controller;
        stats.metrics = answers.metrics;
        stats.log_ends = answers.log_ends;

        for (partition, high_watermark) in answers.high_watermarks {
            let Some(&log_start) = answers.log_starts.get(&partition) else { continue };
            let first_sight = OffsetRange { log_start, high_watermark, uncounted: 0 };
            let extent = self.extents.entry(partition).or_insert(first_sight);
            let uncounted = extent.uncounted + (high_watermark - extent.high_watermark).max(0);
            *extent = OffsetRange { uncounted, ..first_sight };
        }
    }
}

/// Turns the rise of the high watermarks into records each second.
pub async fn measure_traffic(observer: Arc<Observer>) {
    loop {
        let began = Instant::now();
        // This is longer than the poll interval, so that each sample covers at least one poll.
        sleep(2 * POLL_INTERVAL).await;
        let rate = |records: i64| (records as f64 / began.elapsed().as_secs_f64()).round() as i64;
        let layout = observer.layout();
        observer.stats.send_modify(|stats| {
            stats.extents.retain(|partition, _| layout.partition(partition).is_some());
            let mut risen = HashMap::<TopicName, i64>::new();
            for (id, extent) in stats.extents.iter_mut().filter(|(_, it)| it.uncounted > 0) {
                *risen.entry(id.topic.clone()).or_default() +=
                    std::mem::take(&mut extent.uncounted);
                stats.topic_traffic.entry(id.topic.clone()).or_default();
            }
            stats.topic_traffic.retain(|topic, _| layout.topics.contains_key(topic));
            for (topic, series) in &mut stats.topic_traffic {
                series.push(rate(risen.get(topic).copied().unwrap_or(0)));
            }
            risen.retain(|topic, _| !topic.is_internal());
            stats.traffic.push(rate(risen.values().sum()));
        });
    }
}

const LARGEST_PAGE: usize = 8 << 20;
const LONGEST_LINE: usize = 1 << 20;
pub(super) const RECONNECT_AFTER: Duration = Duration::from_millis(200);
/// A broker's stream is never silent for this long, because it carries keep-alives.
const LONGEST_SILENCE: Duration = Duration::from_secs(45);

impl BrokerClient {
    pub async fn page(&self, path: &str) -> anyhow::Result<Bytes> {
        let read = async { anyhow::Ok(to_bytes(self.open(path).await?, LARGEST_PAGE).await?) };
        let page = timeout(POLL_TIMEOUT * 5, read).await;
        page.with_context(|| format!("Broker {} does not answer", self.id))?
    }

    async fn open(&self, path: &str) -> anyhow::Result<Body> {
        let Some(address) = &self.http else {
            bail!(
                "Only a zurau broker with zurau.http.listener shows this; broker {} has none",
                self.id
            )
        };
        match self.http_client.open(address, &self.address, path).await {
            Err(error) if error.is::<io::Error>() => {
                Err(error.context(format!("Cannot reach broker {}", self.id)))
            }
            Err(refusal) => bail!("Broker {}: {refusal:#}", self.id),
            body => body,
        }
    }
}

/// Copies a broker's decisions to the timeline, through its restarts.
async fn follow_decisions(observer: &Observer, broker: &BrokerClient) {
    let lane = Lane::Broker(broker.id);
    while broker.http.is_some() {
        // A stream begins with the recent past, some of which has been copied already.
        let copied_until = {
            let timeline = observer.timeline.borrow();
            timeline.since(0).filter(|it| it.lane == lane).map(|it| it.event.time_ms).max()
        };
        // Errors are ignored here, because `keep_asking` reports an unreachable broker.
        let _ = read_stream(broker, "/decisions", |event: Event| {
            if Some(event.time_ms) > copied_until {
                observer.add_to_timeline(lane, event);
            }
        })
        .await;
        sleep(RECONNECT_AFTER).await;
    }
}

/// Passes on the JSON of each server-sent event, until the stream ends.
pub(super) async fn read_stream<T: DeserializeOwned>(
    broker: &BrokerClient,
    path: &str,
    mut take: impl FnMut(T),
) -> anyhow::Result<()> {
    let mut stream = timeout(POLL_TIMEOUT, broker.open(path)).await??.into_data_stream();
    let mut pending = Vec::new();
    while pending.len() < LONGEST_LINE
        && let Some(chunk) = timeout(LONGEST_SILENCE, stream.next()).await?
    {
        pending.extend_from_slice(&chunk?);
        let whole = pending.iter().rposition(|&byte| byte == b'\n').unwrap_or(0);
        let lines = pending[..whole].split(|&byte| byte == b'\n');
        let data = lines.filter_map(|line| line.strip_prefix(b"data:"));
        data.filter_map(|json| serde_json::from_slice(json).ok()).for_each(&mut take);
        pending.drain(..whole);
    }
    Ok(())
}
