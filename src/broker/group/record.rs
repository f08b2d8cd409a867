//! The records of `__consumer_offsets`: every version up to Kafka 3.9's is read. What is written
//! is the same at every level.

use std::ops::RangeInclusive;

use bytes::{BufMut, Bytes};
use zurau_wire::ids::{LeaderEpoch, Offset, TopicPartition};
use zurau_wire::protocol::fields::{Reader, Versioned, Writer};

use super::{Generation, GroupId, InstanceId, MemberId};
use crate::coordinator::{InternalRecord, Unreadable};

const OFFSET_KEY: i16 = 1;
const GROUP_KEY: i16 = 2;
const NO_TIMESTAMP: i64 = -1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OffsetsRecord {
    Offset { group: GroupId, partition: TopicPartition, value: Option<Commit> },
    Group { group: GroupId, value: Option<GroupRecord> },
}

/// Where a group will resume in one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Commit {
    pub offset: Offset,
    pub leader_epoch: Option<LeaderEpoch>,
    pub metadata: Box<str>,
    pub committed_at: i64,
    /// Only old clients choose a retention of their own.
    pub expires_at: Option<i64>,
}

/// A group as it stood at the end of a rebalance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupRecord {
    pub protocol_type: String,
    pub generation: Generation,
    pub protocol: Option<String>,
    pub leader: Option<MemberId>,
    pub state_since: Option<i64>,
    pub members: Vec<MemberRecord>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberRecord {
    pub id: MemberId,
    pub instance: Option<InstanceId>,
    pub client_id: String,
    pub client_host: String,
    pub rebalance_timeout_ms: i32,
    pub session_timeout_ms: i32,
    pub subscription: Bytes,
    pub assignment: Bytes,
}

impl OffsetsRecord {
    pub(super) fn group(&self) -> &GroupId {
        let (Self::Offset { group, .. } | Self::Group { group, .. }) = self;
        group
    }

    pub(super) fn partition(&self) -> Option<&TopicPartition> {
        match self {
            Self::Offset { partition, .. } => Some(partition),
            Self::Group { .. } => None,
        }
    }
}

impl InternalRecord for OffsetsRecord {
    fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Self, Unreadable> {
        let mut key = Reader::new(key);
        let version = key.version(0..=GROUP_KEY)?;
        let group = GroupId::new(key.string()?);
        Ok(if version == GROUP_KEY {
            Self::Group { group, value: value.map(GroupRecord::decode).transpose()? }
        } else {
            let partition = TopicPartition { topic: key.topic()?, partition: key.i32()? };
            Self::Offset { group, partition, value: value.map(Commit::decode).transpose()? }
        })
    }

    fn key(&self) -> Vec<u8> {
        let mut key = Vec::new();
        match self {
            Self::Offset { group, partition, .. } => {
                key.put_i16(OFFSET_KEY);
                key.put_string(group);
                key.put_string(&partition.topic);
                key.put_i32(partition.partition);
            }
            Self::Group { group, .. } => {
                key.put_i16(GROUP_KEY);
                key.put_string(group);
            }
        }
        key
    }

    fn value(&self) -> Option<Vec<u8>> {
        match self {
            Self::Offset { value, .. } => value.as_ref().map(Commit::encode),
            Self::Group { value, .. } => value.as_ref().map(GroupRecord::encode),
        }
    }
}

impl Versioned for Commit {
    const VERSIONS: RangeInclusive<i16> = 0..=4;
    const FIRST_FLEXIBLE: i16 = 4;

    fn version(&self) -> i16 {
        // Only version 1 has room for an expiry, and no request carries both that and an epoch.
        if self.expires_at.is_some() { 1 } else { 3 }
    }

    fn read_fields(fields: &mut Reader, version: i16) -> Result<Self, Unreadable> {
        Ok(Self {
            offset: Offset(fields.i64()?),
            leader_epoch: if version >= 3 { LeaderEpoch::known(fields.i32()?) } else { None },
            metadata: fields.string()?.into(),
            committed_at: fields.i64()?,
            expires_at: if version == 1 { timestamp(fields.i64()?) } else { None },
        })
    }

