//! ZooKeeper's own access control: the session's login, and who may touch the znodes it creates.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use zookeeper_client::{Acl, Acls, AuthId, Error as ClientError, Permission};

use crate::read::{PIPELINE, gather};
use crate::{Error, Result, Zookeeper, paths};

const CREATOR_WRITES: &[Acl] = &[
    Acl::new_const(Permission::ALL, "auth", ""),
    Acl::new_const(Permission::READ, "world", "anyone"),
];
/// These hold credentials and passwords.
const SENSITIVE: [&str; 3] = ["/config/users", "/config/brokers", "/zurau/peer_security/"];

/// Who the session is to ZooKeeper: a user with a password, the holder of a certificate, or both.
#[derive(Clone)]
pub struct Login {
    pub password: Option<Password>,
    pub protection: Protection,
}

/// The user and the password for SASL DIGEST-MD5. Clones share them, so a change counts for the
/// next session of a connection that is open already.
#[derive(Clone)]
pub struct Password(Arc<Mutex<(String, String)>>);

impl Password {
    pub fn new(user: String, password: String) -> Self {
        Self(Arc::new(Mutex::new((user, password))))
    }

    pub fn get(&self) -> (String, String) {
        self.0.lock().expect("nothing panics under this lock").clone()
    }

    pub fn set(&self, user_and_password: (String, String)) {
        *self.0.lock().expect("nothing panics under this lock") = user_and_password;
    }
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
        let user = self.password.as_ref().map(|it| it.get().0);
        f.debug_struct("Login").field("user", &user).finish_non_exhaustive()
    }
}

/// One entry of a znode's access list, as a copy of the znodes holds it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AccessEntry {
    scheme: String,
    id: String,
    /// The letters of ZooKeeper's shell, such as `cdrwa`.
    permissions: String,
}

const LETTERS: [(char, Permission); 5] = [
    ('c', Permission::CREATE),
    ('d', Permission::DELETE),
    ('r', Permission::READ),
    ('w', Permission::WRITE),
    ('a', Permission::ADMIN),
];

impl AccessEntry {
    fn new(acl: &Acl) -> Self {
        let granted = LETTERS.iter().filter(|(_, it)| acl.permission().has(*it));
        let permissions = granted.map(|(letter, _)| letter).collect();
        Self { scheme: acl.scheme().to_owned(), id: acl.id().to_owned(), permissions }
    }

    pub(crate) fn to_acl(&self) -> Acl {
        let granted = LETTERS.iter().filter(|(letter, _)| self.permissions.contains(*letter));
        let permission = granted.fold(Permission::NONE, |all, (_, it)| all | *it);
        Acl::new(permission, AuthId::new(&self.scheme, &self.id))
    }
}

/// From `SCHEME:ID:PERMISSIONS`, as ZooKeeper's shell takes it. The id may hold colons.
impl FromStr for AccessEntry {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let is_known = |letter| LETTERS.iter().any(|&(known, _)| known == letter);
        let parts = text.split_once(':').and_then(|(scheme, rest)| {
            let (id, permissions) = rest.rsplit_once(':')?;
            let (scheme, id) = (scheme.to_owned(), id.to_owned());
            (permissions.chars().all(is_known)).then(|| Self {
                scheme,
                id,
                permissions: permissions.to_owned(),
            })
        });
        parts.ok_or("expected SCHEME:ID:PERMISSIONS, such as world:anyone:cdrwa")
    }
}

/// The two lines that ZooKeeper's shell prints.
impl fmt::Display for AccessEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "'{},'{}\n: {}", self.scheme, self.id, self.permissions)
    }
}

impl Zookeeper {
    /// The access list of each znode that exists, in the order of the paths.
    pub(crate) async fn access_lists(
        &self,
        paths: &[String],
    ) -> Result<Vec<Option<Vec<AccessEntry>>>> {
        let mut lists = Vec::with_capacity(paths.len());
        for paths in paths.chunks(PIPELINE) {
            let read = self.request(|client| async move {
                gather(paths.iter().map(|path| client.get_acl(path)).collect()).await
            });
            let entries = |(list, _): (Vec<Acl>, _)| list.iter().map(AccessEntry::new).collect();
            lists.extend(read.await?.into_iter().map(|found| found.map(entries)));
        }
        Ok(lists)
    }

    pub(crate) async fn set_access(&self, path: &str, access: &[AccessEntry]) -> Result<()> {
        let list = &Vec::from_iter(access.iter().map(AccessEntry::to_acl));
        let set = self.request(|client| async move { client.set_acl(path, list, None).await });
        set.await.map(drop).map_err(|error| match error {
            Error::Request(cause) => Error::refused(path, cause),
            error => error,
        })
    }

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
