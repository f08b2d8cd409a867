//! The troubles that `zurau status` finds in the brokers' metrics, each with its way out.
//!
//! The limits are those of the alerts in `config/prometheus/alerts.yml`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use futures_util::future::join_all;
use indicatif::DecimalBytes;
use itertools::Itertools;
use zurau_client::admin::metrics::Sample;
use zurau_client::admin::{Admin, ConfigResource};
use zurau_wire::clock;
use zurau_wire::config::{Source, keys};
use zurau_wire::ids::{BrokerId, TopicName, TopicPartition};

use super::readings::{Reading, Readings, Warning, flag};
use super::{Inspection, best_effort};
use crate::cli::admin::transactions;

const LEAST_FREE_SHARE: f64 = 0.15;
const CERTIFICATE_NOTICE_SECONDS: f64 = 14.0 * DAY;
/// A client with a wrong password tries again well within this.
const RECENT_LOGIN_SECONDS: f64 = 120.0;
/// Of each kind, the worst first.
const MOST_WARNINGS: usize = 10;
const DAY: f64 = 86_400.0;

pub async fn find(inspection: &Inspection, readings: &Readings, max_lag: f64) -> Vec<Warning> {
    let Some(admin) = &inspection.admin else { return Vec::new() };
    let now = clock::now_ms() as f64 / 1000.0;
    let (transactions, disks, followers) = tokio::join!(
        open_transactions(admin, inspection, readings, max_lag),
        filling_disks(admin, inspection, readings),
        slow_followers(admin, readings)
    );
    let (groups, logins) = (lagging_groups(readings, max_lag), failed_logins(readings, now));
    let kinds = [disks, followers, transactions, groups, certificates(readings, now), logins];
    kinds.into_iter().flat_map(|warnings| warnings.into_iter().take(MOST_WARNINGS)).collect()
}

/// A sample, and the broker that has it.
type Found<'a> = (&'a Reading, &'a Sample);

/// Every broker's samples of one metric, the highest first.
fn samples<'a>(readings: &'a Readings, name: &str) -> Vec<Found<'a>> {
    let of = |at: &'a Reading| at.metrics.samples(name).iter().map(move |sample| (at, sample));
    let all = readings.brokers.iter().flat_map(of);
    all.sorted_by(|(_, a), (_, b)| b.value.total_cmp(&a.value)).collect()
}

fn duration(seconds: f64) -> String {
    let units = [(DAY, "days"), (3600.0, "hours"), (60.0, "minutes")];
    let fitting = units.into_iter().find(|(size, _)| seconds >= 2.0 * size);
    let (size, unit) = fitting.unwrap_or((1.0, "s"));
    format!("{} {unit}", (seconds.max(0.0) / size).floor())
}

fn lagging_groups(readings: &Readings, max_lag: f64) -> Vec<Warning> {
    let lags = samples(readings, "group_lag_seconds").into_iter();
    // Each run of the console consumer leaves a group behind that nobody will use again.
    let lagging = lags.filter(|(_, it)| {
        it.value > max_lag && !it.label("group").starts_with("console-consumer-")
    });
    let warn = |(at, lag): Found| {
        let (name, topic) = (lag.label("group"), lag.label("topic"));
        let records = at.metrics.beside("group_lag_records", lag).unwrap_or_default();
        let mut groups = at.metrics.samples("group_members").iter();
        let has_members = groups.any(|it| it.label("group") == name && it.value > 0.0);
        let command = |action: &str| {
            at.command("consumer-groups", format_args!("{} {action}", flag("group", name)))
        };
        let skip = format!("--reset-offsets {} --to-latest --execute", flag("topic", topic));
        let (skip, describe, delete) = (command(&skip), command("--describe"), command("--delete"));
        Warning {
            kind: "lagging_group",
            about: format!("{name} in {topic}"),
            cause: format!(
                "Group {name:?} is {records} records behind in {topic}, and the oldest has waited \
                 for {}{}.",
                duration(lag.value),
                if has_members { "" } else { "; it has no members" }
            ),
            way_out: if has_members {
                format!(
                    "restart or add to the consumers that {describe} shows behind; or stop them, \
                     and skip those records with {skip}"
                )
            } else {
                format!(
                    "start its consumers; or skip those records with {skip}; or, if nobody uses \
                     the group, run {delete}"
                )
            },
        }
    };
    lagging.map(warn).collect()
}

