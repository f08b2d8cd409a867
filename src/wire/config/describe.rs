//! Each setting's value with where it came from, as DescribeConfigs tells it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Serialize, Serializer};

use super::definition::Type;
use super::definition::{Support, Update};
use super::settings::{find, limited_listener, secret_prefix};
use super::table::{self, TOPIC_SETTINGS};
use super::{Properties, Setting, Settings, TopicConfig};

/// Where a value comes from. The numbers are those of the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Topic = 1,
    DynamicBroker = 2,
    DynamicDefault = 3,
    File = 4,
    Default = 5,
    Logger = 6,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Described {
    pub name: String,
    pub value: Option<String>,
    pub source: Source,
    pub read_only: bool,
    pub sensitive: bool,
    /// The code of the value's type on the wire, where 0 is unknown.
    #[serde(skip)]
    pub config_type: i8,
    /// Everything that sets this value, the one that counts first.
    pub synonyms: Vec<Synonym>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Synonym {
    pub name: String,
    pub value: Option<String>,
    pub source: Source,
}

impl Source {
    pub fn from_code(code: i8) -> Option<Self> {
        use Source::*;
        let all = [Topic, DynamicBroker, DynamicDefault, File, Default, Logger];
        all.into_iter().find(|&source| source as i8 == code)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Topic => "DYNAMIC_TOPIC_CONFIG",
            Self::DynamicBroker => "DYNAMIC_BROKER_CONFIG",
            Self::DynamicDefault => "DYNAMIC_DEFAULT_BROKER_CONFIG",
            Self::File => "STATIC_BROKER_CONFIG",
            Self::Default => "DEFAULT_CONFIG",
            Self::Logger => "DYNAMIC_BROKER_LOGGER_CONFIG",
        })
    }
}

impl Serialize for Source {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Described {
    fn new(setting: &Setting, value: Option<String>, mut synonyms: Vec<Synonym>) -> Self {
        let sensitive = setting.kind == Type::Password;
        if sensitive {
            synonyms.iter_mut().for_each(|synonym| synonym.value = None);
        }
        Self {
            name: setting.name.to_owned(),
            value: value.filter(|_| !sensitive),
            source: synonyms.first().map_or(Source::Default, |first| first.source),
            read_only: matches!(setting.update, Update::ReadOnly | Update::FileOnly)
                || matches!(setting.support, Support::WorksAtStart | Support::Refused(_)),
            sensitive,
            config_type: setting.kind as i8,
            synonyms,
        }
    }
}

impl Settings {
    pub fn describe_topic(&self, overrides: &Properties) -> Vec<Described> {
        let described = TopicConfig::values(self, overrides).filter_map(|(setting, value)| {
            let own = overrides.get(setting.name).filter(|text| setting.parse(text).is_ok());
            let own = own.map(|_| Synonym {
                name: setting.name.to_owned(),
                value: value.text(),
                source: Source::Topic,
            });
            let inherited = setting.inherits.first().map(|&(name, _)| self.synonyms(name));
            let synonyms = own.into_iter().chain(inherited.unwrap_or_default()).collect();
            let described = Described::new(setting, value.text(), synonyms);
            self.lists(setting, &described).then_some(Described { read_only: false, ..described })
        });
        described.collect()
    }

    pub fn describe_broker(&self) -> Vec<Described> {
        let described = table::broker_settings().filter_map(|setting| {
            let (value, synonyms) = (self.value(setting.name).text(), self.synonyms(setting.name));
            Some(Described::new(setting, value, synonyms)).filter(|it| self.lists(setting, it))
        });
        described.chain(self.describe_listeners(None)).collect()
    }

    /// Kafka lists the throttle rates only once they are set. At level 2.4, the same goes for the
    /// settings that Kafka 2.4 lacks.
    fn lists(&self, setting: &Setting, entry: &Described) -> bool {
        let is_of_level = !setting.is_later || self.level().has_later_settings();
        entry.source != Source::Default || (is_of_level && !super::is_throttle(setting.name))
    }

    /// Only what is set for the whole cluster, since each broker's file may differ.
    pub fn describe_cluster_default(&self) -> Vec<Described> {
        let described = table::broker_settings().filter_map(|setting| {
            let value = Some(self.cluster_default.get(setting.name)?.clone());
            let mut synonyms = self.synonyms(setting.name);
            synonyms.retain(|synonym| synonym.source == Source::DynamicDefault);
            Some(Described::new(setting, value, synonyms))
        });
        described.chain(self.describe_listeners(Some(Source::DynamicDefault))).collect()
    }

    /// Each limit, store and login of a single listener that is set in any layer, or in `only` one.
    fn describe_listeners(&self, only: Option<Source>) -> Vec<Described> {
        let is_shown =
            |name: &str| limited_listener(name).is_some() || secret_prefix(name).is_some();
        let layers =
            self.layers().into_iter().filter(|(it, _)| only.is_none_or(|only| only == *it));
        let mut by_name: BTreeMap<&String, Vec<Synonym>> = BTreeMap::new();
        for (source, layer) in layers {
            for (name, text) in layer.iter().filter(|(name, _)| is_shown(name)) {
                let synonym = Synonym { name: name.clone(), value: Some(text.clone()), source };
                by_name.entry(name).or_default().push(synonym);
            }
        }
        let described = by_name.into_iter().filter_map(|(name, synonyms)| {
            let plain = Described::new(find(name).ok()?, synonyms[0].value.clone(), synonyms);
            Some(Described { name: name.clone(), ..plain })
        });
        described.collect()
    }

    /// In order of precedence.
    pub(super) fn layers(&self) -> [(Source, &Properties); 3] {
        [
            (Source::DynamicBroker, &self.broker),
            (Source::DynamicDefault, &self.cluster_default),
            (Source::File, &self.file),
        ]
    }

    /// Every place that sets `name` or the same thing in a coarser unit, in order of precedence.
    /// Like Kafka's, the list starts at `name` itself, and is empty if that is set nowhere.
    fn synonyms(&self, name: &'static str) -> Vec<Synonym> {
        let alone = [(name, 1)];
        let mut families = TOPIC_SETTINGS.iter().map(|setting| setting.inherits);
        let family = families.find(|family| family.iter().any(|&(member, _)| member == name));
        let names = || family.unwrap_or(&alone).iter().map(|&(member, _)| member);
        let set = self.layers().into_iter().flat_map(|(source, layer)| {
            names().filter_map(move |name| Some((name, layer.get(name)?.as_str(), source)))
        });
        let defaults = names().filter_map(|name| {
            Some((name, table::broker_setting(name)?.default_at(self.level())?, Source::Default))
        });
        set.chain(defaults)
            .skip_while(|&(member, ..)| member != name)
            .map(|(name, text, source)| Synonym {
                name: name.to_owned(),
                value: Some(text.to_owned()),
                source,
            })
            .collect()
    }
}
