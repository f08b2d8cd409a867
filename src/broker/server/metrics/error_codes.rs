//! Where each API's response has its error codes.

use kafka_protocol::messages::*;
use zurau_wire::protocol::Request;

pub trait ErrorCodes: Request {
    /// Visits every code in the response, also those that say that all is well.
    fn each_code(response: &Self::Response, visit: impl FnMut(i16));
}

/// Every field of a path is a list, but for the last.
macro_rules! follow {
    ($visit:ident, $value:ident, $code:ident) => {
        $visit($value.$code)
    };
    ($visit:ident, $value:ident, $list:ident . $($rest:ident).+) => {
        for item in &$value.$list {
            follow!($visit, item, $($rest).+);
        }
    };
}

macro_rules! error_codes {
    ($($request:ident: $($($field:ident).+),+;)*) => {
        $(impl ErrorCodes for $request {
            fn each_code(response: &Self::Response, mut visit: impl FnMut(i16)) {
                $(follow!(visit, response, $($field).+);)+
            }
        })*
    };
}

error_codes! {
    ProduceRequest: responses.partition_responses.error_code;
    FetchRequest: error_code, responses.partitions.error_code;
    ListOffsetsRequest: topics.partitions.error_code;
    MetadataRequest: topics.error_code, topics.partitions.error_code;
    LeaderAndIsrRequest: error_code, partition_errors.error_code,
        topics.partition_errors.error_code;
    StopReplicaRequest: error_code, partition_errors.error_code;
    UpdateMetadataRequest: error_code;
    ControlledShutdownRequest: error_code;
    OffsetCommitRequest: topics.partitions.error_code;
    OffsetFetchRequest: error_code, topics.partitions.error_code, groups.error_code,
        groups.topics.partitions.error_code;
    FindCoordinatorRequest: error_code, coordinators.error_code;
    JoinGroupRequest: error_code;
    HeartbeatRequest: error_code;
    LeaveGroupRequest: error_code, members.error_code;
    SyncGroupRequest: error_code;
    DescribeGroupsRequest: groups.error_code;
    ListGroupsRequest: error_code;
    SaslHandshakeRequest: error_code;
    ApiVersionsRequest: error_code;
    CreateTopicsRequest: topics.error_code;
    DeleteTopicsRequest: responses.error_code;
    DeleteRecordsRequest: topics.partitions.error_code;
    InitProducerIdRequest: error_code;
    OffsetForLeaderEpochRequest: topics.partitions.error_code;
    AddPartitionsToTxnRequest: error_code,
        results_by_transaction.topic_results.results_by_partition.partition_error_code,
        results_by_topic_v3_and_below.results_by_partition.partition_error_code;
    AddOffsetsToTxnRequest: error_code;
    EndTxnRequest: error_code;
    WriteTxnMarkersRequest: markers.topics.partitions.error_code;
    TxnOffsetCommitRequest: topics.partitions.error_code;
    DescribeAclsRequest: error_code;
    CreateAclsRequest: results.error_code;
    DeleteAclsRequest: filter_results.error_code, filter_results.matching_acls.error_code;
    DescribeConfigsRequest: results.error_code;
    AlterConfigsRequest: responses.error_code;
    AlterReplicaLogDirsRequest: results.partitions.error_code;
    DescribeLogDirsRequest: error_code, results.error_code;
    SaslAuthenticateRequest: error_code;
    CreatePartitionsRequest: results.error_code;
    DeleteGroupsRequest: results.error_code;
    ElectLeadersRequest: error_code, replica_election_results.partition_result.error_code;
    IncrementalAlterConfigsRequest: responses.error_code;
    AlterPartitionReassignmentsRequest: error_code, responses.partitions.error_code;
    ListPartitionReassignmentsRequest: error_code;
    OffsetDeleteRequest: error_code, topics.partitions.error_code;
    DescribeClientQuotasRequest: error_code;
    AlterClientQuotasRequest: entries.error_code;
    DescribeUserScramCredentialsRequest: error_code, results.error_code;
    AlterUserScramCredentialsRequest: results.error_code;
    AlterPartitionRequest: error_code, topics.partitions.error_code;
    UpdateFeaturesRequest: error_code, results.error_code;
    DescribeClusterRequest: error_code;
    DescribeProducersRequest: topics.partitions.error_code;
    DescribeTransactionsRequest: transaction_states.error_code;
    ListTransactionsRequest: error_code;
    AllocateProducerIdsRequest: error_code;
}