async fn open_transactions(
    admin: &Admin,
    inspection: &Inspection,
    readings: &Readings,
    max_lag: f64,
) -> Vec<Warning> {
    let partition = |sample: &Sample| {
        let topic = TopicName::new(sample.label("topic")).ok()?;
        Some(topic.partition(sample.label("partition").parse().ok()?))
    };
    let open: Vec<(TopicPartition, _, _)> = (samples(readings, "open_transaction_seconds").iter())
        .filter_map(|&(at, age)| Some((partition(age)?, at, age)))
        .collect();
    if open.is_empty() {
        return Vec::new();
    }
    let partitions = open.iter().map(|(id, ..)| id.clone()).collect();
    // With ACLs, a coordinator is silent about the transactional ids that this user may not
    // describe, so its silence proves nothing.
    let authorizer = inspection.settings.get(keys::AUTHORIZER_CLASS_NAME.name);
    let hanging = match !inspection.settings.is_empty() && authorizer.is_none_or(String::is_empty) {
        true => best_effort(transactions::hanging(admin, partitions, None, i64::MAX)).await,
        false => None,
    };
    let warnings = open.iter().filter_map(|(id, at, age)| {
        let start = at.metrics.beside("open_transaction_start_offset", age)? as i64;
        let is_this = |(of, producer): &(TopicPartition, _)| {
            of == id && transactions::start_offset(producer) == Some(start)
        };
        let held = format!(
            "has been open in {id} for {}, and read_committed consumers cannot pass offset {start}",
            duration(age.value)
        );
        let place = format!("{} --partition {}", flag("topic", &id.topic), id.partition);
        let abort = at.command("transactions", format!("abort {place} --start-offset {start}"));
        let longest = at.metrics.total("transaction_max_timeout_seconds")?;
        let (kind, about) = ("hanging_transaction", id.to_string());
        match &hanging {
            Some(hanging) if hanging.iter().any(is_this) => {
                let cause = format!("A transaction that no coordinator will end {held}.");
                return Some(Warning { kind, about, cause, way_out: abort });
            }
            None if age.value > longest => {
                let cause =
                    format!("A transaction that is past transaction.max.timeout.ms {held}.");
                let way_out = format!(
                    "as a user who may Describe every transactional id, run {abort}, which then \
                     refuses if a coordinator is still to end it"
                );
                return Some(Warning { kind, about, cause, way_out });
            }
            _ => {}
        }
        let older_than_ms = (max_lag * 1000.0) as u64;
        (age.value > max_lag).then(|| Warning {
            kind: "long_transaction",
            about,
            cause: format!("A transaction {held}."),
            way_out: format!(
                "restart the producer that {} shows as Ongoing, which aborts it; a coordinator \
                 that knows of it also does at its timeout",
                at.command("transactions", format!("list --duration-filter {older_than_ms}"))
            ),
        })
    });
    warnings.collect()
}

