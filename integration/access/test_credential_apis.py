"""DescribeUserScramCredentials and AlterUserScramCredentials, and logins with what they store."""

import base64
import hashlib
import hmac
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Cluster, Error, Wire, fresh, wait_until
from harness.access import guarded_cluster, login_address

SHA_256, SHA_512 = 1, 2
BITS = {SHA_256: 256, SHA_512: 512}
RESOURCE_NOT_FOUND, DUPLICATE_RESOURCE, UNACCEPTABLE_CREDENTIAL = 91, 92, 93


@pytest.fixture(scope="module")
def cluster(new_module_cluster) -> Cluster:
    settings = {
        "sasl.enabled.mechanisms": "SCRAM-SHA-256,SCRAM-SHA-512",
        "connection.failed.authentication.delay.ms": 0,
        "connections.max.reauth.ms": 600_000,
    }
    cluster = guarded_cluster(new_module_cluster, 2, **settings)
    cluster.start(controller=1)
    return cluster


def upsertion(user, mechanism=SHA_256, password="secret", iterations=4096):
    salt = b"\0\xffsalt"
    salted = hashlib.pbkdf2_hmac(f"sha{BITS[mechanism]}", password.encode(), salt, iterations)
    fields = {"iterations": iterations, "salt": salt, "salted_password": salted}
    return {"name": user, "mechanism": mechanism, **fields}


def deletion(user, mechanism=SHA_256):
    return {"name": user, "mechanism": mechanism}


def alter(cluster, upsertions=(), deletions=(), broker=1):
    with cluster[broker].wire() as wire:
        changes = {"upsertions": list(upsertions), "deletions": list(deletions)}
        answer = wire.call("AlterUserScramCredentials", 0, **changes)
    return {each.user: each.error_code for each in answer.results}


def describe(cluster, *users):
    with cluster[2].wire() as wire:
        named = [{"name": user} for user in users] or None
        answer = wire.call("DescribeUserScramCredentials", 0, users=named)
    assert answer.error_code == Error.NONE
    return {
        each.user: each.error_code
        or [(it.mechanism, it.iterations) for it in each.credential_infos]
        for each in answer.results
    }


def logs_in(cluster, user, password="secret", mechanism=SHA_256) -> bool:
    """SCRAM by hand at the broker that is not the controller, with SaslAuthenticate v2."""
    digest, first = f"sha{BITS[mechanism]}", f"n={user},r=nonce"
    with Wire(int(login_address(cluster[2]).split(":")[1])) as wire:
        wire.call("SaslHandshake", 1, mechanism=f"SCRAM-SHA-{BITS[mechanism]}")
        answer = wire.call("SaslAuthenticate", 2, auth_bytes=f"n,,{first}".encode())
        if answer.error_code == Error.NONE:
            challenge = bytes(answer.auth_bytes).decode()
            nonce, salt, rounds = (part[2:] for part in challenge.split(","))
            salted = hashlib.pbkdf2_hmac(
                digest, password.encode(), base64.b64decode(salt), int(rounds)
            )
            key, last = hmac.digest(salted, b"Client Key", digest), f"c=biws,r={nonce}"
            signed = f"{first},{challenge},{last}".encode()
            mask = hmac.digest(hashlib.new(digest, key).digest(), signed, digest)
            proof = base64.b64encode(bytes(a ^ b for a, b in zip(key, mask, strict=True)))
            answer = wire.call("SaslAuthenticate", 2, auth_bytes=f"{last},p=".encode() + proof)
    assert (answer.error_code, answer.session_lifetime_ms) in [
        (Error.NONE, 600_000),
        (Error.SASL_AUTHENTICATION_FAILED, 0),
    ]
    return answer.error_code == Error.NONE


