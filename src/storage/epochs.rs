//! The offset at which each leader epoch starts, as in Kafka's `LeaderEpochFileCache`. A follower
//! uses it to find where its log diverges from the leader's.

use std::path::Path;

use itertools::Itertools;
use zurau_wire::ids::{LeaderEpoch, Offset};
use zurau_wire::record::{BatchHeader, Magic};

use super::checkpoint;
use super::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Start {
    epoch: LeaderEpoch,
    offset: Offset,
}

#[derive(Clone, Default)]
pub struct Epochs {
    /// Rising in both epoch and offset.
    starts: Vec<Start>,
    /// What the file holds, if there is one. It lags. That is safe: a flush writes it before the
    /// recovery point rises, and recovery reads the epochs past that point from the batches.
    stored: Option<Vec<Start>>,
}

impl Epochs {
    /// `None` if the file is missing or damaged.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let starts = checkpoint::read(path, |line| {
            let (epoch, offset) = line.split_whitespace().collect_tuple()?;
            Some(Start { epoch: epoch.parse().ok()?, offset: offset.parse().ok()? })
        })?;
        Ok(starts.map(|starts| Self { stored: Some(starts.clone()), starts }))
    }

    /// The text of the file, if the file does not yet cover the records below `log_end`. An epoch
    /// without records can wait, so an election costs an idle partition no write.
    pub fn take_text(&mut self, log_end: Offset) -> Option<String> {
        let needed = &self.starts[..self.starts.partition_point(|it| it.offset < log_end)];
        let is_covered = match &self.stored {
            Some(stored) => stored == needed || *stored == self.starts,
            None => log_end == Offset(0),
        };
        (!is_covered).then(|| text(self.stored.insert(self.starts.clone())))
    }

    /// The text of a file that lists no epoch.
    pub fn blank_text() -> String {
        text(&[])
    }

    /// Takes in the next batch. One in an old format carries no epoch, so from it on no epoch's
    /// end is known, and followers must truncate by the high watermark.
    pub fn note(&mut self, batch: &BatchHeader) {
        match batch.magic {
            Magic::V2 => self.assign(batch.leader_epoch, batch.base_offset),
            Magic::V0 | Magic::V1 => self.drop_from(Offset(0)),
        }
    }

    /// Notes that `offset` is written under `epoch`. Entries that contradict this are dropped.
    pub fn assign(&mut self, epoch: LeaderEpoch, offset: Offset) {
        let known = |last: &Start| last.epoch == epoch && last.offset <= offset;
        if epoch.0 >= 0 && !self.starts.last().is_some_and(known) {
            self.starts.retain(|start| start.epoch < epoch && start.offset < offset);
            self.starts.push(Start { epoch, offset });
        }
    }

    pub fn latest(&self) -> Option<LeaderEpoch> {
        self.starts.last().map(|start| start.epoch)
    }

    pub fn at(&self, offset: Offset) -> Option<LeaderEpoch> {
        let begun = self.starts.partition_point(|start| start.offset <= offset);
        self.starts[..begun].last().map(|start| start.epoch)
    }

    /// The latest epoch up to `epoch`, and where it ends. `None` for an epoch that has not begun.
    pub fn end_of(&self, epoch: LeaderEpoch, log_end: Offset) -> Option<(LeaderEpoch, Offset)> {
        if epoch.0 < 0 {
            return None;
        }
        let (earlier, later) =
            self.starts.split_at(self.starts.partition_point(|s| s.epoch <= epoch));
        match later.first() {
            Some(next) => Some((earlier.last().map_or(epoch, |start| start.epoch), next.offset)),
            None => (self.latest() == Some(epoch)).then_some((epoch, log_end)),
        }
    }

    /// Forgets the epochs that start at `offset` or later.
    pub fn drop_from(&mut self, offset: Offset) {
        let kept = self.starts.partition_point(|start| start.offset < offset);
        self.starts.truncate(kept);
    }

    /// Forgets what lies before the log's start.
    pub fn drop_before(&mut self, log_start: Offset) {
        if self.starts.first().is_some_and(|first| first.offset < log_start) {
            self.starts.drain(..self.starts.partition_point(|start| start.offset <= log_start) - 1);
            self.starts[0].offset = log_start;
        }
    }
}

fn text(starts: &[Start]) -> String {
    checkpoint::format(starts.iter().map(|start| format!("{} {}", start.epoch, start.offset)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn epochs(starts: &[(i32, i64)]) -> Epochs {
        let mut epochs = Epochs::default();
        starts
            .iter()
            .for_each(|&(epoch, offset)| epochs.assign(LeaderEpoch(epoch), Offset(offset)));
        epochs
    }

    #[test]
    fn an_epoch_ends_where_the_next_known_one_starts() {
        let epochs = epochs(&[(1, 4), (1, 7), (2, 10), (3, 10), (5, 15)]);
        let end = |epoch| epochs.end_of(LeaderEpoch(epoch), Offset(20)).map(|(e, o)| (e.0, o.0));
        let answers = [-1, 0, 1, 2, 3, 4, 5, 6].map(end);
        let known = [(0, 4), (1, 10), (1, 10), (3, 15), (3, 15), (5, 20)].map(Some);
        assert_eq!((answers[0], &answers[1..7], answers[7]), (None, &known[..], None));
    }

    #[test]
    fn an_epoch_is_stored_once_it_has_records() {
        let mut epochs = epochs(&[(0, 0)]);
        assert_eq!(epochs.take_text(Offset(0)), None);
        assert_eq!(epochs.take_text(Offset(5)).unwrap(), "0\n1\n0 0\n");
        epochs.assign(LeaderEpoch(1), Offset(5));
        assert_eq!(epochs.take_text(Offset(5)), None);
        assert_eq!(epochs.take_text(Offset(6)).unwrap(), "0\n2\n0 0\n1 5\n");
        epochs.drop_from(Offset(5));
        assert_eq!(epochs.take_text(Offset(5)).unwrap(), "0\n1\n0 0\n");
    }

    #[test]
    fn the_first_epoch_follows_the_log_start() {
        let mut epochs = epochs(&[(0, 0), (1, 4), (3, 10)]);
        epochs.drop_before(Offset(6));
        assert_eq!(epochs.take_text(Offset(20)).unwrap(), "0\n2\n1 6\n3 10\n");
        assert_eq!(epochs.take_text(Offset(20)), None);
        assert_eq!((epochs.at(Offset(5)), epochs.at(Offset(9))), (None, Some(LeaderEpoch(1))));
    }
}
