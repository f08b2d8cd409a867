//! Keeps the broker registered in ZooKeeper, and enters it in every controller election.
//!
//! A broker is unregistered, a standby or the active controller. Registering makes it a standby. A
//! standby tries to create `/controller` whenever that znode changes, and becomes active if it
//! succeeds. The active controller becomes a standby again when `/controller` changes or one of its
//! writes is fenced. Losing the session makes any broker unregistered. Only a registered broker
//! tries to become controller.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use zurau_wire::decision::record;
use zurau_wire::ids::{BrokerEpoch, BrokerId};
use zurau_wire::protocol::InterBrokerVersion;
use zurau_zk::{Claim, Error, Subject, Zookeeper};

use super::context::Shared;
use super::decision::Decision;
use super::driver::{ResignReason, run_controller};

/// The pause after an error that a new session does not cure, such as a denied access.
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
pub async fn register_at_startup(shared: &Shared) -> Result<(), StartError> {
    // This step has no deadline, because the one below only limits the wait for the old session.
    shared.replicas.prepare_registration(BrokerEpoch::NONE).await?;
    let longest = shared.zookeeper.session_timeout().await?.mul_f32(1.5) + RETRY_PAUSE;
    let registered = timeout(longest, register(shared, &shared.zookeeper)).await;
    Ok(registered.map_err(|_| StartError::DuplicateId(shared.broker.id))??)
}

/// Takes part in the cluster, through any number of sessions, until ZooKeeper is closed.
pub async fn run(shared: &Shared) {
    while let Ok(session) = shared.zookeeper.session().await {
        let Err(error) = run_session(shared, &session).await;
        if let Error::SessionEnded | Error::NotRegistered = error {
            shared.registered.store(false, Relaxed);
        } else {
            tracing::warn!("Cannot take part in the cluster, and will try again: {error}");
            sleep(RETRY_PAUSE).await;
        }
    }
}

async fn run_session(shared: &Shared, session: &Zookeeper) -> Result<Infallible, Error> {
    // The client may have resumed the earlier session, and then the registration still exists.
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
    // Without its registration, which somebody may delete, a broker can write nothing. This watch
    // outlasts elections, so that their losers send ZooKeeper little while the winner reads.
    let mut unregistered = pin!(async {
        loop {
            let registration = session.watch(&Subject::Registration(broker)).await?;
            if !is_registered(own_epoch).await? {
                return Err(Error::NotRegistered);
            }
            registration.fired().await;
        }
    });
    loop {
        let watch = session.watch(&Subject::Controller).await?;
        let (epoch, fenced) = match session.claim_controller(broker).await? {
            Claim::Won { epoch, fenced } => (epoch, fenced),
            Claim::HeldBy(holder) => {
                crate::trace::znodes::controller_read(holder);
                tokio::select! {
                    () = watch.fired() => continue,
                    ended = &mut unregistered => return ended,
                }
            }
        };
        record(&Decision::BecameController { broker, epoch });
        let Err(reason) = run_controller(shared, epoch, fenced).await;
        shared.offline_partitions.store(0, Relaxed);
        record(&match reason {
            ResignReason::Zookeeper(Error::Fenced) => Decision::Fenced { broker, epoch },
            _ => Decision::Resigned { broker, epoch, cause: reason.to_string() },
        });
        // If `/controller` still names this broker, the next claim wins under a new controller
        // epoch.
        match reason {
            ResignReason::Deposed
            | ResignReason::Zookeeper(Error::Fenced | Error::Malformed { .. }) => {}
            ResignReason::Zookeeper(error) => return Err(error),
        }
    }
}

/// Registers the broker unless this session has done so. Waits while another session holds the id.
async fn register(shared: &Shared, session: &Zookeeper) -> Result<(), Error> {
    let broker = shared.broker.id;
    let version = InterBrokerVersion::of(&shared.settings.current()).broker_znode_version();
    loop {
        let watch = session.watch(&Subject::Registration(broker)).await?;
        if let Some(epoch) = session.register(&shared.broker, shared.http.as_ref(), version).await?
        {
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
