"""DescribeClientQuotas and AlterClientQuotas, and the quota on connections from an address."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Broker, Cluster, Error, batch, fresh, wait_until

EXACT, DEFAULT, ANY = range(3)
BOTH_VERSIONS = pytest.mark.parametrize("version", [0, 1])


@pytest.fixture(scope="module")
def cluster(new_module_cluster) -> Cluster:
    return new_module_cluster(size=2)


def alter(broker: Broker, entity: dict, quotas: dict, version: int = 1, **fields) -> int:
    """A value of `None` removes the quota."""
    parts = [{"entity_type": kind, "entity_name": name} for kind, name in entity.items()]
    ops = [{"key": k, "value": float(v or 0), "remove": v is None} for k, v in quotas.items()]
    with broker.wire() as wire:
        entries = [{"entity": parts, "ops": ops}]
        [answer] = wire.call("AlterClientQuotas", version, entries=entries, **fields).entries
    assert {part.entity_type: part.entity_name for part in answer.entity} == entity
    return answer.error_code


def describe(broker: Broker, *parts: tuple, strict: bool = True, version: int = 1):
    """The quotas by the entities' sorted parts, or the error."""
    components = [
        dict(zip(["entity_type", "match_type", "match"], it, strict=True)) for it in parts
    ]
    with broker.wire() as wire:
        answer = wire.call("DescribeClientQuotas", version, components=components, strict=strict)
    return answer.error_code or {
        tuple(sorted((part.entity_type, part.entity_name) for part in entry.entity)): {
            each.key: each.value for each in entry.values
        }
        for entry in answer.entries
    }


@BOTH_VERSIONS
def test_a_quota_is_stored_described_and_enforced_until_it_is_removed(cluster: Cluster, version):
    name, topic = fresh("client"), cluster.create_topic(assignment=[[2]])
    entity, asked = {"client-id": name}, ("client-id", EXACT, name)

    def throttle():
        with cluster[2].wire(name) as wire:
            wire.send_produce(topic, batch([b"x" * 50_000]))
            return wire.receive().throttle_time_ms

    quotas = {"producer_byte_rate": 1000, "request_percentage": 250.5}
    assert alter(cluster[1], entity, quotas, version, validate_only=True) == Error.NONE
    assert describe(cluster[2], asked, version=version) == {}
    assert alter(cluster[1], entity, quotas, version) == Error.NONE
    stored = {"producer_byte_rate": "1000", "request_percentage": "250.5"}
    assert cluster.znode(f"/config/clients/{name}") == {"version": 1, "config": stored}
    assert describe(cluster[2], asked, version=version) == {(("client-id", name),): quotas}
    wait_until(lambda: throttle() > 40_000)

    # Operators for Kubernetes remove each of Kafka's quotas that a user is not to have.
    removals = dict.fromkeys([*quotas, "consumer_byte_rate", "controller_mutation_rate"])
    assert alter(cluster[1], entity, removals, version) == Error.NONE
    assert describe(cluster[2], asked, version=version) == {}
    wait_until(lambda: throttle() == 0)


def test_a_filter_selects_by_name_by_default_or_by_type(new_cluster):
    broker = new_cluster(size=1)[1]
    entities = [
        {"user": "CN=a/b"},
        {"user": None},
        {"client-id": "app", "user": "CN=a/b"},
        {"client-id": None, "user": "<default>"},
        {"client-id": "app"},
    ]
    for number, entity in enumerate(entities):
        assert alter(broker, entity, {"consumer_byte_rate": 100 + number}) == Error.NONE
    assert alter(broker, {"ip": "192.0.2.1"}, {"connection_creation_rate": 105}) == Error.NONE
    assert broker.cluster.zk.exists("/config/users/CN%3Da%2Fb/clients/app")
    assert broker.cluster.zk.exists("/config/users/%3Cdefault%3E/clients/<default>")

    def selected(*parts, strict):
        found = describe(broker, *parts, strict=strict).values()
        return sorted(value - 100 for quotas in found for value in quotas.values())

    for parts, strictly, loosely in [
        ([], [], [0, 1, 2, 3, 4, 5]),
        ([("user", ANY, None)], [0, 1], [0, 1, 2, 3]),
        ([("user", DEFAULT, None)], [1], [1]),
        ([("user", EXACT, "CN=a/b")], [0], [0, 2]),
        ([("user", EXACT, "..")], [], []),
        ([("client-id", EXACT, "app")], [4], [2, 4]),
        ([("user", ANY, None), ("client-id", DEFAULT, None)], [3], [3]),
        ([("ip", ANY, None)], [5], [5]),
    ]:
        assert [selected(*parts, strict=it) for it in (True, False)] == [strictly, loosely], parts


