//! The resources and entries that the flags of `zurau acls` name.

use std::collections::BTreeMap;

use anyhow::ensure;
use itertools::{Itertools, iproduct};
use zurau_wire::security::acl::{
    Entries, Entry, Filter, InvalidAcl, Matching, Operation, Permission, Principal,
    ResourcePattern, ResourceType,
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("role").multiple(true)
    .conflicts_with_all(["list", "operation", "deny_principal", "deny_host"]))]
pub struct Selection {
    /// A topic, or * for all; this and the flags like it can be repeated
    #[arg(long, value_name = "NAME")]
    topic: Vec<String>,
    /// A consumer group, or * for all
    #[arg(long, value_name = "NAME")]
    group: Vec<String>,
    /// A transactional id, or * for all
    #[arg(long, value_name = "NAME")]
    transactional_id: Vec<String>,
    /// A delegation token, or * for all; only Java brokers have any
    #[arg(long, value_name = "NAME")]
    delegation_token: Vec<String>,
    /// The cluster itself
    #[arg(long)]
    cluster: bool,
    /// What the names stand for; any and match are for --list and --remove
    #[arg(long, value_enum, ignore_case = true, default_value = "literal", value_name = "TYPE")]
    resource_pattern_type: Matching,

    /// Who is allowed; User:* is everybody
    #[arg(long, value_name = "User:NAME", conflicts_with = "list")]
    allow_principal: Vec<String>,
    /// From where, if not from everywhere
    #[arg(long, value_name = "ADDRESS", requires = "allow_principal")]
    allow_host: Vec<String>,
    /// Who is denied, whatever else allows them
    #[arg(long, value_name = "User:NAME", conflicts_with = "list")]
    deny_principal: Vec<String>,
    /// From where, if not from everywhere
    #[arg(long, value_name = "ADDRESS", requires = "deny_principal")]
    deny_host: Vec<String>,
    /// Read, Write, Create, Delete, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs,
    /// IdempotentWrite or All
    #[arg(long, default_value = "All")]
    operation: Vec<Operation>,
    /// What a producer needs: Write, Describe and Create on topics, and its transactional ids
    #[arg(long, group = "role", requires = "topic")]
    producer: bool,
    /// With --producer: also IdempotentWrite on the cluster
    #[arg(long, requires = "producer")]
    idempotent: bool,
    /// What a consumer needs: Read and Describe on topics, and Read on groups
    #[arg(long, group = "role", requires_all = ["topic", "group"])]
    consumer: bool,
}

/// One resource flag.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Named {
    pub resource_type: ResourceType,
    pub matching: Matching,
    pub name: String,
}

impl Named {
    pub fn filter(&self) -> Filter {
        let (resource_type, name) = (Some(self.resource_type), Some(self.name.clone()));
        Filter { resource_type, name, matching: self.matching, ..Filter::default() }
    }
}

impl Selection {
    pub fn resources(&self) -> Vec<Named> {
        let flags = [
            (ResourceType::Topic, &self.topic),
            (ResourceType::Group, &self.group),
            (ResourceType::TransactionalId, &self.transactional_id),
            (ResourceType::DelegationToken, &self.delegation_token),
        ];
        let matching = self.resource_pattern_type;
        let named = flags.into_iter().flat_map(|(resource_type, names)| {
            names.iter().map(move |name| Named {
                resource_type,
                matching,
                name: name.trim().into(),
            })
        });
        let cluster = (self.cluster || self.idempotent).then(|| Named {
            resource_type: ResourceType::Cluster,
            matching: Matching::Literal,
            name: ResourcePattern::CLUSTER.into(),
        });
        named.chain(cluster).collect()
    }

    /// The entries for each resource. There are none if no principal is named.
    pub fn entries(&self) -> anyhow::Result<BTreeMap<Named, Entries>> {
        let mut all = BTreeMap::new();
        for named in self.resources() {
            let (kind, operations) = (named.resource_type, self.operations(named.resource_type));
            let is_possible =
                |it: &Operation| *it == Operation::All || kind.operations().contains(it);
            // A resource that the role has no use for.
            if operations.is_empty() {
                continue;
            }
            ensure!(
                operations.iter().all(is_possible),
                "A {kind} has only the operations {} and All",
                kind.operations().iter().join(", ")
            );
            all.insert(named, self.entries_for(&operations)?);
        }
        ensure!(
            !all.is_empty(),
            "Name a resource with --topic, --group, --cluster, --transactional-id or \
             --delegation-token"
        );
        Ok(all)
    }

    fn operations(&self, resource_type: ResourceType) -> Vec<Operation> {
        use Operation::*;
        if !self.producer && !self.consumer {
            return self.operation.clone();
        }
        let (to_produce, to_consume): (&[_], &[_]) = match resource_type {
            ResourceType::Topic => (&[Write, Describe, Create], &[Read, Describe]),
            ResourceType::Group => (&[], &[Read]),
            ResourceType::TransactionalId => (&[Write, Describe], &[]),
            ResourceType::Cluster if self.idempotent => (&[IdempotentWrite], &[]),
            _ => (&[], &[]),
        };
        let roles = [(self.producer, to_produce), (self.consumer, to_consume)];
        roles.into_iter().filter(|(chosen, _)| *chosen).flat_map(|role| role.1).copied().collect()
    }

    fn entries_for(&self, operations: &[Operation]) -> Result<Entries, InvalidAcl> {
        let everywhere = vec![ResourcePattern::WILDCARD.to_owned()];
        let mut entries = Entries::new();
        for (permission, principals, hosts) in [
            (Permission::Allow, &self.allow_principal, &self.allow_host),
            (Permission::Deny, &self.deny_principal, &self.deny_host),
        ] {
            let hosts = if hosts.is_empty() { &everywhere } else { hosts };
            for (principal, host, &operation) in iproduct!(principals, hosts, operations) {
                let principal: Principal = principal.trim().parse()?;
                entries.insert(Entry {
                    permission,
                    principal,
                    operation,
                    host: host.trim().into(),
                });
            }
        }
        Ok(entries)
    }
}
