//! Gathers the facts for `zurau status` and `zurau explain` from the brokers and ZooKeeper:
//! connection failures, mismatched settings, refusals to use ZooKeeper, stray logs, and damaged or
//! set-aside records. `status` and `top` also read the brokers' metrics.

mod diagnosis;
mod ensemble;
pub mod explain;
mod readings;
pub mod status;
pub mod top;
mod warnings;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use itertools::Itertools;
use tokio::time::timeout;
use zurau_client::Failure;
use zurau_client::admin::{Admin, ConfigResource, Reassignments};
use zurau_client::cluster::Topics;
use zurau_storage::Notice;
use zurau_wire::config::{Properties, keys};
use zurau_wire::ids::{Address, BrokerId, TopicName};
use zurau_wire::security::zookeeper::tool_options;
use zurau_zk::{MismatchReport, Registration, Zookeeper};

use super::target::{ClusterSnapshot, Target, effective_configs, snapshot_of};

/// These tools are run when something is broken, so they wait only this long for any one detail.
const DETAIL_TIMEOUT: Duration = Duration::from_secs(3);
/// For a question that is asked again later, and that a cluster without a controller never answers.
const FIRST_LOOK_TIMEOUT: Duration = Duration::from_millis(500);

const CLEAR_SCREEN: &str = "\x1b[2J\x1b[H";

/// The cluster as seen through both the brokers and ZooKeeper. The side that the user did not name
/// is used only if it can be reached.
struct Inspection {
    snapshot: ClusterSnapshot,
    admin: Option<Admin>,
    /// The replicas that each moving partition is gaining.
    moves: Reassignments,
    /// The settings of the controller, if it answers.
    settings: Properties,
    membership: Membership,
}

/// The result of a query, or `None` if it fails or exceeds [`DETAIL_TIMEOUT`].
async fn best_effort<T, E>(asking: impl Future<Output = Result<T, E>>) -> Option<T> {
    tokio::time::timeout(DETAIL_TIMEOUT, asking).await.ok()?.ok()
}

impl Inspection {
    async fn of(
        target: &Target,
        admin: Option<Admin>,
        topics: &[TopicName],
    ) -> anyhow::Result<Self> {
        // A move may begin or end while the snapshot is taken, so the moves are listed on both
        // sides of it. Otherwise a replica that was being added would seem to be out of sync.
        let earlier_moves =
            async { timeout(FIRST_LOOK_TIMEOUT, admin.as_ref()?.reassignments()).await.ok()?.ok() };
        let earlier_moves = earlier_moves.await;
        let snapshot = target.snapshot(topics).await?;
        let (moves, settings, membership) = Default::default();
        let mut inspection = Self { snapshot, admin: None, moves, settings, membership };
        let Some(admin) = admin else { return Ok(inspection) };

        let inherited = async {
            let Target::Zookeeper(_) = target else { return None };
            best_effort(effective_configs(&admin, topics)).await
        };
        // ZooKeeper does not record which replicas are on a failed disk, but the brokers know.
        let metadata = async {
            let Target::Zookeeper(_) = target else { return None };
            best_effort(async {
                admin.metadata_at(admin.cluster().controller().await?, Topics::Named(topics)).await
            })
            .await
        };
        let (moves, settings, inherited, metadata) = tokio::join!(
            best_effort(admin.reassignments()),
            best_effort(broker_settings(&admin)),
            inherited,
            metadata
        );
        let mut inherited = inherited.unwrap_or_default();
        for topic in &mut inspection.snapshot.topics {
            let configs = inherited.remove(&topic.name);
            topic.inherit(configs.unwrap_or_default());
            for partition in &mut topic.partitions {
                let id = topic.name.partition(partition.partition);
                if let Some(told) = metadata.as_ref().and_then(|it| it.partition(&id).ok()) {
                    partition.offline_replicas.clone_from(&told.offline_replicas);
                }
            }
        }
        inspection.moves = earlier_moves.into_iter().chain(moves).flatten().collect();
        inspection.settings = settings.unwrap_or_default();
        inspection.admin = Some(admin);
        let membership = inspection.ask_zookeeper(target, Membership::read).await;
        inspection.membership = membership.unwrap_or_default();
        Ok(inspection)
    }

