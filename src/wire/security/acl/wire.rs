//! ACLs and filters as the three ACL APIs carry them, in both directions.

use clap::ValueEnum;
use kafka_protocol::messages::DescribeAclsRequest;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::DeleteAclsMatchingAcl;
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};

use super::{
    Acls, Entries, Entry, Filter, InvalidAcl, Matching, ResourcePattern, ResourceType,
    with_matchable_host,
};
use crate::protocol::text;

/// In a filter, the code that matches every value.
const ANY: i8 = 1;

/// Several messages have the same fields, but no type in common.
macro_rules! with_entry {
    ($message:expr, $entry:expr) => {
        $message
            .with_principal(text($entry.principal.as_str()))
            .with_host(text(&$entry.host))
            .with_operation($entry.operation as i8)
            .with_permission_type($entry.permission as i8)
    };
}

macro_rules! entry_of {
    ($message:expr) => {
        Entry {
            permission: $message.permission_type.try_into()?,
            principal: $message.principal.parse()?,
            operation: $message.operation.try_into()?,
            host: $message.host.to_string(),
        }
    };
}

macro_rules! carries_a_filter {
    ($($message:ty),*) => {$(
        impl From<&Filter> for $message {
            fn from(filter: &Filter) -> Self {
                Self::default()
                    .with_resource_type_filter(filter.resource_type.map_or(ANY, |it| it as i8))
                    .with_resource_name_filter(filter.name.as_ref().map(text))
                    .with_pattern_type_filter(filter.matching as i8)
                    .with_principal_filter(filter.principal.as_ref().map(text))
                    .with_host_filter(filter.host.as_ref().map(text))
                    .with_operation(filter.operation.map_or(ANY, |it| it as i8))
                    .with_permission_type(filter.permission.map_or(ANY, |it| it as i8))
            }
        }

        impl TryFrom<&$message> for Filter {
            type Error = InvalidAcl;

            fn try_from(message: &$message) -> Result<Self, InvalidAcl> {
                Ok(Self {
                    resource_type: unless_any(message.resource_type_filter)?,
                    name: message.resource_name_filter.as_deref().map(str::to_owned),
                    matching: matching(message.pattern_type_filter)?,
                    principal: message.principal_filter.as_deref().map(str::to_owned),
                    host: message.host_filter.as_deref().map(str::to_owned),
                    operation: unless_any(message.operation)?,
                    permission: unless_any(message.permission_type)?,
                })
            }
        }
    )*};
}

carries_a_filter!(DescribeAclsRequest, DeleteAclsFilter);

fn unless_any<T: TryFrom<i8>>(code: i8) -> Result<Option<T>, T::Error> {
    (code != ANY).then(|| code.try_into()).transpose()
}

fn matching(code: i8) -> Result<Matching, InvalidAcl> {
    let found = Matching::value_variants().iter().copied().find(|&value| value as i8 == code);
    found.ok_or(InvalidAcl::UnknownCode { code, known: &["Any", "Match", "Literal", "Prefixed"] })
}

fn pattern(resource_type: i8, pattern_type: i8, name: &str) -> Result<ResourcePattern, InvalidAcl> {
    ResourcePattern::new(resource_type.try_into()?, pattern_type.try_into()?, name)
}

fn each(acls: &Acls) -> impl Iterator<Item = (&ResourcePattern, &Entry)> {
    acls.iter().flat_map(|(pattern, entries)| entries.iter().map(move |entry| (pattern, entry)))
}

pub fn creations(acls: &Acls) -> Vec<AclCreation> {
    let creations = each(acls).map(|(pattern, entry)| {
        with_entry!(AclCreation::default(), entry)
            .with_resource_type(pattern.resource_type as i8)
            .with_resource_pattern_type(pattern.pattern_type as i8)
            .with_resource_name(text(pattern.name()))
    });
    creations.collect()
}

pub fn read_creation(asked: &AclCreation) -> Result<(ResourcePattern, Entry), InvalidAcl> {
    let pattern = pattern(asked.resource_type, asked.resource_pattern_type, &asked.resource_name)?;
    let entry = with_matchable_host(entry_of!(asked))?;
    // A broker of Kafka 2.4.1 ignores users, but could not read such an entry of another resource.
    let is_of_users = ResourceType::User.operations().contains(&entry.operation);
    if is_of_users && pattern.resource_type != ResourceType::User {
        return Err(InvalidAcl::OfUsersOnly(entry.operation));
    }
    // Under another spelling, the client could not delete the entry by the one that it knows.
    if entry.host != *asked.host {
        let given = asked.host.to_string();
        return Err(InvalidAcl::HostSpelling { given, spelling: entry.host });
    }
    Ok((pattern, entry))
}

pub fn deletions(acls: &Acls) -> Vec<DeleteAclsMatchingAcl> {
    let deletions = each(acls).map(|(pattern, entry)| {
        with_entry!(DeleteAclsMatchingAcl::default().with_error_message(None), entry)
            .with_resource_type(pattern.resource_type as i8)
            .with_pattern_type(pattern.pattern_type as i8)
            .with_resource_name(text(pattern.name()))
    });
    deletions.collect()
}

pub fn descriptions(acls: &Acls) -> Vec<DescribeAclsResource> {
    let descriptions = acls.iter().map(|(pattern, entries)| {
        let entries = entries.iter().map(|entry| with_entry!(AclDescription::default(), entry));
        DescribeAclsResource::default()
            .with_resource_type(pattern.resource_type as i8)
            .with_pattern_type(pattern.pattern_type as i8)
            .with_resource_name(text(pattern.name()))
            .with_acls(entries.collect())
    });
    descriptions.collect()
}

pub fn read_description(
    described: &DescribeAclsResource,
) -> Result<(ResourcePattern, Entries), InvalidAcl> {
    let entries = described.acls.iter().map(|entry| Ok(entry_of!(entry)));
    let pattern =
        pattern(described.resource_type, described.pattern_type, &described.resource_name);
    Ok((pattern?, entries.collect::<Result<_, InvalidAcl>>()?))
}
