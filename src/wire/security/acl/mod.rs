//! What a user may do, by the ACLs that Kafka's `AclAuthorizer` keeps in ZooKeeper.

mod authorizer;
pub mod store;
#[cfg(test)]
mod tests;
pub mod wire;

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

pub use zurau_zk::{
    AclEntries as Entries, AclEntry as Entry, AclOperation as Operation, InvalidAcl, PatternType,
    Permission, Principal, ResourcePattern, ResourceType,
};

pub use self::authorizer::{Authorizer, Policy, with_matchable_host};
use crate::protocol::ErrorCode;

/// Entries under their patterns.
pub type Acls = BTreeMap<ResourcePattern, Entries>;

/// Who sent a request, and from where.
#[derive(Clone, Copy)]
pub struct Requester<'a> {
    pub user: &'a str,
    pub host: IpAddr,
}

/// What a request is about. It need not exist, nor even have a valid name.
#[derive(Clone, Copy, Debug)]
pub enum Resource<'a> {
    Topic(&'a str),
    Group(&'a str),
    TransactionalId(&'a str),
    Cluster,
}

impl<'a> Resource<'a> {
    fn type_and_name(self) -> (ResourceType, &'a str) {
        match self {
            Self::Topic(name) => (ResourceType::Topic, name),
            Self::Group(name) => (ResourceType::Group, name),
            Self::TransactionalId(name) => (ResourceType::TransactionalId, name),
            Self::Cluster => (ResourceType::Cluster, ResourcePattern::CLUSTER),
        }
    }

    pub fn refusal(self) -> ErrorCode {
        match self {
            Self::Topic(_) => ErrorCode::TopicAuthorizationFailed,
            Self::Group(_) => ErrorCode::GroupAuthorizationFailed,
            Self::TransactionalId(_) => ErrorCode::TransactionalIdAuthorizationFailed,
            Self::Cluster => ErrorCode::ClusterAuthorizationFailed,
        }
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (resource_type, name) = self.type_and_name();
        write!(f, "{resource_type} {:?}", &name[..name.floor_char_boundary(255)])
    }
}

/// A set of operations, with a bit at the code of each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Operations(i32);

impl Operations {
    pub const ALL: Self = Self(!0);

    fn of(operations: &[Operation]) -> Self {
        let bits =
            |&operation| if operation == Operation::All { !0 } else { 1 << operation as i32 };
        Self(operations.iter().map(bits).fold(0, |all, one| all | one))
    }

    pub fn contains(self, operation: Operation) -> bool {
        self.0 & 1 << operation as i32 != 0
    }

    /// The `authorized_operations` field: those of these that can be done to such a resource.
    pub fn field_for(self, resource: Resource) -> i32 {
        self.0 & Self::of(resource.type_and_name().0.operations()).0
    }
}

/// Picking out ACLs, to list or to delete them.
///
/// What is `None` matches anything.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub resource_type: Option<ResourceType>,
    pub name: Option<String>,
    pub matching: Matching,
    pub principal: Option<String>,
    pub host: Option<String>,
    pub operation: Option<Operation>,
    pub permission: Option<Permission>,
}

/// Which patterns a filter's name stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Matching {
    /// The literal and the prefixed pattern of that name
    #[default]
    Any = 1,
    /// Every pattern that covers a resource of that name
    Match = 2,
    /// That name alone, or with * every name
    Literal = 3,
    /// Every name that starts so
    Prefixed = 4,
}

impl Matching {
    pub fn pattern_type(self) -> Option<PatternType> {
        PatternType::try_from(self as i8).ok()
    }
}

impl Filter {
    /// This filter's patterns, and in them exactly that entry.
    pub fn with_entry(&self, entry: &Entry) -> Self {
        Self {
            principal: Some(entry.principal.to_string()),
            host: Some(entry.host.clone()),
            operation: Some(entry.operation),
            permission: Some(entry.permission),
            ..self.clone()
        }
    }

    pub fn takes_pattern(&self, pattern: &ResourcePattern) -> bool {
        let is_named = |name: &str| match (self.matching, pattern.pattern_type) {
            (Matching::Match, PatternType::Prefixed) => name.starts_with(pattern.name()),
            (Matching::Match, _) => [name, ResourcePattern::WILDCARD].contains(&pattern.name()),
            _ => name == pattern.name(),
        };
        self.resource_type.is_none_or(|wanted| wanted == pattern.resource_type)
            && self.matching.pattern_type().is_none_or(|wanted| wanted == pattern.pattern_type)
            && self.name.as_deref().is_none_or(is_named)
    }

    pub fn takes_entry(&self, entry: &Entry) -> bool {
        self.principal.as_ref().is_none_or(|wanted| wanted == entry.principal.as_str())
            && self.host.as_ref().is_none_or(|wanted| *wanted == entry.host)
            && self.operation.is_none_or(|wanted| wanted == entry.operation)
            && self.permission.is_none_or(|wanted| wanted == entry.permission)
    }

    pub fn select(&self, acls: &Acls) -> Acls {
        let taken = acls.iter().filter(|(pattern, _)| self.takes_pattern(pattern));
        let taken = taken.filter_map(|(pattern, entries)| {
            let entries: Entries =
                entries.iter().filter(|it| self.takes_entry(it)).cloned().collect();
            (!entries.is_empty()).then(|| (pattern.clone(), entries))
        });
        taken.collect()
    }
}
