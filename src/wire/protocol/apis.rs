//! The version tables: which versions this broker serves, and which its client asks for.
//!
//! To add a version of an API:
//!
//! - Raise `served` in its row of `apis!`, at the end of this file. A new API gets a new row, in
//!   the order of the keys. `kafka-protocol` must know the version; it does the encoding.
//! - Handle the new fields in the API's handler, under `src/broker/server/handlers/`. Fetch
//!   responses are written by `fetch.rs` in this folder.
//! - Raise `client` if the tools are to send it, and see `level.rs` if brokers are.
//!   A version that only brokers may use goes in [`Api::is_for_brokers`].
//! - `integration/api/test_api_metadata.py` compares the served versions with Kafka 3.9's, so
//!   name the difference there.

use kafka_protocol::messages::*;
use kafka_protocol::protocol::{HeaderVersion, Request};

use super::shape::Shapes;

/// The first version of AddPartitionsToTxn with which a leader verifies a transaction (KIP-890).
pub const VERIFY_ONLY_VERSION: i16 = 4;

/// One API. Its oldest version is always 0.
pub struct Api {
    pub key: i16,
    /// The newest version that a broker offers to clients.
    pub served_version: i16,
    /// The newest version that the tools and the console ask for.
    pub client_version: i16,
    type_name: &'static str,
    pub(super) header_version: fn(i16) -> i16,
    pub(super) requests: Shapes,
    pub(super) responses: Shapes,
    #[cfg(any(test, fuzzing))]
    pub(super) codecs: [super::fuzz::Codec; 2],
}

impl Api {
    /// In the order of their keys, which may have gaps.
    pub fn all() -> &'static [Api] {
        &APIS
    }

    pub fn by_key(key: i16) -> Option<&'static Api> {
        APIS.binary_search_by_key(&key, |api| api.key).ok().map(|index| &APIS[index])
    }

    pub fn of<R: Request>() -> &'static Api {
        Self::by_key(R::KEY).expect("only requests in the table are used")
    }

    pub fn name(&self) -> &'static str {
        self.type_name.trim_end_matches("Request")
    }

    /// Whether this is a version that only brokers may use, of an API that clients use too.
    pub fn is_for_brokers(&self, version: i16) -> bool {
        self.key == AddPartitionsToTxnRequest::KEY && version >= VERIFY_ONLY_VERSION
    }

    /// Whether lengths are varints and structs end in tagged fields, in request and response.
    pub(super) fn is_flexible(&self, version: i16) -> bool {
        (self.header_version)(version) == 2
    }

    /// Whether the lists of numbers in a request are replicas. Elsewhere they are partitions.
    pub(super) fn lists_replicas(&self) -> bool {
        matches!(
            self.key,
            LeaderAndIsrRequest::KEY
                | UpdateMetadataRequest::KEY
                | AlterPartitionRequest::KEY
                | CreateTopicsRequest::KEY
                | CreatePartitionsRequest::KEY
                | AlterPartitionReassignmentsRequest::KEY
        )
    }
}

macro_rules! apis {
    ($($request:ident: served $served:literal, client $client:literal;)*) => {
        static APIS: [Api; [$($served),*].len()] = [$(Api {
            key: $request::KEY,
            served_version: $served,
            client_version: $client,
            type_name: stringify!($request),
            header_version: $request::header_version,
            requests: Shapes::new(),
            responses: Shapes::new(),
            #[cfg(any(test, fuzzing))]
            codecs: super::fuzz::codecs::<$request>(),
        }),*];
    };
}

apis! {
    ProduceRequest: served 11, client 8;
    FetchRequest: served 17, client 11;
    ListOffsetsRequest: served 9, client 9;
    MetadataRequest: served 12, client 9;
    LeaderAndIsrRequest: served 7, client 4;
    StopReplicaRequest: served 4, client 2;
    UpdateMetadataRequest: served 8, client 6;
    ControlledShutdownRequest: served 3, client 3;
    OffsetCommitRequest: served 9, client 8;
    OffsetFetchRequest: served 9, client 7;
    FindCoordinatorRequest: served 6, client 3;
    JoinGroupRequest: served 9, client 6;
    HeartbeatRequest: served 4, client 4;
    LeaveGroupRequest: served 5, client 4;
    SyncGroupRequest: served 5, client 4;
    DescribeGroupsRequest: served 5, client 5;
    ListGroupsRequest: served 5, client 5;
    SaslHandshakeRequest: served 1, client 1;
    ApiVersionsRequest: served 4, client 3;
    CreateTopicsRequest: served 7, client 5;
    DeleteTopicsRequest: served 6, client 4;
    DeleteRecordsRequest: served 2, client 1;
    InitProducerIdRequest: served 5, client 2;
    OffsetForLeaderEpochRequest: served 4, client 3;
    AddPartitionsToTxnRequest: served 5, client 1;
    AddOffsetsToTxnRequest: served 4, client 1;
    EndTxnRequest: served 4, client 1;
    WriteTxnMarkersRequest: served 1, client 0;
    TxnOffsetCommitRequest: served 4, client 2;
    DescribeAclsRequest: served 3, client 3;
    CreateAclsRequest: served 3, client 3;
    DeleteAclsRequest: served 3, client 3;
    DescribeConfigsRequest: served 4, client 2;
    AlterConfigsRequest: served 2, client 1;
    AlterReplicaLogDirsRequest: served 2, client 1;
    DescribeLogDirsRequest: served 4, client 1;
    SaslAuthenticateRequest: served 2, client 1;
    CreatePartitionsRequest: served 3, client 1;
    DeleteGroupsRequest: served 2, client 2;
    ElectLeadersRequest: served 2, client 2;
    IncrementalAlterConfigsRequest: served 1, client 1;
    AlterPartitionReassignmentsRequest: served 0, client 0;
    ListPartitionReassignmentsRequest: served 0, client 0;
    OffsetDeleteRequest: served 0, client 0;
    DescribeClientQuotasRequest: served 1, client 1;
    AlterClientQuotasRequest: served 1, client 1;
    DescribeUserScramCredentialsRequest: served 0, client 0;
    AlterUserScramCredentialsRequest: served 0, client 0;
    AlterPartitionRequest: served 3, client 3;
    UpdateFeaturesRequest: served 1, client 1;
    DescribeClusterRequest: served 1, client 1;
    DescribeProducersRequest: served 0, client 0;
    DescribeTransactionsRequest: served 0, client 0;
    ListTransactionsRequest: served 1, client 1;
    AllocateProducerIdsRequest: served 0, client 0;
}
