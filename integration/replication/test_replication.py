"""The ISR, the high watermark, `min.insync.replicas`, and followers that have diverged."""

import signal

from harness import Error, Relay, batch, records_in, wait_until

QUICK_TO_DROP = {"replica.lag.time.max.ms": 1000, "replica.fetch.wait.max.ms": 100}
SLOW_TO_DROP = {"replica.lag.time.max.ms": 600_000}


def test_a_stalled_follower_leaves_the_isr_and_returns(new_cluster):
    cluster = new_cluster(3, QUICK_TO_DROP, controller=1)
    topic = cluster.create_topic(assignment=[[2, 1, 3]])
    cluster[3].freeze()
    with cluster[2].wire() as leader, cluster[1].wire() as other:

        def announced():
            return set(other.topic_metadata(topic).partitions[0].isr_nodes)

        assert leader.produce(topic, batch([b"a"])).error_code == Error.NONE
        assert 3 not in cluster.state(topic).isr
        wait_until(lambda: announced() == {1, 2}, "Metadata to show the smaller ISR")
        cluster[3].thaw()
        wait_until(lambda: announced() == {1, 2, 3}, "Metadata to show the full ISR")
    assert cluster.state(topic).leader_epoch == 0
    cluster.assert_replicas_identical(topic)


def test_a_follower_whose_connection_closes_is_forgotten_and_its_drops_are_batched(new_cluster):
    """Nothing is written, so a follower whose progress still counted would never fall behind."""
    cluster = new_cluster(2, QUICK_TO_DROP, controller=1)
    topic = cluster.create_topic(assignment=[[1, 2]] * 50)

    def announced():
        return {len(each.isr_nodes) for each in wire.topic_metadata(topic).partitions}

    def notifications():
        parent = cluster.zk.exists("/isr_change_notification")
        return (parent.cversion + parent.numChildren) // 2

    with cluster[1].wire() as wire:
        for partition in range(50):
            assert wire.produce(topic, batch([b"a"]), partition).error_code == Error.NONE
        wait_until(lambda: announced() == {2}, "every ISR to be full")
        before = notifications()
        cluster[2].kill()
        wait_until(lambda: announced() == {1}, "Metadata to show the smaller ISRs")

    assert (cluster.registered(), cluster.state(topic).leader_epoch) == ({1, 2}, 0)
    assert 0 < notifications() - before < 25


def test_a_stopping_broker_ends_its_fetchers_before_it_asks_the_controller(new_cluster):
    cluster = new_cluster(3, QUICK_TO_DROP, controller=1)
    topic = cluster.create_topic(assignment=[[2, 3]])
    cluster[1].freeze()
    cluster[3].signal(signal.SIGTERM)
    with cluster[2].wire() as wire:
        wait_until(lambda: wire.produce(topic, batch([b"a"])) and cluster.state(topic).isr == [2])
    assert 3 in cluster.registered(), "it is still waiting for the controller"
    cluster[1].thaw()
    assert cluster[3].wait() == 0


def test_min_insync_replicas_refuses_acks_all_until_the_follower_is_back(new_cluster):
    cluster = new_cluster(2, QUICK_TO_DROP, controller=1)
    topic = cluster.create_topic(assignment=[[1, 2]], config={"min.insync.replicas": 2})
    with cluster[1].wire() as wire:
        # A follower that has never fetched would be dropped without waiting for the next write.
        wire.produce(topic, batch([b"copied"]), acks=1)
        wait_until(lambda: wire.list_offset(topic).offset == 1, "the record to be committed")
        cluster.wait_for_isr(topic, [1, 2])
        cluster[2].freeze()
        caught = wire.produce(topic, batch([b"caught"]))
        assert caught.error_code == Error.NOT_ENOUGH_REPLICAS_AFTER_APPEND
        assert wire.produce(topic, batch([b"refused"])).error_code == Error.NOT_ENOUGH_REPLICAS
        assert wire.produce(topic, batch([b"risky"]), acks=1).error_code == Error.NONE
        cluster[2].thaw()
        wait_until(lambda: wire.produce(topic, batch([b"safe"])).error_code == Error.NONE)
    assert cluster.values(topic) == [b"copied", b"caught", b"risky", b"safe"]


def test_nothing_above_the_high_watermark_is_read_or_acknowledged(new_cluster):
    cluster = new_cluster(2, SLOW_TO_DROP, controller=1)
    topic = cluster.create_topic(assignment=[[1, 2]])
    with cluster[1].wire() as wire:
        wire.produce(topic, batch([b"committed"]))
        producer_id = wire.call("InitProducerId", 1, transactional_id=None).producer_id
        pending = batch([b"pending"], producer_id=producer_id, producer_epoch=0, sequence=0)
        cluster[2].freeze()

        for _attempt in range(2):
            answer = wire.produce(topic, pending, timeout_ms=100)
            assert answer.error_code == Error.REQUEST_TIMED_OUT
        assert wire.list_offset(topic).offset == 1
        assert [each.value for each in records_in(wire.fetch(topic).records)] == [b"committed"]

        cluster[2].thaw()
        answer = wire.produce(topic, pending)
        assert (answer.error_code, answer.base_offset) == (Error.NONE, 1)
    assert cluster.values(topic) == [b"committed", b"pending"]


