"""`zurau rebalance` and `zurau can-stop`, judged by ZooKeeper's znodes and the brokers' files."""

import json
import random
import re
import signal
import zlib
from collections import Counter

import pytest

from harness import ZURAU, Error, Load, batch, wait_until, zurau
from harness.access import EVERY_ACL, Acl, guarded_cluster, login_address, login_settings, set_acls

RATES = [f"{side}.replication.throttled.rate" for side in ("leader", "follower")]
LEADERS, FOLLOWERS = [f"{side}.replication.throttled.replicas" for side in ("leader", "follower")]
QUIET = {"auto.leader.rebalance.enable": False}
SMALL_FETCHES = QUIET | {"replica.fetch.max.bytes": 1000}
MOVE = r"(\S+)-(\d+) starts to move from \[(.*?)\] to \[(.*?)\]"
CHUNK = batch([b"x" * 100_000])


def fill(cluster, topic, chunks, partition=0):
    with cluster.leader(topic, partition).wire() as wire:
        for _ in range(chunks):
            assert wire.produce(topic, CHUNK, partition).error_code == Error.NONE


def heavy_topic(cluster, assignment, **config):
    """With `SMALL_FETCHES`, its partitions take hours to copy at 10 B/s."""
    topic = cluster.create_topic(assignment=assignment, config=config)
    for partition in range(len(assignment)):
        fill(cluster, topic, 8, partition)
    return topic


def replicas(cluster):
    topics = cluster.zk.get_children("/brokers/topics")
    return {(it, n): ids for it in topics for n, ids in enumerate(cluster.assignment(it))}


def settings(cluster):
    """Every stored setting of a broker or a topic."""
    paths = [
        f"/config/{kind}/{name}"
        for kind in ("brokers", "topics")
        for name in cluster.zk.get_children(f"/config/{kind}")
    ]
    return {it: config for it in paths if (config := cluster.znode(it)["config"])}


def is_moving(cluster, topic):
    return bool(cluster.znode(f"/brokers/topics/{topic}").get("adding_replicas"))


