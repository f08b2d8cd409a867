//! Producer ids and transactions.

use crate::server::routes::Route;

pub const ROUTES: &[Route] = &[];