async fn filling_disks(
    admin: &Admin,
    inspection: &Inspection,
    readings: &Readings,
) -> Vec<Warning> {
    let free = samples(readings, "disk_free_bytes").into_iter().rev();
    let filling = free.filter_map(|(at, free)| {
        let size = at.metrics.beside("disk_size_bytes", free)?;
        (free.value < LEAST_FREE_SHARE * size).then_some((at, free, size))
    });
    let filling = filling.take(MOST_WARNINGS).collect_vec();
    if filling.is_empty() {
        return Vec::new();
    }
    let list = async |&id: &BrokerId| Some((id, best_effort(admin.log_dirs(id)).await?));
    let listed = join_all(inspection.snapshot.brokers.keys().map(list)).await;
    let is_complete = listed.iter().all(Option::is_some);
    let listed: BTreeMap<_, _> = listed.into_iter().flatten().collect();
    let everywhere = listed.values().flatten().flat_map(|directory| &directory.replicas);
    let sizes = everywhere.map(|(id, replica)| (id, replica.bytes)).into_grouping_map().max();
    // retention.bytes holds for every partition, wherever it lies. So it is set by the largest, and
    // not at all unless every size is known.
    let caps = inspection.snapshot.topics.iter().filter_map(|topic| {
        let size = |index| sizes.get(&topic.name.partition(index)).copied();
        let sizes: Option<Vec<i64>> =
            topic.partitions.iter().map(|it| size(it.partition)).collect();
        let largest = sizes?.into_iter().max()?;
        (is_complete && topic.resolved.cleanup_policy.delete).then_some((&topic.name, largest / 2))
    });
    let caps: BTreeMap<&TopicName, i64> = caps.collect();

    let warn = |(at, free, size): (&Reading, &Sample, f64)| {
        let directory = free.label("directory");
        let here = listed.get(&at.broker).into_iter().flatten().filter(|it| it.path == directory);
        let replicas = here.flat_map(|it| &it.replicas).collect_vec();
        let held: i64 = replicas.iter().map(|(_, replica)| replica.bytes).sum();
        let gains = replicas.iter().filter_map(|(id, replica)| {
            Some((&id.topic, (replica.bytes - *caps.get(&id.topic)?).max(0)))
        });
        let best = gains.into_grouping_map().sum().into_iter().max_by_key(|&(it, gain)| (gain, it));
        let grow = format!("add a broker, and run {}", at.command("rebalance", "--execute"));
        let used = size - free.value;
        let way_out = match best {
            // Shortening a topic that has little here would give up records and gain nothing.
            Some((topic, gain)) if gain as f64 > used / 20.0 => {
                let change = format!(
                    "--alter --entity-type topics {} --add-config retention.bytes={}",
                    flag("entity-name", topic),
                    caps[topic]
                );
                format!(
                    "{grow}; or delete old records, and free about {} there, by capping each \
                     partition of {topic} at half the size of its largest with {}",
                    DecimalBytes(gain as u64),
                    at.command("configs", change)
                )
            }
            _ if (held as f64) < used / 2.0 && listed.contains_key(&at.broker) => {
                format!("remove other files, for the logs have only {}", DecimalBytes(held as u64))
            }
            _ => grow,
        };
        let cause = format!(
            "The disk of {directory} on broker {} is filling: {} are free, {:.0} % of it.",
            at.broker,
            DecimalBytes(free.value as u64),
            (100.0 * free.value / size).floor()
        );
        let about = format!("{directory} on broker {}", at.broker);
        Warning { kind: "filling_disk", about, cause, way_out }
    };
    filling.into_iter().map(warn).collect()
}

async fn slow_followers(admin: &Admin, readings: &Readings) -> Vec<Warning> {
    let mut followers = BTreeMap::<BrokerId, (f64, f64, Vec<&Reading>)>::new();
    for (leader, out_of_sync) in samples(readings, "follower_out_of_sync_partitions") {
        if let (Ok(id), true) = (out_of_sync.label("follower").parse(), out_of_sync.value > 0.0) {
            let (partitions, records, leaders) = followers.entry(id).or_default();
            *partitions += out_of_sync.value;
            *records += leader.metrics.beside("follower_lag_records", out_of_sync).unwrap_or(0.0);
            leaders.push(leader);
        }
    }
    let warn = async |(id, (partitions, records, leaders)): (_, (_, _, Vec<&Reading>))| {
        let sending = keys::LEADER_REPLICATION_THROTTLED_RATE.name;
        let sides = [(id, keys::FOLLOWER_REPLICATION_THROTTLED_RATE.name)]
            .into_iter()
            .chain(leaders.iter().map(|leader| (leader.broker, sending)));
        let removals = join_all(sides.map(|(id, name)| throttle_removal(admin, id, name))).await;
        let removals = removals.into_iter().flatten().unique();
        let removals = removals.map(|it| leaders[0].command("configs", it)).join(" and ");
        let drain = leaders[0].command("rebalance", format_args!("--drain {id} --execute"));
        Warning {
            kind: "slow_follower",
            about: format!("broker {id}"),
            cause: format!(
                "Broker {id} runs, but as a follower it is out of sync in {partitions} of its \
                 partitions, and lacks {records} records or more."
            ),
            way_out: if removals.is_empty() {
                format!(
                    "unless it is catching up, mend its disk or network, or empty it with {drain}"
                )
            } else {
                format!("unless a reassignment needs its throttle, remove that with {removals}")
            },
        }
    };
    join_all(followers.into_iter().map(warn)).await
}

