"""`reassign-partitions --bootstrap-server`, which needs no ZooKeeper and prints what 3.9 prints."""

import json

import pytest

from harness import wait_until, zurau

RATES = [f"{side}.replication.throttled.rate" for side in ("leader", "follower")]
DIRECTORY_RATE = "replica.alter.log.dirs.io.max.bytes.per.second"


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    """Broker 2 has two log directories."""
    cluster = new_module_cluster(start=False, settings={"replica.fetch.max.bytes": 1000})
    cluster[2].settings["log.dirs"] = f"{cluster[2].log_dir},{cluster[2].directory / '第二'}"
    cluster.start(controller=1)
    return cluster


@pytest.fixture
def reassign(cluster, tmp_path):
    """Runs the tool on a plan that gives partitions of topics their replicas."""

    def run(*arguments, plan=None, check=True):
        file = tmp_path / "plan.json"
        file.write_text(json.dumps({"partitions": plan}))
        given = ["--reassignment-json-file", file] if plan else []
        return cluster.tool("reassign-partitions", *arguments, *given, check=check)

    return run


def entry(topic, replicas, partition=0, **more):
    return {"topic": topic, "partition": partition, "replicas": replicas, **more}


def stored(cluster, entity):
    return (cluster.znode(f"/config/{entity}") or {"config": {}})["config"]


def throttles(cluster, *topics):
    entities = [f"brokers/{id}" for id in cluster.brokers] + [f"topics/{it}" for it in topics]
    return [setting for entity in entities for setting in stored(cluster, entity)]


def heavy_topic(cluster, assignment):
    """A topic whose partitions take hours to copy at 10 B/s."""
    topic = cluster.create_topic(assignment=assignment)
    for partition in range(len(assignment)):
        for _ in range(8):
            cluster.write(topic, [b"x" * 500_000], partition)
    return topic


def cleared(topic):
    return (
        "Clearing broker-level throttles on brokers 1,2,3\n"
        f"Clearing topic-level throttles on topic {topic}\n"
    )


def test_a_throttled_plan_is_listed_sped_up_and_verified(cluster, reassign):
    topic = heavy_topic(cluster, [[1], [1]])
    plan = [entry(topic, [2])]
    rollback = {"version": 1, "partitions": [entry(topic, [1], log_dirs=["any"])]}
    preamble = (
        f"Current partition replica assignment\n\n{json.dumps(rollback).replace(' ', '')}\n\n"
        "Save this to use as the --reassignment-json-file option during rollback\n"
    )
    assert reassign("--list").stdout == "No partition reassignments found.\n"
    assert reassign("--execute", "--throttle", 10, plan=plan).stdout == preamble + (
        "Warning: You must run --verify periodically, until the reassignment completes, to ensure "
        "the throttle is removed.\n"
        "The inter-broker throttle limit was set to 10 B/s\n"
        f"Successfully started partition reassignment for {topic}-0\n"
    )
    rates = dict.fromkeys(RATES, "10")
    assert [stored(cluster, f"brokers/{id}") for id in (1, 2, 3)] == [rates, rates, {}]
    assert reassign("--list").stdout == (
        f"Current partition reassignments:\n{topic}-0: replicas: 2,1. adding: 2. removing: 1.\n"
    )
    assert json.loads(reassign("--list", "--output", "json").stdout) == [
        entry(topic, [2, 1], adding=[2], removing=[1])
    ]
    assert reassign("--verify", plan=plan).stdout == (
        "Status of partition reassignment:\n"
        f"Reassignment of partition {topic}-0 is still in progress.\n\n"
    )
    describe = ["topics", "--describe", "--topic", topic, "--if-exists"]
    heading, moving, _ = cluster.tool(*describe).stdout.splitlines()
    assert "\tReplicationFactor: 1\t" in heading
    assert "\tIsr: 1\tAdding Replicas: 2\tRemoving Replicas: 1\tElr: N/A" in moving
    assert cluster.tool(*describe, "--under-replicated-partitions").stdout == ""

    second = [entry(topic, [3], partition=1)]
    refused = reassign("--execute", plan=second, check=False)
    assert (refused.returncode, refused.stdout) == (1, "") and "--additional" in refused.stderr
    reassign("--execute", "--additional", "--throttle", 10, plan=second)
    assert stored(cluster, f"topics/{topic}") == {
        "leader.replication.throttled.replicas": "0:1,1:1",
        "follower.replication.throttled.replicas": "0:2,1:3",
    }

    faster = reassign("--execute", "--additional", "--throttle", 10**9, plan=plan)
    assert faster.stdout.startswith(preamble)
    reassign("--verify", "--wait", "--preserve-throttles", plan=plan + second)
    assert cluster.assignment(topic) == [[2], [3]] and throttles(cluster, topic)
    assert reassign("--verify", plan=plan).stdout == (
        "Status of partition reassignment:\n"
        f"Reassignment of partition {topic}-0 is completed.\n\n{cleared(topic)}"
    )
    assert not throttles(cluster, topic)
    assert len(cluster.read(topic)) == 8


