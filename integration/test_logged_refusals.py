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
