//! The rule by which a follower finds where its log parts from the leader's.

use crate::ids::{LeaderEpoch, Offset};

/// The newest epoch that a log holds at or below the one asked for, and where it ends there.
pub type EpochEnd = (LeaderEpoch, Offset);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// Below this offset the two logs are the same.
    Final(Offset),
    /// The leader named an epoch that we lack. Cut here, and ask about the epoch that is then last.
    AskAgain(Offset),
}

/// Compares the leader's answer about our last epoch with our own log.
pub fn cut(
    leaders: Option<EpochEnd>,
    ours: impl FnOnce(LeaderEpoch) -> Option<EpochEnd>,
    high_watermark: Offset,
) -> Cut {
    // Logs in the old message formats have no epochs. Only what was committed is surely shared.
    let Some((epoch, leaders_end)) = leaders else { return Cut::Final(high_watermark) };
    match ours(epoch) {
        Some((our_epoch, our_end)) if our_epoch == epoch => Cut::Final(our_end.min(leaders_end)),
        Some((_, our_end)) => Cut::AskAgain(our_end),
        None => Cut::Final(leaders_end),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(epoch: i32, offset: i64) -> Option<EpochEnd> {
        Some((LeaderEpoch(epoch), Offset(offset)))
    }

    #[test]
    fn a_shared_epoch_is_cut_where_the_shorter_copy_ends() {
        assert_eq!(cut(end(3, 50), |_| end(3, 70), Offset(9)), Cut::Final(Offset(50)));
        assert_eq!(cut(end(3, 70), |_| end(3, 50), Offset(9)), Cut::Final(Offset(50)));
    }

    #[test]
    fn an_epoch_that_we_never_had_leads_to_another_question() {
        assert_eq!(cut(end(2, 70), |_| end(1, 40), Offset(9)), Cut::AskAgain(Offset(40)));
    }

    #[test]
    fn without_epochs_only_committed_records_are_kept() {
        assert_eq!(cut(None, |_| end(3, 70), Offset(9)), Cut::Final(Offset(9)));
    }
}
