"""Each broker test of librdkafka's own suite that passes on Kafka passes on zurau."""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import ZURAU, run

from .java import Kind, MixedCluster, Release, release

HOME = Path(os.environ.get("LIBRDKAFKA_HOME", "")).resolve()
SETTINGS = {
    "num.partitions": 4,
    "default.replication.factor": 3,
    "log.retention.ms": -1,
    "authorizer.class.name": "kafka.security.authorizer.AclAuthorizer",
    "allow.everyone.if.no.acl.found": True,
    "replica.selector.class": "org.apache.kafka.common.replica.RackAwareReplicaSelector",
}
SCENARIOS = {"default": {}, "noautocreate": {"auto.create.topics.enable": False}}
AT_ONCE = 4

pytestmark = pytest.mark.skipif(
    "LIBRDKAFKA_HOME" not in os.environ, reason="LIBRDKAFKA_HOME names no built librdkafka"
)


def home_with_zuraus_tools(directory):
    """The suite calls Kafka's scripts, and builds its own Java programs against Kafka's jars."""
    kafka = Path(os.environ["KAFKA_HOME"])
    (directory / "libs").symlink_to(kafka / "libs")
    (directory / "bin").mkdir()
    programs = {name: f"'{ZURAU}' {name}" for name in ("topics", "acls")}
    for name, program in (programs | {"run-class": f"'{kafka}/bin/kafka-run-class.sh'"}).items():
        script = directory / "bin" / f"kafka-{name}.sh"
        script.write_text(f'#!/bin/sh\nexec {program} "$@"\n')
        script.chmod(0o755)
    return directory


def verdicts(cluster, tools, scenario, numbers):
    """Runs each number's tests in a process of their own, so that a crash takes no others along."""
    settings = cluster.directory / "test.conf"
    settings.write_text(f"bootstrap.servers={cluster.bootstrap}\ntest.timeout.multiplier=3\n")
    variables = [
        f"LD_LIBRARY_PATH={HOME}/src:{HOME}/src-cpp",
        f"RDKAFKA_TEST_CONF={settings}",
        f"KAFKA_PATH={tools}",
        f"ZK_ADDRESS={cluster.zookeeper_connect}",
        f"BROKERS={cluster.bootstrap}",
        # Given as -V instead, it makes the runner of v2.15.0 crash as it exits.
        f"TEST_KAFKA_VERSION={'3.9.0' if release() is Release.V3_9 else '2.4.1'}",
    ]
    quick_and_remote = ["./test-runner", "-Q", "-L", "-s", scenario]

    def verdict(number):
        command = ["env", "-C", HOME / "tests", *variables, f"TESTS={number}", *quick_and_remote]
        done = run(*command, check=False, timeout=1800)
        (cluster.directory / f"{number}.log").write_text(done.stderr + done.stdout)
        passed = re.findall(r" (\d{4}_\w+) +\| +PASSED ", done.stdout)
        return passed, done.returncode != 0

    with ThreadPoolExecutor(AT_ONCE) as pool:
        results = dict(zip(numbers, pool.map(verdict, numbers)))
    passed = {name for names, _ in results.values() for name in names}
    failed = [number for number, (_, has_failed) in results.items() if has_failed]
    print(f"{len(passed)} passed and {failed} failed; the logs are in {cluster.directory}")
    return passed, failed


@contextlib.contextmanager
def three_racks(zookeeper, directory, kind, scenario):
    """Test 0101 fetches from a follower, and expects these names of racks."""
    directory.mkdir()
    cluster = MixedCluster(zookeeper, directory, [kind] * 3, SETTINGS | SCENARIOS[scenario])
    for broker in cluster.brokers.values():
        broker.settings["broker.rack"] = f"RACK{broker.id}"
    with contextlib.closing(cluster):
        cluster.start()
        yield cluster


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_what_fails_on_zurau_fails_on_kafka(zookeeper, tmp_path, scenario):
    numbers = sorted({source.name[:4] for source in HOME.glob("tests/0*-*.c*")})
    with three_racks(zookeeper, tmp_path / "zurau", Kind.ZURAU, scenario) as zurau:
        passed, failed = verdicts(zurau, home_with_zuraus_tools(tmp_path), scenario, numbers)
    assert passed, f"no test ran; see {zurau.directory}"
    if failed:
        with three_racks(zookeeper, tmp_path / "kafka", Kind.KAFKA, scenario) as kafka:
            passed_on_kafka, _ = verdicts(kafka, os.environ["KAFKA_HOME"], scenario, failed)
        assert passed_on_kafka <= passed
