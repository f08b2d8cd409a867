//! DescribeUserScramCredentials and AlterUserScramCredentials.
//!
//! A change is written to ZooKeeper. Every broker, this one too, applies it from there. No answer
//! holds a salt or a key.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use itertools::Itertools;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response as altered;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};
use zurau_wire::config::Properties;
use zurau_wire::protocol::{ErrorCode, text};
use zurau_wire::security::acl::{Operation, Resource};
use zurau_wire::security::sasl::{Credential, Hash};
use zurau_zk::{ConfigEntity, QuotaName};

use super::refusal::Refusal;
use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] = &[
    route!(DescribeUserScramCredentialsRequest => describe_credentials),
    route!(AlterUserScramCredentialsRequest => alter_credentials),
];

/// Kafka's range for this API, which is narrower than what a stored credential may have.
const ITERATIONS: RangeInclusive<u32> = 4096..=16_384;

fn refusal(code: ErrorCode, message: impl Into<String>) -> Refusal {
    Refusal { code, message: message.into() }
}

fn entity(user: &str) -> ConfigEntity {
    ConfigEntity::User(QuotaName::new(Some(user)))
}

async fn describe_credentials(
    broker: &Broker,
    call: &Call,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let named = request.users.iter().flatten().map(|user| user.name.as_str()).collect_vec();
    let results = describe(broker, call, &named).await;
    let (code, message) = Refusal::fields(&results);
    let results = results.unwrap_or_else(|refusal| {
        named.iter().map(|user| description(user, Err(refusal.clone()))).collect()
    });
    DescribeUserScramCredentialsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_results(results)
}

/// The named users in the order of the request, or else all that have a credential, sorted.
async fn describe(
    broker: &Broker,
    call: &Call,
    named: &[&str],
) -> Result<Vec<DescribeUserScramCredentialsResult>, Refusal> {
    broker.authorize(call, Operation::Describe, Resource::Cluster).map_err(Refusal::denied)?;
    // The change that a client asks about may have gone through another server of the ensemble.
    broker.zookeeper.catch_up().await?;
    if named.is_empty() {
        let mut users = broker.zookeeper.config_entities().await?;
        users.retain(|entity| matches!(entity, ConfigEntity::User(_)));
        let stored = broker.zookeeper.configs(&users).await?;
        let results = stored.iter().filter_map(|(entity, settings)| {
            let ConfigEntity::User(user) = entity else { return None };
            Some(description(user.named()?, credentials(settings)?))
        });
        return Ok(results.collect());
    }
    let users = named.iter().unique().map(|user| entity(user)).filter(ConfigEntity::is_storable);
    let stored = broker.zookeeper.configs(&users.collect_vec()).await?;
    let mentions = named.iter().counts();
    let results = named.iter().unique().map(|user| {
        let found = stored.get(&entity(user)).and_then(credentials);
        let found = match found {
            _ if mentions[&user] > 1 && !user.is_empty() => {
                Err(refusal(ErrorCode::DuplicateResource, "The request names this user twice"))
            }
            Some(found) => found,
            None => Err(refusal(ErrorCode::ResourceNotFound, "This user has no SCRAM credential")),
        };
        description(user, found)
    });
    Ok(results.collect())
}

/// `None` if a user's settings hold no credential.
fn credentials(settings: &Properties) -> Option<Result<Vec<CredentialInfo>, Refusal>> {
    let stored = Hash::ALL.into_iter().filter_map(|hash| Some((hash, settings.get(hash.name())?)));
    let mut described = stored
        .map(|(hash, text)| {
            let credential = Credential::parse(hash, text).ok_or_else(|| {
                let message = format!("The stored {} credential is malformed", hash.name());
                refusal(ErrorCode::UnknownServerError, message)
            })?;
            let iterations = credential.iterations().try_into().unwrap_or(i32::MAX);
            Ok(CredentialInfo::default().with_mechanism(hash as i8).with_iterations(iterations))
        })
        .peekable();
    described.peek()?;
    Some(described.collect())
}

