//! What a user may do, by the ACLs that Kafka's `AclAuthorizer` keeps in ZooKeeper.

mod authorizer;
mod filter;
mod index;
pub mod store;
#[cfg(test)]
mod tests;
pub mod wire;

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

pub use authorizer::{Authorizer, Policy};
pub use filter::{Filter, Matching};
pub use index::with_matchable_host;
pub use zurau_zk::{
    AclEntries as Entries, AclEntry as Entry, AclOperation as Operation, InvalidAcl, PatternType,
    Permission, Principal, ResourcePattern, ResourceType,
};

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
