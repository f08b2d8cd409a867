"""What the tests of access control share: a cluster with users, and ACLs as tuples."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .cluster import Broker, Cluster
from .process import free_port
from .wire import Error, Wire

AUTHORIZER = "kafka.security.authorizer.AclAuthorizer"
USERS = ["alice", "bob", "broker"]

TYPES = {"Topic": 2, "Group": 3, "Cluster": 4, "TransactionalId": 5}
OPERATIONS = {
    name: code
    for code, name in enumerate(
        ["All", "Read", "Write", "Create", "Delete", "Alter", "Describe", "ClusterAction"]
        + ["DescribeConfigs", "AlterConfigs", "IdempotentWrite"],
        start=2,
    )
}
ANY, MATCH, LITERAL, PREFIXED = 1, 2, 3, 4
DENY, ALLOW = 2, 3
EVERY_ACL = {
    "resource_type_filter": ANY,
    "resource_name_filter": None,
    "pattern_type_filter": ANY,
    "principal_filter": None,
    "host_filter": None,
    "operation": ANY,
    "permission_type": ANY,
}

_MODULE = "org.apache.kafka.common.security.plain.PlainLoginModule required"
_LOGIN_PORTS: dict[Broker, int] = {}


class Acl(NamedTuple):
    operation: str
    type: str = "Cluster"
    name: str = "kafka-cluster"
    user: str = "alice"
    pattern: int = LITERAL
    permission: int = ALLOW
    host: str = "*"

    def creation(self) -> dict[str, Any]:
        return {
            "resource_type": TYPES[self.type],
            "resource_name": self.name,
            "resource_pattern_type": self.pattern,
            "principal": f"User:{self.user}",
            "host": self.host,
            "operation": OPERATIONS[self.operation],
            "permission_type": self.permission,
        }


def guarded_cluster(new_cluster: Callable[..., Cluster], size: int, **settings: object) -> Cluster:
    """Users log in at a second listener. At the first, the harness comes in as a super user."""
    users = " ".join(f'user_{user}="{user}-secret"' for user in USERS)
    login = f'{_MODULE} username="broker" password="broker-secret" {users};'
    common = {
        "authorizer.class.name": AUTHORIZER,
        "super.users": "User:ANONYMOUS",
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_plaintext.plain.sasl.jaas.config": login,
    }
    cluster = new_cluster(size, common | settings, start=False)
    for broker in cluster.brokers.values():
        _LOGIN_PORTS[broker] = free_port()
        broker.settings["listeners"] = (
            f"PLAINTEXT://{broker.address},SASL_PLAINTEXT://{login_address(broker)}"
        )
    return cluster


def login_address(broker: Broker) -> str:
    return f"127.0.0.1:{_LOGIN_PORTS[broker]}"


def login_settings(user: str = "alice") -> dict[str, str]:
    """What a tool needs at the login address."""
    return {
        "security.protocol": "SASL_PLAINTEXT",
        "sasl.mechanism": "PLAIN",
        "sasl.jaas.config": f'{_MODULE} username="{user}" password="{user}-secret";',
    }


def logged_in(broker: Broker, user: str = "alice") -> Wire:
    wire = Wire(_LOGIN_PORTS[broker])
    wire.call("SaslHandshake", 1, mechanism="PLAIN")
    answer = wire.call("SaslAuthenticate", 1, auth_bytes=f"\0{user}\0{user}-secret".encode())
    assert answer.error_code == Error.NONE
    return wire


def set_acls(broker: Broker, *acls: Acl) -> None:
    """Leaves only these, which are then in force on this broker."""
    with broker.wire() as wire:
        results = wire.call("DeleteAcls", 1, filters=[EVERY_ACL]).filter_results
        results += wire.call("CreateAcls", 1, creations=[acl.creation() for acl in acls]).results
    assert not any(result.error_code for result in results), results
