//! Turns a call through a link named after one of Kafka's scripts into a call of `zurau`.

use std::ffi::OsString;
use std::path::Path;

/// Rewrites `kafka-topics.sh ARGS` as `zurau topics ARGS`. Other calls stay as they are.
pub fn as_zurau(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let script = arguments.first().and_then(|program| Path::new(program).file_name()?.to_str());
    let name = script.unwrap_or_default().trim_end_matches(".sh");
    let Some(name) = name.strip_prefix("kafka-").or(name.starts_with("zookeeper-").then_some(name))
    else {
        return arguments;
    };
    let command: &[&str] = match (name, arguments.get(1).and_then(|first| first.to_str())) {
        ("server-start", Some("-daemon")) => &["server", "--daemon"],
        ("server-start", _) => &["server"],
        ("zookeeper-server-start", Some("-daemon")) => &["zookeeper-server", "--daemon"],
        ("zookeeper-server-start", _) => &["zookeeper-server"],
        ("run-class", Some("kafka.tools.GetOffsetShell")) => &["get-offsets"],
        ("run-class", Some("kafka.tools.DumpLogSegments")) => &["dump-log"],
        ("run-class", Some(class)) => &[class],
        _ => &[name],
    };
    let takes_first = command.len() > 1 || name == "run-class";
    let replaced = if takes_first { arguments.len().min(2) } else { 1 };
    let command: Vec<OsString> = ["zurau"].iter().chain(command).map(OsString::from).collect();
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
            ("kafka-server-start.sh -daemon a", "zurau server --daemon a"),
            ("kafka-server-stop.sh", "zurau server-stop"),
            ("zookeeper-server-start.sh -daemon a", "zurau zookeeper-server --daemon a"),
            ("kafka-run-class.sh", "zurau run-class"),
            ("kafka-run-class.sh kafka.tools.GetOffsetShell -h", "zurau get-offsets -h"),
            ("zookeeper-shell.sh zk:2181 ls /", "zurau zookeeper-shell zk:2181 ls /"),
            ("/opt/kafka-2.4.1/zurau topics", "/opt/kafka-2.4.1/zurau topics"),
        ] {
            let words = |line: &str| line.split(' ').map(OsString::from).collect::<Vec<_>>();
            assert_eq!(as_zurau(words(call)), words(meant));
        }
    }
}
