"""Rounds of faults and administrative changes, drawn from a seed."""

import contextlib
import json
import random
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from harness import Broker, Error, wait_until

from . import faults
from .lab import Lab
from .workload import INTERNAL_TOPICS, TOPICS, Workload

Fault = contextlib.AbstractContextManager[None]

_LONGEST_FAULT_SECONDS = 8
"""Twice the ZooKeeper session, so that about half of the faults outlast it."""
_MOST_PARTITIONS = 8
_PREFERRED = 0
_POSSIBLE_ANSWERS = {
    Error.NONE,
    Error.NOT_CONTROLLER,
    Error.REQUEST_TIMED_OUT,
    Error.REASSIGNMENT_IN_PROGRESS,
    Error.INVALID_REPLICATION_ASSIGNMENT,
    Error.INVALID_REPLICATION_FACTOR,
    Error.ELECTION_NOT_NEEDED,
    Error.PREFERRED_LEADER_NOT_AVAILABLE,
}
"""To a change that is asked for while brokers may be missing and replicas moving."""


class Nemesis:
    """The seed fixes the faults, their order and their length; the machine fixes the rest."""

    def __init__(self, lab: Lab, workload: Workload, seed: int) -> None:
        self.faults = 0
        self._lab = lab
        self._cluster = lab.cluster
        self._workload = workload
        self._seeds = random.Random(seed)
        self._random = random.Random()
        self._began = time.monotonic()

    def run(self, seconds: float) -> None:
        """Starts rounds for that long, and leaves the cluster healed."""
        while time.monotonic() - self._began < seconds:
            # How many draws a round makes depends on the cluster's state; the next must not.
            self._random.seed(self._seeds.getrandbits(64))
            self._round()
        self._recover()
        self._note(f"healed after {self.faults} faults")

    def _round(self) -> None:
        draw = self._random
        chosen = draw.choices(faults.OF_A_BROKER, k=draw.choice([1, 1, 2]))
        of_zookeeper = draw.choice(faults.OF_ZOOKEEPER) if draw.random() < 0.25 else None
        change = draw.choice([self._reassign, self._reassign, self._grow, self._elect, None])
        seconds = draw.uniform(0, _LONGEST_FAULT_SECONDS)
        rested = draw.random() < 0.7
        victims = self._victims()
        if self._lab.java:
            # Kafka believes that a replica in the ISR holds every record, also with an empty disk.
            chosen = [faults.wipe if each is faults.wipe_in_outage else each for each in chosen]
            if faults.wipe in chosen:
                victims.sort(key=lambda each: each in self._lab.java)
            if victims[0] in self._lab.java:
                chosen = [faults.kill if each is faults.wipe else each for each in chosen]
        wipes = [each for each in chosen if each in faults.WIPES][:1]
        chosen = wipes + [each for each in chosen if each not in faults.WIPES]
        if faults.wipe_in_outage in wipes:
            chosen = wipes
        flips = draw.random() < 0.25 and not wipes
        if rested or wipes or flips:
            self._recover()
        with contextlib.ExitStack() as damage:
            if flips:
                self._flip_byte(damage)
            if change:
                change()
            self._hold(list(zip(chosen, victims)), of_zookeeper, seconds)
            if wipes or flips:
                self._recover()

    def _hold(
        self,
        of_brokers: Sequence[tuple[Callable[[Lab, Broker], Fault], Broker]],
        of_zookeeper: Callable[[Lab], Fault] | None,
        seconds: float,
    ) -> None:
        controller = self._cluster.controller_id()
        with contextlib.ExitStack() as in_force:
            for fault, broker in of_brokers:
                role = ", the controller" if broker.id == controller else ""
                self._note(f"{fault.__name__}: {broker}{role}")
                in_force.enter_context(fault(self._lab, broker))
                self.faults += 1
            if of_zookeeper:
                self._note(of_zookeeper.__name__)
                in_force.enter_context(of_zookeeper(self._lab))
                self.faults += 1
            time.sleep(seconds)
            self._note("heal")

    def _flip_byte(self, damage: contextlib.ExitStack) -> None:
        """Spares Java brokers, which do not repair their files."""
        spared = {each.log_dir for each in self._lab.java}
        closed = self._workload.closed_segments()
        if segments := [each for each in closed if each.parents[1] not in spared]:
            segment = self._random.choice(segments)
            position = self._random.randrange(segment.stat().st_size)
            self._note(f"flip_byte: {segment.relative_to(self._cluster.directory)} at {position}")
            damage.enter_context(faults.flip_byte(segment, position))
            self.faults += 1

    def _victims(self) -> list[Broker]:
        """The brokers in a random order, often with the controller first."""
        brokers = list(self._cluster.brokers.values())
        self._random.shuffle(brokers)
        if self._random.random() < 0.3:
            controller = self._cluster.controller()
            brokers.sort(key=lambda each: each is not controller)
        return brokers

    def _recover(self) -> None:
        for broker in self._cluster.brokers.values():
            assert broker.running, f"{broker} ended by itself:\n{broker.tail()}"
        everyone = set(self._cluster.brokers)
        wait_until(lambda: self._cluster.registered() == everyone, "every broker to register")
        self._workload.wait_for_progress()
        self._workload.wait_until_replicated()

    def _reassign(self) -> None:
        topic = self._random.choice(TOPICS + INTERNAL_TOPICS)
        replicas = self._random.sample(sorted(self._cluster.brokers), 3)
        partition = self._random.randrange(3)
        move = {"partition_index": partition, "replicas": replicas}
        self._note(f"reassign {topic}-{partition} to {replicas}")
        self._ask("AlterPartitionReassignments", 0, topics=[{"name": topic, "partitions": [move]}])

    def _grow(self) -> None:
        topic = self._random.choice(TOPICS)
        count = len(self._cluster.assignment(topic)) + 1
        if count <= _MOST_PARTITIONS:
            self._note(f"grow {topic} to {count} partitions")
            growth = {"name": topic, "count": count, "assignments": None}
            self._ask("CreatePartitions", 1, topics=[growth])

    def _elect(self) -> None:
        self._note("elect preferred leaders")
        self._ask("ElectLeaders", 2, election_type=_PREFERRED, topic_partitions=None)

    def _ask(self, api: str, version: int, **fields: Any) -> None:
        """Does not wait for the change to complete, so that the faults strike in its midst."""
        with self._cluster.controller().wire() as wire:
            answer = wire.call(api, version, timeout_ms=0, **fields)
        codes = re.findall(r'"error_code": (-?\d+)', json.dumps(answer.to_dict()))
        errors = {Error(int(code)) for code in codes}
        self._note(f"  answered {', '.join(sorted(each.name for each in errors))}")
        assert errors and errors <= _POSSIBLE_ANSWERS, answer

    def _note(self, event: str) -> None:
        clock = time.strftime("%H:%M:%S", time.gmtime())
        print(f"{clock} {time.monotonic() - self._began:7.1f} s  {event}", flush=True)
