//! Security settings that hold for one listener, or for one SASL mechanism on it.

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

/// The name without its listener and mechanism, if it has such a prefix. Only security settings
/// may have one.
pub(super) fn without_listener(name: &str) -> Result<Option<&str>, ConfigError> {
    let Some(prefixed) = name.strip_prefix(PREFIX) else { return Ok(None) };
    let families = ["ssl.", "sasl.", "connections.max.reauth.", "principal.builder."];
    let mut rests = prefixed.match_indices('.').take(2).map(|(dot, _)| &prefixed[dot + 1..]);
    let plain = rests.find(|rest| families.iter().any(|family| rest.starts_with(family)));
    plain.map(Some).ok_or_else(|| {
        let lack = "has only TLS and SASL settings for a single listener";
        ConfigError::Refused { name: name.to_owned(), lack }
    })
}
