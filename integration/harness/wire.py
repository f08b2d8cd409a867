"""A client that sends exactly the request it is told to, encoded by kafka-python."""

import itertools
import socket
import struct
from collections import deque
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, cast

from kafka import errors
from kafka.protocol import admin, consumer, metadata, producer, sasl

from .waiting import PATIENCE, wait_until

_CODES = {errors.for_code(code).message: code for code in [-1, *range(1, 121)]}
Error = cast(Any, IntEnum("Error", {"NONE": 0} | _CODES))
"""Kafka's error codes by name, such as `Error.NOT_LEADER_FOR_PARTITION`."""

LATEST, EARLIEST = -1, -2


def string(text: str) -> bytes:
    """A string field, for what kafka-python cannot encode."""
    return struct.pack(">h", len(text.encode())) + text.encode()


def _message_class(name: str) -> Any:
    modules = (admin, consumer, metadata, producer, sasl)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def _nested(schema: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Turns the dicts within `fields` into the structs that the schema has at their places."""

    def convert(field: Any, value: Any) -> Any:
        if value is None or not field.is_struct_array():
            return value
        return [field.data_class(**_nested(field, element)) for element in value]

    return {name: convert(schema.fields[name], value) for name, value in fields.items()}


class Wire:
    """One connection. APIs and fields are named as in Kafka's schemas, fields in snake case:

    `wire.call("Metadata", 9, topics=[{"name": "orders"}]).topics[0].error_code`
    """

    def __init__(self, port: int, client_id: str = "wire") -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.client_id = client_id
        self.last_frame_size = 0
        self._correlation_ids = itertools.count(1)
        self._awaited: deque[tuple[int, str, int]] = deque()

    def __enter__(self) -> "Wire":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    def call(self, api: str, version: int, /, **fields: Any) -> Any:
        self.send(api, version, **fields)
        return self.receive()

    def send(self, api: str, version: int, /, **fields: Any) -> None:
        """Sends without waiting, so that requests can be pipelined."""
        kind = _message_class(f"{api}Request")
        request = kind(version=version, **_nested(kind, fields))
        correlation_id = next(self._correlation_ids)
        request.with_header(correlation_id, self.client_id)
        self.socket.sendall(request.encode(header=True, framed=True))
        if request.expect_response():
            self._awaited.append((correlation_id, api, version))

    def receive(self) -> Any:
        """The answer to the oldest unanswered request."""
        correlation_id, api, version = self._awaited.popleft()
        frame = self.receive_frame()
        response = _message_class(f"{api}Response").decode(frame, version=version, header=True)
        assert response.header.correlation_id == correlation_id, "answered out of order"
        return response

    def send_frame(self, payload: bytes) -> None:
        """Sends any bytes behind their size."""
        self.socket.sendall(struct.pack(">i", len(payload)) + payload)

    def receive_frame(self) -> bytes:
        """The next frame, without its size."""
        (self.last_frame_size,) = struct.unpack(">i", self._read(4))
        return self._read(self.last_frame_size)

    def call_flexible(self, key: int, version: int, body: bytes) -> bytes:
        """Sends a request that kafka-python lacks, with no tagged fields in its header or after
        `body`. Returns the body of the answer.
        """
        header = struct.pack(">hhi", key, version, 0) + string(self.client_id)
        self.send_frame(header + b"\0" + body + b"\0")
        return self.receive_frame()[5:]

    def is_closed_by_peer(self) -> bool:
        """Waits for the next byte, and tells whether the connection's end came instead."""
        try:
            return self.socket.recv(1) == b""
        except ConnectionResetError:
            return True

    def is_served(self) -> bool:
        """Whether the broker answers a request that only clients send, or closes instead."""
        try:
            return bool(self.call("Metadata", 1, topics=[]).brokers)
        except ConnectionError:
            return False

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            piece = self.socket.recv(size - len(data))
            if not piece:
                raise ConnectionError("the broker closed the connection")
            data += piece
        return bytes(data)

    # Shorthands for one partition. Each returns that partition's part of the answer.

    def send_produce(
        self, topic: str, records: bytes, partition: int = 0, version: int = 8, **fields: Any
    ) -> None:
        data = [{"name": topic, "partition_data": [{"index": partition, "records": records}]}]
        fields = {"acks": -1, "timeout_ms": int(PATIENCE * 1000)} | fields
        self.send("Produce", version, topic_data=data, **fields)

    def receive_produce(self) -> Any:
        return self.receive().responses[0].partition_responses[0]

    def produce(
        self, topic: str, records: bytes, partition: int = 0, version: int = 8, **fields: Any
    ) -> Any:
        self.send_produce(topic, records, partition, version, **fields)
        return self.receive_produce()

    def send_fetch(
        self,
        topic: str,
        offset: int = 0,
        partition: int = 0,
        version: int = 11,
        partition_max_bytes: int = 1 << 20,
        current_leader_epoch: int = -1,
        **fields: Any,
    ) -> None:
        wanted = {
            "partition": partition,
            "fetch_offset": offset,
            "partition_max_bytes": partition_max_bytes,
            "current_leader_epoch": current_leader_epoch,
        }
        self.send("Fetch", version, topics=[{"topic": topic, "partitions": [wanted]}], **fields)

    def receive_fetch(self) -> Any:
        return self.receive().responses[0].partitions[0]

    def fetch(self, topic: str, offset: int = 0, partition: int = 0, **fields: Any) -> Any:
        self.send_fetch(topic, offset, partition, **fields)
        return self.receive_fetch()

    def list_offset(
        self,
        topic: str,
        timestamp: int = LATEST,
        partition: int = 0,
        version: int = 5,
        current_leader_epoch: int = -1,
        **fields: Any,
    ) -> Any:
        wanted = {
            "partition_index": partition,
            "timestamp": timestamp,
            "current_leader_epoch": current_leader_epoch,
        }
        topics = [{"name": topic, "partitions": [wanted]}]
        answer = self.call("ListOffsets", version, topics=topics, **{"replica_id": -1} | fields)
        return answer.topics[0].partitions[0]

    def topic_metadata(self, topic: str) -> Any:
        """Never creates the topic. Waits until a controller has spoken to the broker."""
        fields = {"topics": [{"name": topic}], "allow_auto_topic_creation": False}
        return wait_until(lambda: self.call("Metadata", 9, **fields).topics, "any metadata")[0]
