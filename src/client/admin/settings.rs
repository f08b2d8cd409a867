//! The admin client's calls for quotas, SCRAM credentials and features, which Kafka 2.4.1 lacks,
//! and for the settings of many topics.

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_user_scram_credentials_request::UserName;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterUserScramCredentialsRequest, ApiVersionsRequest,
    ApiVersionsResponse, DescribeClientQuotasRequest, DescribeUserScramCredentialsRequest,
    UpdateFeaturesRequest,
};
use zurau_wire::config::Described;
use zurau_wire::config::quota::{self, ConfigEntity, Filter, Kind, QuotaName};
use zurau_wire::ids::TopicName;
use zurau_wire::protocol::{ErrorCode, Request, outcome, text};
use zurau_wire::security::sasl::{self, Hash};

use super::{Admin, ConfigResource, describe, entries};
use crate::cluster::ClusterError;

pub struct ScramPassword<'a> {
    pub password: &'a str,
    pub iterations: u32,
}

/// The direction of a change to a feature's level. The numbers are the protocol's.
#[derive(Clone, Copy)]
pub enum FeatureChange {
    Upgrade = 1,
    SafeDowngrade = 2,
    UnsafeDowngrade = 3,
}

impl Admin {
    /// Sends a request about the whole cluster, once, to where [`Self::broker_for`] sends those.
    async fn ask_about_cluster<R: Request>(
        &self,
        request: &R,
    ) -> Result<R::Response, ClusterError> {
        self.cluster.call(self.broker_for(&ConfigResource::Broker(None)).await?, request).await
    }

    /// As [`Self::topic_configs`], with each setting's synonyms.
    pub async fn topic_configs_with_synonyms(
        &self,
        topics: Vec<TopicName>,
    ) -> Result<BTreeMap<TopicName, Vec<Described>>, ClusterError> {
        let request = describe(topics.into_iter().map(ConfigResource::Topic));
        let response = self.ask_about_cluster(&request.with_include_synonyms(true)).await?;
        let present = (response.results.iter())
            .filter(|result| result.error_code != ErrorCode::UnknownTopicOrPartition.code())
            .filter_map(|result| Some((result.resource_name.parse().ok()?, result)));
        present.map(|(topic, result)| Ok((topic, entries(result)?))).collect()
    }

    pub async fn quotas(
        &self,
        filter: &Filter,
    ) -> Result<BTreeMap<ConfigEntity, BTreeMap<String, f64>>, ClusterError> {
        let components = filter.parts.iter().map(|(kind, wanted)| {
            let (match_type, name) = wanted.wire();
            let mut component = ComponentData::default().with_entity_type(text(kind.name()));
            component._match = name.map(text);
            component.with_match_type(match_type)
        });
        let request = DescribeClientQuotasRequest::default()
            .with_components(components.collect())
            .with_strict(filter.strict);
        let response = self.ask_about_cluster(&request).await?;
        ClusterError::check(response.error_code, &response.error_message)?;
        let entries = response.entries.iter().flatten().filter_map(|entry| {
            let parts = entry.entity.iter().map(|part| {
                Some((Kind::named(&part.entity_type)?, QuotaName::new(part.entity_name.as_deref())))
            });
            let values = entry.values.iter().map(|it| (it.key.to_string(), it.value));
            Some((quota::entity(parts.collect::<Option<_>>()?)?, values.collect()))
        });
        Ok(entries.collect())
    }

    /// Makes all of the changes or none. A value of `None` removes the quota.
    pub async fn change_quotas(
        &self,
        entity: &ConfigEntity,
        changes: &BTreeMap<&str, Option<f64>>,
    ) -> Result<(), ClusterError> {
        let parts = quota::parts(entity).into_iter().map(|(kind, name)| {
            let part = EntityData::default().with_entity_type(text(kind.name()));
            part.with_entity_name(name.named().map(text))
        });
        let ops = changes.iter().map(|(&name, value)| {
            let op = OpData::default().with_key(text(name)).with_remove(value.is_none());
            op.with_value(value.unwrap_or_default())
        });
        let entry = EntryData::default().with_entity(parts.collect()).with_ops(ops.collect());
        let request = AlterClientQuotasRequest::default().with_entries(vec![entry]);
        let response = self.ask_about_cluster(&request).await?;
        let mut results = response.entries.iter();
        results.try_for_each(|result| ClusterError::check(result.error_code, &result.error_message))
    }

