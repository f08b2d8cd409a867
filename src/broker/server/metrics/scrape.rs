//! Puts the page of metrics together.

use std::sync::atomic::Ordering::Relaxed;

use itertools::Itertools;
use tokio::task::block_in_place;
use zurau_wire::clock;
use zurau_wire::config::keys;

use super::page::{Page, label};
use super::process;
use super::replicas::Survey;
use crate::server::Broker;
use crate::server::outgoing::SENT_FROM_FILES;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Everything,
    /// Only what names no user, client, topic, group, directory or certificate.
    Broker,
    /// The same, for a reader who wanted everything but has not logged in.
    NamesWithheld,
}

pub async fn scrape(broker: &Broker, scope: Scope) -> String {
    let _turn = broker.metrics.scraping.lock().await;
    block_in_place(|| {
        let (mut page, replicas) = (Page::default(), Survey::of(&broker.replicas));
        let help = "1 if most metrics are left out, because this scrape has no login";
        page.gauge("names_withheld", help, u8::from(scope == Scope::NamesWithheld));
        write_totals(broker, &replicas, &mut page);
        if scope == Scope::Everything {
            write_names(broker, &replicas, &mut page);
            process::write(&mut page, broker.metrics.started_ms);
            broker.metrics.scraped.notify_one();
        }
        page.finish()
    })
}

fn write_totals(broker: &Broker, replicas: &Survey, page: &mut Page) {
    let Broker { controller, logs, metrics, .. } = broker;
    let identity = [broker.id.to_string(), env!("CARGO_PKG_VERSION").to_owned()];
    page.gauges("broker", "Always 1", ["broker", "version"], [(identity, 1)]);
    let registered = u8::from(controller.is_registered());
    page.gauge("registered", "1 while registered in ZooKeeper", registered);
    let connected = u8::from(broker.zookeeper.is_connected());
    page.gauge("zookeeper_connected", "1 while a server of the ensemble answers", connected);
    page.gauge("active_controller", "1 on the controller", u8::from(controller.is_active()));
    let help = "Partitions without a leader, on the controller";
    page.gauge("offline_partitions", help, controller.offline_partitions());
    let unclean = controller.unclean_elections();
    page.counter("unclean_elections", "Unclean elections as controller", unclean);

    let live = broker.metadata.view().brokers.keys().copied().collect_vec();
    replicas.write_totals(page, &live);
    let isr = broker.replicas.counters();
    page.counter("isr_shrinks", "ISR shrinks as leader", isr.isr_shrinks.load(Relaxed));
    page.counter("isr_expansions", "ISR expansions as leader", isr.isr_expansions.load(Relaxed));
    let longest = broker.settings.current().millis(keys::TRANSACTION_MAX_TIMEOUT_MS);
    let help = "The longest that a coordinator lets a transaction stay open";
    page.gauge("transaction_max_timeout_seconds", help, longest.as_secs_f64());

    let offline = logs.directories().filter(|&(_, is_online)| !is_online).count();
    page.gauge("offline_log_directories", "Failed log directories", offline);
    page.gauge("unflushed_bytes", "Bytes not yet synced", logs.unflushed_bytes());
    let help = "Unflushed bytes at which syncing starts";
    page.gauge("unflushed_limit_bytes", help, logs.unflushed_limit());
    let flushes = [([], logs.flush_durations())];
    page.histograms("flush_duration_seconds", "Time that syncing logs took", [], flushes);

    page.gauge("connections", "Open connections", metrics.connections.open());
    let waiting = broker.budget.waiting();
    page.gauge("waiting_bytes", "Memory that the clients' waiting work holds", waiting.bytes);
    page.gauge("waiting_limit_bytes", "Memory that clients share for that", waiting.limit);
    let help = "Fetches answered early, and connections closed, past a client's share of it";
    page.counter("waiting_refusals", help, waiting.refused);
    let zero_copy = SENT_FROM_FILES.load(Relaxed);
    page.counter("sendfile_bytes", "Bytes of records sent without a copy", zero_copy);
    metrics.logins.lock().write_totals(page);
    let reloads = broker.secrets.reloads();
    let outcomes = [(["applied"], reloads.applied), (["refused"], reloads.refused)];
    page.counters("secret_reloads", "Changes of certificates and passwords", ["outcome"], outcomes);
    let help = "1 while changed certificates or passwords cannot be used, so the old ones stay";
    page.gauge("secrets_reload_failing", help, u8::from(reloads.is_refusing));
    if metrics.is_counting {
        metrics.requests.write(page);
        let latency = [([], metrics.zookeeper_latency.read())];
        let help = "Round trips through ZooKeeper's leader, one after each scrape";
        page.histograms("zookeeper_latency_seconds", help, [], latency);
    }
}

fn write_names(broker: &Broker, replicas: &Survey, page: &mut Page) {
    let metrics = &broker.metrics;
    replicas.write_names(page);
    write_disks(broker, page);

    // An old and a new authority may have the same subject.
    let certificates = broker.secrets.certificates().into_iter().map(|it| {
        let labels = [&*it.user, it.certificate.store, &*it.certificate.subject].map(label);
        (labels, it.certificate.not_after)
    });
    let expiries = certificates.into_grouping_map().min().into_iter().sorted();
    let (name, keys) = ("certificate_expiry_timestamp_seconds", ["listener", "store", "subject"]);
    page.gauges(name, "When a certificate that is in use expires", keys, expiries);

    let mut logins = metrics.logins.lock().clone();
    logins.forget_old(clock::now_ms());
    logins.write_users(page);
    if metrics.is_counting {
        let write_topics = metrics.topics.lock().report(&broker.metadata);
        write_topics(page);
        let write_clients = metrics.clients.lock().report();
        write_clients(page);
        let lags = metrics.lags.lock().clone();
        lags.write(page);
    }
}

fn write_disks(broker: &Broker, page: &mut Page) {
    let online = broker.logs.directories().filter(|&(_, is_online)| is_online);
    let disks = online.filter_map(|(path, _)| Some((path, rustix::fs::statvfs(path).ok()?)));
    let disks = disks.map(|(path, space)| ([path.to_string_lossy()], space)).collect_vec();
    let sizes =
        disks.iter().map(|(path, it)| (path.clone(), it.f_blocks.saturating_mul(it.f_frsize)));
    page.gauges("disk_size_bytes", "Size of the log directory's file system", ["directory"], sizes);
    let free =
        disks.iter().map(|(path, it)| (path.clone(), it.f_bavail.saturating_mul(it.f_frsize)));
    page.gauges("disk_free_bytes", "How much of it can still be filled", ["directory"], free);
}
