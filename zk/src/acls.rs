//! Kafka's ACLs: resource patterns and their entries, a znode for each pattern, and a notification
//! for each change.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use serde::Deserialize;
use serde_json::json;
use zookeeper_client::CreateMode::PersistentSequential;

use crate::json::keep_unknown_fields;
use crate::notifications::NotificationListener;
use crate::read::parse_json;
use crate::write::{Operation, to_json};
use crate::{Error, Result, Versioned, Zookeeper, paths};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidAcl {
    #[error("{word:?} is not one of {}", known.join(", "))]
    UnknownWord { word: String, known: &'static [&'static str] },
    #[error("{code} is not the code of one of {}", known.join(", "))]
    UnknownCode { code: i8, known: &'static [&'static str] },
    #[error("expected a string in format principalType:principalName but got {0}")]
    Principal(String),
    #[error("Invalid empty resource name")]
    EmptyName,
    #[error("The only valid name for the CLUSTER resource is {}", ResourcePattern::CLUSTER)]
    ClusterName,
    #[error(
        "ZooKeeper cannot store a resource named '.' or '..', or with '/', a control character or \
         an emoji in its name"
    )]
    UnstorableName,
    #[error("The host {0} would match no client; give one IP address, or *")]
    Host(String),
    #[error("The host {given} would match no client; write it as {spelling}")]
    HostSpelling { given: String, spelling: String },
    #[error("Only a User resource has the operation {0}")]
    OfUsersOnly(AclOperation),
}

/// An enum that is written as its variants' names in ZooKeeper, and as their numbers on the wire.
macro_rules! acl_enums {
    ($($name:ident { $($variant:ident = $code:literal),* })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $($variant = $code),*
        }

        impl $name {
            pub const VALUES: &[Self] = &[$(Self::$variant),*];
            const WORDS: &[&str] = &[$(stringify!($variant)),*];
        }

        impl TryFrom<i8> for $name {
            type Error = InvalidAcl;

            fn try_from(code: i8) -> Result<Self, InvalidAcl> {
                let found = Self::VALUES.iter().copied().find(|&value| value as i8 == code);
                found.ok_or(InvalidAcl::UnknownCode { code, known: Self::WORDS })
            }
        }

        impl FromStr for $name {
            type Err = InvalidAcl;

            fn from_str(word: &str) -> Result<Self, InvalidAcl> {
                let found = Self::WORDS.iter().position(|it| it.eq_ignore_ascii_case(word.trim()));
                let unknown = || InvalidAcl::UnknownWord { word: word.into(), known: Self::WORDS };
                Ok(Self::VALUES[found.ok_or_else(unknown)?])
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(self, f)
            }
        }
    )*};
}

acl_enums! {
    ResourceType {
        Topic = 2, Group = 3, Cluster = 4, TransactionalId = 5, DelegationToken = 6, User = 7
    }
    PatternType { Literal = 3, Prefixed = 4 }
    Permission { Deny = 2, Allow = 3 }
    AclOperation {
        All = 2, Read = 3, Write = 4, Create = 5, Delete = 6, Alter = 7, Describe = 8,
        ClusterAction = 9, DescribeConfigs = 10, AlterConfigs = 11, IdempotentWrite = 12,
        CreateTokens = 13, DescribeTokens = 14
    }
}

impl ResourceType {
    /// What can be done to a resource of this type.
    pub fn operations(self) -> &'static [AclOperation] {
        use AclOperation::*;
        match self {
            Self::Topic => {
                &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs]
            }
            Self::Group => &[Read, Delete, Describe],
            Self::Cluster => &[
                Create,
                Alter,
                Describe,
                ClusterAction,
                DescribeConfigs,
                AlterConfigs,
                IdempotentWrite,
            ],
            Self::TransactionalId => &[Write, Describe],
            Self::DelegationToken => &[Describe],
            Self::User => &[CreateTokens, DescribeTokens],
        }
    }
}

/// The resources that the entries of one znode apply to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourcePattern {
    pub resource_type: ResourceType,
    pub pattern_type: PatternType,
    /// Fit to be the name of a znode.
    name: String,
}

impl ResourcePattern {
    pub const CLUSTER: &str = "kafka-cluster";
    /// As a literal name, every resource of its type. As a host, every host.
    pub const WILDCARD: &str = "*";

