"""`consumer-groups --list` with the `--state` and `--type` of Kafka 3.9."""

import json

import pytest

from harness.coordinators import Group, Member


@pytest.fixture(scope="module")
def listing(new_module_cluster):
    cluster = new_module_cluster(2)
    Group(cluster, "idle").commit(cluster.create_topic(), 1)
    Member(Group(cluster, "billing-of-the-orders")).settle()
    Member(Group(cluster, "workers")).join(3, protocol_type="connect")
    return lambda *flags: cluster.tool("consumer-groups", "--list", *flags).stdout.splitlines()


def test_without_a_value_each_flag_adds_its_column(listing):
    assert listing() == ["billing-of-the-orders", "idle"]
    assert listing("--state", "--type") == [
        "GROUP                           TYPE                 STATE               ",
        "billing-of-the-orders           Classic              Stable              ",
        "idle                            Classic              Empty               ",
    ]


def test_a_value_selects_groups_in_any_case(listing):
    assert listing("--state", "EMPTY, dead") == [
        "GROUP                     STATE               ",
        "idle                      Empty               ",
    ]
    assert listing("--type", "consumer") == ["GROUP                     TYPE                "]
    [printed] = listing("--type=classic", "--state=stable", "--output", "json")
    expected = {"group": "billing-of-the-orders", "type": "Classic", "state": "Stable"}
    assert json.loads(printed) == [expected]
