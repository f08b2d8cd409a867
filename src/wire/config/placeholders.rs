//! Replaces `${PROVIDER:PATH:KEY}` from Kafka's config providers, and `${NAME}` from Java's `-D`.
//!
//! Only what the operator supplies on this machine is resolved. A setting that arrives through
//! AlterConfigs or ZooKeeper never is, or a client could have the broker read a file for it.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use regex::Regex;

use super::{ConfigError, Properties, java, keys, properties};

const PROVIDERS: &str = "config.providers";
const PACKAGE: &str = "org.apache.kafka.common.config.provider.";
static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\$\{([^}]*)\}").unwrap());

/// Whether a setting declares a provider.
pub(super) fn is_provider(name: &str) -> bool {
    name.starts_with(PROVIDERS)
}

/// The files that the placeholders of a value may be resolved from, whichever kind of provider each
/// one names.
pub(super) fn files_in(text: &str) -> impl Iterator<Item = PathBuf> {
    let references = PLACEHOLDER.captures_iter(text).filter_map(|found| {
        let (path, key) = found[1].split_once(':')?.1.split_once(':')?;
        Some([PathBuf::from(path), Path::new(path).join(key)])
    });
    references.flatten()
}

/// Resolves every setting for which `is_used` holds, and drops those that declare the providers.
/// A value that has been put in is not searched again, so it may itself contain `${`.
pub fn resolve(
    settings: Properties,
    is_used: impl Fn(&str) -> bool,
) -> Result<Properties, ConfigError> {
    let (providers, mut settings): (Properties, Properties) =
        settings.into_iter().partition(|(name, _)| is_provider(name));
    for (name, text) in settings.iter_mut().filter(|(name, _)| is_used(name)) {
        // In these rules `${NAME}` is a group of a regular expression.
        let has_groups = name.ends_with(keys::SSL_PRINCIPAL_MAPPING_RULES.name);
        *text = replace(text, name, |inside| match inside.split_once(':') {
            Some((provider, reference)) => Provider::declared(provider, &providers)?.get(reference),
            None if has_groups => Ok(format!("${{{inside}}}")),
            None => system_property(inside),
        })?;
    }
    Ok(settings)
}

/// Resolves a value of a JAAS file, where Java knows only system properties. `place` is for errors.
pub fn resolve_system_properties(text: &str, place: &str) -> Result<String, ConfigError> {
    replace(text, place, system_property)
}

fn replace(
    text: &str,
    place: &str,
    look_up: impl Fn(&str) -> Result<String, String>,
) -> Result<String, ConfigError> {
    let (mut resolved, mut end) = (String::new(), 0);
    for found in PLACEHOLDER.captures_iter(text) {
        let whole = found.get_match();
        resolved += &text[end..whole.start()];
        resolved += &look_up(&found[1]).map_err(|cause| ConfigError::Unresolved {
            placeholder: whole.as_str().to_owned(),
            place: place.to_owned(),
            cause,
        })?;
        end = whole.end();
    }
    Ok(resolved + &text[end..])
}

fn system_property(name: &str) -> Result<String, String> {
    java::system_property(name).ok_or_else(|| format!("KAFKA_OPTS has no -D{name}=VALUE"))
}

/// One entry of `config.providers`.
struct Provider<'a> {
    name: &'a str,
    declarations: &'a Properties,
}

impl<'a> Provider<'a> {
    fn declared(name: &'a str, declarations: &'a Properties) -> Result<Self, String> {
        let mut listed = declarations.get(PROVIDERS).into_iter().flat_map(|list| list.split(','));
        if listed.any(|entry| entry.trim() == name) {
            Ok(Self { name, declarations })
        } else {
            Err(format!("{PROVIDERS} does not list {name}"))
        }
    }

    fn setting(&self, suffix: &str) -> Option<&'a str> {
        self.declarations.get(&format!("{PROVIDERS}.{}.{suffix}", self.name)).map(String::as_str)
    }

    /// `reference` is `PATH:KEY`, or a key alone.
    fn get(&self, reference: &str) -> Result<String, String> {
        let (path, key) = reference.split_once(':').unwrap_or(("", reference));
        match self.setting("class").and_then(|class| class.strip_prefix(PACKAGE)) {
            Some("FileConfigProvider") => {
                let file = properties::read(&self.allowed(Path::new(path))?);
                let value = file.map_err(|error| error.to_string())?.remove(key);
                value.ok_or_else(|| format!("{path} has no {key}"))
            }
            Some("DirectoryConfigProvider") if !key.contains('/') => {
                let file = self.allowed(&Path::new(path).join(key))?;
                fs::read_to_string(&file).map_err(|error| format!("{}: {error}", file.display()))
            }
            Some("DirectoryConfigProvider") => Err(format!("{key} is not the name of a file")),
            Some("EnvVarConfigProvider") => self.variable(key),
            _ => Err(format!(
                "{PROVIDERS}.{}.class must be {PACKAGE}FileConfigProvider, or the \
                 DirectoryConfigProvider or EnvVarConfigProvider of that package",
                self.name
            )),
        }
    }

    fn allowed(&self, path: &Path) -> Result<PathBuf, String> {
        let real =
            fs::canonicalize(path).map_err(|error| format!("{}: {error}", path.display()))?;
        let holds_it =
            |root: &str| fs::canonicalize(root.trim()).is_ok_and(|it| real.starts_with(it));
        match self.setting("param.allowed.paths").filter(|roots| !roots.is_empty()) {
            Some(roots) if !roots.split(',').any(holds_it) => {
                Err(format!("{} is outside the provider's allowed.paths", path.display()))
            }
            _ => Ok(real),
        }
    }

    fn variable(&self, name: &str) -> Result<String, String> {
        let pattern = self.setting("param.allowlist.pattern").unwrap_or(".*");
        let allowed = Regex::new(&format!("^(?:{pattern})$"))
            .map_err(|_| "the provider's allowlist.pattern is no regular expression")?;
        if !allowed.is_match(name) {
            return Err(format!("{name} does not match the provider's allowlist.pattern"));
        }
        // The error would show a value that is not UTF-8, which may be a secret.
        env::var(name).map_err(|_| format!("the variable {name} is not set, or is not UTF-8 text"))
    }
}
