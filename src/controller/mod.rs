//! Membership, the election of a controller, and what the controller decides.

pub mod placement;
pub mod topics;
