//! What each broker tells the others about its login and its truststore, in the ephemeral
//! `/zurau/peer_security/ID`. The znode has the form of those under `/config`, so the tools that
//! hide secret settings hide these too.

use std::collections::BTreeMap;

use zookeeper_client::CreateMode::Ephemeral;

use crate::configs::{decode, encode_config};
use crate::write::Operation;
use crate::{BrokerId, EntityConfig, Result, Watch, Zookeeper, paths};

impl Zookeeper {
    /// Writes nothing if this session has published the same already. A change makes the znode
    /// anew, so that one watch on the folder shows the changes of all brokers.
    pub async fn set_peer_security(&self, broker: BrokerId, facts: &EntityConfig) -> Result<()> {
        let (path, data) = (paths::peer_security(broker), encode_config(facts));
        let session = self.client().await?.session_id().0;
        let stored = self.get(&path).await?;
        if stored.as_ref().is_some_and(|(it, stat)| *it == data && stat.ephemeral_owner == session)
        {
            return Ok(());
        }
        self.ensure(&[paths::PEER_SECURITY]).await?;
        let mut operations = Vec::from_iter(stored.map(|_| Operation::delete(&path, None)));
        operations.push(Operation::create_as(Ephemeral, &path, data));
        self.transact(&operations).await??;
        Ok(())
    }

    pub async fn watch_peer_security(&self) -> Result<Watch> {
        self.watch_children(paths::PEER_SECURITY).await
    }

    /// Only a znode of the session that holds the broker's registration counts. Kafka's tool for
    /// protecting znodes does not know this folder, and may have left it open to anybody.
    pub async fn peer_security(&self) -> Result<BTreeMap<BrokerId, EntityConfig>> {
        let ids: Vec<BrokerId> = self.list_as(paths::PEER_SECURITY).await?;
        let sessions: BTreeMap<BrokerId, i64> =
            self.get_each(&ids, |&id| paths::broker(id), |_, _, it| Ok(it.ephemeral_owner)).await?;
        let published: Vec<(BrokerId, (i64, EntityConfig))> = self
            .get_each(
                &ids,
                |&id| paths::peer_security(id),
                |path, data, stat| Ok((stat.ephemeral_owner, decode(path, data)?)),
            )
            .await?;
        let genuine = published.into_iter().filter(|(id, (by, _))| sessions.get(id) == Some(by));
        Ok(genuine.map(|(id, (_, facts))| (id, facts)).collect())
    }
}
