//! The request handlers, a file for each family of APIs.

mod acls;
pub mod configs;
pub mod control;
pub mod fetch;
pub mod groups;
mod log_dirs;
pub mod metadata;
mod offsets;
pub mod partitions;
pub mod produce;
mod refusal;
mod sasl;
mod tokens;
pub mod topics;
pub mod transactions;

use super::routes::Route;

pub const FAMILIES: &[&[Route]] = &[
    acls::ROUTES,
    configs::ROUTES,
    groups::ROUTES,
    log_dirs::ROUTES,
    metadata::ROUTES,
    offsets::ROUTES,
    control::ROUTES,
    partitions::ROUTES,
    sasl::ROUTES,
    tokens::ROUTES,
    topics::ROUTES,
    transactions::ROUTES,
];
