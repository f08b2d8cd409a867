//! The fuzz target for the values of settings, which files, ZooKeeper and AlterConfigs supply.

use super::{Layer, Properties, Settings, TopicConfig, properties, table};

/// Every accepted value can be used, and is accepted again as DescribeConfigs shows it. Each line
/// is a `name=value`.
pub fn settings(data: &[u8]) -> Option<()> {
    let pairs = str::from_utf8(data).ok()?.lines().map(properties::pair);
    let given: Properties = pairs.collect::<Result<_, _>>().ok()?;
    for setting in table::all() {
        let value = given.get(setting.name).and_then(|text| setting.parse(text).ok());
        if let Some(shown) = value.and_then(|value| value.text()) {
            assert_eq!(setting.parse(&shown).unwrap().text(), Some(shown));
        }
    }
    let _ = TopicConfig::validate(&given);
    let _ = Settings::defaults().with_layer(Layer::Broker, given.clone());

    let settings = Settings::new(given.clone()).ok()?;
    for endpoint in settings.listeners().into_iter().chain(settings.advertised_listeners()) {
        assert_eq!(endpoint.address.to_string().parse(), Ok(endpoint.address));
    }
    let _ = (settings.http_listener(), settings.max_connections_overrides());
    let _ = (settings.describe_topic(&given), TopicConfig::resolve(&settings, &given));
    Some(())
}

pub fn setting_seeds() -> Vec<Vec<u8>> {
    let defaults = table::all().filter_map(|setting| {
        let line = format!("{}={}", setting.name, setting.default_value().text()?);
        Some(line.into_bytes()).filter(|line| settings(line).is_some())
    });
    let others = [
        "listeners=A://[::1]:1,B://:2\nlistener.security.protocol.map=A:SSL,B:PLAINTEXT\n\
         inter.broker.listener.name=B\nlistener.name.a.ssl.client.auth=required",
        "leader.replication.throttled.replicas=0:1,1:2\ncleanup.policy=compact,delete",
        "max.connections.per.ip.overrides=[::1]:5\nzurau.http.listener=http://a:1",
    ];
    defaults.chain(others.map(Vec::from)).collect()
}
