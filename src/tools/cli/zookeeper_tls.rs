//! The flag `--zk-tls-config-file`, which every tool that can reach ZooKeeper has.

use std::path::PathBuf;

use clap::{Arg, ArgMatches, Command, value_parser};
use zurau_wire::config::{placeholders, properties};
use zurau_wire::security::zookeeper::TOOL_TLS_SETTINGS;

const FLAG: &str = "zk-tls-config-file";
/// The ids of the arguments by which tools are pointed at ZooKeeper.
const ADDRESSES: [&str; 3] = ["zookeeper", "authorizer_properties", "connect"];

pub fn add_flag(tool: Command) -> Command {
    let has_address = tool.get_arguments().any(|it| ADDRESSES.contains(&it.get_id().as_str()));
    // The demo's brokers would not get these settings.
    if !has_address || tool.get_name() == "demo" {
        return tool;
    }
    let flag = Arg::new(FLAG).long(FLAG).value_name("FILE").value_parser(value_parser!(PathBuf));
    tool.arg(flag.help("The zookeeper.ssl.* settings for reaching ZooKeeper under TLS"))
}

/// Reads the file, if the command line names one, for every session that this process opens.
pub fn apply(matches: &ArgMatches) -> anyhow::Result<()> {
    let file = matches.subcommand().and_then(|(_, tool)| tool.try_get_one::<PathBuf>(FLAG).ok()?);
    if let Some(file) = file {
        let is_read = |name: &str| name.starts_with("zookeeper.");
        let settings = placeholders::resolve(properties::read(file)?, is_read)?;
        TOOL_TLS_SETTINGS.get_or_init(|| settings);
    }
    Ok(())
}
