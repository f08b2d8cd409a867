//! DescribeClientQuotas and AlterClientQuotas, for users, client ids and IP addresses.
//!
//! A change is written to ZooKeeper. Every broker, this one too, applies it from there.

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_client_quotas_request::{EntryData, OpData};
use kafka_protocol::messages::describe_client_quotas_response::{self as described, ValueData};
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, alter_client_quotas_response as altered,
};
use zurau_wire::config::quota::{self, Filter, Kind, Match};
use zurau_wire::protocol::{ErrorCode, text};
use zurau_wire::security::acl::{Operation, Resource};
use zurau_wire::security::sasl::Mechanism;
use zurau_zk::{ConfigEntity, QuotaName};

use super::refusal::Refusal;
use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] = &[
    route!(DescribeClientQuotasRequest => describe_client_quotas),
    route!(AlterClientQuotasRequest => alter_client_quotas),
];

async fn describe_client_quotas(
    broker: &Broker,
    call: &Call,
    request: DescribeClientQuotasRequest,
) -> DescribeClientQuotasResponse {
    let entries = matching(broker, call, &request).await;
    let (code, message) = Refusal::fields(&entries);
    DescribeClientQuotasResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_entries(entries.ok())
}

async fn matching(
    broker: &Broker,
    call: &Call,
    request: &DescribeClientQuotasRequest,
) -> Result<Vec<described::EntryData>, Refusal> {
    let allowed = broker.authorize(call, Operation::DescribeConfigs, Resource::Cluster);
    allowed.map_err(Refusal::denied)?;
    let filter = filter(request)?;
    // The change that a client asks about may have gone through another server of the ensemble.
    broker.zookeeper.catch_up().await?;
    let mut entities = match filter.only_entity() {
        Some(entity) => vec![entity],
        None => broker.zookeeper.config_entities().await?,
    };
    entities.retain(|entity| filter.takes(entity) && entity.is_storable());

    let stored = broker.zookeeper.configs(&entities).await?;
    let entries = stored.iter().filter_map(|(entity, settings)| {
        let values: Vec<_> = quota::values(entity, settings)
            .map(|(name, value)| ValueData::default().with_key(text(name)).with_value(value))
            .collect();
        let parts = quota::parts(entity).into_iter().map(|(kind, name)| {
            described::EntityData::default()
                .with_entity_type(text(kind.name()))
                .with_entity_name(name.named().map(text))
        });
        let entry = described::EntryData::default().with_entity(parts.collect());
        (!values.is_empty()).then(|| entry.with_values(values))
    });
    Ok(entries.collect())
}

fn filter(request: &DescribeClientQuotasRequest) -> Result<Filter, Refusal> {
    let mut parts = BTreeMap::new();
    for component in &request.components {
        let name = component.entity_type.as_str();
        let kind = Kind::named(name).ok_or_else(|| Refusal {
            code: match name {
                "" => ErrorCode::InvalidRequest,
                _ => ErrorCode::UnsupportedVersion,
            },
            ..unknown_kind(name)
        })?;
        let wanted = Match::from_wire(component.match_type, component._match.as_deref());
        let unknown = || Refusal::invalid(format!("{name} needs a known match type, or a name"));
        if parts.insert(kind, wanted.ok_or_else(unknown)?).is_some() {
            return Err(Refusal::invalid(format!("The filter names {name} twice")));
        }
    }
    if parts.len() > 1 && parts.contains_key(&Kind::Ip) {
        return Err(Refusal::invalid("A filter cannot combine ip with user or client-id"));
    }
    Ok(Filter { parts, strict: request.strict })
}

fn unknown_kind(name: &str) -> Refusal {
    Refusal::invalid(format!("The entity type {name:?} is not one of user, client-id and ip"))
}

async fn alter_client_quotas(
    broker: &Broker,
    call: &Call,
    request: AlterClientQuotasRequest,
) -> AlterClientQuotasResponse {
    let allowed = broker.authorize(call, Operation::AlterConfigs, Resource::Cluster);
    let mut entries = Vec::new();
    for entry in request.entries {
        let result = match allowed {
            Ok(()) => alter(broker, &entry, request.validate_only).await,
            Err(code) => Err(Refusal::denied(code)),
        };
        let (code, message) = Refusal::fields(&result);
        let parts = entry.entity.into_iter().map(|part| {
            altered::EntityData::default()
                .with_entity_type(part.entity_type)
                .with_entity_name(part.entity_name)
        });
        let entry = altered::EntryData::default().with_entity(parts.collect());
        entries.push(entry.with_error_code(code).with_error_message(message));
    }
    AlterClientQuotasResponse::default().with_entries(entries)
}

/// Makes all of one entity's changes or none.
async fn alter(broker: &Broker, entry: &EntryData, validate_only: bool) -> Result<(), Refusal> {
    let entity = entity(entry)?;
    let changes = entry.ops.iter().map(|op| Ok((op.key.as_str(), new_value(&entity, op)?)));
    let changes = changes.collect::<Result<Vec<_>, Refusal>>()?;
    if validate_only {
        return Ok(());
    }
    let edit = broker.zookeeper.edit_config(&entity, |stored| {
        for &(name, ref value) in &changes {
            match value {
                Some(value) => stored.insert(name.to_owned(), value.clone()),
                None => stored.remove(name),
            };
        }
        Ok(())
    });
    edit.await?
}

fn entity(entry: &EntryData) -> Result<ConfigEntity, Refusal> {
    let parts = entry.entity.iter().map(|part| {
        let kind = Kind::named(&part.entity_type).ok_or_else(|| unknown_kind(&part.entity_type))?;
        Ok((kind, QuotaName::new(part.entity_name.as_deref())))
    });
    let entity = quota::entity(parts.collect::<Result<_, Refusal>>()?).ok_or_else(|| {
        Refusal::invalid("A quota belongs to a user, a client-id, one of each, or an ip")
    })?;
    quota::check_entity(&entity)?;
    Ok(entity)
}

/// The text to store, or `None` to remove the quota.
fn new_value(entity: &ConfigEntity, op: &OpData) -> Result<Option<String>, Refusal> {
    match (op.remove, Mechanism::named(&op.key)) {
        // Credentials share the user's znode, and changing them takes another right.
        (true, Some(_)) => Err(Refusal::invalid(format!("{} is not a quota", op.key))),
        (true, None) => Ok(None),
        (false, _) => Ok(Some(quota::text(entity, &op.key, op.value)?)),
    }
}
