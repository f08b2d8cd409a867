//! DescribeCluster, by which zurau's tools also ask for the metrics, and UpdateFeatures.

use itertools::Itertools;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use kafka_protocol::messages::{
    DescribeClusterRequest, DescribeClusterResponse, UpdateFeaturesRequest, UpdateFeaturesResponse,
};
use zurau_client::admin::metrics::METRICS_TAG;
use zurau_wire::ids::BrokerId;
use zurau_wire::protocol::{ErrorCode, Wire, text};
use zurau_wire::security::acl::{Operation, Resource};

use super::metadata::{knows_cluster, operations};
use super::refusal::Refusal;
use crate::server::metrics::{Scope, scrape};
use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] = &[
    route!(DescribeClusterRequest => describe_cluster),
    route!(UpdateFeaturesRequest => update_features),
];

/// The types of endpoint. Only a KRaft cluster has controllers that clients can address.
const BROKERS: i8 = 1;
const CONTROLLERS: i8 = 2;
/// Error codes that `kafka-protocol` has no names for.
const MISMATCHED_ENDPOINT_TYPE: i16 = 114;
const UNSUPPORTED_ENDPOINT_TYPE: i16 = 115;

async fn describe_cluster(
    broker: &Broker,
    call: &Call,
    request: DescribeClusterRequest,
) -> DescribeClusterResponse {
    let mut response = DescribeClusterResponse::default();
    if request.unknown_tagged_fields.contains_key(&METRICS_TAG) {
        if let Err(denied) = broker.authorize(call, Operation::Describe, Resource::Cluster) {
            return response.with_error_code(denied.code());
        }
        let page = scrape(broker, Scope::Everything).await;
        return response.with_unknown_tagged_field(METRICS_TAG, page.into());
    }
    if request.endpoint_type != BROKERS {
        let code = match request.endpoint_type {
            CONTROLLERS => MISMATCHED_ENDPOINT_TYPE,
            _ => UNSUPPORTED_ENDPOINT_TYPE,
        };
        let message =
            format!("This is a broker, not an endpoint of type {}", request.endpoint_type);
        return response.with_error_code(code).with_error_message(Some(text(message)));
    }
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = operations(broker, call, Resource::Cluster);
    }
    knows_cluster(broker).await;

    let view = broker.metadata.view();
    let brokers = view.brokers.values().filter_map(|info| {
        let address = info.address(&call.listener)?;
        let broker = DescribeClusterBroker::default()
            .with_broker_id(info.id.wire())
            .with_host(text(&address.host))
            .with_port(address.port.into())
            .with_rack(info.rack.as_ref().map(text));
        Some(broker)
    });
    let controller = view.controller.filter(|&id| view.address(id, &call.listener).is_some());
    response
        .with_cluster_id(text(&broker.cluster_id))
        .with_controller_id(controller.unwrap_or(BrokerId::NONE).wire())
        .with_brokers(brokers.collect())
}

/// Features came with level 2.7, but no release defines one for ZooKeeper mode. So below
/// that level the request is refused, and from it on each of its updates.
async fn update_features(
    broker: &Broker,
    call: &Call,
    request: UpdateFeaturesRequest,
) -> UpdateFeaturesResponse {
    let refusal = match broker.authorize(call, Operation::Alter, Resource::Cluster) {
        Err(code) => Refusal::denied(code),
        Ok(()) if !broker.controller.is_active() => Refusal::not_controller(),
        Ok(()) if broker.settings.current().level().has_features() => {
            let results = request.feature_updates.into_iter().map(|it| it.feature).unique();
            let results = results.map(|feature| {
                UpdatableFeatureResult::default()
                    .with_feature(feature)
                    .with_error_code(ErrorCode::InvalidRequest.code())
                    .with_error_message(Some(text("ZooKeeper mode supports no such feature.")))
            });
            let response = UpdateFeaturesResponse::default().with_error_message(None);
            return response.with_results(results.collect());
        }
        Ok(()) => Refusal::invalid("Feature versioning system is disabled."),
    };
    let (code, message) = Refusal::fields::<()>(&Err(refusal));
    UpdateFeaturesResponse::default().with_error_code(code).with_error_message(message)
}
