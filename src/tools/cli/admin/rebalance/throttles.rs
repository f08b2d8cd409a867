//! Throttles a batch, and afterwards leaves every setting as the operator had it.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::try_join_all;
use itertools::Itertools;
use zurau_client::admin::{Admin, ConfigResource};
use zurau_client::cluster::Topics;
use zurau_wire::config::{Described, Source, items};
use zurau_wire::ids::{BrokerId, TopicName};

use super::journal::{Journal, change_config, config};
use super::survey::newest_metadata;
use crate::cli::admin::reassign::throttle::{
    self, FOLLOWER_REPLICAS, LEADER_REPLICAS, Lists, RATES,
};

const DEFAULT_RATE: u64 = 50_000_000;
const LISTS: [&str; 2] = [LEADER_REPLICAS, FOLLOWER_REPLICAS];
/// A list that holds only this throttles every replica.
const EVERY_REPLICA: &str = "*";

/// A limit that the operator has set is not raised unless they ask for that.
pub async fn default_rate(admin: &Admin, journal: &Journal) -> anyhow::Result<u64> {
    let unthrottled = live(admin).await?.into_iter().filter(|id| !journal.rates.contains_key(id));
    let settings = try_join_all(unthrottled.map(|id| async move {
        anyhow::Ok(admin.config(&ConfigResource::Broker(Some(id))).await?)
    }));
    let rates = settings.await?.into_iter().flatten().filter(|it| RATES.contains(&&*it.name));
    let rates = rates.filter_map(|it| it.value?.parse().ok());
    Ok(rates.fold(DEFAULT_RATE, u64::min).max(1))
}

async fn live(admin: &Admin) -> anyhow::Result<BTreeSet<BrokerId>> {
    Ok(newest_metadata(admin, Topics::Named(&[])).await?.brokers.into_keys().collect())
}

/// The entries that throttle the batch. A move that copies nothing needs none.
fn needed(journal: &Journal) -> BTreeMap<TopicName, Lists> {
    let [origins, targets] = journal.batch();
    let moves =
        origins.iter().zip(targets.values()).map(|((id, old), new)| (id, &old[..], &new[..]));
    let copying = moves.filter(|(_, old, new)| new.iter().any(|id| !old.contains(id)));
    throttle::lists(copying).into_iter().map(|(topic, lists)| (topic.clone(), lists)).collect()
}

/// The lists as they are now. A topic that has been deleted is left out.
async fn lists_of(
    admin: &Admin,
    topics: impl Iterator<Item = &TopicName>,
) -> anyhow::Result<BTreeMap<TopicName, Lists>> {
    let configs = admin.topic_configs(&topics.cloned().collect_vec()).await?;
    let lists = |settings: Vec<Described>| {
        LISTS.map(|name| {
            let text =
                settings.iter().find(|it| it.name == name).and_then(|it| it.value.as_deref());
            items(text.unwrap_or_default()).map(str::to_owned).collect()
        })
    };
    Ok(configs.into_iter().map(|(topic, settings)| (topic, lists(settings))).collect())
}

async fn change_lists(
    admin: &Admin,
    topic: &TopicName,
    old: Lists,
    new: Lists,
) -> anyhow::Result<()> {
    if old == new {
        return Ok(());
    }
    let values = new.map(|entries| (!entries.is_empty()).then(|| entries.iter().join(",")));
    change_config(admin, &ConfigResource::Topic(topic.clone()), LISTS.into_iter().zip(values)).await
}

/// Stores the journal, with what the operator had set, and then throttles its batch.
pub async fn apply(admin: &Admin, journal: &mut Journal, rate: u64) -> anyhow::Result<()> {
    let needed = needed(journal);
    let present = lists_of(admin, needed.keys()).await?;
    for (topic, lists) in &present {
        // After an interruption the lists hold our entries too, but the journal knows the truth.
        let listed = || [0, 1].map(|side| &lists[side] & &needed[topic][side]);
        journal.listed.entry(topic.clone()).or_insert_with(listed);
    }
    let mut brokers = live(admin).await?;
    let involved = journal.batch().into_iter().flat_map(BTreeMap::into_values).flatten();
    let involved: BTreeSet<_> = involved.filter(|_| !needed.is_empty()).collect();
    brokers.retain(|id| involved.contains(id));
    let wanted = [(); 2].map(|()| Some(rate.to_string()));
    let mut differing = Vec::new();
    for id in brokers {
        let resource = ConfigResource::Broker(Some(id));
        let settings = config(admin, &resource).await?;
        let own = settings.iter().filter(|it| it.source == Source::DynamicBroker);
        let rates = RATES.map(|name| own.clone().find(|it| it.name == name)?.value.clone());
        differing.extend((rates != wanted).then_some(resource));
        journal.rates.entry(id).or_insert(rates);
    }
    journal.store(admin).await?;

    for resource in differing {
        change_config(admin, &resource, RATES.into_iter().zip(wanted.clone())).await?;
    }
    for (topic, old) in present {
        let new = [0, 1].map(|side| match &old[side] {
            all if all.contains(EVERY_REPLICA) => all.clone(),
            some => some | &needed[&topic][side],
        });
        change_lists(admin, &topic, old, new).await?;
    }
    Ok(())
}

/// Takes the batch's entries off the topics' lists, and the batch out of the journal.
pub async fn unlist(admin: &Admin, journal: &mut Journal) -> anyhow::Result<()> {
    let needed = needed(journal);
    for (topic, old) in lists_of(admin, journal.listed.keys()).await? {
        let Some(needed) = needed.get(&topic) else { continue };
        let new = [0, 1].map(|side| &old[side] - &(&needed[side] - &journal.listed[&topic][side]));
        change_lists(admin, &topic, old, new).await?;
    }
    journal.set_batch(&[]);
    Ok(())
}

/// Puts back the rates of the brokers that run. The others stay in the journal.
pub async fn restore_rates(admin: &Admin, journal: &mut Journal) -> anyhow::Result<()> {
    for id in live(admin).await? {
        if let Some(rates) = journal.rates.get(&id).cloned() {
            let resource = ConfigResource::Broker(Some(id));
            change_config(admin, &resource, RATES.into_iter().zip(rates)).await?;
            journal.rates.remove(&id);
        }
    }
    Ok(())
}