    pub fn new(
        resource_type: ResourceType,
        pattern_type: PatternType,
        name: &str,
    ) -> Result<Self, InvalidAcl> {
        let is_barred = |c: char| matches!(c, '/' | '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..);
        if resource_type == ResourceType::Cluster && name != Self::CLUSTER {
            Err(InvalidAcl::ClusterName)
        } else if name.is_empty() {
            Err(InvalidAcl::EmptyName)
        } else if matches!(name, "." | "..") || name.chars().any(|c| c.is_control() || is_barred(c))
        {
            Err(InvalidAcl::UnstorableName)
        } else {
            Ok(Self { resource_type, pattern_type, name: name.to_owned() })
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

/// `TYPE:NAME`. Whoever connects is a `User`, and `User:*` stands for all of them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Principal(String);

impl Principal {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn user(&self) -> Option<&str> {
        self.0.strip_prefix("User:")
    }
}

impl FromStr for Principal {
    type Err = InvalidAcl;

    fn from_str(text: &str) -> Result<Self, InvalidAcl> {
        let owned = text.to_owned();
        if text.contains(':') { Ok(Self(owned)) } else { Err(InvalidAcl::Principal(owned)) }
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AclEntry {
    pub permission: Permission,
    pub principal: Principal,
    pub operation: AclOperation,
    pub host: String,
}

pub type AclEntries = BTreeSet<AclEntry>;

const CHANGES: &[&str] = &[paths::LITERAL_ACL_CHANGES, paths::PREFIXED_ACL_CHANGES];
/// How often an edit may lose the race against other writers.
const ATTEMPTS: usize = 100;

#[derive(Deserialize)]
struct AclsJson {
    version: i32,
    acls: Vec<EntryJson>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct EntryJson {
    principal: String,
    permission_type: String,
    operation: String,
    host: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ChangeJson {
    resource_type: String,
    name: String,
    pattern_type: String,
}

/// Tells of the changes that are made during one session.
pub struct AclWatcher(NotificationListener);

impl AclWatcher {
    /// Waits for patterns whose entries have changed. After an error, changes may have been missed.
    pub async fn changes(&mut self) -> Result<Vec<ResourcePattern>> {
        loop {
            let changed = self.0.next(decode_change).await?;
            if !changed.is_empty() {
                return Ok(changed);
            }
        }
    }
}

impl Zookeeper {
    /// Creates the folders that Kafka 2.4.1 has. Those for users come with their first ACL.
    pub async fn create_acl_layout(&self) -> Result<()> {
        let kinds = kinds().filter(|&(resource, _)| resource != ResourceType::User);
        let folders: Vec<_> = kinds.map(|(resource, pattern)| folder(resource, pattern)).collect();
        let folders = folders.iter().map(String::as_str).chain(CHANGES.iter().copied());
        self.ensure(&folders.collect::<Vec<_>>()).await
    }

    /// Waits as long as it takes for a session. Watch first and read then, to miss nothing.
    pub async fn watch_acls(&self) -> Result<AclWatcher> {
        NotificationListener::open(self, CHANGES).await.map(AclWatcher)
    }

    /// Every pattern that has a znode.
    pub async fn acl_patterns(&self) -> Result<Vec<ResourcePattern>> {
        let folders: Vec<_> =
            kinds().map(|(resource, pattern)| folder(resource, pattern)).collect();
        let listings = kinds().zip(self.list_each(&folders).await?);
        let patterns = listings.flat_map(|((resource_type, pattern_type), names)| {
            let names = names.into_iter().flatten();
            names.map(move |name| ResourcePattern { resource_type, pattern_type, name })
        });
        Ok(patterns.collect())
    }

    /// The entries of those of the patterns that have a znode. One that is malformed is not left
    /// out in silence, because it may hold a denial.
    pub async fn acls(
        &self,
        patterns: &[ResourcePattern],
    ) -> Result<BTreeMap<ResourcePattern, Result<Versioned<AclEntries>>>> {
        self.get_each(patterns, path, |path, data, stat| {
            Ok(decode(path, data).map(|entries| Versioned::at(stat, entries)))
        })
        .await
    }

    /// Changes the entries of distinct patterns, each in one write with its notification, and gives
    /// what each held before. `edit` runs again for a pattern that somebody else changed meanwhile.
    pub async fn edit_acls(
        &self,
        mut patterns: Vec<ResourcePattern>,
        edit: impl Fn(&ResourcePattern, &mut AclEntries),
    ) -> Result<BTreeMap<ResourcePattern, AclEntries>> {
        let (mut before, mut attempt) = (BTreeMap::new(), 0);
        while !patterns.is_empty() {
            attempt += 1;
            let mut stored: BTreeMap<_, _> = self
                .get_each(&patterns, path, |_, data, stat| Ok(Versioned::at(stat, data.to_vec())))
                .await?;
            let (mut changing, mut writes) = (Vec::new(), Vec::new());
            for pattern in patterns.drain(..) {
                let znode = stored.remove(&pattern);
                let data = znode.as_ref().map_or(&[][..], |znode| &znode.value);
                let entries = decode(&path(&pattern), data)?;
                let mut edited = entries.clone();
                edit(&pattern, &mut edited);
                if edited != entries {
                    writes.push(vec![store(&pattern, &edited, znode), announce(&pattern)]);
                    changing.push(pattern.clone());
                }
                before.insert(pattern, entries);
            }
            for (result, pattern) in self.transact_each(&writes).await?.into_iter().zip(changing) {
                match result {
                    Ok(()) => {}
                    Err(conflict) if attempt == ATTEMPTS => return Err(conflict.into()),
                    Err(conflict) => {
                        self.recreate_folder(&conflict).await?;
                        if pattern.resource_type == ResourceType::User {
                            self.ensure(&[paths::parent(&path(&pattern))]).await?;
                        }
                        patterns.push(pattern);
                    }
                }
            }
        }
        Ok(before)
    }
}

fn kinds() -> impl Iterator<Item = (ResourceType, PatternType)> + Send {
    let resources = ResourceType::VALUES.iter().copied();
    resources.flat_map(|it| [(it, PatternType::Literal), (it, PatternType::Prefixed)])
}

fn folder(resource_type: ResourceType, pattern_type: PatternType) -> String {
    match pattern_type {
        PatternType::Literal => format!("{}/{resource_type}", paths::LITERAL_ACLS),
        PatternType::Prefixed => format!("{}/{resource_type}", paths::PREFIXED_ACLS),
    }
}

pub(crate) fn path(pattern: &ResourcePattern) -> String {
    format!("{}/{}", folder(pattern.resource_type, pattern.pattern_type), pattern.name)
}

fn store(
    pattern: &ResourcePattern,
    entries: &AclEntries,
    stored: Option<Versioned<Vec<u8>>>,
) -> Operation {
    let (stored, version) = stored.map(|znode| (znode.value, znode.version)).unzip();
    if entries.is_empty() {
        return Operation::delete(path(pattern), version);
    }
    let acls = entries.iter().map(|entry| {
        json!({
            "principal": entry.principal.as_str(),
            "permissionType": entry.permission.to_string(),
            "operation": entry.operation.to_string(),
            "host": entry.host,
        })
    });
    let content = json!({"version": 1, "acls": acls.collect::<Vec<_>>()});
    let data = keep_unknown_fields(&stored.unwrap_or_default(), to_json(&content));
    Operation::replace(path(pattern), data, version)
}

fn announce(ResourcePattern { resource_type, pattern_type, name }: &ResourcePattern) -> Operation {
    let (folder, data) = match pattern_type {
        PatternType::Literal => {
            (paths::LITERAL_ACL_CHANGES, format!("{resource_type}:{name}").into_bytes())
        }
        PatternType::Prefixed => {
            let kind = resource_type.to_string();
            let change = json!({
                "version": 1,
                "resourceType": kind,
                "name": name,
                "patternType": "PREFIXED",
            });
            (paths::PREFIXED_ACL_CHANGES, to_json(&change))
        }
    };
    Operation::create_as(PersistentSequential, format!("{folder}/acl_changes_"), data)
}

fn decode(path: &str, data: &[u8]) -> Result<AclEntries> {
    if data.is_empty() {
        return Ok(AclEntries::new());
    }
    let AclsJson { version, acls } = parse_json(path, data)?;
    if version != 1 {
        return Err(Error::malformed(path, format!("version {version} is not known")));
    }
    let entries = acls.into_iter().map(|entry| {
        Ok(AclEntry {
            permission: entry.permission_type.parse()?,
            principal: entry.principal.parse()?,
            operation: entry.operation.parse()?,
            host: entry.host,
        })
    });
    entries.collect::<Result<_, InvalidAcl>>().map_err(|reason| Error::malformed(path, reason))
}

pub(crate) fn decode_change(path: &str, data: &[u8]) -> Result<ResourcePattern> {
    let pattern = |resource_type: &str, pattern_type: &str, name: &str| {
        ResourcePattern::new(resource_type.parse()?, pattern_type.parse()?, name)
    };
    let decoded = if paths::parent(path) == paths::PREFIXED_ACL_CHANGES {
        let change: ChangeJson = parse_json(path, data)?;
        pattern(&change.resource_type, &change.pattern_type, &change.name)
    } else {
        let text = String::from_utf8_lossy(data);
        let (resource_type, name) = text.split_once(':').unwrap_or((&text, ""));
        pattern(resource_type, "Literal", name)
    };
    decoded.map_err(|reason| Error::malformed(path, reason))
}
