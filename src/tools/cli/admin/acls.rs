//! `zurau acls`: lists, adds and removes ACLs, through a broker or in ZooKeeper.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use itertools::{Itertools, iproduct};
use serde_json::json;
use zurau_client::admin::Admin;
use zurau_wire::config::{AUTHORIZERS, keys, properties};
use zurau_wire::security::acl::{
    Acls, Entries, Entry, Filter, InvalidAcl, Matching, Operation, Permission, Principal,
    ResourcePattern, ResourceType, store, with_matchable_host,
};

use super::target::{Target, ensure_chroot, with_zookeeper};
use crate::cli::bootstrap::Bootstrap;
use crate::cli::output::{OutputArgs, say};

const EXAMPLES: &str = "\
Examples:
  zurau acls --bootstrap-server localhost:9092 --add --allow-principal User:ann \\
      --producer --topic orders
  zurau acls --authorizer-properties zookeeper.connect=localhost:2181 --list";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group = clap::ArgGroup::new("target").required(true))]
#[command(group = clap::ArgGroup::new("action").required(true))]
pub struct Args {
    /// Brokers to ask first, with commas
    #[arg(long, group = "target", value_name = "HOST:PORT")]
    bootstrap_server: Option<Bootstrap>,
    /// Client settings for --bootstrap-server, such as those of TLS and SASL
    #[arg(long, value_name = "FILE", num_args = 0..=1, conflicts_with = "authorizer_properties")]
    command_config: Option<PathBuf>,
    /// Work on ZooKeeper instead: zookeeper.connect=HOST:PORT[/CHROOT]
    #[arg(long, group = "target", value_name = "NAME=VALUE")]
    authorizer_properties: Vec<String>,
    /// Either of Kafka's authorizers, which keep the same znodes
    #[arg(long, value_name = "CLASS", value_parser = AUTHORIZERS)]
    #[arg(conflicts_with = "bootstrap_server")]
    authorizer: Option<String>,

