//! Puts a broker together. What can fail on this machine alone is tried first. The listeners'
//! secrets are not among that, because ZooKeeper may hold newer ones than the broker's file.

use std::sync::Arc;

use anyhow::{Context, bail};
use kafka_protocol::messages::{
    ApiVersionsRequest, LeaderAndIsrRequest, OffsetForLeaderEpochRequest, UpdateMetadataRequest,
};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, block_in_place};
use zurau_storage::{LogDirs, LogManager};
use zurau_wire::config::{LiveSettings, Settings, SettingsFile, TopicConfigs, keys};
use zurau_wire::ids::{Address, BrokerId, BrokerInfo, Endpoint};
use zurau_wire::protocol::{InterBrokerVersion, prepare};
use zurau_wire::security::acl::{Authorizer, Policy};
use zurau_wire::security::sasl::Credentials;
use zurau_wire::security::zookeeper::SecuredSession;
use zurau_wire::security::{Peers, SecuredListener};
use zurau_zk::Zookeeper;

use super::addresses::PeerCheck;
use super::budget::Budget;
use super::level::{self, Found};
use super::limits::ConnectionLimits;
use super::listener::{self, Listener};
use super::logging::Loggers;
use super::metrics::{self, Metrics};
use super::secrets::Secrets;
use super::{Broker, Running, addresses, checkpoints, http, identity, reconfigure};
use crate::controller;
use crate::group::Groups;
use crate::quota::Quotas;
use crate::replication::{MetadataCache, Repairer, System};
use crate::transaction::Transactions;

/// The log directories and the ports, held but not yet used.
pub struct LocalResources {
    file: SettingsFile,
    settings: Settings,
    is_level_guessed: bool,
    policy: Option<Policy>,
    session: SecuredSession,
    dirs: LogDirs,
    listeners: Vec<Listener>,
    http: Option<(TcpListener, Address)>,
}

impl LocalResources {
    pub fn acquire(file: SettingsFile) -> anyhow::Result<Self> {
        let settings = file.load()?;
        crate::trace::configure(&settings);
        let listeners = Listener::bind_all(&settings)?;
        let (policy, session) = (Policy::new(&settings)?, SecuredSession::new(&settings)?);
        let http = settings.http_listener().map(|at| bind_http(at, &settings)).transpose()?;
        let dirs = LogDirs::lock(&settings.log_dirs())?;
        Ok(Self { file, settings, is_level_guessed: false, policy, session, dirs, listeners, http })
    }

    /// Connects to ZooKeeper, and settles the level. The default of the session's timeout follows
    /// the level, so the session that found the level may have to be replaced.
    pub async fn connect(&mut self) -> anyhow::Result<Zookeeper> {
        let zookeeper = Zookeeper::connect(self.session.options.clone()).await?;
        if let Err(error) = self.settle_level(&zookeeper).await {
            zookeeper.close().await;
            return Err(error);
        }
        let timeout = self.settings.millis(keys::ZOOKEEPER_SESSION_TIMEOUT_MS);
        if timeout == self.session.options.session_timeout {
            return Ok(zookeeper);
        }
        zookeeper.close().await;
        self.session = SecuredSession::new(&self.settings)?;
        Ok(Zookeeper::connect(self.session.options.clone()).await?)
    }

    async fn settle_level(&mut self, zookeeper: &Zookeeper) -> anyhow::Result<()> {
        let configured = BrokerId::known(self.settings.get(keys::BROKER_ID));
        let id = configured.or(self.dirs.identity().map(|it| it.broker_id));
        let Found { level, source, warning } = level::find(&self.settings, id, zookeeper).await?;
        tracing::info!("running at inter.broker.protocol.version {level}, {source}");
        if let Some(warning) = warning {
            tracing::warn!("{warning}");
        }
        self.settings = self.settings.in_cluster_at(level)?;
        self.is_level_guessed = source == level::Source::Znodes;
        Ok(())
    }

