"""DescribeCluster and UpdateFeatures, and the tools `cluster` and `features`."""

import pytest

from harness import Cluster, Error, zurau

MISMATCHED_ENDPOINT_TYPE, UNSUPPORTED_ENDPOINT_TYPE = 114, 115
DISABLED = "Feature versioning system is disabled."


@pytest.fixture(scope="module")
def cluster(new_module_cluster) -> Cluster:
    cluster = new_module_cluster(size=2, start=False)
    cluster[2].settings["broker.rack"] = "east"
    cluster.start(controller=1)
    return cluster


@pytest.mark.parametrize("version", [0, 1])
def test_describe_cluster_names_the_brokers_and_the_controller(cluster: Cluster, version):
    with cluster[2].wire() as wire:
        answer = wire.call("DescribeCluster", version)
    assert (answer.error_code, answer.controller_id) == (Error.NONE, 1)
    assert answer.cluster_id == cluster.znode("/cluster/id")["id"]
    assert [(it.broker_id, f"{it.host}:{it.port}", it.rack) for it in answer.brokers] == [
        (1, cluster[1].address, None),
        (2, cluster[2].address, "east"),
    ]


def test_a_broker_is_no_other_type_of_endpoint(cluster: Cluster):
    with cluster[1].wire() as wire:
        answers = [wire.call("DescribeCluster", 1, endpoint_type=it) for it in (2, 0)]
    assert [(it.error_code, it.brokers) for it in answers] == [
        (MISMATCHED_ENDPOINT_TYPE, []),
        (UNSUPPORTED_ENDPOINT_TYPE, []),
    ]


@pytest.mark.parametrize("version", [0, 1])
def test_the_controller_has_no_features_to_update(cluster: Cluster, version):
    updates = [{"feature": "metadata.version", "max_version_level": 21}]
    for broker, error in [(1, Error.INVALID_REQUEST), (2, Error.NOT_CONTROLLER)]:
        with cluster[broker].wire() as wire:
            answer = wire.call("UpdateFeatures", version, feature_updates=updates)
        assert (answer.error_code, answer.results) == (error, [])
    assert not cluster.zk.exists("/feature")


def test_the_cluster_tool_prints_the_id_and_unregisters_nobody(cluster: Cluster):
    printed = zurau("cluster", "cluster-id", "-b", cluster[2].address).stdout
    assert printed == f"Cluster ID: {cluster.znode('/cluster/id')['id']}\n"
    place = ["--bootstrap-server", cluster.bootstrap]
    done = zurau("cluster", "unregister", *place, "--id", 2, check=False)
    assert done.returncode == 1 and "does not support the broker unregistration" in done.stderr
    assert cluster.registered() == {1, 2}


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("upgrade --metadata 3.9", "Could not upgrade metadata.version to 21."),
        ("downgrade --metadata 3.3-IV2 --unsafe", "Could not downgrade metadata.version to 6."),
        ("upgrade --feature a=2 --dry-run", "Can not upgrade a to 2."),
        ("disable --feature a", "Could not disable a."),
    ],
)
def test_the_features_tool_passes_the_refusal_on(cluster: Cluster, command, line):
    done = cluster.tool("features", *command.split(), check=False)
    assert (done.returncode, done.stdout) == (1, f"{line} {DISABLED}\n")
    assert done.stderr == "1 out of 1 operation(s) failed.\n"


def test_the_features_tool_lists_none(cluster: Cluster):
    assert cluster.tool("features", "describe").stdout == ""
    assert cluster.tool("features", "describe", "--output", "json").stdout == "[]\n"
