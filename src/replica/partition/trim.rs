//! Deletes records on request, and waits for the followers to have done the same.

use std::pin::pin;

use super::Partition;
use crate::ids::Offset;
use crate::protocol::ErrorCode;

impl Partition {
    /// Raises the log start, by default to the high watermark, and returns where to.
    pub fn delete_records(&self, before: Option<Offset>) -> Result<Offset, ErrorCode> {
        let mut state = self.state.lock();
        state.leader()?;
        if !self.log.config().cleanup_policy.delete {
            return Err(ErrorCode::PolicyViolation);
        }
        let high_watermark = self.log.offsets().high_watermark;
        let before = before.unwrap_or(high_watermark);
        if !(Offset(0)..=high_watermark).contains(&before) {
            return Err(ErrorCode::OffsetOutOfRange);
        }
        self.log.raise_log_start(before);
        state.subscribers.wake_all();
        Ok(before)
    }

    /// Waits until no live replica holds records before `offset`, and returns the low watermark.
    pub async fn low_watermark_reaches(&self, offset: Offset) -> Result<Offset, ErrorCode> {
        let mut brokers = self.context.metadata.watch();
        loop {
            let trimmed = pin!(self.trimmed.notified());
            match self.low_watermark()? {
                Some(low_watermark) if low_watermark >= offset => return Ok(low_watermark),
                _ => tokio::select! {
                    () = trimmed => {}
                    _ = brokers.changed() => {}
                },
            }
        }
    }

    /// The least log start among the live replicas, unless one of them is yet to be heard from.
    fn low_watermark(&self) -> Result<Option<Offset>, ErrorCode> {
        let state = self.state.lock();
        let own = self.log.offsets().log_start;
        let view = self.context.metadata.view();
        let mut live = state.leader()?.followers().filter(|(id, _)| view.brokers.contains_key(id));
        Ok(live.try_fold(own, |least, (_, extent)| Some(least.min(extent?.log_start))))
    }
}