    pub async fn start(self, zookeeper: Zookeeper, loggers: Loggers) -> anyhow::Result<Running> {
        let Self { file, settings, is_level_guessed, policy, session, mut dirs, listeners, http } =
            self;
        let limits = ConnectionLimits::new(&settings).await?;
        let endpoints = addresses::advertised(&settings, &listeners);
        let (id, cluster_id) = identity::establish(&settings, &dirs, &zookeeper).await?;
        let settings = reconfigure::with_stored_secrets(id, &zookeeper, &settings).await?;
        let bound = listeners.iter().map(|it| it.endpoint.clone());
        let secured = secure(bound.chain(http::endpoint(&settings)), &settings)?;
        let (peers, peer_check) = (Peers::new(&settings, &secured), PeerCheck::new(id, &secured));
        dirs.write_identity(id, &cluster_id)?;
        // The ACLs' parent znodes and the level's note are written before the broker registers.
        if policy.is_some() {
            zookeeper.create_acl_layout().await.context("Cannot read the ACLs")?;
        }
        let (unfenced, zookeeper) = (zookeeper.clone(), zookeeper.as_broker(id));

        let info = BrokerInfo { id, endpoints, rack: settings.get(keys::BROKER_RACK) };
        addresses::before_registering(&info, &listeners, &secured, &settings, &zookeeper).await?;

        let mut tasks = JoinSet::new();
        let mut authorizer = None;
        if let Some(policy) = policy {
            let (loaded, watcher) = Authorizer::load(policy, zookeeper.clone())
                .await
                .context("Cannot read the ACLs")?;
            tasks.spawn(authorizer.insert(loaded).clone().follow(watcher));
        }

        let quotas = Arc::new(Quotas::new(&settings));
        let settings = LiveSettings::new(settings);
        let topic_configs = TopicConfigs::new(settings.clone());
        let credentials = Arc::<Credentials>::default();
        let changes =
            reconfigure::load(id, &zookeeper, &settings, &topic_configs, &quotas, &credentials)
                .await?;
        let secrets = Secrets::new(
            info.clone(),
            settings.clone(),
            credentials.clone(),
            authorizer.clone(),
            secured,
            session,
        );
        if secrets.concern_peers() {
            secrets.read_peers(&zookeeper).await?;
            tasks.spawn(secrets.clone().follow_peers(zookeeper.clone()));
        }
        tasks.spawn(secrets.clone().follow_files(file));
        tasks.spawn(limits.clone().follow(settings.clone()));
        let (failed, dir_failures) = mpsc::unbounded_channel();
        let on_failure = move |failure| drop(failed.send(failure));
        let metadata = Arc::new(MetadataCache::default());
        // ZooKeeper syncs the note while the logs are being opened.
        let level = settings.current().level().name();
        let noted =
            tokio::spawn(async move { unfenced.note_level(id, level, is_level_guessed).await });
        let logs = block_in_place(|| {
            let (config_of, metadata) = (|topic: &_| topic_configs.get(topic), metadata.clone());
            let is_under_replicated = move |id: &_| metadata.view().is_under_replicated(id);
            LogManager::open(dirs, settings.clone(), config_of, on_failure, is_under_replicated)
        })?;
        noted.await?.inspect_err(|_| block_in_place(|| logs.shutdown()))?;
        tasks.spawn(checkpoints::maintain(zookeeper.clone(), logs.clone()));
        tasks.spawn(checkpoints::keep_copy(
            zookeeper.clone(),
            cluster_id.clone(),
            logs.clone(),
            metadata.clone(),
        ));
        let (me, dialer) = (id, peers.as_broker.clone());
        let repairer = Repairer {
            me,
            settings: settings.clone(),
            logs: logs.clone(),
            metadata: metadata.clone(),
            dialer: dialer.clone(),
        };
        tasks.spawn(repairer.run());
        let system = System {
            me,
            settings: settings.clone(),
            logs: logs.clone(),
            zookeeper: zookeeper.clone(),
            controller: controller::ControllerClient::new(
                me,
                settings.clone(),
                dialer.clone(),
                metadata.clone(),
            ),
            dialer,
        };
        let replicas = system.start(topic_configs.clone(), metadata.clone());

        // The controller's first requests wait in the listeners' backlog until the broker is ready.
        let current = settings.current();
        let (http, http_address) = http.unzip();
        let controller = controller::start(
            zookeeper.clone(),
            info.clone(),
            settings.clone(),
            peers.clone(),
            replicas.clone(),
            http_address,
        )
        .await
        .inspect_err(|_| block_in_place(|| logs.shutdown()))?;
        if let Err(error) = addresses::after_registering(&info, &zookeeper).await {
            controller.shutdown().await;
            block_in_place(|| logs.shutdown());
            return Err(error);
        }
        tasks.spawn(peer_check.run(zookeeper.clone()));
        reconfigure::renew_stored_secrets(id, &zookeeper, &current).await;
        let groups = Groups::start(&current, replicas.clone(), metadata.clone());
        let transactions = Transactions::start(
            id,
            &settings,
            replicas.clone(),
            metadata.clone(),
            groups.clone(),
            zookeeper.clone(),
            peers.as_broker.clone(),
        );
        let broker = Arc::new(Broker {
            metrics: Metrics::new(&current, limits.clone(), metadata.clone()),
            budget: Budget::new(&current),
            has_awaited_topics: Default::default(),
            id,
            cluster_id,
            settings,
            topic_configs,
            zookeeper,
            metadata,
            logs,
            replicas,
            controller,
            groups,
            transactions,
            quotas,
            credentials,
            secrets,
            authorizer,
            loggers,
        });

        tasks.spawn(zurau_wire::trace::with_causes(changes.follow(broker.clone())));
        tasks.spawn(prepare_for_failover(broker.clone()));
        tasks.spawn(metrics::run(broker.clone(), peers.as_broker.clone()));
        for listener in listeners {
            tasks.spawn(listener.serve(broker.clone(), limits.clone()));
        }
        if let Some(socket) = http {
            tasks.spawn(http::serve(socket, broker.clone()));
        }
        Ok(Running { broker, tasks, endpoints: info.endpoints, dir_failures })
    }
}

