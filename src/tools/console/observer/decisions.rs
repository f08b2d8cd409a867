//! A client of a zurau broker's HTTP listener: its pages, and its stream of decisions.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, bail};
use axum::body::{Body, Bytes, to_bytes};
use futures_util::StreamExt;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::time::{sleep, timeout};

use super::{BrokerClient, Event, Lane, Observer, POLL_TIMEOUT};

const LARGEST_PAGE: usize = 8 << 20;
const LONGEST_LINE: usize = 1 << 20;
const RECONNECT_AFTER: Duration = Duration::from_millis(200);
/// A broker's stream is never silent for this long, because it carries keep-alives.
const LONGEST_SILENCE: Duration = Duration::from_secs(45);

static CLIENT: LazyLock<Client<HttpConnector, Body>> =
    LazyLock::new(|| Client::builder(TokioExecutor::new()).build_http());

impl BrokerClient {
    pub async fn page(&self, path: &str) -> anyhow::Result<Bytes> {
        let read = async { anyhow::Ok(to_bytes(self.open(path).await?, LARGEST_PAGE).await?) };
        let page = timeout(POLL_TIMEOUT * 5, read).await;
        page.with_context(|| format!("Broker {} does not answer", self.id))?
    }

    async fn open(&self, path: &str) -> anyhow::Result<Body> {
        let Some(address) = &self.http else {
            bail!("Broker {} is not a zurau broker with zurau.http.listener set", self.id)
        };
        let response = CLIENT.get(format!("http://{address}{path}").parse()?).await;
        let response = response.with_context(|| format!("Cannot reach broker {}", self.id))?;
        let (head, body) = response.map(Body::new).into_parts();
        if !head.status.is_success() {
            let reason = to_bytes(body, LONGEST_LINE).await?;
            bail!("Broker {}: {}", self.id, String::from_utf8_lossy(&reason).trim());
        }
        Ok(body)
    }
}

/// Copies a broker's decisions to the timeline, through its restarts.
pub async fn follow(observer: &Observer, broker: &BrokerClient) {
    let lane = Lane::Broker(broker.id);
    while broker.http.is_some() {
        // A stream begins with the recent past, some of which has been copied already.
        let copied_until = {
            let timeline = observer.timeline.borrow();
            timeline.since(0).filter(|it| it.lane == lane).map(|it| it.event.time_ms).max()
        };
        // Errors are ignored here, because the `probe` module reports an unreachable broker.
        let _ = read_stream(broker, |event| {
            if Some(event.time_ms) > copied_until {
                observer.timeline.send_modify(|timeline| timeline.push(lane, event));
            }
        })
        .await;
        sleep(RECONNECT_AFTER).await;
    }
}

async fn read_stream(broker: &BrokerClient, mut take: impl FnMut(Event)) -> anyhow::Result<()> {
    let mut stream = timeout(POLL_TIMEOUT, broker.open("/decisions")).await??.into_data_stream();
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
