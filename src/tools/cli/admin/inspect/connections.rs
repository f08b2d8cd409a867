//! What keeps brokers from working with each other, or from answering this tool.

use std::collections::BTreeMap;

use futures_util::stream::{FuturesUnordered, StreamExt};
use itertools::Itertools;
use tokio::time::timeout;
use zurau_client::Failure;
use zurau_wire::ids::{Address, BrokerId};
use zurau_zk::{Registration, Zookeeper};

use super::{DETAIL_TIMEOUT, Inspection};
use crate::cli::admin::target::Target;

/// What ZooKeeper knows of the live brokers. Empty if it cannot be reached.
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
    /// Asks a broker at its address, and says why that fails. Through ZooKeeper no listener has
    /// been chosen, so any that has this tool's security protocol will do.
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
