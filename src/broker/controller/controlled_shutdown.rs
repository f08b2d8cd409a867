//! The stopping broker's side of a controlled shutdown: asking the controller to move its leaders.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::select;
use itertools::Itertools;
use kafka_protocol::messages::ControlledShutdownRequest;
use kafka_protocol::messages::controlled_shutdown_response::RemainingPartition;
use tokio::time::{sleep, timeout};
use zurau_client::{ClientError, Connection, ConnectionOptions};
use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::{BrokerId, TopicName};
use zurau_wire::protocol::{ErrorCode, Wire, outcome};
use zurau_zk::{Registration, Subject};

use super::context::Shared;
use super::requests::inter_broker_version;

/// However many retries are configured, a broker that was told to stop does stop.
const DEADLINE: Duration = Duration::from_secs(30);
/// No leader can move without ZooKeeper, so there is no point in waiting long for it.
const ZOOKEEPER_TIMEOUT: Duration = Duration::from_secs(5);

/// Why one attempt at a controlled shutdown failed.
#[derive(Debug, thiserror::Error)]
enum AttemptError {
    #[error("there is no controller")]
    NoController,
    #[error("the controller changed")]
    ControllerChanged,
    #[error("the controller cannot be reached at {0}")]
    Unreachable(#[from] ClientError),
    #[error("the controller answered {0}")]
    Refused(#[from] ErrorCode),
    #[error("{0} partitions have no other replica in sync yet")]
    StillLeading(usize),
    #[error("ZooKeeper does not answer")]
    ZookeeperSilent,
    #[error(transparent)]
    Zookeeper(#[from] zurau_zk::Error),
}

pub async fn request_with_deadline(shared: &Shared) {
    let settings = shared.settings.current();
    if !settings.get(keys::CONTROLLED_SHUTDOWN_ENABLE) {
        return;
    }
    match timeout(DEADLINE, request_with_retries(shared, &settings)).await {
        Ok(Ok(())) => tracing::info!("Controlled shutdown has moved every leader that can move"),
        Ok(Err(failure)) => tracing::warn!("Stopping without a controlled shutdown: {failure}"),
        Err(_) => tracing::warn!("Stopping without a controlled shutdown: it took too long"),
    }
}

async fn request_with_retries(shared: &Shared, settings: &Settings) -> Result<(), AttemptError> {
    let zookeeper = &shared.zookeeper;
    let backoff = settings.get(keys::CONTROLLED_SHUTDOWN_RETRY_BACKOFF_MS).max(0).unsigned_abs();
    let mut attempts_left = settings.get(keys::CONTROLLED_SHUTDOWN_MAX_RETRIES);
    loop {
        let read_cluster = async {
            let controller_watch = zookeeper.watch(&Subject::Controller).await?;
            let brokers_watch = zookeeper.watch(&Subject::Brokers).await?;
            let controller = zookeeper.controller().await?.map(|it| it.broker);
            Ok((controller_watch, brokers_watch, controller, zookeeper.brokers().await?))
        };
        let seen: zurau_zk::Result<_> = timeout(ZOOKEEPER_TIMEOUT, read_cluster)
            .await
            .map_err(|_| AttemptError::ZookeeperSilent)?;
        let (controller_watch, brokers_watch, controller, brokers) = seen?;

        let mut controller_changed = Box::pin(controller_watch.fired());
        let failure = tokio::select! {
            asked = request_once(shared, settings, controller, &brokers) => match asked {
                Ok(()) => return Ok(()),
                Err(failure) => failure,
            },
            () = &mut controller_changed => AttemptError::ControllerChanged,
        };
        attempts_left -= 1;
        if attempts_left <= 0 {
            return Err(failure);
        }
        tracing::info!("Controlled shutdown will try again: {failure}");
        if !matches!(failure, AttemptError::ControllerChanged) {
            let cluster_changed = select(controller_changed, Box::pin(brokers_watch.fired()));
            tokio::select! {
                _ = cluster_changed => {}
                () = sleep(Duration::from_millis(backoff)) => {}
            }
        }
    }
}

async fn request_once(
    shared: &Shared,
    settings: &Settings,
    controller: Option<BrokerId>,
    brokers: &[Registration],
) -> Result<(), AttemptError> {
    let me = shared.broker.id;
    let others = brokers.iter().map(|it| it.info.id).filter(|&id| id != me).collect_vec();
    if others.is_empty() {
        return Ok(());
    }
    let controller = brokers.iter().find(|broker| Some(broker.info.id) == controller);
    let address = controller.and_then(|it| it.info.address(&settings.inter_broker_listener()));
    let timeout = settings.millis(keys::CONTROLLER_SOCKET_TIMEOUT_MS);
    let options =
        ConnectionOptions::new(me.to_string(), timeout).secured(shared.peers.as_broker.clone());
    let mut connection =
        Connection::open(address.ok_or(AttemptError::NoController)?, &options).await?;
    let request = ControlledShutdownRequest::default()
        .with_broker_id(me.wire())
        .with_broker_epoch(shared.broker_epoch.load(Relaxed));
    let version = inter_broker_version::<ControlledShutdownRequest>(settings);
    let answer = connection.call_at(version, &request).await?;
    outcome(answer.error_code)?;
    match movable(shared, &answer.remaining_partitions, &others).await? {
        0 => Ok(()),
        partitions => Err(AttemptError::StillLeading(partitions)),
    }
}

/// How many of the partitions have a replica on a running broker, which may yet catch up.
async fn movable(
    shared: &Shared,
    remaining: &[RemainingPartition],
    others: &[BrokerId],
) -> zurau_zk::Result<usize> {
    let topics = remaining.iter().filter_map(|it| TopicName::new(&it.topic_name).ok());
    let assignments = shared.zookeeper.assignments(&topics.unique().collect_vec()).await?;
    let assigned = remaining
        .iter()
        .filter_map(|it| assignments.get(it.topic_name.as_str())?.value.get(&it.partition_index));
    Ok(assigned.filter(|it| it.replicas.iter().any(|replica| others.contains(replica))).count())
}
