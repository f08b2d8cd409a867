"""Every version that a broker advertises gets a well-formed answer.

The requests of clients are those of the comparison with Kafka, here played on zurau alone.
"""

import re
import struct

import pytest
from kafka.protocol.api_key import ApiKey

from harness import Error, string
from harness.process import ROOT
from interop.comparison import FROM_3_9
from interop.play import BETWEEN_BROKERS, SCENARIOS, Player

BROKER_ID_NOT_REGISTERED = 102


@pytest.fixture(scope="module")
def player(new_module_cluster):
    return Player(new_module_cluster)


def test_every_version_of_every_client_api_is_answered(player):
    assert player.unanswered(list(SCENARIOS), player.advertised()) == []


def stale_order(api, version):
    """An empty request from a controller or a broker that is long gone, and the answer to it.

    kafka-python has no schemas for these.
    """
    has_epoch_since, flexible_since, lists_asked, lists_answered = {
        "LeaderAndIsr": (2, 4, 2, 1),
        "StopReplica": (1, 2, 1, 1),
        "UpdateMetadata": (5, 6, 2, 0),
        "ControlledShutdown": (2, 3, 0, 1),
        "AlterPartition": (0, 0, 1, 1),
        "AllocateProducerIds": (0, 0, 0, 0),
    }[api]
    tags, empty = (b"\0", b"\1") if version >= flexible_since else (b"", b"\0\0\0\0")
    no_epoch = struct.pack(">q", -1) if version >= has_epoch_since else b""
    client_id = b"" if (api, version) == ("ControlledShutdown", 0) else string("gone")
    body = struct.pack(">i", 99)
    if api == "ControlledShutdown":
        body, fields = body + no_epoch, struct.pack(">h", Error.BROKER_NOT_AVAILABLE)
    elif api == "AlterPartition":
        body, fields = body + no_epoch, struct.pack(">ih", 0, Error.STALE_BROKER_EPOCH)
    elif api == "AllocateProducerIds":
        body, fields = body + no_epoch, struct.pack(">ihqi", 0, BROKER_ID_NOT_REGISTERED, 0, 0)
    else:
        has_kraft_flag_since = {"LeaderAndIsr": 7, "StopReplica": 4, "UpdateMetadata": 8}[api]
        body += b"\0" * (version >= has_kraft_flag_since) + struct.pack(">i", 0) + no_epoch
        fields = struct.pack(">h", Error.STALE_CONTROLLER_EPOCH)
    has_delete_flag = api == "StopReplica" and version < 3
    has_type = api == "LeaderAndIsr" and version >= 5
    body += b"\0" * (has_delete_flag or has_type)
    header = struct.pack(">hhi", ApiKey[api], version, 7) + client_id + tags
    answer = struct.pack(">i", 7) + tags + fields + empty * lists_answered + tags
    return header + body + empty * lists_asked + tags, answer


def test_every_version_between_brokers_is_answered(player):
    table = {api: newest for api, newest in player.advertised().items() if api in BETWEEN_BROKERS}
    assert table
    for api, newest in table.items():
        for version in range(newest + 1):
            request, answer = stale_order(api, version)
            with player.cluster[1].wire() as wire:
                wire.send_frame(request)
                assert wire.receive_frame() == answer, (api, version)


def test_the_manual_has_the_advertised_versions(player):
    page = (ROOT / "docs/clients.md").read_text()
    rows = re.findall(r"^\| \d+ \| (\w+) \| (\d+) \|", page, re.MULTILINE)
    assert {api: int(newest) for api, newest in rows} == player.advertised()


def test_the_manual_has_each_difference_from_kafka_3_9():
    page = (ROOT / "docs/clients.md").read_text().partition("## Differences from Kafka 3.9")[2]
    cases = set(re.findall(r"^\| (.+?) \|", page, re.MULTILINE)) - {"Case"}
    assert cases == set(FROM_3_9)
