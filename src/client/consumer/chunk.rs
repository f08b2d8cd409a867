//! What one fetch brought for one partition, handed out a batch at a time.

use std::collections::HashSet;

use bytes::{Buf, Bytes};
use zurau_wire::ids::{Offset, ProducerId, TopicPartition};
use zurau_wire::record::{Batch, BatchHeader, Batches, Corrupt, Outcome, Record, Records};

/// One batch's records, from the consumer's position on.
pub struct Fetched {
    pub partition: TopicPartition,
    records: Records<Bytes>,
    from: Offset,
}

impl Fetched {
    pub fn header(&self) -> &BatchHeader {
        self.records.header()
    }

    /// No record lies before it, though compaction may have removed the one at it.
    pub fn first_offset(&self) -> Offset {
        self.from
    }

    pub fn records(&self) -> impl Iterator<Item = Result<Record<'_>, Corrupt>> {
        self.records
            .iter()
            .filter(|record| !matches!(record, Ok(early) if early.offset < self.from))
    }
}

pub(super) struct Chunk {
    pub partition: TopicPartition,
    bytes: Bytes,
    /// The aborted transactions that have not been reached yet, the latest first.
    upcoming_aborts: Vec<(Offset, ProducerId)>,
    /// The producers whose current transaction is known to end in an abort.
    aborting: HashSet<ProducerId>,
}

impl Chunk {
    /// `aborts` holds the first offset and the producer of each aborted transaction.
    pub fn new(
        partition: TopicPartition,
        bytes: Bytes,
        mut aborts: Vec<(Offset, ProducerId)>,
    ) -> Self {
        aborts.sort_by(|a, b| b.cmp(a));
        Self { partition, bytes, upcoming_aborts: aborts, aborting: HashSet::new() }
    }

    /// The offset after the last whole batch.
    pub fn end(&self) -> Option<Offset> {
        Batches::new(&self.bytes).map_while(Result::ok).last().map(|batch| batch.next_offset())
    }

    /// The next batch that the application may see. `position` moves past it, and past the markers
    /// and aborted batches before it.
    pub fn next(
        &mut self,
        position: &mut Offset,
        check_crcs: bool,
    ) -> Result<Option<Fetched>, Corrupt> {
        loop {
            let bytes = self.bytes.clone();
            let Some(batch) = Batches::new(&bytes).next().transpose()? else { return Ok(None) };
            if check_crcs {
                batch.verify()?;
            }
            let from = *position;
            let visible = self.is_visible(&batch)? && batch.last_offset >= from;
            let records = visible.then(|| batch.records()).transpose()?;
            self.bytes.advance(batch.size);
            *position = from.max(batch.next_offset());
            if let Some(records) = records {
                let (partition, records) = (self.partition.clone(), records.share(&bytes));
                return Ok(Some(Fetched { partition, records, from }));
            }
        }
    }

    fn is_visible(&mut self, batch: &Batch) -> Result<bool, Corrupt> {
        while let Some((_, producer)) =
            self.upcoming_aborts.pop_if(|abort| abort.0 <= batch.last_offset)
        {
            self.aborting.insert(producer);
        }
        if batch.marker()?.is_some_and(|marker| marker.outcome == Outcome::Abort) {
            self.aborting.remove(&batch.producer_id);
        }
        let aborted = batch.is_transactional && self.aborting.contains(&batch.producer_id);
        Ok(!batch.is_control && !aborted && batch.record_count > 0)
    }
}
