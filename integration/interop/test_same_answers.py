"""The same requests, valid and invalid, get the same answers from Kafka and from zurau."""

import contextlib
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest

from .comparison import faults
from .java import Kind
from .scenarios import administering, configuring, fetching, groups, producing, transactions
from .side import Side, make_coordinator

SCENARIOS = {
    name: function
    for module in (producing, fetching, groups, transactions, administering, configuring)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}
SETTINGS = {
    "log.retention.ms": -1,  # The records' timestamps are from 1970.
    "auto.leader.rebalance.enable": False,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
}


@pytest.fixture(scope="module")
def clusters(mixed_cluster):
    both = [mixed_cluster([kind] * 2, SETTINGS) for kind in (Kind.KAFKA, Kind.ZURAU)]
    for cluster in both:
        make_coordinator(cluster[1])
    return both


@pytest.mark.parametrize("name", SCENARIOS)
def test_same_answers(clusters, name):
    def play(cluster):
        with contextlib.closing(Side(cluster, name.replace("_", "-"))) as side:
            SCENARIOS[name](side)
            return side.transcript

    with ThreadPoolExecutor() as pool:
        of_kafka, of_zurau = pool.map(play, clusters)
    if found := list(faults(name, of_kafka, of_zurau)):
        pytest.fail("\n".join(found), pytrace=False)
    print(f"{len(of_kafka)} answers compared")
