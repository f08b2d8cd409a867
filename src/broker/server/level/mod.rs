//! Finds the level that a broker runs at: that of its file, or else that of its cluster.
//!
//! Kafka's brokers do not publish their level, and the versions that they serve show only their
//! release. So a Java broker is asked for the setting itself, with DescribeConfigs. The rule that
//! weighs the answers against the znodes is in `choice.rs`.

mod choice;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use choice::Evidence;
pub use choice::{Found, Source};
use futures_util::future::{OptionFuture, join_all};
use kafka_protocol::messages::DescribeConfigsRequest;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use tokio::time::{Instant, sleep, timeout};
use zurau_client::admin::ConfigResource;
use zurau_client::{Connection, ConnectionOptions};
use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::{BrokerId, BrokerInfo};
use zurau_wire::protocol::{InterBrokerVersion, outcome, text};
use zurau_wire::security::{Dialer, SecuredListener};
use zurau_zk::{NotedLevel, Zookeeper};

use super::reconfigure;

/// A broker that is frozen, or is itself starting, delays the start by this long.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long silent brokers are asked again. It outlasts a dead broker's session of 18 seconds.
const PATIENCE: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Changes nothing. `me` is this broker's id, if it has one yet.
pub async fn find(
    settings: &Settings,
    me: Option<BrokerId>,
    zookeeper: &Zookeeper,
) -> anyhow::Result<Found> {
    let configured = settings.configured_level();
    let peers = OptionFuture::from(configured.is_none().then(|| Peers::read(me, zookeeper)));
    let (has_kraft_controller, peers, features) =
        tokio::join!(zookeeper.has_kraft_controller(), peers, zookeeper.features());
    ensure!(
        !has_kraft_controller?,
        "A KRaft controller has taken over this cluster, and zurau cannot follow one; keep this \
         broker on Kafka"
    );
    let (mut evidence, mut features) = (Evidence { configured, ..Default::default() }, features?);
    if let Some(mut peers) = peers.transpose()? {
        let deadline = Instant::now() + PATIENCE;
        evidence.running = loop {
            let answers = answers(settings, me, &peers, zookeeper).await?;
            if let Some(levels) = running_levels(answers, &peers, Instant::now() < deadline)? {
                break levels;
            }
            sleep(RETRY_PAUSE).await;
            (peers, features) = tokio::try_join!(Peers::read(me, zookeeper), zookeeper.features())?;
        };
        let Peers { versions, mut noted, .. } = peers;
        evidence.newest_registration = versions.into_values().max();
        noted.retain(|_, note| !note.is_guess);
        let own = me.and_then(|id| noted.get(&id)?.level.parse().ok());
        evidence.kept = own.or(noted.values().filter_map(|it| it.level.parse().ok()).min());
    }
    if let Some(features) = features.filter(|it| it.value.is_enabled) {
        let (version, has_topic_ids) = (features.value.version, zookeeper.has_topic_ids().await?);
        let shown = InterBrokerVersion::shown_by_znodes(version, has_topic_ids);
        evidence.of_znodes = Some(shown.with_context(|| {
            format!("/feature has version {version}, which no Kafka up to 3.9 writes")
        })?);
    }
    Ok(evidence.choose())
}

/// What ZooKeeper holds about the other brokers.
struct Peers {
    registered: Vec<BrokerInfo>,
    /// The versions of their registrations.
    versions: BTreeMap<BrokerId, u8>,
    /// Includes this broker's own note.
    noted: BTreeMap<BrokerId, NotedLevel>,
}

impl Peers {
    async fn read(me: Option<BrokerId>, zookeeper: &Zookeeper) -> zurau_zk::Result<Self> {
        // A broker notes its level before it registers, so the notes are listed last.
        let (registered, mut versions, noted) = tokio::try_join!(
            biased;
            zookeeper.brokers(),
            zookeeper.registration_versions(),
            zookeeper.noted_levels(),
        )?;
        versions.retain(|id, _| Some(*id) != me);
        let registered = registered.into_iter().map(|it| it.info).filter(|it| Some(it.id) != me);
        Ok(Self { registered: registered.collect(), versions, noted })
    }
}

/// What another broker says about its level.
enum Answer {
    Level(String),
    /// It does not tell, as when ACLs deny this broker DescribeConfigs on the cluster.
    Refused(String),
    Silent(String),
}

