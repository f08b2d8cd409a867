"""The faults. Each is a context manager: in force inside, healed on leaving."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness import Broker, Relay, wait_until

from .lab import Lab


@contextmanager
def kill(_: Lab, broker: Broker) -> Iterator[None]:
    broker.kill()
    yield
    broker.start()


@contextmanager
def stop(_: Lab, broker: Broker) -> Iterator[None]:
    broker.stop()
    yield
    broker.start()


@contextmanager
def freeze(_: Lab, broker: Broker) -> Iterator[None]:
    broker.freeze()
    yield
    broker.thaw()


@contextmanager
def wipe(_: Lab, broker: Broker) -> Iterator[None]:
    broker.kill()
    shutil.rmtree(broker.log_dir)
    yield
    broker.start()


@contextmanager
def wipe_in_outage(lab: Lab, broker: Broker) -> Iterator[None]:
    """Every broker dies. The first to return has an empty disk, and is still in its ISRs."""
    others = [each for each in lab.cluster.brokers.values() if each is not broker]
    with wipe(lab, broker):
        for other in others:
            other.kill()
    yield
    for other in others:
        other.launch()
    for other in others:
        other.wait_until_serving()


@contextmanager
def flip_byte(segment: Path, position: int) -> Iterator[None]:
    """Nothing here undoes it: leaving waits until the broker has repaired or dropped the file."""
    with segment.open("r+b") as file:
        damaged = bytearray(file.read())
        damaged[position] ^= 0xFF
        file.seek(position)
        file.write(damaged[position : position + 1])
    yield

    def is_repaired() -> bool:
        try:
            return not segment.read_bytes().startswith(damaged[: position + 1])
        except FileNotFoundError:
            return True

    wait_until(is_repaired, f"the repair of {segment}")


@contextmanager
def cut_from_zookeeper(lab: Lab, broker: Broker) -> Iterator[None]:
    with _silenced(lab.links[broker].to_zookeeper):
        yield


@contextmanager
def cut_from_peers(lab: Lab, broker: Broker) -> Iterator[None]:
    """Followers and the controller cannot reach the broker. It can still reach them."""
    with _silenced([lab.links[broker].from_peers]):
        yield


@contextmanager
def isolate(lab: Lab, broker: Broker) -> Iterator[None]:
    """Only clients reach the broker, which goes on believing that it leads."""
    with cut_from_zookeeper(lab, broker), cut_from_peers(lab, broker):
        yield


@contextmanager
def lose_zookeeper_answers(lab: Lab, broker: Broker) -> Iterator[None]:
    """The broker's writes take effect, but it never hears so."""
    with _silenced(lab.links[broker].to_zookeeper, requests=False):
        yield


@contextmanager
def delay_peers(lab: Lab, broker: Broker) -> Iterator[None]:
    """What followers and controllers sent meanwhile arrives in the end, stale."""
    lab.links[broker].from_peers.hold()
    yield
    lab.links[broker].from_peers.heal()


@contextmanager
def kill_zookeeper_leader(lab: Lab) -> Iterator[None]:
    lab.ensemble.leader().kill()
    yield
    lab.ensemble.start()


@contextmanager
def lose_zookeeper_quorum(lab: Lab) -> Iterator[None]:
    survivor = lab.ensemble.leader()
    lab.ensemble.kill(each for each in lab.ensemble.members if each is not survivor)
    yield
    lab.ensemble.start()


@contextmanager
def _silenced(relays: Sequence[Relay], requests: bool = True) -> Iterator[None]:
    for relay in relays:
        relay.hold(requests=requests)
    yield
    for relay in relays:
        relay.cut()
        relay.heal()


OF_A_BROKER = [
    kill,
    stop,
    freeze,
    wipe,
    wipe_in_outage,
    cut_from_zookeeper,
    cut_from_peers,
    isolate,
    lose_zookeeper_answers,
    delay_peers,
]
WIPES = [wipe, wipe_in_outage]
"""Another copy of everything must exist, so each comes first and while every replica is in sync."""
OF_ZOOKEEPER = [kill_zookeeper_leader, lose_zookeeper_quorum]
