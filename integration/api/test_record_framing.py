"""Only what Kafka's consumer can read is stored, and what Kafka accepts is accepted."""

import gzip
import struct
import zlib

import cramjam
import lz4.block
import lz4.frame
import pytest
import xxhash
import zstandard

from harness import CODECS, Error, batch, batches_in, legacy_set, reseal, run

HEADER_SIZE, CODEC_AT = 61, 22
VALUES = [b"a" * 70_000, b"b" * 100]
XERIAL = b"\x82SNAPPY\0" + struct.pack(">ii", 1, 1)
END_MARK = bytes(4)


def packed(codec, pack, magic=2):
    """`VALUES`, compressed by `pack`."""
    if magic == 2:
        plain = bytearray(batch(VALUES))
        plain[CODEC_AT] = CODECS.index(codec)
        return reseal(plain[:HEADER_SIZE] + pack(bytes(plain[HEADER_SIZE:])))
    value = pack(legacy_set(VALUES, magic))
    fields = struct.pack(">bbqii", magic, CODECS.index(codec), 1, -1, len(value)) + value
    return struct.pack(">qiI", len(VALUES) - 1, len(fields) + 4, zlib.crc32(fields)) + fields


def in_two(pack):
    return lambda plain: pack(plain[:50]) + pack(plain[50:])


def xerial(plain, header=XERIAL):
    block = bytes(cramjam.snappy.compress_raw(plain))
    return header + struct.pack(">i", len(block)) + block


def lz4_frame(plain, **options):
    return lz4.frame.compress(plain, **{"block_linked": False, "store_size": False, **options})


def lz4_header(descriptor):
    return b"\x04\x22\x4d\x18" + descriptor + bytes([xxhash.xxh32_intdigest(descriptor) >> 8 & 255])


def lz4_block(block):
    return struct.pack("<I", len(block)) + block


def lz4_legacy(plain):
    return b"\x02\x21\x4c\x18" + lz4_block(lz4.block.compress(plain, store_size=False))


def lz4_ending_in_a_match(plain):
    """The C library refuses a block that does not end in five literals."""
    start = plain.index(b"b" * 100)
    block = b"\x1fb\x01\x00" + bytes([99 - 19]) + b"\x00"
    before, after = (lz4_frame(part)[7:-4] for part in (plain[:start], plain[start + 100 :]))
    return lz4_header(b"\x60\x40") + before + lz4_block(block) + after + END_MARK


def zstd_frame(descriptor, size, plain):
    raw_block = (len(plain) << 3 | 1).to_bytes(3, "little") + plain
    return b"\x28\xb5\x2f\xfd" + descriptor + struct.pack("<I", size) + raw_block


def zstd_with_window(log):
    return lambda plain: zstd_frame(bytes([0x80, (log - 10) << 3]), len(plain), plain)


def zstd_without_window(size_error):
    return lambda plain: zstd_frame(b"\xa0", len(plain) + size_error, plain)


STANDARD = {
    "gzip": ("gzip", gzip.compress),
    "xerial snappy": ("snappy", xerial),
    "raw snappy": ("snappy", lambda plain: bytes(cramjam.snappy.compress_raw(plain))),
    "lz4": ("lz4", lz4_frame),
    "lz4 with a size and checksums": (
        "lz4",
        lambda plain: lz4_frame(plain, store_size=True, content_checksum=True, block_checksum=True),
    ),
    "lz4 in large blocks": ("lz4", lambda plain: lz4_frame(plain, block_size=7)),
    "zstd": ("zstd", zstandard.compress),
    "zstd with the largest window": ("zstd", zstd_with_window(27)),
    "zstd without a window": ("zstd", zstd_without_window(0)),
}

UNUSUAL = {
    "zero-padded gzip": ("gzip", lambda plain: gzip.compress(plain) + bytes(512)),
    "gzip before a false header": ("gzip", lambda plain: gzip.compress(plain) + b"\x1f\x8b\x08"),
    "gzip in two members": ("gzip", in_two(gzip.compress)),
    "concatenated xerial snappy": ("snappy", in_two(xerial)),
    "padded xerial snappy": ("snappy", lambda plain: xerial(plain) + bytes(3)),
    "xerial snappy with little-endian versions": (
        "snappy",
        lambda plain: xerial(plain, XERIAL[:8] + struct.pack("<ii", 1, 1)),
    ),
    "padded lz4": ("lz4", lambda plain: lz4_frame(plain) + bytes(9)),
    "lz4 with a wrong content checksum": (
        "lz4",
        lambda plain: lz4_frame(plain, content_checksum=True)[:-4] + b"oops",
    ),
    "lz4 with a wrong content size": (
        "lz4",
        lambda plain: lz4_header(b"\x68\x40" + struct.pack("<Q", 1)) + lz4_frame(plain)[7:],
    ),
    "lz4 with a block that ends in a match": ("lz4", lz4_ending_in_a_match),
    "zstd in two frames": ("zstd", in_two(zstandard.compress)),
}

UNREADABLE = {
    "linked lz4 blocks": ("lz4", lambda plain: lz4_frame(plain, block_linked=True)),
    "lz4 without an end mark": ("lz4", lambda plain: lz4_frame(plain)[:-4]),
    "lz4 with half an end mark": ("lz4", lambda plain: lz4_frame(plain)[:-2]),
    "the legacy lz4 frame": ("lz4", lz4_legacy),
    "lz4 in two frames": ("lz4", in_two(lz4_frame)),
    "gzip without its trailer": ("gzip", lambda plain: gzip.compress(plain)[:-8]),
    "zstd with too large a window": ("zstd", zstd_with_window(28)),
    "zstd that claims too few bytes": ("zstd", zstd_without_window(-1)),
    "zstd that claims too many bytes": ("zstd", zstd_without_window(1)),
    "zstd with a wrong checksum": (
        "zstd",
        lambda plain: zstandard.ZstdCompressor(write_checksum=True).compress(plain)[:-4] + b"oops",
    ),
    "padded zstd": ("zstd", lambda plain: zstandard.compress(plain) + bytes(9)),
}