@pytest.mark.parametrize(
    ("parts", "error"),
    [
        ([("user", ANY, None)] * 2, Error.INVALID_REQUEST),
        ([("user", ANY, None), ("ip", ANY, None)], Error.INVALID_REQUEST),
        ([("user", 3, None)], Error.INVALID_REQUEST),
        ([("", ANY, None)], Error.INVALID_REQUEST),
        ([("group", ANY, None)], Error.UNSUPPORTED_VERSION),
    ],
)
def test_a_filter_that_makes_no_sense_is_refused(cluster: Cluster, parts, error):
    assert describe(cluster[1], *parts) == error


def test_a_bad_change_is_refused_whole(cluster: Cluster):
    user, good = {"user": "careless"}, {"consumer_byte_rate": 5}
    before = cluster.zk.get_children("/config/changes")
    for entity, quotas in [
        (user, good | {"producer_byte_rate": 1.5}),
        (user, good | {"producer_byte_rate": -1}),
        (user, good | {"producer_byte_rate": 1e30}),
        (user, good | {"request_percentage": float("nan")}),
        (user, good | {"request_percentage": float("inf")}),
        (user, good | {"nope": 1}),
        (user, good | {"connection_creation_rate": 1}),
        (user, good | {"SCRAM-SHA-256": None}),
        ({}, good),
        ({"user": ""}, good),
        ({"client-id": ".."}, good),
        ({"group": "g"}, good),
        ({"ip": "192.0.2.1"}, good),
        ({"ip": "192.0.2.0/24"}, {"connection_creation_rate": 1}),
        (user | {"ip": "192.0.2.1"}, good),
    ]:
        assert alter(cluster[1], entity, quotas) == Error.INVALID_REQUEST, (entity, quotas)
    assert sorted(cluster.zk.get_children("/config/changes")) == sorted(before)


def test_changes_at_the_same_time_do_not_lose_each_other(cluster: Cluster):
    names = ["producer_byte_rate", "consumer_byte_rate", "request_percentage"]
    users = [fresh("user") for _ in range(10)]
    changes = [({"user": user}, {name: 7}) for user in users for name in names]
    with ThreadPoolExecutor(6) as pool:
        errors = pool.map(lambda it: alter(cluster[1 + it[0] % 2], *it[1]), enumerate(changes))
    assert not any(errors)
    found = describe(cluster[1], ("user", ANY, None))
    assert [found[(("user", user),)] for user in users] == [dict.fromkeys(names, 7)] * 10


def test_an_address_past_its_rate_is_refused_but_its_brokers_are_not(new_cluster):
    cluster = new_cluster(size=2, controller=1)
    topic = cluster.create_topic(assignment=[[1, 2]])
    cluster[2].stop()

    def is_served():
        with cluster[1].wire() as wire:
            return wire.is_served()

    with cluster[1].wire() as earlier:
        assert alter(cluster[1], {"ip": "127.0.0.1"}, {"connection_creation_rate": 0}) == Error.NONE
        wait_until(lambda: not is_served())
        cluster[1].wait_for_log("connection_creation_rate is reached")
        assert earlier.produce(topic, batch([b"x"])).error_code == Error.NONE
    cluster[2].start()
    cluster.assert_replicas_identical(topic)

    lift = ["--alter", "--ip", "127.0.0.1", "--delete-config", "connection_creation_rate"]
    cluster.zookeeper_tool("configs", *lift)
    wait_until(is_served)
