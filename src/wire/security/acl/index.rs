//! The ACLs, arranged so that a decision looks only at the entries about its user and resource.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::ops::Bound;

use itertools::Itertools;

use super::{
    Acls, Entries, Entry, InvalidAcl, Operation, Operations, PatternType, Permission, Requester,
    Resource, ResourcePattern, ResourceType,
};

#[derive(Default)]
pub(super) struct Index {
    acls: Acls,
    by_type: BTreeMap<ResourceType, Patterns>,
}

#[derive(Default)]
struct Patterns {
    literal: HashMap<String, Rules>,
    prefixed: BTreeMap<Vec<u8>, Rules>,
}

/// The entries of one pattern.
#[derive(Default)]
struct Rules {
    by_user: HashMap<String, Vec<Rule>>,
    for_everyone: Vec<Rule>,
}

struct Rule {
    /// `None` is every host.
    host: Option<IpAddr>,
    permission: Permission,
    operations: Operations,
}

impl Index {
    pub fn acls(&self) -> &Acls {
        &self.acls
    }

    /// Replaces the entries of a pattern.
    pub fn set(&mut self, pattern: ResourcePattern, entries: Entries) {
        let (patterns, name) =
            (self.by_type.entry(pattern.resource_type).or_default(), pattern.name());
        match (pattern.pattern_type, entries.is_empty()) {
            (PatternType::Literal, true) => patterns.literal.remove(name),
            (PatternType::Literal, false) => {
                patterns.literal.insert(name.into(), Rules::new(&entries))
            }
            (PatternType::Prefixed, true) => patterns.prefixed.remove(name.as_bytes()),
            (PatternType::Prefixed, false) => {
                patterns.prefixed.insert(name.into(), Rules::new(&entries))
            }
        };
        if entries.is_empty() {
            self.acls.remove(&pattern);
        } else {
            self.acls.insert(pattern, entries);
        }
    }

    /// What is allowed and not denied. `None` if no ACL, about anybody, covers the resource.
    pub fn granted(&self, who: Requester, resource: Resource) -> Option<Operations> {
        let (resource_type, name) = resource.type_and_name();
        let mut covering = self.by_type.get(&resource_type)?.covering(name).peekable();
        covering.peek()?;
        let (mut allowed, mut denied) = (0, 0);
        for rule in covering.flat_map(|rules| rules.about(who)) {
            match rule.permission {
                Permission::Allow => allowed |= rule.operations.0,
                Permission::Deny => denied |= rule.operations.0,
            }
        }
        Some(Operations(allowed & !denied))
    }
}

impl Patterns {
    fn covering(&self, name: &str) -> impl Iterator<Item = &Rules> {
        let literal = [name, ResourcePattern::WILDCARD].map(|name| self.literal.get(name));
        literal.into_iter().flatten().chain(self.prefixes_of(name.as_bytes()))
    }

    /// Longest first. Every prefix of a name is also a prefix of the last key that sorts before the
    /// name, so each step can cut the name down to what the two share.
    fn prefixes_of(&self, mut name: &[u8]) -> impl Iterator<Item = &Rules> {
        std::iter::from_fn(move || {
            while !name.is_empty() {
                let up_to_name = (Bound::Unbounded, Bound::Included(name));
                let (key, rules) = self.prefixed.range::<[u8], _>(up_to_name).next_back()?;
                let shared = key.iter().zip(name).take_while(|(a, b)| a == b).count();
                if shared == key.len() {
                    name = &name[..shared - 1];
                    return Some(rules);
                }
                name = &name[..shared];
            }
            None
        })
    }
}

impl Rules {
    fn new(entries: &Entries) -> Self {
        let mut rules = Self::default();
        for entry in entries {
            let list = match entry.principal.user() {
                Some(ResourcePattern::WILDCARD) => &mut rules.for_everyone,
                Some(user) => rules.by_user.entry(user.to_owned()).or_default(),
                None => continue,
            };
            list.extend(Rule::new(entry));
        }
        rules
    }

    fn about(&self, who: Requester) -> impl Iterator<Item = &Rule> + use<'_> {
        let (own, host) = (self.by_user.get(who.user).into_iter().flatten(), who.host);
        own.chain(&self.for_everyone).filter(move |rule| rule.host.is_none_or(|it| it == host))
    }
}

impl Rule {
    /// `None` if no client can have the entry's host.
    fn new(entry: &Entry) -> Option<Self> {
        use Operation::*;
        let host = match &*entry.host {
            ResourcePattern::WILDCARD => None,
            text => Some(text.parse().ok().filter(|&address| host_name(address) == text)?),
        };
        let operations = match (entry.permission, entry.operation) {
            (Permission::Allow, given @ (Read | Write | Delete | Alter)) => &[given, Describe][..],
            (Permission::Allow, AlterConfigs) => &[AlterConfigs, DescribeConfigs],
            (_, given) => &[given],
        };
        Some(Self { host, permission: entry.permission, operations: Operations::of(operations) })
    }
}

/// Brokers compare an entry's host with a client's address as text. A host name, a range or another
/// spelling of the address would match nobody, and so a denial with it would deny nothing.
pub fn with_matchable_host(entry: Entry) -> Result<Entry, InvalidAcl> {
    if entry.host == ResourcePattern::WILDCARD {
        return Ok(entry);
    }
    let address: IpAddr = entry.host.parse().map_err(|_| InvalidAcl::Host(entry.host.clone()))?;
    Ok(Entry { host: host_name(address.to_canonical()), ..entry })
}

/// An address as Java spells it. Kafka compares the text, so no other spelling names that host.
fn host_name(address: IpAddr) -> String {
    match address {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => format!("{:x}", address.segments().iter().format(":")),
    }
}
