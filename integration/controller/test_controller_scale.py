"""The controller with 30,000 partitions. Their brokers are only registrations, and hold no logs.

`pytest -s` prints how long each step took by ZooKeeper's clock.
"""

import json

import pytest

from harness import free_port, wait_until

BROKERS = [11, 12, 13]


def register(cluster, broker_id):
    registration = {"version": 4, "endpoints": [f"PLAINTEXT://127.0.0.1:{free_port()}"]}
    cluster.zk.create(f"/brokers/ids/{broker_id}", json.dumps(registration).encode())


@pytest.mark.parametrize("partitions", [30, 30_000])
def test_every_partition_fails_over_in_one_write(new_cluster, partitions):
    def path(partition):
        return f"/brokers/topics/big/partitions/{partition}/state"

    def step(what, transaction, version):
        """Commits a change, and waits for the controller's write to the last partition."""
        transaction.set_data("/brokers", b"")
        started = transaction.commit()[-1].mtime
        last = path(partitions - 1)
        stat = wait_until(lambda: (it := cluster.zk.exists(last)) and it.version == version and it)
        print(f"{partitions} partitions: {what} in {stat.mtime - started} ms")

    cluster = new_cluster(size=2, controller=1)
    for broker_id in BROKERS:
        register(cluster, broker_id)
    cluster[1].wait_for_log("Broker 13 is live")
    replicas = {str(each): BROKERS[each % 3 :] + BROKERS[: each % 3] for each in range(partitions)}

    creation = cluster.zk.transaction()
    creation.create("/brokers/topics/big", json.dumps({"partitions": replicas}).encode())
    step("created", creation, 0)
    cluster[1].wait_for_log(f"big-{partitions - 1} is led by")

    death = cluster.zk.transaction()
    death.delete("/brokers/ids/11")
    step("a broker's death handled", death, 1)

    cluster[1].kill()
    deaths = cluster.zk.transaction()
    for each in ("/brokers/ids/1", "/brokers/ids/12", "/controller"):
        deaths.delete(each)
    step("taken over, with a broker's death handled,", deaths, 2)

    for partition in range(0, partitions, 97):
        state = cluster.state("big", partition)
        assert (state.leader, state.isr, state.leader_epoch) == (13, [13], 2)