def test_a_returning_leader_drops_what_only_it_had(new_cluster):
    cluster = new_cluster(2, SLOW_TO_DROP, start=False)
    with Relay(cluster[1].port) as to_first:
        cluster[1].settings["advertised.listeners"] = f"PLAINTEXT://{to_first.address}"
        cluster.start()
        topic = cluster.create_topic(assignment=[[1, 2]])
        with cluster[1].wire() as wire:
            wire.produce(topic, batch([b"shared"]))
            to_first.cut()
            assert wire.produce(topic, batch([b"lonely"] * 3), acks=1).error_code == Error.NONE
        cluster[1].crash()
        with cluster.leader(topic).wire() as wire:
            assert wire.produce(topic, batch([b"instead"] * 5)).base_offset == 1

        to_first.heal()
        cluster[1].start()
        cluster.assert_replicas_identical(topic)
        assert cluster.values(topic) == [b"shared"] + [b"instead"] * 5


def test_a_waiting_produce_fails_when_leadership_moves(new_cluster):
    cluster = new_cluster(3, SLOW_TO_DROP, controller=1)
    topic = cluster.create_topic(assignment=[[2, 1, 3]])
    cluster[2].restart()
    cluster.wait_for_isr(topic, [1, 2, 3])
    assert cluster.leader(topic).id == 1
    # A new leader appends nothing until each follower has fetched from it.
    cluster.write(topic, [b"committed"])
    cluster[3].freeze()
    with cluster[1].wire() as wire:
        wire.send_produce(topic, batch([b"in doubt"]))
        wait_until(lambda: b"in doubt" in cluster[1].stored_bytes(topic), "the append")
        election = b'{"version":1,"partitions":[{"topic":"%s","partition":0}]}' % topic.encode()
        cluster.zk.create("/admin/preferred_replica_election", election)
        assert wire.receive_produce().error_code == Error.NOT_LEADER_FOR_PARTITION


def test_a_follower_with_an_empty_disk_copies_everything_and_rejoins(new_cluster):
    cluster = new_cluster(2)
    topic = cluster.create_topic(assignment=[[1, 2]], config={"segment.bytes": 50_000})
    with cluster[1].wire() as wire:
        for number in range(100):
            wire.produce(topic, batch([bytes([number]) * 10_000]))
    cluster[2].stop()
    cluster.wait_for_isr(topic, [1])
    cluster[2].settings["log.dirs"] = cluster[2].directory / "new-disk"
    cluster[2].start()
    cluster.assert_replicas_identical(topic)


def test_followers_copy_a_batch_that_exceeds_a_lowered_size_limit(new_cluster):
    cluster = new_cluster(2, start=False)
    cluster[2].settings |= {"message.max.bytes": 1000, "replica.fetch.max.bytes": 1000}
    cluster.start()
    topic = cluster.create_topic(assignment=[[1, 2]], config={"min.insync.replicas": 2})
    with cluster[1].wire() as wire:
        assert wire.produce(topic, batch([b"a" * 50_000])).error_code == Error.NONE
    cluster.assert_replicas_identical(topic)


def test_the_isr_still_changes_after_a_version_conflict(new_cluster):
    cluster = new_cluster(2, QUICK_TO_DROP, controller=1)
    topic = cluster.create_topic(assignment=[[1, 2]])
    path = f"/brokers/topics/{topic}/partitions/0/state"
    cluster.zk.set(path, cluster.zk.get(path)[0])
    cluster[2].freeze()

    cluster.write(topic, [b"committed without broker 2"])

    assert (cluster.state(topic).isr, cluster.state(topic).leader_epoch) == ([1], 0)


def test_a_slow_isr_write_holds_back_the_watermark_and_nothing_else(new_cluster, zookeeper):
    cluster = new_cluster(2, QUICK_TO_DROP, start=False)
    with Relay(zookeeper.port) as relay:
        cluster[1].settings["zookeeper.connect"] = relay.address + cluster.chroot
        cluster.start(controller=2)
        topic = cluster.create_topic(assignment=[[1, 2]])
        cluster.write(topic, [b"committed"])
        cluster.wait_for_isr(topic, [1, 2])
        cluster[2].freeze()
        relay.hold(answers=False)
        with cluster[1].wire() as waiting, cluster[1].wire() as wire:
            waiting.send_produce(topic, batch([b"waits"]))
            relay.pass_until(b'"isr":[1]')

            assert wire.produce(topic, batch([b"appended"]), acks=1).base_offset == 2
            fetched = wire.fetch(topic)
            assert [each.value for each in records_in(fetched.records)] == [b"committed"]

            relay.heal()
            assert waiting.receive_produce().error_code == Error.NONE