pub fn secure(
    endpoints: impl Iterator<Item = Endpoint>,
    settings: &Settings,
) -> anyhow::Result<Vec<SecuredListener>> {
    let secured = endpoints.map(|endpoint| {
        SecuredListener::new(settings, &endpoint)
            .with_context(|| format!("Cannot secure the listener {}", endpoint.listener))
    });
    secured.collect()
}

/// A broker may meet these messages for the first time in a failover, where every step delays
/// writes.
async fn prepare_for_failover(broker: Arc<Broker>) {
    broker.metadata.until(|view| !view.brokers.is_empty()).await;
    let level = InterBrokerVersion::of(&broker.settings.current());
    block_in_place(|| {
        prepare::<UpdateMetadataRequest>(level.version_of::<UpdateMetadataRequest>());
        prepare::<LeaderAndIsrRequest>(level.version_of::<LeaderAndIsrRequest>());
        prepare::<OffsetForLeaderEpochRequest>(level.version_of::<OffsetForLeaderEpochRequest>());
        prepare::<ApiVersionsRequest>(level.version_of::<ApiVersionsRequest>());
    });
}

/// Also gives the address to publish. For a listener on every interface that is the host which
/// the broker advertises to its peers.
fn bind_http(mut at: Address, settings: &Settings) -> anyhow::Result<(TcpListener, Address)> {
    let is_taken = |name| settings.listeners().iter().any(|it| it.listener == name);
    if let Some(own) = http::endpoint(settings).filter(|it| is_taken(it.listener.clone())) {
        let name = own.listener;
        bail!("zurau.http.listener needs the name {name} for its settings; rename that listener");
    }
    let socket = listener::bind(&at, settings)
        .with_context(|| format!("Cannot listen on {at} (setting: zurau.http.listener)"))?;
    let bound = socket.local_addr()?;
    at.port = bound.port();
    if bound.ip().is_unspecified() {
        let (advertised, name) =
            (addresses::advertised(settings, &[]), settings.inter_broker_listener());
        let peers_use = advertised.into_iter().find(|endpoint| endpoint.listener == name);
        at.host = peers_use.map_or(at.host, |endpoint| endpoint.address.host);
    }
    Ok((socket, at))
}
