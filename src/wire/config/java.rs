//! The options that Java would get from the environment if Kafka's scripts started it.

use std::env;
use std::sync::LazyLock;

use regex::Regex;

/// The variables that `kafka-run-class.sh` puts on Java's command line, in its order.
const OF_SCRIPTS: [&str; 7] = [
    "KAFKA_HEAP_OPTS",
    "KAFKA_JVM_PERFORMANCE_OPTS",
    "KAFKA_GC_LOG_OPTS",
    "KAFKA_JMX_OPTS",
    "KAFKA_LOG4J_OPTS",
    "JAVA_DEBUG_OPTS",
    "KAFKA_OPTS",
];

/// The options that Kafka's scripts would pass to any Java program.
pub fn script_options() -> Vec<String> {
    let debugs = env::var_os("KAFKA_DEBUG").is_some_and(|value| !value.is_empty());
    let passed = OF_SCRIPTS.into_iter().filter(|&variable| debugs || variable != "JAVA_DEBUG_OPTS");
    passed.flat_map(split_by_shell).collect()
}

/// The value that `-DNAME=VALUE` gives a system property. As in Java, the last one counts.
pub fn system_property(name: &str) -> Option<String> {
    let options = [
        split_by_java("JAVA_TOOL_OPTIONS"),
        split_by_java("JDK_JAVA_OPTIONS"),
        script_options(),
        split_by_shell("EXTRA_ARGS"),
        split_by_java("_JAVA_OPTIONS"),
    ];
    options.iter().flatten().rev().find_map(|option| {
        let definition = option.strip_prefix("-D")?;
        let (defined, value) = definition.split_once('=').unwrap_or((definition, ""));
        (defined == name).then(|| value.to_owned())
    })
}

/// The scripts expand their variables unquoted, so a quote in one is an ordinary character.
fn split_by_shell(variable: &str) -> Vec<String> {
    env::var(variable).unwrap_or_default().split_ascii_whitespace().map(str::to_owned).collect()
}

/// In the variables that Java reads itself, quotes keep spaces inside an option.
fn split_by_java(variable: &str) -> Vec<String> {
    static OPTION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(?:"[^"]*"|'[^']*'|\S)+"#).unwrap());
    static QUOTED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""([^"]*)"|'([^']*)'"#).unwrap());
    let text = env::var(variable).unwrap_or_default();
    OPTION.find_iter(&text).map(|it| QUOTED.replace_all(it.as_str(), "$1$2").into_owned()).collect()
}
