//! The settings that bear on transactions.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct TransactionSettings {
    pub max_timeout_ms: i32,
    pub timeout_check_interval: Duration,
    pub id_expiration_ms: i64,
    pub expiration_check_interval: Duration,
}
