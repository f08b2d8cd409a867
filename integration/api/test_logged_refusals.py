"""What a broker refuses or is not granted shows in its log, with the setting at fault."""

import pytest

from harness import Error, batch, fresh, wait_until


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    return new_module_cluster(1)


def test_a_refused_sequence_number_is_logged(cluster):
    topic = cluster.create_topic()
    with cluster[1].wire() as wire:
        answers = [
            wire.produce(topic, batch([b"v"], producer_id=7, producer_epoch=0, sequence=sequence))
            for sequence in (0, 5)
        ]
    assert answers[1].error_code == Error.OUT_OF_ORDER_SEQUENCE_NUMBER
    cluster[1].wait_for_log(f"{topic}-0: refused a batch of producer 7: .* 5 where 1 must follow")


def test_a_refused_session_timeout_of_a_group_member_is_logged(cluster):
    group = fresh("group")
    join = {"group_id": group, "session_timeout_ms": 5, "protocol_type": "consumer"}
    with cluster[1].wire() as wire:
        wire.call("FindCoordinator", 0, key=group)
        wait_until(
            lambda: wire.call("JoinGroup", 0, **join).error_code == Error.INVALID_SESSION_TIMEOUT,
            "the refusal",
        )
    cluster[1].wait_for_log(f"{group}: .* of 5, because group.min.session.timeout.ms is 6000")


def test_a_refused_transaction_timeout_is_logged(cluster):
    name = fresh("transaction")
    with cluster[1].wire() as wire:
        answer = wire.call("InitProducerId", 1, transactional_id=name, transaction_timeout_ms=10**9)
    assert answer.error_code == Error.INVALID_TRANSACTION_TIMEOUT
    cluster[1].wait_for_log(f"{name}: .* of {10**9}, because transaction.max.timeout.ms")


def test_a_session_timeout_that_zookeeper_does_not_grant_is_logged(cluster, new_cluster):
    assert "zookeeper.session.timeout.ms" not in cluster[1].log()
    greedy = new_cluster(1, {"zookeeper.session.timeout.ms": 500_000})
    greedy[1].wait_for_log("timeout of 120000 ms, though zookeeper.session.timeout.ms is 500000")


@pytest.mark.parametrize("setting", ["socket.send.buffer.bytes", "socket.receive.buffer.bytes"])
def test_a_socket_buffer_that_the_kernel_does_not_grant_is_logged(cluster, new_cluster, setting):
    assert setting not in cluster[1].log()
    greedy = new_cluster(1, {setting: 2**31 - 1})
    greedy[1].wait_for_log(rf"grants \d+ bytes, though {setting} is {2**31 - 1}")
