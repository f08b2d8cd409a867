//! A broker's ephemeral znodes: its registration in `/brokers/ids`, its HTTP address in
//! `/zurau/http`, and the peers that it cannot connect to in `/zurau/peer_failures`.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use zookeeper_client::CreateMode::Ephemeral;

use crate::read::{parse_json, parse_text};
use crate::write::{Operation, to_json};
use crate::{
    Address, BrokerEpoch, BrokerId, BrokerInfo, Endpoint, Error, Result, SecurityProtocol,
    Zookeeper, paths,
};

/// A broker's znode under `/brokers/ids`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registration {
    pub info: BrokerInfo,
    pub epoch: BrokerEpoch,
}

/// From this version on a registration lists the features that the broker supports.
const VERSION_WITH_FEATURES: u8 = 5;

#[derive(Deserialize)]
struct RegistrationJson {
    #[serde(default)]
    listener_security_protocol_map: HashMap<String, SecurityProtocol>,
    endpoints: Vec<String>,
    rack: Option<String>,
}

impl Zookeeper {
    /// Registers a broker for as long as the session lasts. `None` if another session has its id.
    /// `version` is that of the znode's JSON, which follows the level.
    pub async fn register(
        &self,
        broker: &BrokerInfo,
        http: Option<&Address>,
        version: u8,
    ) -> Result<Option<BrokerEpoch>> {
        let session = if self.tied_to.is_some() { self.clone() } else { self.session().await? };
        let epoch = session.unfenced().create_registration(broker, http, version).await?;
        if let (Some(epoch), Some(number)) = (epoch, session.tied_to) {
            self.shared.broker_epoch.store(epoch.0, SeqCst);
            self.shared.registered_in.store(number, SeqCst);
        }
        Ok(epoch)
    }

    /// The epoch of this connection's latest registration, which may have ended since.
    pub fn broker_epoch(&self) -> BrokerEpoch {
        match self.shared.broker_epoch.load(SeqCst) {
            0 => BrokerEpoch::NONE,
            epoch => BrokerEpoch(epoch),
        }
    }

    async fn create_registration(
        &self,
        broker: &BrokerInfo,
        http: Option<&Address>,
        version: u8,
    ) -> Result<Option<BrokerEpoch>> {
        let (path, data) = (paths::broker(broker.id), encode(broker, &timestamp(), version));
        let held_here = || async {
            let session = self.client().await?.session_id().0;
            let stat = self.get(&path).await?.map(|(_, stat)| stat);
            Ok::<_, Error>(stat.filter(|stat| stat.ephemeral_owner == session))
        };
        // Even a write that fails makes ZooKeeper sync its log.
        if self.broker_epoch() != BrokerEpoch::NONE
            && let Some(stat) = held_here().await?
        {
            return Ok(Some(BrokerEpoch(stat.czxid)));
        }
        // The response to the set carries the czxid. Kafka does the same, so the znode has version
        // 1.
        let mut operations = vec![
            Operation::create_as(Ephemeral, &path, data.clone()),
            Operation::set(&path, data, None),
        ];
        if let Some(address) = http {
            self.ensure(&[paths::HTTP_ADDRESSES]).await?;
            let data = address.to_string().into_bytes();
            operations.push(Operation::create_as(Ephemeral, paths::http_address(broker.id), data));
        }
        let stat = match self.transact(&operations).await? {
            Ok(stat) => stat,
            Err(conflict) if conflict.path != path => return Err(conflict.into()),
            Err(conflict) => {
                conflict.fail_if_parent_missing()?;
                held_here().await?
            }
        };
        Ok(stat.map(|stat| BrokerEpoch(stat.czxid)))
    }

    /// The registered brokers, by id.
    pub async fn brokers(&self) -> Result<Vec<Registration>> {
        let ids: Vec<BrokerId> = self.list_as(paths::BROKERS).await?;
        let found: BTreeMap<_, _> = self
            .get_each(
                &ids,
                |&id| paths::broker(id),
                |path, data, stat| Ok((decode(path, data)?, BrokerEpoch(stat.czxid))),
            )
            .await?;
        let registrations = found.into_iter().map(|(id, ((endpoints, rack), epoch))| {
            Registration { info: BrokerInfo { id, endpoints, rack }, epoch }
        });
        Ok(registrations.collect())
    }

    /// Where the brokers that have an HTTP listener can be reached.
    pub async fn http_addresses(&self) -> Result<BTreeMap<BrokerId, Address>> {
        let ids: Vec<BrokerId> = self.list_as(paths::HTTP_ADDRESSES).await?;
        self.get_each(&ids, |&id| paths::http_address(id), |path, data, _| parse_text(path, data))
            .await
    }
}