@pytest.mark.parametrize("mechanism", BITS)
def test_a_credential_lets_its_user_in_until_it_is_replaced_or_deleted(cluster, mechanism):
    user = fresh("user")
    assert alter(cluster, [upsertion(user, mechanism, iterations=5000)]) == {user: Error.NONE}
    assert describe(cluster, user) == {user: [(mechanism, 5000)]}
    assert describe(cluster)[user] == [(mechanism, 5000)]
    wait_until(lambda: logs_in(cluster, user, "secret", mechanism))
    stored = cluster.znode(f"/config/users/{user}")["config"][f"SCRAM-SHA-{BITS[mechanism]}"]
    fields = dict(field.split("=", 1) for field in stored.split(","))
    assert list(fields) == ["salt", "stored_key", "server_key", "iterations"]

    alter(cluster, [upsertion(user, mechanism, "newer")])
    wait_until(lambda: logs_in(cluster, user, "newer", mechanism))
    assert not logs_in(cluster, user, "secret", mechanism)

    assert alter(cluster, deletions=[deletion(user, mechanism)]) == {user: Error.NONE}
    wait_until(lambda: not logs_in(cluster, user, "newer", mechanism))
    assert user not in describe(cluster)
    assert not any(fields["stored_key"] in broker.log() for broker in cluster.running())


def test_each_users_changes_are_made_whole_or_not_at_all(cluster):
    users = ["few", "many", "short", "twice", "unknown", "unset"]
    upsertions = [upsertion(user, SHA_512) for user in [*users, "fine", "", ".."]] + [
        upsertion("few", iterations=4095),
        upsertion("many", iterations=16385),
        upsertion("short") | {"salted_password": b"plain text"},
    ]
    deletions = [deletion("twice", SHA_512), deletion("unknown", 0), deletion("unset")]
    assert alter(cluster, upsertions, deletions) == {
        **dict.fromkeys(["few", "many", "short", "", ".."], UNACCEPTABLE_CREDENTIAL),
        "twice": DUPLICATE_RESOURCE,
        "unknown": Error.UNSUPPORTED_SASL_MECHANISM,
        "unset": RESOURCE_NOT_FOUND,
        "fine": Error.NONE,
    }
    missing = [*users, "", ".."]
    assert describe(cluster, *missing) == dict.fromkeys(missing, RESOURCE_NOT_FOUND)
    assert describe(cluster, "fine", "fine") == {"fine": DUPLICATE_RESOURCE}


def test_only_the_controller_changes_credentials(cluster):
    assert alter(cluster, [upsertion("lost")], broker=2) == {"lost": Error.NOT_CONTROLLER}
    assert not cluster.zk.exists("/config/users/lost")


def test_changes_at_the_same_time_keep_each_other_and_the_users_quota(cluster):
    users = [fresh("user") for _ in range(8)]
    cluster.tool("configs", "--alter", "--user", users[0], "--add-config", "producer_byte_rate=9")
    upsertions = [upsertion(user, mechanism) for user in users for mechanism in BITS]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda it: alter(cluster, [it]), upsertions))
    assert describe(cluster, *users) == dict.fromkeys(users, [(SHA_256, 4096), (SHA_512, 4096)])
    assert cluster.znode(f"/config/users/{users[0]}")["config"]["producer_byte_rate"] == "9"


def test_a_credential_ends_when_its_znode_is_deleted_as_by_kafka_3_9(cluster):
    user = fresh("user")
    alter(cluster, [upsertion(user)])
    wait_until(lambda: logs_in(cluster, user))
    cluster.zk.delete(f"/config/users/{user}")
    change = json.dumps({"version": 2, "entity_path": f"users/{user}"}).encode()
    cluster.zk.create("/config/changes/config_change_", change, sequence=True)
    wait_until(lambda: not logs_in(cluster, user))


def test_the_configs_tool_manages_credentials_through_the_brokers(cluster):
    user = fresh("user")
    entity = ["--entity-type", "users", "--entity-name", user]
    both = "SCRAM-SHA-256=[iterations=8192,password=a,b=c],SCRAM-SHA-512=[password=other]"
    done = cluster.tool("configs", "--alter", *entity, "--add-config", both)
    assert done.stdout == f"Completed updating config for user {user}.\n"
    wait_until(lambda: logs_in(cluster, user, "a,b=c"))
    assert logs_in(cluster, user, "other", SHA_512)

    cluster.tool("configs", "--alter", *entity, "--add-config", "producer_byte_rate=1024")
    assert cluster.tool("configs", "--describe", *entity).stdout == (
        f"Quota configs for user-principal '{user}' are producer_byte_rate=1024.0\n"
        f"SCRAM credential configs for user-principal '{user}' are "
        "SCRAM-SHA-256=iterations=8192, SCRAM-SHA-512=iterations=4096\n"
    )
    cluster.tool("configs", "--alter", *entity, "--delete-config", "SCRAM-SHA-256")
    assert describe(cluster, user) == {user: [(SHA_512, 4096)]}
