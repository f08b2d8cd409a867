//! Picking out ACLs, to list or to delete them.

use super::{
    Acls, Entries, Entry, Operation, PatternType, Permission, ResourcePattern, ResourceType,
};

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
