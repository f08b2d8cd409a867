//! The logins of the students' own clients, with their ACLs, quotas and topics.
//!
//! Each student is a user of the brokers, so the quotas hold under any client id. No student may
//! create a topic, because Kafka cannot bound what a client creates: the console does it for them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use futures_util::future::join_all;
use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use zurau_client::ConnectionOptions;
use zurau_client::admin::{Admin, Layout};
use zurau_client::cluster::Cluster;
use zurau_wire::config::quota::{ConfigEntity, QuotaName};
use zurau_wire::ids::{Address, TopicName};
use zurau_wire::security::acl::{
    Acls, Entry, Filter, Operation, PatternType, Permission, ResourcePattern, ResourceType, store,
};

use super::{StudentId, typable_secret};
use crate::console::classroom::properties;
use crate::console::{Observer, until, wait_for};

/// How the name of every student's user, topic, group and transactional id begins.
const PREFIX: &str = "student-";
/// How the names of the topics begin that no student may read.
pub const BROKERS_TOPICS: &str = "__";
const MOST_LOGINS: usize = 200;
const PASSWORD_LENGTH: usize = 12;
/// What follows the user's name in the names of its topics, groups and transactional ids.
const SUFFIXES: [&str; 2] = ["", "-b"];
const MOST_PARTITIONS: i32 = 3;
const MOST_PARTITIONS_IN_ALL: usize = 400;

const QUOTAS: [(&str, &str); 3] = [
    ("producer_byte_rate", "65536"),
    ("consumer_byte_rate", "262144"),
    ("request_percentage", "10"),
];
const CONNECTIONS_PER_SECOND: &str = "50";
const TOPIC_SETTINGS: [(&str, &str); 4] = [
    // The least that takes the largest batch of a stock client.
    ("segment.bytes", "1048576"),
    ("retention.bytes", "524288"),
    ("segment.index.bytes", "16384"),
    // Records whose times lie `segment.ms` apart would each start a segment.
    ("message.timestamp.difference.max.ms", "86400000"),
];

/// How long a broker that does not answer may delay a new login.
const BROKER_TIMEOUT: Duration = Duration::from_secs(3);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(20);

/// The passwords of `student-1` and so on. They are made before the brokers start, so that a login
/// needs no ZooKeeper.
#[derive(Clone)]
pub struct Logins(Vec<String>);

pub struct Accounts {
    logins: Logins,
    bootstrap: Vec<Address>,
    observer: Arc<Observer>,
    /// The holder of each login that has been given out. None is given twice.
    holders: Mutex<Vec<StudentId>>,
    /// Held from a look at the limits until the change shows in the layout.
    changing: tokio::sync::Mutex<()>,
}

fn user(index: usize) -> String {
    format!("{PREFIX}{}", index + 1)
}

fn names(user: &str) -> [String; SUFFIXES.len()] {
    SUFFIXES.map(|suffix| format!("{user}{suffix}"))
}

impl Logins {
    pub fn generate() -> Self {
        Self((0..MOST_LOGINS).map(|_| typable_secret(PASSWORD_LENGTH)).collect())
    }

    /// Lines for every broker's settings file.
    pub fn broker_settings(&self) -> String {
        let users = self.0.iter().enumerate();
        format!(
            "{}listener.name.class.plain.sasl.jaas.config=\
             org.apache.kafka.common.security.plain.PlainLoginModule required {};\n",
            include_str!("class.properties"),
            users.map(|(index, password)| format!("user_{}=\"{password}\"", user(index))).join(" ")
        )
    }
}

impl Accounts {
    pub async fn open(
        logins: Logins,
        bootstrap: Vec<Address>,
        observer: Arc<Observer>,
    ) -> anyhow::Result<Self> {
        observer.leave_out(PREFIX);
        let (holders, changing) = Default::default();
        let accounts = Self { logins, bootstrap, observer, holders, changing };
        let loopback = (QuotaName::Named("127.0.0.1".to_owned()), &*i32::MAX.to_string());
        for (address, rate) in [loopback, (QuotaName::Default, CONNECTIONS_PER_SECOND)] {
            let rate = [("connection_creation_rate", rate)];
            accounts.set_quotas(ConfigEntity::Ip(address), &rate).await?;
        }
        Ok(accounts)
    }

    fn index_of(&self, student: StudentId) -> Option<usize> {
        self.holders.lock().iter().position(|&holder| holder == student)
    }

    pub fn user_of(&self, student: StudentId) -> Option<String> {
        self.index_of(student).map(user)
    }

    /// What a student needs for a client: `null` until the first topic has been asked for.
    pub fn describe(&self, student: StudentId) -> Value {
        let Some(index) = self.index_of(student) else { return Value::Null };
        let (layout, names) = (self.observer.layout(), names(&user(index)));
        let own = layout.topics.iter().filter(|(topic, _)| names.contains(&topic.to_string()));
        json!({
            "bootstrap": self.bootstrap.iter().join(","),
            "user": user(index),
            "password": self.logins.0[index],
            "topics": BTreeMap::from_iter(own.map(|(topic, partitions)| (topic, partitions.len()))),
            "names": names,
        })
    }