def in_each_format(cases):
    return pytest.mark.parametrize(
        ("codec", "pack", "magic"),
        [
            pytest.param(codec, pack, magic, id=f"{name}, format {magic}")
            for name, (codec, pack) in cases.items()
            for magic in ([2] if codec == "zstd" else [1, 2])
        ],
    )


def varint(value, width=1):
    zigzag = value << 1 ^ value >> 63
    return bytes(zigzag >> 7 * at & 0x7F | (0x80 if at < width - 1 else 0) for at in range(width))


INT_FIELDS = ["length", "offset", "key", "value", "headers", "header key", "header value"]


def with_wide_varint(field, width, codec="none"):
    def number(name, value):
        return varint(value, width if name == field else 1)

    fields = b"\0" + number("timestamp", 0) + number("offset", 0) + number("key", -1)
    fields += number("value", 1) + b"v" + number("headers", 1)
    fields += number("header key", 1) + b"h" + number("header value", -1)
    record = number("length", len(fields)) + fields
    header = bytearray(batch([b""])[:HEADER_SIZE])
    header[CODEC_AT] = CODECS.index(codec)
    return reseal(header + (gzip.compress(record) if codec == "gzip" else record))


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    return new_module_cluster(1)


def produce(cluster, records, magic=2, **config):
    """Gives the error code, and the new topic, which has the format of the records."""
    config["message.format.version"] = "2.4" if magic == 2 else "0.10.2"
    topic = cluster.create_topic(config=config)
    with cluster[1].wire() as wire:
        return wire.produce(topic, records, version=8 if magic == 2 else 2).error_code, topic


def read_by_librdkafka(cluster, topic):
    read = run("kcat", "-C", "-b", cluster.bootstrap, "-t", topic, "-e", "-q")
    return read.stdout.encode().split()


@in_each_format(STANDARD)
def test_standard_compression_is_stored_as_it_came(cluster, codec, pack, magic):
    sent = packed(codec, pack, magic)
    error, topic = produce(cluster, sent, magic)
    assert error == Error.NONE
    payload = sent[HEADER_SIZE if magic == 2 else 34 :]
    assert cluster[1].stored_bytes(topic).endswith(payload)


@in_each_format(UNUSUAL)
def test_unusual_compression_is_stored_so_that_all_can_read_it(cluster, codec, pack, magic):
    sent = packed(codec, pack, magic)
    error, topic = produce(cluster, sent, magic)
    assert error == Error.NONE
    stored = cluster[1].stored_bytes(topic)
    assert not stored.endswith(sent[HEADER_SIZE if magic == 2 else 34 :])
    assert [each.compression_type for each in batches_in(stored)] == [CODECS.index(codec)]
    assert cluster.values(topic) == VALUES
    assert read_by_librdkafka(cluster, topic) == VALUES


@in_each_format(UNREADABLE)
def test_compression_that_kafka_cannot_read_is_refused(cluster, codec, pack, magic):
    error, topic = produce(cluster, packed(codec, pack, magic), magic)
    assert (error, cluster[1].stored_bytes(topic)) == (Error.INVALID_RECORD, b"")


@pytest.mark.parametrize("field", INT_FIELDS)
def test_a_varint_has_five_bytes_at_most(cluster, field):
    for codec, stored_as in [("none", "producer"), ("gzip", "producer"), ("none", "lz4")]:
        config = {"compression.type": stored_as}
        error, topic = produce(cluster, with_wide_varint(field, 5, codec), **config)
        assert (error, cluster.values(topic)) == (Error.NONE, [b"v"])
        error, topic = produce(cluster, with_wide_varint(field, 6, codec), **config)
        assert (error, cluster.values(topic)) == (Error.INVALID_RECORD, [])


def test_a_timestamp_has_ten_bytes_at_most(cluster):
    assert produce(cluster, with_wide_varint("timestamp", 10))[0] == Error.NONE
    assert produce(cluster, with_wide_varint("timestamp", 11))[0] == Error.INVALID_RECORD


def test_a_refusal_is_logged_with_its_cause(cluster):
    _, topic = produce(cluster, packed(*UNREADABLE["linked lz4 blocks"]))
    cluster[1].wait_for_log(f"{topic}-0: refused a batch: .*cannot read linked LZ4 blocks")


def test_what_is_refused_now_can_still_be_read_from_a_segment(cluster):
    names = ["linked lz4 blocks", "lz4 without an end mark", "the legacy lz4 frame"]
    stored = [(packed(*UNREADABLE[name]), VALUES) for name in names]
    stored.append((with_wide_varint("value", 6), [b"v"]))
    topics = [cluster.create_topic() for _ in stored]
    cluster[1].stop()
    for topic, (records, _) in zip(topics, stored):
        (cluster[1].partition_dir(topic) / f"{0:020}.log").write_bytes(records)
    cluster.start()
    for topic, (_, values) in zip(topics, stored):
        place = ["--topic", topic, "--partition", 0, "--offset", 0, "--max-messages", len(values)]
        assert cluster.tool("console-consumer", *place).stdout.encode().split() == values
