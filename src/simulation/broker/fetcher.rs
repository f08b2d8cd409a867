//! A follower's loop, as in `replica::fetcher`: cut the log by the real rule, then copy.

use std::rc::Rc;

use super::{Broker, Replica};
use crate::ids::{BrokerId, LeaderEpoch, Offset, TopicPartition};
use crate::protocol::ErrorCode;
use crate::replica::fetcher::truncation::{Cut, cut};
use crate::simulation::Rule;
use crate::simulation::budget::Evidence;
use crate::simulation::disk::Batch;
use crate::simulation::network::Straggling;
use crate::simulation::scheduler::{Millis, pick, sleep, timeout};

/// `replica.fetch.wait.max.ms`.
const MAX_WAIT: Millis = 200;
const LONGEST_BACKOFF: Millis = 150;

struct Fetcher {
    broker: Rc<Broker>,
    replica: Rc<Replica>,
    leader: BrokerId,
}

/// Runs for one leader epoch.
pub(super) async fn follow(broker: Rc<Broker>, replica: Rc<Replica>, leader: BrokerId) {
    let fetcher = Fetcher { broker, replica, leader };
    let (mut is_aligned, mut backoff) = (false, 0);
    loop {
        let step = if is_aligned { fetcher.copy().await } else { fetcher.align().await };
        is_aligned = step.unwrap_or(is_aligned);
        backoff = if step.is_ok() { 0 } else { (2 * backoff + 10).min(LONGEST_BACKOFF) };
        sleep(backoff).await;
    }
}

/// Each step says whether the log is now a prefix of the leader's.
impl Fetcher {
    async fn ask<T: 'static>(
        &self,
        request: impl AsyncFnOnce(Rc<Broker>, Rc<Replica>) -> Result<T, ErrorCode> + 'static,
    ) -> Result<T, ErrorCode> {
        let (id, epoch) = (self.replica.id.clone(), self.replica.epoch.get());
        let admitted = async move |leader: Rc<Broker>| {
            let replica = admitted(&leader, &id, epoch)?;
            let answer = request(leader.clone(), replica).await;
            admitted(&leader, &id, epoch).and(answer)
        };
        let from = self.broker.node();
        self.broker.world.call(from, self.leader, Straggling::Possible, admitted).await
    }

    async fn align(&self) -> Result<bool, ErrorCode> {
        let latest = self.replica.log.borrow().epochs.latest();
        let leaders = match latest.filter(|_| !self.broker.world.breaks(Rule::TruncationByEpoch)) {
            None => None,
            Some(latest) => {
                self.ask(async move |_, replica| {
                    let log = replica.log.borrow();
                    Ok(log.epochs.end_of(latest, log.end()))
                })
                .await?
            }
        };
        let log = self.replica.log.borrow();
        let cut = cut(leaders, |epoch| log.epochs.end_of(epoch, log.end()), log.high_watermark);
        drop(log);
        let (Cut::Final(offset) | Cut::AskAgain(offset)) = cut;
        self.truncate(offset);
        Ok(matches!(cut, Cut::Final(_)))
    }

    async fn copy(&self) -> Result<bool, ErrorCode> {
        let me = Evidence::of(&self.broker.world, self.broker.id);
        let offset = self.replica.log.borrow().end();
        let fetched =
            self.ask(async move |leader, replica| serve(leader, replica, me, offset).await);
        match fetched.await {
            Err(ErrorCode::OffsetOutOfRange) => {
                self.truncate(self.ask(async |_, replica| Ok(replica.log.borrow().end())).await?);
            }
            fetched => {
                let ((batches, high_watermark), mut log) =
                    (fetched?, self.replica.log.borrow_mut());
                batches.into_iter().for_each(|batch| log.push(batch));
                if high_watermark.min(log.end()) > log.high_watermark {
                    log.raise_high_watermark(high_watermark);
                    self.broker.world.ledgers.touch(&self.replica.id);
                }
            }
        }
        Ok(true)
    }

    fn truncate(&self, offset: Offset) {
        let (world, id, mut log) =
            (&self.broker.world, &self.replica.id, self.replica.log.borrow_mut());
        if offset < log.end() {
            world.note("log truncated", format_args!("{id} on {} to {offset}", self.broker.id));
            world.ledgers.touch(id);
        }
        log.truncate(offset);
    }
}

fn admitted(
    leader: &Broker,
    id: &TopicPartition,
    epoch: LeaderEpoch,
) -> Result<Rc<Replica>, ErrorCode> {
    let replica = leader.replica(id)?;
    replica.admit(leader, epoch).map(|()| replica)
}

/// The leader's side of a fetch: some batches, and its high watermark.
async fn serve(
    leader: Rc<Broker>,
    replica: Rc<Replica>,
    follower: Evidence,
    offset: Offset,
) -> Result<(Vec<Rc<Batch>>, Offset), ErrorCode> {
    replica.fetched(&leader, follower, offset)?;
    let epoch = replica.epoch.get();
    let is_news =
        || replica.log.borrow().end() > offset || replica.epoch.get() != epoch || !replica.leads();
    timeout(MAX_WAIT, replica.changed.until(is_news)).await;
    let log = replica.log.borrow();
    let batches = log.batches.iter().skip(offset.0 as usize).take(pick(&[1, 8, 64]));
    Ok((batches.cloned().collect(), log.high_watermark))
}