    /// What brokers can tell while they cannot reach ZooKeeper, which holds the topics' settings.
    async fn without_zookeeper(admin: &Admin) -> anyhow::Result<Self> {
        let snapshot = snapshot_of(admin.metadata(Topics::All).await?, BTreeMap::new());
        let settings = best_effort(broker_settings(admin)).await.unwrap_or_default();
        let (moves, membership) = Default::default();
        Ok(Self { snapshot, admin: Some(admin.clone()), moves, settings, membership })
    }

    /// Reads something that only ZooKeeper has. Given brokers, it tries their `zookeeper.connect`,
    /// which from here may lead nowhere, or to another cluster.
    async fn ask_zookeeper<T>(
        &self,
        target: &Target,
        read: impl AsyncFnOnce(&Zookeeper) -> zurau_zk::Result<T>,
    ) -> Option<T> {
        let admin = match target {
            Target::Zookeeper(zookeeper) => return best_effort(read(zookeeper)).await,
            Target::Brokers(admin) => admin,
        };
        let cluster_id = best_effort(admin.metadata(Topics::Named(&[]))).await?.cluster_id;
        let connect = self.settings.get(keys::ZOOKEEPER_CONNECT.name)?;
        let zookeeper = best_effort(Zookeeper::connect(tool_options(connect).ok()?)).await?;
        let is_ours = best_effort(zookeeper.cluster_id()).await == Some(cluster_id);
        let found = if is_ours { best_effort(read(&zookeeper)).await } else { None };
        zookeeper.close().await;
        found
    }
}

async fn broker_settings(admin: &Admin) -> anyhow::Result<Properties> {
    let controller = admin.cluster().controller().await?;
    let entries = admin.config(&ConfigResource::Broker(Some(controller))).await?;
    Ok(entries.into_iter().filter_map(|entry| Some((entry.name, entry.value?))).collect())
}

/// The live brokers' registrations and connection failures. Empty if ZooKeeper is unreachable.
#[derive(Default)]
pub struct Membership {
    registrations: Vec<Registration>,
    /// Why the first broker cannot connect to the second.
    failures: BTreeMap<(BrokerId, BrokerId), String>,
}

impl Membership {
    pub async fn read(zookeeper: &Zookeeper) -> zurau_zk::Result<Self> {
        let (registrations, reports) =
            tokio::try_join!(zookeeper.brokers(), zookeeper.peer_failures())?;
        let failures =
            registrations.iter().cartesian_product(&registrations).filter_map(|(from, to)| {
                let cause = reports.get(&from.info.id)?.get(&to.epoch)?;
                Some(((from.info.id, to.info.id), cause.clone()))
            });
        let failures = failures.collect();
        Ok(Self { registrations, failures })
    }

    pub fn cannot_connect(&self, from: BrokerId, to: BrokerId) -> bool {
        self.failures.contains_key(&(from, to))
    }

    /// A sentence for each mismatch between brokers.
    pub fn mismatches(&self) -> Vec<String> {
        let pairs = self.registrations.iter().map(|it| &it.info).array_combinations();
        let shared = pairs.filter_map(|[first, second]| {
            let address = &first.endpoint_shared_with(second)?.address;
            Some(format!(
                "Brokers {} and {} both advertise {address}; give each its own \
                 advertised.listeners.",
                first.id, second.id
            ))
        });
        let failed = self.failures.iter().map(|((from, to), cause)| {
            format!(
                "Broker {from} cannot connect to broker {to} ({cause}); compare their listeners, \
                 certificates and SASL settings."
            )
        });
        shared.chain(failed).collect()
    }
}

