//! Listing, adding and removing ACLs, which any broker can do.

use kafka_protocol::messages::{CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::security::acl::{Acls, Filter, InvalidAcl, wire};

use super::Admin;
use crate::cluster::ClusterError;

impl Admin {
    pub async fn acls(&self, filter: &Filter) -> Result<Acls, ClusterError> {
        let request = DescribeAclsRequest::from(filter);
        let response = self.cluster.retry(|| self.cluster.call_any(&request)).await?;
        ClusterError::check(response.error_code, &response.error_message)?;
        let acls: Result<Acls, InvalidAcl> =
            response.resources.iter().map(wire::read_description).collect();
        acls.map_err(|reason| ClusterError::Refused {
            code: ErrorCode::UnknownServerError,
            message: Some(format!("The broker lists an ACL that is not valid: {reason}")),
        })
    }

    pub async fn add_acls(&self, acls: &Acls) -> Result<(), ClusterError> {
        let request = CreateAclsRequest::default().with_creations(wire::creations(acls));
        let response = self.cluster.retry(|| self.cluster.call_any(&request)).await?;
        (response.results.iter())
            .try_for_each(|result| ClusterError::check(result.error_code, &result.error_message))
    }

    pub async fn remove_acls(&self, filters: &[Filter]) -> Result<(), ClusterError> {
        let filters = filters.iter().map(Into::into).collect();
        let request = DeleteAclsRequest::default().with_filters(filters);
        let response = self.cluster.retry(|| self.cluster.call_any(&request)).await?;
        for result in &response.filter_results {
            ClusterError::check(result.error_code, &result.error_message)?;
            for acl in &result.matching_acls {
                ClusterError::check(acl.error_code, &acl.error_message)?;
            }
        }
        Ok(())
    }
}
