"""Kafka's tools, and brokers that run as either Kafka or zurau on the same settings and data."""

import os
import re
import signal
import subprocess
from collections.abc import Sequence
from enum import Enum
from pathlib import Path

import pytest

from harness import PATIENCE, Broker, Cluster, Settings, ZooKeeper, run, wait_until

LEVEL = "inter.broker.protocol.version"
CLIENTS_OF_JAVA: Settings = {"topic.metadata.propagation.max.ms": 1_800_000}
"""With Java brokers in the cluster, a broker that has just started can say that no topic exists. By
default librdkafka would believe it, and fail its records. Above 2^31 microseconds it overflows."""

_LIGHT_JVM = {
    "KAFKA_HEAP_OPTS": "-Xmx400m",
    "KAFKA_JVM_PERFORMANCE_OPTS": "-XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:-UsePerfData",
    # The scripts' default opens a JMX port on every interface.
    "KAFKA_JMX_OPTS": "-Dcom.sun.management.jmxremote.host=127.0.0.1",
}
_LOG_TO_OUTPUT = """\
log4j.rootLogger=INFO, out
log4j.appender.out=org.apache.log4j.ConsoleAppender
log4j.appender.out.layout=org.apache.log4j.PatternLayout
log4j.appender.out.layout.ConversionPattern=%d %p %m%n
"""
_JVM_PATIENCE = 3 * PATIENCE
_ENDED_BY_SIGTERM = 128 + signal.SIGTERM


class Kind(Enum):
    KAFKA = "Kafka"
    ZURAU = "zurau"


class Release(Enum):
    V2_4 = "2.4.1"
    """The release whose files, znodes and requests between brokers are zurau's by default."""
    V3_9 = "3.9"
    """The release whose client APIs are zurau's. It can run at every level that zurau has."""


def release() -> Release | None:
    """The Kafka that `KAFKA_HOME` names, if it is one of the two."""
    home = os.environ.get("KAFKA_HOME")
    for each in Release:
        if home and any(Path(home).glob(f"libs/kafka_*-{each.value}*.jar")):
            return each
    return None


def needs(wanted: Release, reason: str) -> pytest.MarkDecorator:
    """Skips a test unless `KAFKA_HOME` names that release."""
    return pytest.mark.skipif(release() is not wanted, reason=f"needs {wanted.value}: {reason}")


def script(name: str) -> list[object]:
    """The command that runs `kafka-NAME.sh`."""
    variables = [f"{variable}={value}" for variable, value in _LIGHT_JVM.items()]
    return ["env", *variables, Path(os.environ["KAFKA_HOME"], "bin", f"kafka-{name}.sh")]


def kafka_tool(
    name: str, *arguments: object, stdin: str = "", check: bool = True
) -> subprocess.CompletedProcess[str]:
    return run(*script(name), *arguments, stdin=stdin, check=check, timeout=_JVM_PATIENCE)


class EitherBroker(Broker):
    """A change to `kind` takes effect at the next start."""

    kind = Kind.ZURAU

    def __repr__(self) -> str:
        return f"broker {self.id} ({self.kind.value})"

    def launch(self, *arguments: object, wrapper: Sequence[object] = ()) -> None:
        if self.kind is Kind.ZURAU:
            return super().launch(*arguments, wrapper=wrapper)
        # Kafka exits if its registration from before a `kill -9` has not yet expired.
        registration = f"/brokers/ids/{self.id}"
        wait_until(lambda: not self.cluster.znode(registration), f"{registration} to expire")
        logging = self.directory / "log4j.properties"
        logging.write_text(_LOG_TO_OUTPUT)
        self.spawn(
            [*wrapper, *script("server-start"), self.write_settings(), *arguments],
            {
                "KAFKA_LOG4J_OPTS": f"-Dlog4j.configuration=file:{logging}",
                "LOG_DIR": str(self.directory),
                "EXTRA_ARGS": "",
            },
        )

    def wait_until_serving(self) -> None:
        if self.kind is Kind.ZURAU:
            return super().wait_until_serving()
        self.wait_for_log(re.escape(f"[KafkaServer id={self.id}] started"), _JVM_PATIENCE)
        self.expected_to_run = True

    def stop(self) -> None:
        if self.kind is Kind.ZURAU:
            return super().stop()
        self.signal(signal.SIGTERM)
        assert self.wait() == _ENDED_BY_SIGTERM, self.tail()


class MixedCluster(Cluster):
    """Runs at level 2.4, unless the settings name another level or remove that one."""

    def __init__(
        self, zookeeper: ZooKeeper, directory: Path, kinds: Sequence[Kind], settings: Settings
    ) -> None:
        self._kinds = kinds
        # Kafka's cleaner would otherwise take 128 MB for its map.
        settings = {"log.cleaner.dedupe.buffer.size": 4 << 20, **settings}
        if release() is Release.V3_9:
            settings = {LEVEL: "2.4", **settings}
        super().__init__(zookeeper, directory, len(kinds), settings)

    def add_broker(self, settings: Settings | None = None) -> Broker:
        broker = EitherBroker(self, len(self.brokers) + 1, {**self._settings, **(settings or {})})
        broker.kind = self._kinds[len(self.brokers)]
        self.brokers[broker.id] = broker
        return broker
