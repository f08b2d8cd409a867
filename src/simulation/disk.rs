//! A partition's log in memory, with the real leader epochs and producer state, and what a crash
//! leaves of it.

use std::rc::Rc;

use zurau_zk::Zxid;

use super::scheduler::{chance, random};
use crate::coordinator::Producer;
use crate::ids::{LeaderEpoch, Offset, ProducerEpoch, ProducerId};
use crate::log::epochs::Epochs;
use crate::log::producers::Producers;
use crate::record::{BatchHeader, Compression, Magic, Marker, TimestampType};

/// Takes one offset, so that an offset is also an index.
#[derive(Clone, Debug)]
pub struct Batch {
    pub header: BatchHeader,
    pub content: Content,
    /// Of the topic to which a leader appended it.
    pub birth: Zxid,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// A client's record. That of a transaction holds the transaction's number.
    Value(u64),
    Marker(Marker),
    /// A coordinator's keys and values.
    Records(Vec<(Vec<u8>, Option<Vec<u8>>)>),
}

impl Batch {
    pub fn new(content: Content) -> Self {
        let header = BatchHeader {
            base_offset: Offset(0),
            last_offset: Offset(0),
            size: BatchHeader::SIZE,
            leader_epoch: LeaderEpoch::NONE,
            magic: Magic::V2,
            crc: 0,
            compression: Compression::None,
            timestamp_type: TimestampType::CreateTime,
            is_transactional: false,
            is_control: matches!(content, Content::Marker(_)),
            first_timestamp: 0,
            max_timestamp: 0,
            producer_id: ProducerId::NONE,
            producer_epoch: ProducerEpoch::NONE,
            base_sequence: -1,
            record_count: 1,
        };
        Self { header, content, birth: Zxid::NONE }
    }

    pub fn by(mut self, producer: Producer, sequence: i32) -> Self {
        let header = &mut self.header;
        (header.producer_id, header.producer_epoch) = (producer.id, producer.epoch);
        header.base_sequence = sequence;
        self
    }

    pub fn transactional(mut self) -> Self {
        self.header.is_transactional = true;
        self
    }

    pub fn producer(&self) -> Producer {
        Producer { id: self.header.producer_id, epoch: self.header.producer_epoch }
    }

    pub fn marker(&self) -> Option<Marker> {
        if let Content::Marker(marker) = self.content { Some(marker) } else { None }
    }
}

/// What a crash does to the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The page cache outlives the process.
    Nothing,
    Unsynced,
    Everything,
}

pub struct Log {
    /// Replicas share the very batch that the leader appended, so equal means identical.
    pub batches: Vec<Rc<Batch>>,
    pub high_watermark: Offset,
    pub epochs: Epochs,
    pub producers: Producers,
    synced: Offset,
    checkpointed_high_watermark: Offset,
}

impl Log {
    pub fn new() -> Self {
        Self {
            batches: Vec::new(),
            high_watermark: Offset(0),
            epochs: Epochs::new(),
            producers: Producers::default(),
            synced: Offset(0),
            checkpointed_high_watermark: Offset(0),
        }
    }

    pub fn end(&self) -> Offset {
        Offset(self.batches.len() as i64)
    }

    pub fn committed(&self) -> &[Rc<Batch>] {
        &self.batches[..self.high_watermark.0 as usize]
    }

    pub fn push(&mut self, batch: Rc<Batch>) {
        self.epochs.note(&batch.header);
        self.producers.apply(&batch.header, batch.marker(), 0);
        self.batches.push(batch);
    }

    pub fn raise_high_watermark(&mut self, offset: Offset) {
        self.high_watermark = offset.min(self.end()).max(self.high_watermark);
        self.producers.committed_up_to(self.high_watermark);
    }

    pub fn truncate(&mut self, offset: Offset) {
        let end = offset.min(self.end());
        self.epochs.drop_from(end);
        if end == self.end() {
            return;
        }
        self.batches.truncate(end.0 as usize);
        let Self { high_watermark, synced, checkpointed_high_watermark, .. } = self;
        for mark in [high_watermark, synced, checkpointed_high_watermark] {
            *mark = end.min(*mark);
        }
        self.replay();
    }

    pub fn sync(&mut self) {
        (self.synced, self.checkpointed_high_watermark) = (self.end(), self.high_watermark);
    }

    pub fn crash(&mut self, loses_page_cache: bool) {
        if loses_page_cache {
            self.truncate(Offset(random(self.synced.0 as u64..=self.end().0 as u64) as i64));
        } else if chance(50) {
            // The file of epochs lags, and no batch tells of an epoch that has none.
            self.epochs.drop_from(self.end());
        }
        self.high_watermark = self.checkpointed_high_watermark;
        self.replay();
    }

    fn replay(&mut self) {
        self.producers = Producers::default();
        for batch in &self.batches {
            self.producers.apply(&batch.header, batch.marker(), 0);
        }
        self.producers.committed_up_to(self.high_watermark);
    }
}

impl std::fmt::Display for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let BatchHeader { base_offset, leader_epoch, producer_id, producer_epoch, .. } =
            self.header;
        write!(
            f,
            "offset {base_offset} in epoch {leader_epoch} by {producer_id}/{producer_epoch}, "
        )?;
        match &self.content {
            Content::Records(records) => write!(f, "{} records", records.len()),
            content => write!(f, "{content:?}"),
        }
    }
}