def test_cancelling_restores_the_replicas_and_spares_another_plans_throttle(cluster, reassign):
    topic = heavy_topic(cluster, [[1], [1]])
    moved, widened = [entry(topic, [2])], [entry(topic, [1, 3], partition=1)]
    reassign("--execute", "--throttle", 10, plan=moved + widened)

    first = reassign("--cancel", plan=moved)
    assert first.stdout == (
        f"Successfully cancelled partition reassignment for: {topic}-0\n"
        "None of the specified partition moves are active.\n"
    )
    assert "The throttle stays" in first.stderr and throttles(cluster, topic)
    assert f"for: {topic}-1\n" in reassign("--cancel", "--preserve-throttles", plan=widened).stdout
    wait_until(lambda: cluster.assignment(topic) == [[1], [1]], "the old replicas")
    assert throttles(cluster, topic)
    assert reassign("--cancel", plan=moved).stdout == (
        "None of the specified partition reassignments are active.\n"
        f"None of the specified partition moves are active.\n{cleared(topic)}"
    )
    assert not throttles(cluster, topic)

    unmoved = reassign("--verify", plan=moved, check=False)
    assert unmoved.returncode == 1
    assert f"partition {topic}-0, but replica set is 1 rather than 2.\n" in unmoved.stdout


@pytest.mark.parametrize(("action", "target"), [("--cancel", [3]), ("--verify --wait", [1])])
def test_a_plan_that_ends_first_leaves_no_lists_on_its_topic(cluster, reassign, action, target):
    slow, quick = heavy_topic(cluster, [[1]]), heavy_topic(cluster, [[1]])
    reassign("--execute", "--throttle", 10, plan=[entry(slow, [2])])
    plan = [entry(quick, target)]
    reassign("--execute", "--additional", "--throttle", 10, plan=plan)
    assert stored(cluster, f"topics/{quick}")

    done = reassign(*action.split(), plan=plan)
    assert "The throttle stays" in done.stderr and "Clearing" not in done.stdout
    assert stored(cluster, f"topics/{quick}") == {}
    assert stored(cluster, f"topics/{slow}") and stored(cluster, "brokers/1")
    reassign("--cancel", plan=[entry(slow, [2])])
    assert not throttles(cluster, slow, quick)


def test_a_plan_is_verified_and_cancelled_without_its_deleted_topic(cluster, reassign):
    slow, gone = heavy_topic(cluster, [[1]]), cluster.create_topic(assignment=[[1]])
    only_gone = [entry(gone, [1])]
    plan = [entry(slow, [2]), *only_gone]
    reassign("--execute", "--throttle", 10, plan=plan)
    cluster.tool("topics", "--delete", "--topic", gone)
    wait_until(lambda: not cluster.znode(f"/brokers/topics/{gone}"), "the deletion")

    warning = f"Topic '{gone}' does not exist, and is left out of the plan.\n"
    verified = reassign("--verify", plan=plan)
    assert verified.stderr == warning and f"{slow}-0 is still in progress" in verified.stdout
    assert reassign("--execute", "--additional", plan=plan, check=False).returncode == 1
    cancelled = reassign("--cancel", "--preserve-throttles", plan=plan)
    assert cancelled.stderr == warning and f"for: {slow}-0\n" in cancelled.stdout
    wait_until(lambda: cluster.assignment(slow) == [[1]], "the old replicas")

    # A plan without any topic is good for removing the rates, and after that a mistake.
    last = reassign("--verify", plan=only_gone)
    assert last.stdout.endswith("Clearing broker-level throttles on brokers 1,2,3\n")
    assert not throttles(cluster)

    def is_refused():
        return reassign("--cancel", plan=only_gone, check=False).returncode == 1

    wait_until(is_refused, "the brokers to drop their rates")


def test_a_move_between_log_directories_is_throttled_cancelled_and_completed(cluster, reassign):
    topic = heavy_topic(cluster, [[2]])
    source = cluster[2].partition_dir(topic).parent
    (target,) = set(cluster[2].log_dirs) - {source}
    plan = [entry(topic, [2], log_dirs=[str(target)])]

    def moving_to(directory):
        return f"moving log directory to {directory} for replica {topic}-0 with broker 2 \n"

    started = reassign("--execute", "--replica-alter-log-dirs-throttle", 10, plan=plan)
    assert started.stdout.endswith(moving_to(target))
    assert stored(cluster, "brokers/2") == {DIRECTORY_RATE: "10"}
    assert reassign("--verify", plan=plan).stdout.endswith(f"{topic}-0-2 is still in progress.\n")
    assert reassign("--cancel", plan=plan).stdout.endswith(moving_to(source) + cleared(topic))
    cancelled = reassign("--verify", plan=plan, check=False)
    assert cancelled.returncode == 1
    assert f"is not being moved from log dir {source} to {target}." in cancelled.stdout

    done = reassign("--execute", "--wait", plan=plan).stdout
    assert f"Reassignment of replica {topic}-0-2 completed successfully.\n" in done
    assert (target / f"{topic}-0").is_dir() and len(cluster.read(topic)) == 8


def test_a_throttled_plan_can_leave_a_dead_broker(new_cluster, tmp_path):
    cluster = new_cluster(controller=1)
    topic = cluster.create_topic(assignment=[[1, 3]])
    cluster[3].stop()
    with cluster[1].wire() as wire:
        wait_until(lambda: len(wire.call("Metadata", 1, topics=[]).brokers) == 2, "3 to be gone")
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"partitions": [entry(topic, [1, 2])]}))

    execute = ["--execute", "--throttle", 10**6, "--wait", "--reassignment-json-file", plan]
    only_first = ["reassign-partitions", "--bootstrap-server", cluster[1].address]
    assert "throttles on brokers 1,2\n" in zurau(*only_first, *execute).stdout
    assert cluster.assignment(topic) == [[1, 2]] and not throttles(cluster, topic)
