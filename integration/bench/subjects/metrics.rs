//! What counting costs a broker, and how long a scrape of 30,000 partitions takes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use zurau_wire::ids::Address;
use zurau_wire::record::Compression;

use super::cost;
use crate::frames::{self, Acks, Script};
use crate::lab::Lab;
use crate::replay::{self, Until};
use crate::report::{Goal, MB, Samples};
use crate::serving;
use crate::trial::Trial;

const LISTENER: &str = "zurau.http.listener=127.0.0.1:0\n";
const TOPICS: u64 = 1000;
const PARTITIONS: u64 = 30;
const SCRAPES: usize = 15;
/// Fifteen times as often as the shipped settings of Prometheus.
const SCRAPE_INTERVAL: Duration = Duration::from_secs(1);

pub async fn measure(trial: &mut Trial) -> Result<()> {
    measure_throughput(trial).await?;
    measure_scrape(trial).await
}

async fn measure_throughput(trial: &mut Trial) -> Result<()> {
    let mut without = trial.lab(1, "zurau.metrics.enable=false\n").await?;
    let mut with = trial.lab(1, LISTENER).await?;
    let (listener, mut scraper) = (first_listener(&with).await?, JoinSet::new());
    scraper.spawn(async move {
        while scrape(&listener).await.is_ok() {
            tokio::time::sleep(SCRAPE_INTERVAL).await;
        }
    });
    cost::show_throughput_lost(trial, &mut with, &mut without, Goal::Under(2.0)).await?;
    ensure!(scraper.try_join_next().is_none(), "a scrape failed");
    Ok(())
}

/// Each of three brokers holds every partition. The first has had traffic on every topic, each from
/// a client of its own, so that it shows as many series as it ever does.
async fn measure_scrape(trial: &mut Trial) -> Result<()> {
    let (mut lab, mut partitions) = (trial.lab(3, LISTENER).await?, Vec::new());
    for _ in 0..trial.of(TOPICS) {
        partitions.extend(lab.create_topic(PARTITIONS).await?);
    }
    serving::until_led(lab.client(), &partitions).await?;
    serving::until_held(lab.client(), lab.cluster.brokers[0].id, &partitions).await?;
    let batch = frames::random_batch(1, Compression::None);
    for first in partitions.iter().step_by(PARTITIONS as usize) {
        let (to, client) = (lab.address(), format!("client-of-{}", first.topic));
        let script =
            Script::produce(to, lab.versions, &client, first, [batch.clone()], Acks::Leader);
        replay::play(vec![script], Until::requests(1)).await?;
    }

    let (listener, mut times) = (first_listener(&lab).await?, Samples::default());
    let mut page = String::new();
    for _ in 0..SCRAPES {
        // A scrape that follows another at once would find everything in the processor's cache.
        tokio::time::sleep(trial.seconds(1)).await;
        let started = Instant::now();
        page = scrape(&listener).await?;
        times.push_millis(started.elapsed());
    }
    let replicas = format!("\nzurau_replicas {}\n", partitions.len());
    ensure!(page.contains(&replicas), "the broker does not report every replica");
    trial
        .show("a scrape of 30,000 partitions in 1,000 topics", times, "ms")
        .goal(Goal::Under(100.0));
    trial.show("  its size", page.len() as f64 / MB as f64, "MB");
    Ok(())
}

async fn first_listener(lab: &Lab) -> Result<Address> {
    let listeners = lab.cluster.zookeeper().http_addresses().await?;
    listeners.into_values().next().context("no broker has an HTTP listener")
}

async fn scrape(listener: &Address) -> Result<String> {
    let mut socket = TcpStream::connect((listener.host.as_str(), listener.port)).await?;
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
    let mut page = String::new();
    socket.read_to_string(&mut page).await?;
    ensure!(page.ends_with("# EOF\n"), "the scrape was refused");
    Ok(page)
}
