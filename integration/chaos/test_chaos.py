"""Faults on real processes, under load. CHAOS_SECONDS, CHAOS_SEED and CHAOS_BROKERS shape a run."""

import os
import random

import pytest

from chaos.lab import running_lab
from chaos.nemesis import Nemesis
from chaos.workload import Workload
from harness import wait_until

SECONDS = float(os.environ.get("CHAOS_SECONDS") or 20)
SEED = int(os.environ.get("CHAOS_SEED") or random.randrange(10**6))
BROKERS = int(os.environ.get("CHAOS_BROKERS") or 4)


def named_controller(broker):
    with broker.wire() as wire:
        return wire.call("Metadata", 1, topics=[]).controller_id


@pytest.mark.timeout(SECONDS + 600)
def test_faults_cause_no_anomaly(tmp_path):
    print(f"\nseed {SEED}, {BROKERS} brokers, {SECONDS:g} s; logs and data are in {tmp_path}")
    with running_lab(tmp_path, BROKERS) as lab:
        cluster = lab.cluster
        with Workload(cluster) as workload:
            workload.wait_for_progress()
            Nemesis(lab, workload, SEED).run(SECONDS)
        workload.assert_sound()

        wait_until(
            lambda: set(map(named_controller, cluster.running())) == {cluster.controller_id()},
            "every broker to name the one controller",
        )
        cluster.create_topic("proof-that-the-controller-acts")