    fn write_fields(&self, value: &mut Vec<u8>, version: i16) {
        value.put_i64(self.offset.0);
        if version >= 3 {
            value.put_i32(self.leader_epoch.unwrap_or(LeaderEpoch::NONE).0);
        }
        value.put_string(&self.metadata);
        value.put_i64(self.committed_at);
        if version == 1 {
            value.put_i64(self.expires_at.unwrap_or(NO_TIMESTAMP));
        }
    }
}

impl Versioned for GroupRecord {
    const VERSIONS: RangeInclusive<i16> = 0..=4;
    const FIRST_FLEXIBLE: i16 = 4;

    fn version(&self) -> i16 {
        3
    }

    fn read_fields(fields: &mut Reader, version: i16) -> Result<Self, Unreadable> {
        Ok(Self {
            protocol_type: fields.string()?.to_owned(),
            generation: Generation(fields.i32()?),
            protocol: fields.nullable_string()?.map(str::to_owned),
            leader: fields.nullable_string()?.map(MemberId::new),
            state_since: if version >= 2 { timestamp(fields.i64()?) } else { None },
            members: fields.array(|fields| MemberRecord::decode(fields, version))?,
        })
    }

    fn write_fields(&self, value: &mut Vec<u8>, version: i16) {
        value.put_string(&self.protocol_type);
        value.put_i32(self.generation.0);
        value.put_nullable_string(self.protocol.as_deref());
        value.put_nullable_string(self.leader.as_deref());
        if version >= 2 {
            value.put_i64(self.state_since.unwrap_or(NO_TIMESTAMP));
        }
        value.put_count(self.members.len());
        for member in &self.members {
            value.put_string(&member.id);
            if version >= 3 {
                value.put_nullable_string(member.instance.as_deref());
            }
            value.put_string(&member.client_id);
            value.put_string(&member.client_host);
            if version >= 1 {
                value.put_i32(member.rebalance_timeout_ms);
            }
            value.put_i32(member.session_timeout_ms);
            value.put_sized(&member.subscription);
            value.put_sized(&member.assignment);
        }
    }
}

impl MemberRecord {
    fn decode(fields: &mut Reader, version: i16) -> Result<Self, Unreadable> {
        let id = MemberId::new(fields.string()?);
        let instance = if version >= 3 { fields.nullable_string()? } else { None };
        let (client_id, client_host) = (fields.string()?, fields.string()?);
        let rebalance_timeout_ms = if version >= 1 { Some(fields.i32()?) } else { None };
        let session_timeout_ms = fields.i32()?;
        let (subscription, assignment) = (fields.bytes()?, fields.bytes()?);
        fields.skip_tagged_fields()?;
        Ok(Self {
            id,
            instance: instance.map(InstanceId::new),
            client_id: client_id.to_owned(),
            client_host: client_host.to_owned(),
            rebalance_timeout_ms: rebalance_timeout_ms.unwrap_or(session_timeout_ms),
            session_timeout_ms,
            subscription: Bytes::copy_from_slice(subscription),
            assignment: Bytes::copy_from_slice(assignment),
        })
    }
}

