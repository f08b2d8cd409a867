//! Keeps the tables in `docs/configuration.md` equal to the table of settings.

use std::path::Path;

use itertools::Itertools;

use super::Setting;
use super::definition::{Support, Update};
use super::documentation::{lack_of_effect, valid_values};
use super::table::{self, TOPIC_SETTINGS};
use crate::protocol::InterBrokerVersion;

const MARK: &str = "<!-- The rest is generated: ZURAU_UPDATE_DOCS=1 cargo test --lib manual -->\n";

#[test]
fn the_manual_lists_every_setting_as_the_table_has_it() {
    let path =
        Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).join("docs/configuration.md");
    let manual = std::fs::read_to_string(&path).unwrap();
    let (prose, written) = manual.split_once(MARK).unwrap();
    let generated = tables();
    if std::env::var_os("ZURAU_UPDATE_DOCS").is_some() {
        std::fs::write(&path, format!("{prose}{MARK}{generated}")).unwrap();
    } else {
        assert!(written == generated, "docs/configuration.md is out of date. {MARK}");
    }
}

fn tables() -> String {
    let brokers = || table::broker_settings().sorted_by_key(|setting| setting.name);
    let working = brokers().filter_map(|setting| {
        let changed = match (setting.support, setting.update) {
            (Support::NoMeaning(_) | Support::Refused(_), _) => return None,
            (Support::WorksAtStart, _) => "no, though Kafka can",
            (_, Update::ReadOnly) => "no",
            (_, Update::FileOnly) => "yes, in the file",
            (_, Update::PerListener) => "yes, for a listener or in the file",
            (_, Update::DynamicOnly) => "yes, and only so",
            (_, Update::PerBroker | Update::ClusterWide) => "yes",
        };
        Some(row(setting, changed))
    });
    let topics = TOPIC_SETTINGS.iter().map(|setting| {
        let inherited = setting.inherits.iter().map(|(name, _)| format!("`{name}`")).join(", ");
        row(setting, &lack_of_effect(setting).unwrap_or(inherited))
    });
    let by_reason = |reason_of: fn(Support) -> Option<&'static str>| {
        let reasons = brokers().filter_map(|it| Some((reason_of(it.support)?, it.name)));
        let groups = reasons.into_group_map().into_iter().sorted();
        let mut rows = groups.map(|(reason, names)| {
            format!("| {reason} | {} |\n", names.iter().map(|name| format!("`{name}`")).join(", "))
        });
        format!("| Because zurau | Settings |\n|---|---|\n{}", rows.join(""))
    };
    let heading =
        |last| format!("| Name | Type | Default | Valid | {last} |\n|---|---|---|---|---|");
    format!(
        "\n## Topic settings\n\n{}\n{}\n## Broker settings that work\n\n{}\n{}\n\
         ## Broker settings with no meaning here\n\n{}\n## Broker settings that are refused\n\n{}",
        heading("Inherited from"),
        topics.format(""),
        heading("Changed while running"),
        working.format(""),
        by_reason(|support| if let Support::NoMeaning(it) = support { Some(it) } else { None }),
        by_reason(|support| if let Support::Refused(it) = support { Some(it) } else { None }),
    )
}

fn row(setting: &Setting, last: &str) -> String {
    let first = setting.default.filter(|text| !text.is_empty()).map(|text| format!("`{text}`"));
    let later = InterBrokerVersion::changes_of_default(setting.name)
        .map(|(level, text)| format!("`{text}` from level {}", level.release()));
    let default = first.into_iter().chain(later).join("; ");
    let valid = valid_values(setting.range).unwrap_or_default();
    let kind = setting.kind.to_string().to_lowercase();
    format!("| `{}` | {kind} | {default} | {valid} | {last} |\n", setting.name)
}
