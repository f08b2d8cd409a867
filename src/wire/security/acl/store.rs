//! Reading, adding and removing ACLs in ZooKeeper, for brokers and for `zurau acls` alike.

use itertools::Itertools;
use zurau_zk::{Result, Zookeeper};

use super::{Acls, Entries, Filter, Matching, ResourcePattern};

pub async fn select(zookeeper: &Zookeeper, filter: &Filter) -> Result<Acls> {
    let mut patterns = zookeeper.acl_patterns().await?;
    patterns.retain(|pattern| filter.takes_pattern(pattern));
    let stored = zookeeper.acls(&patterns).await?.into_iter();
    let stored = stored.map(|(pattern, znode)| Ok((pattern, znode?.value)));
    Ok(filter.select(&stored.collect::<Result<_>>()?))
}

pub async fn add(zookeeper: &Zookeeper, acls: &Acls) -> Result<()> {
    let add = |pattern: &_, entries: &mut Entries| entries.extend(acls[pattern].iter().cloned());
    zookeeper.edit_acls(acls.keys().cloned().collect(), add).await.map(drop)
}

/// Gives what each filter removed. An entry counts for the first filter that takes it.
pub async fn remove(zookeeper: &Zookeeper, filters: &[Filter]) -> Result<Vec<Acls>> {
    // A filter for one name is tried only on the patterns of that name.
    let by_name = (0..filters.len()).into_group_map_by(|&place| {
        filters[place].name.as_deref().filter(|_| filters[place].matching != Matching::Match)
    });
    let takers = |pattern: &ResourcePattern| {
        let candidates = [Some(pattern.name()), None].map(|name| by_name.get(&name).cloned());
        let candidates = candidates.into_iter().flatten().flatten();
        candidates.filter(|&place| filters[place].takes_pattern(pattern)).sorted().collect_vec()
    };
    let mut patterns = zookeeper.acl_patterns().await?;
    patterns.retain(|pattern| !takers(pattern).is_empty());
    let remove = |pattern: &ResourcePattern, entries: &mut Entries| {
        for place in takers(pattern) {
            entries.retain(|entry| !filters[place].takes_entry(entry));
        }
    };

    let mut removed = vec![Acls::new(); filters.len()];
    for (pattern, before) in zookeeper.edit_acls(patterns, remove).await? {
        let takers = takers(&pattern);
        for entry in before {
            if let Some(&place) = takers.iter().find(|&&place| filters[place].takes_entry(&entry)) {
                removed[place].entry(pattern.clone()).or_default().insert(entry);
            }
        }
    }
    Ok(removed)
}
