"""dump-log, on the files of a Java broker."""

import json
import re
import shlex
import shutil
import struct
import tarfile

import pytest

from harness import Record, batch, zurau
from harness.transcript import parse

SEGMENT = "00000000000000000198"


@pytest.fixture(scope="module")
def data(kafka_fixtures, tmp_path_factory):
    directory = tmp_path_factory.mktemp("kafka")
    with tarfile.open(kafka_fixtures / "cluster/log-dir.tar.gz") as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture
def copy(data, tmp_path):
    return shutil.copytree(data / "segments-0", tmp_path / "segments-0")


def comparable(text):
    """Shows NULs, and sorts a transaction's partitions, which Kafka prints in hash order."""
    text = text.replace("\0", "␀")
    return re.sub(r"Set\((.*?)\)", lambda found: str(sorted(found[1].split(", "))), text)


def test_every_recorded_dump_is_matched(kafka_fixtures, data):
    recordings = sorted((kafka_fixtures / "cluster/dump-log").glob("*.txt"))
    assert len(recordings) == 11
    for recording in recordings:
        text = recording.read_text(encoding="utf-8").replace("/var/lib/kafka", str(data))
        (step,) = parse(comparable(text))
        done = zurau("dump-log", *shlex.split(step.command)[1:])
        assert comparable(done.stdout) == step.stdout, recording.name
        # Kafka takes a time entry that points into the middle of a batch for a fault.
        notes = "" if recording.name == "segments.timeindex.txt" else step.stderr
        # The recorded notes are cut short.
        recorded = set(notes.splitlines()) - {"[...]"}
        assert recorded <= set(done.stderr.splitlines()), recording.name
        assert bool(notes) == bool(done.stderr), recording.name


def test_a_lookup_shows_the_segment_the_entry_the_position_and_the_scan(data):
    steps = zurau("dump-log", "--files", data / "segments-0", "--offset", 208).stdout
    assert f"1. Segment: {SEGMENT}.log" in steps
    assert "2. Index entry: offset 203, stored as 5 past the base" in steps
    assert "3. Position: byte 424\n4. Scan:\n   byte 424: " in steps
    assert re.search(r"ends at offset 203: skip\n(.*skip\n)*.*stop\n5\. Batch", steps)
    assert steps.splitlines()[-1].startswith("| offset: 208 ")


def test_a_lookup_says_when_the_offset_is_compacted_away_or_not_written_yet(data):
    gone = zurau("dump-log", "--files", data / "compacted-0", "--offset", 60).stdout
    assert "| offset: 73 " in gone and "No record has offset 60" in gone
    early = zurau("dump-log", "--files", data / "segments-0", "--offset", 10**6, check=False)
    assert early.returncode == 1 and "past the end" in early.stderr


def test_damage_is_shown_with_its_position_and_the_rest_is_still_dumped(copy):
    log = copy / f"{SEGMENT}.log"
    whole = zurau("dump-log", "--files", log).stdout
    damaged = bytearray(log.read_bytes())
    damaged[424 + 70] ^= 0xFF
    log.write_bytes(damaged + b"torn")

    done = zurau("dump-log", "--files", log, "--print-data-log", check=False)
    assert done.returncode == 1 and "at position 424" in done.stderr
    assert done.stdout.count("isvalid: true") == whole.count("isvalid: true") - 1
    assert done.stdout.endswith(f"Found 4 invalid bytes at the end of {log.name}\n")


@pytest.mark.parametrize("kind", ["index", "timeindex"])
def test_an_index_that_is_in_order_but_wrong_fails_only_verification(copy, kind):
    index = copy / f"{SEGMENT}.{kind}"
    assert zurau("dump-log", "--files", index, "--verify-index-only").stdout == f"Dumping {index}\n"
    damaged = bytearray(index.read_bytes())
    damaged[7] ^= 1
    index.write_bytes(damaged)

    assert "passed sanity" in zurau("dump-log", "--files", index, "--index-sanity-check").stdout
    done = zurau("dump-log", "--files", index, "--verify-index-only", check=False)
    assert done.returncode == 1 and "offset 203" in done.stderr


def test_max_bytes_shows_the_whole_batches_within_it_as_kafka_3_9_does(data):
    flags = ["--files", data / "segments-0" / f"{SEGMENT}.log", "--deep-iteration"]
    # A batch lies from byte 424 to byte 599.
    assert " position: 424 " not in zurau("dump-log", *flags, "--max-bytes=598").stdout
    lines = zurau("dump-log", *flags, "--max-bytes=599").stdout
    assert re.findall(r" position: (\d+)", lines)[-1] == "424"
    assert "\nLog starting offset: 198\n" in lines and "invalid bytes" not in lines
    assert re.search(r"deleteHorizonMs: OptionalLong.empty position: 0 .*codec: [a-z]", lines)
    assert re.search(r"^\| offset: 198 .* keySize: -?\d+ valueSize: ", lines, re.M)


def test_decoders_show_numbers_and_the_metadata_can_be_left_out(tmp_path):
    log, package = tmp_path / f"{0:020}.log", "org.apache.kafka.tools.api"
    log.write_bytes(batch([Record(struct.pack(">q", -7), key=struct.pack(">i", 5))]))
    flags = ["--files", log, "--skip-record-metadata", "--key-decoder-class"]
    flags += [f"{package}.IntegerDecoder", "--value-decoder-class"]
    done = zurau("dump-log", *flags, f"{package}.LongDecoder")
    assert done.stdout.splitlines()[-1] == "| key: 5 payload: -7"
    done = zurau("dump-log", *flags, f"{package}.IntegerDecoder", check=False)
    assert done.returncode == 1 and "it has 8 bytes, not 4" in done.stderr


def test_with_a_flag_of_kafka_3_9_groups_are_decoded_to_json(data):
    files = ",".join(map(str, data.glob("__consumer_offsets-*/*.log")))
    lines = zurau(
        "dump-log", "--files", files, "--offsets-decoder", "--skip-record-metadata"
    ).stdout
    records = re.findall(r"^\| key: (\{.*\}) payload: (\{.*\})$", lines, re.M)
    groups = [json.loads(value) for key, value in records if json.loads(key)["type"] == "2"]
    members = [member for group in groups for member in group["data"]["members"]]
    assert members and {group["version"] for group in groups} == {"3"}
    for member in members:
        assigned = {entry["topic"] for entry in member["assignment"]["assignedPartitions"]}
        assert assigned <= set(member["subscription"]["topics"])
