//! Writes a Fetch response piece by piece, so that its records can go out from the segment files.
//!
//! `kafka-protocol` encodes only whole responses with the records in memory. A test holds these
//! pieces to its bytes at every version.

use bytes::{BufMut, BytesMut};
use kafka_protocol::messages::FetchResponse;
use kafka_protocol::messages::fetch_response::{EpochEndOffset, PartitionData};
use uuid::Uuid;

/// The version of a response. Each `begin` is followed by as many topics, partitions or bytes of
/// records as it announces, and then by its `end`.
#[derive(Clone, Copy)]
pub struct FetchWriter(pub i16);

impl FetchWriter {
    /// Writes the fields of `head` but for its topics.
    pub fn begin(self, out: &mut BytesMut, head: &FetchResponse, topics: usize) {
        if self.0 >= 1 {
            out.put_i32(head.throttle_time_ms);
        }
        if self.0 >= 7 {
            out.put_i16(head.error_code);
            out.put_i32(head.session_id);
        }
        self.put_length(out, Some(topics));
    }

    /// For the versions that name topics.
    pub fn begin_topic(self, out: &mut BytesMut, name: &str, partitions: usize) {
        if self.is_flexible() {
            self.put_length(out, Some(name.len()));
        } else {
            out.put_i16(name.len() as i16);
        }
        out.put_slice(name.as_bytes());
        self.put_length(out, Some(partitions));
    }

    /// For the versions that have topic ids.
    pub fn begin_topic_by_id(self, out: &mut BytesMut, id: Uuid, partitions: usize) {
        out.put_slice(id.as_bytes());
        self.put_length(out, Some(partitions));
    }

    /// Writes the fields of `data` but for its records.
    pub fn begin_partition(self, out: &mut BytesMut, data: &PartitionData, record_bytes: usize) {
        out.put_i32(data.partition_index);
        out.put_i16(data.error_code);
        out.put_i64(data.high_watermark);
        if self.0 >= 4 {
            out.put_i64(data.last_stable_offset);
            if self.0 >= 5 {
                out.put_i64(data.log_start_offset);
            }
            self.put_length(out, data.aborted_transactions.as_ref().map(Vec::len));
            for aborted in data.aborted_transactions.iter().flatten() {
                out.put_i64(aborted.producer_id.0);
                out.put_i64(aborted.first_offset);
                self.end(out);
            }
        }
        if self.0 >= 11 {
            out.put_i32(data.preferred_read_replica.0);
        }
        self.put_length(out, Some(record_bytes));
    }

    /// Ends a partition, after its records.
    pub fn end_partition(self, out: &mut BytesMut, data: &PartitionData) {
        let EpochEndOffset { epoch, end_offset, .. } = data.diverging_epoch;
        if !self.is_flexible() || epoch < 0 {
            return self.end(out);
        }
        let (count, tag, size) = (1, 0, 4 + 8 + 1);
        out.put_slice(&[count, tag, size]);
        out.put_i32(epoch);
        out.put_i64(end_offset);
        self.end(out);
    }

    /// Ends a topic or the response, with no tagged fields.
    pub fn end(self, out: &mut BytesMut) {
        if self.is_flexible() {
            out.put_u8(0);
        }
    }

    fn is_flexible(self) -> bool {
        self.0 >= 12
    }

    /// `None` is a null.
    fn put_length(self, out: &mut BytesMut, length: Option<usize>) {
        if !self.is_flexible() {
            return out.put_i32(length.map_or(-1, |length| length as i32));
        }
        let mut rest = length.map_or(0, |length| length + 1);
        while rest >= 0x80 {
            out.put_u8(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.put_u8(rest as u8);
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::fetch_response::{AbortedTransaction, FetchableTopicResponse};
    use kafka_protocol::protocol::Encodable;

    use super::*;
    use crate::protocol::since::FETCH_TOPIC_IDS;
    use crate::protocol::{Api, text};

    #[test]
    fn the_pieces_make_the_response_that_the_codec_makes() {
        for version in 0..=Api::of::<kafka_protocol::messages::FetchRequest>().served_version {
            let since = |first, value, absent| if version >= first { value } else { absent };
            let aborted = AbortedTransaction::default().with_producer_id(5.into());
            let diverging = EpochEndOffset::default()
                .with_epoch(since(12, 13, -1))
                .with_end_offset(since(12, 14, -1).into());
            let full = PartitionData::default()
                .with_partition_index(1)
                .with_high_watermark(2)
                .with_last_stable_offset(3)
                .with_log_start_offset(4)
                .with_aborted_transactions(Some(vec![aborted.with_first_offset(6)]))
                .with_preferred_read_replica(since(11, 7, -1).into())
                .with_diverging_epoch(diverging)
                .with_records(Some(vec![8; 300].into()));
            let refused =
                PartitionData::default().with_error_code(9).with_aborted_transactions(None);
            let topic = FetchableTopicResponse::default()
                .with_topic(text("orders").into())
                .with_topic_id(Uuid::from_u128(15));
            let whole = FetchResponse::default()
                .with_throttle_time_ms(10)
                .with_error_code(11)
                .with_session_id(since(7, 12, 0))
                .with_responses(vec![topic.clone().with_partitions(vec![full, refused]), topic]);

            let (writer, out) = (FetchWriter(version), &mut BytesMut::new());
            writer.begin(out, &whole, whole.responses.len());
            for topic in &whole.responses {
                if version >= FETCH_TOPIC_IDS {
                    writer.begin_topic_by_id(out, topic.topic_id, topic.partitions.len());
                } else {
                    writer.begin_topic(out, &topic.topic, topic.partitions.len());
                }
                for data in &topic.partitions {
                    let records = data.records.as_deref().unwrap();
                    writer.begin_partition(out, data, records.len());
                    out.put_slice(records);
                    writer.end_partition(out, data);
                }
                writer.end(out);
            }
            writer.end(out);

            let mut expected = BytesMut::new();
            whole.encode(&mut expected, version).unwrap();
            assert_eq!(*out, expected, "version {version}");
        }
    }
}
