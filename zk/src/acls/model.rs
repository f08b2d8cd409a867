//! What an ACL is made of: a pattern of resources, and an entry that allows or denies something.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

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
}

/// An enum that is written as its variants' names in ZooKeeper, and as their numbers on the wire.
macro_rules! vocabulary {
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

vocabulary! {
    ResourceType { Topic = 2, Group = 3, Cluster = 4, TransactionalId = 5, DelegationToken = 6 }
    PatternType { Literal = 3, Prefixed = 4 }
    Permission { Deny = 2, Allow = 3 }
    AclOperation {
        All = 2, Read = 3, Write = 4, Create = 5, Delete = 6, Alter = 7, Describe = 8,
        ClusterAction = 9, DescribeConfigs = 10, AlterConfigs = 11, IdempotentWrite = 12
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
        }
    }
}

/// The resources that the entries of one znode apply to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourcePattern {
    pub resource_type: ResourceType,
    pub pattern_type: PatternType,
    /// Fit to be the name of a znode.
    pub(super) name: String,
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
