//! Writing any znode, as an operator does by hand.
//!
//! Nothing here knows what a znode means, so nothing can be read back to learn whether a write that
//! went unanswered took effect. Such a write is not repeated.

use zookeeper_client::{Acls, Client, CreateMode, Error as ClientError, Stat};

use crate::protection::{AccessEntry, access_list};
use crate::{Error, Result, Zookeeper};

pub struct NewZnode<'a> {
    pub data: &'a [u8],
    pub ephemeral: bool,
    pub sequential: bool,
    /// If this is empty, the session's login decides, as for the brokers' znodes.
    pub access: &'a [AccessEntry],
}

impl Zookeeper {
    /// Gives the path, which for a sequential znode ends in its number.
    pub async fn create_znode(&self, path: &str, znode: NewZnode<'_>) -> Result<String> {
        let mode = match (znode.ephemeral, znode.sequential) {
            (false, false) => CreateMode::Persistent,
            (false, true) => CreateMode::PersistentSequential,
            (true, false) => CreateMode::Ephemeral,
            (true, true) => CreateMode::EphemeralSequential,
        };
        let given = Vec::from_iter(znode.access.iter().map(AccessEntry::to_acl));
        let options = &mode.with_acls(match given.is_empty() {
            true => access_list(self.options.login.as_ref(), path),
            false => Acls::new(&given),
        });
        let create = |client: Client| async move { client.create(path, znode.data, options).await };
        let (_, number) = self.write_once(path, create).await?;
        Ok(if znode.sequential { format!("{path}{number}") } else { path.to_owned() })
    }

    pub async fn set_znode(&self, path: &str, data: &[u8], version: Option<i32>) -> Result<Stat> {
        let set = |client: Client| async move { client.set_data(path, data, version).await };
        self.write_once(path, set).await
    }

    pub async fn delete_znode(&self, path: &str, version: Option<i32>) -> Result<()> {
        self.write_once(path, |client| async move { client.delete(path, version).await }).await
    }

    /// Deletes a znode and everything below it. It fails if a child appears meanwhile.
    pub async fn delete_tree(&self, path: &str) -> Result<()> {
        if path == "/" {
            return Err(Error::Znode { problem: "The root cannot be deleted", path: path.into() });
        }
        let levels = self.walk(vec![path.to_owned()]).await?;
        self.delete_each(levels.into_iter().skip(1).rev().flatten().collect()).await?;
        self.delete_znode(path, None).await
    }

    pub async fn znode_access(&self, path: &str) -> Result<Option<Vec<AccessEntry>>> {
        Ok(self.access_lists(&[path.to_owned()]).await?.remove(0))
    }

    pub async fn set_znode_access(&self, path: &str, access: &[AccessEntry]) -> Result<()> {
        let list = &Vec::from_iter(access.iter().map(AccessEntry::to_acl));
        let set = |client: Client| async move { client.set_acl(path, list, None).await };
        self.write_once(path, set).await.map(drop)
    }

    async fn write_once<T, F>(&self, path: &str, send: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, ClientError>>,
    {
        let mut send = Some(send);
        let answer = self.request(|client| {
            let sent = send.take().map(|send| send(client));
            async move {
                match sent {
                    Some(sent) => sent.await.map(Some),
                    None => Ok(None),
                }
            }
        });
        // The words are those of ZooKeeper's own shell, which scripts look for.
        let problem = match answer.await {
            Ok(Some(answer)) => return Ok(answer),
            Ok(None) => "The connection was lost, so check whether the write was made",
            Err(Error::Request(cause)) => match cause {
                ClientError::NoNode => "Node does not exist",
                ClientError::NodeExists => "Node already exists",
                ClientError::NotEmpty => "Node not empty",
                ClientError::BadVersion => "version No is not valid ",
                ClientError::NoChildrenForEphemerals => "Ephemerals cannot have children",
                ClientError::InvalidAcl => "Acl is not valid ",
                cause => return Err(Error::refused(path, cause)),
            },
            Err(error) => return Err(error),
        };
        Err(Error::Znode { problem, path: path.to_owned() })
    }
}
