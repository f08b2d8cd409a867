"""Brokers with secured listeners, and connections to those."""

import hashlib
import hmac
import ssl
from base64 import b64decode, b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .certificates import Holder
from .cluster import Broker, Cluster, fresh
from .process import free_port
from .wire import Wire

PLAIN = "org.apache.kafka.common.security.plain.PlainLoginModule required"
SCRAM = "org.apache.kafka.common.security.scram.ScramLoginModule required"
BROKER, SET, DELETE = 4, 0, 1


def add_listeners(broker: Broker, **protocols: str) -> dict[str, int]:
    """Adds listeners to the PLAINTEXT one that the harness uses, and gives their ports. Brokers
    reach each other through the one named PEERS, if there is one."""
    ports = {name: free_port() for name in protocols}
    everywhere = {"PLAINTEXT": broker.port} | ports
    named = {"PLAINTEXT": "PLAINTEXT"} | protocols
    broker.settings |= {
        "listeners": ",".join(f"{name}://127.0.0.1:{port}" for name, port in everywhere.items()),
        "listener.security.protocol.map": ",".join(map(":".join, named.items())),
        "inter.broker.listener.name": "PEERS" if "PEERS" in protocols else "PLAINTEXT",
    }
    return ports


def store_scram(cluster: Cluster, user: str, password: str) -> None:
    """Stores a credential of SCRAM-SHA-256, whether or not the brokers run."""
    cluster.zk.ensure_path("/")
    entity = ["--entity-type", "users", "--entity-name", user]
    added = f"SCRAM-SHA-256=[password={password}]"
    cluster.zookeeper_tool("configs", "--alter", *entity, "--add-config", added)


def alter_broker(broker: Broker, changes: Mapping[str, object], validate_only: bool = False) -> Any:
    """Changes a broker's dynamic settings, and gives its answer. `None` deletes a setting."""
    configs = [
        {"name": name, "config_operation": DELETE, "value": None}
        if value is None
        else {"name": name, "config_operation": SET, "value": str(value)}
        for name, value in changes.items()
    ]
    resources = [{"resource_type": BROKER, "resource_name": str(broker.id), "configs": configs}]
    with broker.wire() as wire:
        fields = {"resources": resources, "validate_only": validate_only}
        return wire.call("IncrementalAlterConfigs", 1, **fields).responses[0]


def tls_context(trusted: Path, holder: Holder | None = None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=trusted)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if holder:
        context.load_cert_chain(holder.certificate, holder.key)
    return context


def tls_wire(port: int, context: ssl.SSLContext, session: ssl.SSLSession | None = None) -> Wire:
    wire = Wire(port)
    wire.socket = context.wrap_socket(wire.socket, server_hostname="127.0.0.1", session=session)
    return wire


def shown_certificate(port: int, context: ssl.SSLContext) -> str:
    """The certificate that a listener presents, as PEM."""
    with tls_wire(port, context) as wire:
        assert isinstance(wire.socket, ssl.SSLSocket)
        wire.call("ApiVersions", 0)
        return ssl.DER_cert_to_PEM_cert(wire.socket.getpeercert(binary_form=True) or b"")


def logs_in(wire: Wire, user: str, password: str) -> bool:
    """Logs in with PLAIN, and says whether that was accepted."""
    wire.call("SaslHandshake", 1, mechanism="PLAIN")
    token = f"\0{user}\0{password}".encode()
    return not wire.call("SaslAuthenticate", 1, auth_bytes=token).error_code


def logs_in_with_scram(wire: Wire, user: str, password: str) -> bool:
    """Likewise with SCRAM-SHA-256. Unlike a client library, it tries exactly once."""
    wire.call("SaslHandshake", 1, mechanism="SCRAM-SHA-256")
    first = f"n={user},r={fresh('nonce')}"
    challenge = wire.call("SaslAuthenticate", 1, auth_bytes=f"n,,{first}".encode()).auth_bytes
    fields = dict(each.split("=", 1) for each in challenge.decode().split(","))
    salt, iterations = b64decode(fields["s"]), int(fields["i"])
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, iterations)
    key, last = hmac.digest(salted, b"Client Key", "sha256"), f"c=biws,r={fields['r']}".encode()
    conversation = b",".join([first.encode(), challenge, last])
    signature = hmac.digest(hashlib.sha256(key).digest(), conversation, "sha256")
    proof = b64encode(bytes(a ^ b for a, b in zip(key, signature)))
    return not wire.call("SaslAuthenticate", 1, auth_bytes=last + b",p=" + proof).error_code