    /// Show the ACLs of the resources named, or of all
    #[arg(long, group = "action")]
    list: bool,
    /// Add ACLs
    #[arg(long, group = "action")]
    add: bool,
    /// Remove ACLs; without a principal, all those of the resources
    #[arg(long, group = "action")]
    remove: bool,
    /// With --list: only the entries about this principal
    #[arg(long, value_name = "User:NAME", num_args = 0..=1, conflicts_with_all = ["add", "remove"])]
    principal: Vec<Principal>,
    /// With --remove: do not ask
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    output: OutputArgs,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        if let Some(bootstrap) = &self.bootstrap_server {
            let cluster = bootstrap.admin_cluster(self.command_config.as_deref())?;
            return self.act(&Target::Brokers(Admin::new(cluster))).await;
        }
        let mut connect = None;
        for text in &self.authorizer_properties {
            match properties::pair(text)? {
                (name, value) if name == keys::ZOOKEEPER_CONNECT.name => connect = Some(value),
                (name, _) => bail!("--authorizer-properties takes zookeeper.connect, not {name}"),
            }
        }
        let connect = connect.unwrap_or_default();
        // Only ACLs that allow may create a missing chroot. A denial stored under a mistyped chroot
        // would leave the real cluster open.
        let allows = |entry: &Entry| entry.permission == Permission::Allow;
        if self.add && self.additions()?.values().flatten().all(allows) {
            ensure_chroot(&connect).await?;
        }
        with_zookeeper(&connect, async |zk| self.act(&Target::Zookeeper(zk.clone())).await).await
    }

    async fn act(&self, target: &Target) -> anyhow::Result<()> {
        if self.add {
            self.add(target).await?;
        } else if self.remove {
            self.remove(target).await?;
        }
        self.list(target).await
    }

    fn additions(&self) -> anyhow::Result<Acls> {
        let mut acls = Acls::new();
        for (named, entries) in self.selection.entries()? {
            ensure!(!entries.is_empty(), "--add needs --allow-principal or --deny-principal");
            let pattern_type = (named.matching.pattern_type())
                .context("--add needs a --resource-pattern-type of literal or prefixed")?;
            let pattern = ResourcePattern::new(named.resource_type, pattern_type, &named.name)?;
            acls.insert(pattern, entries.into_iter().map(with_matchable_host).try_collect()?);
        }
        Ok(acls)
    }

    async fn add(&self, target: &Target) -> anyhow::Result<()> {
        let acls = self.additions()?;
        for (pattern, entries) in acls.iter().filter(|_| !self.output.is_json()) {
            let (pattern, entries) = (pattern_text(pattern), lines(entries, entry_text));
            say!("Adding ACLs for resource `{pattern}`: {entries}");
        }
        match target {
            Target::Brokers(admin) => admin.add_acls(&acls).await?,
            Target::Zookeeper(zookeeper) => {
                zookeeper.create_acl_layout().await?;
                store::add(zookeeper, &acls).await?;
            }
        }
        Ok(())
    }

    async fn remove(&self, target: &Target) -> anyhow::Result<()> {
        let mut filters = Vec::new();
        for (named, entries) in self.selection.entries()? {
            if self.force || confirm_removal(&named, &entries)? {
                filters.extend(entries.iter().map(|entry| named.filter().with_entry(entry)));
                // Other tools store a host as typed, and this one normalises it, so remove both
                // forms.
                let respelt = entries.iter().cloned().flat_map(with_matchable_host);
                let respelt = respelt.filter(|entry| !entries.contains(entry));
                filters.extend(respelt.map(|entry| named.filter().with_entry(&entry)));
                filters.extend(entries.is_empty().then(|| named.filter()));
            }
        }
        match target {
            Target::Brokers(admin) => admin.remove_acls(&filters).await?,
            Target::Zookeeper(zookeeper) => drop(store::remove(zookeeper, &filters).await?),
        }
        Ok(())
    }

    async fn list(&self, target: &Target) -> anyhow::Result<()> {
        let mut filters = self.selection.resources().iter().map(Named::filter).collect_vec();
        filters.extend(filters.is_empty().then(Filter::default));
        let mut acls = Acls::new();
        for filter in &filters {
            acls.extend(match target {
                Target::Brokers(admin) => admin.acls(filter).await?,
                Target::Zookeeper(zookeeper) => store::select(zookeeper, filter).await?,
            });
        }
        let is_asked =
            |it: &&Entry| self.principal.is_empty() || self.principal.contains(&it.principal);
        let rows = acls.iter().flat_map(|(pattern, entries)| {
            entries.iter().filter(is_asked).map(move |entry| json_row(pattern, entry))
        });
        // Kafka's tool has an older wording for its older authorizer, which is its default.
        let is_older = matches!(target, Target::Zookeeper(_))
            && self.authorizer.as_deref() != Some(AUTHORIZERS[0]);
        self.output.print(&rows.collect_vec(), |out, _| {
            for principal in &self.principal {
                writeln!(out, "ACLs for principal `{principal}`")?;
                let own = Filter { principal: Some(principal.to_string()), ..Filter::default() };
                print(out, &own.select(&acls), is_older)?;
            }
            if self.principal.is_empty() { print(out, &acls, is_older) } else { Ok(()) }
        })
    }
}

fn confirm_removal(named: &Named, entries: &Entries) -> anyhow::Result<bool> {
    let filter = resource_text(named.resource_type, &named.name, named.matching);
    if entries.is_empty() {
        say!("Are you sure you want to delete all ACLs for resource filter `{filter}`? (y/n)");
    } else {
        let entries = lines(entries, entry_text);
        say!(
            "Are you sure you want to remove ACLs: {entries} from resource filter `{filter}`? (y/n)"
        );
    }
    let answer = io::stdin().lines().next().context("Nobody answered; --force does not ask")??;
    Ok(answer.trim().eq_ignore_ascii_case("y"))
}

