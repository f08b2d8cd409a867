use itertools::Itertools;

use super::Operation::*;
use super::Resource::{Cluster, Group, Topic};
use super::authorizer::Index;
use super::*;
use crate::config::Settings;

/// A line is `PERMISSION PRINCIPAL HOST OPERATION TYPE PATTERN NAME`.
fn index(lines: &[&str]) -> Index {
    let mut acls = Acls::new();
    for line in lines {
        let (permission, principal, host, operation, resource, pattern, name) =
            line.split(' ').collect_tuple().unwrap();
        let pattern =
            ResourcePattern::new(resource.parse().unwrap(), pattern.parse().unwrap(), name);
        acls.entry(pattern.unwrap()).or_default().insert(Entry {
            permission: permission.parse().unwrap(),
            principal: principal.parse().unwrap(),
            operation: operation.parse().unwrap(),
            host: host.to_owned(),
        });
    }
    let mut index = Index::default();
    acls.into_iter().for_each(|(pattern, entries)| index.set(pattern, entries));
    index
}

fn at<'a>(user: &'a str, host: &str) -> Requester<'a> {
    Requester { user, host: host.parse().unwrap() }
}

fn may(index: &Index, who: Requester, resource: Resource) -> Vec<Operation> {
    let granted = index.granted(who, resource).unwrap_or_default();
    let possible = resource.type_and_name().0.operations();
    possible.iter().copied().filter(|&operation| granted.contains(operation)).collect()
}

#[test]
fn allowing_implies_describing_but_denying_implies_nothing() {
    let ann = at("ann", "10.0.0.1");
    let index = index(&[
        "Allow User:ann * Write Topic Literal written",
        "Allow User:ann * AlterConfigs Topic Literal tuned",
        "Allow User:ann * Create Topic Literal made",
        "Allow User:ann * Read Topic Literal torn",
        "Deny User:ann * Read Topic Literal torn",
    ]);
    assert_eq!(may(&index, ann, Topic("written")), [Write, Describe]);
    assert_eq!(may(&index, ann, Topic("tuned")), [DescribeConfigs, AlterConfigs]);
    assert_eq!(may(&index, ann, Topic("made")), [Create]);
    assert_eq!(may(&index, ann, Topic("torn")), [Describe]);
    assert_eq!(may(&index, ann, Group("written")), []);
}

#[test]
fn a_denial_under_any_pattern_beats_every_permission() {
    let index = index(&[
        "Allow User:* * All Group Literal *",
        "Allow User:eve * Read Group Literal app-1",
        "Deny User:eve * All Group Prefixed app",
        "Deny User:* * Delete Group Literal app-1",
        "Deny Team:ann * All Group Literal *",
    ]);
    assert_eq!(may(&index, at("eve", "10.0.0.1"), Group("app-1")), []);
    assert_eq!(may(&index, at("eve", "10.0.0.1"), Group("ap")), [Read, Delete, Describe]);
    assert_eq!(may(&index, at("ann", "10.0.0.1"), Group("app-1")), [Read, Describe]);
}

#[test]
fn a_host_counts_only_as_java_spells_it() {
    let index = index(&[
        "Allow User:ann 10.0.0.1 Create Cluster Literal kafka-cluster",
        "Allow User:ann 0:0:0:0:0:0:0:1 Describe Cluster Literal kafka-cluster",
        "Allow User:ann ::1 Alter Cluster Literal kafka-cluster",
        "Allow User:ann localhost All Cluster Literal kafka-cluster",
    ]);
    assert_eq!(may(&index, at("ann", "10.0.0.1"), Cluster), [Create]);
    assert_eq!(may(&index, at("ann", "::1"), Cluster), [Describe]);
    assert_eq!(may(&index, at("ann", "127.0.0.1"), Cluster), []);
}

#[test]
fn the_index_finds_the_prefixes_that_a_scan_finds() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut word = |most| -> String {
        (0..random.usize(1..=most)).map(|_| random.choice(['a', 'b', 'é', 'è']).unwrap()).collect()
    };
    for _ in 0..50 {
        let prefixes = (0..30).map(|_| word(4)).collect_vec();
        let lines = (prefixes.iter().enumerate())
            .map(|(user, prefix)| format!("Allow User:{user} * Read Group Prefixed {prefix}"))
            .collect_vec();
        let index = index(&lines.iter().map(String::as_str).collect_vec());
        for name in (0..20).map(|_| word(5)) {
            for (user, prefix) in prefixes.iter().enumerate() {
                let granted = may(&index, at(&user.to_string(), "10.0.0.1"), Group(&name));
                assert_eq!(granted.contains(&Read), name.starts_with(prefix), "{prefix} {name}");
            }
        }
    }
}

#[test]
fn everyone_is_allowed_only_where_no_acl_about_anybody_applies() {
    let file = [
        ("authorizer.class.name", "kafka.security.auth.SimpleAclAuthorizer"),
        ("super.users", "User:CN=root,O=x ; User:admin;"),
        ("allow.everyone.if.no.acl.found", "true"),
    ];
    let settings = Settings::new(file.map(|(name, value)| (name.into(), value.into())).into());
    let policy = Policy::new(&settings.unwrap()).unwrap().unwrap();
    let mut index = index(&["Deny User:admin * All Topic Prefixed a"]);
    let reads = |index: &Index, user, topic| {
        policy.granted(index, at(user, "10.0.0.1"), Topic(topic)).contains(Read)
    };
    assert!(reads(&index, "ann", "b") && !reads(&index, "ann", "ab"));
    assert!(reads(&index, "admin", "ab") && reads(&index, "CN=root,O=x", "ab"));

    let pattern = index.acls().keys().next().unwrap().clone();
    index.set(pattern, Entries::new());
    assert!(reads(&index, "ann", "ab"));
}

#[test]
fn a_filter_takes_patterns_by_name_or_by_what_they_cover() {
    let index = index(&[
        "Allow User:a * Read Topic Literal *",
        "Allow User:a * Read Topic Literal app",
        "Allow User:a * Read Topic Prefixed a",
        "Allow User:a * Read Topic Prefixed app",
        "Allow User:a * Read Topic Prefixed apple",
    ]);
    let taken = |matching| {
        let filter = Filter { name: Some("app".into()), matching, ..Filter::default() };
        let patterns = filter.select(index.acls()).into_keys();
        patterns.map(|it| format!("{}:{}", it.pattern_type, it.name())).join(" ")
    };
    assert_eq!(taken(Matching::Literal), "Literal:app");
    assert_eq!(taken(Matching::Prefixed), "Prefixed:app");
    assert_eq!(taken(Matching::Any), "Literal:app Prefixed:app");
    assert_eq!(taken(Matching::Match), "Literal:* Literal:app Prefixed:a Prefixed:app");
}
