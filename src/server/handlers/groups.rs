//! Consumer groups and their offsets.

use crate::server::routes::Route;

pub const ROUTES: &[Route] = &[];
