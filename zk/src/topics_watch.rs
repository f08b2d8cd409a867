//! Tells which topics are new without listing them all, which a one-shot watch cannot do.
//!
//! No watch names the child that a folder has gained, and a recursive one on `/brokers/topics` would
//! report every partition's state too. But a topic is created with a znode in `/config/topics`, and
//! a recursive watch there names it. That is only a hint, which the count of topics must confirm.

use std::collections::BTreeSet;

use futures_util::FutureExt;
use zookeeper_client::{AddWatchMode, EventType, PersistentWatcher, WatchedEvent};

use crate::{Result, TopicName, Zookeeper, Zxid, paths, trace};

/// The session must have no other watch on `/brokers/topics`, because a server keeps only one kind
/// for each path (ZOOKEEPER-4466).
pub struct TopicsWatch {
    topics: PersistentWatcher,
    settings: PersistentWatcher,
    hints: BTreeSet<TopicName>,
    is_lost: bool,
}

/// The topics at one moment.
pub struct TopicsSummary {
    pub count: usize,
    /// The last creation or removal.
    pub changed: Zxid,
    /// The topics whose settings have been written since the last summary.
    pub hints: BTreeSet<TopicName>,
}

impl Zookeeper {
    /// `None` if the server has no persistent watches.
    pub async fn watch_topics(&self) -> Result<Option<TopicsWatch>> {
        self.request_since_3_6(&self.shared.lacks_persistent_watches, |client| async move {
            let topics = client.watch(paths::TOPICS, AddWatchMode::Persistent).await?;
            let settings = client.watch(paths::TOPIC_SETTINGS, AddWatchMode::PersistentRecursive);
            let (settings, hints) = (settings.await?, BTreeSet::new());
            Ok(TopicsWatch { topics, settings, hints, is_lost: false })
        })
        .await
    }
}

impl TopicsWatch {
    /// Completes when topics have come or gone, or when the watch is lost. Cancel-safe.
    pub async fn fired(&mut self) {
        while !self.is_lost {
            tokio::select! {
                biased;
                event = self.topics.changed() => {
                    trace::watch_fired(&event);
                    self.is_lost =
                        is_loss(&event) || waiting(&mut self.topics).any(|it| is_loss(&it));
                    return;
                }
                // The library would queue these without bound.
                event = self.settings.changed() => self.note_settings(&event),
            }
        }
    }

    fn note_settings(&mut self, event: &WatchedEvent) {
        self.is_lost = is_loss(event);
        if let Some((paths::TOPIC_SETTINGS, name)) = event.path.rsplit_once('/')
            && let Ok(topic) = TopicName::new(name)
        {
            match event.event_type {
                EventType::NodeDeleted => self.hints.remove(&topic),
                _ => self.hints.insert(topic),
            };
        }
    }

    /// The library does not set a persistent watch again after a disconnect, so that ends it.
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    /// `None` if the topics have to be listed.
    pub async fn summary(&mut self, zookeeper: &Zookeeper) -> Result<Option<TopicsSummary>> {
        // An event arrives before any answer that shows its change.
        let Some((_, stat)) = zookeeper.get(paths::TOPICS).await? else { return Ok(None) };
        while !self.is_lost {
            let Some(event) = self.settings.changed().now_or_never() else {
                let (count, changed) = (stat.num_children as usize, Zxid(stat.pzxid));
                let hints = std::mem::take(&mut self.hints);
                return Ok(Some(TopicsSummary { count, changed, hints }));
            };
            self.note_settings(&event);
        }
        Ok(None)
    }
}

fn is_loss(event: &WatchedEvent) -> bool {
    event.event_type == EventType::Session
}

/// A watcher panics if it is asked for an event after the session's end, so stop at a loss.
fn waiting(watcher: &mut PersistentWatcher) -> impl Iterator<Item = WatchedEvent> {
    std::iter::from_fn(|| watcher.changed().now_or_never())
}