/// `None` if the brokers should be asked again.
fn running_levels(
    answers: BTreeMap<BrokerId, Answer>,
    peers: &Peers,
    may_wait: bool,
) -> anyhow::Result<Option<BTreeMap<BrokerId, InterBrokerVersion>>> {
    let mut levels = BTreeMap::new();
    for (&id, answer) in &answers {
        let Answer::Level(name) = answer else { continue };
        let level = name.parse().map_err(|_| {
            anyhow!(
                "Broker {id} runs at inter.broker.protocol.version {name}, and zurau speaks only \
                 2.4 to 3.9; raise the cluster's level first"
            )
        })?;
        levels.insert(id, level);
    }
    if !levels.is_empty() {
        return Ok(Some(levels));
    }
    // A broker that has registered at a later level is worth waiting for: it is either about to
    // serve, or about to lose its session.
    let oldest = InterBrokerVersion::default().broker_znode_version();
    let is_later = |id: &BrokerId| peers.versions.get(id).is_some_and(|&version| version > oldest);
    if may_wait && answers.iter().any(|(id, it)| matches!(it, Answer::Silent(_)) && is_later(id)) {
        return Ok(None);
    }
    for (id, answer) in answers {
        if let Answer::Refused(cause) | Answer::Silent(cause) = answer {
            tracing::info!("Broker {id} does not tell its level: {cause}");
        }
    }
    Ok(Some(levels))
}

/// One for each other registered broker. Those that have noted their level are not asked.
async fn answers(
    settings: &Settings,
    me: Option<BrokerId>,
    Peers { registered, noted, .. }: &Peers,
    zookeeper: &Zookeeper,
) -> anyhow::Result<BTreeMap<BrokerId, Answer>> {
    let (mut answers, mut unknown) = (BTreeMap::new(), Vec::new());
    for peer in registered {
        match noted.get(&peer.id).filter(|it| it.is_current) {
            Some(note) => drop(answers.insert(peer.id, Answer::Level(note.level.clone()))),
            None => unknown.push(peer),
        }
    }
    if !unknown.is_empty() {
        let listener = settings.inter_broker_listener();
        let options = ConnectionOptions::new("level-check", ANSWER_TIMEOUT)
            .secured(dialer(settings, me, zookeeper).await?);
        let asked = join_all(unknown.iter().map(|peer| ask(peer, &listener, &options))).await;
        answers.extend(unknown.iter().map(|peer| peer.id).zip(asked));
    }
    // A guess must not outlast the Java brokers that know better.
    for (id, answer) in &mut answers {
        let guess = noted.get(id).filter(|note| note.is_guess).map(|note| &note.level);
        if matches!(answer, Answer::Level(level) if Some(&*level) == guess) {
            *answer = Answer::Refused("it knows only the lower bound that ZooKeeper gives".into());
        }
    }
    Ok(answers)
}

/// The dialer that the broker will have for its peers, with the newest defaults of TLS.
async fn dialer(
    settings: &Settings,
    me: Option<BrokerId>,
    zookeeper: &Zookeeper,
) -> anyhow::Result<Dialer> {
    let settings = settings.in_cluster_at(InterBrokerVersion::NEWEST)?;
    let settings = match me {
        Some(id) => reconfigure::with_stored_secrets(id, zookeeper, &settings).await?,
        None => settings,
    };
    let name = settings.inter_broker_listener();
    let endpoint = settings.listeners().into_iter().find(|it| it.listener == name);
    let secured = SecuredListener::new(&settings, &endpoint.expect("the settings are checked"))
        .with_context(|| format!("Cannot secure the listener {name}"))?;
    Ok(secured.dialer.unwrap_or_default())
}

async fn ask(peer: &BrokerInfo, listener: &str, options: &ConnectionOptions) -> Answer {
    let Some(address) = peer.address(listener) else {
        return Answer::Refused(format!("it has no listener named {listener}"));
    };
    let name = keys::INTER_BROKER_PROTOCOL_VERSION.name;
    let resource = DescribeConfigsResource::default()
        .with_resource_type(ConfigResource::BROKER)
        .with_resource_name(text(peer.id.to_string()))
        .with_configuration_keys(Some(vec![text(name)]));
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    let call = async { Connection::open(address, options).await?.call(&request).await };
    let results = match timeout(ANSWER_TIMEOUT, call).await {
        Ok(Ok(response)) => response.results,
        Ok(Err(error)) => return Answer::Silent(error.to_string()),
        Err(_) => return Answer::Silent(format!("{address} does not answer")),
    };
    if let Some(error) = results.iter().find_map(|it| outcome(it.error_code).err()) {
        return Answer::Refused(format!("DescribeConfigs fails with {error}"));
    }
    let entry = results.iter().flat_map(|it| &it.configs).find(|it| it.name.as_str() == name);
    match entry.and_then(|it| it.value.as_ref()) {
        Some(level) => Answer::Level(level.trim().to_owned()),
        None => Answer::Refused(format!("it does not list {name}")),
    }
}
