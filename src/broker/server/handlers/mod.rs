//! The request handlers, a file for each family of APIs, and the lookup of one by its API key.

mod acls;
mod cluster;
pub mod configs;
pub mod control;
mod credentials;
pub mod fetch;
mod for_brokers;
pub mod groups;
mod log_dirs;
pub mod metadata;
mod offsets;
pub mod partitions;
pub mod produce;
mod quotas;
mod refusal;
mod sasl;
mod sequence_gaps;
pub mod topics;
mod transaction_admin;
pub mod transactions;

use std::sync::LazyLock;

use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use zurau_wire::protocol::{Api, Request};

use super::routes::Route;

const FAMILIES: &[&[Route]] = &[
    acls::ROUTES,
    cluster::ROUTES,
    configs::ROUTES,
    credentials::ROUTES,
    quotas::ROUTES,
    for_brokers::ROUTES,
    groups::ROUTES,
    log_dirs::ROUTES,
    metadata::ROUTES,
    offsets::ROUTES,
    control::ROUTES,
    partitions::ROUTES,
    sasl::ROUTES,
    topics::ROUTES,
    transaction_admin::ROUTES,
    transactions::ROUTES,
];

static ROUTES: LazyLock<Vec<&Route>> = LazyLock::new(|| {
    let mut routes: Vec<&Route> = FAMILIES.iter().copied().flatten().collect();
    routes.sort_by_key(|route| route.key);
    routes
});

pub fn find(key: i16) -> Option<&'static Route> {
    ROUTES.binary_search_by_key(&key, |route| route.key).ok().map(|index| ROUTES[index])
}

/// Every API that is served. The connection itself serves Produce and Fetch.
pub fn served() -> impl Iterator<Item = &'static Api> {
    let routed = ROUTES.iter().map(|route| route.key);
    [ProduceRequest::KEY, FetchRequest::KEY].into_iter().chain(routed).filter_map(Api::by_key)
}
