"""The Compose cluster, built from this checkout and used from the host."""

import json
import shutil
import uuid

import pytest
from confluent_kafka.admin import AdminClient, NewTopic
from kazoo.client import KazooClient

from harness import PATIENCE, Load, free_port, run, wait_until
from harness.process import ROOT

pytestmark = [pytest.mark.compose, pytest.mark.timeout(3600)]


class Compose:
    def __init__(self):
        program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
        ports = {
            f"{kind}_{n}_PORT": free_port() for kind in ("BROKER", "ZOOKEEPER") for n in (1, 2, 3)
        }
        addresses = [f"127.0.0.1:{port}" for port in ports.values()]
        self.bootstrap, self.zookeeper = ",".join(addresses[:3]), ",".join(addresses[3:])
        self.command = [
            *["env", *(f"{name}={port}" for name, port in ports.items())],
            *[*program, "-f", ROOT / "docker-compose.yml", "-p", f"zurau{uuid.uuid4().hex[:8]}"],
        ]

    def __call__(self, *arguments):
        return run(*self.command, *arguments, timeout=3000).stdout.strip()

    def wait_until_serving(self):
        wait_until(lambda: self("logs").count("serving as broker") >= 3, "three brokers", 180)


@pytest.fixture
def compose():
    project = Compose()
    yield project
    print(project("logs", "--tail", 30))
    project("down", "--volumes", "--rmi", "local", "--timeout", 1)


def test_the_cluster_survives_docker_kill_of_the_controller_and_a_down_and_up(compose):
    compose("up", "--build", "--detach")
    compose.wait_until_serving()
    admin = AdminClient({"bootstrap.servers": compose.bootstrap, "log_level": 2})
    admin.create_topics([NewTopic("orders", 3, 3)])["orders"].result(PATIENCE)
    zk = KazooClient(compose.zookeeper)
    zk.start(PATIENCE)

    def isr_sizes():
        paths = [f"/brokers/topics/orders/partitions/{each}/state" for each in range(3)]
        return {len(json.loads(zk.get(path)[0])["isr"]) for path in paths}

    with Load(compose.bootstrap, "orders", 3) as load:
        load.wait_for_progress()
        controller = f"broker-{json.loads(zk.get('/controller')[0])['brokerid']}"
        epoch = int(zk.get("/controller_epoch")[0])

        run("docker", "kill", compose("ps", "-q", controller))

        wait_until(lambda: isr_sizes() == {2}, "the survivors to take over")
        assert int(zk.get("/controller_epoch")[0]) == epoch + 1
        load.wait_for_progress()
        compose("start", controller)
        wait_until(lambda: isr_sizes() == {3}, "the killed broker to rejoin")
    zk.stop()
    load.assert_nothing_lost()

    compose("down")
    compose("up", "--detach")
    compose.wait_until_serving()
    load.assert_nothing_lost()
