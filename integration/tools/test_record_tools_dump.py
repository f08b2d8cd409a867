"""dump-log, on the files of a Java broker."""

import re
import shlex
import shutil
import tarfile

import pytest

from harness import zurau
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
