//! The records of `__consumer_offsets` as Kafka's tools print them.

use itertools::Itertools;
use zurau_wire::protocol::fields::Reader;

use super::{CONSUMER, Commit, GroupId, GroupRecord, MemberRecord, OffsetsRecord};
use crate::coordinator::Unreadable;

impl OffsetsRecord {
    /// The key and the payload that `dump-log --offsets-decoder` prints.
    pub fn dump(&self) -> (String, String) {
        let (key, payload) = match self {
            Self::Offset { group, partition, value } => (
                format!("offset_commit::group={group},partition={partition}"),
                value.as_ref().map(Commit::payload),
            ),
            Self::Group { group, value } => {
                (format!("group_metadata::group={group}"), value.as_ref().map(GroupRecord::payload))
            }
        };
        (key, payload.unwrap_or_else(|| "<DELETE>".to_owned()))
    }

    /// The line that `OffsetsMessageFormatter` prints for an offset, or
    /// `GroupMetadataMessageFormatter` for a group.
    pub fn formatted(&self) -> String {
        let (key, value) = match self {
            Self::Offset { group, partition, value } => (
                format!("[{group},{},{}]", partition.topic, partition.partition),
                value.as_ref().map(Commit::formatted),
            ),
            Self::Group { group, value } => {
                (group.to_string(), value.as_ref().map(|value| value.formatted(group)))
            }
        };
        format!("{key}::{}", value.as_deref().unwrap_or("NULL"))
    }
}

impl Commit {
    fn payload(&self) -> String {
        match &*self.metadata {
            "" => format!("offset={}", self.offset),
            metadata => format!("offset={},metadata={metadata}", self.offset),
        }
    }

    fn formatted(&self) -> String {
        let Self { offset, metadata, committed_at, expires_at, leader_epoch } = self;
        let epoch = leader_epoch.map_or(".empty".to_owned(), |epoch| format!("[{epoch}]"));
        format!(
            "OffsetAndMetadata(offset={offset}, leaderEpoch=Optional{epoch}, metadata={metadata}, \
             commitTimestamp={committed_at}, expireTimestamp={expires_at:?})"
        )
    }
}

impl GroupRecord {
    fn payload(&self) -> String {
        let assignments =
            self.members.iter().map(
                |MemberRecord { id, assignment, .. }| match consumer_assignment(assignment) {
                    Ok(partitions) if self.protocol_type == CONSUMER => {
                        format!("{id}={partitions}")
                    }
                    _ => format!("{id}={}", hex(assignment)),
                },
            );
        let payload = serde_json::json!({
            "protocolType": self.protocol_type,
            "protocol": self.protocol,
            "generationId": self.generation,
            "assignment": format!("{{{}}}", assignments.format(",")),
        });
        payload.to_string()
    }

    fn formatted(&self, group: &GroupId) -> String {
        let protocol = self.protocol.as_deref().unwrap_or("null");
        let members = self.members.iter().map(|member| member.formatted(protocol)).join(", ");
        let state = if self.members.is_empty() { "Empty" } else { "Stable" };
        let protocol_type = match self.protocol_type.as_str() {
            "" => "None".to_owned(),
            name => format!("Some({name})"),
        };
        format!(
            "GroupMetadata(groupId={group}, generation={}, protocolType={protocol_type}, \
             currentState={state}, members=Map({members}))",
            self.generation
        )
    }
}

impl MemberRecord {
    fn formatted(&self, protocol: &str) -> String {
        let Self { id, client_id, client_host, session_timeout_ms, rebalance_timeout_ms, .. } =
            self;
        let instance = self.instance.as_deref().unwrap_or("null");
        format!(
            "{id} -> MemberMetadata(memberId={id}, groupInstanceId=Some({instance}), \
             clientId={client_id}, clientHost={client_host}, \
             sessionTimeoutMs={session_timeout_ms}, rebalanceTimeoutMs={rebalance_timeout_ms}, \
             supportedProtocols=List({protocol}), )"
        )
    }
}

fn consumer_assignment(assignment: &[u8]) -> Result<String, Unreadable> {
    let mut fields = Reader::new(assignment);
    fields.version(0..=i16::MAX)?;
    let partitions = fields.partitions()?.iter().join(", ");
    Ok(match fields.bytes()? {
        [] => format!("[{partitions}]"),
        user_data => format!("[{partitions}]:{}", hex(user_data)),
    })
}

/// The bytes as one big number, and so without leading zeros.
fn hex(bytes: &[u8]) -> String {
    let digits = format!("{:02X}", bytes.iter().format(""));
    match digits.trim_start_matches('0') {
        "" if !bytes.is_empty() => "0".to_owned(),
        significant => significant.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::coordinator::InternalRecord;

    #[test]
    fn a_commit_prints_as_in_kafka() {
        let key = b"\0\x01\0\x01g\0\x01t\0\0\0\x07";
        let value = b"\0\x03\0\0\0\0\0\0\0\x19\0\0\0\x04\0\x01m\0\0\0\0\0\0\0\x09";
        let record = OffsetsRecord::decode(key, Some(value)).unwrap();
        assert_eq!(record.dump().0, "offset_commit::group=g,partition=t-7");
        assert_eq!(record.dump().1, "offset=25,metadata=m");
        assert_eq!(
            record.formatted(),
            "[g,t,7]::OffsetAndMetadata(offset=25, leaderEpoch=Optional[4], metadata=m, \
             commitTimestamp=9, expireTimestamp=None)"
        );
        let tombstone = OffsetsRecord::decode(key, None).unwrap();
        assert_eq!(tombstone.dump().1, "<DELETE>");
        assert_eq!(tombstone.formatted(), "[g,t,7]::NULL");
    }

    #[test]
    fn an_assignment_prints_its_partitions_and_user_data() {
        let assignment = b"\0\0\0\0\0\x01\0\x01t\0\0\0\x02\0\0\0\0\0\0\0\x01\0\0\0\x03\0\x0a\x05";
        assert_eq!(consumer_assignment(assignment).unwrap(), "[t-0, t-1]:A05");
    }
}
