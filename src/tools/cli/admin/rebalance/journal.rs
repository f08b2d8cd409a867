//! What a rebalance has under way. The cluster keeps it, as JSON in a default setting of the
//! brokers, so that any machine that reaches the brokers can go on or cancel.
//!
//! **Invariant.** A change is noted here before it is made, and forgotten after it is undone.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use zurau_client::admin::{Admin, ConfigChange, ConfigResource};
use zurau_wire::config::{Described, keys};
use zurau_wire::ids::{BrokerId, TopicName};
use zurau_zk::ReassignmentPlan;

use super::Goal;
use super::plan::Move;
use crate::cli::admin::reassign::throttle::Lists;

const SETTING: &str = keys::ZURAU_REBALANCE_JOURNAL.name;
const ALL_BROKERS: ConfigResource = ConfigResource::Broker(None);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Journal {
    /// The process that wrote this. One that finds another owner has been relieved.
    owner: Option<u32>,
    /// This is `None` once the rebalance has ended or is being cancelled.
    pub run: Option<Run>,
    /// The rates that each throttled broker had. An entry outlasts the rebalance if its broker is
    /// down at the end, because only a broker itself changes its settings.
    pub rates: BTreeMap<BrokerId, [Option<String>; 2]>,
    /// The batch: each partition's replicas before and after.
    batch: BTreeMap<TopicName, BTreeMap<i32, [Vec<BrokerId>; 2]>>,
    /// Those of the batch's throttled replicas that their topics listed before.
    pub listed: BTreeMap<TopicName, Lists>,
    /// Whether this process is the owner.
    #[serde(skip)]
    is_ours: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub goal: Goal,
    pub throttle: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Relieved {
    #[error("Another `zurau rebalance` has cancelled this one, or finished it")]
    Cancelled,
    #[error("Another `zurau rebalance` has taken over")]
    TakenOver,
}

/// The settings of a resource, also while the controller changes.
pub async fn config(admin: &Admin, resource: &ConfigResource) -> anyhow::Result<Vec<Described>> {
    Ok(admin.cluster().retry(|| admin.config(resource)).await?)
}

/// Sets each setting to its value, or removes it.
pub async fn change_config(
    admin: &Admin,
    resource: &ConfigResource,
    values: impl IntoIterator<Item = (&'static str, Option<String>)>,
) -> anyhow::Result<()> {
    let change = |value: Option<String>| value.map_or(ConfigChange::Delete, ConfigChange::Set);
    let changes =
        values.into_iter().map(|(name, value)| (name.to_owned(), change(value))).collect();
    Ok(admin.cluster().retry(|| admin.change_config(resource, &changes)).await?)
}

impl Journal {
    pub async fn read(admin: &Admin) -> anyhow::Result<Self> {
        let settings = config(admin, &ALL_BROKERS).await?;
        let Some(stored) = settings.into_iter().find(|it| it.name == SETTING) else {
            return Ok(Self::default());
        };
        let text = stored
            .value
            .with_context(|| format!("The controller hides {SETTING}, as Kafka does"))?;
        serde_json::from_str(&text).with_context(|| {
            format!(
                "The rebalance's notes cannot be read; remove them with `zurau configs \
                 --entity-type brokers --entity-default --alter --delete-config {SETTING}`"
            )
        })
    }

    pub fn is_empty(&self) -> bool {
        self.run.is_none() && self.rates.is_empty() && !self.has_batch()
    }

    pub fn has_batch(&self) -> bool {
        !self.batch.is_empty()
    }

    /// Whether this process has written to the journal, and so may have changed the cluster.
    pub fn is_ours(&self) -> bool {
        self.is_ours
    }

    /// Fails with [`Relieved`] if another process has written since this one read or wrote.
    pub async fn ensure_unchanged(&self, admin: &Admin) -> anyhow::Result<()> {
        match Self::read(admin).await? {
            stored if stored.owner == self.owner => Ok(()),
            Self { run: Some(_), .. } => Err(Relieved::TakenOver.into()),
            Self { run: None, .. } => Err(Relieved::Cancelled.into()),
        }
    }

    pub async fn store(&mut self, admin: &Admin) -> anyhow::Result<()> {
        if self.is_ours || self.owner.is_none() {
            self.ensure_unchanged(admin).await?;
        }
        if self.owner.is_none() {
            // Kafka would store the setting too, but never show its value again.
            let controller = admin.cluster().retry(|| admin.cluster().controller()).await?;
            let known = config(admin, &ConfigResource::Broker(Some(controller))).await?;
            ensure!(
                known.iter().any(|it| it.name == SETTING),
                "The controller, broker {controller}, cannot keep a rebalance's notes; upgrade it, \
                 or give the plan of --output json to `zurau reassign-partitions`"
            );
        }
        let owner = if self.is_ours { self.owner } else { Some(fastrand::u32(..)) };
        let owner = owner.filter(|_| !self.is_empty());
        let text = serde_json::to_string(&Self { owner, ..self.clone() })?;
        change_config(admin, &ALL_BROKERS, [(SETTING, owner.map(|_| text))]).await?;
        (self.owner, self.is_ours) = (owner, owner.is_some());
        Ok(())
    }

    /// Replaces the batch, whose throttled replicas must no longer be listed.
    pub fn set_batch(&mut self, moves: &[Move]) {
        (self.batch, self.listed) = Default::default();
        for Move { id, from, to, .. } in moves {
            let topic = self.batch.entry(id.topic.clone()).or_default();
            topic.insert(id.partition, [from.clone(), to.clone()]);
        }
    }

    /// The replicas of the batch's partitions before and after.
    pub fn batch(&self) -> [ReassignmentPlan; 2] {
        [0, 1].map(|when| {
            let moves = self.batch.iter().flat_map(|(topic, moves)| {
                moves.iter().map(move |(&number, it)| (topic.partition(number), it[when].clone()))
            });
            moves.collect()
        })
    }
}
