//! The offsets that version 0 of OffsetCommit keeps under `/consumers`.

use crate::read::parse_text;
use crate::write::Operation;
use crate::{Error, Result, TopicPartition, Zookeeper, paths};

impl Zookeeper {
    pub async fn consumer_offset(&self, group: &str, id: &TopicPartition) -> Result<Option<i64>> {
        let path = offset_path(group, id)?;
        let znode = self.get(&path).await?.filter(|(data, _)| !data.is_empty());
        znode.map(|(data, _)| parse_text(&path, &data)).transpose()
    }

    pub async fn set_consumer_offset(
        &self,
        group: &str,
        id: &TopicPartition,
        offset: i64,
    ) -> Result<()> {
        let (path, data) = (offset_path(group, id)?, offset.to_string().into_bytes());
        while self.transact(&[Operation::set(&path, data.clone(), None)]).await?.is_err() {
            self.ensure(&[paths::parent(&path)]).await?;
            match self.transact(&[Operation::create(&path, data.clone())]).await? {
                Ok(_) => break,
                Err(conflict) => conflict.fail_if_parent_missing()?,
            }
        }
        Ok(())
    }
}

/// Kafka does not escape the group here, so one that would reach into another znode is refused.
fn offset_path(group: &str, id: &TopicPartition) -> Result<String> {
    if matches!(group, "" | "." | "..") || group.contains('/') {
        return Err(Error::InvalidName(group.to_owned()));
    }
    Ok(format!("{}/{group}/offsets/{}/{}", paths::CONSUMERS, id.topic, id.partition))
}