    /// Creates a student's next topic, and the login too if it is the first. After a failure, asking
    /// again does what is left to do.
    pub async fn add_topic(
        &self,
        student: StudentId,
        partitions: i32,
        is_in_class: impl Fn() -> bool,
    ) -> anyhow::Result<()> {
        ensure!(
            (1..=MOST_PARTITIONS).contains(&partitions),
            "A student's topic has 1 to {MOST_PARTITIONS} partitions"
        );
        let changing = self.changing.lock().await;
        ensure!(is_in_class(), "There is no such student");
        let layout = self.observer.layout();
        let taken = layout.partitions().filter(|(id, _)| id.topic.as_str().starts_with(PREFIX));
        ensure!(
            taken.count() + partitions as usize <= MOST_PARTITIONS_IN_ALL,
            "The students' topics may have {MOST_PARTITIONS_IN_ALL} partitions in all"
        );
        let user = self.assign_user(student)?;
        let topics: Vec<TopicName> = names(&user).iter().map(|name| name.parse()).try_collect()?;
        let Some(topic) = topics.iter().find(|&topic| !layout.topics.contains_key(topic)) else {
            bail!("A student may have {} topics", SUFFIXES.len());
        };

        // The quotas come first, so that the user never has rights without them.
        self.set_quotas(ConfigEntity::User(QuotaName::Named(user.clone())), &QUOTAS).await?;
        let rights = rights(&user)?;
        store::add(&self.observer.zookeeper()?, &rights).await?;
        let replication_factor = Some(layout.brokers.len().clamp(1, 3) as i16);
        let spread = Layout::Spread { partitions: Some(partitions), replication_factor };
        self.observer.admin().create_topic(topic, &spread, &properties(&TOPIC_SETTINGS)).await?;
        let led = until(&self.observer.layout, |layout| layout.leader(&topic.partition(0)));
        wait_for("the new topic", led).await?;
        drop(changing);
        self.wait_for_brokers(&user, &rights).await;
        Ok(())
    }

    /// Takes away a student's rights and topics. `leave` is called once both are gone, so that
    /// a failure can be tried again, and before another request can give them back.
    pub async fn remove(
        &self,
        student: StudentId,
        leave: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let _changing = self.changing.lock().await;
        let Some(user) = self.user_of(student) else { return leave() };
        store::remove(&self.observer.zookeeper()?, &[entries_of(&user)]).await?;
        let (layout, names) = (self.observer.layout(), names(&user));
        let own = layout.topics.keys().filter(|topic| names.contains(&topic.to_string()));
        // One that is marked already goes by itself, once its brokers are up.
        let own = own.filter(|&topic| !layout.doomed.contains(topic)).cloned().collect_vec();
        self.observer.admin().delete_topics(&own).await?;
        leave()?;
        self.wait_for_brokers(&user, &Acls::new()).await;
        Ok(())
    }

    fn assign_user(&self, student: StudentId) -> anyhow::Result<String> {
        if let Some(user) = self.user_of(student) {
            return Ok(user);
        }
        let mut holders = self.holders.lock();
        ensure!(holders.len() < MOST_LOGINS, "All {MOST_LOGINS} logins for clients are taken");
        holders.push(student);
        Ok(user(holders.len() - 1))
    }

    async fn set_quotas(
        &self,
        entity: ConfigEntity,
        quotas: &[(&str, &str)],
    ) -> anyhow::Result<()> {
        let zookeeper = self.observer.zookeeper()?;
        let edit = zookeeper.edit_config(&entity, |config| {
            config.extend(properties(quotas));
            Ok::<_, Infallible>(())
        });
        let Ok(()) = edit.await?;
        Ok(())
    }

    /// Waits until the brokers hold just these rights of a user, for stock clients give up at their
    /// first refusal. A broker that is silent now learns of them from ZooKeeper later.
    async fn wait_for_brokers(&self, user: &str, rights: &Acls) {
        let filter = &entries_of(user);
        let brokers = self.observer.layout().bootstrap().into_iter().map(|address| async move {
            let options = ConnectionOptions::new("zurau-demo", BROKER_TIMEOUT);
            let broker = Admin::new(Cluster::new(vec![address], options));
            while broker.acls(filter).await.is_ok_and(|held| held != *rights) {
                sleep(ASK_AGAIN_AFTER).await;
            }
        });
        let _ = timeout(BROKER_TIMEOUT, join_all(brokers)).await;
    }
}

fn entries_of(user: &str) -> Filter {
    Filter { principal: Some(format!("User:{user}")), ..Filter::default() }
}

/// A student reads every topic but the brokers' own, and writes only under the student's names.
fn rights(user: &str) -> anyhow::Result<Acls> {
    use Operation::*;
    use PatternType::*;
    use ResourceType::*;
    let mut acls = Acls::new();
    let mut add = |permission, operations: &[Operation], kind, pattern, name: &str| {
        let entries = acls.entry(ResourcePattern::new(kind, pattern, name)?).or_default();
        for &operation in operations {
            let (principal, host) = (format!("User:{user}").parse()?, "*".to_owned());
            entries.insert(Entry { permission, principal, operation, host });
        }
        anyhow::Ok(())
    };
    add(Permission::Allow, &[Read, DescribeConfigs], Topic, Literal, ResourcePattern::WILDCARD)?;
    add(Permission::Deny, &[All], Topic, Prefixed, BROKERS_TOPICS)?;
    for name in names(user) {
        add(Permission::Allow, &[Write], Topic, Literal, &name)?;
        add(Permission::Allow, &[Read, Delete], Group, Literal, &name)?;
        add(Permission::Allow, &[Write], TransactionalId, Literal, &name)?;
    }
    Ok(acls)
}
