"""The Compose cluster, built from this checkout and used from the host."""

import json
import re
import shutil
import uuid
from pathlib import Path

import pytest
from confluent_kafka.admin import AdminClient, NewTopic
from kazoo.client import KazooClient

from harness import PATIENCE, Load, free_port, run, wait_until
from harness.classroom import Console
from harness.process import ROOT

pytestmark = [pytest.mark.apart, pytest.mark.timeout(3600)]

BROKERS = [f"broker-{n}" for n in (1, 2, 3)]
ZOOKEEPERS = [f"zookeeper-{n}" for n in (1, 2, 3)]
SERVICES = [*BROKERS, *ZOOKEEPERS, "console"]


class Compose:
    def __init__(self):
        program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
        self.ports = {service: free_port() for service in SERVICES}
        self.bootstrap = self.addresses(BROKERS)
        self.project = f"zurau{uuid.uuid4().hex[:8]}"
        ports = (f"{it.upper().replace('-', '_')}_PORT={port}" for it, port in self.ports.items())
        self.command = [
            *["env", *ports, "CONSOLE_PASSWORD="],
            *[*program, "-f", ROOT / "docker-compose.yml", "-p", self.project],
        ]

    def __call__(self, *arguments):
        return run(*self.command, *arguments, timeout=3000).stdout.strip()

    def addresses(self, services):
        return ",".join(f"127.0.0.1:{self.ports[service]}" for service in services)

    def up(self, *flags):
        self("up", "--detach", *flags)
        every = run("docker", "inspect", *self("ps", "-q").split()).stdout
        self.containers = {
            each["Config"]["Labels"]["com.docker.compose.service"]: each["Id"]
            for each in json.loads(every)
        }
        for service in SERVICES:
            self.wait_for_health(service, "healthy")

    def state(self, service):
        return json.loads(run("docker", "inspect", self.containers[service]).stdout)[0]["State"]

    def wait_for_health(self, service, status):
        what = f"{service} to be {status}"
        wait_until(lambda: self.state(service)["Health"]["Status"] == status, what, 3 * PATIENCE)

    def log(self, service):
        return run("docker", "logs", self.containers[service]).stdout

    def create_topic(self, name):
        admin = AdminClient({"bootstrap.servers": self.bootstrap, "log_level": 2})
        topic = NewTopic(name, 3, 3, config={"min.insync.replicas": "2"})
        admin.create_topics([topic])[name].result(PATIENCE)
        return name


@pytest.fixture(scope="module")
def compose():
    project = Compose()
    try:
        project.up("--build")
        yield project
    finally:
        print(project("logs", "--tail", 30))
        project("down", "--volumes", "--rmi", "local", "--timeout", 1)


@pytest.fixture
def zk(compose):
    client = KazooClient(compose.addresses(ZOOKEEPERS), timeout=20)
    client.start(PATIENCE)
    yield client
    client.stop()


def controller(zk):
    return f"broker-{json.loads(zk.get('/controller')[0])['brokerid']}"


def isr_sizes(zk, topic):
    paths = [f"/brokers/topics/{topic}/partitions/{each}/state" for each in range(3)]
    return {len(json.loads(zk.get(path)[0])["isr"]) for path in paths}


def test_no_process_runs_as_root(compose):
    for service, container in compose.containers.items():
        users = run("docker", "top", container, "-o", "pid,uid").stdout.split()[3::2]
        assert users and "0" not in users, service


def test_the_console_takes_the_password_in_its_log_and_hears_every_broker(compose):
    console = Console(Path())
    console.url = f"http://{compose.addresses(['console'])}"
    password = re.search(r"^password=(.+)", compose.log("console"), re.MULTILINE)[1]
    assert console.request("/api/stream").status == 401
    cookie = console.request("/api/session", {"password": password}).getheader("Set-Cookie")
    console.headers = {"Cookie": cookie.split(";")[0]}

    def heard():
        brokers = console.pushed("vitals")["brokers"]
        return {id for id, it in brokers.items() if it.get("heard_ms") and not it["trouble"]}

    wait_until(lambda: heard() == {"1", "2", "3"}, "the console to hear the brokers")


def test_nothing_is_lost_when_the_controller_is_cut_from_the_network_and_healed(compose, zk):
    topic, network = compose.create_topic("cut"), f"{compose.project}_default"
    with Load(compose.bootstrap, topic, 3) as load:
        load.wait_for_progress()
        victim, epoch = controller(zk), int(zk.get("/controller_epoch")[0])
        container, started = compose.containers[victim], compose.state(victim)["StartedAt"]

        run("docker", "network", "disconnect", network, container)

        wait_until(lambda: isr_sizes(zk, topic) == {2}, "the others to take over")
        assert controller(zk) != victim
        assert int(zk.get("/controller_epoch")[0]) > epoch
        load.wait_for_progress()
        compose.wait_for_health(victim, "unhealthy")

        run("docker", "network", "connect", "--alias", victim, network, container)

        wait_until(lambda: isr_sizes(zk, topic) == {3}, "the broker to rejoin")
        compose.wait_for_health(victim, "healthy")
        assert compose.state(victim)["StartedAt"] == started
        load.wait_for_progress()
    load.assert_nothing_lost()


def test_nothing_is_lost_when_the_controller_is_killed(compose, zk):
    topic = compose.create_topic("killed")
    with Load(compose.bootstrap, topic, 3) as load:
        load.wait_for_progress()
        victim = controller(zk)

        run("docker", "kill", compose.containers[victim])

        wait_until(lambda: isr_sizes(zk, topic) == {2}, "the survivors to take over")
        assert controller(zk) != victim
        load.wait_for_progress()
        compose("start", victim)
        wait_until(lambda: isr_sizes(zk, topic) == {3}, "the killed broker to rejoin")
    load.assert_nothing_lost()


def test_a_stop_is_clean_and_records_outlast_down_and_up(compose):
    with Load(compose.bootstrap, compose.create_topic("kept"), 3) as load:
        load.wait_for_progress()

    compose("stop")

    codes = {service: compose.state(service)["ExitCode"] for service in SERVICES}
    # Java answers SIGTERM with 143. What had to be killed would have 137.
    assert codes == {service: 143 if service in ZOOKEEPERS else 0 for service in SERVICES}
    assert all(compose.log(broker).endswith("stopped\n") for broker in BROKERS)
    compose("down")
    compose.up()
    load.assert_nothing_lost()
