//! A plan through the brokers alone, with the output of Kafka 3.9. Several may run at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{bail, ensure};
use itertools::Itertools;
use serde::Serialize;
use serde_json::json;
use zurau_client::admin::{
    Admin, ConfigChange, ConfigResource, LogDir, Reassignment, Reassignments,
};
use zurau_client::cluster::{Backoff, ClusterError, Topics};
use zurau_wire::config::{Source, is_throttle, keys};
use zurau_wire::ids::{BrokerId, BrokerInfo, TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_zk::{ReassignmentPlan, ReplicaAssignment, TopicAssignment};

use super::plan::{LogDirs, Plan, insist_on_log_dirs, request_log_dirs, to_json};
use super::progress::{Progress, Step, count, ensure_none_failed, follow};
use super::{Args, FOLLOWER_REPLICAS, LEADER_REPLICAS, replicas_of, throttle};
use crate::cli::output::{say, say_error};
use crate::cli::topic_names::{check_absence, no_such_topic};

const RATE_BETWEEN_DIRECTORIES: &str = keys::REPLICA_ALTER_LOG_DIRS_IO_MAX_BYTES_PER_SECOND.name;

const THROTTLE_STAYS: &str = "The throttle stays, because other partitions are being moved.";

/// How long a broker's metadata may trail the controller before a step counts as failed.
const METADATA_LAG: Duration = Duration::from_secs(1);

/// The cluster as far as it concerns some topics.
struct State {
    live: Vec<BrokerInfo>,
    topics: BTreeMap<TopicName, TopicAssignment>,
    /// The topics that were asked for and do not exist.
    missing: Vec<TopicName>,
    /// Those of other topics too.
    moves: Reassignments,
}

impl State {
    async fn read(admin: &Admin, names: &[TopicName]) -> anyhow::Result<Self> {
        // The moves are read first, so that one that has ended has its new replicas.
        let moves = admin.reassignments().await?;
        let metadata = admin.metadata(Topics::Named(names)).await?;
        let (mut topics, mut missing) = (BTreeMap::new(), Vec::new());
        for name in names {
            let partitions = match metadata.partitions(name) {
                Ok(partitions) => partitions,
                Err(code) => {
                    check_absence(name, code)?;
                    missing.push(name.clone());
                    continue;
                }
            };
            let assignment = partitions.iter().map(|it| {
                let assigned = match moves.get(&name.partition(it.partition)) {
                    Some(Reassignment { replicas, adding, removing }) => ReplicaAssignment {
                        replicas: replicas.clone(),
                        adding: adding.clone(),
                        removing: removing.clone(),
                    },
                    None => it.replicas.clone().into(),
                };
                (it.partition, assigned)
            });
            topics.insert(name.clone(), assignment.collect());
        }
        let live = (metadata.brokers.into_iter()).map(|(id, broker)| BrokerInfo {
            id,
            endpoints: Vec::new(),
            rack: broker.rack,
        });
        Ok(Self { live: live.collect(), topics, missing, moves })
    }

    async fn ensure_none_missing(&self, admin: &Admin) -> anyhow::Result<()> {
        let Some(name) = self.missing.first() else { return Ok(()) };
        Err(no_such_topic(name, admin.metadata(Topics::All).await?.topics.keys()))
    }

    fn warn_of_missing(&self) {
        for name in &self.missing {
            say_error!("Topic '{name}' does not exist, and is left out of the plan.");
        }
    }

    /// Whether a broker has a rate that no move needs.
    async fn has_idle_throttle(&self, admin: &Admin) -> anyhow::Result<bool> {
        for broker in self.live_ids().into_iter().filter(|_| self.moves.is_empty()) {
            let config = admin.config(&ConfigResource::Broker(Some(broker))).await?;
            if config.iter().any(|it| it.source == Source::DynamicBroker && is_throttle(&it.name)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn live_ids(&self) -> Vec<BrokerId> {
        self.live.iter().map(|broker| broker.id).collect()
    }

    /// The replicas of each partition, without those that a move is adding.
    fn origins(&self) -> ReassignmentPlan {
        replicas_of(&self.topics, ReplicaAssignment::origin)
    }
}

pub async fn generate(args: &Args, admin: &Admin, topics: &[TopicName]) -> anyhow::Result<()> {
    let state = State::read(admin, topics).await?;
    state.ensure_none_missing(admin).await?;
    args.propose(&state.live, state.topics)
}

#[derive(Serialize)]
struct Listed {
    #[serde(flatten)]
    partition: TopicPartition,
    #[serde(flatten)]
    reassignment: Reassignment,
}

pub async fn list(args: &Args, admin: &Admin) -> anyhow::Result<()> {
    let moves = admin.reassignments().await?.into_iter();
    let listed = moves.map(|(partition, reassignment)| Listed { partition, reassignment });
    args.output.print(&listed.collect_vec(), |out, listed| {
        if listed.is_empty() {
            return writeln!(out, "No partition reassignments found.");
        }
        writeln!(out, "Current partition reassignments:")?;
        listed.iter().try_for_each(|Listed { partition, reassignment: it }| {
            let lists =
                [("replicas", &it.replicas), ("adding", &it.adding), ("removing", &it.removing)];
            let lists = lists.into_iter().filter(|(_, ids)| !ids.is_empty());
            let lists = lists.map(|(name, ids)| format!("{name}: {}.", ids.iter().format(",")));
            writeln!(out, "{partition}: {}", lists.format(" "))
        })
    })
}

pub async fn run(args: &Args, admin: &Admin, plan: &Plan) -> anyhow::Result<()> {
    let state = State::read(admin, &plan.topics()).await?;
    // A topic may have been deleted since the plan started. If that leaves nothing to do, its name
    // is more likely mistyped.
    let has_work = !state.topics.is_empty()
        || (!args.preserve_throttles && state.has_idle_throttle(admin).await?);
    if args.execute || !has_work {
        state.ensure_none_missing(admin).await?;
    }
    let (origins, remaining) = (state.origins(), plan.only(&state.topics));
    remaining.check_partitions(&origins)?;
    if args.cancel {
        state.warn_of_missing();
        return cancel(args, admin, &remaining, &state).await;
    }
    if args.execute {
        execute(args, admin, plan, &state).await?;
    }
    if args.wait {
        follow(admin, plan, &origins, async || Ok(steps(admin, plan).await?.0)).await?;
    }
    if args.verify || args.wait {
        verify(args, admin, plan).await?;
    }
    Ok(())
}

async fn execute(args: &Args, admin: &Admin, plan: &Plan, state: &State) -> anyhow::Result<()> {
    ensure!(
        args.additional || state.moves.is_empty(),
        "Nothing was started, because partitions are being moved (see --list); add --additional \
         to start this plan too, or to change the throttle"
    );
    plan.check_places(&state.live_ids(), admin).await?;
    let mut origins = state.origins();
    origins.retain(|id, _| plan.replicas.contains_key(id));
    say!("Current partition replica assignment\n\n{}\n", to_json(&origins));
    say!("Save this to use as the --reassignment-json-file option during rollback");
    if args.throttle.is_set() && !args.wait {
        say!(
            "Warning: You must run --verify periodically, until the reassignment completes, to \
             ensure the throttle is removed."
        );
    }
    if let rate @ 0.. = args.throttle.between_brokers {
        throttle_between_brokers(admin, plan, state, &origins, rate).await?;
        say!("The inter-broker throttle limit was set to {rate} B/s");
    }
    if let rate @ 0.. = args.throttle.between_directories {
        let changes = set([(RATE_BETWEEN_DIRECTORIES, rate.to_string())]);
        for &broker in plan.log_dirs.keys() {
            admin.change_config(&ConfigResource::Broker(Some(broker)), &changes).await?;
        }
        say!("The replica-alter-dir throttle limit was set to {rate} B/s");
    }

    // Directories are requested first, so that a broker creates a new replica in the right one.
    let mut waiting = plan.log_dirs.clone();
    request_log_dirs(admin, &mut waiting).await?;
    let targets = plan.replicas.iter().map(|(id, replicas)| (id, Some(replicas.as_slice())));
    ensure_accepted("started", &admin.reassign(targets).await?)?;
    let (s, partitions) = (plural(plan.replicas.len()), plan.replicas.keys().join(","));
    say!("Successfully started partition reassignment{s} for {partitions}");
    insist_on_log_dirs(admin, waiting, args.timeout()).await?;
    say_moving(&plan.log_dirs)
}

/// Throttles the old replicas as leaders and the new ones as followers. A topic's lists are
/// replaced, so they have to cover the moves that are already under way too.
async fn throttle_between_brokers(
    admin: &Admin,
    plan: &Plan,
    state: &State,
    origins: &ReassignmentPlan,
    rate: i64,
) -> anyhow::Result<()> {
    let running = state.moves.iter().map(|(id, it)| (id, (it.origin(), &it.adding)));
    let planned = plan.replicas.iter().map(|(id, target)| (id, (origins[id].clone(), target)));
    let moves: BTreeMap<_, _> = running.chain(planned).collect();
    let involved: BTreeSet<_> =
        moves.values().flat_map(|(old, new)| old.iter().chain(*new)).collect();
    let lists = throttle::lists(moves.iter().map(|(&id, (old, new))| (id, &old[..], &new[..])));
    for (topic, lists) in lists {
        let [leaders, followers] = lists.map(|entries| entries.iter().join(","));
        let changes = set([(LEADER_REPLICAS, leaders), (FOLLOWER_REPLICAS, followers)]);
        admin.change_config(&ConfigResource::Topic(topic.clone()), &changes).await?;
    }
    // A broker's settings are changed only at that broker, and a plan may be leaving a dead one.
    let changes = set(throttle::RATES.map(|name| (name, rate.to_string())));
    for broker in state.live_ids().into_iter().filter(|id| involved.contains(id)) {
        admin.change_config(&ConfigResource::Broker(Some(broker)), &changes).await?;
    }
    Ok(())
}

fn set<const N: usize>(settings: [(&str, String); N]) -> BTreeMap<String, ConfigChange> {
    settings.map(|(name, value)| (name.to_owned(), ConfigChange::Set(value))).into()
}

async fn cancel(args: &Args, admin: &Admin, plan: &Plan, state: &State) -> anyhow::Result<()> {
    let (moving, others): (Vec<_>, Vec<_>) =
        state.moves.keys().partition(|id| plan.replicas.contains_key(id));
    let mut refused = admin.reassign(moving.iter().map(|&id| (id, None))).await?;
    let ended = |error: &ClusterError| error.code() == Some(ErrorCode::NoReassignmentInProgress);
    let cancelled = moving.into_iter().filter(|id| !refused.contains_key(id)).collect_vec();
    refused.retain(|_, error| !ended(error));
    ensure_accepted("cancelled", &refused)?;
    if cancelled.is_empty() {
        say!("None of the specified partition reassignments are active.");
    } else {
        let (s, partitions) = (plural(cancelled.len()), cancelled.iter().join(","));
        say!("Successfully cancelled partition reassignment{s} for: {partitions}");
    }

    // A move between directories is cancelled by asking for the directory that the replica is in.
    let mut back = LogDirs::new();
    for (&broker, wanted) in plan.log_dirs.iter().filter(|(id, _)| state.live_ids().contains(id)) {
        for (id, place) in places(&admin.log_dirs(broker).await?) {
            if let (Some(current), Some(_)) = (place.current, place.future)
                && wanted.contains_key(id)
            {
                back.entry(broker).or_default().insert(id.clone(), current.to_owned());
            }
        }
    }
    if back.is_empty() {
        say!("None of the specified partition moves are active.");
    }
    // A replica that the cancelled reassignment was adding may be gone by now, and needs nothing.
    request_log_dirs(admin, &mut back.clone()).await?;
    say_moving(&back)?;

    if !args.preserve_throttles && !others.is_empty() {
        clear_lists(admin, state, others).await?;
        say_error!("{THROTTLE_STAYS}");
    } else if !args.preserve_throttles {
        clear_throttles(admin, plan, state).await?;
        say!("{}", cleared(plan, state));
    }
    Ok(())
}

async fn verify(args: &Args, admin: &Admin, plan: &Plan) -> anyhow::Result<()> {
    let mut backoff = Backoff::new(METADATA_LAG);
    let (steps, state) = loop {
        let (steps, state) = steps(admin, plan).await?;
        if count(&steps, Progress::Failed) == 0 || !backoff.pause().await {
            break (steps, state);
        }
    };
    state.warn_of_missing();
    let plan = &plan.only(&state.topics);
    let has_ended = count(&steps, Progress::UnderWay) == 0;
    // The rates on the brokers also hold back the moves of other plans.
    let clears = has_ended && state.moves.is_empty() && !args.preserve_throttles;
    if clears {
        clear_throttles(admin, plan, &state).await?;
    } else if has_ended && !args.preserve_throttles {
        clear_lists(admin, &state, state.moves.keys()).await?;
        say_error!("{THROTTLE_STAYS}");
    }
    args.output.print(&json!({"steps": steps, "throttle_removed": clears}), |out, _| {
        writeln!(out, "Status of partition reassignment:")?;
        write_lines(out, steps.iter().filter(|step| step.broker.is_none()))?;
        write_lines(out, steps.iter().filter(|step| step.broker.is_some()))?;
        if clears { writeln!(out, "{}", cleared(plan, &state)) } else { Ok(()) }
    })?;
    ensure_none_failed(&steps)
}

/// Without steps, Kafka prints an empty line.
fn write_lines<'a>(out: &mut dyn Write, steps: impl Iterator<Item = &'a Step>) -> io::Result<()> {
    writeln!(out, "{}", steps.map(|step| &step.line).format("\n"))
}

async fn steps(admin: &Admin, plan: &Plan) -> anyhow::Result<(Vec<Step>, State)> {
    let state = State::read(admin, &plan.topics()).await?;
    let (current, plan) = (state.origins(), plan.only(&state.topics));
    plan.check_partitions(&current)?;
    let mut steps = Vec::new();
    for (id, wanted) in &plan.replicas {
        let (progress, line) = if state.moves.contains_key(id) {
            (Progress::UnderWay, format!("Reassignment of partition {id} is still in progress."))
        } else if current[id] == *wanted {
            (Progress::Completed, format!("Reassignment of partition {id} is completed."))
        } else {
            let (current, wanted) = (current[id].iter().format(","), wanted.iter().format(","));
            let line = format!(
                "There is no active reassignment of partition {id}, but replica set is {current} \
                 rather than {wanted}."
            );
            (Progress::Failed, line)
        };
        steps.push(Step { partition: id.clone(), broker: None, progress, line });
    }
    for (&broker, wanted) in &plan.log_dirs {
        let directories = admin.log_dirs(broker).await?;
        let places = places(&directories);
        steps.extend(wanted.iter().map(|(id, path)| {
            let place = places.get(id).copied().unwrap_or_default();
            let (progress, line) = place.judge(id, broker, path, state.moves.contains_key(id));
            Step { partition: id.clone(), broker: Some(broker), progress, line }
        }));
    }
    Ok((steps, state))
}

/// The log directory that a replica is in, and the one that it is being copied to.
#[derive(Clone, Copy, Default)]
struct Place<'a> {
    current: Option<&'a str>,
    future: Option<&'a str>,
}

fn places(directories: &[LogDir]) -> HashMap<&TopicPartition, Place<'_>> {
    let mut places: HashMap<_, Place> = HashMap::new();
    for directory in directories {
        for (id, replica) in &directory.replicas {
            let place = places.entry(id).or_default();
            let path = if replica.is_future { &mut place.future } else { &mut place.current };
            *path = Some(&directory.path);
        }
    }
    places
}

impl Place<'_> {
    fn judge(
        self,
        id: &TopicPartition,
        broker: BrokerId,
        wanted: &str,
        is_reassigned: bool,
    ) -> (Progress, String) {
        let (replica, partition) = (
            format!("Reassignment of replica {id}-{broker}"),
            format!("Partition {id} on broker {broker}"),
        );
        match (self.current, self.future) {
            (Some(current), None) if current == wanted => {
                (Progress::Completed, format!("{replica} completed successfully."))
            }
            (Some(current), None) => (
                Progress::Failed,
                format!("{partition} is not being moved from log dir {current} to {wanted}."),
            ),
            (Some(_), Some(future)) if future != wanted => (
                Progress::Failed,
                format!("{partition} is being moved to log dir {future} instead of {wanted}."),
            ),
            (None, _) if !is_reassigned => (
                Progress::Failed,
                format!(
                    "Partition {id} cannot be found in any live log directory on broker {broker}."
                ),
            ),
            _ => (Progress::UnderWay, format!("{replica} is still in progress.")),
        }
    }
}

