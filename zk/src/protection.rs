//! ZooKeeper's own access control: the session's login, and who may touch the znodes it creates.

use std::fmt;

use zookeeper_client::{Acl, Acls, Permission};

use crate::paths;

const CREATOR_WRITES: &[Acl] = &[
    Acl::new_const(Permission::ALL, "auth", ""),
    Acl::new_const(Permission::READ, "world", "anyone"),
];
/// These hold credentials and passwords.
const SENSITIVE: [&str; 2] = ["/config/users", "/config/brokers"];

/// A login by SASL DIGEST-MD5.
#[derive(Clone)]
pub struct Login {
    pub user: String,
    pub password: String,
    /// Whether new znodes are closed to others, as by `zookeeper.set.acl`.
    pub protects_znodes: bool,
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").field("user", &self.user).finish_non_exhaustive()
    }
}

/// The access list of a new znode. Old consumers, which have no login, write below `/consumers`.
pub(crate) fn access_list(login: Option<&Login>, path: &str) -> Acls<'static> {
    if !login.is_some_and(|login| login.protects_znodes) || path == paths::CONSUMERS {
        Acls::anyone_all()
    } else if SENSITIVE.iter().any(|root| path.starts_with(root)) {
        Acls::creator_all()
    } else {
        Acls::new(CREATOR_WRITES)
    }
}
