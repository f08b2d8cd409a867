//! DescribeAcls, CreateAcls and DeleteAcls.

use itertools::Itertools;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::DeleteAclsFilterResult;
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::security::acl::{
    Acls, Authorizer, Filter, InvalidAcl, Operation, Resource, ResourceType, wire,
};

use super::refusal::Refusal;
use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] = &[
    route!(DescribeAclsRequest => describe_acls),
    route!(CreateAclsRequest => create_acls),
    route!(DeleteAclsRequest => delete_acls),
];

impl From<InvalidAcl> for Refusal {
    fn from(error: InvalidAcl) -> Self {
        Self::invalid(error.to_string())
    }
}

fn authorizer<'a>(
    broker: &'a Broker,
    call: &Call,
    operation: Operation,
) -> Result<&'a Authorizer, Refusal> {
    broker.authorize(call, operation, Resource::Cluster).map_err(Refusal::denied)?;
    broker.authorizer.as_deref().ok_or_else(|| Refusal {
        code: ErrorCode::SecurityDisabled,
        message: "No Authorizer is configured on the broker".into(),
    })
}

async fn describe_acls(
    broker: &Broker,
    call: &Call,
    request: DescribeAclsRequest,
) -> DescribeAclsResponse {
    let found = authorizer(broker, call, Operation::Describe)
        .and_then(|authorizer| Ok(authorizer.select(&Filter::try_from(&request)?)));
    let (error_code, error_message) = Refusal::fields(&found);
    let mut found = found.unwrap_or_default();
    // An older client may reject the whole answer for a type of resource that it does not know.
    found.retain(|pattern, _| call.version >= 3 || pattern.resource_type != ResourceType::User);
    DescribeAclsResponse::default()
        .with_error_code(error_code)
        .with_error_message(error_message)
        .with_resources(wire::descriptions(&found))
}

async fn create_acls(
    broker: &Broker,
    call: &Call,
    request: CreateAclsRequest,
) -> CreateAclsResponse {
    let authorizer = authorizer(broker, call, Operation::Alter);
    let mut acls = Acls::new();
    let admitted = request.creations.iter().map(|creation| {
        authorizer.clone()?;
        let (pattern, entry) = wire::read_creation(creation)?;
        acls.entry(pattern).or_default().insert(entry);
        Ok(())
    });
    let admitted: Vec<Result<(), Refusal>> = admitted.collect();
    let stored = async { Ok(authorizer?.add(&acls).await?) }.await;
    let results = admitted.into_iter().map(|admitted| {
        let (code, message) = Refusal::fields(&admitted.and(stored.clone()));
        AclCreationResult::default().with_error_code(code).with_error_message(message)
    });
    CreateAclsResponse::default().with_results(results.collect())
}

async fn delete_acls(
    broker: &Broker,
    call: &Call,
    request: DeleteAclsRequest,
) -> DeleteAclsResponse {
    let authorizer = authorizer(broker, call, Operation::Alter);
    let filters: Vec<Result<Filter, Refusal>> = (request.filters.iter())
        .map(|filter| authorizer.clone().and_then(|_| Ok(filter.try_into()?)))
        .collect();
    let valid = filters.iter().flatten().cloned().collect_vec();
    let mut removed: Result<_, Refusal> =
        async { Ok(authorizer?.remove(&valid).await?.into_iter()) }.await;
    let results = filters.into_iter().map(|filter| {
        let removed = filter.and_then(|_| Ok(removed.as_mut().map_err(|it| it.clone())?.next()));
        let (code, message) = Refusal::fields(&removed);
        DeleteAclsFilterResult::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_matching_acls(wire::deletions(&removed.ok().flatten().unwrap_or_default()))
    });
    DeleteAclsResponse::default().with_filter_results(results.collect())
}
