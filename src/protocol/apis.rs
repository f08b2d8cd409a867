//! The version table: each API of Kafka 2.4.1 with its newest version and its request's shape.

use kafka_protocol::messages::*;
use kafka_protocol::protocol::{HeaderVersion, Request};

use super::shape::{
    BOOL, BYTES, Field, I8, I16, I32, I32S, I64, PARTITIONS, STRING, STRINGS, structs,
};

/// One API. Its oldest version is always 0.
pub struct Api {
    pub key: i16,
    pub max_version: i16,
    type_name: &'static str,
    pub(super) header_version: fn(i16) -> i16,
    pub(super) fields: &'static [Field],
    /// Decodes a request with `kafka-protocol` and encodes it again.
    #[cfg(any(test, fuzzing))]
    pub(super) recode: fn(super::RequestFrame) -> Option<bytes::BytesMut>,
    /// How many bytes of a body its decoder takes.
    #[cfg(any(test, fuzzing))]
    pub(super) measure: fn(&[u8], i16) -> usize,
}

impl Api {
    pub fn by_key(key: i16) -> Option<&'static Api> {
        APIS.get(usize::try_from(key).ok()?)
    }

    pub fn of<R: Request>() -> &'static Api {
        Self::by_key(R::KEY).expect("only requests of Kafka 2.4.1 are used")
    }

    pub fn name(&self) -> &'static str {
        self.type_name.trim_end_matches("Request")
    }
}

macro_rules! apis {
    ($($request:ident ..= $max_version:literal: [$($field:expr),* $(,)?];)*) => {
        /// In the order of their keys.
        pub(super) static APIS: &[Api] = &[$(Api {
            key: $request::KEY,
            max_version: $max_version,
            type_name: stringify!($request),
            header_version: $request::header_version,
            fields: &[$($field),*],
            #[cfg(any(test, fuzzing))]
            recode: super::fuzz::recode::<$request>,
            #[cfg(any(test, fuzzing))]
            measure: super::fuzz::measure::<$request>,
        }),*];
    };
}