impl Inspection {
    /// Checks that a broker answers, and returns the reason if not. With `--zookeeper` the user has
    /// chosen no listener, so any with this tool's security protocol will do.
    pub async fn check_answers(
        &self,
        target: &Target,
        id: BrokerId,
        address: &Address,
    ) -> Result<(), String> {
        let mut problem = format!(
            "Broker {id} is registered but does not answer at {address}; check that it runs, and \
             its advertised.listeners."
        );
        let Some(admin) = &self.admin else { return Err(problem) };
        let mut addresses = vec![address];
        let registration = self.membership.registrations.iter().find(|it| it.info.id == id);
        if let (Target::Zookeeper(_), Some(Registration { info, .. })) = (target, registration) {
            let ours = admin.cluster().options().dialer.protocol();
            let usable = info.endpoints.iter().filter(|endpoint| endpoint.protocol == ours);
            addresses = usable.map(|endpoint| &endpoint.address).collect();
            if addresses.is_empty() {
                let theirs =
                    info.endpoints.iter().map(|it| it.protocol.name()).unique().join(" or ");
                return Err(format!(
                    "Broker {id} cannot be asked, because it takes only {theirs}; give this tool \
                     such a security.protocol with --command-config."
                ));
            }
        }
        let ask = async |at| (at, timeout(DETAIL_TIMEOUT, admin.is_other_broker(at, id)).await);
        let mut answers: FuturesUnordered<_> = addresses.into_iter().map(ask).collect();
        while let Some((at, answer)) = answers.next().await {
            problem = match answer.map(|answer| answer.map_err(|error| error.failure)) {
                Ok(Ok(false)) => return Ok(()),
                Ok(Ok(true)) => format!(
                    "Another broker answers at {at}, which broker {id} advertises; correct its \
                     advertised.listeners."
                ),
                Ok(Err(cause @ (Failure::Tls(_) | Failure::Refused(_)))) => format!(
                    "Broker {id} at {at} refuses this tool ({cause}); check --command-config, and \
                     the broker's users and certificates."
                ),
                _ => continue,
            };
        }
        Err(problem)
    }
}

impl Inspection {
    /// What each broker said on refusing to use ZooKeeper.
    pub async fn zookeeper_refusals(&self, target: &Target) -> Vec<String> {
        let reports = match target {
            Target::Zookeeper(zookeeper) => best_effort(zookeeper.mismatch_reports()).await,
            Target::Brokers(_) => self.reports_via_brokers().await,
        };
        reports.into_iter().flatten().map(|(_, report)| report.message).collect()
    }

    /// Reads the reports through the brokers' `zookeeper.connect`. From this machine that may lead
    /// to another cluster, so reports are filtered by the brokers' cluster id. ZooKeeper's own
    /// cluster id is not used, because it may be the very thing that is wrong.
    async fn reports_via_brokers(&self) -> Option<Vec<(BrokerId, MismatchReport)>> {
        let cluster_id =
            best_effort(self.admin.as_ref()?.metadata(Topics::Named(&[]))).await?.cluster_id;
        let connect = self.settings.get(keys::ZOOKEEPER_CONNECT.name)?;
        let zookeeper = best_effort(Zookeeper::connect(tool_options(connect).ok()?)).await?;
        let reports = best_effort(zookeeper.mismatch_reports()).await;
        zookeeper.close().await;
        let is_ours = |(_, it): &(_, MismatchReport)| cluster_id.as_ref() == Some(&it.cluster_id);
        Some(reports?.into_iter().filter(is_ours).collect())
    }

    /// A problem for each range of damaged records, and a note for all that a broker has set aside.
    pub async fn storage_remarks(&self) -> (Vec<String>, Vec<String>) {
        let (mut problems, mut notes) = (Vec::new(), Vec::new());
        let Some(admin) = &self.admin else { return (problems, notes) };
        let ask = async |&id| (id, best_effort(admin.log_dirs(id)).await.unwrap_or_default());
        for (id, directories) in join_all(self.snapshot.brokers.keys().map(ask)).await {
            let listed =
                directories.iter().flat_map(|it| it.strays.iter().map(|stray| (&it.path, stray)));
            for (path, (name, bytes)) in listed {
                match Notice::parse(name) {
                    Some((partition, Notice::Damaged { first, last })) => problems.push(format!(
                        "Offsets {first} to {last} of {partition} are damaged on broker {id}, and \
                         no other replica has given a sound copy so far; start any that is down, \
                         or give the records up with `zurau configs --entity-type brokers \
                         --entity-default --alter --add-config {}={partition}@{first}`.",
                        keys::ZURAU_LOG_DISCARD_DAMAGED.name
                    )),
                    Some((partition, Notice::Truncated(it))) => notes.push(format!(
                        "Broker {id} has set aside {} ({bytes} bytes): offsets {} to {}, which were \
                         cut off {partition} though they may have been acknowledged; read them with \
                         `zurau dump-log` before retention removes them.",
                        it.path(&Path::new(path).join(partition.to_string())).display(),
                        it.first,
                        it.last
                    )),
                    None => notes.push(format!(
                        "Broker {id} has set aside {path}/{name} ({bytes} bytes), a log that \
                         ZooKeeper does not know; read it with `zurau dump-log`, or remove it."
                    )),
                }
            }
        }
        (problems, notes)
    }
}
