"""A cluster of real broker processes, observed through ZooKeeper and the wire."""

import json
import shutil
import subprocess
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from kazoo.exceptions import NoNodeError

from .batches import Record, batch, batches_in, records_in
from .process import ZURAU, Process, free_port, zurau
from .waiting import PATIENCE, wait_until
from .wire import EARLIEST, Error, Wire
from .zookeeper import ZooKeeper

Settings = Mapping[str, object]
"""Broker or topic settings by Kafka's names. `None` removes one of the harness's defaults."""

SHORT_SESSION: Settings = {"zookeeper.session.timeout.ms": 4000}
"""For tests that need a real expiry. The default session outlasts any stall of a busy machine."""


def fresh(kind: str) -> str:
    """A name that no other test uses."""
    return f"{kind}-{uuid.uuid4().hex[:8]}"


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class PartitionState:
    """A partition's state znode."""

    leader: int
    leader_epoch: int
    isr: list[int]
    controller_epoch: int


class Broker(Process):
    """One `zurau server`. Changes to `settings` take effect at the next start."""

    def __init__(self, cluster: "Cluster", broker_id: int, settings: Settings) -> None:
        self.directory = cluster.directory / f"broker-{broker_id}"
        self.directory.mkdir()
        super().__init__(self.directory / "server.log")
        self.cluster = cluster
        self.id = broker_id
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.log_dir = self.directory / "data"
        self.expected_to_run = False
        self.settings: dict[str, object] = {
            "broker.id": broker_id,
            "listeners": f"PLAINTEXT://{self.address}",
            "log.dirs": self.log_dir,
            **settings,
        }

    def __repr__(self) -> str:
        return f"broker {self.id}"

    @property
    def log_dirs(self) -> list[Path]:
        return [Path(each) for each in str(self.settings["log.dirs"]).split(",")]

    @property
    def epoch(self) -> int:
        """The broker epoch of its present registration."""
        return int(self.cluster.zk.exists(f"/brokers/ids/{self.id}").czxid)

    def write_settings(self) -> Path:
        file = self.directory / "server.properties"
        given = {name: value for name, value in self.settings.items() if value is not None}
        file.write_text("".join(f"{name}={_text(value)}\n" for name, value in given.items()))
        return file

    def launch(self, *arguments: object, wrapper: Sequence[object] = ()) -> None:
        """Starts the process without waiting for it. `wrapper` is a command that execs it."""
        self.spawn([*wrapper, ZURAU, "server", self.write_settings(), *arguments])

    def wait_until_serving(self) -> None:
        self.wait_for_log("serving as broker")
        self.expected_to_run = True

    def start(self, *arguments: object) -> None:
        self.launch(*arguments)
        self.wait_until_serving()

    def fail_to_start(self, *arguments: object) -> str:
        """Expects the start to fail, and returns the last line printed."""
        self.launch(*arguments)
        assert self.wait() == 1, self.log()
        return self.log().splitlines()[-1]

    def wait(self) -> int:
        self.expected_to_run = False
        return super().wait()

    def restart(self) -> None:
        self.stop()
        self.start()

    def crash(self) -> None:
        """`kill -9`, and then at once what the session's expiry would do later.

        Plain `kill()` leaves the ephemeral znodes to ZooKeeper.
        """
        self.kill()
        removal = self.cluster.zk.transaction()
        removal.delete(f"/brokers/ids/{self.id}")
        if self.cluster.controller_id() == self.id:
            removal.delete("/controller")
        removal.commit()

    def empty_disks(self) -> None:
        """As if the disks of a broker that is down had been replaced."""
        for log_dir in self.log_dirs:
            shutil.rmtree(log_dir)

    def wire(self, client_id: str = "wire") -> Wire:
        return Wire(self.port, client_id)

    def partition_dir(self, topic: str, partition: int = 0) -> Path:
        """Where the replica lies, or would lie in the first log directory."""
        places = [each / f"{topic}-{partition}" for each in self.log_dirs]
        return next((place for place in places if place.exists()), places[0])

    def stored_bytes(self, topic: str, partition: int = 0) -> bytes:
        segments = sorted(self.partition_dir(topic, partition).glob("*.log"))
        return b"".join(segment.read_bytes() for segment in segments)


