//! Administration through the brokers. Each call finds the right broker and retries what may pass.

mod acls;
mod configs;
mod log_dirs;
mod offsets;
mod partitions;
mod topics;

use std::collections::BTreeMap;

use futures_util::future::join_all;
use itertools::Itertools;
use zurau_wire::ids::{BrokerId, TopicPartition};
use zurau_wire::protocol::{ErrorCode, Request};

pub use self::configs::{ConfigChange, ConfigResource};
pub use self::log_dirs::{LogDir, StoredReplica};
pub use self::offsets::{Isolation, Position};
pub use self::partitions::Election;
pub use self::topics::Layout;
use super::cluster::{Cluster, ClusterError, Metadata, Topics};

/// What became of each partition in a call.
pub type PerPartition<T> = BTreeMap<TopicPartition, Result<T, ErrorCode>>;

#[derive(Clone)]
pub struct Admin {
    cluster: Cluster,
}

impl Admin {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster }
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub async fn metadata(&self, topics: Topics<'_>) -> Result<Metadata, ClusterError> {
        self.cluster.retry(|| self.cluster.metadata(topics)).await
    }

    /// What one broker in particular has heard from the controller.
    pub async fn metadata_at(
        &self,
        broker: BrokerId,
        topics: Topics<'_>,
    ) -> Result<Metadata, ClusterError> {
        self.cluster.call(broker, &topics.request()).await.map(Metadata::from)
    }

    /// How long a broker may hold a request, so that its answer comes before we give up.
    fn broker_timeout_ms(&self) -> i32 {
        (self.cluster.options().timeout.as_millis() * 9 / 10).try_into().unwrap_or(i32::MAX)
    }

    /// `error_codes` picks out of a response the codes that would say the controller has moved.
    async fn ask_controller<R: Request>(
        &self,
        request: &R,
        error_codes: impl Fn(&R::Response) -> Vec<i16>,
    ) -> Result<R::Response, ClusterError> {
        let attempt = || async {
            let response = self.cluster.call(self.cluster.controller().await?, request).await?;
            if error_codes(&response).contains(&ErrorCode::NotController.code()) {
                return Err(ClusterError::NoController);
            }
            Ok(response)
        };
        self.cluster.retry(attempt).await
    }

    /// Puts to each leader, all at once, the questions about its partitions. A partition whose
    /// leader has just moved is asked about again; one without a leader fails at once.
    async fn ask_leaders<Question: Copy, T, Answers>(
        &self,
        questions: &BTreeMap<TopicPartition, Question>,
        ask: impl Fn(BrokerId, BTreeMap<TopicPartition, Question>) -> Answers,
    ) -> Result<PerPartition<T>, ClusterError>
    where
        Answers: Future<Output = Result<PerPartition<T>, ClusterError>>,
    {
        let mut open = questions.clone();
        let mut results = PerPartition::new();
        let mut patience = self.cluster.patience();
        loop {
            let topics = open.keys().map(|id| id.topic.clone()).dedup().collect_vec();
            let metadata = self.metadata(Topics::Named(&topics)).await?;
            let mut by_leader: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
            open.retain(|id, &mut question| match metadata.leader(id) {
                Ok(leader) => {
                    by_leader.entry(leader).or_default().insert(id.clone(), question);
                    true
                }
                Err(code) => {
                    results.insert(id.clone(), Err(code));
                    false
                }
            });

            let mut failure = None;
            for answers in join_all(by_leader.into_iter().map(|(id, some)| ask(id, some))).await {
                match answers {
                    Ok(answers) => results.extend(answers),
                    Err(error) if error.is_retriable() => failure = Some(error),
                    Err(error) => return Err(error),
                }
            }
            open.retain(|id, _| match results.get(id) {
                Some(answer) => answer.as_ref().is_err_and(ErrorCode::is_retriable),
                None => true,
            });
            if open.is_empty() {
                return Ok(results);
            }
            if !patience.pause().await {
                for id in open.into_keys() {
                    results.entry(id).or_insert(Err(ErrorCode::RequestTimedOut));
                }
                return failure.map_or(Ok(results), Err);
            }
        }
    }
}
