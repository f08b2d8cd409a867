//! Settings from `KAFKA_*` variables, named as the common container images of Kafka name them.

use std::ffi::OsString;

use itertools::Itertools;

use super::{ConfigError, Properties, keys};

/// What scripts and images use for themselves, besides every name that ends in `_OPTS`.
const NO_SETTINGS: [&str; 5] = ["HOME", "VERSION", "DEBUG", "LOG", "OPTS"];
/// The beginnings of more such names. Kubernetes sets the last two for a service named `kafka`.
const NO_SETTINGS_UNDER: [&str; 5] = ["JMX_", "LOG4J_", "TOOLS_LOG4J_", "SERVICE_", "PORT_"];

/// Where the data goes if nothing else says. The image sets it to its volume.
const DEFAULT_LOG_DIRS: &str = "ZURAU_DEFAULT_LOG_DIRS";

/// The settings that `variables` lay over `file`, which includes the command line's overrides.
pub fn settings(
    variables: impl IntoIterator<Item = (OsString, OsString)>,
    file: &Properties,
) -> Result<Properties, ConfigError> {
    let (mut settings, mut preferred) = (Properties::new(), Properties::new());
    let mut default_log_dirs = None;
    for (variable, value) in variables {
        let variable = variable.to_string_lossy();
        if variable == DEFAULT_LOG_DIRS {
            default_log_dirs = value.to_str().map(str::to_owned);
        }
        let Some(name) = variable.strip_prefix("KAFKA_").filter(|name| is_setting(name)) else {
            continue;
        };
        let value = value.to_str().ok_or_else(|| ConfigError::Variable(variable.to_string()))?;
        // Kubernetes sets such variables for a service too.
        if name == "PORT" && value.starts_with("tcp://") {
            continue;
        }
        match name.strip_prefix("CFG_") {
            Some(name) => preferred.insert(dotted(name), value.to_owned()),
            None => settings.insert(dotted(name), value.to_owned()),
        };
    }
    settings.extend(preferred);
    if let Some(advertised) = settings.get(keys::ADVERTISED_LISTENERS.name)
        && !file.contains_key(keys::LISTENERS.name)
    {
        let listeners = advertised.split(',').map(on_every_interface).join(",");
        settings.entry(keys::LISTENERS.name.to_owned()).or_insert(listeners);
    }
    let is_set = |name| settings.contains_key(name) || file.contains_key(name);
    if !is_set(keys::LOG_DIRS.name) && !is_set(keys::LOG_DIR.name) {
        settings.extend(default_log_dirs.map(|dirs| (keys::LOG_DIRS.name.to_owned(), dirs)));
    }
    Ok(settings)
}

fn is_setting(name: &str) -> bool {
    !(name.is_empty()
        || name.ends_with("_OPTS")
        || NO_SETTINGS.contains(&name)
        || NO_SETTINGS_UNDER.iter().any(|family| name.starts_with(family)))
}

fn dotted(name: &str) -> String {
    name.to_lowercase().replace("___", "-").split("__").map(|run| run.replace('_', ".")).join("_")
}

/// Takes the host out of `NAME://HOST:PORT`. Anything else stays, for the parser to refuse.
fn on_every_interface(endpoint: &str) -> String {
    let parts = endpoint.split_once("://").zip(endpoint.rsplit_once(':'));
    parts.map_or(endpoint.to_owned(), |((name, _), (_, port))| format!("{name}://:{port}"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;
    use crate::config::properties::pair;

    fn over(file: &str, variables: &str) -> String {
        let pairs = |text: &str| text.split_whitespace().map(|it| pair(it).unwrap()).collect_vec();
        let variables = pairs(variables).into_iter().map(|(name, it)| (name.into(), it.into()));
        let found = settings(variables, &pairs(file).into_iter().collect()).unwrap();
        found.iter().map(|(name, value)| format!("{name}={value}")).join(" ")
    }

    #[test]
    fn underscores_stand_for_dots_and_doubled_or_tripled_for_themselves_and_dashes() {
        assert_eq!(
            over("", "KAFKA_LISTENER_NAME_SASL__SSL_SCRAM___SHA___256_SASL_JAAS_CONFIG=A_b=c"),
            "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config=A_b=c"
        );
        assert_eq!(over("", "KAFKA_CFG_LOG_DIRS=/a KAFKA_LOG_DIRS=/b"), "log.dirs=/a");
    }

    #[test]
    fn the_variables_of_scripts_and_of_kubernetes_are_no_settings() {
        let others = "PATH=/bin KAFKA_HOME=/k KAFKA_OPTS=-Da KAFKA_HEAP_OPTS=-Xmx1g KAFKA_=x \
                      KAFKA_JMX_PORT=1 KAFKA_LOG4J_LOGGERS=a KAFKA_SERVICE_HOST=h \
                      KAFKA_PORT=tcp://h:1 KAFKA_PORT_9092_TCP_ADDR=h";
        assert_eq!(over("", others), "");
        assert_eq!(over("", "KAFKA_PORT=1 KAFKA_LOG_DIR=/d"), "log.dir=/d port=1");
    }

    #[test]
    fn listeners_follow_the_advertised_ones_unless_they_are_given() {
        let advertised = "KAFKA_ADVERTISED_LISTENERS=A://h:1,B://[::1]:2";
        assert!(over("", advertised).ends_with(" listeners=A://:1,B://:2"));
        assert!(!over("listeners=A://:3", advertised).contains(" listeners"));
        assert!(over("", &format!("{advertised} KAFKA_LISTENERS=A://:3")).ends_with("=A://:3"));
    }

    #[test]
    fn the_default_log_dirs_yield_to_any_other() {
        let default = "ZURAU_DEFAULT_LOG_DIRS=/data";
        assert_eq!(over("", default), "log.dirs=/data");
        assert_eq!(over("log.dirs=/a", default), "");
        assert_eq!(over("log.dir=/a", default), "");
        assert_eq!(over("", &format!("{default} KAFKA_LOG_DIR=/a")), "log.dir=/a");
    }

    #[test]
    fn a_setting_that_is_not_text_is_refused_by_its_name() {
        let read = |name: &str| {
            settings([(name.into(), OsString::from_vec(vec![0xff]))], &Properties::new())
        };
        assert_eq!(read("KAFKA_LOG_DIRS"), Err(ConfigError::Variable("KAFKA_LOG_DIRS".into())));
        assert_eq!(read("OTHER"), Ok(Properties::new()));
    }
}
