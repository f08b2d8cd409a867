//! `kafka-broker-api-versions.sh`: the versions of each request that each broker serves.

use std::fmt;

use anyhow::ensure;
use futures_util::future::join_all;
use itertools::Itertools;
use kafka_protocol::messages::ApiKey;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use serde::Serialize;
use zurau_client::cluster::{LiveBroker, Topics};
use zurau_wire::ids::BrokerId;
use zurau_wire::protocol::Api;

use crate::cli::bootstrap::ClusterArgs;
use crate::cli::output::OutputArgs;

/// The keys of the APIs that only KRaft controllers serve, which no broker is expected to have.
const OF_CONTROLLERS: [i16; 9] = [52, 53, 54, 59, 62, 63, 70, 73, 82];

#[derive(clap::Args)]
#[command(after_help = "Example:\n  zurau broker-api-versions --bootstrap-server localhost:9092")]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Broker {
    id: BrokerId,
    #[serde(flatten)]
    place: LiveBroker,
    apis: Vec<Versions>,
    error: Option<String>,
}

/// An API that the broker serves, or that this tool knows, or both.
#[derive(Serialize)]
struct Versions {
    key: i16,
    name: String,
    /// The oldest and the newest.
    versions: Option<(i16, i16)>,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let cluster = &self.cluster.cluster()?;
        let live = cluster.metadata(Topics::Named(&[])).await?.brokers;
        let brokers = join_all(live.into_iter().map(|(id, place)| async move {
            match cluster.connect(id).await {
                Ok(connection) => {
                    Broker { id, place, apis: apis(connection.served()), error: None }
                }
                Err(error) => Broker { id, place, apis: vec![], error: Some(error.to_string()) },
            }
        }))
        .await;
        self.output.print(&brokers, |out, brokers| {
            brokers.iter().try_for_each(|broker| writeln!(out, "{broker}"))
        })?;
        let errors = brokers.iter().filter_map(|broker| broker.error.as_ref()).join("; ");
        ensure!(errors.is_empty(), "{errors}");
        Ok(())
    }
}

fn apis(served: &[ApiVersion]) -> Vec<Versions> {
    let known = ApiKey::iter().map(|api| api as i16).filter(|key| !OF_CONTROLLERS.contains(key));
    let keys = known.chain(served.iter().map(|api| api.api_key)).sorted().dedup();
    let apis = keys.map(|key| Versions {
        key,
        name: ApiKey::try_from(key).map_or("UNKNOWN".into(), |api| format!("{api:?}")),
        versions: (served.iter().find(|api| api.api_key == key))
            .map(|api| (api.min_version, api.max_version)),
    });
    apis.collect()
}

impl fmt::Display for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rack = self.place.rack.as_deref().unwrap_or("null");
        write!(f, "{} (id: {} rack: {rack}) -> ", self.place.address, self.id)?;
        match &self.error {
            Some(error) => write!(f, "ERROR: {error}"),
            None => write!(f, "(\n\t{}\n)", self.apis.iter().format(",\n\t")),
        }
    }
}

impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({}): ", self.name, self.key)?;
        let Some((oldest, newest)) = self.versions else { return f.write_str("UNSUPPORTED") };
        write!(f, "{}", [oldest, newest].iter().dedup().format(" to "))?;
        match Api::by_key(self.key) {
            Some(api) if api.client_version < oldest => f.write_str(" [unusable: node too new]"),
            Some(api) => write!(f, " [usable: {}]", api.client_version.min(newest)),
            None => Ok(()),
        }
    }
}