def refusal(cluster, *arguments):
    """The one sentence of a command that must fail and change nothing."""
    before = replicas(cluster), settings(cluster)
    done = cluster.tool("rebalance", *arguments, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert (replicas(cluster), settings(cluster)) == before
    [sentence] = done.stderr.splitlines()
    return sentence


def begin(background, cluster, topic, *arguments):
    """Runs the tool in the background, until the topic is moving."""
    command = [ZURAU, "rebalance", "--bootstrap-server", cluster.bootstrap, "--execute"]
    background.spawn([*command, *arguments])
    background.wait_for_log("partitions moved")
    assert is_moving(cluster, topic)


def wait_until_gone(cluster, broker):
    def is_gone():
        with cluster.controller().wire() as wire:
            known = wire.call("Metadata", 1, topics=[]).brokers
        return known and broker.id not in [each.node_id for each in known]

    wait_until(is_gone, f"{broker} to be gone")


def spread(counts, brokers):
    return max(counts[it] for it in brokers) - min(counts[it] for it in brokers)


def rebalance_and_judge(cluster, brokers, *arguments):
    """Runs the one command, after which `brokers` must share the cluster evenly."""

    def size(partition, holder):
        return sum(
            it.stat().st_size for it in cluster[holder].partition_dir(*partition).glob("*.log")
        )

    def disks(assignment):
        return {b: sum(sizes[p] for p, ids in assignment.items() if b in ids) for b in brokers}

    before = replicas(cluster)
    sizes = {partition: size(partition, ids[0]) for partition, ids in before.items()}
    logs = {it: it.log() for it in cluster.running()}
    done = cluster.tool("rebalance", "--execute", *arguments)
    after = replicas(cluster)

    assert all(len(after[it]) == len(before[it]) == len(set(after[it])) for it in before)
    counts = Counter(broker for ids in after.values() for broker in ids)
    leaders = Counter(cluster.state(*partition).leader for partition in after)
    assert set(counts) == set(brokers)
    assert spread(counts, brokers) <= 1 and spread(leaders, brokers) <= 1
    mean = sum(disks(after).values()) / len(brokers)
    assert all(abs(it - mean) <= 0.1 * mean for it in disks(after).values())

    # Whatever the plan, each broker must be sent what it lacks of nine tenths of the mean, and all
    # that lies on a broker that leaves must be sent somewhere.
    lacking = sum(max(0, 0.9 * mean - held) for held in disks(before).values())
    leaving = sum(sizes[it] * len(set(ids) - set(brokers)) for it, ids in before.items())
    # The controller logs every reassignment, so a detour would count too.
    said = "".join(broker.log().removeprefix(earlier) for broker, earlier in logs.items())
    started = re.findall(MOVE, said)
    copied = sum(
        sizes[topic, int(number)] * len(set(new.split(",")) - set(old.split(",")))
        for topic, number, old, new in started
    )
    assert copied >= sum(sizes[it] * len(set(after[it]) - set(before[it])) for it in before) > 0
    print(f"copied {copied / max(lacking, leaving):.1%} of the lower bound")
    assert copied <= 1.1 * max(lacking, leaving)

    assert settings(cluster) == {"/config/topics/load": {"min.insync.replicas": "2"}}
    assert "There is nothing to move." in cluster.tool("rebalance", *arguments).stdout
    return done


def test_three_brokers_become_five_and_three_again_under_load(new_cluster):
    cluster = new_cluster(3, QUIET)
    sizes = random.Random(0)
    for name, factor, partitions, most in [("wide", 3, 24, 20), ("narrow", 2, 21, 12)]:
        cluster.create_topic(name, partitions, factor)
        for partition in range(partitions):
            fill(cluster, name, sizes.randint(1, most), partition)
    cluster.create_topic("load", 12, 3, {"min.insync.replicas": 2})

    def checksums():
        filled = [it for it in replicas(cluster) if it[0] in ("wide", "narrow")]
        return {it: zlib.crc32(cluster.leader(*it).stored_bytes(*it)) for it in filled}

    written = checksums()

    with Load(cluster.bootstrap, "load", 12, pause=0.005) as load:
        load.wait_for_progress(5)
        for _ in range(2):
            cluster.add_broker()
        cluster.start()
        grown = rebalance_and_judge(cluster, [1, 2, 3, 4, 5])
        assert "At a throttle of 50.00 MB/s" in grown.stdout
        load.wait_for_progress(5)

        shrunk = rebalance_and_judge(cluster, [1, 2, 3], "--drain", "4,5")
        assert "Broker 5 has no replicas" in shrunk.stdout
        cluster[4].stop()
        cluster[5].stop()
        load.wait_for_progress(5)

    load.assert_nothing_lost()
    assert checksums() == written
    for topic in ("wide", "narrow", "load"):
        cluster.assert_replicas_identical(topic)


def test_a_plan_is_shown_and_is_the_one_that_is_executed_in_several_batches(new_cluster):
    cluster = new_cluster(2, QUIET)
    topic = cluster.create_topic(assignment=[[1]] * 420)
    shown = cluster.tool("rebalance").stdout
    assert re.search(r"^1 +420 -> 210 +420 -> 210 +0 B$", shown, re.MULTILINE)
    assert "The plan copies 210 replicas (0 B), removes 210 and changes 210 leaders." in shown
    assert "... and 190 more" in shown and "Nothing was changed" in shown
    plan = json.loads(cluster.tool("rebalance", "--output", "json").stdout)
    assert cluster.assignment(topic) == [[1]] * 420 and not settings(cluster)

    assert "Done: reassigned 210 partitions" in cluster.tool("rebalance", "--execute").stdout
    moved = {number for number, ids in enumerate(cluster.assignment(topic)) if ids == [2]}
    assert moved == {it["partition"] for it in plan["partitions"]} and not settings(cluster)


def test_leaders_are_evened_out_without_a_copy(new_cluster):
    cluster = new_cluster(3, QUIET)
    topic = cluster.create_topic(assignment=[[1, 2, 3]] * 6)
    done = cluster.tool("rebalance", "--execute").stdout
    assert "copies 0 replicas (0 B), removes 0 and changes 4 leaders" in done
    assert Counter(cluster.state(topic, it).leader for it in range(6)) == {1: 2, 2: 2, 3: 2}


@pytest.fixture
def throttled(new_cluster):
    """A cluster with a topic to drain off broker 1, and with throttles of the operator's own."""
    cluster = new_cluster(3, SMALL_FETCHES, controller=2)
    topic = heavy_topic(cluster, [[1, 2], [3, 1]], **{LEADERS: "0:1,1:2", FOLLOWERS: "*"})
    cluster.tool("configs", "--alter", "--broker", 2, "--add-config", f"{RATES[0]}=7000000")
    cluster.tool("configs", "--alter", "--broker-defaults", "--add-config", f"{RATES[1]}=9000000")
    return cluster, topic, settings(cluster)


def test_a_run_that_is_killed_is_finished_by_the_next(throttled, background):
    cluster, topic, operators = throttled
    assert "At a throttle of 7.00 MB/s" in cluster.tool("rebalance", "--drain", 1).stdout
    begin(background, cluster, topic, "--drain", 1, "--throttle", 10)
    assert re.search(r"of 1.60 MB copied, 0 of 2 partitions moved, about", background.log())
    background.kill()
    assert settings(cluster)["/config/brokers/2"] == dict.fromkeys(RATES, "10")
    lists = {LEADERS: "0:1,0:2,1:1,1:2,1:3", FOLLOWERS: "*"}
    assert settings(cluster)[f"/config/topics/{topic}"] == lists
    for other in (["--execute"], ["--drain", 1], ["--drain", 2, "--execute"]):
        assert "go on with `zurau rebalance --drain 1 --execute`" in refusal(cluster, *other)

    # The next run keeps the throttle, and outlasts the controller.
    begin(background, cluster, topic, "--drain", 1)
    cluster.zk.delete("/controller")
    cluster.controller()
    assert settings(cluster)["/config/brokers/2"] == dict.fromkeys(RATES, "10")
    background.signal(signal.SIGINT)
    assert background.wait() == 1 and "Interrupted" in background.log()

    begin(background, cluster, topic, "--drain", 1)
    last = cluster.tool("rebalance", "--drain", 1, "--execute", "--throttle", 10**9)
    assert f"Going on with the moves of {topic}-0, {topic}-1." in last.stdout
    assert background.wait() == 1 and "Another `zurau rebalance` has" in background.log()
    assert [sorted(it) for it in cluster.assignment(topic)] == [[2, 3]] * 2
    assert settings(cluster) == operators
    assert [len(cluster.read(topic, it)) for it in (0, 1)] == [8, 8]


def test_cancelling_stops_the_run_and_puts_everything_back(throttled, background):
    cluster, topic, operators = throttled
    begin(background, cluster, topic, "--drain", 1, "--throttle", 10)

    assert f"old replicas: {topic}-0, {topic}-1." in cluster.tool("rebalance", "--cancel").stdout
    assert background.wait() == 1 and "has cancelled this one" in background.log()
    assert cluster.assignment(topic) == [[1, 2], [3, 1]] and settings(cluster) == operators
    assert cluster.tool("rebalance", "--cancel").stdout == "No rebalance is under way.\n"


def test_a_broker_that_dies_is_named_and_gets_its_rates_back_later(throttled, background):
    cluster, topic, operators = throttled
    begin(background, cluster, topic, "--drain", 1, "--throttle", 10)
    background.kill()
    cluster[3].crash()
    wait_until_gone(cluster, cluster[3])

    stalled = cluster.tool(
        "rebalance", "--drain", 1, "--execute", "--stall-timeout", 1, check=False
    )
    assert stalled.returncode == 1 and "waits for broker 3, which is down" in stalled.stderr
    assert "Broker 3 is not running, and keeps" in cluster.tool("rebalance", "--cancel").stderr
    cluster.start()
    cluster.tool("rebalance", "--cancel")
    assert cluster.assignment(topic) == [[1, 2], [3, 1]] and settings(cluster) == operators


def test_a_throttle_below_the_write_rate_is_explained_and_ends_the_wait(new_cluster):
    cluster = new_cluster(2, SMALL_FETCHES)
    topic = heavy_topic(cluster, [[1]])
    drain = ["rebalance", "--drain", 1, "--execute"]
    with Load(cluster.bootstrap, topic) as load:
        load.wait_for_progress()
        stalled = cluster.tool(*drain, "--throttle", 10, "--stall-timeout", 3, check=False)
        assert stalled.returncode == 1 and is_moving(cluster, topic)
        assert "the new writes alone take" in stalled.stderr and "--cancel" in stalled.stderr
        advised = int(re.search(r"--throttle (\d+) or more", stalled.stderr)[1])
        assert advised > 20
        cluster.tool(*drain, "--throttle", 10**8)
        load.wait_for_progress()
    assert cluster.assignment(topic) == [[2]] and not settings(cluster)


def test_a_replication_factor_changes_with_no_other_move(new_cluster):
    cluster = new_cluster(4, QUIET)
    other = cluster.create_topic(assignment=[[1]] * 2)
    topic = cluster.create_topic(assignment=[[1], [2], [1], [2]])
    cluster.write(topic, [b"kept"])
    change = ["--topic", topic, "--execute", "--replication-factor"]

    assert "copies 8 replicas" in cluster.tool("rebalance", *change, 3).stdout
    wider = cluster.assignment(topic)
    assert all(len(set(ids)) == 3 and old in ids for ids, old in zip(wider, [1, 2, 1, 2]))
    assert sorted(Counter(it for ids in replicas(cluster).values() for it in ids).values()) == [
        3,
        3,
        4,
        4,
    ]
    cluster.assert_replicas_identical(topic)

    cluster.tool("configs", "--alter", "--topic", topic, "--add-config", "min.insync.replicas=2")
    assert "min.insync.replicas is 2" in refusal(cluster, *change, 1)
    assert "only 4 can take replicas" in refusal(cluster, *change, 5)
    assert f"did you mean '{topic}'" in refusal(
        cluster, "--topic", topic[:-1], "--replication-factor", 2
    )

    assert "copies 0 replicas (0 B), removes 4" in cluster.tool("rebalance", *change, 2).stdout
    assert all(
        len(ids) == 2 and set(ids) < set(old) for ids, old in zip(cluster.assignment(topic), wider)
    )
    assert cluster.assignment(other) == [[1]] * 2 and cluster.values(topic) == [b"kept"]


def test_racks_are_kept_and_none_is_given_up_unasked(new_cluster):
    cluster = new_cluster(4, QUIET, start=False)
    for broker, rack in zip(cluster.brokers.values(), "aabc"):
        broker.settings["broker.rack"] = rack
    cluster.start()
    topic = cluster.create_topic(assignment=[[1, 2, 3]] * 4)

    cluster.tool("rebalance", "--execute")
    assert (
        sorted(sorted(it) for it in cluster.assignment(topic)) == [[1, 3, 4]] * 2 + [[2, 3, 4]] * 2
    )
    assert "would lie in fewer racks" in refusal(cluster, "--drain", 4, "--execute")
    assert "too few for the replicas" in refusal(cluster, "--drain", "3,4", "--execute")
    cluster.tool("rebalance", "--drain", 4, "--allow-fewer-racks", "--execute")
    assert [sorted(it) for it in cluster.assignment(topic)] == [[1, 2, 3]] * 4

    cluster.add_broker()
    cluster.start()
    assert "Broker 5 has no broker.rack" in refusal(cluster, "--execute")
    assert "copies 4 replicas" in cluster.tool("rebalance", "--disable-rack-aware").stdout


def test_a_dead_broker_is_drained_only_on_request_and_only_if_others_have_its_records(new_cluster):
    cluster = new_cluster(3, QUIET, controller=1)
    topic, lone = (cluster.create_topic(assignment=[it]) for it in ([3, 1], [3]))
    cluster.write(topic, [b"kept"])
    cluster[3].crash()
    wait_until_gone(cluster, cluster[3])

    assert "Broker 3 has replicas and is not running" in refusal(cluster, "--execute")
    assert "Broker 33 is not running and has no" in refusal(cluster, "--drain", 33, "--execute")
    assert "No broker would be left" in refusal(cluster, "--drain", "1,2,3", "--execute")
    assert f"no leader to tell the size of {lone}-0" in refusal(cluster, "--drain", 3, "--execute")
    cluster.tool(
        "rebalance", "--drain", 3, "--topic", topic, "--replication-factor", 2, "--execute"
    )
    assert sorted(cluster.assignment(topic)[0]) == [1, 2] and cluster.assignment(lone) == [[3]]
    assert cluster.values(topic) == [b"kept"] and not settings(cluster)


def test_another_reassignment_is_left_alone(new_cluster, tmp_path):
    cluster = new_cluster(2, SMALL_FETCHES)
    topic = heavy_topic(cluster, [[1]])
    plan = tmp_path / "plan.json"
    plan.write_text(cluster.tool("rebalance", "--drain", 1, "--output", "json").stdout)
    cluster.tool(
        "reassign-partitions", "--execute", "--reassignment-json-file", plan, "--throttle", 10
    )

    assert f"Another reassignment is moving {topic}-0" in refusal(cluster, "--execute")
    cluster.tool("rebalance", "--cancel")
    assert is_moving(cluster, topic) and settings(cluster)


def test_a_user_needs_only_the_brokers_and_is_told_of_a_topic_that_it_cannot_see(
    new_cluster, tmp_path
):
    cluster = guarded_cluster(new_cluster, 2)
    cluster.start()
    for topic in ("open", "secret"):
        cluster.create_topic(topic, assignment=[[1]])
        cluster.write(topic, [b"kept"])
    login = tmp_path / "alice.properties"
    login.write_text("".join(f"{name}={value}\n" for name, value in login_settings().items()))

    def as_alice(tool, *arguments):
        server = ["--bootstrap-server", login_address(cluster[1]), "--command-config", login]
        return zurau(tool, *server, *arguments, check=False)

    def in_force(broker):
        with broker.wire() as wire:
            resources = wire.call("DescribeAcls", 1, **EVERY_ACL).resources
        return {(it.resource_name, acl.operation) for it in resources for acl in it.acls}

    def allow(topics):
        acls = [Acl(it) for it in ("Alter", "AlterConfigs")]
        acls += [Acl(it, "Topic", topics) for it in ("Describe", "AlterConfigs")]
        set_acls(cluster[1], *acls)
        wait_until(lambda: in_force(cluster[2]) == in_force(cluster[1]), "the ACLs to spread")

    allow("open")
    for command in (["rebalance", "--drain", 1, "--execute"], ["can-stop", "--broker", 1]):
        refused = as_alice(*command)
        assert refused.returncode == 1 and "may not describe secret" in refused.stderr

    allow("*")
    done = as_alice("rebalance", "--drain", 1, "--execute")
    assert done.returncode == 0, done.stderr
    assert list(replicas(cluster).values()) == [[2], [2]] and not settings(cluster)
    assert as_alice("can-stop", "--broker", 1).stdout == "Broker 1 can stop.\n"


def can_stop(cluster, broker, *arguments):
    return cluster.tool("can-stop", "--broker", broker, *arguments, check=False)


def test_a_broker_can_stop_once_enough_others_are_in_sync(new_cluster, background):
    cluster = new_cluster(3, {"min.insync.replicas": 2}, controller=1)
    strict = cluster.create_topic(assignment=[[1, 2, 3]])
    lax = cluster.create_topic(assignment=[[1, 2, 3]], config={"min.insync.replicas": 1})
    assert can_stop(cluster, 2).stdout == "Broker 2 can stop.\n"
    assert "the brokers are 1, 2, 3" in can_stop(cluster, 22).stderr

    # Until its session ends, a killed broker is registered and in every ISR.
    cluster[3].kill()
    refused = can_stop(cluster, 2)
    assert (refused.returncode, refused.stderr) == (1, "Broker 2 cannot stop now\n")
    assert refused.stdout.startswith(
        f"Would refuse acks=all: {strict}-0\n  Cause:   broker 3 does not answer\n"
    )
    assert lax not in refused.stdout and lax in can_stop(cluster, 2, "--all-in-sync").stdout

    cluster[3].crash()
    wait_until_gone(cluster, cluster[3])
    assert can_stop(cluster, 3).stdout == "Broker 3 is not running.\n"
    expired = can_stop(cluster, 2, "--wait", 1, "--output", "json")
    assert expired.returncode == 1 and json.loads(expired.stdout)["risks"] == [
        {
            "unprotected": False,
            "effect": "under_min_isr",
            "cause": "broker 3 is down",
            "partitions": [{"topic": strict, "partition": 0}],
        }
    ]

    server = ["--bootstrap-server", cluster[1].address]
    background.spawn([ZURAU, "can-stop", *server, "--broker", 2, "--wait", 600])
    background.wait_for_log("Waiting: broker 3 is down")
    cluster[3].start()
    assert background.wait() == 0 and 3 in cluster.state(strict).isr


def test_partitions_that_no_waiting_can_protect_are_named_at_once(new_cluster):
    cluster = new_cluster(2, {"min.insync.replicas": 2})
    one, two = (cluster.create_topic(assignment=[it]) for it in ([1], [1, 2]))
    # The harness would end a command that waited this long.
    refused = can_stop(cluster, 1, "--wait", 3600)
    assert refused.returncode == 1 and "--allow-unprotected" in refused.stderr
    assert f"Would be offline: {one}-0\n  Cause:   there is only one replica\n" in refused.stdout
    assert f"Would refuse acks=all: {two}-0\n  Cause:   there are 2 replicas" in refused.stdout

    allowed = can_stop(cluster, 1, "--wait", 3600, "--allow-unprotected")
    assert allowed.returncode == 0 and allowed.stdout.startswith(refused.stdout)
