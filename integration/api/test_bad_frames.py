"""A malformed frame closes its own connection and nothing else."""

import random
import socket
import struct

import pytest

from harness import Error, batch

PRODUCE, METADATA = 0, 3


def frame(key, version, body=b""):
    payload = struct.pack(">hhih", key, version, 1, -1) + body
    return struct.pack(">i", len(payload)) + payload


MALFORMED = {
    "negative size": struct.pack(">i", -1),
    "size above socket.request.max.bytes": struct.pack(">i", (100 << 20) + 1),
    "HTTP": b"GET / HTTP/1.1\r\n\r\n",
    "empty": struct.pack(">i", 0),
    "half a header": struct.pack(">ihh", 4, METADATA, 0),
    "client id past the end": struct.pack(">ihhih", 10, METADATA, 0, 1, 500),
    "unknown API": frame(999, 0),
    "too new a version": frame(METADATA, 10, b"\0\0\0\0\0"),
    "negative version": frame(METADATA, -1, b"\0\0\0\0"),
    "no body": frame(PRODUCE, 8),
    "count without elements": frame(METADATA, 1, struct.pack(">i", 2**31 - 1)),
    "compact count without elements": frame(METADATA, 9, b"\0\xff\xff\xff\xff\x07"),
    "string past the end": frame(METADATA, 1, struct.pack(">ih", 1, 500)),
}


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    return new_module_cluster(1, {"auto.create.topics.enable": False})


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_frame_closes_only_its_connection(cluster, fault):
    with cluster[1].wire() as bystander, cluster[1].wire() as sender:
        sender.socket.sendall(MALFORMED[fault])
        assert sender.is_closed_by_peer()
        assert bystander.call("ApiVersions", 0).error_code == Error.NONE


def test_a_request_may_arrive_a_byte_at_a_time(cluster):
    with cluster[1].wire() as wire:
        for byte in frame(METADATA, 1, struct.pack(">i", 0)):
            wire.socket.sendall(bytes([byte]))
        assert b"127.0.0.1" in wire.receive_frame()


def test_requests_sent_just_before_a_close_still_take_effect(cluster):
    topic = cluster.create_topic()
    with cluster[1].wire() as wire:
        for _ in range(50):
            wire.send_produce(topic, batch([b"a"]), acks=0)
        wire.socket.shutdown(socket.SHUT_WR)
        assert wire.is_closed_by_peer()
    assert len(cluster.read(topic)) == 50


def test_no_version_of_any_api_is_upset_by_a_senseless_body(new_cluster):
    broker = new_cluster(1)[1]
    chance = random.Random(1)
    with broker.wire() as bystander:
        for api in bystander.call("ApiVersions", 0).api_keys:
            for version in range(api.max_version + 1):
                for body in (bytes(64), bytes(chance.choices(b"\0\0\0\0\1\1\2\xff", k=64))):
                    with broker.wire() as wire:
                        wire.socket.sendall(frame(api.api_key, version, body))
                        wire.socket.shutdown(socket.SHUT_WR)
                        wire.is_closed_by_peer()
        assert bystander.call("ApiVersions", 0).error_code == Error.NONE
