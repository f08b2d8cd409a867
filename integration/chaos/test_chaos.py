"""Faults on real processes, under load.

CHAOS_SECONDS, CHAOS_SEED, CHAOS_BROKERS and CHAOS_LEVEL shape a run. CHAOS_JAVA_BROKERS says how
many of the brokers are those of the Kafka in KAFKA_HOME.
"""

import os
import random

import pytest

from chaos.lab import running_lab
from chaos.nemesis import Nemesis
from chaos.workload import Workload
from harness import wait_until
from interop.java import CLIENTS_OF_JAVA, Kind, release

SECONDS = float(os.environ.get("CHAOS_SECONDS") or 20)
SEED = int(os.environ.get("CHAOS_SEED") or random.randrange(10**6))
BROKERS = int(os.environ.get("CHAOS_BROKERS") or 4)
JAVA_BROKERS = int(os.environ.get("CHAOS_JAVA_BROKERS") or 0)
LEVEL = os.environ.get("CHAOS_LEVEL") or "2.4"


def named_controller(broker):
    with broker.wire() as wire:
        return wire.call("Metadata", 1, topics=[]).controller_id


@pytest.mark.timeout(SECONDS + 600)
def test_faults_cause_no_anomaly(tmp_path):
    assert JAVA_BROKERS <= BROKERS, "CHAOS_JAVA_BROKERS counts among CHAOS_BROKERS"
    assert release() or not JAVA_BROKERS, "set KAFKA_HOME to an unpacked Kafka 2.4.1 or 3.9"
    kinds = [Kind.KAFKA] * JAVA_BROKERS + [Kind.ZURAU] * (BROKERS - JAVA_BROKERS)
    print(f"\nseed {SEED}, {BROKERS} brokers ({JAVA_BROKERS} Java) at level {LEVEL}, {SECONDS:g} s")
    print(f"logs and data are in {tmp_path}")
    with running_lab(tmp_path, kinds, LEVEL) as lab:
        cluster = lab.cluster
        with Workload(cluster, CLIENTS_OF_JAVA if JAVA_BROKERS else None) as workload:
            workload.wait_for_progress()
            Nemesis(lab, workload, SEED).run(SECONDS)
        workload.assert_sound()

        wait_until(
            lambda: set(map(named_controller, cluster.running())) == {cluster.controller_id()},
            "every broker to name the one controller",
        )
        cluster.create_topic("proof-that-the-controller-acts")
