"""A lone broker under a controller that the test plays, whose orders are late or outdated."""

import json
import struct

import pytest

from harness import Error, batch, free_port, string

LEADER_AND_ISR, STOP_REPLICA, UPDATE_METADATA = 4, 5, 6
TOPIC, STATE = "/brokers/topics/orders", "/brokers/topics/orders/partitions/0/state"


def array(items):
    return struct.pack(">i", len(items)) + b"".join(items)


def numbers(values):
    return array([struct.pack(">i", value) for value in values])


class Controller:
    """Holds `/controller`, and gives broker 1 orders of version 0 about `orders-0`.

    Broker 2 is a replica that never runs.
    """

    def __init__(self, cluster):
        self.zk, self.broker, self.absent_port = cluster.zk, cluster[1], free_port()
        self.zk.ensure_path("/")
        self.zk.create("/controller", b'{"version":1,"brokerid":99}', ephemeral=True)
        self.broker.launch()
        self.broker.wait_for_log("Registered in ZooKeeper")
        # The broker would take the missing log of an older topic for a lost one.
        self.zk.ensure_path(STATE)
        self.assign([1, 2])
        self.line = self.broker.wire()

    def assign(self, replicas, removing=()):
        znode = {"version": 2, "partitions": {"0": replicas}, "removing_replicas": {"0": removing}}
        self.zk.set(TOPIC, json.dumps(znode).encode())

    def store(self, leader, epoch, isr):
        """Writes the state znode, and gives its version."""
        state = {"controller_epoch": 1, "leader": leader, "leader_epoch": epoch, "isr": isr}
        return self.zk.set(STATE, json.dumps(state).encode()).version

    def stored_isr(self):
        return json.loads(self.zk.get(STATE)[0])["isr"]

    def order(self, api, body, controller_epoch=1, line=None):
        """The error of the order as a whole, or else that of its partition."""
        line = line or self.line
        header = struct.pack(">hhi", api, 0, 0) + string("controller")
        line.send_frame(header + struct.pack(">ii", 99, controller_epoch) + body)
        answer = line.receive_frame()
        return struct.unpack_from(">h", answer, 4)[0] or struct.unpack(">h", answer[-2:])[0]

    def describe(self, leader, epoch, isr, version=0):
        state = string("orders") + struct.pack(">iiii", 0, 1, leader, epoch) + numbers(isr)
        ports = {1: self.broker.port, 2: self.absent_port}
        brokers = [
            struct.pack(">i", each) + string("127.0.0.1") + struct.pack(">i", port)
            for each, port in ports.items()
        ]
        return array([state + struct.pack(">i", version) + numbers([1, 2])]) + array(brokers)

    def appoint(self, leader, epoch, isr):
        body = self.describe(leader, epoch, isr, version=self.store(leader, epoch, isr))
        self.order(UPDATE_METADATA, self.describe(leader, epoch, isr))
        return self.order(LEADER_AND_ISR, body)

    def stop(self, delete, **how):
        partitions = array([string("orders") + struct.pack(">i", 0)])
        return self.order(STOP_REPLICA, bytes([delete]) + partitions, **how)

    def produce(self, **fields):
        with self.broker.wire() as wire:
            return wire.produce("orders", batch([b"a"]), **{"acks": 1} | fields).error_code


@pytest.fixture
def controller(new_cluster):
    settings = {"replica.lag.time.max.ms": 300, "replica.fetch.wait.max.ms": 100}
    played = Controller(new_cluster(1, settings, start=False))
    with played.line:
        yield played


def test_a_topic_is_not_called_unknown_between_a_controllers_first_two_updates(controller):
    alone = struct.pack(">i", 1) + string("127.0.0.1") + struct.pack(">i", controller.broker.port)
    assert controller.order(UPDATE_METADATA, array([]) + array([alone])) == Error.NONE
    with controller.broker.wire() as wire:
        wire.send("Metadata", 9, topics=[{"name": "orders"}], allow_auto_topic_creation=False)
        # Requests on other connections are answered meanwhile.
        assert controller.produce() == Error.UNKNOWN_TOPIC_OR_PARTITION
        controller.appoint(1, 0, [1])
        (told,) = wire.receive().topics
    assert (told.error_code, len(told.partitions)) == (Error.NONE, 1)


@pytest.mark.parametrize(
    "release",
    [
        lambda controller: controller.assign([2]),
        lambda controller: controller.assign([2, 1], removing=[1]),
        lambda controller: controller.zk.ensure_path("/admin/delete_topics/orders"),
        lambda controller: controller.zk.delete(TOPIC, recursive=True),
    ],
    ids=["unassigned", "being removed", "marked for deletion", "gone"],
)
def test_a_replica_is_deleted_only_if_zookeeper_agrees(controller, release):
    controller.appoint(1, 0, [1])
    assert controller.stop(delete=True) == Error.STALE_CONTROLLER_EPOCH
    assert controller.produce() == Error.NONE

    release(controller)

    assert controller.stop(delete=True) == Error.NONE
    assert not controller.broker.partition_dir("orders").exists()


def test_an_order_of_an_earlier_controller_is_refused(controller):
    controller.appoint(1, 0, [1])
    assert controller.stop(delete=False, controller_epoch=0) == Error.STALE_CONTROLLER_EPOCH
    assert controller.produce() == Error.NONE


def test_an_order_from_a_connection_that_the_controller_has_given_up_is_refused(controller):
    controller.appoint(1, 0, [1])
    with controller.line as abandoned, controller.broker.wire() as controller.line:
        controller.appoint(1, 1, [1])
        assert controller.stop(delete=False, line=abandoned) == Error.BROKER_NOT_AVAILABLE
    assert controller.produce() == Error.NONE


def test_an_isr_write_that_meets_a_later_epoch_ends_the_leadership_for_good(controller):
    controller.store(2, 1, [1, 2])
    outdated = controller.describe(1, 0, [1, 2], version=0)
    controller.order(UPDATE_METADATA, outdated)
    controller.order(LEADER_AND_ISR, outdated)

    assert controller.produce(acks=-1) == Error.NOT_LEADER_FOR_PARTITION
    assert controller.stored_isr() == [1, 2]

    assert controller.order(LEADER_AND_ISR, outdated) == Error.STALE_CONTROLLER_EPOCH
    assert controller.appoint(2, 1, [1, 2]) == Error.NONE


def test_metadata_gives_an_unknown_leader_epoch_as_minus_one(controller):
    controller.order(UPDATE_METADATA, controller.describe(-1, -1, []))
    with controller.broker.wire() as wire:
        (partition,) = wire.topic_metadata("orders").partitions
    assert (partition.leader_id, partition.leader_epoch) == (-1, -1)
