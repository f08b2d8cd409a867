"""Record batches as bytes, built and read by kafka-python rather than by the product."""

import struct
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import crc32c
from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.legacy_records import LegacyRecordBatchBuilder
from kafka.record.memory_records import MemoryRecords

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
"""In the order of their numbers in a batch's attributes."""

_NO_SIZE_LIMIT = 2**31
_LENGTH_AT, _LENGTH_COVERS_FROM = 8, 12
_CRC_AT, _CRC_COVERS_FROM = 17, 21


@dataclass(frozen=True)
class Record:
    """A record to build. Plain bytes stand for a record that has only a value."""

    value: bytes | None
    key: bytes | None = None
    timestamp: int | None = None
    headers: Sequence[tuple[str, bytes | None]] = ()


def batch(
    records: Iterable[Record | bytes],
    codec: str = "none",
    producer_id: int = -1,
    producer_epoch: int = -1,
    sequence: int = -1,
    transactional: bool = False,
) -> bytes:
    """A batch in format 2. Records that the codec cannot shrink are left uncompressed."""
    builder = DefaultRecordBatchBuilder(
        2, CODECS.index(codec), transactional, producer_id, producer_epoch, sequence, _NO_SIZE_LIMIT
    )
    return _build(builder, records)


def legacy_set(records: Iterable[Record | bytes], magic: int, codec: str = "none") -> bytes:
    """A message set in format 0 or 1."""
    return _build(LegacyRecordBatchBuilder(magic, CODECS.index(codec), _NO_SIZE_LIMIT), records)


def _build(builder: Any, records: Iterable[Record | bytes]) -> bytes:
    now = int(time.time() * 1000)
    for offset, given in enumerate(records):
        record = given if isinstance(given, Record) else Record(given)
        timestamp = now if record.timestamp is None else record.timestamp
        builder.append(offset, timestamp, record.key, record.value, list(record.headers))
    return bytes(builder.build())


def reseal(edited: bytes | bytearray) -> bytes:
    """Gives an edited batch of format 2 the length and CRC that fit its bytes."""
    sealed = bytearray(edited)
    struct.pack_into(">i", sealed, _LENGTH_AT, len(sealed) - _LENGTH_COVERS_FROM)
    struct.pack_into(">I", sealed, _CRC_AT, crc32c.crc32c(sealed[_CRC_COVERS_FROM:]))
    return bytes(sealed)


def batches_in(data: bytes) -> list[Any]:
    """The whole batches in a fetch or a segment, of any format, each with its CRC checked."""
    batches = list(MemoryRecords(bytes(data)))
    assert all(each.validate_crc() for each in batches), "a batch has a wrong CRC"
    return batches


def records_in(data: bytes) -> list[Any]:
    """The records, with `offset`, `key`, `value`, `timestamp` and `headers`; no markers."""
    plain = [each for each in batches_in(data) if not getattr(each, "is_control_batch", False)]
    return [record for each in plain for record in each]
