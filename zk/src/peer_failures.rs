//! The other brokers that a broker cannot connect to, in the ephemeral `/zurau/peer_failures/ID`.

use std::collections::BTreeMap;

use zookeeper_client::CreateMode::Ephemeral;

use crate::read::parse_json;
use crate::write::{Operation, to_json};
use crate::{BrokerEpoch, BrokerId, Result, Zookeeper, paths};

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
