//! A broker's `server.properties` with its overrides, which a running broker can read again.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::definition::Update;
use super::settings::find;
use super::{ConfigError, Properties, Settings, keys, placeholders, properties, table};

pub struct SettingsFile {
    path: PathBuf,
    overrides: Vec<String>,
    /// The file under its overrides, with the placeholders still in it.
    given: Properties,
}

impl SettingsFile {
    /// Each override is `name=value`.
    pub fn read(path: &Path, overrides: &[String]) -> Result<Self, ConfigError> {
        let mut given = properties::read(path)?;
        let pairs = overrides.iter().map(|text| properties::pair(text)).try_collect()?;
        check_overrides(&given, &pairs)?;
        given.extend(pairs);
        Ok(Self { path: path.to_owned(), overrides: overrides.to_vec(), given })
    }

    /// Like [`Self::settings`], and logs the names that are ignored.
    pub fn load(&self) -> Result<Settings, ConfigError> {
        for (name, text) in self.given.iter().filter(|(name, _)| !placeholders::is_provider(name)) {
            match find(name) {
                Ok(setting) if setting.update == Update::DynamicOnly => {
                    tracing::warn!("Ignoring {name}, which can be set only with `zurau configs`");
                }
                Ok(setting) if setting.name.ends_with(".reporters") && !text.is_empty() => {
                    tracing::warn!("Ignoring {name}; zurau.http.listener serves the metrics");
                }
                Err(unknown @ ConfigError::UnknownBrokerSetting { .. }) => {
                    tracing::warn!("{unknown}; it is ignored");
                }
                _ => {}
            }
        }
        let settings = self.settings()?;
        for (name, reason) in settings.without_effect() {
            tracing::warn!("{name} has no effect, because zurau {reason}");
        }
        Ok(settings)
    }

    /// The settings, with what the placeholders stand for now.
    pub fn settings(&self) -> Result<Settings, ConfigError> {
        let file = placeholders::resolve(self.given.clone(), |name| find(name).is_ok())?;
        let settings = Settings::new(file)?;
        if settings.get(keys::ZOOKEEPER_CONNECT).is_empty() {
            return Err(ConfigError::Missing(keys::ZOOKEEPER_CONNECT.name));
        }
        Ok(settings)
    }

    /// Takes the file's present text, unless no broker could start with it. What came from a pipe
    /// or from a file that is gone stays as it was.
    pub fn read_again(&mut self) -> Result<(), ConfigError> {
        if self.path.is_file() {
            let newer = Self::read(&self.path, &self.overrides)?;
            newer.settings()?;
            *self = newer;
        }
        Ok(())
    }

    /// This file, and those from which its placeholders may be resolved.
    pub fn sources(&self) -> Vec<PathBuf> {
        let providers = self.given.values().flat_map(|text| placeholders::files_in(text));
        providers.chain([self.path.clone()]).collect()
    }
}

/// Refuses an override that would have no effect, because the file sets the same thing under a
/// name that takes precedence.
fn check_overrides(file: &Properties, overrides: &Properties) -> Result<(), ConfigError> {
    let units = table::TOPIC_SETTINGS
        .iter()
        .flat_map(|setting| setting.inherits.iter().map(|&(name, _)| name).array_combinations());
    let addresses = [
        [keys::LISTENERS.name, keys::HOST_NAME.name],
        [keys::LISTENERS.name, keys::PORT.name],
        [keys::ADVERTISED_LISTENERS.name, keys::ADVERTISED_HOST_NAME.name],
        [keys::ADVERTISED_LISTENERS.name, keys::ADVERTISED_PORT.name],
    ];
    let ignored = units.chain(addresses).find(|&[winner, loser]| {
        overrides.get(loser).is_some_and(|text| file.get(loser) != Some(text))
            && !overrides.contains_key(winner)
            && file.get(winner).is_some_and(|text| !text.is_empty())
    });
    match ignored {
        Some([winner, loser]) => Err(ConfigError::Conflict(format!(
            "Overriding {loser} has no effect, because the file sets {winner}; override that instead"
        ))),
        None => Ok(()),
    }
}
