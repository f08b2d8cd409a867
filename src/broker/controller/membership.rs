//! Being a member of the cluster: registered in every session, and standing for controller.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use zurau_wire::decision::record;
use zurau_wire::ids::{BrokerEpoch, BrokerId};
use zurau_zk::{Claim, Error, Subject, Zookeeper};

use super::Shared;
use super::decision::Decision;
use super::reign::{Ending, reign};

/// After an error that a new session does not cure, such as a znode's access list.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "broker id {0} is registered by another running broker; give each broker its own broker.id"
    )]
    DuplicateId(BrokerId),
    #[error(transparent)]
    Zookeeper(#[from] Error),
}

/// Registers for the first time.
///
/// After a crash the broker's own last session holds the id until it expires, so only an id that
/// stays taken for longer belongs to another broker. A server ends sessions at its next tick,
/// which can add half a timeout.
pub async fn join(shared: &Shared) -> Result<(), StartError> {
    // Not under the deadline, which is for the old session alone.
    shared.replicas.prepare_registration(BrokerEpoch::NONE).await?;
    let longest = shared.zookeeper.session_timeout().await?.mul_f32(1.5) + RETRY_PAUSE;
    let registered = timeout(longest, register(shared, &shared.zookeeper)).await;
    Ok(registered.map_err(|_| StartError::DuplicateId(shared.broker.id))??)
}

/// Takes part in the cluster, through any number of sessions, until ZooKeeper is closed.
pub async fn stay(shared: &Shared) {
    while let Ok(session) = shared.zookeeper.session().await {
        let Err(error) = take_part(shared, &session).await;
        if let Error::SessionEnded | Error::NotRegistered = error {
            shared.registered.store(false, Relaxed);
        } else {
            tracing::warn!("Cannot take part in the cluster, and will try again: {error}");
            sleep(RETRY_PAUSE).await;
        }
    }
}

async fn take_part(shared: &Shared, session: &Zookeeper) -> Result<Infallible, Error> {
    // A session that was given up here may have been resumed, and its registration with it.
    let last = BrokerEpoch(shared.broker_epoch.load(Relaxed));
    let broker = shared.broker.id;
    let is_registered =
        async |epoch| Ok::<_, Error>(session.brokers().await?.iter().any(|it| it.epoch == epoch));
    if !is_registered(last).await? {
        // This blocks on the disk, which only a worker of the broker's main runtime may do.
        let replicas = shared.replicas.clone();
        let prepared =
            shared.runtime.spawn(async move { replicas.prepare_registration(last).await });
        prepared.await.map_err(|_| Error::Closed)??;
    }
    register(shared, session).await?;
    let own_epoch = BrokerEpoch(shared.broker_epoch.load(Relaxed));
    loop {
        let watch = session.watch(&Subject::Controller).await?;
        let Claim::Won { epoch, fenced } = session.claim_controller(broker).await? else {
            // Without its registration, which somebody may delete, a broker can write nothing.
            let registration = session.watch(&Subject::Registration(broker)).await?;
            if !is_registered(own_epoch).await? {
                return Err(Error::NotRegistered);
            }
            tokio::select! {
                () = watch.fired() => {}
                () = registration.fired() => {}
            }
            continue;
        };
        record(&Decision::BecameController { broker, epoch });
        let Err(ending) = reign(shared, epoch, fenced).await;
        shared.offline_partitions.store(0, Relaxed);
        record(&match ending {
            Ending::Zookeeper(Error::Fenced) => Decision::Fenced { broker, epoch },
            _ => Decision::Resigned { broker, epoch, cause: ending.to_string() },
        });
        // If `/controller` still names this broker, the next claim takes the role up again.
        match ending {
            Ending::Deposed | Ending::Zookeeper(Error::Fenced | Error::Malformed { .. }) => {}
            Ending::Zookeeper(error) => return Err(error),
        }
    }
}

/// Registers, or finds that this session has done so, waiting for any other session to let go.
async fn register(shared: &Shared, session: &Zookeeper) -> Result<(), Error> {
    let broker = shared.broker.id;
    loop {
        let watch = session.watch(&Subject::Registration(broker)).await?;
        if let Some(epoch) = session.register(&shared.broker, shared.http.as_ref()).await? {
            if shared.broker_epoch.swap(epoch.0, Relaxed) != epoch.0 {
                record(&Decision::Registered { broker, epoch });
            }
            shared.registered.store(true, Relaxed);
            return Ok(());
        }
        tracing::info!(
            "Waiting for an earlier session's registration of broker {broker} to expire"
        );
        watch.fired().await;
    }
}