apis! {
    ProduceRequest ..= 8: [STRING.since(3), I16, I32, structs(&[STRING, structs(&[I32, BYTES])])];
    FetchRequest ..= 11: [
        I32, I32, I32, I32.since(3), I8.since(4), I32.since(7), I32.since(7), structs(&[STRING,
        structs(&[I32, I32.since(9), I64, I64.since(5), I32])]), structs(&[STRING.since(7),
        PARTITIONS.since(7)]).since(7), STRING.since(11),
    ];
    ListOffsetsRequest ..= 5: [
        I32, I8.since(2), structs(&[STRING, structs(&[I32, I32.since(4), I64, I32.until(0)])]),
    ];
    MetadataRequest ..= 9: [structs(&[STRING]), BOOL.since(4), BOOL.since(8), BOOL.since(8)];
    LeaderAndIsrRequest ..= 4: [
        I32, I32, I64.since(2), structs(&[STRING.until(1), I32, I32, I32, I32, I32S, I32, I32S,
        I32S.since(3), I32S.since(3), BOOL.since(1)]).until(1), structs(&[STRING.since(2),
        structs(&[STRING.until(1), I32, I32, I32, I32, I32S, I32, I32S, I32S.since(3),
        I32S.since(3), BOOL.since(1)]).since(2)]).since(2), structs(&[I32, STRING, I32]),
    ];
    StopReplicaRequest ..= 2: [
        I32, I32, I64.since(1), BOOL, structs(&[STRING.until(0), I32.until(0)]).until(0),
        structs(&[STRING.since(1), PARTITIONS.since(1)]).since(1),
    ];
    UpdateMetadataRequest ..= 6: [
        I32, I32, I64.since(5), structs(&[STRING.until(4), I32, I32, I32, I32, I32S, I32, I32S,
        I32S.since(4)]).until(4), structs(&[STRING.since(5), structs(&[STRING.until(4), I32, I32,
        I32, I32, I32S, I32, I32S, I32S.since(4)]).since(5)]).since(5), structs(&[I32,
        STRING.until(0), I32.until(0), structs(&[I32.since(1), STRING.since(1), STRING.since(3),
        I16.since(1)]).since(1), STRING.since(2)]),
    ];
    ControlledShutdownRequest ..= 3: [I32, I64.since(2)];
    OffsetCommitRequest ..= 8: [
        STRING, I32.since(1), STRING.since(1), STRING.since(7), I64.since(2).until(4),
        structs(&[STRING, structs(&[I32, I64, I32.since(6), I64.since(1).until(1), STRING])]),
    ];
    OffsetFetchRequest ..= 6: [STRING, structs(&[STRING, PARTITIONS])];
    FindCoordinatorRequest ..= 3: [STRING, I8.since(1)];
    JoinGroupRequest ..= 6: [
        STRING, I32, I32.since(1), STRING, STRING.since(5), STRING, structs(&[STRING, BYTES]),
    ];
    HeartbeatRequest ..= 4: [STRING, I32, STRING, STRING.since(3)];
    LeaveGroupRequest ..= 4: [
        STRING, STRING.until(2), structs(&[STRING.since(3), STRING.since(3)]).since(3),
    ];
    SyncGroupRequest ..= 4: [STRING, I32, STRING, STRING.since(3), structs(&[STRING, BYTES])];
    DescribeGroupsRequest ..= 5: [STRINGS, BOOL.since(3)];
    ListGroupsRequest ..= 3: [];
    SaslHandshakeRequest ..= 1: [STRING];
    ApiVersionsRequest ..= 3: [STRING.since(3), STRING.since(3)];
    CreateTopicsRequest ..= 5: [
        structs(&[STRING, I32, I16, structs(&[I32, I32S]), structs(&[STRING, STRING])]), I32,
        BOOL.since(1),
    ];
    DeleteTopicsRequest ..= 4: [STRINGS, I32];
    DeleteRecordsRequest ..= 1: [structs(&[STRING, structs(&[I32, I64])]), I32];
    InitProducerIdRequest ..= 2: [STRING, I32];
    OffsetForLeaderEpochRequest ..= 3: [
        I32.since(3), structs(&[STRING, structs(&[I32, I32.since(2), I32])]),
    ];
    AddPartitionsToTxnRequest ..= 1: [STRING, I64, I16, structs(&[STRING, PARTITIONS])];
    AddOffsetsToTxnRequest ..= 1: [STRING, I64, I16, STRING];
    EndTxnRequest ..= 1: [STRING, I64, I16, BOOL];
    WriteTxnMarkersRequest ..= 0: [
        structs(&[I64, I16, BOOL, structs(&[STRING, PARTITIONS]), I32]),
    ];
    TxnOffsetCommitRequest ..= 2: [
        STRING, STRING, I64, I16, structs(&[STRING, structs(&[I32, I64, I32.since(2), STRING])]),
    ];
    DescribeAclsRequest ..= 1: [I8, STRING, I8.since(1), STRING, STRING, I8, I8];
    CreateAclsRequest ..= 1: [structs(&[I8, STRING, I8.since(1), STRING, STRING, I8, I8])];
    DeleteAclsRequest ..= 1: [structs(&[I8, STRING, I8.since(1), STRING, STRING, I8, I8])];
    DescribeConfigsRequest ..= 2: [structs(&[I8, STRING, STRINGS]), BOOL.since(1)];
    AlterConfigsRequest ..= 1: [structs(&[I8, STRING, structs(&[STRING, STRING])]), BOOL];
    AlterReplicaLogDirsRequest ..= 1: [structs(&[STRING, structs(&[STRING, PARTITIONS])])];
    DescribeLogDirsRequest ..= 1: [structs(&[STRING, PARTITIONS])];
    SaslAuthenticateRequest ..= 1: [BYTES];
    CreatePartitionsRequest ..= 1: [structs(&[STRING, I32, structs(&[I32S])]), I32, BOOL];
    CreateDelegationTokenRequest ..= 2: [structs(&[STRING, STRING]), I64];
    RenewDelegationTokenRequest ..= 1: [BYTES, I64];
    ExpireDelegationTokenRequest ..= 1: [BYTES, I64];
    DescribeDelegationTokenRequest ..= 1: [structs(&[STRING, STRING])];
    DeleteGroupsRequest ..= 2: [STRINGS];
    ElectLeadersRequest ..= 2: [I8.since(1), structs(&[STRING, PARTITIONS]), I32];
    IncrementalAlterConfigsRequest ..= 1: [
        structs(&[I8, STRING, structs(&[STRING, I8, STRING])]), BOOL,
    ];
    AlterPartitionReassignmentsRequest ..= 0: [I32, structs(&[STRING, structs(&[I32, I32S])])];
    ListPartitionReassignmentsRequest ..= 0: [I32, structs(&[STRING, PARTITIONS])];
    OffsetDeleteRequest ..= 0: [STRING, structs(&[STRING, structs(&[I32])])];
}
