//! Following folders of notifications that every broker reads, such as `/config/changes`.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::select_all;

use crate::error::skip_malformed;
use crate::{Result, Watch, Zookeeper};

/// How long a notification stays for other brokers to read.
const KEPT_MS: i64 = 15 * 60 * 1000;

/// Good for one session, and until a call fails or is cancelled.
pub(crate) struct Feed {
    pub session: Zookeeper,
    folders: &'static [&'static str],
    watches: Vec<Watch>,
    /// The paths and creation times of the notifications that were read and still exist.
    seen: BTreeMap<String, i64>,
}

impl Feed {
    /// Waits for a session, and passes over the notifications that are there already.
    pub async fn open(zookeeper: &Zookeeper, folders: &'static [&'static str]) -> Result<Self> {
        let session = zookeeper.session().await?;
        let mut feed = Self { session, folders, watches: Vec::new(), seen: BTreeMap::new() };
        feed.read().await?;
        Ok(feed)
    }

    /// Waits for a change, and gives what the new notifications name, each thing once.
    pub async fn next<T: Ord>(&mut self, decode: fn(&str, &[u8]) -> Result<T>) -> Result<Vec<T>> {
        let fired: Vec<_> = self.watches.drain(..).map(|watch| Box::pin(watch.fired())).collect();
        select_all(fired).await;
        let news = self.read().await?;
        // The broker is about to act on these changes, so it must notice if they are ever lost.
        if !news.is_empty() {
            self.session.checkpoint().await?;
        }
        let named = news.iter().filter_map(|(path, data)| skip_malformed(decode(path, data)));
        Ok(named.collect::<BTreeSet<T>>().into_iter().collect())
    }

    /// Watches again, and gives the path and data of each notification not seen yet.
    async fn read(&mut self) -> Result<Vec<(String, Vec<u8>)>> {
        let mut present = BTreeSet::new();
        for folder in self.folders {
            self.watches.push(self.session.watch_children(folder).await?);
            let names = self.session.list(folder).await?.unwrap_or_default();
            present.extend(names.iter().map(|name| format!("{folder}/{name}")));
        }
        self.seen.retain(|path, _| present.remove(path));
        let new = Vec::from_iter(present);
        let read: Vec<(String, (Vec<u8>, i64))> = (self.session)
            .get_each(&new, String::clone, |_, data, stat| Ok((data.to_vec(), stat.ctime)))
            .await?;
        self.seen.extend(read.iter().map(|(path, (_, created_ms))| (path.clone(), *created_ms)));
        self.purge().await?;
        Ok(read.into_iter().map(|(path, (data, _))| (path, data)).collect())
    }

    /// Deletes the notifications that are old by ZooKeeper's own clock, as the newest one shows it.
    async fn purge(&self) -> Result<()> {
        let now_ms = self.seen.values().copied().max().unwrap_or_default();
        let old = self.seen.iter().filter(|&(_, created_ms)| now_ms - created_ms > KEPT_MS);
        let old = old.map(|(path, _)| path.clone()).collect();
        self.session.unfenced().delete_each(old).await
    }
}
