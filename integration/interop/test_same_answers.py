"""The same requests, valid and invalid, get the same answers from Kafka and from zurau."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from .comparison import faults
from .java import Kind, Release, release
from .play import SCENARIOS, Player
from .side import SINCE_3_9

NAMES = [
    name for name, each in SCENARIOS.items() if release() is Release.V3_9 or each not in SINCE_3_9
]


@pytest.fixture(scope="module")
def players(mixed_cluster):
    return [
        Player(lambda size, *rest, kind=kind, **named: mixed_cluster([kind] * size, *rest, **named))
        for kind in (Kind.KAFKA, Kind.ZURAU)
    ]


@pytest.fixture(scope="module")
def table(players):
    """What both serve. The scenario `advertised_versions` compares the rest."""
    kafka, zurau = (each.advertised() for each in players)
    return {api: min(kafka[api], zurau[api]) for api in kafka if api in zurau}


@pytest.mark.parametrize("name", NAMES)
def test_same_answers(players, table, name):
    with ThreadPoolExecutor() as pool:
        of_kafka, of_zurau = pool.map(lambda each: each.play(name, table).transcript, players)
    if found := list(faults(release(), name, of_kafka, of_zurau)):
        pytest.fail("\n".join(found), pytrace=False)
    print(f"{len(of_kafka)} answers compared")


def test_every_version_is_compared(players, table):
    for player in players:
        assert player.unanswered(NAMES, table) == []