fn print(out: &mut dyn Write, acls: &Acls, in_older_words: bool) -> io::Result<()> {
    for (pattern, entries) in acls {
        let (pattern, entries) = if in_older_words {
            let (kind, name) = (pattern.resource_type, pattern.name());
            (format!("{kind}:{}:{name}", constant(pattern.pattern_type)), lines(entries, sentence))
        } else {
            (pattern_text(pattern), lines(entries, entry_text))
        };
        writeln!(out, "Current ACLs for resource `{pattern}`: {entries}")?;
    }
    Ok(())
}

fn lines(entries: &Entries, text: fn(&Entry) -> String) -> String {
    format!("\n \t{} \n", entries.iter().map(text).join("\n\t"))
}

fn pattern_text(pattern: &ResourcePattern) -> String {
    resource_text(pattern.resource_type, pattern.name(), pattern.pattern_type)
}

fn resource_text(resource_type: impl Debug, name: &str, pattern_type: impl Debug) -> String {
    let (resource_type, pattern_type) = (constant(resource_type), constant(pattern_type));
    format!(
        "ResourcePattern(resourceType={resource_type}, name={name}, patternType={pattern_type})"
    )
}

fn entry_text(Entry { permission, principal, operation, host }: &Entry) -> String {
    let (operation, permission) = (constant(operation), constant(permission));
    format!(
        "(principal={principal}, host={host}, operation={operation}, permissionType={permission})"
    )
}

fn sentence(Entry { permission, principal, operation, host }: &Entry) -> String {
    format!(
        "{principal} has {permission} permission for operations: {operation} from hosts: {host}"
    )
}

fn json_row(pattern: &ResourcePattern, entry: &Entry) -> serde_json::Value {
    json!({
        "resource_type": pattern.resource_type.to_string(),
        "pattern_type": pattern.pattern_type.to_string(),
        "name": pattern.name(),
        "principal": entry.principal.as_str(),
        "host": entry.host,
        "operation": entry.operation.to_string(),
        "permission": entry.permission.to_string(),
    })
}

/// A variant as Java names it: `CLUSTER_ACTION` for `ClusterAction`.
fn constant(variant: impl Debug) -> String {
    let mut name = String::new();
    for letter in format!("{variant:?}").chars() {
        name.extend((letter.is_ascii_uppercase() && !name.is_empty()).then_some('_'));
        name.push(letter.to_ascii_uppercase());
    }
    name
}

// The resources and entries that the flags name.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("role").multiple(true)
    .conflicts_with_all(["list", "operation", "deny_principal", "deny_host"]))]
struct Selection {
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
    /// The owner of delegation tokens, for CreateTokens and DescribeTokens on Java brokers
    #[arg(long, value_name = "User:NAME")]
    user_principal: Vec<String>,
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
    /// IdempotentWrite, CreateTokens, DescribeTokens or All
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
struct Named {
    resource_type: ResourceType,
    matching: Matching,
    name: String,
}

impl Named {
    fn filter(&self) -> Filter {
        let (resource_type, name) = (Some(self.resource_type), Some(self.name.clone()));
        Filter { resource_type, name, matching: self.matching, ..Filter::default() }
    }
}

impl Selection {
    fn resources(&self) -> Vec<Named> {
        let flags = [
            (ResourceType::Topic, &self.topic),
            (ResourceType::Group, &self.group),
            (ResourceType::TransactionalId, &self.transactional_id),
            (ResourceType::DelegationToken, &self.delegation_token),
            (ResourceType::User, &self.user_principal),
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
    fn entries(&self) -> anyhow::Result<BTreeMap<Named, Entries>> {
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
            "Name a resource with --topic, --group, --cluster, --transactional-id, \
             --delegation-token or --user-principal"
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
