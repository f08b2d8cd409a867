//! Turns a call through a link named after one of Kafka's scripts into a call of `zurau`.

use std::ffi::OsString;
use std::path::Path;

/// Rewrites `kafka-topics.sh ARGS` as `zurau topics ARGS`. Other calls stay as they are.
pub fn as_zurau(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let script = arguments.first().and_then(|program| Path::new(program).file_name()?.to_str());
    let Some(name) = script.and_then(|name| name.trim_end_matches(".sh").strip_prefix("kafka-"))
    else {
        if script.is_some_and(|name| name.trim_end_matches(".sh") == "zookeeper-shell") {
            arguments.splice(..1, ["zurau".into(), "zookeeper-shell".into()]);
        }
        return arguments;
    };
    let (tool, replaced) = match (name, arguments.get(1).and_then(|class| class.to_str())) {
        ("server-start", _) => ("server", 1),
        ("run-class", Some("kafka.tools.GetOffsetShell")) => ("get-offsets", 2),
        ("run-class", Some("kafka.tools.DumpLogSegments")) => ("dump-log", 2),
        ("run-class", Some(class)) => (class, 2),
        _ => (name, 1),
    };
    let command = ["zurau".into(), tool.into()];
    arguments.splice(..replaced, command);
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_the_tool_that_it_is_named_after() {
        for (call, meant) in [
            ("/opt/bin/kafka-topics.sh --list", "zurau topics --list"),
            ("kafka-console-consumer --topic t", "zurau console-consumer --topic t"),
            ("kafka-server-start.sh a.properties", "zurau server a.properties"),
            ("kafka-run-class.sh kafka.tools.GetOffsetShell -h", "zurau get-offsets -h"),
            ("zookeeper-shell.sh zk:2181 ls /", "zurau zookeeper-shell zk:2181 ls /"),
            ("/opt/kafka-2.4.1/zurau topics", "/opt/kafka-2.4.1/zurau topics"),
        ] {
            let words = |line: &str| line.split(' ').map(OsString::from).collect::<Vec<_>>();
            assert_eq!(as_zurau(words(call)), words(meant));
        }
    }
}
