"""Under acks=all load, the controller or ZooKeeper fails and nothing acknowledged is lost."""

import contextlib

from harness import SHORT_SESSION, Load, wait_until

ASSIGNMENT = [[1, 2, 3], [2, 3, 1], [3, 1, 2]]


@contextlib.contextmanager
def losing_nothing(cluster):
    """Loads a topic that each broker leads a part of. The block must end with all brokers up."""
    topic = cluster.create_topic(assignment=ASSIGNMENT, config={"min.insync.replicas": 2})
    with Load(cluster.bootstrap, topic, len(ASSIGNMENT)) as load:
        load.wait_for_progress()
        yield load
        for partition, replicas in enumerate(ASSIGNMENT):
            cluster.wait_for_isr(topic, replicas, partition)
        load.wait_for_progress()
    load.assert_nothing_lost()
    cluster.assert_replicas_identical(topic)


def with_mortal_controller(new_cluster):
    """Only broker 1, the controller, has a session short enough to wait for."""
    cluster = new_cluster(start=False)
    cluster[1].settings |= SHORT_SESSION
    cluster.start(controller=1)
    return cluster


def assert_succeeded(cluster, load, epoch):
    wait_until(lambda: cluster.controller_id() in (2, 3), "a new controller")
    assert cluster.controller_epoch() == epoch + 1
    for partition in range(len(ASSIGNMENT)):
        cluster.wait_for_isr(load.topic, [2, 3], partition)
    assert [cluster.state(load.topic, each).leader for each in range(3)] == [2, 2, 3]
    load.wait_for_progress()


def test_the_controller_is_killed(new_cluster):
    cluster = with_mortal_controller(new_cluster)
    with losing_nothing(cluster) as load:
        epoch = cluster.controller_epoch()
        cluster[1].kill()
        assert_succeeded(cluster, load, epoch)
        cluster[1].start()


def test_the_controller_is_frozen_past_its_session_and_comes_back_as_a_broker(new_cluster):
    cluster = with_mortal_controller(new_cluster)
    with losing_nothing(cluster) as load:
        epoch = cluster.controller_epoch()
        cluster[1].freeze()
        assert_succeeded(cluster, load, epoch)
        cluster[1].thaw()
        wait_until(lambda: 1 in cluster.registered(), "broker 1 to register again")
    assert cluster.controller_epoch() == epoch + 1


def test_zookeeper_is_restarted(new_cluster, private_zookeeper):
    cluster = new_cluster(zookeeper=private_zookeeper)
    with losing_nothing(cluster) as load:
        controller, epoch = cluster.controller(), cluster.controller_epoch()
        private_zookeeper.kill()
        load.wait_for_progress()
        private_zookeeper.start()
        assert (cluster.controller(), cluster.controller_epoch()) == (controller, epoch)

        # The watches have survived, so that a failure is still noticed.
        controller.crash()
        load.wait_for_progress()
        controller.start()


def test_the_controller_znode_is_deleted_by_hand(new_cluster):
    cluster = new_cluster()
    with losing_nothing(cluster):
        epoch = cluster.controller_epoch()
        cluster.zk.delete("/controller")
        cluster.controller()
        assert cluster.controller_epoch() == epoch + 1


def test_each_broker_in_turn_is_stopped_and_then_each_is_killed(new_cluster):
    cluster = new_cluster()
    with losing_nothing(cluster) as load:
        for end in ("stop", "crash"):
            for broker in cluster.running():
                getattr(broker, end)()
                load.wait_for_progress()
                broker.start()
                for partition, replicas in enumerate(ASSIGNMENT):
                    cluster.wait_for_isr(load.topic, replicas, partition)