    /// The iterations of each credential of one user, or of all. Users without any are left out.
    pub async fn credentials(
        &self,
        user: Option<&str>,
    ) -> Result<BTreeMap<String, Vec<(Hash, i32)>>, ClusterError> {
        let users = user.map(|user| UserName::default().with_name(text(user)));
        let request =
            DescribeUserScramCredentialsRequest::default().with_users(Some(Vec::from_iter(users)));
        let response = self.ask_about_cluster(&request).await?;
        ClusterError::check(response.error_code, &response.error_message)?;
        let found = (response.results.iter())
            .filter(|result| result.error_code != ErrorCode::ResourceNotFound.code());
        let described = found.map(|result| {
            ClusterError::check(result.error_code, &result.error_message)?;
            let credentials = (result.credential_infos.iter())
                .filter_map(|it| Some((Hash::from_code(it.mechanism)?, it.iterations)));
            Ok((result.user.to_string(), credentials.collect()))
        });
        described.collect()
    }

    /// Makes all of the changes or none. Each password is salted here, and is not sent.
    pub async fn change_credentials(
        &self,
        user: &str,
        added: &[(Hash, ScramPassword<'_>)],
        deleted: &[Hash],
    ) -> Result<(), ClusterError> {
        let upsertions = added.iter().map(|&(hash, ScramPassword { password, iterations })| {
            let salt = sasl::nonce().into_bytes();
            ScramCredentialUpsertion::default()
                .with_name(text(user))
                .with_mechanism(hash as i8)
                .with_iterations(iterations as i32)
                .with_salted_password(hash.salted(password, &salt, iterations).into())
                .with_salt(salt.into())
        });
        let deletions = deleted.iter().map(|&hash| {
            ScramCredentialDeletion::default().with_name(text(user)).with_mechanism(hash as i8)
        });
        let request = AlterUserScramCredentialsRequest::default()
            .with_upsertions(upsertions.collect())
            .with_deletions(deletions.collect());
        self.change_at_controller(&request, |response| {
            response.results.iter().map(|it| (it.error_code, &it.error_message)).collect()
        })
        .await
    }

    /// The APIs and features of the controller.
    pub async fn api_versions(&self) -> Result<ApiVersionsResponse, ClusterError> {
        let request = ApiVersionsRequest::default()
            .with_client_software_name(text("zurau"))
            .with_client_software_version(text(env!("CARGO_PKG_VERSION")));
        let response = self.ask_about_cluster(&request).await?;
        outcome(response.error_code)?;
        Ok(response)
    }

    /// Gives the reason for each feature whose level could not be changed.
    pub async fn update_features(
        &self,
        levels: &BTreeMap<String, i16>,
        change: FeatureChange,
        validate_only: bool,
    ) -> Result<BTreeMap<String, ClusterError>, ClusterError> {
        let updates = levels.iter().map(|(name, &level)| {
            let update = FeatureUpdateKey::default().with_feature(text(name));
            update.with_max_version_level(level).with_upgrade_type(change as i8)
        });
        let request = UpdateFeaturesRequest::default()
            .with_feature_updates(updates.collect())
            .with_validate_only(validate_only)
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self.ask_controller(&request, |response| vec![response.error_code]).await?;
        let failures = levels.keys().filter_map(|name| {
            let own = response.results.iter().find(|result| result.feature.as_str() == name);
            let result = ClusterError::check(response.error_code, &response.error_message).and(
                own.map_or(Ok(()), |own| ClusterError::check(own.error_code, &own.error_message)),
            );
            Some((name.clone(), result.err()?))
        });
        Ok(failures.collect())
    }
}
