//! Wraps a handler in what all handlers share: decoding, throttling and encoding.

use std::future::poll_fn;
use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use futures_util::future::BoxFuture;
use kafka_protocol::messages::*;
use zurau_wire::protocol::{self, Api, Request, RequestFrame};

use super::close::CloseReason;
use super::metrics::ErrorCodes;
use super::{Broker, Call};
use crate::quota::Resource;
use crate::trace::requests;

/// Appends the response, and gives the time for which the connection is then muted.
type Serve = for<'a> fn(
    &'a Broker,
    &'a Call,
    RequestFrame,
    &'a mut BytesMut,
) -> BoxFuture<'a, Result<Duration, CloseReason>>;

type Outcome<R> = Result<<R as Request>::Response, CloseReason>;

pub struct Route {
    pub key: i16,
    pub serve: Serve,
}

/// A [`Route`] to `async fn(&Broker, &Call, Request) -> Response`. With `or close`, the handler
/// gives a `Result`, whose error closes the connection.
macro_rules! route {
    ($request:ty => $handler:path) => {
        $crate::server::routes::route!($request => $handler, Ok)
    };
    ($request:ty => $handler:path, or close) => {
        $crate::server::routes::route!($request => $handler, std::convert::identity)
    };
    ($request:ty => $handler:path, $into_result:path) => {
        $crate::server::routes::Route {
            key: <$request as zurau_wire::protocol::Request>::KEY,
            serve: |broker, call, frame, buffer| {
                let handle = move |request: $request| {
                    futures_util::FutureExt::map($handler(broker, call, request), $into_result)
                };
                Box::pin($crate::server::routes::answer(broker, call, frame, buffer, handle))
            },
        }
    };
}
pub(crate) use route;

pub async fn answer<R: Throttled + ErrorCodes, F: Future<Output = Outcome<R>>>(
    broker: &Broker,
    call: &Call,
    frame: RequestFrame,
    buffer: &mut BytesMut,
    handle: impl FnOnce(R) -> F,
) -> Result<Duration, CloseReason> {
    let (correlation_id, is_exempt) = (frame.correlation_id, frame.has_broker_only_version());
    let request = frame.decode()?;
    call.trace(correlation_id, &request);
    let (response, busy) = timed(handle(request)).await;
    let (mut response, mut throttle) = (response?, Duration::ZERO);
    broker.metrics.note_errors::<R>(&response);
    if let Some(field) = R::throttle_time_ms(&mut response).filter(|_| !is_exempt) {
        // A handler may have set a throttle time for a quota of its own. The longer one counts.
        let of_handler = Duration::from_millis((*field).try_into().unwrap_or(0));
        throttle = spend_time(broker, call, busy).max(of_handler);
        *field = millis(throttle);
    }
    if zurau_wire::trace::is_on() {
        requests::answered(correlation_id, &response);
    }
    protocol::encode_response::<R>(buffer, call.version, correlation_id, &response)
        .map_err(|cause| CloseReason::Unencodable(Api::of::<R>().name(), cause))?;
    Ok(throttle)
}

/// Awaits `work`, and also returns how long it kept a thread busy, as opposed to waiting.
pub async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let (mut work, mut busy) = (pin!(work), Duration::ZERO);
    let outcome = poll_fn(|context| {
        let started = Instant::now();
        let polled = work.as_mut().poll(context);
        busy += started.elapsed();
        polled
    });
    (outcome.await, busy)
}

/// Counts a thread's time against `request_percentage`, and gives the throttle.
pub fn spend_time(broker: &Broker, call: &Call, busy: Duration) -> Duration {
    broker.quotas.spend(Resource::RequestTime, call.client(), busy.as_secs_f64(), Instant::now())
}

pub fn millis(throttle: Duration) -> i32 {
    i32::try_from(throttle.as_millis()).unwrap_or(i32::MAX)
}

/// Whether a request counts against `request_percentage`. Those between brokers do not.
pub trait Throttled: Request<Response: 'static> + 'static {
    fn throttle_time_ms(_response: &mut Self::Response) -> Option<&mut i32> {
        None
    }
}

macro_rules! throttled {
    (counted: $($counted:ty),*; exempt: $($exempt:ty),*;) => {
        $(impl Throttled for $counted {
            fn throttle_time_ms(response: &mut Self::Response) -> Option<&mut i32> {
                Some(&mut response.throttle_time_ms)
            }
        })*
        $(impl Throttled for $exempt {})*
    };
}

throttled! {
    counted: DescribeClientQuotasRequest, AlterClientQuotasRequest, DescribeClusterRequest,
        DescribeUserScramCredentialsRequest, AlterUserScramCredentialsRequest,
        UpdateFeaturesRequest,
        ListOffsetsRequest, MetadataRequest, OffsetCommitRequest, OffsetFetchRequest,
        FindCoordinatorRequest, JoinGroupRequest, HeartbeatRequest, LeaveGroupRequest,
        SyncGroupRequest, DescribeGroupsRequest, ListGroupsRequest, CreateTopicsRequest,
        DeleteTopicsRequest, DeleteRecordsRequest, InitProducerIdRequest,
        AddPartitionsToTxnRequest, AddOffsetsToTxnRequest, EndTxnRequest, TxnOffsetCommitRequest,
        DescribeConfigsRequest, AlterConfigsRequest, AlterReplicaLogDirsRequest,
        DescribeLogDirsRequest, CreatePartitionsRequest, DeleteGroupsRequest, ElectLeadersRequest,
        IncrementalAlterConfigsRequest, AlterPartitionReassignmentsRequest,
        ListPartitionReassignmentsRequest, OffsetDeleteRequest, DescribeAclsRequest,
        CreateAclsRequest, DeleteAclsRequest, DescribeProducersRequest,
        DescribeTransactionsRequest, ListTransactionsRequest;
    exempt: LeaderAndIsrRequest, StopReplicaRequest, UpdateMetadataRequest,
        ControlledShutdownRequest, WriteTxnMarkersRequest, OffsetForLeaderEpochRequest,
        AlterPartitionRequest, AllocateProducerIdsRequest,
        ApiVersionsRequest, SaslHandshakeRequest, SaslAuthenticateRequest;
}
