//! Settings that hold for one listener, or for one SASL mechanism on it.

use super::{ConfigError, Properties, Settings, keys};

const PREFIX: &str = "listener.name.";

/// The value of a password setting. It cannot be printed by accident.
pub struct Secret(pub String);

impl Settings {
    /// The file's names and values as they were given, unknown names included.
    pub fn file(&self) -> &Properties {
        &self.file
    }

    /// These settings, with each `listener.name.LISTENER.NAME` in place of `NAME`.
    pub fn for_listener(&self, listener: &str) -> Result<Self, ConfigError> {
        Self::new(overridden(self.file.clone(), &format!("{PREFIX}{listener}.")))
    }

    /// Likewise with each `listener.name.LISTENER.MECHANISM.NAME`. As in Kafka, a broker takes
    /// `sasl.jaas.config` only in that form.
    pub fn for_mechanism(&self, listener: &str, mechanism: &str) -> Result<Self, ConfigError> {
        let mut file = self.for_listener(listener)?.file;
        file.remove(keys::SASL_JAAS_CONFIG.name);
        Self::new(overridden(file, &format!("{PREFIX}{listener}.{mechanism}.")))
    }

    /// `listener.name.LISTENER.max.connections`, which holds in addition to `max.connections`.
    pub fn max_connections_on(&self, listener: &str) -> Option<usize> {
        let mut entries = self.layers().into_iter().flat_map(|(_, layer)| layer);
        let is_its =
            |name| limited_listener(name).is_some_and(|it| it.eq_ignore_ascii_case(listener));
        entries.find(|(name, _)| is_its(name))?.1.trim().parse().ok()
    }
}

fn overridden(mut file: Properties, prefix: &str) -> Properties {
    let prefix = prefix.to_lowercase();
    let own: Vec<(String, String)> = (file.iter())
        .filter_map(|(name, text)| {
            Some((name.to_lowercase().strip_prefix(&prefix)?.into(), text.clone()))
        })
        .collect();
    file.extend(own);
    file
}

/// The listener in a name of the form `listener.name.LISTENER.max.connections`.
pub(super) fn limited_listener(name: &str) -> Option<&str> {
    name.strip_prefix(PREFIX)?.strip_suffix(keys::MAX_CONNECTIONS.name)?.strip_suffix('.')
}

/// The name without its listener and mechanism, if it has such a prefix. Only security settings,
/// `max.connections` and `num.network.threads` may have one.
pub(super) fn without_listener(name: &str) -> Result<Option<&str>, ConfigError> {
    let Some(prefixed) = name.strip_prefix(PREFIX) else { return Ok(None) };
    if limited_listener(name).is_some() {
        return Ok(Some(keys::MAX_CONNECTIONS.name));
    }
    let families =
        ["ssl.", "sasl.", "connections.max.reauth.", "principal.builder.", "num.network.threads"];
    let mut rests = prefixed.match_indices('.').take(2).map(|(dot, _)| &prefixed[dot + 1..]);
    let plain = rests.find(|rest| families.iter().any(|family| rest.starts_with(family)));
    plain.map(Some).ok_or_else(|| {
        let lack = "has only TLS, SASL and max.connections settings for a single listener";
        ConfigError::Refused { name: name.to_owned(), lack }
    })
}