class Cluster:
    """Brokers 1 to `size` under a chroot of their own. `cluster[2]` is broker 2."""

    def __init__(
        self, zookeeper: ZooKeeper, directory: Path, size: int, settings: Settings
    ) -> None:
        self.zookeeper = zookeeper
        self.directory = directory
        self.chroot = f"/{uuid.uuid4().hex[:12]}"
        self.zookeeper_connect = zookeeper.address + self.chroot
        self.zk = zookeeper.client(self.chroot)
        self.brokers: dict[int, Broker] = {}
        copies = max(1, min(size, 3))
        self._settings = {
            "zookeeper.connect": self.zookeeper_connect,
            "zookeeper.session.timeout.ms": 60000,
            "offsets.topic.num.partitions": 3,
            "offsets.topic.replication.factor": copies,
            "transaction.state.log.num.partitions": 3,
            "transaction.state.log.replication.factor": copies,
            "transaction.state.log.min.isr": min(copies, 2),
            "group.initial.rebalance.delay.ms": 0,
            "replica.fetch.backoff.ms": 100,
            **settings,
        }
        for _ in range(size):
            self.add_broker()

    def __getitem__(self, broker_id: int) -> Broker:
        return self.brokers[broker_id]

    def add_broker(self, settings: Settings | None = None) -> Broker:
        """A broker with the next id, not yet started."""
        broker_id = len(self.brokers) + 1
        self.brokers[broker_id] = Broker(self, broker_id, {**self._settings, **(settings or {})})
        return self.brokers[broker_id]

    def start(self, controller: int | None = None) -> None:
        """Starts the brokers that are down, and waits until each has heard of all.

        The broker named as `controller` starts first, and so wins the election.
        """
        if controller is not None:
            self[controller].start()
            self.controller()
        down = [broker for broker in self.brokers.values() if not broker.running]
        for broker in down:
            broker.launch()
        for broker in down:
            broker.wait_until_serving()
        for broker in self.brokers.values():
            self._wait_until_acquainted(broker)

    def _wait_until_acquainted(self, broker: Broker) -> None:
        with broker.wire() as wire:
            wait_until(
                lambda: len(wire.call("Metadata", 1, topics=[]).brokers) == len(self.brokers),
                f"{broker} to hear of every broker",
            )

    def close(self) -> None:
        """Ends every broker. One that had ended by itself fails the test."""
        died = [each for each in self.brokers.values() if each.expected_to_run and not each.running]
        for broker in self.brokers.values():
            broker.kill()
        self.zk.stop()
        self.zk.close()
        assert not died, f"{died[0]} ended by itself:\n{died[0].tail()}"

    @property
    def bootstrap(self) -> str:
        return ",".join(broker.address for broker in self.brokers.values())

    def running(self) -> list[Broker]:
        return [broker for broker in self.brokers.values() if broker.running]

    def tool(
        self, name: str, *arguments: object, stdin: str = "", check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        """Runs `zurau NAME --bootstrap-server ...` against this cluster."""
        servers = ",".join(broker.address for broker in self.running())
        return zurau(name, "--bootstrap-server", servers, *arguments, stdin=stdin, check=check)

    def zookeeper_tool(
        self, name: str, *arguments: object, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        """Runs `zurau NAME --zookeeper ...` against this cluster."""
        return zurau(name, "--zookeeper", self.zookeeper_connect, *arguments, check=check)

    # What ZooKeeper holds.

    def znode(self, path: str) -> Any:
        """A znode's JSON, or `None` if it is absent or empty."""
        try:
            data, _ = self.zk.retry(self.zk.get, path)
        except NoNodeError:
            return None
        return json.loads(data) if data else None

    def registered(self) -> set[int]:
        return {int(each) for each in self.zk.retry(self.zk.get_children, "/brokers/ids")}

    def controller_id(self) -> int | None:
        claim = self.znode("/controller")
        return claim["brokerid"] if claim else None

    def controller(self) -> Broker:
        """Waits until a running broker is the controller."""
        return self._wait_for_running("a controller", self.controller_id)

    def controller_epoch(self) -> int:
        return int(self.znode("/controller_epoch"))

    def assignment(self, topic: str) -> list[list[int]]:
        replicas = self.znode(f"/brokers/topics/{topic}")["partitions"]
        return [replicas[str(partition)] for partition in range(len(replicas))]

    def state(self, topic: str, partition: int = 0) -> PartitionState:
        """Waits until the partition has a state."""
        path = f"/brokers/topics/{topic}/partitions/{partition}/state"
        state = wait_until(lambda: self.znode(path), path)
        return PartitionState(**{field.name: state[field.name] for field in fields(PartitionState)})

    def _wait_for_running(self, what: str, named: Callable[[], int | None]) -> Broker:
        def running() -> Broker | None:
            broker_id = named()
            return next((each for each in self.running() if each.id == broker_id), None)

        return wait_until(running, what)

    # Topics.

    def create_topic(
        self,
        name: str | None = None,
        partitions: int = 1,
        replicas: int | None = None,
        config: Settings | None = None,
        assignment: Sequence[Sequence[int]] | None = None,
    ) -> str:
        """Creates a topic, by default of up to three replicas under a fresh name, which it returns.

        Afterwards every leader serves, and every running broker's Metadata names it.
        """
        name = name or fresh("topic")
        topic: dict[str, Any] = {
            "name": name,
            "num_partitions": -1 if assignment else partitions,
            "replication_factor": -1 if assignment else replicas or min(len(self.running()), 3),
            "assignments": [
                {"partition_index": index, "broker_ids": list(ids)}
                for index, ids in enumerate(assignment or [])
            ],
            "configs": [{"name": k, "value": _text(v)} for k, v in (config or {}).items()],
        }

        def answer_of_controller() -> Any:
            with self.controller().wire() as wire:
                timeout = int(PATIENCE * 1000)
                answer = wire.call("CreateTopics", 4, topics=[topic], timeout_ms=timeout).topics[0]
            return answer if answer.error_code != Error.NOT_CONTROLLER else None

        answer = wait_until(answer_of_controller, "the controller to act")
        assert answer.error_code == Error.NONE, answer
        for broker in self.running():
            self._wait_until_told(broker, name, len(assignment) if assignment else partitions)
        return name

    def _wait_until_told(self, broker: Broker, topic: str, partitions: int) -> None:
        def told() -> bool:
            known = wire.topic_metadata(topic).partitions
            led = [each.partition_index for each in known if each.leader_id == broker.id]
            return sum(each.leader_id >= 0 for each in known) == partitions and not any(
                wire.list_offset(topic, EARLIEST, partition).error_code for partition in led
            )

        with broker.wire() as wire:
            wait_until(told, f"{broker} to take up {topic}")

    def leader(self, topic: str, partition: int = 0) -> Broker:
        """Waits until a running broker leads the partition and serves its latest offset."""

        def serving_leader() -> int | None:
            broker = self.brokers.get(self.state(topic, partition).leader)
            if not broker or not broker.running:
                return None
            with broker.wire() as wire:
                error = wire.list_offset(topic, partition=partition).error_code
            return None if error else broker.id

        return self._wait_for_running(f"a leader of {topic}-{partition}", serving_leader)

    def wait_for_isr(self, topic: str, isr: Iterable[int], partition: int = 0) -> None:
        wanted = set(isr)
        wait_until(
            lambda: set(self.state(topic, partition).isr) == wanted,
            f"the ISR of {topic}-{partition} to be {wanted}",
        )

    def write(self, topic: str, records: Iterable[Record | bytes], partition: int = 0) -> None:
        """Stores one batch, with acks=all."""
        with self.leader(topic, partition).wire() as wire:
            answer = wire.produce(topic, batch(records), partition)
        assert answer.error_code == Error.NONE, answer

    def values(self, topic: str, partition: int = 0) -> list[bytes | None]:
        return [record.value for record in self.read(topic, partition)]

    def read(self, topic: str, partition: int = 0) -> list[Any]:
        """Every record from the log start to the high watermark, aborted ones included."""
        records: list[Any] = []
        with self.leader(topic, partition).wire() as wire:
            offset = wire.list_offset(topic, EARLIEST, partition).offset
            while True:
                fetched = wire.fetch(topic, offset, partition)
                assert fetched.error_code == Error.NONE, fetched
                if not (batches := batches_in(fetched.records)):
                    return records
                records += [each for each in records_in(fetched.records) if each.offset >= offset]
                last = batches[-1]
                offset = last.next_offset if last.magic >= 2 else records[-1].offset + 1

    def assert_replicas_identical(self, topic: str) -> None:
        """Waits until every ISR is full and all replicas of each partition hold the same bytes."""
        for partition, replicas in enumerate(self.assignment(topic)):
            self._wait_until_identical(topic, partition, replicas)

    def _wait_until_identical(self, topic: str, partition: int, replicas: list[int]) -> None:
        self.wait_for_isr(topic, replicas, partition)
        wait_until(
            lambda: len({self[each].stored_bytes(topic, partition) for each in replicas}) == 1,
            f"the replicas of {topic}-{partition} to hold the same bytes",
        )
