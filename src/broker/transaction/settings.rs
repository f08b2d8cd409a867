//! The settings that bear on the transactions in a coordinator's care.

use std::time::Duration;

use zurau_wire::config::{Settings, keys};

#[derive(Clone, Debug)]
pub struct TransactionSettings {
    pub timeout_check_interval: Duration,
    pub id_expiration_ms: i64,
    pub expiration_check_interval: Duration,
}

impl TransactionSettings {
    pub fn new(settings: &Settings) -> Self {
        Self {
            timeout_check_interval: settings
                .millis(keys::TRANSACTION_ABORT_TIMED_OUT_TRANSACTION_CLEANUP_INTERVAL_MS),
            id_expiration_ms: settings.get(keys::TRANSACTIONAL_ID_EXPIRATION_MS).into(),
            expiration_check_interval: settings
                .millis(keys::TRANSACTION_REMOVE_EXPIRED_TRANSACTION_CLEANUP_INTERVAL_MS),
        }
    }
}