/// Takes the throttle off the plan's topics and off every broker that runs. The plan does not tell
/// which brokers its partitions came from.
async fn clear_throttles(admin: &Admin, plan: &Plan, state: &State) -> anyhow::Result<()> {
    let rates = delete(&[&throttle::RATES[..], &[RATE_BETWEEN_DIRECTORIES]].concat());
    let live = state.live_ids();
    for &broker in &live {
        admin.change_config(&ConfigResource::Broker(Some(broker)), &rates).await?;
    }
    clear_lists(admin, state, []).await?;
    for down in plan.replicas.values().flatten().unique().filter(|id| !live.contains(id)) {
        say_error!("Broker {down} is not running, and keeps its throttle until the next --verify.");
    }
    Ok(())
}

/// Takes the lists of throttled replicas off those of the plan's topics that are not `moving`. No
/// other plan would, and they would slow a replica's recovery whenever a rate is set.
async fn clear_lists(
    admin: &Admin,
    state: &State,
    moving: impl IntoIterator<Item = &TopicPartition>,
) -> anyhow::Result<()> {
    let moving: BTreeSet<_> = moving.into_iter().map(|id| &id.topic).collect();
    let lists = delete(&[LEADER_REPLICAS, FOLLOWER_REPLICAS]);
    for topic in state.topics.keys().filter(|topic| !moving.contains(topic)) {
        admin.change_config(&ConfigResource::Topic(topic.clone()), &lists).await?;
    }
    Ok(())
}

