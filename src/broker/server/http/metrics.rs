//! Prometheus metrics. Most are read off the broker's state at each scrape, and cost nothing else.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use zurau_wire::protocol::Api;

use crate::replication::ReplicaStatus;
use crate::server::Broker;
use crate::server::limits::ConnectionLimits;
use crate::server::outgoing::SENT_FROM_FILES;

/// What has to be counted as requests pass.
pub struct Metrics {
    pub produced_bytes: Counter,
    pub fetched_bytes: Counter,
    latency: Family<[(&'static str, &'static str); 1], Histogram>,
    connections: Arc<ConnectionLimits>,
}

impl Metrics {
    pub fn new(connections: Arc<ConnectionLimits>) -> Self {
        let latency = Family::new_with_constructor(histogram as fn() -> Histogram);
        Self {
            produced_bytes: Counter::default(),
            fetched_bytes: Counter::default(),
            latency,
            connections,
        }
    }

    pub fn answered(&self, api: &Api, arrived: Instant) {
        self.latency.get_or_create(&[("api", api.name())]).observe(arrived.elapsed().as_secs_f64());
    }
}

/// From 50 microseconds to 13 seconds.
fn histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.000_05, 4.0, 10))
}

#[derive(Default)]
struct ReplicaCounts {
    replicas: usize,
    leaders: usize,
    under_replicated: usize,
    under_min_isr: usize,
    at_min_isr: usize,
    largest_lag: usize,
}

fn count_replicas(broker: &Broker) -> ReplicaCounts {
    let mut counts = ReplicaCounts::default();
    for partition in broker.replicas.all() {
        counts.replicas += 1;
        let ReplicaStatus::Leader { isr, followers, .. } = partition.status() else { continue };
        let (log, log_end) = (partition.log(), partition.log().offsets().log_end);
        counts.leaders += 1;
        counts.under_replicated += usize::from(isr.len() <= followers.len());
        counts.under_min_isr += usize::from(isr.len() < log.config().min_insync_replicas);
        counts.at_min_isr += usize::from(isr.len() == log.config().min_insync_replicas);
        let lags =
            followers.iter().filter_map(|follower| Some(log_end - follower.offsets?.log_end));
        counts.largest_lag = counts.largest_lag.max(lags.fold(0, i64::max) as usize);
    }
    counts
}

pub fn render(broker: &Broker) -> String {
    let mut registry = Registry::with_prefix("zurau");
    let (counts, controller) = (count_replicas(broker), &broker.controller);
    let directories = broker.logs.describe_directories();
    let offline_directories = directories.iter().filter(|it| it.replicas.is_err()).count();
    let mut gauge = |name: &str, help: &str, value: usize| {
        registry.register(name, help, ConstGauge::new(value as i64));
    };
    gauge("registered", "1 while registered in ZooKeeper", controller.is_registered().into());
    gauge("active_controller", "1 on the controller", controller.is_active().into());
    gauge(
        "offline_partitions",
        "Partitions without a leader, on the controller",
        controller.offline_partitions(),
    );
    gauge("replicas", "Replicas on this broker", counts.replicas);
    gauge("leaders", "Partitions led", counts.leaders);
    gauge("under_replicated_partitions", "Led, and not all in sync", counts.under_replicated);
    gauge("under_min_isr_partitions", "Led, and refusing acks=all", counts.under_min_isr);
    gauge("at_min_isr_partitions", "Led, with no replica to spare", counts.at_min_isr);
    gauge("follower_max_lag", "Records that the slowest follower lacks", counts.largest_lag);
    gauge("offline_log_directories", "Failed log directories", offline_directories);
    gauge("unflushed_bytes", "Bytes not yet synced", broker.logs.unflushed_bytes() as usize);
    let help = "Unflushed bytes at which syncing starts";
    gauge("unflushed_limit_bytes", help, broker.logs.unflushed_limit() as usize);
    if let Some(metrics) = &broker.metrics {
        gauge("connections", "Open connections", metrics.connections.open());
        registry.register(
            "produced_bytes",
            "Bytes of Produce requests",
            metrics.produced_bytes.clone(),
        );
        registry.register(
            "fetched_bytes",
            "Bytes sent to consumers",
            metrics.fetched_bytes.clone(),
        );
        let help = "Time from a request's arrival to its answer, waiting included";
        registry.register("request_duration_seconds", help, metrics.latency.clone());
    }
    let counters = broker.replicas.counters();
    registry.register("isr_shrinks", "ISR shrinks as leader", counters.isr_shrinks.clone());
    registry.register(
        "isr_expansions",
        "ISR expansions as leader",
        counters.isr_expansions.clone(),
    );
    let unclean = ConstCounter::new(controller.unclean_elections());
    registry.register("unclean_elections", "Unclean elections as controller", unclean);

    let zero_copy = ConstCounter::new(SENT_FROM_FILES.load(Ordering::Relaxed));
    registry.register("sendfile_bytes", "Bytes of records sent without a copy", zero_copy);

    let mut page = String::new();
    text::encode(&mut page, &registry).expect("a string takes any text");
    page
}