/// The arguments of `zurau configs` that remove a throttle, if the broker has it.
async fn throttle_removal(admin: &Admin, broker: BrokerId, setting: &str) -> Option<String> {
    let settings = best_effort(admin.config(&ConfigResource::Broker(Some(broker)))).await?;
    let entity = match settings.iter().find(|it| it.name == setting)?.source {
        Source::DynamicBroker => format!("--entity-name {broker}"),
        Source::DynamicDefault => "--entity-default".to_owned(),
        _ => return None,
    };
    Some(format!("--alter --entity-type brokers {entity} --delete-config {setting}"))
}

fn certificates(readings: &Readings, now: f64) -> Vec<Warning> {
    let expiring = samples(readings, "certificate_expiry_timestamp_seconds").into_iter().rev();
    // A large truststore usually holds some authority that expired long ago and is not missed.
    let expiring = expiring.filter(|(_, it)| {
        it.value - now < CERTIFICATE_NOTICE_SECONDS
            && (it.value > now || it.label("store") == "keystore")
    });
    let by_certificate = expiring
        .into_group_map_by(|(_, it)| (it.value as i64, it.label("subject"), it.label("store")));
    let warn = |((expiry, subject, store), uses): ((i64, &str, &str), Vec<Found>)| {
        let left = expiry as f64 - now;
        let when = match left > 0.0 {
            true => format!("expires in {}", duration(left)),
            false => format!("expired {} ago", duration(-left)),
        };
        let uses = uses.into_iter().map(|(at, it)| (at, it.label("listener")));
        let uses = uses.sorted_by_key(|&(at, listener)| (at.broker, listener)).collect_vec();
        let places =
            uses.iter().map(|(at, listener)| format!("{listener} on broker {}", at.broker));
        let mut way_out = format!("replace the {store}'s file, which a running broker reads again");
        if let Some((at, listener)) = uses.iter().find(|(_, listener)| *listener != "zookeeper") {
            let change = format!(
                "--alter --entity-type brokers --entity-name {} --add-config \
                 listener.name.{}.ssl.{store}.location=FILE",
                at.broker,
                listener.to_lowercase()
            );
            way_out += &format!("; or name a new one, as with {}", at.command("configs", change));
        }
        let places = places.format(", ");
        let cause = format!("The certificate {subject:?} in the {store} of {places} {when}.");
        Warning {
            kind: "expiring_certificate",
            about: format!("{subject} in a {store}"),
            cause,
            way_out,
        }
    };
    by_certificate.into_iter().sorted_by_key(|(key, _)| *key).map(warn).collect()
}

fn failed_logins(readings: &Readings, now: f64) -> Vec<Warning> {
    let latest = samples(readings, "user_failed_login_timestamp_seconds").into_iter();
    let recent = latest.filter(|(_, it)| now - it.value < RECENT_LOGIN_SECONDS);
    let counts = samples(readings, "user_failed_logins_total").into_iter();
    let counts = counts.map(|(_, it)| (it.label("user"), it.value)).into_grouping_map().sum();
    let warn = |(at, latest): Found| {
        let user = latest.label("user");
        let count = counts.get(user).copied().unwrap_or(1.0) as u64;
        let (address, listener) = (latest.label("address"), latest.label("listener"));
        let change = format!(
            "--alter --entity-type users {} --add-config 'SCRAM-SHA-256=[password=NEW]'",
            flag("entity-name", user)
        );
        let (whose, way_out) = match user {
            "" => ("without a name".to_owned(), "correct that client's SASL settings".to_owned()),
            _ => (
                format!("as {user:?}"),
                format!(
                    "correct that client's password; or, if you know the client, give a SCRAM user \
                     the one that it has with {}",
                    at.command("configs", change)
                ),
            ),
        };
        let cause = format!(
            "Logins {whose} are refused, {count} so far; the latest came from {address} to \
             {listener} on broker {}.",
            at.broker
        );
        (count, Warning { kind: "failed_logins", about: user.to_owned(), cause, way_out })
    };
    let warnings = recent.unique_by(|(_, it)| it.label("user")).map(warn);
    warnings.sorted_by_key(|(count, _)| Reverse(*count)).map(|(_, warning)| warning).collect()
}