fn delete(names: &[&str]) -> BTreeMap<String, ConfigChange> {
    names.iter().map(|&name| (name.to_owned(), ConfigChange::Delete)).collect()
}

/// What is printed for [`clear_throttles`].
fn cleared(plan: &Plan, state: &State) -> String {
    let (brokers, topics) = (state.live_ids(), plan.topics());
    let line = |kind: &str, count: usize, names: String| {
        let s = plural(count);
        (count > 0).then(|| format!("Clearing {kind}-level throttles on {kind}{s} {names}"))
    };
    let brokers = line("broker", brokers.len(), brokers.iter().join(","));
    brokers.into_iter().chain(line("topic", topics.len(), topics.iter().join(","))).join("\n")
}

fn say_moving(log_dirs: &LogDirs) -> anyhow::Result<()> {
    for (broker, moves) in log_dirs {
        for (id, path) in moves {
            say!(
                "Successfully started moving log directory to {path} for replica {id} with broker \
                 {broker} "
            );
        }
    }
    Ok(())
}

pub fn ensure_accepted(
    done: &str,
    refused: &BTreeMap<TopicPartition, ClusterError>,
) -> anyhow::Result<()> {
    if refused.is_empty() {
        return Ok(());
    }
    let causes = refused.iter().map(|(id, error)| format!("{id} ({error})"));
    bail!("The plan was {done} except for {}", causes.format(", "))
}

pub fn plural(count: usize) -> &'static str {
    if count == 1 { "" } else { "s" }
}
