"""`zurau check` says whether a broker can be replaced, and changes nothing."""

import json
from contextlib import contextmanager

import pytest

from harness import Settings, wait_until, zurau
from harness.access import AUTHORIZER

CAN = "zurau can replace this broker.\n"


@pytest.fixture(scope="module")
def broker(new_module_cluster):
    """Broker 1 of two, which both run."""
    cluster = new_module_cluster(2)
    cluster.create_topic("safe", assignment=[[1, 2], [2, 1], [1, 2]])
    return cluster[1]


def check(broker, settings: Settings | None = None):
    overrides = [f"--override={name}={value}" for name, value in (settings or {}).items()]
    return zurau("check", broker.directory / "server.properties", *overrides, check=False)


def obstacles(broker, settings: Settings | None = None):
    done = check(broker, settings)
    assert done.returncode == 1 and CAN not in done.stdout, done
    assert "zurau cannot replace this broker" in done.stderr.splitlines()[-1]
    return [line for line in done.stdout.splitlines() if line.startswith("Obstacle: ")]


def stop(broker):
    """A broker that stops waits only briefly for ZooKeeper to end its session."""
    broker.stop()
    wait_until(lambda: not broker.cluster.registered(), f"the session of {broker} to end")


@contextmanager
def znode(cluster, path, value):
    before = cluster.znode(path)
    cluster.zk.ensure_path(path)
    cluster.zk.set(path, json.dumps(value).encode())
    yield
    if before:
        cluster.zk.set(path, json.dumps(before).encode())
    else:
        cluster.zk.delete(path)


def test_a_running_broker_can_be_replaced_and_a_misspelt_setting_is_named(broker):
    done = check(broker, {"log.retention.hour": 1})

    assert done.returncode == 0, done
    identity, logs, level, verdict = done.stdout.splitlines(keepends=True)
    assert identity == f"Broker: 1, of cluster {broker.cluster.znode('/cluster/id')['id']}\n"
    assert (logs, verdict) == ("Logs: 3\n", CAN)
    assert level.startswith("Level: 2.4-IV1, ")
    (unknown,) = done.stderr.splitlines()
    assert "did you mean log.retention.hours?" in unknown


def test_nothing_changes_on_disk_or_in_zookeeper(new_cluster):
    cluster = new_cluster(1)
    cluster.create_topic()
    broker = cluster[1]
    stop(broker)
    (broker.log_dir / ".lock").unlink()

    def znodes(path):
        children = [f"{path}/{child}" for child in cluster.zk.get_children(path or "/")]
        return {path: cluster.zk.get(path or "/")}, *map(znodes, sorted(children))

    def everything():
        return {each: each.stat().st_ctime_ns for each in broker.directory.rglob("*")}, znodes("")

    before = everything()
    more = {"log.dirs": f"{broker.log_dir},{broker.directory}/new"}
    done = check(broker, more | {"authorizer.class.name": AUTHORIZER})
    assert done.stdout.endswith(CAN) and "new does not exist" in done.stderr
    (missing,) = obstacles(broker, {"zookeeper.connect": f"{cluster.zookeeper_connect}/other"})
    assert "ZooKeeper has no path" in missing
    assert everything() == before


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"inter.broker.protocol.version": "2.3"}, "inter.broker.protocol.version"),
        ({"inter.broker.protocol.version": "4.0"}, "inter.broker.protocol.version"),
        ({"process.roles": "broker"}, "process.roles"),
        ({"zookeeper.metadata.migration.enable": "true"}, "zookeeper.metadata.migration.enable"),
        ({"remote.log.storage.system.enable": "true"}, "remote.log.storage.system.enable"),
        ({"delegation.token.secret.key": "secret"}, "delegation tokens"),
        ({"broker.id": 7}, "belongs to broker 1"),
        ({"log.dirs": "/nonexistent"}, "no broker to replace"),
        ({"listeners": "PLAINTEXT://127.0.0.1:1,SSL://127.0.0.1:2"}, "the listener SSL"),
        ({"listeners": "PLAINTEXT://127.0.0.1:1,SASL_PLAINTEXT://127.0.0.1:2"}, "GSSAPI"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_cannot_work_is_an_obstacle(broker, settings, cause):
    (obstacle,) = obstacles(broker, settings)
    assert cause in obstacle


def test_every_refused_setting_is_named_at_once(broker):
    classes = ["authorizer.class.name", "create.topic.policy.class.name", "principal.builder.class"]
    found = obstacles(broker, dict.fromkeys(classes, "com.example.Own"))
    assert sorted(each.split()[1] for each in found) == classes


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("meta.properties", "version=0\nbroker.id=2\n", "different brokers or clusters"),
        ("meta.properties", "version=1\nnode.id=1\n", "must hold version=0"),
        ("safe-0/00000000000000000000.log", "", "safe-0 lies in both"),
        ("__cluster_metadata-0/00000000000000000000.log", "", "KRaft"),
    ],
)
def test_data_that_cannot_be_opened_is_an_obstacle(broker, tmp_path, name, text, cause):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    (obstacle,) = obstacles(broker, {"log.dirs": f"{broker.log_dir},{tmp_path}"})
    assert cause in obstacle


def test_the_data_of_another_cluster_is_an_obstacle(broker, tmp_path):
    (tmp_path / "meta.properties").write_text("version=0\nbroker.id=1\ncluster.id=other\n")
    (obstacle,) = obstacles(broker, {"log.dirs": tmp_path})
    assert "belongs to cluster other" in obstacle


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("/kafka-acl/Topic/safe", {"version": 1, "acls": "none"}, "Cannot read the ACLs"),
        (
            "/config/topics/safe",
            {"version": 1, "config": {"remote.storage.enable": "true"}},
            "remote.storage.enable",
        ),
    ],
)
def test_what_zookeeper_holds_can_be_an_obstacle(broker, path, value, cause):
    with znode(broker.cluster, path, value):
        (obstacle,) = obstacles(broker, {"authorizer.class.name": AUTHORIZER})
    assert cause in obstacle


def test_a_kraft_controller_is_an_obstacle(new_cluster):
    broker = new_cluster(1)[1]
    stop(broker)
    claim = {"version": 2, "brokerid": 3000, "timestamp": "0", "kraftControllerEpoch": 1}
    with znode(broker.cluster, "/controller", claim):
        (obstacle,) = obstacles(broker)
    assert "KRaft controller" in obstacle
