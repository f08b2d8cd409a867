"""Three ZooKeepers and some brokers, wired through relays so that links can be cut."""

import contextlib
import socket
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from harness import SHORT_SESSION, Broker, Cluster, Relay, ZooKeeper, free_port, wait_until
from interop.java import LEVEL, Kind, MixedCluster

_SETTINGS = {
    **SHORT_SESSION,
    "zookeeper.connection.timeout.ms": 60000,
    "replica.lag.time.max.ms": 3000,
    "replica.socket.timeout.ms": 3000,
    "controller.socket.timeout.ms": 3000,
    "controlled.shutdown.retry.backoff.ms": 500,
    "leader.imbalance.check.interval.seconds": 20,
    # Without it one broker could be alone in holding a group's offsets when its disk is emptied.
    "min.insync.replicas": 2,
    "zurau.log.check.interval.ms": 1000,
    # The check rests ten times as long as it ran, which at its usual rate soon exceeds a minute.
    "zurau.log.check.bytes.per.second": 1 << 30,
    "auto.create.topics.enable": False,
    "inter.broker.listener.name": "PEERS",
    "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,PEERS:PLAINTEXT",
}


class Ensemble:
    """Three ZooKeeper servers."""

    def __init__(self, directory: Path) -> None:
        ids = [1, 2, 3]
        servers = "".join(f"server.{n}=127.0.0.1:{free_port()}:{free_port()}\n" for n in ids)
        self.members = [self._member(directory / f"zookeeper-{n}", n, servers) for n in ids]

    @staticmethod
    def _member(directory: Path, member_id: int, servers: str) -> ZooKeeper:
        directory.mkdir()
        member = ZooKeeper(directory)
        member.data_dir.mkdir()
        (member.data_dir / "myid").write_text(str(member_id))
        with (directory / "zoo.cfg").open("a") as settings:
            settings.write(f"initLimit=100\nsyncLimit=50\n{servers}")
        return member

    def start(self) -> None:
        """Starts the members that are down. None serves before a majority runs."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(ZooKeeper.start, [each for each in self.members if not each.running]))

    def leader(self) -> ZooKeeper:
        return wait_until(lambda: next(filter(_leads, self.members), None), "ZooKeeper's leader")

    def kill(self, members: Iterable[ZooKeeper]) -> None:
        for member in members:
            member.kill()


def _leads(member: ZooKeeper) -> bool:
    with socket.create_connection(("127.0.0.1", member.port)) as connection:
        connection.sendall(b"srvr")
        return b"Mode: leader" in connection.makefile("rb").read()


@dataclass(frozen=True)
class Links:
    """A broker's relays. Clients reach it directly."""

    to_zookeeper: list[Relay]
    from_peers: Relay


@dataclass(frozen=True)
class Lab:
    ensemble: Ensemble
    cluster: Cluster
    links: dict[Broker, Links]
    java: set[Broker]
    """The brokers that are Kafka's."""


@contextlib.contextmanager
def running_lab(directory: Path, kinds: Sequence[Kind], level: str | None) -> Iterator[Lab]:
    with contextlib.ExitStack() as cleanup:
        ensemble = Ensemble(directory)
        cleanup.callback(ensemble.kill, ensemble.members)
        ensemble.start()
        cluster = MixedCluster(ensemble.members[0], directory, kinds, {**_SETTINGS, LEVEL: level})
        cleanup.callback(cluster.close)
        links = {each: _wire_up(each, ensemble, cleanup) for each in cluster.brokers.values()}
        java = {each for each, kind in zip(links, kinds) if kind is Kind.KAFKA}
        for broker in java:
            # Kafka waits this long, three times, for a controller to answer its shutdown.
            broker.settings["request.timeout.ms"] = 3000
        cluster.start()
        yield Lab(ensemble, cluster, links, java)


def _wire_up(broker: Broker, ensemble: Ensemble, cleanup: contextlib.ExitStack) -> Links:
    to_zookeeper = [cleanup.enter_context(Relay(each.port)) for each in ensemble.members]
    from_peers = cleanup.enter_context(Relay(free_port()))
    clients = f"PLAINTEXT://{broker.address}"
    broker.settings |= {
        "zookeeper.connect": ",".join(each.address for each in to_zookeeper)
        + broker.cluster.chroot,
        "listeners": f"{clients},PEERS://127.0.0.1:{from_peers.target_port}",
        "advertised.listeners": f"{clients},PEERS://{from_peers.address}",
    }
    return Links(to_zookeeper, from_peers)
