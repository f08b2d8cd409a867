"""Each kind of znode that zurau writes, against the bytes that Apache Kafka wrote."""

import json
import re

import pytest

from harness import free_port, wait_until

VARYING = re.compile(
    r'(?<="timestamp":")\d+|(?<="id":")[\w-]{22}|(?<=127.0.0.1:)\d+|(?<=,"port":)\d+'
)


def steady(data):
    """Blanks out times, ports and the cluster id. zurau's client cannot write null data."""
    return VARYING.sub("*", data.replace("<null>", "").replace("<empty>", ""))


@pytest.fixture(scope="module")
def recorded(kafka_fixtures):
    """Gives one section of `znodes.txt`, as each path's lifetime, version and data."""
    sections = (kafka_fixtures / "znodes.txt").read_text().split("\n## ")

    def section(title):
        text = next(each for each in sections if each.startswith(title))
        rows = [line.split("\t") for line in text.splitlines()[1:] if line]
        return {row[0]: (row[1], row[2], steady(row[3])) if row[2:] else None for row in rows}

    return section


def stored(cluster, path):
    if not cluster.zk.exists(path):
        return None
    data, stat = cluster.zk.get(path)
    lifetime = "ephemeral" if stat.ephemeralOwner else "persistent"
    return lifetime, f"v{stat.version}", steady((data or b"").decode())


def tree(cluster, path=""):
    children = [f"{path}/{name}" for name in cluster.zk.get_children(path or "/")]
    return [each for child in children for each in [child, *tree(cluster, child)]]


def assert_as_recorded(cluster, section, prefix):
    wanted = {path: znode for path, znode in section.items() if path.startswith(prefix)}
    assert wanted
    assert {path: stored(cluster, path) for path in wanted} == wanted


def tool(cluster, command):
    cluster.zookeeper_tool(*command.split())


def depose_controller(cluster):
    """Gives `/controller` to a broker that does not exist, so that requests stay where they are."""
    controller = cluster.controller()
    cluster.zk.set("/controller", b'{"version":1,"brokerid":99,"timestamp":"0"}')
    controller.wait_for_log("resigns as the controller")


def test_a_new_cluster(new_cluster, recorded):
    cluster = new_cluster(controller=1)
    # Kafka takes producer ids at start and zurau when first asked; ACLs come with an authorizer.
    for broker in (1, 3, 2):
        with cluster[broker].wire() as wire:
            wire.call("InitProducerId", 1, transactional_id=None, transaction_timeout_ms=1000)
    wanted = {k: v for k, v in recorded("A new cluster").items() if "/kafka-acl" not in k}

    ours = ["/zurau"]
    for folder in ("/zurau/checkpoints", "/zurau/levels"):
        ours += [folder, *(f"{folder}/{each}" for each in (1, 2, 3))]
    assert sorted(path for path in tree(cluster) if path.startswith("/zurau")) == ours
    assert {path: stored(cluster, path) for path in tree(cluster) if path not in ours} == wanted


def test_a_topic_and_settings_of_every_kind(new_cluster, recorded):
    cluster = new_cluster(controller=1)
    section = recorded("After a topic")
    config = {"retention.ms": 86400000, "segment.bytes": 1048576}
    cluster.create_topic("bigdata01", assignment=[[3, 2], [1, 3], [2, 1]], config=config)
    for entity, added in [
        (["--entity-name", "1"], "log.cleaner.threads=2"),
        (["--entity-default"], "log.retention.ms=259200000"),
    ]:
        cluster.tool("configs", "--alter", "--entity-type=brokers", *entity, "--add-config", added)
    for entity, added in [
        (
            ["clients", "--entity-name", "app1"],
            "producer_byte_rate=1048576,consumer_byte_rate=2097152",
        ),
        (["users", "--entity-name", "alice"], "producer_byte_rate=1"),
        (
            [
                "users",
                "--entity-name",
                "CN=bob,O=x y",
                "--entity-type",
                "clients",
                "--entity-default",
            ],
            "request_percentage=50",
        ),
    ]:
        cluster.zookeeper_tool(
            "configs", "--alter", "--entity-type", *entity, "--add-config", added
        )

    for prefix in ("topics", "brokers", "changes", "users/CN"):
        assert_as_recorded(cluster, section, f"/config/{prefix}")
    assert_as_recorded(cluster, section, "/brokers/topics/bigdata01/")
    # Here Kafka's keys are in the order of a hash table, and zurau's are sorted.
    for path in ("/brokers/topics/bigdata01", "/config/clients/app1"):
        assert cluster.znode(path) == json.loads(section[path][2])


def test_requests_and_notifications_in_flight(new_cluster, recorded, tmp_path):
    cluster = new_cluster(size=2, controller=1, settings={"replica.lag.time.max.ms": 1000})
    cluster.create_topic("doomed", assignment=[[1]])
    cluster.create_topic("elect", assignment=[[1, 2], [1, 9]])
    depose_controller(cluster)
    partitions = tmp_path / "partitions.json"
    partitions.write_text('{"partitions": [{"topic": "elect", "partition": 1}]}')

    tool(cluster, "topics --delete --topic doomed")
    tool(cluster, f"preferred-replica-election --path-to-json-file {partitions}")
    cluster[2].kill()

    assert_as_recorded(cluster, recorded("In flight: topic deletion"), "/admin")
    assert_as_recorded(cluster, recorded("In flight: preferred"), "/admin")
    parent = "/isr_change_notification"
    name = wait_until(lambda: cluster.zk.get_children(parent), "an ISR change")[0]
    assert re.fullmatch(r"isr_change_\d{10}", name)
    lifetime, version, many = recorded("In flight: ISR")[f"{parent}/isr_change_0000000000"]
    first_only = many[: many.index("},") + 1] + "]}"
    assert stored(cluster, f"{parent}/{name}") == (lifetime, version, first_only)


def test_a_reassignment_in_flight_and_complete(new_cluster, recorded, tmp_path):
    cluster = new_cluster(controller=1)
    cluster.create_topic("moving", assignment=[[3, 1]])
    plan = tmp_path / "plan.json"
    plan.write_text(
        '{"version":1,"partitions":[{"topic":"moving","partition":0,"replicas":[1,2]}]}'
    )
    cluster[2].freeze()

    tool(cluster, f"reassign-partitions --execute --reassignment-json-file {plan}")

    wait_until(lambda: cluster.state("moving").leader_epoch == 1, "the move to start")
    for prefix in ("/admin", "/brokers"):
        assert_as_recorded(cluster, recorded("In flight (another"), prefix)

    cluster[2].thaw()
    wait_until(lambda: not cluster.zk.exists("/admin/reassign_partitions"), "the move to end")
    path = "/brokers/topics/moving"
    assert stored(cluster, path) == recorded("The move is complete")[path]
    assert (cluster.state("moving").leader, cluster.state("moving").isr) == (1, [1, 2])


def test_the_http_address_lives_and_dies_with_the_registration(new_cluster):
    address = f"127.0.0.1:{free_port()}"
    cluster = new_cluster(size=1, settings={"zurau.http.listener": address})
    assert cluster.zk.get("/zurau/http/1")[0].decode() == address
    cluster[1].stop()
    assert (cluster.zk.get_children("/zurau/http"), cluster.registered()) == ([], set())