fn timestamp(field: i64) -> Option<i64> {
    (field != NO_TIMESTAMP).then_some(field)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OFFSET: &[u8] = b"\0\x01\0\x01g\0\x01t\0\0\0\x07";
    const GROUP: &[u8] = b"\0\x02\0\x01g";

    fn commit(parts: &[&[u8]]) -> Commit {
        let (value, version) = (parts.concat(), parts[0][1].into());
        let commit = Commit::decode(&value).unwrap();
        assert_eq!(commit.encode_at(version), value);
        commit
    }

    #[test]
    fn commits_of_every_version_are_read() {
        let [offset, at, until] = [25i64, 1000, 2000].map(i64::to_be_bytes);
        let plain = Commit {
            offset: Offset(25),
            leader_epoch: None,
            metadata: "m".into(),
            committed_at: 1000,
            expires_at: None,
        };
        assert_eq!(commit(&[b"\0\0", &offset, b"\0\x01m", &at]), plain);
        assert_eq!(commit(&[b"\0\x01", &offset, b"\0\x01m", &at, &[0xff; 8]]), plain);
        assert_eq!(commit(&[b"\0\x02", &offset, b"\0\x01m", &at]), plain);

        let expiring: &[&[u8]] = &[b"\0\x01", &offset, b"\0\x01m", &at, &until];
        assert_eq!(commit(expiring), Commit { expires_at: Some(2000), ..plain.clone() });
        assert_eq!(commit(expiring).encode(), expiring.concat());

        let newest: &[&[u8]] = &[b"\0\x03", &offset, b"\0\0\0\x04", b"\0\x01m", &at];
        assert_eq!(commit(newest), Commit { leader_epoch: Some(LeaderEpoch(4)), ..plain });
        assert_eq!(commit(newest).encode(), newest.concat());
    }

    #[test]
    fn groups_of_every_version_are_read() {
        let since = |first: u8, version: u8, field: &'static [u8]| {
            if version >= first { field } else { b"" }
        };
        for version in 0..=3 {
            let value = [
                &[0, version][..],
                b"\0\x08consumer\0\0\0\x05\0\x05range\0\x01m",
                since(2, version, b"\0\0\0\0\0\0\0\x09"),
                b"\0\0\0\x01\0\x01m",
                since(3, version, b"\0\x01i"),
                b"\0\x01c\0\x01h",
                since(1, version, b"\0\0\0\x3c"),
                b"\0\0\0\x0a\0\0\0\x01s\0\0\0\x01a",
            ]
            .concat();
            let group = GroupRecord::decode(&value).unwrap();
            let member = &group.members[0];
            assert_eq!(group.generation, Generation(5));
            assert_eq!(group.state_since, (version >= 2).then_some(9));
            assert_eq!(member.instance.as_deref(), (version >= 3).then_some("i"));
            assert_eq!(member.rebalance_timeout_ms, if version >= 1 { 60 } else { 10 });
            assert_eq!(member.assignment, "a");
            assert_eq!(group.encode() == value, version == 3);
            assert_eq!(group.encode_at(version.into()), value);
        }
    }

    #[test]
    fn flexible_values_are_read_past_their_tagged_fields() {
        let number = &25i64.to_be_bytes()[..];
        let flexible = [b"\0\x04", number, b"\0\0\0\x04\x02m", number, b"\0"].concat();
        let plain = commit(&[b"\0\x03", number, b"\0\0\0\x04\0\x01m", number]);
        assert_eq!(Commit::decode(&flexible), Ok(plain));

        let member = &b"\x02m\0\x02c\x02h\0\0\0\x3c\0\0\0\x0a\x02s\x02a\x01\x07\x02??"[..];
        let start = b"\0\x04\x09consumer\0\0\0\x05\x06range\x02m";
        let value = [start, number, b"\x03", member, member, b"\0"].concat();
        let group = GroupRecord::decode(&value).unwrap();
        assert_eq!(group.protocol.as_deref(), Some("range"));
        assert_eq!(group.members[0], group.members[1]);
        assert_eq!((&group.members[1].instance, &*group.members[1].assignment), (&None, &b"a"[..]));
    }

    #[test]
    fn a_tombstone_keeps_its_key() {
        for key in [OFFSET, GROUP] {
            let record = OffsetsRecord::decode(key, None).unwrap();
            assert_eq!((record.key(), record.value()), (key.to_vec(), None));
        }
    }

    #[test]
    fn an_unreadable_record_says_why() {
        let decode = |key, value| OffsetsRecord::decode(key, Some(value)).unwrap_err();
        assert_eq!(decode(b"\0\x03\0\x01g", b""), Unreadable::Version(3));
        assert_eq!(decode(OFFSET, b"\0\x05"), Unreadable::Version(5));
        assert_eq!(decode(OFFSET, b"\0\x03\0"), Unreadable::Truncated);
        let countless = b"\0\0\0\0\0\0\0\0\xff\xff\xff\xff\x7f\xff\xff\xff";
        assert_eq!(decode(GROUP, countless), Unreadable::Truncated);
    }
}