/// Milliseconds since 1970, which znodes hold as a string.
pub(crate) fn timestamp() -> String {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis().to_string()
}

fn encode(broker: &BrokerInfo, timestamp: &str, version: u8) -> Vec<u8> {
    let endpoints = &broker.endpoints;
    let protocols: Map<String, Value> =
        endpoints.iter().map(|it| (it.listener.clone(), it.protocol.name().into())).collect();
    // `host` and `port` are for readers from before there were several listeners.
    let plaintext = endpoints.iter().find(|it| it.protocol == SecurityProtocol::Plaintext);
    let mut znode = json!({
        "listener_security_protocol_map": protocols,
        "endpoints": endpoints.iter().map(Endpoint::to_string).collect::<Vec<_>>(),
        "rack": broker.rack,
        "jmx_port": -1,
        "features": {},
        "host": plaintext.map(|it| &it.address.host),
        "timestamp": timestamp,
        "port": plaintext.map_or(-1, |it| i32::from(it.address.port)),
        "version": version,
    });
    let absent = [("rack", broker.rack.is_none()), ("features", version < VERSION_WITH_FEATURES)];
    if let Some(fields) = znode.as_object_mut() {
        fields.retain(|name, _| !absent.contains(&(name.as_str(), true)));
    }
    to_json(&znode)
}

fn decode(path: &str, data: &[u8]) -> Result<(Vec<Endpoint>, Option<String>)> {
    let znode: RegistrationJson = parse_json(path, data)?;
    let endpoint = |text: &str| {
        let (listener, address) = text.split_once("://")?;
        let mapped = znode.listener_security_protocol_map.get(listener).copied();
        Some(Endpoint {
            listener: listener.to_ascii_uppercase(),
            protocol: mapped.or_else(|| SecurityProtocol::named(listener))?,
            address: address.parse().ok()?,
        })
    };
    let endpoints = znode.endpoints.iter().map(|text| {
        endpoint(text).ok_or_else(|| Error::malformed(path, format!("{text:?} is no endpoint")))
    });
    Ok((endpoints.collect::<Result<_>>()?, znode.rack))
}

/// Why a connection fails, by the peer's broker epoch, so that no failure outlives a restart.
type PeerFailures = BTreeMap<BrokerEpoch, String>;

impl Zookeeper {
    /// Replaces a broker's failures. Without any there is no znode, and no change writes nothing.
    pub async fn set_peer_failures(&self, broker: BrokerId, all: &PeerFailures) -> Result<()> {
        let path = paths::peer_failures(broker);
        let stored = self.get(&path).await?.map(|(data, _)| data);
        let wanted = (!all.is_empty()).then(|| to_json(all));
        if stored == wanted {
            return Ok(());
        }
        self.ensure(&[paths::PEER_FAILURES]).await?;
        let deletion = stored.map(|_| Operation::delete(&path, None));
        let creation = wanted.map(|data| Operation::create_as(Ephemeral, &path, data));
        self.transact(&Vec::from_iter(deletion.into_iter().chain(creation))).await??;
        Ok(())
    }

    /// By the broker that reports them.
    pub async fn peer_failures(&self) -> Result<BTreeMap<BrokerId, PeerFailures>> {
        let ids: Vec<BrokerId> = self.list_as(paths::PEER_FAILURES).await?;
        self.get_each(&ids, |&id| paths::peer_failures(id), |path, data, _| parse_json(path, data))
            .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registration_keeps_its_listeners_and_rack() {
        let endpoint = |listener: &str, protocol, address: &str| Endpoint {
            listener: listener.to_owned(),
            protocol,
            address: address.parse().unwrap(),
        };
        let endpoints = vec![
            endpoint("OUTSIDE", SecurityProtocol::SaslSsl, "kafka.example:9093"),
            endpoint("INSIDE", SecurityProtocol::Plaintext, "[::1]:9092"),
        ];
        let broker = BrokerInfo { id: BrokerId(1), endpoints, rack: Some("机架".to_owned()) };

        let data = encode(&broker, "7", 4);

        assert!(data.ends_with(br#"-1,"host":"::1","timestamp":"7","port":9092,"version":4}"#));
        let later = br#"-1,"features":{},"host":"::1","timestamp":"7","port":9092,"version":5}"#;
        assert!(encode(&broker, "7", 5).ends_with(later));
        assert_eq!(decode("/", &data).unwrap(), (broker.endpoints, broker.rack));
    }
}
