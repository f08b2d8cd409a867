//! ZooKeeper's own access control: the session's login, and who may touch the znodes it creates.

use std::fmt;
use std::sync::Arc;

use zookeeper_client::{Acl, Acls, Error as ClientError, Permission};

use crate::{Result, Zookeeper, paths};

const CREATOR_WRITES: &[Acl] = &[
    Acl::new_const(Permission::ALL, "auth", ""),
    Acl::new_const(Permission::READ, "world", "anyone"),
];
/// These hold credentials and passwords.
const SENSITIVE: [&str; 2] = ["/config/users", "/config/brokers"];

/// Who the session is to ZooKeeper: a user with a password, the holder of a certificate, or both.
#[derive(Clone)]
pub struct Login {
    /// The user and the password for SASL DIGEST-MD5.
    pub password: Option<(String, String)>,
    pub protection: Protection,
}

/// Whether new znodes are closed to others, as by `zookeeper.set.acl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    Never,
    Always,
    /// Unless the brokers have left their own znodes open.
    AsTheBrokersDo,
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = self.password.as_ref().map(|(user, _)| user);
        f.debug_struct("Login").field("user", &user).finish_non_exhaustive()
    }
}

impl Zookeeper {
    /// Resolves [`Protection::AsTheBrokersDo`] for a handle that has just connected.
    pub(crate) async fn resolve_protection(mut self) -> Result<Self> {
        if self.options.login.as_ref().is_none_or(|it| it.protection != Protection::AsTheBrokersDo)
        {
            return Ok(self);
        }
        let is_open = self.request(async |client| match client.get_acl(paths::BROKERS).await {
            Ok((list, _)) => Ok(list == *Acls::anyone_all()),
            Err(ClientError::NoNode) => Ok(false),
            Err(other) => Err(other),
        });
        if is_open.await?
            && let Some(login) = &mut Arc::make_mut(&mut self.options).login
        {
            login.protection = Protection::Never;
        }
        Ok(self)
    }
}

/// The access list of a new znode. Old consumers, which have no login, write below `/consumers`.
pub(crate) fn access_list(login: Option<&Login>, path: &str) -> Acls<'static> {
    if login.is_none_or(|login| login.protection == Protection::Never) || path == paths::CONSUMERS {
        Acls::anyone_all()
    } else if SENSITIVE.iter().any(|root| path.starts_with(root)) {
        Acls::creator_all()
    } else {
        Acls::new(CREATOR_WRITES)
    }
}