fn description(
    user: &str,
    found: Result<Vec<CredentialInfo>, Refusal>,
) -> DescribeUserScramCredentialsResult {
    let (code, message) = Refusal::fields(&found);
    DescribeUserScramCredentialsResult::default()
        .with_user(text(user))
        .with_error_code(code)
        .with_error_message(message)
        .with_credential_infos(found.unwrap_or_default())
}

/// A mechanism's code, and its new credential, or `None` to delete the one that it has.
type Change<'a> = (i8, Option<&'a ScramCredentialUpsertion>);

async fn alter_credentials(
    broker: &Broker,
    call: &Call,
    request: AlterUserScramCredentialsRequest,
) -> AlterUserScramCredentialsResponse {
    let allowed = match broker.controller.is_active() {
        true => {
            broker.authorize(call, Operation::Alter, Resource::Cluster).map_err(Refusal::denied)
        }
        false => Err(Refusal::not_controller()),
    };
    let mut by_user: BTreeMap<&str, Vec<Change>> = BTreeMap::new();
    for deletion in &request.deletions {
        by_user.entry(&deletion.name).or_default().push((deletion.mechanism, None));
    }
    for upsertion in &request.upsertions {
        by_user.entry(&upsertion.name).or_default().push((upsertion.mechanism, Some(upsertion)));
    }
    let mut results = Vec::new();
    for (user, changes) in &by_user {
        let result = match &allowed {
            Ok(()) => alter(broker, user, changes).await,
            Err(refusal) => Err(refusal.clone()),
        };
        let (code, message) = Refusal::fields(&result);
        let result = altered::AlterUserScramCredentialsResult::default().with_user(text(*user));
        results.push(result.with_error_code(code).with_error_message(message));
    }
    AlterUserScramCredentialsResponse::default().with_results(results)
}

/// Makes all of one user's changes or none.
async fn alter(broker: &Broker, user: &str, changes: &[Change<'_>]) -> Result<(), Refusal> {
    let entity = entity(user);
    if !entity.is_storable() {
        return Err(unacceptable("A user's name cannot be empty, '.' or '..'"));
    }
    let mut checked = Vec::new();
    for &(mechanism, upsertion) in changes {
        let hash = Hash::from_code(mechanism).ok_or_else(|| {
            refusal(ErrorCode::UnsupportedSaslMechanism, "Unknown SCRAM mechanism")
        })?;
        checked.push((hash.name(), upsertion.map(|it| credential(hash, it)).transpose()?));
    }
    if !checked.iter().map(|(name, _)| name).all_unique() {
        let message = "The request changes one of this user's credentials twice";
        return Err(refusal(ErrorCode::DuplicateResource, message));
    }
    let edit = broker.zookeeper.edit_config(&entity, |stored| {
        for &(name, ref credential) in &checked {
            if let Some(credential) = credential {
                stored.insert(name.to_owned(), credential.to_string());
            } else if stored.remove(name).is_none() {
                let message = format!("This user has no {name} credential to delete");
                return Err(refusal(ErrorCode::ResourceNotFound, message));
            }
        }
        Ok(())
    });
    edit.await?
}

fn credential(hash: Hash, asked: &ScramCredentialUpsertion) -> Result<Credential, Refusal> {
    let (least, most) = ITERATIONS.into_inner();
    let iterations = u32::try_from(asked.iterations).ok().filter(|it| ITERATIONS.contains(it));
    let iterations = iterations
        .ok_or_else(|| unacceptable(format!("SCRAM iterations must be from {least} to {most}")))?;
    // With another length no password would ever match.
    if asked.salted_password.len() != hash.size() {
        let (name, size) = (hash.name(), hash.size());
        return Err(unacceptable(format!("A salted password of {name} has {size} bytes")));
    }
    Ok(Credential::from_salted(hash, &asked.salted_password, asked.salt.to_vec(), iterations).0)
}

fn unacceptable(message: impl Into<String>) -> Refusal {
    refusal(ErrorCode::UnacceptableCredential, message)
}
